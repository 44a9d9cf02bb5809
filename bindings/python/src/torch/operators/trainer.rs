//! The private operators through which a trainable module runs its forward and backward passes.

use sparsevox::{
    Error, Result,
    net::{ForwardArguments, Mode},
};

use super::engine::{InputArguments, export_outputs};
use crate::{
    handles::lock,
    torch::{
        abi::{
            boxing::{Mutable, operators, to_usize},
            tensor::{TorchTensor, view_disjoint_mutably},
        },
        context::TorchContext,
        parts::TensorList,
    },
    trainer::{get_tape, get_trainer},
};

operators! {
    /// Returns each output's features, followed by its coordinates if it has any.
    fn _run_trainer_forward(
        rows: TorchTensor,
        indices: Option<TorchTensor>,
        batch: i64,
        trainer: i64,
        tensors: TensorList,
        shape: Vec<i64>,
        parameters: TensorList,
        statistics: Vec<Mutable<'a'>>,
        seed: i64,
        tape: Option<i64>,
    ) -> TensorList {
        let arguments = InputArguments::new(&rows, &indices, batch, &tensors, &shape)?;
        let (torch, shared, slot) = (TorchContext::for_network(&rows)?, get_trainer(trainer)?, tape.map(get_tape).transpose()?);
        let views = parameters.iter().map(TorchTensor::view).collect::<Result<Vec<_>>>()?;
        let others = views.iter().copied().chain(arguments.list_views());
        let mut statistics = view_disjoint_mutably("running statistics", statistics.iter().map(|each| &each.0), others)?;
        let forward_arguments = ForwardArguments {
            parameters: &views,
            statistics: &mut statistics,
            mode: Mode::Train,
            records_tape: slot.is_some(),
            seed: seed.cast_unsigned(),
        };
        let (outputs, tape) = lock(&shared.trainer).forward(torch.context(), arguments.get_inputs(), forward_arguments)?;
        if let Some(slot) = slot {
            *lock(&slot) = tape.map(|tape| (tape, shared, parameters));
        }
        export_outputs(&torch, outputs, None)
    }

    /// `outputs` has the index of each of `gradients` among the differentiable outputs. Returns the gradients of the
    /// differentiable inputs and the trainable parameters, and the indices among them of those that have none.
    fn _run_trainer_backward(gradients: TensorList, outputs: Vec<i64>, tape: i64) -> (TensorList, TorchTensor) {
        let results = compute_gradients(&gradients, &outputs, tape)?;
        let missing: Vec<_> = (0..).zip(&results).filter_map(|(index, result)| result.is_none().then_some(index)).collect();
        Ok((results.into_iter().flatten().collect(), TorchTensor::from_slice(&missing)?))
    }
}

/// The gradients that `_run_trainer_backward` returns, with `None` for each missing one.
pub fn compute_gradients(gradients: &[TorchTensor], outputs: &[i64], tape: i64) -> Result<Vec<Option<TorchTensor>>> {
    let first = gradients.first().ok_or_else(|| Error::argument("gradients", "at least one tensor", "none"))?;
    let (torch, slot) = (TorchContext::for_network(first)?, get_tape(tape)?);
    let mut slot = lock(&slot);
    let (tape, shared, parameters) =
        slot.as_mut().ok_or_else(|| Error::argument("tape", "a recorded tape", "an empty one"))?;
    let mut trainer = lock(&shared.trainer);
    let mut views = vec![None; trainer.outputs().len()];
    for (gradient, &index) in gradients.iter().zip(outputs) {
        let output =
            shared.differentiable_outputs.get(to_usize("outputs", index)?).and_then(|&output| views.get_mut(output));
        *output.ok_or_else(|| Error::argument("outputs", "indices of differentiable outputs", index))? =
            Some(gradient.view()?);
    }
    let parameters = parameters.iter().map(TorchTensor::view).collect::<Result<Vec<_>>>()?;
    let mut results = trainer.backward(torch.context(), tape, &parameters, &views)?;
    let parameters = shared.trainable_parameters.iter().map(|&index| results.parameters[index].take());
    let tensors = results.inputs.into_iter().chain(parameters);
    tensors.map(|tensor| tensor.map(|tensor| torch.export_part(tensor)).transpose()).collect()
}
