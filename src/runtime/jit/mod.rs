//! Run-time kernel compilation with NVRTC, and its cache.

pub(crate) mod architecture;
pub(crate) mod cache;
#[cfg(test)]
pub(crate) mod compile_tests;
pub(crate) mod constants;
#[cfg(test)]
pub(crate) mod cubin;
pub(crate) mod kernel;
pub(crate) mod nvrtc;
