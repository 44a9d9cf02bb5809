//! Launching the depthwise kernels.

use super::{
    forward_params::{ForwardParams, allocate_output},
    split_k::{PairGradientParams, PairSplits, SplitKPartition, reduce_partials},
};
use crate::{
    base::{DType, Result, require},
    copy::get_common_alignment,
    launch::{KernelSpec, LaunchContext, define_kernel},
    map::PairLists,
    ops::{Activation, conv::Problem},
    runtime::Architecture,
    tensor::{Tensor, TensorView},
};

/// The maximum static shared memory of the forward kernel, most of which is its pair lists.
const MAX_STATIC_SHARED_BYTES: usize = 43 << 10;
const MAX_WEIGHT_BYTES: usize = 56 << 10;

define_kernel! {
    path = "conv/depthwise_forward.cu";
    test_constants = "DTYPE=2 C_IN=64 C_OUT=64 NUM_TAPS=27 BLOCK_N=64 ACTIVATION=0 VECTOR_SIZE=8 LANES_PER_ROW=8 \
        SHARED_BYTES=3888";
    struct DepthwiseForwardParams {
        ..forward: ForwardParams,
    }
    /// # Safety
    /// `forward` must be valid for the kernel's constants, with a weight of shape `[C_OUT, NUM_TAPS, 1]`. The grid must
    /// have one row of blocks per `BLOCK_N` channels.
    unsafe fn launch_depthwise_forward;
}

define_kernel! {
    path = "conv/depthwise_weight_gradient.cu";
    test_constants = "DTYPE=2 C_OUT=64 VECTOR_SIZE=8 LANES_PER_ROW=8";
    struct DepthwiseWeightGradientParams {
        ..common: PairGradientParams,
    }
    /// # Safety
    /// `common` must be valid for partials of 16 bytes per channel, and the grid must have one row of blocks per split.
    unsafe fn launch_depthwise_weight_gradient;
}

/// How the lanes of a row divide the channels of a block.
#[derive(Clone, Copy)]
struct RowTiling {
    vector_size: usize,
    lanes_per_row: usize,
}

impl RowTiling {
    /// Covers up to one cache line.
    fn select(dtype: DType, channel_count: usize) -> Self {
        let vector_bytes = get_common_alignment([channel_count * dtype.size()]);
        let vector_size = vector_bytes / dtype.size();
        Self {
            vector_size,
            lanes_per_row: (channel_count / vector_size).next_power_of_two().min(128 / vector_bytes).min(32),
        }
    }

    fn block_n(self) -> usize {
        self.vector_size * self.lanes_per_row
    }
}

fn make_forward_spec(
    dtype: DType,
    channel_count: usize,
    tap_count: usize,
    activation: Activation,
    gpu: &Architecture,
) -> Result<(KernelSpec<DepthwiseForwardParams>, RowTiling)> {
    let max_weight_bytes = MAX_WEIGHT_BYTES.min(gpu.shared_bytes_per_block - MAX_STATIC_SHARED_BYTES);
    require!(
        tap_count * dtype.size() <= max_weight_bytes,
        "weight",
        "at most {max_weight_bytes} bytes per channel of a depthwise layer on this GPU",
        "{tap_count} taps of {dtype}"
    );
    let mut tiling = RowTiling::select(dtype, channel_count);
    let get_weight_bytes = |RowTiling { vector_size, lanes_per_row }| {
        tap_count * (lanes_per_row + usize::from(lanes_per_row > 1)) * vector_size * dtype.size()
    };
    while get_weight_bytes(tiling) > max_weight_bytes {
        *if tiling.lanes_per_row > 1 { &mut tiling.lanes_per_row } else { &mut tiling.vector_size } /= 2;
    }
    let spec = KernelSpec::new()
        .with_dtype(dtype)
        .with("C_IN", channel_count)
        .with("C_OUT", channel_count)
        .with("NUM_TAPS", tap_count)
        .with("VECTOR_SIZE", tiling.vector_size)
        .with("LANES_PER_ROW", tiling.lanes_per_row)
        .with("BLOCK_N", tiling.block_n())
        .with("ACTIVATION", activation.kernel_constant())
        .with_shared_bytes(get_weight_bytes(tiling));
    Ok((spec, tiling))
}

fn make_gradient_spec(dtype: DType, channel_count: usize) -> (KernelSpec<DepthwiseWeightGradientParams>, RowTiling) {
    let tiling = RowTiling::select(dtype, channel_count);
    let spec = KernelSpec::new().with_dtype(dtype).with("C_OUT", channel_count);
    (spec.with("VECTOR_SIZE", tiling.vector_size).with("LANES_PER_ROW", tiling.lanes_per_row), tiling)
}

pub(in crate::ops::conv) fn forward(launcher: &LaunchContext, problem: &Problem) -> Result<Tensor> {
    let (dtype, channel_count) = (problem.features.dtype(), problem.features.shape()[1]);
    let (spec, tiling) = make_forward_spec(
        dtype,
        channel_count,
        problem.table.tap_count(),
        problem.activation,
        launcher.architecture(),
    )?;
    let (function, n_tile_count) = (launcher.get_or_load_function(&spec)?, channel_count.div_ceil(tiling.block_n()));
    let max_block_count = (function.resident_block_count() / n_tile_count).max(1);
    let grid =
        [function.get_block_count(problem.table.row_count() * tiling.lanes_per_row).min(max_block_count), n_tile_count];
    let output = allocate_output(launcher, problem)?;
    // SAFETY: `spec` has the dtype, the channels and the taps of the depthwise `problem`, for which `output` is
    // allocated.
    unsafe {
        launch_depthwise_forward(launcher, function.with_grid(grid), |tracker| DepthwiseForwardParams {
            forward: ForwardParams::new(tracker, problem, &output),
        })
    }?;
    Ok(output)
}

pub(in crate::ops::conv) fn weight_gradient(
    launcher: &LaunchContext,
    gradient: TensorView,
    features: TensorView,
    pairs: PairLists,
    result_dtype: DType,
) -> Result<Tensor> {
    let (accumulator, channel_count) = (gradient.dtype().accumulator(), gradient.shape()[1]);
    let tap_count = pairs.tap_count();
    let (spec, tiling) = make_gradient_spec(gradient.dtype(), channel_count);
    let (function, n_tile_count) = (launcher.get_or_load_function(&spec)?, channel_count.div_ceil(tiling.block_n()));
    let splits @ PairSplits { split_count, .. } =
        PairSplits::new(pairs, function.resident_block_count() / n_tile_count, 128);
    let partials =
        launcher.allocate_uninit(accumulator, &[split_count + tap_count, channel_count, 16 / accumulator.size()])?;
    // SAFETY: both operands are packed, with `channel_count` channels, and there is a partial of 16 bytes per channel
    // for each split and each tap.
    unsafe {
        launch_depthwise_weight_gradient(launcher, function.with_grid([n_tile_count, split_count]), |tracker| {
            DepthwiseWeightGradientParams {
                common: PairGradientParams::new(tracker, [&gradient, &features], splits, &partials),
            }
        })?;
        let partition = SplitKPartition::Pairs(splits);
        reduce_partials(launcher, &partials, partition, [channel_count, tap_count, 1], result_dtype)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        base::DType::*,
        map::MAX_TAPS,
        runtime::{
            assert_compiles,
            jit::{compile_tests::compile_for_test, cubin::Cubin},
        },
    };

    #[test]
    fn kernels_compile() {
        for (dtype, channel_count, tap_count) in
            [(F16, 64, 27), (BF16, 72, 343), (F32, 1, 3), (F16, 129, 125), (F64, 8, MAX_TAPS)]
        {
            let activation = if channel_count == 1 { Activation::Sigmoid } else { Activation::Relu };
            let gpu = Architecture::get_or_default(80);
            let forward = make_forward_spec(dtype, channel_count, tap_count, activation, gpu).unwrap().0;
            assert_compiles(&[forward.key, make_gradient_spec(dtype, channel_count).0.key], &[80, 90]);
        }
    }

    #[test]
    fn largest_forward_kernels_fit_turing() {
        let gpu = Architecture::get_or_default(75);
        for (dtype, channel_count, tap_count) in [(F16, 129, 325), (F16, 64, 149), (F32, 8, MAX_TAPS), (F64, 1, 2688)] {
            let key = make_forward_spec(dtype, channel_count, tap_count, Activation::Relu, gpu).unwrap().0.key;
            let static_bytes = Cubin::parse(&compile_for_test(&key, 75), &key, 75).get_static_shared_bytes();
            assert!(static_bytes > 0 && static_bytes + key.shared_bytes() <= gpu.shared_bytes_per_block, "{key}");
        }
        let error = make_forward_spec(F64, 8, MAX_TAPS, Activation::Relu, gpu).err().unwrap();
        assert!(error.to_string().contains("at most 21504 bytes per channel"), "{error}");
    }
}
