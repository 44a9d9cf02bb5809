//! The gradient of an operand that an expression broadcasts, or reads by channel indices.

use super::convert_dtype;
use crate::{
    base::{DType, Result, require},
    launch::Context,
    ops::{ChannelGroups, ChannelReduce, IndexValidation, Reduce, reduce_channels, scatter_rows, sum_valid_rows},
    tensor::{Tensor, TensorView, check::arg},
};

/// Sums `gradient`, which has a value for each element of an expression's result, into the elements of the operand that
/// they read. `channel_indices` are those of the operand, and must be in range.
///
/// `row_count` is one int32 element: the number of rows of `gradient` that precede the padding.
pub fn reduce_operand_gradient(
    context: Context,
    gradient: TensorView,
    operand_shape: [usize; 2],
    channel_indices: Option<TensorView<i32>>,
    row_count: Option<TensorView>,
    result_dtype: DType,
) -> Result<Tensor> {
    arg("gradient", gradient).on(context.device())?.dtype_in(DType::FLOATS)?.shape(&[None, None])?;
    let (shape @ [capacity, channel_count], [operand_rows, operand_channels]) = (gradient.shape_array(), operand_shape);
    let is_broadcastable = [1, capacity].contains(&operand_rows)
        && ([1, channel_count].contains(&operand_channels) || channel_indices.is_some());
    require!(is_broadcastable, "operand_shape", "a shape that broadcasts to {shape:?}", "{operand_shape:?}");

    let mut reduced = None;
    if operand_rows == 1 {
        let sum = sum_valid_rows(context, gradient, row_count, gradient.dtype().accumulator())?;
        reduced = Some(sum.reshape(&[1, channel_count])?);
    }
    let values = reduced.as_ref().map_or(gradient, Tensor::erased);
    if operand_channels == 1 && channel_count > 1 {
        reduced = Some(reduce_channels(
            context,
            values,
            ChannelGroups { size: channel_count, stride: 1 },
            ChannelReduce::Sum,
        )?);
    } else if let Some(indices) = channel_indices.filter(|_| operand_channels > 1) {
        let (columns, indices) = (values.permute(&[1, 0])?, indices.erase());
        let sums = scatter_rows(context, columns, indices, operand_channels, Reduce::Sum, IndexValidation::Skip)?;
        reduced = Some(sums.permute(&[1, 0])?);
    }
    match reduced {
        Some(reduced) if reduced.dtype() == result_dtype && reduced.layout().is_contiguous() => Ok(reduced),
        _ => convert_dtype(context, reduced.as_ref().map_or(gradient, Tensor::erased), result_dtype),
    }
}
