//! Removal of the copies of a concatenation.

use super::{
    Lowering, Op, Step, TrainingOp,
    lowering::{PendingStep, make_identity_affine},
};
use crate::graph::NodeType;

impl Lowering<'_> {
    /// Replaces a concatenation of consecutive views by one view. In any other, makes each convolution or expression
    /// that has no other use write its part in place.
    pub(super) fn elide_concatenations(&mut self, is_gpu: bool) {
        for index in 0..self.steps.len() {
            let Step { op: Op::Concat, ref inputs, output, .. } = self.steps[index] else { continue };
            let ranges: Vec<_> = inputs.iter().map(|&node| self.resolve_view(node)).collect();
            if ranges.array_windows().all(|&[a, b]| a.is_followed_by(b)) {
                self.steps[index] = Step::new(Op::Slice(ranges[0].start), vec![ranges[0].node], output);
            }
        }
        self.remove_unused_steps();
        for index in 0..self.steps.len() {
            let Step { op: Op::Concat, ref inputs, output, .. } = self.steps[index] else { continue };
            let mut start = 0;
            for node in inputs.clone() {
                let NodeType { level, channels, .. } = self.node_types[node];
                if self.use_counts[node] == 1
                    && level == self.node_types[output].level
                    && let Some(producer) = self.find_producer_index(node)
                    && self.can_write_in_place(&self.steps[producer], (output, start), is_gpu)
                {
                    let step = &mut self.steps[producer];
                    step.destination = Some((output, start));
                    if matches!(step.op, Op::Conv(..)) {
                        step.affine.get_or_insert_with(|| make_identity_affine(channels));
                    }
                }
                start += channels;
            }
        }
    }

    /// Whether `step` can write its result to the channels of `node` from `start` on.
    fn can_write_in_place(&self, step: &PendingStep, (node, start): (usize, usize), is_gpu: bool) -> bool {
        let NodeType { channels, dtype, .. } = self.node_types[node];
        match step.op {
            // The gradient of a norm with a residual may read its result.
            Op::Training(TrainingOp::BatchNorm(_)) => step.residual.is_none(),
            // Only the kernels that can requantize have an output pitch.
            Op::Conv(..) => {
                is_gpu && self.can_write_8_bits(step) && ((start | channels) * dtype.size()).is_multiple_of(16)
            }
            _ => matches!(step.op, Op::Conv2d(_) | Op::Elementwise(..)),
        }
    }
}
