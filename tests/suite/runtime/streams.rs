//! Synchronization between streams, the host and cudarc's buffers.

use cudarc::driver::{CudaContext, result};
use sparsevox::{
    Context, DType, Layout, Result, Tensor, TensorView, TensorViewMut,
    gpu::{GpuContext, OwnedGpu, Pinned, Stream},
    tensor::{clear, copy},
};

use crate::support::{
    assertions::assert_error_contains,
    gpu::StreamBlocker,
    tensors::{download, make_arange, upload},
};

trials! {
    gpu_only: read_waits_for_pending_write, write_waits_for_pending_reads, memory_in_use_is_not_reused,
        host_access_to_pinned_memory_synchronizes, copy_from_borrowed_host_memory_is_synchronous,
        cudarc_slices_are_ordered_with_other_streams, tensors_convert_to_cudarc_buffers,
        external_streams_convert_to_contexts, current_cuda_context_is_preserved;
}

const VALUES: [i32; 4] = [1, 2, 3, 4];

fn make_zeros(context: Context) -> Result<Tensor> {
    Tensor::zeros(&context, DType::I32, &[4])
}

fn read_waits_for_pending_write(gpu: &OwnedGpu) -> Result<()> {
    let (blocked, other_gpu) = (Context::from(gpu), OwnedGpu::new(0)?);
    let (source, mut target) = (upload(blocked, &VALUES, &[4])?, make_zeros(blocked)?);
    let mut blocker = StreamBlocker::new(gpu)?;
    blocker.enqueue_delay(blocked)?;
    copy(blocked, source.erased(), target.erased_mut()?)?;
    assert_eq!(download::<i32>((&other_gpu).into(), target.erased())?, VALUES);
    Ok(())
}

fn write_waits_for_pending_reads(gpu: &OwnedGpu) -> Result<()> {
    let (blocked, other_gpu) = (Context::from(gpu), OwnedGpu::new(0)?);
    let (mut source, mut target) = (upload((&other_gpu).into(), &VALUES, &[4])?, make_zeros(blocked)?);
    let mut blocker = StreamBlocker::new(gpu)?;
    blocker.enqueue_delay(blocked)?;
    copy(blocked, source.erased(), target.erased_mut()?)?;
    clear((&other_gpu).into(), source.erased_mut()?)?;
    assert_eq!(download::<i32>(blocked, target.erased())?, VALUES);
    assert_eq!(download::<i32>(blocked, source.erased())?, [0; 4]);
    Ok(())
}

fn memory_in_use_is_not_reused(gpu: &OwnedGpu) -> Result<()> {
    let (blocked, other_gpu) = (Context::from(gpu), OwnedGpu::new(0)?);
    let (source, mut target) = (upload((&other_gpu).into(), &VALUES, &[4])?, make_zeros(blocked)?);
    let mut blocker = StreamBlocker::new(gpu)?;
    blocker.enqueue_delay(blocked)?;
    copy(blocked, source.erased(), target.erased_mut()?)?;
    drop(source);
    let _later_allocations = (0..16).map(|_| make_zeros((&other_gpu).into())).collect::<Result<Vec<_>>>()?;
    assert_eq!(download::<i32>(blocked, target.erased())?, VALUES);
    Ok(())
}

fn host_access_to_pinned_memory_synchronizes(gpu: &OwnedGpu) -> Result<()> {
    let context = Context::from(gpu);
    let mut pinned = Tensor::zeros(&Pinned::new(0)?, DType::I32, &[4])?;
    let (source, mut target) = (upload(context, &VALUES, &[4])?, make_zeros(context)?);
    let mut blocker = StreamBlocker::new(gpu)?;
    blocker.enqueue_delay(context)?;
    copy(context, source.erased(), pinned.erased_mut()?)?;
    assert_eq!(pinned.as_slice::<i32>()?, VALUES);

    blocker.enqueue_delay(context)?;
    copy(context, pinned.erased(), target.erased_mut()?)?;
    pinned.as_slice_mut()?.fill(9);
    assert_eq!(download::<i32>(context, target.erased())?, VALUES);

    blocker.enqueue_delay(context)?;
    copy(context, pinned.erased(), target.erased_mut()?)?;
    drop(pinned);
    assert_eq!(download::<i32>(context, target.erased())?, [9; 4]);
    Ok(())
}

/// The driver copies pinned memory asynchronously, but a borrowed slice has no storage that tracks the pending access.
fn copy_from_borrowed_host_memory_is_synchronous(gpu: &OwnedGpu) -> Result<()> {
    let context = Context::from(gpu);
    let (mut pinned, mut target) = (Tensor::zeros(&Pinned::new(0)?, DType::I32, &[4])?, make_zeros(context)?);
    let slice = pinned.as_slice_mut()?;
    slice.copy_from_slice(&VALUES);
    let mut blocker = StreamBlocker::new(gpu)?;
    blocker.enqueue_delay(context)?;
    copy(context, TensorView::new(slice, &[4])?, target.view_mut()?)?;
    slice.fill(9);
    assert_eq!(download::<i32>(context, target.erased())?, VALUES);
    Ok(())
}

fn cudarc_slices_are_ordered_with_other_streams(gpu: &OwnedGpu) -> Result<()> {
    let (context, cudarc_stream) = (Context::from(gpu), CudaContext::new(0)?.new_stream()?);
    let (source, mut target) = (cudarc_stream.clone_htod(&VALUES)?, cudarc_stream.alloc_zeros::<i32>(4)?);
    let broadcast = TensorView::from_cuda_with_layout(&source, Layout::strided(&[2, 2], &[-2, 0])?, 3)?;
    assert_eq!(download::<i32>(context, broadcast.erase())?, [4, 4, 2, 2]);
    assert_error_contains(TensorView::from_cuda(&source.slice(1..), &[4]), &["shape", "3 elements"]);

    let mut blocker = StreamBlocker::new(gpu)?;
    blocker.enqueue_delay(context)?;
    copy(context, TensorView::from_cuda(&source, &[2, 2])?, TensorViewMut::from_cuda(&mut target, &[2, 2])?)?;
    drop(source);
    let _later_allocation = cudarc_stream.alloc_zeros::<i32>(4)?;
    assert_eq!(cudarc_stream.clone_dtoh(&target)?, VALUES);
    Ok(())
}

fn tensors_convert_to_cudarc_buffers(gpu: &OwnedGpu) -> Result<()> {
    let (context, cudarc_stream) = (Context::from(gpu), CudaContext::new(0)?.new_stream()?);
    let (source, mut tensor) = (upload(context, &VALUES, &[4])?, make_zeros(context)?);
    let mut blocker = StreamBlocker::new(gpu)?;
    blocker.enqueue_delay(context)?;
    copy(context, source.erased(), tensor.erased_mut()?)?;
    assert_eq!(cudarc_stream.clone_dtoh(&tensor.view::<i32>()?.to_cuda(&cudarc_stream)?)?, VALUES);

    cudarc_stream.memcpy_htod(&[7, 8], &mut tensor.view_mut::<i32>()?.slice(0, 1..3)?.into_cuda(&cudarc_stream)?)?;
    assert_eq!(download::<i32>(context, tensor.erased())?, [1, 7, 8, 4]);
    assert_error_contains(tensor.view::<i32>()?.flip(0)?.to_cuda(&cudarc_stream), &["contiguous"]);
    assert_error_contains(
        make_arange(&[4])?.view::<i32>()?.to_cuda(&cudarc_stream),
        &["expected device cuda:0, got cpu"],
    );
    Ok(())
}

fn external_streams_convert_to_contexts(gpu: &OwnedGpu) -> Result<()> {
    // SAFETY: `gpu` owns the stream, and outlives `borrowed` and the tensors allocated on it.
    let borrowed = unsafe { Stream::borrowed(0, gpu.cudarc().cu_stream()) }?;
    assert_eq!(borrowed, gpu.stream()?);
    for stream in [borrowed, Stream::default_of(0)?, CudaContext::new(0)?.new_stream()?.try_into()?] {
        let context = Context::from(&stream);
        assert_eq!(download::<i32>(context, upload(context, &VALUES, &[4])?.erased().flip(0)?)?, [4, 3, 2, 1]);
    }
    assert_error_contains(Stream::try_from(CudaContext::new(0)?.per_thread_stream()), &["per-thread"]);
    Ok(())
}

fn current_cuda_context_is_preserved(_: &OwnedGpu) -> Result<()> {
    let work = || {
        let (first, second) = (OwnedGpu::new(0)?, OwnedGpu::new(0)?);
        let tensor = upload((&first).into(), &VALUES, &[4])?;
        assert_eq!(download::<i32>((&second).into(), tensor.erased().flip(0)?)?, [4, 3, 2, 1]);
        drop((first, second, tensor));
        assert_eq!(result::ctx::get_current()?, None);
        Ok(())
    };
    std::thread::spawn(work).join().unwrap()
}
