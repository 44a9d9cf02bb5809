//! `bridge.cpp`, and the few functions of torch's stable C interface that tch does not wrap.
//!
//! The CUDA functions are linked, not loaded at run time. That keeps `libtorch_cuda` in every program that can call
//! them. Otherwise the linker drops it, and torch cannot use the GPU.

use std::ffi::{CStr, c_char, c_int, c_void};

use cudarc::driver::sys::CUstream;
use torch_sys::C_tensor;

use crate::base::{Error, Result};

/// A tensor's storage, and the tensor's `offset` into it in elements.
#[repr(C)]
pub struct StorageInfo {
    pub base_ptr: *mut u8,
    pub byte_count: usize,
    pub offset: usize,
}

unsafe extern "C" {
    pub fn sparsevox_torch_get_unsupported_reason(tensor: *const C_tensor) -> *const c_char;
    pub fn sparsevox_torch_get_storage(
        tensor: *const C_tensor,
        unshare: bool,
        storage_info: *mut StorageInfo,
    ) -> *const c_char;
    pub fn sparsevox_torch_forbid_resizing(tensor: *const C_tensor);
    pub fn sparsevox_torch_record_stream(tensor: *const C_tensor) -> *const c_char;

    pub safe fn aoti_torch_layout_strided() -> i32;
    pub safe fn aoti_torch_device_type_cpu() -> i32;
    pub safe fn aoti_torch_device_type_cuda() -> i32;
    pub fn aoti_torch_get_dtype(tensor: *const C_tensor, dtype: *mut i32) -> c_int;
    pub fn torch_from_blob(
        data: *mut u8,
        rank: i64,
        shape: *const i64,
        strides: *const i64,
        offset: i64,
        dtype: i32,
        device_type: i32,
        device_index: i32,
        tensor: *mut *mut C_tensor,
        layout: i32,
        metadata: *const u8,
        metadata_bytes: i64,
        deleter: unsafe extern "C" fn(data: *mut u8, owner: *mut c_void),
        owner: *mut c_void,
    ) -> c_int;

    pub fn aoti_torch_get_current_cuda_stream(device: i32, stream: *mut CUstream) -> c_int;
    pub fn aoti_torch_create_cuda_stream_guard(stream: CUstream, device: i32, guard: *mut *mut c_void) -> c_int;
    pub fn aoti_torch_delete_cuda_stream_guard(guard: *mut c_void) -> c_int;
    pub fn torch_get_cuda_stream_from_pool(high_priority: bool, device: i32, stream: *mut CUstream) -> c_int;
}

/// Converts a nonzero `status` into an error that names `operation`.
pub fn check_status(status: c_int, operation: &str) -> Result<()> {
    if status == 0 { Ok(()) } else { Err(Error::Framework(format!("torch could not {operation}"))) }
}

/// Converts the result of a function of `bridge.cpp` into an error with torch's message.
///
/// # Safety
/// `message` must be null or a valid C string.
pub unsafe fn check_message(message: *const c_char) -> Result<()> {
    if message.is_null() {
        return Ok(());
    }
    // SAFETY: by the precondition, a pointer that is not null is a valid C string.
    Err(Error::Framework(unsafe { CStr::from_ptr(message) }.to_string_lossy().into()))
}
