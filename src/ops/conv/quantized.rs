//! Sparse convolution that reads or writes 8-bit values.

use super::{Epilogue, Problem, conv, gpu};
use crate::{
    base::Result,
    copy::{CowTensor, make_contiguous_aligned},
    launch::{Context, GpuContext, LaunchContext},
    map::KernelMap,
    ops::quantize::{QUANTIZED_CONV_DTYPES, QuantizedEpilogue, cpu},
    tensor::{Tensor, TensorView, TensorViewMut, check::arg},
};

/// Checks the arguments of [`quantized_conv`], and returns the shape of its result.
fn check_arguments(
    context: Context,
    [features, weight]: [TensorView; 2],
    map: &KernelMap,
    epilogue: &QuantizedEpilogue,
) -> Result<[usize; 2]> {
    map.require_on(context)?;
    arg("features", features)
        .on(context.device())?
        .dtype_in(QUANTIZED_CONV_DTYPES)?
        .shape(&[Some(map.input_rows()), None])?;
    arg("weight", weight).like(features)?.shape(&[None, Some(map.table.tap_count()), Some(features.shape()[1])])?;
    let shape = [map.table.row_count(), weight.shape()[0]];
    epilogue.check(context, &shape).map(|()| shape)
}

/// As [`conv`], with an `[out, taps, in]` weight that has the dtype of `features`. The dtypes of the features, the
/// residual and the output are independent. Sums of int8 products are exact, unless they overflow 32 bits.
pub(crate) fn quantized_conv(
    context: Context,
    features: TensorView,
    weight: TensorView,
    map: &KernelMap,
    epilogue: &QuantizedEpilogue,
) -> Result<Tensor> {
    let shape = check_arguments(context, [features, weight], map, epilogue)?;
    match context {
        _ if shape[0] == 0 => context.allocate_uninit(epilogue.requantization.output_dtype, &shape),
        Context::Cpu(threads) => {
            let is_f32 = cpu::has_exact_f32_sums(features, weight);
            let decode_values = if is_f32 { cpu::decode_values::<f32> } else { cpu::decode_values::<f64> };
            let (features, weight) = (decode_values(threads, features)?, decode_values(threads, weight)?);
            let sums = conv(context, features.erased(), weight.erased(), map, &Epilogue::default())?;
            cpu::apply_epilogue(threads, &sums, epilogue)
        }
        Context::Gpu(gpu) => {
            let mut output = context.allocate_uninit(epilogue.requantization.output_dtype, &shape)?;
            launch_quantized_conv(gpu, [features, weight], map, epilogue, output.erased_mut()?)?;
            Ok(output)
        }
    }
}

/// As [`quantized_conv`]. `output` may be a range of the channels of a wider matrix, if its rows are aligned to 16 bytes.
pub(crate) fn quantized_conv_into(
    gpu: &dyn GpuContext,
    features: TensorView,
    weight: TensorView,
    map: &KernelMap,
    epilogue: &QuantizedEpilogue,
    output: TensorViewMut,
) -> Result<()> {
    let [row_count, _] = check_arguments(Context::Gpu(gpu), [features, weight], map, epilogue)?;
    if row_count == 0 { Ok(()) } else { launch_quantized_conv(gpu, [features, weight], map, epilogue, output) }
}

/// The arguments must have passed [`check_arguments`], and `map` must have output rows.
fn launch_quantized_conv(
    gpu: &dyn GpuContext,
    [features, weight]: [TensorView; 2],
    map: &KernelMap,
    epilogue: &QuantizedEpilogue,
    output: TensorViewMut,
) -> Result<()> {
    let make_packed = |view| make_contiguous_aligned(Context::Gpu(gpu), view);
    let (features, weight) = (make_packed(features)?, make_packed(weight)?);
    let residual = epilogue.residual.map(make_packed).transpose()?;
    let problem = Problem {
        features: features.view(),
        weight: weight.view(),
        table: &map.table,
        vectors: epilogue.get_vectors(),
        residual: residual.as_ref().map(CowTensor::view),
        epsilon: 0.0,
        activation: epilogue.activation,
        requantization: Some(epilogue.requantization),
    };
    gpu::forward_into(&LaunchContext::new(gpu)?, &problem, output)
}
