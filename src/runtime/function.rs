//! Kernels that are loaded on a GPU.

use std::{ptr::null_mut, sync::PoisonError};

use cudarc::driver::sys::{self, CUfunction_attribute::*};

use super::{
    Architecture, KernelCache, KernelKey,
    device::Gpu,
    emulation::get_padded_shared_bytes,
    jit::{architecture::CompileTarget, kernel::EARLY_LAUNCH},
};
use crate::base::{Result, require};

/// A loaded kernel, with the block size and the dynamic shared memory of its launches.
#[derive(Clone, Copy)]
pub(crate) struct RawFunction {
    pub handle: sys::CUfunction,
    pub block_size: u32,
    pub shared_bytes: u32,
    /// The number of blocks that the whole GPU can run concurrently.
    pub resident_block_count: usize,
    /// Whether it follows the rules of `cuda/ptx/grid_dependency.cuh`.
    pub allows_early_launch: bool,
}

// SAFETY: the driver accepts a function from any thread, and modules are never unloaded.
unsafe impl Send for RawFunction {}
// SAFETY: the driver accepts a function from any thread, and the other fields are immutable integers.
unsafe impl Sync for RawFunction {}

impl RawFunction {
    /// Replaces a kernel that is not loaded, in a dry run or a launch with an empty grid.
    pub const PLACEHOLDER: Self = Self {
        handle: null_mut(),
        block_size: 256,
        shared_bytes: 0,
        resident_block_count: 1,
        allows_early_launch: false,
    };

    fn load(gpu: &Gpu, kernel: &KernelKey) -> Result<Self> {
        let cubin = KernelCache::from_env().get_or_compile(kernel, gpu.compile_target)?;
        let _guard = gpu.make_current()?;
        let (mut module, mut handle) = (null_mut(), null_mut());
        // SAFETY: `cubin` is NVRTC's output, verified by its checksum, and the other pointers are to local values.
        unsafe {
            sys::cuModuleLoadData(&mut module, cubin.as_ptr().cast()).result()?;
            sys::cuModuleGetFunction(&mut handle, module, kernel.entry_point().as_ptr()).result()?;
        }
        let get_attribute = |attribute| {
            let mut value = 0;
            // SAFETY: `handle` is loaded, and `value` is valid for writes.
            unsafe { sys::cuFuncGetAttribute(&mut value, attribute, handle) }.result().map(|()| value as usize)
        };
        let block_size = get_attribute(CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK)?;
        // Returns the number of blocks that an SM then runs concurrently.
        let set_shared_bytes = |byte_count: usize| -> Result<usize> {
            let mut block_count = 0;
            // SAFETY: `handle` is loaded, and `block_count` is valid for writes.
            unsafe {
                sys::cuFuncSetAttribute(handle, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, byte_count as i32)
                    .result()?;
                sys::cuOccupancyMaxActiveBlocksPerMultiprocessor(
                    &mut block_count,
                    handle,
                    block_size as i32,
                    byte_count,
                )
                .result()?;
            }
            Ok(block_count as usize)
        };
        let mut shared_bytes = kernel.shared_bytes();
        let mut blocks_per_sm = set_shared_bytes(shared_bytes)?;

        // Unused shared memory limits the occupancy to that of an emulated architecture.
        let CompileTarget { device_arch, architecture } = gpu.compile_target;
        if device_arch != gpu.properties.arch {
            let static_bytes = get_attribute(CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES)?;
            let (register_count, total_bytes) =
                (get_attribute(CU_FUNC_ATTRIBUTE_NUM_REGS)?, static_bytes + shared_bytes);
            let (arch, max_bytes) = (architecture.compute_capability, architecture.shared_bytes_per_block);
            require!(
                total_bytes <= max_bytes,
                "{kernel}",
                "at most {max_bytes} bytes of shared memory on sm_{arch}",
                "{total_bytes}"
            );
            let emulated_count = architecture.count_resident_blocks(block_size, register_count, total_bytes).max(1);
            if emulated_count < blocks_per_sm {
                let device = Architecture::get_or_default(device_arch);
                shared_bytes = shared_bytes.max(get_padded_shared_bytes(device, emulated_count, static_bytes));
                blocks_per_sm = set_shared_bytes(shared_bytes)?.min(emulated_count);
            }
        }
        let resident_block_count = blocks_per_sm.max(1) * gpu.properties.processors;
        let allows_early_launch = architecture.has_dependent_launch && kernel.get_constant(EARLY_LAUNCH).is_some();
        Ok(Self {
            handle,
            block_size: block_size as u32,
            shared_bytes: shared_bytes as u32,
            resident_block_count,
            allows_early_launch,
        })
    }
}

impl Gpu {
    pub fn get_loaded_function(&self, kernel: &KernelKey) -> Option<RawFunction> {
        self.functions.read().unwrap_or_else(PoisonError::into_inner).get(kernel).copied()
    }

    /// Compiles `kernel` or reads it from the disk cache, and loads it for the lifetime of the process.
    pub fn load_function(&self, kernel: &KernelKey) -> Result<RawFunction> {
        let function = RawFunction::load(self, kernel)?;
        Ok(*self.functions.write().unwrap_or_else(PoisonError::into_inner).entry(kernel.clone()).or_insert(function))
    }
}
