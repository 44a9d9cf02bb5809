//! Reading single values of a strided map of any float dtype.

use half::{bf16, f16};
use ndarray::ArrayView4;

use crate::{
    base::{DType, Element, Result},
    tensor::TensorView,
};

/// The sample, the row and the column of a cell.
pub(super) type Cell = [usize; 3];

/// A host tensor of shape `[batch, height, width, channels]`.
pub(super) enum MapReader<'a> {
    F16(ArrayView4<'a, f16>),
    BF16(ArrayView4<'a, bf16>),
    F32(ArrayView4<'a, f32>),
    F64(ArrayView4<'a, f64>),
}

fn to_array<T: Element>(map: TensorView<'_>) -> Result<ArrayView4<'_, T>> {
    Ok(map.typed::<T>()?.to_ndarray()?.into_dimensionality().expect("a map has four axes"))
}

impl<'a> MapReader<'a> {
    pub fn new(map: TensorView<'a>) -> Result<Self> {
        match map.dtype() {
            DType::F16 => to_array(map).map(Self::F16),
            DType::BF16 => to_array(map).map(Self::BF16),
            DType::F32 => to_array(map).map(Self::F32),
            _ => to_array(map).map(Self::F64),
        }
    }

    #[inline(always)]
    pub fn read(&self, [sample, row, column]: Cell, channel: usize) -> f32 {
        let index = [sample, row, column, channel];
        match self {
            Self::F16(array) => array[index].to_f32(),
            Self::BF16(array) => array[index].to_f32(),
            Self::F32(array) => array[index],
            Self::F64(array) => array[index] as f32,
        }
    }

    pub fn read_channels<const COUNT: usize>(&self, cell: Cell, first_channel: usize) -> [f32; COUNT] {
        std::array::from_fn(|offset| self.read(cell, first_channel + offset))
    }

    /// Returns the offset from `first_channel` and the value of the first maximum of `count` channels. NaN is greatest.
    #[inline(always)]
    pub fn find_max(&self, cell: Cell, first_channel: usize, count: usize) -> (usize, f32) {
        let mut best = (0, self.read(cell, first_channel));
        for offset in 1..count {
            let value = self.read(cell, first_channel + offset);
            if value > best.1 || (value.is_nan() && !best.1.is_nan()) {
                best = (offset, value);
            }
        }
        best
    }
}
