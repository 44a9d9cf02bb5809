//! Ops that combine features at different sites.

use super::{BinaryOp, Expression, Reduce, Term, evaluate_into, gather, scatter, scatter_gradient};
use crate::{
    base::{DType, Result},
    copy::copy,
    launch::Context,
    map::Sites,
    tensor::{Tensor, TensorView, check::arg},
};

/// Features with the sites of their rows.
pub type AtSites<'a, T> = (TensorView<'a, T>, &'a Sites);

pub(super) fn check_features_at_sites<T>(context: Context, name: &str, (features, sites): AtSites<T>) -> Result<()> {
    sites.require_on(name, context)?;
    arg(name, features).on(context.device())?.shape(&[Some(sites.len()), None]).map(drop)
}

/// Returns one row for each distinct site, in coordinate order: the reduction of the input rows at that site.
pub fn merge_duplicates<T>(context: Context, input: AtSites<T>, reduction: Reduce) -> Result<(Tensor, Sites)> {
    check_features_at_sites(context, "input", input)?;
    let merged = Sites::union(context, &[input.1])?;
    Ok((scatter(context, input.0, merged.rows_of(context, input.1)?.erased(), merged.len(), reduction)?, merged))
}

/// Returns the gradient of [`merge_duplicates`] with respect to its features, from the `gradient` of its result,
/// `merged`. Of rows that tie for a maximum, the first (lowest row index) receives the gradient.
pub fn merge_duplicates_gradient<T>(
    context: Context,
    gradient: TensorView<T>,
    input: AtSites<T>,
    merged: AtSites<T>,
    reduction: Reduce,
) -> Result<Tensor> {
    check_features_at_sites(context, "gradient", (gradient, merged.1))?;
    scatter_gradient(context, gradient, input.0, merged.1.rows_of(context, input.1)?.erased(), merged.0, reduction)
}

/// Returns, for each row of `target_sites`, the first input row (lowest row index) at that site, or zeros.
pub fn resample<T>(context: Context, input: AtSites<T>, target_sites: &Sites) -> Result<Tensor> {
    check_features_at_sites(context, "input", input)?;
    gather(context, input.0, input.1.rows_of(context, target_sites)?.erased())
}

/// Returns the gradient of [`resample`] with respect to the features at `input_sites`. Applied to an input's channel
/// range, it is also the gradient of [`concat()`].
pub fn resample_gradient<T>(context: Context, gradient: AtSites<T>, input_sites: &Sites) -> Result<Tensor> {
    check_features_at_sites(context, "gradient", gradient)?;
    scatter(context, gradient.0, input_sites.rows_of(context, gradient.1)?.erased(), input_sites.len(), Reduce::Sum)
}

/// Concatenates the channels of `inputs`, each [resampled](resample) onto the union of their sites.
pub fn concat<T>(context: Context, inputs: &[AtSites<T>]) -> Result<(Tensor, Sites)> {
    for &input in inputs {
        check_features_at_sites(context, "inputs", input)?;
        arg("inputs", input.0).like(inputs[0].0)?;
    }
    let union = Sites::union(context, &inputs.iter().map(|input| input.1).collect::<Vec<_>>())?;
    let channel_count = inputs.iter().map(|input| input.0.shape()[1]).fold(0, usize::saturating_add);
    let (mut output, mut channel_offset) =
        (context.allocate_uninit(inputs[0].0.dtype(), &[union.len(), channel_count])?, 0);
    for &input in inputs {
        let channels = channel_offset..channel_offset + input.0.shape()[1];
        channel_offset = channels.end;
        copy(context, resample(context, input, &union)?.erased(), output.erased_mut()?.slice(1, channels)?)?;
    }
    Ok((output, union))
}

/// Multiplies two float matrices of the same shape. `name` is that of `other` in error messages.
fn multiply_elementwise(context: Context, a: TensorView, (name, other): (&str, TensorView)) -> Result<Tensor> {
    arg("a", a).dtype_in(DType::FLOATS)?;
    arg(name, other).like(a)?.shape(a.shape())?;
    let terms = [Term::Operand(0), Term::Operand(1), Term::Binary(BinaryOp::Multiply, 0, 1)];
    let expression = Expression { terms: terms.map(|term| (term, a.dtype())).into() };
    let mut product = context.allocate_uninit(a.dtype(), a.shape())?;
    evaluate_into(context, &expression, &[a.into(), other.into()], product.erased_mut()?)?;
    Ok(product)
}

/// Multiplies each row of `a` by the row of `b` that is [resampled](resample) onto it. The result has the sites of `a`.
pub fn multiply<T>(context: Context, a: AtSites<T>, b: AtSites<T>) -> Result<Tensor> {
    check_features_at_sites(context, "a", a).and(check_features_at_sites(context, "b", b))?;
    multiply_elementwise(context, a.0.erase(), ("b", resample(context, b, a.1)?.erased()))
}

/// Returns the gradients of [`multiply`] with respect to the features of `a` and of `b`.
pub fn multiply_gradient<T>(
    context: Context,
    gradient: TensorView<T>,
    a: AtSites<T>,
    b: AtSites<T>,
) -> Result<[Tensor; 2]> {
    check_features_at_sites(context, "gradient", (gradient, a.1)).and(check_features_at_sites(context, "a", a))?;
    let resampled_gradient = multiply_elementwise(context, a.0.erase(), ("gradient", gradient.erase()))?;
    Ok([multiply(context, (gradient, a.1), b)?, resample_gradient(context, (resampled_gradient.erased(), a.1), b.1)?])
}
