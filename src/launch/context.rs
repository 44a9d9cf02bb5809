//! The execution context of an op.

use super::GpuContext;
use crate::{
    base::{DType, Device, Result, require},
    cpu::{Allocator, CpuContext, Rayon},
    tensor::{Access, Allocation, Tensor},
};

/// The first argument of every op: [`Context::CPU`], or `(&gpu).into()` for any [`GpuContext`].
#[derive(Clone, Copy)]
pub enum Context<'a> {
    /// Runs the op on the CPU.
    Cpu(&'a dyn CpuContext),
    /// Enqueues the op on a GPU stream.
    Gpu(&'a dyn GpuContext),
}

impl Context<'_> {
    /// The current rayon pool.
    pub const CPU: Context<'static> = Context::Cpu(&Rayon);

    /// The device that arguments must be on, and results will be on.
    pub fn device(self) -> Device {
        match self {
            Self::Cpu(_) => Device::Cpu,
            Self::Gpu(gpu) => Device::Cuda(gpu.device()),
        }
    }

    /// Blocks until all enqueued work has completed.
    pub fn synchronize(self) -> Result<()> {
        match self {
            Self::Cpu(_) => Ok(()),
            Self::Gpu(gpu) => gpu.stream()?.synchronize(),
        }
    }

    /// Allocates an [uninitialized](Tensor::allocate_uninit) result or scratch tensor. On a GPU it is recorded as
    /// written by the context's launch target.
    pub(crate) fn allocate_uninit(self, dtype: DType, shape: &[usize]) -> Result<Tensor> {
        let tensor = Tensor::allocate_uninit(&self, dtype, shape)?;
        if let Self::Gpu(gpu) = self {
            tensor.storage.acquire_on_target(&gpu.get_launch_target()?, Access::Write)?;
        }
        Ok(tensor)
    }
}

impl Allocator for Context<'_> {
    fn allocate(&self, dtype: DType, shape: &[usize]) -> Result<Allocation> {
        let allocation = match self {
            Self::Cpu(cpu) => cpu.allocate(dtype, shape),
            Self::Gpu(gpu) => gpu.allocate(dtype, shape),
        }?;
        let (expected, actual) = (self.device(), allocation.device);
        require!(actual == expected, "context", "an allocation on {expected}", "an allocation on {actual}");
        #[cfg(target_os = "linux")]
        if actual == Device::Cpu {
            advise_huge_pages(&allocation);
        }
        Ok(allocation)
    }

    fn threads(&self) -> &dyn CpuContext {
        match *self {
            Self::Cpu(threads) => threads,
            Self::Gpu(_) => &Rayon,
        }
    }
}

/// With 4 KiB pages, a new buffer's page faults can cost more than the op that fills it, and gathers miss the TLB.
#[cfg(target_os = "linux")]
fn advise_huge_pages(allocation: &Allocation) {
    use crate::cpu::host_cache::HUGE_PAGE_BYTES;
    let offset = allocation.base_ptr.align_offset(HUGE_PAGE_BYTES);
    let bytes = allocation.byte_count.saturating_sub(offset) / HUGE_PAGE_BYTES * HUGE_PAGE_BYTES;
    if bytes > 0 {
        // SAFETY: the range lies within the allocation, and this advice changes no contents. Failure is harmless.
        unsafe { libc::madvise(allocation.base_ptr.add(offset).cast(), bytes, libc::MADV_HUGEPAGE) };
    }
}

impl<'a, G: GpuContext> From<&'a G> for Context<'a> {
    fn from(gpu: &'a G) -> Self {
        Self::Gpu(gpu)
    }
}
