//! 2D pooling, padding and resizing on the GPU.

use super::sampling::{Axis, Sampling, SamplingKind};
use crate::{
    base::{DType, Result},
    launch::{DevicePtr, FastDivmod, LaunchContext, define_kernel},
    ops::gpu::make_vectorized_spec,
    tensor::{Tensor, TensorView},
};

define_kernel! {
    path = "grid2d/resample.cu";
    test_constants = "DTYPE=2 VECTOR_SIZE=8 SAMPLING_KIND=2 COMBINATION=2 BLOCK_SIZE=256";
    struct ResampleParams {
        input: DevicePtr,
        y_axis: Axis,
        x_axis: Axis,
        fill_value: f64,
        vectors_per_pixel: FastDivmod,
        vector_count: usize,
        split_count: usize,
        output: DevicePtr,
    }
    /// # Safety
    /// The axes must be those of a [`Sampling`] with the kernel's kind. `input` and `output` must be packed images of
    /// their sizes and of one batch size, with `vectors_per_pixel` vectors per pixel. `output` must have `vector_count`
    /// vectors. `split_count` must be a power of two up to `BLOCK_SIZE`, and 1 unless the kind is adaptive.
    unsafe fn launch_resample;
}

define_kernel! {
    path = "grid2d/find_maxima.cu";
    test_constants = "DTYPE=2 VECTOR_SIZE=8 SAMPLING_KIND=0";
    struct FindMaximaParams {
        input: DevicePtr,
        y_axis: Axis,
        x_axis: Axis,
        vectors_per_pixel: FastDivmod,
        vector_count: usize,
        selected_pixels: DevicePtr<u32>,
    }
    /// # Safety
    /// As for [`launch_resample`], with `selected_pixels` as the output.
    unsafe fn launch_find_maxima;
}

define_kernel! {
    path = "grid2d/gradient.cu";
    test_constants = "DTYPE=2 VECTOR_SIZE=8 SAMPLING_KIND=7 COMBINATION=3";
    struct GradientParams {
        gradient: DevicePtr,
        selected_pixels: DevicePtr<u32>,
        y_axis: Axis,
        x_axis: Axis,
        vectors_per_pixel: FastDivmod,
        vector_count: usize,
        output: DevicePtr,
    }
    /// # Safety
    /// The axes must be those of a [`Sampling`] with the kernel's kind. `output` must be like its input, with
    /// `vector_count` vectors. `gradient`, and for a maximum `selected_pixels`, must have the shape of its output. All
    /// must be packed, with `vectors_per_pixel` vectors per pixel.
    unsafe fn launch_gradient;
}

const BLOCK_SIZE: usize = 256;
/// The minimum number of pixels that one thread of a split window reduces.
const MIN_PIXELS_PER_SPLIT: usize = 16;

/// Returns a matrix with a row for each output pixel. `input` must be contiguous and aligned.
pub(super) fn resample(launcher: &LaunchContext, input: TensorView, sampling: &Sampling) -> Result<Tensor> {
    let [batch_size, input_height, input_width, channel_count] = input.shape_array();
    let [height, width] = sampling.axes.map(|axis| axis.output_size as usize);
    let matrix = input.reshape(&[batch_size * input_height * input_width, channel_count])?;
    let (spec, vectors_per_pixel) = make_vectorized_spec(matrix);
    let spec = spec
        .with("SAMPLING_KIND", sampling.kind as usize)
        .with("COMBINATION", sampling.combination as usize)
        .with("BLOCK_SIZE", BLOCK_SIZE);
    let pixels_per_window = match sampling.kind {
        SamplingKind::Adaptive => input_height.div_ceil(height) * input_width.div_ceil(width),
        _ => 0,
    };
    let split_count = 1 << (pixels_per_window / MIN_PIXELS_PER_SPLIT).clamp(1, BLOCK_SIZE).ilog2();
    let output = launcher.allocate_uninit(input.dtype(), &[batch_size * height * width, channel_count])?;
    let vector_count = batch_size * height * width * vectors_per_pixel;
    // SAFETY: `sampling` has the sizes of the packed `input`, and `output` is allocated for it.
    unsafe {
        launch_resample(launcher, launcher.configure_1d(&spec, vector_count * split_count)?, |tracker| ResampleParams {
            input: tracker.track(&input),
            y_axis: sampling.axes[0],
            x_axis: sampling.axes[1],
            fill_value: sampling.fill_value,
            vectors_per_pixel: FastDivmod::new(vectors_per_pixel),
            vector_count,
            split_count,
            output: tracker.track(&output),
        })
    }?;
    Ok(output)
}

/// Returns the int32 input pixel that each element of a maximum selects.
fn find_maxima(launcher: &LaunchContext, input: TensorView, sampling: &Sampling) -> Result<Tensor> {
    let ([batch_size, input_height, input_width, channel_count], [y_axis, x_axis]) =
        (input.shape_array(), sampling.axes);
    let (spec, vectors_per_pixel) =
        make_vectorized_spec(input.reshape(&[batch_size * input_height * input_width, channel_count])?);
    let pixel_count = batch_size * y_axis.output_size as usize * x_axis.output_size as usize;
    let (selected_pixels, vector_count) =
        (launcher.allocate_uninit(DType::I32, &[pixel_count, channel_count])?, pixel_count * vectors_per_pixel);
    let config = launcher.configure_1d(&spec.with("SAMPLING_KIND", sampling.kind as usize), vector_count)?;
    // SAFETY: `sampling` has the sizes of the packed `input`, and `selected_pixels` is allocated for it.
    unsafe {
        launch_find_maxima(launcher, config, |tracker| FindMaximaParams {
            input: tracker.track(&input),
            y_axis,
            x_axis,
            vectors_per_pixel: FastDivmod::new(vectors_per_pixel),
            vector_count,
            selected_pixels: tracker.track(&selected_pixels),
        })
    }?;
    Ok(selected_pixels)
}

/// Returns a matrix with a row for each input pixel. The tensors must be contiguous and aligned, and a maximum requires
/// `input`.
pub(super) fn compute_gradient(
    launcher: &LaunchContext,
    gradient: TensorView,
    input: Option<TensorView>,
    sampling: &Sampling,
) -> Result<Tensor> {
    let ([batch_size, height, width, channel_count], [y_axis, x_axis]) = (gradient.shape_array(), sampling.axes);
    let selected_pixels = input.map(|input| find_maxima(launcher, input, sampling)).transpose()?;
    let (spec, vectors_per_pixel) =
        make_vectorized_spec(gradient.reshape(&[batch_size * height * width, channel_count])?);
    let spec = spec.with("SAMPLING_KIND", sampling.kind as usize).with("COMBINATION", sampling.combination as usize);
    let pixel_count = batch_size * y_axis.input_size as usize * x_axis.input_size as usize;
    let (output, vector_count) =
        (launcher.allocate_uninit(gradient.dtype(), &[pixel_count, channel_count])?, pixel_count * vectors_per_pixel);
    // SAFETY: `sampling` has the sizes of the packed `gradient`, and the other tensors are allocated for it.
    unsafe {
        launch_gradient(launcher, launcher.configure_1d(&spec, vector_count)?, |tracker| GradientParams {
            gradient: tracker.track(&gradient),
            selected_pixels: tracker.track(&selected_pixels),
            y_axis,
            x_axis,
            vectors_per_pixel: FastDivmod::new(vectors_per_pixel),
            vector_count,
            output: tracker.track(&output),
        })
    }?;
    Ok(output)
}
