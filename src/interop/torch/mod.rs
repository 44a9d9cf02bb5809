//! Conversions to and from [`tch`] tensors, and access to torch's streams and allocator.
//!
//! [`Tensor::from_tch`](crate::Tensor::from_tch) and [`Tensor::into_tch`](crate::Tensor::into_tch) convert tensors, and
//! [`TorchGpu`] runs ops on torch's current stream.
//!
//! ```
//! use sparsevox::Tensor;
//! let tch_tensor = tch::Tensor::from_slice(&[1.0f32, 2.0, 3.0, 4.0]).reshape([2, 2]).tr();
//! assert_eq!(Tensor::from_tch(&tch_tensor)?.view::<f32>()?.to_vec()?, [1.0, 3.0, 2.0, 4.0]);
//! assert_eq!(Tensor::from_vec(vec![5i64, 6], &[2])?.into_tch()?.int64_value(&[1]), 6);
//! # Ok::<(), sparsevox::Error>(())
//! ```

mod export;
mod ffi;
mod gpu;
mod import;

pub use gpu::{StreamGuard, TorchGpu};
use tch::Kind;

use crate::base::{DType, Device, Error, Result, format_choices};

impl From<tch::TchError> for Error {
    fn from(error: tch::TchError) -> Self {
        // torch appends a C++ stack trace to the message.
        let message = error.to_string();
        let stack_start = ["\nException raised from", "\nframe #0"].iter().find_map(|marker| message.find(marker));
        Self::Framework(message[..stack_start.unwrap_or(message.len())].into())
    }
}

/// The error of a torch call that allocates `bytes` on `device`: [`Error::OutOfMemory`] if torch's message says so, and
/// otherwise `error` itself.
fn classify_allocation_error(error: impl Into<Error>, bytes: usize, device: Device) -> Error {
    const MESSAGES: [&str; 3] = ["out of memory", "can't allocate memory", "not enough memory"];
    match error.into() {
        Error::Framework(message) if MESSAGES.iter().any(|pattern| message.contains(pattern)) => {
            Error::OutOfMemory { bytes, device }
        }
        other => other,
    }
}

impl From<DType> for Kind {
    fn from(dtype: DType) -> Self {
        match dtype {
            DType::F64 => Self::Double,
            DType::F32 => Self::Float,
            DType::F16 => Self::Half,
            DType::BF16 => Self::BFloat16,
            DType::F8E4M3 => Self::Float8e4m3fn,
            DType::F8E5M2 => Self::Float8e5m2,
            DType::I64 => Self::Int64,
            DType::I32 => Self::Int,
            DType::I16 => Self::Int16,
            DType::I8 => Self::Int8,
            DType::U8 => Self::Uint8,
            DType::Bool => Self::Bool,
        }
    }
}

impl From<Device> for tch::Device {
    fn from(device: Device) -> Self {
        match device {
            Device::Cpu => Self::Cpu,
            Device::Cuda(ordinal) => Self::Cuda(ordinal),
        }
    }
}

/// The tensor's dtype, if it is one of `accepted`.
fn get_dtype(tensor: &tch::Tensor, accepted: &[DType]) -> Result<DType> {
    let kind = tensor.f_kind();
    let dtype = DType::ALL.iter().copied().find(|&dtype| kind.as_ref().is_ok_and(|&kind| kind == dtype.into()));
    dtype.filter(|dtype| accepted.contains(dtype)).ok_or_else(|| {
        let actual = match (dtype, kind) {
            (Some(dtype), _) => dtype.to_string(),
            (None, Ok(kind)) => format!("{kind:?}"),
            (None, Err(unknown)) => unknown.to_string(),
        };
        Error::argument("tensor", format!("dtype {}", format_choices(accepted)), actual)
    })
}

fn to_i64_shape(shape: &[usize]) -> Vec<i64> {
    shape.iter().map(|&size| size as i64).collect()
}

/// Marks a device tensor as in use on torch's current stream.
fn record_stream(tensor: &tch::Tensor) -> Result<()> {
    // SAFETY: the tensor is alive, and the function returns null or a C string.
    unsafe { ffi::check_message(ffi::sparsevox_torch_record_stream(tensor.as_ptr())) }
}
