//! Dense 2D convolution with a weight on the device, and its gradients, against direct sums in f64.

use fastrand::Rng;
use ndarray::{Array4, Axis};
use sparsevox::{
    Context, DType, Result, Tensor,
    ops::{self, Conv2dLayer, Conv2dWeight, Window2d},
};

use super::conv2d::make_random_window;
use crate::support::{
    assertions::{assert_close, assert_error_contains},
    gpu::select_conv_dtype,
    gradients::upload_padded,
    tensors::{make_random_values, to_device, upload},
};

trials! {
    with_seeds: random_layers_match_the_reference;
    cpu_and_gpu: detector_layers_match_the_reference, linear_weight_gradient_excludes_padding, invalid_arguments_are_rejected;
}

/// A group has `c_in` and `c_out` channels. The weight has torch's layout and the accumulator dtype.
fn check_layer(
    context: Context,
    dtype: DType,
    window: Window2d,
    size: [usize; 2],
    [group_count, c_in, c_out]: [usize; 3],
) -> Result<()> {
    let (rng, dtype, layer) =
        (&mut Rng::with_seed(0), select_conv_dtype(context, dtype), Conv2dLayer { window, group_count });
    let (output_size, label) =
        (window.infer_output_shape(size)?, format!("{dtype} {layer:?} on {size:?}, {c_in} to {c_out}"));
    let x = make_random_values(rng, dtype, (2, size[0], size[1], group_count * c_in));
    let g = make_random_values(rng, dtype, (2, output_size[0], output_size[1], group_count * c_out));
    let w = make_random_values(rng, dtype, (group_count * c_out, window.kernel[0], window.kernel[1], c_in));
    let [mut y, mut dx, mut dw] = [&g, &x, &w].map(|values| Array4::zeros(values.dim()));
    let (positions, image) = if window.transposed { (size, output_size) } else { (output_size, size) };
    for (sample, row, column, tap_row, tap_column) in
        ndarray::indices((2, positions[0], positions[1], window.kernel[0], window.kernel[1]))
    {
        let (position, tap) = ([row, column], [tap_row, tap_column]);
        let pixel = [0, 1].map(|axis| {
            (position[axis] * window.stride[axis] + tap[axis] * window.dilation[axis])
                .wrapping_sub(window.padding[axis][0])
        });
        if pixel[0] >= image[0] || pixel[1] >= image[1] {
            continue;
        }
        let (from, to) = if window.transposed { (position, pixel) } else { (pixel, position) };
        for (channel, index) in ndarray::indices((group_count * c_out, c_in)) {
            let (source, target) =
                ([sample, from[0], from[1], channel / c_out * c_in + index], [sample, to[0], to[1], channel]);
            let element = [channel, tap_row, tap_column, index];
            y[target] += w[element] * x[source];
            dx[source] += w[element] * g[target];
            dw[element] += g[target] * x[source];
        }
    }

    let [input, gradient] = [&x, &g].map(|values| to_device(context, dtype, values).unwrap());
    let weight = to_device(context, dtype.accumulator(), &w.permuted_axes([0, 3, 1, 2]))?.permute(&[0, 2, 3, 1])?;
    let [input, gradient, weight] = [&input, &gradient, &weight].map(Tensor::erased);
    let packed = Conv2dWeight::pack_on_device(context, weight, &layer, dtype)?;
    assert_close(context, &label, &ops::conv2d(context, input, &packed, &Default::default())?, &y, 1.0);
    let actual = ops::conv2d_input_gradient(context, gradient, weight, &layer, size, Some(input))?;
    assert_close(context, &format!("input gradient of {label}"), &actual, &(dx + x), 1.0);
    let actual = ops::conv2d_weight_gradient(context, gradient, input, &layer, None, dtype.accumulator())?;
    assert_close(context, &format!("weight gradient of {label}"), &actual, &dw, 1.0);
    Ok(())
}

fn random_layers_match_the_reference(context: Context, rng: &mut Rng) -> Result<()> {
    let seed = rng.get_seed() as usize;
    let channels = [[1, 3, 5], [1, 16, 32], [6, 1, 1], [2, 8, 3], [3, 2, 4], [2, 16, 40]][seed / 2];
    let (window, size) = (make_random_window(rng), [rng.usize(2..8), rng.usize(2..8)]);
    check_layer(context, DType::FLOATS[seed % 4], window, size, channels)
}

fn detector_layers_match_the_reference(context: Context) -> Result<()> {
    let same = Window2d { padding: [[1; 2]; 2], ..Window2d::new([3, 3]) };
    for (window, channels) in [
        (same, [1, 64, 96]),
        (same, [1, 64, 3]),
        (Window2d { stride: [2, 2], ..same }, [1, 32, 32]),
        (Window2d { stride: [2, 2], transposed: true, ..Window2d::new([2, 2]) }, [1, 32, 32]),
        // The input gradient has more phases than one launch packs, and some have no tap.
        (Window2d { stride: [9, 8], ..same }, [1, 8, 8]),
        // The output padding exceeds the stride, and on one axis the padding.
        (Window2d { dilation: [3, 3], transposed: true, output_padding: [2, 1], ..same }, [1, 8, 8]),
    ] {
        check_layer(context, DType::F16, window, [10, 7], channels)?;
    }
    Ok(())
}

fn linear_weight_gradient_excludes_padding(context: Context) -> Result<()> {
    let (rng, layer) = (&mut Rng::with_seed(0), Conv2dLayer { window: Window2d::new([1, 1]), group_count: 1 });
    for row_count in [0, 1, 1100] {
        let [g, x] = [10, 16].map(|channel_count| make_random_values(rng, DType::F16, (row_count, channel_count)));
        let [gradient, input] = [&g, &x].map(|values| {
            upload_padded(context, DType::F16, values, 700)
                .unwrap()
                .reshape(&[1, 1, row_count + 700, values.ncols()])
                .unwrap()
        });
        let count = upload(context, &[row_count as i32], &[])?;
        let actual = ops::conv2d_weight_gradient(
            context,
            gradient.erased(),
            input.erased(),
            &layer,
            Some(count.erased()),
            DType::F32,
        )?;
        let expected = g.t().dot(&x).insert_axis(Axis(1)).insert_axis(Axis(1));
        assert_close(context, &format!("{row_count} rows"), &actual, &expected, 1.0);
    }
    Ok(())
}

fn invalid_arguments_are_rejected(context: Context) -> Result<()> {
    let (images, count) = (Tensor::zeros(&context, DType::F32, &[3, 3, 3, 3])?, upload(context, &[1], &[])?);
    let (images, window) = (images.erased(), Window2d { padding: [[1; 2]; 2], ..Window2d::new([3, 3]) });
    let [layer, grouped, ungrouped] = [1, 2, 0].map(|group_count| Conv2dLayer { window, group_count });
    for layer in [grouped, ungrouped] {
        assert_error_contains(
            Conv2dWeight::pack_on_device(context, images, &layer, DType::F32),
            &["group_count", "3 channels"],
        );
    }
    assert_error_contains(Conv2dWeight::pack_on_device(context, images, &layer, DType::I32), &["int32"]);
    assert_error_contains(
        ops::conv2d_input_gradient(context, images, images, &layer, [4, 3], None),
        &["gradient", "[_, 4, 3, 3]"],
    );
    let result = ops::conv2d_weight_gradient(context, images, images, &layer, Some(count.erased()), DType::F32);
    assert_error_contains(result, &["row_count", "pointwise"]);
    Ok(())
}
