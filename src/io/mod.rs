//! Point-cloud files, images and ONNX files.

mod onnx;
mod picture;
mod read;

pub use onnx::{OnnxOptions, PointwiseLayout};
pub use picture::Picture;
pub use read::{PointCloud, read_points, write_npy};
