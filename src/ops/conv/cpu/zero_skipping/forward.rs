//! The forward pass, in which a row's nonzero features select rows of a weight panel.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use pulp::Simd;

use super::{
    PanelVectors, are_finite,
    row_masks::{ChannelChunks, build_nonzero_masks},
    run_masked_microkernel, select_panel_vectors,
};
use crate::{
    base::Result,
    cpu::simd::{CACHE_LINE_BYTES, dispatch, prefetch, prefetch_range, prefetch_to_l2},
    ops::{
        conv::cpu::{
            forward::ForwardTask,
            microkernel::{add_to_row, get_panel_width},
            tile_loop::{Tile, compute_tiles},
            weight_packer::WeightPacker,
        },
        cpu::{Accumulator, MatrixView},
    },
    tensor::Tensor,
};

/// The prefetch distance of features, in pairs. Masks have twice the distance.
const PREFETCH_PAIRS: usize = 3;
/// The bytes of the next weights that each microkernel call prefetches.
const PREFETCH_WEIGHT_BYTES: usize = 4 * CACHE_LINE_BYTES;

/// Returns `None` if a weight is not finite, or if the dense microkernel is faster on its `dense_pitch` columns.
pub(in crate::ops::conv::cpu) fn try_forward<A: Accumulator, S: Simd>(
    simd: S,
    task: ForwardTask<A>,
    dense_pitch: usize,
) -> Result<Option<Tensor>> {
    let ([c_out, tap_count, c_in], problem) = (task.problem.weight.shape_array(), task.problem);
    // Every input row gets a mask, which is wasted if the table reads only a few of them.
    if !(1..=problem.table.row_count() * tap_count).contains(&problem.features.shape()[0]) {
        return Ok(None);
    }
    let k_size = c_in as f64 / ChannelChunks::new(c_in).chunk_count as f64;
    match select_panel_vectors::<A, S>(MatrixView::new(problem.features)?, k_size, [c_out, dense_pitch]) {
        Some(PanelVectors::Eight) => run_forward::<A, S, 8>(simd, task),
        Some(PanelVectors::Twelve) => run_forward::<A, S, 12>(simd, task),
        None => Ok(None),
    }
}

/// Returns `None` if a weight is not finite, since its product with zero is NaN.
fn run_forward<A: Accumulator, S: Simd, const VECTORS: usize>(simd: S, task: ForwardTask<A>) -> Result<Option<Tensor>> {
    let (ForwardTask { threads, problem, features }, width) = (task, get_panel_width::<A, S>(VECTORS));
    let ([c_out, _, c_in], is_finite) = (problem.weight.shape_array(), AtomicBool::new(true));
    let mut packed =
        WeightPacker::new(problem.weight, width)?.pack_all_panels::<A>(threads, problem.table, &|panel| {
            if !dispatch!(simd, are_finite(panel)) {
                is_finite.store(false, Relaxed);
            }
        })?;
    if !is_finite.into_inner() {
        return Ok(None);
    }
    let (packed, chunks) = (&*packed.as_uninit_slice::<A>()?, ChannelChunks::new(c_in));
    let masks = build_nonzero_masks(simd, threads, features, chunks)?;
    let (masks, pitch) = (masks.as_slice::<i64>()?, c_out.next_multiple_of(width));
    let output =
        compute_tiles(simd, threads, problem, pitch, &|Tile { row_count, pairs, accumulators, buffer, .. }| {
            let partial_sums =
                buffer.get_slice::<A>(if chunks.chunk_count > 1 { row_count * width } else { 0 })?.as_mut_ptr();
            for tap in (0..pairs.tap_count()).filter(|&tap| pairs.has_pairs(tap)) {
                let (pairs, pair_count) = pairs.get_padded_pairs(tap);
                for column in (0..pitch).step_by(width) {
                    let panel = &packed[(tap * pitch + column) * c_in..][..width * c_in];
                    // SAFETY: `WeightPacker::pack_all_panels` initializes the panels of every tap with a non-negative
                    // entry, and this tap has a listed pair.
                    let panel = unsafe { panel.assume_init_ref() };
                    // The weights of one chunk fit in the L1 cache.
                    for chunk in 0..chunks.chunk_count {
                        let channels = chunks.get_channels(chunk);
                        let arguments = ChunkArgs {
                            features: features[channels.start..].as_ptr(),
                            feature_pitch: c_in,
                            masks: masks[chunk..].as_ptr().cast(),
                            mask_pitch: chunks.chunk_count,
                            weights: &panel[channels.start * width..channels.end * width],
                            partial_sums,
                            accumulators: accumulators[column..].as_mut_ptr(),
                            pitch,
                        };
                        // SAFETY: the pairs index rows of `features`, of `masks` and of the tile, and the masks have
                        // bits only for `channels`. A tap has at most `row_count` pairs.
                        unsafe {
                            match (channels.start == 0, channels.end == c_in) {
                                (true, true) => arguments.run_pairs::<S, VECTORS, true, true>(simd, pairs, pair_count),
                                (true, false) => {
                                    arguments.run_pairs::<S, VECTORS, true, false>(simd, pairs, pair_count)
                                }
                                (false, true) => {
                                    arguments.run_pairs::<S, VECTORS, false, true>(simd, pairs, pair_count)
                                }
                                (false, false) => {
                                    arguments.run_pairs::<S, VECTORS, false, false>(simd, pairs, pair_count)
                                }
                            }
                        }
                    }
                }
            }
            Ok(())
        });
    output.map(Some)
}

/// The operands for one chunk of input channels and one panel. The pointers address the chunk or the panel in row 0.
#[derive(Clone, Copy)]
struct ChunkArgs<'a, A> {
    features: *const A,
    feature_pitch: usize,
    masks: *const u64,
    mask_pitch: usize,
    /// A row of the panel for each channel of the chunk.
    weights: &'a [A],
    /// For each pair, its sums over the preceding chunks.
    partial_sums: *mut A,
    accumulators: *mut A,
    pitch: usize,
}

impl<A: Accumulator> ChunkArgs<'_, A> {
    /// Multiplies the first `pair_count` of `pairs`. The first chunk starts the sums at zero, and the last one adds
    /// them to the accumulators.
    ///
    /// # Safety
    /// Each of those pairs must index a row of `features`, of `masks` and of `accumulators`, and there must be at least
    /// one. Each set bit of a mask must index a feature and a row of `weights`. The rows of `weights`, of
    /// `accumulators` and the `pair_count` rows of `partial_sums` must have `VECTORS` vectors.
    #[inline(never)]
    unsafe fn run_pairs<S: Simd, const VECTORS: usize, const IS_FIRST: bool, const IS_LAST: bool>(
        self,
        simd: S,
        pairs: &[[u32; 2]],
        pair_count: usize,
    ) {
        // SAFETY: the caller guarantees that the indices of the first `pair_count` pairs and the bits of their masks
        // are in bounds. Later pairs are only prefetched.
        dispatch!(simd, unsafe {
            let Self { features, feature_pitch, masks, mask_pitch, weights, partial_sums, accumulators, pitch } = self;
            let get_features = |pair: [u32; 2]| features.wrapping_add(pair[0] as usize * feature_pitch);
            let get_mask = |pair: [u32; 2]| masks.wrapping_add(pair[0] as usize * mask_pitch);
            let (partial_sums, width) =
                (partial_sums.cast::<[A::Vector<S>; VECTORS]>(), get_panel_width::<A, S>(VECTORS));
            let (pairs, mut next_mask) = (&pairs[..pair_count + 2 * PREFETCH_PAIRS], get_mask(pairs[0]).read());
            for (index, window) in pairs.array_windows::<{ 2 * PREFETCH_PAIRS + 1 }>().enumerate() {
                // A mask is loaded one pair early, which shortens the recovery from a mispredicted loop exit.
                let next_pair = window[usize::from(index + 1 < pair_count)];
                let mask = std::mem::replace(&mut next_mask, get_mask(next_pair).read());
                let (row, output) = (get_features(window[0]), accumulators.add(window[0][1] as usize * pitch));
                prefetch(get_mask(window[2 * PREFETCH_PAIRS]));
                prefetch_range(get_features(window[PREFETCH_PAIRS]), 64);
                if IS_LAST {
                    prefetch_range(output, width);
                }
                if index * PREFETCH_WEIGHT_BYTES < size_of_val(weights) {
                    let next_weights = weights.as_ptr_range().end.wrapping_byte_add(index * PREFETCH_WEIGHT_BYTES);
                    for offset in (0..PREFETCH_WEIGHT_BYTES).step_by(CACHE_LINE_BYTES) {
                        prefetch_to_l2(next_weights.wrapping_byte_add(offset));
                    }
                }
                let partial_sums = partial_sums.wrapping_add(index);
                let mut sums = if IS_FIRST { [A::zero().splat(simd); VECTORS] } else { partial_sums.read_unaligned() };
                run_masked_microkernel(simd, mask, |k| row.add(k).read(), weights.as_ptr(), &mut sums);
                if IS_LAST { add_to_row(simd, output, sums) } else { partial_sums.write_unaligned(sums) }
            }
        })
    }
}
