//! Trainable networks with random parameters, random batches, and a trainer with the tensors that it reads.

use fastrand::Rng;
use ndarray::{ArrayD, IxDyn};
use sparsevox::{
    Context, DType, Geometry, Network, Result, Tensor,
    net::{
        BatchNorm, Form, ForwardArguments, Frame, Gradients, Inputs, Mode, Node, Norm, Output, Tape, Trainer,
        TrainerOptions,
    },
    ops::Activation,
};

use crate::support::{
    sites::make_random_coords,
    tensors::{make_random_values, to_device, to_f64, upload},
};

pub const SHAPE: [usize; 2] = [40, 40];
pub const BATCH_SIZE: usize = 2;

/// A network under construction. Its parameters are float64 if its dtype is, and otherwise float32.
pub struct Builder {
    pub network: Network,
    rng: Rng,
}

impl Builder {
    pub fn new(dtype: DType, channels: usize, shape: &[usize]) -> Result<Self> {
        Ok(Self { network: Network::new(dtype, channels, shape)?, rng: Rng::with_seed(1) })
    }

    /// Returns host values from `offset - 1` to `offset + 1` that do not depend on the dtype.
    pub fn make_values(&mut self, shape: &[usize], offset: f64) -> Result<Tensor> {
        let values = make_random_values(&mut self.rng, DType::BF16, IxDyn(shape)) + offset;
        to_device(Context::CPU, self.network.dtype().accumulator(), &values)
    }

    pub fn add_parameter(&mut self, shape: &[usize]) -> Result<Tensor> {
        let (name, values) =
            (format!("parameter{}", self.network.get_parameters().len()), self.make_values(shape, 0.0)?);
        self.network.add_parameter(&name, values)
    }

    fn add_statistic(&mut self, values: Tensor) -> Result<Option<Tensor>> {
        self.network.add_statistic(&format!("statistic{}", self.network.get_statistics().len()), values).map(Some)
    }

    /// Declares a running mean, a running variance, a scale, a shift and a batch count, in that order.
    pub fn make_batch_norm(&mut self, channels: usize, momentum: Option<f64>) -> Result<BatchNorm> {
        let (mean, variance) = (self.make_values(&[channels], 0.0)?, self.make_values(&[channels], 2.0)?);
        let norm = Norm {
            mean: self.add_statistic(mean)?,
            variance: self.add_statistic(variance)?,
            epsilon: 1e-3,
            scale: Some(self.add_parameter(&[channels])?),
            shift: Some(self.add_parameter(&[channels])?),
        };
        Ok(BatchNorm { norm, momentum, batch_count: self.add_statistic(Tensor::from_vec(vec![0i64], &[])?)? })
    }

    pub fn add_batch_norm(&mut self, input: Node, activation: Activation) -> Result<Node> {
        let batch_norm = self.make_batch_norm(self.network.get_channel_count(input)?, Some(0.1))?;
        let normalized = self.network.batch_norm(input, batch_norm)?;
        self.network.activation(normalized, activation)
    }

    pub fn add_weight(&mut self, input: Node, kernel: &[usize], channels: usize) -> Result<Tensor> {
        self.add_parameter(&[&[channels], kernel, &[self.network.get_channel_count(input)?]].concat())
    }

    pub fn add_conv(&mut self, input: Node, geometry: &Geometry, channels: usize) -> Result<Node> {
        let weight = self.add_weight(input, &geometry.kernel(), channels)?;
        self.network.conv(input, geometry, weight, None)
    }

    pub fn add_linear(&mut self, input: Node, channels: usize) -> Result<Node> {
        let (weight, bias) = (self.add_weight(input, &[], channels)?, self.add_parameter(&[channels])?);
        self.network.linear(input, weight, Some(bias))
    }

    pub fn add_residual_block(&mut self, input: Node, channels: usize, activation: Activation) -> Result<Node> {
        let (mut x, mut shortcut) = (input, input);
        for activation in [activation, Activation::None] {
            x = self.add_conv(x, &Geometry::submanifold(&[3, 3])?, channels)?;
            x = self.add_batch_norm(x, activation)?;
        }
        if self.network.get_channel_count(input)? != channels {
            shortcut = self.add_conv(input, &Geometry::submanifold(&[1, 1])?, channels)?;
            shortcut = self.add_batch_norm(shortcut, Activation::None)?;
        }
        let sum = self.network.add(x, shortcut)?;
        self.network.activation(sum, activation)
    }
}

/// A residual U-Net of 4 input channels. Its outputs are sparse logits, and the coarsest level as a dense tensor.
pub fn build_unet(dtype: DType, channels: usize, activation: Activation) -> Result<Network> {
    let mut builder = Builder::new(dtype, 4, &SHAPE)?;
    let stem = builder.add_conv(builder.network.input(), &Geometry::submanifold(&[3, 3])?, channels)?;
    let stem = builder.add_batch_norm(stem, activation)?;
    let coarse = builder.add_conv(stem, &Geometry::strided(&[2, 2], &[2, 2], &[0, 0])?, channels)?;
    let coarse = builder.add_batch_norm(coarse, activation)?;
    let coarse = builder.add_residual_block(coarse, channels, activation)?;
    let weight = builder.add_weight(coarse, &[2, 2], channels)?;
    let fine = builder.network.inverse_conv(coarse, weight, None)?;
    let fine = builder.add_batch_norm(fine, activation)?;
    let joined = builder.network.concat(&[fine, stem])?;
    let decoded = builder.add_residual_block(joined, channels, activation)?;
    let logits = builder.add_linear(decoded, 3)?;
    let coarsest = builder.add_conv(coarse, &Geometry::strided(&[3, 3], &[2, 2], &[1, 1])?, channels)?;
    builder.network.output("logits", logits, Form::Sparse)?;
    builder.network.output("coarsest", coarsest, Form::ChannelsFirst).map(|()| builder.network)
}

/// The inputs of one pass, on the host.
#[derive(Clone)]
pub struct Batch {
    pub sites: Vec<Vec<usize>>,
    pub features: ArrayD<f64>,
    /// A host tensor for each other input.
    pub tensors: Vec<Tensor>,
}

impl Batch {
    /// Returns up to `row_count` rows for `network`.
    pub fn new(network: &Network, seed: u64, row_count: usize, allow_duplicates: bool) -> Self {
        let rng = &mut Rng::with_seed(seed);
        // Half of the rows are in a corner, so that they have neighbors.
        let corner: Vec<_> = network.shape().iter().map(|&size| size.min(6)).collect();
        let mut sites = make_random_coords(rng, BATCH_SIZE, &corner, row_count / 2, true);
        sites.extend(make_random_coords(rng, BATCH_SIZE, network.shape(), row_count - row_count / 2, true));
        let mut seen = std::collections::HashSet::new();
        sites.retain(|site| allow_duplicates || seen.insert(site.clone()));
        let features = make_random_values(rng, DType::F16, IxDyn(&[sites.len(), network.channels()]));
        Self { sites, features, tensors: Vec::new() }
    }

    /// Calls `run` with the inputs on the context's device.
    pub fn upload<T>(&self, context: Context, network: &Network, run: impl FnOnce(Inputs) -> Result<T>) -> Result<T> {
        let positions: Vec<_> = self.sites.iter().flatten().map(|&position| position as i32).collect();
        let coords = upload(context, &positions, &[self.sites.len(), 1 + network.shape().len()])?;
        let features = to_device(context, network.dtype().accumulator(), &self.features)?;
        let tensors = copy_all(context, &self.tensors)?;
        let frame = Frame::Voxels { features: features.erased(), coords: coords.view()?, batch: BATCH_SIZE };
        run(Inputs { frame, tensors: &Vec::from_iter(tensors.iter().map(Tensor::erased)), shape: None })
    }
}

pub fn copy_all<'a>(context: Context, tensors: impl IntoIterator<Item = &'a Tensor>) -> Result<Vec<Tensor>> {
    tensors.into_iter().map(|tensor| tensor.erased().copy_to(context)).collect()
}

/// Returns the weights of a linear loss of `outputs`, which are also its gradients.
pub fn make_loss_weights(outputs: &[Output]) -> Vec<ArrayD<f64>> {
    let mut rng = Rng::with_seed(7);
    outputs.iter().map(|output| make_random_values(&mut rng, DType::BF16, IxDyn(output.features.shape()))).collect()
}

/// A trainer with its parameters and statistics.
pub struct Model<'a> {
    pub context: Context<'a>,
    pub trainer: Trainer,
    pub parameters: Vec<Tensor>,
    pub statistics: Vec<Tensor>,
    pub mode: Mode,
    pub seed: u64,
}

impl<'a> Model<'a> {
    /// All parameters, the features and `other_inputs` are differentiable.
    pub fn new(context: Context<'a>, network: &Network, other_inputs: &[Node]) -> Result<Self> {
        let differentiable_inputs = [&[network.input()], other_inputs].concat();
        Self::with_options(context, network, &TrainerOptions { differentiable_inputs, ..Default::default() })
    }

    pub fn with_options(context: Context<'a>, network: &Network, options: &TrainerOptions) -> Result<Self> {
        Ok(Self {
            context,
            trainer: Trainer::new(context.device(), network, options)?,
            parameters: copy_all(context, network.get_parameters().map(|(_, values)| values))?,
            statistics: copy_all(context, network.get_statistics().map(|(_, values)| values))?,
            mode: Mode::Train,
            seed: 0x1234_5678_9abc_def0,
        })
    }

    pub fn reset_statistics(&mut self) -> Result<()> {
        self.statistics = copy_all(self.context, self.trainer.network().get_statistics().map(|(_, values)| values))?;
        Ok(())
    }

    pub fn run_inputs(&mut self, inputs: Inputs, records_tape: bool) -> Result<(Vec<Output>, Option<Tape>)> {
        let parameters = &Vec::from_iter(self.parameters.iter().map(Tensor::erased));
        let statistics = &mut self.statistics.iter_mut().map(Tensor::erased_mut).collect::<Result<Vec<_>>>()?;
        let arguments = ForwardArguments { parameters, statistics, mode: self.mode, records_tape, seed: self.seed };
        self.trainer.forward(self.context, inputs, arguments)
    }

    pub fn run_forward(&mut self, batch: &Batch, records_tape: bool) -> Result<(Vec<Output>, Option<Tape>)> {
        batch.upload(self.context, &self.trainer.network().clone(), |inputs| self.run_inputs(inputs, records_tape))
    }

    /// Returns the gradients of the linear loss of the outputs whose index `is_used` accepts.
    pub fn run_backward(
        &mut self,
        outputs: &[Output],
        tape: &mut Tape,
        is_used: impl Fn(usize) -> bool,
    ) -> Result<Gradients> {
        let weights = outputs.iter().zip(make_loss_weights(outputs));
        let weights = weights.map(|(output, weights)| to_device(self.context, output.features.dtype(), &weights));
        let weights = weights.collect::<Result<Vec<_>>>()?;
        let gradients = weights.iter().enumerate().map(|(index, weights)| is_used(index).then(|| weights.erased()));
        let parameters = &Vec::from_iter(self.parameters.iter().map(Tensor::erased));
        self.trainer.backward(self.context, tape, parameters, &Vec::from_iter(gradients))
    }

    pub fn run_step(&mut self, batch: &Batch) -> Result<(Vec<Output>, Gradients)> {
        let (outputs, tape) = self.run_forward(batch, true)?;
        self.run_backward(&outputs, &mut tape.unwrap(), |_| true).map(|gradients| (outputs, gradients))
    }

    pub fn download_outputs(&self, outputs: &[Output]) -> Result<Vec<Vec<f64>>> {
        outputs.iter().map(|output| to_f64(self.context, &output.features)).collect()
    }

    /// Returns the gradients of the parameters and then of the inputs. One that is absent is empty.
    pub fn download_gradients(&self, gradients: &Gradients) -> Result<Vec<Vec<f64>>> {
        let all = gradients.parameters.iter().chain(&gradients.inputs);
        all.map(|gradient| gradient.as_ref().map_or(Ok(Vec::new()), |gradient| to_f64(self.context, gradient)))
            .collect()
    }

    /// Returns the outputs and then the gradients of one step.
    pub fn download_step(&mut self, batch: &Batch) -> Result<Vec<Vec<f64>>> {
        let (outputs, gradients) = self.run_step(batch)?;
        Ok([self.download_outputs(&outputs)?, self.download_gradients(&gradients)?].concat())
    }
}

/// Asserts that the error of each vector, in the Euclidean norm, is at most `tolerance` times one plus its norm.
#[track_caller]
pub fn assert_vectors_close(actual: &[Vec<f64>], expected: &[Vec<f64>], tolerance: f64) {
    assert_eq!(Vec::from_iter(actual.iter().map(Vec::len)), Vec::from_iter(expected.iter().map(Vec::len)));
    for (index, (actual, expected)) in actual.iter().zip(expected).enumerate() {
        let error = actual.iter().zip(expected).map(|(a, b)| (a - b).powi(2)).sum::<f64>().sqrt();
        let norm = expected.iter().map(|value| value * value).sum::<f64>().sqrt();
        assert!(error <= tolerance * (1.0 + norm), "vector {index} has the error {error} and the norm {norm}");
    }
}
