//! Conversion to and from tch tensors, and torch's streams and allocator.

use std::{assert_matches, sync::Arc};

use sparsevox::{
    Allocation, Context, DType, Device, Element, Layout, Result, Tensor, TensorView, TensorViewMut,
    gpu::{GpuContext, OwnedGpu},
    tensor::copy,
    torch::{StreamGuard, TorchGpu},
};
use tch::Kind;

use crate::support::{
    assertions::assert_error_contains,
    gpu::StreamBlocker,
    tensors::{download, download_bytes, for_each_element, make_arange, upload},
};

trials! {
    cpu_only: import_checks_every_dtype_pair, unsupported_tensors_are_rejected, mutable_view_writes_in_place,
        host_import_is_isolated_from_tch_writes, torch_frees_exported_memory, context_rejects_invalid_ordinal,
        failed_copy_returns_out_of_memory;
    cpu_and_gpu: import_preserves_pointer_and_strides, import_stays_valid_after_resize_and_drop,
        import_normalizes_bools, every_dtype_round_trips, exports_are_copied_only_if_shared_or_reversed;
    gpu_only: stream_guards_nest, ops_use_the_current_torch_stream, results_use_the_torch_allocator,
        export_synchronizes_with_the_producer_stream;
}

/// tch's kinds, in the order of `DType::ALL` and then those that have no dtype.
const KINDS: [Kind; 17] = {
    use Kind::*;
    [
        Double,
        Float,
        Half,
        BFloat16,
        Float8e4m3fn,
        Float8e5m2,
        Int64,
        Int,
        Int16,
        Int8,
        Uint8,
        Bool,
        ComplexHalf,
        ComplexFloat,
        ComplexDouble,
        Float8e5m2fnuz,
        Float8e4m3fnuz,
    ]
};

/// Returns 0 to 5 with shape `[2, 3]`. Creates the `TorchGpu` first, as any program that uses the GPU must.
fn make_tch_matrix(context: Context) -> Result<tch::Tensor> {
    if let Device::Cuda(ordinal) = context.device() {
        TorchGpu::new(ordinal)?;
    }
    Ok(tch::Tensor::f_arange(6, (Kind::Int, context.device().into()))?.f_reshape([2, 3])?)
}

fn to_i32_vec(tensor: &tch::Tensor) -> Vec<i32> {
    tensor.flatten(0, -1).try_into().unwrap()
}

fn import_checks_every_dtype_pair() -> Result<()> {
    fn accepts_dtype<T: Element>(tensor: &mut tch::Tensor, name: &str) -> Result<bool> {
        // SAFETY: the views are dropped without accessing the storage.
        let errors = unsafe { [TensorView::<T>::from_tch(tensor).err(), TensorViewMut::<T>::from_tch(tensor).err()] };
        for error in errors.iter().flatten() {
            assert_eq!(error.to_string(), format!("tensor: expected dtype {}, got {name}", T::DTYPE));
        }
        assert_eq!(errors[0].is_none(), errors[1].is_none());
        Ok(errors[0].is_none())
    }
    let floats = tch::Tensor::from_slice(&[0f32]);
    let quantized = [Kind::QInt8, Kind::QUInt8, Kind::QInt32].map(|kind| floats.quantize_per_tensor(1.0, 0, kind));
    let unquantized = KINDS.map(|kind| tch::Tensor::zeros([2], (kind, tch::Device::Cpu)));
    for (position, mut tensor) in unquantized.into_iter().chain(quantized).enumerate() {
        let dtype = DType::ALL.get(position).copied();
        let name = dtype.map_or(format!("{:?}", tensor.kind()), |dtype| dtype.to_string());
        assert_eq!(
            for_each_element!(accepts_dtype(&mut tensor, &name)),
            std::array::from_fn(|index| index == position)
        );
        match dtype {
            Some(dtype) => assert_eq!(Tensor::from_tch(&tensor)?.dtype(), dtype),
            None => assert_error_contains(Tensor::from_tch(&tensor), &["float64, float32", &name]),
        }
    }
    Ok(())
}

fn unsupported_tensors_are_rejected() -> Result<()> {
    let dense = make_tch_matrix(Context::CPU)?.to_kind(Kind::Float);
    for (tensor, cause) in [
        (tch::Tensor::new(), "undefined"),
        (dense.to_sparse_sparse_dim(2), "sparse"),
        (dense.to_sparse_csr(None), "sparse"),
        (dense.internal_neg_view(), "resolve_neg"),
        (tch::Tensor::internal_efficientzerotensor([2], tch::kind::FLOAT_CPU), "no memory"),
        (tch::Tensor::zeros([1; 9], tch::kind::FLOAT_CPU), "at most 8 axes"),
    ] {
        assert_error_contains(Tensor::from_tch(&tensor), &[cause]);
        // SAFETY: the call fails, so no view of the storage exists.
        assert_error_contains(unsafe { TensorView::<f32>::from_tch(&tensor) }, &[cause]);
    }
    Ok(())
}

fn import_preserves_pointer_and_strides(context: Context) -> Result<()> {
    let base = make_tch_matrix(context)?;
    for tch_tensor in [base.tr(), base.narrow(1, 1, 2), base.get(1).expand([2, 3], false), base.get(1).get(2)] {
        let expected =
            (tch_tensor.data_ptr().cast_const().cast(), Layout::from_i64(&tch_tensor.size(), &tch_tensor.stride())?);
        // SAFETY: the vector has 8 initialized bytes, and the allocation is its only owner.
        let view = unsafe { TensorView::<i32>::from_tch(&tch_tensor) }?;
        assert_eq!(((view.as_ptr(), *view.layout()), view.device()), (expected, context.device()));
        let mut imported = Tensor::from_tch(&tch_tensor)?;
        assert_eq!(((imported.as_ptr(), *imported.layout()), imported.device()), (expected, context.device()));
        assert_eq!(download::<i32>(context, imported.erased())?, to_i32_vec(&tch_tensor));
        assert_error_contains(imported.erased_mut(), &["read-only"]);
    }
    assert_eq!(Tensor::from_tch(&base.narrow(0, 2, 0).narrow(1, 2, 1))?.shape(), [0, 1]);
    assert_eq!(Tensor::from_tch(&base.narrow(0, 0, 0).copy())?.shape(), [0, 3]);
    let weight = base.to_kind(Kind::Float).set_requires_grad(true);
    assert_eq!(download::<f32>(context, Tensor::from_tch(&weight)?.erased())?[5], 5.0);
    Ok(())
}

fn mutable_view_writes_in_place() -> Result<()> {
    let base = make_tch_matrix(Context::CPU)?;
    // SAFETY: nothing else accesses the storage during the lifetime of either view.
    unsafe {
        TensorViewMut::<i32>::from_tch(&mut base.select(1, 1))?.into_ndarray()?.fill(9);
        assert_error_contains(TensorViewMut::<i32>::from_tch(&mut base.expand([2, 2, 3], false)), &["overlap"]);
    }
    assert_eq!(to_i32_vec(&base), [0, 9, 2, 3, 9, 5]);
    Ok(())
}

fn import_stays_valid_after_resize_and_drop(context: Context) -> Result<()> {
    let mut tch_tensor = make_tch_matrix(context)?;
    let imported = Tensor::from_tch(&tch_tensor)?;
    assert_eq!(tch_tensor.shallow_clone().f_resize_([1 << 20]).is_ok(), context.device() == Device::Cpu);
    drop(tch_tensor.set_());
    drop(tch_tensor);
    let _later_allocations: Vec<_> =
        (0..8).map(|_| make_tch_matrix(context).map(|mut tensor| tensor.fill_(9))).collect();
    assert_eq!(download::<i32>(context, imported.erased())?, [0, 1, 2, 3, 4, 5]);
    Ok(())
}

fn host_import_is_isolated_from_tch_writes() -> Result<()> {
    for mut tch_tensor in [make_tch_matrix(Context::CPU)?, make_arange(&[2, 3])?.into_tch()?] {
        let imported = Tensor::from_tch(&tch_tensor)?;
        let borrowed = imported.as_slice::<i32>()?;
        drop(tch_tensor.fill_(9));
        assert_eq!((borrowed, to_i32_vec(&tch_tensor)), (&[0, 1, 2, 3, 4, 5][..], vec![9; 6]));
    }
    Ok(())
}

fn import_normalizes_bools(context: Context) -> Result<()> {
    let tch_tensor = make_tch_matrix(context)?.to_kind(Kind::Uint8).view_dtype(Kind::Bool);
    assert_eq!(download_bytes(context, Tensor::from_tch(&tch_tensor)?.erased())?, [0, 1, 1, 1, 1, 1]);
    Ok(())
}

fn every_dtype_round_trips(context: Context) -> Result<()> {
    for kind in &KINDS[..DType::ALL.len()] {
        let tch_tensor = make_tch_matrix(context)?.to_kind(*kind);
        let exported = Tensor::from_tch(&tch_tensor)?.erased().copy_to(context)?.into_tch()?;
        assert_eq!((exported.kind(), exported.device(), exported.size()), (*kind, tch_tensor.device(), vec![2, 3]));
        assert_eq!(to_i32_vec(&exported.to_kind(Kind::Int)), to_i32_vec(&tch_tensor.to_kind(Kind::Int)));
    }
    Ok(())
}

fn exports_are_copied_only_if_shared_or_reversed(context: Context) -> Result<()> {
    let make_tensor = || make_arange(&[2, 3])?.erased().copy_to(context);
    let sliced = make_tensor()?.slice(1, 1..3)?.permute(&[1, 0])?;
    let (address, tch_tensor) = (sliced.as_ptr().addr(), sliced.into_tch()?);
    assert_eq!(
        (tch_tensor.data_ptr().addr(), tch_tensor.stride(), to_i32_vec(&tch_tensor)),
        (address, vec![1, 3], vec![1, 4, 2, 5])
    );

    let shared = make_tensor()?;
    assert_eq!(to_i32_vec(&shared.clone().into_tch()?.fill_(9)), [9; 6]);
    assert_eq!(download::<i32>(context, shared.erased())?, [0, 1, 2, 3, 4, 5]);
    assert_eq!(to_i32_vec(&make_tensor()?.flip(1)?.into_tch()?), [2, 1, 0, 5, 4, 3]);
    assert_eq!(make_tensor()?.slice(0, 0..0)?.into_tch()?.size(), [0, 3]);
    assert_eq!(upload(context, &[7i64], &[])?.into_tch()?.int64_value(&[]), 7);
    Ok(())
}

fn torch_frees_exported_memory() -> Result<()> {
    let (mut data, drop_tracker) = (vec![1i32, 2], Arc::new(()));
    // SAFETY: the vector has 8 initialized bytes, and the allocation is its only owner.
    let tensor = unsafe {
        let allocation = Allocation::new(data.as_mut_ptr().cast(), 8, Device::Cpu, (data, drop_tracker.clone()));
        Tensor::from_allocation(allocation, DType::I32, Layout::contiguous(&[2])?, 0, true)
    }?;
    let sliced = tensor.into_tch()?.narrow(0, 1, 1);
    assert_eq!((to_i32_vec(&sliced), Arc::strong_count(&drop_tracker)), (vec![2], 2));
    drop(sliced);
    assert_eq!(Arc::strong_count(&drop_tracker), 1);
    Ok(())
}

fn context_rejects_invalid_ordinal() -> Result<()> {
    assert_error_contains(TorchGpu::new(999), &["GPU"]);
    Ok(())
}

fn stream_guards_nest(gpu: &OwnedGpu) -> Result<()> {
    let torch = TorchGpu::new(0)?;
    let (original, pooled, owned) = (torch.stream()?, torch.new_stream()?, gpu.stream()?);
    assert_ne!(original, pooled);
    let outer = StreamGuard::new(&pooled)?;
    let inner = StreamGuard::new(&owned)?;
    assert_eq!(torch.stream()?, owned);
    assert_eq!(std::thread::spawn(move || torch.stream()).join().unwrap()?, original);
    drop(inner);
    assert_eq!(torch.stream()?, pooled);

    let inner = StreamGuard::new(&owned)?;
    drop(outer);
    assert_eq!(torch.stream()?, owned);
    drop(inner);
    assert_eq!(torch.stream()?, original);
    Ok(())
}

fn ops_use_the_current_torch_stream(gpu: &OwnedGpu) -> Result<()> {
    let (torch, mut blocker) = (TorchGpu::new(0)?, StreamBlocker::new(gpu)?);
    let context = Context::from(&torch);
    for (factor, stream) in [(2, torch.stream()?), (3, torch.new_stream()?), (4, gpu.stream()?)] {
        let _guard = StreamGuard::new(&stream)?;
        blocker.enqueue_delay(context)?;
        let tch_tensor = make_tch_matrix(context)? * i64::from(factor);
        let transposed = Tensor::from_tch(&tch_tensor.tr())?.erased().copy_to(context)?;
        assert_eq!(to_i32_vec(&(transposed.into_tch()? + 1)), [0, 3, 1, 4, 2, 5].map(|value| value * factor + 1));
    }
    Ok(())
}

fn results_use_the_torch_allocator(_: &OwnedGpu) -> Result<()> {
    let torch = TorchGpu::new(0)?;
    let context = Context::from(&torch);
    assert_error_contains(Tensor::zeros(&context, DType::U8, &[1 << 50]), &["out of memory", "cuda:0"]);
    let sliced = make_arange(&[2, 3])?.erased().copy_to(context)?.slice(0, 1..2)?;
    let (address, mut tch_tensor) = (sliced.as_ptr().addr(), sliced.into_tch()?);
    assert_eq!((tch_tensor.data_ptr().addr(), to_i32_vec(&tch_tensor)), (address, vec![3, 4, 5]));
    // Only storage that torch allocated can be resized.
    Ok(tch_tensor.f_resize_([1000]).map(drop)?)
}

fn export_synchronizes_with_the_producer_stream(gpu: &OwnedGpu) -> Result<()> {
    let context = Context::from(gpu);
    let (source, mut tensor) = (upload(context, &[1, 2], &[2])?, Tensor::zeros(&context, DType::I32, &[2])?);
    assert_eq!(to_i32_vec(&make_tch_matrix(context)?).len(), 6);
    let mut blocker = StreamBlocker::new(gpu)?;
    blocker.enqueue_delay(context)?;
    copy(context, source.erased(), tensor.erased_mut()?)?;
    assert_eq!(to_i32_vec(&tensor.into_tch()?), [1, 2]);
    Ok(())
}

fn failed_copy_returns_out_of_memory() -> Result<()> {
    // Importing bools copies them, and these exceed the address space.
    let result = Tensor::from_tch(&tch::Tensor::from_slice(&[true]).expand([1 << 58], false));
    assert_matches!(result, Err(sparsevox::Error::OutOfMemory { bytes, .. }) if bytes == 1 << 58);
    Ok(())
}
