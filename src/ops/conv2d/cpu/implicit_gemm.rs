//! Convolution as one GEMM per tap over its pairs, which omit the padding and the input pixels that are all zero.

use pulp::Simd;

use super::{GemmOperands, panels::iter_column_blocks, tiles::Tile};
use crate::{
    base::{Result, host_memory::reserve_total},
    cpu::simd::dispatch,
    ops::{
        conv::cpu::{
            microkernel::{AlignedBuffer, MicrokernelTask, get_panel_width},
            tile_pairs::{MicrokernelArgs, TilePairs},
        },
        cpu::Accumulator,
    },
};

/// The maximum column count of a tile's accumulators.
const MAX_BLOCK_COLUMNS: usize = 128;

pub(super) struct ImplicitGemmTask<'a, A>(pub GemmOperands<'a, A>);

/// The buffers that a thread reuses between tiles.
#[derive(Default)]
struct ThreadScratch {
    accumulators: AlignedBuffer,
    /// The input pixel of each tap and position, or -1.
    entries: Vec<i32>,
    pairs: TilePairs,
}

impl<A: Accumulator> MicrokernelTask<A> for ImplicitGemmTask<'_, A> {
    type Output = Result<()>;

    fn run<S: Simd, const ROWS: usize, const VECTORS: usize>(self, simd: S) -> Result<()> {
        let GemmOperands { threads, shape, input, is_active, panels, writer } = self.0;
        let (width, c_in) = (get_panel_width::<A, S>(VECTORS), shape.group_c_in);
        let tiles = Tile::list(&shape.phases, writer.shape());
        threads.try_for_each(tiles, |ThreadScratch { accumulators, entries, pairs }, tile| {
            if tile.len == 0 {
                return Ok(());
            }
            let taps = &shape.phases.tap_order[tile.phase.first_tap as usize..][..tile.phase.tap_count()];
            entries.clear();
            reserve_total(entries, taps.len() * tile.len)?;
            for tap in 0..taps.len() {
                let pixels = tile.iter_input_pixels(input, tap).map(|pixel| pixel.filter(|&pixel| is_active[pixel]));
                entries.extend(pixels.map(|pixel| pixel.map_or(-1, |pixel| pixel as i32)));
            }
            dispatch!(simd, pairs.collect::<S>(entries.chunks_exact(tile.len), input.pixel_count()))?;

            for block in iter_column_blocks(shape, width, MAX_BLOCK_COLUMNS / width) {
                let pitch = block.panels.len() * width;
                let accumulators = accumulators.get_slice::<A>((tile.len + 1) * pitch)?;
                accumulators.fill(A::zero());
                let features = input.get_pointer(0, block.first_input_channel, c_in).cast();
                dispatch!(
                    simd,
                    for (tap, kernel_index) in taps.iter().enumerate() {
                        for (column, panel) in (0..).step_by(width).zip(block.panels.clone()) {
                            let panel =
                                &panels[(panel * shape.tap_count() + kernel_index) * c_in * width..][..c_in * width];
                            let (accumulators, feature_pitch) = (accumulators[column..].as_mut_ptr(), input.pitch);
                            let arguments =
                                MicrokernelArgs { features, feature_pitch, c_in, panel, accumulators, pitch };
                            // SAFETY: the pairs index pixels of `input`, whose dtype is `A`, and positions of the tile,
                            // whose accumulators have the extra row `tile.len`. `panel` has `c_in` rows.
                            unsafe { arguments.run_tap::<S, ROWS, VECTORS>(simd, pairs, tap, tile.len) };
                        }
                    }
                );
                dispatch!(
                    simd,
                    for (sums, pixel) in accumulators.chunks_exact_mut(pitch).zip(tile.iter_output_pixels()) {
                        // SAFETY: each output pixel belongs to one tile.
                        unsafe {
                            writer.write(pixel, block.output_channels.start, &mut sums[..block.output_channels.len()])
                        };
                    }
                );
            }
            Ok(())
        })
    }
}
