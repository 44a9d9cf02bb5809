//! Runs ops on a program's own CUDA stream and memory, by implementing `GpuContext`.

use std::{
    process::ExitCode,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use cudarc::driver::{CudaContext, CudaStream, DevicePtr};
use sparsevox::{
    Allocation, Context, DType, Result, TensorView,
    gpu::{GpuContext, Stream},
    points::{Grid, Options, voxelize},
    tensor::bytes_for,
};

/// A context with a stream that the program created, which counts the bytes that ops allocate.
struct CountingContext {
    stream: Arc<CudaStream>,
    allocated_bytes: AtomicUsize,
}

impl GpuContext for CountingContext {
    fn device(&self) -> usize {
        self.stream.context().ordinal()
    }

    /// For a raw `CUstream`, use `Stream::borrowed`.
    fn stream(&self) -> Result<Stream> {
        self.stream.clone().try_into()
    }

    /// Without this method, memory comes from a stream-ordered pool.
    fn allocate(&self, dtype: DType, shape: &[usize]) -> Result<Allocation> {
        let bytes = bytes_for(dtype, shape)?;
        self.allocated_bytes.fetch_add(bytes, Relaxed);
        let buffer = self.stream.alloc_zeros::<u8>(bytes.max(1))?;
        let pointer = buffer.device_ptr(&self.stream).0 as *mut u8;
        // SAFETY: `buffer` is newly allocated with at least `bytes` bytes, and cudarc allocates and frees it in stream
        // order on this stream.
        Ok(unsafe { Allocation::on_stream(pointer, bytes, self.stream()?, buffer) })
    }
}

pub(crate) fn run() -> Result<()> {
    // Without a driver this returns a descriptive error, whereas cudarc would panic.
    sparsevox::gpu::device_count()?;
    let gpu = CountingContext { stream: CudaContext::new(0)?.new_stream()?, allocated_bytes: AtomicUsize::new(0) };
    let context: Context = (&gpu).into();

    let points = TensorView::new(&[0.25f32, 0.5, 1.5, 0.5, 0.75, 0.5], &[3, 2])?.copy_to(context)?;
    let grid = Grid::new(&[1.0, 1.0], &[0.0, 0.0, 2.0, 2.0])?;
    let voxels = voxelize(context, points.erased(), &grid, &Options::default())?;
    let means = voxels.features.erased().to_host(context)?;
    println!(
        "means {:?}, in {} bytes of the program's memory",
        means.as_slice::<f32>()?,
        gpu.allocated_bytes.load(Relaxed)
    );
    assert_eq!(means.as_slice::<f32>()?, [0.5, 0.5, 1.5, 0.5]);
    Ok(())
}

fn main() -> ExitCode {
    run().inspect_err(|error| eprintln!("error: {error}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
