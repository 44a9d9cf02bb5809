//! [`Fence`] on torch's current stream, for the sites and kernel maps that Python caches.

use pyo3::prelude::*;
use sparsevox::{
    Device, Result,
    gpu::{Fence, GpuContext, Stream},
};

use super::context::TorchContext;
use crate::error::to_exception;

fn get_current_stream(device: usize) -> Result<Stream> {
    TorchContext::new(Device::Cuda(device))?.stream()
}

/// Marks the work that was enqueued on torch's current stream when it was created.
#[pyclass(frozen, name = "Fence", module = "sparsevox._native")]
pub struct PyFence(Fence);

impl PyFence {
    /// Calls `function` with torch's current stream on the fence's device.
    fn with_current_stream<T>(&self, function: impl FnOnce(&Stream) -> Result<T>) -> PyResult<T> {
        get_current_stream(self.0.stream().device()).and_then(|stream| function(&stream)).map_err(to_exception)
    }
}

#[pymethods]
impl PyFence {
    #[new]
    fn new(device: usize) -> PyResult<Self> {
        get_current_stream(device).and_then(|stream| Fence::record(&stream)).map(Self).map_err(to_exception)
    }

    /// The handle and capture identifier of the current stream, or `None` if they are those of the fence.
    fn get_other_stream(&self) -> PyResult<Option<(usize, Option<u64>)>> {
        self.with_current_stream(|stream| {
            let capture_id = stream.capture_id()?;
            let is_same = stream == self.0.stream() && capture_id == self.0.capture_id();
            Ok((!is_same).then(|| (stream.raw().addr(), capture_id)))
        })
    }

    /// The capture that the fence was recorded in.
    #[getter]
    fn capture_id(&self) -> Option<u64> {
        self.0.capture_id()
    }

    /// Records another fence on the current stream of this fence's device.
    fn record_next(&self) -> PyResult<Self> {
        self.with_current_stream(Fence::record).map(Self)
    }

    /// The handle of the stream that the fence was recorded on.
    #[getter]
    fn stream(&self) -> usize {
        self.0.stream().raw().addr()
    }

    /// Blocks until the work before the fence has finished.
    fn synchronize(&self, py: Python) -> PyResult<()> {
        py.detach(|| self.0.synchronize()).map_err(to_exception)
    }

    /// Orders the current stream after the fence. A graph that the stream is capturing keeps `owner` alive.
    fn order_current_stream(&self, py: Python, owner: Py<PyAny>) -> PyResult<()> {
        // On the driver's thread, dropping `owner` only defers its decrement to the next call into this module.
        py.detach(|| self.with_current_stream(|stream| self.0.order_before(stream).and(stream.retain_in_graph(owner))))
    }
}
