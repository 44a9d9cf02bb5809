//! Zero-copy conversions between views and cudarc's slices.

use std::{marker::PhantomData, sync::Arc};

use cudarc::driver::{
    CudaSlice, CudaStream, CudaView, CudaViewMut, DevicePtr, DevicePtrMut, DeviceSlice, SyncOnDrop, sys::CUdeviceptr,
};

use super::{
    Access, AccessTracker, Layout, TensorView, TensorViewMut, check,
    raw_tensor::RawTensor,
    view::{make_contiguous_layout, make_region_in_buffer},
};
use crate::{
    base::{Device, Element, Result},
    runtime::{LaunchTarget, Stream},
};

mod sealed {
    pub trait Sealed {}
}

/// cudarc's own buffer types, whose pointers and lengths can be trusted: `CudaSlice`, `CudaView` and `CudaViewMut`.
pub trait CudaMemory<T>: sealed::Sealed + DevicePtr<T> + Send + Sync {}

impl<T> sealed::Sealed for CudaSlice<T> {}
impl<T> sealed::Sealed for CudaView<'_, T> {}
impl<T> sealed::Sealed for CudaViewMut<'_, T> {}
impl<T, B: sealed::Sealed + DevicePtr<T> + Send + Sync> CudaMemory<T> for B {}

/// A type-erased borrow of a cudarc buffer.
#[derive(Clone, Copy)]
pub(crate) struct CudaSliceTracker<'a> {
    buffer: *mut (),
    /// Records an access in cudarc's event tracking on the buffer's own stream, and returns that stream.
    record_access: unsafe fn(*mut (), Access) -> Arc<CudaStream>,
    borrow: PhantomData<&'a ()>,
}

// SAFETY: the constructors accept only buffers that are `Send` and `Sync`.
unsafe impl Send for CudaSliceTracker<'_> {}
// SAFETY: the buffer is `Sync`, and the only mutation, a recorded write, requires exclusive access to the view.
unsafe impl Sync for CudaSliceTracker<'_> {}

/// # Safety
/// `buffer` must point to a live `B`.
unsafe fn record_shared_access<T, B: DevicePtr<T>>(buffer: *mut (), _: Access) -> Arc<CudaStream> {
    // SAFETY: the caller guarantees that `buffer` points to a live `B`.
    let buffer = unsafe { &*buffer.cast::<B>() };
    drop(buffer.device_ptr(buffer.stream()));
    buffer.stream().clone()
}

/// # Safety
/// `buffer` must point to a live `B`, to which no other reference is in use if `access` is a write.
unsafe fn record_exclusive_access<T, B: DevicePtr<T> + DevicePtrMut<T>>(
    buffer: *mut (),
    access: Access,
) -> Arc<CudaStream> {
    // SAFETY: the caller guarantees that `buffer` points to a live `B`.
    let buffer_stream = unsafe { record_shared_access::<T, B>(buffer, access) };
    if access == Access::Write {
        // SAFETY: for a write, the caller guarantees that no other reference to the live `B` is in use.
        drop(unsafe { &mut *buffer.cast::<B>() }.device_ptr_mut(&buffer_stream));
    }
    buffer_stream
}

impl CudaSliceTracker<'_> {
    /// Makes `stream` wait for the buffer's earlier accesses, and returns the buffer's own stream.
    ///
    /// # Safety
    /// If `access` is a write, `self` must belong to a mutable view that the caller holds exclusively.
    pub(crate) unsafe fn begin_access(&self, stream: &Stream, access: Access) -> Result<Stream> {
        // SAFETY: `record_access` was instantiated for the type of `buffer`, which is borrowed exclusively for a write.
        let buffer_stream = Stream::try_from(unsafe { (self.record_access)(self.buffer, access) })?;
        stream.wait_for(&buffer_stream)?;
        Ok(buffer_stream)
    }

    /// Makes the buffer's later accesses and its deallocation wait for the work now enqueued on `stream`.
    ///
    /// # Safety
    /// If `access` is a write, `self` must belong to a mutable view that the caller holds exclusively. `buffer_stream`
    /// must be the result of `begin_access`.
    pub(crate) unsafe fn end_access(&self, buffer_stream: &Stream, stream: &Stream, access: Access) -> Result<()> {
        buffer_stream.wait_for(stream)?;
        // SAFETY: `record_access` was instantiated for the type of `buffer`, which is borrowed exclusively for a write.
        unsafe { (self.record_access)(self.buffer, access) };
        Ok(())
    }
}

fn make_cuda_region<T: Element>(buffer: &impl DevicePtr<T>, layout: Layout, offset: usize) -> Result<RawTensor> {
    let device = Device::Cuda(buffer.stream().context().ordinal());
    make_region_in_buffer(buffer.device_ptr(buffer.stream()).0 as *mut T, buffer.len(), device, layout, offset)
}

impl<'a, T: Element> TensorView<'a, T> {
    /// A row-major view of a whole `CudaSlice` or `CudaView`. Ops on any stream are ordered with the slice's own work.
    pub fn from_cuda<B: CudaMemory<T>>(buffer: &'a B, shape: &[usize]) -> Result<Self> {
        Self::from_cuda_with_layout(buffer, make_contiguous_layout(shape, buffer.len())?, 0)
    }

    /// The counterpart of [`TensorView::with_layout`] for a cudarc buffer.
    pub fn from_cuda_with_layout<B: CudaMemory<T>>(buffer: &'a B, layout: Layout, offset: usize) -> Result<Self> {
        let raw = make_cuda_region(buffer, layout, offset)?;
        let buffer = std::ptr::from_ref(buffer).cast_mut().cast();
        Ok(Self::from_tracked(
            raw,
            AccessTracker::CudaSlice(CudaSliceTracker {
                buffer,
                record_access: record_shared_access::<T, B>,
                borrow: PhantomData,
            }),
        ))
    }

    /// A contiguous device view as a buffer that cudarc's copies and launches accept on `stream`.
    pub fn to_cuda(self, stream: &Arc<CudaStream>) -> Result<CudaBuffer<Self>> {
        CudaBuffer::acquire_view(self, stream, Access::Read)?;
        Ok(CudaBuffer { view: self, stream: stream.clone() })
    }
}

impl<'a, T: Element> TensorViewMut<'a, T> {
    /// A row-major, writable view of a whole `CudaSlice` or `CudaViewMut`.
    pub fn from_cuda<B: CudaMemory<T> + DevicePtrMut<T>>(buffer: &'a mut B, shape: &[usize]) -> Result<Self> {
        let raw = make_cuda_region(buffer, make_contiguous_layout(shape, buffer.len())?, 0)?;
        let buffer = std::ptr::from_mut(buffer).cast();
        Self::from_tracked(
            raw,
            AccessTracker::CudaSlice(CudaSliceTracker {
                buffer,
                record_access: record_exclusive_access::<T, B>,
                borrow: PhantomData,
            }),
        )
    }

    /// A contiguous device view as a buffer that cudarc can write on `stream`.
    pub fn into_cuda(self, stream: &Arc<CudaStream>) -> Result<CudaBuffer<Self>> {
        CudaBuffer::acquire_view(self.view(), stream, Access::Write)?;
        Ok(CudaBuffer { view: self, stream: stream.clone() })
    }
}

/// A view that implements cudarc's `DevicePtr`, and `DevicePtrMut` if it is mutable.
pub struct CudaBuffer<V> {
    view: V,
    stream: Arc<CudaStream>,
}

impl<T> CudaBuffer<TensorView<'_, T>> {
    fn acquire_view(view: TensorView<T>, stream: &Arc<CudaStream>, access: Access) -> Result<()> {
        let stream = Stream::try_from(stream.clone())?;
        check::arg("tensor", view).on(Device::Cuda(stream.device()))?.contiguous()?;
        match view.access_tracker {
            AccessTracker::Untracked => Ok(()),
            AccessTracker::Storage(storage) => storage.acquire_on_target(&LaunchTarget::Stream(stream), access),
            // SAFETY: a write comes from `into_cuda`, which owns the mutable view.
            AccessTracker::CudaSlice(tracker) => unsafe { tracker.begin_access(&stream, access) }.map(drop),
        }
    }
}

/// Returns the pointer of `view` for use on `access_stream`. The guard synchronizes that stream if the access is not
/// tracked, because the stream differs from `buffer_stream` or the memory belongs to a cudarc buffer.
fn get_device_ptr<'s, T>(
    view: TensorView<T>,
    buffer_stream: &CudaStream,
    access_stream: &'s CudaStream,
) -> (CUdeviceptr, SyncOnDrop<'s>) {
    if access_stream != buffer_stream {
        access_stream.context().record_err(access_stream.join(buffer_stream));
    }
    let is_tracked = access_stream == buffer_stream && !matches!(view.access_tracker, AccessTracker::CudaSlice(_));
    (
        view.as_ptr() as CUdeviceptr,
        if is_tracked { SyncOnDrop::Record(None) } else { SyncOnDrop::sync_stream(access_stream) },
    )
}

macro_rules! impl_device_slice {
    ($view:ident) => {
        impl<T> DeviceSlice<T> for CudaBuffer<$view<'_, T>> {
            fn len(&self) -> usize {
                self.view.layout().len()
            }

            fn stream(&self) -> &Arc<CudaStream> {
                &self.stream
            }
        }
    };
}
impl_device_slice!(TensorView);
impl_device_slice!(TensorViewMut);

impl<T> DevicePtr<T> for CudaBuffer<TensorView<'_, T>> {
    fn device_ptr<'s>(&'s self, stream: &'s CudaStream) -> (CUdeviceptr, SyncOnDrop<'s>) {
        get_device_ptr(self.view, &self.stream, stream)
    }
}

impl<T> DevicePtrMut<T> for CudaBuffer<TensorViewMut<'_, T>> {
    fn device_ptr_mut<'s>(&'s mut self, stream: &'s CudaStream) -> (CUdeviceptr, SyncOnDrop<'s>) {
        get_device_ptr(self.view.view(), &self.stream, stream)
    }
}
