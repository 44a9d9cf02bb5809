//! The allocator of the voxelizers and of CPU engines that run on NumPy arrays.

use std::sync::LazyLock;

use sparsevox::HostPool;

/// Importing the module initializes it, so a forked child never inherits an initialization in progress.
pub static HOST_POOL: LazyLock<HostPool> = LazyLock::new(|| HostPool::new(512 << 20));
