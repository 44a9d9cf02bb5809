//! Building a coordinate index on the CPU.

use std::{
    mem::MaybeUninit,
    sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed},
};

use super::{Sites, check_in_bounds, check_row_count};
use crate::{
    base::{
        DType, Result,
        host_memory::{init_filled, reserve_total, try_collect, try_resize},
    },
    cpu::{
        CpuContext,
        simd::{dispatch, iter_set_bits},
    },
    launch::Context,
    map::{
        MAX_DIMS,
        index::{CHUNK_ROWS, CoordIndexLayout, OccupancyNode},
        window::{AxisKeyOffsets, NeighborBatch, Window},
    },
    tensor::Tensor,
};

const ROWS_PER_TASK: usize = 16 * CHUNK_ROWS;
/// The maximum number of threads that set a level's bits. Each has its own copy of the level, which avoids cache line
/// contention.
const MAX_LEVEL_COPIES: usize = 16;
const MERGE_NODES_PER_TASK: usize = 1 << 13;

/// Returns the buffer of `index` for the neighbors of `coords` under `window`, and the number of distinct neighbors.
fn build_levels(
    threads: &dyn CpuContext,
    coords: &[i32],
    window: &Window,
    index: &CoordIndexLayout,
) -> Result<(Tensor, usize)> {
    let mut buffer = Tensor::zeros(&Context::Cpu(threads), DType::I32, &[index.len(), 2])?;
    let nodes: &mut [OccupancyNode] = bytemuck::cast_slice_mut(buffer.as_slice_mut::<i32>()?);
    let (column_count, mut node_count) = (1 + window.kernel_shape.dims, index.get_level_range(0).len());
    let rows_per_task =
        (coords.len() / column_count).div_ceil(threads.threads().clamp(1, MAX_LEVEL_COPIES)).max(ROWS_PER_TASK);
    let coord_chunks = coords.chunks(rows_per_task * column_count);
    for level in 0..index.level_count as usize {
        let (ancestors, remaining_nodes) = nodes.split_at_mut(index.get_level_range(level).start);
        let (ancestors, level_nodes) =
            (&*ancestors, &mut remaining_nodes[..node_count.min(index.get_level_range(level).len())]);
        let (copy_len, shift) = (level_nodes.len().max(1), index.get_key_shift(level));
        let mut level_copies = Context::Cpu(threads).allocate_uninit(DType::I32, &[coord_chunks.len(), copy_len])?;
        let tasks = level_copies.as_uninit_slice::<i32>()?.chunks_mut(copy_len).zip(coord_chunks.clone());
        threads.for_each(tasks, |key_offsets: &mut AxisKeyOffsets, (occupancy_bits, coords)| {
            let occupancy_bits = init_filled(occupancy_bits, 0);
            dispatch!(window.for_each_neighbor_batch(
                coords,
                &index.grid,
                key_offsets,
                #[inline(always)]
                |NeighborBatch { keys, mask, .. }| {
                    let (found_mask, node_indices) = index.descend(ancestors, keys, *mask, level);
                    for slot in iter_set_bits(found_mask) {
                        occupancy_bits[node_indices[slot] as usize] |= 1 << (keys[slot] >> shift & 31);
                    }
                },
            ))
        });
        let level_copies = level_copies.as_slice::<i32>()?;
        threads.try_for_each(
            level_nodes.chunks_mut(MERGE_NODES_PER_TASK).enumerate(),
            |merged: &mut Vec<i32>, (task, nodes)| {
                merged.clear();
                try_resize(merged, nodes.len(), 0)?;
                for copy in level_copies.chunks(copy_len) {
                    merged
                        .iter_mut()
                        .zip(&copy[task * MERGE_NODES_PER_TASK..])
                        .for_each(|(bits, occupancy_bits)| *bits |= occupancy_bits);
                }
                nodes.iter_mut().zip(&*merged).for_each(|(node, &bits)| node.bits = bits as u32);
                Ok(())
            },
        )?;
        node_count = dispatch!(level_nodes.iter_mut().fold(0, |prefix_count, node| {
            node.prefix_count = prefix_count as u32;
            prefix_count + node.bits.count_ones() as usize
        }));
    }
    Ok((buffer, node_count))
}

pub(super) fn build_input_index(threads: &dyn CpuContext, coords: Tensor, index: CoordIndexLayout) -> Result<Sites> {
    let (coord_values, column_count) = (coords.as_slice::<i32>()?, coords.shape()[1]);
    let (window, is_out_of_bounds) = (Window::identity(column_count - 1), AtomicBool::new(false));
    let (mut index_buffer, distinct_count) = build_levels(threads, coord_values, &window, &index)?;
    let (levels, inverted_first_rows) =
        bytemuck::cast_slice_mut(index_buffer.as_slice_mut::<i32>()?).split_at_mut(index.first_rows_offset());
    let (levels, has_duplicates) = (&*levels, distinct_count < index.row_count as usize);
    let inverted_first_rows =
        &*AtomicU32::from_mut_slice(bytemuck::cast_slice_mut::<OccupancyNode, u32>(inverted_first_rows));
    threads.for_each(
        coord_values.chunks(ROWS_PER_TASK * column_count).enumerate(),
        |key_offsets: &mut AxisKeyOffsets, (task, coords)| {
            dispatch!(for (chunk, coords) in coords.chunks(CHUNK_ROWS * column_count).enumerate() {
                window.for_each_tap(
                    coords,
                    &index.grid,
                    key_offsets,
                    #[inline(always)]
                    |_, neighbors| {
                        let (keys, in_bounds_mask) = (&neighbors.compute_keys(), neighbors.get_in_bounds_mask());
                        if in_bounds_mask.count_ones() as usize * column_count < coords.len() {
                            is_out_of_bounds.store(true, Relaxed);
                        }
                        let (found_mask, ranks) =
                            index.descend(levels, keys, in_bounds_mask, index.level_count as usize);
                        for (row, rank) in iter_set_bits(found_mask).map(|row| (row, ranks[row] as usize)) {
                            let inverted_row = !((task * ROWS_PER_TASK + chunk * CHUNK_ROWS + row) as u32);
                            if has_duplicates {
                                inverted_first_rows[rank].fetch_max(inverted_row, Relaxed);
                            } else {
                                inverted_first_rows[rank].store(inverted_row, Relaxed);
                            }
                        }
                    },
                );
            })
        },
    );
    if is_out_of_bounds.into_inner() {
        check_in_bounds(coord_values, &index.grid, column_count - 1)?;
    }
    Ok(Sites { coords, index, index_buffer, has_duplicates })
}

/// Returns the keys of the occupied children of `node`, whose key is `parent`.
fn iter_child_keys(parent: u64, node: &OccupancyNode) -> impl Iterator<Item = u64> {
    iter_set_bits(node.bits.into()).map(move |child| 32 * parent + child as u64)
}

pub(super) fn build_output_sites(
    threads: &dyn CpuContext,
    input_coords: &[i32],
    window: &Window,
    mut index: CoordIndexLayout,
) -> Result<Sites> {
    let (index_buffer, row_count) = build_levels(threads, input_coords, window, &index)?;
    index.row_count = check_row_count(row_count)?;
    let (levels, last_level) =
        (bytemuck::cast_slice::<i32, OccupancyNode>(index_buffer.as_slice()?), index.level_count as usize - 1);
    let mut keys = try_collect(0..index.get_level_range(0).len() as u64)?;
    for level in 0..last_level {
        let nodes = &levels[index.get_level_range(level)][..keys.len()];
        let child_count = nodes.last().map_or(0, |node| node.prefix_count + node.bits.count_ones());
        let parents = std::mem::take(&mut keys).into_iter().zip(nodes);
        reserve_total(&mut keys, child_count as usize)?;
        parents
            .filter(|(_, node)| node.bits != 0)
            .for_each(|(parent, node)| keys.extend(iter_child_keys(parent, node)));
    }

    let (dims, line_len) = (window.kernel_shape.dims, u64::from(index.grid.shape[window.kernel_shape.dims - 1]));
    let mut coords = Context::Cpu(threads).allocate_uninit(DType::I32, &[row_count, 1 + dims])?;
    let mut remaining_coords = coords.as_uninit_slice::<i32>()?;
    let tasks = keys
        .chunks(ROWS_PER_TASK)
        .zip(levels[index.get_level_range(last_level)][..keys.len()].chunks(ROWS_PER_TASK))
        .map(|(keys, leaves)| {
            let (first_leaf, last_leaf) = (leaves[0], leaves[leaves.len() - 1]);
            let row_count = (last_leaf.prefix_count + last_leaf.bits.count_ones() - first_leaf.prefix_count) as usize;
            let sites = remaining_coords.split_off_mut(..row_count * (1 + dims));
            (keys, leaves, sites.expect("the popcounts sum to the row count"))
        });
    threads.for_each(tasks, |(), (keys, leaves, sites)| {
        // Only the first site of each line along the last axis needs the divisions of `decode`.
        let (mut sites, mut site, mut line_start_key) = (sites.chunks_exact_mut(1 + dims), [0; 1 + MAX_DIMS], None);
        for (key, output_site) in
            keys.iter().zip(leaves).flat_map(|(&key, leaf)| iter_child_keys(key, leaf)).zip(&mut sites)
        {
            let last_axis_position = line_start_key
                .map(|line_start_key| key - line_start_key)
                .filter(|&last_axis_position| last_axis_position < line_len)
                .unwrap_or_else(|| {
                    index.grid.decode(key, &mut site[..=dims]);
                    line_start_key = Some(key - site[dims] as u64);
                    site[dims] as u64
                });
            site.iter()
                .enumerate()
                .filter(|&(axis, _)| axis < dims)
                .for_each(|(axis, &position)| output_site[axis] = MaybeUninit::new(position));
            output_site[dims].write(last_axis_position as i32);
        }
    });
    assert!(remaining_coords.is_empty(), "the tasks initialize every row");
    Ok(Sites { coords, index, index_buffer, has_duplicates: false })
}
