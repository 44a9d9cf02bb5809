//! The import of ONNX files that were exported for NVIDIA's libspconv.

mod decode;
mod nodes;

use std::path::Path;

use rten_onnx::onnx::{GraphProto, ValueInfoProto};
use rustc_hash::FxHashMap;

use self::{
    decode::{Attributes, decode_graph},
    nodes::Importer,
};
use crate::{
    base::{DType, Error, Result, require},
    graph::{Network, VoxelLayout, Voxelizer},
};

/// The order of the values in the weight of a pointwise layer, which has one tap and keeps its sites. The file declares
/// the shape `[out, 1, 1, 1, in]` in either case.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PointwiseLayout {
    /// `[in, out]`, as spconv 2 reads the parameter. An exporter that writes the parameter unchanged has this order.
    InOut,
    /// `[out, in]`, as declared. An exporter that permutes a `[*kernel, in, out]` parameter has this order.
    OutIn,
}

/// The settings that libspconv takes apart from an ONNX file.
#[derive(Clone, Debug, Default)]
pub struct OnnxOptions {
    /// The spatial shape of the input. The default is the one that the exporter recorded.
    pub shape: Option<Vec<usize>>,
    /// Whether the file's int8 layers compute in float16 instead.
    pub ignores_quantization: bool,
    /// It is required if the file has a pointwise layer with several input and output channels.
    pub pointwise_layout: Option<PointwiseLayout>,
    /// Makes the network also accept points.
    pub voxelizer: Option<Voxelizer>,
    /// Whether the voxelizer's coordinates are x, y, z. The default is the `format` of the graph's `ScatterDense`, or
    /// z, y, x if it has none.
    pub is_x_first: Option<bool>,
}

fn get_name(info: &ValueInfoProto) -> &str {
    info.name.as_deref().unwrap_or_default()
}

fn get_channel_count(input: &ValueInfoProto) -> Result<usize> {
    let get_size = || {
        let [_, channel_axis] = input.r#type.as_ref()?.tensor_type.as_ref()?.shape.as_ref()?.dim.as_array()?;
        usize::try_from(channel_axis.dim_value?).ok()
    };
    let actual = || format!("{:?}, which has another shape", get_name(input));
    get_size().ok_or_else(|| Error::argument("input", "[rows, channels] with a fixed channel count", actual()))
}

fn build_network(graph: &GraphProto, options: &OnnxOptions) -> Result<Network> {
    let initializers: FxHashMap<_, _> =
        graph.initializer.iter().map(|tensor| (tensor.name.as_deref().unwrap_or_default(), tensor)).collect();
    let inputs: Vec<_> = graph.input.iter().filter(|input| !initializers.contains_key(get_name(input))).collect();
    let find_node = |op_type| graph.node.iter().find(|node| node.op_type.as_deref() == Some(op_type)).map(Attributes);
    let Some(first_layer) = find_node("SparseConvolution") else {
        let actual = graph.node.first().and_then(|node| node.op_type.as_deref()).unwrap_or_default();
        let actual = format!("none, and a first operator of {actual:?}");
        return Err(Error::argument("graph", "a SparseConvolution, as libspconv's exporter writes", actual));
    };
    let names: Vec<_> = inputs.iter().map(|input| get_name(input)).collect();
    require!(inputs.len() == 1, "graph", "one input, for the features", "{names:?}");
    let shape = options.shape.clone().map_or_else(|| first_layer.get_sizes("input_spatial_shape"), Ok)?;
    require!(!shape.is_empty(), "shape", "the input's spatial shape, since the file does not record it", "none");

    let network = Network::new(DType::F16, get_channel_count(inputs[0])?, &shape)?;
    let mut importer = Importer::new(network, names[0], initializers, options);
    for node in &graph.node {
        let name = node.name.as_deref().unwrap_or_default();
        importer.add_node(node).map_err(|error| error.with_prefix(format!("node {name:?}")))?;
    }
    for name in graph.output.iter().map(get_name) {
        importer.add_output(name).map_err(|error| error.with_prefix(format!("output {name:?}")))?;
    }
    let mut network = importer.network;
    if let Some(voxelizer) = &options.voxelizer {
        let has_xyz_format = find_node("ScatterDense").is_some_and(|node| node.get_string("format") == "xyz");
        let layout = VoxelLayout { is_x_first: options.is_x_first.unwrap_or(has_xyz_format), is_padded: false };
        network.set_voxelizer_with_layout(voxelizer.clone(), layout)?;
    }
    network.require_outputs().map(|()| network)
}

impl Network {
    /// Reads an ONNX file that was exported for NVIDIA's libspconv. Returns [`Error::File`] if the file is corrupt or
    /// has an unsupported node, which the message names.
    pub fn import_onnx(path: impl AsRef<Path>, options: &OnnxOptions) -> Result<Self> {
        let path = path.as_ref();
        let bytes = std::fs::read(path).map_err(|error| Error::file(path, error))?;
        decode_graph(&bytes).and_then(|graph| build_network(&graph, options)).map_err(|error| Error::file(path, error))
    }
}
