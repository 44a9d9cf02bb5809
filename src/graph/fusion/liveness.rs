//! Finding the layers and steps that an output depends on.

use super::{Lowering, Network, Op};
use crate::graph::Layer;

/// Counts the uses of each node by live layers and by outputs. Sites depend only on other sites, unless a layer builds
/// them: such a site set, if it is required, counts as a use of its first node. With `updates_statistics`, a batch norm
/// that has running statistics has at least one use.
pub(super) fn count_layer_uses(network: &Network, updates_statistics: bool) -> Vec<usize> {
    let mut use_counts = vec![0; network.node_types.len()];
    let mut is_required = vec![false; network.site_sets.len()];
    let mut first_node = vec![0; network.site_sets.len()];
    network.node_types.iter().enumerate().rev().for_each(|(node, node_type)| first_node[node_type.level] = node);
    network.graph.outputs.iter().for_each(|output| use_counts[output.node.0] += 1);
    for (index, layer) in network.graph.layers.iter().enumerate().rev() {
        let (node, level) = (index + 1, network.node_types[index + 1].level);
        if updates_statistics && matches!(layer, Layer::BatchNorm { mean: Some(_), .. }) {
            use_counts[node] = use_counts[node].max(1);
        }
        is_required[level] |= use_counts[node] > 0;
        if is_required[level] && first_node[level] == node {
            let source = &network.site_sets[level].source;
            source.parent_levels().iter().for_each(|&parent| is_required[parent] = true);
            use_counts[node] += usize::from(source.is_built_by_layer());
        }
        if use_counts[node] > 0 {
            layer.inputs().iter().for_each(|input| use_counts[input.0] += 1);
        }
    }
    use_counts
}

impl Lowering<'_> {
    /// Removes the steps that fusion has left without a use, and counts the uses of each node by the remaining ones.
    pub(super) fn remove_unused_steps(&mut self) {
        self.use_counts = vec![0; self.node_types.len()];
        self.network.graph.outputs.iter().for_each(|output| self.use_counts[output.node.0] += 1);
        self.steps.reverse();
        self.steps.retain(|step| {
            let builds_sites = matches!(step.op, Op::Prune | Op::StackRows | Op::AssignCoordinates);
            let is_live = builds_sites || step.op.updates_statistics() || self.use_counts[step.output] > 0;
            step.operands().filter(|_| is_live).for_each(|node| self.use_counts[node] += 1);
            is_live
        });
        self.steps.reverse();
    }
}
