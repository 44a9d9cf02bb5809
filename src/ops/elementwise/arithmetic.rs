//! The operators on the CPU, as loops over values of one register type. Each output is the bytes of its register type.

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use num_traits::AsPrimitive;

use super::{BinaryOp, UnaryOp};
use crate::{
    cpu::simd::dispatch,
    ops::cpu::{Accumulator, MAX_SIMD_ANGLE},
};

/// Writes `$result` for each element of the input slices, as a loop that can be vectorized.
macro_rules! map_elements {
    ($output:ident, |$($input:ident),+| $result:expr) => {
        dispatch!({
            let output = cast_slice_mut::<u8, _>($output);
            $(let $input = &$input[..output.len()];)+
            for index in 0..output.len() {
                $(let $input = $input[index];)+
                output[index] = $result;
            }
        })
    };
}
pub(super) use map_elements;

/// Returns the lesser value, or NaN if either is NaN.
#[inline(always)]
pub(in crate::ops) fn select_minimum<T: PartialOrd>(a: T, b: T) -> T {
    if (b < a) | is_nan(&b) { b } else { a }
}

/// Returns the greater value, or NaN if either is NaN.
#[inline(always)]
pub(in crate::ops) fn select_maximum<T: PartialOrd>(a: T, b: T) -> T {
    if (b > a) | is_nan(&b) { b } else { a }
}

#[inline(always)]
pub(in crate::ops) fn is_nan<T: PartialOrd>(value: &T) -> bool {
    value.ne(value)
}

pub(super) fn apply_float_unary<A: Accumulator>(op: UnaryOp, x: &[u8], output: &mut [u8]) {
    let (x, zero, one) = (cast_slice::<u8, A>(x), A::zero(), A::one());
    match op {
        UnaryOp::Neg => map_elements!(output, |x| -x),
        UnaryOp::Abs => map_elements!(output, |x| x.abs()),
        UnaryOp::Sign => map_elements!(output, |x| if x.abs() > zero { one.copysign(x) } else { zero }),
        UnaryOp::Exp => map_elements!(output, |x| x.simd_exp()),
        UnaryOp::Exp2 => map_elements!(output, |x| x.exp2()),
        UnaryOp::Expm1 => map_elements!(output, |x| x.simd_exp_m1()),
        UnaryOp::Log => map_elements!(output, |x| x.simd_ln()),
        UnaryOp::Log2 => map_elements!(output, |x| x.log2()),
        UnaryOp::Log10 => map_elements!(output, |x| x.log10()),
        UnaryOp::Log1p => map_elements!(output, |x| x.simd_ln_1p()),
        UnaryOp::Sqrt => map_elements!(output, |x| x.sqrt()),
        UnaryOp::Rsqrt => map_elements!(output, |x| x.sqrt().recip()),
        UnaryOp::Reciprocal => map_elements!(output, |x| x.recip()),
        UnaryOp::Sin => {
            map_elements!(output, |x| x.simd_sin());
            recompute_large_angles(x, output, A::sin);
        }
        UnaryOp::Cos => {
            map_elements!(output, |x| x.simd_cos());
            recompute_large_angles(x, output, A::cos);
        }
        UnaryOp::Tan => map_elements!(output, |x| x.tan()),
        UnaryOp::Asin => map_elements!(output, |x| x.asin()),
        UnaryOp::Acos => map_elements!(output, |x| x.acos()),
        UnaryOp::Atan => map_elements!(output, |x| x.atan()),
        UnaryOp::Erf => map_elements!(output, |x| x.simd_erf()),
        UnaryOp::Floor => map_elements!(output, |x| x.floor()),
        UnaryOp::Ceil => map_elements!(output, |x| x.ceil()),
        UnaryOp::Round => map_elements!(output, |x| A::from_f64(f64::round_ties_even(x.into()))),
        UnaryOp::Trunc => map_elements!(output, |x| x.trunc()),
        UnaryOp::IsNan => map_elements!(output, |x| i32::from(x.is_nan())),
        UnaryOp::IsInf => map_elements!(output, |x| i32::from(x.is_infinite())),
        UnaryOp::IsFinite => map_elements!(output, |x| i32::from(x.is_finite())),
        UnaryOp::Not => unreachable!("`infer_dtype` rejects {op:?} on floats"),
    }
}

/// Replaces the result for each angle beyond [`MAX_SIMD_ANGLE`] with `function(angle)`.
fn recompute_large_angles<A: Accumulator>(angles: &[A], output: &mut [u8], function: fn(A) -> A) {
    let is_large = |angle: A| angle.abs() > A::from_f64(MAX_SIMD_ANGLE);
    if dispatch!(angles.iter().fold(false, |has_large, &angle| has_large | is_large(angle))) {
        let pairs = cast_slice_mut::<u8, A>(output).iter_mut().zip(angles).filter(|&(_, &angle)| is_large(angle));
        pairs.for_each(|(result, &angle)| *result = function(angle));
    }
}

pub(super) fn apply_float_binary<A: Accumulator>(op: BinaryOp, a: &[u8], b: &[u8], output: &mut [u8]) {
    let (a, b) = (cast_slice::<u8, A>(a), cast_slice::<u8, A>(b));
    match op {
        BinaryOp::Add => map_elements!(output, |a, b| a + b),
        BinaryOp::Subtract => map_elements!(output, |a, b| a - b),
        BinaryOp::Multiply => map_elements!(output, |a, b| a * b),
        BinaryOp::Divide => map_elements!(output, |a, b| a / b),
        BinaryOp::FloorDivide => map_elements!(output, |a, b| floor_divide_floats(a, b).0),
        BinaryOp::TruncDivide => map_elements!(output, |a, b| (a / b).trunc()),
        BinaryOp::Remainder => map_elements!(output, |a, b| floor_divide_floats(a, b).1),
        BinaryOp::Fmod => map_elements!(output, |a, b| a % b),
        BinaryOp::Power => map_elements!(output, |a, b| a.powf(b)),
        BinaryOp::Atan2 => map_elements!(output, |a, b| a.atan2(b)),
        _ => apply_ordering(op, a, b, output),
    }
}

/// Returns the quotient and the remainder of a floor division. The quotient is derived from the exact remainder,
/// because `a / b` can round up to an integer.
#[inline(always)]
fn floor_divide_floats<A: Accumulator>(a: A, b: A) -> (A, A) {
    let (zero, one, remainder) = (A::zero(), A::one(), a % b);
    let (mut quotient, mut remainder) = ((a - remainder) / b, remainder);
    if remainder != zero && (remainder < zero) != (b < zero) {
        (quotient, remainder) = (quotient - one, remainder + b);
    }
    let floor = quotient.floor();
    let quotient = if quotient - floor > A::from_f64(0.5) { floor + one } else { floor };
    (if b == zero { a / b } else { quotient.copysign(a / b) }, remainder)
}

/// Integer ops compute in i64 and truncate the result, which wraps it.
pub(super) fn apply_integer_unary<T: Pod + Into<i64>>(op: UnaryOp, x: &[u8], output: &mut [u8])
where
    i64: AsPrimitive<T>,
{
    let x = cast_slice::<u8, T>(x);
    macro_rules! map_integers {
        ($function:expr) => {
            map_elements!(output, |x| AsPrimitive::<T>::as_($function(x.into())))
        };
    }
    match op {
        UnaryOp::Neg => map_integers!(i64::wrapping_neg),
        UnaryOp::Abs => map_integers!(i64::wrapping_abs),
        UnaryOp::Sign => map_integers!(i64::signum),
        UnaryOp::Not => map_integers!(|x: i64| !x),
        _ => unreachable!("{op:?} on integers is rejected or lowered"),
    }
}

pub(super) fn apply_integer_binary<T: Pod + PartialOrd + Into<i64>>(op: BinaryOp, a: &[u8], b: &[u8], output: &mut [u8])
where
    i64: AsPrimitive<T>,
{
    let (a, b) = (cast_slice::<u8, T>(a), cast_slice::<u8, T>(b));
    macro_rules! map_integers {
        ($function:expr) => {
            map_elements!(output, |a, b| AsPrimitive::<T>::as_($function(a.into(), b.into())))
        };
    }
    match op {
        BinaryOp::Add => map_integers!(i64::wrapping_add),
        BinaryOp::Subtract => map_integers!(i64::wrapping_sub),
        BinaryOp::Multiply => map_integers!(i64::wrapping_mul),
        BinaryOp::FloorDivide => map_integers!(|a, b| floor_divide_integers(a, b).0),
        BinaryOp::TruncDivide => map_integers!(|a, b| trunc_divide_integers(a, b).0),
        BinaryOp::Remainder => map_integers!(|a, b| floor_divide_integers(a, b).1),
        BinaryOp::Fmod => map_integers!(|a, b| trunc_divide_integers(a, b).1),
        BinaryOp::Power => map_integers!(compute_integer_power),
        BinaryOp::And => map_integers!(|a: i64, b: i64| a & b),
        BinaryOp::Or => map_integers!(|a: i64, b: i64| a | b),
        BinaryOp::Xor => map_integers!(|a: i64, b: i64| a ^ b),
        _ => apply_ordering(op, a, b, output),
    }
}

/// Returns the quotient and the remainder, which are both 0 if `b` is 0.
#[inline(always)]
fn trunc_divide_integers(a: i64, b: i64) -> (i64, i64) {
    if b == 0 { (0, 0) } else { (a.wrapping_div(b), a.wrapping_rem(b)) }
}

#[inline(always)]
fn floor_divide_integers(a: i64, b: i64) -> (i64, i64) {
    let (quotient, remainder) = trunc_divide_integers(a, b);
    if remainder != 0 && (remainder < 0) != (b < 0) { (quotient - 1, remainder + b) } else { (quotient, remainder) }
}

fn compute_integer_power(mut base: i64, exponent: i64) -> i64 {
    let (mut result, mut bits) = (i64::from(exponent >= 0 || base == 1 || base == -1), exponent.unsigned_abs());
    while bits != 0 {
        result = if bits & 1 == 1 { result.wrapping_mul(base) } else { result };
        (base, bits) = (base.wrapping_mul(base), bits >> 1);
    }
    result
}

/// Applies an op that is defined by the order of the values alone.
fn apply_ordering<T: Pod + PartialOrd>(op: BinaryOp, a: &[T], b: &[T], output: &mut [u8]) {
    match op {
        BinaryOp::Minimum => map_elements!(output, |a, b| select_minimum(a, b)),
        BinaryOp::Maximum => map_elements!(output, |a, b| select_maximum(a, b)),
        BinaryOp::Equal => map_elements!(output, |a, b| i32::from(a == b)),
        BinaryOp::NotEqual => map_elements!(output, |a, b| i32::from(a != b)),
        BinaryOp::Less => map_elements!(output, |a, b| i32::from(a < b)),
        BinaryOp::LessEqual => map_elements!(output, |a, b| i32::from(a <= b)),
        BinaryOp::Greater => map_elements!(output, |a, b| i32::from(a > b)),
        BinaryOp::GreaterEqual => map_elements!(output, |a, b| i32::from(a >= b)),
        _ => unreachable!("`infer_dtype` rejects {op:?} on this dtype"),
    }
}
