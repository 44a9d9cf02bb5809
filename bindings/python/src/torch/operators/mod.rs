//! Registers `torch.ops.sparsevox` through libtorch's stable C interface, so that one binary serves every torch.

mod detection;
#[cfg(feature = "python")]
pub mod engine;
pub mod features;
pub mod maps;
pub mod norm;
#[cfg(feature = "python")]
pub mod trainer;

use std::{
    cell::RefCell,
    ffi::{CString, c_char},
    panic::{self, AssertUnwindSafe},
    ptr,
    sync::{Mutex, PoisonError},
};

use sparsevox::{Device, Error, Result};

use super::abi::{
    allocation,
    boxing::Operator,
    shim::{self, Kernel, VERSION, call},
};

unsafe extern "C" {
    safe fn sparsevox_kernel(index: usize) -> Option<Kernel>;
}

fn iter_operators() -> impl Iterator<Item = &'static Operator> {
    [
        detection::OPERATORS,
        features::OPERATORS,
        maps::OPERATORS,
        norm::OPERATORS,
        #[cfg(feature = "python")]
        engine::OPERATORS,
        #[cfg(feature = "python")]
        trainer::OPERATORS,
    ]
    .into_iter()
    .flatten()
}

fn to_c_string(text: &str) -> CString {
    CString::new(text.replace('\0', " ")).unwrap_or_default()
}

/// Registers the operators with the libtorch of this process. Subsequent calls do nothing.
pub fn register() -> Result<()> {
    static IS_REGISTERED: Mutex<bool> = Mutex::new(false);
    let mut is_registered = IS_REGISTERED.lock().unwrap_or_else(PoisonError::into_inner);
    if *is_registered {
        return Ok(());
    }
    shim::load()?;
    let (namespace, null) = (c"sparsevox".as_ptr(), ptr::null_mut());
    // SAFETY: the strings outlive the calls, and those that libtorch keeps are static. Each kernel reads the stack by
    // the schema that is registered with it. The libraries are never deleted, so the operators stay registered.
    unsafe {
        let schemas = call!(aoti_torch_library_init_def(namespace, namespace, 0) => null)?;
        let cpu = call!(aoti_torch_library_init_impl(namespace, c"CPU".as_ptr(), namespace, 0) => null)?;
        let cuda = call!(aoti_torch_library_init_impl(namespace, c"CUDA".as_ptr(), namespace, 0) => null)?;
        for (index, operator) in iter_operators().enumerate() {
            let kernel = sparsevox_kernel(index).expect("trampoline.cpp has a kernel for each operator");
            call!(aoti_torch_library_def(schemas, to_c_string(&(operator.schema)()).as_ptr()))?;
            for library in [cpu, cuda] {
                call!(torch_library_impl(library, to_c_string(operator.name).as_ptr(), kernel, VERSION))?;
            }
        }
    }
    *is_registered = true;
    Ok(())
}

/// Runs when the library is loaded. A process without libtorch may load it later, and then calls [`register`].
#[unsafe(no_mangle)]
extern "C" fn sparsevox_loaded() {
    let _ = register();
}

/// Runs `function`, and converts a panic to an error.
pub fn catch_panic<T>(function: impl FnOnce() -> Result<T>) -> Result<T> {
    allocation::clear_failure();
    panic::catch_unwind(AssertUnwindSafe(function)).unwrap_or_else(|payload| {
        let text = payload.downcast_ref::<String>().map(String::as_str).or(payload.downcast_ref::<&str>().copied());
        Err(Error::Framework(format!("internal error: {}", text.unwrap_or("a panic"))))
    })
}

/// The message to raise for an error of the operator `name`.
pub fn format_error(name: &str, error: &Error) -> String {
    match error {
        // Training loops recognize the failure by this text.
        Error::OutOfMemory { bytes, device: device @ Device::Cuda(_) } => {
            format!("sparsevox::{name}: CUDA out of memory. Tried to allocate {bytes} bytes on {device}")
        }
        _ => format!("sparsevox::{name}: {error}"),
    }
}

/// Runs an operator for `trampoline.cpp`, which throws the message if there is one.
///
/// # Safety
/// `stack` must hold the arguments of operator `index`, and have capacity for its results.
#[unsafe(no_mangle)]
unsafe extern "C" fn sparsevox_run(index: usize, stack: *mut u64) -> *const c_char {
    thread_local!(static MESSAGE: RefCell<CString> = RefCell::default());
    let operator = iter_operators().nth(index).expect("only operators of the table are registered");
    // SAFETY: the caller guarantees that `stack` holds this operator's arguments and has capacity for its results.
    let Err(error) = catch_panic(|| unsafe { (operator.run)(stack) }) else {
        return ptr::null();
    };
    MESSAGE.with_borrow_mut(|message| {
        *message = to_c_string(&format_error(operator.name, &error));
        message.as_ptr()
    })
}
