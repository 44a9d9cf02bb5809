//! Execution of a frame on the CPU, which needs no plan.

use super::{Engine, Inputs, Output, Target, executor::ExecutionState};
use crate::{
    base::Result,
    copy::copy,
    graph::{OutputInfo, Program},
    launch::{Context, RowCount},
    map::Sites,
};

impl Program {
    /// Validates and indexes the sites of `inputs`, with exact row counts.
    pub(super) fn create_state<'a>(&self, context: Context, inputs: Inputs<'a>) -> Result<ExecutionState<'a>> {
        let values = self.prepare_inputs(context, inputs.frame, inputs.tensors, RowCount::Host)?;
        let (batch_size, shape) = (inputs.frame.batch_size(), inputs.get_shape(&self.network));
        let sites = Sites::new(context, values.coords.view().typed()?, batch_size, shape)?;
        Ok(ExecutionState::new(self, values, sites))
    }
}

impl Engine {
    fn execute_on_cpu<'a>(&'a self, context: Context, inputs: Inputs<'a>) -> Result<ExecutionState<'a>> {
        let mut state = self.program.create_state(context, inputs)?;
        self.program.execute(&context, &mut state).map(|()| state)
    }

    pub(super) fn compute_cpu_outputs(
        &self,
        context: Context,
        inputs: Inputs,
        infos: &[&OutputInfo],
    ) -> Result<Vec<Output>> {
        self.program.copy_outputs(context, infos, &self.execute_on_cpu(context, inputs)?)
    }

    pub(super) fn run_on_cpu_into(
        &self,
        context: Context,
        inputs: Inputs,
        targets: &mut [Target],
    ) -> Result<Vec<usize>> {
        let state = self.execute_on_cpu(context, inputs)?;
        let count_items = |info: &OutputInfo| info.get_item_count(state.get_batch_size(), state.row_counts[info.level]);
        let item_counts: Vec<_> = self.outputs().iter().map(count_items).collect();
        self.check_target_capacities(targets, &item_counts)?;
        for (info, target) in self.outputs().iter().zip(targets) {
            self.program.write_output(context, info, &state, target)?;
            if let Some(coords) = &mut target.coords {
                coords.reborrow().into_slice()?[state.row_counts[info.level] * (1 + info.shape.len())..].fill(-1);
            }
        }
        Ok(item_counts)
    }
}

impl Program {
    /// Copies the outputs of `infos` from a `state` with exact row counts.
    pub(super) fn copy_outputs(
        &self,
        context: Context,
        infos: &[&OutputInfo],
        state: &ExecutionState,
    ) -> Result<Vec<Output>> {
        let build_output = |info: &&OutputInfo| {
            let item_count = info.get_item_count(state.get_batch_size(), state.row_counts[info.level]);
            let mut output = Output::allocate(info, item_count, |dtype, shape| context.allocate_uninit(dtype, shape))?;
            self.write_output(context, info, state, &mut output.target()?).map(|()| output)
        };
        infos.iter().map(build_output).collect()
    }

    /// Writes one output to the start of a target that has the capacity for it.
    fn write_output(
        &self,
        context: Context,
        info: &OutputInfo,
        state: &ExecutionState,
        target: &mut Target,
    ) -> Result<()> {
        let features = state.get_value(self.network.graph.outputs[info.index].node.0);
        let (sites, row_count) = (state.sites[info.level].as_ref(), features.shape()[0]);
        if info.form.is_dense() {
            return info.write_grids(context, features, sites, state.get_batch_size(), target.features.reborrow());
        }
        copy(context, features, target.features.reborrow().slice(0, 0..row_count)?.reshape(features.shape())?)?;
        let (Some(coords), Some(sites)) = (&mut target.coords, sites) else { return Ok(()) };
        copy(context, sites.coords().erased(), coords.reborrow().erase().slice(0, 0..row_count)?)
    }
}
