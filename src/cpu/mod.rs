//! The CPU backend: its context, allocators, thread pool and SIMD dispatch.

mod allocator;
mod context;
#[cfg(target_os = "linux")]
pub(crate) mod host_cache;
mod host_pool;
pub(crate) mod simd;
mod thread_pool;

pub use allocator::{Allocator, Host};
pub use context::{CpuContext, Rayon};
pub use host_pool::HostPool;
pub use thread_pool::run_in_thread_pool;
