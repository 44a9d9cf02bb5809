//! The coordinate index: a 32-ary tree of occupancy bit masks over linear cell keys.
//!
//! The root level has a node for every 32^level_count cells. Each lower level has a node for each set bit of its parent
//! level, in order. So a bit's rank is the index of its node in the next level, and in the last level it is the site's
//! index in coordinate order. That provides lookups and sorted, distinct rows without hashing or sorting, in memory
//! proportional to the row count. `cuda/map/coord_index.cuh` reads the same format.

use bytemuck::{Pod, Zeroable};

use super::{MAX_DIMS, MAX_EXTENT, geometry::Axes, parts::PartsReader};
use crate::{
    base::{Device, Result, require},
    cpu::simd::{iter_set_bits, pack_bitmask},
    launch::ScanGrid,
    runtime::constants::{INDEX_PADDING_NODES, MAX_INDEX_LEVELS},
};

/// The maximum number of rows in a set of sites.
pub const MAX_ROWS: usize = (1 << 30) - 1;
/// The maximum number of cells in a grid, summed over the batch.
pub const MAX_CELLS: u64 = 1 << 59;

/// The number of rows that the CPU looks up together: one for each bit of a `u64` mask.
pub(super) const CHUNK_ROWS: usize = 64;

/// A cell key for each row of a chunk. A key at or above the grid's cell count denotes no cell.
pub(super) type ChunkKeys = [u64; CHUNK_ROWS];

/// A batch of grids. Unused axes have size 1.
#[repr(C)]
#[derive(Clone, Copy, PartialEq, Eq, Pod, Zeroable)]
pub(crate) struct Grid {
    pub batch: u32,
    pub shape: Axes,
}

impl Grid {
    pub fn new(batch: usize, shape: &[usize]) -> Result<Self> {
        let is_valid =
            (1..=MAX_DIMS).contains(&shape.len()) && shape.iter().all(|size| (1..=MAX_EXTENT).contains(size));
        require!(is_valid, "shape", "1 to {MAX_DIMS} sizes from 1 to {MAX_EXTENT}", "{shape:?}");
        require!(batch <= MAX_EXTENT, "batch", "at most {MAX_EXTENT}", "{batch}");
        let cell_count =
            shape.iter().fold(batch.max(1) as u64, |cell_count, &size| cell_count.saturating_mul(size as u64));
        require!(cell_count <= MAX_CELLS, "shape", "at most 2^59 cells in total", "{batch} grids of {shape:?}");
        Ok(Self { batch: batch as u32, shape: std::array::from_fn(|axis| *shape.get(axis).unwrap_or(&1) as u32) })
    }

    pub fn cell_count(&self) -> u64 {
        self.shape.iter().fold(self.batch.into(), |cell_count, &size| cell_count * u64::from(size))
    }

    /// Writes the batch index and the position of the cell with this key.
    #[inline]
    pub fn decode(&self, mut key: u64, site: &mut [i32]) {
        for (position, &size) in site[1..].iter_mut().zip(&self.shape).rev() {
            (key, *position) = (key / u64::from(size), (key % u64::from(size)) as i32);
        }
        site[0] = key as i32;
    }
}

/// One bit for each occupied child, and the number of set bits in the preceding nodes of the level.
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub(super) struct OccupancyNode {
    pub bits: u32,
    pub prefix_count: u32,
}

impl OccupancyNode {
    /// Returns whether the child selected by the low 5 bits of `key` is occupied, and its rank if it is.
    #[inline(always)]
    fn get_rank(self, key: u64) -> (bool, u32) {
        let shifted_bits = self.bits << (!key & 31);
        (shifted_bits >> 31 == 1, self.prefix_count.wrapping_add((shifted_bits << 1).count_ones()))
    }
}

/// The layout of an index's zero-initialized buffer of nodes: the scan state of each level, the levels, the
/// bit-inverted first row of each rank unless the rows are sorted, and padding.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(crate) struct CoordIndexLayout {
    pub grid: Grid,
    pub level_count: u32,
    pub row_count: u32,
    pub is_sorted: u32,
    level_offsets: [u64; MAX_INDEX_LEVELS + 1],
}

impl CoordIndexLayout {
    /// Returns a layout with capacity for `max_fan_out` sites for each of `row_count` rows.
    pub fn new(grid: Grid, device: Device, row_count: usize, max_fan_out: usize) -> Self {
        // A level costs two GPU launches, which take as long as clearing and scanning 2^19 nodes.
        let max_root_count = (4 * row_count).max(if device == Device::Cpu { 1 << 12 } else { 1 << 19 });
        let get_node_count = |depth: usize| grid.cell_count().div_ceil(1 << (5 * depth)) as usize;
        let level_count = (1..MAX_INDEX_LEVELS)
            .find(|&level_count| get_node_count(level_count) <= max_root_count)
            .unwrap_or(MAX_INDEX_LEVELS);
        let max_site_count = (row_count * max_fan_out).min(MAX_ROWS);
        let get_level_len = |level| {
            if level == 0 {
                get_node_count(level_count)
            } else {
                get_node_count(level_count - level).min(max_site_count)
            }
        };
        let scan_state_len: u64 =
            (0..level_count).map(|level| ScanGrid::new(get_level_len(level)).state_len() as u64).sum();
        let mut level_offsets = [scan_state_len; MAX_INDEX_LEVELS + 1];
        for level in 0..level_count {
            level_offsets[level + 1] = level_offsets[level] + get_level_len(level) as u64;
        }
        Self { grid, level_count: level_count as u32, row_count: 0, is_sorted: 1, level_offsets }
    }

    /// Returns the range of the nodes of `level` in the buffer.
    #[inline(always)]
    pub fn get_level_range(&self, level: usize) -> std::ops::Range<usize> {
        self.level_offsets[level] as usize..self.level_offsets[level + 1] as usize
    }

    /// The offset of the inverted first rows, in nodes.
    pub fn first_rows_offset(&self) -> usize {
        self.level_offsets[self.level_count as usize] as usize
    }

    /// The length of the buffer, in nodes.
    pub fn len(&self) -> usize {
        let first_rows_len = if self.is_sorted == 0 { self.row_count.div_ceil(2) as usize } else { 0 };
        self.first_rows_offset() + first_rows_len + INDEX_PADDING_NODES
    }

    /// Returns the number of key bits that the levels after `level` consume.
    #[inline(always)]
    pub fn get_key_shift(&self, level: usize) -> usize {
        5 * (self.level_count as usize - 1 - level)
    }

    /// Returns the mask of the keys in `active_mask` that have a node in `level`, and the index of each such node. If
    /// `level` is the level count, that index is the site's rank.
    ///
    /// Processing one level at a time, without data-dependent branches, lets the cache misses overlap.
    #[inline(always)]
    pub(super) fn descend(
        &self,
        nodes: &[OccupancyNode],
        keys: &ChunkKeys,
        mut active_mask: u64,
        level: usize,
    ) -> (u64, [u32; CHUNK_ROWS]) {
        let (mut node_indices, root_shift) = ([0; CHUNK_ROWS], self.get_key_shift(0) + 5);
        node_indices.iter_mut().zip(keys).for_each(|(node_index, key)| *node_index = (key >> root_shift) as u32);
        for ancestor_level in 0..level {
            let (nodes, shift) = (&nodes[self.get_level_range(ancestor_level)], self.get_key_shift(ancestor_level));
            for row in iter_set_bits(std::mem::take(&mut active_mask)) {
                let (is_occupied, rank) =
                    nodes.get(node_indices[row] as usize).copied().unwrap_or_default().get_rank(keys[row] >> shift);
                (active_mask, node_indices[row]) = (active_mask | u64::from(is_occupied) << row, rank);
            }
        }
        (active_mask, node_indices)
    }

    pub fn write_parts(&self, header: &mut Vec<i64>) {
        header.extend([self.level_count, self.row_count, self.is_sorted].map(i64::from));
        header.extend(self.level_offsets[..=self.level_count as usize].iter().map(|&offset| offset as i64));
    }

    pub(super) fn read_parts(grid: Grid, reader: &mut PartsReader) -> Result<Self> {
        let (level_count, row_count, is_sorted) =
            (reader.read_integer(1..=MAX_INDEX_LEVELS)?, reader.read_integer(0..=MAX_ROWS)?, reader.read_flag()?);
        let (mut level_offsets, mut previous_offset) = ([0; MAX_INDEX_LEVELS + 1], 0);
        for offset in &mut level_offsets[..=level_count] {
            previous_offset = reader.read_integer(previous_offset..=previous_offset + u32::MAX as usize)?;
            *offset = previous_offset as u64;
        }
        Ok(Self {
            grid,
            level_count: level_count as u32,
            row_count: row_count as u32,
            is_sorted: is_sorted.into(),
            level_offsets,
        })
    }
}

/// Looks up rows by key on the CPU. Each row of a chunk caches its last leaf, which its next tap usually also reads.
pub(super) struct CoordLookup<'a> {
    index: &'a CoordIndexLayout,
    nodes: &'a [OccupancyNode],
    inverted_first_rows: &'a [i32],
    cached_leaf_keys: ChunkKeys,
    /// The fields of the cached leaves, as a structure of arrays.
    bits: [u32; CHUNK_ROWS],
    prefix_counts: [u32; CHUNK_ROWS],
}

impl<'a> CoordLookup<'a> {
    pub fn new(index: &'a CoordIndexLayout, nodes: &'a [OccupancyNode]) -> Self {
        let (nodes, inverted_first_rows) = nodes.split_at(index.first_rows_offset());
        let inverted_first_rows = bytemuck::cast_slice(inverted_first_rows);
        Self {
            index,
            nodes,
            inverted_first_rows,
            cached_leaf_keys: [u64::MAX; CHUNK_ROWS],
            bits: [0; CHUNK_ROWS],
            prefix_counts: [0; CHUNK_ROWS],
        }
    }

    /// Returns the lowest row index at each cell, or -1 if the cell is empty.
    #[inline(always)]
    pub fn find_rows(&mut self, keys: &ChunkKeys) -> [i32; CHUNK_ROWS] {
        let (last_level, mut rows) = (self.index.level_count as usize - 1, [0; CHUNK_ROWS]);
        let (cell_count, leaves) = (self.index.grid.cell_count(), &self.nodes[self.index.get_level_range(last_level)]);
        let miss_mask = pack_bitmask(
            keys.iter()
                .zip(&self.cached_leaf_keys)
                .map(|(&key, &leaf_key)| (key < cell_count) & (key / 32 != leaf_key)),
        );
        self.cached_leaf_keys.iter_mut().zip(keys).for_each(|(leaf_key, key)| *leaf_key = key / 32);
        let (found_mask, node_indices) = self.index.descend(self.nodes, keys, miss_mask, last_level);
        iter_set_bits(miss_mask & !found_mask).for_each(|row| self.bits[row] = 0);
        for row in iter_set_bits(found_mask) {
            let leaf = leaves.get(node_indices[row] as usize).copied().unwrap_or_default();
            (self.bits[row], self.prefix_counts[row]) = (leaf.bits, leaf.prefix_count);
        }
        for row in 0..CHUNK_ROWS {
            let (is_occupied, rank) =
                OccupancyNode { bits: self.bits[row], prefix_count: self.prefix_counts[row] }.get_rank(keys[row]);
            rows[row] = (rank | u32::from(is_occupied & (keys[row] < cell_count)).wrapping_sub(1)) as i32;
        }
        if self.index.is_sorted == 0 {
            for row in iter_set_bits(pack_bitmask(rows.iter().map(|&rank| rank >= 0))) {
                rows[row] = self.inverted_first_rows.get(rows[row] as usize).map_or(-1, |inverted_row| !inverted_row);
            }
        }
        rows
    }
}
