//! Grouped and depthwise convolution, against direct sums over the pairs.

use fastrand::Rng;
use ndarray::{Array1, Array2, Array3, s};
use sparsevox::{
    BackwardMap, Context, DType, Device, KernelMap, Result, Tensor,
    ops::{self, Activation, Epilogue},
};

use crate::support::{
    assertions::{assert_close, assert_error_contains},
    conv_reference::{Layer, LayerKind},
    gpu::select_conv_dtype,
    sites::make_random_coords,
    tensors::{make_random_values, to_device, to_f64},
};

trials! {
    with_seeds: depthwise_layers_match_the_reference, grouped_layers_match_the_reference;
    cpu_and_gpu: large_depthwise_layers_match_the_reference, nan_stays_in_its_group,
        block_diagonal_gemm_isolates_non_finite_groups, invalid_group_counts_are_rejected;
}

/// Checks the output, with and without an epilogue, and both gradients. A group has `c_in` and `c_out` channels.
fn check_grouped_layer(
    context: Context,
    rng: &mut Rng,
    layer: &Layer,
    dtype: DType,
    [group_count, c_in, c_out]: [usize; 3],
) -> Result<()> {
    let dtype = select_conv_dtype(context, dtype);
    let ((input, output, map), width) = (layer.build(context)?, group_count * c_out);
    let label = format!("{:?} on {input:?}, {dtype}, {group_count} groups of {c_in} to {c_out}", layer.to_geometry()?);
    let (x, g) = (
        make_random_values(rng, dtype, (input.len(), group_count * c_in)),
        make_random_values(rng, dtype, (output.len(), width)),
    );
    let (w, bias) =
        (make_random_values(rng, dtype, (width, layer.tap_count(), c_in)), make_random_values(rng, dtype, width));
    let (mut y, mut dx, mut dw) = (Array2::zeros(g.dim()), Array2::zeros(x.dim()), Array3::zeros(w.dim()));
    for (tap, output_row, input_row) in layer.build_reference().list_pairs() {
        for out_channel in 0..width {
            for (index, channel) in (out_channel / c_out * c_in..).take(c_in).enumerate() {
                y[[output_row, out_channel]] += w[[out_channel, tap, index]] * x[[input_row, channel]];
                dx[[input_row, channel]] += w[[out_channel, tap, index]] * g[[output_row, out_channel]];
                dw[[out_channel, tap, index]] += g[[output_row, out_channel]] * x[[input_row, channel]];
            }
        }
    }

    let (features, gradient) = (to_device(context, dtype, &x)?, to_device(context, dtype, &g)?);
    let (weight, vector) = (to_device(context, dtype, &w)?, to_device(context, dtype.accumulator(), &bias)?);
    let (features, gradient, weight, vector) = (features.erased(), gradient.erased(), weight.erased(), vector.erased());
    let conv = |epilogue: Epilogue| ops::grouped_conv(context, features, weight, &map, group_count, &epilogue);
    assert_close(context, &label, &conv(Epilogue::default())?, &y, 1.0);
    let (vector, residual, activation) = (Some(vector), Some(gradient), Activation::LeakyRelu(0.5));
    let with_epilogue = conv(Epilogue { bias: vector, scale: vector, residual, activation, ..Epilogue::default() })?;
    let expected = ((y + &bias) * &bias + &g).mapv(|y: f64| y.max(0.5 * y));
    assert_close(context, &format!("epilogue of {label}"), &with_epilogue, &expected, 1.0);

    let backward = BackwardMap::new(context, &map)?;
    let result = ops::grouped_conv_input_gradient(context, gradient, weight, &backward, group_count)?;
    // The contribution of duplicate outputs to an input's gradient is rounded before it is accumulated.
    let rounding_count = if output.has_duplicates() { 3.0 } else { 1.0 };
    assert_close(context, &format!("input gradient of {label}"), &result, &dx, rounding_count);
    for result_dtype in [dtype, dtype.accumulator()] {
        let run =
            || ops::grouped_conv_weight_gradient(context, gradient, features, &backward, group_count, result_dtype);
        assert_close(context, &format!("{result_dtype} weight gradient of {label}"), &run()?, &dw, 1.0);
        assert!(to_f64(context, &run()?)? == to_f64(context, &run()?)?, "{label} changed between runs");
    }

    let (inverse, result_dtype) = (layer.to_geometry()?.inverse(), dtype.accumulator());
    let has_inverse = matches!(layer.kind, LayerKind::Strided | LayerKind::Inverse) && rng.bool();
    let inverse = has_inverse.then(|| KernelMap::new(context, &output, &input, &inverse)).transpose()?;
    if output.has_duplicates() && context.device() != Device::Cpu {
        assert_error_contains(BackwardMap::new_padded(context, &map, None), &["distinct sites"]);
        return Ok(());
    }
    let padded = BackwardMap::new_padded(context, &map, inverse.as_ref())?;
    let transposed = ops::transpose_weight(weight, group_count, map.is_symmetric())?;
    let result = ops::transposed_conv_input_gradient(context, gradient, transposed, &padded, Some(features))?;
    assert_close(context, &format!("accumulated input gradient of {label}"), &result, &(dx + x), rounding_count);
    let result = ops::grouped_conv_weight_gradient(context, gradient, features, &padded, group_count, result_dtype)?;
    assert_close(context, &format!("weight gradient of the padded map of {label}"), &result, &dw, 1.0);
    Ok(())
}

fn depthwise_layers_match_the_reference(context: Context, rng: &mut Rng) -> Result<()> {
    let (seed, layer) = (rng.get_seed() as usize, Layer::random(&mut rng.clone()));
    let channels = [2, 3, 64, 8, 18, 129, 16, 72, 5, 256, 32, 24][seed];
    check_grouped_layer(context, rng, &layer, DType::FLOATS[seed % 4], [channels, 1, 1])
}

fn grouped_layers_match_the_reference(context: Context, rng: &mut Rng) -> Result<()> {
    let (seed, layer) = (rng.get_seed() as usize, Layer::random(&mut rng.clone()));
    let channels = [[2, 3, 5], [32, 4, 4], [2, 64, 32], [5, 1, 2], [6, 2, 1], [3, 32, 32]][seed / 2];
    check_grouped_layer(context, rng, &layer, DType::FLOATS[seed % 4], channels)
}

/// Has enough rows for several iterations per warp, and enough taps for several chunks and for fewer channels per
/// block.
fn large_depthwise_layers_match_the_reference(context: Context) -> Result<()> {
    let (rng, row_count) = (&mut Rng::with_seed(0), if context.device() == Device::Cpu { 1500 } else { 26000 });
    for (kernel, row_count, dtype, channels) in
        [([3; 3], row_count, DType::F16, 64), ([1, 9, 9], row_count / 2, DType::BF16, 72)]
    {
        let shape = [10, 20, row_count / 200];
        let layer = Layer::cubic(
            LayerKind::Submanifold,
            [3, 1, 0],
            shape,
            make_random_coords(rng, 2, &shape, row_count, false),
        );
        check_grouped_layer(context, rng, &Layer { kernel: kernel.into(), ..layer }, dtype, [channels, 1, 1])?;
    }
    let make_small_layer = |kernel| Layer::cubic(LayerKind::Submanifold, [kernel, 1, 0], [6, 7, 8], Vec::new());
    let coords = make_random_coords(rng, 2, &[6, 7, 8], 200, true);
    for channels in [8, 64] {
        check_grouped_layer(
            context,
            rng,
            &Layer { coords: coords.clone(), ..make_small_layer(7) },
            DType::F16,
            [channels, 1, 1],
        )?;
    }
    check_grouped_layer(context, rng, &Layer { coords, ..make_small_layer(11) }, DType::F32, [12, 1, 1])
}

fn nan_stays_in_its_group(context: Context) -> Result<()> {
    let coords = vec![vec![0, 1, 1, 1], vec![0, 1, 1, 2], vec![1, 1, 1, 1]];
    let map = Layer::cubic(LayerKind::Submanifold, [3, 1, 0], [4; 3], coords).build(context)?.2;
    let features = to_device(context, DType::F32, &ndarray::array![[f64::NAN, 1.0], [2.0, 4.0], [8.0, 16.0]])?;
    for channels_per_group in [1, 2] {
        let weight = to_device(context, DType::F32, &Array3::ones((2 * channels_per_group, 27, 1)))?;
        let output = ops::grouped_conv(context, features.erased(), weight.erased(), &map, 2, &Epilogue::default())?;
        let expected = [f64::NAN, 5.0, f64::NAN, 5.0, 8.0, 16.0].map(|value| vec![value; channels_per_group]).concat();
        assert_eq!(format!("{:?}", to_f64(context, &output)?), format!("{expected:?}"));
    }
    Ok(())
}

/// 18 groups of 4 channels are merged into several block-diagonal GEMMs. One row has an infinity in the first group,
/// and another a NaN in the last.
fn block_diagonal_gemm_isolates_non_finite_groups(context: Context) -> Result<()> {
    let (rng, shape) = (&mut Rng::with_seed(1), [5, 6, 7]);
    let layer = Layer::cubic(LayerKind::Submanifold, [3, 1, 0], shape, make_random_coords(rng, 2, &shape, 100, false));
    let (map, row_count) = (layer.build(context)?.2, layer.coords.len());
    let backward = BackwardMap::new(context, &map)?;
    let (mut x, w) =
        (Array2::from_shape_simple_fn((row_count, 72), || f64::from(rng.i8(1..4))), Array3::ones((72, 27, 4)));
    (x[[3, 1]], x[[60, 70]]) = (f64::INFINITY, f64::NAN);
    let (mut y, mut dw) = (Array2::zeros(x.dim()), Array3::zeros(w.dim()));
    for ((tap, output_row, input_row), out_channel) in layer
        .build_reference()
        .list_pairs()
        .into_iter()
        .flat_map(|pair| (0..72).map(move |out_channel| (pair, out_channel)))
    {
        for index in 0..4 {
            y[[output_row, out_channel]] += x[[input_row, out_channel / 4 * 4 + index]];
            dw[[out_channel, tap, index]] += x[[output_row, out_channel]] * x[[input_row, out_channel / 4 * 4 + index]];
        }
    }
    let (features, weight) = (to_device(context, DType::F16, &x)?, to_device(context, DType::F16, &w)?);
    let (features, weight) = (features.erased(), weight.erased());
    let bias = to_device(context, DType::F32, &Array1::from_shape_fn(72, |channel| -(channel as f64)))?;
    let epilogue = Epilogue { bias: Some(bias.erased()), activation: Activation::Relu, ..Epilogue::default() };
    let with_epilogue =
        Array2::from_shape_fn(y.dim(), |index| f64::clamp(y[index] - index.1 as f64, 0.0, f64::INFINITY));
    let weight_gradient = ops::grouped_conv_weight_gradient(context, features, features, &backward, 18, DType::F32)?;
    for (result, expected) in [
        (ops::grouped_conv(context, features, weight, &map, 18, &epilogue)?, with_epilogue.into_dyn()),
        (ops::grouped_conv_input_gradient(context, features, weight, &backward, 18)?, y.into_dyn()),
        (weight_gradient.slice(0, 4..68)?, dw.slice_move(s![4..68, .., ..]).into_dyn()),
    ] {
        let values = to_f64(context, &result)?;
        let first_mismatch = values.iter().zip(&expected).position(|(a, b)| a != b && !(a.is_nan() && b.is_nan()));
        assert_eq!(first_mismatch, None, "{result}");
    }
    Ok(())
}

fn invalid_group_counts_are_rejected(context: Context) -> Result<()> {
    let map = Layer::cubic(LayerKind::Submanifold, [3, 1, 0], [4; 3], vec![vec![0; 4]]).build(context)?.2;
    let (backward, zeros) =
        (BackwardMap::new(context, &map)?, |shape: &[usize]| Tensor::zeros(&context, DType::F32, shape));
    let x = zeros(&[1, 6])?;
    let conv = |shape: &[usize], group_count| {
        ops::grouped_conv(context, x.erased(), zeros(shape)?.erased(), &map, group_count, &Epilogue::default())
    };
    assert_error_contains(conv(&[6, 27, 1], 0), &["groups", "6 channels", "got 0"]);
    assert_error_contains(conv(&[6, 27, 1], 4), &["groups", "6 channels", "got 4"]);
    assert_error_contains(conv(&[6, 27, 6], 2), &["weight", "[_, 3, 3, 3, 3]", "[6, 27, 6]"]);
    assert_error_contains(conv(&[5, 27, 3], 2), &["groups", "5 channels of the output", "got 2"]);
    let weight = zeros(&[6, 27, 1])?;
    assert_error_contains(
        ops::grouped_conv_input_gradient(context, x.erased(), weight.erased(), &backward, 4),
        &["groups"],
    );
    for (group_count, result, substrings) in
        [(4, DType::F32, ["groups", "got 4"]), (6, DType::F16, ["result", "float16"])]
    {
        assert_error_contains(
            ops::grouped_conv_weight_gradient(context, x.erased(), x.erased(), &backward, group_count, result),
            &substrings,
        );
    }
    assert_eq!(conv(&[6, 27, 1], 6)?.shape(), [1, 6]);
    Ok(())
}
