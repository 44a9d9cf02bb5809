//! The results of a backward pass, and their layout.

use std::ops::Range;

use super::{LeafGradients, TrainingProgram};
use crate::{
    base::{DType, Result},
    copy::clear,
    launch::Context,
    ops,
    tensor::{Layout, Tensor, TensorView},
};

/// Where the gradient of a parameter starts in [`Gradients::buffers`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GradientLocation {
    /// The index of the buffer.
    pub buffer_index: usize,
    /// The index of its first element in that buffer.
    pub offset: usize,
}

/// The result of [`Trainer::backward`](super::Trainer::backward). The caller owns it.
#[derive(Clone, Debug)]
pub struct Gradients {
    /// A vector for each dtype of the parameters. It has, in order and without gaps, the gradients of those that have a
    /// [location](super::Trainer::get_gradient_locations), with zeros for one that received none.
    pub buffers: Vec<Tensor>,
    /// For each parameter, a view of `buffers` with its shape. It is `None` if the parameter is frozen, or if no output
    /// that had a gradient depends on it.
    pub parameters: Vec<Option<Tensor>>,
    /// For each [differentiable input](super::TrainerOptions::differentiable_inputs), a tensor with its shape and
    /// dtype. It is `None` if no output that had a gradient depends on it.
    pub inputs: Vec<Option<Tensor>>,
}

/// The locations of all parameter gradients.
#[derive(Default)]
pub(in crate::engine) struct GradientLayout {
    pub locations: Vec<Option<GradientLocation>>,
    /// The dtype and the layout of each buffer, which is a vector.
    pub buffer_types: Vec<(DType, Layout)>,
    /// The contiguous layout of each parameter.
    parameter_layouts: Vec<Layout>,
}

impl GradientLayout {
    pub(super) fn new(program: &TrainingProgram) -> Result<Self> {
        let mut has_gradient = vec![false; program.is_weight.len()];
        for (node, index) in program.parameter_indices.iter().enumerate() {
            index.iter().for_each(|&index| has_gradient[index] |= program.has_gradient[node]);
        }
        let (mut this, mut buffers) = (Self::default(), Vec::<(DType, usize)>::new());
        for ((_, values), has_gradient) in program.program.network.get_parameters().zip(has_gradient) {
            this.parameter_layouts.push(Layout::contiguous(values.shape())?);
            this.locations.push(has_gradient.then(|| {
                let buffer_index = buffers.iter().position(|&(dtype, _)| dtype == values.dtype());
                let buffer_index = buffer_index.unwrap_or_else(|| {
                    buffers.push((values.dtype(), 0));
                    buffers.len() - 1
                });
                let offset = buffers[buffer_index].1;
                buffers[buffer_index].1 += values.layout().len();
                GradientLocation { buffer_index, offset }
            }));
        }
        for (dtype, length) in buffers {
            this.buffer_types.push((dtype, Layout::contiguous(&[length])?));
        }
        Ok(this)
    }

    pub fn allocate_buffers(&self, context: Context) -> Result<Vec<Tensor>> {
        self.buffer_types.iter().map(|(dtype, layout)| context.allocate_uninit(*dtype, layout.shape())).collect()
    }

    /// Zeroes the gradients of the parameters that a pass has not stored, with one launch for each run of them.
    fn clear_unstored(&self, context: Context, buffers: &mut [Tensor], is_stored: &[bool]) -> Result<()> {
        let mut ranges: Vec<(usize, Range<usize>)> = Vec::new();
        for index in (0..is_stored.len()).filter(|&index| !is_stored[index]) {
            let Some(GradientLocation { buffer_index, offset }) = self.locations[index] else { continue };
            let end = offset + self.parameter_layouts[index].len();
            match ranges.last_mut() {
                Some((last_index, range)) if (*last_index, range.end) == (buffer_index, offset) => range.end = end,
                _ => ranges.push((buffer_index, offset..end)),
            }
        }
        ranges.into_iter().try_for_each(|(index, range)| clear(context, buffers[index].erased_mut()?.slice(0, range)?))
    }

    /// Returns the results of the pass that wrote `buffers` and `leaves`. `input_types` has the dtype and the layout of
    /// each differentiable input.
    pub fn make_gradients(
        &self,
        context: Context,
        mut buffers: Vec<Tensor>,
        leaves: LeafGradients<TensorView>,
        input_types: &[(DType, Layout)],
    ) -> Result<Gradients> {
        self.clear_unstored(context, &mut buffers, &leaves.is_stored)?;
        let view_gradient = |index: usize| {
            let GradientLocation { buffer_index, offset } =
                self.locations[index].filter(|_| leaves.is_stored[index])?;
            let mut gradient = buffers[buffer_index].clone();
            gradient.raw = gradient.raw.with_layout((self.parameter_layouts[index], offset as isize));
            Some(gradient)
        };
        let parameters = (0..self.locations.len()).map(view_gradient).collect();

        let convert_input = |rows: TensorView, &(dtype, layout): &(DType, Layout)| {
            let rows = rows.slice(0, 0..layout.len() / rows.shape()[1])?;
            ops::convert_dtype(context, rows, dtype)?.reshape(layout.shape())
        };
        let inputs = leaves.inputs.into_iter().zip(input_types);
        let inputs = inputs.map(|(rows, input_type)| rows.map(|rows| convert_input(rows, input_type)).transpose());
        Ok(Gradients { inputs: inputs.collect::<Result<_>>()?, buffers, parameters })
    }
}
