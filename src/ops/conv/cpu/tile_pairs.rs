//! The pairs of one tile of output rows, and their products with a weight panel.

use std::ops::Range;

use pulp::Simd;

use super::microkernel::{get_panel_width, run_microkernel};
use crate::{
    base::{Result, host_memory::try_resize},
    cpu::simd::{iter_set_bits, pack_bitmask, prefetch, prefetch_range},
    ops::cpu::Accumulator,
};

/// The prefetch distance in vector multiply-adds, which covers the latency of main memory.
const PREFETCH_DISTANCE: usize = 2048;
/// The maximum prefetch distance in blocks of rows.
const MAX_PREFETCH_BLOCKS: usize = 8;
/// The pairs after the end of a list that a prefetch may read. A block has at most 8 rows.
const PADDING: usize = (MAX_PREFETCH_BLOCKS + 2) * 8;

/// Writes `[entry, index]` to `list` for each of `entries` that is below `bound`, and returns their number. It may
/// overwrite the rest of `list`, which must be as long as `entries`.
#[inline(always)]
fn list_pairs<S: Simd>(entries: &[i32], bound: u32, list: &mut [[u32; 2]]) -> usize {
    assert!(list.len() >= entries.len());
    let (mut pair_count, mut first_index) = (0, 0);
    #[cfg(target_arch = "x86_64")]
    if const { crate::cpu::simd::has_avx2::<S>() } {
        let vectors = entries.as_chunks().0;
        // SAFETY: `S` is dispatched only on a CPU that supports its instructions, which include AVX2. `list` has a pair
        // for each entry.
        (pair_count, first_index) = (unsafe { list_pairs_avx2(vectors, bound, list.as_mut_ptr()) }, 8 * vectors.len());
    }
    for (inputs, first_index) in entries[first_index..].chunks(64).zip((first_index..).step_by(64)) {
        for index in iter_set_bits(pack_bitmask(inputs.iter().map(|&input| (input as u32) < bound))) {
            // SAFETY: `index` is below `inputs.len()`, and `list` has a pair for each entry.
            unsafe {
                *list.get_unchecked_mut(pair_count) =
                    [*inputs.get_unchecked(index) as u32, (first_index + index) as u32]
            };
            pair_count += 1;
        }
    }
    pair_count
}

/// [`list_pairs`] by one permutation for 8 entries, without a branch.
///
/// # Safety
/// The CPU must support AVX2, and `list` must be writable for 8 pairs for each of `vectors`.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
unsafe fn list_pairs_avx2(vectors: &[[i32; 8]], bound: u32, list: *mut [u32; 2]) -> usize {
    use std::arch::x86_64::*;

    /// For each mask, the indices of its set bits, in the lanes that the two unpack instructions read in order.
    static PERMUTATIONS: [[u8; 8]; 256] = {
        let (mut permutations, mut index) = ([[0; 8]; 256], 0usize);
        while index < 256 * 8 {
            let (mask, bit) = (index / 8, index % 8);
            if mask >> bit & 1 == 1 {
                let rank = (mask & ((1 << bit) - 1)).count_ones() as usize;
                permutations[mask][[0, 1, 4, 5, 2, 3, 6, 7][rank]] = bit as u8;
            }
            index += 1;
        }
        permutations
    };

    let mut pair_count = 0;
    // SAFETY: the caller guarantees AVX2. `pair_count` grows by at most 8 for each vector, so the stores are in bounds.
    unsafe {
        let (bounds, mut first_indices) = (_mm256_set1_epi32(bound as i32), _mm256_setzero_si256());
        for &inputs in vectors {
            let inputs = bytemuck::cast(inputs);
            let is_invalid = _mm256_cmpeq_epi32(_mm256_max_epu32(inputs, bounds), inputs);
            let mask = !_mm256_movemask_ps(_mm256_castsi256_ps(is_invalid)) as u8;
            let lanes = _mm256_cvtepu8_epi32(_mm_cvtsi64_si128(i64::from_le_bytes(PERMUTATIONS[usize::from(mask)])));
            let (inputs, indices) =
                (_mm256_permutevar8x32_epi32(inputs, lanes), _mm256_add_epi32(first_indices, lanes));
            let pairs = [_mm256_unpacklo_epi32(inputs, indices), _mm256_unpackhi_epi32(inputs, indices)];
            list.add(pair_count).cast::<[__m256i; 2]>().write_unaligned(pairs);
            pair_count += mask.count_ones() as usize;
            first_indices = _mm256_add_epi32(first_indices, _mm256_set1_epi32(8));
        }
    }
    pair_count
}

/// A tile's pairs as (input row, row in the tile), ordered by tap.
#[derive(Default)]
pub(in crate::ops) struct TilePairs {
    list: Vec<[u32; 2]>,
    /// The end offset of each tap's pairs in `list`.
    tap_ends: Vec<usize>,
}

impl TilePairs {
    /// Collects the entries that are below `input_row_count`, followed by at least [`PADDING`] pairs of unspecified
    /// value.
    #[inline(always)]
    pub fn collect<'a, S: Simd>(
        &mut self,
        entries_by_tap: impl Iterator<Item = &'a [i32]>,
        input_row_count: usize,
    ) -> Result<()> {
        self.tap_ends.clear();
        let mut pair_count = 0;
        let mut entries_by_tap = entries_by_tap.peekable();
        while let Some(tap_entries) = entries_by_tap.next() {
            entries_by_tap.peek().inspect(|next| prefetch_range(next.as_ptr(), next.len()));
            let len = self.list.len().max(pair_count + tap_entries.len() + PADDING);
            try_resize(&mut self.list, len, [0; 2])?;
            pair_count += list_pairs::<S>(tap_entries, input_row_count as u32, &mut self.list[pair_count..]);
            self.tap_ends.push(pair_count);
        }
        Ok(())
    }

    pub fn tap_count(&self) -> usize {
        self.tap_ends.len()
    }

    #[inline(always)]
    fn get_range(&self, tap: usize) -> Range<usize> {
        tap.checked_sub(1).map_or(0, |previous| self.tap_ends[previous])..self.tap_ends[tap]
    }

    /// Returns the pairs of `tap` followed by at least [`PADDING`] others, and their number without those.
    #[inline(always)]
    pub fn get_padded_pairs(&self, tap: usize) -> (&[[u32; 2]], usize) {
        (&self.list[self.get_range(tap).start..], self.get_range(tap).len())
    }

    #[inline(always)]
    pub fn has_pairs(&self, tap: usize) -> bool {
        !self.get_range(tap).is_empty()
    }
}

/// The arguments that all microkernel calls for one panel share.
#[derive(Clone, Copy)]
pub(in crate::ops) struct MicrokernelArgs<'a, A> {
    pub features: *const A,
    pub feature_pitch: usize,
    pub c_in: usize,
    pub panel: &'a [A],
    /// The panel's first column in the first row of accumulators.
    pub accumulators: *mut A,
    pub pitch: usize,
}

impl<A: Accumulator> MicrokernelArgs<'_, A> {
    /// Runs the microkernel on a `block` of pairs, and prefetches the input rows of `prefetch_block`.
    ///
    /// # Safety
    /// Each of the first `ROWS` pairs of `block` must index a row of `features` and a row of `accumulators`. `panel`
    /// must have `c_in` rows of `VECTORS` vectors.
    #[inline(always)]
    unsafe fn run_block<S: Simd, const ROWS: usize, const VECTORS: usize>(
        self,
        simd: S,
        block: &[[u32; 2]],
        prefetch_block: &[[u32; 2]],
    ) {
        let (block, prefetch_block) = (&block[..ROWS], &prefetch_block[..ROWS]);
        let get_input_row = |pair: [u32; 2]| self.features.wrapping_add(pair[0] as usize * self.feature_pitch);
        let inputs = std::array::from_fn(|row| get_input_row(block[row]));
        let accumulators = |row: usize| self.accumulators.wrapping_add(block[row][1] as usize * self.pitch);
        let prefetch_inputs =
            |k: usize| (0..ROWS).for_each(|row| prefetch(get_input_row(prefetch_block[row]).wrapping_add(k)));
        let get_operands = |k: usize| (k, self.panel.as_ptr().wrapping_add(k * get_panel_width::<A, S>(VECTORS)));
        // SAFETY: the caller guarantees that each pair indexes `c_in` features and a row of accumulators, and that
        // `panel` has `c_in` rows.
        unsafe {
            run_microkernel::<A, S, ROWS, VECTORS>(simd, inputs, self.c_in, get_operands, accumulators, prefetch_inputs)
        };
    }

    /// Adds the products of all pairs of `tap`. The pairs that pad its last block are added to `extra_row`.
    ///
    /// # Safety
    /// Each pair of `tap` must index a row of `features` and a row of `accumulators`, which must also have the row
    /// `extra_row`. `panel` must have `c_in` rows of `VECTORS` vectors.
    #[inline(always)]
    pub unsafe fn run_tap<S: Simd, const ROWS: usize, const VECTORS: usize>(
        self,
        simd: S,
        pairs: &TilePairs,
        tap: usize,
        extra_row: usize,
    ) {
        let (list, Range { start, end }) = (&pairs.list[..], pairs.get_range(tap));
        let prefetch_blocks = PREFETCH_DISTANCE.div_ceil(ROWS * VECTORS * self.c_in).min(MAX_PREFETCH_BLOCKS);
        let (prefetch_list, tail_len) = (&list[prefetch_blocks * ROWS..], (end - start) % ROWS);
        // SAFETY: the caller guarantees that the pairs are valid. The padding of `tail_block` is used only if the tap
        // has a pair, and indexes that pair's input row and `extra_row`.
        unsafe {
            for index in (start..end - tail_len).step_by(ROWS) {
                self.run_block::<S, ROWS, VECTORS>(simd, &list[index..], &prefetch_list[index..]);
            }
            let tail_block: [_; ROWS] = std::array::from_fn(|row| match row < tail_len {
                true => list[end - tail_len + row],
                false => [list[start][0], extra_row as u32],
            });
            // Two rows saturate the FMA units only if the panel has more than two vectors.
            if VECTORS > 2 {
                for index in (0..tail_len).step_by(2) {
                    self.run_block::<S, 2, VECTORS>(
                        simd,
                        &tail_block[index..],
                        &prefetch_list[end - tail_len + index..],
                    );
                }
            } else if tail_len > 0 {
                self.run_block::<S, ROWS, VECTORS>(simd, &tail_block, &prefetch_list[end - tail_len..]);
            }
        }
    }
}
