//! Converts each layer to a step. Batch norms, residuals and activations become the epilogue of their producer.

use super::{MapKey, Op, Step, TrainingSettings, cast, dense::DenseConv, liveness::count_layer_uses};
use crate::{
    base::{DType, Result, require},
    graph::{Layer, Network, NodeKind, NodeType, activation_layer},
    map::Geometry,
    ops::{Activation, BinaryOp, ChannelGroups, Term},
};

/// A step whose constants are on the host, with its `affine` vectors in f64.
pub(super) type PendingStep = Step<Vec<f64>>;

/// A part of an epilogue, in the order in which they are applied.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum EpiloguePart {
    Affine,
    Residual,
    Activation,
}

pub(super) struct Lowering<'a> {
    pub network: &'a Network,
    pub training: Option<TrainingSettings>,
    pub node_types: Vec<NodeType>,
    /// The number of uses of each node by live layers and by outputs.
    pub use_counts: Vec<usize>,
    pub constant_level: usize,
    pub map_keys: Vec<MapKey>,
    /// Indexed by [`Op::Conv2d`].
    pub dense_convs: Vec<DenseConv>,
    pub steps: Vec<PendingStep>,
}

pub(super) fn make_identity_affine(channels: usize) -> [Vec<f64>; 2] {
    [1.0, 0.0].map(|value| vec![value; channels])
}

impl<'a> Lowering<'a> {
    pub fn lower_network(
        network: &'a Network,
        training: Option<TrainingSettings>,
        constant_level: usize,
    ) -> Result<Self> {
        let updates_statistics = training.is_some_and(|settings| settings.is_train_mode);
        let (node_types, use_counts) = (network.node_types.clone(), count_layer_uses(network, updates_statistics));
        let (map_keys, dense_convs, steps) = Default::default();
        let mut lowering =
            Self { network, training, node_types, use_counts, constant_level, map_keys, dense_convs, steps };
        for (layer, output) in network.graph.layers.iter().zip(1..) {
            if lowering.use_counts[output] > 0 && !matches!(layer, Layer::Input(_)) {
                let step = match lowering.lower_training_layer(layer, output)? {
                    Some(step) => step,
                    None => lowering.lower_layer(layer, output)?,
                };
                lowering.steps.push(Step { output, ..step });
            }
        }
        Ok(lowering)
    }

    /// Adds a node that the network lacks, and returns its index.
    pub fn add_node(&mut self, node_type: NodeType) -> usize {
        self.node_types.push(node_type);
        self.use_counts.push(1);
        self.node_types.len() - 1
    }

    pub fn find_producer(&self, node: usize) -> Option<&PendingStep> {
        self.find_producer_index(node).map(|index| &self.steps[index])
    }

    /// Returns the index of the step that produces `node`.
    pub fn find_producer_index(&self, node: usize) -> Option<usize> {
        self.steps.iter().rposition(|step| step.output == node)
    }

    /// Whether `node` has one row that is broadcast.
    pub fn is_constant(&self, node: usize) -> bool {
        self.node_types[node].level == self.constant_level
    }

    pub fn intern_map_key(&mut self, input: usize, output: usize, geometry: Geometry) -> usize {
        let [input_level, output_level] = [input, output].map(|node| self.node_types[node].level);
        let key = MapKey { input_level, output_level, geometry };
        self.map_keys.iter().position(|&existing| existing == key).unwrap_or_else(|| {
            self.map_keys.push(key);
            self.map_keys.len() - 1
        })
    }

    fn read_vector(&self, key: &Option<String>, default_value: f64, channels: usize) -> Result<Vec<f64>> {
        let Some(key) = key else { return Ok(vec![default_value; channels]) };
        cast(self.network.tensors.get(key)?, DType::F64)?.view()?.to_vec()
    }

    /// Returns the epilogue that adds `bias` to the node `output`.
    pub fn read_bias(&self, bias: &Option<String>, output: usize) -> Result<Option<[Vec<f64>; 2]>> {
        let channels = self.node_types[output].channels;
        Ok(bias.is_some().then_some([vec![1.0; channels], self.read_vector(bias, 0.0, channels)?]))
    }

    /// Removes and returns the step that produces `node`, if `node` has one use and the step's epilogue can end with
    /// `part`.
    pub fn take_fusable_producer(&mut self, node: usize, part: EpiloguePart) -> Option<PendingStep> {
        let index = self.find_producer_index(node).filter(|_| self.use_counts[node] == 1)?;
        let Step { op, residual, activation, .. } = &self.steps[index];
        let has_epilogue = match op {
            Op::Conv(..) | Op::Conv2d(_) => true,
            Op::NormalizeChannels(..) => part != EpiloguePart::Residual,
            Op::Training(op) => self.has_training_epilogue(op, part),
            _ => false,
        };
        let is_last = *activation == Activation::None && (residual.is_none() || part == EpiloguePart::Activation);
        (has_epilogue && is_last).then(|| self.steps.remove(index))
    }

    fn lower_conv(
        &mut self,
        [input, output]: [usize; 2],
        geometry: Geometry,
        weight: &str,
        bias: &Option<String>,
    ) -> Result<PendingStep> {
        self.lower_weighted_layer([input, output], weight, bias, |lowering, weight| {
            let shape = [weight.shape()[0], geometry.taps(), weight.shape()[weight.shape().len() - 1]];
            Ok(Op::Conv(lowering.intern_map_key(input, output, geometry), weight.reshape(&shape)?))
        })
    }

    /// `vectors` are the keys of the mean, the variance, the scale and the shift.
    fn lower_norm(&mut self, input: usize, vectors: [&Option<String>; 4], epsilon: f64) -> Result<PendingStep> {
        let ([mean, variance, scale, shift], channels) = (vectors, self.node_types[input].channels);
        let epsilon = if variance.is_some() { epsilon } else { 0.0 };
        let mut producer = self.take_fusable_producer(input, EpiloguePart::Affine);
        let affine = producer.as_mut().and_then(|step| step.affine.take());
        let [mut folded_scale, mut folded_shift] = affine.unwrap_or_else(|| make_identity_affine(channels));
        let mean = self.read_vector(mean, 0.0, channels)?;
        let variance = self.read_vector(variance, 1.0, channels)?;
        let scale = self.read_vector(scale, 1.0, channels)?;
        let shift = self.read_vector(shift, 0.0, channels)?;
        for channel in 0..channels {
            let factor = scale[channel] / (variance[channel] + epsilon).sqrt();
            folded_scale[channel] *= factor;
            folded_shift[channel] = (folded_shift[channel] - mean[channel]) * factor + shift[channel];
        }
        match producer {
            Some(step) => Ok(Step { affine: Some([folded_scale, folded_shift]), ..step }),
            None => self.lower_affine(input, [folded_scale, folded_shift]),
        }
    }

    fn lower_sum(&mut self, [a, b]: [usize; 2], output: usize) -> PendingStep {
        for (term, residual) in [(b, a), (a, b)] {
            let is_full = |node: usize| self.node_types[node].channels == self.node_types[output].channels;
            if self.node_types[term] == self.node_types[output]
                && is_full(residual)
                && !self.is_constant(residual)
                && let Some(step) = self.take_fusable_producer(term, EpiloguePart::Residual)
            {
                return Step { residual: Some(residual), ..step };
            }
        }
        self.lower_term(&[a, b], output, |terms| Term::Binary(BinaryOp::Add, terms[0], terms[1]))
    }

    /// Removes the casts that autocast puts around a normalization, which accumulates in f32 anyway.
    fn lower_cast(&mut self, input: usize, output: usize) -> PendingStep {
        if let Some(Step { op: Op::NormalizeChannels(..), inputs, .. }) = self.find_producer(input)
            && let Some(&Layer::Cast { input: source, dtype }) =
                inputs[0].checked_sub(1).and_then(|index| self.network.graph.layers.get(index))
            && self.node_types[source.0] == self.node_types[output]
            && dtype == self.node_types[output].dtype.accumulator()
            && let Some(mut step) = self.take_fusable_producer(input, EpiloguePart::Affine)
        {
            step.inputs[0] = source.0;
            return step;
        }
        self.lower_term(&[input], output, |terms| Term::Cast(terms[0]))
    }

    fn lower_layer(&mut self, layer: &Layer, output: usize) -> Result<PendingStep> {
        let (network, inputs): (_, Vec<_>) = (self.network, layer.inputs().iter().map(|node| node.0).collect());
        let input = inputs.first().copied().unwrap_or(0);
        let NodeType { level, channels, dtype } = self.node_types[output];
        let op = match layer {
            Layer::Input(_) => unreachable!("an input has no step"),
            Layer::Conv { geometry, weight, bias, .. } | Layer::ConvOnto { geometry, weight, bias, .. } => {
                return self.lower_conv([input, output], *geometry, weight, bias);
            }
            Layer::InverseConv { weight, bias, .. } => {
                let geometry = network.find_producing_layer(self.node_types[input].level)?.1.inverse();
                return self.lower_conv([input, output], geometry, weight, bias);
            }
            Layer::Linear { weight, bias, .. } if network.site_sets[level].get_kind() == NodeKind::Site => {
                let geometry = Geometry::submanifold(&vec![1; network.site_sets[level].shape.len()])?;
                return self.lower_conv([input, output], geometry, weight, bias);
            }
            Layer::Linear { weight, bias, .. } => return self.lower_conv2d([input, output], None, 1, weight, bias),
            Layer::Conv2d { window, groups, weight, bias, .. } => {
                return self.lower_conv2d([input, output], Some(*window), *groups, weight, bias);
            }
            Layer::Norm { mean, variance, epsilon, scale, shift, .. } => {
                return self.lower_norm(input, [mean, variance, scale, shift], *epsilon);
            }
            Layer::BatchNorm { mean, variance, epsilon, scale, shift, .. } => {
                require!(mean.is_some(), "network", "batch norms with running statistics", "none in node {output}");
                return self.lower_norm(input, [mean, variance, scale, shift], *epsilon);
            }
            activation_layer!(_input) => {
                let activation = layer.activation();
                return Ok(match self.take_fusable_producer(input, EpiloguePart::Activation) {
                    Some(step) => Step { activation, ..step },
                    None => self.lower_term(&inputs, output, |terms| Term::Activation(activation, terms[0])),
                });
            }
            Layer::Add { .. } | Layer::Binary { function: BinaryOp::Add, .. } => {
                return Ok(self.lower_sum([input, inputs[1]], output));
            }
            Layer::Multiply { .. } => {
                return Ok(
                    self.lower_term(&inputs, output, |terms| Term::Binary(BinaryOp::Multiply, terms[0], terms[1]))
                );
            }
            &Layer::Binary { function, .. } => {
                return Ok(self.lower_term(&inputs, output, |terms| Term::Binary(function, terms[0], terms[1])));
            }
            &Layer::Unary { function, .. } => {
                return Ok(self.lower_term(&inputs, output, |terms| Term::Unary(function, terms[0])));
            }
            Layer::Select { .. } => {
                return Ok(self.lower_term(&inputs, output, |terms| Term::Select([terms[0], terms[1], terms[2]])));
            }
            &Layer::Scalar { value, .. } => return Ok(self.lower_term(&[], output, |_| Term::Scalar(value))),
            Layer::Cast { .. } => return Ok(self.lower_cast(input, output)),
            &Layer::Above { threshold, .. } => return Ok(self.lower_threshold(input, threshold)),
            Layer::SelectChannels { indices, .. } => return self.lower_channel_selection(input, indices),

            &Layer::Pool { geometry, reduce, .. } => Op::Pool(self.intern_map_key(input, output, geometry), reduce),
            &Layer::FirstMaxPool { geometry, .. } => Op::FirstMaxPool(self.intern_map_key(input, output, geometry)),
            Layer::Dropout { .. } | Layer::Detach { .. } => Op::Slice(0),
            Layer::Prune { .. } => Op::Prune,
            &Layer::Merge { reduce, .. } => Op::Merge(reduce),
            Layer::Resample { .. } => Op::Resample,
            Layer::Constant { values, .. } => {
                let values = cast(network.tensors.get(values)?, dtype)?;
                let shape = [values.layout().len() / channels, channels];
                Op::Constant(values.reshape(&shape)?)
            }
            Layer::Concat { .. } => Op::Concat,
            &Layer::Slice { start, .. } => Op::Slice(start),
            &Layer::ReduceChannels { reduce, size, stride, .. } => {
                Op::ReduceChannels(ChannelGroups { size, stride }, reduce)
            }
            &Layer::NormalizeChannels { norm, size, stride, epsilon, .. } => {
                Op::NormalizeChannels(ChannelGroups { size, stride }, norm, epsilon)
            }
            Layer::Coordinates { .. } => Op::Coordinates,
            Layer::RowIndices { .. } => Op::RowIndices,
            &Layer::PoolSamples { reduce, .. } => Op::PoolSamples(reduce),
            Layer::BroadcastSamples { .. } => Op::BroadcastSamples,
            Layer::GatherRows { .. } => Op::GatherRows,
            &Layer::ScatterRows { reduce, .. } => Op::ScatterRows(reduce),
            Layer::StackRows { .. } => Op::StackRows,
            Layer::AssignCoordinates { .. } => Op::AssignCoordinates,
            &Layer::ToDense { folded_axis, .. } => Op::ToDense(folded_axis),
            &Layer::Pool2d { settings, .. } => Op::Pool2d(settings),
            &Layer::Pad2d { settings, .. } => Op::Pad2d(settings),
            &Layer::Resize2d { settings, .. } => Op::Resize2d(settings),
            Layer::DecodeBoxes { decoder, .. } => Op::DecodeBoxes(decoder.clone()),
        };
        Ok(Step::new(op, inputs, output))
    }
}
