//! Lowering of 8-bit layers: their weights, and the nodes that are stored in 8 bits.

use super::{
    Lowering, Op, Step, cast,
    lowering::{PendingStep, make_identity_affine},
};
use crate::{
    base::{DType, Error, Result},
    graph::NodeType,
    ops::{QuantizedFormat, quantize_weight},
    tensor::Tensor,
};

impl<Vector> Step<Vector> {
    /// Whether it only moves values, so that its inputs and its output can have one 8-bit format.
    pub fn preserves_format(&self) -> bool {
        matches!(self.op, Op::Concat | Op::Slice(_) | Op::ToDense(_))
    }
}

impl Lowering<'_> {
    /// Returns the step of the convolution that produces `output`, with its bias and its scales. `make_op` receives the
    /// weight in the dtype in which the layer computes.
    pub(super) fn lower_weighted_layer(
        &mut self,
        [input, output]: [usize; 2],
        weight: &str,
        bias: &Option<String>,
        make_op: impl FnOnce(&mut Self, Tensor) -> Result<Op>,
    ) -> Result<PendingStep> {
        let (NodeType { channels, dtype, .. }, weight) = (self.node_types[output], self.network.tensors.get(weight)?);
        let affine = self.read_bias(bias, output)?;
        let Some(quantization) = self.network.graph.quantization.get(&output) else {
            return Ok(Step { affine, ..Step::new(make_op(self, cast(weight, dtype)?)?, vec![input], output) });
        };
        let format = QuantizedFormat::new(quantization.precision, quantization.input_range);
        let (weight, weight_scales) =
            quantize_weight(weight.erased(), format.precision, quantization.weight_ranges.as_deref()).map_err(
                |error| match error {
                    Error::Argument { name, expected, actual } => {
                        Error::argument(format!("node {output}, {name}"), expected, actual)
                    }
                    other => other,
                },
            )?;
        let [_, shift] = affine.unwrap_or_else(|| make_identity_affine(channels));
        let scale = weight_scales.iter().map(|&scale| f64::from(scale) * f64::from(format.get_scale())).collect();
        let step = Step::new(make_op(self, weight)?, vec![input], output);
        Ok(Step { affine: Some([scale, shift]), input_format: Some(format), ..step })
    }

    /// Whether `step` can produce its result in 8 bits.
    pub(super) fn can_write_8_bits(&self, step: &PendingStep) -> bool {
        match &step.op {
            Op::Conv(_, weight) => {
                weight.shape()[2] == self.node_types[step.inputs[0]].channels && weight.dtype() != DType::F64
            }
            Op::Conv2d(_) => step.input_format.is_some(),
            // Broadcasting a constant takes an expression, which has no 8-bit dtypes.
            _ => step.preserves_format() && !step.inputs.iter().any(|&node| self.is_constant(node)),
        }
    }

    /// Stores a node in 8 bits if its producer can write them, and all its readers require one format. An 8-bit layer
    /// accepts a residual in any format. Any other node that is required in 8 bits gets a step that converts it.
    ///
    /// Returns the format of each node that has 8 bits.
    pub(super) fn assign_formats(&mut self) -> Vec<Option<QuantizedFormat>> {
        let (mut formats, mut requests) = (vec![None; self.node_types.len()], vec![Vec::new(); self.node_types.len()]);
        self.network.graph.outputs.iter().for_each(|output| requests[output.node.0].push(None));
        let mut steps = std::mem::take(&mut self.steps);
        for step in steps.iter_mut().rev() {
            if let [first @ Some(_), ref others @ ..] = requests[step.output][..]
                && others.iter().all(|&other| other == first)
                && self.can_write_8_bits(step)
            {
                formats[step.output] = first;
                if step.preserves_format() {
                    step.input_format = first;
                } else {
                    step.affine.get_or_insert_with(|| make_identity_affine(self.node_types[step.output].channels));
                }
            }
            step.inputs.iter().for_each(|&node| requests[node].push(step.input_format));
            step.residual.filter(|_| step.input_format.is_none()).inspect(|&node| requests[node].push(None));
        }

        // The source, the format and the result of each conversion.
        let mut conversions: Vec<(usize, QuantizedFormat, usize)> = Vec::new();
        for mut step in steps {
            for input in &mut step.inputs {
                let Some(format) = step.input_format.filter(|_| formats[*input].is_none()) else { continue };
                let existing = conversions.iter().find(|&&(source, other, _)| (source, other) == (*input, format));
                *input = existing.map(|&(.., result)| result).unwrap_or_else(|| {
                    let result = self.add_node(self.node_types[*input]);
                    formats.push(Some(format));
                    conversions.push((*input, format, result));
                    self.steps.push(Step::new(Op::Quantize, vec![*input], result));
                    result
                });
            }
            self.steps.push(step);
        }
        for (node_type, format) in self.node_types.iter_mut().zip(&formats) {
            node_type.dtype = format.map_or(node_type.dtype, |format| format.precision.dtype());
        }
        formats
    }
}
