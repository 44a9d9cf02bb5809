//! Conversion of features and weights to 8 bits, and the epilogue of the convolutions that read or write them.

pub(super) mod cpu;
mod epilogue;
mod format;
mod gpu;

pub(crate) use epilogue::{QuantizedEpilogue, Requantization};
pub use format::Precision;
pub(crate) use format::QuantizedFormat;
pub(super) use gpu::check_architecture;

use super::convert_dtype;
use crate::{
    base::{DType, Result, require},
    copy::make_contiguous_aligned,
    launch::{Context, LaunchContext},
    tensor::{Tensor, TensorView, check::arg},
};

/// The dtypes of the operands of a convolution that requantizes.
pub(super) const QUANTIZED_CONV_DTYPES: &[DType] = &[DType::I8, DType::F8E4M3, DType::F16, DType::BF16, DType::F32];

/// Returns a matrix of f16, bf16 or f32 `features` in `format`.
pub(crate) fn quantize_features(context: Context, features: TensorView, format: QuantizedFormat) -> Result<Tensor> {
    let dtypes = [DType::F16, DType::BF16, DType::F32];
    arg("features", features).on(context.device())?.dtype_in(&dtypes)?.shape(&[None::<usize>, None])?;
    let features = make_contiguous_aligned(context, features)?;
    match context {
        Context::Cpu(threads) => cpu::quantize_features(threads, features.view(), format),
        Context::Gpu(gpu) => gpu::quantize_features(&LaunchContext::new(gpu)?, features.view(), format),
    }
}

/// Returns a host `weight` in `precision`, and the scale of each output channel, which is its first axis. `ranges` has
/// a value for each of those. The default is the channel's maximum magnitude.
pub(crate) fn quantize_weight(
    weight: TensorView,
    precision: Precision,
    ranges: Option<&[f32]>,
) -> Result<(Tensor, Vec<f32>)> {
    let (contiguous, channel_count) = (make_contiguous_aligned(Context::CPU, weight)?, weight.shape()[0]);
    let row_len = weight.layout().len() / channel_count;
    let rows = convert_dtype(Context::CPU, contiguous.view().reshape(&[channel_count, row_len])?, DType::F32)?;
    let mut quantized = Tensor::zeros(&Context::CPU, precision.dtype(), weight.shape())?;
    let (mut scales, targets) = (Vec::new(), quantized.erased_mut()?.into_bytes()?.chunks_exact_mut(row_len));
    for (channel, (values, bytes)) in rows.as_slice::<f32>()?.chunks_exact(row_len).zip(targets).enumerate() {
        let is_finite = values.iter().all(|value| value.is_finite());
        require!(is_finite, "weight", "finite values to quantize", "others in output channel {channel}");
        let get_max_magnitude = || values.iter().fold(0.0, |maximum, value| value.abs().max(maximum));
        let range = ranges.map_or_else(get_max_magnitude, |ranges| ranges[channel]);
        let format = QuantizedFormat::new(precision, range);
        let (multiplier, limit) = (format.get_multiplier(), range.min(format.range));
        for (byte, value) in bytes.iter_mut().zip(values) {
            *byte = precision.encode_value(value.clamp(-limit, limit) * multiplier);
        }
        scales.push(format.get_scale());
    }
    Ok((quantized, scales))
}

/// Returns a host matrix of floats, or of 8-bit values without their scale, in f64.
pub(crate) fn decode_on_cpu(values: TensorView) -> Result<Tensor> {
    cpu::decode_values::<f64>(&crate::cpu::Rayon, values)
}
