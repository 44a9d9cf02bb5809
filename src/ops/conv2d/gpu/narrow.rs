//! Launching the kernel for layers with few output channels per group.

use super::params::{ColumnTiling, Conv2dParams, Operands, Tiling};
use crate::{
    base::{DType, Result},
    launch::{LaunchContext, define_kernel},
    ops::{conv::gpu::heuristics::STAGE_ROW_BYTES, conv2d::weight::LayerShape},
    runtime::Architecture,
};

define_kernel! {
    path = "conv2d/narrow.cu";
    test_constants = "DTYPE=2 C_IN=64 C_OUT=70 NUM_TAPS=9 BLOCK_N=3 ACTIVATION=0 NUM_PHASES=1 NUM_GROUPS=36 \
        N_TILES_PER_GROUP=1 STORE_ALIGNMENT=2 HAS_RESIDUAL=0 FIXED_SLOPE=1 \
        PATCH_HEIGHT=16 MIN_BLOCKS_PER_SM=2 SHARED_BYTES=69632";
    struct NarrowParams {
        ..common: Conv2dParams,
        tiling: Tiling,
    }
    /// # Safety
    /// `common` must be valid for the kernel's constants, with strides of 1 and groups of at most `BLOCK_N` channels.
    /// The windows of a tile must lie within one patch.
    unsafe fn launch_narrow;
}

const PATCH_WIDTH: usize = 32;
/// The maximum size of the kernel's `ChannelAffine`.
const STATIC_SHARED_BYTES: usize = 128;
/// The maximum product of the taps and the channels of a block.
const MAX_COLUMNS: usize = 32;
/// The maximum size of the dilated kernel. Larger ones leave too few outputs in a patch.
const MAX_EXTENT: usize = 7;

/// Returns the channels per block, if the kernel supports the layer and reads its input at most twice. The products of
/// an f64 layer would not fit in shared memory.
pub(super) fn select_block_n(shape: &LayerShape) -> Option<usize> {
    let is_supported = !shape.window.transposed
        && shape.window.stride == [1, 1]
        && (2..=MAX_COLUMNS).contains(&shape.tap_count())
        && (0..2).all(|axis| shape.window.get_extent(axis) <= MAX_EXTENT)
        && shape.dtype != DType::F64;
    let block_n = is_supported.then(|| (MAX_COLUMNS / shape.tap_count()).min(shape.max_group_width()))?;
    let block_count: usize = shape.groups.iter().map(|group| group.len().div_ceil(block_n)).sum();
    (block_count <= 2 * shape.groups.len()).then_some(block_n)
}

fn get_shared_bytes(patch_height: usize) -> usize {
    (patch_height * PATCH_WIDTH + MAX_COLUMNS) * STAGE_ROW_BYTES
}

/// Returns the greatest patch height with which two blocks fit on an SM, or else one block, and that block count.
fn select_patch_height(gpu: &Architecture) -> (usize, usize) {
    let mut candidates = [2, 1].into_iter().flat_map(|count| [16, 14, 12, 10, 8].map(|height| (height, count)));
    candidates
        .find(|&(height, count)| get_shared_bytes(height) + STATIC_SHARED_BYTES <= gpu.get_shared_budget(count))
        .expect("every architecture has shared memory for 8 rows")
}

pub(super) fn launch(launcher: &LaunchContext, operands: &Operands) -> Result<()> {
    let shape = operands.problem.shape;
    let block_n = select_block_n(shape).expect("the weight is packed for this kernel");
    let columns = ColumnTiling { tiles_per_group: 1, ..operands.tile_groups(block_n) };
    let (patch_height, blocks_per_sm) = select_patch_height(launcher.architecture());
    let patch_shape = [patch_height, PATCH_WIDTH];
    let spec = operands
        .make_spec(columns)
        .with("PATCH_HEIGHT", patch_height)
        .with("MIN_BLOCKS_PER_SM", if shape.dtype.size() == 2 { blocks_per_sm } else { 1 })
        .with_shared_bytes(get_shared_bytes(patch_height));
    let tiling =
        operands.geometry.make_tiling([0, 1].map(|axis| patch_shape[axis] + 1 - shape.window.get_extent(axis)));
    let block_count = tiling.tile_count as usize * operands.count_column_tiles(columns);
    let config = launcher.get_or_load_function(&spec)?.with_grid([block_count, 1]);
    // SAFETY: the spec and the parameters are from the same operands, whose weight is packed with the same result of
    // `select_block_n`. A tile is a patch without its halo.
    unsafe { launch_narrow(launcher, config, |tracker| NarrowParams { common: operands.make_params(tracker), tiling }) }
}
