//! The grid and the state of `grid_exclusive_scan` in `cuda/common/scan.cuh`.

use super::LaunchContext;
use crate::{
    base::{DType, Result},
    runtime::constants::SCAN_TILE_SIZE,
    tensor::Tensor,
};

#[derive(Clone, Copy)]
pub(crate) struct ScanGrid {
    block_count: usize,
}

impl ScanGrid {
    pub fn new(item_count: usize) -> Self {
        Self { block_count: item_count.div_ceil(SCAN_TILE_SIZE).max(1) }
    }

    pub fn size(self) -> [usize; 2] {
        [self.block_count, 1]
    }

    /// The number of `u64` elements in the state, which must be zeroed before each launch.
    pub fn state_len(self) -> usize {
        self.block_count + 1
    }

    pub fn allocate_state(self, launcher: &LaunchContext) -> Result<Tensor> {
        launcher.allocate_zeros(DType::I64, &[self.state_len()])
    }
}
