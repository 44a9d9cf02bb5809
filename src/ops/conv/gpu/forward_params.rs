//! The parameters that all forward kernels share.

use crate::{
    base::{DType, Result},
    launch::{ArgumentTracker, AsKernelArg, DevicePtr, KernelParams, KernelSpec, LaunchContext, define_parameters},
    ops::{Activation, Requantization, conv::Problem, quantize::check_architecture},
    runtime::Architecture,
    tensor::{Tensor, TensorView},
};

/// `EpilogueParams` in `cuda/conv/epilogue.cuh`.
#[repr(C)]
pub(in crate::ops) struct EpilogueParams {
    accumulator_dtype_mask: u32,
    is_identity: u32,
    epsilon: f64,
    slope: f64,
    residual_scale: f32,
    output_multiplier: f32,
}

impl EpilogueParams {
    pub fn new(
        dtype: DType,
        vectors: &[Option<TensorView>; 5],
        has_residual: bool,
        epsilon: f64,
        activation: Activation,
        requantization: Option<Requantization>,
    ) -> Self {
        let has_accumulator_dtype = |vector: &Option<TensorView>| vector.is_some_and(|vector| vector.dtype() != dtype);
        let accumulator_dtype_mask =
            vectors.iter().rev().fold(0, |mask, vector| 2 * mask + u32::from(has_accumulator_dtype(vector)));
        let has_operands = has_residual || vectors.iter().any(Option::is_some);
        let is_identity = (!has_operands && activation == Activation::None).into();
        let (residual_scale, output_multiplier) =
            requantization.map_or((1.0, 1.0), |factors| (factors.residual_scale, factors.output_multiplier));
        let slope = activation.kernel_slope();
        Self { accumulator_dtype_mask, is_identity, epsilon, slope, residual_scale, output_multiplier }
    }
}

/// The dtypes of the output and of the residual in a kernel that requantizes.
#[derive(Clone, Copy)]
pub(in crate::ops) struct EpilogueDtypes {
    pub output: DType,
    pub residual: Option<DType>,
}

impl EpilogueDtypes {
    pub fn new(requantization: Option<Requantization>, residual: Option<TensorView>) -> Option<Self> {
        Some(Self { output: requantization?.output_dtype, residual: residual.map(|residual| residual.dtype()) })
    }

    pub fn check(self, gpu: &Architecture) -> Result<()> {
        self.residual.into_iter().chain([self.output]).try_for_each(|dtype| check_architecture(dtype, gpu))
    }

    pub fn add_constants<P: KernelParams>(self, spec: KernelSpec<P>) -> KernelSpec<P> {
        spec.with("OUTPUT_DTYPE", self.output as usize)
            .with("RESIDUAL_DTYPE", self.residual.unwrap_or(self.output) as usize)
    }
}

/// Adds the constants of `specialize_epilogue` in `cuda/conv/epilogue.cuh`.
pub(in crate::ops) fn specialize_epilogue<P: KernelParams>(
    spec: KernelSpec<P>,
    has_residual: bool,
    activation: Activation,
) -> KernelSpec<P> {
    let fixed_slope = [0.0, 1.0].iter().position(|&slope| slope == activation.kernel_slope()).unwrap_or(2);
    spec.with("HAS_RESIDUAL", has_residual.into()).with("FIXED_SLOPE", fixed_slope)
}

define_parameters! {
    /// `FORWARD_PARAMETERS` in `cuda/conv/forward_parameters.cuh`.
    ///
    /// They are valid for a kernel that is compiled for the dtype, the channels and the taps of their [`Problem`],
    /// whose tensors are packed and checked, if `output` has the table's rows and the kernel's pitch. Table values need
    /// not be valid.
    pub(super) struct ForwardParams {
        features: DevicePtr,
        feature_row_count: usize,
        weight: DevicePtr,
        entries: DevicePtr<i32>,
        row_permutation: DevicePtr<i32>,
        tap_masks: DevicePtr<u32>,
        row_count: usize,
        bias: DevicePtr,
        mean: DevicePtr,
        variance: DevicePtr,
        scale: DevicePtr,
        shift: DevicePtr,
        residual: DevicePtr,
        epilogue: EpilogueParams,
        output: DevicePtr,
    }
}

impl ForwardParams {
    pub fn new<'a>(tracker: &mut ArgumentTracker<'a>, problem: &'a Problem, output: &'a impl AsKernelArg) -> Self {
        let Problem { features, weight, table, vectors: [bias, mean, variance, scale, shift], residual, .. } = problem;
        Self {
            features: tracker.track(features),
            feature_row_count: features.shape()[0],
            weight: tracker.track(weight),
            entries: tracker.track(&table.entries),
            row_permutation: tracker.track(&table.row_permutation),
            tap_masks: tracker.track(&table.tap_masks),
            row_count: table.row_count(),
            bias: tracker.track(bias),
            mean: tracker.track(mean),
            variance: tracker.track(variance),
            scale: tracker.track(scale),
            shift: tracker.track(shift),
            residual: tracker.track(residual),
            epilogue: EpilogueParams::new(
                features.dtype(),
                &problem.vectors,
                residual.is_some(),
                problem.epsilon,
                problem.activation,
                problem.requantization,
            ),
            output: tracker.track(output),
        }
    }
}

pub(super) fn allocate_output(launcher: &LaunchContext, problem: &Problem) -> Result<Tensor> {
    launcher.allocate_uninit(problem.get_output_dtype(), &problem.get_output_shape())
}
