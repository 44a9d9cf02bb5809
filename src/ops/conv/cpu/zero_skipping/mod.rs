//! Multiplying only the nonzero features, which are about half of a ReLU's output.
//!
//! The microkernel computes one row at a time, so each multiply-add loads an operand from the L1 cache. It adds the
//! remaining products in the order of the dense microkernel. The product of zero and a finite value changes no sum, so
//! the results are bitwise equal, and the choice between the two may depend on the data.

mod forward;
mod row_masks;
pub(super) mod weight_gradient;

pub(super) use forward::try_forward;
use pulp::Simd;

use super::microkernel::get_panel_width;
use crate::{
    cpu::simd::{dispatch, keep_in_register},
    ops::cpu::{Accumulator, MatrixView},
};

/// The fixed cost of a microkernel call, in iterations of its loop. A third is from the mispredicted loop exit.
const CALL_COST: f64 = 12.5;
/// The cost of a multiply-add in the dense microkernel, relative to a vector load in this one.
const DENSE_COST: f64 = 1.125;
/// The number of elements from which `estimate_density` extrapolates.
const SAMPLE_ELEMENTS: usize = 1 << 12;

/// The width of a panel. 8 accumulators cover the latency of a multiply-add, and 12 fit in 16 registers.
#[derive(Clone, Copy)]
pub(super) enum PanelVectors {
    Eight = 8,
    Twelve = 12,
}

/// Returns the fraction of nonzero values in evenly spaced rows of the nonempty matrix `features`.
fn estimate_density<A: Accumulator>(features: MatrixView) -> f64 {
    const RUN_LEN: usize = 64;
    let (bytes, row_bytes) = features.as_bytes_with_pitch();
    let (row_count, mut run) = (bytes.len() / row_bytes, [A::zero(); RUN_LEN]);
    let (mut sample_len, mut nonzero_count) = (0, 0);
    dispatch!(for row in (0..row_count).step_by((row_count * features.width).div_ceil(SAMPLE_ELEMENTS)) {
        for channel in (0..features.width).step_by(RUN_LEN) {
            let run = &mut run[..RUN_LEN.min(features.width - channel)];
            features.read_from(row * features.width + channel, run);
            sample_len += run.len();
            nonzero_count += run.iter().filter(|value| !value.is_zero()).count();
        }
    });
    nonzero_count as f64 / sample_len as f64
}

/// Returns the best panel width for `column_count` columns, or `None` if the dense microkernel is faster on
/// `dense_column_count` columns. A microkernel call sums over `k_size` values of the nonempty matrix `features`.
fn select_panel_vectors<A: Accumulator, S: Simd>(
    features: MatrixView,
    k_size: f64,
    [column_count, dense_column_count]: [usize; 2],
) -> Option<PanelVectors> {
    let lane_count = get_panel_width::<A, S>(1);
    let count_loads = |vectors| column_count.div_ceil(vectors as usize * lane_count) * (vectors as usize + 1);
    let vectors = std::cmp::min_by_key(PanelVectors::Eight, PanelVectors::Twelve, |&vectors| count_loads(vectors));
    let dense_cost = DENSE_COST * dense_column_count.div_ceil(lane_count) as f64;
    let max_density = dense_cost / count_loads(vectors) as f64 - CALL_COST / k_size;
    (max_density > 0.0 && estimate_density::<A>(features) < max_density).then_some(vectors)
}

/// Returns whether all `values` are finite, without a branch.
#[inline(always)]
fn are_finite<A: Accumulator>(values: &[A]) -> bool {
    values.iter().fold(true, |are_finite, value| are_finite & value.is_finite())
}

/// For each set bit `k` of `mask` in ascending order, adds `get_a(k)` times row `k` of `b` to `sums`.
///
/// # Safety
/// `b` must have a row of `VECTORS` vectors for each set bit of `mask`.
#[inline(always)]
unsafe fn run_masked_microkernel<A: Accumulator, S: Simd, const VECTORS: usize>(
    simd: S,
    mut mask: u64,
    get_a: impl Fn(usize) -> A,
    b: *const A,
    sums: &mut [A::Vector<S>; VECTORS],
) {
    while mask != 0 {
        let k = mask.trailing_zeros() as usize;
        mask &= mask - 1;
        let a_value = get_a(k).splat(simd);
        // SAFETY: bit `k` was set, so the caller guarantees that `b` has row `k`.
        let b_row = unsafe { keep_in_register(b.cast::<[A::Vector<S>; VECTORS]>().add(k)).read_unaligned() };
        for vector in 0..VECTORS {
            sums[vector] = A::simd_mul_add(simd, a_value, b_row[vector], sums[vector]);
        }
    }
}
