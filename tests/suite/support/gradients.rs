//! Numerical derivatives, and matrices with padding rows.

use ndarray::{Array, Array2, Dimension, s};
use sparsevox::{Context, DType, Result, Tensor};

use super::tensors::to_device;

/// Returns the derivative of `function` at `x`, by a central difference of the fourth order.
pub fn differentiate_scalar(function: impl Fn(f64) -> f64, x: f64) -> f64 {
    const STEP: f64 = 1.0 / 65536.0;
    let get_difference = |step: f64| function(x + step) - function(x - step);
    (8.0 * get_difference(STEP) - get_difference(2.0 * STEP)) / (12.0 * STEP)
}

/// Returns the gradient of `loss` at `values`.
pub fn differentiate_loss<D: Dimension>(values: &Array<f64, D>, loss: impl Fn(&Array<f64, D>) -> f64) -> Array<f64, D> {
    let mut gradient = values.clone();
    for (index, element) in gradient.iter_mut().enumerate() {
        let compute_loss = |x| {
            let mut perturbed = values.clone();
            *perturbed.iter_mut().nth(index).unwrap() = x;
            loss(&perturbed)
        };
        *element = differentiate_scalar(compute_loss, *element);
    }
    gradient
}

/// Uploads `values`, followed by `padding_count` rows of NaN.
pub fn upload_padded(context: Context, dtype: DType, values: &Array2<f64>, padding_count: usize) -> Result<Tensor> {
    let mut padded = Array2::from_elem((values.nrows() + padding_count, values.ncols()), f64::NAN);
    padded.slice_mut(s![..values.nrows(), ..]).assign(values);
    to_device(context, dtype, &padded)
}
