//! The operators of batch norm in training. docs/torch-ops.md describes each.

use sparsevox::{
    Result, TensorView,
    ops::{self, Normalization, Running},
};

use super::features::view_optional;
use crate::torch::{
    abi::{
        boxing::{Mutable, operators},
        tensor::{TorchTensor, view_disjoint_mutably},
    },
    context::TorchContext,
};

/// The running mean and variance and the count of batches, with the momentum.
pub type RunningTensors = ([TorchTensor; 3], Option<f64>);

fn view_running_statistics<'a>(
    (tensors, momentum): &'a RunningTensors,
    inputs: [Option<TensorView>; 3],
) -> Result<Running<'a>> {
    let views = view_disjoint_mutably("running statistics", tensors, inputs.into_iter().flatten())?;
    let [mean, variance, batches] = views.try_into().unwrap_or_else(|_| unreachable!("each tensor has a view"));
    Ok(Running { mean, variance, momentum: *momentum, batches: Some(batches) })
}

/// The normalised features and their statistics. `affine` is the scale and the shift.
pub fn normalize(
    features: &TorchTensor,
    affine: &[Option<TorchTensor>; 2],
    epsilon: f64,
    relu: bool,
    running_tensors: Option<&RunningTensors>,
) -> Result<(TorchTensor, TorchTensor)> {
    let (torch, features) = (TorchContext::for_tensor(features)?, features.view()?);
    let normalization =
        Normalization { scale: view_optional(&affine[0])?, shift: view_optional(&affine[1])?, epsilon, relu };
    let running = running_tensors
        .map(|running_tensors| {
            view_running_statistics(running_tensors, [Some(features), normalization.scale, normalization.shift])
        })
        .transpose()?;
    let (output, statistics) = ops::batch_norm(torch.context(), features, &normalization, running)?;
    Ok((torch.export(output)?, torch.export(statistics)?))
}

/// The gradients of the features, the scale and the shift.
pub fn compute_gradients(
    [gradient, features, statistics]: &[TorchTensor; 3],
    relu: bool,
) -> Result<(TorchTensor, TorchTensor, TorchTensor)> {
    let (torch, gradient, features) = (TorchContext::for_tensor(features)?, gradient.view()?, features.view()?);
    let accumulator_dtype = features.dtype().accumulator();
    let [grad_features, grad_scale, grad_shift] =
        ops::batch_norm_gradient(torch.context(), gradient, features, statistics.view()?, relu, accumulator_dtype)?;
    Ok((torch.export(grad_features)?, torch.export(grad_scale)?, torch.export(grad_shift)?))
}

operators! {
    fn batch_norm(
        features: TorchTensor,
        scale: Option<TorchTensor> = "None",
        shift: Option<TorchTensor> = "None",
        epsilon: f64 = "1e-05",
        relu: bool = "False",
    ) -> (TorchTensor, TorchTensor) {
        normalize(&features, &[scale, shift], epsilon, relu, None)
    }

    fn _tracked_batch_norm(
        features: TorchTensor,
        scale: Option<TorchTensor>,
        shift: Option<TorchTensor>,
        epsilon: f64,
        relu: bool,
        mean: Mutable<'a'>,
        variance: Mutable<'b'>,
        batches: Mutable<'c'>,
        momentum: Option<f64>,
    ) -> (TorchTensor, TorchTensor) {
        normalize(&features, &[scale, shift], epsilon, relu, Some(&([mean.0, variance.0, batches.0], momentum)))
    }

    fn batch_norm_gradient(
        gradient: TorchTensor,
        features: TorchTensor,
        statistics: TorchTensor,
        relu: bool = "False",
    ) -> (TorchTensor, TorchTensor, TorchTensor) {
        compute_gradients(&[gradient, features, statistics], relu)
    }
}
