//! Contexts, kernel launches and GPU allocators.

mod allocators;
mod arguments;
mod backend;
mod context;
mod fast_divmod;
mod gpu_context;
pub(crate) mod kernel;
mod launch_context;
mod readback;
mod row_count;
mod scan;
#[cfg(test)]
pub(crate) mod signature_tests;
mod sort;

pub use allocators::Pinned;
pub(crate) use allocators::UnpooledAllocator;
pub(crate) use arguments::{ArgumentTracker, AsKernelArg, DevicePtr, KernelArg};
pub use backend::Backend;
pub use context::Context;
pub(crate) use fast_divmod::FastDivmod;
pub(crate) use gpu_context::PrezeroedTensor;
pub use gpu_context::{GpuContext, OwnedGpu};
pub(crate) use kernel::{Function, KernelParams, KernelSpec, LaunchConfig, define_kernel, define_parameters};
pub(crate) use launch_context::LaunchContext;
pub(crate) use readback::ReadbackBuffer;
pub(crate) use row_count::{DeviceRowCount, RowCount};
pub(crate) use scan::ScanGrid;
pub(crate) use sort::{load_sort_kernels, sort_by_key};
