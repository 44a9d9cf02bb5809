//! Driver queries, and the state of each GPU, which lasts for the lifetime of the process.

use std::sync::{Arc, OnceLock, RwLock};

use cudarc::driver::{
    CudaContext, result,
    sys::{self, CUdevice_attribute::*},
};
use rustc_hash::FxHashMap;

use super::{
    KernelKey, RawFunction,
    emulation::get_emulated_architecture,
    jit::architecture::{CompileTarget, MIN_COMPUTE_CAPABILITY},
    memory_pool::MemoryPool,
};
use crate::base::{Error, Result};

const MIN_DRIVER_VERSION: i32 = 12000;
const MAX_DEVICE_COUNT: usize = 256;

/// The properties of a GPU that kernel selection uses. With `$SPARSEVOX_EMULATE_ARCH`, `arch` and `shared_memory` are
/// those of the emulated architecture, and `name` mentions it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Properties {
    /// The product name.
    pub name: String,
    /// The compute capability, as 10 × major + minor.
    pub arch: u32,
    /// The number of streaming multiprocessors (SMs).
    pub processors: usize,
    /// The maximum shared memory per block, in bytes.
    pub shared_memory: usize,
}

pub(crate) struct Gpu {
    /// `None` for a GPU that only dry runs use.
    context: Option<Arc<CudaContext>>,
    pub ordinal: usize,
    pub properties: Properties,
    pub(crate) compile_target: CompileTarget,
    pub(crate) total_memory_bytes: usize,
    /// Whether the driver has stream-ordered allocation for it, which some virtual GPUs lack.
    pub(crate) has_memory_pools: bool,
    pub(crate) pool: OnceLock<MemoryPool>,
    pub(crate) functions: RwLock<FxHashMap<KernelKey, RawFunction>>,
}

/// Returns the CUDA version of the driver, as 1000 × major + 10 × minor.
pub fn driver_version() -> Result<i32> {
    if super::driver::get_library().is_none() {
        return Err(Error::Unavailable(
            "no NVIDIA driver was found (libcuda): install driver 525 or later to use a GPU".into(),
        ));
    }
    let mut version = 0;
    // SAFETY: the library is present, and `version` is valid for writes.
    let status = unsafe { sys::cuDriverGetVersion(&mut version) };
    if status == sys::CUresult::CUDA_ERROR_STUB_LIBRARY {
        return Err(Error::Unavailable(
            "libcuda is a CUDA toolkit's stub, not the NVIDIA driver: remove the toolkit's `stubs` directory from \
             LD_LIBRARY_PATH, and install driver 525 or later"
                .into(),
        ));
    }
    status.result()?;
    Ok(version)
}

fn check_driver_version(version: i32) -> Result<()> {
    if version < MIN_DRIVER_VERSION {
        let (major, minor) = (version / 1000, version % 1000 / 10);
        return Err(Error::Unavailable(format!(
            "the NVIDIA driver supports only CUDA {major}.{minor}: install driver 525 or later"
        )));
    }
    Ok(())
}

/// Returns the number of GPUs, or [`Error::Unavailable`] if there is no supported driver or no usable GPU.
pub fn device_count() -> Result<usize> {
    check_driver_version(driver_version()?)?;
    let count = CudaContext::device_count()
        .map_err(|error| Error::Unavailable(format!("the NVIDIA driver found no usable GPU ({:?})", error.0)))?;
    Ok((count as usize).min(MAX_DEVICE_COUNT))
}

impl Gpu {
    pub fn get(ordinal: usize) -> Result<&'static Self> {
        static GPUS: [OnceLock<Box<Gpu>>; MAX_DEVICE_COUNT] = [const { OnceLock::new() }; MAX_DEVICE_COUNT];
        if let Some(gpu) = GPUS.get(ordinal).and_then(OnceLock::get) {
            return Ok(gpu);
        }
        let count = device_count()?;
        crate::base::require!(ordinal < count, "device", "one of the {count} GPUs", "cuda:{ordinal}");
        let gpu = Self::open(ordinal)?;
        Ok(GPUS[ordinal].get_or_init(|| Box::new(gpu)))
    }

    fn open(ordinal: usize) -> Result<Self> {
        let _guard = ContextGuard(Some(get_current_context()?));
        let context = CudaContext::new(ordinal)?;
        let (major, minor) = context.compute_capability()?;
        let mut properties = Properties {
            name: context.name()?,
            arch: (10 * major + minor) as u32,
            processors: context.attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize,
            shared_memory: context.attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)? as usize,
        };
        if properties.arch < MIN_COMPUTE_CAPABILITY {
            return Err(Error::Unavailable(format!(
                "{} has compute capability {major}.{minor}, and 7.5 (Turing) is the minimum",
                properties.name
            )));
        }
        let mut compile_target = CompileTarget::native(properties.arch);
        if let Some(architecture) = get_emulated_architecture(properties.arch)? {
            compile_target.architecture = architecture;
            properties.name += &format!(" emulating sm_{}", architecture.compute_capability);
            properties.arch = architecture.compute_capability;
            properties.shared_memory = architecture.shared_bytes_per_block;
        }
        Ok(Self {
            compile_target,
            total_memory_bytes: context.total_mem()?,
            has_memory_pools: context.attribute(CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED)? != 0,
            context: Some(context),
            ordinal,
            ..Self::from_properties(properties)
        })
    }

    /// Returns a GPU for dry runs, which requires no driver.
    pub(crate) fn from_properties(properties: Properties) -> Self {
        let (pool, functions) = Default::default();
        Self {
            context: None,
            ordinal: 0,
            compile_target: CompileTarget::native(properties.arch),
            properties,
            total_memory_bytes: 0,
            has_memory_pools: false,
            pool,
            functions,
        }
    }

    pub fn context(&self) -> Result<&Arc<CudaContext>> {
        self.context.as_ref().ok_or_else(|| Error::Unavailable("this operation requires the NVIDIA driver".into()))
    }

    /// Makes this GPU's primary context current until the guard is dropped.
    pub fn make_current(&self) -> Result<ContextGuard> {
        let Some(context) = &self.context else { return Ok(ContextGuard(None)) };
        let previous = get_current_context()?;
        if previous == context.cu_ctx() {
            return Ok(ContextGuard(None));
        }
        // SAFETY: the primary context is retained for the lifetime of the process.
        unsafe { result::ctx::set_current(context.cu_ctx()) }?;
        Ok(ContextGuard(Some(previous)))
    }
}

fn get_current_context() -> Result<sys::CUcontext> {
    Ok(result::ctx::get_current()?.unwrap_or(std::ptr::null_mut()))
}

/// Restores the previously current context when it is dropped.
pub(crate) struct ContextGuard(Option<sys::CUcontext>);

impl Drop for ContextGuard {
    fn drop(&mut self) {
        if let Some(previous) = self.0 {
            // SAFETY: `previous` is null or the context that was current on this thread when the guard was created.
            let _ = unsafe { result::ctx::set_current(previous) };
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn old_driver_error_names_the_required_version() {
        let message = super::check_driver_version(11080).unwrap_err().to_string();
        assert_eq!(message, "the NVIDIA driver supports only CUDA 11.8: install driver 525 or later");
        assert!(super::check_driver_version(12000).is_ok());
    }
}
