//! Quantization of features on the GPU.

use super::QuantizedFormat;
use crate::{
    base::{DType, Result, require},
    launch::{DevicePtr, KernelSpec, LaunchContext, define_kernel},
    runtime::{Architecture, constants::QUANTIZE_VECTOR_SIZE},
    tensor::{Tensor, TensorView},
};

define_kernel! {
    path = "quantize/quantize_features.cu";
    test_constants = "DTYPE=2 OUTPUT_DTYPE=9";
    struct QuantizeFeaturesParams {
        source: DevicePtr,
        element_count: usize,
        multiplier: f32,
        output: DevicePtr,
    }
    /// # Safety
    /// `source` and `output` must be packed and aligned, with `element_count` elements of the kernel's dtypes.
    unsafe fn launch_quantize_features;
}

/// Returns an error if `gpu` has no instructions for `dtype`, which is that of quantized values.
pub(in crate::ops) fn check_architecture(dtype: DType, gpu: &Architecture) -> Result<()> {
    let arch = gpu.compute_capability;
    require!(
        dtype != DType::F8E4M3 || gpu.has_fp8,
        "precision",
        "int8, because sm_{arch} has no fp8 tensor cores (sm_89 and later do)",
        "fp8"
    );
    Ok(())
}

/// `source` must be packed and aligned.
pub(super) fn quantize_features(
    launcher: &LaunchContext,
    source: TensorView,
    format: QuantizedFormat,
) -> Result<Tensor> {
    let (dtype, element_count) = (format.precision.dtype(), source.layout().len());
    check_architecture(dtype, launcher.architecture())?;
    let spec = KernelSpec::new().with_dtype(source.dtype()).with("OUTPUT_DTYPE", dtype as usize);
    let config = launcher.configure_1d(&spec, element_count.div_ceil(QUANTIZE_VECTOR_SIZE))?;
    let output = launcher.allocate_uninit(dtype, source.shape())?;
    // SAFETY: both tensors are packed and aligned, with `element_count` elements of the dtypes of `spec`.
    unsafe {
        launch_quantize_features(launcher, config, |tracker| QuantizeFeaturesParams {
            source: tracker.track(&source),
            element_count,
            multiplier: format.get_multiplier(),
            output: tracker.track(&output),
        })
    }?;
    Ok(output)
}
