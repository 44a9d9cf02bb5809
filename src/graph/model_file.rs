//! Model files: safetensors, with the graph as JSON in the metadata.

use std::path::Path;

use xxhash_rust::xxh3::Xxh3;

use super::{Form, Graph, GraphOutput, Network, Node};
use crate::{
    base::{Error, Result, require},
    interop::TensorMap,
    launch::Context,
};

/// The latest version of model files. This release reads every version up to it, and writes the lowest version that
/// can represent a network.
pub const FORMAT_VERSION: u32 = 2;
const FORMAT: &str = "sparsevox";

fn compute_checksum(graph: &str, tensors: &TensorMap) -> Result<String> {
    let mut hash = Xxh3::new();
    hash.update(graph.as_bytes());
    for (key, tensor) in tensors.iter() {
        let sizes: Vec<String> = tensor.shape().iter().map(usize::to_string).collect();
        hash.update(format!("\n{key} {} {}\n", tensor.dtype(), sizes.join(" ")).as_bytes());
        hash.update(crate::copy::make_contiguous_aligned(Context::CPU, tensor.erased())?.view().as_bytes()?);
    }
    Ok(format!("{:016x}", hash.digest()))
}

impl Network {
    /// Builds a network from its graph as `json`, which `docs/engine.md` describes, and the host `tensors` that the
    /// graph refers to.
    pub fn from_graph(json: &str, tensors: TensorMap) -> Result<Self> {
        let graph: Graph =
            serde_json::from_str(json).map_err(|error| Error::argument("graph", "a valid graph", error))?;
        let mut network = Self { tensors, ..Self::new(graph.dtype.parse()?, graph.channels, &graph.shape)? };
        graph.input_dtype.map(|dtype| network.set_input_dtype(dtype.parse()?)).transpose()?;
        graph.any_shape.then(|| network.allow_any_shape()).transpose()?;
        graph
            .voxelizer
            .map(|voxelizer| network.set_voxelizer_with_layout(voxelizer, graph.voxel_layout))
            .transpose()?;
        graph.batch_size.map(|batch_size| network.set_fixed_batch_size(batch_size)).transpose()?;
        graph.parameters.iter().try_for_each(|name| network.declare_tensor(name, false))?;
        graph.statistics.iter().try_for_each(|name| network.declare_tensor(name, true))?;
        for (index, layer) in graph.layers.into_iter().enumerate() {
            network.add_layer(layer).map_err(|error| error.with_prefix(format!("node {}", index + 1)))?;
        }
        for (index, quantization) in graph.quantization {
            network.set_quantization(Node(index), quantization)?;
        }
        for GraphOutput { name, node, form, views } in graph.outputs {
            network.add_output_with_views(&name, node, form, &views)?;
        }
        network.require_outputs().map(|()| network)
    }

    /// The arguments from which [`Network::from_graph`] rebuilds this network.
    pub fn to_graph(&self) -> Result<(String, TensorMap)> {
        let json =
            serde_json::to_string(&self.graph).map_err(|error| Error::argument("graph", "a valid graph", error))?;
        Ok((json, self.tensors.clone()))
    }

    fn get_required_version(&self) -> u32 {
        let is_converted =
            |output: &GraphOutput| !(output.form == Form::Sparse || output.form.is_dense()) || !output.views.is_empty();
        let Graph { input_dtype, any_shape, voxel_layout, batch_size, outputs, quantization, .. } = &self.graph;
        let has_frame_settings =
            input_dtype.is_some() || *any_shape || *voxel_layout != Default::default() || batch_size.is_some();
        let is_trainable = !(self.graph.parameters.is_empty() && self.graph.statistics.is_empty());
        let has_layer_settings = is_trainable || !quantization.is_empty();
        if has_frame_settings || has_layer_settings || outputs.iter().any(is_converted) { 2 } else { 1 }
    }

    /// Writes a model file, which replaces `path` atomically.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        self.require_outputs()?;
        let (graph, mut tensors) = self.to_graph()?;
        let (version, checksum) = (self.get_required_version().to_string(), compute_checksum(&graph, &tensors)?);
        let entries = [("format", FORMAT.into()), ("version", version), ("checksum", checksum), ("graph", graph)];
        tensors.metadata = entries.map(|(key, text)| (key.into(), text)).into();
        tensors.save(Context::CPU, path)
    }

    /// Reads a model file. Returns [`Error::File`] if it is corrupt, inconsistent or from a newer release.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        Self::decode(TensorMap::load(Context::CPU, &path)?).map_err(|error| Error::file(path.as_ref(), error))
    }

    fn decode(mut tensors: TensorMap) -> Result<Self> {
        let metadata = std::mem::take(&mut tensors.metadata);
        let [format, version, stored_checksum, graph] =
            ["format", "version", "checksum", "graph"].map(|key| metadata.get(key).map_or("", String::as_str));
        require!(format == FORMAT, "file", "a model that sparsevox saved", "a safetensors file without its graph");
        let is_supported = version.parse().is_ok_and(|version| (1..=FORMAT_VERSION).contains(&version));
        require!(
            is_supported,
            "version",
            "at most {FORMAT_VERSION}",
            "{version:?}: upgrade sparsevox to read this file"
        );
        let actual = compute_checksum(graph, &tensors)?;
        require!(actual == stored_checksum, "checksum", "{stored_checksum:?}", "{actual:?}: the file is corrupt");
        Self::from_graph(graph, tensors)
    }
}
