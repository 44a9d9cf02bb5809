//! Dense 2D pooling, padding and resizing.

use fastrand::Rng;
use ndarray::{Array4, s};
use sparsevox::{
    Context, DType, Result, Tensor, TensorView,
    ops::{self, Interpolation, Padding2d, PaddingMode, Pool2d, Resize2d, Window2d},
};

use crate::support::{
    assertions::{assert_close, assert_error_contains},
    tensors::{make_random_values, to_device, to_f64, upload},
};

trials! {
    with_seeds: pooling_matches_the_reference, padding_matches_the_reference, resizing_matches_the_reference;
    cpu_and_gpu: global_pooling_matches_the_reference, maximum_propagates_nan, ceil_mode_follows_pytorch,
        scale_factors_override_the_size_ratio, empty_tensors_give_empty_outputs;
    cpu_only: invalid_settings_are_errors;
}

fn make_random_images(context: Context, rng: &mut Rng, [height, width]: [usize; 2]) -> Result<(Array4<f64>, Tensor)> {
    let (dtype, channel_count) = (*rng.choice(DType::FLOATS).unwrap(), rng.choice([3, 16]).unwrap());
    let values = make_random_values(rng, dtype, (2, height, width, channel_count));
    let tensor = to_device(context, dtype, &values)?;
    Ok((values, tensor))
}

/// Checks `compute_gradient` against the transpose of `reference`, an affine function of each channel of an image.
fn check_affine_gradient(
    context: Context,
    label: &str,
    input: &Tensor,
    reference: impl Fn(&Array4<f64>) -> Array4<f64>,
    compute_gradient: impl FnOnce(TensorView) -> Result<Tensor>,
) -> Result<()> {
    let [batch_size, height, width, channel_count] = input.shape().try_into().unwrap();
    // Channel `i` of the basis is 1 at pixel `i`, and its last channel is zero.
    let basis = Array4::from_shape_fn((1, height, width, height * width + 1), |(_, y, x, index)| {
        f64::from(index == y * width + x)
    });
    let responses = reference(&basis);
    let shape = (batch_size, responses.dim().1, responses.dim().2, channel_count);
    let gradient = make_random_values(&mut Rng::with_seed(0), input.dtype(), shape);
    let expected = Array4::from_shape_fn((batch_size, height, width, channel_count), |(sample, y, x, channel)| {
        let weights = &responses.slice(s![0, .., .., y * width + x]) - &responses.slice(s![0, .., .., -1]);
        (weights * gradient.slice(s![sample, .., .., channel])).sum()
    });
    let actual = compute_gradient(to_device(context, input.dtype(), &gradient)?.erased())?;
    assert_close(context, &format!("gradient of {label}"), &actual, &expected, 1.0);
    Ok(())
}

fn check_maximum_gradient(context: Context, values: &Array4<f64>, input: &Tensor, pool: &Pool2d) -> Result<()> {
    // The keys are distinct, and those of equal values descend in row-major order.
    let keys = Array4::from_shape_fn(values.dim(), |index @ (_, y, x, _)| {
        values[index] - (y * values.dim().2 + x) as f64 * 1e-14
    });
    let maxima = pool_images(&keys, *pool)?;
    let gradient = make_random_values(&mut Rng::with_seed(0), input.dtype(), maxima.dim());
    let expected = Array4::from_shape_fn(keys.dim(), |index @ (sample, _, _, channel)| {
        let image = s![sample, .., .., channel];
        (maxima.slice(image).mapv(|maximum| f64::from(maximum == keys[index])) * gradient.slice(image)).sum()
    });
    let actual =
        ops::pool2d_gradient(context, to_device(context, input.dtype(), &gradient)?.erased(), input.erased(), pool)?;
    assert_close(context, &format!("gradient of {pool:?}"), &actual, &expected, 1.0);
    Ok(())
}

fn pool_images(input: &Array4<f64>, pool: Pool2d) -> Result<Array4<f64>> {
    let (batch_size, height, width, channel_count) = input.dim();
    let (input_shape, shape) = ([height, width], pool.infer_output_shape([height, width])?);
    // An index in the padding is out of bounds.
    let list_indices = |axis: usize, index: usize| -> Vec<usize> {
        let size = input_shape[axis];
        let (Pool2d::Max { window, .. } | Pool2d::Average { window, .. }) = pool else {
            return (index * size / shape[axis]..((index + 1) * size).div_ceil(shape[axis])).collect();
        };
        let [before, after] = window.padding[axis];
        let padded = (0..window.kernel[axis]).map(|tap| index * window.stride[axis] + tap * window.dilation[axis]);
        padded.filter(|&index| index < before + size + after).map(|index| index.wrapping_sub(before)).collect()
    };
    Ok(Array4::from_shape_fn((batch_size, shape[0], shape[1], channel_count), |(sample, y, x, channel)| {
        let (rows, columns) = (list_indices(0, y), list_indices(1, x));
        let values = rows.iter().flat_map(|&y| columns.iter().filter_map(move |&x| input.get([sample, y, x, channel])));
        match pool {
            Pool2d::Max { .. } | Pool2d::AdaptiveMax { .. } => values.fold(f64::NEG_INFINITY, |max, x| x.max(max)),
            Pool2d::Average { count_include_pad: true, .. } => {
                values.sum::<f64>() / (rows.len() * columns.len()) as f64
            }
            _ => values.clone().sum::<f64>() / values.count() as f64,
        }
    }))
}

fn check_pools(context: Context, rng: &mut Rng, shape: [usize; 2], pools: &[Pool2d]) -> Result<()> {
    let (values, input) = make_random_images(context, rng, shape)?;
    for pool in pools {
        let output = ops::pool2d(context, input.erased(), pool)?;
        assert_close(context, &format!("{pool:?} of {input}"), &output, &pool_images(&values, *pool)?, 1.0);
        if let Pool2d::Max { .. } | Pool2d::AdaptiveMax { .. } = pool {
            check_maximum_gradient(context, &values, &input, pool)?;
        } else if shape[0] * shape[1] < 256 {
            let compute_gradient = |gradient: TensorView| ops::pool2d_gradient(context, gradient, input.erased(), pool);
            check_affine_gradient(
                context,
                &format!("{pool:?}"),
                &input,
                |values| pool_images(values, *pool).unwrap(),
                compute_gradient,
            )?;
        }
    }
    Ok(())
}

fn pooling_matches_the_reference(context: Context, rng: &mut Rng) -> Result<()> {
    let [kernel, stride, dilation, size] = [4, 3, 2, 9].map(|max| [rng.usize(1..=max), rng.usize(1..=max)]);
    let padding = kernel.map(|kernel| [rng.usize(..=kernel / 2), rng.usize(..=kernel / 2)]);
    let (window, ceil_mode) = (Window2d { stride, padding, ..Window2d::new(kernel) }, rng.bool());
    let pools = [
        Pool2d::Max { window: Window2d { dilation, ..window }, ceil_mode },
        Pool2d::Average { window, ceil_mode, count_include_pad: false },
        Pool2d::Average { window, ceil_mode, count_include_pad: true },
        Pool2d::AdaptiveMax { size },
        Pool2d::AdaptiveAverage { size },
    ];
    let shape = [rng.usize(7..16), rng.usize(7..16)];
    check_pools(context, rng, shape, &pools)
}

fn global_pooling_matches_the_reference(context: Context) -> Result<()> {
    let pools = [[1, 1], [3, 2]].map(|size| [Pool2d::AdaptiveMax { size }, Pool2d::AdaptiveAverage { size }]);
    check_pools(context, &mut Rng::with_seed(0), [71, 67], pools.as_flattened())
}

fn maximum_propagates_nan(context: Context) -> Result<()> {
    let input = upload(context, &[1.0f32, f32::NAN, 2.0, -3.0], &[1, 1, 4, 1])?;
    let output =
        ops::pool2d(context, input.erased(), &Pool2d::Max { window: Window2d::new([1, 2]), ceil_mode: false })?;
    assert_eq!(format!("{:?}", to_f64(context, &output)?), "[NaN, NaN, 2.0]");
    Ok(())
}

fn ceil_mode_follows_pytorch(context: Context) -> Result<()> {
    let input = upload(context, &[3.0f32, 6.0, 9.0, 12.0], &[1, 1, 4, 1])?;
    // The second case omits a window that would start in the padding.
    for (stride, expected) in [(2, &[3.0, 9.0, 6.0][..]), (5, &[3.0])] {
        let window = Window2d { stride: [1, stride], padding: [[0, 0], [1, 1]], ..Window2d::new([1, 3]) };
        let pool = Pool2d::Average { window, ceil_mode: true, count_include_pad: true };
        assert_eq!(to_f64(context, &ops::pool2d(context, input.erased(), &pool)?)?, expected);
    }
    Ok(())
}

fn padding_matches_the_reference(context: Context, rng: &mut Rng) -> Result<()> {
    let shape = [rng.usize(5..9), rng.usize(5..9)];
    let ((values, input), amounts) =
        (make_random_images(context, rng, shape)?, [(); 2].map(|()| [rng.i64(-2..5), rng.i64(-2..5)]));
    for mode in [PaddingMode::Constant(-1.5), PaddingMode::Reflect, PaddingMode::Replicate] {
        let get_source = |axis: usize, index: usize| {
            let (index, last) = (index as i64 - amounts[axis][0], shape[axis] as i64 - 1);
            (match mode {
                PaddingMode::Reflect if index < 0 => -index,
                PaddingMode::Reflect if index > last => 2 * last - index,
                PaddingMode::Replicate => index.clamp(0, last),
                _ => index,
            }) as usize
        };
        let [height, width] = [0, 1].map(|axis| (shape[axis] as i64 + amounts[axis][0] + amounts[axis][1]) as usize);
        let pad = |values: &Array4<f64>| {
            Array4::from_shape_fn((values.dim().0, height, width, values.dim().3), |(sample, y, x, channel)| {
                *values.get([sample, get_source(0, y), get_source(1, x), channel]).unwrap_or(&-1.5)
            })
        };
        let padding = Padding2d { amounts, mode };
        assert_close(
            context,
            &format!("{padding:?}"),
            &ops::pad2d(context, input.erased(), &padding)?,
            &pad(&values),
            1.0,
        );
        check_affine_gradient(context, &format!("{padding:?}"), &input, pad, |gradient| {
            ops::pad2d_gradient(context, gradient, shape, &padding)
        })?;
    }
    Ok(())
}

fn resizing_matches_the_reference(context: Context, rng: &mut Rng) -> Result<()> {
    // With these output sizes, the ratio of the sizes is exact in f32.
    let (shape, size) = ([rng.usize(1..9), rng.usize(1..9)], [1 << rng.usize(..5), 1 << rng.usize(..5)]);
    let (values, input) = make_random_images(context, rng, shape)?;
    let bilinear = [false, true].map(|align_corners| Interpolation::Bilinear { align_corners });
    for mode in [Interpolation::Nearest, Interpolation::NearestExact].into_iter().chain(bilinear) {
        let get_position = |axis: usize, index: usize| {
            let [index, from, to] = [index, shape[axis], size[axis]].map(|value| value as f64);
            match mode {
                Interpolation::Nearest => (index * from / to).floor(),
                Interpolation::NearestExact => ((index + 0.5) * from / to).floor(),
                Interpolation::Bilinear { align_corners: true } => index * (from - 1.0) / (to - 1.0).max(1.0),
                Interpolation::Bilinear { .. } => ((index + 0.5) * from / to - 0.5).clamp(0.0, from - 1.0),
            }
        };
        let get_weight =
            |axis, index, source: usize| (1.0 - (get_position(axis, index) - source as f64).abs()).max(0.0);
        let interpolate = |values: &Array4<f64>| {
            Array4::from_shape_fn((values.dim().0, size[0], size[1], values.dim().3), |(sample, y, x, channel)| {
                let image = values.slice(s![sample, .., .., channel]);
                image
                    .indexed_iter()
                    .map(|((row, column), value)| get_weight(0, y, row) * get_weight(1, x, column) * value)
                    .sum()
            })
        };
        let resize = Resize2d { size: Some(size), scale_factors: None, mode };
        let output = ops::resize2d(context, input.erased(), &resize)?;
        assert_close(context, &format!("{resize:?} of {input}"), &output, &interpolate(&values), 1.0);
        check_affine_gradient(context, &format!("{resize:?}"), &input, interpolate, |gradient| {
            ops::resize2d_gradient(context, gradient, shape, &resize)
        })?;
    }
    Ok(())
}

fn scale_factors_override_the_size_ratio(context: Context) -> Result<()> {
    let input = upload(context, &[0.0f32, 1.0, 2.0], &[1, 1, 3, 1])?;
    for (size, scale_factors, expected) in
        [(None, Some([1.0, 1.6]), [0.0, 0.0, 1.0, 1.0]), (Some([1, 4]), None, [0.0, 0.0, 1.0, 2.0])]
    {
        let resize = Resize2d { size, scale_factors, mode: Interpolation::Nearest };
        assert_eq!(to_f64(context, &ops::resize2d(context, input.erased(), &resize)?)?, expected);
    }
    // An exact doubling repeats each pixel.
    let resize = Resize2d { size: None, scale_factors: Some([1.0, 2.2]), mode: Interpolation::Nearest };
    assert_eq!(to_f64(context, &ops::resize2d(context, input.erased(), &resize)?)?, [0.0, 0.0, 1.0, 1.0, 2.0, 2.0]);
    Ok(())
}

fn empty_tensors_give_empty_outputs(context: Context) -> Result<()> {
    for (batch_size, channel_count) in [(0, 4), (2, 0)] {
        let input = Tensor::zeros(&context, DType::F16, &[batch_size, 4, 4, channel_count])?;
        let output = ops::pool2d(context, input.erased(), &Pool2d::AdaptiveMax { size: [2, 3] })?;
        assert_eq!(output.shape(), [batch_size, 2, 3, channel_count]);
    }
    Ok(())
}

fn invalid_settings_are_errors() -> Result<()> {
    let (window, ceil_mode) = (Window2d::new([3, 3]), false);
    let dilated = Window2d { dilation: [2, 1], ..window };
    for (name, pool) in [
        ("window", Pool2d::Max { window: Window2d { transposed: true, ..window }, ceil_mode }),
        ("padding", Pool2d::Max { window: Window2d { padding: [[0, 2], [0, 0]], ..window }, ceil_mode }),
        ("input", Pool2d::Max { window: Window2d::new([6, 1]), ceil_mode }),
        ("dilation", Pool2d::Average { window: dilated, ceil_mode, count_include_pad: true }),
        ("size", Pool2d::AdaptiveAverage { size: [0, 1] }),
        ("size", Pool2d::AdaptiveMax { size: [1 << 20, 1 << 20] }),
    ] {
        assert_error_contains(pool.infer_output_shape([5, 5]), &[&format!("{name}: expected")]);
    }
    for (name, amounts, mode) in [
        ("amounts", [5, 0], PaddingMode::Reflect),
        ("amounts", [i64::MAX, i64::MIN], PaddingMode::Replicate),
        ("output", [-3, -2], PaddingMode::Replicate),
        ("value", [1, 1], PaddingMode::Constant(f64::NAN)),
    ] {
        let padding = Padding2d { amounts: [[0, 0], amounts], mode };
        assert_error_contains(padding.infer_output_shape([5, 5]), &[&format!("{name}: expected")]);
    }
    for (name, scale_factors) in
        [("size", None), ("scale_factors", Some([f64::NAN, 1.0])), ("output", Some([0.1, 1.0]))]
    {
        let resize = Resize2d { size: None, scale_factors, mode: Interpolation::Nearest };
        assert_error_contains(resize.infer_output_shape([5, 5]), &[&format!("{name}: expected")]);
    }
    Ok(())
}
