//! Allocations, and the tracking of the streams that access them.

use std::{
    any::Any,
    sync::{Mutex, MutexGuard, PoisonError},
};

use super::Layout;
use crate::{
    base::{DType, Device, Result},
    runtime::{LaunchTarget, Stream},
};

/// The size in bytes of a contiguous tensor, or an error if `shape` exceeds the limits of [`Layout`].
pub fn bytes_for(dtype: DType, shape: &[usize]) -> Result<usize> {
    Ok(Layout::count_elements(shape)? * dtype.size())
}

/// A block of memory together with the value that keeps it alive.
pub struct Allocation {
    pub(crate) base_ptr: *mut u8,
    pub(crate) byte_count: usize,
    pub(crate) device: Device,
    pub(crate) pinned: bool,
    allocation_target: Option<LaunchTarget>,
    owner: Box<dyn Any + Send + Sync>,
}

// SAFETY: the memory is not tied to a thread, and its owner is `Send`.
unsafe impl Send for Allocation {}
// SAFETY: a shared allocation gives no access to the memory.
unsafe impl Sync for Allocation {}

impl Allocation {
    /// Memory with no pending work. `owner` is dropped after all streams have finished accessing it.
    ///
    /// # Safety
    /// `base_ptr` must point to `byte_count` bytes on `device` that stay valid until `owner` is dropped. Until then
    /// nothing else may write them, or read them while a tensor writes them.
    pub unsafe fn new(base_ptr: *mut u8, byte_count: usize, device: Device, owner: impl Any + Send + Sync) -> Self {
        Self { base_ptr, byte_count, device, pinned: false, allocation_target: None, owner: Box::new(owner) }
    }

    /// Device memory whose allocation and deallocation are ordered on `stream`. Dropping it never blocks the host.
    ///
    /// # Safety
    /// The preconditions of [`Allocation::new`] must hold on the device of `stream`. After `owner` is dropped, the
    /// memory must not be reused until the work already enqueued on `stream` has completed.
    pub unsafe fn on_stream(
        base_ptr: *mut u8,
        byte_count: usize,
        stream: Stream,
        owner: impl Any + Send + Sync,
    ) -> Self {
        // SAFETY: the caller guarantees that the memory is valid, and that its reuse is ordered on `stream`.
        unsafe { Self::on_target(base_ptr, byte_count, LaunchTarget::Stream(stream), owner) }
    }

    /// # Safety
    /// The preconditions of [`Allocation::on_stream`] must hold for `target` whenever its work runs.
    pub(crate) unsafe fn on_target(
        base_ptr: *mut u8,
        byte_count: usize,
        target: LaunchTarget,
        owner: impl Any + Send + Sync,
    ) -> Self {
        let device = Device::Cuda(target.gpu().ordinal);
        Self { base_ptr, byte_count, device, pinned: false, allocation_target: Some(target), owner: Box::new(owner) }
    }

    /// Returns the allocation's target, or else the device's default stream. Returns `None` for host memory.
    pub(crate) fn get_launch_target(&self) -> Result<Option<LaunchTarget>> {
        match (&self.allocation_target, self.device) {
            (None, Device::Cuda(ordinal)) => Ok(Some(LaunchTarget::Stream(Stream::default_of(ordinal)?))),
            (allocation_target, _) => Ok(allocation_target.clone()),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Access {
    Read,
    Write,
}

/// The launch targets that may have pending work on a buffer. Every reader is already ordered after the writer.
#[derive(Default)]
struct PendingAccesses {
    writer: Option<LaunchTarget>,
    readers: Vec<LaunchTarget>,
}

impl PendingAccesses {
    /// Returns the targets whose pending work must complete before `access` starts.
    fn iter_conflicting_targets(&self, access: Access) -> impl Iterator<Item = &LaunchTarget> {
        self.writer.iter().chain(self.readers.iter().filter(move |_| access == Access::Write))
    }
}

/// A buffer that orders its accesses across streams. Accesses on a single stream make no CUDA call.
pub(crate) struct Storage {
    pub allocation: Allocation,
    pub writable: bool,
    accesses: Mutex<PendingAccesses>,
}

impl Storage {
    pub fn new(allocation: Allocation, writable: bool) -> Self {
        let accesses = PendingAccesses { writer: allocation.allocation_target.clone(), readers: Vec::new() };
        Self { allocation, writable, accesses: Mutex::new(accesses) }
    }

    pub fn owner(&self) -> &dyn Any {
        &*self.allocation.owner
    }

    fn lock_accesses(&self) -> MutexGuard<'_, PendingAccesses> {
        self.accesses.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Makes `target` wait for conflicting work, and records its `access`.
    pub fn acquire_on_target(&self, target: &LaunchTarget, access: Access) -> Result<()> {
        let mut accesses = self.lock_accesses();
        if access == Access::Read && (accesses.writer.as_ref() == Some(target) || accesses.readers.contains(target)) {
            return Ok(());
        }
        accesses.iter_conflicting_targets(access).try_for_each(|other| target.wait_for(other))?;
        match access {
            Access::Read => accesses.readers.push(target.clone()),
            Access::Write => *accesses = PendingAccesses { writer: Some(target.clone()), readers: Vec::new() },
        }
        Ok(())
    }

    /// Blocks until the host may access the buffer.
    pub fn synchronize_for_host(&self, access: Access) -> Result<()> {
        let mut accesses = self.lock_accesses();
        accesses.iter_conflicting_targets(access).try_for_each(LaunchTarget::synchronize)?;
        let writer = accesses.writer.take();
        match access {
            // Reads on the writer's stream are not in `readers`, and another thread may be about to enqueue one.
            Access::Read => accesses.readers.extend(writer),
            Access::Write => accesses.readers.clear(),
        }
        Ok(())
    }
}

impl Drop for Storage {
    fn drop(&mut self) {
        let synchronization = match &self.allocation.allocation_target {
            Some(allocation_target) => self.acquire_on_target(allocation_target, Access::Write),
            None => self.synchronize_for_host(Access::Write),
        };
        if synchronization.is_err() {
            // A stream may still access the memory, so it is leaked to prevent its reuse.
            std::mem::forget(std::mem::replace(&mut self.allocation.owner, Box::new(())));
        }
    }
}
