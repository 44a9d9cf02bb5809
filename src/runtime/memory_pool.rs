//! The stream-ordered memory pool of each GPU.

use cudarc::driver::sys;

use super::device::Gpu;
use crate::base::Result;

/// A stream-ordered pool that retains freed memory. The device's default pool releases it at every synchronization.
pub(crate) struct MemoryPool(pub sys::CUmemoryPool);

// SAFETY: the driver accepts a pool from any thread.
unsafe impl Send for MemoryPool {}
// SAFETY: the driver accepts a pool from any thread.
unsafe impl Sync for MemoryPool {}

impl MemoryPool {
    pub fn get_or_create(gpu: &Gpu) -> Result<&Self> {
        if let Some(pool) = gpu.pool.get() {
            return Ok(pool);
        }
        let location = [sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE as i32, gpu.ordinal as i32];
        let (mut pool, mut release_threshold) = (std::ptr::null_mut(), u64::MAX);
        // SAFETY: zero is a valid value of every property. A location is a type and an ordinal, whose field names
        // differ between CUDA versions. The other pointers are to live values of the types that the driver expects.
        unsafe {
            let mut properties: sys::CUmemPoolProps = std::mem::zeroed();
            properties.allocType = sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
            properties.location = std::mem::transmute::<[i32; 2], sys::CUmemLocation>(location);
            sys::cuMemPoolCreate(&mut pool, &properties).result()?;
            let attribute = sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
            sys::cuMemPoolSetAttribute(pool, attribute, (&raw mut release_threshold).cast()).result()?;
        }
        Ok(gpu.pool.get_or_init(|| Self(pool)))
    }
}
