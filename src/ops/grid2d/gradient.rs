//! The gradients of pooling, padding and resizing. Each input pixel sums the output pixels that read it, in order.

use super::{
    Padding2d, Pool2d, Resize2d, cpu, gpu,
    sampling::{Combination, Sampling},
};
use crate::{
    base::{DType, Result},
    copy::make_contiguous_aligned,
    launch::{Context, LaunchContext},
    ops::{
        cpu::dispatch_accumulator,
        window2d::{check_images, check_pixel_count},
    },
    tensor::{Tensor, TensorView, check::arg},
};

/// A maximum requires `input`, which must be like `gradient` but for its height and width.
fn compute_gradient(
    context: Context,
    gradient: TensorView,
    input: Option<TensorView>,
    sampling: &Sampling,
) -> Result<Tensor> {
    let [(input_height, height), (input_width, width)] =
        sampling.axes.map(|axis| (axis.input_size as usize, axis.output_size as usize));
    arg("gradient", gradient).on(context.device())?.dtype_in(DType::FLOATS)?.shape(&[
        None,
        Some(height),
        Some(width),
        None,
    ])?;
    let [batch_size, _, _, channel_count] = gradient.shape_array();
    check_pixel_count("gradient", batch_size, [height, width])?;
    check_pixel_count("input", batch_size, [input_height, input_width])?;
    let input = input.filter(|_| sampling.combination == Combination::Max);
    let (gradient, input) = (
        make_contiguous_aligned(context, gradient)?,
        input.map(|input| make_contiguous_aligned(context, input)).transpose()?,
    );
    let (gradient, input) = (gradient.view(), input.as_ref().map(|input| input.view()));
    let result = match context {
        Context::Cpu(threads) => {
            dispatch_accumulator!(gradient.dtype(), cpu::compute_gradient(threads, gradient, input, sampling))
        }
        Context::Gpu(gpu) => gpu::compute_gradient(&LaunchContext::new(gpu)?, gradient, input, sampling),
    };
    result?.reshape(&[batch_size, input_height, input_width, channel_count])
}

/// Returns the gradient of [`pool2d`](super::pool2d) with respect to its `input`, from the `gradient` of its result. Of
/// pixels that tie for a maximum, the first in row-major order receives the gradient.
pub fn pool2d_gradient(context: Context, gradient: TensorView, input: TensorView, pool: &Pool2d) -> Result<Tensor> {
    let [batch_size, height, width] = check_images(context, input, |shape| pool.infer_output_shape(shape))?;
    let [_, input_height, input_width, channel_count] = input.shape_array();
    arg("gradient", gradient).like(input)?.shape(&[batch_size, height, width, channel_count])?;
    compute_gradient(
        context,
        gradient,
        Some(input),
        &Sampling::from_pool(pool, [[input_height, input_width], [height, width]]),
    )
}

/// Returns the gradient of [`pad2d`](super::pad2d) with respect to its input, whose height and width are `input_size`.
pub fn pad2d_gradient(
    context: Context,
    gradient: TensorView,
    input_size: [usize; 2],
    padding: &Padding2d,
) -> Result<Tensor> {
    let shapes = [input_size, padding.infer_output_shape(input_size)?];
    compute_gradient(context, gradient, None, &Sampling::from_padding(padding, shapes))
}

/// Returns the gradient of [`resize2d`](super::resize2d) with respect to its input, whose height and width are
/// `input_size`.
pub fn resize2d_gradient(
    context: Context,
    gradient: TensorView,
    input_size: [usize; 2],
    resize: &Resize2d,
) -> Result<Tensor> {
    let shapes = [input_size, resize.infer_output_shape(input_size)?];
    compute_gradient(context, gradient, None, &Sampling::from_resize(resize, shapes))
}
