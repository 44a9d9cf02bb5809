//! The module `sparsevox._native`.

use std::{ffi::OsString, path::PathBuf, sync::LazyLock};

use pyo3::prelude::*;
use sparsevox::{
    Device,
    net::run_in_thread_pool,
    ops::{self, Upcoming},
};

use crate::{
    error::to_exception,
    host_pool::HOST_POOL,
    torch::{
        context::TorchContext,
        operators::{
            self,
            maps::{GeometryTuple, parse_geometry_tuple},
        },
        parts, tf32,
    },
};

/// Registers `torch.ops.sparsevox`, once. torch must have been imported.
#[pyfunction]
fn register_operators() -> PyResult<()> {
    operators::register().map_err(to_exception)
}

/// Adds a directory to the search path for NVRTC.
#[pyfunction]
fn add_nvrtc_directory(directory: PathBuf) {
    sparsevox::gpu::add_nvrtc_folder(directory);
}

/// Compiles the kernels of layers, each a geometry, whether it is inverted, a dtype, the channels and the groups.
#[pyfunction]
fn precompile_layers(
    py: Python,
    device: usize,
    layers: Vec<(GeometryTuple, bool, String, [usize; 2], usize)>,
    gradients: bool,
) -> PyResult<()> {
    let configs = layers.into_iter().filter_map(|(geometry, inverse, dtype, channels, groups)| {
        let geometry = parse_geometry_tuple(geometry, inverse).ok()?;
        Some(Upcoming { geometry, dtype: dtype.parse().ok()?, channels, groups, gradients })
    });
    py.detach(|| ops::prepare(&TorchContext::new(Device::Cuda(device))?, &configs.collect::<Vec<_>>()))
        .map_err(to_exception)
}

/// The spatial shape of the output of a layer with `geometry`, for an input of `shape`.
#[pyfunction]
fn compute_output_shape(shape: Vec<usize>, geometry: GeometryTuple) -> PyResult<Vec<usize>> {
    parse_geometry_tuple(geometry, false).and_then(|geometry| geometry.output_shape(&shape)).map_err(to_exception)
}

/// Validates the JSON of a decoder, and returns the `[max_boxes, columns]` of one sample's result.
#[pyfunction]
fn get_decoder_output_shape(decoder: &str) -> PyResult<[usize; 2]> {
    decoder.parse::<ops::Decoder>().and_then(|decoder| decoder.get_output_shape()).map_err(to_exception)
}

/// Runs the `sparsevox` command, and returns its exit status.
#[pyfunction]
fn run_command(py: Python, arguments: Vec<OsString>) -> PyResult<u8> {
    py.detach(|| run_in_thread_pool(None, || Ok(sparsevox::cli::run(arguments)))).map_err(to_exception)
}

#[pymodule]
fn _native(module: &Bound<PyModule>) -> PyResult<()> {
    LazyLock::force(&HOST_POOL);
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add("MAX_TAPS", sparsevox::MAX_TAPS)?;
    module.add("SITES_BUFFER_COUNT", parts::SITES_BUFFER_COUNT)?;
    module.add("MAP_BUFFER_COUNT", parts::MAP_BUFFER_COUNT)?;
    module.add("BACKWARD_BUFFER_COUNT", parts::BACKWARD_BUFFER_COUNT)?;
    module.add_function(wrap_pyfunction!(register_operators, module)?)?;
    module.add_function(wrap_pyfunction!(precompile_layers, module)?)?;
    module.add_function(wrap_pyfunction!(compute_output_shape, module)?)?;
    module.add_function(wrap_pyfunction!(get_decoder_output_shape, module)?)?;
    module.add_function(wrap_pyfunction!(run_command, module)?)?;
    module.add_function(wrap_pyfunction!(add_nvrtc_directory, module)?)?;
    module.add_function(wrap_pyfunction!(tf32::set_tf32_reader, module)?)?;
    crate::torch::compiled::register(module)?;
    crate::torch::eager::register(module)?;
    crate::builder::register(module)?;
    crate::calibration::register(module)?;
    crate::engine::register(module)?;
    crate::model_guard::register(module)?;
    crate::trainer::register(module)?;
    crate::lattice::register(module)?;
    crate::points::register(module)
}
