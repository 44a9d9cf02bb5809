//! Pointer arguments of kernels, and the tracking that orders a launch with other accesses to their memory.

use std::ffi::c_void;

use arrayvec::ArrayVec;

use crate::tensor::{Access, AccessTracker, Tensor, TensorView, TensorViewMut};

pub(super) const MAX_PARAMETER_COUNT: usize = 20;

/// A pointer that a kernel dereferences. The default `T` means that the kernel's constants select the element type.
#[repr(transparent)]
pub(crate) struct DevicePtr<T = c_void>(*const T);

// SAFETY: the host never dereferences the pointer, and a launch that passes it is `unsafe`.
unsafe impl<T> Send for DevicePtr<T> {}
// SAFETY: the host never dereferences the pointer, and a launch that passes it is `unsafe`.
unsafe impl<T> Sync for DevicePtr<T> {}

impl<T> Clone for DevicePtr<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for DevicePtr<T> {}

impl<T> DevicePtr<T> {
    pub const NULL: Self = Self(std::ptr::null());

    /// A pointer whose accesses the launcher must order itself. For tensors, use [`ArgumentTracker::track`].
    pub fn untracked(pointer: *const T) -> Self {
        Self(pointer)
    }

    pub fn wrapping_add(self, element_count: usize) -> Self {
        Self(self.0.wrapping_add(element_count))
    }

    pub fn as_ptr(self) -> *const T {
        self.0
    }
}

/// A pointer to memory that a launch accesses, with the tracker of that memory.
#[derive(Clone, Copy)]
pub(crate) struct KernelArg<'a> {
    pointer: *const u8,
    pub(super) tracker: AccessTracker<'a>,
    pub(super) access: Access,
}

/// A value that a kernel receives as a pointer. `None` is null.
pub(crate) trait AsKernelArg {
    fn as_kernel_arg(&self) -> KernelArg<'_>;
}

impl<T> AsKernelArg for DevicePtr<T> {
    fn as_kernel_arg(&self) -> KernelArg<'_> {
        KernelArg { pointer: self.0.cast(), tracker: AccessTracker::Untracked, access: Access::Read }
    }
}

impl<T> AsKernelArg for TensorView<'_, T> {
    fn as_kernel_arg(&self) -> KernelArg<'_> {
        KernelArg { pointer: self.as_ptr(), tracker: self.access_tracker, access: Access::Read }
    }
}

impl<T> AsKernelArg for TensorViewMut<'_, T> {
    fn as_kernel_arg(&self) -> KernelArg<'_> {
        KernelArg { pointer: self.as_ptr(), tracker: self.access_tracker, access: Access::Write }
    }
}

/// Tracked as a read. A kernel may write only a tensor that its `LaunchContext` has allocated, which records the write.
impl AsKernelArg for Tensor {
    fn as_kernel_arg(&self) -> KernelArg<'_> {
        KernelArg { pointer: self.as_ptr(), tracker: AccessTracker::Storage(&self.storage), access: Access::Read }
    }
}

impl<A: AsKernelArg> AsKernelArg for Option<A> {
    fn as_kernel_arg(&self) -> KernelArg<'_> {
        match self {
            Some(argument) => argument.as_kernel_arg(),
            None => KernelArg { pointer: std::ptr::null(), tracker: AccessTracker::Untracked, access: Access::Read },
        }
    }
}

impl<A: AsKernelArg + ?Sized> AsKernelArg for &A {
    fn as_kernel_arg(&self) -> KernelArg<'_> {
        A::as_kernel_arg(self)
    }
}

/// Collects the memory that one launch accesses. It borrows each argument until the launch is enqueued.
#[derive(Default)]
pub(crate) struct ArgumentTracker<'a> {
    pub(super) arguments: ArrayVec<KernelArg<'a>, MAX_PARAMETER_COUNT>,
}

impl<'a> ArgumentTracker<'a> {
    /// Returns the pointer of `argument`, and orders the launch after conflicting accesses on other streams.
    pub fn track<T>(&mut self, argument: &'a (impl AsKernelArg + ?Sized)) -> DevicePtr<T> {
        let argument = argument.as_kernel_arg();
        self.arguments.push(argument);
        DevicePtr(argument.pointer.cast())
    }
}
