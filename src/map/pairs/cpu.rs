//! Pair lists on the CPU.

use std::mem::MaybeUninit;

use super::{ReversedEntries, check_pair_count};
use crate::{
    base::{
        DType, Result,
        host_memory::{init_filled, init_with, reserve_total, try_push},
        require,
    },
    cpu::{
        CpuContext,
        simd::{dispatch, iter_set_bits, pack_bitmask},
    },
    launch::Context,
    map::NeighborTable,
    tensor::{Tensor, TensorView},
};

/// The minimum number of entries that amortizes the cost of a task.
const MIN_ENTRIES_PER_TASK: usize = 1 << 15;

fn split_by_tap(table: &NeighborTable) -> Result<Vec<&[i32]>> {
    let (entries, row_count) = (table.entries.as_slice::<i32>()?, table.row_count());
    Ok((0..table.tap_count()).map(|tap| &entries[tap * row_count..][..row_count]).collect())
}

/// Calls `process_tap` in parallel on `items`, which has one element for each tap of a table with `row_count` rows.
fn for_each_tap<T: Send>(
    threads: &dyn CpuContext,
    row_count: usize,
    items: &mut [T],
    process_tap: impl Fn(usize, &mut T) + Sync,
) {
    let taps_per_task = MIN_ENTRIES_PER_TASK.div_ceil(row_count.max(1));
    threads.for_each(items.chunks_mut(taps_per_task).enumerate(), |(), (task, items)| {
        items.iter_mut().zip(task * taps_per_task..).for_each(|(item, tap)| process_tap(tap, item));
    });
}

fn count_pairs(threads: &dyn CpuContext, tap_slices: &[&[i32]]) -> Vec<usize> {
    let mut counts = vec![0; tap_slices.len()];
    for_each_tap(threads, tap_slices[0].len(), &mut counts, |tap, count| {
        *count = dispatch!(tap_slices[tap].iter().filter(|&&row| row >= 0).count());
    });
    counts
}

/// Initializes `pairs`. Each tap gets `tap_capacities[tap]` elements of both halves, for its pairs and then -1 as
/// padding. The capacities must sum to the length of a half.
fn write_pairs(
    threads: &dyn CpuContext,
    tap_slices: &[&[i32]],
    pairs: &mut Tensor,
    tap_capacities: &[usize],
) -> Result<()> {
    let pairs = pairs.as_uninit_slice::<i32>()?;
    let (mut inputs, mut outputs) = pairs.split_at_mut(pairs.len() / 2);
    let mut tasks = Vec::new();
    for &capacity in tap_capacities {
        tasks.extend(inputs.split_off_mut(..capacity).zip(outputs.split_off_mut(..capacity)));
    }
    for_each_tap(threads, tap_slices[0].len(), &mut tasks, |tap, (inputs, outputs)| {
        let mut pair_index = 0;
        dispatch!(for (chunk, entries) in tap_slices[tap].chunks(64).enumerate() {
            for row in iter_set_bits(pack_bitmask(entries.iter().map(|&input| input >= 0))) {
                if pair_index < inputs.len() {
                    (inputs[pair_index], outputs[pair_index]) =
                        (MaybeUninit::new(entries[row]), MaybeUninit::new((64 * chunk + row) as i32));
                    pair_index += 1;
                }
            }
        });
        init_filled(&mut inputs[pair_index..], -1);
        init_filled(&mut outputs[pair_index..], -1);
    });
    Ok(())
}

fn collect_tensor(threads: &dyn CpuContext, mut values: impl ExactSizeIterator<Item = usize>) -> Result<Tensor> {
    let mut tensor = Context::Cpu(threads).allocate_uninit(DType::I32, &[values.len()])?;
    init_with(tensor.as_uninit_slice()?, |_| values.next().expect("the length is exact") as i32);
    Ok(tensor)
}

fn allocate_empty_entries(threads: &dyn CpuContext, tap_count: usize, row_count: usize) -> Result<Tensor> {
    let mut entries = Context::Cpu(threads).allocate_uninit(DType::I32, &[tap_count, row_count])?;
    threads.for_each(entries.as_uninit_slice::<i32>()?.chunks_mut(8 * MIN_ENTRIES_PER_TASK), |(), entries| {
        _ = init_filled(entries, -1)
    });
    Ok(entries)
}

pub(super) fn list_padded_pairs(
    threads: &dyn CpuContext,
    table: &NeighborTable,
    pitch: usize,
) -> Result<(Tensor, Tensor)> {
    let tap_slices = split_by_tap(table)?;
    let mut pairs = Context::Cpu(threads).allocate_uninit(DType::I32, &[2, table.tap_count(), pitch])?;
    write_pairs(threads, &tap_slices, &mut pairs, &vec![pitch; table.tap_count()])?;
    Ok((pairs, collect_tensor(threads, count_pairs(threads, &tap_slices).into_iter())?))
}

pub(in crate::map) fn list_compact_pairs(threads: &dyn CpuContext, table: &NeighborTable) -> Result<(Tensor, Tensor)> {
    let tap_slices = split_by_tap(table)?;
    let (counts, mut offsets) = (count_pairs(threads, &tap_slices), vec![0]);
    counts.iter().enumerate().for_each(|(tap, count)| offsets.push(offsets[tap] + count));
    let mut pairs =
        Context::Cpu(threads).allocate_uninit(DType::I32, &[2, check_pair_count(offsets[table.tap_count()])?])?;
    write_pairs(threads, &tap_slices, &mut pairs, &counts)?;
    Ok((pairs, collect_tensor(threads, offsets.into_iter())?))
}

pub(super) fn build_entries(
    threads: &dyn CpuContext,
    pairs: TensorView,
    counts: TensorView,
    row_counts: [usize; 2],
) -> Result<Tensor> {
    let (tap_count, pitch, [input_row_count, output_row_count]) = (pairs.shape()[1], pairs.shape()[2], row_counts);
    let (inputs, outputs) = pairs.typed::<i32>()?.as_slice()?.split_at(tap_count * pitch);
    let mut tensor = allocate_empty_entries(threads, tap_count, output_row_count)?;
    let entries = tensor.as_slice_mut::<i32>()?;
    for (tap, &count) in counts.typed::<i32>()?.as_slice()?.iter().enumerate() {
        require!(count as usize <= pitch, "counts", "0 to {pitch}", "{count} for tap {tap}");
        for (&input, &output) in inputs[tap * pitch..][..count as usize].iter().zip(&outputs[tap * pitch..]) {
            require!(
                (input as usize) < input_row_count && (output as usize) < output_row_count,
                "pairs",
                "an input row below {input_row_count} and an output row below {output_row_count}",
                "({input}, {output}) in tap {tap}"
            );
            let previous_input = std::mem::replace(&mut entries[tap * output_row_count + output as usize], input);
            require!(previous_input < 0, "pairs", "each output row once in a tap", "row {output} twice in tap {tap}");
        }
    }
    Ok(tensor)
}

pub(in crate::map) fn reverse_pairs(
    threads: &dyn CpuContext,
    pairs: &Tensor,
    offsets: &Tensor,
    row_count: usize,
) -> Result<ReversedEntries> {
    let (inputs, outputs) = pairs.as_slice::<i32>()?.split_at(pairs.shape()[1]);
    let (offsets, tap_count) = (offsets.as_slice::<i32>()?, offsets.shape()[0] - 1);
    let mut first_entries = Context::Cpu(threads).allocate_uninit(DType::I32, &[tap_count, row_count])?;
    let mut tap_slices: Vec<_> = first_entries
        .as_uninit_slice::<i32>()?
        .chunks_mut(row_count.max(1))
        .map(|tap_slice| (tap_slice, Ok(Vec::new())))
        .collect();
    for_each_tap(threads, row_count, &mut tap_slices, |tap, (tap_slice, tap_collisions)| {
        let (tap_slice, mut colliding_pairs) = (init_filled(tap_slice, -1), Vec::new());
        let result = (offsets[tap] as usize..offsets[tap + 1] as usize).try_for_each(|pair| {
            match tap_slice.get_mut(inputs[pair] as usize) {
                Some(entry) if *entry < 0 => *entry = outputs[pair],
                Some(_) => try_push(&mut colliding_pairs, (tap, pair))?,
                None => {}
            }
            Result::<()>::Ok(())
        });
        *tap_collisions = result.map(|()| colliding_pairs);
    });
    let mut collisions = Vec::new();
    for (_, tap_collisions) in tap_slices {
        let tap_collisions = tap_collisions?;
        let len = collisions.len() + tap_collisions.len();
        reserve_total(&mut collisions, len)?;
        collisions.extend(tap_collisions);
    }
    let overflow_rows = collect_tensor(threads, collisions.iter().map(|&(_, pair)| inputs[pair] as usize))?;
    if collisions.is_empty() {
        return Ok(ReversedEntries { entries: first_entries, overflow_rows });
    }
    let total_row_count = row_count + collisions.len();
    let mut entries = allocate_empty_entries(threads, tap_count, total_row_count)?;
    crate::copy::copy(Context::Cpu(threads), first_entries.erased(), entries.erased_mut()?.slice(1, 0..row_count)?)?;
    let entry_values = entries.as_slice_mut::<i32>()?;
    collisions
        .iter()
        .enumerate()
        .for_each(|(row, &(tap, pair))| entry_values[tap * total_row_count + row_count + row] = outputs[pair]);
    Ok(ReversedEntries { entries, overflow_rows })
}
