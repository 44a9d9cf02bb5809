//! Dense 2D convolution of 8-bit values.

use super::{
    Conv2dWeight, Epilogue, PackedWeight, Problem, conv2d, get_pixel_pitch, gpu, infer_output_shape, make_pitched,
};
use crate::{
    base::{DType, Result, require},
    copy::{CowTensor, copy},
    launch::{Context, LaunchContext},
    ops::quantize::{QuantizedEpilogue, cpu},
    tensor::{TensorView, TensorViewMut, check::arg},
};

/// As [`conv2d_into`](super::conv2d_into), with a `weight` that was packed from 8-bit values of the dtype of `input`.
/// `output` must be a channel slice of a contiguous tensor.
pub(crate) fn quantized_conv2d_into(
    context: Context,
    input: TensorView,
    weight: &Conv2dWeight,
    epilogue: &QuantizedEpilogue,
    output: TensorViewMut,
) -> Result<()> {
    arg("input", input).on(context.device())?.dtype_in(&[DType::I8, DType::F8E4M3])?;
    match (context, &weight.packed) {
        (Context::Cpu(threads), _) => {
            let sums =
                conv2d(context, cpu::decode_values::<f64>(threads, input)?.erased(), weight, &Epilogue::default())?;
            epilogue.check(context, sums.shape())?;
            copy(context, cpu::apply_epilogue(threads, &sums, epilogue)?.erased(), output)
        }
        (Context::Gpu(gpu), PackedWeight::Gpu(packed)) if packed.device() == context.device() => {
            let shape = infer_output_shape(context, input, weight)?;
            epilogue.check(context, &shape)?;
            let dtype = epilogue.requantization.output_dtype;
            arg("output", output.view()).on(context.device())?.dtype(dtype)?.shape(&shape)?;
            if output.layout().is_empty() {
                return Ok(());
            }
            let is_pitched = get_pixel_pitch(output.view()).is_some();
            require!(is_pitched, "output", "a channel slice of a contiguous tensor", "{:?}", output.layout());
            let input = make_pitched(context, input)?;
            let residual = epilogue.residual.map(|residual| make_pitched(context, residual)).transpose()?;
            let problem = Problem {
                shape: &weight.shape,
                input: input.view(),
                vectors: epilogue.get_vectors(),
                residual: residual.as_ref().map(CowTensor::view),
                epsilon: 0.0,
                activation: epilogue.activation,
                requantization: Some(epilogue.requantization),
            };
            gpu::forward(&LaunchContext::new(gpu)?, &problem, packed, &output)
        }
        _ => Err(super::make_device_error(context)),
    }
}
