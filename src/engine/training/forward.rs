//! The forward pass of training: the steps that only it has, and the update of running statistics.

use super::{
    ExternalTensors, TrainingProgram, TrainingScheduler,
    weights::{Direction, WeightLoader},
};
use crate::{
    base::{Result, require},
    copy::CowTensor,
    engine::{
        executor::{ExecutionState, get_live},
        steps::repeat_rows,
    },
    graph::{BatchNormOp, ConvKind, ConvOp, NodeType, NormNodes, Op, Step, TrainingOp},
    launch::Context,
    ops::{self, Conv2dLayer, Conv2dWeight, Epilogue, Expression, FusedNormalization, Operand, Running, RunningUpdate},
    tensor::{Tensor, TensorView, TensorViewMut},
};

/// Returns the value that `get_value` has for each of `nodes`, a row, as a vector.
fn view_vectors<'a, const N: usize>(
    nodes: [Option<usize>; N],
    get_value: impl Fn(usize) -> TensorView<'a>,
) -> [Option<TensorView<'a>>; N] {
    nodes.map(|node| node.map(|node| get_value(node).squeeze(0).expect("the node of a vector has one row")))
}

/// Returns the mean, the variance, the scale and the shift.
fn view_norm<'a>(norm: NormNodes, get_value: impl Fn(usize) -> TensorView<'a>) -> [Option<TensorView<'a>>; 4] {
    let (mean, variance) = norm.moments.map(<(_, _)>::from).unzip();
    view_vectors([mean, variance, norm.scale, norm.shift], get_value)
}

/// Evaluates `expression` into a new matrix of `shape`.
pub(super) fn evaluate(
    context: Context,
    expression: &Expression,
    operands: &[Operand],
    shape: &[usize],
) -> Result<Tensor> {
    let mut result = context.allocate_uninit(expression.terms[expression.terms.len() - 1].1, shape)?;
    ops::evaluate_into(context, expression, operands, result.erased_mut()?).map(|()| result)
}

/// Applies the dropout of `step` to `values`. It is linear, so this is also its gradient.
pub(super) fn apply_dropout(
    context: Context,
    (step, probability): (&Step, f64),
    values: TensorView,
    state: &ExecutionState,
) -> Result<Tensor> {
    let expression = Expression::make_dropout(values.dtype(), probability, step.output as u32)?;
    evaluate(context, &expression, &[values.into(), state.get_value(step.inputs[1]).into()], values.shape())
}

impl TrainingProgram {
    /// Runs all steps. `state` must have the value of each of `sources`. Afterwards it also has whatever the backward
    /// pass and [`Self::update_statistics`] read.
    pub fn execute_forward<'a>(
        &'a self,
        scheduler: &dyn TrainingScheduler,
        external: &ExternalTensors,
        state: &mut ExecutionState<'a>,
    ) -> Result<()> {
        let [nodes, maps] = self.list_retained(scheduler.get_capacities(), state.row_counts[0]);
        let mut weights = WeightLoader::new(self, scheduler, external, Direction::Forward);
        self.program.execute_and_retain(scheduler.as_scheduler(), state, &nodes, &maps, |step, state| {
            let Op::Training(TrainingOp::Conv(conv)) = step.op else {
                return self.execute_training_step(scheduler, step, state);
            };
            let (context, weight) = (scheduler.as_scheduler().context(), weights.take_weight(step, state)?);
            let result = self.convolve(context, (step, conv), weight.erased(), state)?;
            state.values[step.output] = Some(CowTensor::Copied(result));
            Ok(())
        })
    }

    /// Runs a `step` that is not a convolution.
    pub(super) fn execute_training_step<'a>(
        &self,
        scheduler: &dyn TrainingScheduler,
        step: &'a Step,
        state: &mut ExecutionState<'a>,
    ) -> Result<()> {
        let (context, NodeType { level, channels, .. }) =
            (scheduler.as_scheduler().context(), self.program.node_types[step.output]);
        let result = match step.op {
            Op::Training(TrainingOp::Load(_)) => return Ok(()),
            Op::Training(TrainingOp::Detach) => {
                state.values[step.output] = Some(state.share_value(step.inputs[0]));
                return Ok(());
            }
            Op::Training(TrainingOp::Repeat) => {
                let values = state.get_value(step.inputs[0]);
                let values = values.reshape(&[values.layout().len() / channels, channels])?;
                repeat_rows(context, values, state.row_counts[level])?.into_owned(context)?
            }
            Op::Training(TrainingOp::BatchNorm(op)) if step.destination.is_some() => {
                let statistics = self.program.write_to_destination(context, step, state, |state, output| {
                    let normalization =
                        self.make_normalization(scheduler, (step, op), None, |node| state.get_value(node));
                    ops::fused_batch_norm_into(context, state.get_value(step.inputs[0]), &normalization, output)
                })?;
                state.values[op.statistics] = Some(CowTensor::Copied(statistics));
                return Ok(());
            }
            Op::Training(TrainingOp::BatchNorm(op)) => {
                let residual = step.residual.map(|node| state.get_value(node));
                let normalization =
                    self.make_normalization(scheduler, (step, op), residual, |node| state.get_value(node));
                let (result, statistics) =
                    ops::fused_batch_norm(context, state.get_value(step.inputs[0]), &normalization)?;
                state.values[op.statistics] = Some(CowTensor::Copied(statistics));
                result
            }
            Op::Training(TrainingOp::Dropout(probability)) => {
                apply_dropout(context, (step, probability), state.get_value(step.inputs[0]), state)?
            }
            Op::NormalizeChannels(groups, norm, epsilon) if step.inputs.len() > 1 => {
                let (input, affine) = (state.get_value(step.inputs[0]), view_affine(step, state));
                ops::normalize_channels(context, input, groups, norm, epsilon, affine, step.activation)?
            }
            _ => return self.program.execute_step(scheduler.as_scheduler(), step, state),
        };
        state.values[step.output] = Some(CowTensor::Copied(result));
        Ok(())
    }

    /// Returns the settings of a batch norm's step, whose vectors `get_value` provides.
    pub(super) fn make_normalization<'a>(
        &self,
        scheduler: &'a dyn TrainingScheduler,
        (step, op): (&Step, BatchNormOp),
        residual: Option<TensorView<'a>>,
        get_value: impl Fn(usize) -> TensorView<'a>,
    ) -> FusedNormalization<'a> {
        let [mean, variance, scale, shift] = view_norm(op.norm, get_value);
        FusedNormalization {
            scale,
            shift,
            epsilon: op.norm.epsilon,
            frozen: mean.zip(variance).map(Into::into),
            residual,
            result: None,
            activation: step.activation,
            row_count: scheduler.get_row_count(self.program.node_types[step.output].level),
        }
    }

    fn convolve(
        &self,
        context: Context,
        (step, conv): (&Step, ConvOp),
        weight: TensorView,
        state: &ExecutionState,
    ) -> Result<Tensor> {
        let (norm, get_value) = (conv.norm.unwrap_or_default(), |node| state.get_value(node));
        let ([bias], [mean, variance, scale, shift]) =
            (view_vectors([conv.bias], get_value), view_norm(norm, get_value));
        let (residual, activation) = (step.residual.map(get_value), step.activation);
        let epilogue = Epilogue { bias, mean, variance, epsilon: norm.epsilon, scale, shift, residual, activation };
        let input = get_value(step.inputs[0]);
        match conv.kind {
            ConvKind::Sparse(map_index) => {
                ops::grouped_conv(context, input, weight, get_live(&state.maps, map_index), conv.group_count, &epilogue)
            }
            ConvKind::Dense(window) => {
                let NodeType { level, channels, dtype } = self.program.node_types[step.output];
                let mut output = context.allocate_uninit(dtype, &[state.row_counts[level], channels])?;
                if !input.layout().is_empty() {
                    let layer = Conv2dLayer { window, group_count: conv.group_count };
                    let shape = self.program.get_map_shape(step.output, state);
                    let weight = Conv2dWeight::pack_on_device(context, weight, &layer, dtype)?;
                    let epilogue =
                        Epilogue { residual: residual.map(|rows| rows.reshape(&shape)).transpose()?, ..epilogue };
                    let input = self.program.view_map(step.inputs[0], state)?;
                    ops::conv2d_into(context, input, &weight, &epilogue, output.erased_mut()?.reshape(&shape)?)?;
                }
                Ok(output)
            }
        }
    }

    /// Updates the caller's running `statistics` after a pass. `row_counts` has the valid rows of each batch norm's
    /// level, and `get_value` the nodes of their statistics. If a batch norm had one row, nothing is updated.
    pub fn update_statistics<'a>(
        &self,
        context: Context,
        statistics: &mut [TensorViewMut],
        row_counts: &[usize],
        get_value: impl Fn(usize) -> TensorView<'a>,
    ) -> Result<()> {
        let mut batch_norms: Vec<_> = self.program.iter_batch_norms().collect();
        batch_norms.sort_by_key(|(_, op)| op.statistics);
        // Batch norms may share a statistic. `update_running_statistics` applies their updates in order.
        let alias = |index: usize| TensorViewMut::from_tracked(statistics[index].raw, statistics[index].access_tracker);
        let mut updates = Vec::with_capacity(batch_norms.len());
        for (step, op) in batch_norms {
            let row_count = row_counts[self.program.node_types[step.output].level];
            require!(
                row_count != 1,
                "frame",
                "more than one row for each batch norm, or none",
                "1 row in node {}",
                step.output
            );
            let Some([mean, variance]) = op.running_moments else { continue };
            let batches = op.batch_count.map(alias).transpose()?;
            updates.push(RunningUpdate {
                statistics: get_value(op.statistics),
                row_count: None,
                row_capacity: row_count,
                running: Running { mean: alias(mean)?, variance: alias(variance)?, momentum: op.momentum, batches },
            });
        }
        ops::update_running_statistics(context, updates, None)
    }
}

/// Returns the scale and the shift of a `NormalizeChannels` step, if it has them.
pub(super) fn view_affine<'a>(step: &Step, state: &'a ExecutionState) -> Option<[TensorView<'a>; 2]> {
    let [scale, shift] =
        view_vectors([1, 2].map(|index| step.inputs.get(index).copied()), |node| state.get_value(node));
    scale.zip(shift).map(Into::into)
}
