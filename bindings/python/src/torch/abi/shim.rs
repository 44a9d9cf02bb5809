//! libtorch's stable C interface as of torch 2.10, looked up in the libraries that the process has already loaded.

use std::{
    ffi::{c_char, c_int, c_void},
    sync::OnceLock,
};

use libloading::os::unix::{Library, RTLD_LAZY};
use sparsevox::{DType, Error, Result};

/// A tensor, list, string or library of libtorch's.
pub type Handle = *mut c_void;
/// A boxed kernel. It takes the stack, the argument count and the result count.
pub type Kernel = unsafe extern "C" fn(*mut u64, u64, u64);
/// Zero on success.
pub type Status = i32;
type GetCode = extern "C" fn() -> i32;

/// The version of the interface that this library is written against.
pub const VERSION: u64 = 2 << 56 | 10 << 48;

const DTYPES: [(DType, &str); 11] = [
    (DType::F16, "float16"),
    (DType::F32, "float32"),
    (DType::I32, "int32"),
    (DType::U8, "uint8"),
    (DType::I64, "int64"),
    (DType::BF16, "bfloat16"),
    (DType::F64, "float64"),
    (DType::I16, "int16"),
    (DType::I8, "int8"),
    (DType::Bool, "bool"),
    (DType::F8E4M3, "float8_e4m3fn"),
];

/// Opens the library `name`, if the process has loaded it.
pub fn open_loaded_library(name: &str) -> Result<Library> {
    const RTLD_NOLOAD: c_int = 4;
    // SAFETY: nothing new is loaded, so no initialiser runs.
    unsafe { Library::open(Some(name), RTLD_LAZY | RTLD_NOLOAD) }
        .map_err(|_| Error::Unavailable(format!("{name} is not loaded: load torch first")))
}

/// Looks up the function `name`.
///
/// # Safety
/// `F` must be the type of the function `name`.
pub unsafe fn find_function<F: Copy>(library: &Library, name: &str) -> Result<F> {
    // SAFETY: the caller guarantees that `F` is the function's type. libtorch is never unloaded.
    let symbol = unsafe { library.get::<F>(name) };
    symbol
        .map(|symbol| *symbol)
        .map_err(|_| Error::Unavailable(format!("torch 2.10 or later is required: the symbol {name} is missing")))
}

macro_rules! define_shim {
    ($(fn $name:ident($($argument:ty),*);)+) => {
        /// The functions, and torch's codes for dtypes and device types.
        #[allow(non_snake_case)]
        pub struct Shim {
            $(pub $name: unsafe extern "C" fn($($argument),*) -> Status,)+
            pub dtypes: Vec<(DType, i32)>,
            pub cpu: i32,
            pub cuda: i32,
        }

        impl Shim {
            fn open() -> Result<Self> {
                let library = open_loaded_library("libtorch_cpu.so")?;
                // SAFETY: each such function takes nothing and returns an integer.
                let get_code = |name: &str| unsafe { find_function(&library, name) }.map(|get: GetCode| get());
                let dtypes = DTYPES.map(|(dtype, name)| Ok((dtype, get_code(&format!("aoti_torch_dtype_{name}"))?)));
                Ok(Self {
                    // SAFETY: the types are those of libtorch's headers.
                    $($name: unsafe { find_function(&library, stringify!($name)) }?,)+
                    dtypes: dtypes.into_iter().collect::<Result<_>>()?,
                    cpu: get_code("aoti_torch_device_type_cpu")?,
                    cuda: get_code("aoti_torch_device_type_cuda")?,
                })
            }
        }
    };
}

define_shim! {
    fn aoti_torch_library_init_def(*const c_char, *const c_char, u32, *mut Handle);
    fn aoti_torch_library_init_impl(*const c_char, *const c_char, *const c_char, u32, *mut Handle);
    fn aoti_torch_library_def(Handle, *const c_char);
    fn torch_library_impl(Handle, *const c_char, Kernel, u64);
    fn aoti_torch_empty_strided(i64, *const i64, *const i64, i32, i32, i32, *mut Handle);
    fn aoti_torch__reinterpret_tensor(Handle, i64, *const i64, *const i64, i64, *mut Handle);
    fn aoti_torch_new_tensor_handle(Handle, *mut Handle);
    fn aoti_torch_delete_tensor_object(Handle);
    fn aoti_torch_get_dim(Handle, *mut i64);
    fn aoti_torch_get_sizes(Handle, *mut *const i64);
    fn aoti_torch_get_strides(Handle, *mut *const i64);
    fn aoti_torch_get_dtype(Handle, *mut i32);
    fn aoti_torch_get_device_type(Handle, *mut i32);
    fn aoti_torch_get_device_index(Handle, *mut i32);
    fn torch_get_const_data_ptr(Handle, *mut *const u8);
    fn torch_get_mutable_data_ptr(Handle, *mut *mut u8);
    fn torch_new_list_reserve_size(usize, *mut Handle);
    fn torch_list_size(Handle, *mut usize);
    fn torch_list_get_item(Handle, usize, *mut u64);
    fn torch_list_push_back(Handle, u64);
    fn torch_delete_list(Handle);
    fn torch_string_c_str(Handle, *mut *const c_char);
    fn torch_delete_string(Handle);
    fn torch_get_num_threads(*mut u32);
    fn torch_parallel_for(i64, i64, i64, unsafe extern "C" fn(i64, i64, *mut c_void), *mut c_void);
}

static SHIM: OnceLock<Shim> = OnceLock::new();

/// Looks up the functions. The error names the missing library or symbol.
pub fn load() -> Result<()> {
    let shim = Shim::open()?;
    SHIM.get_or_init(|| shim);
    Ok(())
}

/// The functions, after [`load`].
pub fn get_shim() -> &'static Shim {
    SHIM.get().expect("operators are registered only after the shim is loaded")
}

/// Calls a function of the shim, and converts its status to a `Result`. With `=> initial`, passes the address of that
/// value as a last argument, and returns what the function wrote there.
macro_rules! call {
    ($name:ident($($argument:expr),*)) => {
        match ($crate::torch::abi::shim::get_shim().$name)($($argument),*) {
            0 => Ok(()),
            _ => Err(sparsevox::Error::Framework(concat!("libtorch failed in ", stringify!($name)).into())),
        }
    };
    ($name:ident($($argument:expr),*) => $initial:expr) => {{
        let mut result = $initial;
        $crate::torch::abi::shim::call!($name($($argument,)* &mut result)).map(|()| result)
    }};
}
pub(crate) use call;

/// The stream that torch uses for `device` on this thread.
pub fn get_current_stream(device: usize) -> Result<Handle> {
    type GetStream = unsafe extern "C" fn(i32, *mut Handle) -> Status;
    static GET_STREAM: OnceLock<GetStream> = OnceLock::new();
    let get = match GET_STREAM.get() {
        Some(get) => get,
        None => {
            // SAFETY: the type is that of libtorch's header.
            let get = unsafe {
                find_function(&open_loaded_library("libtorch_cuda.so")?, "aoti_torch_get_current_cuda_stream")
            }?;
            GET_STREAM.get_or_init(|| get)
        }
    };
    let mut stream = std::ptr::null_mut();
    // SAFETY: the pointer is to a live handle.
    match unsafe { get(device as i32, &mut stream) } {
        0 => Ok(stream),
        _ => Err(Error::Framework(format!("libtorch has no current stream for cuda:{device}"))),
    }
}
