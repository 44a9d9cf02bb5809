//! Post-training quantization: ranges from sample frames, the choice of layers, and their errors.

mod histogram;
mod report;
mod selection;

use std::{
    collections::{BTreeMap, btree_map::Entry},
    fmt,
};

use histogram::Histogram;
use report::RowSample;
pub use report::{LayerReport, QuantizationReport};

use super::{
    Engine, Inputs,
    executor::ExecutionState,
    inputs::flatten_rows,
    plan::{Capacities, Plan},
};
use crate::{
    base::{DType, Device, Error, Result, require},
    graph::{Fusion, Network, Node, Quantization, Step},
    launch::Context,
    ops::Precision,
    tensor::TensorView,
};

/// Collects the distribution of each layer's input over sample frames, and quantizes a network with it. The result does
/// not depend on the order of the frames.
///
/// ```
/// use sparsevox::{Context, DType, Device, Engine, Geometry, Network, Tensor, TensorView};
/// use sparsevox::net::{Calibration, Form, Frame, Precision};
/// let mut network = Network::new(DType::F32, 32, &[8])?;
/// let weight = Tensor::from_vec(vec![0.5f32; 3 * 32], &[1, 3, 32])?;
/// let convolved = network.conv(network.input(), &Geometry::submanifold(&[3])?, weight, None)?;
/// network.output("features", convolved, Form::Sparse)?;
/// let features = TensorView::new(&[0.3f32; 64], &[2, 32])?.erase();
/// let frame = Frame::Voxels { features, coords: TensorView::new(&[0, 1, 0, 2], &[2, 2])?, batch: 1 };
///
/// let mut calibration = Calibration::new(Device::Cpu, &network)?;
/// calibration.add_frame(Context::CPU, frame)?;
/// let quantized = calibration.quantize_network(Precision::Int8, &[])?;
/// assert!(quantized.get_quantization(convolved).is_some());
/// println!("{}", calibration.measure_errors(Context::CPU, &quantized, frame)?);
/// let engine = Engine::new(Device::Cpu, &quantized)?;
/// # Ok::<(), sparsevox::Error>(())
/// ```
pub struct Calibration {
    /// The network without quantization.
    engine: Engine,
    /// By the node of each candidate layer's input.
    histograms: BTreeMap<usize, Histogram>,
    frame_count: usize,
    row_count: usize,
}

impl Engine {
    /// Runs `inputs` without a plan, and calls `observe` after each step.
    fn run_observed(
        &self,
        context: Context,
        inputs: Inputs,
        mut observe: impl FnMut(&Step, &ExecutionState) -> Result<()>,
    ) -> Result<()> {
        self.check_blocking_call(context, &inputs)?;
        let mut run_steps = || {
            if let Some(stream) = &self.upload_stream {
                // The steps would otherwise compile their kernels one at a time.
                let capacities = Capacities::measure_frame(context, &self.program, inputs)?;
                Plan::load_kernels(stream, &self.program, &capacities.with_headroom(&self.program, 1.0, None))?;
            }
            self.program.execute_observed(&context, &mut self.program.create_state(context, inputs)?, &mut observe)
        };
        // The kernels do not track the weights, so they must complete before the engine can be dropped.
        run_steps().and(context.synchronize())
    }

    /// Returns a sample of the output of each convolution that can be quantized, by the node of its layer.
    fn sample_layer_outputs(&self, context: Context, inputs: Inputs) -> Result<BTreeMap<usize, RowSample>> {
        let (program, mut samples) = (&self.program, BTreeMap::new());
        self.run_observed(context, inputs, |step, state| {
            if program.count_taps(step).is_some() && program.node_types[step.output].dtype != DType::F64 {
                let sample = RowSample::new(context, state.get_value(step.output), program.formats[step.output])?;
                samples.insert(step.layer_node, sample);
            }
            Ok(())
        })?;
        Ok(samples)
    }
}

fn make_histogram(context: Context, matrix: TensorView) -> Result<Histogram> {
    match context {
        Context::Cpu(_) => Histogram::from_matrix(matrix),
        Context::Gpu(_) => Histogram::from_matrix(matrix.to_host(context)?.erased()),
    }
}

impl Calibration {
    /// Copies the weights of `network` to `device`. Any quantization that it already has is ignored.
    pub fn new(device: Device, network: &Network) -> Result<Self> {
        let mut network = network.clone();
        network.graph.quantization.clear();
        let engine = Engine::with_fusion(device, &network, Fusion::SeparateConvolutions)?;
        Ok(Self { engine, histograms: BTreeMap::new(), frame_count: 0, row_count: 0 })
    }

    /// Runs a frame without quantization, and adds its values. It synchronizes with a GPU.
    ///
    /// A value that is not finite, in the frame or in the input of a layer that may be quantized, is an error. After an
    /// error the calibration is unchanged.
    pub fn add_frame<'a>(&mut self, context: Context, inputs: impl Into<Inputs<'a>>) -> Result<()> {
        let (inputs, program) = (inputs.into(), &self.engine.program);
        let make_error = |location: String| {
            let name = format!("calibration frame {}", self.frame_count);
            Error::argument(name, "finite values", format!("an infinity or a NaN in {location}"))
        };
        self.engine.check_blocking_call(context, &inputs)?;
        // The voxelizer drops points whose position is not finite, so only its result is checked.
        let features = (!inputs.frame.is_points()).then(|| inputs.frame.rows());
        for tensor in features.iter().chain(inputs.tensors).filter(|tensor| DType::FLOATS.contains(&tensor.dtype())) {
            if !make_histogram(context, flatten_rows(context, *tensor)?.view())?.is_finite() {
                return Err(make_error("its inputs".into()));
            }
        }

        let (mut histograms, mut row_count) = (BTreeMap::new(), 0);
        self.engine.run_observed(context, inputs, |step, state| {
            row_count = state.row_counts[0];
            let is_candidate = program.is_quantization_candidate(step);
            for node in
                step.inputs.iter().copied().filter(|&node| is_candidate || node == 0 && inputs.frame.is_points())
            {
                if let Entry::Vacant(entry) = histograms.entry(node)
                    && !entry.insert(make_histogram(context, state.get_value(node))?).is_finite()
                {
                    return Err(make_error(format!("node {node}")));
                }
            }
            Ok(())
        })?;
        histograms.iter().for_each(|(&node, histogram)| self.histograms.entry(node).or_default().add_counts(histogram));
        (self.frame_count, self.row_count) = (self.frame_count + 1, self.row_count + row_count);
        Ok(())
    }

    /// Returns the network with `precision` in each layer that is faster in 8 bits, except for the convolutions and
    /// linear layers that produce `float_layers`, and those whose input was always zero.
    ///
    /// It is an error if no frame had a site.
    pub fn quantize_network(&self, precision: Precision, float_layers: &[Node]) -> Result<Network> {
        let (program, frame_count) = (&self.engine.program, self.frame_count);
        require!(
            self.row_count > 0,
            "calibration",
            "at least one frame with a site",
            "{frame_count} frames without any"
        );
        let mut network = program.network.clone();
        for node in float_layers {
            let is_layer =
                program.steps.iter().any(|step| step.layer_node == node.0 && program.count_taps(step).is_some());
            require!(
                is_layer,
                "float_layers",
                "nodes of convolutions or linear layers that an output uses",
                "node {}",
                node.0
            );
        }
        let is_selected =
            |step: &&Step| program.is_quantization_candidate(step) && !float_layers.contains(&Node(step.layer_node));
        let select_range = |step: &Step| Some(self.histograms.get(&step.inputs[0])?.select_format(precision)?.range);
        let mut layers: Vec<_> =
            program.steps.iter().filter(is_selected).filter_map(|step| Some((step, select_range(step)?))).collect();
        program.remove_unprofitable_layers(&mut layers);
        program.unify_ranges(&mut layers);
        for (step, input_range) in layers {
            network.set_quantization(
                Node(step.layer_node),
                Quantization { precision, input_range, weight_ranges: None },
            )?;
        }
        Ok(network)
    }

    /// Runs a frame with and without quantization, and compares a sample of each convolution's output. `quantized` must
    /// be the network of this calibration, with any quantization.
    pub fn measure_errors<'a>(
        &self,
        context: Context,
        quantized: &Network,
        inputs: impl Into<Inputs<'a>>,
    ) -> Result<QuantizationReport> {
        let (inputs, program) = (inputs.into(), &self.engine.program);
        let is_same = quantized.node_types == program.network.node_types;
        require!(is_same, "quantized", "the layers of the calibrated network", "other layers");
        let references = self.engine.sample_layer_outputs(context, inputs)?;
        let engine = Engine::with_fusion(self.engine.device(), quantized, Fusion::SeparateConvolutions)?;
        let samples = engine.sample_layer_outputs(context, inputs)?;
        let describe_layer = |step: &Step| {
            let (node, tap_count) = (step.layer_node, program.count_taps(step)?);
            Some(LayerReport {
                node: Node(node),
                channels: [step.inputs[0], step.output].map(|node| program.node_types[node].channels),
                tap_count,
                dtype: program.node_types[step.output].dtype,
                quantization: quantized.get_quantization(Node(node)).cloned(),
                relative_error: samples
                    .get(&node)
                    .zip(references.get(&node))
                    .and_then(|(sample, reference)| sample.compute_relative_error(reference)),
            })
        };
        Ok(QuantizationReport { layers: program.steps.iter().filter_map(describe_layer).collect() })
    }
}

impl fmt::Debug for Calibration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "calibration with {} frames on {}", self.frame_count, self.engine.device())
    }
}
