//! The weight of a Hopper kernel, which TMA loads.

use super::{
    heuristics::{ProblemShape, WGMMA_WEIGHT_ALIGNMENT},
    pad_to_shape,
};
use crate::{
    base::{DType, Result},
    copy::CowTensor,
    launch::{DevicePtr, KernelSpec, LaunchContext, define_kernel},
    runtime::driver::{TensorMapDataType, TensorMapDescriptor},
    tensor::TensorView,
};

define_kernel! {
    path = "conv/split_tf32_weight.cu";
    test_constants = "";
    struct SplitTf32WeightParams {
        weight: DevicePtr<u32>,
        element_count: usize,
        row_length: usize,
        parts: DevicePtr<u32>,
    }
    /// # Safety
    /// `weight` must have `element_count` elements, in rows of `row_length`, and `parts` must have twice as many.
    unsafe fn launch_split_tf32_weight;
}

/// Returns the packed `[out, taps, in]` `weight` as `conv/sm90_forward.cu` reads it for `shape`: with padded channels,
/// and for 3xTF32 with the low parts as further taps.
pub(super) fn prepare_sm90_weight<'a>(
    launcher: &LaunchContext,
    weight: TensorView<'a>,
    shape: ProblemShape,
) -> Result<CowTensor<'a>> {
    let (c_out, row_length) = (shape.c_out.next_multiple_of(WGMMA_WEIGHT_ALIGNMENT), shape.tap_count * shape.c_in);
    let padded = pad_to_shape(launcher, weight, &[c_out, shape.tap_count, shape.c_in])?;
    if !shape.splits_operands() {
        return Ok(padded);
    }
    let (weight, element_count) = (padded.view(), c_out * row_length);
    let parts = launcher.allocate_uninit(DType::F32, &[c_out, 2 * shape.tap_count, shape.c_in])?;
    let config = launcher.configure_1d(&KernelSpec::new(), element_count)?;
    // SAFETY: `weight` is packed, with `c_out` rows of `row_length` f32 values, and `parts` has twice as many.
    unsafe {
        launch_split_tf32_weight(launcher, config, |tracker| SplitTf32WeightParams {
            weight: tracker.track(&weight),
            element_count,
            row_length,
            parts: tracker.track(&parts),
        })
    }?;
    Ok(CowTensor::Copied(parts))
}

/// Returns the TMA descriptor of a packed `[out, taps, in]` weight with a multiple of 8 output channels, in pairs of
/// bytes or in TF32 values. A box is the tile of `cuda/conv/sm90_weight_tile.cuh`, with `block_n` channels.
pub(in crate::ops) fn make_weight_tma_descriptor(weight: TensorView, block_n: usize) -> Result<TensorMapDescriptor> {
    let [c_out, tap_count, c_in] = weight.shape_array().map(|size| size as u64);
    let (data_type, element_bytes) =
        if weight.dtype() == DType::F32 { (TensorMapDataType::Tf32, 4) } else { (TensorMapDataType::U16, 2) };
    let tap_bytes = c_in * weight.dtype().size() as u64;
    let channel_bytes = tap_count * tap_bytes;
    let sizes = [tap_bytes / element_bytes, 2, c_out / 8, 4, tap_count];
    let strides = [channel_bytes, 8 * channel_bytes, 2 * channel_bytes, tap_bytes];
    let box_sizes = [128 / element_bytes as u32, 2, block_n as u32 / 8, 4, 1];
    TensorMapDescriptor::encode(data_type, weight.as_ptr(), sizes, strides, box_sizes, [1; 5])
}
