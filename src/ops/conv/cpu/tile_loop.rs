//! The loop of the forward pass over tiles of output rows, and its epilogue.

use std::{mem::MaybeUninit, ops::Range};

use bytemuck::{cast_slice, pod_read_unaligned};
use pulp::Simd;

use super::{
    microkernel::{AlignedBuffer, get_panel_width},
    tile_pairs::TilePairs,
    weight_packer::PackScratch,
};
use crate::{
    base::{
        Result,
        host_memory::{as_uninit, cast_uninit, try_collect, try_filled},
    },
    cpu::{CpuContext, simd::dispatch},
    launch::Context,
    ops::{
        conv::Problem,
        cpu::{Accumulator, MatrixView, from_accumulator_uninit},
    },
    tensor::{Tensor, TensorView},
};

/// The maximum row count of a tile.
const MAX_TILE_ROWS: usize = 512;
/// The minimum row count that amortizes the cost of a task.
pub(super) const MIN_TILE_ROWS: usize = 64;

/// The operands of one tile.
pub(super) struct Tile<'a, A> {
    pub row_count: usize,
    /// Each pair indexes a row of the features, and a row below `row_count`.
    pub pairs: &'a TilePairs,
    /// `row_count + 1` rows of zeros. The extra row receives the results of the pairs that pad a tap's last block.
    pub accumulators: &'a mut [A],
    pub buffer: &'a mut AlignedBuffer,
    pub scratch: &'a mut PackScratch<A>,
}

/// The buffers that a thread reuses between tiles.
#[derive(Default)]
struct ThreadScratch<A> {
    accumulators: AlignedBuffer,
    pairs: TilePairs,
    buffer: AlignedBuffer,
    scratch: PackScratch<A>,
}

/// Partitions the rows into tiles. A row's result does not depend on its tile, so they may depend on `thread_count`.
fn split_rows(row_count: usize, thread_count: usize) -> Result<Vec<Range<usize>>> {
    let tile_count = row_count.div_ceil(MAX_TILE_ROWS).next_multiple_of(thread_count);
    let tile_rows = row_count.div_ceil(tile_count).max(MIN_TILE_ROWS);
    // After several waves the threads are out of step, and smaller tiles in the last wave let them finish together.
    let is_last_wave_split = thread_count > 1 && tile_count > thread_count;
    let split_row = if is_last_wave_split { row_count.min((tile_count - thread_count) * tile_rows) } else { row_count };
    let split = |rows: Range<usize>, len: usize| rows.clone().step_by(len).map(move |row| row..rows.end.min(row + len));
    try_collect(split(0..split_row, tile_rows).chain(split(split_row..row_count, tile_rows.div_ceil(3))))
}

/// Folds the bias, normalization, scale and shift into a scale and an offset for each of `pitch` channels.
pub(in crate::ops) fn fold_epilogue<A: Accumulator>(
    operands: [Option<TensorView>; 5],
    epsilon: f64,
    pitch: usize,
) -> Result<[Vec<A>; 2]> {
    let make_vector = |default| try_filled(A::from_f64(default), pitch);
    let mut vectors = [make_vector(0.0)?, make_vector(0.0)?, make_vector(1.0)?, make_vector(1.0)?, make_vector(0.0)?];
    for (values, vector) in vectors.iter_mut().zip(operands) {
        vector.map(MatrixView::new).transpose()?.inspect(|matrix| matrix.read(0, &mut values[..matrix.width]));
    }
    let [mut offsets, mean, variance, mut scales, shift] = vectors;
    for channel in 0..scales.len() {
        if operands[2].is_some() {
            scales[channel] = scales[channel] / (variance[channel] + A::from_f64(epsilon)).sqrt();
        }
        offsets[channel] = (offsets[channel] - mean[channel]) * scales[channel] + shift[channel];
    }
    Ok([scales, offsets])
}

/// Writes the first `channel_count` of each row of `sums * scales + offsets` to `output`, and resets `sums` to zero. A
/// row of `sums` has the length of `scales` and of `offsets`, which is a multiple of the vector length.
#[inline(always)]
fn drain_scaled_sums<'a, A: Accumulator, S: Simd>(
    simd: S,
    sums: &mut [A],
    [scales, offsets]: [&[A]; 2],
    channel_count: usize,
    output: &'a mut [MaybeUninit<A>],
) -> &'a mut [A] {
    let (lane_count, pitch) = (get_panel_width::<A, S>(1), scales.len());
    assert!(offsets.len() == pitch && channel_count <= pitch && pitch.is_multiple_of(lane_count));
    assert!(output.len() * pitch == sums.len() * channel_count && sums.len().is_multiple_of(pitch));
    for (sums, output) in sums.chunks_exact_mut(pitch).zip(output.chunks_exact_mut(channel_count)) {
        let coefficients = scales.chunks_exact(lane_count).zip(offsets.chunks_exact(lane_count));
        for (index, (sums, (scales, offsets))) in sums.chunks_exact_mut(lane_count).zip(coefficients).enumerate() {
            let load = |values: &[A]| pod_read_unaligned::<A::Vector<S>>(cast_slice(values));
            let scaled = [A::simd_mul_add(simd, load(sums), load(scales), load(offsets))];
            sums.fill(A::zero());
            match output.get_mut(index * lane_count..).unwrap_or_default() {
                output if output.len() >= lane_count => {
                    _ = output[..lane_count].write_copy_of_slice(cast_slice(&scaled))
                }
                output => _ = output.write_copy_of_slice(&cast_slice(&scaled)[..output.len()]),
            }
        }
    }
    // SAFETY: by the assertions, the loops have written every channel of every row.
    unsafe { output.assume_init_mut() }
}

/// Returns the output of `problem`. `accumulate` adds a tile's products to its accumulators, whose rows have `pitch`
/// elements: the output channels, padded to a multiple of the vector length.
pub(super) fn compute_tiles<A: Accumulator, S: Simd>(
    simd: S,
    threads: &dyn CpuContext,
    problem: &Problem,
    pitch: usize,
    accumulate: &(dyn Fn(Tile<A>) -> Result<()> + Sync),
) -> Result<Tensor> {
    let (dtype, row_count, activation) = (problem.features.dtype(), problem.table.row_count(), problem.activation);
    let (c_out, input_row_count) = (problem.weight.shape()[0], problem.features.shape()[0]);
    let (entries, residual) =
        (problem.table.entries.as_slice::<i32>()?, problem.residual.map(MatrixView::new).transpose()?);
    let [scales, offsets] = fold_epilogue::<A>(problem.vectors, problem.epsilon, pitch)?;

    let mut output = Context::Cpu(threads).allocate_uninit(dtype, &[row_count, c_out])?;
    let mut remaining_output = output.as_uninit_bytes()?;
    let tasks = split_rows(row_count, threads.threads().max(1))?.into_iter().map(|rows| {
        let output = remaining_output.split_off_mut(..rows.len() * c_out * dtype.size());
        (rows.start, rows.len(), output.expect("the tiles partition the rows"))
    });
    threads.try_for_each(
        tasks,
        |ThreadScratch { accumulators, pairs, buffer, scratch }: &mut ThreadScratch<A>, (first_row, len, output)| {
            // The accumulators are allocated as zeros, and the previous tile has cleared them.
            let accumulators = accumulators.get_slice::<A>((len + 1) * pitch)?;
            let entries_by_tap = entries.chunks_exact(row_count).map(|tap_entries| &tap_entries[first_row..][..len]);
            dispatch!(simd, pairs.collect::<S>(entries_by_tap, input_row_count))?;
            accumulate(Tile { row_count: len, pairs, accumulators, buffer, scratch })?;
            residual.iter().try_for_each(|residual| residual.reserve_scratch(len, &mut scratch[0]))?;
            let (sums, extra_row) = accumulators.split_at_mut(len * pitch);
            extra_row.fill(A::zero());
            let (values, converted_output) = match dtype == A::DTYPE {
                true => (cast_uninit(output), None),
                // SAFETY: `drain_scaled_sums` writes only initialized values.
                false => (unsafe { as_uninit(buffer.get_slice::<A>(len * c_out)?) }, Some(output)),
            };
            dispatch!(simd, {
                let values = drain_scaled_sums(simd, sums, [&scales, &offsets], c_out, values);
                if let Some(residual) = &residual {
                    let residual = residual.get_rows(first_row..first_row + len, &mut scratch[0]);
                    values.iter_mut().zip(residual).for_each(|(y, &value)| *y += value);
                }
                activation.apply(values);
                if let Some(output) = converted_output {
                    from_accumulator_uninit(dtype, values, output);
                }
            });
            Ok(())
        },
    )?;
    Ok(output)
}
