//! Reading the point-cloud files that a model takes.

use std::path::Path;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle, style::TemplateError};

use crate::{
    base::{Error, Result},
    graph::{Network, Voxelizer},
    io::{PointCloud, read_points},
};

/// Returns the voxelizer of `network`, which was loaded from `model`.
pub(super) fn require_voxelizer<'a>(network: &'a Network, model: &Path) -> Result<&'a Voxelizer> {
    network.voxelizer().ok_or_else(|| Error::file(model, "the model cannot take points: save it with a voxelizer"))
}

/// Reads a file whose points must have at least `channel_count` values. `columns` is their number in a raw file.
pub(super) fn read_scan(file: &Path, columns: Option<usize>, channel_count: usize) -> Result<PointCloud> {
    let cloud = read_points(file, columns)?;
    if cloud.fields.len() < channel_count {
        let cause =
            format!("the model takes {channel_count} values for each point, and the file has {:?}", cloud.fields);
        return Err(Error::file(file, cause));
    }
    Ok(cloud)
}

pub(super) fn create_progress_bar(file_count: usize) -> Result<ProgressBar, TemplateError> {
    let style = ProgressStyle::with_template("{wide_bar} {pos}/{len} files, {eta} left")?;
    Ok(ProgressBar::new(file_count as u64).with_style(style).with_finish(ProgressFinish::AndClear))
}
