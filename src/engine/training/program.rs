//! A program for training: which nodes have a gradient, and which values and maps their gradients read.

use super::{TrainerOptions, gradients::GradientLayout};
use crate::{
    base::{DType, Result},
    graph::{MapKey, Op, Program, SiteSetSource, Source, Step, TrainingOp, TrainingSettings},
    ops::{Activation, Expression, Reduce},
};

/// A [`Program`] with the analysis of its backward pass, which runs the steps in reverse order.
pub(in crate::engine) struct TrainingProgram {
    pub program: Program,
    pub settings: TrainingSettings,
    /// The nodes of [`TrainerOptions::differentiable_inputs`].
    pub differentiable_inputs: Vec<usize>,
    /// The node and the source of each [`TrainingOp::Load`] that has a value. A node used only as a weight has none.
    pub sources: Vec<(usize, Source)>,
    /// For each parameter, whether it is the weight of a convolution, which both passes read from the caller's tensor.
    pub is_weight: Vec<bool>,
    pub gradient_layout: GradientLayout,
    /// For each node that loads a parameter, the index of that parameter.
    pub(super) parameter_indices: Vec<Option<usize>>,
    /// For each parameter, the first step that reads it. The gradient of that step completes the parameter's.
    pub(super) first_parameter_uses: Vec<Option<usize>>,
    /// For each node, whether it depends on a differentiable leaf, and an output depends on it.
    pub(super) has_gradient: Vec<bool>,
    /// For each node whose value is not saved, but computed again for a weight gradient, the step of its batch norm.
    pub(super) recomputing_steps: Vec<Option<usize>>,
    /// For each node, the first step whose gradient reads it.
    pub(super) first_node_uses: Vec<Option<usize>>,
    /// For each map, the first step whose gradient reads it.
    pub(super) first_map_uses: Vec<Option<usize>>,
}

/// Returns the gradient of the input `index` of an elementwise `step`, and the index of each operand that it reads. The
/// index after those of the inputs stands for the gradient of the result.
pub(super) fn differentiate_operand(
    step: &Step,
    expression: &Expression,
    index: usize,
) -> Result<Option<(Expression, Vec<usize>)>> {
    Ok(expression.differentiate(step.inputs.len(), index)?.map(|mut derivative| {
        let operand_indices = derivative.compact_operands();
        (derivative, operand_indices)
    }))
}

/// Whether the gradient of a batch norm's `step` reads the mask of its ReLU from its result, in place of its residual.
pub(super) fn reads_mask_from_result(step: &Step) -> bool {
    step.activation == Activation::Relu && step.residual.is_some()
}

/// Returns the operands to which `step` passes a gradient, if they are floats.
fn list_differentiable_operands(step: &Step) -> Result<Vec<usize>> {
    Ok(match &step.op {
        Op::Elementwise(expression, _) => {
            let mut nodes = Vec::new();
            for (index, &node) in step.inputs.iter().enumerate() {
                nodes.extend(differentiate_operand(step, expression, index)?.map(|_| node));
            }
            nodes
        }
        Op::DecodeBoxes(_) | Op::Training(TrainingOp::Detach) => Vec::new(),
        Op::Prune => vec![step.inputs[0]],
        _ => step.operands().collect(),
    })
}

impl TrainingProgram {
    /// `options` must have been validated.
    pub fn new(program: Program, settings: TrainingSettings, options: &TrainerOptions) -> Result<Self> {
        let get_source = |step: &Step| match step.op {
            Op::Training(TrainingOp::Load(source)) => Some((step.output, source)),
            _ => None,
        };
        let (node_count, parameter_count) = (program.node_types.len(), program.network.graph.parameters.len());
        let mut this = Self {
            settings,
            differentiable_inputs: options.differentiable_inputs.iter().map(|node| node.0).collect(),
            sources: program.steps.iter().filter_map(get_source).collect(),
            is_weight: vec![false; parameter_count],
            gradient_layout: GradientLayout::default(),
            parameter_indices: vec![None; node_count],
            first_parameter_uses: vec![None; parameter_count],
            has_gradient: vec![false; node_count],
            recomputing_steps: vec![None; node_count],
            first_node_uses: vec![None; node_count],
            first_map_uses: vec![None; program.map_keys.len()],
            program,
        };
        this.find_parameter_uses();
        if settings.has_backward {
            this.find_nodes_with_gradient(&options.frozen_parameters)?;
            this.find_backward_uses()?;
            this.gradient_layout = GradientLayout::new(&this)?;
        }
        Ok(this)
    }

    fn find_parameter_uses(&mut self) {
        for &(node, source) in &self.sources {
            if let Source::Parameter(index) = source {
                self.parameter_indices[node] = Some(index);
            }
        }
        let mut needs_value = Vec::from_iter(self.parameter_indices.iter().map(Option::is_none));
        self.program.network.graph.outputs.iter().for_each(|output| needs_value[output.node.0] = true);
        for (step_index, step) in self.program.steps.iter().enumerate() {
            for (operand_index, node) in step.operands().enumerate() {
                let Some(index) = self.parameter_indices[node] else { continue };
                self.first_parameter_uses[index].get_or_insert(step_index);
                match (&step.op, operand_index) {
                    (Op::Training(TrainingOp::Conv(_)), 1) => self.is_weight[index] = true,
                    _ => needs_value[node] = true,
                }
            }
        }
        self.sources.retain(|&(node, _)| needs_value[node]);
    }

    fn find_nodes_with_gradient(&mut self, frozen_parameters: &[usize]) -> Result<()> {
        let Program { steps, node_types, network, .. } = &self.program;
        let operands = steps.iter().map(list_differentiable_operands).collect::<Result<Vec<_>>>()?;
        let mut depends_on_leaf = vec![false; node_types.len()];
        self.differentiable_inputs.iter().for_each(|&node| depends_on_leaf[node] = true);
        for (step, operands) in steps.iter().zip(&operands) {
            depends_on_leaf[step.output] = DType::FLOATS.contains(&node_types[step.output].dtype)
                && match step.op {
                    Op::Training(TrainingOp::Load(Source::Parameter(index))) => !frozen_parameters.contains(&index),
                    _ => operands.iter().any(|&node| depends_on_leaf[node]),
                };
        }
        for output in &network.graph.outputs {
            self.has_gradient[output.node.0] = depends_on_leaf[output.node.0];
        }
        for (step, operands) in steps.iter().zip(&operands).rev() {
            if self.has_gradient[step.output] {
                operands.iter().for_each(|&node| self.has_gradient[node] = depends_on_leaf[node]);
            }
        }
        Ok(())
    }

    fn find_first_node_uses(&self) -> Result<Vec<Option<usize>>> {
        let mut first_uses = vec![None; self.has_gradient.len()];
        for (index, step) in self.program.steps.iter().enumerate().filter(|(_, step)| self.has_gradient[step.output]) {
            self.list_saved_nodes(step)?.into_iter().for_each(|node| _ = first_uses[node].get_or_insert(index));
        }
        Ok(first_uses)
    }

    fn find_backward_uses(&mut self) -> Result<()> {
        for (index, step) in self.program.steps.iter().enumerate().filter(|(_, step)| self.has_gradient[step.output]) {
            // The gradient of this norm keeps its input and its statistics alive anyway.
            if matches!(step.op, Op::Training(TrainingOp::BatchNorm(_))) && step.residual.is_none() {
                self.recomputing_steps[step.output] = Some(index);
            }
            if let Some(map_index) = step.map_index() {
                self.first_map_uses[map_index].get_or_insert(index);
            }
        }
        // A value that any other gradient reads is saved, and then weight gradients read it too.
        for (node, first_use) in self.find_first_node_uses()?.into_iter().enumerate() {
            self.recomputing_steps[node].take_if(|_| first_use.is_some());
        }
        self.first_node_uses = self.find_first_node_uses()?;
        for map_index in 0..self.first_map_uses.len() {
            if let Some(inverse) = self.find_inverse_map(map_index).filter(|_| self.first_map_uses[map_index].is_some())
            {
                self.first_map_uses[inverse] = self.first_map_uses[inverse].min(self.first_map_uses[map_index]);
            }
        }
        Ok(())
    }

    /// Returns the nodes whose values the gradient of `step` reads.
    pub(super) fn list_saved_nodes(&self, step: &Step) -> Result<Vec<usize>> {
        let inputs = &step.inputs;
        let extrema = |reduce| if reduce == Reduce::Max { vec![inputs[0], step.output] } else { Vec::new() };
        Ok(match step.op {
            Op::Training(TrainingOp::Conv(conv)) => {
                let reads_input = self.has_gradient[conv.weight] && self.recomputing_steps[inputs[0]].is_none();
                let constant_weight = self.parameter_indices[conv.weight].is_none().then_some(conv.weight);
                constant_weight.into_iter().chain(reads_input.then_some(inputs[0])).collect()
            }
            Op::Training(TrainingOp::BatchNorm(op)) => {
                let residual = step.residual.filter(|_| step.activation != Activation::None);
                let mask_source = if reads_mask_from_result(step) { Some(step.output) } else { residual };
                inputs.iter().copied().chain([op.statistics]).chain(mask_source).collect()
            }
            Op::Training(TrainingOp::Dropout(_)) | Op::GatherRows => vec![inputs[1]],
            Op::Elementwise(ref expression, _) => {
                let mut nodes = Vec::new();
                for index in (0..inputs.len()).filter(|&index| self.has_gradient[inputs[index]]) {
                    let (_, operand_indices) = differentiate_operand(step, expression, index)?.unwrap_or_default();
                    nodes.extend(operand_indices.into_iter().filter_map(|index| inputs.get(index)));
                }
                nodes
            }
            Op::Pool(_, reduce) | Op::Merge(reduce) | Op::PoolSamples(reduce) => extrema(reduce),
            Op::ScatterRows(reduce) => [extrema(reduce), vec![inputs[1]]].concat(),
            Op::ReduceChannels(..) | Op::NormalizeChannels(..) | Op::Pool2d(_) | Op::FirstMaxPool(_) => inputs.clone(),
            _ => Vec::new(),
        })
    }

    /// Returns whether the backward pass reads the sites of each level. Those of level 0 provide the batch size.
    pub(super) fn find_saved_levels(&self) -> Vec<bool> {
        let Program { steps, node_types, network, .. } = &self.program;
        let reads_sites = |step: &&Step| {
            let op = &step.op;
            let moves_rows =
                matches!(op, Op::Merge(_) | Op::Resample | Op::PoolSamples(_) | Op::BroadcastSamples | Op::ToDense(_));
            self.has_gradient[step.output]
                && (moves_rows || step.map_index().is_some_and(|map_index| self.can_rebuild_map(map_index)))
        };
        let nodes = steps.iter().filter(reads_sites).flat_map(|step| [step.inputs[0], step.output]);
        let dense_outputs = network.graph.outputs.iter().filter(|output| output.form.is_dense());
        let mut is_saved = vec![false; network.site_sets.len()];
        for node in nodes.chain(dense_outputs.map(|output| output.node.0)).chain([0]) {
            is_saved[node_types[node].level] = true;
        }
        is_saved
    }

    /// Returns the index of the map of the opposite direction, if a gradient reads it.
    pub(super) fn find_inverse_map(&self, map_index: usize) -> Option<usize> {
        let MapKey { input_level, output_level, geometry } = self.program.map_keys[map_index];
        let inverse = MapKey { input_level: output_level, output_level: input_level, geometry: geometry.inverse() };
        let index = self.program.map_keys.iter().position(|&key| key == inverse)?;
        (!geometry.is_submanifold() && self.first_map_uses[index].is_some()).then_some(index)
    }

    pub fn is_differentiable(&self, output_index: usize) -> bool {
        self.has_gradient[self.program.network.graph.outputs[output_index].node.0]
    }

    /// Whether a plan can run frames that have, or do not have, duplicate sites. The size of a backward map is
    /// unbounded if its output sites have duplicates.
    pub(super) fn supports_plan(&self, input_has_duplicates: bool) -> bool {
        let mut maps = self.program.map_keys.iter().zip(&self.first_map_uses);
        !maps.any(|(key, first_use)| {
            first_use.is_some() && self.may_have_duplicates(key.output_level, input_has_duplicates)
        })
    }

    pub(super) fn may_have_duplicates(&self, mut level: usize, input_has_duplicates: bool) -> bool {
        loop {
            match self.program.site_sets()[level].source {
                SiteSetSource::Pruned(parent_level, _) => level = parent_level,
                SiteSetSource::Input => return input_has_duplicates,
                ref source => return matches!(source, SiteSetSource::Assigned(..)),
            }
        }
    }
}
