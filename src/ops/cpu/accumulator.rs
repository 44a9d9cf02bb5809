//! Accumulator types, and conversion between them and the storage dtypes.

use std::mem::MaybeUninit;

use bytemuck::{Pod, cast_slice};
use half::bf16;
use pulp::Simd;

use super::{half_convert, math::Transcendental};
use crate::base::{
    DType, Element,
    host_memory::{as_uninit, cast_uninit},
};

/// An accumulator type, with its SIMD vector type.
pub(in crate::ops) trait Accumulator:
    Element + Pod + Default + num_traits::Float + std::ops::AddAssign + Into<f64> + Transcendental
{
    type Vector<S: Simd>: Pod;

    fn from_f64(value: f64) -> Self;
    fn splat<S: Simd>(self, simd: S) -> Self::Vector<S>;
    fn simd_add<S: Simd>(simd: S, a: Self::Vector<S>, b: Self::Vector<S>) -> Self::Vector<S>;
    /// `a * b + c`.
    fn simd_mul_add<S: Simd>(simd: S, a: Self::Vector<S>, b: Self::Vector<S>, c: Self::Vector<S>) -> Self::Vector<S>;
}

macro_rules! impl_accumulator {
    ($type:ty, $vector:ident, $splat:ident, $add:ident, $mul:ident, $mul_add:ident) => {
        impl Accumulator for $type {
            type Vector<S: Simd> = S::$vector;

            #[inline(always)]
            fn from_f64(value: f64) -> Self {
                value as Self
            }

            #[inline(always)]
            fn splat<S: Simd>(self, simd: S) -> S::$vector {
                simd.$splat(self)
            }

            #[inline(always)]
            fn simd_add<S: Simd>(simd: S, a: S::$vector, b: S::$vector) -> S::$vector {
                simd.$add(a, b)
            }

            #[inline(always)]
            fn simd_mul_add<S: Simd>(simd: S, a: S::$vector, b: S::$vector, c: S::$vector) -> S::$vector {
                // Portable vectors would emulate the fused operation in software.
                if const { size_of::<S::$vector>() == 16 && !cfg!(target_arch = "aarch64") } {
                    return simd.$add(simd.$mul(a, b), c);
                }
                simd.$mul_add(a, b, c)
            }
        }
    };
}
impl_accumulator!(f32, f32s, splat_f32s, add_f32s, mul_f32s, mul_add_e_f32s);
impl_accumulator!(f64, f64s, splat_f64s, add_f64s, mul_f64s, mul_add_e_f64s);

/// Calls a function whose one type parameter is the accumulator of a dtype.
macro_rules! dispatch_accumulator {
    ($dtype:expr, $($function:ident)::+($($argument:expr),*)) => {
        match $dtype {
            $crate::base::DType::F64 => $($function)::+::<f64>($($argument),*),
            _ => $($function)::+::<f32>($($argument),*),
        }
    };
}
pub(in crate::ops) use dispatch_accumulator;

/// Converts `dtype` to its accumulator, and initializes all of `destination`. It panics unless both have as many
/// elements.
#[inline(always)]
pub(in crate::ops) fn to_accumulator_uninit<A: Accumulator>(
    dtype: DType,
    source: &[u8],
    destination: &mut [MaybeUninit<A>],
) {
    assert!(source.len() == destination.len() * dtype.size());
    match dtype {
        DType::F16 => half_convert::to_accumulator(cast_slice(source), cast_uninit(destination)),
        DType::BF16 => {
            let pairs = cast_uninit::<A, u32>(destination).iter_mut().zip(cast_slice::<u8, u16>(source));
            pairs.for_each(|(destination, &source)| *destination = MaybeUninit::new(u32::from(source) << 16));
        }
        _ => _ = cast_uninit(destination).write_copy_of_slice(source),
    }
}

/// Converts an accumulator to `dtype`, and initializes all of `destination`. It panics unless both have as many
/// elements.
#[inline(always)]
pub(in crate::ops) fn from_accumulator_uninit<A: Accumulator>(
    dtype: DType,
    source: &[A],
    destination: &mut [MaybeUninit<u8>],
) {
    assert!(destination.len() == source.len() * dtype.size());
    match dtype {
        DType::F16 => half_convert::from_accumulator(cast_slice(source), cast_uninit(destination)),
        DType::BF16 => {
            let pairs = cast_uninit::<u8, bf16>(destination).iter_mut().zip(cast_slice::<A, f32>(source));
            pairs.for_each(|(destination, &source)| *destination = MaybeUninit::new(bf16::from_f32(source)));
        }
        _ => _ = destination.write_copy_of_slice(cast_slice(source)),
    }
}

/// [`to_accumulator_uninit`] into initialized memory.
#[inline(always)]
pub(in crate::ops) fn to_accumulator<A: Accumulator>(dtype: DType, source: &[u8], destination: &mut [A]) {
    // SAFETY: `to_accumulator_uninit` writes only initialized values.
    to_accumulator_uninit(dtype, source, unsafe { as_uninit(destination) });
}

/// [`from_accumulator_uninit`] into initialized memory.
#[inline(always)]
pub(in crate::ops) fn from_accumulator<A: Accumulator>(dtype: DType, source: &[A], destination: &mut [u8]) {
    // SAFETY: `from_accumulator_uninit` writes only initialized values.
    from_accumulator_uninit(dtype, source, unsafe { as_uninit(destination) });
}
