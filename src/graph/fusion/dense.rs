//! Fusion of dense convolutions: zero padding and parallel heads.

use super::{
    Lowering, Op, Step,
    lowering::{PendingStep, make_identity_affine},
};
use crate::{
    base::Result,
    copy::copy,
    graph::NodeType,
    launch::Context,
    ops::{MAX_CHANNELS, Padding2d, PaddingMode, Window2d},
    tensor::Tensor,
};

/// On the CPU only heads of up to this many channels are merged. Wider ones fill the microkernel, and their separate
/// results stay in cache.
const MAX_CPU_HEAD_WIDTH: usize = 48;

/// A dense convolution before its weight is packed.
pub(super) struct DenseConv {
    /// `[out, *kernel, in / groups]` on the host, contiguous.
    pub weight: Tensor,
    pub window: Window2d,
    /// The output channels of each group.
    pub group_widths: Vec<usize>,
}

/// The channels `start..start + width` of a node.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct ChannelRange {
    pub node: usize,
    pub start: usize,
    width: usize,
}

impl ChannelRange {
    pub fn is_followed_by(self, next: Self) -> bool {
        next.node == self.node && next.start == self.start + self.width
    }
}

/// Returns `window` with the zeros that `settings` add to its input as its own padding, if that is possible.
fn fold_padding(settings: &Padding2d, mut window: Window2d) -> Option<Window2d> {
    for (padding, &amount) in window.padding.as_flattened_mut().iter_mut().zip(settings.amounts.as_flattened()) {
        *padding += usize::try_from(amount).ok()?;
    }
    (settings.mode == PaddingMode::Constant(0.0) && !window.transposed).then_some(window)
}

impl Lowering<'_> {
    /// Without a `window`, it is a linear layer.
    pub(super) fn lower_conv2d(
        &mut self,
        [mut input, output]: [usize; 2],
        window: Option<Window2d>,
        groups: usize,
        weight: &str,
        bias: &Option<String>,
    ) -> Result<PendingStep> {
        let mut window = window.unwrap_or(Window2d::new([1, 1]));
        if let Some(Step { op: Op::Pad2d(settings), inputs, .. }) = self.find_producer(input)
            && let Some(padded) = fold_padding(settings, window)
            && let Ok(shape) = self.network.site_sets[self.node_types[inputs[0]].level].shape[..].try_into()
            && padded.infer_output_shape(shape).is_ok()
        {
            (input, window) = (inputs[0], padded);
        }
        self.lower_weighted_layer([input, output], weight, bias, |lowering, weight| {
            let [channels, group_c_in] = [weight.shape()[0], weight.shape()[weight.shape().len() - 1]];
            let weight = weight.reshape(&[channels, window.kernel[0], window.kernel[1], group_c_in])?;
            lowering.dense_convs.push(DenseConv { weight, window, group_widths: vec![channels / groups; groups] });
            Ok(Op::Conv2d(lowering.dense_convs.len() - 1))
        })
    }

    /// Returns the channels of which `node` is a view.
    pub(super) fn resolve_view(&self, node: usize) -> ChannelRange {
        let mut range = ChannelRange { node, start: 0, width: self.node_types[node].channels };
        while let Some(Step { op: Op::Slice(start), inputs, .. }) = self.find_producer(range.node) {
            (range.node, range.start) = (inputs[0], range.start + start);
        }
        range
    }

    /// Returns the convolution of `step` if it has one group and no residual.
    fn get_mergeable_conv(&self, step: &PendingStep) -> Option<&DenseConv> {
        let Op::Conv2d(index) = step.op else { return None };
        Some(&self.dense_convs[index]).filter(|conv| conv.group_widths.len() == 1 && step.residual.is_none())
    }

    /// Merges convolutions that read the same channels into a wider one, and those that read consecutive ranges of a
    /// node's channels into a grouped one. Their results become views of the merged result.
    pub(super) fn merge_parallel_convolutions(&mut self, is_gpu: bool) -> Result<()> {
        let mut index = 0;
        while index < self.steps.len() {
            for is_grouped in [false, true] {
                let members = self.find_parallel_steps(index, is_grouped, is_gpu);
                if members.len() > 1 {
                    index = self.merge_steps(&members, is_grouped)?;
                    break;
                }
            }
            index += 1;
        }
        Ok(())
    }

    /// Returns the indices of the steps from `first` on that can merge with it.
    fn find_parallel_steps(&self, first: usize, is_grouped: bool, is_gpu: bool) -> Vec<usize> {
        let leader = &self.steps[first];
        let Some(DenseConv { window, .. }) = self.get_mergeable_conv(leader) else { return Vec::new() };
        let (mut members, mut last_range, mut total_width) = (Vec::new(), self.resolve_view(leader.inputs[0]), 0);
        for (index, step) in self.steps.iter().enumerate().skip(first) {
            let NodeType { level, channels: width, .. } = self.node_types[step.output];
            let is_compatible = self.get_mergeable_conv(step).is_some_and(|conv| conv.window == *window)
                && (step.activation, step.input_format) == (leader.activation, leader.input_format)
                && level == self.node_types[leader.output].level
                && (is_gpu || width <= MAX_CPU_HEAD_WIDTH)
                && total_width + width <= MAX_CHANNELS;
            if !is_compatible {
                if index == first {
                    break;
                }
                continue;
            }
            let range = self.resolve_view(step.inputs[0]);
            let is_next_group = last_range.is_followed_by(range) && range.width == last_range.width;
            if index == first || if is_grouped { is_next_group } else { range == last_range } {
                members.push(index);
                (last_range, total_width) = (range, total_width + width);
            }
        }
        members
    }

    /// Inserts the merged convolution before the first of `members`, and returns its index.
    fn merge_steps(&mut self, members: &[usize], is_grouped: bool) -> Result<usize> {
        let steps = members.iter().map(|&index| &self.steps[index]);
        let convs: Vec<_> = steps.clone().filter_map(|step| self.get_mergeable_conv(step)).collect();
        let widths: Vec<_> = convs.iter().map(|conv| conv.weight.shape()[0]).collect();
        let (leader, channels) = (&self.steps[members[0]], widths.iter().sum());
        let shape = [&[channels], &convs[0].weight.shape()[1..]].concat();
        let mut weight = Context::CPU.allocate_uninit(convs[0].weight.dtype(), &shape)?;
        let [mut scale, mut shift] = make_identity_affine(0);
        for ((step, conv), &width) in steps.zip(&convs).zip(&widths) {
            copy(Context::CPU, conv.weight.erased(), weight.erased_mut()?.slice(0, scale.len()..scale.len() + width)?)?;
            let [step_scale, step_shift] = step.affine.clone().unwrap_or_else(|| make_identity_affine(width));
            scale.extend(step_scale);
            shift.extend(step_shift);
        }

        let (window, activation, input_type) = (convs[0].window, leader.activation, self.node_types[leader.inputs[0]]);
        let (range, output_type) = (self.resolve_view(leader.inputs[0]), self.node_types[leader.output]);
        let input_format = leader.input_format;
        let group_widths = if is_grouped { widths.clone() } else { vec![channels] };
        let input = self.add_node(NodeType { channels: range.width * group_widths.len(), ..input_type });
        let output = self.add_node(NodeType { channels, ..output_type });
        self.dense_convs.push(DenseConv { weight, window, group_widths });
        let mut start = 0;
        for (&index, width) in members.iter().zip(widths) {
            self.steps[index] = Step::new(Op::Slice(start), vec![output], self.steps[index].output);
            start += width;
        }
        let conv = Step::new(Op::Conv2d(self.dense_convs.len() - 1), vec![input], output);
        let conv = Step { affine: Some([scale, shift]), activation, input_format, ..conv };
        self.steps.splice(members[0]..members[0], [Step::new(Op::Slice(range.start), vec![range.node], input), conv]);
        Ok(members[0] + 1)
    }
}
