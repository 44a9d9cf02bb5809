//! Depthwise convolution, vectorized over the channels.

use super::{
    pixels::{OutputWriter, Pixels},
    tiles::Tile,
};
use crate::{
    base::{Result, host_memory::try_resize},
    cpu::{CpuContext, simd::dispatch},
    ops::{conv2d::weight::LayerShape, cpu::Accumulator},
};

/// `weight` is `[taps, channels]`.
pub(super) fn forward<A: Accumulator>(
    threads: &dyn CpuContext,
    shape: &LayerShape,
    input: &Pixels,
    weight: &[A],
    writer: &OutputWriter<A>,
) -> Result<()> {
    let channel_count = shape.c_out();
    threads.try_for_each(Tile::list(&shape.phases, writer.shape()), |accumulators: &mut Vec<A>, tile| {
        accumulators.clear();
        try_resize(accumulators, tile.len * channel_count, A::zero())?;
        dispatch!({
            for tap in 0..tile.phase.tap_count() {
                let weights = &weight[shape.phases.tap_order[tile.phase.first_tap as usize + tap] * channel_count..];
                for (sums, pixel) in
                    accumulators.chunks_exact_mut(channel_count).zip(tile.iter_input_pixels(input, tap))
                {
                    let Some(pixel) = pixel else { continue };
                    let factors = input.get_pixel::<A>(pixel).iter().zip(weights);
                    sums.iter_mut().zip(factors).for_each(|(sum, (&value, &weight))| *sum += value * weight);
                }
            }
            for (sums, pixel) in accumulators.chunks_exact_mut(channel_count).zip(tile.iter_output_pixels()) {
                // SAFETY: each output pixel belongs to one tile.
                unsafe { writer.write(pixel, 0, sums) };
            }
        });
        Ok(())
    })
}
