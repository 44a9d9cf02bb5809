//! Sparse convolution for point clouds, on NVIDIA GPUs and CPUs, with bitwise deterministic results.
//!
//! [`Sites`] are validated coordinates, a [`KernelMap`] connects two sets of them under a [`Geometry`], and the
//! functions in [`ops`] compute over maps. Each call takes a [`Context`], which selects the device. An [`Engine`] runs
//! an entire [`Network`].
//!
//! ```
//! use sparsevox::{Backend, Geometry, KernelMap, Sites, TensorView, ops};
//!
//! let backend = Backend::auto();
//! let context = backend.context();
//! let coords = TensorView::new(&[0, 4, 4, 4, 0, 4, 4, 5], &[2, 4])?.copy_to(context)?;
//! let features = TensorView::new(&[1.0f32, 10.0], &[2, 1])?.copy_to(context)?;
//! let weight = TensorView::new(&[1.0f32; 8], &[1, 2, 2, 2, 1])?.copy_to(context)?;
//!
//! let downsample = Geometry::strided(&[2; 3], &[2; 3], &[0; 3])?;
//! let input_sites = Sites::new(context, coords.view()?, 1, &[8, 8, 8])?;
//! let output_sites = input_sites.convolved(context, &downsample)?;
//! let map = KernelMap::new(context, &input_sites, &output_sites, &downsample)?;
//! let output = ops::conv(context, features.view::<f32>()?, weight.view()?, &map, &Default::default())?;
//! assert_eq!(output.erased().to_host(context)?.as_slice::<f32>()?, [11.0]);
//! # Ok::<(), sparsevox::Error>(())
//! ```

// A module imports only from those above it in this list.
mod base;

mod runtime;

/// Dtypes, layouts, views, owned tensors, copies and argument checks.
pub mod tensor {
    mod bytes;
    pub mod check;
    mod cuda_slice;
    mod layout;
    mod owned;
    pub(crate) mod raw_tensor;
    mod storage;
    mod view;

    pub(crate) use cuda_slice::CudaSliceTracker;
    pub use cuda_slice::{CudaBuffer, CudaMemory};
    pub use layout::{Layout, MAX_RANK};
    pub use owned::Tensor;
    pub(crate) use raw_tensor::RawTensor;
    pub(crate) use storage::{Access, Storage};
    pub use storage::{Allocation, bytes_for};
    pub(crate) use view::AccessTracker;
    pub use view::{TensorView, TensorViewMut};

    pub use crate::{
        base::{DType, Device, Dyn, Element},
        copy::{clear, copy},
        cpu::{Allocator, Host, HostPool},
        interop::{TensorMap, dlpack},
    };
}

mod cpu;

mod launch;

mod copy;

mod interop;

pub mod map;

pub mod ops;

mod voxelize;

mod graph;

mod engine;

mod io;

#[cfg(feature = "cli")]
pub mod cli;

/// Streams, GPU memory, and the run-time kernel compiler with its cache.
pub mod gpu {
    pub use crate::{
        launch::{GpuContext, OwnedGpu, Pinned},
        runtime::{
            Fence, Properties, Stream, add_nvrtc_folder, cache_folder, device_count, driver_version, nvrtc_version,
        },
    };
}

/// Point clouds: files, voxelizers and images.
pub mod points {
    pub use crate::{
        io::{Picture, PointCloud, read_points, write_npy},
        voxelize::{Features, Grid, Options, Voxels, voxelize, voxelize_dynamic},
    };
}

/// Whole networks: a graph of layers, its file format, the engine that runs it, and the [trainer](net::Trainer).
///
/// ```
/// use sparsevox::{Context, DType, Device, Engine, Geometry, Network, Tensor, TensorView};
/// use sparsevox::{net::{Form, Frame}, ops::Activation};
/// let mut network = Network::new(DType::F32, 1, &[8])?;
/// let weight = Tensor::from_vec(vec![1.0f32, -2.0, 3.0], &[1, 3, 1])?;
/// let convolved = network.conv(network.input(), &Geometry::submanifold(&[3])?, weight, None)?;
/// let activated = network.activation(convolved, Activation::Relu)?;
/// network.output("features", activated, Form::Sparse)?;
///
/// let mut engine = Engine::new(Device::Cpu, &network)?;
/// let features = TensorView::new(&[1.0f32, 10.0], &[2, 1])?.erase();
/// let frame = Frame::Voxels { features, coords: TensorView::new(&[0, 1, 0, 2], &[2, 2])?, batch: 1 };
/// assert_eq!(engine.run(Context::CPU, frame)?[0].features.as_slice::<f32>()?, [28.0, 0.0]);
/// # Ok::<(), sparsevox::Error>(())
/// ```
pub mod net {
    pub use crate::{
        cpu::run_in_thread_pool,
        engine::{
            Calibration, Engine, ForwardArguments, Frame, GradientLocation, Gradients, Inputs, LayerReport, Mode,
            Output, QuantizationReport, Status, Tape, Target, Trainer, TrainerOptions, precompile,
        },
        graph::{
            BatchNorm, FORMAT_VERSION, Form, InputInfo, MAX_LAYERS, Network, Node, NodeKind, Norm, OutputInfo,
            Quantization, View, VoxelField, VoxelLayout, Voxelizer,
        },
        io::{OnnxOptions, PointwiseLayout},
        ops::Precision,
    };
}

pub use base::{DType, Device, Dyn, Element, Error, Result};
pub use cpu::{Allocator, CpuContext, Host, HostPool, Rayon};
pub use engine::Engine;
pub use graph::Network;
pub use interop::TensorMap;
#[cfg(feature = "torch")]
pub use interop::torch;
pub use launch::{Backend, Context};
pub use map::{
    BackwardMap, Connection, Geometry, KernelMap, KernelOffsets, Lattice, MAX_TAPS, Parts, Sites, compute_bounds,
    indice_pairs,
};
pub use tensor::{Allocation, Layout, Tensor, TensorView, TensorViewMut};

#[cfg(doctest)]
mod doctests;
