//! CUDA events.

use cudarc::driver::{result, sys};

use super::{Stream, device::Gpu};
use crate::base::Result;

/// A CUDA event, which may outlive the stream that recorded it. An event that was never recorded is complete.
pub(crate) struct Event {
    raw: sys::CUevent,
    gpu: &'static Gpu,
}

// SAFETY: the driver accepts an event from any thread.
unsafe impl Send for Event {}
// SAFETY: the driver accepts concurrent calls on an event, and the fields are immutable.
unsafe impl Sync for Event {}

impl Event {
    pub fn new(stream: &Stream) -> Result<Self> {
        let _guard = stream.gpu.make_current()?;
        Ok(Self { raw: result::event::create(sys::CUevent_flags::CU_EVENT_DISABLE_TIMING)?, gpu: stream.gpu })
    }

    /// Records the event after all work that is enqueued on `stream`.
    pub fn record(&self, stream: &Stream) -> Result<()> {
        // SAFETY: the event and stream handles are valid.
        Ok(unsafe { result::event::record(self.raw, stream.raw()) }?)
    }

    /// Makes subsequent work on `stream` wait for the event.
    pub fn enqueue_wait(&self, stream: &Stream) -> Result<()> {
        let flags = sys::CUevent_wait_flags::CU_EVENT_WAIT_DEFAULT;
        // SAFETY: the event and stream handles are valid.
        Ok(unsafe { result::stream::wait_event(stream.raw(), self.raw, flags) }?)
    }

    /// Returns an error if the work before the event has failed.
    pub fn is_complete(&self) -> Result<bool> {
        // SAFETY: the event handle is valid.
        match unsafe { sys::cuEventQuery(self.raw) } {
            sys::CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            status => Ok(status.result().map(|()| true)?),
        }
    }

    /// Blocks until the event is complete.
    pub fn synchronize(&self) -> Result<()> {
        let _guard = self.gpu.make_current()?;
        // SAFETY: the event handle is valid.
        Ok(unsafe { result::event::synchronize(self.raw) }?)
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        if let Ok(_guard) = self.gpu.make_current() {
            // SAFETY: the event handle is valid, and the driver defers destruction until pending waits complete.
            let _ = unsafe { result::event::destroy(self.raw) };
        }
    }
}
