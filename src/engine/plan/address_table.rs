//! The device array from which the graphs of a training plan read the addresses of the caller's tensors.

use super::{frame_state::write_values, upload};
use crate::{
    base::Result,
    launch::{DevicePtr, LaunchContext},
    runtime::Stream,
    tensor::{Tensor, TensorView},
};

pub(super) struct AddressTable {
    device_addresses: Tensor,
    /// The last address that was written to each element, or `None` after a failed write.
    addresses: Vec<Option<u64>>,
}

impl AddressTable {
    /// Returns a table of `length` null addresses. `stream` must have no other user.
    pub fn new(stream: &Stream, length: usize) -> Result<Self> {
        let zeros = vec![0i64; length.max(1)];
        let device_addresses = upload(stream, TensorView::new(&zeros, &[zeros.len()])?.erase())?;
        Ok(Self { device_addresses, addresses: vec![Some(0); length] })
    }

    pub fn as_ptr(&self) -> DevicePtr<u64> {
        DevicePtr::untracked(self.device_addresses.as_ptr().cast())
    }

    /// Enqueues a write of the first elements. Parameters rarely move, so it omits the ends that have not changed.
    ///
    /// # Safety
    /// The write must be ordered after all earlier accesses to the table, and complete before the table is dropped.
    pub unsafe fn write(&mut self, launcher: &LaunchContext, addresses: &[u64]) -> Result<()> {
        let mut changes = (0..addresses.len()).filter(|&index| self.addresses[index] != Some(addresses[index]));
        let Some(start) = changes.next() else { return Ok(()) };
        let range = start..changes.next_back().unwrap_or(start) + 1;
        let words = addresses[range.clone()].iter().flat_map(|&address| [address as u32, (address >> 32) as u32]);
        self.addresses[range.clone()].fill(None);
        let destination = DevicePtr::untracked(self.as_ptr().wrapping_add(start).as_ptr().cast());
        // SAFETY: `range` is within `self.addresses`, which has the table's length, and the caller orders the write.
        unsafe { write_values(launcher, &Vec::from_iter(words), destination) }?;
        range.for_each(|index| self.addresses[index] = Some(addresses[index]));
        Ok(())
    }
}
