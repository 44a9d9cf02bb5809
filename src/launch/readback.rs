//! Mapped pinned memory through which kernels return counts and error flags without a copy.

use std::sync::{Mutex, MutexGuard, PoisonError};

use cudarc::driver::{CudaEvent, result};

use super::{DevicePtr, Pinned};
use crate::{
    base::{DType, Result},
    cpu::Allocator,
    runtime::{LaunchTarget, Stream, device::Gpu},
    tensor::Allocation,
};

/// One page.
const MAX_VALUE_COUNT: usize = 1024;

/// The reusable resources of a [`ReadbackBuffer`].
struct ReadbackSlot {
    gpu: &'static Gpu,
    memory: Allocation,
    event: CudaEvent,
}

impl ReadbackSlot {
    fn lock_free_list() -> MutexGuard<'static, Vec<Self>> {
        static FREE_LIST: Mutex<Vec<ReadbackSlot>> = Mutex::new(Vec::new());
        FREE_LIST.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn acquire(gpu: &'static Gpu) -> Result<Self> {
        let mut free_list = Self::lock_free_list();
        if let Some(index) = free_list.iter().rposition(|slot| std::ptr::eq(slot.gpu, gpu)) {
            return Ok(free_list.swap_remove(index));
        }
        drop(free_list);
        let memory = Pinned(gpu).allocate(DType::I32, &[MAX_VALUE_COUNT])?;
        Ok(Self { gpu, memory, event: gpu.context()?.new_event(None)? })
    }
}

/// `N` `u32` values that start as zeros, and that kernels on one stream may write.
pub(crate) struct ReadbackBuffer<const N: usize = 4> {
    slot: Option<ReadbackSlot>,
    values: *mut [u32; N],
    /// `None` in a dry run.
    stream: Option<Stream>,
    is_event_recorded: bool,
}

impl<const N: usize> ReadbackBuffer<N> {
    pub fn new(target: &LaunchTarget) -> Result<Self> {
        const { assert!(N <= MAX_VALUE_COUNT) };
        let stream = match target {
            LaunchTarget::DryRun(_) => None,
            _ => Some(target.require_stream("read a count back to the host")?.clone()),
        };
        let slot = ReadbackSlot::acquire(target.gpu())?;
        let values = slot.memory.base_ptr.cast::<[u32; N]>();
        // SAFETY: this buffer owns the slot, whose previous owner synchronized with the kernels that wrote it.
        unsafe { values.write([0; N]) };
        Ok(Self { slot: Some(slot), values, stream, is_event_recorded: false })
    }

    /// It is valid for kernels that are enqueued before [`Self::record_event`], [`Self::read`] or the drop.
    pub fn pointer(&self) -> DevicePtr<u32> {
        DevicePtr::untracked(self.values.cast())
    }

    /// Call it after the last kernel that writes the buffer, so that subsequent work does not delay [`Self::read`].
    pub fn record_event(&mut self) -> Result<()> {
        if let (Some(slot), Some(stream), false) = (&self.slot, &self.stream, self.is_event_recorded) {
            // SAFETY: the event and stream handles are valid, and belong to the same context.
            unsafe { result::event::record(slot.event.cu_event(), stream.raw()) }?;
            self.is_event_recorded = true;
        }
        Ok(())
    }

    fn synchronize(&mut self) -> Result<()> {
        self.record_event()?;
        Ok(self.slot.iter().try_for_each(|slot| slot.event.synchronize())?)
    }

    /// Synchronizes with the kernels and returns the values. A dry run returns a count of 1 and no flags.
    pub fn read(mut self) -> Result<[u32; N]> {
        let values = if self.stream.is_none() {
            std::array::from_fn(|index| u32::from(index == 0))
        } else {
            self.synchronize()?;
            // SAFETY: `self.slot` owns the memory, and all kernels that write it have completed.
            unsafe { self.values.read() }
        };
        ReadbackSlot::lock_free_list().extend(self.slot.take());
        Ok(values)
    }
}

impl<const N: usize> Drop for ReadbackBuffer<N> {
    fn drop(&mut self) {
        if self.slot.is_some() && self.synchronize().is_err() {
            // A kernel may still write the memory.
            std::mem::forget(self.slot.take());
        }
    }
}
