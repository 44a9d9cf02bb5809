//! The harness, fixtures and reference implementations that the tests share.

#[macro_use]
pub mod harness;

pub mod assertions;
pub mod box_reference;
pub mod conv_reference;
pub mod expression_reference;
pub mod frames;
pub mod gpu;
pub mod gradients;
pub mod matrix_layouts;
pub mod network_reference;
pub mod onnx_files;
pub mod point_files;
pub mod prune_union_reference;
pub mod reduce_reference;
pub mod sites;
pub mod tensors;
pub mod voxel_reference;
