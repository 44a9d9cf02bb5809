//! A reference to one of torch's tensors.

use std::{mem::ManuallyDrop, ops::Range, ptr, slice};

use sparsevox::{
    DType, Device, Error, Layout, Result, TensorView, TensorViewMut,
    tensor::{MAX_RANK, bytes_for},
};

use super::{
    allocation::allocate,
    shim::{Handle, call, get_shim},
};

/// One counted reference to a strided tensor.
pub struct TorchTensor(Handle);

// SAFETY: libtorch counts references atomically, and any thread may drop one.
unsafe impl Send for TorchTensor {}
// SAFETY: the methods only read the tensor's metadata.
unsafe impl Sync for TorchTensor {}

/// The sizes and strides that torch assigns to a contiguous tensor of a shape that [`Layout`] accepts.
fn compute_contiguous_layout(shape: &[usize]) -> ([i64; MAX_RANK], [i64; MAX_RANK]) {
    let (mut sizes, mut strides, mut stride) = ([0; MAX_RANK], [0; MAX_RANK], 1i64);
    for (axis, &size) in shape.iter().enumerate().rev() {
        (sizes[axis], strides[axis]) = (size as i64, stride);
        stride = stride.saturating_mul(size.max(1) as i64);
    }
    (sizes, strides)
}

impl TorchTensor {
    /// Takes ownership of `handle`.
    ///
    /// # Safety
    /// `handle` must be a tensor handle that nothing else will delete.
    pub unsafe fn from_raw(handle: Handle) -> Self {
        Self(handle)
    }

    /// Releases ownership of the handle.
    pub fn into_raw(self) -> Handle {
        ManuallyDrop::new(self).0
    }

    /// The handle, which this value still owns.
    #[cfg(feature = "python")]
    pub fn as_raw(&self) -> Handle {
        self.0
    }

    /// An uninitialized contiguous tensor from torch's allocator.
    pub fn empty(device: Device, dtype: DType, shape: &[usize]) -> Result<Self> {
        let bytes = bytes_for(dtype, shape)?;
        let code = get_shim().dtypes.iter().find(|entry| entry.0 == dtype);
        let code = code.ok_or_else(|| Error::argument("dtype", "a dtype that the operators support", dtype))?.1;
        let ((sizes, strides), rank) = (compute_contiguous_layout(shape), shape.len());
        allocate(device, code, &sizes[..rank], &strides[..rank], bytes).map(Self)
    }

    /// A host vector.
    pub fn from_slice(values: &[i64]) -> Result<Self> {
        let tensor = Self::empty(Device::Cpu, DType::I64, &[values.len()])?;
        // SAFETY: the tensor is newly allocated, aligned and as long as the slice.
        unsafe { tensor.get_pointer()?.cast_mut().cast::<i64>().copy_from(values.as_ptr(), values.len()) };
        Ok(tensor)
    }

    /// Another reference to the same tensor.
    pub fn try_clone(&self) -> Result<Self> {
        // SAFETY: the handle is alive.
        unsafe { call!(aoti_torch_new_tensor_handle(self.0) => ptr::null_mut()) }.map(Self)
    }

    /// The first elements of a contiguous tensor in another shape. Autograd does not see it as a view.
    pub fn with_shape(&self, shape: &[usize]) -> Result<Self> {
        let is_equal = self.get_sizes()?.iter().map(|&size| size as usize).eq(shape.iter().copied());
        if is_equal { self.try_clone() } else { self.select_elements(0, shape) }
    }

    /// As [`Self::with_shape`], from the element at `offset` on. The result is always a new tensor.
    pub fn select_elements(&self, offset: usize, shape: &[usize]) -> Result<Self> {
        let view = self.view()?;
        let end = offset.saturating_add(Layout::contiguous(shape)?.len());
        assert!(
            view.layout().is_contiguous() && end <= view.layout().len(),
            "{view:?} does not hold {shape:?} at {offset}"
        );
        let ((sizes, strides), rank) = (compute_contiguous_layout(shape), shape.len() as i64);
        let (sizes, strides) = (sizes.as_ptr(), strides.as_ptr());
        // SAFETY: both arrays hold `rank` values, which address only elements of the tensor.
        unsafe { call!(aoti_torch__reinterpret_tensor(self.0, rank, sizes, strides, offset as i64) => ptr::null_mut()) }
            .map(Self)
    }

    /// The device of its storage.
    pub fn device(&self) -> Result<Device> {
        // SAFETY: the handle is alive.
        let (device_type, index) = unsafe {
            (call!(aoti_torch_get_device_type(self.0) => 0)?, call!(aoti_torch_get_device_index(self.0) => 0)?)
        };
        match device_type {
            _ if device_type == get_shim().cpu => Ok(Device::Cpu),
            _ if device_type == get_shim().cuda => Ok(Device::Cuda(index as usize)),
            _ => Err(Error::argument(
                "tensor",
                "a tensor on the CPU or a CUDA device",
                format!("device type {device_type}"),
            )),
        }
    }

    /// The type of its elements.
    pub fn dtype(&self) -> Result<DType> {
        // SAFETY: the handle is alive.
        let code = unsafe { call!(aoti_torch_get_dtype(self.0) => 0) }?;
        get_shim().dtypes.iter().find(|entry| entry.1 == code).map(|entry| entry.0).ok_or_else(|| {
            Error::argument("tensor", "a float of 16 bits or more, or an integer", format!("torch's dtype {code}"))
        })
    }

    /// The address of the element at index zero.
    pub fn get_pointer(&self) -> Result<*const u8> {
        // SAFETY: the handle is alive.
        unsafe { call!(torch_get_const_data_ptr(self.0) => ptr::null()) }
    }

    /// The address of the element at index zero, for writing. It first copies a storage that is copy-on-write.
    pub fn get_mutable_pointer(&self) -> Result<*mut u8> {
        // SAFETY: the handle is alive.
        unsafe { call!(torch_get_mutable_data_ptr(self.0) => ptr::null_mut()) }
    }

    fn get_sizes(&self) -> Result<&[i64]> {
        // SAFETY: the handle is alive, and has a size for each axis.
        unsafe {
            let rank = call!(aoti_torch_get_dim(self.0) => 0)? as usize;
            Ok(if rank == 0 {
                &[]
            } else {
                slice::from_raw_parts(call!(aoti_torch_get_sizes(self.0) => ptr::null())?, rank)
            })
        }
    }

    /// Its elements, for use on torch's current stream.
    pub fn view(&self) -> Result<TensorView<'_>> {
        let sizes = self.get_sizes()?;
        // SAFETY: the handle is alive, and has a stride for each axis.
        let strides = unsafe {
            let pointer = call!(aoti_torch_get_strides(self.0) => ptr::null())?;
            if sizes.is_empty() { &[] } else { slice::from_raw_parts(pointer, sizes.len()) }
        };
        let layout = Layout::from_i64(sizes, strides)?;
        // SAFETY: the reference keeps the memory alive, and torch's allocator reuses it only in stream order. As for
        // any operator, the caller of the operator prevents concurrent writes by other threads and streams.
        unsafe { TensorView::from_raw(self.get_pointer()?, self.dtype()?, layout, self.device()?) }
    }
}

fn get_address_range(view: TensorView) -> Range<usize> {
    let address = |offset: isize| view.as_ptr().addr().wrapping_add_signed(offset * view.dtype().size() as isize);
    let span = view.layout().span();
    address(span.start)..address(span.end)
}

/// Writable views of the argument `name`, whose `tensors` must share no memory with each other or with `inputs`.
pub fn view_disjoint_mutably<'a, 'b>(
    name: &str,
    tensors: impl IntoIterator<Item = &'a TorchTensor>,
    inputs: impl IntoIterator<Item = TensorView<'b>>,
) -> Result<Vec<TensorViewMut<'a>>> {
    let parts = tensors.into_iter().map(|tensor| Ok((tensor.get_mutable_pointer()?, tensor.view()?)));
    let parts = parts.collect::<Result<Vec<_>>>()?;
    let mut ranges: Vec<_> =
        parts.iter().map(|&(_, view)| get_address_range(view)).filter(|range| !range.is_empty()).collect();
    ranges.sort_unstable_by_key(|range| range.start);
    let is_overlapped = |input: Range<usize>| {
        let next = ranges.get(ranges.partition_point(|range| range.end <= input.start));
        !input.is_empty() && next.is_some_and(|range| range.start < input.end)
    };
    if ranges.array_windows().any(|[a, b]| b.start < a.end)
        || inputs.into_iter().map(get_address_range).any(is_overlapped)
    {
        return Err(Error::argument(name, "no overlap with another argument", "overlapping memory"));
    }
    // SAFETY: as for `TorchTensor::view`, and no other argument shares these elements.
    let view_mutably = |(pointer, view): (_, TensorView)| unsafe {
        TensorViewMut::from_raw(pointer, view.dtype(), *view.layout(), view.device())
    };
    parts.into_iter().map(view_mutably).collect()
}

impl Drop for TorchTensor {
    fn drop(&mut self) {
        // SAFETY: this value owns the handle.
        let _ = unsafe { call!(aoti_torch_delete_tensor_object(self.0)) };
    }
}
