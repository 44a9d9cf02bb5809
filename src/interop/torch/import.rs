//! Conversion from tch tensors.

use std::{ffi::CStr, sync::Mutex};

use super::{TorchGpu, classify_allocation_error, ffi, get_dtype, record_stream};
use crate::{
    base::{DType, Device, Element, Error, Result},
    launch::GpuContext,
    tensor::{Allocation, Layout, Tensor, TensorView, TensorViewMut},
};

/// Keeps imported memory alive. It is private, so that [`Tensor::owner`] cannot expose the tch tensor.
struct ImportedTensor {
    _tensor: Mutex<tch::Tensor>,
}

/// Checks that `tensor` is strided memory with a dtype in `accepted`, and returns its dtype and device.
fn validate_tensor(tensor: &tch::Tensor, accepted: &[DType]) -> Result<(DType, Device)> {
    // SAFETY: the tensor is alive, and the function returns null or a static C string.
    let unsupported_reason = unsafe {
        ffi::sparsevox_torch_get_unsupported_reason(tensor.as_ptr()).as_ref().map(|text| CStr::from_ptr(text))
    };
    if let Some(unsupported_reason) = unsupported_reason {
        return Err(Error::argument(
            "tensor",
            "a strided tensor on the host or a GPU",
            unsupported_reason.to_string_lossy(),
        ));
    }
    let device = if let tch::Device::Cuda(ordinal) = tensor.device() { Device::Cuda(ordinal) } else { Device::Cpu };
    Ok((get_dtype(tensor, accepted)?, device))
}

/// Returns the storage and layout of a tensor that passed `validate_tensor`.
fn get_storage_and_layout(tensor: &tch::Tensor, device: Device, unshare: bool) -> Result<(ffi::StorageInfo, Layout)> {
    let mut storage_info = ffi::StorageInfo { base_ptr: std::ptr::null_mut(), byte_count: 0, offset: 0 };
    // SAFETY: both pointers are to live values, and the function returns null or a C string.
    unsafe { ffi::check_message(ffi::sparsevox_torch_get_storage(tensor.as_ptr(), unshare, &mut storage_info)) }
        .map_err(|error| classify_allocation_error(error, storage_info.byte_count, device))?;
    let layout = Layout::from_i64(&tensor.size(), &tensor.stride())?;
    // torch lets an empty tensor start beyond its storage.
    Ok((ffi::StorageInfo { offset: if layout.is_empty() { 0 } else { storage_info.offset }, ..storage_info }, layout))
}

/// Returns the data pointer, layout and device of a tensor of `T`.
fn get_raw_parts<T: Element>(tensor: &tch::Tensor) -> Result<(*mut u8, Layout, Device)> {
    let (_, device) = validate_tensor(tensor, &[T::DTYPE])?;
    let (storage_info, layout) = get_storage_and_layout(tensor, device, true)?;
    layout.require_within(storage_info.offset, storage_info.byte_count / size_of::<T>())?;
    Ok((storage_info.base_ptr.wrapping_add(storage_info.offset * size_of::<T>()), layout, device))
}

impl Tensor {
    /// A read-only tensor over a tch tensor's memory, with the same strides. No later call to tch can free or move it.
    ///
    /// - On a GPU its accesses are ordered after torch's current stream. torch's later writes are visible in it, and
    ///   growing the tch tensor's storage is an error from now on.
    /// - On the host its elements can be borrowed, so they never change: torch copies on write while this
    ///   tensor is alive. Memory that is pinned, or that torch did not allocate, is copied immediately.
    /// - Bools are copied, because torch allows any byte in one.
    pub fn from_tch(tensor: &tch::Tensor) -> Result<Self> {
        let (dtype, device) = validate_tensor(tensor, DType::ALL)?;
        // A separate `TensorImpl`, which `set_` on the caller's tensor does not modify.
        let alias = tensor.f_detach()?;
        let owner = match (dtype, device) {
            // Not `f_ne(0)`: tch panics if a call with a scalar argument fails.
            (DType::Bool, _) => alias.f_view_dtype(tch::Kind::Uint8)?.f_to_kind(tch::Kind::Bool),
            (_, Device::Cpu) => alias.f_internal_lazy_clone().or_else(|_| alias.f_alias_copy()),
            // Not copy-on-write here: torch would make the copy on the default stream, out of order with the others.
            (_, Device::Cuda(_)) => Ok(alias),
        };
        let owner = owner.map_err(|error| classify_allocation_error(error, tensor.numel() * dtype.size(), device))?;
        let (ffi::StorageInfo { base_ptr, byte_count, offset }, layout) =
            get_storage_and_layout(&owner, device, device != Device::Cpu)?;
        let allocation = match device {
            // SAFETY: nothing else can access `owner`, and torch does not write memory that a lazy clone shares.
            Device::Cpu => unsafe {
                Allocation::new(base_ptr, byte_count, device, ImportedTensor { _tensor: Mutex::new(owner) })
            },
            Device::Cuda(ordinal) => {
                let stream = TorchGpu::new(ordinal)?.stream()?;
                record_stream(&owner)?;
                // SAFETY: `owner` keeps the storage alive, it cannot be resized, and torch orders its reuse after the
                // recorded stream. No Rust reference to device memory exists that a write by torch could invalidate.
                unsafe {
                    ffi::sparsevox_torch_forbid_resizing(owner.as_ptr());
                    Allocation::on_stream(base_ptr, byte_count, stream, ImportedTensor { _tensor: Mutex::new(owner) })
                }
            }
        };
        // SAFETY: every bit pattern is valid for every dtype except bool, and bools were converted to 0 or 1.
        unsafe { Self::from_allocation(allocation, dtype, layout, offset, false) }
    }
}

impl<'a, T: Element> TensorView<'a, T> {
    /// A view of a tch tensor with the same strides, or an error that names both dtypes. It does not modify `tensor`.
    ///
    /// ```compile_fail,E0505
    /// let tensor = tch::Tensor::from_slice(&[1i32]);
    /// let view = unsafe { sparsevox::TensorView::<i32>::from_tch(&tensor) }.unwrap();
    /// drop(tensor);
    /// view.to_vec().unwrap();
    /// ```
    ///
    /// # Safety
    /// tch writes through shared references and aliases, so the borrow is not sufficient: for `'a` the storage must not
    /// be written, resized, replaced or given to [`Tensor::from_tch`]. Bools must be 0 or 1. A device view must be
    /// used on a stream on which torch could use the tensor, as it is with [`TorchGpu`].
    pub unsafe fn from_tch(tensor: &'a tch::Tensor) -> Result<Self> {
        let (data_ptr, layout, device) = get_raw_parts::<T>(tensor)?;
        // SAFETY: `get_raw_parts` checked that the elements are within the storage. The caller guarantees that they are
        // valid, not written for `'a`, and ordered on the streams that use the view.
        unsafe { TensorView::from_raw(data_ptr, T::DTYPE, layout, device) }?.typed()
    }
}

impl<'a, T: Element> TensorViewMut<'a, T> {
    /// A writable view of a tch tensor whose elements do not overlap. Autograd does not see the writes.
    ///
    /// # Safety
    /// The preconditions of [`TensorView::from_tch`] must hold, and for `'a` no alias may read the elements.
    pub unsafe fn from_tch(tensor: &'a mut tch::Tensor) -> Result<Self> {
        let (data_ptr, layout, device) = get_raw_parts::<T>(tensor)?;
        // SAFETY: `get_raw_parts` checked that the elements are within the storage. The caller guarantees that they are
        // valid, not accessed through an alias for `'a`, and ordered on the streams that use the view.
        unsafe { TensorViewMut::from_raw(data_ptr, T::DTYPE, layout, device) }?.typed()
    }
}
