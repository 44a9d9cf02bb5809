//! Fusion of two consecutive linear layers on sites.

use super::{
    Lowering, Op, cast,
    lowering::{PendingStep, make_identity_affine},
};
use crate::{
    base::{DType, Result},
    ops::{Activation, QuantizedFormat, is_fusable_mlp},
    tensor::Tensor,
};

/// The first layer of an [`Op::Mlp`].
pub(crate) struct HiddenLayer {
    pub weight: Tensor,
    /// The scale and the shift, in f32.
    pub affine: [Tensor; 2],
    pub activation: Activation,
}

impl HiddenLayer {
    pub(super) fn map_tensors(self, mut convert: impl FnMut(Tensor) -> Result<Tensor>) -> Result<Self> {
        let [scale, shift] = self.affine;
        Ok(Self { weight: convert(self.weight)?, affine: [convert(scale)?, convert(shift)?], ..self })
    }
}

impl Lowering<'_> {
    /// Returns the map and the weight of `step`, if it is an ungrouped linear layer without 8-bit values.
    fn get_linear_layer(&self, step: &PendingStep, formats: &[Option<QuantizedFormat>]) -> Option<(usize, Tensor)> {
        let Op::Conv(map_index, ref weight) = step.op else { return None };
        let (key, input_type) = (self.map_keys[map_index], self.node_types[step.inputs[0]]);
        let is_linear = key.geometry.is_submanifold() && key.input_level == key.output_level;
        let is_float = step.input_format.or(formats[step.output]).is_none();
        (is_linear && is_float && weight.shape()[1..] == [1, input_type.channels]).then(|| (map_index, weight.clone()))
    }

    /// Merges each linear layer into the next one, if only that reads its result and a kernel supports both.
    pub(super) fn fuse_mlps(&mut self, formats: &[Option<QuantizedFormat>]) -> Result<()> {
        let mut index = 0;
        while index < self.steps.len() {
            if let Some((map_index, weight)) = self.get_linear_layer(&self.steps[index], formats)
                && let hidden_node = self.steps[index].inputs[0]
                && let Some(producer) = self.find_producer_index(hidden_node)
                && let Some((_, hidden_weight)) = self.get_linear_layer(&self.steps[producer], formats)
                && self.use_counts[hidden_node] == 1
                && self.steps[producer].residual.is_none()
                && let [c_in, c_hidden, c_out] = [hidden_weight.shape()[2], weight.shape()[2], weight.shape()[0]]
                && is_fusable_mlp(weight.dtype(), [c_in, c_hidden, c_out])
            {
                let first = self.steps.remove(producer);
                let affine = first.affine.unwrap_or_else(|| make_identity_affine(c_hidden));
                let [scale, shift] = affine.map(|values| cast(&Tensor::from_vec(values, &[c_hidden])?, DType::F32));
                let hidden =
                    HiddenLayer { weight: hidden_weight, affine: [scale?, shift?], activation: first.activation };
                let step = &mut self.steps[index - 1];
                (step.op, step.inputs) = (Op::Mlp(map_index, Box::new(hidden), weight), first.inputs);
                step.affine.get_or_insert_with(|| make_identity_affine(c_out));
            } else {
                index += 1;
            }
        }
        Ok(())
    }
}
