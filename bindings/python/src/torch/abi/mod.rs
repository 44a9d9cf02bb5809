//! libtorch's binary interface: its C functions, tensor handles and boxed calling convention.

pub mod allocation;
pub mod boxing;
#[cfg(feature = "python")]
pub mod pyobject;
pub mod shim;
pub mod tensor;
