//! Fallible allocation, so that a reader returns [`Error::OutOfMemory`] instead of aborting the process.

use std::hint::black_box;

use crate::base::{Device, Error, Result};

/// An upper bound on a reader's small infallible allocations: names, columns and messages.
const HEADROOM: usize = 2 << 20;

pub(super) fn make_allocation_error(bytes: usize) -> Error {
    Error::OutOfMemory { bytes, device: Device::Cpu }
}

/// Checks that `size` bytes and [`HEADROOM`] can be allocated. Call it before code that allocates them infallibly.
pub(super) fn check_available(size: usize) -> Result<()> {
    let (size, mut probe) = (size.saturating_add(HEADROOM), Vec::<u8>::new());
    probe.try_reserve_exact(size).map_err(|_| make_allocation_error(size))?;
    // The optimizer may remove an unused allocation.
    black_box(&mut probe);
    Ok(())
}

/// Reserves capacity for `additional` elements. The capacity doubles, up to the expected `final_len`.
pub(super) fn reserve<T>(values: &mut Vec<T>, additional: usize, final_len: usize) -> Result<()> {
    let required = values.len().saturating_add(additional);
    if required <= values.capacity() {
        return Ok(());
    }
    let capacity = (2 * values.capacity()).min(final_len).max(required);
    let size = capacity.saturating_mul(size_of::<T>());
    values.try_reserve_exact(capacity - values.len()).map_err(|_| make_allocation_error(size))?;
    check_available(0)
}

/// Returns an empty vector with capacity for `len` elements.
pub(super) fn allocate<T>(len: usize) -> Result<Vec<T>> {
    let mut values = Vec::new();
    reserve(&mut values, len, len).map(|()| values)
}
