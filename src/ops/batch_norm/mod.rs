//! Batch normalization for training, fused with a residual and an activation.

mod cpu;
mod fused;
mod gpu;
mod running;

pub(super) use fused::sum_valid_products;
pub use fused::{
    FusedNormalization, NormGradients, fused_batch_norm, fused_batch_norm_gradient, fused_batch_norm_into,
    recompute_batch_norm, sum_valid_rows,
};
use fused::{StatisticsUse, compute_gradients, run_forward};
pub use running::{Running, RunningUpdate, update_running_statistics};

use super::{Activation, validate::check_channel_vector};
use crate::{
    base::{DType, Result, require},
    launch::Context,
    runtime::constants::BATCH_NORM_SAVED_ROWS,
    tensor::{Tensor, TensorView, check::optional},
};

/// The parameters of [`batch_norm`]. The default has no scale, shift or ReLU, and an epsilon of 1e-5.
#[derive(Clone, Copy, Debug)]
pub struct Normalization<'a> {
    /// `[channels]`, in the features' dtype or its accumulator.
    pub scale: Option<TensorView<'a>>,
    /// `[channels]`, in the features' dtype or its accumulator. If `scale` is present, it must have the same dtype.
    pub shift: Option<TensorView<'a>>,
    /// The constant that is added to the variance.
    pub epsilon: f64,
    /// Whether a ReLU follows.
    pub relu: bool,
}

impl Default for Normalization<'_> {
    fn default() -> Self {
        Self { scale: None, shift: None, epsilon: 1e-5, relu: false }
    }
}

impl<'a> Normalization<'a> {
    fn to_fused(self) -> FusedNormalization<'a> {
        let Self { scale, shift, epsilon, relu } = self;
        let activation = if relu { Activation::Relu } else { Activation::None };
        FusedNormalization { scale, shift, epsilon, activation, ..FusedNormalization::default() }
    }
}

/// Checks two optional vectors with a value for each channel.
fn check_channel_vectors(features: TensorView, names: [&str; 2], views: [Option<TensorView>; 2]) -> Result<()> {
    for (name, view) in names.into_iter().zip(views) {
        check_channel_vector(name, view, features, features.shape()[1])?;
    }
    views[0].map_or(Ok(()), |first| optional(names[1], views[1]).dtype(first.dtype()).map(drop))
}

/// Normalizes each channel of `[rows, channels]` features by its mean and variance, then scales and shifts it.
///
/// Returns the result and the statistics that [`batch_norm_gradient`] requires. They are `[4, channels]` in the
/// features' accumulator dtype: the mean, `1 / sqrt(variance + epsilon)`, its product with the scale, and the shift. An
/// input of one row is an error. An empty input increments the batch counter, but leaves the running mean and variance
/// unchanged.
///
/// ```
/// use sparsevox::{Context, TensorView, ops::{Normalization, batch_norm}};
/// let features = TensorView::new(&[1.0f32, 30.0, 5.0, 10.0], &[2, 2])?;
/// let normalization = Normalization { epsilon: 0.0, relu: true, ..Normalization::default() };
/// let (output, statistics) = batch_norm(Context::CPU, features, &normalization, None)?;
/// assert_eq!(output.as_slice::<f32>()?, [0.0, 1.0, 1.0, 0.0]);
/// assert_eq!(statistics.as_slice::<f32>()?[..2], [3.0, 20.0]);
/// # Ok::<(), sparsevox::Error>(())
/// ```
pub fn batch_norm<T>(
    context: Context,
    features: TensorView<T>,
    normalization: &Normalization,
    running: Option<Running>,
) -> Result<(Tensor, Tensor)> {
    require!(
        !matches!(features.shape(), [1, _]),
        "features",
        "more than one row, or none",
        "shape {:?}",
        features.shape()
    );
    run_forward(context, features.erase(), &normalization.to_fused(), StatisticsUse::Update(running))
}

/// Returns the gradients of [`batch_norm`] with respect to its features, scale and shift, from the `gradient` of its
/// result.
///
/// `features` and `relu` are the arguments of the forward call, and `statistics` is its second result. The scale and
/// shift gradients have `parameter_dtype`, which must be the features' dtype or its accumulator.
pub fn batch_norm_gradient<T>(
    context: Context,
    gradient: TensorView<T>,
    features: TensorView<T>,
    statistics: TensorView,
    relu: bool,
    parameter_dtype: DType,
) -> Result<[Tensor; 3]> {
    let normalization = Normalization { relu, ..Normalization::default() }.to_fused();
    let inputs = [gradient.erase(), features.erase(), statistics];
    let gradients = compute_gradients(context, inputs, BATCH_NORM_SAVED_ROWS, &normalization, parameter_dtype)?;
    Ok([gradients.features, gradients.scale, gradients.shift])
}
