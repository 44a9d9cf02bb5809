//! Sites and maps as `Tensor[]`, in a form whose length, ranks and dtypes torch.compile can know in advance.
//!
//! | Index | Tensor |
//! |---|---|
//! | 0 | int64, on the host: the crate's header, and each of its tensors' buffer index, offset and shape |
//! | 1 | empty, on the host: `[rows, 1 + axes, 0]` for sites and `[output rows, input rows, 0]` for maps |
//! | 2 on | a fixed number of flat int32 buffers, of which the last may be empty |
//!
//! An operator's result may not share memory with its arguments. So a backward map refers to the buffers of its kernel
//! map by index, as if they preceded its own.

use sparsevox::{BackwardMap, DType, Device, Error, KernelMap, Layout, Parts, Result, Sites, Tensor};

use super::{abi::tensor::TorchTensor, context::TorchContext};

/// The number of buffers of sites.
pub const SITES_BUFFER_COUNT: usize = 2;
/// The number of buffers of a kernel map.
pub const MAP_BUFFER_COUNT: usize = 1;
/// The number of buffers of a backward map.
pub const BACKWARD_BUFFER_COUNT: usize = 4;
/// The number of tensors before the buffers.
pub const METADATA_TENSOR_COUNT: usize = 2;

/// A `Tensor[]`, such as the parts of sites or of a map.
pub type TensorList = Vec<TorchTensor>;

fn make_list_error(name: &str, actual: impl std::fmt::Display) -> Error {
    Error::argument(name, "an unmodified list that an operator returned", actual)
}

fn get_buffers<'a>(name: &str, list: &'a [TorchTensor], buffer_count: usize) -> Result<&'a [TorchTensor]> {
    let buffers = list.get(METADATA_TENSOR_COUNT..).filter(|buffers| buffers.len() == buffer_count);
    buffers.ok_or_else(|| make_list_error(name, format!("{} tensors", list.len())))
}

impl TorchContext {
    /// The context for the device of sites or of a map.
    pub fn for_list(name: &str, list: &[TorchTensor]) -> Result<Self> {
        Self::for_tensor(
            list.get(METADATA_TENSOR_COUNT).ok_or_else(|| make_list_error(name, format!("{} tensors", list.len())))?,
        )
    }

    /// The index in `buffers` of the buffer that holds `tensor`, and its offset there. A new buffer is appended.
    fn find_buffer_offset(&self, tensor: &Tensor, buffers: &mut TensorList) -> Result<[usize; 2]> {
        let (address, len) = (tensor.as_ptr().addr(), tensor.layout().len());
        if len == 0 {
            return Ok([0, 0]);
        }
        for (index, buffer) in buffers.iter().enumerate() {
            let buffer = buffer.view()?;
            let offset = address.checked_sub(buffer.as_ptr().addr()).map(|bytes| bytes / size_of::<i32>());
            if let Some(offset) = offset.filter(|offset| offset + len <= buffer.layout().len()) {
                return Ok([index, offset]);
            }
        }
        match tensor.owner::<TorchTensor>() {
            Some(owner) if owner.view()?.dtype() == DType::I32 => {
                buffers.push(owner.with_shape(&[owner.view()?.layout().len()])?);
                self.find_buffer_offset(tensor, buffers)
            }
            _ => self.find_buffer_offset(&tensor.erased().copy_to(self.context())?, buffers),
        }
    }

    fn pack(&self, parts: Parts, sizes: [usize; 2], base: &[TorchTensor], buffer_count: usize) -> Result<TensorList> {
        let mut buffers = base.iter().map(TorchTensor::try_clone).collect::<Result<TensorList>>()?;
        let mut header = vec![parts.tensors.len() as i64];
        for tensor in &parts.tensors {
            assert!(tensor.dtype() == DType::I32 && tensor.layout().is_contiguous(), "a part is {tensor}");
            let (location, shape) = (self.find_buffer_offset(tensor, &mut buffers)?, tensor.shape());
            header.extend(location.iter().chain([&shape.len()]).chain(shape).map(|&number| number as i64));
        }
        header.extend(parts.header);
        assert!(buffers.len() <= base.len() + buffer_count, "the parts need more than {buffer_count} buffers");
        while buffers.len() < base.len() + buffer_count {
            buffers.push(TorchTensor::empty(self.context().device(), DType::I32, &[0])?);
        }
        let shape_carrier = TorchTensor::empty(Device::Cpu, DType::I32, &[sizes[0], sizes[1], 0])?;
        Ok([TorchTensor::from_slice(&header)?, shape_carrier].into_iter().chain(buffers.drain(base.len()..)).collect())
    }

    /// The parts that `list` describes, each checked to lie within a buffer of `base` or of `list`.
    ///
    /// Python can write any values to the header and the buffers, so the parts may differ from those exported. They
    /// still meet the precondition of `from_parts`: results go only to torch, whose tensors may be uninitialized, as
    /// those of `torch.empty` are. Like torch's own operators, this assumes that each tensor's storage covers its
    /// shape, and that no other thread writes or resizes it during the call.
    fn unpack(&self, name: &str, list: &[TorchTensor], base: &[TorchTensor], buffer_count: usize) -> Result<Parts> {
        let list_buffers = get_buffers(name, list, buffer_count)?;
        let mut header = list[0].view()?.typed::<i64>()?.as_slice()?.iter();
        let header_error = || make_list_error(name, "an invalid header");
        let mut next = || header.next().and_then(|&number| usize::try_from(number).ok()).ok_or_else(header_error);
        let mut tensors = Vec::with_capacity(buffer_count);
        for _ in 0..next()? {
            let (index, offset) = (next()?, next()?);
            let shape = (0..next()?).map(|_| next()).collect::<Result<Vec<_>>>()?;
            let buffer = self.import(base.iter().chain(list_buffers).nth(index).ok_or_else(header_error)?)?;
            let end = offset.saturating_add(Layout::contiguous(&shape)?.len());
            tensors.push(buffer.slice(0, offset..end)?.reshape(&shape)?);
        }
        Ok(Parts { header: header.copied().collect(), tensors })
    }

    /// Packs sites as a result.
    pub fn export_sites(&self, sites: &Sites) -> Result<TensorList> {
        self.pack(sites.to_parts(), [sites.len(), 1 + sites.dims()], &[], SITES_BUFFER_COUNT)
    }

    /// Packs a kernel map as a result.
    pub fn export_map(&self, map: &KernelMap) -> Result<TensorList> {
        self.pack(map.to_parts(), [map.output_rows(), map.input_rows()], &[], MAP_BUFFER_COUNT)
    }

    /// Packs the backward map of `map` as a result.
    pub fn export_backward(&self, backward: BackwardMap, map: &[TorchTensor]) -> Result<TensorList> {
        let sizes = [backward.output_rows(), backward.input_rows()];
        self.pack(backward.to_parts(), sizes, get_buffers("map", map, MAP_BUFFER_COUNT)?, BACKWARD_BUFFER_COUNT)
    }

    /// Unpacks sites from the argument `name`.
    pub fn import_sites(&self, name: &str, list: &[TorchTensor]) -> Result<Sites> {
        let parts = self.unpack(name, list, &[], SITES_BUFFER_COUNT)?;
        // SAFETY: results of altered parts may be uninitialized, which torch's tensors allow: see `unpack`.
        unsafe { Sites::from_parts(parts) }
    }

    /// Unpacks a kernel map from its argument.
    pub fn import_map(&self, list: &[TorchTensor]) -> Result<KernelMap> {
        let parts = self.unpack("map", list, &[], MAP_BUFFER_COUNT)?;
        // SAFETY: results of altered parts may be uninitialized, which torch's tensors allow: see `unpack`.
        unsafe { KernelMap::from_parts(parts) }
    }

    /// Unpacks a backward map from its argument and that of its kernel map.
    pub fn import_backward(&self, list: &[TorchTensor], map: &[TorchTensor]) -> Result<BackwardMap> {
        let parts = self.unpack("backward", list, get_buffers("map", map, MAP_BUFFER_COUNT)?, BACKWARD_BUFFER_COUNT)?;
        // SAFETY: results of altered parts may be uninitialized, which torch's tensors allow: see `unpack`.
        unsafe { BackwardMap::from_parts(parts) }
    }
}
