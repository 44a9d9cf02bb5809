//! Interpolation and per-sample normalization, with their gradients, in every float dtype.

use fastrand::Rng;
use ndarray::{Array2, s};
use sparsevox::{
    Context, DType, Result,
    ops::{self, SampleNorm},
};

use crate::support::{
    assertions::assert_error_contains,
    tensors::{to_device, to_f64, upload},
};

trials! {
    cpu_and_gpu: interpolation_matches_a_matrix_product, sample_norm_matches_the_reference, invalid_input_is_rejected;
}

const ROW_COUNT: usize = 40;
const CHANNEL_COUNT: usize = 6;

/// Returns multiples of 1/16, which every float dtype represents.
fn make_matrix(rng: &mut Rng, shape: [usize; 2]) -> Array2<f64> {
    Array2::from_shape_simple_fn(shape, || f64::from(rng.i32(-32..32)) / 16.0)
}

/// Allows one rounding to a 16-bit `dtype`, and otherwise the error of the reference's finite differences.
fn assert_rounded_equal(actual: &[f64], expected: &Array2<f64>, dtype: DType) {
    let tolerance = match dtype {
        DType::BF16 => 4e-3,
        DType::F16 => 5e-4,
        _ => 0.0,
    };
    assert_eq!(actual.len(), expected.len());
    for (actual, expected) in actual.iter().zip(expected) {
        assert!((actual - expected).abs() <= tolerance * expected.abs() + 2e-6, "{dtype}: {actual} for {expected}");
    }
}

fn interpolation_matches_a_matrix_product(context: Context) -> Result<()> {
    let rng = &mut Rng::with_seed(0);
    let (features, gradient) = (make_matrix(rng, [7, CHANNEL_COUNT]), make_matrix(rng, [ROW_COUNT, CHANNEL_COUNT]));
    let (weights, rows) =
        (make_matrix(rng, [ROW_COUNT, 3]), Vec::from_iter((0..3 * ROW_COUNT).map(|_| rng.i32(-1..7))));
    let mut matrix = Array2::zeros([ROW_COUNT, 7]);
    for (position, (&row, weight)) in rows.iter().zip(&weights).enumerate().filter(|(_, (row, _))| **row >= 0) {
        matrix[[position / 3, row as usize]] += weight;
    }
    let (index, weights) = (upload(context, &rows, &[ROW_COUNT, 3])?, to_device(context, DType::F32, &weights)?);
    for &dtype in DType::FLOATS {
        let (x, g) = (to_device(context, dtype, &features)?, to_device(context, dtype, &gradient)?);
        let output = ops::interpolate(context, x.erased(), index.erased(), weights.erased())?;
        assert_rounded_equal(&to_f64(context, &output)?, &matrix.dot(&features), dtype);
        let input_gradient = ops::interpolate_gradient(context, g.erased(), index.erased(), weights.erased(), 7)?;
        assert_rounded_equal(&to_f64(context, &input_gradient)?, &matrix.t().dot(&gradient), dtype);
    }
    Ok(())
}

/// Row `i` belongs to sample `i % 2`.
fn normalize_reference(features: &Array2<f64>, norm: SampleNorm) -> Array2<f64> {
    let (mut output, size) = (features.clone(), CHANNEL_COUNT / norm.group_count);
    for (sample, group) in (0..2).flat_map(|sample| (0..norm.group_count).map(move |group| (sample, group))) {
        let mut values = output.slice_mut(s![sample..;2, group * size..(group + 1) * size]);
        let (mean, variance) = (values.mean().unwrap(), values.var(0.0));
        values.mapv_inplace(|value| (value - mean) / (variance + norm.epsilon).sqrt());
    }
    output
}

fn sample_norm_matches_the_reference(context: Context) -> Result<()> {
    const STEP: f64 = 1e-5;
    let rng = &mut Rng::with_seed(0);
    let [features, gradient] = [(); 2].map(|()| make_matrix(rng, [ROW_COUNT, CHANNEL_COUNT]));
    let index = upload(context, &Vec::from_iter((0..ROW_COUNT as i32).map(|row| row % 2 * 2)), &[ROW_COUNT])?;
    for (&dtype, group_count) in DType::FLOATS.iter().zip([6, 2, 1, 3]) {
        let norm = SampleNorm { sample_count: 3, group_count, epsilon: 0.01 };
        let compute_loss = |element: (usize, usize), step: f64| {
            let mut moved = features.clone();
            moved[element] += step;
            (normalize_reference(&moved, norm) * &gradient).sum()
        };
        let differentiate = |element| (compute_loss(element, STEP) - compute_loss(element, -STEP)) / (2.0 * STEP);
        let (x, g) = (to_device(context, dtype, &features)?, to_device(context, dtype, &gradient)?);
        let output = ops::normalize_samples(context, x.erased(), index.erased(), norm)?;
        assert_rounded_equal(&to_f64(context, &output)?, &normalize_reference(&features, norm), dtype);
        let input_gradient = ops::normalize_samples_gradient(context, g.erased(), x.erased(), index.erased(), norm)?;
        let expected = Array2::from_shape_fn(features.dim(), differentiate);
        assert_rounded_equal(&to_f64(context, &input_gradient)?, &expected, dtype);
    }
    Ok(())
}

fn invalid_input_is_rejected(context: Context) -> Result<()> {
    let (features, index) = (upload(context, &[1.0f32; 4], &[2, 2])?, upload(context, &[0, 2], &[2])?);
    let normalize = |sample_count, group_count| {
        let norm = SampleNorm { sample_count, group_count, epsilon: 1.0 };
        ops::normalize_samples(context, features.erased(), index.erased(), norm)
    };
    assert_error_contains(normalize(2, 2), &["index", "below 2"]);
    assert_error_contains(normalize(3, 0), &["groups", "2 channels"]);
    assert_eq!(to_f64(context, &normalize(3, 1)?)?, [0.0; 4]);
    let interpolate = |shape| {
        ops::interpolate(context, features.erased(), index.erased().reshape(shape)?, features.erased().slice(0, 0..1)?)
    };
    assert_error_contains(interpolate(&[1, 2]), &["index", "below 2"]);
    assert_error_contains(interpolate(&[2, 1]), &["weights", "[2, 1]"]);
    Ok(())
}
