//! Conversion between sparse rows and dense tensors.

mod cpu;
mod gpu;

use super::cpu::dispatch_accumulator;
use crate::{
    base::{DType, Result, require},
    copy::{clear, make_contiguous_aligned},
    launch::{Context, LaunchContext},
    map::{Grid, MAX_DIMS, Sites},
    tensor::{Tensor, TensorView, TensorViewMut, check::arg},
};

fn get_channels_last_shape(sites: &Sites, channel_count: usize) -> Vec<usize> {
    get_dense_shape(sites.batch(), &sites.shape(), channel_count, false)
}

/// Converts `[rows, channels]` features of any dtype to a contiguous `[batch, channels, *shape]` tensor if
/// `channels_first`, or else to `[batch, *shape, channels]`. Empty cells are zero. Of rows that share a site, the first
/// (lowest row index) is used.
pub fn to_dense<T>(context: Context, features: TensorView<T>, sites: &Sites, channels_first: bool) -> Result<Tensor> {
    sites.require_on("sites", context)?;
    arg("features", features).on(context.device())?.shape(&[Some(sites.len()), None])?;
    let shape = get_dense_shape(sites.batch(), &sites.shape(), features.shape()[1], channels_first);
    let mut dense = context.allocate_uninit(features.dtype(), &shape)?;
    write_dense(context, features.erase(), sites, channels_first, dense.erased_mut()?)?;
    Ok(dense)
}

pub(crate) fn get_dense_shape(
    batch_size: usize,
    shape: &[usize],
    channel_count: usize,
    channels_first: bool,
) -> Vec<usize> {
    if channels_first {
        [&[batch_size, channel_count], shape].concat()
    } else {
        [&[batch_size], shape, &[channel_count]].concat()
    }
}

/// [`to_dense`] into `dense`, for features that have been checked against the sites.
pub(crate) fn write_dense(
    context: Context,
    features: TensorView,
    sites: &Sites,
    channels_first: bool,
    mut dense: TensorViewMut,
) -> Result<()> {
    let shape = get_dense_shape(sites.batch(), &sites.shape(), features.shape()[1], channels_first);
    arg("dense", dense.view()).like(features)?.shape(&shape)?.contiguous()?;
    clear(context, dense.reborrow())?;
    let mut axes: Vec<usize> = (0..shape.len()).collect();
    axes[1..].rotate_left(channels_first.into());
    scatter_to_cells(context, features, sites, dense.permute(&axes)?)
}

/// As [`to_dense`] with channels last, for features that have been checked against the sites. The spatial axis
/// `folded_axis` follows the channels.
pub(crate) fn to_folded_dense(
    context: Context,
    features: TensorView,
    sites: &Sites,
    folded_axis: Option<usize>,
) -> Result<Tensor> {
    let [shape, axes] = get_folded_layout(sites, features.shape()[1], folded_axis);
    let mut dense = Tensor::zeros(&context, features.dtype(), &shape)?;
    scatter_to_cells(context, features, sites, dense.erased_mut()?.permute(&axes)?)?;
    Ok(dense)
}

/// Returns the gradient of [`to_folded_dense`]. `dense` is that of its result, as a matrix with a row for each cell.
pub(crate) fn sample_folded_dense(
    context: Context,
    dense: TensorView,
    sites: &Sites,
    channel_count: usize,
    folded_axis: Option<usize>,
) -> Result<Tensor> {
    let [shape, axes] = get_folded_layout(sites, channel_count, folded_axis);
    sample_dense(context, dense.reshape(&shape)?.permute(&axes)?, sites)
}

/// Returns the shape of a folded tensor, and the permutation of its axes to `[batch, *shape, channels]`.
fn get_folded_layout(sites: &Sites, channel_count: usize, folded_axis: Option<usize>) -> [Vec<usize>; 2] {
    let mut shape = get_channels_last_shape(sites, channel_count);
    let mut axes: Vec<usize> = (0..shape.len()).collect();
    if let Some(axis) = folded_axis {
        shape[1 + axis..].rotate_left(1);
        axes[1 + axis..].rotate_right(1);
    }
    [shape, axes]
}

/// Copies each row to its cell of `target`, a `[batch, *shape, channels]` view with any strides.
fn scatter_to_cells(context: Context, features: TensorView, sites: &Sites, target: TensorViewMut) -> Result<()> {
    arg("features", features).shape(&[Some(sites.len()), None])?;
    let features = make_contiguous_aligned(context, features)?;
    match context {
        Context::Cpu(threads) => cpu::scatter_to_dense(threads, features.view(), sites, target),
        Context::Gpu(gpu) => {
            gpu::copy_sparse_dense(&LaunchContext::new(gpu)?, &features.view(), sites, &target, target.view(), true)
        }
    }
}

/// Returns the rows at `sites` of a `[batch, *shape, channels]` view, which may be a permutation of a channels-first
/// tensor. Of rows that share a site, all but the first are zero, which makes it the gradient of [`to_dense`].
pub fn sample_dense<T>(context: Context, dense: TensorView<T>, sites: &Sites) -> Result<Tensor> {
    sites.require_on("sites", context)?;
    let (dense, channel_count) = (dense.erase(), dense.shape().last().copied().unwrap_or(0));
    arg("dense", dense).on(context.device())?.shape(&get_channels_last_shape(sites, channel_count))?;
    let mut features = context.allocate_uninit(dense.dtype(), &[sites.len(), channel_count])?;
    match context {
        Context::Cpu(threads) => cpu::gather_from_dense(threads, &mut features, sites, dense),
        Context::Gpu(gpu) => {
            gpu::copy_sparse_dense(&LaunchContext::new(gpu)?, &features.erased_mut()?, sites, &dense, dense, false)
        }
    }?;
    Ok(features)
}

/// Returns the sorted int32 coordinates of the cells of a `[batch, *shape, channels]` float tensor that have a nonzero
/// channel. On the GPU it synchronizes to read their count.
pub fn occupied<T>(context: Context, dense: TensorView<T>) -> Result<Tensor> {
    arg("dense", dense).on(context.device())?.dtype_in(DType::FLOATS)?;
    let shape = dense.shape();
    require!(
        (3..=2 + MAX_DIMS).contains(&shape.len()),
        "dense",
        "a batch, 1 to {MAX_DIMS} axes and channels",
        "{shape:?}"
    );
    let (grid, dense) = (Grid::new(shape[0], &shape[1..shape.len() - 1])?, make_contiguous_aligned(context, dense)?);
    match context {
        _ if dense.view().layout().is_empty() => context.allocate_uninit(DType::I32, &[0, shape.len() - 1]),
        Context::Cpu(threads) => {
            dispatch_accumulator!(dense.view().dtype(), cpu::find_nonzero_cells(threads, dense.view(), grid))
        }
        Context::Gpu(gpu) => gpu::find_nonzero_cells(&LaunchContext::new(gpu)?, dense.view(), grid),
    }
}
