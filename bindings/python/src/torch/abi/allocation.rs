//! Allocates tensors with torch's allocator, and reports the cause of a failure.
//!
//! The stable C interface reduces an exception to a status code and prints its C++ stack trace. So this calls
//! each device's implementation of `aten::empty` through its C++ symbol, which also bypasses the dispatcher, and
//! `trampoline.cpp` stores the exception.

use std::{
    ffi::{CStr, c_char, c_void},
    ptr,
    sync::LazyLock,
};

use sparsevox::{Device, Error, Result};

use super::shim::{Handle, call, find_function, get_shim, open_loaded_library};

type EmptyFunction = unsafe extern "C" fn();

/// Looks up `at::detail::{name}` in `library`, in the overload that has the parameters of `aten::empty`.
fn find_empty_function(library: &str, name: &str) -> Option<EmptyFunction> {
    const PARAMETERS: &str = "N3c108ArrayRefIlEESt8optionalINS1_10ScalarTypeEES4_INS1_6LayoutEES4_INS1_6DeviceEES4_IbE\
                              S4_INS1_12MemoryFormatEE";
    let symbol = format!("_ZN2at6detail{}{name}E{PARAMETERS}", name.len());
    // SAFETY: only `sparsevox_allocate` calls the function, with the parameter types in its mangled name.
    unsafe { find_function(&open_loaded_library(library).ok()?, &symbol) }.ok()
}

unsafe extern "C" {
    fn sparsevox_allocate(
        empty: EmptyFunction,
        sizes: *const i64,
        rank: usize,
        dtype: i8,
        device_type: i8,
        device_index: i8,
    ) -> *mut c_void;
    safe fn sparsevox_get_allocation_failure(is_out_of_memory: &mut bool) -> *const c_char;
    safe fn sparsevox_clear_allocation_failure();
}

/// The message of the thread's stored exception, without the stack trace, and whether memory was exhausted.
fn get_failure() -> Option<(String, bool)> {
    let mut is_out_of_memory = false;
    let message = sparsevox_get_allocation_failure(&mut is_out_of_memory);
    // SAFETY: a non-null message is a C string that lives until this thread clears the exception.
    let message = (!message.is_null()).then(|| unsafe { CStr::from_ptr(message) })?.to_string_lossy();
    let is_stack_trace = |line: &str| line.starts_with("Exception raised from") || line.starts_with("frame #");
    let lines: Vec<_> = message.lines().take_while(|line| !is_stack_trace(line)).collect();
    Some((lines.join("\n"), is_out_of_memory))
}

/// Clears the thread's stored exception, and returns its message.
#[cfg(feature = "python")]
pub fn take_failure() -> Option<String> {
    let (message, _) = get_failure()?;
    clear_failure();
    Some(message)
}

/// Clears the thread's stored exception.
pub fn clear_failure() {
    sparsevox_clear_allocation_failure();
}

/// Returns an owned handle to an uninitialized contiguous tensor of `bytes` bytes. `dtype` is torch's code.
///
/// `sizes` must not be negative, and `strides` are the contiguous ones.
pub fn allocate(device: Device, dtype: i32, sizes: &[i64], strides: &[i64], bytes: usize) -> Result<Handle> {
    static EMPTY_CPU: LazyLock<Option<EmptyFunction>> =
        LazyLock::new(|| find_empty_function("libtorch_cpu.so", "empty_cpu"));
    static EMPTY_CUDA: LazyLock<Option<EmptyFunction>> =
        LazyLock::new(|| find_empty_function("libtorch_cuda.so", "empty_cuda"));
    assert!(
        sizes.len() == strides.len() && sizes.iter().all(|&size| size >= 0),
        "sizes {sizes:?}, strides {strides:?}"
    );
    let (rank, sizes, strides) = (sizes.len(), sizes.as_ptr(), strides.as_ptr());
    let (empty, device_type, index) = match device {
        Device::Cpu => (*EMPTY_CPU, get_shim().cpu, -1),
        Device::Cuda(ordinal) => (*EMPTY_CUDA, get_shim().cuda, ordinal as i32),
    };
    let Some(empty) = empty else {
        // SAFETY: both arrays hold `rank` values.
        return unsafe {
            call!(aoti_torch_empty_strided(rank as i64, sizes, strides, dtype, device_type, index) => ptr::null_mut())
        };
    };
    // SAFETY: `sizes` holds `rank` non-negative values, and the codes are torch's own.
    let handle = unsafe { sparsevox_allocate(empty, sizes, rank, dtype as i8, device_type as i8, index as i8) };
    if !handle.is_null() {
        return Ok(handle);
    }
    Err(match get_failure() {
        Some((message, false)) => Error::Framework(message),
        _ => Error::OutOfMemory { bytes, device },
    })
}
