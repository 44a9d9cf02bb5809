//! Compiles the Rust blocks of the manual as doctests. `tests/python/test_docs.py` checks that no page is missing.

#[doc = include_str!("../README.md")]
mod readme {}

#[cfg(feature = "torch")]
#[doc = include_str!("../docs/interop.md")]
mod interop {}

#[doc = include_str!("../docs/points.md")]
mod points {}

#[doc = include_str!("../docs/quantization.md")]
mod quantization {}

#[doc = include_str!("../docs/tensors.md")]
mod tensors {}

#[doc = include_str!("../docs/training.md")]
mod training {}
