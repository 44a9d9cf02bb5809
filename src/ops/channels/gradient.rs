//! The gradients of the channel reductions and normalizations.

use super::{ChannelGroups, ChannelNorm, ChannelReduce, NormProblem, cpu, gpu, reduce_channels};
use crate::{
    base::{DType, Error, Result},
    copy::make_contiguous_aligned,
    launch::{Context, LaunchContext},
    ops::{Activation, batch_norm::sum_valid_products, cpu::dispatch_accumulator, validate::check_matrix_like},
    tensor::{Tensor, TensorView, check::arg},
};

/// The row-wise results of a normalization's gradient. The last two are present only with a scale and a shift.
pub(super) struct NormGradientTerms {
    pub input_gradient: Tensor,
    /// The values before the scale.
    pub normalized: Option<Tensor>,
    /// The gradient before the activation. It may be absent if that is the identity.
    pub affine_gradient: Option<Tensor>,
}

/// Returns the gradients of [`normalize_channels`](super::normalize_channels) with respect to its input, and to its
/// scale and shift if it has them, from the `gradient` of its result.
///
/// `row_count` is one int32 element: the number of rows that precede the padding.
#[expect(clippy::too_many_arguments, reason = "they are those of the forward op")]
pub fn normalize_channels_gradient(
    context: Context,
    gradient: TensorView,
    input: TensorView,
    groups: ChannelGroups,
    norm: ChannelNorm,
    epsilon: f64,
    affine: Option<[TensorView; 2]>,
    activation: Activation,
    row_count: Option<TensorView>,
) -> Result<(Tensor, Option<[Tensor; 2]>)> {
    let affine = affine.map_or([None; 2], |vectors| vectors.map(Some));
    NormProblem { input, groups, norm, epsilon, affine, activation }.check_and_run(context, |problem| {
        let gradient = check_matrix_like(context, "gradient", gradient, input.shape()[0], input)?;
        let gradient = gradient.view();
        let terms = match context {
            Context::Cpu(threads) => {
                dispatch_accumulator!(input.dtype(), cpu::normalize_gradient(threads, problem, gradient))
            }
            Context::Gpu(gpu) => gpu::normalize_gradient(&LaunchContext::new(gpu)?, problem, gradient),
        }?;
        let affine_gradient = terms.affine_gradient.as_ref().map_or(gradient, Tensor::erased);
        let sum_rows = |normalized: Tensor| {
            sum_valid_products(context, [affine_gradient, normalized.erased()], row_count, input.dtype().accumulator())
        };
        Ok((terms.input_gradient, terms.normalized.map(sum_rows).transpose()?))
    })
}

/// The checked arguments of a reduction's gradient. Both tensors are packed, with an element for each group.
pub(super) struct ReduceGradientProblem<'a> {
    pub gradient: TensorView<'a>,
    /// The int64 index of the only channel of each group that receives the gradient.
    pub selected_indices: Option<TensorView<'a>>,
    pub divisor: f64,
    pub groups: ChannelGroups,
}

impl ReduceGradientProblem<'_> {
    pub fn get_input_shape(&self) -> [usize; 2] {
        [self.gradient.shape()[0], self.gradient.shape()[1] * self.groups.size]
    }
}

/// Returns the gradient of [`reduce_channels`] with respect to its `input`, from the `gradient` of its result. Of
/// channels that tie for an extremum, the first receives the gradient.
pub fn reduce_channels_gradient(
    context: Context,
    gradient: TensorView,
    input: TensorView,
    groups: ChannelGroups,
    reduction: ChannelReduce,
) -> Result<Tensor> {
    arg("input", input).on(context.device())?.dtype_in(DType::FLOATS)?.shape(&[None, None])?;
    arg("gradient", gradient).like(input)?.shape(&[input.shape()[0], groups.count_groups(input.shape()[1])?])?;
    let (search, divisor) = match reduction {
        ChannelReduce::Sum => (None, 1),
        ChannelReduce::Mean => (None, groups.size),
        ChannelReduce::Max => (Some(ChannelReduce::Argmax), 1),
        ChannelReduce::Min => (Some(ChannelReduce::Argmin), 1),
        ChannelReduce::Argmax | ChannelReduce::Argmin => {
            return Err(Error::argument("reduction", "one that has a gradient", format!("{reduction:?}")));
        }
    };
    let indices = search.map(|search| reduce_channels(context, input, groups, search)).transpose()?;
    let (gradient, selected_indices) =
        (make_contiguous_aligned(context, gradient)?, indices.as_ref().map(Tensor::erased));
    let problem =
        ReduceGradientProblem { gradient: gradient.view(), selected_indices, divisor: divisor as f64, groups };
    match context {
        Context::Cpu(threads) => dispatch_accumulator!(input.dtype(), cpu::reduce_gradient(threads, &problem)),
        Context::Gpu(gpu) => gpu::reduce_gradient(&LaunchContext::new(gpu)?, &problem),
    }
}
