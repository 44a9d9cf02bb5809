//! Networks as graphs of typed nodes: the builder, shape inference, fusion and the file schema. It needs no device.

mod builder;
mod dense_layers;
mod fusion;
mod index_layers;
mod inputs;
mod model_file;
mod output;
mod quantization;
mod row_layers;
mod schema;
mod shape_inference;
mod site_sets;
mod training_layers;
mod union_layers;

pub use builder::{MAX_LAYERS, Network, Norm};
pub(crate) use fusion::{
    BatchNormOp, ConvKind, ConvOp, Fusion, MapKey, NormNodes, Op, Program, Source, Step, TrainingOp, TrainingSettings,
};
pub use model_file::FORMAT_VERSION;
pub use output::OutputInfo;
pub use schema::{Form, InputInfo, Node, NodeKind, Quantization, View, VoxelField, VoxelLayout, Voxelizer};
use schema::{Graph, GraphOutput, Layer, activation_layer};
pub(crate) use shape_inference::NodeType;
use site_sets::SiteSet;
pub(crate) use site_sets::SiteSetSource;
pub use training_layers::BatchNorm;
