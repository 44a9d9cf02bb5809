//! Device selection.

use std::fmt;

use super::{Context, GpuContext, OwnedGpu};
use crate::{
    base::{Device, Error, Result},
    cpu::{CpuContext, Rayon},
    runtime::jit::nvrtc,
};

/// A selected device. `Display` writes the device, and the reason for a fallback to the CPU.
///
/// ```
/// let backend = sparsevox::Backend::auto();
/// println!("running on {backend}");
/// assert_eq!(backend.context().device() == sparsevox::Device::Cpu, backend.to_string().starts_with("cpu"));
/// ```
#[derive(Debug)]
pub enum Backend {
    /// The CPU, with the GPU's initialization error if it is a fallback.
    Cpu(Option<Error>),
    /// A GPU, with an owned stream.
    Gpu(OwnedGpu),
}

impl Backend {
    /// Selects GPU 0 if it, its driver and an NVRTC that supports it are available, and the CPU otherwise.
    pub fn auto() -> Self {
        let result = OwnedGpu::new(0).and_then(|gpu| nvrtc::get_version_for_arch(gpu.device_arch()).map(|_| gpu));
        result.map_or_else(|reason| Self::Cpu(Some(reason)), Self::Gpu)
    }

    /// Selects `device`, without a fallback. Returns an error if the driver or the device is unavailable.
    pub fn new(device: Device) -> Result<Self> {
        match device {
            Device::Cpu => Ok(Self::Cpu(None)),
            Device::Cuda(ordinal) => OwnedGpu::new(ordinal).map(Self::Gpu),
        }
    }

    /// The context to pass to ops.
    pub fn context(&self) -> Context<'_> {
        match self {
            Self::Cpu(_) => Context::CPU,
            Self::Gpu(gpu) => gpu.into(),
        }
    }
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cpu(None) => write!(f, "cpu ({} threads)", Rayon.threads()),
            Self::Cpu(Some(reason)) => write!(f, "cpu ({} threads), because {reason}", Rayon.threads()),
            Self::Gpu(gpu) => write!(f, "cuda:{} ({})", gpu.device(), gpu.properties().name),
        }
    }
}
