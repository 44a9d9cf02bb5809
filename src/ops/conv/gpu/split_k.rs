//! The split-K partition of a weight gradient, and the reduction of its partial results.

use super::heuristics::select_split_k_threads_per_vector;
use crate::{
    base::{DType, Result},
    launch::{ArgumentTracker, DevicePtr, FastDivmod, KernelSpec, LaunchContext, define_kernel, define_parameters},
    map::PairLists,
    runtime::constants::MIN_PAIRS_PER_SPLIT,
    tensor::{Tensor, TensorView},
};

/// The arguments of `PairSplits` in `cuda/conv/pair_splits.cuh`, which computes the size of a split on the device.
#[derive(Clone, Copy)]
pub(super) struct PairSplits<'a> {
    pairs: PairLists<'a>,
    pub split_count: usize,
    granularity: usize,
}

impl<'a> PairSplits<'a> {
    /// Each split has a multiple of `granularity` pairs. `pairs` must have a positive capacity.
    pub fn new(pairs: PairLists<'a>, max_split_count: usize, granularity: usize) -> Self {
        let split_count = pairs.capacity().div_ceil(MIN_PAIRS_PER_SPLIT).min(max_split_count.max(1));
        Self { pairs, split_count, granularity }
    }
}

define_parameters! {
    /// The parameters of a kernel that computes partial weight gradients from pair lists.
    ///
    /// They are valid if `gradient` and `features` are packed, with the kernel's dtype and channels, and `partials` has
    /// one partial of the kernel's shape for each split and each tap. The values of the pairs need not be valid.
    pub(super) struct PairGradientParams {
        gradient: DevicePtr,
        gradient_row_count: usize,
        features: DevicePtr,
        feature_row_count: usize,
        pairs: DevicePtr<i32>,
        pair_capacity: usize,
        tap_offsets: DevicePtr<u32>,
        tap_count: usize,
        granularity: usize,
        partials: DevicePtr,
    }
}

impl PairGradientParams {
    pub fn new<'a>(
        tracker: &mut ArgumentTracker<'a>,
        [gradient, features]: [&'a TensorView; 2],
        PairSplits { pairs, granularity, .. }: PairSplits<'a>,
        partials: &'a Tensor,
    ) -> Self {
        Self {
            gradient: tracker.track(gradient),
            gradient_row_count: gradient.shape()[0],
            features: tracker.track(features),
            feature_row_count: features.shape()[0],
            pairs: tracker.track(pairs.rows),
            pair_capacity: pairs.capacity(),
            tap_offsets: tracker.track(pairs.tap_offsets),
            tap_count: pairs.tap_count(),
            granularity,
            partials: tracker.track(partials),
        }
    }
}

define_kernel! {
    path = "conv/split_k_reduce.cu";
    test_constants = "DTYPE=2 THREADS_PER_VECTOR=4";
    struct SplitKReduceParams {
        partials: DevicePtr,
        padded_c_out: usize,
        vectors_per_row: FastDivmod,
        pair_capacity: usize,
        tap_offsets: DevicePtr<u32>,
        split_count: usize,
        granularity: usize,
        c_out: usize,
        c_in: usize,
        weight_gradient: DevicePtr,
    }
    /// # Safety
    /// The grid must have one row of blocks per tap, and `tap_offsets` must be null or have one more element than taps.
    /// `partials` must have `padded_c_out` rows, at least `c_out`, of `vectors_per_row` 16-byte vectors for each split
    /// and each tap. `weight_gradient` must be packed, with the shape `[c_out, taps, c_in]` and the kernel's dtype.
    unsafe fn launch_split_k_reduce;
}

/// How the K dimension of a weight gradient is split. The partial of split `s` and tap `t` has the index `s + t`.
pub(super) enum SplitKPartition<'a> {
    /// Each split has consecutive pairs.
    Pairs(PairSplits<'a>),
    /// Each tap has `split_count` splits.
    PerTap { split_count: usize },
}

/// Adds `partials` into an `[out, taps, in]` gradient of `dtype`.
///
/// # Safety
/// `partials` must have the shape `[splits + taps, at least out, at least in]` for `partition`, and rows of complete
/// 16-byte vectors of the accumulator type of `dtype`.
pub(super) unsafe fn reduce_partials(
    launcher: &LaunchContext,
    partials: &Tensor,
    partition: SplitKPartition,
    [c_out, tap_count, c_in]: [usize; 3],
    dtype: DType,
) -> Result<Tensor> {
    let (pair_capacity, tap_offsets, split_count, granularity) = match partition {
        SplitKPartition::Pairs(PairSplits { pairs, split_count, granularity }) => {
            (pairs.capacity(), Some(pairs.tap_offsets), split_count, granularity)
        }
        SplitKPartition::PerTap { split_count } => (0, None, split_count, 1),
    };
    let [_, padded_c_out, padded_c_in] = partials.erased().shape_array();
    let vectors_per_row = padded_c_in * partials.dtype().size() / 16;
    let output = launcher.allocate_uninit(dtype, &[c_out, tap_count, c_in])?;
    let threads_per_vector = select_split_k_threads_per_vector(padded_c_out * tap_count * vectors_per_row);
    let function = launcher.get_or_load_function(
        &KernelSpec::new().with_dtype(dtype).with("THREADS_PER_VECTOR", threads_per_vector).with_early_launch(),
    )?;
    let grid = [function.get_block_count(padded_c_out * vectors_per_row * threads_per_vector), tap_count];
    // SAFETY: the grid has one row per tap, `output` is allocated above, and the caller guarantees the shape of
    // `partials`.
    unsafe {
        launch_split_k_reduce(launcher, function.with_grid(grid), |tracker| SplitKReduceParams {
            partials: tracker.track(partials),
            padded_c_out,
            vectors_per_row: FastDivmod::new(vectors_per_row),
            pair_capacity,
            tap_offsets: tracker.track(&tap_offsets),
            split_count,
            granularity,
            c_out,
            c_in,
            weight_gradient: tracker.track(&output),
        })
    }?;
    Ok(output)
}
