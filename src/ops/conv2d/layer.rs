//! A layer whose weight stays on its device, and is packed again for each use.

use super::{
    Conv2dWeight,
    gpu::GpuWeight,
    weight::{LayerShape, PackedWeight},
};
use crate::{
    base::{DType, Result, require},
    launch::{Context, LaunchContext},
    ops::{Window2d, check_channel_count, convert_tensors, validate::check_operand_dtype},
    tensor::{TensorView, check::arg},
};

/// The settings of a dense 2D convolution with groups of equal size.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Conv2dLayer {
    /// The sliding window.
    pub window: Window2d,
    /// The number of groups.
    pub group_count: usize,
}

impl Conv2dLayer {
    /// Returns the channels of each group of the tensor `name`.
    pub(super) fn count_group_channels(&self, name: &str, channel_count: usize) -> Result<usize> {
        let group_count = self.group_count;
        let is_divisor = check_channel_count(name, channel_count)?.is_multiple_of(group_count);
        require!(is_divisor, "group_count", "a divisor of the {channel_count} channels of the {name}", "{group_count}");
        Ok(channel_count / group_count)
    }

    /// Checks `weight`, and views it as `[groups, out / groups, kernel height, kernel width, in / groups]`.
    pub(super) fn split_groups<'a>(&self, context: Context, weight: TensorView<'a>) -> Result<TensorView<'a>> {
        arg("weight", weight).on(context.device())?.dtype_in(DType::FLOATS)?;
        LayerShape::check_weight(weight, self.window)?;
        let [c_out, height, width, group_c_in] = weight.shape_array();
        weight.reshape(&[self.group_count, self.count_group_channels("weight", c_out)?, height, width, group_c_in])
    }
}

impl Conv2dWeight {
    /// Converts an `[out, kernel height, kernel width, in / groups]` weight to `dtype` and packs it, without
    /// synchronizing. It must be on the context's device, and may have any float dtype and any strides.
    #[doc(hidden)]
    pub fn pack_on_device(context: Context, weight: TensorView, layer: &Conv2dLayer, dtype: DType) -> Result<Self> {
        Self::pack_groups(context, layer.split_groups(context, weight)?, layer.window, dtype)
    }

    /// `weight` has the axes of [`Conv2dLayer::split_groups`], and the kernel of the valid `window`.
    pub(super) fn pack_groups(context: Context, weight: TensorView, window: Window2d, dtype: DType) -> Result<Self> {
        check_operand_dtype("conv2d", dtype, DType::FLOATS)?;
        let [group_count, group_width, height, width, group_c_in] = weight.shape_array();
        let c_out = check_channel_count("weight", group_count * group_width)?;
        let group_widths = vec![group_width; group_count];
        let Context::Gpu(gpu) = context else {
            let mut converted = context.allocate_uninit(dtype, weight.shape())?;
            convert_tensors(context, vec![(weight, converted.erased_mut()?)])?;
            return Self::pack(
                context,
                converted.erased().reshape(&[c_out, height, width, group_c_in])?,
                window,
                &group_widths,
            );
        };
        let shape = LayerShape::from_channels(dtype, window, [group_c_in, c_out], &group_widths)?;
        // SAFETY: `weight` is a float tensor on the GPU, and has the groups, the channels and the kernel of `shape`.
        let packed = unsafe { GpuWeight::pack_on_device(&LaunchContext::new(gpu)?, weight, &shape) }?;
        Ok(Self { shape, packed: PackedWeight::Gpu(packed) })
    }
}
