//! Division by a precomputed reciprocal.

/// `FastDivmod` in `cuda/common/math.cuh`: a positive divisor with its reciprocal in 64-bit fixed point.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub(crate) struct FastDivmod {
    divisor: u64,
    reciprocal: u64,
}

impl FastDivmod {
    /// A `divisor` of 0 is replaced by 1.
    pub fn new(divisor: usize) -> Self {
        let divisor = divisor.max(1) as u64;
        Self { divisor, reciprocal: (u64::MAX / divisor).wrapping_add(1) }
    }
}
