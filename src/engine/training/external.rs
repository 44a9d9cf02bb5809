//! Access to the tensors of a pass that the caller owns: the parameters, and the buffers of their gradients.

use super::TrainingProgram;
use crate::{
    base::{Device, Result},
    launch::{Context, DevicePtr},
    ops::{self, RelativePair},
    tensor::{AccessTracker, Layout, RawTensor, Tensor, TensorView, TensorViewMut},
};

/// The parameters of a pass, followed by its gradient buffers if it is a backward pass. The views of a plan are
/// relative to addresses in device memory, so only this module copies from or to them.
pub(in crate::engine) struct ExternalTensors<'a> {
    program: &'a TrainingProgram,
    views: Vec<TensorView<'a>>,
    /// The address of each view of a plan.
    base_addresses: Option<DevicePtr<u64>>,
}

/// A view of a weight, which may be relative to the address of a parameter.
#[derive(Clone, Copy)]
pub(super) struct WeightView<'a> {
    view: TensorView<'a>,
    base_index: Option<usize>,
}

impl<'a> From<TensorView<'a>> for WeightView<'a> {
    fn from(view: TensorView<'a>) -> Self {
        Self { view, base_index: None }
    }
}

impl<'a> WeightView<'a> {
    pub fn shape(&self) -> &[usize] {
        self.view.shape()
    }

    /// Changes the layout. `transform` must return a view of the same elements, and must not read them.
    pub fn map(self, transform: impl FnOnce(TensorView<'a>) -> Result<TensorView<'a>>) -> Result<Self> {
        Ok(Self { view: transform(self.view)?, ..self })
    }
}

impl<'a> ExternalTensors<'a> {
    /// `parameters` must have been validated, and `buffers` must be new, or empty for a forward pass.
    pub fn new(program: &'a TrainingProgram, parameters: &[TensorView<'a>], buffers: &'a [Tensor]) -> Self {
        let views = parameters.iter().copied().chain(buffers.iter().map(Tensor::erased)).collect();
        Self { program, views, base_addresses: None }
    }

    /// The tensors of a plan whose weights have `weight_layouts`.
    ///
    /// # Safety
    /// Whenever the recorded kernels run, `base_addresses` must have the address of each parameter that is a
    /// [weight](TrainingProgram::is_weight). During a backward pass, those of new gradient buffers must follow the
    /// parameters'. No other work may write these tensors at that time.
    pub unsafe fn for_plan(
        program: &'a TrainingProgram,
        device: Device,
        weight_layouts: &[Option<Layout>],
        base_addresses: DevicePtr<u64>,
    ) -> Self {
        let parameters = program.program.network.get_parameters().zip(weight_layouts);
        let parameter_types =
            parameters.map(|((_, values), layout)| (values.dtype(), layout.unwrap_or(*values.layout())));
        let types = parameter_types.chain(program.gradient_layout.buffer_types.iter().copied());
        let make_view = |(dtype, layout)| {
            let raw = RawTensor { data_ptr: std::ptr::null_mut(), dtype, layout, device };
            TensorView::from_tracked(raw, AccessTracker::Untracked)
        };
        Self { program, views: types.map(make_view).collect(), base_addresses: Some(base_addresses) }
    }

    /// Returns the parameter `index`, which must be a [weight](TrainingProgram::is_weight).
    pub(super) fn view_weight(&self, index: usize) -> WeightView<'a> {
        assert!(self.program.is_weight[index], "a plan has the addresses of weights only");
        WeightView { view: self.views[index], base_index: self.base_addresses.map(|_| index) }
    }

    /// Copies each weight to a tensor that has as many elements.
    pub(super) fn copy_weights<'b>(
        &self,
        context: Context,
        copies: impl Iterator<Item = (WeightView<'b>, &'b mut Tensor)>,
    ) -> Result<()> {
        let make_pair = |(WeightView { view, base_index }, copy): (WeightView<'b>, &'b mut Tensor)| {
            let destination = copy.erased_mut()?.reshape(view.shape())?;
            Ok(RelativePair { source: view, destination, base_indices: [base_index, None] })
        };
        self.convert(context, copies.map(make_pair).collect::<Result<_>>()?)
    }

    /// Copies the gradient of each parameter index, which is one row, to its location. The indices must be distinct.
    pub(super) fn store_gradients(&self, context: Context, gradients: &[(usize, TensorView)]) -> Result<()> {
        let mut pairs = Vec::with_capacity(gradients.len());
        for &(index, gradient) in gradients {
            let (source, layout) = (gradient.squeeze(0)?, &self.program.gradient_layout);
            let location = layout.locations[index].expect("a parameter that has a gradient has a location");
            let view_index = layout.locations.len() + location.buffer_index;
            let range = self.views[view_index].slice(0, location.offset..location.offset + source.shape()[0])?;
            // The buffer is new, and the ranges of distinct parameters are disjoint.
            let destination = TensorViewMut::from_tracked(range.raw, range.access_tracker)?;
            pairs.push(RelativePair {
                source,
                destination,
                base_indices: [None, self.base_addresses.map(|_| view_index)],
            });
        }
        self.convert(context, pairs)
    }

    fn convert(&self, context: Context, pairs: Vec<RelativePair>) -> Result<()> {
        // SAFETY: only views from `for_plan` have base indices, and its caller guarantees their addresses.
        unsafe { ops::convert_relative_tensors(context, pairs, self.base_addresses.unwrap_or(DevicePtr::NULL)) }
    }
}
