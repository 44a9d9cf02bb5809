//! Pooling, padding and resizing of dense `[batch, height, width, channels]` tensors.

mod cpu;
mod gpu;
mod gradient;
mod sampling;
mod settings;

pub use gradient::{pad2d_gradient, pool2d_gradient, resize2d_gradient};
use sampling::Sampling;
pub use settings::{Interpolation, Padding2d, PaddingMode, Pool2d, Resize2d};

use super::{cpu::dispatch_accumulator, window2d::check_images};
use crate::{
    base::Result,
    copy::make_contiguous_aligned,
    launch::{Context, LaunchContext},
    tensor::{Tensor, TensorView},
};

/// `make_sampling` receives the checked input and output shapes.
fn resample(
    context: Context,
    input: TensorView,
    infer_output_shape: impl FnOnce([usize; 2]) -> Result<[usize; 2]>,
    make_sampling: impl FnOnce([[usize; 2]; 2]) -> Sampling,
) -> Result<Tensor> {
    let [batch_size, height, width] = check_images(context, input, infer_output_shape)?;
    let [_, input_height, input_width, channel_count] = input.shape_array();
    let sampling = make_sampling([[input_height, input_width], [height, width]]);
    let input = make_contiguous_aligned(context, input)?;
    let input = input.view();
    let output = match context {
        Context::Cpu(threads) => dispatch_accumulator!(input.dtype(), cpu::resample(threads, input, &sampling)),
        Context::Gpu(gpu) => gpu::resample(&LaunchContext::new(gpu)?, input, &sampling),
    };
    output?.reshape(&[batch_size, height, width, channel_count])
}

/// Pools a `[batch, height, width, channels]` tensor.
///
/// ```
/// use sparsevox::{Context, TensorView, ops::{self, Pool2d, Window2d}};
/// let input = TensorView::new(&[1.0f32, 5.0, 2.0, 4.0, 3.0, 0.0], &[1, 2, 3, 1])?;
/// let output = ops::pool2d(Context::CPU, input, &Pool2d::Max { window: Window2d::new([2, 1]), ceil_mode: false })?;
/// assert_eq!(output.as_slice::<f32>()?, [4.0, 5.0, 2.0]);
/// # Ok::<(), sparsevox::Error>(())
/// ```
pub fn pool2d<T>(context: Context, input: TensorView<T>, pool: &Pool2d) -> Result<Tensor> {
    resample(context, input.erase(), |shape| pool.infer_output_shape(shape), |shapes| Sampling::from_pool(pool, shapes))
}

/// Pads or crops the height and the width of a `[batch, height, width, channels]` tensor.
///
/// ```
/// use sparsevox::{Context, TensorView, ops::{self, Padding2d, PaddingMode}};
/// let input = TensorView::new(&[1.0f32, 2.0, 3.0], &[1, 1, 3, 1])?;
/// let padding = Padding2d { amounts: [[0, 0], [2, -1]], mode: PaddingMode::Reflect };
/// let output = ops::pad2d(Context::CPU, input, &padding)?;
/// assert_eq!(output.as_slice::<f32>()?, [3.0, 2.0, 1.0, 2.0]);
/// # Ok::<(), sparsevox::Error>(())
/// ```
pub fn pad2d<T>(context: Context, input: TensorView<T>, padding: &Padding2d) -> Result<Tensor> {
    let make_sampling = |shapes| Sampling::from_padding(padding, shapes);
    resample(context, input.erase(), |shape| padding.infer_output_shape(shape), make_sampling)
}

/// Resizes a `[batch, height, width, channels]` tensor, like PyTorch's `interpolate`.
///
/// ```
/// use sparsevox::{Context, TensorView, ops::{self, Interpolation, Resize2d}};
/// let input = TensorView::new(&[0.0f32, 4.0], &[1, 1, 2, 1])?;
/// let mode = Interpolation::Bilinear { align_corners: false };
/// let output = ops::resize2d(Context::CPU, input, &Resize2d { size: Some([1, 4]), scale_factors: None, mode })?;
/// assert_eq!(output.as_slice::<f32>()?, [0.0, 1.0, 3.0, 4.0]);
/// # Ok::<(), sparsevox::Error>(())
/// ```
pub fn resize2d<T>(context: Context, input: TensorView<T>, resize: &Resize2d) -> Result<Tensor> {
    let make_sampling = |shapes| Sampling::from_resize(resize, shapes);
    resample(context, input.erase(), |shape| resize.infer_output_shape(shape), make_sampling)
}
