//! torch's threads, stream and allocator as a context of the crate.

use std::{
    any::Any,
    ffi::c_void,
    panic::{self, AssertUnwindSafe},
    sync::{Mutex, OnceLock, PoisonError},
};

use sparsevox::{
    Allocation, Context, CpuContext, DType, Device, Result, Tensor, TensorView,
    gpu::{GpuContext, Stream},
    tensor::bytes_for,
};

use super::{
    abi::{
        shim::{call, get_current_stream},
        tensor::TorchTensor,
    },
    tf32,
};

/// The execution context of one operator call.
pub struct TorchContext {
    device: Device,
    stream: Option<Stream>,
    allows_tf32: OnceLock<bool>,
}

impl TorchContext {
    /// The device of `tensor`, and on a GPU torch's current stream there.
    pub fn for_tensor(tensor: &TorchTensor) -> Result<Self> {
        Self::new(tensor.device()?)
    }

    /// A device, and on a GPU torch's current stream there.
    pub fn new(device: Device) -> Result<Self> {
        let stream = match device {
            Device::Cpu => None,
            // SAFETY: torch's streams belong to the primary context, and the wrapper is dropped when the call returns.
            Device::Cuda(ordinal) => Some(unsafe { Stream::borrowed(ordinal, get_current_stream(ordinal)?.cast()) }?),
        };
        Ok(Self { device, stream, allows_tf32: OnceLock::new() })
    }

    /// As [`Self::for_tensor`], for a call that holds a lock. Reading the TF32 setting needs the GIL, so it is read
    /// now, and only for `features` in f32 on a GPU.
    pub fn for_network(features: &TorchTensor) -> Result<Self> {
        let context = Self::for_tensor(features)?;
        let is_f32_on_gpu = context.stream.is_some() && features.view()?.dtype() == DType::F32;
        Ok(Self { allows_tf32: (is_f32_on_gpu && tf32::read_setting()).into(), ..context })
    }

    /// The stream, on a GPU.
    #[cfg(feature = "python")]
    pub fn current_stream(&self) -> Option<&Stream> {
        self.stream.as_ref()
    }

    /// The context to pass to the crate.
    pub fn context(&self) -> Context<'_> {
        if self.stream.is_some() { Context::Gpu(self) } else { Context::Cpu(self) }
    }

    /// Converts a result to a torch tensor. It is copied unless it is the start of an allocation of this context.
    pub fn export(&self, tensor: Tensor) -> Result<TorchTensor> {
        if let Some(owner) = tensor.owner::<TorchTensor>()
            && (owner.get_pointer()?, owner.dtype()?) == (tensor.as_ptr(), tensor.dtype())
            && tensor.layout().is_contiguous()
        {
            return owner.with_shape(tensor.shape());
        }
        self.export(tensor.erased().copy_to(self.context())?)
    }

    /// As [`Self::export`], without a copy also for a later part of an allocation, whose storage the result shares.
    #[cfg(feature = "python")]
    pub fn export_part(&self, tensor: Tensor) -> Result<TorchTensor> {
        if let Some(owner) = tensor.owner::<TorchTensor>()
            && owner.dtype()? == tensor.dtype()
            && tensor.layout().is_contiguous()
            && let Some(byte_offset) = tensor.as_ptr().addr().checked_sub(owner.get_pointer()?.addr())
        {
            return owner.select_elements(byte_offset / tensor.dtype().size(), tensor.shape());
        }
        self.export(tensor)
    }

    /// Runs `op` in the context of `tensor`, and exports its result.
    pub fn run_and_export(tensor: &TorchTensor, op: impl FnOnce(Context) -> Result<Tensor>) -> Result<TorchTensor> {
        let torch = Self::for_tensor(tensor)?;
        torch.export(op(torch.context())?)
    }

    /// Wraps an argument as a read-only tensor of the crate. [`Self::export`] never returns its memory as a result.
    pub fn import(&self, tensor: &TorchTensor) -> Result<Tensor> {
        struct Argument(#[allow(dead_code, reason = "it keeps the memory alive")] TorchTensor);
        // SAFETY: the reference keeps the memory alive.
        Ok(unsafe { self.wrap_foreign(tensor.view()?, Argument(tensor.try_clone()?)) })
    }

    /// Wraps torch's memory as a read-only tensor on the current stream.
    ///
    /// # Safety
    /// `owner` must keep the memory alive.
    pub unsafe fn wrap_foreign(&self, view: TensorView, owner: impl Any + Send + Sync) -> Tensor {
        let stream = self.stream.clone().filter(|_| view.device() == self.device);
        // SAFETY: the caller guarantees that `owner` keeps the memory alive, and torch orders its use and reuse on the
        // current stream. The crate rejects a tensor of another device before it reads it.
        unsafe { Tensor::from_foreign(view, stream, false, owner) }
    }

    fn allocate_tensor(&self, dtype: DType, shape: &[usize]) -> Result<Allocation> {
        let tensor = TorchTensor::empty(self.device, dtype, shape)?;
        let (start, bytes) = (tensor.get_pointer()?.cast_mut(), bytes_for(dtype, shape)?);
        // SAFETY: the tensor is newly allocated and holds these bytes. torch reuses device memory in the order of the
        // stream that was current when it was allocated.
        Ok(unsafe {
            match &self.stream {
                Some(stream) => Allocation::on_stream(start, bytes, stream.clone(), tensor),
                None => Allocation::new(start, bytes, Device::Cpu, tensor),
            }
        })
    }
}

impl GpuContext for TorchContext {
    fn device(&self) -> usize {
        self.stream.as_ref().map_or(0, Stream::device)
    }

    fn stream(&self) -> Result<Stream> {
        Ok(self.stream.clone().expect("only a context with a stream is used as a GpuContext"))
    }

    fn allocate(&self, dtype: DType, shape: &[usize]) -> Result<Allocation> {
        self.allocate_tensor(dtype, shape)
    }

    fn allows_tf32(&self) -> bool {
        *self.allows_tf32.get_or_init(tf32::read_setting)
    }
}

struct Job<'a> {
    worker: &'a (dyn Fn() + Sync),
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

/// # Safety
/// `job` must point to a live [`Job`].
unsafe extern "C" fn run_job(_begin: i64, _end: i64, job: *mut c_void) {
    // SAFETY: the caller guarantees that `job` points to a live `Job`.
    let job = unsafe { &*job.cast::<Job>() };
    if let Err(payload) = panic::catch_unwind(AssertUnwindSafe(job.worker)) {
        *job.panic.lock().unwrap_or_else(PoisonError::into_inner) = Some(payload);
    }
}

impl CpuContext for TorchContext {
    fn threads(&self) -> usize {
        // SAFETY: the function only writes the count.
        unsafe { call!(torch_get_num_threads() => 1) }.map_or(1, |count| count as usize)
    }

    fn run(&self, count: usize, worker: &(dyn Fn() + Sync)) {
        let job = Job { worker, panic: Mutex::new(None) };
        // SAFETY: the job outlives the loop, which returns after every call has returned.
        let result =
            unsafe { call!(torch_parallel_for(0, count as i64, 1, run_job, (&raw const job).cast_mut().cast())) };
        if let Some(payload) = job.panic.into_inner().unwrap_or_else(PoisonError::into_inner) {
            panic::resume_unwind(payload);
        }
        if result.is_err() {
            worker();
        }
    }

    fn allocate(&self, dtype: DType, shape: &[usize]) -> Result<Allocation> {
        self.allocate_tensor(dtype, shape)
    }
}
