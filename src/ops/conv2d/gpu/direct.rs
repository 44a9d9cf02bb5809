//! Launching the kernel for depthwise layers, and for others whose groups have few input channels.

use super::params::{ColumnTiling, Conv2dParams, Operands, get_pixel_alignment};
use crate::{
    base::Result,
    copy::get_common_alignment,
    launch::{LaunchContext, define_kernel},
    runtime::constants::DIRECT_POSITIONS_PER_THREAD,
};

define_kernel! {
    path = "conv2d/direct.cu";
    test_constants = "DTYPE=2 C_IN=1 C_OUT=96 NUM_TAPS=49 BLOCK_N=64 ACTIVATION=0 NUM_PHASES=1 NUM_GROUPS=1 \
        N_TILES_PER_GROUP=2 STORE_ALIGNMENT=16 HAS_RESIDUAL=0 FIXED_SLOPE=1 \
        BLOCK_SIZE=128 IS_DEPTHWISE=1 VECTOR_SIZE=8";
    struct DirectParams {
        ..common: Conv2dParams,
    }
    /// # Safety
    /// `common` must be valid for the kernel's constants. `VECTOR_SIZE` must divide `C_OUT`, and each input pixel must
    /// be aligned to a vector.
    unsafe fn launch_direct;
}

const BLOCK_SIZE: usize = 128;
/// The maximum bytes of one pixel that a block computes.
const MAX_BLOCK_ROW_BYTES: usize = 128;

pub(super) fn launch(launcher: &LaunchContext, operands: &Operands) -> Result<()> {
    let (shape, element_size) = (operands.problem.shape, operands.problem.shape.dtype.size());
    let vector_bytes =
        get_common_alignment([get_pixel_alignment(operands.problem.input), shape.c_out() * element_size]);
    let vector_size = if shape.is_depthwise() { vector_bytes / element_size } else { 1 };
    let block_n = shape.c_out().next_power_of_two().min(MAX_BLOCK_ROW_BYTES / element_size);
    let columns = ColumnTiling { block_n, group_count: 1, tiles_per_group: shape.c_out().div_ceil(block_n) };
    let spec = operands
        .make_spec(columns)
        .with("BLOCK_SIZE", BLOCK_SIZE)
        .with("IS_DEPTHWISE", shape.is_depthwise().into())
        .with("VECTOR_SIZE", vector_size);
    let positions_per_block = BLOCK_SIZE * vector_size / block_n * DIRECT_POSITIONS_PER_THREAD;
    let block_count =
        operands.geometry.position_count().div_ceil(positions_per_block) * operands.count_column_tiles(columns);
    let config = launcher.get_or_load_function(&spec)?.with_grid([block_count, 1]);
    // SAFETY: the spec and the parameters are from the same operands, whose weight is packed for this kernel.
    // `vector_size` is derived from the input's alignment and the channel count.
    unsafe { launch_direct(launcher, config, |tracker| DirectParams { common: operands.make_params(tracker) }) }
}
