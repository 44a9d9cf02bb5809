//! Voxelizing on the CPU: one pass assigns the voxel ids, and then each task writes a range of voxels.

mod hash_table;

use std::mem::MaybeUninit;

use num_traits::Zero;

use super::{Features, VoxelizeConfig, Voxels, grid::Real};
use crate::{
    base::{
        DType, Result,
        host_memory::{init_filled, init_with},
    },
    cpu::{
        CpuContext,
        simd::{dispatch, prefetch, prefetch_range},
    },
    launch::Context,
    tensor::TensorView,
};

pub(super) fn voxelize(threads: &dyn CpuContext, points: TensorView, config: &VoxelizeConfig) -> Result<Voxels> {
    match points.dtype() {
        DType::F32 => voxelize_typed::<f32>(threads, points.typed()?, config),
        _ => voxelize_typed::<f64>(threads, points.typed()?, config),
    }
}

fn voxelize_typed<T: Real>(threads: &dyn CpuContext, view: TensorView<T>, config: &VoxelizeConfig) -> Result<Voxels> {
    // Every task reads the voxel id of every point, so more tasks are not profitable.
    const MAX_TASK_COUNT: usize = 4;
    const MIN_VOXELS_PER_TASK: usize = 1 << 14;
    let (context, points, column_count) = (Context::Cpu(threads), view.as_slice()?, view.shape()[1]);
    let mut point_voxels = context.allocate_uninit(DType::I32, &view.shape()[..1])?;
    let (cells, dropped) =
        hash_table::assign_voxel_ids(context, points, column_count, config, point_voxels.as_uninit_slice()?)?;
    let (voxel_count, voxel_ids) = (cells.shape()[0], point_voxels.as_slice()?);
    let [mut features, mut coords, mut counts] =
        config.allocate_outputs(|dtype, shape| context.allocate_uninit(dtype, shape), view.erase(), voxel_count)?;

    let (coord_column_count, cells) =
        (coords.shape()[1], cells.as_slice::<i32>()?.as_chunks::<{ hash_table::CELL_LEN }>().0);
    let write_coords = |coords: &mut [MaybeUninit<i32>], dims: usize| {
        for (coords, cell) in coords.chunks_exact_mut(coord_column_count).zip(cells) {
            coords[0].write(config.batch_index.unwrap_or(0));
            coords[coord_column_count - dims..]
                .iter_mut()
                .zip(cell[..dims].iter().rev())
                .for_each(|(coord, &cell)| _ = coord.write(cell));
        }
    };
    match (coords.as_uninit_slice()?, config.grid.dims) {
        (coords, 3) => write_coords(coords, 3),
        (coords, dims) => write_coords(coords, dims),
    }

    let sums_per_voxel = if config.features == Some(Features::Mean) { column_count } else { 0 };
    let mut sums = context.allocate_uninit(DType::F64, &[voxel_count, sums_per_voxel])?;
    let values_per_voxel: usize = features.shape()[1..].iter().product();
    let (mut remaining_features, mut remaining_sums) = (features.as_uninit_slice::<T>()?, sums.as_uninit_slice()?);
    let voxels_per_task = voxel_count.div_ceil(threads.threads().clamp(1, MAX_TASK_COUNT)).max(MIN_VOXELS_PER_TASK);
    let tasks = counts.as_uninit_slice()?.chunks_mut(voxels_per_task).enumerate().map(|(task, counts)| OutputChunk {
        first_voxel: task * voxels_per_task,
        features: remaining_features.split_off_mut(..counts.len() * values_per_voxel).unwrap_or_default(),
        sums: remaining_sums.split_off_mut(..counts.len() * sums_per_voxel).unwrap_or_default(),
        counts,
    });
    // Specialize the common column counts, so that copying a row needs no loop or call.
    threads.for_each(tasks, |(): &mut (), chunk| match column_count {
        3 => dispatch!(chunk.write_voxels(config, points, 3, voxel_ids)),
        4 => dispatch!(chunk.write_voxels(config, points, 4, voxel_ids)),
        5 => dispatch!(chunk.write_voxels(config, points, 5, voxel_ids)),
        _ => dispatch!(chunk.write_voxels(config, points, column_count, voxel_ids)),
    });
    Ok(Voxels { features, coords, counts, point_voxels, dropped })
}

/// The outputs of the consecutive voxels that start at `first_voxel`.
struct OutputChunk<'a, T> {
    first_voxel: usize,
    counts: &'a mut [MaybeUninit<i32>],
    features: &'a mut [MaybeUninit<T>],
    /// Empty unless the features are means.
    sums: &'a mut [MaybeUninit<f64>],
}

impl<T: Real> OutputChunk<'_, T> {
    #[inline(always)]
    fn write_voxels(self, config: &VoxelizeConfig, points: &[T], column_count: usize, point_voxels: &[i32]) {
        let Self { first_voxel, counts, features, sums } = self;
        let max_points = config.max_points;
        let selector = PointSelector { points, column_count, point_voxels, first_voxel, max_points, counts };
        match config.features {
            None => _ = selector.visit_kept_points(features, 0, 0, |_, _| {}),
            Some(Features::Mean) => {
                let (sums, counts) = selector.visit_kept_points(sums, column_count, 0, |point, sums| {
                    sums[..column_count].iter_mut().zip(point).for_each(|(sum, &value)| *sum += value.as_());
                });
                for ((means, sums), &count) in
                    features.chunks_exact_mut(column_count).zip(sums.chunks_exact(column_count)).zip(counts)
                {
                    init_with(
                        means,
                        #[inline(always)]
                        |column| T::from_f64(sums[column] / f64::from(count)),
                    );
                }
            }
            Some(feature_mode) => {
                let (features, counts) =
                    selector.visit_kept_points(features, max_points * column_count, column_count, |point, slot| {
                        slot[..column_count].copy_from_slice(point)
                    });
                if feature_mode == Features::MeanPadded {
                    let voxels = features.chunks_exact_mut(max_points * column_count).zip(counts);
                    voxels.for_each(|(voxel, &count)| pad_with_mean(voxel, column_count, count as usize));
                }
            }
        }
    }
}

/// Selects the first `max_points` points of each voxel of an [`OutputChunk`].
struct PointSelector<'a, T> {
    points: &'a [T],
    column_count: usize,
    point_voxels: &'a [i32],
    first_voxel: usize,
    max_points: usize,
    counts: &'a mut [MaybeUninit<i32>],
}

impl<'a, T> PointSelector<'a, T> {
    /// Counts the kept points, and calls `visit` with each and with `all_rows` from its output offset. A voxel has
    /// `row_len` zero-initialized values, in which its points are `point_stride` apart. Returns the initialized rows
    /// and counts.
    #[inline(always)]
    fn visit_kept_points<V: Zero + Copy>(
        self,
        all_rows: &'a mut [MaybeUninit<V>],
        row_len: usize,
        point_stride: usize,
        visit: impl Fn(&[T], &mut [V]),
    ) -> (&'a mut [V], &'a [i32]) {
        const BLOCK_POINTS: usize = 64;
        const PREFETCH_DISTANCE_BYTES: usize = 8 << 10;
        let Self { points, column_count, point_voxels, first_voxel, max_points, counts: all_counts } = self;
        let mut initialized_count = 0;
        let get_chunk_index = |voxel: i32| (voxel as usize).wrapping_sub(first_voxel);
        // A block's kept points and their output offsets are listed and prefetched one iteration before they are
        // visited.
        let mut lists = [([[0; 2]; BLOCK_POINTS], 0); 2];
        let [mut current_list, mut next_list] = lists.each_mut();
        for (block, block_voxel_ids) in point_voxels.chunks(BLOCK_POINTS).chain([&[][..]]).enumerate() {
            // Rows are zeroed when their voxels first appear, so that they are still cached when their first points are
            // written.
            let seen_voxel_count = block_voxel_ids.iter().fold(0, |count, &voxel| count.max(voxel + 1)) as usize;
            let end = seen_voxel_count.saturating_sub(first_voxel).clamp(initialized_count, all_counts.len());
            let new_rows = &mut all_rows[initialized_count * row_len..end * row_len];
            prefetch_range(
                new_rows.as_ptr().wrapping_byte_add(PREFETCH_DISTANCE_BYTES),
                new_rows.len().min(PREFETCH_DISTANCE_BYTES / size_of::<V>()),
            );
            init_filled(new_rows, V::zero());
            init_filled(&mut all_counts[initialized_count..end], 0);
            initialized_count = end;
            // SAFETY: this iteration and the previous ones have initialized the first `initialized_count` voxels.
            let (rows, counts) = unsafe {
                (
                    all_rows[..initialized_count * row_len].assume_init_mut(),
                    all_counts[..initialized_count].assume_init_mut(),
                )
            };
            prefetch_range(
                points.as_ptr().wrapping_add((block + 1) * BLOCK_POINTS * column_count),
                BLOCK_POINTS * column_count,
            );
            for &voxel in point_voxels.iter().skip((block + 1) * BLOCK_POINTS).take(BLOCK_POINTS) {
                // Prefetching another task's counts would cause cache line contention.
                prefetch(counts.as_ptr().wrapping_add(get_chunk_index(voxel).min(initialized_count)));
            }
            let mut list_len = 0;
            for (point_index, &voxel) in (block * BLOCK_POINTS..).zip(block_voxel_ids) {
                if let Some(count) = counts.get_mut(get_chunk_index(voxel)) {
                    let offset = get_chunk_index(voxel) * row_len + *count as usize * point_stride;
                    let is_kept = (*count as usize) < max_points;
                    prefetch(rows.as_ptr().wrapping_add(offset));
                    next_list.0[list_len % BLOCK_POINTS] = [point_index, offset];
                    (list_len, *count) = (list_len + usize::from(is_kept), *count + i32::from(is_kept));
                }
            }
            for &[point_index, offset] in &current_list.0[..current_list.1] {
                visit(&points[point_index * column_count..][..column_count], &mut rows[offset..]);
            }
            next_list.1 = list_len;
            (current_list, next_list) = (next_list, current_list);
        }
        assert!(
            initialized_count == all_counts.len() && initialized_count * row_len == all_rows.len(),
            "every voxel has a point"
        );
        // SAFETY: the loop has initialized `initialized_count` voxels, and the assertion checks that those are all.
        unsafe { (all_rows.assume_init_mut(), all_counts.assume_init_ref()) }
    }
}

fn pad_with_mean<T: Real>(voxel: &mut [T], column_count: usize, point_count: usize) {
    let (kept_points, padding) = voxel.split_at_mut(point_count * column_count);
    for column in 0..column_count.min(padding.len()) {
        let sum = kept_points[column..].iter().step_by(column_count).fold(0.0, |sum, &value| sum + value.as_());
        let mean = T::from_f64(sum / point_count as f64);
        padding[column..].iter_mut().step_by(column_count).for_each(|value| *value = mean);
    }
}
