//! A scalar reference of elementwise expressions, which computes each term in f64 or i128.

use fastrand::Rng;
use half::{bf16, f16};
use ndarray::Array2;
use sparsevox::{
    Context, DType, Result, Tensor, TensorView,
    ops::{BinaryOp, Expression, Term, UnaryOp},
};

use super::{
    conv_reference::apply_activation,
    tensors::{download, to_device, to_f64, upload},
};

pub const DTYPES: [DType; 7] = [DType::F16, DType::BF16, DType::F32, DType::F64, DType::I32, DType::I64, DType::Bool];

pub const UNARY_OPS: [UnaryOp; 28] = {
    use UnaryOp::*;
    [
        Neg, Abs, Sign, Exp, Exp2, Expm1, Log, Log2, Log10, Log1p, Sqrt, Rsqrt, Reciprocal, Sin, Cos, Tan, Asin, Acos,
        Atan, Erf, Floor, Ceil, Round, Trunc, Not, IsNan, IsInf, IsFinite,
    ]
};

#[rustfmt::skip]
pub const BINARY_OPS: [BinaryOp; 21] = {
    use BinaryOp::*;
    [
        Add, Subtract, Multiply, Divide, FloorDivide, TruncDivide, Remainder, Fmod, Power, Minimum, Maximum, Atan2,
        Equal, NotEqual, Less, LessEqual, Greater, GreaterEqual, And, Or, Xor,
    ]
};

/// An element of any dtype. A bool is the integer 0 or 1.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub enum Value {
    Float(f64),
    Integer(i128),
}

impl Value {
    pub fn to_f64(self) -> f64 {
        match self {
            Self::Float(x) => x,
            Self::Integer(x) => x as f64,
        }
    }

    pub fn to_i64(self) -> i64 {
        match self {
            Self::Float(x) => x as i64,
            Self::Integer(x) => x as i64,
        }
    }

    pub fn cast_to(self, dtype: DType) -> Self {
        let to_f32 = || if let Self::Integer(x) = self { x as f32 } else { self.to_f64() as f32 };
        match (dtype, self) {
            (DType::F16, _) => Self::Float(f16::from_f32(to_f32()).into()),
            (DType::BF16, _) => Self::Float(bf16::from_f32(to_f32()).into()),
            (DType::F32, _) => Self::Float(to_f32().into()),
            (DType::F64, _) => Self::Float(self.to_f64()),
            (DType::I32, Self::Float(x)) => Self::Integer((x as i32).into()),
            (DType::I32, Self::Integer(x)) => Self::Integer((x as i32).into()),
            (DType::I64, _) => Self::Integer(self.to_i64().into()),
            _ => (self.to_f64() != 0.0).into(),
        }
    }

    /// Whether the values are equal, both NaN, or floats whose difference is at most `tolerance`.
    pub fn is_within(self, tolerance: f64, other: Self) -> bool {
        let (Self::Float(a), Self::Float(b)) = (self, other) else { return self == other };
        a == b || (a.is_nan() && b.is_nan()) || ((a - b).is_finite() && (a - b).abs() <= tolerance)
    }
}

impl From<bool> for Value {
    fn from(value: bool) -> Self {
        Self::Integer(value.into())
    }
}

/// Returns the values of `dtype` at which ops have special cases.
pub fn list_special_values(dtype: DType) -> Vec<Value> {
    let magnitudes = [0.0, 1e-6, 0.1, 0.5, 1.0, 1.5, 2.0, 2.5, 3.0, 7.0, 19.0, 21.0, 100.0, 6e4, 1e30, f64::INFINITY];
    let values = magnitudes.into_iter().flat_map(|x| [x, -x]).chain([f64::NAN]);
    values.map(|x| Value::Float(x).cast_to(dtype)).collect()
}

/// Returns values from -8 to 8. One in 16 is a special value instead.
pub fn make_random_matrix(rng: &mut Rng, dtype: DType, shape: [usize; 2]) -> Array2<Value> {
    let special_values = list_special_values(dtype);
    Array2::from_shape_simple_fn(shape, || match rng.u8(..16) {
        _ if dtype == DType::Bool => rng.bool().into(),
        0 => *rng.choice(&special_values).unwrap(),
        _ => Value::Float(16.0 * rng.f64() - 8.0).cast_to(dtype),
    })
}

pub fn upload_values(context: Context, dtype: DType, values: &Array2<Value>) -> Result<Tensor> {
    let (integers, shape) = (values.iter().map(|value| value.to_i64()), values.shape());
    match dtype {
        DType::I64 => upload(context, &integers.collect::<Vec<_>>(), shape),
        DType::I32 => upload(context, &integers.map(|x| x as i32).collect::<Vec<_>>(), shape),
        DType::Bool => upload(context, &integers.map(|x| x != 0).collect::<Vec<_>>(), shape),
        _ => to_device(context, dtype, &values.mapv(Value::to_f64)),
    }
}

pub fn download_values(context: Context, view: TensorView) -> Result<Vec<Value>> {
    Ok(match view.dtype() {
        DType::I64 => download::<i64>(context, view)?.into_iter().map(|x| Value::Integer(x.into())).collect(),
        DType::I32 => download::<i32>(context, view)?.into_iter().map(|x| Value::Integer(x.into())).collect(),
        DType::Bool => download::<bool>(context, view)?.into_iter().map(Value::from).collect(),
        _ => to_f64(Context::CPU, &view.to_host(context)?)?.into_iter().map(Value::Float).collect(),
    })
}

fn apply_unary(op: UnaryOp, value: Value, dtype: DType) -> Value {
    let x = value.to_f64();
    Value::Float(match (op, value) {
        (UnaryOp::IsNan, _) => return x.is_nan().into(),
        (UnaryOp::IsInf, _) => return x.is_infinite().into(),
        (UnaryOp::IsFinite, _) => return x.is_finite().into(),
        (UnaryOp::Not, _) if dtype == DType::Bool => return (x == 0.0).into(),
        (UnaryOp::Not, _) => return Value::Integer((!value.to_i64()).into()),
        (UnaryOp::Neg, Value::Integer(x)) => return Value::Integer(-x),
        (UnaryOp::Abs, Value::Integer(x)) => return Value::Integer(x.abs()),
        (UnaryOp::Sign, _) => f64::from(i8::from(x > 0.0) - i8::from(x < 0.0)),
        (_, Value::Integer(_)) => return value,
        (UnaryOp::Neg, _) => -x,
        (UnaryOp::Abs, _) => x.abs(),
        (UnaryOp::Exp, _) => x.exp(),
        (UnaryOp::Exp2, _) => x.exp2(),
        (UnaryOp::Expm1, _) => x.exp_m1(),
        (UnaryOp::Log, _) => x.ln(),
        (UnaryOp::Log2, _) => x.log2(),
        (UnaryOp::Log10, _) => x.log10(),
        (UnaryOp::Log1p, _) => x.ln_1p(),
        (UnaryOp::Sqrt, _) => x.sqrt(),
        (UnaryOp::Rsqrt, _) => 1.0 / x.sqrt(),
        (UnaryOp::Reciprocal, _) => 1.0 / x,
        (UnaryOp::Sin, _) => x.sin(),
        (UnaryOp::Cos, _) => x.cos(),
        (UnaryOp::Tan, _) => x.tan(),
        (UnaryOp::Asin, _) => x.asin(),
        (UnaryOp::Acos, _) => x.acos(),
        (UnaryOp::Atan, _) => x.atan(),
        (UnaryOp::Erf, _) => libm::erf(x),
        (UnaryOp::Floor, _) => x.floor(),
        (UnaryOp::Ceil, _) => x.ceil(),
        (UnaryOp::Round, _) => x.round_ties_even(),
        (UnaryOp::Trunc, _) => x.trunc(),
    })
}

fn apply_binary(op: BinaryOp, a: Value, b: Value, dtype: DType) -> Value {
    match (op, a, b) {
        (BinaryOp::Equal, ..) => (a == b).into(),
        (BinaryOp::NotEqual, ..) => (a != b).into(),
        (BinaryOp::Less, ..) => (a < b).into(),
        (BinaryOp::LessEqual, ..) => (a <= b).into(),
        (BinaryOp::Greater, ..) => (a > b).into(),
        (BinaryOp::GreaterEqual, ..) => (a >= b).into(),
        (BinaryOp::Minimum | BinaryOp::Maximum, ..) if a.partial_cmp(&b).is_none() => Value::Float(f64::NAN),
        (BinaryOp::Minimum, ..) if b < a => b,
        (BinaryOp::Maximum, ..) if b > a => b,
        (BinaryOp::Minimum | BinaryOp::Maximum, ..) => a,
        (_, Value::Integer(a), Value::Integer(b)) => Value::Integer(apply_integer_binary(op, a, b)),
        _ => Value::Float(apply_float_binary(op, a.to_f64(), b.to_f64(), dtype)),
    }
}

fn apply_integer_binary(op: BinaryOp, a: i128, b: i128) -> i128 {
    let floor_quotient = (a * b.signum()).checked_div_euclid(b.abs());
    match op {
        BinaryOp::Add => a + b,
        BinaryOp::Subtract => a - b,
        BinaryOp::Multiply => a * b,
        BinaryOp::FloorDivide => floor_quotient.unwrap_or(0),
        BinaryOp::TruncDivide => a.checked_div(b).unwrap_or(0),
        BinaryOp::Remainder => floor_quotient.map_or(0, |quotient| a - quotient * b),
        BinaryOp::Fmod => a.checked_rem(b).unwrap_or(0),
        BinaryOp::Power if b < 0 => i128::from(a.abs() == 1) * a.pow((b & 1) as u32),
        BinaryOp::Power => {
            let high_factor = a.wrapping_pow(1 << 16).wrapping_pow(1 << 16).wrapping_pow((b >> 32) as u32);
            high_factor.wrapping_mul(a.wrapping_pow(b as u32))
        }
        BinaryOp::And => a & b,
        BinaryOp::Or => a | b,
        BinaryOp::Xor => a ^ b,
        _ => panic!("{op:?} is not defined on integers"),
    }
}

fn apply_float_binary(op: BinaryOp, a: f64, b: f64, dtype: DType) -> f64 {
    let has_opposite_remainder = a % b != 0.0 && (a % b < 0.0) != (b < 0.0);
    match op {
        BinaryOp::Add => a + b,
        BinaryOp::Subtract => a - b,
        BinaryOp::Multiply => a * b,
        BinaryOp::Divide => a / b,
        BinaryOp::FloorDivide if b == 0.0 => a / b,
        BinaryOp::FloorDivide => ((a - a % b) / b).round() - f64::from(has_opposite_remainder),
        BinaryOp::TruncDivide => Value::Float(a / b).cast_to(dtype.accumulator()).to_f64().trunc(),
        BinaryOp::Remainder if has_opposite_remainder => a % b + b,
        BinaryOp::Remainder | BinaryOp::Fmod => a % b,
        BinaryOp::Power => a.powf(b),
        BinaryOp::Atan2 => a.atan2(b),
        _ => panic!("{op:?} is not defined on floats"),
    }
}

fn reads_rounded_arguments(term: Term) -> bool {
    use {BinaryOp::*, UnaryOp::*};
    matches!(
        term,
        Term::Cast(_)
            | Term::Unary(Sign | Floor | Ceil | Round | Trunc | IsInf | IsFinite, _)
            | Term::Binary(FloorDivide | TruncDivide | Remainder | Fmod, ..)
            | Term::Binary(Equal | NotEqual | Less | LessEqual | Greater | GreaterEqual, ..)
    )
}

/// Returns one element of the result, where `get_operand(index)` is that element of an operand.
pub fn evaluate_element(expression: &Expression, get_operand: impl Fn(usize) -> Value) -> Value {
    let mut values = Vec::<Value>::new();
    for &(term, dtype) in &expression.terms {
        let get_value = |index: usize| match reads_rounded_arguments(term) {
            true => values[index].cast_to(expression.terms[index].1),
            false => values[index],
        };
        let value = match term {
            Term::Operand(operand) => get_operand(operand),
            Term::Scalar(value) => Value::Float(value),
            Term::Cast(x) => get_value(x).cast_to(dtype),
            Term::Unary(op, x) => apply_unary(op, get_value(x), dtype),
            Term::Binary(op, a, b) => apply_binary(op, get_value(a), get_value(b), dtype),
            Term::Select([condition, a, b]) => get_value(if get_value(condition) == true.into() { a } else { b }),
            Term::Activation(activation, x) => Value::Float(apply_activation(activation, get_value(x).to_f64())),
            Term::ActivationGradient(..) | Term::Uniform(_) => panic!("{term:?} has no reference"),
        };
        values.push(value.cast_to(dtype.accumulator()));
    }
    values[values.len() - 1].cast_to(expression.terms[values.len() - 1].1)
}
