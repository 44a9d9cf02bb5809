//! A stable radix sort of (key, value) pairs.

use std::ops::Range;

use super::{DevicePtr, Function, KernelSpec, LaunchContext, define_kernel};
use crate::{
    base::{DType, Result},
    runtime::constants::{RADIX_BITS, SORT_WARPS},
    tensor::Tensor,
};

define_kernel! {
    path = "sort/histogram.cu";
    test_constants = "";
    pub(crate) struct HistogramParams {
        pairs: DevicePtr<[u32; 2]>,
        pair_count: usize,
        pairs_per_warp: usize,
        shift: usize,
        histograms: DevicePtr<u32>,
    }
    /// # Safety
    /// `pairs` must have `pair_count` elements, and `histograms` must have 2^`RADIX_BITS` for each block.
    unsafe fn launch_histogram;
}

define_kernel! {
    path = "sort/scatter.cu";
    test_constants = "";
    pub(crate) struct ScatterParams {
        pairs: DevicePtr<[u32; 2]>,
        pair_count: usize,
        pairs_per_warp: usize,
        shift: usize,
        histograms: DevicePtr<u32>,
        sorted_pairs: DevicePtr<[u32; 2]>,
    }
    /// # Safety
    /// `histograms` must be the result of [`launch_histogram`] with the same grid and parameters, and `sorted_pairs`
    /// must have `pair_count` elements.
    unsafe fn launch_scatter;
}

pub(crate) fn load_sort_kernels(
    launcher: &LaunchContext,
) -> Result<(Function<HistogramParams>, Function<ScatterParams>)> {
    Ok((launcher.get_or_load_function(&KernelSpec::new())?, launcher.get_or_load_function(&KernelSpec::new())?))
}

/// Sorts `pairs` by the `bits` of the key. `pairs` is a newly allocated int32 `[n, 2]` tensor, with `n` below 2^31.
pub(crate) fn sort_by_key(launcher: &LaunchContext, mut pairs: Tensor, bits: Range<usize>) -> Result<Tensor> {
    let pair_count = pairs.shape()[0];
    if pair_count < 2 || bits.is_empty() {
        return Ok(pairs);
    }
    let pairs_per_warp = pair_count.div_ceil(launcher.properties().processors * SORT_WARPS).next_multiple_of(32);
    let grid = [pair_count.div_ceil(pairs_per_warp * SORT_WARPS), 1];
    let (histogram, scatter) = load_sort_kernels(launcher)?;
    let histograms = launcher.allocate_uninit(DType::I32, &[grid[0], 1 << RADIX_BITS])?;
    let mut sorted_pairs = launcher.allocate_uninit(DType::I32, pairs.shape())?;
    for shift in bits.step_by(RADIX_BITS) {
        // SAFETY: both buffers have `pair_count` pairs, each block has a histogram, and both launches have the same
        // grid.
        unsafe {
            launch_histogram(launcher, histogram.with_grid(grid), |tracker| HistogramParams {
                pairs: tracker.track(&pairs),
                pair_count,
                pairs_per_warp,
                shift,
                histograms: tracker.track(&histograms),
            })?;
            launch_scatter(launcher, scatter.with_grid(grid), |tracker| ScatterParams {
                pairs: tracker.track(&pairs),
                pair_count,
                pairs_per_warp,
                shift,
                histograms: tracker.track(&histograms),
                sorted_pairs: tracker.track(&sorted_pairs),
            })?;
        }
        std::mem::swap(&mut pairs, &mut sorted_pairs);
    }
    Ok(pairs)
}
