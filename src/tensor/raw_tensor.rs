//! The pointer, dtype, layout and device that views and owned tensors share, and their layout transformations.

use std::fmt;

use super::Layout;
use crate::base::{DType, Device};

#[derive(Clone, Copy)]
pub(crate) struct RawTensor {
    /// The address of the element at index zero.
    pub data_ptr: *mut u8,
    pub dtype: DType,
    pub layout: Layout,
    pub device: Device,
}

// SAFETY: this type never dereferences its pointer. The view or tensor that contains it controls access.
unsafe impl Send for RawTensor {}
// SAFETY: a shared reference exposes only the address, and gives no access to the elements.
unsafe impl Sync for RawTensor {}

impl RawTensor {
    /// Replaces the layout, and advances the pointer by `offset` elements.
    pub fn with_layout(&self, (layout, offset): (Layout, isize)) -> Self {
        Self { data_ptr: self.data_ptr.wrapping_offset(offset * self.dtype.size() as isize), layout, ..*self }
    }
}

impl fmt::Display for RawTensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {} on {}", self.dtype, self.layout, self.device)
    }
}

/// Defines the accessors and the zero-copy layout transformations of a type with a `raw` field.
macro_rules! raw_tensor_methods {
    () => {
        /// The type of the elements.
        pub fn dtype(&self) -> $crate::base::DType {
            self.raw.dtype
        }

        /// The device that stores the elements.
        pub fn device(&self) -> $crate::base::Device {
            self.raw.device
        }

        /// The shape and strides.
        pub fn layout(&self) -> &$crate::tensor::Layout {
            &self.raw.layout
        }

        /// The size of each axis.
        pub fn shape(&self) -> &[usize] {
            self.raw.layout.shape()
        }

        /// The address of the element at index zero, in host or device memory.
        pub fn as_ptr(&self) -> *const u8 {
            self.raw.data_ptr
        }

        /// Changes the shape without a copy. Returns an error if `shape` has a different element count, or cannot be
        /// expressed by strides over the same memory.
        pub fn reshape(mut self, shape: &[usize]) -> $crate::base::Result<Self> {
            self.raw = self.raw.with_layout(self.layout().reshape(shape)?);
            Ok(self)
        }

        /// Removes `axis`, which must have size 1.
        pub fn squeeze(mut self, axis: usize) -> $crate::base::Result<Self> {
            self.raw = self.raw.with_layout(self.layout().squeeze(axis)?);
            Ok(self)
        }

        /// Restricts `axis` to the indices in `range`.
        pub fn slice(mut self, axis: usize, range: std::ops::Range<usize>) -> $crate::base::Result<Self> {
            self.raw = self.raw.with_layout(self.layout().slice(axis, range)?);
            Ok(self)
        }

        /// Reverses the order of the elements along `axis`.
        pub fn flip(mut self, axis: usize) -> $crate::base::Result<Self> {
            self.raw = self.raw.with_layout(self.layout().flip(axis)?);
            Ok(self)
        }

        /// Reorders the axes: new axis `i` is old axis `axes[i]`.
        pub fn permute(mut self, axes: &[usize]) -> $crate::base::Result<Self> {
            self.raw = self.raw.with_layout(self.layout().permute(axes)?);
            Ok(self)
        }
    };
}
pub(crate) use raw_tensor_methods;
