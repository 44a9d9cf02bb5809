//! Launching the GEMM kernels of the weight gradient.

use super::{
    heuristics::{ProblemShape, TableWeightGradientConfig, WeightGradientConfig, check_gemm_dtype, uses_tf32},
    pad_channels,
    split_k::{PairGradientParams, PairSplits, SplitKPartition, reduce_partials},
};
use crate::{
    base::{DType, Result},
    launch::{DevicePtr, KernelSpec, LaunchContext, define_kernel},
    map::PairLists,
    tensor::{Tensor, TensorView},
};

define_kernel! {
    path = "conv/weight_gradient_pairs.cu";
    test_constants = "DTYPE=2 C_IN=64 C_OUT=64 BLOCK_M=64 BLOCK_N=64 BLOCK_K=64 NUM_STAGES=3 USE_WGMMA=0 \
        WARP_M=64 MIN_BLOCKS_PER_SM=2 SHARED_BYTES=65536";
    pub(super) struct WeightGradientPairsParams {
        ..common: PairGradientParams,
    }
    /// # Safety
    /// `common` must be valid for partials of shape `[C_OUT, C_IN]`, and the grid must have
    /// [`WeightGradientConfig::get_tile_count`] blocks for each split.
    unsafe fn launch_weight_gradient_pairs;
}

define_kernel! {
    path = "conv/sm90_weight_gradient_table.cu";
    test_constants = "DTYPE=2 C_IN=8 C_OUT=16 NUM_TAPS=27 PADDED_C_IN=8 PADDED_C_OUT=16 NUM_TAP_SPLITS=1 \
        SHARED_BYTES=147456";
    pub(super) struct WeightGradientTableParams {
        gradient: DevicePtr,
        features: DevicePtr,
        feature_row_count: usize,
        entries: DevicePtr<i32>,
        row_permutation: DevicePtr<i32>,
        tap_masks: DevicePtr<u32>,
        row_count: usize,
        partials: DevicePtr<f32>,
    }
    /// # Safety
    /// `entries` to `row_count` must describe one table of `NUM_TAPS` taps. `gradient` and `features` must be packed,
    /// with the kernel's dtype and channels, and with `row_count` and `feature_row_count` rows. The grid must be from
    /// [`TableWeightGradientConfig::get_grid`], and `partials` must be `[NUM_TAPS, splits + 1, C_OUT, C_IN]`.
    unsafe fn launch_sm90_weight_gradient_table;
}

impl WeightGradientConfig {
    pub(super) fn make_spec(&self) -> KernelSpec<WeightGradientPairsParams> {
        self.shape
            .make_spec()
            .with("BLOCK_M", self.block_m)
            .with("BLOCK_N", self.block_n)
            .with("BLOCK_K", self.block_k)
            .with("WARP_M", self.warp_m)
            .with("NUM_STAGES", self.stage_count)
            .with("MIN_BLOCKS_PER_SM", self.get_min_blocks_per_sm())
            .with("USE_WGMMA", self.use_wgmma.into())
            .with_shared_bytes(self.get_shared_bytes())
            .with_early_launch()
    }
}

impl TableWeightGradientConfig {
    pub(super) fn make_spec(&self) -> KernelSpec<WeightGradientTableParams> {
        self.shape
            .make_spec()
            .with("NUM_TAPS", self.shape.tap_count)
            .with("PADDED_C_IN", self.padded_c_in)
            .with("PADDED_C_OUT", self.padded_c_out)
            .with("NUM_TAP_SPLITS", self.tap_split_count)
            .with_shared_bytes(Self::SHARED_BYTES)
            .with_early_launch()
    }
}

fn select_config(launcher: &LaunchContext, dtype: DType, [c_out, tap_count, c_in]: [usize; 3]) -> WeightGradientConfig {
    let shape = ProblemShape { dtype, uses_tf32: uses_tf32(launcher, dtype), c_in, c_out, tap_count };
    WeightGradientConfig::select(shape, launcher.architecture())
}

/// Padded lists do not reveal their length. A scan has pairs for about a third of its table.
fn estimate_pair_count(tap_count: usize, row_count: usize) -> usize {
    tap_count * row_count / 3
}

/// Whether the gradient of an `[out, taps, in]` weight reads the table of a padded symmetric map of `row_count` rows.
pub(in crate::ops::conv) fn reads_padded_table(
    launcher: &LaunchContext,
    dtype: DType,
    shape: [usize; 3],
    row_count: usize,
) -> bool {
    TableWeightGradientConfig::select(select_config(launcher, dtype, shape).shape, launcher.architecture())
        .is_some_and(|config| config.is_profitable(row_count, estimate_pair_count(shape[1], row_count)))
}

pub(in crate::ops::conv) fn weight_gradient(
    launcher: &LaunchContext,
    gradient: TensorView,
    features: TensorView,
    pairs: PairLists,
    result_dtype: DType,
) -> Result<Tensor> {
    let (dtype, [row_count, c_out], [feature_row_count, c_in]) =
        (gradient.dtype(), gradient.shape_array(), features.shape_array());
    let (tap_count, gpu) = (pairs.tap_count(), launcher.architecture());
    check_gemm_dtype("gradient", dtype, gpu)?;
    let weight_shape = [c_out, tap_count, c_in];
    let config = select_config(launcher, dtype, weight_shape);
    let gradient = pad_channels(launcher, gradient, config.shape.c_out)?;
    let features = pad_channels(launcher, features, config.shape.c_in)?;
    let (gradient, features) = (gradient.view(), features.view());
    let allocate_partials = |split_count: usize| {
        launcher.allocate_uninit(dtype.accumulator(), &[split_count + tap_count, config.shape.c_out, config.shape.c_in])
    };

    // Only a symmetric map has its forward table, as its reverse. Both kernels are loaded now, so that no later row
    // count triggers a compilation.
    let table_config = TableWeightGradientConfig::select(config.shape, gpu).filter(|_| pairs.symmetric_table.is_some());
    let table_function = table_config.map(|config| launcher.get_or_load_function(&config.make_spec())).transpose()?;
    let function = launcher.get_or_load_function(&config.make_spec())?;

    let pair_count = if pairs.is_padded { estimate_pair_count(tap_count, row_count) } else { pairs.capacity() };
    if let Some((config, function)) = table_config.zip(table_function)
        && let Some(table) = pairs.symmetric_table
        && config.is_profitable(row_count, pair_count)
    {
        let (grid, split_count) = config.get_grid(row_count, function.resident_block_count());
        let partials = allocate_partials(tap_count * split_count)?;
        // The center tap has each slot's own row, as the permutation does, but it excludes padding rows.
        let center_rows = table.entries.erased().slice(0, tap_count / 2..tap_count / 2 + 1)?;
        let output_rows =
            if pairs.is_padded { Some(center_rows) } else { table.row_permutation.as_ref().map(Tensor::erased) };
        // SAFETY: both operands are padded to the kernel's channels, `gradient` has the rows of the symmetric table,
        // and each tap has `split_count + 1` partials of that shape.
        return unsafe {
            launch_sm90_weight_gradient_table(launcher, function.with_grid(grid), |tracker| {
                WeightGradientTableParams {
                    gradient: tracker.track(&gradient),
                    features: tracker.track(&features),
                    feature_row_count,
                    entries: tracker.track(&table.entries),
                    row_permutation: tracker.track(&output_rows),
                    tap_masks: tracker.track(&table.tap_masks),
                    row_count,
                    partials: tracker.track(&partials),
                }
            })?;
            reduce_partials(launcher, &partials, SplitKPartition::PerTap { split_count }, weight_shape, result_dtype)
        };
    }

    let splits = PairSplits::new(pairs, function.resident_block_count() / config.get_tile_count(), config.block_k);
    let grid = [config.get_tile_count(), splits.split_count];
    let partials = allocate_partials(grid[1])?;
    // SAFETY: both operands are padded to the kernel's channels, and there is a partial of that shape for each split
    // and each tap.
    unsafe {
        launch_weight_gradient_pairs(launcher, function.with_grid(grid), |tracker| WeightGradientPairsParams {
            common: PairGradientParams::new(tracker, [&gradient, &features], splits, &partials),
        })?;
        reduce_partials(launcher, &partials, SplitKPartition::Pairs(splits), weight_shape, result_dtype)
    }
}
