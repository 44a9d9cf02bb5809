//! Reverse mode: runs the gradient of each step in reverse order, and accumulates the gradients of its operands.

mod conv;
mod parameters;
mod recompute;
mod steps;

use parameters::ParameterGradients;

use super::{
    ExternalTensors, TrainingProgram, TrainingScheduler,
    forward::evaluate,
    weights::{Direction, WeightLoader},
};
use crate::{
    base::Result,
    copy::copy,
    engine::executor::{ExecutionState, get_live},
    graph::{MapKey, NodeType, Op, Step, TrainingOp},
    launch::Context,
    map::BackwardMap,
    ops::{self, BinaryOp, Expression, Term},
    tensor::{Tensor, TensorView},
};

/// The results of a backward pass.
pub(in crate::engine) struct LeafGradients<T = Tensor> {
    /// For each parameter, whether it received a gradient, which is then in its buffer.
    pub is_stored: Vec<bool>,
    /// For each differentiable input, the rows of its node's gradient, if it received one.
    pub inputs: Vec<Option<T>>,
}

impl<T> LeafGradients<T> {
    pub fn map<'a, U>(&'a self, convert: impl Fn(&'a T) -> U) -> LeafGradients<U> {
        let inputs = self.inputs.iter().map(|leaf| leaf.as_ref().map(&convert)).collect();
        LeafGradients { is_stored: self.is_stored.clone(), inputs }
    }
}

/// Returns the sum of two matrices in the dtype of `a`. `b` is broadcast to the shape of `a`.
fn add_matrices(context: Context, a: TensorView, b: TensorView) -> Result<Tensor> {
    let mut terms = vec![(Term::Operand(0), a.dtype()), (Term::Operand(1), b.dtype())];
    terms.extend((a.dtype() != b.dtype()).then_some((Term::Cast(1), a.dtype())));
    terms.push((Term::Binary(BinaryOp::Add, 0, terms.len() - 1), a.dtype()));
    evaluate(context, &Expression { terms }, &[a.into(), b.into()], a.shape())
}

/// Returns `tensor` if it is contiguous and aligned, and otherwise such a copy.
fn pack_tensor(context: Context, tensor: Tensor) -> Result<Tensor> {
    if tensor.erased().is_contiguous_aligned() { Ok(tensor) } else { tensor.erased().copy_to(context) }
}

struct BackwardPass<'p, 'a> {
    program: &'a TrainingProgram,
    scheduler: &'p dyn TrainingScheduler,
    context: Context<'p>,
    state: &'p mut ExecutionState<'a>,
    /// For each node, the sum of its gradients so far, in its dtype.
    gradients: Vec<Option<Tensor>>,
    parameter_gradients: ParameterGradients<'p>,
    backward_maps: Vec<Option<BackwardMap>>,
    weights: WeightLoader<'p>,
}

impl TrainingProgram {
    /// Drops the values and the sites of `state` that the backward pass does not read.
    pub fn drop_unsaved_values(&self, state: &mut ExecutionState) {
        for (value, first_use) in state.values.iter_mut().zip(&self.first_node_uses) {
            value.take_if(|_| first_use.is_none());
        }
        for (sites, is_saved) in state.sites.iter_mut().zip(self.find_saved_levels()) {
            sites.take_if(|_| !is_saved);
        }
    }

    /// Runs the backward pass of `state`, from the rows of each output's gradient. It drops each value and map after
    /// its last use.
    pub fn execute_backward<'a>(
        &'a self,
        scheduler: &dyn TrainingScheduler,
        external: &ExternalTensors,
        state: &mut ExecutionState<'a>,
        output_gradients: Vec<Option<Tensor>>,
    ) -> Result<LeafGradients> {
        let (graph, context) = (&self.program.network.graph, scheduler.as_scheduler().context());
        let mut pass = BackwardPass {
            program: self,
            scheduler,
            context,
            state,
            gradients: vec![None; self.program.node_types.len()],
            parameter_gradients: ParameterGradients::new(self, scheduler, external),
            backward_maps: vec![None; self.program.map_keys.len()],
            weights: WeightLoader::new(self, scheduler, external, Direction::Backward),
        };
        for (output, gradient) in graph.outputs.iter().zip(output_gradients) {
            gradient.map(|gradient| pass.accumulate(output.node.0, gradient)).transpose()?;
        }
        for (index, step) in self.program.steps.iter().enumerate().rev() {
            if let Some(gradient) = pass.gradients[step.output].take() {
                self.list_saved_nodes(step)?.into_iter().try_for_each(|node| pass.restore_value(node))?;
                pass.differentiate_step(index, gradient)?;
            }
            pass.drop_operands(index, step);
            if step.map_index().is_some() && pass.is_next_map_built(index) {
                scheduler.postpone_next_map()?;
            }
        }
        scheduler.join_branch()?;
        Ok(LeafGradients {
            is_stored: pass.parameter_gradients.store_remaining(context)?,
            inputs: self.differentiable_inputs.iter().map(|&node| pass.gradients[node].clone()).collect(),
        })
    }
}

impl BackwardPass<'_, '_> {
    fn get_type(&self, node: usize) -> NodeType {
        self.program.program.node_types[node]
    }

    fn get_shape(&self, node: usize) -> [usize; 2] {
        let NodeType { level, channels, .. } = self.get_type(node);
        [self.state.row_counts[level], channels]
    }

    fn has_gradient(&self, node: usize) -> bool {
        self.program.has_gradient[node]
    }

    /// Whether the last step before `index` that needs a backward map uses one that has been built.
    fn is_next_map_built(&self, index: usize) -> bool {
        let steps = self.program.program.steps[..index].iter().filter(|step| self.has_gradient(step.output));
        steps.rev().find_map(Step::map_index).is_some_and(|map_index| self.backward_maps[map_index].is_some())
    }

    /// Drops the values and the maps that no step before `index` reads.
    fn drop_operands(&mut self, index: usize, step: &Step) {
        let program = self.program;
        let statistics = if let Op::Training(TrainingOp::BatchNorm(op)) = step.op { Some(op.statistics) } else { None };
        for node in step.operands().chain([step.output]).chain(statistics) {
            self.state.values[node].take_if(|_| program.first_node_uses[node] == Some(index));
        }
        for map_index in
            (0..self.backward_maps.len()).filter(|&map_index| program.first_map_uses[map_index] == Some(index))
        {
            (self.state.maps[map_index], self.backward_maps[map_index]) = (None, None);
        }
    }

    /// Adds `gradient`, which has the elements of `node` in any shape, to the gradient of `node`.
    fn accumulate(&mut self, node: usize, gradient: Tensor) -> Result<()> {
        if !self.has_gradient(node) {
            return Ok(());
        }
        let gradient = gradient.reshape(&self.get_shape(node))?;
        if let Some(index) = self.program.parameter_indices[node] {
            self.parameter_gradients.add_term(index, gradient);
            return Ok(());
        }
        self.gradients[node] = Some(match self.gradients[node].take() {
            Some(sum) => add_matrices(self.context, sum.erased(), gradient.erased())?,
            None => gradient,
        });
        Ok(())
    }

    /// As [`Self::accumulate`], for a `gradient` with the rows of `level`, to which `node` was broadcast.
    fn accumulate_broadcast(
        &mut self,
        node: usize,
        gradient: Tensor,
        level: usize,
        channel_indices: Option<TensorView<i32>>,
    ) -> Result<()> {
        let (shape, dtype) = (self.get_shape(node), self.get_type(node).dtype);
        if !self.has_gradient(node) || (gradient.shape() == shape && channel_indices.is_none()) {
            return self.accumulate(node, gradient);
        }
        let dtype = if self.program.parameter_indices[node].is_some() { dtype.accumulator() } else { dtype };
        let row_count = self.scheduler.get_row_count(level);
        let reduced =
            ops::reduce_operand_gradient(self.context, gradient.erased(), shape, channel_indices, row_count, dtype)?;
        self.accumulate(node, reduced)
    }

    /// Adds `gradient` to the channels from `start` on of the gradient of `node`.
    fn accumulate_channels(&mut self, node: usize, start: usize, gradient: Tensor) -> Result<()> {
        let (context, shape) = (self.context, self.get_shape(node));
        let channels = start..start + gradient.shape()[1];
        if channels.len() == shape[1] {
            return self.accumulate(node, gradient);
        }
        let (mut sum, part) = match self.gradients[node].take() {
            None => (Tensor::zeros(&context, gradient.dtype(), &shape)?, gradient),
            Some(mut sum) => {
                let part = add_matrices(context, sum.erased().slice(1, channels.clone())?, gradient.erased())?;
                let is_shared = sum.erased_mut().is_err();
                (if is_shared { sum.erased().copy_to(context)? } else { sum }, part)
            }
        };
        copy(context, part.erased(), sum.erased_mut()?.slice(1, channels)?)?;
        self.accumulate(node, sum)
    }

    /// Builds the backward map of `map_index` at its first use.
    fn get_backward_map(&mut self, map_index: usize) -> Result<BackwardMap> {
        if self.backward_maps[map_index].is_none() {
            let (context, ExecutionState { maps, sites, .. }) = (self.scheduler.get_map_context(), &*self.state);
            let inverse = self.program.find_inverse_map(map_index).map(|index| get_live(maps, index));
            self.backward_maps[map_index] = Some(match &maps[map_index] {
                Some(map) if self.scheduler.get_capacities().is_none() => BackwardMap::new(context, map),
                Some(map) if map.is_symmetric() && !self.requires_pair_lists(map_index, map)? => {
                    BackwardMap::without_pair_lists(context, map)
                }
                Some(map) => BackwardMap::new_padded(context, map, inverse),
                None => {
                    let MapKey { input_level, output_level, geometry } = self.program.program.map_keys[map_index];
                    let sites = [input_level, output_level].map(|level| get_live(sites, level));
                    BackwardMap::from_sites(context, sites, &geometry, self.program.program.get_row_bytes(map_index))
                }
            }?);
            self.scheduler.wait_for_map()?;
        }
        Ok(get_live(&self.backward_maps, map_index).clone())
    }
}
