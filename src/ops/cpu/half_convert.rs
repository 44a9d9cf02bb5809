//! Conversion of 16-bit float slices to and from f32. The `half` crate makes a call for every eight values, so x86-64
//! uses F16C directly.

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::*;
use std::mem::MaybeUninit;

use half::{f16, slice::HalfFloatSliceExt};

use crate::base::host_memory::init_filled;
#[cfg(target_arch = "x86_64")]
use {super::MatrixView, crate::base::DType};

/// If the CPU has F16C, converts all values with the intrinsic `$convert` and returns from the function.
macro_rules! return_with_f16c {
    ($source:ident: $source_type:ty, $destination:ident: $destination_type:ty, $convert:expr) => {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("f16c") {
            #[target_feature(enable = "f16c")]
            fn convert_all(source: &[$source_type], destination: &mut [MaybeUninit<$destination_type>]) {
                let convert = |source: [$source_type; 8]| -> [$destination_type; 8] {
                    bytemuck::cast($convert(bytemuck::cast(source)))
                };
                let ((source, source_tail), (destination, destination_tail)) =
                    (source.as_chunks::<8>(), destination.as_chunks_mut::<8>());
                for (destination, &source) in destination.iter_mut().zip(source) {
                    destination.write_copy_of_slice(&convert(source));
                }
                for (destination, &source) in destination_tail.iter_mut().zip(source_tail) {
                    destination.write(convert([source; 8])[0]);
                }
            }

            // SAFETY: the CPU has F16C, as just detected.
            return unsafe { convert_all($source, $destination) };
        }
    };
}

/// Initializes `destination`, which has the length of `source`.
#[inline]
pub(super) fn to_accumulator(source: &[f16], destination: &mut [MaybeUninit<f32>]) {
    return_with_f16c!(source: f16, destination: f32, _mm256_cvtph_ps);
    source.convert_to_f32_slice(init_filled(destination, 0.0));
}

/// Initializes `destination`, which has the length of `source`. Rounds to the nearest value, and ties to even.
#[inline]
pub(super) fn from_accumulator(source: &[f32], destination: &mut [MaybeUninit<f16>]) {
    return_with_f16c!(source: f32, destination: f16, _mm256_cvtps_ph::<0>);
    init_filled(destination, f16::ZERO).convert_from_f32_slice(source);
}

/// Whether the CPU has the features that [`convert_8_to_f32`] needs.
#[cfg(target_arch = "x86_64")]
pub(in crate::ops) fn has_avx2_f16c() -> bool {
    is_x86_feature_detected!("avx2") && is_x86_feature_detected!("f16c")
}

/// Converts eight f16 or bf16 values to f32.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2,f16c")]
#[inline]
pub(in crate::ops) fn convert_8_to_f32(dtype: DType, values: __m128i) -> __m256 {
    match dtype {
        DType::F16 => _mm256_cvtph_ps(values),
        _ => _mm256_castsi256_ps(_mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(values))),
    }
}

/// [`MatrixView::gather_rows`] for 16-bit rows whose width is a multiple of 16, with the conversion inlined.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2,f16c")]
pub(super) fn gather_rows_avx2(matrix: MatrixView, offsets: &[usize], destination: &mut [f32], pitch: usize) {
    gather_rows_with(matrix, offsets, destination, pitch, |dtype, source| {
        let [low, high]: [__m128i; 2] = bytemuck::cast(source);
        bytemuck::cast([convert_8_to_f32(dtype, low), convert_8_to_f32(dtype, high)])
    })
}

/// [`gather_rows_avx2`] with 512-bit vectors.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx512f")]
pub(super) fn gather_rows_avx512(matrix: MatrixView, offsets: &[usize], destination: &mut [f32], pitch: usize) {
    gather_rows_with(matrix, offsets, destination, pitch, |dtype, source| match dtype {
        DType::F16 => bytemuck::cast(_mm512_cvtph_ps(bytemuck::cast(source))),
        _ => bytemuck::cast(_mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(bytemuck::cast(source)))),
    })
}

#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn gather_rows_with(
    matrix: MatrixView,
    offsets: &[usize],
    destination: &mut [f32],
    pitch: usize,
    convert: impl Fn(DType, [u8; 32]) -> [f32; 16],
) {
    macro_rules! convert_rows {
        ($dtype:expr, $width:expr) => {
            for (&offset, destination) in offsets.iter().zip(destination.chunks_exact_mut(pitch)) {
                let source = matrix.bytes[2 * offset..][..2 * $width].as_chunks::<32>().0;
                for (destination, &source) in destination[..$width].as_chunks_mut::<16>().0.iter_mut().zip(source) {
                    *destination = convert($dtype, source);
                }
            }
        };
    }
    // A constant width of 16 removes the inner loop.
    match (matrix.dtype, matrix.width) {
        (DType::F16, 16) => convert_rows!(DType::F16, 16),
        (DType::F16, width) => convert_rows!(DType::F16, width),
        (_, 16) => convert_rows!(DType::BF16, 16),
        (_, width) => convert_rows!(DType::BF16, width),
    }
}
