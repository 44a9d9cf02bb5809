//! The PyTorch binding. Each module depends only on those after it: `compiled`, `eager`, `bypass`, `fence`,
//! `operators`, `parts`, `context`, `tf32`, `abi`.

mod abi;
#[cfg(feature = "python")]
mod bypass;
#[cfg(feature = "python")]
pub mod compiled;
pub mod context;
#[cfg(feature = "python")]
pub mod eager;
#[cfg(feature = "python")]
mod fence;
pub mod operators;
pub mod parts;
pub mod tf32;

pub use abi::tensor::TorchTensor;
