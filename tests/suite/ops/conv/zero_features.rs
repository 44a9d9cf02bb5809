//! Convolution of features with many zeros, whose products the CPU may skip.

use fastrand::Rng;
use ndarray::{Array2, Array3, Axis, concatenate, s};
use sparsevox::{Context, DType, Result};

use super::ungrouped::run_forward_backward;
use crate::support::{
    assertions::assert_close,
    conv_reference::{Layer, LayerKind},
    sites::make_random_coords,
    tensors::{make_random_values, to_f64},
};

trials! {
    cpu_only: skipping_zeros_changes_no_bit, zero_times_infinity_is_nan, nan_features_are_not_skipped;
}

const ROW_COUNT: usize = 300;

fn make_layer(rng: &mut Rng) -> Layer {
    let mut coords = make_random_coords(rng, 2, &[4, 6, 7], 9 * ROW_COUNT, false);
    coords.truncate(ROW_COUNT);
    Layer { kernel: vec![1, 3, 3], ..Layer::cubic(LayerKind::Submanifold, [3, 1, 0], [4, 6, 7], coords) }
}

/// Returns features of which about 30% are nonzero. Row 0 has only zeros, and row 1 has none.
fn make_features(rng: &mut Rng, dtype: DType, channel_count: usize) -> Array2<f64> {
    let mut features = make_random_values(rng, dtype, (ROW_COUNT, channel_count));
    features.slice_mut(s![2.., ..]).mapv_inplace(|value| if rng.f32() < 0.3 { value } else { value * 0.0 });
    features.row_mut(0).fill(0.0);
    features
}

/// Additional channels of ones with zero weights select the dense microkernel, and change no sum.
fn skipping_zeros_changes_no_bit() -> Result<()> {
    let (rng, context) = (&mut Rng::with_seed(0), Context::CPU);
    let layer = make_layer(rng);
    for (dtype, c_in, c_out) in [
        (DType::F32, 64, 64),
        (DType::F32, 96, 96),
        (DType::F32, 133, 120),
        (DType::F16, 40, 59),
        (DType::BF16, 72, 90),
        (DType::F64, 65, 48),
    ] {
        let (x, w) = (make_features(rng, dtype, c_in), make_random_values(rng, dtype, (c_out, 9, c_in)));
        let g = make_random_values(rng, dtype, (ROW_COUNT, c_out));
        let [output, _, weight_gradient] = run_forward_backward(context, &layer, dtype, [&x, &g], &w)?;
        let label = format!("{dtype} {c_in} to {c_out}");
        assert_close(context, &label, &output, &layer.build_reference().convolve(&x, &w), 1.0);

        let x = concatenate![Axis(1), x, Array2::ones((ROW_COUNT, 9 * c_in))];
        let w = concatenate![Axis(2), w, Array3::zeros((c_out, 9, 9 * c_in))];
        let [dense_output, _, dense_weight_gradient] = run_forward_backward(context, &layer, dtype, [&x, &g], &w)?;
        let dense_weight_gradient = dense_weight_gradient.slice(2, 0..c_in)?;
        for (actual, expected) in [(output, dense_output), (weight_gradient, dense_weight_gradient)] {
            let to_bits = |tensor| to_f64(context, tensor).map(|values| values.into_iter().map(f64::to_bits));
            assert!(to_bits(&actual)?.eq(to_bits(&expected)?), "{label}: {actual}");
        }
    }
    Ok(())
}

/// Returns the indices of the NaNs of the output and of the weight gradient.
fn find_nans(layer: &Layer, [x, g]: [&Array2<f64>; 2], w: &Array3<f64>) -> Result<[Vec<usize>; 2]> {
    let [output, _, weight_gradient] = run_forward_backward(Context::CPU, layer, DType::F32, [x, g], w)?;
    Ok([to_f64(Context::CPU, &output)?, to_f64(Context::CPU, &weight_gradient)?]
        .map(|values| (0..values.len()).filter(|&index| values[index].is_nan()).collect()))
}

fn zero_times_infinity_is_nan() -> Result<()> {
    let layer = make_layer(&mut Rng::with_seed(0));
    let (mut w, mut g) = (Array3::ones((64, 9, 64)), Array2::ones((ROW_COUNT, 64)));
    (w[[5, 4, 7]], g[[100, 3]]) = (f64::INFINITY, f64::INFINITY);
    let [output_nans, gradient_nans] = find_nans(&layer, [&Array2::zeros((ROW_COUNT, 64)), &g], &w)?;
    assert!(output_nans.into_iter().eq((0..ROW_COUNT).map(|row| 64 * row + 5)));
    let pairs = layer.build_reference().list_pairs();
    let taps = (0..9).filter(|&tap| pairs.iter().any(|pair| (pair.0, pair.1) == (tap, 100)));
    assert!(
        gradient_nans.into_iter().eq(taps.flat_map(|tap| (0..64).map(move |channel| (3 * 9 + tap) * 64 + channel)))
    );
    Ok(())
}

fn nan_features_are_not_skipped() -> Result<()> {
    let (layer, mut x) = (make_layer(&mut Rng::with_seed(0)), Array2::zeros((ROW_COUNT, 64)));
    x[[100, 63]] = f64::NAN;
    let [output_nans, gradient_nans] = find_nans(&layer, [&x, &Array2::ones(x.dim())], &Array3::ones((64, 9, 64)))?;
    let pair_count = layer.build_reference().list_pairs().iter().filter(|pair| pair.2 == 100).count();
    assert_eq!([output_nans.len(), gradient_nans.len()], [64 * pair_count; 2]);
    Ok(())
}
