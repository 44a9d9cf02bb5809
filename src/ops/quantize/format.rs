//! The 8-bit number formats.

use std::{fmt, ops::RangeInclusive, str::FromStr};

use float8::F8E4M3;
use serde::{Deserialize, Serialize};

use crate::base::{DType, Error, Result};

/// The 8-bit type of a quantized layer's features and weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Precision {
    /// Signed integers, with exact 32-bit sums.
    Int8,
    /// Floats with 4 exponent bits and 3 mantissa bits (e4m3). A GPU needs compute capability 8.9 or later.
    Fp8,
}

impl Precision {
    /// The dtype that stores the values.
    pub fn dtype(self) -> DType {
        match self {
            Self::Int8 => DType::I8,
            Self::Fp8 => DType::F8E4M3,
        }
    }

    /// The stored value that represents the end of a range.
    pub fn max_value(self) -> f32 {
        match self {
            Self::Int8 => 127.0,
            Self::Fp8 => 448.0,
        }
    }

    /// Returns the precision that `dtype` stores.
    pub(crate) fn from_dtype(dtype: DType) -> Option<Self> {
        [Self::Int8, Self::Fp8].into_iter().find(|precision| precision.dtype() == dtype)
    }

    /// Rounds `value` to nearest even, and saturates it, as `cuda/ptx/quantize.cuh` does. In int8, NaN becomes 0.
    #[inline(always)]
    pub(crate) fn encode_value(self, value: f32) -> u8 {
        match self {
            Self::Int8 => (value.round_ties_even() as i8).cast_unsigned(),
            Self::Fp8 => F8E4M3::from_f32(value.clamp(-self.max_value(), self.max_value())).to_bits(),
        }
    }

    pub(crate) fn decode_value(self, byte: u8) -> f32 {
        match self {
            Self::Int8 => byte.cast_signed().into(),
            Self::Fp8 => F8E4M3::from_bits(byte).to_f32(),
        }
    }
}

/// How 8-bit values represent real ones.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct QuantizedFormat {
    pub precision: Precision,
    /// The magnitude that maps to [`Precision::max_value`].
    pub range: f32,
}

impl QuantizedFormat {
    /// The ranges for which a scale, its reciprocal and the product of two scales are finite and nonzero in f32.
    pub const VALID_RANGES: RangeInclusive<f32> = 1e-15..=1e15;

    /// Clamps `range` to the valid ones.
    pub fn new(precision: Precision, range: f32) -> Self {
        Self { precision, range: range.clamp(*Self::VALID_RANGES.start(), *Self::VALID_RANGES.end()) }
    }

    /// Returns the factor from a stored value to a real one.
    pub fn get_scale(self) -> f32 {
        self.range / self.precision.max_value()
    }

    /// Returns the factor from a real value to a stored one.
    pub fn get_multiplier(self) -> f32 {
        self.precision.max_value() / self.range
    }
}

impl fmt::Display for Precision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Int8 => "int8",
            Self::Fp8 => "fp8",
        })
    }
}

impl FromStr for Precision {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let precision = [Self::Int8, Self::Fp8].into_iter().find(|precision| precision.to_string() == text);
        precision.ok_or_else(|| Error::argument("precision", "int8 or fp8", format!("{text:?}")))
    }
}
