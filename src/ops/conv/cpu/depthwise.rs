//! Depthwise convolution and its weight gradient on the CPU.

use super::{tile_loop::fold_epilogue, weight_gradient::split_pairs};
use crate::{
    base::{
        DType, Result,
        host_memory::{reserve_total, try_filled, try_resize},
    },
    cpu::{
        CpuContext,
        simd::{dispatch, iter_set_bits, pack_bitmask},
    },
    launch::Context,
    map::PairLists,
    ops::{
        conv::Problem,
        cpu::{Accumulator, MatrixView, RowScratch, convert_tensor_to_accumulator, fill_rows, from_accumulator_uninit},
    },
    tensor::{Tensor, TensorView},
};

/// The rows in a forward task, and the pairs that the weight gradient adds before it accumulates in f64.
const TILE_ROWS: usize = 256;
/// The prefetch distance, in pairs.
const PREFETCH_DISTANCE: usize = 12;

#[inline(always)]
fn multiply_accumulate<A: Accumulator>(accumulators: &mut [A], a: &[A], b: &[A]) {
    accumulators.iter_mut().zip(a.iter().zip(b)).for_each(|(sum, (&a, &b))| *sum += a * b);
}

pub(in crate::ops::conv) fn forward<A: Accumulator>(threads: &dyn CpuContext, problem: &Problem) -> Result<Tensor> {
    let (dtype, [input_row_count, channel_count]) = (problem.features.dtype(), problem.features.shape_array());
    let (entries, row_count) = (problem.table.entries.as_slice::<i32>()?, problem.table.row_count());
    let tap_major_weight = problem.weight.permute(&[2, 1, 0])?.copy_to(Context::Cpu(threads))?;
    let weight = convert_tensor_to_accumulator::<A>(threads, tap_major_weight.erased())?;
    let (weight, [scales, offsets]) =
        (weight.as_slice::<A>()?, fold_epilogue::<A>(problem.vectors, problem.epsilon, channel_count)?);
    let (features, residual) = (MatrixView::new(problem.features)?, problem.residual.map(MatrixView::new).transpose()?);

    let mut output = Context::Cpu(threads).allocate_uninit(dtype, &[row_count, channel_count])?;
    let tasks = output.as_uninit_bytes()?.chunks_mut(TILE_ROWS * channel_count * dtype.size()).enumerate();
    threads.try_for_each(
        tasks,
        |(pairs, [accumulators, scratch]): &mut (Vec<[u32; 3]>, [Vec<A>; 2]), (task, output)| {
            let tile = task * TILE_ROWS..row_count.min((task + 1) * TILE_ROWS);
            pairs.clear();
            accumulators.clear();
            try_resize(accumulators, tile.len() * channel_count, A::zero())?;
            reserve_total(pairs, tile.len() * problem.table.tap_count())?;
            features.reserve_scratch(if residual.is_some() { tile.len() } else { 1 }, scratch)?;
            dispatch!({
                for (tap, tap_entries) in entries.chunks_exact(row_count).enumerate() {
                    for (chunk_index, inputs) in tap_entries[tile.clone()].chunks(64).enumerate() {
                        for index in iter_set_bits(pack_bitmask(
                            inputs.iter().map(|&input| (input as u32) < input_row_count as u32),
                        )) {
                            pairs.push([inputs[index] as u32, (64 * chunk_index + index) as u32, tap as u32]);
                        }
                    }
                }
                for (index, pair) in pairs.iter().enumerate() {
                    pairs.get(index + PREFETCH_DISTANCE).inspect(|next_pair| features.prefetch(next_pair[0] as usize));
                    let [input, row, tap] = pair.map(|value| value as usize);
                    multiply_accumulate(
                        &mut accumulators[row * channel_count..],
                        features.get_row(input, scratch),
                        &weight[tap * channel_count..],
                    );
                }
                for row in accumulators.chunks_exact_mut(channel_count) {
                    row.iter_mut()
                        .zip(scales.iter().zip(&offsets))
                        .for_each(|(y, (&scale, &offset))| *y = *y * scale + offset);
                }
                if let Some(residual) = &residual {
                    accumulators.iter_mut().zip(residual.get_rows(tile, scratch)).for_each(|(y, &value)| *y += value);
                }
                problem.activation.apply(accumulators);
                from_accumulator_uninit(dtype, accumulators, output);
            });
            Ok(())
        },
    )?;
    Ok(output)
}

pub(in crate::ops::conv) fn weight_gradient<A: Accumulator>(
    threads: &dyn CpuContext,
    gradient: TensorView,
    features: TensorView,
    pairs: PairLists,
    result_dtype: DType,
) -> Result<Tensor> {
    let ([input_row_count, channel_count], output_row_count) = (features.shape_array(), gradient.shape()[0]);
    let (gradient, features) = (MatrixView::new(gradient)?, MatrixView::new(features)?);
    let (inputs, outputs) = pairs.rows.as_slice::<i32>()?.split_at(pairs.capacity());
    let get_pair_rows = |pair: usize| [inputs[pair], outputs[pair]].map(|row| row as u32 as usize);
    let [segments, tap_segments] = split_pairs(pairs, 64)?;

    let mut partials = try_filled(0.0, segments.len() * channel_count)?;
    threads.try_for_each(
        partials.chunks_mut(channel_count).zip(segments),
        |scratch: &mut [Vec<A>; 3], (totals, segment)| {
            scratch.reserve_elements(channel_count)?;
            let [accumulators, x, g] = scratch;
            // Accumulating the sums of short blocks in f64 limits the rounding error of a long segment.
            dispatch!(for begin in segment.clone().step_by(TILE_ROWS) {
                accumulators.clear();
                accumulators.resize(channel_count, A::zero());
                for pair in begin..segment.end.min(begin + TILE_ROWS) {
                    let ([input, output], next_pair) =
                        (get_pair_rows(pair), get_pair_rows((pair + PREFETCH_DISTANCE).min(segment.end - 1)));
                    features.prefetch(next_pair[0]);
                    gradient.prefetch(next_pair[1]);
                    if input < input_row_count && output < output_row_count {
                        multiply_accumulate(accumulators, features.get_row(input, x), gradient.get_row(output, g));
                    }
                }
                totals.iter_mut().zip(&*accumulators).for_each(|(total, &sum): (&mut f64, _)| *total += sum.into());
            });
            Ok(())
        },
    )?;
    let weight_gradient = fill_rows(
        threads,
        result_dtype,
        [channel_count, tap_segments.len()],
        4,
        |(), channel, accumulators: &mut [A]| {
            for (sum, segments) in accumulators.iter_mut().zip(&tap_segments) {
                *sum = A::from_f64(
                    segments.clone().fold(0.0, |sum, segment| sum + partials[segment * channel_count + channel]),
                );
            }
        },
    )?;
    weight_gradient.reshape(&[channel_count, tap_segments.len(), 1])
}
