//! Launching the fused kernel of two linear layers.

use super::{
    EpilogueParams,
    heuristics::{STAGE_ROW_BYTES, supports_wgmma},
    make_weight_tma_descriptor,
};
use crate::{
    base::{DType, Result},
    launch::{DevicePtr, KernelSpec, LaunchContext, define_kernel},
    ops::{Activation, LinearLayer},
    runtime::{
        Architecture,
        driver::{TensorMapDataType, TensorMapDescriptor},
    },
    tensor::{Tensor, TensorView},
};

/// The channels of a K block, and of a chunk of the hidden features.
const CHUNK_SIZE: usize = 64;

define_kernel! {
    path = "conv/sm90_mlp.cu";
    test_constants = "DTYPE=2 C_IN=64 C_HIDDEN=128 C_OUT=64 BLOCK_N=64 HIDDEN_ACTIVATION=2 ACTIVATION=0 \
        NUM_CONSUMER_WARPGROUPS=2 NUM_INPUT_STAGES=2 NUM_WEIGHT_STAGES=4 SHARED_BYTES=98304";
    struct MlpParams {
        input_descriptor: TensorMapDescriptor,
        hidden_weight_descriptor: TensorMapDescriptor,
        weight_descriptor: TensorMapDescriptor,
        row_count: usize,
        hidden_scale: DevicePtr<f32>,
        hidden_shift: DevicePtr<f32>,
        hidden_slope: f64,
        scale: DevicePtr,
        shift: DevicePtr,
        residual: DevicePtr,
        epilogue: EpilogueParams,
        output: DevicePtr,
    }
    /// # Safety
    /// The first two descriptors must be from [`make_rows_descriptor`] for a tile and for a chunk, and the third from
    /// [`make_weight_tma_descriptor`] for `C_OUT`. Each vector must have its layer's channels in f32. `output`, and
    /// `residual` unless it is null, must be packed, with the kernel's dtype and `row_count` rows of `C_OUT` channels.
    unsafe fn launch_sm90_mlp;
}

/// The rows of one consumer warpgroup.
const TILE_ROWS: usize = 64;

/// The configuration of `conv/sm90_mlp.cu`.
pub(in crate::ops::conv) struct MlpConfig {
    dtype: DType,
    /// The input, hidden and output channels.
    channel_counts: [usize; 3],
    warpgroup_count: usize,
    input_stage_count: usize,
    weight_stage_count: usize,
    shared_bytes: usize,
}

impl MlpConfig {
    /// Whether a block has registers and shared memory for these input, hidden and output channels.
    pub fn supports_shape(dtype: DType, [c_in, c_hidden, c_out]: [usize; 3]) -> bool {
        let limits = [(c_in, 8, 256), (c_hidden, CHUNK_SIZE, 1024), (c_out, 32, 256)];
        dtype.size() == 2 && limits.iter().all(|&(count, multiple, max)| count.is_multiple_of(multiple) && count <= max)
    }

    pub fn select(dtype: DType, channel_counts: [usize; 3], gpu: &Architecture) -> Option<Self> {
        if !supports_wgmma(dtype, gpu) || !Self::supports_shape(dtype, channel_counts) {
            return None;
        }
        let [c_in, c_hidden, c_out] = channel_counts;
        let k_block_count = c_in.div_ceil(CHUNK_SIZE);
        // More consumers hide the latency of each other's steps. Each needs registers for its results.
        let warpgroup_count = if c_out <= 192 { 3 } else { 2 };
        let [input_bytes, weight_bytes] =
            [k_block_count * warpgroup_count * TILE_ROWS, k_block_count * CHUNK_SIZE + c_out]
                .map(|rows| rows * STAGE_ROW_BYTES);
        // The static shared memory has two f32 for each hidden and output channel, and is padded to 1,024 bytes.
        let budget = gpu.shared_bytes_per_block - 8 * (c_hidden + c_out) - 2048;
        let input_stage_count = if 2 * input_bytes + 3 * weight_bytes <= budget { 2 } else { 1 };
        let weight_stage_count = ((budget - input_stage_count * input_bytes) / weight_bytes).min(4);
        let shared_bytes = input_stage_count * input_bytes + weight_stage_count * weight_bytes;
        Some(Self { dtype, channel_counts, warpgroup_count, input_stage_count, weight_stage_count, shared_bytes })
    }

    fn make_spec(&self, [hidden_activation, activation]: [Activation; 2]) -> KernelSpec<MlpParams> {
        let [c_in, c_hidden, c_out] = self.channel_counts;
        KernelSpec::new()
            .with_dtype(self.dtype)
            .with("C_IN", c_in)
            .with("C_HIDDEN", c_hidden)
            .with("C_OUT", c_out)
            .with("BLOCK_N", c_out)
            .with("HIDDEN_ACTIVATION", hidden_activation.kernel_constant())
            .with("ACTIVATION", activation.kernel_constant())
            .with("NUM_CONSUMER_WARPGROUPS", self.warpgroup_count)
            .with("NUM_INPUT_STAGES", self.input_stage_count)
            .with("NUM_WEIGHT_STAGES", self.weight_stage_count)
            .with_shared_bytes(self.shared_bytes)
            .with_early_launch()
    }

    /// # Safety
    /// All tensors must be packed and aligned, on the launcher's device, with the configuration's dtype and channels.
    /// `features` must have a row, `residual` its rows, and the layers' vectors must be f32.
    pub unsafe fn launch(
        &self,
        launcher: &LaunchContext,
        features: TensorView,
        [hidden, last]: &[LinearLayer; 2],
        residual: Option<TensorView>,
    ) -> Result<Tensor> {
        let (row_count, c_out) = (features.shape()[0], self.channel_counts[2]);
        let output = launcher.allocate_uninit(self.dtype, &[row_count, c_out])?;
        let function = launcher.get_or_load_function(&self.make_spec([hidden.activation, last.activation]))?;
        let config = function.with_grid([row_count.div_ceil(TILE_ROWS).min(function.resident_block_count()), 1]);
        let input_descriptor = launcher.encode_descriptor(|| make_rows_descriptor(features, TILE_ROWS))?;
        let hidden_weight_descriptor =
            launcher.encode_descriptor(|| make_rows_descriptor(hidden.weight, CHUNK_SIZE))?;
        let weight_descriptor = launcher.encode_descriptor(|| make_weight_tma_descriptor(last.weight, c_out))?;
        let vectors = [None, None, None, Some(last.affine[0]), Some(last.affine[1])];
        // SAFETY: the descriptors are those of the kernel's constants, and `output` is allocated above. The caller
        // guarantees the other tensors.
        unsafe {
            launch_sm90_mlp(launcher, config, |tracker| {
                for described in [&features, &hidden.weight, &last.weight] {
                    let _: DevicePtr = tracker.track(described);
                }
                MlpParams {
                    input_descriptor,
                    hidden_weight_descriptor,
                    weight_descriptor,
                    row_count,
                    hidden_scale: tracker.track(&hidden.affine[0]),
                    hidden_shift: tracker.track(&hidden.affine[1]),
                    hidden_slope: hidden.activation.kernel_slope(),
                    scale: tracker.track(&last.affine[0]),
                    shift: tracker.track(&last.affine[1]),
                    residual: tracker.track(&residual),
                    epilogue: EpilogueParams::new(self.dtype, &vectors, residual.is_some(), 0.0, last.activation, None),
                    output: tracker.track(&output),
                }
            })
        }?;
        Ok(output)
    }
}

/// Returns the TMA descriptor of the packed 16-bit `rows`, whose box is a K block of `box_row_count` rows.
fn make_rows_descriptor(rows: TensorView, box_row_count: usize) -> Result<TensorMapDescriptor> {
    let [row_count, channel_count] = [rows.shape()[0], rows.layout().len() / rows.shape()[0]].map(|size| size as u64);
    let byte_strides = [1, row_count, row_count, row_count].map(|count| 2 * channel_count * count);
    let (sizes, box_sizes) = ([channel_count, row_count, 1, 1, 1], [CHUNK_SIZE as u32, box_row_count as u32, 1, 1, 1]);
    TensorMapDescriptor::encode(TensorMapDataType::U16, rows.as_ptr(), sizes, byte_strides, box_sizes, [1; 5])
}

/// Returns the kernels of shapes that select every configuration for `gpu`.
#[cfg(test)]
pub(super) fn list_test_kernels(gpu: &Architecture) -> impl Iterator<Item = crate::runtime::KernelKey> {
    let shapes = [256, 192, 128, 8].into_iter().flat_map(|c_in| (1..=8).map(move |count| [c_in, 1024, 32 * count]));
    let configs = shapes.filter_map(|shape| MlpConfig::select(DType::F16, shape, gpu));
    configs.map(|config| config.make_spec([Activation::Gelu, Activation::None]).key)
}
