//! The sliding window of a dense 2D layer, and the limits on the size of its images.

use serde::{Deserialize, Serialize};

use crate::{
    base::{DType, Result, require},
    launch::Context,
    map::MAX_ROWS,
    tensor::{TensorView, check::arg},
};

/// The maximum height and width of an image. With the limits of a window, every coordinate fits in an `i32`.
const MAX_IMAGE_SIZE: usize = 1 << 30;
/// The maximum kernel size, stride, dilation and padding.
pub(super) const MAX_WINDOW_VALUE: usize = 1 << 16;
/// The maximum size of a dilated kernel.
const MAX_WINDOW_EXTENT: usize = 1 << 24;
/// The maximum stride of a transposed window.
const MAX_TRANSPOSED_STRIDE: usize = 64;

/// The sliding window of a dense 2D convolution or pooling, with PyTorch's semantics. Each array is `[height, width]`.
///
/// ```
/// use sparsevox::ops::Window2d;
/// let window = Window2d { stride: [2, 2], padding: [[1, 1]; 2], ..Window2d::new([3, 3]) };
/// assert_eq!(window.infer_output_shape([200, 176])?, [100, 88]);
/// # Ok::<(), sparsevox::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Window2d {
    /// The number of taps.
    pub kernel: [usize; 2],
    /// The step between windows.
    pub stride: [usize; 2],
    /// The step between taps.
    pub dilation: [usize; 2],
    /// The padding before and after each axis of the input. A transposed window removes it from the output.
    pub padding: [[usize; 2]; 2],
    /// Whether the window slides over the output, as in `ConvTranspose2d`.
    pub transposed: bool,
    /// Added to the output size of a transposed window. It must be less than the stride or the dilation.
    pub output_padding: [usize; 2],
}

impl Window2d {
    /// A window with a stride and a dilation of 1, and no padding.
    pub fn new(kernel: [usize; 2]) -> Self {
        Self {
            kernel,
            stride: [1; 2],
            dilation: [1; 2],
            padding: [[0; 2]; 2],
            transposed: false,
            output_padding: [0; 2],
        }
    }

    /// Returns an error if a field is out of range.
    pub fn validate(&self) -> Result<()> {
        let Self { kernel, stride, dilation, padding, transposed, output_padding } = *self;
        let max_stride = if transposed { MAX_TRANSPOSED_STRIDE } else { MAX_WINDOW_VALUE };
        for (name, values, max) in [
            ("kernel", kernel, MAX_WINDOW_VALUE),
            ("stride", stride, max_stride),
            ("dilation", dilation, MAX_WINDOW_VALUE),
        ] {
            require!(values.iter().all(|value| (1..=max).contains(value)), "{name}", "1 to {max}", "{values:?}");
        }
        let is_in_range = padding.as_flattened().iter().all(|&amount| amount <= MAX_WINDOW_VALUE);
        require!(is_in_range, "padding", "at most {MAX_WINDOW_VALUE}", "{padding:?}");
        let extents = [0, 1].map(|axis| self.get_extent(axis));
        let is_in_range = extents.iter().all(|&extent| extent <= MAX_WINDOW_EXTENT);
        require!(is_in_range, "dilation", "a dilated kernel of at most {MAX_WINDOW_EXTENT}", "{extents:?}");
        let max = [0, 1].map(|axis| if transposed { stride[axis].max(dilation[axis]) - 1 } else { 0 });
        let is_in_range = output_padding[0] <= max[0] && output_padding[1] <= max[1];
        require!(is_in_range, "output_padding", "at most {max:?}", "{output_padding:?}");
        Ok(())
    }

    /// Returns the output's height and width. Returns an error if the window is invalid or the output would be empty.
    pub fn infer_output_shape(&self, input_shape: [usize; 2]) -> Result<[usize; 2]> {
        self.infer_rounded_shape(input_shape, false)
    }

    /// With `ceil_mode`, a last partial window counts if it starts before the end of the input.
    pub(super) fn infer_rounded_shape(&self, input_shape: [usize; 2], ceil_mode: bool) -> Result<[usize; 2]> {
        self.validate()?;
        check_image_shape("input", input_shape)?;
        let shape = [0, 1].map(|axis| {
            let (size, stride, extent) = (input_shape[axis], self.stride[axis], self.get_extent(axis));
            let [before, after] = self.padding[axis];
            if self.transposed {
                return ((size - 1) * stride + extent + self.output_padding[axis]).saturating_sub(before + after);
            }
            let rounding = if ceil_mode { stride - 1 } else { 0 };
            let count = (size + before + after + rounding + stride).saturating_sub(extent) / stride;
            if ceil_mode { count.min((size + before).div_ceil(stride)) } else { count }
        });
        require!(!shape.contains(&0), "input", "a height and a width that fit {self:?}", "{input_shape:?}");
        check_image_shape("output", shape)
    }

    /// Whether each output pixel reads only the input pixel with the same index.
    pub(super) fn is_pointwise(&self) -> bool {
        [self.kernel, self.stride] == [[1; 2]; 2] && self.padding == [[0; 2]; 2] && self.output_padding == [0; 2]
    }

    /// Returns the size of the dilated kernel along `axis`.
    pub(super) fn get_extent(&self, axis: usize) -> usize {
        (self.kernel[axis] - 1) * self.dilation[axis] + 1
    }
}

pub(super) fn check_image_shape(name: &str, shape: [usize; 2]) -> Result<[usize; 2]> {
    let is_in_range = shape.iter().all(|size| (1..=MAX_IMAGE_SIZE).contains(size));
    require!(is_in_range, "{name}", "a height and a width of 1 to {MAX_IMAGE_SIZE}", "{shape:?}");
    check_pixel_count(name, 1, shape)?;
    Ok(shape)
}

pub(super) fn check_pixel_count(name: &str, batch_size: usize, [height, width]: [usize; 2]) -> Result<()> {
    let is_in_range = batch_size.saturating_mul(height * width) <= MAX_ROWS;
    require!(is_in_range, "{name}", "at most {MAX_ROWS} pixels", "{batch_size} by {height} by {width}");
    Ok(())
}

/// Checks a `[batch, height, width, channels]` tensor of floats, and returns the batch size, height and width of the
/// output. `infer_output_shape` must check both shapes with [`check_image_shape`].
pub(super) fn check_images(
    context: Context,
    input: TensorView,
    infer_output_shape: impl FnOnce([usize; 2]) -> Result<[usize; 2]>,
) -> Result<[usize; 3]> {
    arg("input", input).on(context.device())?.dtype_in(DType::FLOATS)?;
    check_image_shapes(input, infer_output_shape)
}

/// As [`check_images`], for any device and dtype.
pub(super) fn check_image_shapes(
    input: TensorView,
    infer_output_shape: impl FnOnce([usize; 2]) -> Result<[usize; 2]>,
) -> Result<[usize; 3]> {
    arg("input", input).shape(&[None; 4])?;
    let [batch_size, height, width, _] = input.shape_array();
    let output_shape = infer_output_shape([height, width])?;
    check_pixel_count("input", batch_size, [height, width])?;
    check_pixel_count("output", batch_size, output_shape)?;
    Ok([batch_size, output_shape[0], output_shape[1]])
}
