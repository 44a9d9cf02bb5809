//! The neighbors of a site under each tap of a kernel: the CPU counterpart of `cuda/map/window.cuh`.

use super::{
    Grid,
    geometry::{Axes, MAX_DIMS, MAX_TAPS},
    index::{CHUNK_ROWS, ChunkKeys},
};
use crate::{
    base::{Result, require},
    cpu::simd::{iter_set_bits, pack_bitmask},
    launch::{KernelParams, KernelSpec},
};

/// A kernel's size on each axis. Unused axes have size 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct KernelShape {
    pub dims: usize,
    pub sizes: Axes,
}

impl KernelShape {
    pub fn new(kernel: &[usize]) -> Result<Self> {
        let (dims, tap_count) =
            (kernel.len(), kernel.iter().fold(1usize, |tap_count, &size| tap_count.saturating_mul(size)));
        require!((1..=MAX_DIMS).contains(&dims), "kernel", "1 to {MAX_DIMS} axes", "{kernel:?}");
        require!((1..=MAX_TAPS).contains(&tap_count), "kernel", "1 to {MAX_TAPS} taps", "{kernel:?}");
        Ok(Self { dims, sizes: std::array::from_fn(|axis| *kernel.get(axis).unwrap_or(&1) as u32) })
    }

    pub fn iter_sizes(&self) -> impl Iterator<Item = usize> {
        self.sizes[..self.dims].iter().map(|&size| size as usize)
    }

    pub fn tap_count(&self) -> usize {
        self.iter_sizes().product()
    }

    /// The tap by which a submanifold convolution reads a row's own site.
    pub fn center_tap(&self) -> usize {
        self.iter_sizes().fold(0, |tap, size| tap * size + size / 2)
    }

    /// Returns the spec of a kernel that includes `cuda/map/kernel_shape.cuh`.
    pub fn make_kernel_spec<P: KernelParams>(&self) -> KernelSpec<P> {
        let spec = KernelSpec::new().with("NUM_DIMS", self.dims);
        with_axis_constants(spec, ["KERNEL_SIZE_0", "KERNEL_SIZE_1", "KERNEL_SIZE_2", "KERNEL_SIZE_3"], self.sizes)
    }
}

fn with_axis_constants<P: KernelParams>(
    spec: KernelSpec<P>,
    names: [&'static str; MAX_DIMS],
    values: Axes,
) -> KernelSpec<P> {
    names.into_iter().zip(values).fold(spec, |spec, (name, value)| spec.with(name, value as usize))
}

/// On each axis, tap `r` maps `site` to `site * stride - padding + r * dilation`. `is_transposed` inverts that mapping.
#[derive(Clone, Copy)]
pub(super) struct Window {
    pub kernel_shape: KernelShape,
    pub stride: Axes,
    pub padding: Axes,
    pub dilation: Axes,
    pub is_transposed: bool,
}

/// The offset that each row of a chunk adds to its key.
#[derive(Clone, Copy)]
pub(super) struct KeyOffsets {
    offsets: ChunkKeys,
    /// The rows whose offset is below [`OUT_OF_BOUNDS_OFFSET`].
    in_bounds_mask: u64,
}

/// The key offsets of the batch index, and of each tap of each axis.
pub(super) type AxisKeyOffsets = Vec<KeyOffsets>;

/// The neighbors of a chunk's rows under one tap.
#[derive(Clone, Copy)]
pub(super) struct TapNeighbors<'a>([&'a KeyOffsets; 2]);

impl TapNeighbors<'_> {
    #[inline(always)]
    pub fn get_in_bounds_mask(self) -> u64 {
        self.0[0].in_bounds_mask & self.0[1].in_bounds_mask
    }

    #[inline(always)]
    fn get_key(self, row: usize) -> u64 {
        self.0[0].offsets[row] + self.0[1].offsets[row]
    }

    #[inline(always)]
    pub fn compute_keys(self) -> ChunkKeys {
        let mut keys = [0; CHUNK_ROWS];
        (0..CHUNK_ROWS).for_each(|row| keys[row] = self.get_key(row));
        keys
    }
}

/// Up to [`CHUNK_ROWS`] neighbors that are inside the grid.
pub(super) struct NeighborBatch {
    pub keys: ChunkKeys,
    /// The tap and the row that each key is from.
    pub sources: [[u32; 2]; CHUNK_ROWS],
    /// The valid elements.
    pub mask: u64,
}

/// The sum of five of these fits in a `u64`, and any sum that includes one exceeds `MAX_CELLS`.
const OUT_OF_BOUNDS_OFFSET: u64 = 1 << 61;

/// Returns a chunk's coordinates in column-major order, padded with rows that are outside every grid.
#[inline(always)]
fn transpose_coords<const COLUMN_COUNT: usize>(coords: &[i32]) -> [[u32; CHUNK_ROWS]; 1 + MAX_DIMS] {
    let mut columns = [[u32::MAX; CHUNK_ROWS]; 1 + MAX_DIMS];
    for (row, site) in (0..CHUNK_ROWS).zip(coords.as_chunks::<COLUMN_COUNT>().0) {
        (0..COLUMN_COUNT).for_each(|column| columns[column][row] = site[column] as u32);
    }
    columns
}

impl Window {
    /// Returns the window that maps each site to itself.
    pub fn identity(dims: usize) -> Self {
        let ones = [1; MAX_DIMS];
        Self {
            kernel_shape: KernelShape { dims, sizes: ones },
            stride: ones,
            padding: [0; MAX_DIMS],
            dilation: ones,
            is_transposed: false,
        }
    }

    /// The maximum number of neighbors of one site.
    pub fn max_fan_out(&self) -> usize {
        let get_axis_fan_out = |(axis, size): (usize, usize)| {
            let (stride, dilation) = (self.stride[axis] as usize, self.dilation[axis] as usize);
            // In a transposed window, the offsets of the taps that map to a cell differ by multiples of `stride`.
            (0..size).filter(|tap| !self.is_transposed || (tap * dilation).is_multiple_of(stride)).count()
        };
        self.kernel_shape.iter_sizes().enumerate().map(get_axis_fan_out).product()
    }

    /// Returns the spec of a kernel that includes `cuda/map/window.cuh`. The padding is a run-time argument.
    pub fn make_kernel_spec<P: KernelParams>(&self) -> KernelSpec<P> {
        let spec = with_axis_constants(
            self.kernel_shape.make_kernel_spec(),
            ["STRIDE_0", "STRIDE_1", "STRIDE_2", "STRIDE_3"],
            self.stride,
        );
        with_axis_constants(spec, ["DILATION_0", "DILATION_1", "DILATION_2", "DILATION_3"], self.dilation)
            .with("IS_TRANSPOSED", self.is_transposed.into())
    }

    /// Maps `positions` on `axis` through `tap`. Negative results wrap to values outside every grid.
    #[inline(always)]
    fn apply_offset(&self, axis: usize, tap: u32, mut positions: [u32; CHUNK_ROWS]) -> [u32; CHUNK_ROWS] {
        let (stride, offset) = (self.stride[axis], (tap * self.dilation[axis]).wrapping_sub(self.padding[axis]));
        let select_if_exact = |dividend: u32, quotient: u32| {
            if (dividend as i32 >= 0) & (quotient * stride == dividend) { quotient } else { !0 }
        };
        if !self.is_transposed {
            positions.iter_mut().for_each(|position| *position = position.wrapping_mul(stride).wrapping_add(offset));
        } else if stride.is_power_of_two() {
            for position in &mut positions {
                *position = select_if_exact(
                    position.wrapping_sub(offset),
                    position.wrapping_sub(offset) >> stride.trailing_zeros(),
                );
            }
        } else {
            positions.iter_mut().for_each(|position| {
                *position = select_if_exact(position.wrapping_sub(offset), position.wrapping_sub(offset) / stride)
            });
        }
        positions
    }

    /// Calls `visit(tap, neighbors)` for each tap, with the neighbors of up to [`CHUNK_ROWS`] rows of `coords`.
    #[inline(always)]
    pub fn for_each_tap(
        &self,
        coords: &[i32],
        grid: &Grid,
        key_offsets: &mut AxisKeyOffsets,
        mut visit: impl FnMut(usize, TapNeighbors),
    ) {
        #[inline(always)]
        fn write_key_offsets(key_offsets: &mut KeyOffsets, positions: [u32; CHUNK_ROWS], size: u32, pitch: u64) {
            key_offsets.in_bounds_mask = pack_bitmask(positions.iter().map(|&position| position < size));
            for (key_offset, &position) in key_offsets.offsets.iter_mut().zip(&positions) {
                *key_offset = if position < size { u64::from(position) * pitch } else { OUT_OF_BOUNDS_OFFSET };
            }
        }

        let dims = self.kernel_shape.dims;
        let columns = match dims {
            1 => transpose_coords::<2>(coords),
            2 => transpose_coords::<3>(coords),
            3 => transpose_coords::<4>(coords),
            _ => transpose_coords::<{ 1 + MAX_DIMS }>(coords),
        };
        key_offsets.resize(
            1 + self.kernel_shape.iter_sizes().sum::<usize>(),
            KeyOffsets { offsets: [0; CHUNK_ROWS], in_bounds_mask: 0 },
        );
        let (mut axis_starts, mut offset_index, mut pitch) = ([0; MAX_DIMS], 1, 1);
        for axis in (0..dims).rev() {
            axis_starts[axis] = offset_index;
            for tap in 0..self.kernel_shape.sizes[axis] {
                write_key_offsets(
                    &mut key_offsets[offset_index],
                    self.apply_offset(axis, tap, columns[1 + axis]),
                    grid.shape[axis],
                    pitch,
                );
                offset_index += 1;
            }
            pitch *= u64::from(grid.shape[axis]);
        }
        write_key_offsets(&mut key_offsets[0], columns[0], grid.batch, pitch);

        let taps_per_line = self.kernel_shape.sizes[dims - 1] as usize;
        for line in 0..self.kernel_shape.tap_count() / taps_per_line {
            let (mut line_offsets, mut remaining_index) = (key_offsets[0], line);
            for axis in (0..dims - 1).rev() {
                let size = self.kernel_shape.sizes[axis] as usize;
                let neighbors = TapNeighbors([&line_offsets, &key_offsets[axis_starts[axis] + remaining_index % size]]);
                line_offsets =
                    KeyOffsets { offsets: neighbors.compute_keys(), in_bounds_mask: neighbors.get_in_bounds_mask() };
                remaining_index /= size;
            }
            for (tap, key_offsets) in key_offsets[axis_starts[dims - 1]..][..taps_per_line].iter().enumerate() {
                visit(line * taps_per_line + tap, TapNeighbors([&line_offsets, key_offsets]));
            }
        }
    }

    /// Calls `visit` with the neighbors of all rows of `coords` that are inside `grid`. Under a strided window few taps
    /// of a row have a neighbor, so a batch combines those of several taps.
    #[inline(always)]
    pub fn for_each_neighbor_batch(
        &self,
        coords: &[i32],
        grid: &Grid,
        key_offsets: &mut AxisKeyOffsets,
        mut visit: impl FnMut(&NeighborBatch),
    ) {
        let mut batch = NeighborBatch { keys: [0; CHUNK_ROWS], sources: [[0; 2]; CHUNK_ROWS], mask: u64::MAX };
        let mut len = 0;
        for (chunk, coords) in coords.chunks(CHUNK_ROWS * (1 + self.kernel_shape.dims)).enumerate() {
            self.for_each_tap(
                coords,
                grid,
                key_offsets,
                #[inline(always)]
                |tap, neighbors| {
                    for row in iter_set_bits(neighbors.get_in_bounds_mask()) {
                        batch.keys[len] = neighbors.get_key(row);
                        batch.sources[len] = [tap as u32, (chunk * CHUNK_ROWS + row) as u32];
                        len = (len + 1) % CHUNK_ROWS;
                        if len == 0 {
                            visit(&batch);
                        }
                    }
                },
            );
        }
        batch.mask = (1 << len) - 1;
        visit(&batch);
    }
}
