//! Copies the weights of convolutions to their layers' dtype and layout, shortly before each layer runs.

use super::{ExternalTensors, TrainingProgram, TrainingScheduler, external::WeightView};
use crate::{
    base::Result,
    engine::executor::ExecutionState,
    graph::{ConvKind, ConvOp, Op, Step, TrainingOp},
    map::KernelMap,
    ops,
    tensor::Tensor,
};

/// A larger batch needs fewer launches, and more memory.
const WEIGHT_BATCH_BYTES: usize = 2 << 20;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Direction {
    Forward,
    /// For input gradients. The weight of a sparse layer is [transposed](ops::transpose_weight).
    Backward,
}

/// The weights of one pass.
pub(super) struct WeightLoader<'a> {
    program: &'a TrainingProgram,
    scheduler: &'a dyn TrainingScheduler,
    external: &'a ExternalTensors<'a>,
    direction: Direction,
    /// For the result of each convolution of the current batch that has not run yet, its weight.
    weights: Vec<Option<Tensor>>,
}

impl<'a> WeightLoader<'a> {
    pub fn new(
        program: &'a TrainingProgram,
        scheduler: &'a dyn TrainingScheduler,
        external: &'a ExternalTensors<'a>,
        direction: Direction,
    ) -> Self {
        Self { program, scheduler, external, direction, weights: vec![None; program.program.node_types.len()] }
    }

    /// Returns the weight of the convolution `step`. One launch also copies those of the next layers of the pass, up to
    /// [`WEIGHT_BATCH_BYTES`].
    pub fn take_weight(&mut self, step: &Step, state: &ExecutionState) -> Result<Tensor> {
        if self.weights[step.output].is_none() {
            // A pass skips the layers of unused outputs, whose weights are still here.
            self.weights.fill(None);
            self.load_batch(step, state)?;
        }
        Ok(self.weights[step.output].take().expect("the batch starts with `step`"))
    }

    fn load_batch(&mut self, first_step: &Step, state: &ExecutionState) -> Result<()> {
        let (program, context) = (&self.program.program, self.scheduler.get_weight_context());
        let layers = self.list_batch(first_step, state);
        // A transposed view needs the taps on one axis. Any other layout is packed first.
        let mut packed_copies = Vec::new();
        for &(step, conv, weight) in &layers {
            let shape = self.get_weight_shape(step, conv);
            let is_viewable = !self.is_transposed(conv) || weight.map(|view| view.reshape(&shape)).is_ok();
            let dtype = program.node_types[conv.weight].dtype;
            packed_copies.push((!is_viewable).then(|| context.allocate_uninit(dtype, &shape)).transpose()?);
        }
        let packing = layers.iter().zip(&mut packed_copies).filter_map(|(layer, copy)| Some((layer.2, copy.as_mut()?)));
        self.external.copy_weights(context, packing)?;

        let mut copies = Vec::with_capacity(layers.len());
        for (&(step, conv, weight), packed) in layers.iter().zip(&packed_copies) {
            let mut weight = packed.as_ref().map_or(weight, |packed| packed.erased().into());
            let mut shape = self.get_weight_shape(step, conv);
            if let Some(map_index) = step.map_index().filter(|_| self.is_transposed(conv)) {
                let is_submanifold = program.map_keys[map_index].geometry.is_submanifold();
                let is_symmetric = state.maps[map_index].as_ref().map_or(is_submanifold, KernelMap::is_symmetric);
                weight =
                    weight.map(|view| ops::transpose_weight(view.reshape(&shape)?, conv.group_count, is_symmetric))?;
                shape = weight.shape().into();
            }
            copies.push((weight, context.allocate_uninit(program.node_types[conv.weight].dtype, &shape)?));
        }
        self.external.copy_weights(context, copies.iter_mut().map(|(weight, copy)| (*weight, copy)))?;
        self.scheduler.wait_for_weights()?;
        layers.iter().zip(copies).for_each(|((step, ..), (_, copy))| self.weights[step.output] = Some(copy));
        Ok(())
    }

    /// Returns the layers of the batch that starts with `first_step`, with their weights.
    fn list_batch<'s>(&self, first_step: &Step, state: &'s ExecutionState) -> Vec<(&'a Step, ConvOp, WeightView<'s>)>
    where
        'a: 's,
    {
        let (program, mut steps) = (self.program, Vec::from_iter(&self.program.program.steps));
        if self.direction == Direction::Backward {
            steps.reverse();
            steps.retain(|step| {
                program.has_gradient[step.output]
                    && step.inputs.first().is_some_and(|&input| program.has_gradient[input])
            });
        }
        let (mut layers, mut byte_count) = (Vec::new(), 0);
        for step in steps.into_iter().skip_while(|step| step.output != first_step.output) {
            let Op::Training(TrainingOp::Conv(conv)) = step.op else { continue };
            let weight = match (program.parameter_indices[conv.weight], &state.values[conv.weight]) {
                (Some(index), _) => self.external.view_weight(index),
                (None, Some(value)) => value.view().into(),
                // The step of this constant has not run yet.
                (None, None) => break,
            };
            let weight_type = program.program.node_types[conv.weight];
            byte_count += weight_type.channels * weight_type.dtype.size();
            if byte_count > WEIGHT_BATCH_BYTES && !layers.is_empty() {
                break;
            }
            layers.push((step, conv, weight));
        }
        layers
    }

    fn is_transposed(&self, conv: ConvOp) -> bool {
        self.direction == Direction::Backward && matches!(conv.kind, ConvKind::Sparse(_))
    }

    /// Returns `[out, taps, in / groups]`, or a shape with two kernel axes if `conv` is dense.
    fn get_weight_shape(&self, step: &Step, conv: ConvOp) -> Vec<usize> {
        let program = &self.program.program;
        let [c_in, c_out] = [step.inputs[0], step.output].map(|node| program.node_types[node].channels);
        match conv.kind {
            ConvKind::Sparse(index) => vec![c_out, program.map_keys[index].geometry.taps(), c_in / conv.group_count],
            ConvKind::Dense(window) => vec![c_out, window.kernel[0], window.kernel[1], c_in / conv.group_count],
        }
    }
}
