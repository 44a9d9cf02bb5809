//! Accessors for tensors whose dtype is known only at run time: fixed-rank shapes, alignment and raw bytes.

use std::{mem::MaybeUninit, ptr::NonNull};

use super::{Access, Tensor, TensorView, TensorViewMut, check::arg};
use crate::base::{Device, Element, Result};

impl<'a> TensorView<'a> {
    /// Returns the shape as an array. Panics if the rank is not `RANK`.
    pub(crate) fn shape_array<const RANK: usize>(&self) -> [usize; RANK] {
        *self.shape().as_array().expect("the rank of the view equals RANK")
    }

    /// Whether the view is contiguous and, on a GPU, aligned to 16 bytes, so that ops need not copy it.
    pub(crate) fn is_contiguous_aligned(&self) -> bool {
        self.layout().is_contiguous() && (self.device() == Device::Cpu || self.as_ptr().addr().is_multiple_of(16))
    }

    /// Synchronizes for `access` and returns the bytes of a contiguous host view. The pointer is aligned for the dtype
    /// even if the view is empty.
    pub(super) fn get_host_bytes(&self, access: Access) -> Result<NonNull<[u8]>> {
        arg("tensor", *self).contiguous()?;
        self.synchronize_for_host(access)?;
        let data_ptr = NonNull::new(self.raw.data_ptr).filter(|_| !self.layout().is_empty());
        let data_ptr = data_ptr.unwrap_or(NonNull::<u64>::dangling().cast());
        Ok(NonNull::slice_from_raw_parts(data_ptr, self.layout().len() * self.dtype().size()))
    }

    pub(crate) fn as_bytes(&self) -> Result<&'a [u8]> {
        // SAFETY: the view borrows these bytes for `'a`, and no stream is writing them.
        Ok(unsafe { self.get_host_bytes(Access::Read)?.as_ref() })
    }
}

impl<'a> TensorViewMut<'a> {
    /// Returns the bytes of a contiguous host view. The caller must write only valid values of the dtype.
    pub(crate) fn into_bytes(self) -> Result<&'a mut [u8]> {
        // SAFETY: the consumed view borrowed these bytes exclusively for `'a`, and no stream is using them.
        Ok(unsafe { self.view().get_host_bytes(Access::Write)?.as_mut() })
    }
}

impl Tensor {
    /// The bytes of a contiguous host tensor from [`Tensor::allocate_uninit`], for the caller to initialize.
    pub(crate) fn as_uninit_bytes(&mut self) -> Result<&mut [MaybeUninit<u8>]> {
        self.as_uninit_slice_of()
    }

    /// The elements of a contiguous host tensor from [`Tensor::allocate_uninit`], for the caller to initialize.
    pub(crate) fn as_uninit_slice<T: Element>(&mut self) -> Result<&mut [MaybeUninit<T>]> {
        self.view::<T>()?;
        self.as_uninit_slice_of()
    }

    /// `T` must be `u8` or the element type.
    fn as_uninit_slice_of<T>(&mut self) -> Result<&mut [MaybeUninit<T>]> {
        let bytes = self.erased_mut()?.view().get_host_bytes(Access::Write)?;
        // SAFETY: `erased_mut` has checked that `self` alone owns the bytes, no stream uses them, they are aligned for
        // the element type, and `MaybeUninit` accepts any contents.
        Ok(unsafe { NonNull::slice_from_raw_parts(bytes.cast(), bytes.len() / size_of::<T>()).as_mut() })
    }
}
