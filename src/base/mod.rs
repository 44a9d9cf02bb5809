//! Errors, dtypes, devices, and host utilities that need no tensor.

pub(crate) mod atomic_file;
mod device;
mod dtype;
mod error;
pub(crate) mod host_memory;

pub use device::Device;
pub use dtype::{DType, Dyn, Element};
pub use error::{Error, Result};
pub(crate) use error::{format_choices, require};
