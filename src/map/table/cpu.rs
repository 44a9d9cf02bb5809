//! Building a neighbor table on the CPU.

use std::{
    mem::MaybeUninit,
    sync::atomic::{AtomicI32, Ordering::Relaxed},
};

use ndarray::{ArrayViewMut2, Axis};

use super::NeighborTable;
use crate::{
    base::{
        DType, Result,
        host_memory::{init_filled, init_with},
    },
    cpu::{
        CpuContext,
        simd::{dispatch, iter_set_bits, pack_bitmask},
    },
    launch::Context,
    map::{
        Sites,
        index::{CHUNK_ROWS, CoordLookup},
        window::{AxisKeyOffsets, NeighborBatch, Window},
    },
    tensor::Tensor,
};

const ROWS_PER_TASK: usize = 8 * CHUNK_ROWS;
const MIN_ENTRIES_PER_TASK: usize = 1 << 13;

pub(super) fn build_table(
    threads: &dyn CpuContext,
    input: &Sites,
    output: &Sites,
    window: &Window,
    center_tap: Option<usize>,
) -> Result<NeighborTable> {
    let (tap_count, reverse_window) =
        (window.kernel_shape.tap_count(), Window { is_transposed: !window.is_transposed, ..*window });
    // In a strided layer, an input has far fewer candidate outputs than an output has taps.
    let fan_out = reverse_window.max_fan_out();
    let has_fewer_reverse_lookups = fan_out < tap_count && input.len() * fan_out < output.len() * tap_count;
    let has_distinct_sorted_rows = !input.has_duplicates() && output.index.is_sorted == 1;
    let entries = if has_fewer_reverse_lookups && has_distinct_sorted_rows {
        scatter_entries(threads, input, output, &reverse_window)?
    } else {
        gather_entries(threads, input, output, window, center_tap)?
    };
    Ok(NeighborTable { entries, row_permutation: None, tap_masks: None })
}

/// Returns the entries by looking up the outputs of each input under `reverse_window`. The rows of `input` must be
/// distinct, so that each entry has one writer. Those of `output` must be sorted, so that a rank is a row.
fn scatter_entries(threads: &dyn CpuContext, input: &Sites, output: &Sites, reverse_window: &Window) -> Result<Tensor> {
    let (row_count, column_count, index) = (output.len(), 1 + input.dims(), &output.index);
    let shape = [reverse_window.kernel_shape.tap_count(), row_count];
    let mut entries = Context::Cpu(threads).allocate_uninit(DType::I32, &shape)?;
    let blocks = entries.as_uninit_slice::<i32>()?.chunks_mut(4 * MIN_ENTRIES_PER_TASK);
    threads.for_each(blocks, |(), block| _ = init_filled(block, -1));
    let shared_entries = &*AtomicI32::from_mut_slice(entries.as_slice_mut::<i32>()?);
    let nodes = bytemuck::cast_slice(output.index_buffer.as_slice::<i32>()?);
    // Adjacent inputs write the same cache lines, so each thread gets few tasks.
    let rows_per_task = input.len().div_ceil(4 * threads.threads().max(1)).max(ROWS_PER_TASK);
    let tasks = input.coords().as_slice::<i32>()?.chunks(rows_per_task * column_count).enumerate();
    threads.for_each(tasks, |key_offsets: &mut AxisKeyOffsets, (task, coords)| {
        dispatch!(reverse_window.for_each_neighbor_batch(
            coords,
            &index.grid,
            key_offsets,
            #[inline(always)]
            |NeighborBatch { keys, sources, mask }| {
                let (found_mask, ranks) = index.descend(nodes, keys, *mask, index.level_count as usize);
                for slot in iter_set_bits(found_mask) {
                    let ([tap, row], output_row) = (sources[slot].map(|index| index as usize), ranks[slot] as usize);
                    shared_entries[tap * row_count + output_row].store((task * rows_per_task + row) as i32, Relaxed);
                }
            },
        ))
    });
    Ok(entries)
}

/// Returns the entries by looking up the inputs of each output under `window`.
fn gather_entries(
    threads: &dyn CpuContext,
    input: &Sites,
    output: &Sites,
    window: &Window,
    center_tap: Option<usize>,
) -> Result<Tensor> {
    let (tap_count, row_count, column_count) = (window.kernel_shape.tap_count(), output.len(), 1 + output.dims());
    let mut entries = Context::Cpu(threads).allocate_uninit(DType::I32, &[tap_count, row_count])?;
    // Without duplicates, the taps after the center of an odd kernel mirror those before it.
    let is_symmetric = center_tap.is_some() && tap_count % 2 == 1 && !input.has_duplicates();
    let mut entry_matrix = ArrayViewMut2::from_shape([tap_count, row_count], entries.as_uninit_slice::<i32>()?)
        .expect("`entries` has the shape [tap_count, row_count]");
    let (coords, index) = (output.coords().as_slice::<i32>()?, &input.index);
    let nodes = bytemuck::cast_slice(input.index_buffer.as_slice::<i32>()?);
    let tasks = entry_matrix
        .axis_chunks_iter_mut(Axis(1), ROWS_PER_TASK)
        .zip(coords.chunks(ROWS_PER_TASK * column_count))
        .enumerate();
    threads.for_each(tasks, |key_offsets: &mut AxisKeyOffsets, (task, (mut entries, coords))| {
        let mut tap_slices: Vec<_> = entries.outer_iter_mut().filter_map(|tap_slice| tap_slice.into_slice()).collect();
        let mut lookup = CoordLookup::new(index, nodes);
        dispatch!(for (chunk, coords) in coords.chunks(CHUNK_ROWS * column_count).enumerate() {
            window.for_each_tap(
                coords,
                &index.grid,
                key_offsets,
                #[inline(always)]
                |tap, neighbors| {
                    if Some(tap) == center_tap || is_symmetric && tap > tap_count / 2 {
                        return;
                    }
                    let input_rows = lookup.find_rows(&neighbors.compute_keys());
                    let tap_slice = &mut tap_slices[tap][chunk * CHUNK_ROWS..];
                    match tap_slice.first_chunk_mut::<CHUNK_ROWS>() {
                        Some(full_chunk) => full_chunk.write_copy_of_slice(&input_rows),
                        None => tap_slice.write_copy_of_slice(&input_rows[..tap_slice.len()]),
                    };
                },
            );
        });
        if let Some(center_tap) = center_tap {
            init_with(tap_slices[center_tap], |row| (task * ROWS_PER_TASK + row) as i32);
        }
    });
    if is_symmetric && row_count > 0 {
        // SAFETY: the tasks have initialized every tap up to and including the center tap.
        unsafe { mirror_taps(threads, entries.as_uninit_slice()?, row_count) };
    }
    Ok(entries)
}

/// Initializes the taps after the center: if row `a` reads row `b` through a tap, `b` reads `a` through the opposite
/// tap.
///
/// # Safety
/// The taps of `entries` before the center must be initialized.
unsafe fn mirror_taps(threads: &dyn CpuContext, entries: &mut [MaybeUninit<i32>], row_count: usize) {
    let half_len = entries.len() / row_count / 2 * row_count;
    let (source, mirrored) = entries.split_at_mut(half_len);
    // SAFETY: `source` has the taps before the center, which the caller guarantees are initialized.
    let source = unsafe { source.assume_init_ref() };
    let entries_per_task = MIN_ENTRIES_PER_TASK.div_ceil(row_count) * row_count;
    threads.for_each(
        source.chunks(entries_per_task).zip(mirrored[row_count..].rchunks_mut(entries_per_task)),
        |(), (source, mirrored)| {
            let mirrored = init_filled(mirrored, -1);
            dispatch!(for (source, mirrored) in source.chunks(row_count).zip(mirrored.rchunks_mut(row_count)) {
                for (chunk, inputs) in source.chunks(CHUNK_ROWS).enumerate() {
                    for row_in_chunk in
                        iter_set_bits(pack_bitmask(inputs.iter().map(|&input| (input as u32) < row_count as u32)))
                    {
                        mirrored[inputs[row_in_chunk] as usize] = (chunk * CHUNK_ROWS + row_in_chunk) as i32;
                    }
                }
            });
        },
    );
}
