//! Which layers are faster in 8 bits, and which of them must share a range.

use std::collections::BTreeMap;

use crate::graph::{Node, Op, Program, Step};

/// With fewer input channels, a 16-bit row already fits in one 32-byte memory sector and in one MMA step.
const MIN_INPUT_CHANNELS: usize = 32;
/// A dense layer with fewer output channels does not fill a tile, and has a faster kernel in 16 bits.
const MIN_DENSE_OUTPUT_CHANNELS: usize = 32;
/// With other channel counts, rows of 8-bit values would need padding in each frame.
const CHANNEL_ALIGNMENT: usize = 16;

impl Program {
    /// Returns the number of taps of `step`, if it is a convolution.
    pub(super) fn count_taps(&self, step: &Step) -> Option<usize> {
        match step.op {
            Op::Conv(_, ref weight) => Some(weight.shape()[1]),
            Op::Conv2d(index) => Some(self.dense_weights[index].window().kernel.iter().product()),
            _ => None,
        }
    }

    /// Whether `step` is a convolution whose kernel is faster in 8 bits.
    pub(super) fn is_quantization_candidate(&self, step: &Step) -> bool {
        self.count_taps(step).is_some() && self.network.get_quantizable_weight(Node(step.layer_node)).is_ok() && {
            let [c_in, c_out] = [step.inputs[0], step.output].map(|node| self.node_types[node].channels);
            let is_wide = matches!(step.op, Op::Conv(..)) || c_out >= MIN_DENSE_OUTPUT_CHANNELS;
            is_wide && c_in >= MIN_INPUT_CHANNELS && c_in.is_multiple_of(CHANNEL_ALIGNMENT)
        }
    }

    fn find_producer(&self, node: usize) -> Option<&Step> {
        self.steps.iter().find(|step| step.output == node)
    }

    /// Returns `node`, and the nodes whose values are moved into it unchanged.
    fn list_sources(&self, node: usize) -> Vec<usize> {
        let (mut sources, mut index) = (vec![node], 0);
        while let Some(&node) = sources.get(index) {
            for input in
                self.find_producer(node).filter(|step| step.preserves_format()).map_or(&[][..], |step| &step.inputs)
            {
                if !sources.contains(input) {
                    sources.push(*input);
                }
            }
            index += 1;
        }
        sources
    }

    /// Raises the input ranges of `layers` until those that read the same values are equal. One 8-bit copy of the
    /// values then serves all.
    pub(super) fn unify_ranges(&self, layers: &mut [(&Step, f32)]) {
        let sources: Vec<_> = layers.iter().map(|(step, _)| self.list_sources(step.inputs[0])).collect();
        let (mut node_ranges, mut has_changed) = (BTreeMap::new(), true);
        while std::mem::take(&mut has_changed) {
            for ((_, range), nodes) in layers.iter_mut().zip(&sources) {
                *range = nodes.iter().filter_map(|node| node_ranges.get(node)).fold(*range, |a, &b| a.max(b));
                for &node in nodes {
                    has_changed |= node_ranges.insert(node, *range) != Some(*range);
                }
            }
        }
    }

    /// Removes each layer with one tap whose input would need a separate conversion that no other kind of layer shares.
    /// Such a layer is bound by memory, so the conversion would cost more than the layer saves.
    pub(super) fn remove_unprofitable_layers(&self, layers: &mut Vec<(&Step, f32)>) {
        loop {
            let is_selected = |step: &Step| {
                layers.iter().any(|(other, _)| other.layer_node == step.layer_node && self.count_taps(step).is_some())
            };
            let is_pointwise = |step: &Step| self.count_taps(step) == Some(1);
            let is_converted_by_producer = |node: usize| {
                let can_convert = self.find_producer(node).is_some_and(|step| {
                    step.preserves_format() || is_selected(step) || matches!(step.op, Op::Conv(..))
                });
                let mut readers = self.steps.iter().filter(|step| step.operands().any(|operand| operand == node));
                can_convert
                    && readers.all(|step| step.preserves_format() || is_selected(step))
                    && self.network.graph.outputs.iter().all(|output| output.node.0 != node)
            };
            let is_unprofitable = |&(step, _): &(&Step, f32)| {
                let input = step.inputs[0];
                layers.iter().all(|(other, _)| other.inputs[0] != input || is_pointwise(other))
                    && !self.list_sources(input).into_iter().all(is_converted_by_producer)
            };
            let remaining: Vec<_> = layers.iter().filter(|layer| !is_unprofitable(layer)).copied().collect();
            if std::mem::replace(layers, remaining).len() == layers.len() {
                return;
            }
        }
    }
}
