//! Ordering cached device memory across streams and CUDA graph captures.

use std::{
    ffi::c_void,
    ptr::null_mut,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use cudarc::driver::sys;

use super::{Event, Stream};
use crate::base::Result;

/// Whether any stream has been ordered after a fence. Until then, fences on the default stream record no event.
static HAS_ORDERED_STREAMS: AtomicBool = AtomicBool::new(false);

/// Marks the work that was enqueued on a stream so far, for buffers that other streams may read later.
///
/// Unlike [`Stream::wait_for`], it excludes later work, and it may be used during a CUDA graph capture.
///
/// An event costs several microseconds, and most programs use only the default stream, which is never captured or
/// destroyed. So until a process first calls [`Fence::order_before`], a fence on that stream includes its later work.
pub struct Fence {
    event: Option<Event>,
    stream: Stream,
    capture_id: Option<u64>,
}

impl Fence {
    /// Records a fence at the end of `stream`.
    pub fn record(stream: &Stream) -> Result<Self> {
        if stream.is_default() && !HAS_ORDERED_STREAMS.load(Relaxed) {
            return Ok(Self { event: None, stream: stream.clone(), capture_id: None });
        }
        let (_guard, event) = (stream.gpu.make_current()?, Event::new(stream)?);
        event.record(stream)?;
        Ok(Self { event: Some(event), stream: stream.clone(), capture_id: stream.capture_id()? })
    }

    /// The stream that it was recorded on.
    pub fn stream(&self) -> &Stream {
        &self.stream
    }

    /// The capture that it was recorded in. The work before such a fence runs only when that graph is launched.
    pub fn capture_id(&self) -> Option<u64> {
        self.capture_id
    }

    /// Blocks until the work before the fence has finished. It must have been recorded outside a capture.
    pub fn synchronize(&self) -> Result<()> {
        with_relaxed_capture_mode(|| self.event.as_ref().map_or_else(|| self.stream.synchronize(), Event::synchronize))
    }

    /// Orders later work on `stream` after the fence.
    ///
    /// A graph cannot depend on work outside of it, so a capturing `stream` blocks the host for a fence that was
    /// recorded outside any capture. A fence from another capture orders nothing: the caller orders the graph launches.
    pub fn order_before(&self, stream: &Stream) -> Result<()> {
        HAS_ORDERED_STREAMS.store(true, Relaxed);
        let _guard = stream.gpu.make_current()?;
        match (self.capture_id, stream.capture_id()?) {
            (recorded, current) if recorded == current => {
                self.event.as_ref().map_or_else(|| stream.wait_for(&self.stream), |event| event.enqueue_wait(stream))
            }
            (None, _) => self.synchronize(),
            (Some(_), _) => Ok(()),
        }
    }
}

/// Runs `call`, which may synchronize with work outside the capture, without invalidating the capture.
fn with_relaxed_capture_mode(call: impl FnOnce() -> Result<()>) -> Result<()> {
    let mut mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
    // SAFETY: `mode` is valid for reads and writes, and receives the thread's previous mode.
    unsafe { sys::cuThreadExchangeStreamCaptureMode(&mut mode) }.result()?;
    let result = call();
    // SAFETY: `mode` is valid for reads and writes, and holds the mode to restore.
    unsafe { sys::cuThreadExchangeStreamCaptureMode(&mut mode) }.result()?;
    result
}

impl Stream {
    fn is_default(&self) -> bool {
        self.raw().is_null()
    }

    /// The identifier of the CUDA graph capture that this stream is part of, which is unique in the process.
    pub fn capture_id(&self) -> Result<Option<u64>> {
        if self.is_default() {
            return Ok(None);
        }
        let _guard = self.gpu.make_current()?;
        Ok(self.get_capture()?.map(|capture| capture.id))
    }

    /// Keeps `owner` alive as long as the graph that this stream is capturing, and its instances. Without a capture,
    /// `owner` is dropped now.
    ///
    /// The driver drops `owner` on an internal thread, where CUDA calls fail.
    pub fn retain_in_graph<T: Send + 'static>(&self, owner: T) -> Result<()> {
        /// # Safety
        /// `owner` must come from `Box::<T>::into_raw`, and must not be used again.
        unsafe extern "C" fn destroy<T>(owner: *mut c_void) {
            // SAFETY: the caller passes the box's only pointer.
            drop(unsafe { Box::from_raw(owner.cast::<T>()) });
        }
        let _guard = self.gpu.make_current()?;
        let Some(graph) = self.get_capture()?.map(|capture| capture.graph) else { return Ok(()) };
        let (mut object, owner) = (null_mut(), Box::into_raw(Box::new(owner)).cast());
        let no_synchronization = sys::CUuserObject_flags::CU_USER_OBJECT_NO_DESTRUCTOR_SYNC as u32;
        let move_reference = sys::CUuserObjectRetain_flags::CU_GRAPH_USER_OBJECT_MOVE as u32;
        // SAFETY: the driver calls `destroy` once, with the box's pointer, and `graph` is alive during its capture.
        unsafe {
            sys::cuUserObjectCreate(&mut object, owner, Some(destroy::<T>), 1, no_synchronization).result()?;
            Ok(sys::cuGraphRetainUserObject(graph, object, 1, move_reference).result()?)
        }
    }
}
