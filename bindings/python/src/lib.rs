//! `torch.ops.sparsevox`, and with the feature `python` the module `sparsevox._native`.
//!
//! The library links neither libtorch nor CUDA: it finds both in the process that loads it.

#[cfg(feature = "python")]
mod builder;
#[cfg(feature = "python")]
mod calibration;
#[cfg(feature = "python")]
mod engine;
#[cfg(feature = "python")]
mod error;
#[cfg(feature = "python")]
mod handles;
#[cfg(feature = "python")]
mod host_pool;
#[cfg(feature = "python")]
mod lattice;
#[cfg(feature = "python")]
mod model_guard;
#[cfg(feature = "python")]
mod module;
#[cfg(feature = "python")]
mod points;
mod torch;
#[cfg(feature = "python")]
mod trainer;
