//! Element types, at run time and at compile time.

use std::{fmt, str::FromStr};

use float8::{F8E4M3, F8E5M2};
use half::{bf16, f16};

use super::{Error, Result};

mod sealed {
    pub trait Sealed {}
}

/// A Rust type that a tensor can hold.
pub trait Element: sealed::Sealed + Copy + Send + Sync + 'static {
    /// The corresponding run-time dtype.
    const DTYPE: DType;
}

/// A placeholder for the element type of a view whose dtype is known only at run time.
#[derive(Clone, Copy, Debug)]
pub enum Dyn {}

macro_rules! dtypes {
    ($($(#[$doc:meta])* $variant:ident: $type:ty = $name:literal $(| $alias:literal)*;)+) => {
        /// The type of a tensor's elements. `Display` writes torch's name. `FromStr` accepts that name (with or without
        /// `torch.`), the Rust name and the C name.
        ///
        /// ```
        /// use sparsevox::DType;
        /// assert_eq!("half".parse::<DType>()?, DType::F16);
        /// assert_eq!(DType::F16.to_string(), "float16");
        /// # Ok::<(), sparsevox::Error>(())
        /// ```
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum DType {
            $($(#[$doc])* $variant),+
        }

        impl DType {
            /// Every dtype.
            pub const ALL: &[DType] = &[$(Self::$variant),+];

            /// Bytes per element.
            pub const fn size(self) -> usize {
                match self {
                    $(Self::$variant => size_of::<$type>()),+
                }
            }

            const fn names(self) -> &'static [&'static str] {
                match self {
                    $(Self::$variant => &[$name $(, $alias)*]),+
                }
            }
        }

        $(
            impl sealed::Sealed for $type {}
            impl Element for $type {
                const DTYPE: DType = DType::$variant;
            }
        )+
    };
}

// Kernels receive a dtype as its index in this list: see `cuda/common/types.cuh`.
dtypes! {
    /// IEEE double precision.
    F64: f64 = "float64" | "f64" | "double";
    /// IEEE single precision.
    F32: f32 = "float32" | "f32" | "float";
    /// IEEE half precision.
    F16: f16 = "float16" | "f16" | "half";
    /// Brain floating point.
    BF16: bf16 = "bfloat16" | "bf16";
    /// 8-bit float with 4 exponent bits, 3 mantissa bits and no infinities.
    F8E4M3: F8E4M3 = "float8_e4m3fn" | "f8e4m3" | "e4m3";
    /// 8-bit float with 5 exponent bits and 2 mantissa bits.
    F8E5M2: F8E5M2 = "float8_e5m2" | "f8e5m2" | "e5m2";
    /// Signed 64-bit integer.
    I64: i64 = "int64" | "i64" | "long";
    /// Signed 32-bit integer.
    I32: i32 = "int32" | "i32" | "int";
    /// Signed 16-bit integer.
    I16: i16 = "int16" | "i16" | "short";
    /// Signed byte.
    I8: i8 = "int8" | "i8";
    /// Unsigned byte.
    U8: u8 = "uint8" | "u8";
    /// One byte that is 0 or 1.
    Bool: bool = "bool";
}

impl DType {
    /// The dtypes that ops compute in.
    pub const FLOATS: &[DType] = &[Self::F16, Self::BF16, Self::F32, Self::F64];

    /// The dtype in which values of this dtype are accumulated.
    pub const fn accumulator(self) -> Self {
        match self {
            Self::F16 | Self::BF16 => Self::F32,
            other => other,
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.names()[0])
    }
}

impl FromStr for DType {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let name = text.strip_prefix("torch.").unwrap_or(text);
        let dtype = Self::ALL.iter().find(|dtype| dtype.names().contains(&name));
        dtype
            .copied()
            .ok_or_else(|| Error::argument("dtype", crate::base::format_choices(Self::ALL), format!("{text:?}")))
    }
}
