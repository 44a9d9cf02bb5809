//! `sparsevox voxelize`.

use std::{fs, io::Write, path::PathBuf};

use super::{CommandResult, dropped::PointCounts};
use crate::{
    base::{Device, Error, require},
    io::{Picture, read_points, write_npy},
    launch::Backend,
    voxelize::{Features, Grid, Options, voxelize},
};

/// Group the points of a file into voxels.
#[derive(clap::Args)]
pub(super) struct Voxelize {
    /// A .bin, .npy, .ply, .pcd, .las or .laz file.
    file: PathBuf,
    /// The number of float32 values per point in a raw .bin file: 4 for KITTI.
    #[arg(long)]
    columns: Option<usize>,
    /// One length, or one for each axis.
    #[arg(long, value_name = "X,Y,Z", value_delimiter = ',', default_value = "0.1")]
    voxel_size: Vec<f64>,
    /// The minima, then the maxima [default: the points' bounding box]
    #[arg(long, value_name = "X,Y,Z,X,Y,Z", value_delimiter = ',', allow_hyphen_values = true)]
    range: Vec<f64>,
    /// Keep at most this many points per voxel, in file order [default: all]
    #[arg(long)]
    max_points: Option<usize>,
    /// Keep at most this many voxels, in order of first appearance [default: all]
    #[arg(long)]
    max_voxels: Option<usize>,
    /// mean, or the points themselves up to --max-points: zero_padded or mean_padded.
    #[arg(long, default_value = "mean")]
    features: Features,
    /// cpu, cuda or cuda:N [default: the first GPU if it is usable]
    #[arg(long)]
    device: Option<Device>,
    /// Save features.npy, coords.npy, counts.npy and point_voxels.npy in this directory.
    #[arg(long, value_name = "DIRECTORY")]
    output: Option<PathBuf>,
    /// Save a bird's-eye view of the points and the voxels.
    #[arg(long, value_name = "PNG")]
    picture: Option<PathBuf>,
}

/// Returns the three lengths that `--voxel-size` stands for.
pub(super) fn expand_voxel_size(lengths: &[f64]) -> crate::base::Result<Vec<f64>> {
    require!(matches!(lengths.len(), 1 | 3), "--voxel-size", "1 or 3 lengths", "{lengths:?}");
    Ok(lengths.repeat(3 / lengths.len()))
}

impl Voxelize {
    pub(super) fn run(&self, stdout: &mut dyn Write) -> CommandResult {
        let size = expand_voxel_size(&self.voxel_size)?;
        let backend = self.device.map_or_else(|| Ok(Backend::auto()), Backend::new)?;
        let cloud = read_points(&self.file, self.columns)?;
        let (context, points) = (backend.context(), cloud.points.erased());
        let grid = if self.range.is_empty() { Grid::around(&size, points) } else { Grid::new(&size, &self.range) }?;
        let Self { max_points, max_voxels, features, .. } = *self;
        let options = Options { max_points, max_voxels, features, batch_index: None };
        let voxels = voxelize(context, points.copy_to(context)?.erased(), &grid, &options)?;
        let (coords, counts) = (voxels.coords.erased().to_host(context)?, voxels.counts.erased().to_host(context)?);

        if let Some(directory) = &self.output {
            fs::create_dir_all(directory).map_err(|cause| Error::file(directory, cause))?;
            let results = [&voxels.features, &coords, &counts, &voxels.point_voxels];
            for (name, tensor) in ["features.npy", "coords.npy", "counts.npy", "point_voxels.npy"].iter().zip(results) {
                write_npy(directory.join(name), tensor.erased().to_host(context)?.erased())?;
            }
        }
        if let Some(path) = &self.picture {
            let mut picture = Picture::new(&grid, 800)?;
            picture.add_points(points)?;
            picture.add_voxels(coords.erased(), &grid.shape())?;
            picture.save(path)?;
        }

        let (total, point_counts) = (points.shape()[0], PointCounts::new(context, &voxels)?);
        point_counts.warn_if_all_dropped(&self.file, &grid);
        writeln!(stdout, "device   {backend}")?;
        writeln!(stdout, "points   {total}, {} ({})", points.dtype(), cloud.fields.join(" "))?;
        writeln!(stdout, "grid     {:?} cells (z, y, x) from {:.3?} (x, y, z)", grid.shape(), grid.minimum())?;
        writeln!(stdout, "voxels   {}, holding {} points", counts.shape()[0], point_counts.kept)?;
        Ok(writeln!(stdout, "dropped  {point_counts}")?)
    }
}
