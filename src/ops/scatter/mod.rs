//! Reducing rows by an index, in a fixed order.

mod cpu;
mod gpu;

use super::{
    Reduce,
    cpu::dispatch_accumulator,
    gather::{IndexValidation, check_index_vector, gather_rows},
    validate::{check_float_matrix, check_matrix_like},
};
use crate::{
    base::{Result, require},
    copy::copy,
    launch::{Context, LaunchContext},
    map::{BackwardMap, MAX_ROWS},
    tensor::{Tensor, TensorView, TensorViewMut, check::arg},
};

/// Adds to each row of the packed `target` the reduction of the source rows that the packed `index` maps to it. Without
/// `index`, `target` has one row, which receives all source rows.
fn reduce_into(
    context: Context,
    source: TensorView,
    index: Option<TensorView>,
    reduction: Reduce,
    target: TensorViewMut,
    validation: IndexValidation,
) -> Result<()> {
    require!(target.shape()[0] <= MAX_ROWS, "rows", "at most {MAX_ROWS}", "{}", target.shape()[0]);
    match context {
        Context::Cpu(threads) => {
            dispatch_accumulator!(source.dtype(), cpu::reduce_into(threads, source, index, reduction, target))
        }
        Context::Gpu(gpu) => gpu::reduce_into(&LaunchContext::new(gpu)?, source, index, reduction, target, validation),
    }
}

/// Adds each row of `source` to the row of `target` at an int32 or int64 `index`. Rows with equal indices are summed in
/// a fixed order and rounded once. -1 skips a row. Any other value out of range is an error that leaves `target`
/// unchanged. On the GPU it synchronizes with that check.
///
/// ```
/// use sparsevox::{Context, TensorView, TensorViewMut, ops::scatter_add};
/// let mut totals = [100.0f32, 200.0];
/// let (source, index) = (TensorView::new(&[1.0f32, 2.0, 4.0], &[3, 1])?, TensorView::new(&[1, -1, 1], &[3])?);
/// scatter_add(Context::CPU, source, index, TensorViewMut::new(&mut totals, &[2, 1])?)?;
/// assert_eq!(totals, [100.0, 205.0]);
/// # Ok::<(), sparsevox::Error>(())
/// ```
pub fn scatter_add<T, I>(
    context: Context,
    source: TensorView<T>,
    index: TensorView<I>,
    target: TensorViewMut<T>,
) -> Result<()> {
    let source = check_float_matrix(context, "source", source, None)?;
    let (source, target) = (source.view(), target.erase());
    let index = check_index_vector(context, index, Some(source.shape()[0]))?;
    arg("target", target.view()).like(source)?.shape(&[None, Some(source.shape()[1])])?;
    if target.view().is_contiguous_aligned() {
        return reduce_into(context, source, Some(index.view()), Reduce::Sum, target, IndexValidation::Check);
    }
    let mut packed = target.view().copy_to(context)?;
    reduce_into(context, source, Some(index.view()), Reduce::Sum, packed.erased_mut()?, IndexValidation::Check)?;
    copy(context, packed.erased(), target)
}

/// Returns a matrix of `row_count` rows, each the reduction of the rows of `source` that `index` maps to it, as in
/// [`scatter_add`]. It implements global pooling, dynamic voxelization, merging duplicates and adding sparse tensors.
pub fn scatter<T, I>(
    context: Context,
    source: TensorView<T>,
    index: TensorView<I>,
    row_count: usize,
    reduction: Reduce,
) -> Result<Tensor> {
    scatter_rows(context, source.erase(), index.erase(), row_count, reduction, IndexValidation::Check)
}

pub(crate) fn scatter_rows(
    context: Context,
    source: TensorView,
    index: TensorView,
    row_count: usize,
    reduction: Reduce,
    validation: IndexValidation,
) -> Result<Tensor> {
    require!(row_count <= MAX_ROWS, "rows", "at most {MAX_ROWS}", "{row_count}");
    let source = check_float_matrix(context, "source", source, None)?;
    let source = source.view();
    let index = check_index_vector(context, index, Some(source.shape()[0]))?;
    let mut output = Tensor::zeros(&context, source.dtype(), &[row_count, source.shape()[1]])?;
    reduce_into(context, source, Some(index.view()), reduction, output.erased_mut()?, validation)?;
    Ok(output)
}

/// Returns the gradient of [`scatter`] with respect to its `source`, from the `gradient` of its result, `reduced`. Of
/// rows that tie for a maximum, the first (lowest row index) receives the gradient.
pub fn scatter_gradient<T, I>(
    context: Context,
    gradient: TensorView<T>,
    source: TensorView<T>,
    index: TensorView<I>,
    reduced: TensorView<T>,
    reduction: Reduce,
) -> Result<Tensor> {
    let (gradient, source, index) = (gradient.erase(), source.erase(), index.erase());
    scatter_rows_gradient(context, gradient, source, index, reduced.erase(), reduction, IndexValidation::Check)
}

pub(crate) fn scatter_rows_gradient(
    context: Context,
    gradient: TensorView,
    source: TensorView,
    index: TensorView,
    reduced: TensorView,
    reduction: Reduce,
    validation: IndexValidation,
) -> Result<Tensor> {
    let gradient = check_float_matrix(context, "gradient", gradient, None)?;
    let (gradient, index) = (gradient.view(), check_index_vector(context, index, None)?);
    let index = index.view();
    let maxima = match reduction {
        Reduce::Sum => return gather_rows(context, gradient, index, validation),
        Reduce::Mean => None,
        Reduce::Max => Some([
            check_matrix_like(context, "source", source, index.shape()[0], gradient)?,
            check_matrix_like(context, "reduced", reduced, gradient.shape()[0], gradient)?,
        ]),
    };
    let maxima = maxima.as_ref().map(|[source, reduced]| [source.view(), reduced.view()]);
    match context {
        Context::Cpu(threads) => {
            dispatch_accumulator!(gradient.dtype(), cpu::compute_scatter_gradient(threads, gradient, index, maxima))
        }
        Context::Gpu(gpu) => {
            gpu::compute_scatter_gradient(&LaunchContext::new(gpu)?, gradient, index, maxima, validation)
        }
    }
}

/// Returns the sum of the rows of `matrix` as a vector, which is the gradient of a bias.
pub fn sum_rows<T>(context: Context, matrix: TensorView<T>) -> Result<Tensor> {
    let matrix = check_float_matrix(context, "matrix", matrix, None)?;
    let (matrix, channel_count) = (matrix.view(), matrix.view().shape()[1]);
    let mut output = Tensor::zeros(&context, matrix.dtype(), &[1, channel_count])?;
    reduce_into(context, matrix, None, Reduce::Sum, output.erased_mut()?, IndexValidation::Check)?;
    output.reshape(&[channel_count])
}

/// Adds each overflow row of `table_gradient`, which has the rows of the reverse table, to its input row, and returns
/// the input rows.
pub(super) fn accumulate_overflow_rows(
    context: Context,
    table_gradient: Tensor,
    backward: &BackwardMap,
) -> Result<Tensor> {
    let (Some(overflow_rows), row_count) = (&backward.overflow_rows, backward.input_rows()) else {
        return Ok(table_gradient);
    };
    let mut input_gradient = table_gradient.erased().slice(0, 0..row_count)?.copy_to(context)?;
    let overflow_gradient = crate::copy::make_contiguous_aligned(
        context,
        table_gradient.erased().slice(0, row_count..table_gradient.shape()[0])?,
    )?;
    reduce_into(
        context,
        overflow_gradient.view(),
        Some(overflow_rows.erased()),
        Reduce::Sum,
        input_gradient.erased_mut()?,
        IndexValidation::Check,
    )?;
    Ok(input_gradient)
}
