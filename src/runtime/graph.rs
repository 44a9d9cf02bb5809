//! CUDA graphs and stream captures.

use std::ptr::{null, null_mut};

use cudarc::driver::sys;

use super::{Stream, device::Gpu, driver};
use crate::base::Result;

/// A CUDA graph that is [built](Graph::build) once and can be launched repeatedly.
pub(crate) struct Graph {
    gpu: &'static Gpu,
    graph: sys::CUgraph,
    executable: sys::CUgraphExec,
}

// SAFETY: the driver accepts a graph from any thread, one at a time, and every use takes `&mut self`.
unsafe impl Send for Graph {}
// SAFETY: no method takes `&self`, so a shared reference provides no access to the handles.
unsafe impl Sync for Graph {}

impl Graph {
    pub(crate) fn empty(gpu: &'static Gpu) -> Result<Self> {
        let mut graph = Self { gpu, graph: null_mut(), executable: null_mut() };
        // SAFETY: `graph.graph` is valid for writes.
        unsafe { sys::cuGraphCreate(&mut graph.graph, 0) }.result()?;
        Ok(graph)
    }

    pub(crate) fn raw(&mut self) -> sys::CUgraph {
        self.graph
    }

    /// Creates the executable graph from the current nodes.
    pub(crate) fn instantiate(&mut self) -> Result<()> {
        // SAFETY: `self.graph` is a valid handle, and `self.executable` is valid for writes.
        Ok(unsafe { sys::cuGraphInstantiateWithFlags(&mut self.executable, self.graph, 0) }.result()?)
    }

    /// Enqueues the graph on `stream`. If `stream` is capturing, the graph becomes a child node of the captured graph.
    ///
    /// # Safety
    /// All memory that the nodes access must stay valid, and free of conflicting accesses, until the launch completes.
    pub unsafe fn launch(&mut self, stream: &Stream) -> Result<()> {
        let (capture, stream) = (stream.get_capture()?, stream.raw());
        let Some(Capture { graph, dependencies, dependency_count, .. }) = capture else {
            // SAFETY: the caller guarantees that the nodes' memory is valid and exclusive until they have run.
            return Ok(unsafe { sys::cuGraphLaunch(self.executable, stream) }.result()?);
        };
        let mut node = null_mut();
        let flags = sys::CUstreamUpdateCaptureDependencies_flags::CU_STREAM_SET_CAPTURE_DEPENDENCIES;
        // SAFETY: `dependencies` has `dependency_count` nodes of the captured `graph`, which clones `self.graph`.
        unsafe {
            sys::cuGraphAddChildGraphNode(&mut node, graph, dependencies, dependency_count, self.graph).result()?;
            driver::update_capture_dependencies(stream, &mut node, 1, flags as u32)
        }
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        let Ok(_guard) = self.gpu.make_current() else { return };
        // SAFETY: each handle is valid or null, and the driver defers destruction until pending launches complete.
        unsafe {
            if !self.executable.is_null() {
                sys::cuGraphExecDestroy(self.executable);
            }
            if !self.graph.is_null() {
                sys::cuGraphDestroy(self.graph);
            }
        }
    }
}

/// A CUDA graph capture in progress.
pub(crate) struct Capture {
    pub id: u64,
    pub graph: sys::CUgraph,
    /// The nodes that the stream's next node depends on. The array is valid until the next call on the stream.
    dependencies: *const sys::CUgraphNode,
    dependency_count: usize,
}

/// These require the stream's device to be current.
impl Stream {
    pub(crate) fn get_capture(&self) -> Result<Option<Capture>> {
        let none = sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        let mut status = none;
        let mut capture = Capture { id: 0, graph: null_mut(), dependencies: null(), dependency_count: 0 };
        let Capture { id, graph, dependencies, dependency_count } = &mut capture;
        // SAFETY: the stream handle is valid, and each pointer is valid for writes.
        unsafe { driver::get_capture_info(self.raw(), &mut status, id, graph, dependencies, dependency_count) }?;
        Ok((status != none).then_some(capture))
    }
}
