//! The gradients of a dense 2D convolution.

use super::{Conv2dLayer, Conv2dWeight, conv2d, pairs::list_pairs, weight::MAX_TAPS};
use crate::{
    base::{DType, Result, require},
    copy::{CowTensor, make_contiguous_aligned},
    launch::Context,
    map::PairLists,
    ops::{
        Epilogue, Window2d, conv::run_weight_gradient, padding::check_counter,
        validate::check_storage_or_accumulator_dtype, window2d::check_images,
    },
    tensor::{
        Tensor, TensorView,
        check::{arg, optional},
    },
};

/// Returns the window that maps the output of `window` back to its input of `input_size`, and the size of the part of
/// that output which it reads.
fn make_adjoint_window(window: Window2d, input_size: [usize; 2]) -> Result<(Window2d, [usize; 2])> {
    let mut output_size = window.infer_output_shape(input_size)?;
    let mut adjoint = Window2d { transposed: !window.transposed, output_padding: [0; 2], ..window };
    for axis in 0..2 {
        let ([before, after], excess) = (window.padding[axis], window.output_padding[axis]);
        if !window.transposed {
            adjoint.output_padding[axis] =
                (input_size[axis] + before + after - window.get_extent(axis)) % window.stride[axis];
        } else if excess >= window.stride[axis] {
            // No tap reaches the output padding, which would add windows.
            adjoint.padding[axis][1] = after.saturating_sub(excess);
            output_size[axis] = output_size[axis].saturating_sub(excess.saturating_sub(after));
        }
    }
    adjoint.validate().map(|()| (adjoint, output_size))
}

/// Returns the gradient of [`conv2d`] with respect to its input of `input_size`, plus `addend`, from the `gradient` of
/// its result before the epilogue.
///
/// `weight` is as for [`Conv2dWeight::pack_on_device`]. The stride must be at most 64.
pub fn conv2d_input_gradient(
    context: Context,
    gradient: TensorView,
    weight: TensorView,
    layer: &Conv2dLayer,
    input_size: [usize; 2],
    addend: Option<TensorView>,
) -> Result<Tensor> {
    let groups = layer.split_groups(context, weight)?;
    let [height, width] = layer.window.infer_output_shape(input_size)?;
    arg("gradient", gradient).on(context.device())?.dtype_in(DType::FLOATS)?.shape(&[
        None,
        Some(height),
        Some(width),
        Some(weight.shape()[0]),
    ])?;
    let input_shape =
        [gradient.shape()[0], input_size[0], input_size[1], layer.group_count.saturating_mul(weight.shape()[3])];
    optional("addend", addend).like(gradient)?.shape(&input_shape)?;
    let (window, [height, width]) = make_adjoint_window(layer.window, input_size)?;
    let adjoint = Conv2dWeight::pack_groups(context, groups.permute(&[0, 4, 2, 3, 1])?, window, gradient.dtype())?;
    let gradient = gradient.slice(1, 0..height)?.slice(2, 0..width)?;
    conv2d(context, gradient, &adjoint, &Epilogue { residual: addend, ..Epilogue::default() })
}

/// Returns the `[out, kernel height, kernel width, in / groups]` gradient of [`conv2d`] with respect to its weight,
/// from the `gradient` of its result before the epilogue. `result_dtype` must be the operands' dtype or its
/// accumulator.
///
/// A pointwise layer may have a `row_count`: one int32 element, the number of pixels that precede the padding.
pub fn conv2d_weight_gradient(
    context: Context,
    gradient: TensorView,
    input: TensorView,
    layer: &Conv2dLayer,
    row_count: Option<TensorView>,
    result_dtype: DType,
) -> Result<Tensor> {
    let Conv2dLayer { window, group_count } = *layer;
    let [batch_size, height, width] = check_images(context, input, |shape| window.infer_output_shape(shape))?;
    arg("gradient", gradient).like(input)?.shape(&[Some(batch_size), Some(height), Some(width), None])?;
    let ([_, input_height, input_width, c_in], c_out) = (input.shape_array(), gradient.shape()[3]);
    let group_c_in = layer.count_group_channels("gradient", c_out).and(layer.count_group_channels("input", c_in))?;
    let [kernel_height, kernel_width] = window.kernel;
    require!(kernel_height * kernel_width <= MAX_TAPS, "kernel", "at most {MAX_TAPS} taps", "{:?}", window.kernel);
    check_storage_or_accumulator_dtype("result", result_dtype, input.dtype())?;
    check_counter(context, "row_count", row_count)?;
    require!(
        row_count.is_none() || window.is_pointwise(),
        "row_count",
        "none unless the layer is pointwise",
        "one for {window:?}"
    );

    let (rows, tap_offsets) =
        list_pairs(context, &window, batch_size, [[input_height, input_width], [height, width]], row_count)?;
    let pairs =
        PairLists { rows: &rows, tap_offsets: &tap_offsets, symmetric_table: None, is_padded: row_count.is_some() };
    let operands = [make_contiguous_aligned(context, gradient)?, make_contiguous_aligned(context, input)?];
    let [gradient, input] = operands.each_ref().map(CowTensor::view);
    let gradient = gradient.reshape(&[batch_size * height * width, c_out])?;
    let input = input.reshape(&[batch_size * input_height * input_width, c_in])?;
    run_weight_gradient(context, gradient, input, pairs, group_count, result_dtype)?.reshape(&[
        c_out,
        kernel_height,
        kernel_width,
        group_c_in,
    ])
}
