//! `Network` and its builder methods, which validate each layer as it is added.

use std::ops::Range;

use super::{Graph, Layer, Node, NodeType, OutputInfo, SiteSet, SiteSetSource, Voxelizer};
use crate::{
    base::{DType, Result, require},
    interop::TensorMap,
    map::{Geometry, Grid},
    ops::{Activation, Reduce, check_channel_count},
    tensor::Tensor,
};

/// The maximum number of layers in a network, and also of outputs.
pub const MAX_LAYERS: usize = 4096;

/// A batch norm at inference: `(x - mean) * scale / sqrt(variance + epsilon) + shift`, with per-channel parameters.
/// Terms that are `None` are omitted.
#[derive(Clone, Debug, Default)]
pub struct Norm {
    /// The running mean.
    pub mean: Option<Tensor>,
    /// The running variance.
    pub variance: Option<Tensor>,
    /// Added to the variance.
    pub epsilon: f64,
    /// The weight.
    pub scale: Option<Tensor>,
    /// The bias.
    pub shift: Option<Tensor>,
}

/// A graph of layers with its weights, from which an [`Engine`](crate::Engine) is built. Clones share the
/// weights.
///
/// Weights are host tensors of any float dtype. A layer computes in the dtype of its input node. Adding a layer that is
/// incompatible with its input returns an error, and leaves the network unchanged.
#[derive(Clone, Debug)]
pub struct Network {
    pub(crate) graph: Graph,
    pub(crate) tensors: TensorMap,
    /// Indexed by node.
    pub(crate) node_types: Vec<NodeType>,
    /// Indexed by level.
    pub(crate) site_sets: Vec<SiteSet>,
    /// The index of each node that is an input, except node 0.
    pub(super) input_nodes: Vec<usize>,
    pub(super) outputs: Vec<OutputInfo>,
    pub(super) dtype: DType,
}

impl Network {
    /// Creates an empty network that computes in `dtype`. Its input has `channels` channels, on a grid of `shape`.
    pub fn new(dtype: DType, channels: usize, shape: &[usize]) -> Result<Self> {
        require!(DType::FLOATS.contains(&dtype), "dtype", "a float of 16 to 64 bits", "{dtype}");
        Grid::new(1, shape)?;
        let (layers, outputs) = Default::default();
        Ok(Self {
            graph: Graph {
                dtype: dtype.to_string(),
                channels,
                shape: shape.into(),
                input_dtype: None,
                any_shape: false,
                voxelizer: None,
                voxel_layout: Default::default(),
                batch_size: None,
                parameters: Vec::new(),
                statistics: Vec::new(),
                layers,
                outputs,
                quantization: Default::default(),
            },
            tensors: TensorMap::default(),
            node_types: vec![NodeType { level: 0, channels: check_channel_count("channels", channels)?, dtype }],
            site_sets: vec![SiteSet { shape: shape.into(), source: SiteSetSource::Input }],
            input_nodes: Vec::new(),
            outputs: Vec::new(),
            dtype,
        })
    }

    /// Makes the network accept only frames of `batch_size`. The reshapes of outputs that are added afterwards need no
    /// size of -1. Returns an error if the views of an existing output are invalid for `batch_size`.
    pub fn set_fixed_batch_size(&mut self, batch_size: usize) -> Result<()> {
        require!(batch_size != 0, "batch_size", "at least 1", "0");
        self.outputs.iter().try_for_each(|output| output.validate(Some(batch_size)))?;
        self.graph.batch_size = Some(batch_size);
        Ok(())
    }

    /// The input features.
    pub fn input(&self) -> Node {
        Node(0)
    }

    /// A submanifold, strided or transposed convolution with an `[out, *kernel, in]` weight.
    pub fn conv(&mut self, input: Node, geometry: &Geometry, weight: Tensor, bias: Option<Tensor>) -> Result<Node> {
        self.grouped_conv(input, geometry, 1, weight, bias)
    }

    /// As [`ops::grouped_conv`](crate::ops::grouped_conv), with an `[out, *kernel, in / groups]` weight.
    pub fn grouped_conv(
        &mut self,
        input: Node,
        geometry: &Geometry,
        groups: usize,
        weight: Tensor,
        bias: Option<Tensor>,
    ) -> Result<Node> {
        self.add_weighted_layer(weight, bias, |weight, bias| Layer::Conv {
            input,
            geometry: *geometry,
            groups,
            weight,
            bias,
        })
    }

    /// The inverse of the strided or transposed layer that produced the sites of `input`, which may have been pruned
    /// since. It has that layer's kernel, and its output is at that layer's input sites.
    pub fn inverse_conv(&mut self, input: Node, weight: Tensor, bias: Option<Tensor>) -> Result<Node> {
        self.grouped_inverse_conv(input, 1, weight, bias)
    }

    /// As [`Network::inverse_conv`], with an `[out, *kernel, in / groups]` weight.
    pub fn grouped_inverse_conv(
        &mut self,
        input: Node,
        groups: usize,
        weight: Tensor,
        bias: Option<Tensor>,
    ) -> Result<Node> {
        self.add_weighted_layer(weight, bias, |weight, bias| Layer::InverseConv { input, groups, weight, bias })
    }

    /// A linear layer with an `[out, in]` weight.
    pub fn linear(&mut self, input: Node, weight: Tensor, bias: Option<Tensor>) -> Result<Node> {
        self.add_weighted_layer(weight, bias, |weight, bias| Layer::Linear { input, weight, bias })
    }

    /// Pooling, as [`ops::pool`](crate::ops::pool).
    pub fn pool(&mut self, input: Node, geometry: &Geometry, reduce: Reduce) -> Result<Node> {
        self.add_layer(Layer::Pool { input, geometry: *geometry, reduce })
    }

    /// Max pooling whose gradient is that of [`ops::first_max_pool_gradient`](crate::ops::first_max_pool_gradient).
    pub fn first_max_pool(&mut self, input: Node, geometry: &Geometry) -> Result<Node> {
        self.add_layer(Layer::FirstMaxPool { input, geometry: *geometry })
    }

    /// A batch norm, or any other per-channel affine transform.
    pub fn norm(&mut self, input: Node, Norm { mean, variance, epsilon, scale, shift }: Norm) -> Result<Node> {
        let tensors = [("mean", mean), ("variance", variance), ("scale", scale), ("shift", shift)];
        self.add_layer_with_tensors(tensors, |[mean, variance, scale, shift]| Layer::Norm {
            input,
            mean,
            variance,
            epsilon,
            scale,
            shift,
        })
    }

    /// An elementwise activation.
    pub fn activation(&mut self, input: Node, activation: Activation) -> Result<Node> {
        match Layer::from_activation(input, activation) {
            Some(layer) => self.add_layer(layer),
            None => self.get_node_type(input).map(|_| input),
        }
    }

    /// The sum of two nodes that have the same sites and channels.
    pub fn add(&mut self, a: Node, b: Node) -> Result<Node> {
        self.add_layer(Layer::Add { inputs: [a, b] })
    }

    /// The channel concatenation of nodes that have the same sites.
    pub fn concat(&mut self, inputs: &[Node]) -> Result<Node> {
        self.add_layer(Layer::Concat { inputs: inputs.into() })
    }

    /// The elementwise product of two nodes that have the same sites. A single channel is broadcast.
    pub fn multiply(&mut self, a: Node, b: Node) -> Result<Node> {
        self.add_layer(Layer::Multiply { inputs: [a, b] })
    }

    /// The range `channels` of a node's channels.
    pub fn slice(&mut self, input: Node, channels: Range<usize>) -> Result<Node> {
        self.add_layer(Layer::Slice { input, start: channels.start, end: channels.end })
    }

    /// One for each value that is above `threshold`, and zero for any other, NaN included.
    pub fn above(&mut self, input: Node, threshold: f64) -> Result<Node> {
        self.add_layer(Layer::Above { input, threshold })
    }

    /// The dtype that it was created with. Layers compute in it until a node is [cast](Self::cast).
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The channel count of the input.
    pub fn channels(&self) -> usize {
        self.graph.channels
    }

    /// The spatial shape of the input's grid.
    pub fn shape(&self) -> &[usize] {
        &self.graph.shape
    }

    /// The voxelizer, if the network accepts points.
    pub fn voxelizer(&self) -> Option<&Voxelizer> {
        self.graph.voxelizer.as_ref()
    }

    /// The only batch size that it accepts, if its model's constants or output shapes depend on the batch size.
    pub fn fixed_batch_size(&self) -> Option<usize> {
        self.graph.batch_size
    }

    pub(super) fn add_weighted_layer(
        &mut self,
        weight: Tensor,
        bias: Option<Tensor>,
        make_layer: impl FnOnce(String, Option<String>) -> Layer,
    ) -> Result<Node> {
        let tensors = [("weight", Some(weight)), ("bias", bias)];
        self.add_layer_with_tensors(tensors, |[weight, bias]| make_layer(weight.unwrap_or_default(), bias))
    }

    /// Stores each of `tensors` that is present and not declared, and adds the layer that `make_layer` builds from
    /// their keys.
    pub(super) fn add_layer_with_tensors<const N: usize>(
        &mut self,
        tensors: [(&str, Option<Tensor>); N],
        make_layer: impl FnOnce([Option<String>; N]) -> Layer,
    ) -> Result<Node> {
        tensors
            .iter()
            .flat_map(|(_, tensor)| tensor)
            .try_for_each(|tensor| self.find_declared_name(tensor).map(drop))?;
        let mut new_keys = Vec::new();
        let keys = tensors.map(|(role, tensor)| {
            let (tensor, mut key) = (tensor?, format!("{}.{role}", self.node_types.len()));
            if let Ok(Some(name)) = self.find_declared_name(&tensor) {
                return Some(name);
            }
            // A loaded network may already contain this key.
            while self.tensors.iter().any(|(existing_key, _)| existing_key == key) {
                key.push('_');
            }
            self.tensors.insert(&key, tensor);
            new_keys.push(key.clone());
            Some(key)
        });
        self.add_layer(make_layer(keys)).inspect_err(|_| new_keys.iter().for_each(|key| drop(self.tensors.remove(key))))
    }
}
