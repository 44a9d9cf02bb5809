//! The weight gradient, in which an input channel's nonzero features select rows of a panel of the output gradient.

use pulp::Simd;

use super::{PanelVectors, are_finite, run_masked_microkernel, select_panel_vectors};
use crate::{
    base::{Result, host_memory::try_resize},
    cpu::simd::{dispatch, is_avx2, prefetch_range},
    ops::{
        conv::cpu::{
            microkernel::{AlignedBuffer, add_to_row, get_panel_width},
            weight_gradient::{BLOCK_K, PrefetchList},
        },
        cpu::{Accumulator, MatrixView},
    },
};

/// The input channels of a strip, which is one cache line of each pair's features.
const STRIP_CHANNELS: usize = 16;

/// Returns the panel width, or `None` if the dense microkernel is faster.
pub(in crate::ops::conv::cpu) fn select_panel<A: Accumulator, S: Simd>(
    features: MatrixView,
    c_out: usize,
    pairs_per_tap: usize,
) -> Option<PanelVectors> {
    // The input channels amortize the copy of a panel, and the pairs amortize the transposition of the sums.
    let is_amortized = features.width >= 2 * STRIP_CHANNELS && pairs_per_tap >= 2 * BLOCK_K;
    let is_supported = is_avx2::<S>() && size_of::<A>() == 4 && !features.as_bytes_with_pitch().0.is_empty();
    (is_amortized && is_supported).then(|| select_panel_vectors::<A, S>(features, BLOCK_K as f64, [c_out; 2]))?
}

/// Up to [`BLOCK_K`] rows, which start at `offsets` in `values`.
#[derive(Clone, Copy)]
pub(in crate::ops::conv::cpu) struct BlockRows<'a, A> {
    pub values: &'a [A],
    pub offsets: &'a [usize],
}

/// The sums of a segment of pairs, which are zero between segments.
#[derive(Default)]
pub(in crate::ops::conv::cpu) struct SegmentSums {
    /// `[panels, in, width]`.
    sums: AlignedBuffer,
    /// A block's features, as `[strips, BLOCK_K, STRIP_CHANNELS]`.
    strips: AlignedBuffer,
    /// For each input channel, the pairs of the block whose feature is nonzero or NaN.
    masks: Vec<u64>,
    /// A block's gradient, as `[BLOCK_K, width]`.
    panel: AlignedBuffer,
}

/// Copies the strip at `first_channel` of each row of `features`, and returns the mask of each channel.
#[inline(always)]
fn pack_strip<A: Accumulator>(
    features: BlockRows<A>,
    first_channel: usize,
    strip: &mut [[A; STRIP_CHANNELS]],
) -> [u64; STRIP_CHANNELS] {
    let mut masks = [0; STRIP_CHANNELS];
    // Masks of 32 rows have the lane size of the features.
    for (half, (offsets, strip)) in features.offsets.chunks(32).zip(strip.chunks_mut(32)).enumerate() {
        let mut half_masks = [0u32; STRIP_CHANNELS];
        for (row, (offset, line)) in offsets.iter().zip(strip).enumerate() {
            let values: [A; STRIP_CHANNELS] =
                features.values[offset + first_channel..][..STRIP_CHANNELS].as_chunks().0[0];
            *line = values;
            for channel in 0..STRIP_CHANNELS {
                half_masks[channel] |= u32::from(!values[channel].is_zero()).wrapping_neg() & 1 << row;
            }
        }
        for channel in 0..STRIP_CHANNELS {
            masks[channel] |= u64::from(half_masks[channel]) << (32 * half);
        }
    }
    masks
}

impl SegmentSums {
    /// Adds the outer products of a block of pairs. The rows of `features` must be padded to whole strips.
    pub fn add_block<'a, A: Accumulator, S: Simd, const VECTORS: usize>(
        &mut self,
        simd: S,
        [c_out, c_in]: [usize; 2],
        [gradient, features]: [BlockRows<A>; 2],
        mut prefetch_lists: impl Iterator<Item = PrefetchList<'a>>,
    ) -> Result<()> {
        let (width, strip_count) = (get_panel_width::<A, S>(VECTORS), c_in.div_ceil(STRIP_CHANNELS));
        let k_size = features.offsets.len();
        assert!(k_size <= BLOCK_K && gradient.offsets.len() == k_size);
        let sums = self.sums.get_slice::<A>(c_out.next_multiple_of(width) * c_in)?;
        let strips = self.strips.get_slice::<A>(strip_count * BLOCK_K * STRIP_CHANNELS)?;
        let strips = strips.as_chunks_mut().0.as_chunks_mut::<BLOCK_K>().0;
        let panel = self.panel.get_slice::<A>(BLOCK_K * width)?;
        try_resize(&mut self.masks, strip_count * STRIP_CHANNELS, 0)?;
        let masks = self.masks.as_chunks_mut().0;
        dispatch!(
            simd,
            for (index, (strip, masks)) in strips.iter_mut().zip(&mut *masks).enumerate() {
                *masks = pack_strip(features, index * STRIP_CHANNELS, strip);
            }
        );
        for (column, sums) in (0..).step_by(width).zip(sums.chunks_exact_mut(c_in * width)) {
            let is_finite = dispatch!(simd, {
                let width = get_panel_width::<A, S>(VECTORS);
                for (row, offset) in panel.chunks_exact_mut(width).zip(gradient.offsets) {
                    let source = &gradient.values[offset + column..];
                    match c_out - column {
                        len if len >= width => row.copy_from_slice(&source[..width]),
                        len => row[..len].copy_from_slice(&source[..len]),
                    }
                }
                are_finite(&panel[..k_size * width])
            });
            // The product of zero and a value that is not finite is NaN.
            let forced_mask = if is_finite { 0 } else { u64::MAX.unbounded_shr((BLOCK_K - k_size) as u32) };
            let strips = strips.iter().zip(&*masks);
            for ((strip, masks), sums) in strips.zip(sums.chunks_mut(STRIP_CHANNELS * width)) {
                let lists = [prefetch_lists.next(), prefetch_lists.next()];
                let (panel, next_strip) = (panel.as_ptr(), strip.as_ptr_range().end);
                dispatch!(simd, {
                    const ROWS_PER_CALL: usize = BLOCK_K / STRIP_CHANNELS;
                    let width = get_panel_width::<A, S>(VECTORS);
                    for (channel, (mask, output)) in masks.iter().zip(sums.chunks_exact_mut(width)).enumerate() {
                        for list in lists.iter().flatten() {
                            list.prefetch_rows::<ROWS_PER_CALL>(channel);
                        }
                        prefetch_range(next_strip.wrapping_add(channel * ROWS_PER_CALL), ROWS_PER_CALL);
                        prefetch_range(output.as_ptr(), width);
                        let mut sums = [A::zero().splat(simd); VECTORS];
                        // SAFETY: the masks have bits below `BLOCK_K`, which is the row count of `strip` and of
                        // `panel`. The rows of `panel` and `output` have `VECTORS` vectors.
                        unsafe {
                            let get_feature = |k: usize| strip.get_unchecked(k)[channel];
                            run_masked_microkernel(simd, mask | forced_mask, get_feature, panel, &mut sums);
                            add_to_row(simd, output.as_mut_ptr(), sums);
                        }
                    }
                });
            }
        }
        prefetch_lists.for_each(|list| list.prefetch_all_rows());
        Ok(())
    }

    /// Moves the sums to the first `c_out` rows and `c_in` columns of `output`, whose rows have `pitch` elements.
    pub fn drain_transposed<A: Accumulator>(
        &mut self,
        width: usize,
        [c_out, c_in]: [usize; 2],
        output: &mut [A],
        pitch: usize,
    ) -> Result<()> {
        let sums = self.sums.get_slice::<A>(c_out.next_multiple_of(width) * c_in)?;
        for (panel, output) in
            sums.chunks_exact_mut(c_in * width).zip(output[..c_out * pitch].chunks_mut(width * pitch))
        {
            for (index, strip) in panel.chunks_mut(STRIP_CHANNELS * width).enumerate() {
                for (column, row) in output.chunks_exact_mut(pitch).enumerate() {
                    let row = &mut row[index * STRIP_CHANNELS..];
                    row.iter_mut().zip(strip.chunks_exact(width)).for_each(|(value, sums)| *value = sums[column]);
                }
                strip.fill(A::zero());
            }
        }
        Ok(())
    }
}
