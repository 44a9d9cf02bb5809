//! Wrappers of the CUDA driver, and the kernel compiler.

pub(crate) mod device;
pub(crate) mod driver;
mod dry_run;
mod emulation;
mod event;
mod fence;
mod function;
mod graph;
pub(crate) mod graph_builder;
pub(crate) mod jit;
mod launch_target;
pub(crate) mod memory_pool;
pub(crate) mod stream;
#[cfg(target_os = "linux")]
mod stub_library;

pub use device::{Properties, device_count, driver_version};
pub(crate) use dry_run::KernelCollector;
pub(crate) use event::Event;
pub use fence::Fence;
pub(crate) use function::RawFunction;
pub(crate) use graph::Graph;
#[cfg(test)]
pub(crate) use jit::compile_tests::{TEST_ARCHITECTURES, assert_compiles, assert_configurations_fit};
pub(crate) use jit::{architecture::Architecture, cache::KernelCache, constants, kernel::KernelKey};
pub use jit::{
    cache::cache_folder,
    nvrtc::{add_nvrtc_folder, nvrtc_version},
};
pub(crate) use launch_target::LaunchTarget;
pub use stream::Stream;
