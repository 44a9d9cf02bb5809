//! The owned, dtype-erased tensor.

use std::{any::Any, fmt, sync::Arc};

use super::{
    Access, AccessTracker, Allocation, Layout, Storage, TensorView, TensorViewMut,
    raw_tensor::{RawTensor, raw_tensor_methods},
    view::{make_contiguous_layout, make_foreign_region, make_region_in_buffer},
};
use crate::{
    base::{DType, Device, Element, Result, require},
    runtime::{LaunchTarget, Stream},
};

/// A name, dtype, layout and device over a reference-counted buffer. Cloning is cheap and shares the buffer.
///
/// The buffer tracks the streams that access it. Work on another stream, host access and deallocation all wait for
/// conflicting work.
///
/// ```
/// use sparsevox::Tensor;
/// let tensor = Tensor::from_vec(vec![1i32, 2, 3, 4, 5, 6], &[2, 3])?.permute(&[1, 0])?.named("ids");
/// assert_eq!(tensor.to_string(), "ids: int32 [3, 2] with strides [1, 3] on cpu");
/// assert_eq!(tensor.view::<i32>()?.to_vec()?, [1, 4, 2, 5, 3, 6]);
/// assert!(tensor.view::<f32>().is_err());
/// # Ok::<(), sparsevox::Error>(())
/// ```
///
/// ```compile_fail,E0505
/// let tensor = sparsevox::Tensor::from_vec(vec![0u8], &[1]).unwrap();
/// let view = tensor.view::<u8>().unwrap();
/// drop(tensor);
/// view.to_vec().unwrap();
/// ```
#[derive(Clone)]
pub struct Tensor {
    pub(crate) raw: RawTensor,
    pub(crate) storage: Arc<Storage>,
    name: Option<Arc<str>>,
}

impl Tensor {
    pub(crate) fn from_raw_tensor(raw: RawTensor, allocation: Allocation, writable: bool) -> Self {
        Self { raw, storage: Arc::new(Storage::new(allocation, writable)), name: None }
    }

    /// A row-major host tensor that takes ownership of `data`.
    pub fn from_vec<T: Element>(mut data: Vec<T>, shape: &[usize]) -> Result<Self> {
        let raw = make_region_in_buffer(
            data.as_mut_ptr(),
            data.len(),
            Device::Cpu,
            make_contiguous_layout(shape, data.len())?,
            0,
        )?;
        // SAFETY: moving the vector into the allocation does not move its elements, and nothing else can access them.
        let allocation = unsafe { Allocation::new(raw.data_ptr, size_of_val(&data[..]), Device::Cpu, data) };
        Ok(Self::from_raw_tensor(raw, allocation, true))
    }

    /// A tensor over initialized memory, whose element at index zero is `offset` elements into `allocation`.
    ///
    /// # Safety
    /// Every element that `layout` addresses must be a valid value of `dtype`.
    pub unsafe fn from_allocation(
        allocation: Allocation,
        dtype: DType,
        layout: Layout,
        offset: usize,
        writable: bool,
    ) -> Result<Self> {
        layout.require_within(offset, allocation.byte_count / dtype.size())?;
        let data_ptr = allocation.base_ptr.wrapping_add(offset * dtype.size());
        Ok(Self::from_raw_tensor(
            make_foreign_region(data_ptr, dtype, layout, allocation.device)?,
            allocation,
            writable,
        ))
    }

    /// A tensor over the memory of `view`, which `owner` keeps alive. Accesses to device memory and its deallocation
    /// are ordered on `stream`. If that is `None`, the memory must have no pending work, and `owner` is dropped after
    /// all streams have finished accessing it.
    ///
    /// # Safety
    /// The memory of `view` must meet the preconditions of [`Allocation::on_stream`], or those of [`Allocation::new`]
    /// if `stream` is `None`.
    pub unsafe fn from_foreign(
        view: TensorView,
        stream: Option<Stream>,
        writable: bool,
        owner: impl Any + Send + Sync,
    ) -> Self {
        let span = view.layout().span();
        let element_size = view.dtype().size();
        let base_ptr = view.raw.data_ptr.wrapping_offset(span.start * element_size as isize);
        let byte_count = span.len() * element_size;
        // SAFETY: the range is the span of `view`. The caller guarantees that `owner` keeps it valid, that no other
        // access conflicts, and that its reuse is ordered on `stream` if there is one.
        let allocation = unsafe {
            match stream {
                Some(stream) => Allocation::on_stream(base_ptr, byte_count, stream, owner),
                None => Allocation::new(base_ptr, byte_count, view.device(), owner),
            }
        };
        Self::from_raw_tensor(view.raw, allocation, writable)
    }

    raw_tensor_methods!();

    /// The same tensor with a name, which `Display` shows.
    pub fn named(self, name: &str) -> Self {
        Self { name: Some(name.into()), ..self }
    }

    /// The name, if it has one.
    pub fn name(&self) -> Option<&str> {
        self.name.as_deref()
    }

    /// Whether the buffer was allocated by [`Pinned`](crate::gpu::Pinned).
    pub fn is_pinned(&self) -> bool {
        self.storage.allocation.pinned
    }

    /// The value that keeps the buffer alive, if its type is `O`. An [`Allocator`](crate::Allocator) can use this to
    /// recognize its own memory.
    pub fn owner<O: Any>(&self) -> Option<&O> {
        self.storage.owner().downcast_ref()
    }

    /// A view, if `T` is the tensor's dtype.
    pub fn view<T: Element>(&self) -> Result<TensorView<'_, T>> {
        self.erased().typed()
    }

    /// A view with no compile-time element type.
    pub fn erased(&self) -> TensorView<'_> {
        TensorView::from_tracked(self.raw, AccessTracker::Storage(&self.storage))
    }

    /// A writable view, if `T` is the tensor's dtype, no clone shares the buffer, and the buffer is not read-only.
    pub fn view_mut<T: Element>(&mut self) -> Result<TensorViewMut<'_, T>> {
        self.erased_mut()?.typed()
    }

    /// A mutable view with no compile-time element type, under the conditions of [`Tensor::view_mut`].
    pub fn erased_mut(&mut self) -> Result<TensorViewMut<'_>> {
        require!(self.storage.writable, "tensor", "a writable buffer", "a read-only one: {self}");
        let is_unique = Arc::get_mut(&mut self.storage).is_some();
        require!(is_unique, "tensor", "a buffer that no other tensor shares", "a shared one: {self}");
        TensorViewMut::from_tracked(self.raw, AccessTracker::Storage(&self.storage))
    }

    /// The elements of a contiguous host tensor.
    pub fn as_slice<T: Element>(&self) -> Result<&[T]> {
        self.view()?.as_slice()
    }

    /// The elements of a contiguous host tensor, under the conditions of [`Tensor::view_mut`].
    pub fn as_slice_mut<T: Element>(&mut self) -> Result<&mut [T]> {
        self.view_mut()?.into_slice()
    }

    /// Orders another framework's `access` after pending work. Makes `stream` wait, or blocks the host if `stream` is
    /// `None` or the tensor is in host memory.
    pub(crate) fn synchronize_for_export(&self, stream: Option<&Stream>, access: Access) -> Result<()> {
        let (Some(stream), Device::Cuda(device)) = (stream, self.device()) else {
            return self.storage.synchronize_for_host(access);
        };
        require!(stream.device() == device, "stream", "one on cuda:{device}", "{stream:?}");
        self.storage.acquire_on_target(&LaunchTarget::Stream(stream.clone()), access)
    }
}

impl fmt::Display for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(name) = &self.name {
            write!(f, "{name}: ")?;
        }
        write!(f, "{}{}", self.raw, if self.is_pinned() { " (pinned)" } else { "" })
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
