//! Assigns ids to the occupied cells through a hash table.

use std::{hint::select_unpredictable, mem::MaybeUninit};

use crate::{
    base::{
        DType, Result,
        host_memory::{cast_uninit, init_filled},
    },
    cpu::simd::{dispatch, prefetch, prefetch_range},
    launch::Context,
    tensor::Tensor,
    voxelize::{
        Grid, VoxelizeConfig,
        grid::{MAX_DIMS, Real},
    },
};

/// The number of elements in a [`Cell`]: its coordinates, x first, padded with zeros.
pub(super) const CELL_LEN: usize = MAX_DIMS;
type Cell = [i32; CELL_LEN];

/// The number of points whose cells are computed together, with vector instructions.
const BATCH_POINTS: usize = 64;

/// A square tile of cells in x and y has consecutive slots, so that neighboring points share cache lines.
const TILE_SIDE: u32 = 4;
const PROBE_STRIDE: usize = (TILE_SIDE * TILE_SIDE) as usize;

#[derive(Clone, Copy)]
struct PointBatch {
    cells: [Cell; BATCH_POINTS],
    is_in_bounds: [bool; BATCH_POINTS],
    /// The first slot to probe. The second follows it without wrapping around.
    initial_slots: [u32; BATCH_POINTS],
}

impl PointBatch {
    /// Computes the cells and initial slots of up to [`BATCH_POINTS`] points. The remaining entries are unspecified.
    #[inline(always)]
    fn compute_cells<T: Real>(&mut self, grid: &Grid, points: &[T], column_count: usize, slot_count: usize) {
        const HASH_MULTIPLIERS: [u32; MAX_DIMS] = [0x9e37_79b1, 0x85eb_ca77, 0xc2b2_ae3d, 0x27d4_eb2f];
        let (mut cells_by_axis, mut values) = ([[0; BATCH_POINTS]; CELL_LEN], [T::zero(); BATCH_POINTS]);
        let mut hashes = [0u32; BATCH_POINTS];
        self.is_in_bounds = [true; BATCH_POINTS];
        for (axis, cells) in cells_by_axis.iter_mut().enumerate().take(grid.dims) {
            let (minimum, size, cell_count) =
                (T::from_f64(grid.minimum[axis]), T::from_f64(grid.voxel_size[axis]), grid.cell_counts[axis]);
            values.iter_mut().zip(points.chunks_exact(column_count)).for_each(|(value, point)| *value = point[axis]);
            for index in 0..BATCH_POINTS {
                let cell = ((values[index] - minimum) / size).to_cell_index();
                cells[index] = cell;
                self.is_in_bounds[index] &= (cell as u32) < cell_count;
                let tile = if axis < 2 { cell as u32 / TILE_SIDE } else { cell as u32 };
                hashes[index] = (hashes[index].rotate_left(15) ^ tile).wrapping_mul(HASH_MULTIPLIERS[axis]);
            }
        }
        let tile_start_count = (slot_count - 2 * PROBE_STRIDE) as u32;
        for (index, initial_slot) in self.initial_slots.iter_mut().enumerate() {
            let tile_start = ((u64::from(hashes[index]) * u64::from(tile_start_count)) >> 32) as u32;
            *initial_slot = tile_start
                + cells_by_axis[1][index] as u32 % TILE_SIDE * TILE_SIDE
                + cells_by_axis[0][index] as u32 % TILE_SIDE;
        }
        for (index, cell) in self.cells.iter_mut().enumerate() {
            *cell =
                [cells_by_axis[0][index], cells_by_axis[1][index], cells_by_axis[2][index], cells_by_axis[3][index]];
        }
    }
}

/// Compares 64 bits at a time, as cells are stored. A wider load of a recently stored cell would defeat store
/// forwarding.
#[inline(always)]
fn cells_differ(a: Cell, b: Cell) -> bool {
    let [a, b] = [a, b].map(bytemuck::cast::<Cell, [u64; 2]>);
    (a[0] ^ b[0]) | a[1].wrapping_sub(b[1]) != 0
}

/// A hash table with open addressing. A slot is 0 if empty, and otherwise its voxel id plus 1, which indexes `cells`.
struct VoxelHashTable<'a> {
    /// Probes are [`PROBE_STRIDE`] apart, to skip a full tile. The length is odd, so they visit every slot.
    slots: &'a mut [i32],
    /// Entry 0 and the entry after the last voxel's are scratch, which removes branches from `get_or_insert`. The
    /// entries up to index `voxel_count` are initialized.
    cells: &'a mut [MaybeUninit<Cell>],
    voxel_count: usize,
}

impl VoxelHashTable<'_> {
    /// Returns the voxel id of `cell`, which is inserted if absent. Returns -1 if it is absent and `cells` is full.
    ///
    /// # Safety
    /// `slot` must be below `self.slots.len()`.
    #[inline(always)]
    unsafe fn get_or_insert(&mut self, cell: Cell, mut slot: usize) -> i32 {
        // SAFETY: the caller guarantees that `slot` is in bounds, and `slots` is longer than `PROBE_STRIDE`. Each slot
        // is at most `voxel_count`, so it indexes an initialized cell, and `cells` has an entry after the last voxel's.
        unsafe {
            // The sentinel makes an empty slot match too.
            self.cells.get_unchecked_mut(0).write(cell);
            while cells_differ(self.cells.get_unchecked(*self.slots.get_unchecked(slot) as usize).assume_init(), cell) {
                slot += PROBE_STRIDE;
                slot -= if slot < self.slots.len() { 0 } else { self.slots.len() };
            }
            let slot = self.slots.get_unchecked_mut(slot);
            let is_inserted = (*slot == 0) & (self.voxel_count + 2 < self.cells.len());
            self.cells.get_unchecked_mut(self.voxel_count + 1).write(cell);
            self.voxel_count += usize::from(is_inserted);
            *slot = select_unpredictable(is_inserted, self.voxel_count as i32, *slot);
            *slot - 1
        }
    }
}

/// Writes each point's voxel id. Returns the voxels' cells as an int32 `[M, CELL_LEN]` tensor, and the number of
/// dropped points.
pub(super) fn assign_voxel_ids<T: Real>(
    context: Context,
    points: &[T],
    column_count: usize,
    config: &VoxelizeConfig,
    point_voxels: &mut [MaybeUninit<i32>],
) -> Result<(Tensor, usize)> {
    let voxel_capacity = config.max_voxels.min(point_voxels.len());
    let mut slots = context
        .allocate_uninit(DType::I32, &[(4 * voxel_capacity + 1).clamp(2 * PROBE_STRIDE + 1, u32::MAX as usize)])?;
    let mut cells = context.allocate_uninit(DType::I32, &[voxel_capacity + 2, CELL_LEN])?;
    let (slot_values, cell_values) =
        (init_filled(slots.as_uninit_slice()?, 0), cast_uninit::<i32, Cell>(cells.as_uninit_slice()?));
    cell_values[0].write([0; CELL_LEN]);
    let (voxel_count, dropped_count) = dispatch!(insert_points(
        VoxelHashTable { slots: slot_values, cells: cell_values, voxel_count: 0 },
        config.grid,
        points,
        column_count,
        point_voxels
    ));
    if config.sort_by_coords {
        // SAFETY: `insert_points` has initialized the cell of each voxel, and all of `point_voxels`.
        let (cells, point_voxels) =
            unsafe { (cell_values[1..=voxel_count].assume_init_mut(), point_voxels.assume_init_mut()) };
        sort_voxels(cells, slot_values, point_voxels);
    }
    Ok((cells.slice(0, 1..1 + voxel_count)?, dropped_count))
}

/// Initializes all of `point_voxels`. Returns the number of voxels, and of dropped points.
#[inline(always)]
fn insert_points<T: Real>(
    mut table: VoxelHashTable,
    grid: &Grid,
    points: &[T],
    column_count: usize,
    point_voxels: &mut [MaybeUninit<i32>],
) -> (usize, usize) {
    // In a large table a point has two cache misses, on its slot and then on that slot's cell. So three batches are
    // pipelined: `newest_batch` prefetches its slots and `next_batch` its cells while `batch` is inserted.
    let mut batches = [PointBatch {
        cells: [[0; CELL_LEN]; BATCH_POINTS],
        is_in_bounds: [false; BATCH_POINTS],
        initial_slots: [0; BATCH_POINTS],
    }; 3];
    let [mut batch, mut next_batch, mut newest_batch] = batches.each_mut();
    let (mut point_chunks, mut dropped_count) = (points.chunks(BATCH_POINTS * column_count), 0);
    for batch in [&mut next_batch, &mut newest_batch] {
        batch.compute_cells(grid, point_chunks.next().unwrap_or_default(), column_count, table.slots.len());
    }
    for point_voxels in point_voxels.chunks_mut(BATCH_POINTS) {
        (batch, next_batch, newest_batch) = (next_batch, newest_batch, batch);
        let points = point_chunks.next().unwrap_or_default();
        newest_batch.compute_cells(grid, points, column_count, table.slots.len());
        prefetch_range(points.as_ptr().wrapping_add(2 * BATCH_POINTS * column_count), BATCH_POINTS * column_count);
        prefetch_range(point_voxels.as_ptr().wrapping_add(8 * BATCH_POINTS), BATCH_POINTS);
        prefetch_range(table.cells.as_ptr().wrapping_add(table.voxel_count + 4 * BATCH_POINTS), BATCH_POINTS / 2);
        for index in 0..point_voxels.len().min(BATCH_POINTS) {
            // SAFETY: each initial slot plus `PROBE_STRIDE` is below `table.slots.len()`, and each slot's value indexes
            // `table.cells`.
            unsafe {
                for probe in [0, PROBE_STRIDE] {
                    prefetch(table.slots.as_ptr().add(newest_batch.initial_slots[index] as usize + probe));
                    let voxel = *table.slots.get_unchecked(next_batch.initial_slots[index] as usize + probe);
                    prefetch(table.cells.as_ptr().add(voxel as usize));
                }
                point_voxels[index].write(match batch.is_in_bounds[index] {
                    true => table.get_or_insert(batch.cells[index], batch.initial_slots[index] as usize),
                    false => -1,
                });
            }
        }
        dropped_count += batch.is_in_bounds[..point_voxels.len()].iter().filter(|&&is_in_bounds| !is_in_bounds).count();
    }
    (table.voxel_count, dropped_count)
}

/// Renumbers the voxels in the order of their cells, with x varying fastest. `scratch` must have two elements for each
/// voxel.
fn sort_voxels(cells: &mut [Cell], scratch: &mut [i32], point_voxels: &mut [i32]) {
    let get_sort_key = |cell: &Cell| cell.iter().rev().fold(0u128, |key, &coordinate| key << 32 | coordinate as u128);
    let (permutation, ranks) = scratch[..2 * cells.len()].split_at_mut(cells.len());
    permutation.iter_mut().zip(0..).for_each(|(entry, voxel)| *entry = voxel);
    permutation.sort_unstable_by_key(|&voxel| get_sort_key(&cells[voxel as usize]));
    permutation.iter().zip(0..).for_each(|(&voxel, rank)| ranks[voxel as usize] = rank);
    point_voxels.iter_mut().filter(|voxel| **voxel >= 0).for_each(|voxel| *voxel = ranks[*voxel as usize]);
    for voxel in 0..cells.len() {
        while ranks[voxel] as usize != voxel {
            let rank = ranks[voxel] as usize;
            cells.swap(voxel, rank);
            ranks.swap(voxel, rank);
        }
    }
}
