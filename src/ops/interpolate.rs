//! Weighted sums of gathered rows, such as the trilinear interpolation of voxels at points.

use super::{
    BinaryOp::{Add, Multiply},
    Term, convert_dtype,
    elementwise::evaluate_floats,
    gather, scatter_add,
    validate::check_float_matrix,
};
use crate::{
    base::{DType, Result, require},
    launch::Context,
    map::MAX_ROWS,
    tensor::{Tensor, TensorView, check::arg},
};

/// Checks the operands, and returns the number of terms in each sum.
fn check_terms(context: Context, index: TensorView, weights: TensorView, row_count: Option<usize>) -> Result<usize> {
    arg("index", index).on(context.device())?.shape(&[row_count, None])?;
    arg("weights", weights).on(context.device())?.dtype_in(DType::FLOATS)?.shape(index.shape())?;
    require!(index.shape()[1] > 0, "index", "at least one column", "shape {:?}", index.shape());
    Ok(index.shape()[1])
}

/// Returns, for each row `i` of the int32 or int64 `[rows, terms]` matrix `index`, the sum over `k` of
/// `weights[i, k] * features[index[i, k]]`. -1 selects zeros. `weights` may have any float dtype.
///
/// Its scratch memory does not depend on the number of terms. On the GPU it synchronizes to check the indices.
///
/// ```
/// use sparsevox::{Context, TensorView, ops::interpolate};
/// let features = TensorView::new(&[10.0f32, 20.0], &[2, 1])?;
/// let (index, weights) = (TensorView::new(&[0, 1, 1, -1], &[2, 2])?, TensorView::new(&[0.25f32, 0.75, 0.5, 0.5], &[2, 2])?);
/// assert_eq!(interpolate(Context::CPU, features, index, weights)?.as_slice::<f32>()?, [17.5, 10.0]);
/// # Ok::<(), sparsevox::Error>(())
/// ```
pub fn interpolate<T, I, W>(
    context: Context,
    features: TensorView<T>,
    index: TensorView<I>,
    weights: TensorView<W>,
) -> Result<Tensor> {
    let (features, index, weights) =
        (check_float_matrix(context, "features", features, None)?, index.erase(), weights.erase());
    let (features, term_count) = (features.view(), check_terms(context, index, weights, None)?);
    let mut total: Option<Tensor> = None;
    for term in 0..term_count {
        let rows = gather(context, features, index.slice(1, term..term + 1)?.squeeze(1)?)?;
        let (weights, is_last) = (weights.slice(1, term..term + 1)?, term + 1 == term_count);
        let dtype = if is_last { features.dtype() } else { features.dtype().accumulator() };
        total = Some(match total {
            None => evaluate_floats(context, &[rows.erased(), weights], &[Term::Binary(Multiply, 0, 1)], dtype),
            Some(total) => {
                let terms = [Term::Binary(Multiply, 0, 1), Term::Binary(Add, 2, 3)];
                evaluate_floats(context, &[rows.erased(), weights, total.erased()], &terms, dtype)
            }
        }?);
    }
    Ok(total.expect("`check_terms` requires at least one term"))
}

/// Returns the gradient of [`interpolate`] with respect to its `row_count` rows of features, from the `gradient` of its
/// result.
pub fn interpolate_gradient<T, I, W>(
    context: Context,
    gradient: TensorView<T>,
    index: TensorView<I>,
    weights: TensorView<W>,
    row_count: usize,
) -> Result<Tensor> {
    require!(row_count <= MAX_ROWS, "rows", "at most {MAX_ROWS}", "{row_count}");
    let (gradient, index, weights) =
        (check_float_matrix(context, "gradient", gradient, None)?, index.erase(), weights.erase());
    let (gradient, accumulator) = (gradient.view(), gradient.view().dtype().accumulator());
    let term_count = check_terms(context, index, weights, Some(gradient.shape()[0]))?;
    let mut total = Tensor::zeros(&context, accumulator, &[row_count, gradient.shape()[1]])?;
    for term in 0..term_count {
        let operands = [gradient, weights.slice(1, term..term + 1)?];
        let products = evaluate_floats(context, &operands, &[Term::Binary(Multiply, 0, 1)], accumulator)?;
        scatter_add(context, products.erased(), index.slice(1, term..term + 1)?.squeeze(1)?, total.erased_mut()?)?;
    }
    if accumulator == gradient.dtype() { Ok(total) } else { convert_dtype(context, total.erased(), gradient.dtype()) }
}
