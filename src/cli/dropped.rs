//! The report of the points that a voxelizer drops.

use std::{fmt, path::Path};

use crate::{
    base::Result,
    launch::Context,
    voxelize::{Grid, Voxels},
};

/// The number of points of one file that were kept, and that were dropped for each reason.
pub(super) struct PointCounts {
    pub kept: usize,
    pub out_of_range: usize,
    pub over_limit: usize,
}

impl PointCounts {
    pub fn new(context: Context, voxels: &Voxels) -> Result<Self> {
        let counts = voxels.counts.erased().to_host(context)?;
        let kept = counts.as_slice::<i32>()?.iter().map(|&count| count as usize).sum();
        let (total, out_of_range) = (voxels.point_voxels.shape()[0], voxels.dropped);
        Ok(Self { kept, out_of_range, over_limit: total - out_of_range - kept })
    }

    /// Prints a warning on standard error if `file` has points and none is in `grid`.
    pub fn warn_if_all_dropped(&self, file: &Path, grid: &Grid) {
        if self.kept > 0 || self.out_of_range == 0 {
            return;
        }
        let (minimum, cell_counts) = (grid.minimum(), grid.shape().into_iter().rev());
        let extents = cell_counts.zip(grid.voxel_size()).map(|(cell_count, size)| cell_count as f64 * size);
        let maximum: Vec<f64> = extents.zip(minimum).map(|(extent, start)| start + extent).collect();
        eprintln!(
            "warning: {}: all {} points are outside the range {minimum:.3?} to {maximum:.3?} or not finite; \
             check their units and origin",
            file.display(),
            self.out_of_range
        );
    }
}

/// Formats the counts of dropped points.
impl fmt::Display for PointCounts {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{} out of range or not finite, {} over a limit", self.out_of_range, self.over_limit)
    }
}
