//! Owned tensors and allocators.

use std::sync::Arc;

use sparsevox::{
    Allocation, Allocator, Context, DType, Device, Host, Layout, Result, Tensor,
    gpu::{OwnedGpu, Pinned},
};

use crate::support::{
    assertions::assert_error_contains,
    tensors::{download_bytes, make_arange},
};

trials! {
    cpu_only: transformations_share_the_buffer, shared_buffer_is_not_writable, external_allocation_retains_its_owner,
        undersized_or_unaligned_allocations_are_rejected;
    cpu_and_gpu: zeros_initializes_every_dtype, allocation_succeeds_after_out_of_memory;
    gpu_only: display_and_errors_include_the_device;
}

fn transformations_share_the_buffer() -> Result<()> {
    let base = make_arange(&[2, 3, 2])?.named("ids");
    let sliced = base.clone().reshape(&[3, 4])?.permute(&[1, 0])?.slice(0, 1..2)?.squeeze(0)?;
    assert_eq!(sliced.as_ptr(), base.as_ptr().wrapping_add(4));
    drop(base);
    assert_eq!(sliced.view::<i32>()?.to_vec()?, [1, 5, 9]);
    assert_eq!((sliced.name(), &sliced.to_string()[..]), (Some("ids"), "ids: int32 [3] with strides [4] on cpu"));
    assert_error_contains(Tensor::from_vec(vec![1u8], &[2]), &["shape", "[2]"]);
    Ok(())
}

fn shared_buffer_is_not_writable() -> Result<()> {
    let mut tensor = make_arange(&[3])?;
    let clone = tensor.clone();
    assert_error_contains(tensor.view_mut::<i32>(), &["no other tensor shares", "int32 [3]"]);
    drop(clone);
    tensor.as_slice_mut()?[1] = 7;
    assert_eq!(tensor.as_slice::<i32>()?, [0, 7, 2]);
    Ok(())
}

fn external_allocation_retains_its_owner() -> Result<()> {
    let data = Arc::new([1i16, 2, 3, 4]);
    // SAFETY: the `Arc` keeps four valid values alive, and the tensor is read-only.
    let wrap_at_offset = |offset| unsafe {
        let allocation = Allocation::new(data.as_ptr().cast_mut().cast(), 8, Device::Cpu, data.clone());
        Tensor::from_allocation(allocation, DType::I16, Layout::strided(&[2], &[2])?, offset, false)
    };
    assert_error_contains(wrap_at_offset(2), &["layout", "buffer of 4"]);
    let mut tensor = wrap_at_offset(1)?;
    assert_error_contains(tensor.erased_mut(), &["writable", "read-only"]);
    assert_eq!(tensor.owner(), Some(&data));
    let flipped = tensor.flip(0)?;
    assert_eq!((flipped.view::<i16>()?.to_vec()?, Arc::strong_count(&data)), (vec![4, 2], 2));
    drop(flipped);
    assert_eq!(Arc::strong_count(&data), 1);
    Ok(())
}

fn undersized_or_unaligned_allocations_are_rejected() -> Result<()> {
    /// Returns 32 nonzero bytes at the offset `.0` from an aligned address.
    struct FixedAllocator(usize);
    impl Allocator for FixedAllocator {
        fn allocate(&self, _: DType, _: &[usize]) -> Result<Allocation> {
            let mut block = vec![u128::MAX; 4];
            let start = block.as_mut_ptr().cast::<u8>().wrapping_add(self.0);
            // SAFETY: `block` has 32 bytes from `start`, and the allocation is its only owner.
            Ok(unsafe { Allocation::new(start, 32, Device::Cpu, block) })
        }
    }
    assert_eq!(Tensor::zeros(&FixedAllocator(0), DType::I32, &[8])?.as_slice::<i32>()?, [0; 8]);
    assert_error_contains(Tensor::zeros(&FixedAllocator(0), DType::I32, &[9]), &["allocator", "36 bytes", "32 bytes"]);
    assert_error_contains(Tensor::zeros(&FixedAllocator(4), DType::I32, &[8]), &["allocator", "aligned to 16"]);
    Ok(())
}

fn zeros_initializes_every_dtype(context: Context) -> Result<()> {
    for &dtype in DType::ALL {
        for shape in [&[][..], &[0, 3], &[5, 7]] {
            drop(make_arange(&[70])?.erased().copy_to(context)?);
            let zeros = Tensor::zeros(&context, dtype, shape)?;
            assert_eq!((zeros.dtype(), zeros.shape(), zeros.device()), (dtype, shape, context.device()));
            assert_eq!(download_bytes(context, zeros.erased())?, vec![0; zeros.layout().len() * dtype.size()]);
        }
    }
    Ok(())
}

fn allocation_succeeds_after_out_of_memory(context: Context) -> Result<()> {
    assert_error_contains(Tensor::zeros(&context, DType::U8, &[1 << 58]), &["out of memory", "288230376151711744"]);
    assert_error_contains(Tensor::zeros(&context, DType::F64, &[usize::MAX]), &["shape"]);
    assert_eq!(download_bytes(context, Tensor::zeros(&context, DType::U8, &[1])?.erased())?, [0]);
    Ok(())
}

fn display_and_errors_include_the_device(gpu: &OwnedGpu) -> Result<()> {
    let device = Tensor::zeros(&Context::from(gpu), DType::F16, &[2])?;
    assert_eq!(device.to_string(), "float16 [2] on cuda:0");
    assert_error_contains(device.as_slice::<half::f16>(), &["expected device cpu, got cuda:0"]);
    assert_error_contains(device.erased().to_host(Context::CPU), &["source", "cuda:0"]);
    assert_eq!(Tensor::zeros(&Pinned::new(0)?, DType::I8, &[2])?.to_string(), "int8 [2] on cpu (pinned)");
    assert!(!Tensor::zeros(&Host, DType::I8, &[2])?.is_pinned());
    Ok(())
}
