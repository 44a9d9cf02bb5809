//! The ops that each kind of step runs.

use super::{
    executor::{ExecutionState, Scheduler, get_live, view_constant},
    rows::{IndexBounds, make_sample_indices},
};
use crate::{
    base::{Dyn, Result},
    copy::{CowTensor, copy},
    graph::{NodeType, Op, Program, Step},
    launch::Context,
    ops::{
        self, Epilogue, Expression, IndexValidation::Skip, LinearLayer, Operand, QuantizedEpilogue, QuantizedFormat,
        Reduce, Requantization, Term,
    },
    tensor::{Layout, RawTensor, Tensor, TensorView, TensorViewMut},
};

/// Returns the part of `step`'s epilogue that a convolution applies.
fn make_epilogue<'a>(step: &'a Step, residual: Option<TensorView<'a>>) -> Epilogue<'a> {
    let [scale, shift] =
        step.affine.as_ref().map_or([None; 2], |vectors| vectors.each_ref().map(view_constant).map(Some));
    Epilogue { scale, shift, residual, activation: step.activation, ..Epilogue::default() }
}

/// Returns `row_count` rows, which repeat those of the contiguous matrix `values`.
pub(super) fn repeat_rows<'a>(context: Context, values: TensorView<'a>, row_count: usize) -> Result<CowTensor<'a>> {
    let [period, channels] = values.shape_array();
    if row_count == period {
        return Ok(CowTensor::Borrowed(values));
    }
    let layout = Layout::strided(&[row_count / period, period * channels], &[0, 1])?;
    let repeated = TensorView::<Dyn>::from_tracked(RawTensor { layout, ..values.raw }, values.access_tracker);
    Ok(CowTensor::Copied(repeated.copy_to(context)?.reshape(&[row_count, channels])?))
}

impl Program {
    /// Whether the convolution `step` reads or writes 8-bit values.
    fn is_quantized(&self, step: &Step) -> bool {
        step.input_format.or(self.formats[step.output]).is_some()
    }

    /// Returns the epilogue of the convolution `step`, which must have a scale and a shift in f32.
    fn make_quantized_epilogue<'a>(&self, step: &'a Step, residual: Option<TensorView<'a>>) -> QuantizedEpilogue<'a> {
        let output_format = self.formats[step.output];
        let requantization = Requantization {
            output_dtype: self.node_types[step.output].dtype,
            output_multiplier: output_format.map_or(1.0, QuantizedFormat::get_multiplier),
            residual_scale: step.residual.and_then(|node| self.formats[node]).map_or(1.0, QuantizedFormat::get_scale),
        };
        let affine = step.affine.as_ref().expect("lowering adds the vectors").each_ref().map(view_constant);
        QuantizedEpilogue { affine, residual, activation: step.activation, requantization }
    }

    /// Returns `[batch, height, width, channels]` for `node`. Rows that are not such a map form one line.
    pub(super) fn get_map_shape(&self, node: usize, state: &ExecutionState) -> [usize; 4] {
        let NodeType { level, channels, .. } = self.node_types[node];
        match self.site_sets()[level].shape[..] {
            [height, width] if state.sites[level].is_none() => [state.get_batch_size(), height, width, channels],
            _ => [1, 1, state.row_counts[level], channels],
        }
    }

    pub(super) fn view_map<'a>(&self, node: usize, state: &'a ExecutionState) -> Result<TensorView<'a>> {
        state.get_value(node).reshape(&self.get_map_shape(node, state))
    }

    /// Returns the int32 batch index of each row of the sparse or dense `level`, or -1 for padding.
    fn get_sample_indices(&self, context: Context, level: usize, state: &ExecutionState) -> Result<Tensor> {
        match &state.sites[level] {
            Some(sites) => sites.coords().clone().slice(1, 0..1)?.squeeze(1),
            None => {
                make_sample_indices(context, state.row_counts[level], self.site_sets()[level].shape.iter().product())
            }
        }
    }

    /// Returns the second input of `step` as a vector of int32 indices into the rows of `level`.
    fn resolve_row_indices(
        &self,
        scheduler: &dyn Scheduler,
        step: &Step,
        level: usize,
        state: &ExecutionState,
    ) -> Result<Tensor> {
        let (node, bounds) = (step.inputs[1], IndexBounds::Rows { level, row_count: state.row_counts[level] });
        let indices = scheduler.resolve_indices(state.get_value(node), self.node_types[node].level, bounds)?;
        scheduler.wait_for_features()?;
        indices.squeeze(1)
    }

    /// Returns the int32 indices of a step that moves rows by index. With a reduction it scatters its input's rows to
    /// them, and otherwise it gathers.
    pub(super) fn compute_row_indices(
        &self,
        scheduler: &dyn Scheduler,
        step: &Step,
        state: &ExecutionState,
    ) -> Result<(Tensor, Option<Reduce>)> {
        let [input_level, level] = [step.inputs[0], step.output].map(|node| self.node_types[node].level);
        let (context, get_sites) = (scheduler.context(), |level| get_live(&state.sites, level));
        Ok(match step.op {
            Op::Prune => (get_live(&state.selected_indices, level).clone(), None),
            Op::Merge(reduce) if get_sites(input_level).has_duplicates() => {
                (get_sites(level).rows_of(context, get_sites(input_level))?, Some(reduce))
            }
            Op::Merge(_) | Op::Resample => (get_sites(input_level).rows_of(context, get_sites(level))?, None),
            Op::PoolSamples(reduce) => (self.get_sample_indices(context, input_level, state)?, Some(reduce)),
            Op::BroadcastSamples => (self.get_sample_indices(context, level, state)?, None),
            Op::GatherRows => (self.resolve_row_indices(scheduler, step, input_level, state)?, None),
            Op::ScatterRows(reduce) => (self.resolve_row_indices(scheduler, step, level, state)?, Some(reduce)),
            _ => unreachable!("the step does not move rows by index"),
        })
    }

    /// Runs `step`, whose sites and map are in `state`, and stores its result there.
    pub(super) fn execute_step<'a>(
        &self,
        scheduler: &dyn Scheduler,
        step: &'a Step,
        state: &mut ExecutionState<'a>,
    ) -> Result<()> {
        let (NodeType { level, channels, .. }, context) = (self.node_types[step.output], scheduler.context());
        let value = match step.op {
            Op::Constant(ref values) => repeat_rows(context, view_constant(values), state.row_counts[level])?,
            Op::Coordinates => CowTensor::Copied(get_live(&state.sites, level).coords().clone()),
            Op::RowIndices => {
                let row_count = state.row_counts[level];
                CowTensor::Copied(make_sample_indices(context, row_count, 1)?.reshape(&[row_count, 1])?)
            }
            Op::AssignCoordinates => state.share_value(step.inputs[0]),
            Op::Slice(start) => match state.share_value(step.inputs[0]) {
                CowTensor::Borrowed(view) => CowTensor::Borrowed(view.slice(1, start..start + channels)?),
                CowTensor::Copied(tensor) => CowTensor::Copied(tensor.slice(1, start..start + channels)?),
            },
            _ if step.destination.is_some() || matches!(step.op, Op::Conv2d(_) | Op::Elementwise(..) | Op::Concat) => {
                return self.write_to_destination(context, step, state, |state, output| {
                    self.write_result(context, step, state, output)
                });
            }
            Op::StackRows => {
                let parts: Vec<_> = step.inputs.iter().map(|&node| state.get_value(node)).collect();
                let stacked = scheduler.stack_rows(&parts, level)?;
                scheduler.wait_for_features()?;
                state.row_counts[level] = stacked.shape()[0];
                CowTensor::Copied(stacked)
            }
            _ => CowTensor::Copied(
                self.compute_result(scheduler, step, state)?.reshape(&[state.row_counts[level], channels])?,
            ),
        };
        state.values[step.output] = Some(value);
        Ok(())
    }

    /// Calls `write` with the channels that receive the result of `step`, in its own node or in its destination.
    pub(super) fn write_to_destination<T>(
        &self,
        context: Context,
        step: &Step,
        state: &mut ExecutionState,
        write: impl FnOnce(&ExecutionState, TensorViewMut) -> Result<T>,
    ) -> Result<T> {
        let (node, start) = step.destination.unwrap_or((step.output, 0));
        let (NodeType { level, channels, dtype }, end) =
            (self.node_types[node], start + self.node_types[step.output].channels);
        let mut buffer = match state.values[node].take() {
            Some(CowTensor::Copied(buffer)) => buffer,
            _ => context.allocate_uninit(dtype, &[state.row_counts[level], channels])?,
        };
        let result = write(state, buffer.erased_mut()?.slice(1, start..end)?)?;
        state.values[node] = Some(CowTensor::Copied(buffer));
        Ok(result)
    }

    /// Runs a step that can write to a range of the channels of a wider matrix.
    fn write_result(
        &self,
        context: Context,
        step: &Step,
        state: &ExecutionState,
        mut output: TensorViewMut,
    ) -> Result<()> {
        match &step.op {
            Op::Conv(map_index, weight) => {
                let Context::Gpu(gpu) = context else { unreachable!("only a GPU program gives it a destination") };
                let epilogue = self.make_quantized_epilogue(step, step.residual.map(|node| state.get_value(node)));
                let (input, map) = (state.get_value(step.inputs[0]), get_live(&state.maps, *map_index));
                ops::quantized_conv_into(gpu, input, view_constant(weight), map, &epilogue, output)
            }
            &Op::Conv2d(index) => {
                let residual = step.residual.map(|node| state.get_value(node));
                let shape = self.get_map_shape(step.output, state);
                let residual = residual.map(|residual| residual.reshape(&shape)).transpose()?;
                let input = self.view_map(step.inputs[0], state)?;
                if input.layout().is_empty() {
                    return Ok(());
                }
                let (weight, output) = (&self.dense_weights[index], output.reshape(&shape)?);
                match self.is_quantized(step) {
                    true => ops::quantized_conv2d_into(
                        context,
                        input,
                        weight,
                        &self.make_quantized_epilogue(step, residual),
                        output,
                    ),
                    false => ops::conv2d_into(context, input, weight, &make_epilogue(step, residual), output),
                }
            }
            Op::Elementwise(expression, channel_indices) => {
                let operands = step.inputs.iter().zip(channel_indices).map(|(&node, indices)| {
                    let channel_indices = indices.as_ref().map(|indices| view_constant(indices).typed()).transpose()?;
                    Ok(Operand { values: state.get_value(node), channel_indices })
                });
                ops::evaluate_into(context, expression, &operands.collect::<Result<Vec<_>>>()?, output)
            }
            _ => {
                let mut start = 0;
                for &node in &step.inputs {
                    let NodeType { channels, dtype, .. } = self.node_types[node];
                    let target = output.reborrow().slice(1, start..start + channels)?;
                    start += channels;
                    // A part without a value has been written in place.
                    match state.values[node].as_ref().map(CowTensor::view) {
                        Some(values) if values.shape() == target.shape() => copy(context, values, target)?,
                        Some(values) => {
                            let broadcast = Expression { terms: vec![(Term::Operand(0), dtype)] };
                            ops::evaluate_into(
                                context,
                                &broadcast,
                                &[Operand { values, channel_indices: None }],
                                target,
                            )?
                        }
                        None => {}
                    }
                }
                Ok(())
            }
        }
    }

    /// Runs a step that allocates its result.
    fn compute_result(&self, scheduler: &dyn Scheduler, step: &Step, state: &ExecutionState) -> Result<Tensor> {
        let (context, input) = (scheduler.context(), state.get_value(step.inputs[0]));
        let [input_level, level] = [step.inputs[0], step.output].map(|node| self.node_types[node].level);
        let (row_count, get_sites) = (state.row_counts[level], |level| get_live(&state.sites, level));
        let view_input_map = || self.view_map(step.inputs[0], state);
        match step.op {
            Op::Conv(map_index, ref weight) => {
                let (weight, residual) = (view_constant(weight), step.residual.map(|node| state.get_value(node)));
                let (map, groups) = (get_live(&state.maps, map_index), input.shape()[1] / weight.shape()[2]);
                match self.is_quantized(step) {
                    true => {
                        ops::quantized_conv(context, input, weight, map, &self.make_quantized_epilogue(step, residual))
                    }
                    false => ops::grouped_conv(context, input, weight, map, groups, &make_epilogue(step, residual)),
                }
            }
            Op::Mlp(map_index, ref hidden, ref weight) => {
                let affine = step.affine.as_ref().expect("lowering adds the vectors");
                let layers = [(&hidden.weight, &hidden.affine, hidden.activation), (weight, affine, step.activation)]
                    .map(|(weight, affine, activation)| LinearLayer {
                        weight: view_constant(weight),
                        affine: affine.each_ref().map(view_constant),
                        activation,
                    });
                let residual = step.residual.map(|node| state.get_value(node));
                ops::run_mlp(context, input, &layers, get_live(&state.maps, map_index), residual)
            }
            Op::Quantize => ops::quantize_features(context, input, *get_live(&self.formats, step.output)),
            Op::Pool(map_index, reduce) => ops::pool(context, input, get_live(&state.maps, map_index), reduce),
            Op::FirstMaxPool(map_index) => {
                ops::pool(context, input, get_live(&state.maps, map_index), ops::Reduce::Max)
            }
            Op::Prune
            | Op::Merge(_)
            | Op::Resample
            | Op::PoolSamples(_)
            | Op::BroadcastSamples
            | Op::GatherRows
            | Op::ScatterRows(_) => match self.compute_row_indices(scheduler, step, state)? {
                (indices, Some(reduce)) => ops::scatter_rows(context, input, indices.erased(), row_count, reduce, Skip),
                (indices, None) => ops::gather_rows(context, input, indices.erased(), Skip),
            },

            Op::ReduceChannels(groups, reduce) => ops::reduce_channels(context, input, groups, reduce),
            Op::NormalizeChannels(groups, norm, epsilon) => {
                let affine = step.affine.as_ref().map(|vectors| vectors.each_ref().map(view_constant));
                ops::normalize_channels(context, input, groups, norm, epsilon, affine, step.activation)
            }

            Op::ToDense(folded_axis) => ops::to_folded_dense(context, input, get_sites(input_level), folded_axis),
            Op::Pool2d(ref settings) => ops::pool2d(context, view_input_map()?, settings),
            Op::Pad2d(ref settings) => ops::pad2d(context, view_input_map()?, settings),
            Op::Resize2d(ref settings) => ops::resize2d(context, view_input_map()?, settings),
            Op::DecodeBoxes(ref decoder) => {
                let maps = step.inputs.iter().map(|&node| self.view_map(node, state));
                ops::decode_boxes(context, &maps.collect::<Result<Vec<_>>>()?, decoder)
            }

            Op::Constant(_)
            | Op::Coordinates
            | Op::RowIndices
            | Op::AssignCoordinates
            | Op::Slice(_)
            | Op::Conv2d(_)
            | Op::Elementwise(..)
            | Op::Concat
            | Op::StackRows => unreachable!("`execute_step` runs these ops"),
            Op::Training(_) => unreachable!("`execute_training_step` runs these ops"),
        }
    }
}
