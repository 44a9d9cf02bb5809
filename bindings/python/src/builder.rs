//! The `Network` builder for the tracer. A node is its index: 0 for the input, and then one for each layer.

use pyo3::prelude::*;
use serde::de::DeserializeOwned;
use sparsevox::{
    Context, Error, Result, Tensor,
    net::{BatchNorm, InputInfo, Node, NodeKind, Norm, View, VoxelField, VoxelLayout, Voxelizer},
    ops::{Activation, ChannelGroups},
};

use crate::{
    engine::{Array, run_detached},
    error::to_exception,
    torch::operators::maps::{GeometryTuple, parse_geometry_tuple},
};

/// A host copy of an array, which any number of networks can share.
#[pyclass(frozen)]
struct Parameter(Tensor);

#[pymethods]
impl Parameter {
    #[new]
    fn new(py: Python, array: Array) -> PyResult<Self> {
        let view = array.view();
        run_detached(py, || view?.copy_to(Context::CPU).map(Self))
    }
}

fn clone_tensor(parameter: Option<&Parameter>) -> Option<Tensor> {
    parameter.map(|parameter| parameter.0.clone())
}

/// A tensor of which only the dtype and the shape are read.
fn create_placeholder(dtype: &str, shape: &[usize]) -> Result<Tensor> {
    Tensor::zeros(&Context::CPU, dtype.parse()?, shape)
}

fn convert_to_usize(name: &str, value: i64) -> Result<usize> {
    usize::try_from(value).map_err(|_| Error::argument(name, "a non-negative value", value))
}

/// Parses settings in the form that a model file has: a variant's name, or a dict of fields.
fn parse_settings<T: DeserializeOwned>(name: &str, settings: &Bound<PyAny>) -> PyResult<T> {
    let json: String = settings.py().import("json")?.call_method1("dumps", (settings,))?.extract()?;
    serde_json::from_str(&json).map_err(|error| to_exception(Error::argument(name, "valid settings", error)))
}

fn parse_view((method, sizes): (String, Vec<i64>)) -> Result<View> {
    match method.as_str() {
        "reshape" => Ok(View::Reshape(sizes)),
        "permute" => {
            sizes.into_iter().map(|axis| convert_to_usize("axes", axis)).collect::<Result<_>>().map(View::Permute)
        }
        _ => Err(Error::argument("views", "reshape or permute", method)),
    }
}

#[pyclass]
pub struct Network {
    pub network: sparsevox::Network,
    nodes: Vec<Node>,
    /// Node 0, and the nodes of `add_input`.
    pub input_nodes: Vec<Node>,
}

impl Network {
    fn get_node(&self, index: usize) -> PyResult<Node> {
        let error = || to_exception(Error::argument("node", format!("an index below {}", self.nodes.len()), index));
        self.nodes.get(index).copied().ok_or_else(error)
    }

    /// Calls `add` with the nodes of `indices`, and returns the index of the node that it adds.
    fn add_layer(
        &mut self,
        indices: &[usize],
        add: impl FnOnce(&mut sparsevox::Network, &[Node]) -> Result<Node>,
    ) -> PyResult<usize> {
        let nodes = indices.iter().map(|&index| self.get_node(index)).collect::<PyResult<Vec<_>>>()?;
        self.nodes.push(add(&mut self.network, &nodes).map_err(to_exception)?);
        Ok(self.nodes.len() - 1)
    }
}

// A layer's method takes its nodes first, and then its settings and parameters.
#[pymethods]
impl Network {
    #[new]
    #[pyo3(signature = (dtype, channels, shape, input_dtype=None))]
    fn new(dtype: &str, channels: usize, shape: Vec<usize>, input_dtype: Option<&str>) -> PyResult<Self> {
        let create_network = || {
            let mut network = sparsevox::Network::new(dtype.parse()?, channels, &shape)?;
            network.set_input_dtype(input_dtype.unwrap_or(dtype).parse()?)?;
            Ok(Self { nodes: vec![network.input()], input_nodes: vec![network.input()], network })
        };
        create_network().map_err(to_exception)
    }

    #[pyo3(signature = (name, kind, channels, dtype, shape=Vec::new()))]
    fn add_input(
        &mut self,
        name: String,
        kind: &Bound<PyAny>,
        channels: usize,
        dtype: &str,
        shape: Vec<usize>,
    ) -> PyResult<usize> {
        let kind = parse_settings("kind", kind)?;
        let index = self.add_layer(&[], |network, _| {
            network.add_input(InputInfo { name, kind, channels, dtype: dtype.parse()?, shape, voxel_field: None })
        })?;
        self.input_nodes.push(self.nodes[index]);
        Ok(index)
    }

    /// Declares a tensor that each pass of a trainer receives.
    fn add_parameter(&mut self, name: &str, dtype: &str, shape: Vec<usize>) -> PyResult<Parameter> {
        let tensor = create_placeholder(dtype, &shape).and_then(|values| self.network.add_parameter(name, values));
        tensor.map(Parameter).map_err(to_exception)
    }

    /// Declares a tensor that each pass of a trainer updates.
    fn add_statistic(&mut self, name: &str, dtype: &str, shape: Vec<usize>) -> PyResult<Parameter> {
        let tensor = create_placeholder(dtype, &shape).and_then(|values| self.network.add_statistic(name, values));
        tensor.map(Parameter).map_err(to_exception)
    }

    /// `channels` is the column count of the points, by default that of the network's voxelizer.
    #[pyo3(signature = (name, field, dtype, channels=None))]
    fn add_voxelizer_input(
        &mut self,
        name: String,
        field: &Bound<PyAny>,
        dtype: &str,
        channels: Option<usize>,
    ) -> PyResult<usize> {
        let field = parse_settings("field", field)?;
        self.add_layer(&[], |network, _| {
            let (kind, channels) = match field {
                VoxelField::PointCount => (NodeKind::Site, 1),
                VoxelField::PointVoxel => (NodeKind::Point, 1),
                VoxelField::Points => (NodeKind::Point, channels.unwrap_or(network.get_point_column_count())),
            };
            let (dtype, shape, voxel_field) = (dtype.parse()?, Vec::new(), Some(field));
            network.add_input(InputInfo { name, kind, channels, dtype, shape, voxel_field })
        })
    }

    fn add_constant(&mut self, values: &Parameter, dtype: &str) -> PyResult<usize> {
        self.add_layer(&[], |network, _| network.add_constant(values.0.clone(), dtype.parse()?))
    }

    fn add_scalar(&mut self, value: f64, dtype: &str) -> PyResult<usize> {
        self.add_layer(&[], |network, _| network.add_scalar(value, dtype.parse()?))
    }

    fn cast(&mut self, input: usize, dtype: &str) -> PyResult<usize> {
        self.add_layer(&[input], |network, nodes| network.cast(nodes[0], dtype.parse()?))
    }

    fn unary(&mut self, input: usize, op: &Bound<PyAny>) -> PyResult<usize> {
        let function = parse_settings("op", op)?;
        self.add_layer(&[input], |network, nodes| network.unary(nodes[0], function))
    }

    fn binary(&mut self, a: usize, b: usize, op: &Bound<PyAny>) -> PyResult<usize> {
        let function = parse_settings("op", op)?;
        self.add_layer(&[a, b], |network, nodes| network.binary(nodes[0], nodes[1], function))
    }

    fn select(&mut self, condition: usize, a: usize, b: usize) -> PyResult<usize> {
        self.add_layer(&[condition, a, b], |network, nodes| network.select(nodes[0], nodes[1], nodes[2]))
    }

    fn select_channels(&mut self, input: usize, indices: Vec<usize>) -> PyResult<usize> {
        self.add_layer(&[input], |network, nodes| network.select_channels(nodes[0], &indices))
    }

    fn reduce_channels(&mut self, input: usize, reduce: &Bound<PyAny>, size: usize, stride: usize) -> PyResult<usize> {
        let reduce = parse_settings("reduce", reduce)?;
        self.add_layer(&[input], |network, nodes| {
            network.reduce_channels(nodes[0], ChannelGroups { size, stride }, reduce)
        })
    }

    fn normalize_channels(
        &mut self,
        input: usize,
        norm: &Bound<PyAny>,
        size: usize,
        stride: usize,
        epsilon: f64,
    ) -> PyResult<usize> {
        let norm = parse_settings("norm", norm)?;
        self.add_layer(&[input], |network, nodes| {
            network.normalize_channels(nodes[0], ChannelGroups { size, stride }, norm, epsilon)
        })
    }

    fn coordinates(&mut self, of: usize) -> PyResult<usize> {
        self.add_layer(&[of], |network, nodes| network.coordinates(nodes[0]))
    }

    fn row_indices(&mut self, of: usize) -> PyResult<usize> {
        self.add_layer(&[of], |network, nodes| network.row_indices(nodes[0]))
    }

    fn pool_samples(&mut self, input: usize, reduce: &str) -> PyResult<usize> {
        self.add_layer(&[input], |network, nodes| network.pool_samples(nodes[0], reduce.parse()?))
    }

    fn broadcast_samples(&mut self, input: usize, onto: usize) -> PyResult<usize> {
        self.add_layer(&[input, onto], |network, nodes| network.broadcast_samples(nodes[0], nodes[1]))
    }

    fn gather_rows(&mut self, input: usize, indices: usize) -> PyResult<usize> {
        self.add_layer(&[input, indices], |network, nodes| network.gather_rows(nodes[0], nodes[1]))
    }

    fn scatter_rows(&mut self, input: usize, indices: usize, onto: usize, reduce: &str) -> PyResult<usize> {
        self.add_layer(&[input, indices, onto], |network, nodes| {
            network.scatter_rows(nodes[0], nodes[1], nodes[2], reduce.parse()?)
        })
    }

    fn stack_rows(&mut self, inputs: Vec<usize>) -> PyResult<usize> {
        self.add_layer(&inputs, sparsevox::Network::stack_rows)
    }

    fn assign_coordinates(&mut self, input: usize, coordinates: usize, shape: Vec<usize>) -> PyResult<usize> {
        self.add_layer(&[input, coordinates], |network, nodes| network.assign_coordinates(nodes[0], nodes[1], &shape))
    }

    #[pyo3(signature = (input, folded_axis=None))]
    #[expect(clippy::wrong_self_convention, reason = "it has the name of its layer")]
    fn to_dense(&mut self, input: usize, folded_axis: Option<usize>) -> PyResult<usize> {
        self.add_layer(&[input], |network, nodes| network.to_dense(nodes[0], folded_axis))
    }

    #[pyo3(signature = (input, weight, bias=None, groups=1, *, window))]
    fn conv2d(
        &mut self,
        input: usize,
        weight: &Parameter,
        bias: Option<&Parameter>,
        groups: usize,
        window: &Bound<PyAny>,
    ) -> PyResult<usize> {
        let window = parse_settings("window", window)?;
        self.add_layer(&[input], |network, nodes| {
            network.conv2d(nodes[0], window, groups, weight.0.clone(), clone_tensor(bias))
        })
    }

    fn pool2d(&mut self, input: usize, settings: &Bound<PyAny>) -> PyResult<usize> {
        let settings = parse_settings("settings", settings)?;
        self.add_layer(&[input], |network, nodes| network.pool2d(nodes[0], settings))
    }

    fn pad2d(&mut self, input: usize, settings: &Bound<PyAny>) -> PyResult<usize> {
        let settings = parse_settings("settings", settings)?;
        self.add_layer(&[input], |network, nodes| network.pad2d(nodes[0], settings))
    }

    fn resize2d(&mut self, input: usize, settings: &Bound<PyAny>) -> PyResult<usize> {
        let settings = parse_settings("settings", settings)?;
        self.add_layer(&[input], |network, nodes| network.resize2d(nodes[0], settings))
    }

    fn decode_boxes(&mut self, maps: Vec<usize>, decoder_json: &str) -> PyResult<usize> {
        self.add_layer(&maps, |network, nodes| network.decode_boxes(nodes, decoder_json.parse()?))
    }

    #[pyo3(signature = (input, geometry, groups, weight, bias=None))]
    fn conv(
        &mut self,
        input: usize,
        geometry: GeometryTuple,
        groups: usize,
        weight: &Parameter,
        bias: Option<&Parameter>,
    ) -> PyResult<usize> {
        self.add_layer(&[input], |network, nodes| {
            let geometry = parse_geometry_tuple(geometry, false)?;
            network.grouped_conv(nodes[0], &geometry, groups, weight.0.clone(), clone_tensor(bias))
        })
    }

    #[pyo3(signature = (input, groups, weight, bias=None))]
    fn inverse_conv(
        &mut self,
        input: usize,
        groups: usize,
        weight: &Parameter,
        bias: Option<&Parameter>,
    ) -> PyResult<usize> {
        self.add_layer(&[input], |network, nodes| {
            network.grouped_inverse_conv(nodes[0], groups, weight.0.clone(), clone_tensor(bias))
        })
    }

    /// `geometry` is a geometry and whether it is inverted.
    #[pyo3(signature = (input, onto, geometry, groups, weight, bias=None))]
    fn conv_onto(
        &mut self,
        input: usize,
        onto: usize,
        geometry: (GeometryTuple, bool),
        groups: usize,
        weight: &Parameter,
        bias: Option<&Parameter>,
    ) -> PyResult<usize> {
        self.add_layer(&[input, onto], |network, nodes| {
            let geometry = parse_geometry_tuple(geometry.0, geometry.1)?;
            network.conv_onto(nodes[0], nodes[1], &geometry, groups, weight.0.clone(), clone_tensor(bias))
        })
    }

    #[pyo3(signature = (input, weight, bias=None))]
    fn linear(&mut self, input: usize, weight: &Parameter, bias: Option<&Parameter>) -> PyResult<usize> {
        self.add_layer(&[input], |network, nodes| network.linear(nodes[0], weight.0.clone(), clone_tensor(bias)))
    }

    fn pool(&mut self, input: usize, geometry: GeometryTuple, reduce: &str) -> PyResult<usize> {
        self.add_layer(&[input], |network, nodes| {
            network.pool(nodes[0], &parse_geometry_tuple(geometry, false)?, reduce.parse()?)
        })
    }

    fn first_max_pool(&mut self, input: usize, geometry: GeometryTuple) -> PyResult<usize> {
        self.add_layer(&[input], |network, nodes| {
            network.first_max_pool(nodes[0], &parse_geometry_tuple(geometry, false)?)
        })
    }

    #[pyo3(signature = (input, epsilon, mean=None, variance=None, scale=None, shift=None))]
    fn norm(
        &mut self,
        input: usize,
        epsilon: f64,
        mean: Option<&Parameter>,
        variance: Option<&Parameter>,
        scale: Option<&Parameter>,
        shift: Option<&Parameter>,
    ) -> PyResult<usize> {
        let [mean, variance, scale, shift] = [mean, variance, scale, shift].map(clone_tensor);
        self.add_layer(&[input], |network, nodes| {
            network.norm(nodes[0], Norm { mean, variance, epsilon, scale, shift })
        })
    }

    #[pyo3(signature = (input, epsilon, momentum=None, mean=None, variance=None, scale=None, shift=None, batch_count=None))]
    #[expect(clippy::too_many_arguments, reason = "they are keyword arguments")]
    fn batch_norm(
        &mut self,
        input: usize,
        epsilon: f64,
        momentum: Option<f64>,
        mean: Option<&Parameter>,
        variance: Option<&Parameter>,
        scale: Option<&Parameter>,
        shift: Option<&Parameter>,
        batch_count: Option<&Parameter>,
    ) -> PyResult<usize> {
        let [mean, variance, scale, shift, batch_count] = [mean, variance, scale, shift, batch_count].map(clone_tensor);
        let norm = Norm { mean, variance, epsilon, scale, shift };
        self.add_layer(&[input], |network, nodes| {
            network.batch_norm(nodes[0], BatchNorm { norm, momentum, batch_count })
        })
    }

    fn dropout(&mut self, input: usize, probability: f64) -> PyResult<usize> {
        self.add_layer(&[input], |network, nodes| network.dropout(nodes[0], probability))
    }

    fn detach(&mut self, input: usize) -> PyResult<usize> {
        self.add_layer(&[input], |network, nodes| network.detach(nodes[0]))
    }

    #[pyo3(signature = (input, name, arguments=Vec::new()))]
    fn activation(&mut self, input: usize, name: &str, arguments: Vec<f64>) -> PyResult<usize> {
        self.add_layer(&[input], |network, nodes| {
            network.activation(nodes[0], Activation::from_name(name, &arguments)?)
        })
    }

    fn add(&mut self, a: usize, b: usize) -> PyResult<usize> {
        self.add_layer(&[a, b], |network, nodes| network.add(nodes[0], nodes[1]))
    }

    fn multiply(&mut self, a: usize, b: usize) -> PyResult<usize> {
        self.add_layer(&[a, b], |network, nodes| network.multiply(nodes[0], nodes[1]))
    }

    #[pyo3(signature = (*inputs))]
    fn concat(&mut self, inputs: Vec<usize>) -> PyResult<usize> {
        self.add_layer(&inputs, sparsevox::Network::concat)
    }

    fn slice(&mut self, input: usize, start: usize, end: usize) -> PyResult<usize> {
        self.add_layer(&[input], |network, nodes| network.slice(nodes[0], start..end))
    }

    fn prune(&mut self, input: usize, mask: usize) -> PyResult<usize> {
        self.add_layer(&[input, mask], |network, nodes| network.prune(nodes[0], nodes[1]))
    }

    #[pyo3(signature = (input, *others, reduce))]
    fn merge(&mut self, input: usize, others: Vec<usize>, reduce: &str) -> PyResult<usize> {
        let input = self.get_node(input)?;
        self.add_layer(&others, |network, others| network.merge(input, others, reduce.parse()?))
    }

    fn resample(&mut self, input: usize, onto: usize) -> PyResult<usize> {
        self.add_layer(&[input, onto], |network, nodes| network.resample(nodes[0], nodes[1]))
    }

    #[pyo3(signature = (name, node, form, views=Vec::new()))]
    fn add_output(&mut self, name: &str, node: usize, form: &str, views: Vec<(String, Vec<i64>)>) -> PyResult<()> {
        let node = self.get_node(node)?;
        let add = || {
            let views = views.into_iter().map(parse_view).collect::<Result<Vec<_>>>()?;
            self.network.add_output_with_views(name, node, form.parse()?, &views)
        };
        add().map_err(to_exception)
    }

    #[pyo3(signature = (voxel_size, range, max_points, max_voxels, axis_order="zyx", is_padded=false))]
    fn set_voxelizer(
        &mut self,
        voxel_size: Vec<f64>,
        range: Vec<f64>,
        max_points: Option<i64>,
        max_voxels: Option<i64>,
        axis_order: &str,
        is_padded: bool,
    ) -> PyResult<()> {
        let convert_limit = |name, limit: Option<i64>| {
            limit.map(|limit| convert_to_usize(name, limit)).transpose().map_err(to_exception)
        };
        let max_points = convert_limit("max_points", max_points)?;
        let max_voxels = convert_limit("max_voxels", max_voxels)?;
        if !["zyx", "xyz"].contains(&axis_order) {
            return Err(to_exception(Error::argument("axis_order", "zyx or xyz", format!("{axis_order:?}"))));
        }
        let (voxelizer, is_x_first) = (Voxelizer { voxel_size, range, max_points, max_voxels }, axis_order == "xyz");
        self.network.set_voxelizer_with_layout(voxelizer, VoxelLayout { is_x_first, is_padded }).map_err(to_exception)
    }

    fn set_quantization(&mut self, index: usize, precision: &str, input_range: f32) -> PyResult<()> {
        let (node, precision) = (self.get_node(index)?, precision.parse().map_err(to_exception)?);
        let quantization = sparsevox::net::Quantization { precision, input_range, weight_ranges: None };
        self.network.set_quantization(node, quantization).map_err(to_exception)
    }

    fn allow_any_shape(&mut self) -> PyResult<()> {
        self.network.allow_any_shape().map_err(to_exception)
    }

    fn set_fixed_batch_size(&mut self, batch_size: usize) -> PyResult<()> {
        self.network.set_fixed_batch_size(batch_size).map_err(to_exception)
    }
}

pub fn register(module: &Bound<PyModule>) -> PyResult<()> {
    module.add_class::<Parameter>()?;
    module.add_class::<Network>()
}
