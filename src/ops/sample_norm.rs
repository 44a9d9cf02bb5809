//! Instance and group normalization, over the rows of each sample.

use super::{
    BinaryOp::{Add, Multiply, Subtract},
    ChannelGroups, ChannelReduce, IndexValidation, Reduce, Term, UnaryOp, convert_dtype,
    elementwise::evaluate_floats,
    gather::check_index_vector,
    gather_rows, reduce_channels, scatter_rows,
    validate::{check_float_matrix, check_matrix_like},
};
use crate::{
    base::{DType, Result, require},
    copy::CowTensor,
    launch::Context,
    tensor::{Tensor, TensorView},
};

/// The settings of [`normalize_samples`].
#[derive(Clone, Copy, Debug)]
pub struct SampleNorm {
    /// The batch size.
    pub sample_count: usize,
    /// The number of groups of adjacent channels. For instance norm it is the channel count.
    pub group_count: usize,
    /// The constant that is added to the variance.
    pub epsilon: f64,
}

/// The validated operands of a normalization.
struct Normalizer<'a> {
    context: Context<'a>,
    norm: SampleNorm,
    index: CowTensor<'a>,
    /// `[rows, channels]`.
    shape: [usize; 2],
    accumulator: DType,
}

impl<'a> Normalizer<'a> {
    fn new(context: Context<'a>, features: TensorView, index: TensorView<'a>, norm: SampleNorm) -> Result<Self> {
        let (shape @ [row_count, channel_count], SampleNorm { group_count, epsilon, .. }) =
            (features.shape_array(), norm);
        let is_divisor = (1..=channel_count).contains(&group_count) && channel_count.is_multiple_of(group_count);
        require!(is_divisor, "groups", "a divisor of {channel_count} channels", "{group_count}");
        require!(epsilon >= 0.0, "epsilon", "zero or more", "{epsilon}");
        let (index, accumulator) =
            (check_index_vector(context, index, Some(row_count))?, features.dtype().accumulator());
        Ok(Self { context, norm, index, shape, accumulator })
    }

    /// Returns `[rows, groups]`: for each row, the mean of each group of its sample in `matrix`.
    fn compute_means(&self, matrix: TensorView, validation: IndexValidation) -> Result<Tensor> {
        let (context, index) = (self.context, self.index.view());
        let means = scatter_rows(context, matrix, index, self.norm.sample_count, Reduce::Mean, validation)?;
        let means = match self.shape[1] / self.norm.group_count {
            1 => means,
            size => reduce_channels(context, means.erased(), ChannelGroups { size, stride: 1 }, ChannelReduce::Mean)?,
        };
        gather_rows(context, means.erased(), index, IndexValidation::Skip)
    }

    /// [`evaluate_floats`] of contiguous operands, of which the first is `[rows, channels]` and others may be means.
    fn evaluate(&self, operands: &[TensorView], terms: &[Term], dtype: DType) -> Result<Tensor> {
        let ([row_count, channel_count], group_count) = (self.shape, self.norm.group_count);
        if group_count == channel_count {
            return evaluate_floats(self.context, operands, terms, dtype);
        }
        let reshaped = operands
            .iter()
            .map(|operand| operand.reshape(&[row_count * group_count, operand.shape()[1] / group_count]));
        evaluate_floats(self.context, &reshaped.collect::<Result<Vec<_>>>()?, terms, dtype)?.reshape(&self.shape)
    }

    /// Returns the features minus their means, and the variances, in the accumulator.
    fn center(&self, features: TensorView) -> Result<[Tensor; 2]> {
        let widened =
            (features.dtype() != self.accumulator).then(|| convert_dtype(self.context, features, self.accumulator));
        let widened = widened.transpose()?;
        let means = self.compute_means(widened.as_ref().map_or(features, Tensor::erased), IndexValidation::Check)?;
        let centered = self.evaluate(&[features, means.erased()], &[Term::Binary(Subtract, 0, 1)], self.accumulator)?;
        let squares = self.evaluate(&[centered.erased()], &[Term::Binary(Multiply, 0, 0)], self.accumulator)?;
        Ok([centered, self.compute_means(squares.erased(), IndexValidation::Skip)?])
    }

    /// Divides `matrix` by the standard deviations.
    fn standardize(&self, matrix: &Tensor, variances: &Tensor, dtype: DType) -> Result<Tensor> {
        let terms = [
            Term::Scalar(self.norm.epsilon),
            Term::Binary(Add, 1, 2),
            Term::Unary(UnaryOp::Rsqrt, 3),
            Term::Binary(Multiply, 0, 4),
        ];
        self.evaluate(&[matrix.erased(), variances.erased()], &terms, dtype)
    }
}

/// Normalizes each group of channels by its mean and biased variance over the rows of each sample. `index` has each
/// row's sample, in int32 or int64. On the GPU it synchronizes to check that.
///
/// ```
/// use sparsevox::{Context, TensorView, ops::{SampleNorm, normalize_samples}};
/// let (features, index) = (TensorView::new(&[1.0f32, 8.0, 5.0, 0.0], &[4, 1])?, TensorView::new(&[0, 1, 0, 1], &[4])?);
/// let norm = SampleNorm { sample_count: 2, group_count: 1, epsilon: 0.0 };
/// assert_eq!(normalize_samples(Context::CPU, features, index, norm)?.as_slice::<f32>()?, [-1.0, 1.0, 1.0, -1.0]);
/// # Ok::<(), sparsevox::Error>(())
/// ```
pub fn normalize_samples<T, I>(
    context: Context,
    features: TensorView<T>,
    index: TensorView<I>,
    norm: SampleNorm,
) -> Result<Tensor> {
    let features = check_float_matrix(context, "features", features, None)?;
    let (features, normalizer) = (features.view(), Normalizer::new(context, features.view(), index.erase(), norm)?);
    let [centered, variances] = normalizer.center(features)?;
    normalizer.standardize(&centered, &variances, features.dtype())
}

/// Returns the gradient of [`normalize_samples`] with respect to its `features`, from the `gradient` of its result.
pub fn normalize_samples_gradient<T, I>(
    context: Context,
    gradient: TensorView<T>,
    features: TensorView<T>,
    index: TensorView<I>,
    norm: SampleNorm,
) -> Result<Tensor> {
    let features = check_float_matrix(context, "features", features, None)?;
    let (features, normalizer) = (features.view(), Normalizer::new(context, features.view(), index.erase(), norm)?);
    let gradient = check_matrix_like(context, "gradient", gradient, features.shape()[0], features)?;
    let (gradient, accumulator) = (gradient.view(), normalizer.accumulator);
    let [centered, variances] = normalizer.center(features)?;
    let normalized = normalizer.standardize(&centered, &variances, accumulator)?;
    drop(centered);

    // With `y` as the normalized features, the result is `(g - mean(g) - y * mean(g * y)) / deviation`.
    let compute_means = |operands: &[TensorView], terms: &[Term]| {
        normalizer.compute_means(normalizer.evaluate(operands, terms, accumulator)?.erased(), IndexValidation::Skip)
    };
    let means = compute_means(&[gradient], &[])?;
    let projections = compute_means(&[gradient, normalized.erased()], &[Term::Binary(Multiply, 0, 1)])?;
    let operands = [gradient, means.erased(), normalized.erased(), projections.erased()];
    let terms = [Term::Binary(Subtract, 0, 1), Term::Binary(Multiply, 2, 3), Term::Binary(Subtract, 4, 5)];
    normalizer.standardize(&normalizer.evaluate(&operands, &terms, accumulator)?, &variances, features.dtype())
}
