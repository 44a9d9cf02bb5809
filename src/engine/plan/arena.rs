//! The arena: one device allocation that holds all buffers of a frame.
//!
//! A frame runs on several streams. Stream 0 computes features, and waits for all work on the other streams before it
//! allocates, so it may reuse any freed memory. Another stream may reuse its own freed memory, and memory that was
//! freed before it [forked](ArenaStream::fork_from) from stream 0. Time is measured as the number of allocations so
//! far.
//!
//! A stream may instead [run in parallel](ArenaStream::begin_parallel_work) with stream 0. What it allocates is then
//! freed only once stream 0 has joined it.

use std::sync::{
    Arc, Mutex, MutexGuard, PoisonError,
    atomic::{AtomicUsize, Ordering},
};

use crate::{
    base::{DType, Result},
    launch::{Context, GpuContext, PrezeroedTensor},
    runtime::{LaunchTarget, Stream},
    tensor::{Allocation, bytes_for},
};

const ALIGNMENT: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct AllocationRecord {
    bytes: usize,
    stream_index: usize,
    /// The allocation count when this allocation was freed.
    free_time: usize,
    /// This allocation's stream is ordered after every use of the allocations whose `free_time` is less than this.
    reuse_horizon: usize,
    /// Whether it is zeroed before the graph is launched, and so shares no memory with an earlier allocation.
    is_prezeroed: bool,
}

/// Returns whether the allocations with indices `a` and `b` must not overlap.
fn has_conflict(records: &[AllocationRecord], a: usize, b: usize) -> bool {
    let (earlier, later) = (records[a.min(b)], records[a.max(b)]);
    if later.is_prezeroed {
        true
    } else if later.stream_index == earlier.stream_index {
        earlier.free_time > a.max(b)
    } else {
        earlier.free_time >= later.reuse_horizon
    }
}

/// Returns the offset of each allocation and the arena size in bytes. It assigns offsets by first fit, in descending
/// order of size, after the prezeroed allocations, which occupy the first [`count_prezeroed_bytes`].
pub(super) fn assign_offsets(records: &[AllocationRecord]) -> (Vec<usize>, usize) {
    let mut order: Vec<usize> = (0..records.len()).collect();
    order.sort_by_key(|&index| std::cmp::Reverse((records[index].is_prezeroed, records[index].bytes)));
    let (mut offsets, mut assigned, mut total_bytes) = (vec![0; records.len()], Vec::new(), 0);
    for index in order {
        let mut offset = 0;
        for &other in assigned.iter().filter(|&&other| has_conflict(records, index, other)) {
            if offset + records[index].bytes <= offsets[other] {
                break;
            }
            offset = offset.max(offsets[other] + records[other].bytes);
        }
        assigned.insert(assigned.partition_point(|&other| offsets[other] <= offset), index);
        (offsets[index], total_bytes) = (offset, total_bytes.max(offset + records[index].bytes));
    }
    (offsets, total_bytes)
}

pub(super) fn count_prezeroed_bytes(records: &[AllocationRecord]) -> usize {
    records.iter().filter(|record| record.is_prezeroed).map(|record| record.bytes).sum()
}

/// Returns preassigned addresses, and logs the lifetime of each allocation.
#[derive(Default)]
pub(super) struct Arena {
    log: Arc<Mutex<Vec<AllocationRecord>>>,
    /// In allocation order. Further allocations get placeholder addresses, which must not be dereferenced.
    addresses: Vec<usize>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Arena {
    pub fn with_offsets(start: usize, offsets: &[usize]) -> Self {
        Self { addresses: offsets.iter().map(|offset| start + offset).collect(), ..Self::default() }
    }

    pub fn allocations(&self) -> Vec<AllocationRecord> {
        lock(&self.log).clone()
    }

    /// # Safety
    /// Kernels that use this stream's allocations may run only while the memory at the arena's addresses is alive, and
    /// only if [`Arena::allocations`] equals the records that were passed to [`assign_offsets`].
    pub unsafe fn make_stream(&self, index: usize, target: LaunchTarget, allows_tf32: bool) -> ArenaStream<'_> {
        ArenaStream {
            arena: self,
            index,
            target,
            allows_tf32,
            uses_prezeroed_memory: false,
            fork_time: 0.into(),
            retained: Mutex::new(None),
        }
    }
}

pub(super) struct ArenaStream<'a> {
    arena: &'a Arena,
    index: usize,
    pub target: LaunchTarget,
    allows_tf32: bool,
    /// Whether its zeroed buffers are prezeroed. Its graph must then be launched only after that memory has been
    /// zeroed.
    pub uses_prezeroed_memory: bool,
    /// The allocation count when this stream last forked from stream 0.
    fork_time: AtomicUsize,
    /// While it runs in parallel with stream 0, the owners of the memory that its work accesses.
    retained: Mutex<Option<Vec<Box<dyn Send>>>>,
}

impl ArenaStream<'_> {
    /// Orders this stream after `main`, which is stream 0 and must have waited for all enqueued work that is not
    /// parallel.
    pub fn fork_from(&self, main: &Self) -> Result<()> {
        self.target.wait_for(&main.target)?;
        self.fork_time.store(lock(&self.arena.log).len(), Ordering::Relaxed);
        Ok(())
    }

    /// Forks from `main`, which need not wait for this stream's next work until it [joins](Self::join) it. Earlier
    /// parallel work of this stream is joined first.
    pub fn begin_parallel_work(&self, main: &Self) -> Result<()> {
        self.join(main).and_then(|()| self.fork_from(main))?;
        *lock(&self.retained) = Some(Vec::new());
        Ok(())
    }

    /// Keeps `owner` alive until the parallel work of this stream, if there is any, has been joined.
    pub fn retain(&self, owner: impl Send + 'static) {
        if let Some(retained) = &mut *lock(&self.retained) {
            retained.push(Box::new(owner));
        }
    }

    /// Orders `main` after this stream, and ends its parallel work.
    pub fn join(&self, main: &Self) -> Result<()> {
        main.target.wait_for(&self.target)?;
        *lock(&self.retained) = None;
        Ok(())
    }
}

struct AllocationGuard(Arc<Mutex<Vec<AllocationRecord>>>, usize);

impl Drop for AllocationGuard {
    fn drop(&mut self) {
        let mut log = lock(&self.0);
        log[self.1].free_time = log.len();
    }
}

impl GpuContext for ArenaStream<'_> {
    fn device(&self) -> usize {
        self.target.device()
    }

    fn stream(&self) -> Result<Stream> {
        self.target.stream()
    }

    fn allows_tf32(&self) -> bool {
        self.allows_tf32
    }

    fn get_launch_target(&self) -> Result<LaunchTarget> {
        Ok(self.target.clone())
    }

    fn allocate(&self, dtype: DType, shape: &[usize]) -> Result<Allocation> {
        let (bytes, mut log) = (bytes_for(dtype, shape)?.max(1).next_multiple_of(ALIGNMENT), lock(&self.arena.log));
        let address = self.arena.addresses.get(log.len()).copied().unwrap_or((1 + log.len()) << 24);
        let guard = Arc::new(AllocationGuard(self.arena.log.clone(), log.len()));
        self.retain(guard.clone());
        let reuse_horizon = if self.index == 0 { log.len() + 1 } else { self.fork_time.load(Ordering::Relaxed) };
        log.push(AllocationRecord {
            bytes,
            stream_index: self.index,
            free_time: usize::MAX,
            reuse_horizon,
            is_prezeroed: false,
        });
        // SAFETY: the caller of `Arena::make_stream` guarantees that, whenever a kernel uses `address`, it is valid for
        // `bytes` bytes and overlaps no conflicting allocation.
        Ok(unsafe { Allocation::on_target(address as *mut u8, bytes, self.target.clone(), guard) })
    }

    fn allocate_prezeroed(&self, dtype: DType, shape: &[usize]) -> Result<Option<PrezeroedTensor>> {
        if !self.uses_prezeroed_memory {
            return Ok(None);
        }
        let tensor = Context::Gpu(self).allocate_uninit(dtype, shape)?;
        lock(&self.arena.log).last_mut().expect("the allocation has a record").is_prezeroed = true;
        Ok(Some(PrezeroedTensor(tensor)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stream_reuses_only_memory_freed_before_its_fork() -> Result<()> {
        let target = LaunchTarget::DryRun(crate::runtime::KernelCollector::for_arch(80)?);
        // Stream `owner` allocates and frees a buffer, and then streams 0 and 2 allocate. Stream 2 forks at
        // `fork_step`.
        let measure_arena = |owner: usize, fork_step: usize| -> Result<usize> {
            let arena = Arena::default();
            // SAFETY: a dry run executes no kernel.
            let streams = [0, 1, 2].map(|index| unsafe { arena.make_stream(index, target.clone(), false) });
            let fork_at = |step| if step == fork_step { streams[2].fork_from(&streams[0]) } else { Ok(()) };
            let first = streams[owner].allocate(DType::U8, &[4 * ALIGNMENT])?;
            fork_at(0)?;
            drop(first);
            let _second = streams[0].allocate(DType::U8, &[ALIGNMENT])?;
            fork_at(1)?;
            let _third = streams[2].allocate(DType::U8, &[2 * ALIGNMENT])?;
            Ok(assign_offsets(&arena.allocations()).1 / ALIGNMENT)
        };
        for owner in [0, 1] {
            assert_eq!([measure_arena(owner, 0)?, measure_arena(owner, 1)?, measure_arena(owner, 2)?], [6, 4, 6]);
        }
        Ok(())
    }

    #[test]
    fn scratch_of_parallel_work_is_reused_only_after_the_join() -> Result<()> {
        let target = LaunchTarget::DryRun(crate::runtime::KernelCollector::for_arch(80)?);
        for (is_joined, expected_size) in [(false, 2), (true, 1)] {
            let arena = Arena::default();
            // SAFETY: a dry run executes no kernel.
            let [main, branch] = [0, 1].map(|index| unsafe { arena.make_stream(index, target.clone(), false) });
            branch.begin_parallel_work(&main)?;
            drop(branch.allocate(DType::U8, &[ALIGNMENT])?);
            is_joined.then(|| branch.join(&main)).transpose()?;
            let _buffer = main.allocate(DType::U8, &[ALIGNMENT])?;
            assert_eq!(assign_offsets(&arena.allocations()).1, expected_size * ALIGNMENT);
        }
        Ok(())
    }

    #[test]
    fn conflicting_allocations_never_overlap() {
        let mut rng = fastrand::Rng::with_seed(0);
        for _ in 0..200 {
            let make_record = |index: usize| AllocationRecord {
                bytes: rng.usize(1..9),
                stream_index: rng.usize(..3),
                free_time: index + rng.usize(1..9),
                reuse_horizon: rng.usize(..=index),
                is_prezeroed: rng.usize(..5) == 0,
            };
            let records: Vec<AllocationRecord> = (0..30).map(make_record).collect();
            let (offsets, total_bytes) = assign_offsets(&records);
            let end = |record: usize| offsets[record] + records[record].bytes;
            for (a, b) in
                (0..30).flat_map(|a| (0..a).map(move |b| (a, b))).filter(|&(a, b)| has_conflict(&records, a, b))
            {
                assert!(end(a) <= offsets[b] || end(b) <= offsets[a]);
            }
            assert_eq!((0..30).map(end).max(), Some(total_bytes));
            let prezeroed_end = (0..30).filter(|&index| records[index].is_prezeroed).map(end).max();
            assert_eq!(prezeroed_end.unwrap_or(0), count_prezeroed_bytes(&records));
        }
    }
}
