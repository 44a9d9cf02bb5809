//! DLPack import and export.

use std::{ptr::NonNull, sync::Arc};

use dlpark::{DlpackFlags, ffi::DLDeviceType};
use sparsevox::{
    Allocation, Context, DType, Device, Host, Layout, Result, Tensor,
    gpu::{GpuContext, OwnedGpu, Pinned, Stream},
    tensor::{copy, dlpack::DLManagedTensorVersioned as Managed},
};

use crate::support::{
    assertions::assert_error_contains,
    gpu::StreamBlocker,
    tensors::{download, make_arange, upload},
};

trials! {
    cpu_only: dtypes_use_dlpack_type_codes, shared_tensor_is_exported_read_only,
        import_supports_byte_offset_and_null_strides, deleter_runs_once_on_success_and_on_error;
    cpu_and_gpu: round_trip_preserves_pointer_and_strides;
    gpu_only: export_synchronizes_with_the_consumer_stream;
}

/// Exports `tensor`, applies `edit` to the DLPack struct as another framework might, and imports it again.
fn round_trip(tensor: Tensor, stream: Option<&Stream>, edit: impl FnOnce(&mut Managed)) -> Result<Tensor> {
    let mut managed: NonNull<Managed> = tensor.into_dlpack(stream)?;
    // SAFETY: `managed` has no other reference. `edit` leaves it valid, or invalid in a way that `from_dlpack` rejects
    // before it reads the data.
    unsafe {
        edit(managed.as_mut());
        Tensor::from_dlpack(managed, stream)
    }
}

fn dtypes_use_dlpack_type_codes() -> Result<()> {
    for (&dtype, code) in DType::ALL.iter().zip([2, 2, 2, 4, 10, 12, 0, 0, 0, 0, 1, 6]) {
        let imported = round_trip(Tensor::zeros(&Host, dtype, &[])?, None, |managed| {
            let actual = managed.dl_tensor.dtype;
            assert_eq!((actual.code.0, actual.bits as usize, actual.lanes), (code, 8 * dtype.size(), 1));
        })?;
        assert_eq!((imported.dtype(), imported.shape()), (dtype, &[][..]));
    }
    Ok(())
}

fn round_trip_preserves_pointer_and_strides(context: Context) -> Result<()> {
    let tensor = make_arange(&[2, 3])?.erased().copy_to(context)?.permute(&[1, 0])?.flip(0)?;
    let original = (tensor.as_ptr(), *tensor.layout(), tensor.device());
    let mut imported = round_trip(tensor, None, |managed| {
        let expected = if context.device() == Device::Cpu { DLDeviceType::CPU } else { DLDeviceType::CUDA };
        assert_eq!(managed.dl_tensor.device.device_type, expected);
    })?;
    assert_eq!((imported.as_ptr(), *imported.layout(), imported.device()), original);
    assert_eq!(download::<i32>(context, imported.erased_mut()?.view())?, [2, 5, 1, 4, 0, 3]);
    assert_eq!(round_trip(Tensor::zeros(&context, DType::F32, &[0, 3])?, None, |_| ())?.shape(), [0, 3]);
    Ok(())
}

fn shared_tensor_is_exported_read_only() -> Result<()> {
    let shared = make_arange(&[2])?;
    let mut imported = round_trip(shared.clone(), None, |managed| assert_eq!(managed.flags, DlpackFlags::READ_ONLY))?;
    assert_error_contains(imported.erased_mut(), &["read-only"]);
    Ok(())
}

fn import_supports_byte_offset_and_null_strides() -> Result<()> {
    let imported = round_trip(make_arange(&[2, 3])?.slice(1, 0..2)?, None, |managed| {
        (managed.dl_tensor.strides, managed.dl_tensor.byte_offset) = (std::ptr::null_mut(), 8);
    })?;
    assert_eq!((imported.shape(), imported.as_slice()?), (&[2, 2][..], &[2, 3, 4, 5][..]));
    Ok(())
}

fn deleter_runs_once_on_success_and_on_error() -> Result<()> {
    let data = Arc::new(5i32);
    // SAFETY: the `Arc` keeps the value alive, and the tensor is read-only.
    let make_borrowed = || unsafe {
        let allocation = Allocation::new(Arc::as_ptr(&data).cast_mut().cast(), 4, Device::Cpu, data.clone());
        Tensor::from_allocation(allocation, DType::I32, Layout::contiguous(&[1])?, 0, false)
    };
    assert_error_contains(
        round_trip(make_borrowed()?, None, |managed| managed.version.major = 2),
        &["version", "DLPack 2"],
    );
    assert_error_contains(
        round_trip(make_borrowed()?, None, |managed| managed.dl_tensor.dtype.lanes = 4),
        &["dtype", "lanes: 4"],
    );
    assert_error_contains(
        round_trip(make_borrowed()?, None, |managed| managed.dl_tensor.device.device_type = DLDeviceType(8)),
        &["device"],
    );
    assert_error_contains(round_trip(make_borrowed()?, None, |managed| managed.dl_tensor.ndim = -1), &["shape", "-1"]);
    assert_error_contains(
        round_trip(make_borrowed()?, None, |managed| managed.dl_tensor.byte_offset = 1),
        &["pointer", "aligned"],
    );
    let imported = round_trip(make_borrowed()?, None, |_| ())?;
    assert_eq!(Arc::strong_count(&data), 2);
    drop(imported);
    assert_eq!(Arc::strong_count(&data), 1);
    Ok(())
}

fn export_synchronizes_with_the_consumer_stream(gpu: &OwnedGpu) -> Result<()> {
    let (context, consumer) = (Context::from(gpu), OwnedGpu::new(0)?.stream()?);
    let (source, mut blocker) = (upload(context, &[1, 2], &[2])?, StreamBlocker::new(gpu)?);
    let allocate_on_device = || Tensor::zeros(&context, DType::I32, &[2]);
    let pinned = Tensor::zeros(&Pinned::new(0)?, DType::I32, &[2])?;
    for (mut tensor, stream) in
        [(allocate_on_device()?, Some(&consumer)), (allocate_on_device()?, None), (pinned, Some(&consumer))]
    {
        blocker.enqueue_delay(context)?;
        copy(context, source.erased(), tensor.erased_mut()?)?;
        let imported = round_trip(tensor, stream, |_| ())?;
        assert_eq!(download::<i32>((&consumer).into(), imported.erased())?, [1, 2]);
    }
    Ok(())
}
