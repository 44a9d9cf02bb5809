//! `sparsevox import`.

use std::{io::Write, path::PathBuf};

use super::{CommandResult, voxelize::expand_voxel_size};
use crate::{
    base::{Result, require},
    graph::{Network, Voxelizer},
    io::{OnnxOptions, PointwiseLayout},
};

/// Convert an ONNX file for NVIDIA's libspconv into a model file.
#[derive(clap::Args)]
pub(super) struct Import {
    /// The ONNX file.
    model: PathBuf,
    /// The model file to write [default: MODEL with the extension .safetensors]
    #[arg(long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// The input's spatial shape, in the order of its coordinates [default: as exported]
    #[arg(long, value_name = "SIZES", value_delimiter = ',')]
    shape: Option<Vec<usize>>,
    /// Compute the file's int8 layers in float16.
    #[arg(long)]
    float16: bool,
    /// The order of a 1x1x1 layer's weight: in-out if the exporter wrote spconv 2's parameter unchanged, and out-in if
    /// it permuted a parameter of spconv 1 or mmdetection3d. A file that has such a layer needs it.
    #[arg(long, value_parser = ["in-out", "out-in"])]
    pointwise_layout: Option<String>,
    /// Add a voxelizer, so that the model accepts points: one length, or one for each axis.
    #[arg(long, value_name = "X,Y,Z", value_delimiter = ',', requires = "range")]
    voxel_size: Option<Vec<f64>>,
    /// The voxelizer's minima, then its maxima.
    #[arg(
        long,
        value_name = "X,Y,Z,X,Y,Z",
        value_delimiter = ',',
        allow_hyphen_values = true,
        requires = "voxel_size"
    )]
    range: Vec<f64>,
    /// Keep at most this many points per voxel [default: all]
    #[arg(long, requires = "voxel_size")]
    max_points: Option<usize>,
    /// Keep at most this many voxels [default: all]
    #[arg(long, requires = "voxel_size")]
    max_voxels: Option<usize>,
    /// The order of the voxelizer's coordinates [default: the format of the graph's ScatterDense, or zyx]
    #[arg(long, value_parser = ["xyz", "zyx"], requires = "voxel_size")]
    axis_order: Option<String>,
}

impl Import {
    fn make_options(&self) -> Result<OnnxOptions> {
        let Self { max_points, max_voxels, .. } = *self;
        let voxel_size = self.voxel_size.as_deref().map(expand_voxel_size).transpose()?;
        Ok(OnnxOptions {
            shape: self.shape.clone(),
            ignores_quantization: self.float16,
            pointwise_layout: self.pointwise_layout.as_deref().map(|layout| match layout {
                "in-out" => PointwiseLayout::InOut,
                _ => PointwiseLayout::OutIn,
            }),
            voxelizer: voxel_size.map(|voxel_size| Voxelizer {
                voxel_size,
                range: self.range.clone(),
                max_points,
                max_voxels,
            }),
            is_x_first: self.axis_order.as_ref().map(|order| order == "xyz"),
        })
    }

    fn get_output_path(&self) -> Result<PathBuf> {
        let path = self.output.clone().unwrap_or_else(|| self.model.with_extension("safetensors"));
        let is_input = path.canonicalize().is_ok_and(|path| self.model.canonicalize().is_ok_and(|model| model == path));
        require!(!is_input, "--output", "a path other than the ONNX file's", "{}", path.display());
        Ok(path)
    }

    pub(super) fn run(&self, stdout: &mut dyn Write) -> CommandResult {
        let (network, path) = (Network::import_onnx(&self.model, &self.make_options()?)?, self.get_output_path()?);
        network.save(&path)?;
        writeln!(stdout, "{}: {} channels on a grid of {:?}", path.display(), network.channels(), network.shape())?;
        for output in network.outputs() {
            let shape = match output.form.is_dense() {
                true => format!("{:?}", output.features_shape(network.fixed_batch_size().unwrap_or(1), 0)),
                false => format!("{} channels on a grid of {:?}", output.channels, output.shape),
            };
            writeln!(stdout, "output {:?}: {shape}", output.name)?;
        }
        Ok(())
    }
}
