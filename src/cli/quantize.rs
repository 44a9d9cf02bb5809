//! `sparsevox quantize`.

use std::{io::Write, path::PathBuf};

use super::{
    CommandResult,
    scans::{create_progress_bar, read_scan, require_voxelizer},
};
use crate::{
    base::{Device, Error, Result},
    engine::{Calibration, Frame},
    graph::Network,
    launch::Backend,
    ops::Precision,
};

/// Calibrate a model on point-cloud files, and save it with 8-bit layers.
#[derive(clap::Args)]
pub(super) struct Quantize {
    /// A model file that has a voxelizer.
    model: PathBuf,
    /// .bin, .npy, .ply, .pcd, .las or .laz files. Each layer's error is measured on the one with the most points.
    #[arg(required = true)]
    files: Vec<PathBuf>,
    /// int8, or fp8 for compute capability 8.9 and later.
    #[arg(long, default_value = "int8")]
    precision: Precision,
    /// Layers that keep their float dtype, by their nodes in the printed table.
    #[arg(long, value_delimiter = ',', value_name = "NODES")]
    float_layers: Vec<usize>,
    /// The number of float32 values per point in a raw .bin file: 4 for KITTI.
    #[arg(long)]
    columns: Option<usize>,
    /// cpu, cuda or cuda:N [default: the first GPU if it and NVRTC are usable]
    #[arg(long)]
    device: Option<Device>,
    /// The model file to write [default: MODEL with -int8 or -fp8 before its extension]
    #[arg(long, value_name = "FILE")]
    output: Option<PathBuf>,
}

impl Quantize {
    fn get_output_path(&self) -> PathBuf {
        self.output.clone().unwrap_or_else(|| {
            let mut name = self.model.file_stem().unwrap_or_default().to_owned();
            name.push(format!("-{}", self.precision));
            self.model.with_file_name(name).with_added_extension(self.model.extension().unwrap_or_default())
        })
    }

    pub(super) fn run(&self, stdout: &mut dyn Write) -> CommandResult {
        let (network, backend) =
            (Network::load(&self.model)?, self.device.map_or_else(|| Ok(Backend::auto()), Backend::new)?);
        require_voxelizer(&network, &self.model)?;
        let float_layers =
            self.float_layers.iter().map(|&index| network.get_node(index)).collect::<Result<Vec<_>>>()?;
        let (context, channel_count) = (backend.context(), network.get_point_column_count());
        let (mut calibration, mut largest_scan) = (Calibration::new(context.device(), &network)?, None);
        let bar = create_progress_bar(self.files.len())?;
        for file in bar.wrap_iter(self.files.iter()) {
            let cloud = read_scan(file, self.columns, channel_count)?;
            let points = cloud.points.erased().slice(1, 0..channel_count)?.copy_to(context)?;
            calibration.add_frame(context, Frame::Points(points.erased())).map_err(|error| Error::file(file, error))?;
            largest_scan = largest_scan.into_iter().chain([points]).max_by_key(|points| points.shape()[0]);
        }

        let quantized = calibration.quantize_network(self.precision, &float_layers)?;
        let points = largest_scan.expect("there is at least one file");
        let report = calibration.measure_errors(context, &quantized, Frame::Points(points.erased()))?;
        let path = self.get_output_path();
        quantized.save(&path)?;
        let (quantized_count, layer_count) =
            (report.layers.iter().filter(|layer| layer.quantization.is_some()).count(), report.layers.len());
        writeln!(stdout, "{report}")?;
        Ok(writeln!(stdout, "{}: {quantized_count} of {layer_count} layers in {}", path.display(), self.precision)?)
    }
}
