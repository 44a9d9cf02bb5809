//! Elementwise ops.

pub(super) mod arithmetic;
pub(super) mod cast;
mod conversion;
mod cpu;
mod derivative;
mod expression;
mod gpu;
mod lowering;
mod operand_gradient;
mod operators;
mod random;

pub use conversion::convert_tensors;
pub(crate) use conversion::{RelativePair, convert_relative_tensors};
pub use expression::{Expression, MAX_OPERANDS, MAX_TERMS, Term};
pub(crate) use expression::{MAX_FUSED_OPERANDS, MAX_FUSED_TERMS};
use lowering::Program;
pub use operand_gradient::reduce_operand_gradient;
pub use operators::{BinaryOp, UnaryOp};

use crate::{
    base::{DType, Result, require},
    launch::{Context, LaunchContext},
    tensor::{
        Tensor, TensorView, TensorViewMut,
        check::{arg, optional},
    },
};

/// A matrix that an [`Expression`] reads.
#[derive(Clone, Copy, Debug)]
pub struct Operand<'a> {
    /// `[rows or 1, channels or 1]`, with any strides. An axis of size 1 is broadcast.
    pub values: TensorView<'a>,
    /// A contiguous `[channels]` vector. Output channel `c` reads channel `channel_indices[c]` of `values`, which may
    /// then have any positive channel count. Each index is clamped to the valid range.
    pub channel_indices: Option<TensorView<'a, i32>>,
}

impl<'a> From<TensorView<'a>> for Operand<'a> {
    fn from(values: TensorView<'a>) -> Self {
        Self { values, channel_indices: None }
    }
}

impl Operand<'_> {
    fn check_compatible(&self, index: usize, output: TensorView) -> Result<()> {
        let [row_count, channel_count] = output.shape_array();
        arg("operand", self.values).on(output.device())?.shape(&[None, None])?;
        optional("channel_indices", self.channel_indices).on(output.device())?.shape(&[channel_count])?.contiguous()?;
        let shape @ [operand_rows, operand_channels] = self.values.shape_array();
        let has_valid_channels =
            [1, channel_count].contains(&operand_channels) || (self.channel_indices.is_some() && operand_channels > 0);
        require!(
            [1, row_count].contains(&operand_rows) && has_valid_channels,
            "operand {index}",
            "a shape that broadcasts to [{row_count}, {channel_count}]",
            "{shape:?}"
        );
        Ok(())
    }
}

/// Evaluates `expression` for each element of the matrix `output`, in one pass over memory. It allocates no tensor.
pub fn evaluate_into(
    context: Context,
    expression: &Expression,
    operands: &[Operand],
    output: TensorViewMut,
) -> Result<()> {
    let dtype = expression.infer_dtype(&operands.iter().map(|operand| operand.values.dtype()).collect::<Vec<_>>())?;
    arg("output", output.view()).on(context.device())?.dtype(dtype)?.shape(&[None, None])?;
    operands.iter().enumerate().try_for_each(|(index, operand)| operand.check_compatible(index, output.view()))?;
    let program = Program::new(expression);
    match context {
        Context::Cpu(threads) => cpu::evaluate_into(threads, &program, operands, output),
        // SAFETY: the expression, the operands and the output are checked above.
        Context::Gpu(gpu) => unsafe { gpu::evaluate_into(&LaunchContext::new(gpu)?, &program, operands, output) },
    }
}

/// Evaluates `terms` in the accumulator of the first operand, and returns a matrix of its shape in `dtype`.
///
/// An index below `operands.len()` refers to that operand, and the following indices to `terms`.
pub(super) fn evaluate_floats(
    context: Context,
    operands: &[TensorView],
    terms: &[Term],
    dtype: DType,
) -> Result<Tensor> {
    let (count, accumulator) = (operands.len(), operands[0].dtype().accumulator());
    let loads = operands.iter().enumerate().map(|(index, operand)| (Term::Operand(index), operand.dtype()));
    let computed = (0..count).map(Term::Cast).chain(terms.iter().map(|term| term.map_arguments(|index| count + index)));
    let mut expression = Expression { terms: loads.chain(computed.map(|term| (term, accumulator))).collect() };
    expression.terms.push((Term::Cast(expression.terms.len() - 1), dtype));
    let mut result = context.allocate_uninit(dtype, operands[0].shape())?;
    let operands = Vec::from_iter(operands.iter().map(|&operand| operand.into()));
    evaluate_into(context, &expression, &operands, result.erased_mut()?).map(|()| result)
}

/// Returns a contiguous copy of the matrix `values` in `dtype`.
pub(crate) fn convert_dtype(context: Context, values: TensorView, dtype: DType) -> Result<Tensor> {
    let expression = Expression { terms: vec![(Term::Operand(0), values.dtype()), (Term::Cast(0), dtype)] };
    let mut converted = context.allocate_uninit(dtype, values.shape())?;
    evaluate_into(context, &expression, &[values.into()], converted.erased_mut()?).map(|()| converted)
}
