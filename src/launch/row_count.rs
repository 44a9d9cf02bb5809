//! Row counts that depend on the data.

use super::DevicePtr;

/// How an op returns a number of rows that it computes.
#[derive(Clone, Copy)]
pub(crate) enum RowCount {
    /// The host knows the count, and results have exactly that many rows. On a GPU the op synchronizes to read it.
    Host,
    /// The count stays on the GPU, and the op does not synchronize. Results have a fixed capacity, and end with padding
    /// rows whose batch index is -1. No row reads a padding row, and its own results are undefined.
    Device(DeviceRowCount),
}

impl RowCount {
    pub fn capacity(self) -> Option<usize> {
        match self {
            Self::Host => None,
            Self::Device(count) => Some(count.capacity),
        }
    }
}

/// A capacity, and the device memory that receives the actual count. If that is at least the capacity, rows may have
/// been dropped, and the count is only a lower bound.
#[derive(Clone, Copy)]
pub(crate) struct DeviceRowCount {
    capacity: usize,
    pointer: DevicePtr<u32>,
    shape: DevicePtr<u32>,
}

impl DeviceRowCount {
    /// # Safety
    /// `pointer` must be valid for writes of two `u32`, the count and one scratch value, whenever a kernel that was
    /// launched with the result runs.
    pub unsafe fn new(capacity: usize, pointer: DevicePtr<u32>) -> Self {
        Self { capacity, pointer, shape: DevicePtr::NULL }
    }

    /// Restricts new sites to the spatial sizes at `shape`, for a frame whose grid is smaller than its plan's.
    ///
    /// # Safety
    /// `shape` must be valid for reads of `MAX_DIMS` values whenever a kernel that was launched with the result runs.
    pub unsafe fn with_shape(self, shape: DevicePtr<u32>) -> Self {
        Self { shape, ..self }
    }

    /// Null unless it was set.
    pub fn shape(self) -> DevicePtr<u32> {
        self.shape
    }

    pub fn capacity(self) -> usize {
        self.capacity
    }

    pub fn pointer(self) -> DevicePtr<u32> {
        self.pointer
    }
}
