//! Allocators of device memory and pinned host memory.

use cudarc::driver::{DriverError, result, sys};

use crate::{
    base::{DType, Device, Error, Result},
    cpu::Allocator,
    runtime::{Stream, device::Gpu, memory_pool::MemoryPool},
    tensor::{Allocation, bytes_for},
};

fn map_allocation_error(error: DriverError, bytes: usize, device: Device) -> Error {
    if error.0 == sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY { Error::OutOfMemory { bytes, device } } else { error.into() }
}

/// A block from the GPU's pool, or from `cuMemAlloc` if it has no memory pools.
struct PooledBlock {
    pointer: sys::CUdeviceptr,
    stream: Stream,
}

impl Drop for PooledBlock {
    fn drop(&mut self) {
        let Ok(_guard) = self.stream.gpu.make_current() else { return };
        if self.stream.gpu.has_memory_pools {
            // SAFETY: `pointer` is from a pool, and its storage has made `stream` wait for all pending accesses.
            let _ = unsafe { result::free_async(self.pointer, self.stream.raw()) };
        } else if self.stream.synchronize().is_ok() {
            // SAFETY: `pointer` is from `cuMemAlloc`, and `stream`, which waited for all pending accesses, is idle.
            let _ = unsafe { result::free_sync(self.pointer) };
        }
    }
}

pub(super) fn allocate_from_pool(stream: Stream, bytes: usize) -> Result<Allocation> {
    if bytes == 0 {
        // SAFETY: the allocation has zero bytes, so its pointer is never dereferenced.
        return Ok(unsafe { Allocation::on_stream(std::ptr::null_mut(), 0, stream, ()) });
    }
    let device = Device::Cuda(stream.device());
    if bytes > stream.gpu.total_memory_bytes {
        return Err(Error::OutOfMemory { bytes, device });
    }
    let _guard = stream.gpu.make_current()?;
    let mut start = 0;
    let status = if stream.gpu.has_memory_pools {
        let pool = MemoryPool::get_or_create(stream.gpu)?;
        // SAFETY: the pool and stream handles are valid, and `start` is valid for writes.
        unsafe { sys::cuMemAllocFromPoolAsync(&mut start, bytes, pool.0, stream.raw()) }
    } else {
        // SAFETY: `start` is valid for writes.
        unsafe { sys::cuMemAlloc_v2(&mut start, bytes) }
    };
    status.result().map_err(|error| map_allocation_error(error, bytes, device))?;
    // SAFETY: the block is newly allocated, and `PooledBlock` frees it in stream order on `stream`.
    Ok(unsafe {
        Allocation::on_stream(start as *mut u8, bytes, stream.clone(), PooledBlock { pointer: start, stream })
    })
}

/// Allocates by `cuMemAlloc`, outside the pool, so that a large, long-lived block is released as soon as it is dropped.
pub(crate) struct UnpooledAllocator(&'static Gpu);

impl UnpooledAllocator {
    pub fn for_stream(stream: &Stream) -> Self {
        Self(stream.gpu)
    }
}

struct UnpooledBlock {
    pointer: sys::CUdeviceptr,
    gpu: &'static Gpu,
}

impl Drop for UnpooledBlock {
    fn drop(&mut self) {
        if let Ok(_guard) = self.gpu.make_current() {
            // SAFETY: `pointer` is from `malloc_sync`, and its storage has synchronized with every stream that used it.
            let _ = unsafe { result::free_sync(self.pointer) };
        }
    }
}

impl Allocator for UnpooledAllocator {
    fn allocate(&self, dtype: DType, shape: &[usize]) -> Result<Allocation> {
        let (bytes, device, _guard) = (bytes_for(dtype, shape)?, Device::Cuda(self.0.ordinal), self.0.make_current()?);
        // SAFETY: the memory is not read before it is written.
        let start =
            unsafe { result::malloc_sync(bytes.max(1)) }.map_err(|error| map_allocation_error(error, bytes, device))?;
        // SAFETY: the block is newly allocated, and only `UnpooledBlock` frees it.
        Ok(unsafe { Allocation::new(start as *mut u8, bytes, device, UnpooledBlock { pointer: start, gpu: self.0 }) })
    }
}

/// Page-locked host memory, which allows asynchronous copies to and from any GPU.
#[derive(Clone, Copy)]
pub struct Pinned(pub(crate) &'static Gpu);

impl Pinned {
    /// Creates an allocator that calls the driver in the primary context of `device`.
    pub fn new(device: usize) -> Result<Self> {
        Gpu::get(device).map(Self)
    }
}

struct PinnedBlock {
    address: usize,
    gpu: &'static Gpu,
}

impl Drop for PinnedBlock {
    fn drop(&mut self) {
        if let Ok(_guard) = self.gpu.make_current() {
            // SAFETY: `address` is from `malloc_host`, and its storage has synchronized with every stream that used it.
            let _ = unsafe { result::free_host(self.address as *mut _) };
        }
    }
}

impl Allocator for Pinned {
    fn allocate(&self, dtype: DType, shape: &[usize]) -> Result<Allocation> {
        let bytes = bytes_for(dtype, shape)?;
        let _guard = self.0.make_current()?;
        let flags = sys::CU_MEMHOSTALLOC_PORTABLE | sys::CU_MEMHOSTALLOC_DEVICEMAP;
        // SAFETY: the memory is not read before it is written.
        let start = unsafe { result::malloc_host(bytes.max(1), flags) }
            .map_err(|error| map_allocation_error(error, bytes, Device::Cpu))?;
        // SAFETY: the block is newly allocated, and only `PinnedBlock` frees it.
        let mut allocation = unsafe {
            Allocation::new(start.cast(), bytes, Device::Cpu, PinnedBlock { address: start as usize, gpu: self.0 })
        };
        allocation.pinned = true;
        Ok(allocation)
    }
}
