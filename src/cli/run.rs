//! `sparsevox run`.

use std::{
    collections::HashSet,
    fs,
    io::Write,
    path::{Path, PathBuf},
    time::Instant,
};

use super::{
    CommandResult,
    boxes::{remove_padding, write_box_table},
    dropped::PointCounts,
    scans::{create_progress_bar, read_scan, require_voxelizer},
};
use crate::{
    base::{DType, Device, Error, Result, require},
    engine::{Engine, Frame, Output},
    graph::{Form, NodeKind, OutputInfo, VoxelLayout},
    io::{Picture, write_npy},
    launch::{Backend, Context},
    ops::{convert_dtype, occupied},
    tensor::{Tensor, TensorView},
    voxelize::{Grid, Options, voxelize},
};

/// Run a model on point-cloud files.
#[derive(clap::Args)]
pub(super) struct Run {
    /// A model file that has a voxelizer.
    model: PathBuf,
    /// .bin, .npy, .ply, .pcd, .las or .laz files. The model takes the first columns of each.
    #[arg(required = true)]
    files: Vec<PathBuf>,
    /// The number of float32 values per point in a raw .bin file: 4 for KITTI.
    #[arg(long)]
    columns: Option<usize>,
    /// cpu, cuda or cuda:N [default: the first GPU if it and NVRTC are usable]
    #[arg(long)]
    device: Option<Device>,
    /// Save each output as DIRECTORY/FILE/NAME.npy, and a sparse one's coordinates as NAME-coords.npy. Boxes are
    /// saved without padding rows.
    #[arg(long, value_name = "DIRECTORY")]
    output: Option<PathBuf>,
    /// Save a bird's-eye view of the first file's points with their detected boxes, and of each output's sites.
    #[arg(long, value_name = "PNG")]
    picture: Option<PathBuf>,
}

/// Returns an output's name, with the characters that are unsafe in a file name replaced.
fn sanitize_name(info: &OutputInfo) -> String {
    info.name.replace(|character: char| !character.is_alphanumeric() && character != '.', "_")
}

fn require_distinct(description: &str, mut names: impl Iterator<Item = String>) -> Result<()> {
    let mut seen = HashSet::new();
    let duplicate = names.find(|name| !seen.insert(name.clone()));
    require!(
        duplicate.is_none(),
        "--output",
        "{description} with different names",
        "two of {:?}",
        duplicate.unwrap_or_default()
    );
    Ok(())
}

fn get_stem(file: &Path) -> String {
    file.file_stem().unwrap_or_default().to_string_lossy().into()
}

/// Saves one output in `directory`, with 16-bit and bool features cast to float32.
fn save_output(
    context: Context,
    directory: &Path,
    info: &OutputInfo,
    Output { features, coords }: &Output,
) -> Result<()> {
    fs::create_dir_all(directory).map_err(|cause| Error::file(directory, cause))?;
    let (mut host, name) = (features.erased().to_host(context)?, sanitize_name(info));
    if matches!(info.dtype, DType::F16 | DType::BF16 | DType::Bool) {
        let rows = host.clone().reshape(&[host.shape()[0], host.shape()[1..].iter().product()])?;
        host = convert_dtype(Context::CPU, rows.erased(), DType::F32)?.reshape(host.shape())?;
    }
    write_npy(directory.join(format!("{name}.npy")), host.erased())?;
    let Some(coords) = coords else { return Ok(()) };
    write_npy(directory.join(format!("{name}-coords.npy")), coords.erased().to_host(context)?.erased())
}

/// Returns an output's coordinates on the host: for a dense output, those of its nonzero cells.
fn get_output_coords(context: Context, info: &OutputInfo, Output { features, coords }: &Output) -> Result<Tensor> {
    if let Some(coords) = coords {
        return coords.erased().to_host(context);
    }
    let mut axes: Vec<usize> = (0..features.shape().len()).collect();
    axes[1..].rotate_left((info.form == Form::ChannelsFirst).into());
    occupied(Context::CPU, features.erased().to_host(context)?.erased().permute(&axes)?)
}

/// Draws the points with the boxes of each output on them, and then a panel for each output that has 3D sites.
fn draw_picture<'a>(
    context: Context,
    grid: &Grid,
    layout: VoxelLayout,
    points: TensorView,
    results: impl Iterator<Item = (&'a OutputInfo, &'a Output)> + Clone,
) -> Result<Picture> {
    let mut picture = Picture::new(grid, 800)?;
    picture.add_points(points)?;
    for (_, output) in results.clone().filter(|(info, _)| info.has_boxes) {
        picture.draw_boxes(output.features.view()?)?;
    }
    // Features without coordinates, and dense outputs with views, do not identify their sites.
    let has_sites = |info: &OutputInfo| {
        let has_coordinates = info.views.is_empty() && !matches!(info.form, Form::Features | Form::Vector);
        info.kind == NodeKind::Site && info.shape.len() == 3 && has_coordinates
    };
    for (info, output) in results.filter(|(info, _)| has_sites(info)) {
        let (mut coords, mut shape) = (get_output_coords(context, info, output)?.slice(1, 1..4)?, info.shape.clone());
        if layout.is_x_first {
            coords = coords.flip(1)?;
            shape.reverse();
        }
        picture.add_voxels(coords.erased(), &shape)?;
    }
    Ok(picture)
}

impl Run {
    pub(super) fn run(&self, stdout: &mut dyn Write) -> CommandResult {
        let backend = self.device.map_or_else(|| Ok(Backend::auto()), Backend::new)?;
        let (context, mut engine) = (backend.context(), Engine::load(backend.context().device(), &self.model)?);
        let voxelizer = require_voxelizer(engine.network(), &self.model)?;
        let (grid, channel_count) =
            (Grid::new(&voxelizer.voxel_size, &voxelizer.range)?, engine.network().get_point_column_count());
        let options =
            Options { max_points: voxelizer.max_points, max_voxels: voxelizer.max_voxels, ..Options::default() };
        let layout = engine.network().get_voxel_layout();
        if self.output.is_some() {
            require_distinct("files", self.files.iter().map(|file| get_stem(file)))?;
            require_distinct("outputs", engine.outputs().iter().map(sanitize_name))?;
        }
        writeln!(stdout, "{} on {backend}", engine.network().dtype())?;
        let bar = create_progress_bar(self.files.len())?;
        for (index, file) in self.files.iter().enumerate() {
            let cloud = read_scan(file, self.columns, channel_count)?;
            let (points, start): (TensorView, _) = (cloud.points.erased().slice(1, 0..channel_count)?, Instant::now());
            let device_points = points.copy_to(context)?;
            let mut outputs = engine.run(context, Frame::Points(device_points.erased()))?;
            context.synchronize()?;
            let milliseconds = 1e3 * start.elapsed().as_secs_f64();
            for (_, output) in engine.outputs().iter().zip(&mut outputs).filter(|(info, _)| info.has_boxes) {
                output.features = remove_padding(output.features.erased().squeeze(0)?.to_host(context)?)?;
            }
            let results = engine.outputs().iter().zip(&outputs);

            // The engine does not return the number of points that its voxelizer drops.
            let point_counts = PointCounts::new(context, &voxelize(context, device_points.erased(), &grid, &options)?)?;

            if let Some(directory) = &self.output {
                results.clone().try_for_each(|(info, output)| {
                    save_output(context, &directory.join(get_stem(file)), info, output)
                })?;
            }
            if let Some(path) = self.picture.as_ref().filter(|_| index == 0) {
                draw_picture(context, &grid, layout, points, results.clone())?.save(path)?;
            }
            let shapes: Vec<_> =
                results.clone().map(|(info, output)| format!("{} {:?}", info.name, output.features.shape())).collect();
            let (point_count, fields, shapes) =
                (points.shape()[0], cloud.fields[..channel_count].join(" "), shapes.join(", "));
            bar.suspend(|| {
                point_counts.warn_if_all_dropped(file, &grid);
                let summary = format!("{point_count} points ({fields}) to {shapes} in {milliseconds:.2} ms");
                writeln!(stdout, "{}: {summary}; dropped {point_counts}", file.display())?;
                results
                    .filter(|(info, _)| info.has_boxes)
                    .try_for_each(|(_, output)| write_box_table(stdout, &output.features))
            })?;
            bar.inc(1);
        }
        Ok(())
    }
}
