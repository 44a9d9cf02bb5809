//! Copies and clears between any layouts and devices.

mod cpu;
mod gpu;
mod plan;

use crate::{
    base::{DType, Device, Element, Result},
    cpu::{Allocator, Host},
    launch::{Context, LaunchContext},
    tensor::{Access, AccessTracker, Layout, Tensor, TensorView, TensorViewMut, check::arg},
};
use plan::CopyPlan;

/// Copies `source` into `target`, which must have its shape and dtype. Either may be on the host or on the context's
/// GPU, with any strides.
///
/// With a GPU context the copy is enqueued on its stream. The call synchronizes only if one view is host memory that is
/// not a [`Pinned`](crate::gpu::Pinned) tensor, or if a strided host view needs a staging buffer.
///
/// ```
/// use sparsevox::{Context, TensorView, TensorViewMut, tensor::copy};
/// let mut transposed = [0; 6];
/// let source = TensorView::new(&[1, 2, 3, 4, 5, 6], &[2, 3])?.permute(&[1, 0])?;
/// copy(Context::CPU, source, TensorViewMut::new(&mut transposed, &[3, 2])?)?;
/// assert_eq!(transposed, [1, 4, 2, 5, 3, 6]);
/// # Ok::<(), sparsevox::Error>(())
/// ```
pub fn copy<T>(context: Context, source: TensorView<T>, target: TensorViewMut<T>) -> Result<()> {
    copy_erased(context, source.erase(), target.erase())
}

fn copy_erased(context: Context, source: TensorView, target: TensorViewMut) -> Result<()> {
    arg("target", target.view()).dtype(source.dtype())?.shape(source.shape())?;
    for (name, view) in [("source", source), ("target", target.view())] {
        if view.device() != Device::Cpu {
            arg(name, view).on(context.device())?;
        }
    }
    if source.layout().is_empty() {
        return Ok(());
    }
    let is_host_to_host = source.device() == Device::Cpu && target.device() == Device::Cpu;
    let threads = match context {
        Context::Gpu(gpu) if !is_host_to_host => return gpu::copy(&LaunchContext::new(gpu)?, source, target),
        Context::Gpu(_) => &crate::cpu::Rayon,
        Context::Cpu(threads) => threads,
    };
    source.synchronize_for_host(Access::Read)?;
    target.view().synchronize_for_host(Access::Write)?;
    // SAFETY: the plan covers two borrowed host views of the same shape, and `target` is exclusive.
    unsafe { cpu::copy(threads, &CopyPlan::new(source, &target)) };
    Ok(())
}

/// Sets every element to zero. A device tensor is cleared on the context's stream.
pub fn clear<T>(context: Context, target: TensorViewMut<T>) -> Result<()> {
    let target = target.erase();
    let is_dense = target.layout().span().len() == target.layout().len();
    match (context, target.device()) {
        _ if target.layout().is_empty() => Ok(()),
        (_, Device::Cpu) if is_dense => {
            target.view().synchronize_for_host(Access::Write)?;
            let plan = CopyPlan::new(target.view(), &target);
            // SAFETY: a dense view is one run of bytes, borrowed exclusively, and zero is a value of every dtype.
            unsafe {
                cpu::clear(if let Context::Cpu(threads) = context { threads } else { &crate::cpu::Rayon }, &plan)
            };
            Ok(())
        }
        (Context::Gpu(gpu), device) if is_dense && device == context.device() => {
            gpu::clear(&LaunchContext::new(gpu)?, target)
        }
        (_, device) => {
            let target_context = if device == Device::Cpu { Context::CPU } else { context };
            arg("target", target.view()).on(target_context.device())?;
            let mut zero = Tensor::zeros(&target_context, target.dtype(), &[])?;
            zero.raw.layout = Layout::strided(target.shape(), &vec![0; target.shape().len()])?;
            copy(target_context, zero.erased(), target)
        }
    }
}

impl<T> TensorView<'_, T> {
    /// A contiguous copy on the context's device.
    pub fn copy_to(&self, context: Context) -> Result<Tensor> {
        let mut output = context.allocate_uninit(self.dtype(), self.shape())?;
        copy(context, self.erase(), output.erased_mut()?)?;
        Ok(output)
    }

    /// A contiguous copy in host memory. The context must be on this view's device.
    pub fn to_host(&self, context: Context) -> Result<Tensor> {
        let mut output = Tensor::allocate_uninit(&Host, self.dtype(), self.shape())?;
        copy(context, self.erase(), output.erased_mut()?)?;
        Ok(output)
    }

    fn is_pinned(&self) -> bool {
        matches!(self.access_tracker, AccessTracker::Storage(storage) if storage.allocation.pinned)
    }
}

/// A tensor that is either a borrowed view or an owned copy.
pub(crate) enum CowTensor<'a> {
    Borrowed(TensorView<'a>),
    Copied(Tensor),
}

impl CowTensor<'_> {
    pub fn view(&self) -> TensorView<'_> {
        match self {
            Self::Borrowed(view) => *view,
            Self::Copied(tensor) => tensor.erased(),
        }
    }

    /// Copies a borrowed view.
    pub fn into_owned(self, context: Context) -> Result<Tensor> {
        match self {
            Self::Borrowed(view) => view.copy_to(context),
            Self::Copied(tensor) => Ok(tensor),
        }
    }

    pub fn as_slice<T: Element>(&self) -> Result<&[T]> {
        self.view().typed()?.as_slice()
    }
}

/// Returns `view`, which must be on the context's device, if it is contiguous and, on a GPU, aligned to 16 bytes.
/// Otherwise returns such a copy.
pub(crate) fn make_contiguous_aligned<'a, T>(context: Context, view: TensorView<'a, T>) -> Result<CowTensor<'a>> {
    if view.erase().is_contiguous_aligned() {
        Ok(CowTensor::Borrowed(view.erase()))
    } else {
        view.copy_to(context).map(CowTensor::Copied)
    }
}

/// Concatenates the rows of `parts`, which are at least one matrix of equal column counts and dtypes.
pub(crate) fn concatenate_rows(context: Context, parts: &[TensorView]) -> Result<Tensor> {
    let shape = [parts.iter().map(|part| part.shape()[0]).sum(), parts[0].shape()[1]];
    let (mut concatenated, mut start) = (context.allocate_uninit(parts[0].dtype(), &shape)?, 0);
    for &part in parts {
        copy(context, part, concatenated.erased_mut()?.slice(0, start..start + part.shape()[0])?)?;
        start += part.shape()[0];
    }
    Ok(concatenated)
}

/// Returns the largest power of two, up to 16, that divides all `values`, which are addresses and byte counts.
pub(crate) fn get_common_alignment(values: impl IntoIterator<Item = usize>) -> usize {
    values.into_iter().fold(16usize, |bits, value| bits | value).isolate_lowest_one()
}

impl Tensor {
    /// A contiguous tensor of zeros from any allocator: [`Host`](crate::Host), [`Pinned`](crate::gpu::Pinned), a
    /// [`Context`] or a custom one.
    pub fn zeros(allocator: &(impl Allocator + ?Sized), dtype: DType, shape: &[usize]) -> Result<Self> {
        let mut tensor = Self::allocate_uninit(allocator, dtype, shape)?;
        let target = tensor.storage.allocation.get_launch_target()?;
        let context = target.as_ref().map_or(Context::Cpu(allocator.threads()), |target| target.into());
        clear(context, tensor.erased_mut()?)?;
        Ok(tensor)
    }
}
