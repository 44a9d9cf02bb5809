//! Conversion to and from other libraries' tensors.

mod dlpack;
mod ndarray;
mod safetensors;
#[cfg(feature = "torch")]
mod torch;

child_trials!(
    dlpack,
    ndarray,
    safetensors,
    #[cfg(feature = "torch")]
    torch
);
