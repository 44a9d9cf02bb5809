//! Assertions on errors and on floating-point tensors.

use ndarray::Dimension;
use sparsevox::{Context, DType, Result, Tensor};

use crate::support::tensors::to_f64;

/// Asserts that `result` is an error whose message contains all of `substrings`.
#[track_caller]
pub fn assert_error_contains<T>(result: Result<T>, substrings: &[&str]) {
    let message = result.err().expect("expected an error").to_string();
    assert!(substrings.iter().all(|substring| message.contains(substring)), "{message:?} lacks one of {substrings:?}");
}

/// Asserts that each element's error is at most `rounding_count` roundings to its dtype plus the accumulation error.
#[track_caller]
pub fn assert_close<D: Dimension>(
    context: Context,
    label: &str,
    actual: &Tensor,
    expected: &ndarray::Array<f64, D>,
    rounding_count: f64,
) {
    assert_close_within(context, label, actual, expected, rounding_count, 1e-13);
}

/// [`assert_close`] for an `expected` result of numerical differentiation, which is less accurate than f64.
#[track_caller]
pub fn assert_gradient_close<D: Dimension>(
    context: Context,
    label: &str,
    actual: &Tensor,
    expected: &ndarray::Array<f64, D>,
    rounding_count: f64,
) {
    assert_close_within(context, label, actual, expected, rounding_count, 1e-8);
}

#[track_caller]
fn assert_close_within<D: Dimension>(
    context: Context,
    label: &str,
    actual: &Tensor,
    expected: &ndarray::Array<f64, D>,
    rounding_count: f64,
    f64_error: f64,
) {
    assert_eq!(actual.shape(), expected.shape(), "{label}");
    let (unit_roundoff, accumulation_error) = match actual.dtype() {
        DType::F16 => (2f64.powi(-11), 1e-5),
        DType::BF16 => (2f64.powi(-8), 1e-5),
        DType::F32 => (2f64.powi(-24), 3e-6),
        _ => (0.0, f64_error),
    };
    let scale = expected.iter().fold(1f64, |max, value| max.max(value.abs()));
    for (index, (actual, expected)) in to_f64(context, actual).unwrap().into_iter().zip(expected).enumerate() {
        let tolerance = unit_roundoff * (expected.abs() + (rounding_count - 1.0) * scale) + accumulation_error * scale;
        assert!((actual - expected).abs() <= tolerance, "{label}: element {index} is {actual}, expected {expected}");
    }
}
