//! The epilogue of a convolution that reads or writes 8-bit values.

use super::QUANTIZED_CONV_DTYPES;
use crate::{
    base::{DType, Result, require},
    launch::Context,
    ops::Activation,
    tensor::{
        TensorView,
        check::{arg, optional},
    },
};

/// The dtype of a convolution's output, and the factors that apply if the residual or the output has 8 bits.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Requantization {
    pub output_dtype: DType,
    pub output_multiplier: f32,
    pub residual_scale: f32,
}

/// `activation(sum * scale + shift + residual * residual_scale) * output_multiplier`, in f32 with fused multiply-adds.
#[derive(Clone, Copy, Debug)]
pub(crate) struct QuantizedEpilogue<'a> {
    /// The scale, which includes those of the input and of the weight, and the shift.
    pub affine: [TensorView<'a>; 2],
    pub residual: Option<TensorView<'a>>,
    pub activation: Activation,
    pub requantization: Requantization,
}

impl<'a> QuantizedEpilogue<'a> {
    /// Checks the operands against an output of `shape`, whose last axis is the channels.
    pub(in crate::ops) fn check(&self, context: Context, shape: &[usize]) -> Result<()> {
        let (device, dtype) = (context.device(), self.requantization.output_dtype);
        for (name, vector) in ["scale", "shift"].into_iter().zip(self.affine) {
            arg(name, vector).on(device)?.dtype(DType::F32)?.shape(&shape[shape.len() - 1..])?.contiguous()?;
        }
        optional("residual", self.residual).on(device)?.dtype_in(QUANTIZED_CONV_DTYPES)?.shape(shape)?;
        require!(QUANTIZED_CONV_DTYPES.contains(&dtype), "output", "int8, or a float of 8 to 32 bits", "{dtype}");
        Ok(())
    }

    /// Returns the bias, mean, variance, scale and shift of the equivalent [`Epilogue`](crate::ops::Epilogue).
    pub(in crate::ops) fn get_vectors(&self) -> [Option<TensorView<'a>>; 5] {
        [None, None, None, Some(self.affine[0]), Some(self.affine[1])]
    }
}
