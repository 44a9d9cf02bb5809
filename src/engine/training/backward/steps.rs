//! The gradient of each kind of step.

use super::{BackwardPass, add_matrices, pack_tensor};
use crate::{
    base::Result,
    engine::{
        executor::{get_live, view_constant},
        rows::make_sample_indices,
        training::{
            forward::{apply_dropout, evaluate, view_affine},
            program::{differentiate_operand, reads_mask_from_result},
        },
    },
    graph::{BatchNormOp, Op, Step, TrainingOp},
    ops::{
        self, Activation, BinaryOp, Expression, FusedNormalization, IndexValidation::Skip, MAX_OPERANDS, MAX_TERMS,
        Operand, Reduce, Term,
    },
    tensor::{Tensor, TensorView},
};

impl BackwardPass<'_, '_> {
    /// Returns the input and the result of a step that reduces rows. Only a maximum reads them, so for any other
    /// reduction `placeholder` stands for both.
    fn get_extrema<'b>(&'b self, step: &Step, reduce: Reduce, placeholder: TensorView<'b>) -> [TensorView<'b>; 2] {
        [step.inputs[0], step.output]
            .map(|node| if reduce == Reduce::Max { self.state.get_value(node) } else { placeholder })
    }

    /// Passes the `gradient` of the result of the step `step_index` to its operands.
    pub(super) fn differentiate_step(&mut self, step_index: usize, gradient: Tensor) -> Result<()> {
        let step = &self.program.program.steps[step_index];
        let (context, program, input) = (self.context, &self.program.program, step.inputs[0]);
        let level = self.get_type(step.output).level;
        let [input_row_count, input_channels] = self.get_shape(input);
        let view_gradient_map = || gradient.erased().reshape(&program.get_map_shape(step.output, self.state));
        let [_, height, width, _] = program.get_map_shape(input, self.state);
        let input_gradient = match step.op {
            Op::Training(TrainingOp::Conv(conv)) => return self.differentiate_conv(step_index, conv, gradient),
            Op::Training(TrainingOp::BatchNorm(op)) => return self.differentiate_batch_norm(step, op, gradient),
            Op::Training(TrainingOp::Dropout(probability)) => {
                apply_dropout(context, (step, probability), gradient.erased(), self.state)?
            }
            Op::Training(TrainingOp::Repeat) => {
                let samples = pack_tensor(context, gradient)?;
                let samples = samples.reshape(&[self.state.get_batch_size(), input_channels])?;
                ops::sum_valid_rows(context, samples.erased(), None, samples.dtype().accumulator())?
            }
            Op::Elementwise(ref expression, ref channel_indices) => {
                return self.differentiate_expression(step, (expression, channel_indices), gradient);
            }
            Op::Concat => {
                let mut start = 0;
                for &node in &step.inputs {
                    let end = start + self.get_type(node).channels;
                    self.accumulate_broadcast(node, gradient.clone().slice(1, start..end)?, level, None)?;
                    start = end;
                }
                return Ok(());
            }
            Op::Slice(start) => return self.accumulate_channels(input, start, gradient),
            Op::AssignCoordinates => gradient,
            Op::StackRows => return self.differentiate_stack(step, gradient),

            Op::Pool(map_index, reduce) => {
                let backward = self.get_backward_map(map_index)?;
                let (map, [features, pooled]) =
                    (get_live(&self.state.maps, map_index), self.get_extrema(step, reduce, gradient.erased()));
                ops::pool_gradient(context, gradient.erased(), features, pooled, map, &backward, reduce)?
            }
            Op::FirstMaxPool(map_index) => {
                let backward = self.get_backward_map(map_index)?;
                let (map, features) = (get_live(&self.state.maps, map_index), self.state.get_value(input));
                ops::first_max_pool_gradient(context, gradient.erased(), features, map, &backward)?
            }
            Op::Prune
            | Op::Merge(_)
            | Op::Resample
            | Op::PoolSamples(_)
            | Op::BroadcastSamples
            | Op::GatherRows
            | Op::ScatterRows(_) => {
                match program.compute_row_indices(self.scheduler.as_scheduler(), step, self.state)? {
                    (indices, Some(reduce)) => {
                        let [source, reduced] = self.get_extrema(step, reduce, gradient.erased());
                        ops::scatter_rows_gradient(
                            context,
                            gradient.erased(),
                            source,
                            indices.erased(),
                            reduced,
                            reduce,
                            Skip,
                        )?
                    }
                    (indices, None) => ops::scatter_rows(
                        context,
                        gradient.erased(),
                        indices.erased(),
                        input_row_count,
                        Reduce::Sum,
                        Skip,
                    )?,
                }
            }

            Op::ReduceChannels(groups, reduce) => {
                ops::reduce_channels_gradient(context, gradient.erased(), self.state.get_value(input), groups, reduce)?
            }
            Op::NormalizeChannels(groups, norm, epsilon) => {
                let (input_gradient, affine_gradients) = ops::normalize_channels_gradient(
                    context,
                    gradient.erased(),
                    self.state.get_value(input),
                    groups,
                    norm,
                    epsilon,
                    view_affine(step, self.state),
                    step.activation,
                    self.scheduler.get_row_count(level),
                )?;
                let mut vectors = step.inputs[1..].iter().zip(affine_gradients.into_iter().flatten());
                vectors.try_for_each(|(&node, gradient)| self.accumulate(node, gradient))?;
                input_gradient
            }

            Op::ToDense(folded_axis) => {
                let sites = get_live(&self.state.sites, self.get_type(input).level);
                ops::sample_folded_dense(context, gradient.erased(), sites, input_channels, folded_axis)?
            }
            Op::Pool2d(ref settings) => {
                ops::pool2d_gradient(context, view_gradient_map()?, program.view_map(input, self.state)?, settings)?
            }
            Op::Pad2d(ref settings) => ops::pad2d_gradient(context, view_gradient_map()?, [height, width], settings)?,
            Op::Resize2d(ref settings) => {
                ops::resize2d_gradient(context, view_gradient_map()?, [height, width], settings)?
            }

            Op::Constant(_)
            | Op::Coordinates
            | Op::RowIndices
            | Op::DecodeBoxes(_)
            | Op::Training(TrainingOp::Load(_) | TrainingOp::Detach) => unreachable!("these ops receive no gradient"),
            Op::Conv(..) | Op::Mlp(..) | Op::Conv2d(_) | Op::Quantize => unreachable!("only inference has these ops"),
        };
        self.accumulate(input, input_gradient)
    }

    fn differentiate_expression(
        &mut self,
        step: &Step,
        (expression, channel_indices): (&Expression, &[Option<Tensor>]),
        gradient: Tensor,
    ) -> Result<()> {
        let view_indices =
            |index: usize| channel_indices[index].as_ref().map(|indices| view_constant(indices).typed()).transpose();
        for (index, &node) in step.inputs.iter().enumerate() {
            let derivative = self.has_gradient(node).then(|| differentiate_operand(step, expression, index));
            let Some((mut derivative, operand_indices)) = derivative.transpose()?.flatten() else { continue };
            let is_identity =
                matches!(derivative.terms[..], [(Term::Operand(0), _)]) && operand_indices == [step.inputs.len()];
            let can_add_sum = !is_identity
                && channel_indices[index].is_none()
                && gradient.shape() == self.get_shape(node)
                && operand_indices.len() < MAX_OPERANDS
                && derivative.terms.len() + 2 <= MAX_TERMS;
            let sum = self.gradients[node].take_if(|_| can_add_sum);
            let make_operand = |&index: &usize| match step.inputs.get(index) {
                Some(&node) => {
                    Ok(Operand { values: self.state.get_value(node), channel_indices: view_indices(index)? })
                }
                None => Ok(gradient.erased().into()),
            };
            let mut operands = operand_indices.iter().map(make_operand).collect::<Result<Vec<_>>>()?;
            if let Some(sum) = &sum {
                let result = derivative.terms.len() - 1;
                let terms = [Term::Operand(operands.len()), Term::Binary(BinaryOp::Add, result, result + 1)];
                derivative.terms.extend(terms.map(|term| (term, sum.dtype())));
                operands.push(sum.erased().into());
            }
            let result = if is_identity {
                gradient.clone()
            } else {
                evaluate(self.context, &derivative, &operands, gradient.shape())?
            };
            self.accumulate_broadcast(node, result, self.get_type(step.output).level, view_indices(index)?)?;
        }
        Ok(())
    }

    /// Each part receives the rows of `gradient` that follow the valid rows of the parts before it.
    fn differentiate_stack(&mut self, step: &Step, gradient: Tensor) -> Result<()> {
        let (context, scheduler, mut start) = (self.context, self.scheduler, 0);
        let row_counts: Option<Vec<_>> =
            step.inputs.iter().map(|&node| scheduler.get_row_count(self.get_type(node).level)).collect();
        for (index, &node) in step.inputs.iter().enumerate() {
            let [row_count, _] = self.get_shape(node);
            let part = match &row_counts {
                None => gradient.clone().slice(0, start..start + row_count)?,
                Some(row_counts) => {
                    let mut indices = make_sample_indices(context, row_count, 1)?.reshape(&[row_count, 1])?;
                    for earlier_count in &row_counts[..index] {
                        indices = add_matrices(context, indices.erased(), earlier_count.reshape(&[1, 1])?)?;
                    }
                    ops::gather_rows(context, gradient.erased(), indices.erased().squeeze(1)?, Skip)?
                }
            };
            self.accumulate(node, part)?;
            start += row_count;
        }
        Ok(())
    }

    fn differentiate_batch_norm(&mut self, step: &Step, op: BatchNormOp, gradient: Tensor) -> Result<()> {
        let get_value = |node| self.state.get_value(node);
        let result = reads_mask_from_result(step).then(|| get_value(step.output));
        let residual = step.residual.filter(|_| step.activation != Activation::None && result.is_none());
        let normalization =
            self.program.make_normalization(self.scheduler, (step, op), residual.map(get_value), get_value);
        let normalization = FusedNormalization { result, ..normalization };
        let (features, statistics) = (get_value(step.inputs[0]), get_value(op.statistics));
        let dtype = features.dtype().accumulator();
        let gradients = ops::fused_batch_norm_gradient(
            self.context,
            gradient.erased(),
            features,
            statistics,
            &normalization,
            dtype,
        )?;
        step.residual.map(|node| self.accumulate(node, gradients.residual.unwrap_or(gradient))).transpose()?;
        for (node, gradient) in [(op.norm.scale, gradients.scale), (op.norm.shift, gradients.shift)] {
            node.map(|node| self.accumulate(node, gradient)).transpose()?;
        }
        self.accumulate(step.inputs[0], gradients.features)
    }
}
