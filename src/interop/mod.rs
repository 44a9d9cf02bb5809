//! Conversions between tensors and the types and file formats of other libraries.

pub mod dlpack;
mod ndarray;
mod tensor_map;
#[cfg(feature = "torch")]
pub mod torch;

pub use tensor_map::TensorMap;
