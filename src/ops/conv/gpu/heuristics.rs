//! Selection of a layer's kernel and tile sizes. It depends only on the layer and the GPU, never on timing. A layer has
//! a configuration for each [`RowRange`], and all of them accumulate in the same order.

use crate::{
    base::{DType, Result, require},
    launch::{KernelParams, KernelSpec, LaunchContext},
    ops::quantize::check_architecture,
    runtime::{
        Architecture,
        constants::{CONV_TILE_ROWS, TABLE_GRADIENT_MAX_TILES},
    },
};

/// The bytes along K of one row of a pipeline stage.
pub(in crate::ops) const STAGE_ROW_BYTES: usize = 128;

/// The output channels of the weight of `conv/sm90_forward.cu` must be a multiple of this.
pub(super) const WGMMA_WEIGHT_ALIGNMENT: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(in crate::ops) struct ProblemShape {
    pub dtype: DType,
    pub uses_tf32: bool,
    pub c_in: usize,
    pub c_out: usize,
    pub tap_count: usize,
}

impl ProblemShape {
    /// Rounds `channel_count` up to a multiple of 16 bytes.
    fn align_channels(&self, channel_count: usize) -> usize {
        channel_count.next_multiple_of(16 / self.dtype.size())
    }

    pub fn make_spec<P: KernelParams>(&self) -> KernelSpec<P> {
        let spec = KernelSpec::new().with_dtype(self.dtype).with("C_IN", self.c_in).with("C_OUT", self.c_out);
        spec.with("USES_TF32", self.uses_tf32.into())
    }

    /// Whether tensor cores compute its products as 3xTF32.
    pub(super) fn splits_operands(&self) -> bool {
        self.dtype == DType::F32 && !self.uses_tf32
    }

    /// Returns the number of taps that share a stage of `conv/sm90_forward.cu`.
    pub(super) fn get_taps_per_stage(&self) -> usize {
        if self.dtype.size() == 1 && STAGE_ROW_BYTES.is_multiple_of(self.c_in) {
            STAGE_ROW_BYTES / self.c_in
        } else {
            1
        }
    }

    /// Returns the size of a stage of `conv/sm90_forward.cu`.
    fn get_sm90_stage_bytes(&self, block_m: usize, block_n: usize) -> usize {
        get_stage_bytes(block_m, block_n * if self.splits_operands() { 2 } else { 1 }, STAGE_ROW_BYTES)
    }

    /// The padded size of one row in `conv/sm80_forward_smem_weights.cu`.
    fn smem_row_bytes(&self) -> usize {
        let row_bytes = self.c_in * self.dtype.size();
        row_bytes.next_multiple_of(if row_bytes <= 32 { 32 } else { 64 })
    }

    /// Returns the number of taps whose rows share the 32 bytes of an MMA step in that kernel.
    pub(super) fn get_taps_per_group(&self) -> usize {
        32 / (self.c_in * self.dtype.size()).next_power_of_two().clamp(8, 32)
    }

    /// Returns the shared memory of that kernel.
    fn get_smem_weight_bytes(&self, block_n: usize) -> usize {
        self.tap_count.div_ceil(self.get_taps_per_group()) * block_n * self.smem_row_bytes()
    }
}

pub(in crate::ops) fn supports_wgmma(dtype: DType, gpu: &Architecture) -> bool {
    gpu.has_wgmma && dtype.size() <= 2
}

/// Whether `mma.sync` converts operands of `dtype` to f16.
fn converts_operands(dtype: DType, gpu: &Architecture) -> bool {
    dtype == DType::F8E4M3 && gpu.converts_fp8_operands
}

/// Whether the products of a layer of `dtype` are computed in TF32.
pub(in crate::ops) fn uses_tf32(launcher: &LaunchContext, dtype: DType) -> bool {
    dtype == DType::F32 && launcher.architecture().has_sm80_instructions && launcher.allows_tf32()
}

/// Returns an error that names the argument `name` if the GEMM kernels do not support its `dtype` on `gpu`.
pub(in crate::ops) fn check_gemm_dtype(name: &str, dtype: DType, gpu: &Architecture) -> Result<()> {
    let arch = gpu.compute_capability;
    require!(
        dtype != DType::BF16 || gpu.has_sm80_instructions,
        "{name}",
        "float16, float32 or float64, because sm_{arch} has no bfloat16 tensor cores",
        "{dtype}"
    );
    check_architecture(dtype, gpu)
}

/// Returns the candidate, up to `max_size`, that covers `channel_count` at the lowest cost in padding and tile count.
pub(in crate::ops) fn select_tile_size(channel_count: usize, candidates: &[usize], max_size: usize) -> usize {
    let candidates = candidates.iter().copied().filter(|&size| size <= max_size);
    candidates.min_by_key(|&size| channel_count.div_ceil(size) * (size + 48)).unwrap_or(max_size)
}

fn get_stage_bytes(block_m: usize, block_n: usize, stage_row_bytes: usize) -> usize {
    stage_row_bytes * (block_m + block_n)
}

/// The configuration of `conv/sm80_implicit_gemm.cuh`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(in crate::ops) struct Sm80Config {
    pub block_n: usize,
    warp_tile: [usize; 2],
    stage_row_bytes: usize,
    stage_count: usize,
    min_blocks_per_sm: usize,
    skips_row_groups: bool,
}

impl Sm80Config {
    pub fn select(shape: ProblemShape, gpu: &Architecture, has_many_rows: bool) -> Self {
        let ProblemShape { dtype, c_in, c_out, .. } = shape;
        // 3xTF32, FMA and f64 need two registers for each result, and converted operands need as many.
        let has_narrow_sums = dtype.size() <= 2 && !converts_operands(dtype, gpu) || shape.uses_tf32;
        let max_block_n = if has_narrow_sums { 128 } else { 64 };
        let block_n = match select_tile_size(c_out, &[32, 64, 96, 128], max_block_n) {
            // A block that is alone on its SM cannot hide its latencies, so twice as many are faster.
            128 if !has_many_rows => 64,
            block_n => block_n,
        };
        let warp_tile = if block_n == 128 { [64, 64] } else { [32, if has_narrow_sums { block_n } else { 32 }] };

        let budget = gpu.get_shared_budget(2) - 2 * block_n * dtype.size().max(4);
        let count_stages = |stage_row_bytes| budget / get_stage_bytes(CONV_TILE_ROWS, block_n, stage_row_bytes);
        // Without `cp.async`, registers hold the next stage, and those of a large tile suffice only for half rows.
        let fits_full_rows = if gpu.has_sm80_instructions { count_stages(STAGE_ROW_BYTES) >= 2 } else { block_n <= 64 };
        let has_half_rows = has_narrow_sums && c_in * dtype.size() <= STAGE_ROW_BYTES / 2;
        let (stage_row_bytes, max_stage_count) =
            if fits_full_rows && !has_half_rows { (STAGE_ROW_BYTES, 3) } else { (STAGE_ROW_BYTES / 2, 4) };
        let stage_count =
            if gpu.has_sm80_instructions { count_stages(stage_row_bytes).min(max_stage_count) } else { 1 };

        // Two blocks of 8 warps would spill if registers hold a stage, f64 accumulators or converted operands.
        let needs_more_registers =
            stage_count == 1 || dtype == DType::F64 && !gpu.is_tuned || converts_operands(dtype, gpu);
        let has_eight_warps = CONV_TILE_ROWS * block_n == 8 * warp_tile[0] * warp_tile[1];
        let min_blocks_per_sm = if needs_more_registers && has_eight_warps { 1 } else { 2 };
        Self { block_n, warp_tile, stage_row_bytes, stage_count, min_blocks_per_sm, skips_row_groups: false }
    }

    pub fn get_shared_bytes(&self) -> usize {
        self.stage_count * get_stage_bytes(CONV_TILE_ROWS, self.block_n, self.stage_row_bytes)
    }

    /// Adds the constants other than `BLOCK_N` and `SHARED_BYTES`.
    pub fn add_constants<P: KernelParams>(&self, spec: KernelSpec<P>) -> KernelSpec<P> {
        spec.with("WARP_M", self.warp_tile[0])
            .with("WARP_N", self.warp_tile[1])
            .with("STAGE_ROW_BYTES", self.stage_row_bytes)
            .with("NUM_STAGES", self.stage_count)
            .with("MIN_BLOCKS_PER_SM", self.min_blocks_per_sm)
            .with("SKIPS_ROW_GROUPS", self.skips_row_groups.into())
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum KernelVariant {
    SmemWeights { warp_count: usize, groups_per_batch: usize },
    Sm80(Sm80Config),
    Sm90 { block_m: usize, stage_count: usize, min_blocks_per_sm: usize },
}

/// How much of the GPU a layer's rows occupy.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub(super) enum RowRange {
    /// A block's latency determines the time: the halves of the narrowest tiles form about one wave, or each warp of
    /// the kernel for small layers has a few tiles.
    Small,
    Medium,
    /// The largest tiles form several waves.
    Large,
}

impl RowRange {
    pub const ALL: [Self; 3] = [Self::Small, Self::Medium, Self::Large];
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct ForwardConfig {
    /// `c_in` includes the padding that the kernel requires.
    pub shape: ProblemShape,
    pub block_n: usize,
    pub variant: KernelVariant,
}

impl ForwardConfig {
    /// Returns the configuration of the range that contains `row_count`.
    pub fn select_for_rows(shape: ProblemShape, gpu: &Architecture, sm_count: usize, row_count: usize) -> Self {
        let select_if_suitable = |range| {
            let config = Self::select(shape, gpu, range);
            let tile_count = row_count.div_ceil(config.get_block_m()) * shape.c_out.div_ceil(config.block_n);
            let wave_count = tile_count as f64 / sm_count as f64;
            let is_suitable = match (range, config.variant) {
                (RowRange::Small, KernelVariant::SmemWeights { warp_count, .. }) => {
                    row_count <= 4 * 16 * warp_count * sm_count
                }
                // The last rows of a plan are usually padding.
                (RowRange::Small, _) => wave_count <= 0.6,
                (_, KernelVariant::Sm90 { block_m, .. }) if block_m > CONV_TILE_ROWS => wave_count > 4.0,
                (_, KernelVariant::Sm90 { min_blocks_per_sm: 2, .. }) => wave_count > 2.4,
                _ => wave_count > 2.0,
            };
            is_suitable.then_some(config)
        };
        let config = [RowRange::Small, RowRange::Large].into_iter().find_map(select_if_suitable);
        config.unwrap_or_else(|| Self::select(shape, gpu, RowRange::Medium))
    }

    pub fn select(shape: ProblemShape, gpu: &Architecture, range: RowRange) -> Self {
        let is_latency_bound = range == RowRange::Small && gpu.is_tuned;
        // For rows of equal bytes, 8-bit layers need the registers of 16-bit ones.
        let (element_size, row_bytes) = (shape.dtype.size().max(2), shape.smem_row_bytes());
        let input_bytes = shape.c_in * shape.dtype.size();
        let padded_shape = ProblemShape { c_in: shape.align_channels(shape.c_in), ..shape };
        // The weight is padded for a remainder of 4 output channels, which only a larger product amortizes.
        let c_out_alignment = if shape.tap_count > 1 { 4 } else { WGMMA_WEIGHT_ALIGNMENT };
        let use_wgmma = gpu.has_wgmma
            && shape.dtype != DType::F64
            && input_bytes > 16
            && shape.c_out.is_multiple_of(c_out_alignment);
        let block_n = select_tile_size(shape.c_out, &[16, 32, 64], if element_size == 2 { 64 } else { 32 });
        let has_capacity = shape.get_smem_weight_bytes(block_n) + 1024 <= gpu.shared_bytes_per_block;
        let weights_fit = row_bytes <= 128 && shape.c_out <= block_n && has_capacity;
        let fills_tiles = input_bytes.is_multiple_of(32) && shape.c_out.is_multiple_of(32);
        let prefers_wgmma = input_bytes >= 64 && input_bytes * shape.c_out > 64 * 32
            || converts_operands(shape.dtype, gpu) && fills_tiles;
        if weights_fit && !(use_wgmma && prefers_wgmma) {
            // Small tiles leave registers for 32 warps, which hide more latency than longer batches would.
            // Some of the medium ones then spill, which 24 warps do not.
            let medium_warp_count = if gpu.is_tuned { 32 } else { 24 };
            let (warp_count, groups_per_batch) = match row_bytes * block_n * element_size {
                // A warp's time is that of its dependent loads, so it needs long batches.
                ..=4096 if is_latency_bound && element_size == 2 && input_bytes.is_multiple_of(4) => {
                    (16, if row_bytes == 32 && block_n <= 32 { 9 } else { 192 / row_bytes + 2 })
                }
                // Products without tensor cores need more registers.
                _ if element_size > 2 && !gpu.has_sm80_instructions => (16, 2),
                _ if converts_operands(shape.dtype, gpu) && !gpu.is_tuned => (8, 2),
                // So does the residual of 64 channels.
                _ if block_n == 64 && !gpu.is_tuned => (16, 2),
                // Rows that are not aligned to words take a register for each element.
                ..=1024 => (32, if input_bytes.is_multiple_of(4) { 4 } else { 3 }),
                1025..=2048 => (medium_warp_count, 3),
                2049..=4096 => (medium_warp_count, 2),
                _ if shape.dtype == DType::F32 && row_bytes * block_n > 2048 && !gpu.is_tuned => (12, 2),
                _ => (16, 2),
            };
            return Self { shape, block_n, variant: KernelVariant::SmemWeights { warp_count, groups_per_batch } };
        }
        if use_wgmma {
            return Self::select_sm90(padded_shape, gpu, range);
        }
        let config = Sm80Config { skips_row_groups: true, ..Sm80Config::select(shape, gpu, range == RowRange::Large) };
        let (block_n, variant) = (config.block_n, KernelVariant::Sm80(config));
        Self { shape: padded_shape, block_n, variant }
    }

    fn select_sm90(shape: ProblemShape, gpu: &Architecture, range: RowRange) -> Self {
        // f32 inputs pass through registers, which leaves fewer for the results. 3xTF32 has three for each.
        let max_block_n = match shape.dtype {
            _ if shape.splits_operands() => [32, 96, 96],
            DType::F32 => [64, 128, 128],
            // Two tiles would each gather the inputs of these few channels.
            _ if shape.c_out <= 224 => [64, 224, 224],
            _ => [64, 128, 256],
        }[range as usize];
        let block_n = select_tile_size(shape.c_out, &[32, 64, 96, 128, 160, 192, 224, 256], max_block_n);
        // Up to 96 columns leave registers for 256 rows on an SM. One block loads each weight once for all of them.
        // Two have finer tiles, and overlap one tile's epilogue with another's products, which matters with few taps.
        let (block_m, min_blocks_per_sm) = match (range, block_n) {
            _ if shape.splits_operands() => (CONV_TILE_ROWS, 1),
            (RowRange::Large, 96) if shape.tap_count > 8 => (2 * CONV_TILE_ROWS, 1),
            (RowRange::Large, ..=96) => (CONV_TILE_ROWS, 2),
            _ => (CONV_TILE_ROWS, 1),
        };
        let stage_count =
            (gpu.shared_bytes_per_block / min_blocks_per_sm - 3072) / shape.get_sm90_stage_bytes(block_m, block_n);
        Self { shape, block_n, variant: KernelVariant::Sm90 { block_m, stage_count, min_blocks_per_sm } }
    }

    /// Returns the slots per tile of an implicit GEMM.
    pub fn get_block_m(&self) -> usize {
        if let KernelVariant::Sm90 { block_m, .. } = self.variant { block_m } else { CONV_TILE_ROWS }
    }

    pub fn get_shared_bytes(&self) -> usize {
        match self.variant {
            KernelVariant::SmemWeights { .. } => self.shape.get_smem_weight_bytes(self.block_n),
            KernelVariant::Sm80(config) => config.get_shared_bytes(),
            KernelVariant::Sm90 { block_m, stage_count, .. } => {
                stage_count * self.shape.get_sm90_stage_bytes(block_m, self.block_n)
            }
        }
    }

    pub fn get_grid(&self, row_count: usize, resident_block_count: usize) -> [usize; 2] {
        let n_tile_count = self.shape.c_out.div_ceil(self.block_n);
        let get_persistent_count =
            |min_rows: usize| row_count.div_ceil(min_rows).min((resident_block_count / n_tile_count).max(1));
        match self.variant {
            KernelVariant::SmemWeights { .. } => [get_persistent_count(4 * 16), n_tile_count],
            KernelVariant::Sm80(_) => [row_count.div_ceil(CONV_TILE_ROWS) * n_tile_count, 1],
            KernelVariant::Sm90 { block_m, .. } => [get_persistent_count(block_m / 2) * n_tile_count, 1],
        }
    }
}

/// The configuration of `conv/weight_gradient_pairs.cu`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct WeightGradientConfig {
    /// Both channel counts include the padding that the kernel requires.
    pub shape: ProblemShape,
    pub block_m: usize,
    pub block_n: usize,
    pub block_k: usize,
    /// The output channels per warp, without `wgmma`.
    pub warp_m: usize,
    pub stage_count: usize,
    pub use_wgmma: bool,
}

impl WeightGradientConfig {
    pub fn select(shape: ProblemShape, gpu: &Architecture) -> Self {
        let shape =
            ProblemShape { c_in: shape.align_channels(shape.c_in), c_out: shape.align_channels(shape.c_out), ..shape };
        if supports_wgmma(shape.dtype, gpu) && shape.c_out > 64 && shape.c_in >= 64 {
            let block_n = select_tile_size(shape.c_in, &[64, 128, 192, 256], 256);
            let (block_k, stage_count) = if block_n > 128 { (64, 4) } else { (32, 6) };
            return Self { shape, block_m: 128, block_n, block_k, warp_m: 16, stage_count, use_wgmma: true };
        }
        let max_size = 256 / shape.dtype.size();
        // Without `cp.async`, copies pass through registers, which leaves too few for 128 by 128 channels.
        let max_block_m = if gpu.has_sm80_instructions { max_size } else { max_size.min(64) };
        let [block_m, block_n] = [(shape.c_out, max_block_m), (shape.c_in, max_size)]
            .map(|(channel_count, max_size)| select_tile_size(channel_count, &[16, 32, 64, 128], max_size));
        let make_config = |warp_m: usize, stage_count| {
            let config = Self { shape, block_m, block_n, block_k: 0, warp_m, stage_count, use_wgmma: false };
            Self { block_k: config.get_k_warp_count() * 32 / shape.dtype.size(), ..config }
        };

        // A smaller warp tile leaves fewer warps to split K, which reduces both the stages and the scratch.
        let budget = gpu.get_shared_budget(2);
        let uses_3xtf32 = shape.splits_operands() && !gpu.prefers_fma();
        let max_warp_m = match shape.dtype.size() {
            2 => block_m.min(64),
            // Its largest tile needs all 128 registers, and spills with some compilers.
            _ if uses_3xtf32 && block_m * block_n == 64 * 64 && !gpu.is_tuned => 16,
            _ => block_m.min(32),
        };
        let mut config = make_config(max_warp_m, if gpu.has_sm80_instructions { 3 } else { 2 });
        while config.get_shared_bytes() > budget {
            config = match config.warp_m > 16 && config.get_k_warp_count() > 1 {
                true => make_config(config.warp_m / 2, config.stage_count),
                false => make_config(config.warp_m, config.stage_count - 1),
            };
        }
        while config.block_k < 256 && 2 * config.get_pipeline_bytes() <= budget {
            config.block_k *= 2;
        }
        config
    }

    pub fn get_min_blocks_per_sm(&self) -> usize {
        if self.block_n > 128 { 1 } else { 2 }
    }

    /// Returns `WARPS_K` of `cuda/conv/sm80_weight_gradient_mma.cuh`.
    fn get_k_warp_count(&self) -> usize {
        8 / (self.block_m / self.warp_m * self.block_n.div_ceil(32))
    }

    fn get_pipeline_bytes(&self) -> usize {
        let element_size = self.shape.dtype.size();
        let padding = if self.use_wgmma { 0 } else { 16 * element_size.min(4) };
        self.stage_count * self.block_k * ((self.block_m + self.block_n) * element_size + padding)
    }

    pub fn get_shared_bytes(&self) -> usize {
        let tile_bytes = self.block_m * self.block_n * self.shape.dtype.accumulator().size();
        let k_warp_count = if self.use_wgmma { 1 } else { self.get_k_warp_count() };
        self.get_pipeline_bytes().max(if k_warp_count > 1 { k_warp_count * tile_bytes } else { 0 })
    }

    /// Returns the blocks of one split.
    pub fn get_tile_count(&self) -> usize {
        self.shape.c_out.div_ceil(self.block_m) * self.shape.c_in.div_ceil(self.block_n)
    }
}

/// The configuration of `conv/sm90_weight_gradient_table.cu`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct TableWeightGradientConfig {
    pub shape: ProblemShape,
    pub padded_c_in: usize,
    pub padded_c_out: usize,
    pub tap_split_count: usize,
}

impl TableWeightGradientConfig {
    /// Nine stages, as the kernel asserts.
    pub const SHARED_BYTES: usize = 9 * STAGE_ROW_BYTES * CONV_TILE_ROWS;

    /// Both channel counts of `shape` must be multiples of 16 bytes.
    pub fn select(shape: ProblemShape, gpu: &Architecture) -> Option<Self> {
        let (padded_c_in, padded_c_out) = (shape.c_in.next_power_of_two(), shape.c_out.next_power_of_two().max(16));
        let is_supported = supports_wgmma(shape.dtype, gpu)
            && padded_c_in.max(padded_c_out) <= 64
            && (9..=32).contains(&shape.tap_count);
        is_supported.then(|| {
            // A block has registers for the accumulators of 576 output channels by 64 input channels.
            let tap_split_count = shape.tap_count.div_ceil(64 / padded_c_in).div_ceil((576 / padded_c_out).min(18));
            Self { shape, padded_c_in, padded_c_out, tap_split_count }
        })
    }

    /// Whether the table is nearly full, or large enough that the avoided gathers outweigh the additional partials.
    pub fn is_profitable(&self, row_count: usize, pair_count: usize) -> bool {
        let ProblemShape { c_in, c_out, tap_count, .. } = self.shape;
        4 * pair_count >= 3 * tap_count * row_count
            || pair_count >= 4 * row_count && pair_count * (c_in + c_out) >= 40_000_000
    }

    /// Returns the grid, and the number of splits of the rows. A split has at most `TABLE_GRADIENT_MAX_TILES` tiles.
    pub fn get_grid(&self, row_count: usize, resident_block_count: usize) -> ([usize; 2], usize) {
        let tile_count = row_count.div_ceil(CONV_TILE_ROWS);
        let splits_per_wave = (resident_block_count / self.tap_split_count).max(1);
        let split_count =
            tile_count.div_ceil(2).min(tile_count.div_ceil(TABLE_GRADIENT_MAX_TILES).next_multiple_of(splits_per_wave));
        ([split_count * self.tap_split_count, 1], split_count)
    }
}

/// Returns `THREADS_PER_VECTOR` of `conv/split_k_reduce.cu` for a weight of `vector_count` 16-byte vectors in all its
/// taps. Small layers have few vectors and many partials.
pub(super) fn select_split_k_threads_per_vector(vector_count: usize) -> usize {
    (1 << 18) / vector_count.next_power_of_two().clamp(1 << 14, 1 << 18)
}

#[cfg(test)]
mod tests {
    use super::{
        super::{EpilogueDtypes, forward::EpilogueConfig, mlp},
        *,
    };
    use crate::{
        ops::Activation,
        runtime::{KernelKey, assert_configurations_fit},
    };

    /// Returns layers of `dtypes` that select every configuration that `gpu` supports.
    fn list_shapes(gpu: &Architecture, dtypes: &[DType]) -> Vec<ProblemShape> {
        const CHANNEL_COUNTS: [usize; 14] = [64, 32, 16, 128, 256, 96, 192, 160, 224, 8, 5, 4, 40, 100];
        let mut shapes = Vec::new();
        for &dtype in dtypes.iter().filter(|&&dtype| check_gemm_dtype("features", dtype, gpu).is_ok()) {
            for (tap_count, c_in) in [27, 8, 125].into_iter().flat_map(|taps| CHANNEL_COUNTS.map(|c_in| (taps, c_in))) {
                shapes.extend(CHANNEL_COUNTS.map(|c_out| ProblemShape {
                    dtype,
                    uses_tf32: false,
                    c_in,
                    c_out,
                    tap_count,
                }));
            }
        }
        let f32_shapes = shapes.iter().filter(|shape| shape.dtype == DType::F32 && gpu.has_sm80_instructions);
        let tf32_shapes = f32_shapes.map(|&shape| ProblemShape { uses_tf32: true, ..shape }).collect();
        [shapes, tf32_shapes].concat()
    }

    #[test]
    fn forward_configurations_fit_each_architecture() {
        assert_configurations_fit(12, |gpu| {
            let make_key = |shape: ProblemShape, range| {
                ForwardConfig::select(shape, gpu, range)
                    .make_spec(EpilogueConfig {
                        activation: Activation::Relu,
                        output_pitch: None,
                        dtypes: (shape.dtype.size() == 1)
                            .then_some(EpilogueDtypes { output: shape.dtype, residual: Some(shape.dtype) }),
                    })
                    .get_key()
                    .clone()
            };
            let shapes = list_shapes(gpu, &[DType::FLOATS, &[DType::I8, DType::F8E4M3]].concat());
            let keys = shapes.into_iter().flat_map(|shape| RowRange::ALL.map(|range| make_key(shape, range)));
            keys.chain(mlp::list_test_kernels(gpu)).collect()
        });
    }

    #[test]
    fn weight_gradient_configurations_fit_each_architecture() {
        assert_configurations_fit(12, |gpu| {
            let mut kernels: Vec<KernelKey> = Vec::new();
            for shape in list_shapes(gpu, DType::FLOATS) {
                let config = WeightGradientConfig::select(shape, gpu);
                kernels.push(config.make_spec().key);
                kernels.extend(TableWeightGradientConfig::select(config.shape, gpu).map(|table| table.make_spec().key));
            }
            kernels
        });
    }
}
