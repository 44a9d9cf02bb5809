//! Enqueuing kernels, memsets and copies on a context's launch target.

use std::{ffi::c_void, ptr::null_mut};

use arrayvec::ArrayVec;
use cudarc::driver::{result, sys};

use super::{
    ArgumentTracker, Context, Function, GpuContext, KernelArg, KernelParams, KernelSpec, LaunchConfig, PrezeroedTensor,
    ReadbackBuffer, arguments::MAX_PARAMETER_COUNT,
};
use crate::{
    base::{DType, Device, Result, require},
    runtime::{
        Architecture, KernelKey, LaunchTarget, Properties, RawFunction, Stream, device::ContextGuard,
        driver::KernelNodeParameters, driver::TensorMapDescriptor,
    },
    tensor::{Access, AccessTracker, CudaSliceTracker, Storage, Tensor},
};

/// A [`GpuContext`] for the duration of one op: its launch target is fixed, and its device is current.
pub(crate) struct LaunchContext<'a> {
    context: &'a dyn GpuContext,
    pub target: LaunchTarget,
    _guard: ContextGuard,
}

impl<'a> LaunchContext<'a> {
    pub fn new(context: &'a dyn GpuContext) -> Result<Self> {
        let (target, device) = (context.get_launch_target()?, context.device());
        if let LaunchTarget::Stream(stream) = &target {
            require!(stream.device() == device, "context", "a stream on cuda:{device}", "{stream:?}");
        }
        Ok(Self { context, _guard: target.gpu().make_current()?, target })
    }

    pub fn context(&self) -> Context<'a> {
        Context::Gpu(self.context)
    }

    pub fn properties(&self) -> &'static Properties {
        &self.target.gpu().properties
    }

    /// The architecture that kernel selection must assume.
    pub fn architecture(&self) -> &'static Architecture {
        self.target.gpu().compile_target.architecture
    }

    pub fn allows_tf32(&self) -> bool {
        self.context.allows_tf32()
    }

    /// Whether launches only record their kernel.
    pub fn is_dry_run(&self) -> bool {
        matches!(self.target, LaunchTarget::DryRun(_))
    }

    /// Whether the caller is capturing the stream into a CUDA graph.
    pub fn is_capturing(&self) -> Result<bool> {
        Ok(self.target.require_stream("query a stream capture")?.get_capture()?.is_some())
    }

    /// Returns an uninitialized tensor that is recorded as written by `self.target`, even if the context now returns
    /// another stream.
    pub fn allocate_uninit(&self, dtype: DType, shape: &[usize]) -> Result<Tensor> {
        let tensor = Tensor::allocate_uninit(&self.context(), dtype, shape)?;
        self.acquire_storage(&tensor.storage, Access::Write)?;
        Ok(tensor)
    }

    pub fn allocate_zeros(&self, dtype: DType, shape: &[usize]) -> Result<Tensor> {
        match self.context.allocate_prezeroed(dtype, shape)? {
            Some(PrezeroedTensor(tensor)) => self.acquire_storage(&tensor.storage, Access::Write).map(|()| tensor),
            None => self.allocate_filled(dtype, shape, 0),
        }
    }

    /// Returns a tensor in which every byte is `byte`.
    pub fn allocate_filled(&self, dtype: DType, shape: &[usize], byte: u8) -> Result<Tensor> {
        let tensor = self.allocate_uninit(dtype, shape)?;
        let byte_count = tensor.layout().len() * dtype.size();
        if byte_count > 0 {
            // SAFETY: `tensor` has `byte_count` bytes, and its storage orders this target's write.
            unsafe { self.fill_bytes(tensor.as_ptr() as u64, byte, byte_count) }?;
        }
        Ok(tensor)
    }

    pub fn allocate_readback(&self) -> Result<ReadbackBuffer> {
        ReadbackBuffer::new(&self.target)
    }

    /// Orders an access to `storage` on this target. It checks the device again, because `GpuContext` is a safe trait
    /// and may have reported another one when the op checked its arguments.
    fn acquire_storage(&self, storage: &Storage, access: Access) -> Result<()> {
        let (actual, expected) = (storage.allocation.device, Device::Cuda(self.target.gpu().ordinal));
        require!(actual == expected || actual == Device::Cpu, "context", "memory on {expected}", "memory on {actual}");
        storage.acquire_on_target(&self.target, access)
    }

    /// # Safety
    /// `destination` must be device memory that is valid for writes of `byte_count` bytes, and that no other stream
    /// accesses, until the memset has run.
    pub unsafe fn fill_bytes(&self, destination: u64, byte: u8, byte_count: usize) -> Result<()> {
        match &self.target {
            LaunchTarget::Stream(stream) => {
                // SAFETY: the caller guarantees that `destination` is valid for `byte_count` bytes.
                Ok(unsafe { sys::cuMemsetD8Async(destination, byte, byte_count, stream.raw()) }.result()?)
            }
            LaunchTarget::DryRun(_) => Ok(()),
            LaunchTarget::GraphBranch(branch) => branch.add_memset(destination, byte, byte_count),
        }
    }

    /// # Safety
    /// `source` and `destination` must be valid for `byte_count` bytes, and free of conflicting accesses, until the
    /// copy has run. While a graph is built, both must be device memory.
    pub unsafe fn copy_bytes(&self, source: u64, destination: u64, byte_count: usize) -> Result<()> {
        match &self.target {
            LaunchTarget::Stream(stream) => {
                // SAFETY: the caller guarantees that both addresses are valid for `byte_count` bytes.
                Ok(unsafe { sys::cuMemcpyAsync(destination, source, byte_count, stream.raw()) }.result()?)
            }
            LaunchTarget::DryRun(_) => Ok(()),
            LaunchTarget::GraphBranch(branch) => branch.add_memcpy(source, destination, byte_count),
        }
    }

    /// In a dry run, it records a kernel that is not loaded and returns a placeholder.
    pub fn get_or_load_function<P>(&self, spec: &KernelSpec<P>) -> Result<Function<P>> {
        self.get_or_load_raw_function(&spec.key).map(Function::from_raw)
    }

    pub fn is_loaded(&self, kernel: &KernelKey) -> bool {
        self.target.gpu().get_loaded_function(kernel).is_some()
    }

    pub fn get_or_load_raw_function(&self, kernel: &KernelKey) -> Result<RawFunction> {
        if let Some(function) = self.target.gpu().get_loaded_function(kernel) {
            return Ok(function);
        }
        if let LaunchTarget::DryRun(collector) = &self.target {
            collector.record_kernel(kernel);
            return Ok(RawFunction::PLACEHOLDER);
        }
        self.target.gpu().load_function(kernel)
    }

    /// Configures a one-dimensional grid of at least `thread_count` threads. If that is 0, it does not load the kernel.
    pub fn configure_1d<P>(&self, spec: &KernelSpec<P>, thread_count: usize) -> Result<LaunchConfig<P>> {
        let function = match thread_count {
            0 => Function::from_raw(RawFunction::PLACEHOLDER),
            _ => self.get_or_load_function(spec)?,
        };
        Ok(function.with_thread_count(thread_count))
    }

    /// Calls `enqueue`, which enqueues work on this target that accesses `arguments`, and orders that work with their
    /// other accesses. A dry run does not call it.
    pub fn enqueue_with_dependencies(
        &self,
        arguments: &[KernelArg],
        enqueue: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        if self.is_dry_run() {
            return Ok(());
        }
        let mut slice_accesses: Vec<(CudaSliceTracker, Stream, &Stream, Access)> = Vec::new();
        for &KernelArg { tracker, access, .. } in arguments {
            match tracker {
                AccessTracker::Untracked => {}
                AccessTracker::Storage(storage) => self.acquire_storage(storage, access)?,
                AccessTracker::CudaSlice(tracker) => {
                    let stream = self.target.require_stream("access a `CudaSlice`")?;
                    // SAFETY: `access` is a write only for a mutable view, which the op borrows exclusively.
                    slice_accesses.push((tracker, unsafe { tracker.begin_access(stream, access) }?, stream, access));
                }
            }
        }
        let result = enqueue();
        for (tracker, slice_stream, stream, access) in slice_accesses {
            // SAFETY: `access` is a write only for a mutable view, which the op borrows exclusively.
            unsafe { tracker.end_access(&slice_stream, stream, access) }?;
        }
        result
    }

    /// Returns the result of `encode`, or a placeholder in a dry run, which may have no driver.
    pub fn encode_descriptor(
        &self,
        encode: impl FnOnce() -> Result<TensorMapDescriptor>,
    ) -> Result<TensorMapDescriptor> {
        if self.is_dry_run() { Ok(TensorMapDescriptor([0; 16])) } else { encode() }
    }

    /// The body of the launch functions that `define_kernel` generates.
    ///
    /// # Safety
    /// The grid and the result of `make_params` must meet the preconditions of the kernel's launch function.
    pub unsafe fn launch<'b, P: KernelParams>(
        &self,
        config: LaunchConfig<P>,
        make_params: impl FnOnce(&mut ArgumentTracker<'b>) -> P,
    ) -> Result<()> {
        let mut tracker = ArgumentTracker::default();
        let params = make_params(&mut tracker);
        let mut pointers = ArrayVec::<*mut c_void, MAX_PARAMETER_COUNT>::new();
        let base = (&raw const params).cast::<c_void>().cast_mut();
        P::for_each_parameter(&mut |parameter| pointers.push(base.wrapping_byte_add(parameter.offset)));
        // SAFETY: `pointers` has the address of each field of `params`, which are the parameters of a `Function<P>`.
        // The caller guarantees that their values meet the kernel's preconditions.
        unsafe { self.launch_raw(config.function.raw, config.grid, &mut pointers, &tracker.arguments) }
    }

    /// # Safety
    /// `parameters` must point to a value for each parameter of `function`, and the values and the grid must meet the
    /// kernel's preconditions.
    unsafe fn launch_raw(
        &self,
        function: RawFunction,
        [x, y]: [usize; 2],
        parameters: &mut [*mut c_void],
        arguments: &[KernelArg],
    ) -> Result<()> {
        if x == 0 || y == 0 {
            return Ok(());
        }
        require!(
            x <= i32::MAX as usize && y <= 0xffff,
            "size",
            "a grid of at most 2^31 - 1 by 65535 blocks",
            "{x} by {y} blocks"
        );
        let RawFunction { handle, block_size, shared_bytes, allows_early_launch, .. } = function;
        let (grid, block) = ((x as u32, y as u32, 1), (block_size, 1, 1));
        self.enqueue_with_dependencies(arguments, || match &self.target {
            LaunchTarget::Stream(stream) => {
                // SAFETY: outside a dry run `handle` is loaded, and the caller guarantees that `parameters` match it.
                // The driver copies the values before it returns.
                Ok(unsafe { result::launch_kernel(handle, grid, block, shared_bytes, stream.raw(), parameters) }?)
            }
            LaunchTarget::DryRun(_) => Ok(()),
            LaunchTarget::GraphBranch(branch) => {
                let node = KernelNodeParameters {
                    function: handle,
                    grid: grid.into(),
                    block: block.into(),
                    shared_bytes,
                    arguments: parameters.as_mut_ptr(),
                    unused: [null_mut(); 3],
                };
                // SAFETY: outside a dry run `handle` is loaded, and the caller guarantees that `parameters` match it.
                unsafe { branch.add_kernel(&node, allows_early_launch) }
            }
        })
    }
}
