//! Launching the kernel that confines a NaN or an infinity to its own group.

use super::forward_params::ForwardParams;
use crate::{
    base::{DType, Result},
    copy::get_common_alignment,
    launch::{KernelSpec, LaunchContext, define_kernel},
    ops::{Activation, conv::Problem},
    tensor::TensorViewMut,
};

const LANES_PER_ROW: usize = 8;

define_kernel! {
    path = "conv/grouped_nan_fixup.cu";
    test_constants = "DTYPE=2 C_IN=64 C_OUT=64 NUM_TAPS=27 BLOCK_N=64 ACTIVATION=0 GROUP_C_IN=4 GROUP_C_OUT=4 \
        VECTOR_SIZE=8";
    struct GroupedNanFixupParams {
        ..forward: ForwardParams,
    }
    /// # Safety
    /// `forward` must be valid for the kernel's constants, with a weight of shape `[C_OUT, NUM_TAPS, GROUP_C_IN]` and
    /// an initialized output.
    unsafe fn launch_grouped_nan_fixup;
}

/// Returns the spec for a weight of shape `[c_out, tap_count, group_c_in]`, and its `BLOCK_N`.
fn make_spec(
    dtype: DType,
    [c_out, tap_count, group_c_in]: [usize; 3],
    group_count: usize,
    activation: Activation,
) -> (KernelSpec<GroupedNanFixupParams>, usize) {
    let vector_size = get_common_alignment([c_out * dtype.size()]) / dtype.size();
    let block_n = vector_size * LANES_PER_ROW;
    let spec = KernelSpec::new()
        .with_dtype(dtype)
        .with("C_IN", group_count * group_c_in)
        .with("C_OUT", c_out)
        .with("GROUP_C_IN", group_c_in)
        .with("GROUP_C_OUT", c_out / group_count)
        .with("NUM_TAPS", tap_count)
        .with("VECTOR_SIZE", vector_size)
        .with("BLOCK_N", block_n)
        .with("ACTIVATION", activation.kernel_constant());
    (spec, block_n)
}

/// Recomputes each NaN in the packed `output` of the grouped `problem` from its own group alone.
pub(in crate::ops::conv) fn recompute_nan_outputs(
    launcher: &LaunchContext,
    problem: &Problem,
    group_count: usize,
    output: TensorViewMut,
) -> Result<()> {
    let (spec, block_n) =
        make_spec(problem.features.dtype(), problem.weight.shape_array(), group_count, problem.activation);
    let function = launcher.get_or_load_function(&spec)?;
    let grid = [
        function.get_block_count(problem.table.row_count() * LANES_PER_ROW),
        problem.weight.shape()[0].div_ceil(block_n),
    ];
    // SAFETY: `spec` has the dtype, the channels, the groups and the taps of `problem`, whose result `output` holds.
    unsafe {
        launch_grouped_nan_fixup(launcher, function.with_grid(grid), |tracker| GroupedNanFixupParams {
            forward: ForwardParams::new(tracker, problem, &output),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{base::DType::*, runtime::assert_compiles};

    #[test]
    fn kernels_compile() {
        let layers = [(F16, [64, 27, 4], 16), (BF16, [10, 343, 1], 5), (F32, [6, 1, 2], 6), (F64, [129, 8, 5], 43)];
        let kernels = layers.map(|(dtype, weight_shape, group_count)| {
            let activation = if group_count == 5 { Activation::Sigmoid } else { Activation::Relu };
            make_spec(dtype, weight_shape, group_count, activation).0.key
        });
        assert_compiles(&kernels, &[80, 90]);
    }
}
