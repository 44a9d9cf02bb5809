//! The threads and memory that ops use on the CPU.

use std::sync::{
    Mutex, OnceLock, PoisonError,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use super::{Allocator, Host};
use crate::{
    base::{DType, Result},
    tensor::Allocation,
};

/// The threads and memory that ops use on the CPU. [`Rayon`] is the default.
pub trait CpuContext: Sync {
    /// The maximum number of threads that an op uses.
    fn threads(&self) -> usize;

    /// Calls `worker` on up to `thread_count` threads, and blocks until all calls have returned. The workers share one
    /// task queue. Any remaining tasks run on the calling thread. If a worker panics, so does the op.
    fn run(&self, thread_count: usize, worker: &(dyn Fn() + Sync));

    /// Allocates host memory for results and scratch buffers, aligned to 16 bytes.
    fn allocate(&self, dtype: DType, shape: &[usize]) -> Result<Allocation> {
        Host.allocate(dtype, shape)
    }
}

/// The current rayon pool, with memory from [`Host`].
#[derive(Clone, Copy, Debug, Default)]
pub struct Rayon;

impl CpuContext for Rayon {
    fn threads(&self) -> usize {
        rayon::current_num_threads()
    }

    fn run(&self, thread_count: usize, worker: &(dyn Fn() + Sync)) {
        rayon::in_place_scope(|scope| {
            (1..thread_count).for_each(|_| scope.spawn(|_| worker()));
            worker();
        });
    }
}

impl dyn CpuContext + '_ {
    /// Runs `work` on every task in parallel, with one `S` for each thread. A single task stays on this thread.
    ///
    /// If it returns, every task has run to completion, for any implementation of [`CpuContext::run`]. Callers rely on
    /// that to initialize memory.
    pub(crate) fn for_each<I, S: Default>(&self, tasks: I, work: impl Fn(&mut S, I::Item) + Sync)
    where
        I: ExactSizeIterator + Send,
    {
        let task_count = tasks.len();
        let (queue, unfinished_workers) = (Mutex::new(tasks), AtomicUsize::new(0));
        let pop_task = || queue.lock().unwrap_or_else(PoisonError::into_inner).next();
        let worker = || {
            unfinished_workers.fetch_add(1, Relaxed);
            let mut scratch = S::default();
            while let Some(task) = pop_task() {
                work(&mut scratch, task);
            }
            unfinished_workers.fetch_sub(1, Relaxed);
        };
        if task_count > 1 {
            self.run(task_count.min(self.threads()), &worker);
        }
        // This call runs the tasks that remain if `run` called no worker.
        worker();
        assert!(unfinished_workers.into_inner() == 0, "a worker panicked, and `CpuContext::run` caught the panic");
    }

    /// `for_each` for fallible tasks. If it returns `Ok`, every task has returned `Ok`.
    pub(crate) fn try_for_each<I, S: Default>(
        &self,
        tasks: I,
        work: impl Fn(&mut S, I::Item) -> Result<()> + Sync,
    ) -> Result<()>
    where
        I: ExactSizeIterator + Send,
    {
        let first_error = OnceLock::new();
        self.for_each(tasks, |scratch, task| {
            if first_error.get().is_none()
                && let Err(error) = work(scratch, task)
            {
                first_error.get_or_init(|| error);
            }
        });
        first_error.into_inner().map_or(Ok(()), Err)
    }
}

#[cfg(test)]
mod tests {
    use std::panic::{AssertUnwindSafe, catch_unwind};

    use super::CpuContext;

    struct PanicCatchingContext;

    impl CpuContext for PanicCatchingContext {
        fn threads(&self) -> usize {
            2
        }

        fn run(&self, _: usize, worker: &(dyn Fn() + Sync)) {
            catch_unwind(AssertUnwindSafe(worker)).ok();
        }
    }

    #[test]
    #[should_panic = "caught the panic"]
    fn for_each_does_not_return_after_an_incomplete_task() {
        <dyn CpuContext>::for_each(&PanicCatchingContext, 0..2, |(), task| assert_eq!(task, 1));
    }
}
