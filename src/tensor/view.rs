//! Borrowed, strided tensors.

use std::{fmt, marker::PhantomData, ptr::NonNull};

use super::{
    Access, Layout, Storage, check,
    cuda_slice::CudaSliceTracker,
    raw_tensor::{RawTensor, raw_tensor_methods},
};
use crate::base::{DType, Device, Dyn, Element, Result, host_memory::try_collect, require};

/// The object that tracks which streams access a view's memory.
#[derive(Clone, Copy)]
pub(crate) enum AccessTracker<'a> {
    /// Host memory that is accessed only during the borrow, or memory that the caller of an `unsafe` constructor
    /// synchronizes.
    Untracked,
    Storage(&'a Storage),
    CudaSlice(CudaSliceTracker<'a>),
}

/// A borrowed, strided tensor on the host or on a device.
///
/// `T` is the element type, which is checked at construction, or [`Dyn`] if it is known only at run time.
///
/// ```
/// use sparsevox::TensorView;
/// let data = [1.0f32, 2.0, 3.0, 4.0, 5.0, 6.0];
/// let column = TensorView::new(&data, &[2, 3])?.slice(1, 2..3)?.squeeze(1)?;
/// assert_eq!(column.to_vec()?, [3.0, 6.0]);
/// # Ok::<(), sparsevox::Error>(())
/// ```
///
/// A view cannot outlive its buffer:
///
/// ```compile_fail,E0505
/// let data = vec![0.0f32; 4];
/// let view = sparsevox::TensorView::new(&data, &[4]).unwrap();
/// drop(data);
/// view.to_vec().unwrap();
/// ```
pub struct TensorView<'a, T = Dyn> {
    pub(crate) raw: RawTensor,
    pub(crate) access_tracker: AccessTracker<'a>,
    element: PhantomData<&'a T>,
}

/// The exclusive, mutable counterpart of [`TensorView`]. Distinct indices address distinct elements.
///
/// No other view of the same memory can exist at the same time:
///
/// ```compile_fail,E0502
/// use sparsevox::{DType, Host, Tensor};
/// let mut tensor = Tensor::zeros(&Host, DType::F32, &[4]).unwrap();
/// let writer = tensor.view_mut::<f32>().unwrap();
/// let reader = tensor.view::<f32>().unwrap();
/// writer.into_slice().unwrap()[0] = reader.to_vec().unwrap()[1];
/// ```
///
/// ```compile_fail,E0382
/// let mut data = [0.0f32; 4];
/// let first = sparsevox::TensorViewMut::new(&mut data, &[4]).unwrap();
/// let second = first;
/// first.into_slice().unwrap()[0] = second.into_slice().unwrap()[0];
/// ```
pub struct TensorViewMut<'a, T = Dyn> {
    pub(crate) raw: RawTensor,
    pub(crate) access_tracker: AccessTracker<'a>,
    element: PhantomData<&'a mut T>,
}

impl<T> Clone for TensorView<'_, T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for TensorView<'_, T> {}

/// Describes the elements of `layout` in a buffer of `len` elements, with index zero at `offset`. Returns an error if
/// an element is out of bounds.
pub(crate) fn make_region_in_buffer<T: Element>(
    buffer: *mut T,
    len: usize,
    device: Device,
    layout: Layout,
    offset: usize,
) -> Result<RawTensor> {
    layout.require_within(offset, len)?;
    Ok(RawTensor { data_ptr: buffer.wrapping_add(offset).cast(), dtype: T::DTYPE, layout, device })
}

/// Returns the row-major layout of `shape`, which must have exactly `len` elements.
pub(crate) fn make_contiguous_layout(shape: &[usize], len: usize) -> Result<Layout> {
    let layout = Layout::contiguous(shape)?;
    require!(layout.len() == len, "shape", "{len} elements, as in the data", "{shape:?}");
    Ok(layout)
}

/// Describes externally owned memory. Unless `layout` is empty, `data_ptr` must be non-null and aligned for `dtype`.
pub(crate) fn make_foreign_region(
    data_ptr: *mut u8,
    dtype: DType,
    layout: Layout,
    device: Device,
) -> Result<RawTensor> {
    let is_aligned = layout.is_empty() || (!data_ptr.is_null() && data_ptr.addr().is_multiple_of(dtype.size()));
    require!(is_aligned, "pointer", "an address aligned for {dtype}", "{data_ptr:p}");
    Ok(RawTensor { data_ptr, dtype, layout, device })
}

impl<'a, T> TensorView<'a, T> {
    pub(crate) fn from_tracked(raw: RawTensor, tracker: AccessTracker<'a>) -> Self {
        Self { raw, access_tracker: tracker, element: PhantomData }
    }

    raw_tensor_methods!();

    /// The same view without its compile-time element type.
    pub fn erase(self) -> TensorView<'a> {
        TensorView::from_tracked(self.raw, self.access_tracker)
    }

    /// Blocks until the host may access the elements, which must be in host memory.
    pub(crate) fn synchronize_for_host(&self, access: Access) -> Result<()> {
        check::arg("tensor", *self).on(Device::Cpu)?;
        match self.access_tracker {
            AccessTracker::Storage(storage) => storage.synchronize_for_host(access),
            _ => Ok(()),
        }
    }
}

impl<'a> TensorView<'a> {
    /// A view of externally owned memory whose element at index zero is at `data_ptr`.
    ///
    /// # Safety
    /// For `'a`, every element that `layout` addresses must be a valid value of `dtype` in one allocation on `device`,
    /// and nothing may write it. Writes to device memory must be ordered before all work that is enqueued with this
    /// view, and the memory must stay valid until that work completes.
    pub unsafe fn from_raw(data_ptr: *const u8, dtype: DType, layout: Layout, device: Device) -> Result<Self> {
        Ok(Self::from_tracked(
            make_foreign_region(data_ptr.cast_mut(), dtype, layout, device)?,
            AccessTracker::Untracked,
        ))
    }

    /// The same view with its element type, or an error that names both dtypes.
    pub fn typed<T: Element>(self) -> Result<TensorView<'a, T>> {
        check::arg("tensor", self).dtype(T::DTYPE)?;
        Ok(TensorView::from_tracked(self.raw, self.access_tracker))
    }
}

impl<'a, T: Element> TensorView<'a, T> {
    /// A row-major view of all of `data`.
    pub fn new(data: &'a [T], shape: &[usize]) -> Result<Self> {
        Self::with_layout(data, make_contiguous_layout(shape, data.len())?, 0)
    }

    /// A view whose element at index zero is `data[offset]`. Returns an error if `layout` is out of bounds.
    pub fn with_layout(data: &'a [T], layout: Layout, offset: usize) -> Result<Self> {
        Ok(Self::from_tracked(
            make_region_in_buffer(data.as_ptr().cast_mut(), data.len(), Device::Cpu, layout, offset)?,
            AccessTracker::Untracked,
        ))
    }

    /// The elements of a contiguous host view. Waits for any stream that is still writing them.
    pub fn as_slice(&self) -> Result<&'a [T]> {
        // SAFETY: the view borrows these elements for `'a`, and no stream is writing them.
        Ok(unsafe { self.get_host_elements(Access::Read)?.as_ref() })
    }

    /// A row-major copy of the elements of a host view.
    pub fn to_vec(&self) -> Result<Vec<T>> {
        try_collect(self.to_ndarray()?.iter().copied())
    }

    fn get_host_elements(&self, access: Access) -> Result<NonNull<[T]>> {
        Ok(NonNull::slice_from_raw_parts(self.erase().get_host_bytes(access)?.cast(), self.layout().len()))
    }
}

impl<'a, T> TensorViewMut<'a, T> {
    pub(crate) fn from_tracked(raw: RawTensor, tracker: AccessTracker<'a>) -> Result<Self> {
        raw.layout.require_no_overlap()?;
        Ok(Self { raw, access_tracker: tracker, element: PhantomData })
    }

    raw_tensor_methods!();

    /// A shared view of the same elements.
    pub fn view(&self) -> TensorView<'_, T> {
        TensorView::from_tracked(self.raw, self.access_tracker)
    }

    /// Reborrows the view with a shorter lifetime, for a call that takes it by value.
    pub fn reborrow(&mut self) -> TensorViewMut<'_, T> {
        TensorViewMut { raw: self.raw, access_tracker: self.access_tracker, element: PhantomData }
    }

    /// The same view without its compile-time element type.
    pub fn erase(self) -> TensorViewMut<'a> {
        TensorViewMut { raw: self.raw, access_tracker: self.access_tracker, element: PhantomData }
    }
}

impl<'a> TensorViewMut<'a> {
    /// A mutable view of externally owned memory whose element at index zero is at `data_ptr`.
    ///
    /// # Safety
    /// The preconditions of [`TensorView::from_raw`] must hold, and for `'a` nothing else may read the elements.
    pub unsafe fn from_raw(data_ptr: *mut u8, dtype: DType, layout: Layout, device: Device) -> Result<Self> {
        Self::from_tracked(make_foreign_region(data_ptr, dtype, layout, device)?, AccessTracker::Untracked)
    }

    /// The same view with its element type, or an error that names both dtypes.
    pub fn typed<T: Element>(self) -> Result<TensorViewMut<'a, T>> {
        self.view().typed::<T>()?;
        Ok(TensorViewMut { raw: self.raw, access_tracker: self.access_tracker, element: PhantomData })
    }
}

impl<'a, T: Element> TensorViewMut<'a, T> {
    /// A row-major view of all of `data`.
    pub fn new(data: &'a mut [T], shape: &[usize]) -> Result<Self> {
        let layout = make_contiguous_layout(shape, data.len())?;
        Self::with_layout(data, layout, 0)
    }

    /// A view whose element at index zero is `data[offset]`. Returns an error if `layout` is out of bounds or overlaps.
    pub fn with_layout(data: &'a mut [T], layout: Layout, offset: usize) -> Result<Self> {
        Self::from_tracked(
            make_region_in_buffer(data.as_mut_ptr(), data.len(), Device::Cpu, layout, offset)?,
            AccessTracker::Untracked,
        )
    }

    /// The elements of a contiguous host view. Waits for any stream that is still using them.
    pub fn into_slice(self) -> Result<&'a mut [T]> {
        // SAFETY: the consumed view borrowed these elements exclusively for `'a`, and no stream is using them.
        Ok(unsafe { self.view().get_host_elements(Access::Write)?.as_mut() })
    }
}

impl<T> fmt::Debug for TensorView<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.raw, f)
    }
}

impl<T> fmt::Debug for TensorViewMut<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.view().fmt(f)
    }
}
