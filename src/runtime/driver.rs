//! The driver functions that cudarc binds for only some CUDA versions.
//!
//! The final program chooses cudarc's CUDA version and whether it loads or links the driver. This crate must compile
//! under each choice and call only what a CUDA 12.0 driver exports, so it looks these functions up by name.

use std::{
    ffi::{c_uint, c_void},
    sync::OnceLock,
};

use cudarc::driver::sys::{self, CUgraph, CUgraphNode, CUresult, CUstream, CUstreamCaptureStatus};
use libloading::Library;

use crate::base::{Error, Result};

/// The driver library that cudarc calls, if there is one.
pub(crate) fn get_library() -> Option<&'static Library> {
    /// cudarc defines `is_culib_present` and `culib` only if it loads the driver at run time. Otherwise these two
    /// apply: the driver is linked, and opening its soname returns the loaded library.
    #[allow(dead_code, reason = "cudarc's function shadows it")]
    unsafe fn is_culib_present() -> bool {
        true
    }

    #[allow(dead_code, reason = "cudarc's function shadows it")]
    unsafe fn culib() -> Option<&'static Library> {
        static LINKED: OnceLock<Option<Library>> = OnceLock::new();
        let name = if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" };
        // SAFETY: the library is already loaded, so no initializer runs.
        LINKED.get_or_init(|| unsafe { Library::new(name) }.ok()).as_ref()
    }

    #[cfg(target_os = "linux")]
    {
        static BYPASS_STUB: std::sync::Once = std::sync::Once::new();
        BYPASS_STUB.call_once(super::stub_library::bypass_stub);
    }

    // SAFETY: loading the driver runs only its own initializers. cudarc's `culib` panics only if it is not present.
    unsafe {
        #[allow(unused_imports, reason = "it has neither function if the driver is linked")]
        use sys::*;
        #[allow(clippy::useless_conversion, reason = "the two `culib` functions differ in their return type")]
        if is_culib_present() { culib().into() } else { None }
    }
}

/// Defines a function for each symbol, which it looks up on the first call.
macro_rules! driver_functions {
    ($($symbol:literal fn $name:ident($($parameter:ident: $type:ty),* $(,)?);)+) => {$(
        #[doc = concat!("Calls `", $symbol, "`.")]
        ///
        /// # Safety
        /// The arguments must meet the requirements of that function in the CUDA driver API.
        #[allow(clippy::too_many_arguments, reason = "the signature is the driver's")]
        pub(crate) unsafe fn $name($($parameter: $type),*) -> Result<()> {
            type Function = unsafe extern "C" fn($($type),*) -> CUresult;
            static FUNCTION: OnceLock<Option<Function>> = OnceLock::new();
            // SAFETY: `Function` is the symbol's signature in `cuda.h`, and the library is never unloaded.
            let load = || unsafe { get_library()?.get::<Function>($symbol).ok().map(|function| *function) };
            let make_message = || format!("the NVIDIA driver does not export {}: install driver 525 or later", $symbol);
            let function = FUNCTION.get_or_init(load).ok_or_else(|| Error::Unavailable(make_message()))?;
            // SAFETY: the caller guarantees that the arguments meet the driver API's requirements for this symbol.
            Ok(unsafe { function($($parameter),*) }.result()?)
        }
    )+};
}

driver_functions! {
    "cuGraphAddKernelNode_v2" fn add_kernel_node(
        node: *mut CUgraphNode,
        graph: CUgraph,
        dependencies: *const CUgraphNode,
        dependency_count: usize,
        parameters: *const KernelNodeParameters,
    );
    "cuGraphAddDependencies_v2" fn add_graph_edges(
        graph: CUgraph,
        sources: *const CUgraphNode,
        destinations: *const CUgraphNode,
        data: *const GraphEdgeData,
        edge_count: usize,
    );
    "cuStreamGetCaptureInfo_v2" fn get_capture_info(
        stream: CUstream,
        status: *mut CUstreamCaptureStatus,
        id: *mut u64,
        graph: *mut CUgraph,
        dependencies: *mut *const CUgraphNode,
        dependency_count: *mut usize,
    );
    "cuStreamUpdateCaptureDependencies" fn update_capture_dependencies(
        stream: CUstream,
        dependencies: *mut CUgraphNode,
        dependency_count: usize,
        flags: c_uint,
    );
    "cuTensorMapEncodeTiled" fn encode_tiled_tensor_map(
        map: *mut TensorMapDescriptor,
        data_type: c_uint,
        rank: u32,
        address: *mut c_void,
        sizes: *const u64,
        strides: *const u64,
        box_sizes: *const u32,
        element_strides: *const u32,
        interleave: c_uint,
        swizzle: c_uint,
        l2_promotion: c_uint,
        out_of_bounds_fill: c_uint,
    );
}

/// Whether the driver exports the function that [`add_graph_edges`] calls, which is new in CUDA 12.3.
pub(crate) fn supports_edge_data() -> bool {
    // SAFETY: the symbol is only looked up.
    get_library().is_some_and(|library| unsafe { library.get::<*const c_void>("cuGraphAddDependencies_v2") }.is_ok())
}

/// `CUgraphEdgeData`.
#[repr(C)]
pub(crate) struct GraphEdgeData {
    source_port: u8,
    destination_port: u8,
    kind: u8,
    reserved: [u8; 5],
}

impl GraphEdgeData {
    /// The destination kernel may start when every block of the source kernel has allowed it to.
    pub const PROGRAMMATIC: Self = Self { source_port: 1, destination_port: 0, kind: 1, reserved: [0; 5] };
}

/// `CUDA_KERNEL_NODE_PARAMS_v2`.
#[repr(C)]
pub(crate) struct KernelNodeParameters {
    pub function: sys::CUfunction,
    pub grid: [c_uint; 3],
    pub block: [c_uint; 3],
    pub shared_bytes: c_uint,
    pub arguments: *mut *mut c_void,
    /// `extra`, `kern` and `ctx`, which must be null here.
    pub unused: [*mut c_void; 3],
}

/// `CUtensorMap`, with the alignment that CUDA 13 declares.
#[repr(C, align(128))]
pub(crate) struct TensorMapDescriptor(pub [u64; 16]);

/// `CUtensorMapDataType`.
#[derive(Clone, Copy)]
pub(crate) enum TensorMapDataType {
    U16 = 1,
    /// f32 values, which a load rounds to TF32.
    Tf32 = 11,
}

impl TensorMapDescriptor {
    /// Describes a 5-D tensor of `data_type`, whose boxes are loaded with the 128-byte swizzle and with zeros where
    /// they are out of bounds. The innermost axis is first, and `byte_strides` omits it. A box has every
    /// `element_strides`-th of `box_sizes` elements.
    pub fn encode(
        data_type: TensorMapDataType,
        address: *const u8,
        sizes: [u64; 5],
        byte_strides: [u64; 4],
        box_sizes: [u32; 5],
        element_strides: [u32; 5],
    ) -> Result<Self> {
        // The enumerators of `cuda.h`, without their `CU_TENSOR_MAP_` prefix.
        const INTERLEAVE_NONE: c_uint = 0;
        const SWIZZLE_128B: c_uint = 3;
        const L2_PROMOTION_L2_128B: c_uint = 2;
        const FLOAT_OOB_FILL_NONE: c_uint = 0;
        let mut descriptor = Self([0; 16]);
        // SAFETY: the arrays have the lengths that a rank of 5 requires, and the driver does not dereference `address`.
        unsafe {
            encode_tiled_tensor_map(
                &mut descriptor,
                data_type as c_uint,
                5,
                address.cast_mut().cast(),
                sizes.as_ptr(),
                byte_strides.as_ptr(),
                box_sizes.as_ptr(),
                element_strides.as_ptr(),
                INTERLEAVE_NONE,
                SWIZZLE_128B,
                L2_PROMOTION_L2_128B,
                FLOAT_OOB_FILL_NONE,
            )
        }?;
        Ok(descriptor)
    }
}
