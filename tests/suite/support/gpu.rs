//! GPU fixtures that expose uninitialized reads and missing synchronization.

use sparsevox::{
    Allocation, Context, DType, Device, Result, Tensor,
    gpu::{GpuContext, OwnedGpu, Stream},
    tensor::{bytes_for, copy},
};

use crate::support::tensors::upload;

/// Returns `dtype`, or f16 in place of bf16 on a GPU whose convolutions do not support that.
pub fn select_conv_dtype(context: Context, dtype: DType) -> DType {
    match (dtype, context.device()) {
        (DType::BF16, Device::Cuda(ordinal)) if OwnedGpu::new(ordinal).unwrap().properties().arch < 80 => DType::F16,
        _ => dtype,
    }
}

/// A GPU context that fills each allocation with 0xff, which is NaN in each float dtype.
pub struct PoisonedAllocator<'a>(pub &'a dyn GpuContext);

impl GpuContext for PoisonedAllocator<'_> {
    fn device(&self) -> usize {
        self.0.device()
    }

    fn stream(&self) -> Result<Stream> {
        self.0.stream()
    }

    fn allocate(&self, dtype: DType, shape: &[usize]) -> Result<Allocation> {
        let bytes = bytes_for(dtype, shape)?;
        let block = upload(Context::Gpu(self.0), &vec![u8::MAX; bytes], &[bytes])?;
        // SAFETY: `block` is newly allocated, has `bytes` bytes, and is freed in stream order on the same stream.
        Ok(unsafe { Allocation::on_stream(block.as_ptr().cast_mut(), bytes, self.stream()?, block) })
    }
}

/// Keeps a stream busy for some milliseconds, to expose work on another stream that does not synchronize with it.
pub struct StreamBlocker(Tensor, Tensor);

impl StreamBlocker {
    pub fn new(gpu: &OwnedGpu) -> Result<Self> {
        let buffer = || Tensor::zeros(&Context::from(gpu), DType::U8, &[1 << 27]);
        let blocker = Self(buffer()?, buffer()?);
        Context::from(gpu).synchronize()?;
        Ok(blocker)
    }

    pub fn enqueue_delay(&mut self, context: Context) -> Result<()> {
        (0..100).try_for_each(|_| copy(context, self.0.erased(), self.1.erased_mut()?))
    }
}
