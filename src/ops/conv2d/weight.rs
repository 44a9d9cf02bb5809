//! A convolution's weight, packed once for a device.

use std::ops::Range;

use super::{cpu::CpuWeight, gpu::GpuWeight, phases::Phases};
use crate::{
    base::{DType, Device, Result, require},
    launch::Context,
    ops::{Precision, Window2d, check_channel_count, cpu::dispatch_accumulator, decode_on_cpu},
    tensor::{Tensor, TensorView, check::arg},
};

/// The maximum product of the kernel sizes.
pub(super) const MAX_TAPS: usize = 1 << 12;

/// Moves a packed host tensor to the device.
pub(super) type Upload<'a> = &'a mut dyn FnMut(Tensor) -> Result<Tensor>;

/// The checked description of a layer.
#[derive(Clone, Debug)]
pub(super) struct LayerShape {
    pub dtype: DType,
    pub window: Window2d,
    pub phases: Phases,
    /// The input channels of one group.
    pub group_c_in: usize,
    /// The output channels of each group.
    pub groups: Vec<Range<usize>>,
}

impl LayerShape {
    fn new(weight: TensorView, window: Window2d, group_widths: &[usize]) -> Result<Self> {
        Self::check_weight(weight, window)?;
        let [c_out, _, _, group_c_in] = weight.shape_array();
        Self::from_channels(weight.dtype(), window, [group_c_in, c_out], group_widths)
    }

    /// Checks the window, and the kernel axes of `weight`.
    pub fn check_weight(weight: TensorView, window: Window2d) -> Result<()> {
        window.validate()?;
        let [height, width] = window.kernel;
        require!(height * width <= MAX_TAPS, "kernel", "at most {MAX_TAPS} taps", "{:?}", window.kernel);
        arg("weight", weight).shape(&[None, Some(height), Some(width), None]).map(drop)
    }

    /// `window` must be valid.
    pub fn from_channels(
        dtype: DType,
        window: Window2d,
        [group_c_in, c_out]: [usize; 2],
        group_widths: &[usize],
    ) -> Result<Self> {
        check_channel_count("weight", c_out)?;
        let total_width = group_widths.iter().fold(0, |total: usize, &width| total.saturating_add(width));
        let is_partition = total_width == c_out && !group_widths.contains(&0);
        require!(is_partition, "group_widths", "positive widths whose sum is {c_out}", "{group_widths:?}");
        check_channel_count("weight", group_c_in.saturating_mul(group_widths.len()))?;
        let groups =
            group_widths.iter().scan(0, |end, width| Some(std::mem::replace(end, *end + width)..*end)).collect();
        Ok(Self { dtype, window, phases: Phases::new(&window), group_c_in, groups })
    }

    pub fn c_in(&self) -> usize {
        self.group_c_in * self.groups.len()
    }

    pub fn c_out(&self) -> usize {
        self.groups.last().map_or(0, |group| group.end)
    }

    pub fn tap_count(&self) -> usize {
        self.window.kernel[0] * self.window.kernel[1]
    }

    pub fn max_group_width(&self) -> usize {
        self.groups.iter().map(Range::len).max().unwrap_or(0)
    }

    /// Whether each output pixel reads only the input pixel with the same index.
    pub fn is_pointwise(&self) -> bool {
        self.window.is_pointwise()
    }

    pub fn is_depthwise(&self) -> bool {
        self.group_c_in == 1 && self.c_out() == self.groups.len()
    }
}

#[derive(Clone, Debug)]
pub(super) enum PackedWeight {
    Cpu(CpuWeight),
    Gpu(GpuWeight),
}

/// The weight of a dense 2D convolution with its window, packed for one device. Cloning shares the packed tensors.
#[derive(Clone, Debug)]
pub struct Conv2dWeight {
    pub(super) shape: LayerShape,
    pub(super) packed: PackedWeight,
}

impl Conv2dWeight {
    /// Packs an `[out, kernel height, kernel width, in / groups]` weight for the context's device. A transposed layer's
    /// weight has the same axes. `weight` may be on the host or on that device, and the call may synchronize.
    ///
    /// Group `g` reads the `g`-th equal slice of the input channels, and has `group_widths[g]` output channels. For a
    /// layer without groups, pass `&[out]`.
    pub fn pack<T>(context: Context, weight: TensorView<T>, window: Window2d, group_widths: &[usize]) -> Result<Self> {
        Self::validate(weight.erase(), window, group_widths)?;
        let downloaded = (weight.device() != Device::Cpu).then(|| weight.to_host(context)).transpose()?;
        let weight = downloaded.as_ref().map_or(weight.erase(), Tensor::erased);
        let is_gpu = matches!(context, Context::Gpu(_));
        let upload = |tensor: Tensor| if is_gpu { tensor.erased().copy_to(context) } else { Ok(tensor) };
        let mut weight = Self::new(weight, window, group_widths, is_gpu, upload)?;
        if let PackedWeight::Gpu(packed) = &mut weight.packed {
            packed.is_tracked = true;
        }
        Ok(weight)
    }

    /// Packs a host `weight` as [`Conv2dWeight::pack`] does, independently of the GPU's architecture. An 8-bit
    /// weight is for [`quantized_conv2d_into`](crate::ops::quantized_conv2d_into).
    ///
    /// Launches do not track the tensors that `upload` returns. So each upload must complete before the first launch,
    /// and the result must outlive the last.
    pub(crate) fn new(
        weight: TensorView,
        window: Window2d,
        group_widths: &[usize],
        is_gpu: bool,
        mut upload: impl FnMut(Tensor) -> Result<Tensor>,
    ) -> Result<Self> {
        arg("weight", weight).on(Device::Cpu)?;
        if Precision::from_dtype(weight.dtype()).is_none() {
            arg("weight", weight).dtype_in(DType::FLOATS)?;
        } else if !is_gpu {
            return Self::new(decode_on_cpu(weight)?.erased(), window, group_widths, is_gpu, upload);
        }
        let shape = LayerShape::new(weight, window, group_widths)?;
        let weight = crate::copy::make_contiguous_aligned(Context::CPU, weight)?;
        let weight = weight.view().reshape(&[shape.c_out(), shape.tap_count(), shape.group_c_in])?;
        let packed = match is_gpu {
            true => PackedWeight::Gpu(GpuWeight::new(weight, &shape, &mut upload)?),
            false => {
                PackedWeight::Cpu(dispatch_accumulator!(shape.dtype, CpuWeight::new(weight, &shape, &mut upload))?)
            }
        };
        Ok(Self { shape, packed })
    }

    /// Checks a weight's dtype and shape, the window and `group_widths` as [`Conv2dWeight::new`] does, without packing.
    pub(crate) fn validate(weight: TensorView, window: Window2d, group_widths: &[usize]) -> Result<()> {
        arg("weight", weight).dtype_in(DType::FLOATS)?;
        LayerShape::new(weight, window, group_widths).map(drop)
    }

    /// The layer's window.
    pub fn window(&self) -> Window2d {
        self.shape.window
    }

    /// The input and output channel counts.
    pub fn channels(&self) -> [usize; 2] {
        [self.shape.c_in(), self.shape.c_out()]
    }
}
