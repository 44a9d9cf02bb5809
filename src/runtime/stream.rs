//! CUDA streams.

use std::{fmt, sync::Arc};

use cudarc::driver::{CudaStream, result, sys};

use super::device::Gpu;
use crate::base::{Error, Result, require};

/// A CUDA stream of a device's primary context. Cloning is cheap.
///
/// It implements [`GpuContext`](crate::gpu::GpuContext), so ops can run on an externally created stream.
#[derive(Clone)]
pub struct Stream {
    pub(crate) gpu: &'static Gpu,
    raw: sys::CUstream,
    _owner: Option<Arc<OwnedStream>>,
}

/// Keeps a cudarc stream alive. Destroying that makes its context current, so `drop` restores the previous one.
struct OwnedStream {
    stream: Option<Arc<CudaStream>>,
    gpu: &'static Gpu,
}

impl Drop for OwnedStream {
    fn drop(&mut self) {
        let _guard = self.gpu.make_current();
        self.stream = None;
    }
}

// SAFETY: the driver accepts a stream from any thread. `Stream::borrowed` rejects the per-thread default stream.
unsafe impl Send for Stream {}
// SAFETY: the driver accepts concurrent calls on a stream, and the fields are immutable.
unsafe impl Sync for Stream {}

impl Stream {
    /// Wraps a caller's stream. Dropping the wrapper neither destroys nor synchronizes the stream.
    ///
    /// # Safety
    /// `raw` must be a stream of the primary context of `device`, and must outlive this value, its clones, and every
    /// tensor that is allocated or used on it.
    pub unsafe fn borrowed(device: usize, raw: sys::CUstream) -> Result<Self> {
        const CU_STREAM_PER_THREAD: usize = 2;
        require!(
            raw.addr() != CU_STREAM_PER_THREAD,
            "stream",
            "a stream that all threads share",
            "the per-thread default stream"
        );
        Ok(Self { gpu: Gpu::get(device)?, raw, _owner: None })
    }

    /// The legacy default stream of `device`.
    pub fn default_of(device: usize) -> Result<Self> {
        // SAFETY: the default stream lives as long as the primary context, which is never released.
        unsafe { Self::borrowed(device, std::ptr::null_mut()) }
    }

    /// The ordinal of its device.
    pub fn device(&self) -> usize {
        self.gpu.ordinal
    }

    /// The driver's handle.
    pub fn raw(&self) -> sys::CUstream {
        self.raw
    }

    /// Blocks until all enqueued work has completed.
    pub fn synchronize(&self) -> Result<()> {
        let _guard = self.gpu.make_current()?;
        // SAFETY: `self.raw` is valid, by the precondition of `Stream::borrowed`.
        Ok(unsafe { result::stream::synchronize(self.raw) }?)
    }

    /// Blocks until all streams of its device are idle.
    #[cfg(feature = "torch")]
    pub(crate) fn synchronize_device(&self) -> Result<()> {
        let _guard = self.gpu.make_current()?;
        Ok(result::ctx::synchronize()?)
    }

    /// Whether it shares ownership of the driver's stream.
    #[cfg(feature = "torch")]
    pub(crate) fn is_owned(&self) -> bool {
        self._owner.is_some()
    }

    /// Makes subsequent work on this stream wait for the work already enqueued on `other`, without blocking the host.
    pub fn wait_for(&self, other: &Self) -> Result<()> {
        if self == other {
            return Ok(());
        }
        let _guard = other.gpu.make_current()?;
        let event = other.gpu.context()?.new_event(None)?;
        // SAFETY: `event` and `other.raw` are valid handles of the same context.
        unsafe { result::event::record(event.cu_event(), other.raw) }?;
        let _guard = self.gpu.make_current()?;
        let flags = sys::CUevent_wait_flags::CU_EVENT_WAIT_DEFAULT;
        // SAFETY: `self.raw` and `event` are valid, and the driver defers the event's destruction until it completes.
        Ok(unsafe { result::stream::wait_event(self.raw, event.cu_event(), flags) }?)
    }
}

impl TryFrom<Arc<CudaStream>> for Stream {
    type Error = Error;

    fn try_from(stream: Arc<CudaStream>) -> Result<Self> {
        // SAFETY: the `Arc` keeps the stream alive, and its context is checked before any use.
        let borrowed = unsafe { Self::borrowed(stream.context().ordinal(), stream.cu_stream()) }?;
        let is_primary = stream.context().cu_ctx() == borrowed.gpu.context()?.cu_ctx();
        require!(is_primary, "stream", "a stream of the device's primary context", "a stream of another context");
        Ok(Self { _owner: Some(Arc::new(OwnedStream { stream: Some(stream), gpu: borrowed.gpu })), ..borrowed })
    }
}

impl PartialEq for Stream {
    fn eq(&self, other: &Self) -> bool {
        self.raw == other.raw && std::ptr::eq(self.gpu, other.gpu)
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "stream {:p} on cuda:{}", self.raw, self.device())
    }
}
