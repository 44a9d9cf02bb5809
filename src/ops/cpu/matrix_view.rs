//! Reading rows of any float dtype in its accumulator type.

use std::ops::Range;

use bytemuck::cast_slice;
use pulp::Simd;

use super::{Accumulator, to_accumulator};
use crate::{
    base::{DType, Result, host_memory::reserve_total},
    cpu::simd::{CACHE_LINE_BYTES, dispatch, prefetch_range},
    tensor::TensorView,
};

/// A contiguous host tensor of floats, viewed as a matrix whose width is the last axis.
#[derive(Clone, Copy)]
pub(in crate::ops) struct MatrixView<'a> {
    pub(super) bytes: &'a [u8],
    pub dtype: DType,
    pub width: usize,
}

impl<'a> MatrixView<'a> {
    pub fn new(view: TensorView<'a>) -> Result<Self> {
        Ok(Self { bytes: view.as_bytes()?, dtype: view.dtype(), width: view.shape().last().copied().unwrap_or(1) })
    }

    /// Returns all values if they need no conversion.
    #[inline(always)]
    pub fn as_slice<A: Accumulator>(&self) -> Option<&'a [A]> {
        (self.dtype == A::DTYPE).then(|| cast_slice(self.bytes))
    }

    /// Fills `destination` with the values from the start of `row`.
    #[inline(always)]
    pub fn read<A: Accumulator>(&self, row: usize, destination: &mut [A]) {
        self.read_from(row * self.width, destination);
    }

    /// Fills `destination` with the values from `first_element`.
    #[inline(always)]
    pub fn read_from<A: Accumulator>(&self, first_element: usize, destination: &mut [A]) {
        to_accumulator(self.dtype, self.get_bytes(first_element, destination.len()), destination);
    }

    /// Returns the bytes of `len` elements from `first_element`.
    #[inline(always)]
    pub fn get_bytes(&self, first_element: usize, len: usize) -> &'a [u8] {
        let size = self.dtype.size();
        &self.bytes[first_element * size..][..len * size]
    }

    /// Reserves the capacity of `scratch` that [`MatrixView::get_rows`] requires for `row_count` rows.
    pub fn reserve_scratch<A: Accumulator>(&self, row_count: usize, scratch: &mut Vec<A>) -> Result<()> {
        if self.dtype == A::DTYPE { Ok(()) } else { reserve_total(scratch, row_count * self.width) }
    }

    /// Returns the unconverted bytes of the matrix, and the bytes per row.
    #[inline(always)]
    pub fn as_bytes_with_pitch(&self) -> (&'a [u8], usize) {
        (self.bytes, self.width * self.dtype.size())
    }

    /// Converts the row at each of the element `offsets` to a row of `destination`, whose rows are `pitch` elements
    /// apart.
    pub fn gather_rows<A: Accumulator, S: Simd>(&self, offsets: &[usize], destination: &mut [A], pitch: usize) {
        #[cfg(target_arch = "x86_64")]
        if self.dtype.size() == 2 && self.width.is_multiple_of(16) && super::half_convert::has_avx2_f16c() {
            let has_avx512 = size_of::<S::f32s>() == 64 && is_x86_feature_detected!("avx512f");
            let gather = if has_avx512 {
                super::half_convert::gather_rows_avx512
            } else {
                super::half_convert::gather_rows_avx2
            };
            // SAFETY: AVX2 and F16C are detected above, and so is AVX-512F if `gather_rows_avx512` is selected.
            return unsafe { gather(*self, offsets, bytemuck::cast_slice_mut(destination), pitch) };
        }
        dispatch!(for (index, &offset) in offsets.iter().enumerate() {
            self.read_from(offset, &mut destination[index * pitch..][..self.width]);
        })
    }

    /// Prefetches `row`, which may be out of bounds.
    #[inline(always)]
    pub fn prefetch(&self, row: usize) {
        let (bytes, row_bytes) = self.as_bytes_with_pitch();
        prefetch_range(bytes.as_ptr().wrapping_add(row.wrapping_mul(row_bytes)), row_bytes.min(16 * CACHE_LINE_BYTES));
    }

    /// Returns consecutive `rows`, converted into `scratch` if necessary. The caller reserves the capacity of
    /// `scratch`.
    #[inline(always)]
    pub fn get_rows<'b, A: Accumulator>(&'b self, rows: Range<usize>, scratch: &'b mut Vec<A>) -> &'b [A] {
        if let Some(values) = self.as_slice() {
            return &values[rows.start * self.width..rows.end * self.width];
        }
        scratch.resize(rows.len() * self.width, A::zero());
        self.read(rows.start, scratch);
        scratch
    }

    /// Returns one row, like [`MatrixView::get_rows`].
    #[inline(always)]
    pub fn get_row<'b, A: Accumulator>(&'b self, row: usize, scratch: &'b mut Vec<A>) -> &'b [A] {
        self.get_rows(row..row + 1, scratch)
    }
}
