//! Launching the portable implicit GEMM.

use super::params::{Conv2dParams, Operands};
use crate::{
    base::Result,
    launch::{LaunchContext, define_kernel},
    ops::conv::gpu::heuristics::{ProblemShape, Sm80Config, uses_tf32},
    runtime::constants::CONV_TILE_ROWS,
};

define_kernel! {
    path = "conv2d/sm80_forward.cu";
    test_constants = "DTYPE=2 C_IN=32 C_OUT=64 NUM_TAPS=9 BLOCK_N=32 ACTIVATION=0 NUM_PHASES=4 NUM_GROUPS=2 \
        N_TILES_PER_GROUP=1 STORE_ALIGNMENT=16 HAS_RESIDUAL=1 FIXED_SLOPE=2 \
        WARP_M=32 WARP_N=32 STAGE_ROW_BYTES=128 NUM_STAGES=2 SKIPS_ROW_GROUPS=0 MIN_BLOCKS_PER_SM=2 SHARED_BYTES=40960";
    struct Sm80Params {
        ..common: Conv2dParams,
    }
    /// # Safety
    /// `common` must be valid for the kernel's constants.
    unsafe fn launch_sm80_forward;
}

pub(super) fn launch(launcher: &LaunchContext, operands: &Operands) -> Result<()> {
    let (dtype, c_in, c_out) =
        (operands.problem.shape.dtype, operands.weight.c_in, operands.problem.shape.max_group_width());
    let uses_tf32 = uses_tf32(launcher, dtype);
    let config =
        Sm80Config::select(ProblemShape { dtype, uses_tf32, c_in, c_out, tap_count: 1 }, launcher.architecture(), true);
    let columns = operands.tile_groups(config.block_n);
    let spec = operands.make_spec(columns).with("USES_TF32", uses_tf32.into());
    let spec = config.add_constants(spec.with_shared_bytes(config.get_shared_bytes()));
    let block_count =
        operands.geometry.position_count().div_ceil(CONV_TILE_ROWS) * operands.count_column_tiles(columns);
    let config = launcher.get_or_load_function(&spec)?.with_grid([block_count, 1]);
    // SAFETY: the spec and the parameters are from the same operands, whose weight is packed for an implicit GEMM.
    unsafe { launch_sm80_forward(launcher, config, |tracker| Sm80Params { common: operands.make_params(tracker) }) }
}
