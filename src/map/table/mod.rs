//! The neighbor table: for each tap and output row, the input row that it reads.
//!
//! On the GPU, rows are permuted into slots, so that adjacent slots have similar active taps. The row permutation has
//! each slot's row. A tap mask has a bit for each tap that is active in any of 16 consecutive slots, which lets kernels
//! skip the other taps. On the CPU the permutation is the identity. Every reader of a table bounds-checks its values.

mod cpu;
mod gpu;

use super::{
    MAX_ROWS, Parts, Sites,
    parts::PartsReader,
    window::{KernelShape, Window},
};
use crate::{
    base::{Device, Result},
    launch::{Context, LaunchContext},
    runtime::constants::CONV_TILE_ROWS,
    tensor::{Tensor, TensorView},
};

/// The slots per tile of each schedule.
const SCHEDULE_TILE_ROWS: [usize; 2] = [CONV_TILE_ROWS, 2 * CONV_TILE_ROWS];

#[derive(Clone, Debug)]
pub(crate) struct NeighborTable {
    /// `[taps, rows]`, with -1 where there is no neighbor.
    pub entries: Tensor,
    /// On the GPU, the row of each slot. A schedule for each of [`SCHEDULE_TILE_ROWS`] may follow: the indices of the
    /// tiles in descending order of their active tap count, and the number of those that have any.
    pub row_permutation: Option<Tensor>,
    /// `[rows / 16, taps / 32]`, rounded up, on the GPU.
    pub tap_masks: Option<Tensor>,
}

/// The inputs of the cost model that selects how a table's rows are sorted on the GPU.
#[derive(Clone, Copy, Debug)]
pub(super) struct UsageHint {
    /// The maximum of the sizes of an input row and an output row.
    pub row_bytes: usize,
    /// The expected number of layers that read the table. A layer whose taps are mostly inactive counts twice.
    pub expected_layer_count: usize,
}

fn get_mask_shape(tap_count: usize, row_count: usize) -> [usize; 2] {
    [row_count.div_ceil(16), tap_count.div_ceil(32)]
}

/// Returns the total length of the schedules for tiles of fewer than `tile_rows_limit` slots.
fn get_schedules_len(row_count: usize, tile_rows_limit: usize) -> usize {
    let preceding = SCHEDULE_TILE_ROWS.into_iter().filter(|&tile_rows| tile_rows < tile_rows_limit);
    preceding.map(|tile_rows| row_count.div_ceil(tile_rows) + 1).sum()
}

impl NeighborTable {
    pub fn tap_count(&self) -> usize {
        self.entries.shape()[0]
    }

    pub fn row_count(&self) -> usize {
        self.entries.shape()[1]
    }

    /// Returns the schedule for `tile_rows`, one of [`SCHEDULE_TILE_ROWS`], if the table has schedules.
    pub fn get_tile_schedule(&self, tile_rows: usize) -> Option<TensorView<'_>> {
        assert!(SCHEDULE_TILE_ROWS.contains(&tile_rows), "no schedule has tiles of {tile_rows} slots");
        let row_count = self.row_count();
        let [start, end] = [tile_rows, tile_rows + 1].map(|limit| row_count + get_schedules_len(row_count, limit));
        let row_permutation = self.row_permutation.as_ref().filter(|tensor| tensor.shape()[0] >= end)?;
        row_permutation.erased().slice(0, start..end).ok()
    }

    /// Builds the table of the neighbors in `input` of each row of `output` under `window`. The entry of `center_tap`,
    /// which must be that of the window, is the row's own index. Without `usage_hint`, the row permutation is the
    /// identity on the GPU too.
    pub(super) fn from_sites(
        context: Context,
        input: &Sites,
        output: &Sites,
        window: &Window,
        center_tap: Option<usize>,
        usage_hint: Option<UsageHint>,
    ) -> Result<Self> {
        match context {
            Context::Cpu(threads) => cpu::build_table(threads, input, output, window, center_tap),
            Context::Gpu(gpu) => gpu::build_table_from_coords(
                &LaunchContext::new(gpu)?,
                input,
                output,
                window,
                center_tap.is_some(),
                usage_hint,
            ),
        }
    }

    /// Builds a table from `[taps, rows]` entries in row order.
    pub(super) fn from_entries(
        context: Context,
        entries: Tensor,
        kernel_shape: &KernelShape,
        row_bytes: usize,
    ) -> Result<Self> {
        match context {
            Context::Cpu(_) => Ok(Self { entries, row_permutation: None, tap_masks: None }),
            Context::Gpu(gpu) => gpu::build_table_from_entries(
                &LaunchContext::new(gpu)?,
                &entries,
                kernel_shape,
                UsageHint { row_bytes, expected_layer_count: 2 },
            ),
        }
    }

    pub(super) fn write_parts(&self, parts: &mut Parts) {
        parts.push_integers([
            self.row_count(),
            self.row_permutation.as_ref().map_or(0, |permutation| permutation.shape()[0] - self.row_count()),
        ]);
        parts.tensors.extend([&self.entries].into_iter().chain(&self.row_permutation).chain(&self.tap_masks).cloned());
    }

    pub(super) fn read_parts(tap_count: usize, reader: &mut PartsReader) -> Result<Self> {
        let (row_count, is_on_gpu) = (reader.read_integer(0..=MAX_ROWS)?, reader.device != Device::Cpu);
        let full_len = get_schedules_len(row_count, usize::MAX);
        let schedule_len = if reader.read_integer(0..=full_len)? > 0 { full_len } else { 0 };
        Ok(Self {
            entries: reader.read_tensor(&[tap_count, row_count])?,
            row_permutation: is_on_gpu.then(|| reader.read_tensor(&[row_count + schedule_len])).transpose()?,
            tap_masks: is_on_gpu.then(|| reader.read_tensor(&get_mask_shape(tap_count, row_count))).transpose()?,
        })
    }
}
