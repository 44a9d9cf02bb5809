//! A network with every layer type, and its expected outputs from the individual ops in f64 on the CPU.

use fastrand::Rng;
use ndarray::{Array1, Array2, ArrayD, Axis, IxDyn};
use sparsevox::{
    Context, DType, Geometry, KernelMap, Network, Result, Sites, Tensor, TensorView,
    net::{Form, Frame, Node, Norm, Output, View, Voxelizer},
    ops::{self, Activation, Reduce},
};

use crate::support::{
    conv_reference::apply_activation,
    tensors::{download, make_random_values, to_device, to_f64, upload},
};

const CPU: Context = Context::CPU;
const SHAPE: [usize; 3] = [21, 64, 60];
pub const INPUT_CHANNELS: usize = 5;

/// An engine input on the host.
#[derive(Clone)]
pub struct HostInput {
    pub features: Array2<f64>,
    pub coords: Vec<i32>,
    pub batch: usize,
}

/// The features, the coordinates and the batch size of a `HostInput`, on a device.
pub struct DeviceInput(pub Tensor, pub Tensor, usize);

impl HostInput {
    /// Returns distinct sites of two samples in random order, with features that every dtype represents exactly.
    pub fn random(seed: u64, row_count: usize) -> Self {
        let (rng, [depth, height, width]) = (&mut Rng::with_seed(seed), SHAPE);
        let mut cells = rng.choose_multiple(0..2 * depth * height * width, row_count);
        rng.shuffle(&mut cells);
        let to_coords = |index: usize| {
            [index / (depth * height * width), index / (height * width) % depth, index / width % height, index % width]
        };
        let features = Array2::from_shape_simple_fn((row_count, INPUT_CHANNELS), || f64::from(rng.i8(-64..64)) / 64.0);
        Self { features, coords: cells.into_iter().flat_map(to_coords).map(|value| value as i32).collect(), batch: 2 }
    }

    pub fn to_device(&self, context: Context, dtype: DType) -> Result<DeviceInput> {
        let coords = upload(context, &self.coords, &[self.features.nrows(), 4])?;
        Ok(DeviceInput(to_device(context, dtype, &self.features)?, coords, self.batch))
    }
}

impl DeviceInput {
    pub fn as_frame(&self) -> Frame<'_> {
        Frame::Voxels { features: self.0.erased(), coords: self.1.view().unwrap(), batch: self.2 }
    }
}

/// A node of the network with its expected values and sites.
#[derive(Clone)]
pub struct ReferenceNode {
    pub node: Node,
    pub values: Array2<f64>,
    pub sites: Sites,
}

/// A network, and its expected outputs for one input.
pub struct ReferenceModel {
    pub network: Network,
    expected: Vec<Output>,
    rng: Rng,
}

pub fn array_to_tensor(values: &Array2<f64>) -> Result<Tensor> {
    to_device(CPU, DType::F64, values)
}

pub fn tensor_to_array(tensor: Tensor) -> Result<Array2<f64>> {
    Ok(Array2::from_shape_vec((tensor.shape()[0], tensor.shape()[1]), tensor.view()?.to_vec()?).unwrap())
}

impl ReferenceModel {
    /// Returns a model with no layers, and its input node.
    pub fn without_layers(dtype: DType, host_input: &HostInput) -> Result<(Self, ReferenceNode)> {
        let network = Network::new(dtype, INPUT_CHANNELS, &SHAPE)?;
        let sites = Sites::new(
            CPU,
            TensorView::new(&host_input.coords, &[host_input.features.nrows(), 4])?,
            host_input.batch,
            &SHAPE,
        )?;
        let x = ReferenceNode { node: network.input(), values: host_input.features.clone(), sites };
        Ok((Self { network, expected: Vec::new(), rng: Rng::with_seed(7) }, x))
    }

    /// Builds the model with every layer type. `width` is the largest channel count.
    pub fn new(dtype: DType, width: usize, host_input: &HostInput) -> Result<Self> {
        let (mut model, x) = Self::without_layers(dtype, host_input)?;
        let (submanifold, strided) =
            (Geometry::submanifold(&[3; 3])?, Geometry::strided(&[3; 3], &[2; 3], &[0, 1, 1])?);

        let stem = model.add_norm(x.clone())?;
        let stem = model.add_conv_block(&stem, submanifold, 16, Activation::Relu)?;
        let downsampled = model.add_conv_block(&stem, strided, width, Activation::LeakyRelu(0.25))?;
        let branch = model.add_conv_block(&downsampled, submanifold, width, Activation::Relu)?;
        let branch = model.add_conv_block(&branch, submanifold.with_dilation(&[1, 2, 1])?, width, Activation::None)?;
        let pooled = model.add_pool(&stem, strided, Reduce::Max)?;
        let skip = model.add_conv(&pooled, None, width, None)?;
        let sum = model.add_sum(branch, &skip)?;
        let sum = model.add_norm(sum)?;
        let sum = model.add_sum(sum, &downsampled)?;
        let downsampled = model.add_activation(sum, Activation::Relu)?;
        let upsampled = model.add_conv(&downsampled, Some(strided.inverse()), 7, Some(&stem.sites))?;
        let parts = [&upsampled, &stem, &x];
        let values = ndarray::concatenate(Axis(1), &parts.map(|part| part.values.view())).unwrap();
        let concatenated =
            ReferenceNode { node: model.network.concat(&parts.map(|part| part.node))?, values, ..stem.clone() };
        let scores = model.add_conv(&concatenated, None, 3, None)?;
        let scores = model.add_activation(scores, Activation::Sigmoid)?;
        let coarsest = model.add_pool(&downsampled, Geometry::strided(&[2; 3], &[2; 3], &[0; 3])?, Reduce::Mean)?;
        let coarsest = model.add_activation(coarsest, Activation::Sigmoid)?;
        let expanded =
            model.add_conv(&coarsest, Some(Geometry::transposed(&[2, 1, 3], &[2, 1, 2], &[0; 3])?), 4, None)?;

        model.add_output("scores", &scores, Form::Sparse)?;
        model.add_output("low", &downsampled, Form::Sparse)?;
        model.add_output("grown", &expanded, Form::Sparse)?;
        model.add_output("volume", &coarsest, Form::ChannelsFirst)?;
        model.add_output("dense scores", &scores, Form::ChannelsLast)?;
        model.add_output("input", &x, Form::Sparse)?;
        Ok(model)
    }

    /// Asserts that `outputs` have the expected sites, and values within the tolerance of the network's dtype.
    #[track_caller]
    pub fn assert_outputs_match(&self, context: Context, label: &str, outputs: &[Output]) -> Result<()> {
        let (dtype, mut mismatches) = (self.network.dtype(), Vec::new());
        let tolerance = [(DType::F64, 1e-11), (DType::F32, 2e-5), (DType::F16, 4e-3), (DType::BF16, 3e-2)];
        let tolerance = tolerance.into_iter().find(|&(listed, _)| listed == dtype).unwrap().1;
        assert_eq!(outputs.len(), self.expected.len());
        for ((actual, expected), info) in outputs.iter().zip(&self.expected).zip(self.network.outputs()) {
            let get_coords = |context, output: &Output| {
                output.coords.as_ref().map(|coords| download::<i32>(context, coords.erased()).unwrap())
            };
            let (values, expected_values) = (to_f64(context, &actual.features)?, to_f64(CPU, &expected.features)?);
            let max_error = tolerance * expected_values.iter().fold(1f64, |max, value| max.max(value.abs()));
            let is_close = |index: &usize| (values[*index] - expected_values[*index]).abs() <= max_error;
            if actual.features.shape() != expected.features.shape() || actual.features.dtype() != dtype {
                mismatches.push(format!("{} is {}, expected {}", info.name, actual.features, expected.features));
            } else if get_coords(context, actual) != get_coords(CPU, expected) {
                mismatches.push(format!("{} has different coordinates", info.name));
            } else if let Some(index) = (0..values.len()).find(|index| !is_close(index)) {
                let (mismatch_count, element_count) =
                    ((0..values.len()).filter(|index| !is_close(index)).count(), values.len());
                mismatches.push(format!(
                    "{}: {mismatch_count} of {element_count} elements differ; element {index} is {}, expected {}",
                    info.name, values[index], expected_values[index]
                ));
            }
        }
        assert!(mismatches.is_empty(), "{label} in {dtype}: {mismatches:#?}");
        Ok(())
    }

    fn make_random_vector(&mut self, channel_count: usize, offset: f64) -> Result<(Array1<f64>, Option<Tensor>)> {
        let values = make_random_values(&mut self.rng, DType::F32, channel_count) / 2.0 + offset;
        Ok((values.clone(), Some(to_device(CPU, DType::F64, &values)?)))
    }

    pub fn make_random_weight(&mut self, kernel: &[usize], c_in: usize, c_out: usize) -> ArrayD<f64> {
        let (shape, divisor) = ([&[c_out], kernel, &[c_in]].concat(), if c_in > 16 { 1024.0 } else { 256.0 });
        ArrayD::from_shape_simple_fn(IxDyn(&shape), || f64::from(self.rng.i8(-64..64)) / divisor)
    }

    /// Adds a convolution: a linear layer if `geometry` is `None`, and an inverse convolution if `inverse_sites` is
    /// set.
    pub fn add_conv(
        &mut self,
        x: &ReferenceNode,
        geometry: Option<Geometry>,
        channel_count: usize,
        inverse_sites: Option<&Sites>,
    ) -> Result<ReferenceNode> {
        let weight = self.make_random_weight(
            &geometry.map_or(vec![], |geometry| geometry.kernel()),
            x.values.ncols(),
            channel_count,
        );
        let (f32_weight, (bias_values, bias)) =
            (to_device(CPU, DType::F32, &weight)?, self.make_random_vector(channel_count, 0.0)?);
        let node = match (geometry, inverse_sites) {
            (None, _) => self.network.linear(x.node, f32_weight, bias),
            (Some(geometry), None) => self.network.conv(x.node, &geometry, f32_weight, bias),
            (Some(_), Some(_)) => self.network.inverse_conv(x.node, f32_weight, bias),
        }?;
        let geometry = geometry.map_or(Geometry::submanifold(&[1; 3]), Ok)?;
        let sites = inverse_sites.map_or_else(|| x.sites.convolved(CPU, &geometry), |sites| Ok(sites.clone()))?;
        let (map, weight) = (KernelMap::new(CPU, &x.sites, &sites, &geometry)?, to_device(CPU, DType::F64, &weight)?);
        let convolved =
            ops::conv(CPU, array_to_tensor(&x.values)?.erased(), weight.erased(), &map, &Default::default())?;
        Ok(ReferenceNode { node, values: tensor_to_array(convolved)? + bias_values, sites })
    }

    pub fn add_pool(&mut self, x: &ReferenceNode, geometry: Geometry, reduction: Reduce) -> Result<ReferenceNode> {
        let sites = x.sites.convolved(CPU, &geometry)?;
        let pooled = ops::pool(
            CPU,
            array_to_tensor(&x.values)?.erased(),
            &KernelMap::new(CPU, &x.sites, &sites, &geometry)?,
            reduction,
        )?;
        Ok(ReferenceNode {
            node: self.network.pool(x.node, &geometry, reduction)?,
            values: tensor_to_array(pooled)?,
            sites,
        })
    }

    fn add_norm(&mut self, x: ReferenceNode) -> Result<ReferenceNode> {
        let [mean, variance, scale, shift] =
            [0.0, 1.0, 1.0, 0.0].map(|offset| self.make_random_vector(x.values.ncols(), offset).unwrap());
        let values = (x.values - mean.0) / (variance.0 + 0.125).sqrt() * scale.0 + shift.0;
        let norm = Norm { mean: mean.1, variance: variance.1, epsilon: 0.125, scale: scale.1, shift: shift.1 };
        Ok(ReferenceNode { node: self.network.norm(x.node, norm)?, values, ..x })
    }

    fn add_activation(&mut self, x: ReferenceNode, activation: Activation) -> Result<ReferenceNode> {
        let values = x.values.mapv(|value| apply_activation(activation, value));
        Ok(ReferenceNode { node: self.network.activation(x.node, activation)?, values, ..x })
    }

    fn add_conv_block(
        &mut self,
        x: &ReferenceNode,
        geometry: Geometry,
        channel_count: usize,
        activation: Activation,
    ) -> Result<ReferenceNode> {
        let convolved = self.add_conv(x, Some(geometry), channel_count, None)?;
        self.add_norm(convolved).and_then(|normalized| self.add_activation(normalized, activation))
    }

    pub fn add_sum(&mut self, a: ReferenceNode, b: &ReferenceNode) -> Result<ReferenceNode> {
        Ok(ReferenceNode { node: self.network.add(a.node, b.node)?, values: a.values + &b.values, ..a })
    }

    pub fn add_output(&mut self, name: &str, x: &ReferenceNode, form: Form) -> Result<()> {
        let rows = array_to_tensor(&x.values)?;
        self.expected.push(match form {
            Form::Sparse => Output { features: rows, coords: Some(x.sites.coords().clone()) },
            _ => Output {
                features: ops::to_dense(CPU, rows.erased(), &x.sites, form == Form::ChannelsFirst)?,
                coords: None,
            },
        });
        self.network.output(name, x.node, form)
    }
}

/// Returns the network of `ReferenceModel::new`.
pub fn build_network(dtype: DType, width: usize) -> Result<Network> {
    Ok(ReferenceModel::new(dtype, width, &HostInput::random(0, 0))?.network)
}

/// Downloads the features of every output.
pub fn download_features(context: Context, outputs: &[Output]) -> Result<Vec<Vec<f64>>> {
    outputs.iter().map(|output| to_f64(context, &output.features)).collect()
}

/// Allocates output buffers for a batch size of 2, with the given row count for each output.
pub fn allocate_outputs(context: Context, network: &Network, row_counts: &[usize]) -> Result<Vec<Output>> {
    let allocate_buffer = |(info, &row_count): (sparsevox::net::OutputInfo, &usize)| {
        let coords =
            (info.form == Form::Sparse).then(|| Tensor::zeros(&context, DType::I32, &[row_count, 4])).transpose()?;
        Ok(Output { features: Tensor::zeros(&context, network.dtype(), &info.features_shape(2, row_count))?, coords })
    };
    network.outputs().into_iter().zip(row_counts).map(allocate_buffer).collect()
}

/// Slices each sparse output to its row count, and asserts that the coordinates of its padding rows are -1.
pub fn trim_padding(context: Context, buffers: &[Output], row_counts: &[usize]) -> Result<Vec<Output>> {
    let trim_output = |(Output { features, coords }, &row_count): (&Output, &usize)| {
        let Some(coords) = coords else { return Ok(Output { features: features.clone(), coords: None }) };
        assert!(download::<i32>(context, coords.erased())?[4 * row_count..].iter().all(|&value| value == -1));
        Ok(Output {
            features: features.clone().slice(0, 0..row_count)?,
            coords: Some(coords.clone().slice(0, 0..row_count)?),
        })
    };
    buffers.iter().zip(row_counts).map(trim_output).collect()
}

/// Downloads the status buffer of `Engine::enqueue`: the status code, then the row count of each output.
pub fn download_status(context: Context, status: &Tensor) -> Result<Vec<usize>> {
    Ok(download::<i32>(context, status.erased())?.into_iter().map(|value| value as usize).collect())
}

pub fn build_voxelizing_network(dtype: DType, width: usize) -> Result<Network> {
    let (mut network, range) = (build_network(dtype, width)?, vec![0.0, -3.2, -1.0, 6.0, 3.2, 3.0]);
    network.set_voxelizer(Voxelizer {
        voxel_size: vec![0.1, 0.1, 0.2],
        range,
        max_points: Some(5),
        max_voxels: None,
    })?;
    Ok(network)
}

pub fn build_converting_network() -> Result<Network> {
    let mut network = Network::new(DType::F32, 2, &[3])?;
    let (input, views) = (network.input(), [View::Permute(vec![0, 2, 1]), View::Reshape(vec![-1])]);
    let (wide, indices) = (network.cast(input, DType::F64)?, network.coordinates(input)?);
    network.add_output_with_views("flat", wide, Form::ChannelsFirst, &views)?;
    network.output("features", input, Form::Features)?;
    network.output("indices", indices, Form::Features)?;
    Ok(network)
}
