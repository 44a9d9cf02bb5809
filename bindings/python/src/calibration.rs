//! Calibration for `compile`, on frames of NumPy arrays.

use pyo3::prelude::*;
use sparsevox::{
    Backend, Context, Result, Tensor,
    net::{self, Inputs, LayerReport},
};

use crate::{
    builder,
    engine::{Array, copy_input, make_frame, parse_shape, run_detached},
};

/// The features, the coordinates, the batch size, the other inputs and the spatial shape.
type FrameArrays<'py> = (Array<'py>, Array<'py>, i64, Vec<Array<'py>>, Vec<i64>);

/// The node, the precision, the input range and the relative error of a layer.
type LayerTuple = (usize, String, Option<f32>, Option<f64>);

#[pyclass]
struct Calibration {
    calibration: net::Calibration,
    network: sparsevox::Network,
    backend: Backend,
}

impl Calibration {
    /// Copies a frame to the device, and calls `function` with it, without the GIL.
    fn run_on_frame<T: Send>(
        &mut self,
        py: Python,
        (features, coords, batch_size, arrays, shape): FrameArrays,
        function: impl FnOnce(&mut net::Calibration, Context, Inputs) -> Result<T> + Send,
    ) -> PyResult<T> {
        let (features, coords, arrays) =
            (features.view(), coords.view(), Vec::from_iter(arrays.iter().map(Array::view)));
        run_detached(py, || {
            let context = self.backend.context();
            let (features, coords) = (features?.copy_to(context)?, coords?.copy_to(context)?);
            let copies = arrays.into_iter().zip(self.network.get_inputs());
            let copies = copies.map(|(array, info)| copy_input(context, array?, &info.dtype.to_string()));
            let (copies, shape) = (copies.collect::<Result<Vec<_>>>()?, parse_shape(&shape)?);
            let (frame, tensors) = (
                make_frame(features.erased(), Some(coords.erased()), batch_size)?,
                Vec::from_iter(copies.iter().map(Tensor::erased)),
            );
            function(&mut self.calibration, context, Inputs { frame, tensors: &tensors, shape: shape.as_deref() })
        })
    }
}

#[pymethods]
impl Calibration {
    #[new]
    fn new(py: Python, builder: &builder::Network, device: &str) -> PyResult<Self> {
        run_detached(py, || {
            let (backend, network) = (Backend::new(device.parse()?)?, builder.network.clone());
            Ok(Self { calibration: net::Calibration::new(backend.context().device(), &network)?, network, backend })
        })
    }

    fn add_frame(&mut self, py: Python, frame: FrameArrays) -> PyResult<()> {
        self.run_on_frame(py, frame, |calibration, context, inputs| calibration.add_frame(context, inputs))
    }

    /// Quantizes the network, and measures its errors on `frame`. Returns the report's layers and its table.
    fn quantize_layers(
        &mut self,
        py: Python,
        precision: &str,
        float_layers: Vec<usize>,
        frame: FrameArrays,
    ) -> PyResult<(Vec<LayerTuple>, String)> {
        let float_layers =
            float_layers.into_iter().map(|index| self.network.get_node(index)).collect::<Result<Vec<_>>>();
        let report = self.run_on_frame(py, frame, |calibration, context, inputs| {
            let quantized = calibration.quantize_network(precision.parse()?, &float_layers?)?;
            calibration.measure_errors(context, &quantized, inputs)
        })?;
        let to_tuple = |layer: &LayerReport| {
            let input_range = layer.quantization.as_ref().map(|quantization| quantization.input_range);
            (layer.node.index(), layer.get_precision_name(), input_range, layer.relative_error)
        };
        Ok((report.layers.iter().map(to_tuple).collect(), report.to_string()))
    }
}

pub fn register(module: &Bound<PyModule>) -> PyResult<()> {
    module.add_class::<Calibration>()
}
