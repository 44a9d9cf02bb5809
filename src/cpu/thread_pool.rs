//! A thread pool that a forked process replaces. The threads of rayon's global pool do not exist after a fork.

use std::{
    env, process,
    ptr::null_mut,
    sync::{
        Arc, Mutex, PoisonError,
        atomic::{AtomicPtr, Ordering},
    },
    thread,
};

use rayon::{ThreadPool, ThreadPoolBuilder};

use crate::base::{Error, Result};

struct ProcessState {
    process_id: u32,
    pool: Mutex<Option<Arc<ThreadPool>>>,
}

/// A child process leaks its parent's state, whose mutex may have been locked at the fork.
fn get_process_state() -> &'static ProcessState {
    static STATE: AtomicPtr<ProcessState> = AtomicPtr::new(null_mut());
    let process_id = process::id();
    loop {
        let current = STATE.load(Ordering::Acquire);
        // SAFETY: the pointer is null or comes from `Box::into_raw` below, and is never freed.
        if let Some(state) = unsafe { current.as_ref() }.filter(|state| state.process_id == process_id) {
            return state;
        }
        let state = Box::into_raw(Box::new(ProcessState { process_id, pool: Mutex::default() }));
        let _ = STATE.compare_exchange(current, state, Ordering::AcqRel, Ordering::Acquire);
    }
}

/// `OMP_NUM_THREADS` may list a count for each nesting level, of which the first applies.
fn read_thread_count(variable: &str) -> Option<usize> {
    env::var(variable).ok()?.split(',').next()?.trim().parse().ok().filter(|&count| count > 0)
}

/// Runs `work` in a rayon pool of the current process, which [`Context::CPU`](crate::Context::CPU) uses inside `work`.
/// Unlike rayon's global pool, it also works in a forked child.
///
/// `thread_count` defaults to `OMP_NUM_THREADS`, and `RAYON_NUM_THREADS` limits it. If none of them is set, the pool
/// has a thread for each available CPU.
pub fn run_in_thread_pool<T: Send>(thread_count: Option<usize>, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    let limits =
        [thread_count.or_else(|| read_thread_count("OMP_NUM_THREADS")), read_thread_count("RAYON_NUM_THREADS")];
    let count = limits.into_iter().flatten().min().or_else(|| thread::available_parallelism().ok().map(usize::from));
    let count = count.unwrap_or(1).max(1);
    let mut cached = get_process_state().pool.lock().unwrap_or_else(PoisonError::into_inner);
    let pool = match cached.as_ref().filter(|pool| pool.current_num_threads() == count) {
        Some(pool) => pool.clone(),
        None => {
            let builder = ThreadPoolBuilder::new().num_threads(count).thread_name(|index| format!("sparsevox-{index}"));
            let pool = builder
                .build()
                .map_err(|error| Error::Framework(format!("could not start {count} threads: {error}")))?;
            cached.insert(Arc::new(pool)).clone()
        }
    };
    drop(cached);
    pool.install(work)
}
