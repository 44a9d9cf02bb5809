//! Typed kernels. [`define_kernel`] declares a kernel's parameter struct and its launch function. A [`KernelSpec`] and
//! a [`Function`] have that struct as their type parameter, so launching one with other parameters does not compile.

use std::marker::PhantomData;

use crate::{
    base::DType,
    runtime::{
        KernelKey, RawFunction,
        jit::kernel::{EARLY_LAUNCH, SHARED_BYTES},
    },
};

/// One field of a parameter struct.
#[derive(Clone, Copy, Debug)]
#[cfg_attr(not(test), expect(dead_code, reason = "a launch needs only the offset"))]
pub(crate) struct Parameter {
    pub name: &'static str,
    pub offset: usize,
    pub size: usize,
    pub alignment: usize,
}

/// A `#[repr(C)]` struct with one field for each of a sequence of kernel parameters.
pub(crate) trait ParameterList {
    /// Calls `visit` for each parameter in order. The fields of a nested list are separate parameters.
    fn for_each_parameter(visit: &mut impl FnMut(Parameter));
}

/// All parameters of one kernel.
pub(crate) trait KernelParams: ParameterList {
    /// The kernel's file under `cuda/`.
    const PATH: &'static str;
}

/// Defines a [`ParameterList`]. A first field of the form `..name: List` includes another list's parameters.
macro_rules! define_parameters {
    (
        $(#[$attribute:meta])*
        $visibility:vis struct $name:ident {
            $(..$nested:ident: $nested_type:ty,)?
            $($field:ident: $type:ty,)*
        }
    ) => {
        $(#[$attribute])*
        #[repr(C)]
        $visibility struct $name {
            $($nested: $nested_type,)?
            $($field: $type,)*
        }

        impl $crate::launch::kernel::ParameterList for $name {
            fn for_each_parameter(visit: &mut impl FnMut($crate::launch::kernel::Parameter)) {
                $(<$nested_type as $crate::launch::kernel::ParameterList>::for_each_parameter(visit);)?
                $(visit($crate::launch::kernel::Parameter {
                    name: stringify!($field),
                    offset: std::mem::offset_of!(Self, $field),
                    size: size_of::<$type>(),
                    alignment: align_of::<$type>(),
                });)*
            }
        }
    };
}
pub(crate) use define_parameters;

/// Defines the parameter struct and the launch function of the kernel at `path`.
///
/// The fields have the names, the order and the sizes of the kernel's parameters. `signature_tests` verifies that on
/// the kernel as compiled with `test_constants`. The launch function's `# Safety` section lists the preconditions.
macro_rules! define_kernel {
    (
        path = $path:literal;
        test_constants = $test_constants:literal;
        $visibility:vis struct $name:ident { $($fields:tt)* }
        $(#[$attribute:meta])+
        unsafe fn $launch:ident;
    ) => {
        $crate::launch::define_parameters! {
            #[doc = concat!("The parameters of `cuda/", $path, "`.")]
            $visibility struct $name { $($fields)* }
        }

        impl $crate::launch::KernelParams for $name {
            const PATH: &'static str = $path;
        }

        $(#[$attribute])+
        unsafe fn $launch<'a>(
            launcher: &$crate::launch::LaunchContext,
            config: $crate::launch::LaunchConfig<$name>,
            make_params: impl FnOnce(&mut $crate::launch::ArgumentTracker<'a>) -> $name,
        ) -> $crate::base::Result<()> {
            // SAFETY: this function's `# Safety` section requires the kernel's preconditions of its caller.
            unsafe { launcher.launch(config, make_params) }
        }

        #[cfg(test)]
        inventory::submit!($crate::launch::signature_tests::Signature::new::<$name>($test_constants));
    };
}
pub(crate) use define_kernel;

/// The kernel whose parameters are `P`, with the constants that select one compiled variant.
pub(crate) struct KernelSpec<P> {
    pub key: KernelKey,
    params: PhantomData<fn(P)>,
}

impl<P: KernelParams> KernelSpec<P> {
    pub fn new() -> Self {
        Self { key: KernelKey::new(P::PATH), params: PhantomData }
    }

    pub fn with(self, name: &'static str, value: usize) -> Self {
        Self { key: self.key.with(name, value), ..self }
    }

    pub fn with_dtype(self, dtype: DType) -> Self {
        self.with("DTYPE", dtype as usize)
    }

    /// The kernel must follow the rules of `cuda/ptx/grid_dependency.cuh`.
    pub fn with_early_launch(self) -> Self {
        self.with(EARLY_LAUNCH, 1)
    }

    pub fn with_shared_bytes(self, byte_count: usize) -> Self {
        self.with(SHARED_BYTES, byte_count)
    }
}

/// A loaded kernel whose parameters are `P`.
pub(crate) struct Function<P> {
    pub(super) raw: RawFunction,
    params: PhantomData<fn(P)>,
}

impl<P> Function<P> {
    pub(super) fn from_raw(raw: RawFunction) -> Self {
        Self { raw, params: PhantomData }
    }

    /// The number of blocks that the whole GPU can run concurrently.
    pub fn resident_block_count(&self) -> usize {
        self.raw.resident_block_count
    }

    /// Returns the number of blocks that have at least `thread_count` threads.
    pub fn get_block_count(&self, thread_count: usize) -> usize {
        thread_count.div_ceil(self.raw.block_size as usize)
    }

    /// `grid` is the number of blocks along x and y. A launch with an empty grid does nothing.
    pub fn with_grid(&self, grid: [usize; 2]) -> LaunchConfig<P> {
        LaunchConfig { function: Self::from_raw(self.raw), grid }
    }

    /// Selects a one-dimensional grid of at least `thread_count` threads.
    pub fn with_thread_count(&self, thread_count: usize) -> LaunchConfig<P> {
        self.with_grid([self.get_block_count(thread_count), 1])
    }
}

/// A function and its grid.
pub(crate) struct LaunchConfig<P> {
    pub(super) function: Function<P>,
    pub(super) grid: [usize; 2],
}
