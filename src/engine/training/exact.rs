//! Passes with exact row counts, which need no plan: all on the CPU, and those with duplicate sites on a GPU.

use super::{ExternalTensors, ForwardArguments, LeafGradients, TrainingProgram};
use crate::{
    base::Result,
    copy::CowTensor,
    engine::executor::ExecutionState,
    graph::{NodeType, OutputInfo, Source},
    launch::Context,
    ops,
    tensor::{Tensor, TensorView},
};

/// Returns a state with `values`, which shares the sites and the maps of `state`.
fn replace_values<'a>(state: &ExecutionState, values: Vec<Option<CowTensor<'a>>>) -> ExecutionState<'a> {
    let ExecutionState { values: _, sites, row_counts, selected_indices, maps } = state;
    ExecutionState {
        values,
        sites: sites.clone(),
        row_counts: row_counts.clone(),
        selected_indices: selected_indices.clone(),
        maps: maps.clone(),
    }
}

impl TrainingProgram {
    /// Loads the sources of a new `state` from `arguments`, and runs its steps.
    pub(super) fn execute_exact_forward<'a>(
        &'a self,
        context: Context,
        state: &mut ExecutionState<'a>,
        arguments: &ForwardArguments<'a, '_>,
    ) -> Result<()> {
        let mut copies = Vec::new();
        for &(node, source) in &self.sources {
            let NodeType { channels, dtype, .. } = self.program.node_types[node];
            if let Source::Parameter(index) = source
                && let parameter = arguments.parameters[index]
                && parameter.dtype() == dtype
                && parameter.is_contiguous_aligned()
            {
                state.values[node] = Some(CowTensor::Borrowed(parameter.reshape(&[1, channels])?));
            } else if let Some(tensor) = arguments.get_tensor(source) {
                copies.push((node, tensor, context.allocate_uninit(dtype, &[1, channels])?));
            } else {
                let seed = TensorView::new(&[arguments.seed.cast_signed()], &[1, 1])?.copy_to(context)?;
                state.values[node] = Some(CowTensor::Copied(seed));
            }
        }
        let pairs =
            copies.iter_mut().map(|(_, tensor, copy)| Ok((*tensor, copy.erased_mut()?.reshape(tensor.shape())?)));
        ops::convert_tensors(context, pairs.collect::<Result<_>>()?)?;
        copies.into_iter().for_each(|(node, _, copy)| state.values[node] = Some(CowTensor::Copied(copy)));
        self.execute_forward(&context, &ExternalTensors::new(self, arguments.parameters, &[]), state)
    }

    /// Returns the part of `state` that the backward pass reads, with copies of the values that it borrows.
    pub(super) fn save_state(&self, context: Context, mut state: ExecutionState) -> Result<ExecutionState<'static>> {
        self.drop_unsaved_values(&mut state);
        let make_owned = |value: CowTensor| value.into_owned(context).map(CowTensor::Copied);
        let values = state.values.drain(..).map(|value| value.map(make_owned).transpose()).collect::<Result<_>>()?;
        Ok(replace_values(&state, values))
    }

    /// Runs the backward pass of `saved`, which it does not modify. `gradients` are those of the outputs of `infos`.
    pub(super) fn execute_exact_backward(
        &self,
        context: Context,
        external: &ExternalTensors,
        saved: &ExecutionState,
        infos: &[OutputInfo],
        gradients: &[Option<TensorView>],
    ) -> Result<LeafGradients> {
        let convert_gradient = |info: &OutputInfo, gradient: TensorView| -> Result<Tensor> {
            let mut rows = context.allocate_uninit(info.dtype, &[saved.row_counts[info.level], info.channels])?;
            info.write_gradient_rows(context, gradient, saved.sites[info.level].as_ref(), rows.erased_mut()?)
                .map(|()| rows)
        };
        let rows = infos
            .iter()
            .zip(gradients)
            .map(|(info, gradient)| gradient.map(|gradient| convert_gradient(info, gradient)).transpose());
        let values = saved.values.iter().map(|value| value.as_ref().map(|value| CowTensor::Borrowed(value.view())));
        self.execute_backward(
            &context,
            external,
            &mut replace_values(saved, values.collect()),
            rows.collect::<Result<_>>()?,
        )
    }
}
