//! Dtypes, host memory and atomic file writes.

#[cfg(unix)]
mod atomic_file;
mod dtype;
mod host_memory;

child_trials!(
    #[cfg(unix)]
    atomic_file,
    dtype,
    host_memory
);
