//! Reductions and normalizations over groups of channels within each row.

mod cpu;
mod gpu;
mod gradient;

pub use gradient::{normalize_channels_gradient, reduce_channels_gradient};
use serde::{Deserialize, Serialize};

use super::{
    Activation,
    cpu::dispatch_accumulator,
    validate::{ALL_DTYPES, NUMERIC_DTYPES, check_operand_dtype},
};
use crate::{
    base::{DType, Result, require},
    copy::{CowTensor, make_contiguous_aligned},
    launch::{Context, LaunchContext},
    tensor::{Tensor, TensorView, check::arg},
};

/// A partition of the channels. They are viewed as `[outer, size, stride]`, and a group extends along the middle axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ChannelGroups {
    /// The number of channels in a group.
    pub size: usize,
    /// The distance between consecutive channels of a group.
    pub stride: usize,
}

impl ChannelGroups {
    /// Returns the number of groups in `channel_count` channels, or an error if they do not partition them.
    pub fn count_groups(self, channel_count: usize) -> Result<usize> {
        let (Self { size, stride }, limit) = (self, i32::MAX as usize);
        let span = size.saturating_mul(stride);
        require!(
            (1..=limit).contains(&span) && channel_count.is_multiple_of(span),
            "groups",
            "a size and a stride whose product is from 1 to {limit}, and divides {channel_count} channels",
            "size {size} and stride {stride}"
        );
        Ok(channel_count / size)
    }
}

/// A reduction of a group of channels. `ChannelReduce` in `cuda/channels/reduce.cu` has the same order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ChannelReduce {
    /// The sum. That of integers wraps.
    Sum,
    /// The mean.
    Mean,
    /// The maximum, or NaN if any value is NaN.
    Max,
    /// The minimum, or NaN if any value is NaN.
    Min,
    /// The index within the group of the first NaN, or else of the first maximum.
    Argmax,
    /// The index within the group of the first NaN, or else of the first minimum.
    Argmin,
}

impl ChannelReduce {
    /// Returns the dtype of the result, or an error if the reduction does not support `operand`.
    pub fn infer_dtype(self, operand: DType) -> Result<DType> {
        let (supported, result) = match self {
            Self::Sum => (NUMERIC_DTYPES, operand),
            Self::Mean => (DType::FLOATS, operand),
            Self::Max | Self::Min => (ALL_DTYPES, operand),
            Self::Argmax | Self::Argmin => (ALL_DTYPES, DType::I64),
        };
        check_operand_dtype(self, operand, supported).map(|()| result)
    }
}

/// A normalization of a group of channels. `ChannelNorm` in `cuda/channels/normalize.cu` has the same order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ChannelNorm {
    /// `(x - mean) / sqrt(variance + epsilon)`, with the biased variance.
    Layer,
    /// `x / sqrt(mean(x^2) + epsilon)`.
    Rms,
    /// `x / max(sqrt(sum(x^2)), epsilon)`.
    L2,
    /// `x / max(sum(|x|), epsilon)`.
    L1,
    /// `exp(x) / sum(exp(x))`. It ignores `epsilon`.
    Softmax,
    /// `x - log(sum(exp(x)))`. It ignores `epsilon`.
    LogSoftmax,
}

/// Reduces each group of channels of a `[rows, channels]` matrix. The result is `[rows, channels / groups.size]`.
///
/// ```
/// use sparsevox::{Context, TensorView, ops::{self, ChannelGroups, ChannelReduce}};
/// let input = TensorView::new(&[1, 5, 7, 2], &[1, 4])?;
/// let pairs = ChannelGroups { size: 2, stride: 1 };
/// assert_eq!(ops::reduce_channels(Context::CPU, input, pairs, ChannelReduce::Max)?.as_slice::<i32>()?, [5, 7]);
/// # Ok::<(), sparsevox::Error>(())
/// ```
pub fn reduce_channels<T>(
    context: Context,
    input: TensorView<T>,
    groups: ChannelGroups,
    reduction: ChannelReduce,
) -> Result<Tensor> {
    let input = input.erase();
    arg("input", input).on(context.device())?.shape(&[None, None])?;
    let (dtype, group_count) = (reduction.infer_dtype(input.dtype())?, groups.count_groups(input.shape()[1])?);
    match context {
        _ if input.layout().is_empty() => context.allocate_uninit(dtype, &[input.shape()[0], group_count]),
        Context::Cpu(threads) => cpu::reduce_channels(threads, input, groups, reduction, dtype),
        // SAFETY: `input` and `groups` are checked above, and `dtype` is that of the result.
        Context::Gpu(gpu) => unsafe {
            gpu::reduce_channels(&LaunchContext::new(gpu)?, input, groups, reduction, dtype)
        },
    }
}

/// The arguments of [`normalize_channels`]. A device receives it only from [`NormProblem::check_and_run`].
#[derive(Clone, Copy)]
struct NormProblem<'a> {
    input: TensorView<'a>,
    groups: ChannelGroups,
    norm: ChannelNorm,
    epsilon: f64,
    affine: [Option<TensorView<'a>>; 2],
    activation: Activation,
}

impl NormProblem<'_> {
    /// Checks all fields, and calls `run` with a problem whose vectors are contiguous and aligned.
    fn check_and_run<R>(self, context: Context, run: impl FnOnce(&NormProblem) -> Result<R>) -> Result<R> {
        let Self { input, groups, epsilon, affine, activation, .. } = self;
        arg("input", input).on(context.device())?.dtype_in(DType::FLOATS)?.shape(&[None, None])?;
        groups.count_groups(input.shape()[1])?;
        require!(epsilon.is_finite() && epsilon >= 0.0, "epsilon", "a finite number that is at least 0", "{epsilon}");
        activation.check_parameters()?;
        let check_vector = |name, index: usize| {
            let Some(vector) = affine[index] else { return Ok(None) };
            arg(name, vector).on(context.device())?.dtype(input.dtype().accumulator())?.shape(&[input.shape()[1]])?;
            make_contiguous_aligned(context, vector).map(Some)
        };
        let vectors = [check_vector("scale", 0)?, check_vector("shift", 1)?];
        let affine = vectors.each_ref().map(|vector| vector.as_ref().map(CowTensor::view));
        run(&NormProblem { affine, ..self })
    }
}

/// Computes `activation(norm(input) * scale + shift)` for a `[rows, channels]` matrix of floats, in which each group of
/// channels is normalized separately.
///
/// `affine` is the scale and the shift: two `[channels]` vectors in the accumulator dtype of `input`.
///
/// ```
/// use sparsevox::{Context, TensorView, ops::{self, Activation, ChannelGroups, ChannelNorm}};
/// let (input, groups) = (TensorView::new(&[1.0f32, 3.0], &[1, 2])?, ChannelGroups { size: 2, stride: 1 });
/// let output = ops::normalize_channels(Context::CPU, input, groups, ChannelNorm::L1, 0.0, None, Activation::None)?;
/// assert_eq!(output.as_slice::<f32>()?, [0.25, 0.75]);
/// # Ok::<(), sparsevox::Error>(())
/// ```
pub fn normalize_channels<T>(
    context: Context,
    input: TensorView<T>,
    groups: ChannelGroups,
    norm: ChannelNorm,
    epsilon: f64,
    affine: Option<[TensorView; 2]>,
    activation: Activation,
) -> Result<Tensor> {
    let input = input.erase();
    let affine = affine.map_or([None; 2], |vectors| vectors.map(Some));
    NormProblem { input, groups, norm, epsilon, affine, activation }.check_and_run(context, |problem| match context {
        _ if input.layout().is_empty() => context.allocate_uninit(input.dtype(), input.shape()),
        Context::Cpu(threads) => dispatch_accumulator!(input.dtype(), cpu::normalize_channels(threads, problem)),
        Context::Gpu(gpu) => gpu::normalize_channels(&LaunchContext::new(gpu)?, problem),
    })
}
