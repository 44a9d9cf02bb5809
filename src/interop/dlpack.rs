//! Zero-copy import and export of tensors through DLPack 1.

use std::ptr::NonNull;

pub use dlpark::ffi::DLManagedTensorVersioned;
use dlpark::{
    DlpackFlags,
    ffi::{self, DLDataType, DLDataTypeCode as Code, DLDevice, DLDeviceType, DLPackVersion, DLTensor},
};

use crate::{
    base::{DType, Device, Error, Result, format_choices, require},
    runtime::Stream,
    tensor::{Access, Layout, MAX_RANK, Tensor, TensorView},
};

fn to_dlpack_dtype(dtype: DType) -> DLDataType {
    let code = match dtype {
        DType::F64 | DType::F32 | DType::F16 => Code::FLOAT,
        DType::BF16 => Code::BFLOAT,
        DType::F8E4M3 => Code::FLOAT8_E4M3FN,
        DType::F8E5M2 => Code::FLOAT8_E5M2,
        DType::I64 | DType::I32 | DType::I16 | DType::I8 => Code::INT,
        DType::U8 => Code::UINT,
        DType::Bool => Code::BOOL,
    };
    DLDataType { code, bits: 8 * dtype.size() as u8, lanes: 1 }
}

/// Calls the producer's deleter when dropped.
struct ImportedTensor(NonNull<DLManagedTensorVersioned>);

// SAFETY: DLPack lets any thread call the deleter.
unsafe impl Send for ImportedTensor {}
// SAFETY: the type has no methods.
unsafe impl Sync for ImportedTensor {}

impl Drop for ImportedTensor {
    fn drop(&mut self) {
        // SAFETY: this value owns the managed tensor, and `deleter` has the same offset in every DLPack version.
        unsafe { self.0.as_ref().deleter.inspect(|deleter| deleter(self.0.as_ptr())) };
    }
}

/// Owns the memory that an exported `DLTensor` points to.
struct ExportedTensor {
    _tensor: Tensor,
    shape: Vec<i64>,
    strides: Vec<i64>,
}

unsafe extern "C" fn delete_exported(managed: *mut DLManagedTensorVersioned) {
    // SAFETY: `into_dlpack` boxed both, and the consumer calls the deleter once.
    unsafe { drop(Box::from_raw(Box::from_raw(managed).manager_ctx.cast::<ExportedTensor>())) }
}

/// # Safety
/// `tensor` must be a valid `DLTensor` whose memory meets the preconditions of [`TensorView::from_raw`] for `'a`.
unsafe fn make_view<'a>(tensor: &DLTensor) -> Result<TensorView<'a>> {
    let matching_dtype = DType::ALL.iter().find(|&&dtype| to_dlpack_dtype(dtype) == tensor.dtype);
    let &dtype = matching_dtype
        .ok_or_else(|| Error::argument("dtype", format_choices(DType::ALL), format!("{:?}", tensor.dtype)))?;
    let device = match tensor.device {
        DLDevice { device_type: DLDeviceType::CPU | DLDeviceType::CUDAHOST, .. } => Device::Cpu,
        DLDevice { device_type: DLDeviceType::CUDA, device_id: ordinal @ 0.. } => Device::Cuda(ordinal as usize),
        other => return Err(Error::argument("device", "the host or a CUDA device", format!("{other:?}"))),
    };
    let rank = tensor.ndim as usize;
    require!(rank <= MAX_RANK, "shape", "at most {MAX_RANK} axes", "{}", tensor.ndim);
    // SAFETY: in a valid `DLTensor`, `shape` and `strides` are null or have `ndim` entries.
    let read_array =
        |pointer: *mut i64| (!pointer.is_null()).then(|| unsafe { std::slice::from_raw_parts(pointer, rank) });
    let shape = read_array(tensor.shape).unwrap_or_default();
    let layout = match read_array(tensor.strides) {
        Some(strides) => Layout::from_i64(shape, strides)?,
        None => Layout::contiguous(Layout::from_i64(shape, &vec![0; shape.len()])?.shape())?,
    };
    // SAFETY: the caller guarantees that the elements are valid, in one allocation, and not written for `'a`.
    unsafe {
        TensorView::from_raw(tensor.data.cast::<u8>().wrapping_add(tensor.byte_offset as usize), dtype, layout, device)
    }
}

impl Tensor {
    /// Takes ownership of a DLPack tensor, and preserves its strides. Its deleter runs after the last clone is dropped
    /// and no stream accesses the memory, or immediately on an error. For device memory, `stream` is the stream that
    /// was passed to the producer.
    ///
    /// # Safety
    /// `managed` must be a valid tensor that the caller owns. While the result is alive, the producer must not write
    /// the memory, or read it during a write through the result.
    pub unsafe fn from_dlpack(managed: NonNull<DLManagedTensorVersioned>, stream: Option<&Stream>) -> Result<Self> {
        let owner = ImportedTensor(managed);
        // SAFETY: the caller guarantees that `managed` points to a valid tensor, and `owner` has not deleted it.
        let managed = unsafe { managed.as_ref() };
        let major = managed.version.major;
        require!(major == ffi::DLPACK_MAJOR_VERSION, "version", "DLPack 1", "DLPack {major}");
        let writable = !managed.flags.contains(DlpackFlags::READ_ONLY);
        // SAFETY: the caller guarantees a valid `dl_tensor` with no conflicting access by the producer, and `owner`
        // keeps the memory alive.
        let tensor = unsafe { Self::from_foreign(make_view(&managed.dl_tensor)?, None, writable, owner) };
        tensor.synchronize_for_export(stream, Access::Write)?;
        Ok(tensor)
    }

    /// Transfers ownership to a DLPack consumer, which must call the deleter. Pending work on device memory is ordered
    /// before `stream`, or has completed if that is `None`. The result is marked read-only unless [`Tensor::view_mut`]
    /// would succeed.
    pub fn into_dlpack(mut self, stream: Option<&Stream>) -> Result<NonNull<DLManagedTensorVersioned>> {
        let writable = self.erased_mut().is_ok();
        self.synchronize_for_export(stream, if writable { Access::Write } else { Access::Read })?;
        let device = match self.device() {
            Device::Cpu => DLDevice { device_type: DLDeviceType::CPU, device_id: 0 },
            Device::Cuda(ordinal) => DLDevice { device_type: DLDeviceType::CUDA, device_id: ordinal as i32 },
        };
        let (data, dtype) = (self.raw.data_ptr.cast(), to_dlpack_dtype(self.dtype()));
        let shape = self.shape().iter().map(|&size| size as i64).collect();
        let strides = self.layout().strides().iter().map(|&stride| stride as i64).collect();
        let mut exported = Box::new(ExportedTensor { _tensor: self, shape, strides });
        let (ndim, shape, strides) =
            (exported.shape.len() as i32, exported.shape.as_mut_ptr(), exported.strides.as_mut_ptr());
        Ok(NonNull::from(Box::leak(Box::new(DLManagedTensorVersioned {
            version: DLPackVersion { major: ffi::DLPACK_MAJOR_VERSION, minor: ffi::DLPACK_MINOR_VERSION },
            manager_ctx: Box::into_raw(exported).cast(),
            deleter: Some(delete_exported),
            flags: if writable { DlpackFlags::empty() } else { DlpackFlags::READ_ONLY },
            dl_tensor: DLTensor { data, device, ndim, dtype, shape, strides, byte_offset: 0 },
        }))))
    }
}
