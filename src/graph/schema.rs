//! The serialized graph of a model file. Field and variant names are part of the file format.

use std::{collections::BTreeMap, str::FromStr};

use serde::{
    Deserialize, Serialize,
    de::value::{self, StrDeserializer},
};

use crate::{
    base::{DType, Error},
    map::Geometry,
    ops::{
        Activation, BinaryOp, ChannelNorm, ChannelReduce, Decoder, Padding2d, Pool2d, Precision, Reduce, Resize2d,
        UnaryOp, Window2d,
    },
};

/// The result of a layer: a `[rows, channels]` matrix of one dtype. Its [kind](NodeKind) says what a row is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Node(pub(crate) usize);

/// What the rows of a node are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum NodeKind {
    /// The sites of a sparse tensor.
    Site,
    /// Points, or any other rows that have no coordinates.
    Point,
    /// The samples of the batch.
    Sample,
    /// All cells of a batch of grids, in row-major order.
    Dense,
    /// One row, which is broadcast over the rows of other operands.
    Constant,
}

/// The layout of an output.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Form {
    /// `[rows, channels]` features, with `[rows, 1 + axes]` coordinates.
    Sparse,
    /// Dense, as `[batch, channels, *shape]`.
    ChannelsFirst,
    /// Dense, as `[batch, *shape, channels]`.
    ChannelsLast,
    /// `[rows, channels]` features, without coordinates.
    Features,
    /// `[rows]`: features of one channel, without coordinates.
    Vector,
}

impl Form {
    /// Whether the output has a value for every cell of the grid, rather than a row for each site.
    pub fn is_dense(self) -> bool {
        matches!(self, Self::ChannelsFirst | Self::ChannelsLast)
    }
}

impl FromStr for Form {
    type Err = Error;

    /// Parses the name that a model file uses, such as `channels_first`.
    fn from_str(name: &str) -> Result<Self, Error> {
        Self::deserialize(StrDeserializer::<value::Error>::new(name))
            .map_err(|error| Error::argument("form", "the name of a form", error))
    }
}

/// A change to the shape or the element order of a dense output.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum View {
    /// Keeps the row-major element order. The size -1 is inferred, and marks the axis that scales with the batch size.
    Reshape(Vec<i64>),
    /// Axis `i` of the result is axis `axes[i]` of the operand.
    Permute(Vec<usize>),
}

/// The voxelization of a network's input points. A voxel's features are the mean of its points, as computed by
/// [`voxelize`](crate::points::voxelize).
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Voxelizer {
    /// The size of a voxel, x first.
    pub voxel_size: Vec<f64>,
    /// All minima and then all maxima, x first.
    pub range: Vec<f64>,
    /// The maximum number of points in a voxel. Those with the lowest row indices are kept.
    pub max_points: Option<usize>,
    /// The maximum number of voxels. They are kept in the order of their first points.
    pub max_voxels: Option<usize>,
}

/// How a network reads the result of its [`Voxelizer`]. The default is a mean for each voxel, with x last.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct VoxelLayout {
    /// Whether coordinates and the network's shape are in the order x, y, z, and not z, y, x.
    pub is_x_first: bool,
    /// Whether a voxel's features are its `max_points` points, padded with zeros, in place of their mean.
    pub is_padded: bool,
}

/// A result of the [`Voxelizer`] that is an input of a network.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum VoxelField {
    /// For each voxel, the number of points that it kept.
    PointCount,
    /// For each point, the row of its voxel, or -1 if it was dropped.
    PointVoxel,
    /// The points.
    Points,
}

/// An input of a network other than its frame.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct InputInfo {
    /// A name that no other input has.
    pub name: String,
    /// `Site` has a row for each row of the frame. All `Point` inputs have one row count of their own.
    pub kind: NodeKind,
    /// The channel count.
    pub channels: usize,
    /// The dtype that its tensors must have.
    #[serde(with = "as_string")]
    pub dtype: DType,
    /// The spatial shape of a `Dense` input, whose tensors are `[batch, *shape, channels]`. Otherwise empty.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub shape: Vec<usize>,
    /// What the voxelizer supplies for it in a frame of points.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub voxel_field: Option<VoxelField>,
}

/// How a convolution or a linear layer computes in 8 bits. A range is the magnitude that maps to
/// [`Precision::max_value`]. Larger magnitudes saturate.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Quantization {
    /// The type of the layer's input and weight.
    pub precision: Precision,
    /// The range of the layer's input.
    pub input_range: f32,
    /// The range of each output channel's weights. The default is their maximum magnitude.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub weight_ranges: Option<Vec<f32>>,
}

/// Serializes a value through `Display` and `FromStr`. JSON has no numbers for infinities and NaN.
mod as_string {
    use std::{fmt::Display, str::FromStr};

    use serde::{Deserialize, Deserializer, Serializer, de::Error};

    pub fn serialize<S: Serializer>(value: &impl Display, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(value)
    }

    pub fn deserialize<'de, D: Deserializer<'de>, T: FromStr<Err: Display>>(deserializer: D) -> Result<T, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(D::Error::custom)
    }
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

fn default_groups() -> usize {
    1
}

/// Each `String` is a key in the network's tensors.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "op", rename_all = "snake_case", deny_unknown_fields)]
pub(crate) enum Layer {
    Conv {
        input: Node,
        geometry: Geometry,
        #[serde(default = "default_groups")]
        groups: usize,
        weight: String,
        bias: Option<String>,
    },
    InverseConv {
        input: Node,
        #[serde(default = "default_groups")]
        groups: usize,
        weight: String,
        bias: Option<String>,
    },
    Pool {
        input: Node,
        geometry: Geometry,
        reduce: Reduce,
    },
    FirstMaxPool {
        input: Node,
        geometry: Geometry,
    },
    Linear {
        input: Node,
        weight: String,
        bias: Option<String>,
    },
    Norm {
        input: Node,
        mean: Option<String>,
        variance: Option<String>,
        epsilon: f64,
        scale: Option<String>,
        shift: Option<String>,
    },
    BatchNorm {
        input: Node,
        mean: Option<String>,
        variance: Option<String>,
        epsilon: f64,
        scale: Option<String>,
        shift: Option<String>,
        momentum: Option<f64>,
        batch_count: Option<String>,
    },
    Dropout {
        input: Node,
        probability: f64,
    },
    Detach {
        input: Node,
    },
    Relu {
        input: Node,
    },
    LeakyRelu {
        input: Node,
        slope: f64,
    },
    Sigmoid {
        input: Node,
    },
    Gelu {
        input: Node,
    },
    GeluTanh {
        input: Node,
    },
    Silu {
        input: Node,
    },
    Tanh {
        input: Node,
    },
    Elu {
        input: Node,
        alpha: f64,
    },
    Mish {
        input: Node,
    },
    Hardswish {
        input: Node,
    },
    Hardsigmoid {
        input: Node,
    },
    Softplus {
        input: Node,
    },
    Add {
        inputs: [Node; 2],
    },
    Concat {
        inputs: Vec<Node>,
    },
    Multiply {
        inputs: [Node; 2],
    },
    Slice {
        input: Node,
        start: usize,
        end: usize,
    },
    Above {
        input: Node,
        threshold: f64,
    },
    /// The features, and then the mask.
    Prune {
        inputs: [Node; 2],
    },
    Merge {
        input: Node,
        reduce: Reduce,
        #[serde(default)]
        others: Vec<Node>,
    },
    Resample {
        input: Node,
        onto: Node,
    },
    ConvOnto {
        input: Node,
        onto: Node,
        geometry: Geometry,
        #[serde(default = "default_groups")]
        groups: usize,
        weight: String,
        bias: Option<String>,
    },
    Input(InputInfo),
    /// `values` is `[*shape, channels]`.
    Constant {
        values: String,
        #[serde(with = "as_string")]
        dtype: DType,
    },
    Scalar {
        #[serde(with = "as_string")]
        value: f64,
        #[serde(with = "as_string")]
        dtype: DType,
    },
    Cast {
        input: Node,
        #[serde(with = "as_string")]
        dtype: DType,
    },
    Unary {
        input: Node,
        function: UnaryOp,
    },
    Binary {
        inputs: [Node; 2],
        function: BinaryOp,
    },
    /// The condition, and then the values where it is true and where it is false.
    Select {
        inputs: [Node; 3],
    },
    SelectChannels {
        input: Node,
        indices: Vec<usize>,
    },
    ReduceChannels {
        input: Node,
        reduce: ChannelReduce,
        size: usize,
        stride: usize,
    },
    NormalizeChannels {
        input: Node,
        norm: ChannelNorm,
        size: usize,
        stride: usize,
        epsilon: f64,
    },
    Coordinates {
        of: Node,
    },
    RowIndices {
        of: Node,
    },
    PoolSamples {
        input: Node,
        reduce: Reduce,
    },
    BroadcastSamples {
        input: Node,
        onto: Node,
    },
    /// The values, and then the row indices.
    GatherRows {
        inputs: [Node; 2],
    },
    /// The values, and then the row indices.
    ScatterRows {
        inputs: [Node; 2],
        onto: Node,
        reduce: Reduce,
    },
    StackRows {
        inputs: Vec<Node>,
    },
    /// The features, and then the coordinates.
    AssignCoordinates {
        inputs: [Node; 2],
        shape: Vec<usize>,
    },
    ToDense {
        input: Node,
        folded_axis: Option<usize>,
    },
    Conv2d {
        input: Node,
        window: Window2d,
        groups: usize,
        weight: String,
        bias: Option<String>,
    },
    Pool2d {
        input: Node,
        settings: Pool2d,
    },
    Pad2d {
        input: Node,
        settings: Padding2d,
    },
    Resize2d {
        input: Node,
        settings: Resize2d,
    },
    DecodeBoxes {
        inputs: Vec<Node>,
        decoder: Decoder,
    },
}

/// Connects each [`Activation`] to the [`Layer`] of the same name, whose fields are `input` and its parameter.
macro_rules! define_activation_layers {
    ($($variant:ident $(($parameter:ident))?),+) => {
        /// A pattern that matches every activation layer, and matches its input with `$input`.
        macro_rules! activation_layer {
            ($input:pat) => { $(Layer::$variant { input: $input, .. })|+ };
        }
        pub(crate) use activation_layer;

        impl Activation {
            /// Returns the variant that is named `name`, such as `LeakyRelu`, with `arguments` as its fields. The
            /// identity has no name.
            pub fn from_name(name: &str, arguments: &[f64]) -> Result<Self, Error> {
                match (name, arguments) {
                    $((stringify!($variant), &[$($parameter)?]) => Ok(Self::$variant $(($parameter))?),)+
                    _ => {
                        let expected = concat!("one of ", stringify!($($variant $(($parameter))?),+));
                        Err(Error::argument("activation", expected, format!("{name} with {arguments:?}")))
                    }
                }
            }
        }

        impl Layer {
            /// Returns `None` for the identity, which needs no layer.
            pub fn from_activation(input: Node, activation: Activation) -> Option<Self> {
                match activation {
                    Activation::None => None,
                    $(Activation::$variant $(($parameter))? => Some(Self::$variant { input, $($parameter)? }),)+
                }
            }

            /// Returns the identity for a layer that is not an activation.
            pub fn activation(&self) -> Activation {
                match *self {
                    $(Self::$variant { $($parameter,)? .. } => Activation::$variant $(($parameter))?,)+
                    _ => Activation::None,
                }
            }
        }
    };
}

define_activation_layers!(
    Relu,
    LeakyRelu(slope),
    Sigmoid,
    Gelu,
    GeluTanh,
    Silu,
    Tanh,
    Elu(alpha),
    Mish,
    Hardswish,
    Hardsigmoid,
    Softplus
);

impl Layer {
    /// The nodes whose features it reads.
    pub fn inputs(&self) -> &[Node] {
        match self {
            Self::Conv { input, .. }
            | Self::InverseConv { input, .. }
            | Self::Pool { input, .. }
            | Self::FirstMaxPool { input, .. }
            | Self::Linear { input, .. }
            | Self::Norm { input, .. }
            | Self::BatchNorm { input, .. }
            | Self::Dropout { input, .. }
            | Self::Detach { input }
            | activation_layer!(input)
            | Self::Slice { input, .. }
            | Self::Above { input, .. }
            | Self::Merge { input, .. }
            | Self::Resample { input, .. }
            | Self::ConvOnto { input, .. }
            | Self::Cast { input, .. }
            | Self::Unary { input, .. }
            | Self::SelectChannels { input, .. }
            | Self::ReduceChannels { input, .. }
            | Self::NormalizeChannels { input, .. }
            | Self::PoolSamples { input, .. }
            | Self::BroadcastSamples { input, .. }
            | Self::ToDense { input, .. }
            | Self::Conv2d { input, .. }
            | Self::Pool2d { input, .. }
            | Self::Pad2d { input, .. }
            | Self::Resize2d { input, .. } => std::slice::from_ref(input),
            Self::Add { inputs }
            | Self::Multiply { inputs }
            | Self::Prune { inputs }
            | Self::Binary { inputs, .. }
            | Self::GatherRows { inputs }
            | Self::ScatterRows { inputs, .. }
            | Self::AssignCoordinates { inputs, .. } => inputs,
            Self::Select { inputs } => inputs,
            Self::Concat { inputs } | Self::StackRows { inputs } | Self::DecodeBoxes { inputs, .. } => inputs,
            Self::Input(_)
            | Self::Constant { .. }
            | Self::Scalar { .. }
            | Self::Coordinates { .. }
            | Self::RowIndices { .. } => &[],
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct GraphOutput {
    pub name: String,
    pub node: Node,
    pub form: Form,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub views: Vec<View>,
}

/// Node 0 is the input, and layer `i` produces node `i + 1`.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Graph {
    pub dtype: String,
    pub channels: usize,
    pub shape: Vec<usize>,
    /// The dtype of node 0, if it differs from `dtype`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub input_dtype: Option<String>,
    /// Whether a frame may have a shape other than `shape`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub any_shape: bool,
    pub voxelizer: Option<Voxelizer>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub voxel_layout: VoxelLayout,
    /// The only batch size for which the layers and the outputs are valid, if there is such a restriction.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub batch_size: Option<usize>,
    /// The keys of the tensors that training differentiates.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub parameters: Vec<String>,
    /// The keys of the tensors that batch norms update.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub statistics: Vec<String>,
    pub layers: Vec<Layer>,
    pub outputs: Vec<GraphOutput>,
    /// The layers that compute in 8 bits, by the index of their node.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub quantization: BTreeMap<usize, Quantization>,
}
