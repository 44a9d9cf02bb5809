//! Convolution on the CPU, built on a register-blocked GEMM microkernel and on one that skips zero features.

pub(super) mod depthwise;
mod forward;
pub(in crate::ops) mod microkernel;
mod tile_loop;
pub(in crate::ops) mod tile_pairs;
mod weight_gradient;
pub(in crate::ops) mod weight_packer;
mod zero_skipping;

pub(super) use forward::forward;
pub(in crate::ops) use tile_loop::fold_epilogue;
pub(super) use weight_gradient::weight_gradient;
