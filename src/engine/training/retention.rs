//! The values and maps that a forward pass keeps. The backward pass computes the others again, with equal results.

use super::{TrainingProgram, trainer::HEADROOM};
use crate::{
    engine::plan::Capacities,
    graph::{MapKey, NodeType, Op, Step, TrainingOp},
};

/// A table of more taps is larger than several activations.
const MAX_RETAINED_TAPS: usize = 32;

/// Returns the indices of the elements that are present.
fn list_present(uses: &[Option<usize>]) -> Vec<usize> {
    (0..uses.len()).filter(|&index| uses[index].is_some()).collect()
}

impl TrainingProgram {
    /// Returns the nodes and the maps to keep. Without `capacities`, every level is assumed to have `input_row_count`
    /// rows, and all maps that a gradient reads are kept.
    ///
    /// The gradients of the parameters, and the copies of some, are in memory together with the activations. To
    /// compensate, it omits as many bytes: results of batch norms and concatenations, from the first layer on, and then
    /// large tables. Results of other row-wise steps cover the remainder, the padding rows, and the frame's copies.
    pub(super) fn list_retained(&self, capacities: Option<&Capacities>, input_row_count: usize) -> [Vec<usize>; 2] {
        let [mut nodes, mut maps] = [&self.first_node_uses, &self.first_map_uses].map(|uses| list_present(uses));
        let count_bytes = |node: usize| {
            let NodeType { level, channels, dtype } = self.program.node_types[node];
            let row_count = match capacities {
                Some(capacities) => capacities.levels[level],
                None => self.program.site_sets()[level].get_static_row_count(1).unwrap_or(input_row_count),
            };
            row_count * channels * dtype.size()
        };
        let padding_bytes = nodes.iter().map(|&node| count_bytes(node)).sum::<usize>() as f64 * (HEADROOM - 1.0);
        let copied_nodes = self.program.network.graph.outputs.iter().map(|output| output.node.0).chain([0]);
        let frame_bytes = padding_bytes as usize + copied_nodes.map(count_bytes).sum::<usize>();

        // Omits the results of the steps that `is_selected`, up to `excess_bytes`, and returns the bytes that remain.
        let mut omit_results = |mut excess_bytes: usize, is_selected: fn(&Op) -> bool| {
            for step in self.program.steps.iter().filter(|step| is_selected(&step.op) && self.can_recompute(step)) {
                nodes.retain(|&node| node != step.output || excess_bytes == 0);
                excess_bytes = excess_bytes.saturating_sub(count_bytes(step.output));
            }
            excess_bytes
        };
        let excess_bytes = omit_results(self.count_parameter_bytes(), |op| {
            matches!(op, Op::Training(TrainingOp::BatchNorm(_)) | Op::Concat)
        });
        omit_results(excess_bytes + frame_bytes, |op| matches!(op, Op::Elementwise(..) | Op::NormalizeChannels(..)));
        if let Some(capacities) = capacities {
            maps.retain(|&map_index| {
                let MapKey { input_level, geometry, .. } = self.program.map_keys[map_index];
                !self.can_rebuild_map(map_index)
                    || self.may_have_duplicates(input_level, capacities.has_duplicates)
                    || (geometry.is_submanifold() && excess_bytes == 0)
            });
        }
        [nodes, maps]
    }

    /// Returns the size of the parameters' gradients, and of the copies of trained parameters that are not weights.
    fn count_parameter_bytes(&self) -> usize {
        let copies = self.sources.iter().filter(|&&(node, _)| self.has_gradient[node]);
        let copy_types = copies.map(|&(node, _)| self.program.node_types[node]);
        let buffers = self.gradient_layout.buffer_types.iter().map(|(dtype, layout)| layout.len() * dtype.size());
        copy_types.map(|NodeType { channels, dtype, .. }| channels * dtype.size()).chain(buffers).sum()
    }

    /// Whether a gradient reads the result of `step`, and its operands outlive that result.
    fn can_recompute(&self, step: &Step) -> bool {
        let (program, Some(first_use)) = (&self.program, self.first_node_uses[step.output]) else { return false };
        let is_available = |node: usize| {
            self.recomputing_steps[node].is_some() || self.first_node_uses[node].is_some_and(|index| index <= first_use)
        };
        let is_supported = self.has_gradient[step.output] || matches!(step.op, Op::Concat);
        let is_output = program.network.graph.outputs.iter().any(|output| output.node.0 == step.output);
        is_supported && !is_output && step.operands().all(is_available)
    }

    /// Whether the backward map of `map_index` may be built from its sites, if they are distinct. That adds no work for
    /// a map that needs a reverse table anyway.
    pub(super) fn can_rebuild_map(&self, map_index: usize) -> bool {
        let MapKey { input_level, output_level, geometry } = self.program.map_keys[map_index];
        let mut steps = self.program.iter_map_steps(map_index);
        let is_profitable = match geometry.is_submanifold() {
            false => self.find_inverse_map(map_index).is_none(),
            true => input_level == output_level && geometry.taps() % 2 == 1 && geometry.taps() > MAX_RETAINED_TAPS,
        };
        is_profitable
            && self.first_map_uses[map_index].is_some()
            && steps.all(|step| !matches!(step.op, Op::Pool(..) | Op::FirstMaxPool(_)))
    }
}
