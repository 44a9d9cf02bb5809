//! Configuring and launching the Hopper kernel. A layer's kernels depend only on the layer. The choice among them and
//! the tile shape also depend on the image size, but do not affect the order of any sum.

use super::params::{Conv2dParams, Geometry, Operands, Tiling};
use crate::{
    base::Result,
    launch::{KernelSpec, LaunchContext, define_kernel},
    ops::{
        conv::gpu::{
            heuristics::{STAGE_ROW_BYTES, select_tile_size, supports_wgmma},
            make_weight_tma_descriptor,
        },
        conv2d::weight::LayerShape,
    },
    runtime::{
        Architecture,
        driver::{TensorMapDataType, TensorMapDescriptor},
    },
};

define_kernel! {
    path = "conv2d/sm90_forward.cu";
    test_constants = "DTYPE=2 C_IN=128 C_OUT=128 NUM_TAPS=9 BLOCK_N=128 ACTIVATION=0 NUM_PHASES=1 NUM_GROUPS=1 \
        N_TILES_PER_GROUP=1 STORE_ALIGNMENT=16 HAS_RESIDUAL=0 FIXED_SLOPE=0 TAPS_PER_STAGE=3 \
        INPUT_STAGE_BYTES=43008 NUM_INPUT_STAGES=3 NUM_WEIGHT_STAGES=6 SHARED_BYTES=227328";
    struct Sm90Params {
        ..common: Conv2dParams,
        tiling: Tiling,
        box_bytes: u32,
        input_descriptor: TensorMapDescriptor,
        weight_descriptor: TensorMapDescriptor,
    }
    /// # Safety
    /// `common` must be valid for the kernel's constants, and the grid must be a multiple of its column tiles. A tile
    /// must have 1 to 6 subtiles and a width that is a power of two. The box of `input_descriptor` must be a tile with
    /// its halo, of `box_bytes` bytes that fit in a stage. `weight_descriptor` must be the result of
    /// [`make_weight_tma_descriptor`] for `BLOCK_N`.
    unsafe fn launch_sm90_forward;
}

/// The positions of one `wgmma`.
const SUBTILE_LEN: usize = 64;
/// The most subtiles that leave shared memory for three input stages.
const MAX_SUBTILES: usize = 5;
/// The maximum number of halo rows in an input stage.
const MAX_HALO_ROWS: usize = 8;
/// TMA's limit on each size of a box, including the elements that a stride skips.
const MAX_BOX_SIZE: usize = 256;
/// TMA's limit on a stride.
const MAX_STRIDE: usize = 8;
/// The shared memory that is reserved for static variables and their alignment.
const STATIC_SHARED_BYTES: usize = 3072;
/// The maximum stage count of `PipelineState`.
const MAX_STAGES: usize = 16;

/// The configuration that all kernels of a layer share.
pub(super) struct Sm90Config<'a> {
    operands: &'a Operands<'a>,
    gpu: &'a Architecture,
    sm_count: usize,
    /// The vertically adjacent taps that read one input stage.
    taps_per_stage: usize,
    halo_rows: usize,
    input_stage_bytes: usize,
}

impl<'a> Sm90Config<'a> {
    /// Returns `None` if the kernel does not support the layer.
    pub fn select(operands: &'a Operands, gpu: &'a Architecture, sm_count: usize) -> Option<Self> {
        let LayerShape { dtype, phases, .. } = operands.problem.shape;
        let row_count = phases.list[0].tap_counts[0];
        let halo_rows = row_count.saturating_sub(1) as usize * phases.tap_step[0];
        let shares_stages = phases.input_stride == [1, 1]
            && phases.list.iter().all(|phase| phase.tap_counts[0] == row_count)
            && halo_rows <= MAX_HALO_ROWS;
        let (taps_per_stage, halo_rows) = if shares_stages { (row_count as usize, halo_rows) } else { (1, 0) };
        // A stage holds the largest tile with a width of 8, and with a width of 16 if the halo is that of a 3x3 kernel.
        let input_stage_bytes =
            (MAX_SUBTILES * SUBTILE_LEN + (8 * halo_rows).max(16 * halo_rows.min(2))) * STAGE_ROW_BYTES;
        let config = Self { operands, gpu, sm_count, taps_per_stage, halo_rows, input_stage_bytes };
        let is_supported = supports_wgmma(*dtype, gpu)
            && operands.weight.c_in * dtype.size() > 16
            && phases.input_stride.iter().all(|&stride| stride <= MAX_STRIDE)
            && config.iter_tile_shapes().next().is_some();
        is_supported.then_some(config)
    }

    /// Returns the sizes of the box of a tile and its halo, including the pixels that a stride skips.
    fn get_box_shape(&self, [height, width]: [usize; 2]) -> [usize; 2] {
        let [stride_y, stride_x] = self.operands.problem.shape.phases.input_stride;
        [(height + self.halo_rows) * stride_y, width * stride_x]
    }

    /// Returns the bytes that a load of that box writes.
    fn get_box_bytes(&self, [height, width]: [usize; 2]) -> usize {
        (height + self.halo_rows) * width * STAGE_ROW_BYTES
    }

    fn iter_tile_shapes(&self) -> impl Iterator<Item = [usize; 2]> {
        let widths: &[usize] = if self.operands.problem.shape.is_pointwise() { &[1] } else { &[8, 16, 32] };
        let shapes =
            widths.iter().flat_map(|&width| (1..=MAX_SUBTILES).map(move |count| [count * SUBTILE_LEN / width, width]));
        shapes.filter(|&shape| {
            let [height, width] = self.get_box_shape(shape);
            self.get_box_bytes(shape) <= self.input_stage_bytes
                && height.max(width) <= MAX_BOX_SIZE
                && height * width * STAGE_ROW_BYTES <= self.gpu.shared_bytes_per_block
        })
    }

    /// Iterates over the layer's values of `BLOCK_N`. Half of the largest is nearly as efficient, and its smaller tiles
    /// may fill the last wave better.
    fn iter_block_sizes(&self) -> impl Iterator<Item = usize> {
        let block_n = select_tile_size(self.operands.problem.shape.max_group_width(), &[32, 64, 96, 128], 128);
        std::iter::once(block_n).chain((block_n == 128 && self.taps_per_stage > 1).then_some(64))
    }

    fn make_spec(&self, block_n: usize) -> KernelSpec<Sm90Params> {
        let (input_bytes, weight_bytes) = (self.input_stage_bytes, block_n * STAGE_ROW_BYTES);
        let capacity = self.gpu.shared_bytes_per_block - STATIC_SHARED_BYTES;
        let input_count = (capacity / (input_bytes + self.taps_per_stage * weight_bytes)).clamp(3, MAX_STAGES);
        let weight_count = ((capacity - input_count * input_bytes) / weight_bytes).min(MAX_STAGES);
        self.operands
            .make_spec(self.operands.tile_groups(block_n))
            .with("TAPS_PER_STAGE", self.taps_per_stage)
            .with("INPUT_STAGE_BYTES", input_bytes)
            .with("NUM_INPUT_STAGES", input_count)
            .with("NUM_WEIGHT_STAGES", weight_count)
            .with_early_launch()
            .with_shared_bytes(input_count * input_bytes + weight_count * weight_bytes)
    }

    /// Returns the number of column tiles, and of the persistent blocks of each.
    fn count_blocks(&self, block_n: usize, tiling: &Tiling) -> [usize; 2] {
        let column_tile_count = self.operands.count_column_tiles(self.operands.tile_groups(block_n));
        [column_tile_count, (self.sm_count / column_tile_count).clamp(1, tiling.tile_count as usize)]
    }

    /// Estimates the cycles of a launch. The constants are fitted to a detector's layers on an H200.
    fn estimate_cycles(&self, block_n: usize, tile_shape: [usize; 2]) -> usize {
        const LOAD_BYTES_PER_CYCLE: usize = 64;
        const STORE_BYTES_PER_CYCLE: usize = 32;
        /// The latency of a tile's first `wgmma` and of its epilogue.
        const TILE_LATENCY_CYCLES: usize = 1000;
        let (shape, tile_len) = (self.operands.problem.shape, tile_shape[0] * tile_shape[1]);
        let stage_count = shape.tap_count().div_ceil(shape.phases.list.len() * self.taps_per_stage)
            * (self.operands.weight.c_in * shape.dtype.size()).div_ceil(STAGE_ROW_BYTES);
        // A subtile's 128 bytes along K are bound by the tensor cores, or by their reads of shared memory.
        let mma_cycles = tile_len / SUBTILE_LEN * self.taps_per_stage * (2 * block_n).max(SUBTILE_LEN + block_n);
        let load_bytes = self.get_box_bytes(tile_shape) + self.taps_per_stage * block_n * STAGE_ROW_BYTES;
        let tile_cycles = stage_count * mma_cycles.max(load_bytes / LOAD_BYTES_PER_CYCLE)
            + 2 * tile_len * block_n / STORE_BYTES_PER_CYCLE
            + TILE_LATENCY_CYCLES;
        let tiling = self.operands.geometry.make_tiling(tile_shape);
        let [column_tile_count, blocks_per_column] = self.count_blocks(block_n, &tiling);
        column_tile_count.div_ceil(self.sm_count)
            * (tiling.tile_count as usize).div_ceil(blocks_per_column)
            * tile_cycles
    }

    /// The axes are channel, group, x, y and sample. A box is 64 pairs of bytes of a tile and its halo.
    fn make_input_descriptor(&self, tile_shape: [usize; 2]) -> Result<TensorMapDescriptor> {
        let Operands { problem, weight, geometry, .. } = self.operands;
        let Geometry { batch_size, input_shape: [height, width], input_stride, input_pitch, .. } = *geometry;
        let [batch_size, height, width, pitch] = [batch_size, height, width, input_pitch].map(u64::from);
        let [box_height, box_width] = self.get_box_shape(tile_shape).map(|size| size as u32);
        let element_size = problem.shape.dtype.size() as u64;
        TensorMapDescriptor::encode(
            TensorMapDataType::U16,
            problem.input.as_ptr(),
            [weight.c_in as u64 * element_size / 2, problem.shape.groups.len() as u64, width, height, batch_size],
            [weight.c_in as u64, pitch, width * pitch, height * width * pitch].map(|stride| element_size * stride),
            [64, 1, box_width, box_height, 1],
            [1, 1, input_stride[1], input_stride[0], 1],
        )
    }

    pub fn launch(&self, launcher: &LaunchContext) -> Result<()> {
        // Load all of the layer's kernels now, so that no later image size triggers a compilation.
        for block_n in self.iter_block_sizes() {
            launcher.get_or_load_function(&self.make_spec(block_n))?;
        }
        // A dry run may have no driver to encode the descriptors.
        if launcher.is_dry_run() {
            return Ok(());
        }
        let (block_n, tile_shape) = self
            .iter_block_sizes()
            .flat_map(|block_n| self.iter_tile_shapes().map(move |tile_shape| (block_n, tile_shape)))
            .min_by_key(|&(block_n, tile_shape)| self.estimate_cycles(block_n, tile_shape))
            .expect("a supported layer has a tile shape");
        let tiling = self.operands.geometry.make_tiling(tile_shape);
        let block_count = self.count_blocks(block_n, &tiling).iter().product();
        let config = launcher.get_or_load_function(&self.make_spec(block_n))?.with_grid([block_count, 1]);
        let input_descriptor = self.make_input_descriptor(tile_shape)?;
        let weight_descriptor = make_weight_tma_descriptor(self.operands.weight_views[0], block_n)?;
        // SAFETY: the spec, the parameters and the descriptors are from the same operands, whose weight is packed for
        // an implicit GEMM. `iter_tile_shapes` has checked that the box fits in a stage.
        unsafe {
            launch_sm90_forward(launcher, config, |tracker| Sm90Params {
                common: self.operands.make_params(tracker),
                tiling,
                box_bytes: self.get_box_bytes(tile_shape) as u32,
                input_descriptor,
                weight_descriptor,
            })
        }
    }
}
