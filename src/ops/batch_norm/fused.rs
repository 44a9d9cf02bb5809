//! The general form of batch norm: with padding rows, frozen statistics, a residual and any activation.

use super::{Running, check_channel_vectors, cpu, gpu};
use crate::{
    base::{DType, Result, require},
    copy::{CowTensor, copy, make_contiguous_aligned},
    launch::{Context, LaunchContext},
    ops::{
        Activation, Expression, Term,
        cpu::dispatch_accumulator,
        evaluate_into,
        padding::{check_counter, pad_result, read_row_count},
        validate::{check_float_matrix, check_matrix_like, check_storage_or_accumulator_dtype},
    },
    runtime::constants::BATCH_NORM_SAVED_ROWS,
    tensor::{Tensor, TensorView, TensorViewMut, check::arg},
};

/// The rows of the statistics of [`fused_batch_norm`]: those of `batch_norm`, and the unbiased variance.
pub(super) const FUSED_SAVED_ROWS: usize = BATCH_NORM_SAVED_ROWS + 1;

/// The parameters of [`fused_batch_norm`]. Each vector is `[channels]`, in the features' dtype or its accumulator.
#[derive(Clone, Copy, Debug, Default)]
pub struct FusedNormalization<'a> {
    /// The factor of the normalized values.
    pub scale: Option<TensorView<'a>>,
    /// Added after the factor. If `scale` is present, it must have the same dtype.
    pub shift: Option<TensorView<'a>>,
    /// The constant that is added to the variance.
    pub epsilon: f64,
    /// A mean and a variance of one dtype, which replace those of the batch.
    pub frozen: Option<[TensorView<'a>; 2]>,
    /// A matrix like the features, which is added before the activation.
    pub residual: Option<TensorView<'a>>,
    /// For the gradient of a ReLU after a residual: the result of the forward pass, which replaces `residual`.
    pub result: Option<TensorView<'a>>,
    /// Applied last.
    pub activation: Activation,
    /// One int32 element: the number of rows that precede the padding.
    pub row_count: Option<TensorView<'a>>,
}

impl<'a> FusedNormalization<'a> {
    /// Checks the fields that both directions read, and returns the packed residual.
    fn check_common(&self, context: Context, features: TensorView) -> Result<Option<CowTensor<'a>>> {
        self.activation.check_parameters()?;
        check_counter(context, "row_count", self.row_count)?;
        self.residual
            .map(|view| check_matrix_like(context, "residual", view, features.shape()[0], features))
            .transpose()
    }

    /// Returns the parameters for the first `row_count` rows, which have no padding.
    fn slice_rows(&self, row_count: usize) -> Result<Self> {
        let residual = self.residual.map(|residual| residual.slice(0, 0..row_count)).transpose()?;
        Ok(Self { residual, row_count: None, ..*self })
    }
}

/// The results of [`fused_batch_norm_gradient`].
#[derive(Debug)]
pub struct NormGradients {
    /// The gradient of the features.
    pub features: Tensor,
    /// The gradient of the residual, if there is one.
    pub residual: Option<Tensor>,
    /// The gradient of the scale.
    pub scale: Tensor,
    /// The gradient of the shift.
    pub shift: Tensor,
}

/// What a forward pass does with the unbiased variance of its batch.
#[expect(clippy::large_enum_variant, reason = "it lives on the stack for one call")]
pub(super) enum StatisticsUse<'a> {
    /// It updates these running statistics.
    Update(Option<Running<'a>>),
    /// It saves the variance for a later update.
    Save,
}

impl StatisticsUse<'_> {
    pub fn get_saved_row_count(&self) -> usize {
        if let Self::Save = self { FUSED_SAVED_ROWS } else { BATCH_NORM_SAVED_ROWS }
    }
}

/// Returns `activation(normalize(features) * scale + shift + residual)`, and the statistics that
/// [`fused_batch_norm_gradient`] and [`update_running_statistics`](super::update_running_statistics) require.
pub fn fused_batch_norm(
    context: Context,
    features: TensorView,
    normalization: &FusedNormalization,
) -> Result<(Tensor, Tensor)> {
    run_forward(context, features, normalization, StatisticsUse::Save)
}

/// [`fused_batch_norm`] into `output`, which may have any strides. Returns the statistics.
pub fn fused_batch_norm_into(
    context: Context,
    features: TensorView,
    normalization: &FusedNormalization,
    output: TensorViewMut,
) -> Result<Tensor> {
    check_and_run_forward(context, features, normalization, |features, normalization| {
        arg("output", output.view()).like(features)?.shape(features.shape())?;
        match context {
            Context::Gpu(gpu) if gpu::has_vector_rows(output.view()) => {
                gpu::forward(&LaunchContext::new(gpu)?, features, normalization, StatisticsUse::Save, output)
            }
            _ => {
                let (result, statistics) = fused_batch_norm(context, features, normalization)?;
                copy(context, result.erased(), output).map(|()| statistics)
            }
        }
    })
}

/// Kernels read vectors with scalar loads, so a slice of a flat parameter buffer needs no aligned copy.
fn make_contiguous<'a>(context: Context, vector: Option<TensorView<'a>>) -> Result<Option<CowTensor<'a>>> {
    match vector {
        Some(vector) if !vector.layout().is_contiguous() => make_contiguous_aligned(context, vector).map(Some),
        _ => Ok(vector.map(CowTensor::Borrowed)),
    }
}

/// Checks the arguments of a forward pass, and calls `run` with packed ones.
fn check_and_run_forward<T>(
    context: Context,
    features: TensorView,
    normalization: &FusedNormalization,
    run: impl FnOnce(TensorView, &FusedNormalization) -> Result<T>,
) -> Result<T> {
    let features = check_float_matrix(context, "features", features, None)?;
    let (features, FusedNormalization { scale, shift, epsilon, frozen, .. }) = (features.view(), *normalization);
    let [mean, variance] = frozen.map_or([None; 2], |vectors| vectors.map(Some));
    require!(epsilon >= 0.0, "epsilon", "zero or more", "{epsilon}");
    check_channel_vectors(features, ["scale", "shift"], [scale, shift])?;
    check_channel_vectors(features, ["running mean", "running variance"], [mean, variance])?;
    let residual = normalization.check_common(context, features)?;
    let [scale, shift, mean, variance] = [scale, shift, mean, variance].map(|vector| make_contiguous(context, vector));
    let packed = [scale?, shift?, mean?, variance?, residual];
    let [scale, shift, mean, variance, residual] = packed.each_ref().map(|tensor| tensor.as_ref().map(CowTensor::view));
    let frozen = mean.zip(variance).map(Into::into);
    run(features, &FusedNormalization { scale, shift, frozen, residual, ..*normalization })
}

pub(super) fn run_forward(
    context: Context,
    features: TensorView,
    normalization: &FusedNormalization,
    statistics_use: StatisticsUse,
) -> Result<(Tensor, Tensor)> {
    check_and_run_forward(context, features, normalization, |features, normalization| {
        if let StatisticsUse::Update(Some(running)) = &statistics_use {
            check_channel_vectors(features, ["running mean", "running variance"], running.view_vectors().map(Some))?;
            running.check_settings(features.device())?;
        }
        match context {
            Context::Cpu(threads) => {
                let row_count = read_row_count(normalization.row_count, features.shape()[0])?;
                let (valid_rows, normalization) =
                    (features.slice(0, 0..row_count)?, normalization.slice_rows(row_count)?);
                let (output, statistics) = dispatch_accumulator!(
                    features.dtype(),
                    cpu::forward(threads, valid_rows, &normalization, statistics_use)
                )?;
                Ok((pad_result(context, output, features.shape()[0])?, statistics))
            }
            Context::Gpu(gpu) => {
                let launcher = LaunchContext::new(gpu)?;
                let mut output = launcher.allocate_uninit(features.dtype(), features.shape())?;
                let statistics =
                    gpu::forward(&launcher, features, normalization, statistics_use, output.erased_mut()?)?;
                Ok((output, statistics))
            }
        }
    })
}

fn check_statistics<'a>(
    context: Context,
    statistics: TensorView<'a>,
    row_count: usize,
    features: TensorView,
) -> Result<CowTensor<'a>> {
    let (dtype, shape) = (features.dtype().accumulator(), [row_count, features.shape()[1]]);
    arg("statistics", statistics).on(context.device())?.dtype(dtype)?.shape(&shape)?;
    make_contiguous_aligned(context, statistics)
}

/// Returns the first result of [`fused_batch_norm`] again, from its arguments and its `statistics`, in one pass. A
/// backward pass can call it instead of keeping that result.
pub fn recompute_batch_norm(
    context: Context,
    features: TensorView,
    statistics: TensorView,
    normalization: &FusedNormalization,
) -> Result<Tensor> {
    let features = check_float_matrix(context, "features", features, None)?;
    let (features, capacity) = (features.view(), features.view().shape()[0]);
    let statistics = check_statistics(context, statistics, FUSED_SAVED_ROWS, features)?;
    let residual = normalization.check_common(context, features)?;
    let normalization = FusedNormalization { residual: residual.as_ref().map(CowTensor::view), ..*normalization };
    match context {
        Context::Cpu(threads) => {
            let row_count = read_row_count(normalization.row_count, capacity)?;
            let (inputs, normalization) =
                ([features.slice(0, 0..row_count)?, statistics.view()], normalization.slice_rows(row_count)?);
            let output = dispatch_accumulator!(features.dtype(), cpu::recompute(threads, inputs, &normalization))?;
            pad_result(context, output, capacity)
        }
        Context::Gpu(gpu) => gpu::recompute(&LaunchContext::new(gpu)?, [features, statistics.view()], &normalization),
    }
}

/// Returns the gradients of [`fused_batch_norm`], from the `gradient` of its result.
///
/// `features` and `normalization` are the arguments of the forward call, and `statistics` is its second result, which
/// replaces the values of all vectors. `parameter_dtype` must be the features' dtype or its accumulator.
pub fn fused_batch_norm_gradient(
    context: Context,
    gradient: TensorView,
    features: TensorView,
    statistics: TensorView,
    normalization: &FusedNormalization,
    parameter_dtype: DType,
) -> Result<NormGradients> {
    compute_gradients(context, [gradient, features, statistics], FUSED_SAVED_ROWS, normalization, parameter_dtype)
}

/// Returns the gradient of a ReLU from its `result`, which is positive exactly where its input is.
fn mask_relu_gradient(context: Context, gradient: TensorView, result: TensorView) -> Result<Tensor> {
    let terms = [Term::Operand(0), Term::Activation(Activation::Relu, 0)];
    let relu = Expression { terms: terms.map(|term| (term, result.dtype())).into() };
    let derivative = relu.differentiate(1, 0)?.expect("a ReLU is differentiable");
    let mut masked = context.allocate_uninit(gradient.dtype(), gradient.shape())?;
    evaluate_into(context, &derivative, &[result.into(), gradient.into()], masked.erased_mut()?).map(|()| masked)
}

pub(super) fn compute_gradients(
    context: Context,
    [gradient, features, statistics]: [TensorView; 3],
    saved_row_count: usize,
    normalization: &FusedNormalization,
    parameter_dtype: DType,
) -> Result<NormGradients> {
    let features = check_float_matrix(context, "features", features, None)?;
    let (features, capacity) = (features.view(), features.view().shape()[0]);
    arg("gradient", gradient).like(features)?.shape(features.shape())?;
    let gradient = match context {
        Context::Gpu(_) if gpu::has_vector_rows(gradient) => CowTensor::Borrowed(gradient),
        _ => make_contiguous_aligned(context, gradient)?,
    };
    let statistics = check_statistics(context, statistics, saved_row_count, features)?;
    check_storage_or_accumulator_dtype("parameters", parameter_dtype, features.dtype())?;
    let residual = normalization.check_common(context, features)?;
    let result = normalization.result.map(|view| check_matrix_like(context, "result", view, capacity, features));
    let (gradient, statistics, result) = (gradient.view(), statistics.view(), result.transpose()?);
    let [residual, result] = [&residual, &result].map(|matrix| matrix.as_ref().map(CowTensor::view));
    let (activation, normalization) =
        (normalization.activation, FusedNormalization { residual, result, ..*normalization });
    let is_valid = result.is_none() || (activation == Activation::Relu && residual.is_none());
    require!(is_valid, "result", "a ReLU and no residual", "{activation:?} or a residual");
    match context {
        Context::Cpu(_) if let Some(result) = result => {
            let masked = mask_relu_gradient(context, gradient, result)?;
            let normalization = FusedNormalization { result: None, activation: Activation::None, ..normalization };
            let inputs = [masked.erased(), features, statistics];
            let gradients = compute_gradients(context, inputs, saved_row_count, &normalization, parameter_dtype)?;
            Ok(NormGradients { residual: Some(masked), ..gradients })
        }
        Context::Cpu(threads) => {
            let row_count = read_row_count(normalization.row_count, capacity)?;
            let inputs = [gradient.slice(0, 0..row_count)?, features.slice(0, 0..row_count)?, statistics];
            let normalization = normalization.slice_rows(row_count)?;
            let gradients = dispatch_accumulator!(
                features.dtype(),
                cpu::backward(threads, inputs, &normalization, parameter_dtype)
            )?;
            let residual = gradients.residual.map(|residual| pad_result(context, residual, capacity)).transpose()?;
            Ok(NormGradients { features: pad_result(context, gradients.features, capacity)?, residual, ..gradients })
        }
        Context::Gpu(gpu) => {
            gpu::backward(&LaunchContext::new(gpu)?, [gradient, features, statistics], &normalization, parameter_dtype)
        }
    }
}

/// Returns the sum of the first `row_count` rows of `matrix`, which is the gradient of a bias. `result_dtype` must be
/// its dtype or the accumulator.
pub fn sum_valid_rows(
    context: Context,
    matrix: TensorView,
    row_count: Option<TensorView>,
    result_dtype: DType,
) -> Result<Tensor> {
    let matrix = check_float_matrix(context, "matrix", matrix, None)?;
    sum_valid_products(context, [matrix.view(); 2], row_count, result_dtype).map(|[_, sum]| sum)
}

/// Returns the sums of `gradient * features` and of `gradient` over the first `row_count` rows. They are the gradients
/// of a scale and a shift of `features`.
pub(in crate::ops) fn sum_valid_products(
    context: Context,
    [gradient, features]: [TensorView; 2],
    row_count: Option<TensorView>,
    result_dtype: DType,
) -> Result<[Tensor; 2]> {
    let features = check_float_matrix(context, "features", features, None)?;
    let (features, capacity) = (features.view(), features.view().shape()[0]);
    let gradient = check_matrix_like(context, "gradient", gradient, capacity, features)?;
    check_counter(context, "row_count", row_count)?;
    check_storage_or_accumulator_dtype("result", result_dtype, features.dtype())?;
    match context {
        Context::Cpu(threads) => {
            let rows = 0..read_row_count(row_count, capacity)?;
            let matrices = [gradient.view().slice(0, rows.clone())?, features.slice(0, rows)?];
            dispatch_accumulator!(features.dtype(), cpu::sum_products(threads, matrices, result_dtype))
        }
        Context::Gpu(gpu) => {
            gpu::sum_products(&LaunchContext::new(gpu)?, [gradient.view(), features], row_count, result_dtype)
        }
    }
}
