//! Converting a node's rows to a dense output, and an output's gradient to rows.

use crate::{
    base::{Result, require},
    copy::copy,
    graph::{Form, OutputInfo, View},
    launch::Context,
    map::Sites,
    ops::{get_dense_shape, sample_dense, to_dense, write_dense},
    tensor::{TensorView, TensorViewMut},
};

/// Applies `views` to `source`, and copies the result to the contiguous `target`.
fn write_view(context: Context, source: TensorView, views: &[View], target: TensorViewMut) -> Result<()> {
    let Some(last_permutation) = views.iter().rposition(|view| matches!(view, View::Permute(_))) else {
        return copy(context, source, target.reshape(source.shape())?);
    };
    let mut source = source;
    for (index, view) in views[..=last_permutation].iter().enumerate() {
        let shape = view.infer_shape(source.shape());
        source = match view {
            View::Permute(axes) => source.permute(axes),
            View::Reshape(_) if source.layout().reshape(&shape).is_ok() => source.reshape(&shape),
            View::Reshape(_) => return write_view(context, source.copy_to(context)?.erased(), &views[index..], target),
        }?;
    }
    copy(context, source, target.reshape(source.shape())?)
}

impl OutputInfo {
    /// Writes the `gradient` of an output without views to the first of `rows`, which are contiguous and like those of
    /// its node. A dense output reads `sites` as in [`OutputInfo::write_grids`].
    pub(super) fn write_gradient_rows(
        &self,
        context: Context,
        gradient: TensorView,
        sites: Option<&Sites>,
        rows: TensorViewMut,
    ) -> Result<()> {
        if !self.form.is_dense() {
            return copy(context, gradient, rows.slice(0, 0..gradient.shape()[0])?);
        }
        let mut axes: Vec<usize> = (0..gradient.shape().len()).collect();
        axes[1..].rotate_left((self.form == Form::ChannelsFirst).into());
        let grids = gradient.permute(&axes)?;
        match sites {
            Some(sites) => copy(context, sample_dense(context, grids, sites)?.erased(), rows),
            None => copy(context, grids, rows.reshape(grids.shape())?),
        }
    }

    /// Writes a dense output to the first elements of `target`, which is contiguous and holds the whole batch. Without
    /// `sites`, there is a row for each cell.
    pub(super) fn write_grids(
        &self,
        context: Context,
        rows: TensorView,
        sites: Option<&Sites>,
        batch_size: usize,
        target: TensorViewMut,
    ) -> Result<()> {
        let capacity = self.get_capacity(target.layout());
        require!(capacity >= batch_size, "target", "capacity for the batch", "{capacity} of {batch_size} grids");
        let (channels_first, target_length) = (self.form == Form::ChannelsFirst, target.layout().len());
        let target = target.reshape(&[target_length])?.slice(0, 0..batch_size * self.get_item_length())?;
        let Some(sites) = sites else {
            let dense = rows.reshape(&get_dense_shape(batch_size, &self.shape, self.channels, false))?;
            let mut axes: Vec<usize> = (0..dense.shape().len()).collect();
            axes[1..].rotate_right(channels_first.into());
            return write_view(context, dense.permute(&axes)?, &self.views, target);
        };
        if self.views.iter().any(|view| matches!(view, View::Permute(_))) {
            return write_view(context, to_dense(context, rows, sites, channels_first)?.erased(), &self.views, target);
        }
        write_dense(context, rows, sites, channels_first, target.reshape(&self.get_base_shape(batch_size, 0))?)
    }
}
