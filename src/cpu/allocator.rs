//! The allocator interface, and the default host allocator.

use std::alloc;

use super::{CpuContext, Rayon, simd::CACHE_LINE_BYTES};
use crate::{
    base::{DType, Device, Error, Result, require},
    tensor::{Allocation, Layout, RawTensor, Tensor, bytes_for},
};

/// A source of memory for tensors.
pub trait Allocator: Sync {
    /// Allocates memory for a contiguous tensor, aligned to 16 bytes. It need not be initialized.
    fn allocate(&self, dtype: DType, shape: &[usize]) -> Result<Allocation>;

    /// The threads that zero this allocator's host memory.
    fn threads(&self) -> &dyn CpuContext {
        &Rayon
    }
}

/// Host memory from the global allocator. [`HostPool`](super::HostPool) also reuses large blocks.
#[derive(Clone, Copy, Debug, Default)]
pub struct Host;

struct HostBlock {
    pointer: *mut u8,
    layout: alloc::Layout,
}

// SAFETY: the block is global-allocator memory, which any thread may free.
unsafe impl Send for HostBlock {}
// SAFETY: a shared reference provides no access to the memory.
unsafe impl Sync for HostBlock {}

impl Drop for HostBlock {
    fn drop(&mut self) {
        // SAFETY: `self.pointer` was returned by `alloc` for `self.layout`.
        unsafe { alloc::dealloc(self.pointer, self.layout) }
    }
}

impl Allocator for Host {
    fn allocate(&self, dtype: DType, shape: &[usize]) -> Result<Allocation> {
        let bytes = bytes_for(dtype, shape)?;
        let out_of_memory = || Error::OutOfMemory { bytes, device: Device::Cpu };
        let layout = alloc::Layout::from_size_align(bytes.max(1), CACHE_LINE_BYTES).map_err(|_| out_of_memory())?;
        // SAFETY: `layout` has a nonzero size.
        let start = unsafe { alloc::alloc(layout) };
        if start.is_null() {
            return Err(out_of_memory());
        }
        // SAFETY: the block is newly allocated, and only `HostBlock` frees it.
        Ok(unsafe { Allocation::new(start, bytes, Device::Cpu, HostBlock { pointer: start, layout }) })
    }
}

impl Tensor {
    /// Allocates a contiguous, uninitialized tensor. The crate writes every element before it forms a reference to them
    /// or returns the tensor: by a kernel, a copy, [`Tensor::as_uninit_slice`] or [`Tensor::as_uninit_bytes`].
    pub(crate) fn allocate_uninit(
        allocator: &(impl Allocator + ?Sized),
        dtype: DType,
        shape: &[usize],
    ) -> Result<Self> {
        let layout = Layout::contiguous(shape)?;
        let allocation = allocator.allocate(dtype, shape)?;
        let (start, actual_bytes, bytes) = (allocation.base_ptr, allocation.byte_count, layout.len() * dtype.size());
        let is_valid = bytes == 0 || (actual_bytes >= bytes && start.addr().is_multiple_of(16));
        require!(is_valid, "allocator", "{bytes} bytes aligned to 16", "{actual_bytes} bytes at {start:p}");
        let raw = RawTensor { data_ptr: start, dtype, layout, device: allocation.device };
        Ok(Self::from_raw_tensor(raw, allocation, true))
    }
}
