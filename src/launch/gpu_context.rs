//! The contexts that provide ops with a GPU stream and memory.

use std::sync::Arc;

use cudarc::driver::CudaStream;

use crate::{
    base::{DType, Result},
    runtime::{LaunchTarget, Properties, Stream, device::Gpu},
    tensor::{Allocation, Tensor, bytes_for},
};

/// Provides the stream on which an op enqueues all its kernels and copies, and allocates all its memory.
///
/// Every op restores the thread's current device before it returns.
pub trait GpuContext: Sync {
    /// The ordinal of the device.
    fn device(&self) -> usize;

    /// Returns the stream for the next op. Every op queries it, and it must not change during an op.
    fn stream(&self) -> Result<Stream>;

    /// Allocates device memory for results and scratch buffers, aligned to 16 bytes. The default implementation uses a
    /// stream-ordered pool. On a GPU without memory pools, it synchronizes the stream whenever it frees memory.
    fn allocate(&self, dtype: DType, shape: &[usize]) -> Result<Allocation> {
        super::allocators::allocate_from_pool(self.stream()?, bytes_for(dtype, shape)?)
    }

    /// Whether f32 convolutions may round their operands to TF32, which has the 11 significant bits of f16 and is
    /// faster from compute capability 8.0 on. Sums remain in f32. The default is false, which keeps f32 accuracy.
    fn allows_tf32(&self) -> bool {
        false
    }

    /// Returns the destination of the next op's work, which is the stream for every context outside this crate.
    #[doc(hidden)]
    #[expect(private_interfaces, reason = "the private type prevents other crates from calling or overriding it")]
    fn get_launch_target(&self) -> Result<LaunchTarget> {
        self.stream().map(LaunchTarget::Stream)
    }

    /// Allocates a tensor that needs no memset, if the context has such memory. No context outside this crate does.
    #[doc(hidden)]
    #[expect(private_interfaces, reason = "the private type prevents other crates from calling or overriding it")]
    fn allocate_prezeroed(&self, _dtype: DType, _shape: &[usize]) -> Result<Option<PrezeroedTensor>> {
        Ok(None)
    }
}

/// A tensor that is all zeros before the first kernel that accesses it.
pub(crate) struct PrezeroedTensor(pub Tensor);

impl GpuContext for LaunchTarget {
    fn device(&self) -> usize {
        self.gpu().ordinal
    }

    fn stream(&self) -> Result<Stream> {
        self.require_stream("use a stream or its memory pool").cloned()
    }

    /// A dry run returns a dangling pointer.
    fn allocate(&self, dtype: DType, shape: &[usize]) -> Result<Allocation> {
        let Self::DryRun(_) = self else { return self.stream()?.allocate(dtype, shape) };
        let (base_ptr, byte_count) = (std::ptr::without_provenance_mut(256), bytes_for(dtype, shape)?);
        // SAFETY: nothing reads or writes memory during a dry run, and no tensor outlives it.
        Ok(unsafe { Allocation::on_target(base_ptr, byte_count, self.clone(), ()) })
    }

    fn get_launch_target(&self) -> Result<LaunchTarget> {
        Ok(self.clone())
    }
}

impl GpuContext for Stream {
    fn device(&self) -> usize {
        self.device()
    }

    fn stream(&self) -> Result<Stream> {
        Ok(self.clone())
    }
}

/// A [`GpuContext`] that owns a cudarc stream.
#[derive(Clone, Debug)]
pub struct OwnedGpu {
    cudarc: Arc<CudaStream>,
    stream: Stream,
    allows_tf32: bool,
}

impl OwnedGpu {
    /// Creates a non-blocking stream on `device`. Returns an error if the driver or the device is unavailable.
    pub fn new(device: usize) -> Result<Self> {
        let gpu = Gpu::get(device)?;
        let _guard = gpu.make_current()?;
        let cudarc = gpu.context()?.new_stream()?;
        Ok(Self { stream: cudarc.clone().try_into()?, cudarc, allows_tf32: false })
    }

    /// Returns this context with the setting that [`GpuContext::allows_tf32`] reports.
    #[must_use]
    pub fn with_tf32(self, allows_tf32: bool) -> Self {
        Self { allows_tf32, ..self }
    }

    /// The stream, for direct cudarc calls.
    pub fn cudarc(&self) -> &Arc<CudaStream> {
        &self.cudarc
    }

    /// The GPU's name, compute capability and resource limits.
    pub fn properties(&self) -> &Properties {
        &self.stream.gpu.properties
    }

    /// The compute capability of its machine code, which emulation does not change.
    pub(crate) fn device_arch(&self) -> u32 {
        self.stream.gpu.compile_target.device_arch
    }
}

impl GpuContext for OwnedGpu {
    fn device(&self) -> usize {
        self.stream.device()
    }

    fn stream(&self) -> Result<Stream> {
        Ok(self.stream.clone())
    }

    fn allows_tf32(&self) -> bool {
        self.allows_tf32
    }
}
