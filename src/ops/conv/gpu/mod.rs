//! Launching the convolution kernels.

pub(super) mod depthwise;
mod forward;
mod forward_params;
pub(super) mod grouped_nan_fixup;
pub(in crate::ops) mod heuristics;
pub(super) mod mlp;
mod sm90_weight;
mod split_k;
mod weight_gradient;

pub(super) use forward::{forward, forward_into};
pub(in crate::ops) use forward_params::{EpilogueDtypes, EpilogueParams, specialize_epilogue};
pub(in crate::ops) use sm90_weight::make_weight_tma_descriptor;
pub(super) use weight_gradient::{reads_padded_table, weight_gradient};

use crate::{
    base::Result,
    copy::{CowTensor, copy},
    launch::LaunchContext,
    tensor::TensorView,
};

/// Extends the last axis of `view` to `channel_count` with zeros.
pub(in crate::ops) fn pad_channels<'a>(
    launcher: &LaunchContext,
    view: TensorView<'a>,
    channel_count: usize,
) -> Result<CowTensor<'a>> {
    match view.shape() {
        [leading_sizes @ .., size] if *size != channel_count => {
            pad_to_shape(launcher, view, &[leading_sizes, &[channel_count]].concat())
        }
        _ => Ok(CowTensor::Borrowed(view)),
    }
}

/// Extends each axis of `view` to its size in `shape` with zeros.
fn pad_to_shape<'a>(launcher: &LaunchContext, view: TensorView<'a>, shape: &[usize]) -> Result<CowTensor<'a>> {
    if view.shape() == shape {
        return Ok(CowTensor::Borrowed(view));
    }
    let mut padded = launcher.allocate_zeros(view.dtype(), shape)?;
    let mut sizes = view.shape().iter().enumerate();
    copy(
        launcher.context(),
        view,
        sizes.try_fold(padded.erased_mut()?, |part, (axis, &size)| part.slice(axis, 0..size))?,
    )?;
    Ok(CowTensor::Copied(padded))
}
