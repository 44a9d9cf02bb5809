//! The elementwise operators and their dtypes. `cuda/elementwise/operators.cuh` lists the variants in the same order.

use serde::{Deserialize, Serialize};

use crate::{
    base::{DType, Result},
    ops::validate::{ALL_DTYPES, BITWISE_DTYPES, NUMERIC_DTYPES, check_operand_dtype},
};

/// A function of one value, with torch's semantics. Integer arithmetic wraps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum UnaryOp {
    /// `-x`.
    Neg,
    /// The absolute value.
    Abs,
    /// -1, 0 or 1. The sign of NaN is 0.
    Sign,
    /// `e^x`.
    Exp,
    /// `2^x`.
    Exp2,
    /// `e^x - 1`.
    Expm1,
    /// The natural logarithm.
    Log,
    /// The base-2 logarithm.
    Log2,
    /// The base-10 logarithm.
    Log10,
    /// `log(1 + x)`.
    Log1p,
    /// The square root.
    Sqrt,
    /// `1 / sqrt(x)`.
    Rsqrt,
    /// `1 / x`.
    Reciprocal,
    /// The sine.
    Sin,
    /// The cosine.
    Cos,
    /// The tangent.
    Tan,
    /// The arcsine.
    Asin,
    /// The arccosine.
    Acos,
    /// The arctangent.
    Atan,
    /// The error function.
    Erf,
    /// Rounds toward negative infinity.
    Floor,
    /// Rounds toward positive infinity.
    Ceil,
    /// Rounds to the nearest integer, and ties to even.
    Round,
    /// Rounds toward zero.
    Trunc,
    /// The negation of a bool, or the bitwise complement of an integer.
    Not,
    /// Whether the value is NaN.
    IsNan,
    /// Whether the value is infinite.
    IsInf,
    /// Whether the value is neither infinite nor NaN.
    IsFinite,
}

impl UnaryOp {
    /// Returns the dtype of the result, or an error if the op does not support `operand`.
    pub fn infer_dtype(self, operand: DType) -> Result<DType> {
        let (supported, result) = match self {
            Self::Neg | Self::Abs | Self::Sign | Self::Floor | Self::Ceil | Self::Round | Self::Trunc => {
                (NUMERIC_DTYPES, operand)
            }
            Self::Not => (BITWISE_DTYPES, operand),
            Self::IsNan | Self::IsInf | Self::IsFinite => (ALL_DTYPES, DType::Bool),
            _ => (DType::FLOATS, operand),
        };
        check_operand_dtype(self, operand, supported).map(|()| result)
    }

    pub(super) fn is_discontinuous(self) -> bool {
        matches!(self, Self::Sign | Self::Floor | Self::Ceil | Self::Round | Self::Trunc | Self::IsInf | Self::IsFinite)
    }
}

/// A function of two values of one dtype, with torch's semantics. Integer arithmetic wraps, and an integer quotient or
/// remainder is 0 if the divisor is 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum BinaryOp {
    /// `a + b`, or the disjunction of bools.
    Add,
    /// `a - b`.
    Subtract,
    /// `a * b`, or the conjunction of bools.
    Multiply,
    /// `a / b`, for floats.
    Divide,
    /// The quotient, rounded toward negative infinity.
    FloorDivide,
    /// The quotient, rounded toward zero.
    TruncDivide,
    /// The remainder that has the sign of `b`.
    Remainder,
    /// The remainder that has the sign of `a`.
    Fmod,
    /// `a^b`. A negative power of an integer other than 1 and -1 is 0.
    Power,
    /// The lesser value, or NaN if either is NaN.
    Minimum,
    /// The greater value, or NaN if either is NaN.
    Maximum,
    /// The angle of the point `(b, a)`.
    Atan2,
    /// `a == b`.
    Equal,
    /// `a != b`.
    NotEqual,
    /// `a < b`.
    Less,
    /// `a <= b`.
    LessEqual,
    /// `a > b`.
    Greater,
    /// `a >= b`.
    GreaterEqual,
    /// The bitwise conjunction.
    And,
    /// The bitwise disjunction.
    Or,
    /// The bitwise exclusive disjunction.
    Xor,
}

impl BinaryOp {
    /// Returns the dtype of the result, or an error if the op does not support two operands of the dtype `operand`.
    pub fn infer_dtype(self, operand: DType) -> Result<DType> {
        let (supported, result) = match self {
            _ if self.is_comparison() => (ALL_DTYPES, DType::Bool),
            Self::Add | Self::Multiply | Self::Minimum | Self::Maximum => (ALL_DTYPES, operand),
            Self::Divide | Self::Atan2 => (DType::FLOATS, operand),
            Self::And | Self::Or | Self::Xor => (BITWISE_DTYPES, operand),
            _ => (NUMERIC_DTYPES, operand),
        };
        check_operand_dtype(self, operand, supported).map(|()| result)
    }

    pub(super) fn is_comparison(self) -> bool {
        matches!(self, Self::Equal | Self::NotEqual | Self::Less | Self::LessEqual | Self::Greater | Self::GreaterEqual)
    }

    pub(super) fn is_discontinuous(self) -> bool {
        self.is_comparison() || matches!(self, Self::FloorDivide | Self::TruncDivide | Self::Remainder | Self::Fmod)
    }
}
