//! The CPU context.

mod host_pool;

child_trials!(host_pool);
