//! A host allocator that reuses large blocks.

#[cfg(target_os = "linux")]
use super::host_cache::BlockCache;
use super::{Allocator, CpuContext, Host, Rayon};
use crate::{
    base::{DType, Result},
    tensor::Allocation,
};

/// Host memory whose large blocks are cached when they are freed, for programs that run ops in a loop.
///
/// `malloc` returns large blocks to the system, which zeroes new pages for the next call. That can take longer than
/// the op. On Linux a pool caches freed blocks of 8 MiB or more, as pages that the system may reclaim. All other
/// requests go to [`Host`]. Dropping the pool frees its cache, and tensors may outlive it.
///
/// It is also a [`CpuContext`], with the threads of [`Rayon`].
///
/// ```
/// use sparsevox::{Context, DType, HostPool, Tensor};
/// let pool = HostPool::new(512 << 20);
/// let context = Context::Cpu(&pool);
/// for _ in 0..3 {
///     Tensor::zeros(&context, DType::F32, &[1 << 22])?;
/// }
/// # Ok::<(), sparsevox::Error>(())
/// ```
#[derive(Debug)]
pub struct HostPool {
    #[cfg(target_os = "linux")]
    cache: BlockCache,
}

impl HostPool {
    /// Creates a pool that caches at most `max_cached_bytes` of freed blocks.
    #[cfg_attr(not(target_os = "linux"), expect(unused_variables))]
    pub fn new(max_cached_bytes: usize) -> Self {
        Self {
            #[cfg(target_os = "linux")]
            cache: BlockCache::new(max_cached_bytes),
        }
    }

    /// Allocates memory for a contiguous tensor. [`Allocator::allocate`] and [`CpuContext::allocate`] call it.
    pub fn allocate(&self, dtype: DType, shape: &[usize]) -> Result<Allocation> {
        #[cfg(target_os = "linux")]
        if let Some(allocation) = self.cache.allocate(crate::tensor::bytes_for(dtype, shape)?) {
            return Ok(allocation);
        }
        match Host.allocate(dtype, shape) {
            #[cfg(target_os = "linux")]
            Err(crate::base::Error::OutOfMemory { .. }) if self.cache.clear() => Host.allocate(dtype, shape),
            result => result,
        }
    }
}

impl Allocator for HostPool {
    fn allocate(&self, dtype: DType, shape: &[usize]) -> Result<Allocation> {
        self.allocate(dtype, shape)
    }
}

impl CpuContext for HostPool {
    fn threads(&self) -> usize {
        Rayon.threads()
    }

    fn run(&self, thread_count: usize, worker: &(dyn Fn() + Sync)) {
        Rayon.run(thread_count, worker);
    }

    fn allocate(&self, dtype: DType, shape: &[usize]) -> Result<Allocation> {
        self.allocate(dtype, shape)
    }
}
