//! The register-blocked GEMM microkernel, which multiplies a few rows by a panel of columns.

use pulp::Simd;

use crate::{
    base::{Result, host_memory::try_resize},
    cpu::simd::{CACHE_LINE_BYTES, is_avx2, with_simd},
    ops::cpu::Accumulator,
};

/// A computation that calls the microkernel with blocks of `ROWS` rows by `VECTORS` SIMD vectors.
pub(in crate::ops) trait MicrokernelTask<A: Accumulator> {
    type Output;
    /// Whether `run` supports an odd value of `ROWS`.
    const ALLOWS_ODD_ROWS: bool = false;

    fn run<S: Simd, const ROWS: usize, const VECTORS: usize>(self, simd: S) -> Self::Output;
}

/// Returns the column count of a panel.
pub(in crate::ops) const fn get_panel_width<A: Accumulator, S: Simd>(vector_count: usize) -> usize {
    vector_count * size_of::<A::Vector<S>>() / size_of::<A>()
}

/// Runs `task` with the block shape for this CPU and `column_count`.
pub(in crate::ops) fn dispatch_microkernel<A: Accumulator, B: MicrokernelTask<A>>(
    column_count: usize,
    task: B,
) -> B::Output {
    struct BlockShapeSelector<A, B>(usize, B, std::marker::PhantomData<A>);

    impl<A: Accumulator, B: MicrokernelTask<A>> pulp::WithSimd for BlockShapeSelector<A, B> {
        type Output = B::Output;

        #[inline(always)]
        fn with_simd<S: Simd>(self, simd: S) -> B::Output {
            let vector_count = self.0.div_ceil(get_panel_width::<A, S>(1));
            if vector_count == 1 {
                self.1.run::<S, 8, 1>(simd)
            } else if const { B::ALLOWS_ODD_ROWS && is_avx2::<S>() }
                && vector_count.next_multiple_of(2).is_multiple_of(4)
            {
                self.1.run::<S, 3, 4>(simd)
            } else if const { S::REGISTER_COUNT < 32 } {
                self.1.run::<S, 6, 2>(simd)
            } else if vector_count == 2 {
                self.1.run::<S, 8, 2>(simd)
            } else if vector_count.next_multiple_of(3) < vector_count.next_multiple_of(4) {
                self.1.run::<S, 8, 3>(simd)
            } else {
                self.1.run::<S, 6, 4>(simd)
            }
        }
    }

    with_simd(BlockShapeSelector(column_count, task, std::marker::PhantomData))
}

/// For each `row`, adds `a_rows[row][offset] * b_row` to `get_output_row(row)`, summed over `k` in `0..k_size` in
/// order, where `get_operands(k)` returns `(offset, b_row)`. It calls `prefetch(k)` once per cache line along K.
///
/// # Safety
/// Each of `a_rows` must be readable at every offset. Each `b_row` must be readable for `VECTORS` vectors. Each output
/// row must be readable and writable for `VECTORS` vectors, and not be accessed concurrently.
#[inline(always)]
pub(in crate::ops) unsafe fn run_microkernel<A: Accumulator, S: Simd, const ROWS: usize, const VECTORS: usize>(
    simd: S,
    a_rows: [*const A; ROWS],
    k_size: usize,
    get_operands: impl Fn(usize) -> (usize, *const A),
    get_output_row: impl Fn(usize) -> *mut A,
    prefetch: impl Fn(usize),
) {
    let (mut accumulators, elements_per_line) =
        ([[A::zero().splat(simd); VECTORS]; ROWS], CACHE_LINE_BYTES / size_of::<A>());
    // SAFETY: the caller guarantees that `a_rows` are readable at each offset, and that each `b_row` and output row is
    // valid for `VECTORS` vectors.
    unsafe {
        let mut k = 0;
        while k < k_size {
            prefetch(k);
            let end = k_size.min(k + elements_per_line);
            while k < end {
                let (offset, b_row) = get_operands(k);
                // The inner loop has the shorter axis, since its operands stay in registers.
                for outer in 0..const { if ROWS < VECTORS { VECTORS } else { ROWS } } {
                    for inner in 0..const { if ROWS < VECTORS { ROWS } else { VECTORS } } {
                        let (row, vector) = if ROWS < VECTORS { (inner, outer) } else { (outer, inner) };
                        let a_value = a_rows[row].add(offset).read().splat(simd);
                        let b_vector = b_row.cast::<A::Vector<S>>().add(vector).read_unaligned();
                        accumulators[row][vector] = A::simd_mul_add(simd, a_value, b_vector, accumulators[row][vector]);
                    }
                }
                k += 1;
            }
        }
        // The output rows are loaded last, so that no multiply-add depends on those loads.
        for (row, accumulators) in accumulators.into_iter().enumerate() {
            add_to_row(simd, get_output_row(row), accumulators);
        }
    }
}

/// Adds `sums` to the vectors at `row`.
///
/// # Safety
/// `row` must be readable and writable for `VECTORS` vectors, and not be accessed concurrently.
#[inline(always)]
pub(super) unsafe fn add_to_row<A: Accumulator, S: Simd, const VECTORS: usize>(
    simd: S,
    row: *mut A,
    sums: [A::Vector<S>; VECTORS],
) {
    for (index, sum) in sums.into_iter().enumerate() {
        // SAFETY: the caller guarantees that `row` is valid for `VECTORS` vectors.
        unsafe {
            let vector = row.cast::<A::Vector<S>>().add(index);
            vector.write_unaligned(A::simd_add(simd, vector.read_unaligned(), sum));
        }
    }
}

/// A scratch buffer that is aligned to a cache line.
#[derive(Default)]
pub(in crate::ops) struct AlignedBuffer(Vec<CacheLine>);

#[repr(C, align(64))]
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
struct CacheLine([u8; 64]);

impl AlignedBuffer {
    /// Returns `len` elements, which keep their previous values or are zero.
    pub fn get_slice<A: Accumulator>(&mut self, len: usize) -> Result<&mut [A]> {
        let line_count = self.0.len().max((len * size_of::<A>()).div_ceil(64));
        try_resize(&mut self.0, line_count, CacheLine([0; 64]))?;
        Ok(&mut bytemuck::cast_slice_mut(&mut self.0)[..len])
    }
}
