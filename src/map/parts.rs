//! Sites and maps decomposed into integers and tensors, so that they can pass through another framework's ops.

use std::{ops::RangeInclusive, vec};

use super::{MAX_DIMS, window::KernelShape};
use crate::{
    base::{DType, Device, Error, Result, require},
    tensor::{Tensor, check::arg},
};

/// The contents of [`Sites`](super::Sites), a [`KernelMap`](super::KernelMap) or a
/// [`BackwardMap`](super::BackwardMap). The format belongs to one build and one device, and is not for storage.
///
/// # Safety
/// `from_parts` checks the header, and the dtype, shape, device and alignment of each tensor. It does not read the
/// tensors' elements. No op uses an element as an unchecked address, so no value causes an out-of-bounds access.
///
/// GPU kernels do rely on those elements to write every row of a result. So the caller of `from_parts` must ensure one
/// of the following:
///
/// - The header and the elements equal those that `to_parts` returned.
/// - The tensors are on the host, where ops initialize their whole result for any elements.
/// - Every tensor computed from the value, or from sites and maps derived from it, is treated as possibly
///   uninitialized: it may contain stale device memory.
#[derive(Clone, Debug, Default)]
pub struct Parts {
    /// Sizes and flags.
    pub header: Vec<i64>,
    /// Contiguous int32 tensors.
    pub tensors: Vec<Tensor>,
}

impl Parts {
    pub(super) fn push_integers(&mut self, values: impl IntoIterator<Item = usize>) {
        self.header.extend(values.into_iter().map(|value| value as i64));
    }

    pub(super) fn push_list(&mut self, values: &[u32]) {
        self.header.push(values.len() as i64);
        self.header.extend(values.iter().map(|&value| i64::from(value)));
    }
}

/// Reads and validates parts in the order in which they were written.
pub(super) struct PartsReader {
    header: vec::IntoIter<i64>,
    tensors: vec::IntoIter<Tensor>,
    pub device: Device,
}

impl PartsReader {
    pub fn new(Parts { header, tensors }: Parts) -> Self {
        let device = tensors.first().map_or(Device::Cpu, Tensor::device);
        Self { header: header.into_iter(), tensors: tensors.into_iter(), device }
    }

    pub fn read_integer(&mut self, range: RangeInclusive<usize>) -> Result<usize> {
        let entry = self.header.next();
        (entry.and_then(|value| usize::try_from(value).ok()).filter(|value| range.contains(value)))
            .ok_or_else(|| Error::argument("parts", format!("a header entry in {range:?}"), format!("{entry:?}")))
    }

    pub fn read_flag(&mut self) -> Result<bool> {
        Ok(self.read_integer(0..=1)? == 1)
    }

    pub fn read_list(&mut self) -> Result<Vec<usize>> {
        (0..self.read_integer(1..=MAX_DIMS)?).map(|_| self.read_integer(0..=usize::MAX)).collect()
    }

    pub fn read_kernel_shape(&mut self) -> Result<KernelShape> {
        KernelShape::new(&self.read_list()?)
    }

    pub fn read_tensor(&mut self, shape: &[usize]) -> Result<Tensor> {
        let tensor = self.tensors.next().ok_or_else(|| Error::argument("parts", "another tensor", "none"))?;
        arg("parts", tensor.erased()).on(self.device)?.dtype(DType::I32)?.shape(shape)?.contiguous()?;
        Ok(tensor)
    }

    /// Reads a tensor that kernels access with 16-byte vector loads.
    pub fn read_aligned_tensor(&mut self, shape: &[usize]) -> Result<Tensor> {
        let tensor = self.read_tensor(shape)?;
        let (is_aligned, address) = (tensor.layout().is_empty() || tensor.as_ptr().addr() % 16 == 0, tensor.as_ptr());
        require!(is_aligned, "parts", "tensors aligned to 16 bytes", "one at {address:p}");
        Ok(tensor)
    }
}
