//! torch's streams and allocator.

use std::{
    cell::RefCell,
    ffi::c_void,
    ptr,
    sync::{Mutex, PoisonError},
};

use super::{classify_allocation_error, ffi, to_i64_shape};
use crate::{
    base::{DType, Device, Error, Result},
    launch::GpuContext,
    runtime::Stream,
    tensor::{Allocation, bytes_for},
};

/// The [`GpuContext`] whose stream is torch's current one at each call, and whose memory comes from torch's allocator.
#[derive(Clone, Copy, Debug)]
pub struct TorchGpu {
    device: usize,
}

/// The contiguous torch tensor that owns an allocation of [`TorchGpu`].
pub(super) struct TorchAllocation(pub Mutex<tch::Tensor>);

impl TorchGpu {
    /// The context for `device`, or an error if the driver or libtorch cannot use it.
    pub fn new(device: usize) -> Result<Self> {
        Stream::default_of(device)?;
        if !tch::Cuda::is_available() {
            let message =
                "libtorch cannot use the GPU: install one built for CUDA, in a version that the driver supports";
            return Err(Error::Unavailable(message.into()));
        }
        Ok(Self { device })
    }

    /// A stream from torch's pool, like that of `torch.cuda.Stream()`.
    pub fn new_stream(&self) -> Result<Stream> {
        let mut raw = ptr::null_mut();
        // SAFETY: the pointer is to a live handle, and torch never destroys the streams of its pool.
        unsafe {
            ffi::check_status(
                ffi::torch_get_cuda_stream_from_pool(false, self.device as i32, &mut raw),
                "get a stream from its pool",
            )?;
            Stream::borrowed(self.device, raw)
        }
    }
}

impl GpuContext for TorchGpu {
    fn device(&self) -> usize {
        self.device
    }

    fn stream(&self) -> Result<Stream> {
        let mut raw = ptr::null_mut();
        // SAFETY: the pointer is to a live handle. torch's streams, and those given to a guard, are never destroyed.
        unsafe {
            ffi::check_status(
                ffi::aoti_torch_get_current_cuda_stream(self.device as i32, &mut raw),
                "get the current stream",
            )?;
            Stream::borrowed(self.device, raw)
        }
    }

    fn allocate(&self, dtype: DType, shape: &[usize]) -> Result<Allocation> {
        let (bytes, device, stream) = (bytes_for(dtype, shape)?, Device::Cuda(self.device), self.stream()?);
        let tensor = tch::Tensor::f_empty(to_i64_shape(shape), (dtype.into(), device.into()))
            .map_err(|error| classify_allocation_error(error, bytes, device))?;
        // SAFETY: nothing else can access the tensor, and torch orders the reuse of its memory on `stream`.
        Ok(unsafe {
            Allocation::on_stream(tensor.data_ptr().cast(), bytes, stream, TorchAllocation(Mutex::new(tensor)))
        })
    }
}

/// Makes a stream, and its device, current for torch and [`TorchGpu`] on this thread, until it is dropped.
///
/// Guards nest: the newest live guard sets the stream, regardless of the drop order. As in torch, switching streams
/// does not synchronize them, so call [`Stream::wait_for`] if one stream reads another's results.
#[derive(Debug)]
#[must_use = "the previous stream is restored when the guard is dropped"]
pub struct StreamGuard(*mut c_void);

thread_local! {
    /// torch's guards, oldest first, each with whether its `StreamGuard` is alive.
    static GUARDS: RefCell<Vec<(*mut c_void, bool)>> = const { RefCell::new(Vec::new()) };
}

impl StreamGuard {
    /// Makes `stream` current. It is never destroyed afterwards, because torch's allocator retains every stream handle.
    pub fn new(stream: &Stream) -> Result<Self> {
        static RETAINED_STREAMS: Mutex<Vec<Stream>> = Mutex::new(Vec::new());
        let device = TorchGpu::new(stream.device())?.device as i32;
        let mut retained_streams = RETAINED_STREAMS.lock().unwrap_or_else(PoisonError::into_inner);
        if stream.is_owned() && !retained_streams.contains(stream) {
            retained_streams.push(stream.clone());
        }
        let mut guard = ptr::null_mut();
        // SAFETY: the stream belongs to `device`. `RETAINED_STREAMS` keeps an owned stream alive, and the caller of
        // `Stream::borrowed` guarantees the lifetime of a borrowed one.
        let status = unsafe { ffi::aoti_torch_create_cuda_stream_guard(stream.raw(), device, &mut guard) };
        ffi::check_status(status, "switch streams")?;
        GUARDS.with_borrow_mut(|guards| guards.push((guard, true)));
        Ok(Self(guard))
    }
}

impl Drop for StreamGuard {
    fn drop(&mut self) {
        // `GUARDS` is destroyed only at thread exit, when the current stream no longer needs to be restored.
        let _ = GUARDS.try_with(|guards| {
            let mut guards = guards.borrow_mut();
            guards.iter_mut().for_each(|(guard, is_alive)| *is_alive &= *guard != self.0);
            while let Some((guard, _)) = guards.pop_if(|(_, is_alive)| !*is_alive) {
                // SAFETY: the guard was created on this thread, and its removal from `GUARDS` prevents a second
                // deletion.
                unsafe { ffi::aoti_torch_delete_cuda_stream_guard(guard) };
            }
        });
    }
}
