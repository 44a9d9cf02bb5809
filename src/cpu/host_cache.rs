//! The cache of large host blocks behind [`HostPool`](super::HostPool) on Linux.

use std::{
    ptr,
    sync::{Arc, Mutex, Weak},
};

use crate::{base::Device, tensor::Allocation};

pub(crate) const HUGE_PAGE_BYTES: usize = 2 << 20;
/// The size of the smallest block that is cached.
const MIN_BLOCK_BYTES: usize = 8 << 20;

/// A dedicated anonymous mapping. Unlike heap memory, it is not already backed by small pages.
#[derive(Debug)]
struct Mapping {
    start: *mut libc::c_void,
    len: usize,
}

// SAFETY: any thread may call `munmap`.
unsafe impl Send for Mapping {}
// SAFETY: a shared reference exposes only the address and the length.
unsafe impl Sync for Mapping {}

impl Mapping {
    fn new(len: usize) -> Option<Self> {
        let (protection, flags) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        // SAFETY: a new anonymous mapping changes no memory that is in use.
        let start = unsafe { libc::mmap(ptr::null_mut(), len, protection, flags, -1, 0) };
        (start != libc::MAP_FAILED).then(|| Self { start, len })
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: `start` and `len` describe the entire mapping, to which no reference remains.
        unsafe { libc::munmap(self.start, self.len) };
    }
}

/// Unused blocks, the oldest first.
#[derive(Debug)]
struct FreeList {
    blocks: Vec<Mapping>,
    max_bytes: usize,
}

impl FreeList {
    /// Removes the smallest block that holds `bytes` and is less than 1.5 times as large. If there is none, it unmaps
    /// the blocks below `bytes`, which bounds the peak memory while a loop allocates its largest blocks.
    fn take_block(&mut self, bytes: usize) -> Option<Mapping> {
        let blocks = &mut self.blocks;
        let candidates =
            (0..blocks.len()).rev().filter(|&index| (bytes..bytes + bytes / 2).contains(&blocks[index].len));
        let selected = candidates.min_by_key(|&index| blocks[index].len).map(|index| blocks.remove(index));
        blocks.retain(|block| selected.is_some() || block.len >= bytes);
        selected
    }

    /// Adds a block, and unmaps the oldest ones until at most `max_bytes` remain.
    fn insert_block(&mut self, mapping: Mapping) {
        self.blocks.push(mapping);
        while self.blocks.iter().map(|block| block.len).sum::<usize>() > self.max_bytes {
            self.blocks.remove(0);
        }
    }
}

/// A shared free list. It is only ever locked with `try_lock`, since a forked process may inherit it locked.
#[derive(Debug)]
pub(super) struct BlockCache {
    free_list: Arc<Mutex<FreeList>>,
    max_bytes: usize,
}

impl BlockCache {
    pub fn new(max_bytes: usize) -> Self {
        Self { free_list: Arc::new(Mutex::new(FreeList { blocks: Vec::new(), max_bytes })), max_bytes }
    }

    /// Returns `None` if blocks of this size are not cached, or if the system is out of memory.
    pub fn allocate(&self, bytes: usize) -> Option<Allocation> {
        if !(MIN_BLOCK_BYTES..=self.max_bytes).contains(&bytes) {
            return None;
        }
        let cached = self.free_list.try_lock().ok().and_then(|mut free_list| free_list.take_block(bytes));
        let mapping = cached.or_else(|| Mapping::new(bytes.next_multiple_of(HUGE_PAGE_BYTES)))?;
        let start = mapping.start.cast();
        let block = CachedMapping { mapping: Some(mapping), free_list: Arc::downgrade(&self.free_list) };
        // SAFETY: the mapping has at least `bytes` bytes, and `block` owns it exclusively until it is dropped.
        Some(unsafe { Allocation::new(start, bytes, Device::Cpu, block) })
    }

    /// Unmaps the cached blocks, and returns whether there were any.
    pub fn clear(&self) -> bool {
        self.free_list.try_lock().is_ok_and(|mut free_list| free_list.blocks.drain(..).count() > 0)
    }
}

/// A block in use. Dropping it returns it to its cache, if that still exists.
struct CachedMapping {
    mapping: Option<Mapping>,
    free_list: Weak<Mutex<FreeList>>,
}

impl Drop for CachedMapping {
    fn drop(&mut self) {
        let (Some(mapping), Some(free_list)) = (self.mapping.take(), self.free_list.upgrade()) else { return };
        // SAFETY: `mapping` is exclusively owned and unused, so the kernel may zero any page until its next write.
        let reclaimable = unsafe { libc::madvise(mapping.start, mapping.len, libc::MADV_FREE) } == 0;
        if reclaimable && let Ok(mut free_list) = free_list.try_lock() {
            free_list.insert_block(mapping);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn free_list_is_bounded_and_matches_blocks_by_size() {
        let mut free_list = FreeList { blocks: Vec::new(), max_bytes: 512 << 20 };
        for mebibytes in [300, 120, 90, 100] {
            free_list.insert_block(Mapping::new(mebibytes << 20).unwrap());
        }
        let mut take_block = |mebibytes: usize| free_list.take_block(mebibytes << 20).map(|mapping| mapping.len >> 20);
        assert_eq!([10, 95, 95, 95, 90].map(&mut take_block), [None, Some(100), Some(120), None, None]);
        assert!(free_list.blocks.is_empty());
    }
}
