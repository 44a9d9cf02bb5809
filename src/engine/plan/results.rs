//! Copying the results of a launched plan to a caller's buffers.

use super::{CopyPaddedRowsArgs, Plan, view_untracked};
use crate::{
    base::{DType, Result},
    copy::copy,
    engine::{Output, Target},
    graph::OutputInfo,
    launch::LaunchContext,
    map::{Parts, Sites},
    tensor::{Layout, RawTensor, Tensor, TensorViewMut},
};

/// A plan whose graph has just been enqueued through `launcher`.
pub(in crate::engine) struct LaunchedPlan<'a> {
    pub plan: &'a Plan,
    pub(super) launcher: &'a LaunchContext<'a>,
}

impl LaunchedPlan<'_> {
    /// Copies each output to new tensors that have the plan's capacities.
    pub fn copy_outputs(&self, infos: &[&OutputInfo]) -> Result<Vec<Output>> {
        let context = self.launcher.context();
        let mut outputs = self.plan.allocate_outputs(infos, |dtype, shape| context.allocate_uninit(dtype, shape))?;
        let mut targets = outputs.iter_mut().map(Output::target).collect::<Result<Vec<_>>>()?;
        self.store_outputs(infos, &mut targets).map(|()| outputs)
    }

    /// Copies each output to its target, which must have been validated. A target that is too small receives only the
    /// rows that fit, or no grids.
    pub fn store_outputs(&self, infos: &[&OutputInfo], targets: &mut [Target]) -> Result<()> {
        let Self { plan, launcher } = *self;
        let context = launcher.context();
        let (batch_size, status_buffer) = (plan.capacities.signature.batch_size, plan.frame_state.status_buffer());
        for (target, info) in targets.iter_mut().zip(infos) {
            let buffers = &plan.io_buffers.outputs[info.index];
            let (capacity, coords) =
                (info.get_capacity(target.features.layout()), buffers.sites.first().copied().map(view_untracked));
            let rows = view_untracked(buffers.features);
            if !info.form.is_dense() {
                let store = CopyPaddedRowsArgs {
                    features: rows,
                    coords: &coords,
                    row_count: &status_buffer.wrapping_add(1 + info.index),
                    output_features: &target.features,
                    output_coords: &target.coords,
                    capacity,
                    plan: None,
                };
                // SAFETY: the target is contiguous and aligned, and has the output's dtype and column counts. It has
                // coordinates only if the output is sparse.
                unsafe { store.launch(launcher, &info.shape) }?;
            } else if capacity >= batch_size {
                let sites = self.borrow_sites(info)?;
                info.write_grids(context, rows, sites.as_ref(), batch_size, target.features.reborrow())?;
            }
        }
        Ok(())
    }

    /// Returns the sites of an output, if its node is sparse. They must be dropped before `self`.
    pub(super) fn borrow_sites(&self, info: &OutputInfo) -> Result<Option<Sites>> {
        let (stream, buffers) =
            (self.launcher.target.require_stream("run a plan")?, &self.plan.io_buffers.outputs[info.index]);
        // SAFETY: the tensors are only read, in the order of this stream, and are dropped before the plan.
        let borrow_tensor =
            |&raw| unsafe { Tensor::from_foreign(view_untracked(raw), Some(stream.clone()), false, ()) };
        let parts =
            Parts { header: buffers.header.clone(), tensors: buffers.sites.iter().map(borrow_tensor).collect() };
        // SAFETY: the header and the tensors are the unmodified parts of this output's sites.
        (!buffers.sites.is_empty()).then(|| unsafe { Sites::from_parts(parts) }).transpose()
    }

    /// Copies the status code and the row count of each output to `status`.
    pub fn store_status(&self, status: TensorViewMut<i32>) -> Result<()> {
        let (frame_state, context) = (&self.plan.frame_state, self.launcher.context());
        let (data_ptr, layout) = (
            frame_state.status_buffer().as_ptr().cast_mut().cast(),
            Layout::contiguous(&[1 + frame_state.output_count])?,
        );
        let source = RawTensor { data_ptr, dtype: DType::I32, layout, device: context.device() };
        copy(context, view_untracked(source), status.erase())
    }
}
