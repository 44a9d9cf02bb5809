//! Zero-copy conversions between tensor views and ndarray views.

use ndarray::{ArrayView, ArrayViewD, ArrayViewMut, ArrayViewMutD, Axis, Dimension, IxDyn, ShapeBuilder, StrideShape};

use crate::{
    base::{Device, Element, Error, Result},
    tensor::{Access, AccessTracker, Layout, TensorView, TensorViewMut, raw_tensor::RawTensor},
};

fn make_host_region<T: Element>(data_ptr: *mut T, shape: &[usize], strides: &[isize]) -> Result<RawTensor> {
    Ok(RawTensor {
        data_ptr: data_ptr.cast(),
        dtype: T::DTYPE,
        layout: Layout::strided(shape, strides)?,
        device: Device::Cpu,
    })
}

/// Returns the shape with non-negative strides and the lowest address, which ndarray's constructors require, and the
/// axes to invert afterwards.
fn normalize_strides<T>(raw: &RawTensor) -> (StrideShape<IxDyn>, *mut T, impl Iterator<Item = Axis> + '_) {
    let layout = &raw.layout;
    // `Layout` allows any stride for an axis of size 1, and ndarray does not.
    let normalize_stride = |(&size, stride): (&usize, &isize)| if size > 1 { stride.unsigned_abs() } else { 0 };
    let strides: Vec<usize> = layout.shape().iter().zip(layout.strides()).map(normalize_stride).collect();
    let inverted_axes =
        (0..strides.len()).filter(|&axis| layout.strides()[axis] < 0 && layout.shape()[axis] > 1).map(Axis);
    if layout.is_empty() {
        return (IxDyn(layout.shape()).into(), std::ptr::dangling_mut(), inverted_axes);
    }
    let lowest_address = raw.data_ptr.cast::<T>().wrapping_offset(layout.span().start);
    (IxDyn(layout.shape()).strides(IxDyn(&strides)), lowest_address, inverted_axes)
}

impl<'a, T: Element, D: Dimension> TryFrom<ArrayView<'a, T, D>> for TensorView<'a, T> {
    type Error = Error;

    fn try_from(array: ArrayView<'a, T, D>) -> Result<Self> {
        Ok(Self::from_tracked(
            make_host_region(array.as_ptr().cast_mut(), array.shape(), array.strides())?,
            AccessTracker::Untracked,
        ))
    }
}

impl<'a, T: Element, D: Dimension> TryFrom<ArrayViewMut<'a, T, D>> for TensorViewMut<'a, T> {
    type Error = Error;

    fn try_from(mut array: ArrayViewMut<'a, T, D>) -> Result<Self> {
        Self::from_tracked(
            make_host_region(array.as_mut_ptr(), array.shape(), array.strides())?,
            AccessTracker::Untracked,
        )
    }
}

impl<'a, T: Element> TensorView<'a, T> {
    /// A host view as an ndarray view. Waits for any stream that is still writing it.
    pub fn to_ndarray(&self) -> Result<ArrayViewD<'a, T>> {
        self.synchronize_for_host(Access::Read)?;
        let (shape, lowest_address, inverted_axes) = normalize_strides::<T>(&self.raw);
        // SAFETY: these are the view's own elements, aligned and borrowed for `'a`, and `Layout` bounds their offsets.
        let mut array = unsafe { ArrayView::from_shape_ptr(shape, lowest_address) };
        inverted_axes.for_each(|axis| array.invert_axis(axis));
        Ok(array)
    }
}

impl<'a, T: Element> TensorViewMut<'a, T> {
    /// A host view as a mutable ndarray view. Waits for any stream that is still using it.
    pub fn into_ndarray(self) -> Result<ArrayViewMutD<'a, T>> {
        self.view().synchronize_for_host(Access::Write)?;
        let (shape, lowest_address, inverted_axes) = normalize_strides::<T>(&self.raw);
        // SAFETY: the elements are aligned, borrowed exclusively for `'a` and do not overlap, and `Layout` bounds their
        // offsets.
        let mut array = unsafe { ArrayViewMut::from_shape_ptr(shape, lowest_address) };
        inverted_axes.for_each(|axis| array.invert_axis(axis));
        Ok(array)
    }
}
