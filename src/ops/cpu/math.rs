//! Transcendental functions for the CPU ops.
//!
//! The f32 functions have no branch and no call, so loops over them vectorize. They use no fused multiply-add, so every
//! instruction set returns the same bits. The polynomials are minimax approximations.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, LN_2, LOG2_E, SQRT_2};

/// Functions that are accurate to a few units in the last place, and that propagate NaN.
pub(in crate::ops) trait Transcendental {
    fn simd_exp(self) -> Self;
    fn simd_exp_m1(self) -> Self;
    fn simd_ln(self) -> Self;
    fn simd_ln_1p(self) -> Self;
    /// The sine of an angle whose magnitude is at most [`MAX_SIMD_ANGLE`].
    fn simd_sin(self) -> Self;
    /// The cosine of an angle whose magnitude is at most [`MAX_SIMD_ANGLE`].
    fn simd_cos(self) -> Self;
    fn simd_tanh(self) -> Self;
    fn simd_erf(self) -> Self;
    /// The distribution function of the standard normal distribution. Only its absolute error is bounded.
    fn simd_normal_cdf(self) -> Self;
}

/// The largest angle that [`PI_PARTS`] reduces accurately.
pub(in crate::ops) const MAX_SIMD_ANGLE: f64 = 1e6;

/// Pi in two parts. The product of the first and a half-integer below 2^22 is exact.
const PI_PARTS: [f64; 2] = [843_314_857.0 / 268_435_456.0, -1.741_103_139_100_833_2e-9];

/// Adding this rounds a value below 2^22 to an integer, which the low bits of the sum then hold.
const ROUNDING_BIAS: f32 = 12_582_912.0;

/// `ln(2)` in two parts. The product of the first and an exponent is exact.
const LN_2_PARTS: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];

/// `(exp(x) - 1 - x) / x^2` for `|x| <= ln(2) / 2`.
const EXP_COEFFICIENTS: [f32; 5] = [0.5, 0.166_665_43, 0.041_666_28, 0.008_366_582, 0.001_394_644_7];

/// `(2^x - 1) / x` for `|x| <= 1/2`.
const EXP2_COEFFICIENTS: [f32; 6] = [LN_2, 0.240_226_48, 0.055_503_324, 0.009_618_437, 0.001_339_887_5, 1.535_336_2e-4];

/// `(sin(x) - x) / x^3` as a polynomial in `x^2`, for `|x| <= pi / 2`.
const SINE_COEFFICIENTS: [f32; 4] = [-0.166_666_6, 0.008_333_088, -1.981_109_8e-4, 2.608_897_8e-6];

/// `(2 atanh(x) / x - 2) / x^2` as a polynomial in `x^2`, for `|x| <= 3 - 2 sqrt(2)`.
const LOG_COEFFICIENTS: [f32; 3] = [0.666_667_76, 0.399_775_4, 0.298_718_54];

/// `erf(x) / x` as a polynomial in `x^2`, for `|x| <= 1`.
const ERF_COEFFICIENTS: [f32; 7] =
    [FRAC_2_SQRT_PI, -0.376_126_26, 0.112_836, -0.026_854_444, 0.005_189_535_7, -8.020_842e-4, 7.889_122e-5];

/// `log2(2 normal_cdf(-x)) / x` for `x >= 0`. `cuda/common/activation.cuh` has the same values.
const NORMAL_TAIL_COEFFICIENTS: [f32; 8] = [
    -1.151_108_9,
    -0.459_165_4,
    -0.052_655_037,
    0.007_328_514,
    -3.618_423_7e-4,
    -8.636_382e-5,
    1.751_456_5e-5,
    -9.891_979e-7,
];

/// `coefficients` are in ascending order of degree. Evaluating them in pairs halves the dependency chain.
#[inline(always)]
fn evaluate_polynomial<const N: usize>(x: f32, coefficients: [f32; N]) -> f32 {
    let mut sum = if N % 2 == 1 { coefficients[N - 1] } else { coefficients[N - 2] + coefficients[N - 1] * x };
    for pair in (0..(N - 1) / 2).rev() {
        sum = sum * (x * x) + (coefficients[2 * pair] + coefficients[2 * pair + 1] * x);
    }
    sum
}

/// Returns the nearest integer to `x` in both types.
#[inline(always)]
fn round_to_integer(x: f32) -> (f32, i32) {
    let biased = x + ROUNDING_BIAS;
    (biased - ROUNDING_BIAS, biased.to_bits().wrapping_sub(ROUNDING_BIAS.to_bits()).cast_signed())
}

/// Returns `2^exponent` for an `exponent` from -126 to 127.
#[inline(always)]
fn make_power_of_two(exponent: i32) -> f32 {
    f32::from_bits((exponent.wrapping_add(127) << 23).cast_unsigned())
}

/// Returns `(fraction, exponent)` such that `exp(x) = (1 + fraction) * 2^exponent`.
#[inline(always)]
fn split_exp(x: f32) -> (f32, i32) {
    let (multiple, exponent) = round_to_integer(x * LOG2_E);
    let reduced = x - multiple * LN_2_PARTS[0] - multiple * LN_2_PARTS[1];
    (reduced + reduced * reduced * evaluate_polynomial(reduced, EXP_COEFFICIENTS), exponent)
}

/// Returns `sin(x + phase * pi)` for a `phase` of 0 or 1/2.
#[inline(always)]
fn compute_shifted_sine(x: f32, phase: f32) -> f32 {
    // As with `ROUNDING_BIAS`, the low bits of the sum are the nearest integer.
    const BIAS: f64 = 6_755_399_441_055_744.0;
    let biased = f64::from(x) * std::f64::consts::FRAC_1_PI + f64::from(phase) + BIAS;
    let multiple = biased - BIAS - f64::from(phase);
    let reduced = f64::from(x) - multiple * PI_PARTS[0] - multiple * PI_PARTS[1];
    let reduced = f64::from_bits(reduced.to_bits() ^ biased.to_bits() << 63) as f32;
    reduced * (1.0 + reduced * reduced * evaluate_polynomial(reduced * reduced, SINE_COEFFICIENTS))
}

/// Returns `normal_cdf(-x)` for `x >= 0`.
#[inline(always)]
fn compute_normal_tail(x: f32) -> f32 {
    let logarithm = x * evaluate_polynomial(x, NORMAL_TAIL_COEFFICIENTS);
    let (multiple, exponent) = round_to_integer(logarithm);
    let reduced = logarithm - multiple;
    let tail =
        (1.0 + reduced * evaluate_polynomial(reduced, EXP2_COEFFICIENTS)) * make_power_of_two(exponent.wrapping_sub(1));
    // Beyond this limit the tail is below 2^-80, and the exponent can leave its range.
    if x > 10.0 { 0.0 } else { tail }
}

impl Transcendental for f32 {
    #[inline(always)]
    fn simd_exp(self) -> f32 {
        let (fraction, exponent) = split_exp(self.clamp(-105.0, 89.0));
        // Two factors reach subnormal and infinite results.
        (1.0 + fraction) * make_power_of_two(exponent >> 1) * make_power_of_two(exponent.wrapping_sub(exponent >> 1))
    }

    #[inline(always)]
    fn simd_exp_m1(self) -> f32 {
        let (fraction, exponent) = split_exp(self.clamp(-20.0, 89.0));
        // The exponent can be 128, so the scale is halved.
        let half_scale = make_power_of_two(exponent.wrapping_sub(1));
        let result = 2.0 * (fraction * half_scale + (half_scale - 0.5));
        if self.abs() < 1e-8 { self } else { result }
    }

    #[inline(always)]
    fn simd_ln(self) -> f32 {
        // Split the value into a power of two and a mantissa from `sqrt(1/2)` to `sqrt(2)`.
        let (normal, bias) = if self < f32::MIN_POSITIVE { (self * 8_388_608.0, 23.0) } else { (self, 0.0) };
        let exponent = normal.to_bits().wrapping_sub(FRAC_1_SQRT_2.to_bits()).cast_signed() >> 23;
        let fraction = f32::from_bits(normal.to_bits().wrapping_sub((exponent << 23).cast_unsigned())) - 1.0;

        // `ln(1 + fraction)` is `2 atanh(ratio)`, and `2 ratio` is `fraction - ratio * fraction`.
        let (ratio, exponent) = (fraction / (2.0 + fraction), exponent as f32 - bias);
        let series = ratio * ratio * evaluate_polynomial(ratio * ratio, LOG_COEFFICIENTS);
        let result = exponent * LN_2_PARTS[0] + (fraction + (ratio * (series - fraction) + exponent * LN_2_PARTS[1]));
        let result = if self < f32::INFINITY { result } else { self };
        let result = if self == 0.0 { f32::NEG_INFINITY } else { result };
        if self < 0.0 { f32::NAN } else { result }
    }

    #[inline(always)]
    fn simd_ln_1p(self) -> f32 {
        // The quotient compensates for the rounding of the sum.
        let sum = 1.0 + self;
        let result = sum.simd_ln() * (self / (sum - 1.0));
        if (sum == 1.0) | (sum == f32::INFINITY) { self } else { result }
    }

    #[inline(always)]
    fn simd_sin(self) -> f32 {
        if self == 0.0 { self } else { compute_shifted_sine(self, 0.0) }
    }

    #[inline(always)]
    fn simd_cos(self) -> f32 {
        compute_shifted_sine(self, 0.5)
    }

    #[inline(always)]
    fn simd_tanh(self) -> f32 {
        let (fraction, exponent) = split_exp(2.0 * self.abs().clamp(0.0, 10.0));
        let scale = make_power_of_two(exponent);
        let exp_m1 = fraction * scale + (scale - 1.0);
        (exp_m1 / (exp_m1 + 2.0)).copysign(self)
    }

    #[inline(always)]
    fn simd_erf(self) -> f32 {
        let near_zero = self * evaluate_polynomial(self * self, ERF_COEFFICIENTS);
        let near_one = (1.0 - 2.0 * compute_normal_tail(self.abs() * SQRT_2)).copysign(self);
        if self.abs() < 1.0 { near_zero } else { near_one }
    }

    #[inline(always)]
    fn simd_normal_cdf(self) -> f32 {
        let tail = compute_normal_tail(self.abs());
        if self < 0.0 { tail } else { 1.0 - tail }
    }
}

/// These call the scalar functions of the math library.
impl Transcendental for f64 {
    fn simd_exp(self) -> f64 {
        self.exp()
    }

    fn simd_exp_m1(self) -> f64 {
        self.exp_m1()
    }

    fn simd_ln(self) -> f64 {
        self.ln()
    }

    fn simd_ln_1p(self) -> f64 {
        self.ln_1p()
    }

    fn simd_sin(self) -> f64 {
        self.sin()
    }

    fn simd_cos(self) -> f64 {
        self.cos()
    }

    fn simd_tanh(self) -> f64 {
        self.tanh()
    }

    fn simd_erf(self) -> f64 {
        libm::erf(self)
    }

    fn simd_normal_cdf(self) -> f64 {
        0.5 * libm::erfc(-self * std::f64::consts::FRAC_1_SQRT_2)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A sample of all bit patterns, and the special values.
    fn iter_arguments() -> impl Iterator<Item = f32> {
        let special_values = [-0.0, 1.0, -1.0, 88.7, 88.8, f32::MAX, f32::MIN, f32::INFINITY, f32::NEG_INFINITY];
        (0..=u32::MAX).step_by(4099).map(f32::from_bits).chain(special_values)
    }

    #[test]
    fn f32_functions_are_within_3_epsilon_of_f64() {
        macro_rules! check_functions {
            ($arguments:expr, $($function:ident),+) => {$(
                for x in $arguments {
                    let (actual, expected) = (x.$function(), f64::from(x).$function());
                    let tolerance = 3.0 * f64::from(f32::EPSILON) * expected.abs().max(f32::MIN_POSITIVE.into());
                    let is_close = actual.to_bits() == (expected as f32).to_bits()
                        || (actual.is_nan() && expected.is_nan())
                        || (expected.is_finite() && (f64::from(actual) - expected).abs() <= tolerance);
                    assert!(is_close, "{}({x:e}) is {actual:e}, expected {expected:e}", stringify!($function));
                }
            )+};
        }
        check_functions!(iter_arguments(), simd_exp, simd_exp_m1, simd_ln, simd_ln_1p, simd_tanh, simd_erf);
        let iter_zeros = || (1..600_000).map(|index| (f64::from(index) * std::f64::consts::FRAC_PI_2) as f32);
        let is_in_range = |x: &f32| f64::from(x.abs()) <= MAX_SIMD_ANGLE;
        check_functions!(iter_arguments().filter(is_in_range).chain(iter_zeros()), simd_sin, simd_cos);
    }

    #[test]
    fn f32_normal_cdf_has_an_absolute_error_below_epsilon() {
        for x in iter_arguments() {
            let (actual, expected) = (f64::from(x.simd_normal_cdf()), f64::from(x).simd_normal_cdf());
            let is_close = if x.is_nan() { actual.is_nan() } else { (actual - expected).abs() < f32::EPSILON.into() };
            assert!(is_close, "normal_cdf({x:e}) is {actual:e}, expected {expected:e}");
        }
    }
}
