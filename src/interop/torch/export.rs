//! Conversion to tch tensors.

use std::{ffi::c_void, ptr, sync::PoisonError};

use super::{TorchGpu, ffi, gpu::TorchAllocation, record_stream, to_i64_shape};
use crate::{
    base::{Device, Result},
    launch::{Context, GpuContext},
    runtime::Stream,
    tensor::{Access, Tensor},
};

/// A tensor that torch owns, with a stream of its device.
struct ExportedTensor(Tensor, Option<Stream>);

unsafe extern "C" fn delete_exported(_: *mut u8, exported: *mut c_void) {
    // SAFETY: `into_tch` created `exported` with `Box::into_raw`, and torch calls the deleter once.
    let ExportedTensor(tensor, stream) = *unsafe { Box::from_raw(exported.cast::<ExportedTensor>()) };
    // torch does not track the streams that access external memory, so the whole device is synchronized.
    let synchronization = stream.map_or(Ok(()), |stream| stream.synchronize_device());
    if synchronization.is_err() {
        std::mem::forget(tensor);
    }
}

impl Tensor {
    /// Transfers ownership to tch, and preserves the strides. On a GPU, torch's current stream waits for pending work
    /// on the tensor.
    ///
    /// It is copied only if [`Tensor::view_mut`] would fail or a stride is negative. Memory from [`TorchGpu`] becomes
    /// an ordinary torch tensor. Freeing other device memory waits for the GPU, as `cudaFree` does.
    pub fn into_tch(mut self) -> Result<tch::Tensor> {
        let gpu = if let Device::Cuda(ordinal) = self.device() { Some(TorchGpu::new(ordinal)?) } else { None };
        let options = (self.dtype().into(), self.device().into());
        let shape = to_i64_shape(self.shape());
        if self.layout().is_empty() {
            return Ok(tch::Tensor::f_empty(shape, options)?);
        }
        if self.erased_mut().is_err() || self.layout().strides().iter().any(|&stride| stride < 0) {
            self = self.erased().copy_to(gpu.as_ref().map_or(Context::CPU, Context::from))?;
        }
        let stream = gpu.map(|gpu| gpu.stream()).transpose()?;
        self.synchronize_for_export(stream.as_ref(), Access::Write)?;
        let strides: Vec<i64> = self.layout().strides().iter().map(|&stride| stride as i64).collect();

        if let Some(TorchAllocation(torch_tensor)) = self.owner() {
            let torch_tensor = torch_tensor.lock().unwrap_or_else(PoisonError::into_inner);
            let offset = (self.as_ptr().addr() - torch_tensor.data_ptr().addr()) / self.dtype().size();
            if torch_tensor.kind() == options.0 {
                record_stream(&torch_tensor)?;
                return Ok(torch_tensor.f_as_strided(shape, strides, offset as i64)?);
            }
        }

        let (device_type, device_index) = match self.device() {
            Device::Cpu => (ffi::aoti_torch_device_type_cpu(), -1),
            Device::Cuda(ordinal) => (ffi::aoti_torch_device_type_cuda(), ordinal as i32),
        };
        // tch does not expose torch's dtype codes, so the code is read from an empty tensor.
        let empty_tensor = tch::Tensor::f_empty([0], options)?;
        let data_ptr = self.raw.data_ptr;
        let mut dtype = 0;
        let mut output_handle = ptr::null_mut();
        // SAFETY: the pointer, shape and strides describe `self`, which is the buffer's only owner and stays alive
        // until torch calls the deleter.
        unsafe {
            ffi::check_status(ffi::aoti_torch_get_dtype(empty_tensor.as_ptr(), &mut dtype), "get the dtype code")?;
            let status = ffi::torch_from_blob(
                data_ptr,
                shape.len() as i64,
                shape.as_ptr(),
                strides.as_ptr(),
                0,
                dtype,
                device_type,
                device_index,
                &mut output_handle,
                ffi::aoti_torch_layout_strided(),
                ptr::null(),
                0,
                delete_exported,
                Box::into_raw(Box::new(ExportedTensor(self, stream))).cast(),
            );
            ffi::check_status(status, "create a tensor from external memory")?;
            Ok(tch::Tensor::from_ptr(output_handle))
        }
    }
}
