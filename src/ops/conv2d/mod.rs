//! Convolution of dense `[batch, height, width, channels]` tensors.

mod cpu;
mod gpu;
mod gradient;
mod layer;
mod pairs;
mod phases;
pub(super) mod quantized;
mod weight;

pub use gradient::{conv2d_input_gradient, conv2d_weight_gradient};
pub use layer::Conv2dLayer;
pub use weight::Conv2dWeight;
use weight::{LayerShape, PackedWeight};

use super::{Activation, Epilogue, Requantization, cpu::dispatch_accumulator, window2d::check_image_shapes};
use crate::{
    base::{Error, Result},
    copy::{CowTensor, copy},
    launch::{Context, LaunchContext},
    tensor::{
        Tensor, TensorView, TensorViewMut,
        check::{arg, optional},
    },
};

/// A checked convolution with at least one output pixel. Each image has a [pixel pitch](get_pixel_pitch).
struct Problem<'a> {
    shape: &'a LayerShape,
    input: TensorView<'a>,
    /// Bias, mean, variance, scale and shift.
    vectors: [Option<TensorView<'a>>; 5],
    residual: Option<TensorView<'a>>,
    epsilon: f64,
    activation: Activation,
    /// Only the GPU's implicit GEMMs support it. Without it, the residual and the output have the input's dtype.
    requantization: Option<Requantization>,
}

fn make_device_error(context: Context) -> Error {
    Error::argument("weight", format!("one packed for {}", context.device()), "one for another device")
}

/// Returns the elements from one pixel to the next, if `images` is a channel slice of a contiguous tensor.
fn get_pixel_pitch(images: TensorView) -> Option<usize> {
    let [batch_size, height, width, channel_count] = images.shape_array();
    let pixel_count = batch_size * height * width;
    let matrix = images.reshape(&[pixel_count, channel_count]).ok()?;
    let strides = matrix.layout().strides();
    let pitch = if pixel_count > 1 { u32::try_from(strides[0]).ok()? as usize } else { channel_count };
    ((channel_count == 1 || strides[1] == 1) && pitch >= channel_count).then_some(pitch)
}

/// Returns `images` if it has a pixel pitch, and otherwise a contiguous copy.
fn make_pitched<'a>(context: Context, images: TensorView<'a>) -> Result<CowTensor<'a>> {
    match get_pixel_pitch(images) {
        Some(_) => Ok(CowTensor::Borrowed(images)),
        None => images.copy_to(context).map(CowTensor::Copied),
    }
}

/// Checks `input` against `weight`, and returns the shape of the output.
fn infer_output_shape(context: Context, input: TensorView, weight: &Conv2dWeight) -> Result<[usize; 4]> {
    let [batch_size, height, width] = check_image_shapes(input, |shape| weight.window().infer_output_shape(shape))?;
    let [c_in, c_out] = weight.channels();
    arg("input", input).on(context.device())?.dtype(weight.shape.dtype)?.shape(&[None, None, None, Some(c_in)])?;
    Ok([batch_size, height, width, c_out])
}

/// Convolves a `[batch, height, width, in]` tensor, and returns `[batch, output height, output width, out]`. It equals
/// PyTorch's `conv2d` or `conv_transpose2d` on channels-last tensors, followed by `epilogue`.
///
/// A NaN or an infinity affects only the outputs of its own group and windows.
///
/// ```
/// use sparsevox::{Context, TensorView, ops::{self, Conv2dWeight, Window2d}};
/// let cpu = Context::CPU;
/// let window = Window2d { padding: [[0, 0], [1, 1]], ..Window2d::new([1, 3]) };
/// let weight = Conv2dWeight::pack(cpu, TensorView::new(&[1.0f32, 2.0, 3.0], &[1, 1, 3, 1])?, window, &[1])?;
/// let input = TensorView::new(&[1.0f32, 10.0, 100.0], &[1, 1, 3, 1])?;
/// let output = ops::conv2d(cpu, input, &weight, &Default::default())?;
/// assert_eq!(output.as_slice::<f32>()?, [32.0, 321.0, 210.0]);
/// # Ok::<(), sparsevox::Error>(())
/// ```
pub fn conv2d<T>(context: Context, input: TensorView<T>, weight: &Conv2dWeight, epilogue: &Epilogue) -> Result<Tensor> {
    let mut output = context.allocate_uninit(input.dtype(), &infer_output_shape(context, input.erase(), weight)?)?;
    conv2d_into(context, input.erase(), weight, epilogue, output.erased_mut()?)?;
    Ok(output)
}

/// [`conv2d`] into `output`. The input, the residual and `output` need no copy if they are
/// channel slices of contiguous tensors, except that a GPU copies an input whose pixels are not 16-byte aligned.
pub fn conv2d_into(
    context: Context,
    input: TensorView,
    weight: &Conv2dWeight,
    epilogue: &Epilogue,
    output: TensorViewMut,
) -> Result<()> {
    let output_shape = infer_output_shape(context, input, weight)?;
    arg("output", output.view()).like(input)?.shape(&output_shape)?;
    optional("residual", epilogue.residual).like(input)?.shape(&output_shape)?;
    let vectors = epilogue.check_vectors(context, input, output_shape[3])?;
    if output.layout().is_empty() {
        return Ok(());
    }
    if get_pixel_pitch(output.view()).is_none() {
        return copy(context, conv2d(context, input, weight, epilogue)?.erased(), output);
    }
    let input = make_pitched(context, input)?;
    let residual = epilogue.residual.map(|residual| make_pitched(context, residual)).transpose()?;
    let problem = Problem {
        shape: &weight.shape,
        input: input.view(),
        vectors: vectors.each_ref().map(|vector| vector.as_ref().map(CowTensor::view)),
        residual: residual.as_ref().map(CowTensor::view),
        epsilon: epilogue.epsilon,
        activation: epilogue.activation,
        requantization: None,
    };
    match (context, &weight.packed) {
        (Context::Cpu(threads), PackedWeight::Cpu(packed)) => {
            dispatch_accumulator!(weight.shape.dtype, cpu::forward(threads, &problem, packed, output))
        }
        (Context::Gpu(gpu), PackedWeight::Gpu(packed)) if packed.device() == context.device() => {
            gpu::forward(&LaunchContext::new(gpu)?, &problem, packed, &output)
        }
        _ => Err(make_device_error(context)),
    }
}
