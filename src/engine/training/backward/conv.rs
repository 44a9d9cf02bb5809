//! The gradients of convolutions and linear layers.

use super::{BackwardPass, pack_tensor};
use crate::{
    base::Result,
    graph::{ConvKind, ConvOp, Op, Step, TrainingOp},
    launch::Context,
    map::{BackwardMap, KernelMap},
    ops::{self, Conv2dLayer},
    tensor::Tensor,
};

impl<'p> BackwardPass<'p, '_> {
    pub(super) fn differentiate_conv(&mut self, step_index: usize, conv: ConvOp, gradient: Tensor) -> Result<()> {
        let step = &self.program.program.steps[step_index];
        let (context, input) = (self.context, step.inputs[0]);
        let gradient = pack_tensor(context, gradient)?;
        step.residual.map(|node| self.accumulate(node, gradient.clone())).transpose()?;
        let backward = step.map_index().map(|map_index| self.get_backward_map(map_index)).transpose()?;
        let weight = self.has_gradient(input).then(|| self.weights.take_weight(step, self.state)).transpose()?;
        if let Some(branch) = self.differentiate_conv_parameters(step, conv, &gradient, backward.as_ref())? {
            self.parameter_gradients.store_batch(branch, step_index)?;
        }
        let Some(weight) = weight else { return Ok(()) };
        let sum = self.gradients[input].take();
        let addend = sum.as_ref().map(Tensor::erased);
        let input_gradient = match (conv.kind, &backward) {
            (_, Some(backward)) => {
                ops::transposed_conv_input_gradient(context, gradient.erased(), weight.erased(), backward, addend)?
            }
            (ConvKind::Dense(window), None) if !gradient.layout().is_empty() => {
                let [input_shape @ [_, height, width, _], shape] =
                    [input, step.output].map(|node| self.program.program.get_map_shape(node, self.state));
                let layer = Conv2dLayer { window, group_count: conv.group_count };
                let addend = addend.map(|rows| rows.reshape(&input_shape)).transpose()?;
                let gradient = gradient.erased().reshape(&shape)?;
                ops::conv2d_input_gradient(context, gradient, weight.erased(), &layer, [height, width], addend)?
            }
            _ => Tensor::zeros(&context, gradient.dtype(), &self.get_shape(input))?,
        };
        self.accumulate(input, input_gradient)
    }

    /// Computes the gradients of the weight and the bias on a branch, since no step reads them. Returns the branch,
    /// unless both are frozen.
    fn differentiate_conv_parameters(
        &mut self,
        step: &Step,
        conv: ConvOp,
        gradient: &Tensor,
        backward: Option<&BackwardMap>,
    ) -> Result<Option<Context<'p>>> {
        let bias = conv.bias.filter(|&node| self.has_gradient(node));
        if bias.is_none() && !self.has_gradient(conv.weight) {
            return Ok(None);
        }
        let (scheduler, program) = (self.scheduler, self.program);
        if self.has_gradient(conv.weight) {
            self.restore_branch_operands(step.inputs[0])?;
        }
        let branch = scheduler.fork_branch()?;
        let (gradient, dtype) = (scheduler.share_with_branch(gradient), gradient.dtype().accumulator());
        let row_count = scheduler.get_row_count(self.get_type(step.output).level);
        if let Some(bias) = bias {
            self.accumulate(bias, ops::sum_valid_rows(branch, gradient, row_count, dtype)?)?;
        }
        if !self.has_gradient(conv.weight) {
            return Ok(Some(branch));
        }
        let input = self.get_branch_value(branch, step.inputs[0])?;
        let weight_gradient = match (conv.kind, backward) {
            (_, Some(backward)) => {
                backward.to_parts().tensors.iter().for_each(|tensor| _ = scheduler.share_with_branch(tensor));
                ops::grouped_conv_weight_gradient(branch, gradient, input.view(), backward, conv.group_count, dtype)?
            }
            (ConvKind::Dense(window), None) if !gradient.layout().is_empty() => {
                let [input_shape, shape] =
                    [step.inputs[0], step.output].map(|node| program.program.get_map_shape(node, self.state));
                let (layer, input) =
                    (Conv2dLayer { window, group_count: conv.group_count }, input.view().reshape(&input_shape)?);
                ops::conv2d_weight_gradient(branch, gradient.reshape(&shape)?, input, &layer, row_count, dtype)?
            }
            _ => Tensor::zeros(&branch, dtype, &self.get_shape(conv.weight))?,
        };
        drop(input);
        self.accumulate(conv.weight, weight_gradient).map(|()| Some(branch))
    }

    /// Whether a weight gradient reads the pair lists of the symmetric `map` of `map_index`.
    pub(super) fn requires_pair_lists(&self, map_index: usize, map: &KernelMap) -> Result<bool> {
        for step in self.program.program.iter_map_steps(map_index) {
            let Op::Training(TrainingOp::Conv(conv)) = step.op else { continue };
            let [input, output] = [step.inputs[0], step.output].map(|node| self.get_type(node));
            let shape = [output.channels, map.taps(), input.channels / conv.group_count];
            if self.has_gradient(conv.weight)
                && ops::requires_pair_lists(self.context, output.dtype, shape, conv.group_count, map.output_rows())?
            {
                return Ok(true);
            }
        }
        Ok(false)
    }
}
