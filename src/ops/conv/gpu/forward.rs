//! Launching the implicit GEMM kernels of the forward pass.

use super::{
    forward_params::{EpilogueDtypes, ForwardParams, allocate_output, specialize_epilogue},
    heuristics::{ForwardConfig, KernelVariant, ProblemShape, RowRange, check_gemm_dtype, uses_tf32},
    pad_channels,
    sm90_weight::{make_weight_tma_descriptor, prepare_sm90_weight},
};
use crate::{
    base::{Result, require},
    copy::get_common_alignment,
    launch::{DevicePtr, KernelParams, KernelSpec, LaunchConfig, LaunchContext, define_kernel},
    ops::{Activation, conv::Problem},
    runtime::{KernelKey, driver::TensorMapDescriptor},
    tensor::{Tensor, TensorView, TensorViewMut, check::arg},
};

define_kernel! {
    path = "conv/sm80_forward_smem_weights.cu";
    test_constants = "DTYPE=2 C_IN=16 C_OUT=16 NUM_TAPS=27 BLOCK_N=16 ACTIVATION=0 NUM_WARPS=32 TAPS_PER_GROUP=1 \
        GROUPS_PER_BATCH=4 SHARED_BYTES=13824";
    pub(super) struct SmemWeightsParams {
        ..forward: ForwardParams,
    }
    /// # Safety
    /// `forward` must be valid for the kernel's constants.
    unsafe fn launch_sm80_forward_smem_weights;
}

define_kernel! {
    path = "conv/sm80_forward.cu";
    test_constants = "DTYPE=2 C_IN=32 C_OUT=32 NUM_TAPS=27 BLOCK_N=32 ACTIVATION=0 WARP_M=32 WARP_N=32 NUM_STAGES=2 \
        STAGE_ROW_BYTES=128 SKIPS_ROW_GROUPS=1 MIN_BLOCKS_PER_SM=2 SHARED_BYTES=40960";
    pub(super) struct Sm80ForwardParams {
        ..forward: ForwardParams,
        schedule: DevicePtr<u32>,
    }
    /// # Safety
    /// `forward` must be valid for the kernel's constants, and `schedule` must be null or have an element for each
    /// tile.
    unsafe fn launch_sm80_forward;
}

define_kernel! {
    path = "conv/sm90_forward.cu";
    test_constants = "DTYPE=2 C_IN=64 C_OUT=64 NUM_TAPS=27 BLOCK_N=64 ACTIVATION=0 BLOCK_M=128 NUM_STAGES=4 \
        USES_TF32=0 TAPS_PER_STAGE=1 MIN_BLOCKS_PER_SM=2 SHARED_BYTES=98304";
    pub(super) struct Sm90ForwardParams {
        ..forward: ForwardParams,
        schedule: DevicePtr<u32>,
        weight_descriptor: TensorMapDescriptor,
    }
    /// # Safety
    /// `forward` must be valid for the kernel's constants, and `schedule` must be null or have one more element than
    /// tiles. `weight_descriptor` must be the result of [`make_weight_tma_descriptor`] for `BLOCK_N` and the weight,
    /// which must be from [`prepare_sm90_weight`], with all taps as one if `TAPS_PER_STAGE` exceeds 1.
    unsafe fn launch_sm90_forward;
}

/// The spec of any forward kernel.
pub(super) enum ForwardSpec {
    SmemWeights(KernelSpec<SmemWeightsParams>),
    Sm80(KernelSpec<Sm80ForwardParams>),
    Sm90(KernelSpec<Sm90ForwardParams>),
}

impl ForwardSpec {
    pub fn get_key(&self) -> &KernelKey {
        match self {
            Self::SmemWeights(spec) => &spec.key,
            Self::Sm80(spec) => &spec.key,
            Self::Sm90(spec) => &spec.key,
        }
    }
}

/// The properties of an epilogue that a kernel is compiled for.
#[derive(Clone, Copy)]
pub(super) struct EpilogueConfig {
    pub activation: Activation,
    /// With them, the kernel requantizes.
    pub dtypes: Option<EpilogueDtypes>,
    /// The elements between the rows of an output that is not packed.
    pub output_pitch: Option<usize>,
}

impl ForwardConfig {
    fn make_common_spec<P: KernelParams>(&self, epilogue: EpilogueConfig) -> KernelSpec<P> {
        let (mut spec, EpilogueConfig { activation, dtypes, output_pitch }) = (self.shape.make_spec(), epilogue);
        if let Some(dtypes) = dtypes {
            spec = specialize_epilogue(dtypes.add_constants(spec), dtypes.residual.is_some(), activation);
        }
        if let Some(output_pitch) = output_pitch {
            spec = spec.with("OUTPUT_PITCH", output_pitch);
        }
        spec.with("NUM_TAPS", self.shape.tap_count)
            .with("BLOCK_N", self.block_n)
            .with("ACTIVATION", activation.kernel_constant())
            .with_shared_bytes(self.get_shared_bytes())
    }

    pub(super) fn make_spec(&self, epilogue: EpilogueConfig) -> ForwardSpec {
        match self.variant {
            KernelVariant::SmemWeights { warp_count, groups_per_batch } => ForwardSpec::SmemWeights(
                self.make_common_spec(epilogue)
                    .with("NUM_WARPS", warp_count)
                    .with("TAPS_PER_GROUP", self.shape.get_taps_per_group())
                    .with("GROUPS_PER_BATCH", groups_per_batch)
                    .with_early_launch(),
            ),
            KernelVariant::Sm80(config) => ForwardSpec::Sm80(config.add_constants(self.make_common_spec(epilogue))),
            KernelVariant::Sm90 { block_m, stage_count, min_blocks_per_sm } => ForwardSpec::Sm90(
                self.make_common_spec(epilogue)
                    .with("BLOCK_M", block_m)
                    .with("TAPS_PER_STAGE", self.shape.get_taps_per_stage())
                    .with("NUM_STAGES", stage_count)
                    .with("MIN_BLOCKS_PER_SM", min_blocks_per_sm)
                    .with_early_launch(),
            ),
        }
    }

    fn configure_launch<P>(
        &self,
        launcher: &LaunchContext,
        spec: &KernelSpec<P>,
        row_count: usize,
    ) -> Result<LaunchConfig<P>> {
        let function = launcher.get_or_load_function(spec)?;
        Ok(function.with_grid(self.get_grid(row_count, function.resident_block_count())))
    }
}

/// Returns the elements between the rows of `output`, unless it is packed.
fn get_output_pitch(output: TensorView) -> Result<Option<usize>> {
    if output.is_contiguous_aligned() {
        return Ok(None);
    }
    let [pitch, channel_stride] = [0, 1].map(|axis| output.layout().strides()[axis]);
    let is_aligned = get_common_alignment([pitch.unsigned_abs() * output.dtype().size(), output.as_ptr().addr()]) == 16;
    let is_supported = is_aligned && channel_stride == 1 && u32::try_from(pitch).is_ok();
    require!(is_supported, "output", "rows of consecutive channels at multiples of 16 bytes", "{}", output.layout());
    Ok(Some(pitch.unsigned_abs()))
}

pub(in crate::ops::conv) fn forward(launcher: &LaunchContext, problem: &Problem) -> Result<Tensor> {
    let mut output = allocate_output(launcher, problem)?;
    forward_into(launcher, problem, output.erased_mut()?)?;
    Ok(output)
}

/// Writes the result to `output`, which may be a range of the channels of a wider matrix.
pub(in crate::ops::conv) fn forward_into(
    launcher: &LaunchContext,
    problem: &Problem,
    output: TensorViewMut,
) -> Result<()> {
    arg("output", output.view())
        .on(problem.features.device())?
        .dtype(problem.get_output_dtype())?
        .shape(&problem.get_output_shape())?;
    let output_pitch = get_output_pitch(output.view())?;
    let (dtype, [c_out, tap_count, c_in]) = (problem.features.dtype(), problem.weight.shape_array());
    let (shape, gpu, row_count) = (
        ProblemShape { dtype, uses_tf32: uses_tf32(launcher, dtype), c_in, c_out, tap_count },
        launcher.properties(),
        problem.table.row_count(),
    );
    let architecture = launcher.architecture();
    check_gemm_dtype("features", dtype, architecture)?;
    let dtypes = EpilogueDtypes::new(problem.requantization, problem.residual);
    dtypes.map_or(Ok(()), |dtypes| dtypes.check(architecture))?;
    let epilogue = EpilogueConfig { activation: problem.activation, dtypes, output_pitch };
    let config = ForwardConfig::select_for_rows(shape, architecture, gpu.processors, row_count);
    let spec = config.make_spec(epilogue);
    if !launcher.is_loaded(spec.get_key()) {
        // Load the layer's other kernels too, so that no later row count triggers a compilation.
        for range in RowRange::ALL {
            let other_config = ForwardConfig::select(shape, architecture, range);
            if other_config != config {
                launcher.get_or_load_raw_function(other_config.make_spec(epilogue).get_key())?;
            }
        }
    }

    let features = pad_channels(launcher, problem.features, config.shape.c_in)?;
    let weight = match spec {
        ForwardSpec::Sm90(_) => prepare_sm90_weight(launcher, problem.weight, config.shape)?,
        _ => pad_channels(launcher, problem.weight, config.shape.c_in)?,
    };
    let problem = Problem { features: features.view(), weight: weight.view(), ..*problem };
    let schedule = problem.table.get_tile_schedule(config.get_block_m());
    match spec {
        // SAFETY: `spec` has the dtype, the channels and the taps of the padded problem, and the dtype and
        // the pitch of `output`.
        ForwardSpec::SmemWeights(spec) => unsafe {
            launch_sm80_forward_smem_weights(
                launcher,
                config.configure_launch(launcher, &spec, row_count)?,
                |tracker| SmemWeightsParams { forward: ForwardParams::new(tracker, &problem, &output) },
            )
        },
        // SAFETY: `spec` has the dtype, the channels and the taps of the padded problem, and the dtype and
        // the pitch of `output`. `schedule` is that of its table.
        ForwardSpec::Sm80(spec) => unsafe {
            launch_sm80_forward(launcher, config.configure_launch(launcher, &spec, row_count)?, |tracker| {
                Sm80ForwardParams {
                    forward: ForwardParams::new(tracker, &problem, &output),
                    schedule: tracker.track(&schedule),
                }
            })
        },
        ForwardSpec::Sm90(spec) => {
            let [c_out, tap_count, c_in] = problem.weight.shape_array();
            let weight = match config.shape.get_taps_per_stage() {
                1 => problem.weight,
                _ => problem.weight.reshape(&[c_out, 1, tap_count * c_in])?,
            };
            let weight_descriptor =
                launcher.encode_descriptor(|| make_weight_tma_descriptor(weight, config.block_n))?;
            // SAFETY: `spec` has the dtype, the channels and the taps of the padded problem, and the dtype and
            // the pitch of `output`. `schedule` is that of its table, and the descriptor that of its weight.
            unsafe {
                launch_sm90_forward(launcher, config.configure_launch(launcher, &spec, row_count)?, |tracker| {
                    Sm90ForwardParams {
                        forward: ForwardParams::new(tracker, &problem, &output),
                        schedule: tracker.track(&schedule),
                        weight_descriptor,
                    }
                })
            }
        }
    }
}
