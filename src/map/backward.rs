//! The pair lists and the reverse table that the gradients of a layer read.

use super::{
    Geometry, KernelMap, MAX_ROWS, MAX_TAPS, NeighborTable, Parts, Sites,
    kernel_map::Symmetry,
    pairs::{
        MAX_PAIRS, PairLists, ReversedEntries, cpu,
        gpu::{self, PairFormat},
    },
    parts::PartsReader,
};
use crate::{
    base::{DType, Result, require},
    launch::{Context, LaunchContext},
    tensor::{Tensor, check::arg},
};

/// A [`KernelMap`] reversed, for input gradients, and listed as pairs, for weight gradients. Build it once for each
/// map. Cloning is cheap.
#[derive(Clone, Debug)]
pub struct BackwardMap {
    /// `[2, pairs]`: input rows, then output rows.
    pairs: Tensor,
    /// `[taps + 1]`: the offset of each tap's first pair, followed by the pair count.
    tap_offsets: Tensor,
    /// For each input row and tap, the output row that reads it. If several do, each but the first gets an overflow row
    /// after the input's rows.
    pub(crate) reverse_table: NeighborTable,
    /// The input row of each overflow row.
    pub(crate) overflow_rows: Option<Tensor>,
    /// Whether the reverse table is the forward table, which must then be read with its taps in reverse order.
    pub(crate) is_symmetric: bool,
    /// Whether `pairs` has the capacity of the worst case, and the sites may end with padding rows.
    is_padded: bool,
    output_row_count: usize,
}

impl BackwardMap {
    /// Builds the backward map of `map`. On the GPU it synchronizes to read the pair count.
    pub fn new(context: Context, map: &KernelMap) -> Result<Self> {
        Self::build(context, map, None, false)
    }

    /// [`BackwardMap::new`] without synchronization, for sites that may end with padding rows. The pair lists have the
    /// capacity of the worst case. On the GPU, the output sites of `map` must be distinct.
    ///
    /// `inverse` is the map with the opposite sites and the inverse geometry, whose table is then shared.
    #[doc(hidden)]
    pub fn new_padded(context: Context, map: &KernelMap, inverse: Option<&KernelMap>) -> Result<Self> {
        let is_padded = matches!(context, Context::Gpu(_));
        let is_supported = !is_padded || map.symmetry != Symmetry::Unknown;
        require!(is_supported, "coordinates", "distinct sites in compiled training", "sites that may have duplicates");
        if let Some(inverse) = inverse {
            inverse.require_on(context)?;
            let expected = [map.taps(), map.output_rows(), map.input_rows()];
            let actual = [inverse.taps(), inverse.input_rows(), inverse.output_rows()];
            require!(actual == expected, "inverse", "the taps, input rows and output rows {expected:?}", "{actual:?}");
        }
        // With duplicates on either side, the inverse map is not the reverse.
        let inverse = inverse.filter(|inverse| ![map.symmetry, inverse.symmetry].contains(&Symmetry::Unknown));
        Self::build(context, map, inverse, is_padded)
    }

    /// [`BackwardMap::new_padded`] on the GPU, from the distinct `[input, output]` sites of a map and the other
    /// arguments of [`KernelMap::tuned`]. A submanifold `geometry` must be symmetric.
    pub(crate) fn from_sites(
        context: Context,
        [input, output]: [&Sites; 2],
        geometry: &Geometry,
        row_bytes: usize,
    ) -> Result<Self> {
        if geometry.is_submanifold() {
            return Self::new_padded(context, &KernelMap::tuned(context, input, output, geometry, row_bytes)?, None);
        }
        let Context::Gpu(gpu) = context else { unreachable!("only a plan omits a map") };
        assert!(!input.has_duplicates() && !output.has_duplicates(), "the inverse map must be the reverse");
        let reverse_table = KernelMap::tuned(context, output, input, &geometry.inverse(), row_bytes)?.table;
        let format = PairFormat::Reversed(geometry.count_max_pairs([input.len(), output.len()]));
        let (pairs, tap_offsets) = gpu::list_pairs(&LaunchContext::new(gpu)?, &reverse_table, format)?;
        let (is_symmetric, is_padded, output_row_count) = (false, true, output.len());
        Ok(Self { pairs, tap_offsets, reverse_table, overflow_rows: None, is_symmetric, is_padded, output_row_count })
    }

    /// [`BackwardMap::new_padded`] on the GPU, for a symmetric `map` whose weight gradients all read its table.
    pub(crate) fn without_pair_lists(context: Context, map: &KernelMap) -> Result<Self> {
        assert!(map.is_symmetric(), "the table must be its own reverse");
        Ok(Self {
            pairs: context.allocate_uninit(DType::I32, &[2, 0])?,
            tap_offsets: context.allocate_uninit(DType::I32, &[map.taps() + 1])?,
            reverse_table: map.table.clone(),
            overflow_rows: None,
            is_symmetric: true,
            is_padded: true,
            output_row_count: map.output_rows(),
        })
    }

    fn build(context: Context, map: &KernelMap, inverse: Option<&KernelMap>, is_padded: bool) -> Result<Self> {
        map.require_on(context)?;
        let capacity = map.taps() * map.input_rows().min(map.output_rows());
        let format = if is_padded { PairFormat::Capacity(capacity) } else { PairFormat::Exact };
        let (pairs, tap_offsets) = match context {
            Context::Cpu(threads) => cpu::list_compact_pairs(threads, &map.table),
            Context::Gpu(gpu) => gpu::list_pairs(&LaunchContext::new(gpu)?, &map.table, format),
        }?;
        let (is_symmetric, row_count) = (map.is_symmetric(), map.input_row_count);
        let (reverse_table, overflow_rows) = if is_symmetric {
            (map.table.clone(), None)
        } else if let Some(inverse) = inverse {
            (inverse.table.clone(), None)
        } else {
            let is_injective = map.symmetry == Symmetry::Injective;
            let ReversedEntries { entries, overflow_rows } = match context {
                Context::Cpu(threads) => cpu::reverse_pairs(threads, &pairs, &tap_offsets, row_count),
                Context::Gpu(gpu) => {
                    gpu::reverse_pairs(&LaunchContext::new(gpu)?, &pairs, &tap_offsets, row_count, is_injective)
                }
            }?;
            let total_row_count = entries.shape()[1];
            require!(
                total_row_count <= MAX_ROWS,
                "map",
                "at most {MAX_ROWS} input rows and repeated pairs",
                "{total_row_count}"
            );
            (
                NeighborTable::from_entries(context, entries, &map.kernel_shape, map.row_bytes)?,
                (total_row_count > row_count).then_some(overflow_rows),
            )
        };
        Ok(Self {
            pairs,
            tap_offsets,
            reverse_table,
            overflow_rows,
            is_symmetric,
            is_padded,
            output_row_count: map.output_rows(),
        })
    }

    /// The number of taps.
    pub fn taps(&self) -> usize {
        self.reverse_table.tap_count()
    }

    /// The number of (input row, output row) pairs, summed over the taps.
    pub fn pairs(&self) -> usize {
        self.pairs.shape()[1]
    }

    /// The row count of the layer's input features.
    pub fn input_rows(&self) -> usize {
        self.reverse_table.row_count() - self.overflow_row_count()
    }

    /// The row count of the layer's output features.
    pub fn output_rows(&self) -> usize {
        self.output_row_count
    }

    pub(crate) fn get_pair_lists(&self) -> PairLists<'_> {
        let symmetric_table = self.is_symmetric.then_some(&self.reverse_table);
        PairLists { rows: &self.pairs, tap_offsets: &self.tap_offsets, symmetric_table, is_padded: self.is_padded }
    }

    fn overflow_row_count(&self) -> usize {
        self.overflow_rows.as_ref().map_or(0, |rows| rows.shape()[0])
    }

    /// Decomposes the map into a header and tensors.
    pub fn to_parts(&self) -> Parts {
        let mut parts = Parts { header: Vec::new(), tensors: vec![self.pairs.clone(), self.tap_offsets.clone()] };
        parts.push_integers([self.taps(), self.pairs(), self.output_row_count, self.is_symmetric.into()]);
        self.reverse_table.write_parts(&mut parts);
        parts.push_integers([self.overflow_row_count()]);
        parts.tensors.extend(self.overflow_rows.clone());
        parts
    }

    /// Reconstructs a map from the result of [`BackwardMap::to_parts`].
    ///
    /// # Safety
    /// `parts` must meet the [precondition](Parts#safety) of [`Parts`].
    pub unsafe fn from_parts(parts: Parts) -> Result<Self> {
        let mut reader = PartsReader::new(parts);
        let (tap_count, pair_count) = (reader.read_integer(1..=MAX_TAPS)?, reader.read_integer(0..=MAX_PAIRS)?);
        let (output_row_count, is_symmetric) = (reader.read_integer(0..=MAX_ROWS)?, reader.read_flag()?);
        let (pairs, tap_offsets) = (reader.read_tensor(&[2, pair_count])?, reader.read_tensor(&[tap_count + 1])?);
        let reverse_table = NeighborTable::read_parts(tap_count, &mut reader)?;
        let (row_count, is_consistent) =
            (reverse_table.row_count(), !is_symmetric || reverse_table.row_count() == output_row_count);
        require!(is_consistent, "parts", "{output_row_count} rows in a symmetric map", "{row_count}");
        let overflow_row_count = reader.read_integer(0..=reverse_table.row_count())?;
        let overflow_rows = (overflow_row_count > 0).then(|| reader.read_tensor(&[overflow_row_count])).transpose()?;
        Ok(Self { pairs, tap_offsets, reverse_table, overflow_rows, is_symmetric, is_padded: false, output_row_count })
    }

    pub(crate) fn require_on(&self, context: Context) -> Result<()> {
        arg("backward", self.pairs.erased()).on(context.device()).map(drop)
    }
}
