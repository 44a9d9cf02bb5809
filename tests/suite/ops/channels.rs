//! Reductions and normalizations of groups of channels.

use fastrand::Rng;
use ndarray::{Array1, Array2, ArrayView1, Axis};
use sparsevox::{
    Context, DType, Result, Tensor,
    ops::{self, Activation, ChannelGroups, ChannelNorm, ChannelReduce},
};

use crate::support::{
    assertions::{assert_close, assert_error_contains},
    conv_reference::{ACTIVATIONS, apply_activation},
    expression_reference::{DTYPES, Value, download_values, make_random_matrix},
    matrix_layouts::{MatrixLayout, StridedMatrix},
    tensors::{download_bytes, make_random_values, to_device, to_f64},
};

trials! {
    cpu_and_gpu: normalizations_handle_special_values, results_do_not_depend_on_the_layout, empty_inputs_are_accepted,
        invalid_arguments_are_rejected;
    with_seeds: reductions_match_reference, normalizations_match_reference;
}

const NORMS: [ChannelNorm; 6] = {
    use ChannelNorm::*;
    [Layer, Rms, L2, L1, Softmax, LogSoftmax]
};

/// Returns groups, and the shape of a matrix that they partition.
fn choose_groups(rng: &mut Rng) -> (ChannelGroups, [usize; 2]) {
    let size = rng.choice([1, 2, 3, 4, 8, 10, 20, 33, 64, 96, 300, 2048, 2049, 4104]).unwrap();
    let groups = ChannelGroups { size, stride: rng.choice([1, 1, 1, 2, 11]).unwrap() };
    let channel_count = rng.choice([1, 1, 3]).unwrap() * size * groups.stride;
    (groups, [rng.usize(1..3 + 40_000 / channel_count), channel_count])
}

fn get_case_count(context: Context) -> usize {
    if matches!(context, Context::Cpu(_)) { 8 } else { 1 }
}

/// `extremum_sign` is -1 for a minimum and 1 for a maximum.
fn find_extremum(group: ArrayView1<Value>, extremum_sign: i8) -> usize {
    let is_better = |index: usize, best: usize| group[index].partial_cmp(&group[best]) == Some(extremum_sign.cmp(&0));
    let first_nan = group.iter().position(|value| value.to_f64().is_nan());
    first_nan
        .unwrap_or_else(|| (0..group.len()).fold(0, |best, index| if is_better(index, best) { index } else { best }))
}

/// Returns the result, and the sum of the magnitudes that were added.
fn reduce_group(reduction: ChannelReduce, group: ArrayView1<Value>) -> (Value, f64) {
    let divisor = if reduction == ChannelReduce::Mean { group.len() as f64 } else { 1.0 };
    let addends = group.mapv(|value| value.to_f64() / divisor);
    match (reduction, group[0]) {
        (ChannelReduce::Max, _) => (group[find_extremum(group, 1)], 0.0),
        (ChannelReduce::Min, _) => (group[find_extremum(group, -1)], 0.0),
        (ChannelReduce::Argmax, _) => (Value::Integer(find_extremum(group, 1) as i128), 0.0),
        (ChannelReduce::Argmin, _) => (Value::Integer(find_extremum(group, -1) as i128), 0.0),
        (_, Value::Integer(_)) => (Value::Integer(group.iter().map(|value| i128::from(value.to_i64())).sum()), 0.0),
        _ => (Value::Float(addends.sum()), addends.abs().sum()),
    }
}

fn reductions_match_reference(context: Context, rng: &mut Rng) -> Result<()> {
    use ChannelReduce::*;
    for reduction in [Sum, Mean, Max, Min, Argmax, Argmin].repeat(get_case_count(context)) {
        let dtypes: Vec<_> = DTYPES.into_iter().filter(|&dtype| reduction.infer_dtype(dtype).is_ok()).collect();
        let (dtype, (groups, shape)) = (rng.choice(dtypes).unwrap(), choose_groups(rng));
        let mut values = make_random_matrix(rng, dtype, shape);
        // Every other row has ties and no special value.
        for mut row in values.rows_mut().into_iter().step_by(2).filter(|_| dtype != DType::Bool) {
            row.mapv_inplace(|_| Value::Integer(rng.i128(-40..40)).cast_to(dtype));
        }
        let input = StridedMatrix::new(context, dtype, &values, MatrixLayout::choose_random(rng))?;
        let output = ops::reduce_channels(context, input.get_view()?, groups, reduction)?;
        assert_eq!(output.shape(), [shape[0], shape[1] / groups.size]);
        assert_eq!(output.dtype(), if matches!(reduction, Argmax | Argmin) { DType::I64 } else { dtype });

        let values = values.to_shape((values.len() / groups.size / groups.stride, groups.size, groups.stride)).unwrap();
        for (actual, group) in download_values(context, output.erased())?.into_iter().zip(values.lanes(Axis(1))) {
            let (expected, magnitude) = reduce_group(reduction, group);
            let error = magnitude * if dtype == DType::F64 { 1e-14 } else { 2e-6 };
            let [low, high] = [-error, error].map(|error| Value::Float(expected.to_f64() + error).cast_to(dtype));
            let is_close = actual.is_within(0.0, expected.cast_to(output.dtype()))
                || (error > 0.0 && low <= actual && actual <= high);
            assert!(is_close, "{reduction:?} of {dtype} in {groups:?} is {actual:?}, expected {expected:?}");
        }
    }
    Ok(())
}

fn normalize_group(norm: ChannelNorm, x: Array1<f64>, epsilon: f64) -> Array1<f64> {
    match norm {
        ChannelNorm::Layer => (&x - x.mean().unwrap()) / (x.var(0.0) + epsilon).sqrt(),
        ChannelNorm::Rms => &x / (x.pow2().mean().unwrap() + epsilon).sqrt(),
        ChannelNorm::L2 => &x / x.pow2().sum().sqrt().max(epsilon),
        ChannelNorm::L1 => &x / x.abs().sum().max(epsilon),
        ChannelNorm::Softmax => x.exp() / x.exp().sum(),
        ChannelNorm::LogSoftmax => &x - x.exp().sum().ln(),
    }
}

fn normalizations_match_reference(context: Context, rng: &mut Rng) -> Result<()> {
    for norm in NORMS.repeat(get_case_count(context)) {
        let (dtype, (groups, shape)) = (*rng.choice(DType::FLOATS).unwrap(), choose_groups(rng));
        let (values, epsilon) = (make_random_values(rng, dtype, shape) * 4.0, 0.25);
        let input = StridedMatrix::new(context, dtype, &values.mapv(Value::Float), MatrixLayout::choose_random(rng))?;
        let [scale, shift] = [(); 2].map(|()| make_random_values(rng, dtype.accumulator(), shape[1]));
        let vectors =
            [to_device(context, dtype.accumulator(), &scale)?, to_device(context, dtype.accumulator(), &shift)?];
        let affine = rng.bool().then(|| vectors.each_ref().map(Tensor::erased));
        let activation = if rng.bool() { Activation::None } else { rng.choice(ACTIVATIONS).unwrap() };
        let output = ops::normalize_channels(context, input.get_view()?, groups, norm, epsilon, affine, activation)?;

        let grouped_shape = (values.len() / groups.size / groups.stride, groups.size, groups.stride);
        let mut expected = values.into_shape_with_order(grouped_shape).unwrap();
        for mut group in expected.lanes_mut(Axis(1)) {
            normalize_group(norm, group.to_owned(), epsilon).assign_to(&mut group);
        }
        let expected = expected.into_shape_with_order(shape).unwrap();
        let expected = if affine.is_some() { expected * scale + shift } else { expected };
        let label = format!("{norm:?} of {dtype} in {groups:?} with {activation:?}");
        assert_close(context, &label, &output, &expected.mapv(|x| apply_activation(activation, x)), 1.0);
    }
    Ok(())
}

fn normalizations_handle_special_values(context: Context) -> Result<()> {
    let (nan, infinity) = (f64::NAN, f64::INFINITY);
    let cases = [
        (ChannelNorm::Softmax, [1e4, 1e4, -infinity], [0.5, 0.5, 0.0]),
        (ChannelNorm::Softmax, [-1e4, -1e4, -2e4], [0.5, 0.5, 0.0]),
        (ChannelNorm::Softmax, [-infinity; 3], [nan; 3]),
        (ChannelNorm::Softmax, [1.0, nan, 2.0], [nan; 3]),
        (ChannelNorm::LogSoftmax, [1e4, 0.0, -infinity], [0.0, -1e4, -infinity]),
        (ChannelNorm::L2, [0.0; 3], [0.0; 3]),
        (ChannelNorm::L1, [1.0, nan, 2.0], [nan; 3]),
        // The variance is far smaller than the rounding error of the mean square.
        (ChannelNorm::Layer, [1e6 - 1.0, 1e6, 1e6 + 1.0], [-(1.5f64.sqrt()), 0.0, 1.5f64.sqrt()]),
    ];
    for (norm, values, expected) in cases {
        let (input, groups) =
            (to_device(context, DType::F32, &ndarray::arr2(&[values]))?, ChannelGroups { size: 3, stride: 1 });
        let output = ops::normalize_channels(context, input.erased(), groups, norm, 1e-12, None, Activation::None)?;
        let actual = to_f64(context, &output)?;
        let is_close = actual.iter().zip(expected).all(|(&a, b)| Value::Float(a).is_within(1e-6, Value::Float(b)));
        assert!(is_close, "{norm:?} of {values:?} is {actual:?}, expected {expected:?}");
    }
    Ok(())
}

fn results_do_not_depend_on_the_layout(context: Context) -> Result<()> {
    let values: Array2<Value> = make_random_values(&mut Rng::with_seed(0), DType::F32, (50, 96)).mapv(Value::Float);
    let groups = ChannelGroups { size: 96, stride: 1 };
    let compute_bytes = |layout| {
        let input = StridedMatrix::new(context, DType::F32, &values, layout)?;
        let (input, norm) = (input.get_view()?, ChannelNorm::Layer);
        let sums = ops::reduce_channels(context, input, groups, ChannelReduce::Sum)?;
        let normalized = ops::normalize_channels(context, input, groups, norm, 1e-5, None, Activation::None)?;
        Result::<_>::Ok([download_bytes(context, sums.erased())?, download_bytes(context, normalized.erased())?])
    };
    let expected = compute_bytes(MatrixLayout::Contiguous)?;
    for layout in MatrixLayout::ALL {
        assert!(compute_bytes(layout)? == expected, "{layout:?}");
    }
    Ok(())
}

fn empty_inputs_are_accepted(context: Context) -> Result<()> {
    let groups = ChannelGroups { size: 2, stride: 1 };
    for shape in [[0, 4], [4, 0]] {
        let input = Tensor::zeros(&context, DType::F32, &shape)?;
        let indices = ops::reduce_channels(context, input.erased(), groups, ChannelReduce::Argmax)?;
        assert_eq!((indices.dtype(), indices.shape()), (DType::I64, &[shape[0], shape[1] / 2][..]));
        let output =
            ops::normalize_channels(context, input.erased(), groups, ChannelNorm::L2, 0.0, None, Activation::None)?;
        assert_eq!(output.shape(), shape);
    }
    Ok(())
}

fn invalid_arguments_are_rejected(context: Context) -> Result<()> {
    let (floats, integers) =
        (Tensor::zeros(&context, DType::F16, &[2, 6])?, Tensor::zeros(&context, DType::I32, &[2, 6])?);
    for (size, stride) in [(0, 1), (2, 0), (4, 1), (2, 2), (usize::MAX, 2)] {
        let result = ops::reduce_channels(context, floats.erased(), ChannelGroups { size, stride }, ChannelReduce::Sum);
        assert_error_contains(result, &["groups", "6 channels", &format!("size {size} and stride {stride}")]);
    }
    let groups = ChannelGroups { size: 3, stride: 2 };
    let result = ops::reduce_channels(context, integers.erased(), groups, ChannelReduce::Mean);
    assert_error_contains(result, &["Mean", "got int32"]);
    let normalize = |input: &Tensor, epsilon, dtype, channel_count| {
        let vector = Tensor::zeros(&context, dtype, &[channel_count])?;
        let affine = Some([vector.erased(); 2]);
        ops::normalize_channels(context, input.erased(), groups, ChannelNorm::Layer, epsilon, affine, Activation::None)
    };
    assert_error_contains(normalize(&integers, 1e-5, DType::F32, 6), &["input", "got int32"]);
    assert_error_contains(normalize(&floats, -1.0, DType::F32, 6), &["epsilon", "got -1"]);
    assert_error_contains(normalize(&floats, 1e-5, DType::F16, 6), &["scale", "float32, got float16"]);
    assert_error_contains(normalize(&floats, 1e-5, DType::F32, 3), &["scale", "[6], got [3]"]);
    normalize(&floats, 1e-5, DType::F32, 6).map(drop)
}
