//! Kernel maps as lists of (input row, output row) pairs for each tap.

pub(super) mod cpu;
pub(super) mod gpu;

use super::{
    Geometry, KernelMap, MAX_ROWS, NeighborTable, Sites,
    kernel_map::{DEFAULT_ROW_BYTES, Symmetry},
    window::KernelShape,
};
use crate::{
    base::{Result, require},
    copy::make_contiguous_aligned,
    launch::{Context, LaunchContext},
    tensor::{Tensor, TensorView, check::arg},
};

/// The maximum number of pairs in a compact list.
pub(super) const MAX_PAIRS: usize = i32::MAX as usize;

fn check_pair_count(pair_count: usize) -> Result<usize> {
    require!(pair_count <= MAX_PAIRS, "map", "at most {MAX_PAIRS} pairs", "{pair_count} or more");
    Ok(pair_count)
}

/// The pairs that a weight gradient reads. On the GPU their values need not be valid rows.
#[derive(Clone, Copy)]
pub(crate) struct PairLists<'a> {
    /// `[2, capacity]`: input rows, then output rows. On the CPU the capacity is the pair count.
    pub rows: &'a Tensor,
    /// `[taps + 1]`: the offset of each tap's first pair, followed by the pair count.
    pub tap_offsets: &'a Tensor,
    /// The table that has the same pairs, if it is symmetric.
    pub symmetric_table: Option<&'a NeighborTable>,
    /// Whether the operands may have padding rows, and the lists may be shorter than their capacity.
    pub is_padded: bool,
}

impl PairLists<'_> {
    pub fn tap_count(&self) -> usize {
        self.tap_offsets.shape()[0] - 1
    }

    pub fn capacity(&self) -> usize {
        self.rows.shape()[1]
    }

    /// Whether only `symmetric_table` has the pairs. See [`BackwardMap::without_pair_lists`](super::BackwardMap).
    pub fn is_omitted(&self) -> bool {
        self.is_padded && self.capacity() == 0 && self.symmetric_table.is_some_and(|table| table.row_count() > 0)
    }
}

/// Returns a layer's connections in spconv's format: int32 `[2, taps, rows]` pairs and `[taps]` counts.
///
/// `pairs[0]` holds input rows and `pairs[1]` output rows. Each tap's pairs come first, in the order of their output
/// rows, and -1 fills the rest. `rows` is the input's row count, or the output's if that has duplicates and is
/// larger. Every tap is counted, in a submanifold layer too.
///
/// ```
/// use sparsevox::{Context, Geometry, Sites, TensorView, indice_pairs};
/// let sites = Sites::new(Context::CPU, TensorView::new(&[0, 4, 0, 5], &[2, 2])?, 1, &[8])?;
/// let (pairs, counts) = indice_pairs(Context::CPU, &sites, &sites, &Geometry::submanifold(&[3])?)?;
/// assert_eq!(counts.as_slice::<i32>()?, [1, 2, 1]);
/// assert_eq!(pairs.as_slice::<i32>()?, [0, -1, 0, 1, 1, -1, 1, -1, 0, 1, 0, -1]);
/// # Ok::<(), sparsevox::Error>(())
/// ```
pub fn indice_pairs(context: Context, input: &Sites, output: &Sites, geometry: &Geometry) -> Result<(Tensor, Tensor)> {
    let table = KernelMap::build(context, input, output, geometry, None)?.table;
    let pitch = input.len().max(if output.has_duplicates() { output.len() } else { 0 });
    match context {
        Context::Cpu(threads) => cpu::list_padded_pairs(threads, &table, pitch),
        Context::Gpu(gpu) => gpu::list_pairs(&LaunchContext::new(gpu)?, &table, gpu::PairFormat::Pitched(pitch)),
    }
}

impl KernelMap {
    /// Builds a map from pair lists in the format of [`indice_pairs`]. A row out of range, or an output row that
    /// repeats within a tap, is an error. On the GPU it synchronizes to read the result of that validation.
    pub fn from_pairs(
        context: Context,
        pairs: TensorView<i32>,
        counts: TensorView<i32>,
        input_row_count: usize,
        output_row_count: usize,
    ) -> Result<Self> {
        arg("pairs", pairs).on(context.device())?.shape(&[Some(2), None, None])?;
        let (tap_count, row_counts) = (pairs.shape()[1], [input_row_count, output_row_count]);
        arg("counts", counts).on(context.device())?.shape(&[tap_count])?;
        require!(input_row_count.max(output_row_count) <= MAX_ROWS, "rows", "at most {MAX_ROWS}", "{row_counts:?}");
        check_pair_count(pairs.layout().len() / 2)?;
        let (kernel_shape, pairs, counts) = (
            KernelShape::new(&[tap_count, 1])?,
            make_contiguous_aligned(context, pairs)?,
            make_contiguous_aligned(context, counts)?,
        );
        let entries = match context {
            Context::Cpu(threads) => cpu::build_entries(threads, pairs.view(), counts.view(), row_counts),
            Context::Gpu(gpu) => gpu::build_entries(&LaunchContext::new(gpu)?, pairs.view(), counts.view(), row_counts),
        }?;
        let table = NeighborTable::from_entries(context, entries, &kernel_shape, DEFAULT_ROW_BYTES)?;
        Ok(Self { table, kernel_shape, input_row_count, row_bytes: DEFAULT_ROW_BYTES, symmetry: Symmetry::Unknown })
    }
}

/// The entries of a map's reverse, in row order.
pub(super) struct ReversedEntries {
    /// `[taps, input rows + overflow rows]`.
    pub entries: Tensor,
    /// The input row of each overflow row. A pair gets an overflow row unless it is the first for its tap and input
    /// row.
    pub overflow_rows: Tensor,
}
