//! Lowers the layers that have weights for training, in which a weight is a node and nothing is folded on the host.

use super::{
    Lowering, Op, Program, Step, cast,
    lowering::{EpiloguePart, PendingStep},
};
use crate::{
    base::{DType, Result},
    graph::{Layer, NodeKind, NodeType, activation_layer},
    map::Geometry,
    ops::{BinaryOp, Term, UnaryOp, Window2d},
    tensor::Tensor,
};

/// Selects one of the programs of a trainer.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct TrainingSettings {
    /// Whether batch norms use the statistics of the batch, and dropout applies.
    pub is_train_mode: bool,
    /// Whether a backward pass may follow, which needs the input of each norm and activation.
    pub has_backward: bool,
}

/// A value that the caller supplies for each pass.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Source {
    Parameter(usize),
    Statistic(usize),
    Seed,
}

/// The nodes of a norm's vectors, each one row in the accumulator dtype.
#[derive(Clone, Copy, Default)]
pub(crate) struct NormNodes {
    /// A running mean and variance that are only read.
    pub moments: Option<[usize; 2]>,
    pub epsilon: f64,
    pub scale: Option<usize>,
    pub shift: Option<usize>,
}

#[derive(Clone, Copy)]
pub(crate) enum ConvKind {
    /// An index into `Program::map_keys`.
    Sparse(usize),
    Dense(Window2d),
}

/// A convolution or a linear layer. Each tensor is a node of one row.
#[derive(Clone, Copy)]
pub(crate) struct ConvOp {
    pub kind: ConvKind,
    pub group_count: usize,
    pub weight: usize,
    pub bias: Option<usize>,
    /// A norm in the epilogue. Like an activation, it is fused only in a program without a backward pass.
    pub norm: Option<NormNodes>,
}

/// A norm over the rows, by the statistics of the batch unless `norm` has moments.
#[derive(Clone, Copy)]
pub(crate) struct BatchNormOp {
    pub norm: NormNodes,
    /// The node that receives the statistics. These nodes are in the order of their layers.
    pub statistics: usize,
    /// The indices among the network's statistics of the running mean and variance that it updates.
    pub running_moments: Option<[usize; 2]>,
    /// The index among the network's statistics.
    pub batch_count: Option<usize>,
    pub momentum: Option<f64>,
}

/// The ops that only a trainer runs. The inputs of their steps end with the nodes that they name.
///
/// In a trainer's program, the scale and the shift of [`Op::NormalizeChannels`] are its second and third inputs.
#[derive(Clone, Copy)]
pub(crate) enum TrainingOp {
    /// All elements of the source as one row, in the node's dtype. The value is present before the first step.
    Load(Source),
    /// The elements of the input's one row, as the rows of each sample of a dense node.
    Repeat,
    Conv(ConvOp),
    BatchNorm(BatchNormOp),
    /// The probability. The second input is the seed.
    Dropout(f64),
    Detach,
}

impl NormNodes {
    fn list_nodes(self) -> impl Iterator<Item = usize> {
        self.moments.into_iter().flatten().chain(self.scale).chain(self.shift)
    }
}

impl Op {
    /// Whether it updates running statistics, and so must run even if its result is unused.
    pub(super) fn updates_statistics(&self) -> bool {
        matches!(self, Self::Training(TrainingOp::BatchNorm(BatchNormOp { running_moments: Some(_), .. })))
    }
}

impl Program {
    /// The steps that compute the statistics of a batch.
    pub fn iter_batch_norms(&self) -> impl Iterator<Item = (&Step, &BatchNormOp)> {
        self.steps.iter().filter_map(|step| match &step.op {
            Op::Training(TrainingOp::BatchNorm(op)) if op.norm.moments.is_none() => Some((step, op)),
            _ => None,
        })
    }
}

impl Lowering<'_> {
    /// Whether `op` can apply `part` to its result.
    pub(super) fn has_training_epilogue(&self, op: &TrainingOp, part: EpiloguePart) -> bool {
        let has_backward = self.training.is_some_and(|settings| settings.has_backward);
        match (op, part) {
            (TrainingOp::Conv(_), EpiloguePart::Residual) => true,
            (TrainingOp::Conv(conv), EpiloguePart::Affine) => !has_backward && conv.norm.is_none(),
            (TrainingOp::Conv(_), EpiloguePart::Activation) => !has_backward,
            (TrainingOp::BatchNorm(_), part) => part != EpiloguePart::Affine,
            _ => false,
        }
    }

    /// Appends `step` as the producer of a new node of one row, and returns that node.
    fn push_row_step(&mut self, step: PendingStep, channels: usize, dtype: DType) -> usize {
        let output = self.add_node(NodeType { level: self.constant_level, channels, dtype });
        self.steps.push(Step { output, ..step });
        output
    }

    fn load_source(&mut self, source: Source, element_count: usize, dtype: DType) -> usize {
        let is_same = |step: &&PendingStep| {
            matches!(step.op, Op::Training(TrainingOp::Load(other)) if other == source)
                && self.node_types[step.output].dtype == dtype
        };
        match self.steps.iter().find(is_same) {
            Some(step) => step.output,
            None => {
                let step = Step::new(Op::Training(TrainingOp::Load(source)), Vec::new(), 0);
                self.push_row_step(step, element_count, dtype)
            }
        }
    }

    fn find_statistic(&self, key: &Option<String>) -> Option<usize> {
        self.network.graph.statistics.iter().position(|name| Some(name) == key.as_ref())
    }

    /// Returns a node that has all elements of the tensor `key` as one row of `dtype`.
    fn load_tensor(&mut self, key: &str, dtype: DType) -> Result<usize> {
        let (graph, tensor) = (&self.network.graph, self.network.tensors.get(key)?);
        let (find_index, element_count) =
            (|names: &[String]| names.iter().position(|name| name == key), tensor.layout().len());
        let source = find_index(&graph.parameters).map(Source::Parameter);
        if let Some(source) = source.or_else(|| find_index(&graph.statistics).map(Source::Statistic)) {
            return Ok(self.load_source(source, element_count, dtype));
        }
        let step = Step::new(Op::Constant(cast(tensor, dtype)?.reshape(&[1, element_count])?), Vec::new(), 0);
        Ok(self.push_row_step(step, element_count, dtype))
    }

    /// Returns the node of a vector with a value for each channel of `node`, if there is a `key`.
    fn load_vector(&mut self, key: &Option<String>, node: usize) -> Result<Option<usize>> {
        key.as_ref().map(|key| self.load_tensor(key, self.node_types[node].dtype.accumulator())).transpose()
    }

    /// Returns the node of `key`, or of a vector that is filled with `default_value`.
    fn load_vector_or(&mut self, key: &Option<String>, node: usize, default_value: f64) -> Result<usize> {
        if let Some(vector) = self.load_vector(key, node)? {
            return Ok(vector);
        }
        let (channels, dtype) = (self.node_types[node].channels, self.node_types[node].dtype.accumulator());
        let values = Tensor::from_vec(vec![default_value; channels], &[1, channels])?;
        Ok(self.push_row_step(Step::new(Op::Constant(cast(&values, dtype)?), Vec::new(), 0), channels, dtype))
    }

    /// `keys` are those of the mean, the variance, the scale and the shift. The moments are loaded if both are present.
    fn load_norm(&mut self, input: usize, keys: [&Option<String>; 4], epsilon: f64) -> Result<NormNodes> {
        let [mean, variance, scale, shift] = keys.map(|key| self.load_vector(key, input));
        Ok(NormNodes { moments: mean?.zip(variance?).map(Into::into), epsilon, scale: scale?, shift: shift? })
    }

    fn lower_trainable_conv(
        &mut self,
        input: usize,
        (kind, group_count): (ConvKind, usize),
        weight: &str,
        bias: &Option<String>,
    ) -> Result<PendingStep> {
        let (weight, bias) = (self.load_tensor(weight, self.node_types[input].dtype)?, self.load_vector(bias, input)?);
        let op = TrainingOp::Conv(ConvOp { kind, group_count, weight, bias, norm: None });
        Ok(Step::new(Op::Training(op), [input, weight].into_iter().chain(bias).collect(), 0))
    }

    /// Returns the op of a batch norm that updates nothing.
    fn make_batch_norm(&mut self, input: usize, norm: NormNodes) -> BatchNormOp {
        let NodeType { channels, dtype, .. } = self.node_types[input];
        let statistics = self.add_node(NodeType { level: self.constant_level, channels, dtype: dtype.accumulator() });
        BatchNormOp { norm, statistics, running_moments: None, batch_count: None, momentum: None }
    }

    /// Lowers a norm that does not compute statistics. `keys` are as in [`Self::load_norm`].
    fn lower_fixed_norm(&mut self, input: usize, keys: [&Option<String>; 4], epsilon: f64) -> Result<PendingStep> {
        let [mean, variance, scale, shift] = keys;
        let producer = self.find_producer(input).map(|step| (&step.op, step.inputs.len()));
        if matches!(producer, Some((Op::NormalizeChannels(..), 1)))
            && mean.is_none()
            && variance.is_none()
            && let Some(mut step) = self.take_fusable_producer(input, EpiloguePart::Affine)
        {
            step.inputs.extend([self.load_vector_or(scale, input, 1.0)?, self.load_vector_or(shift, input, 0.0)?]);
            return Ok(step);
        }
        if mean.is_none() || variance.is_none() || self.is_constant(input) {
            return self.lower_norm_as_expression(input, keys, epsilon);
        }
        let norm = self.load_norm(input, keys, epsilon)?;
        if let Some(&Step { op: Op::Training(TrainingOp::Conv(conv)), .. }) = self.find_producer(input)
            && let Some(mut step) = self.take_fusable_producer(input, EpiloguePart::Affine)
        {
            step.inputs.extend(norm.list_nodes());
            return Ok(Step { op: Op::Training(TrainingOp::Conv(ConvOp { norm: Some(norm), ..conv })), ..step });
        }
        Ok(make_batch_norm_step(input, self.make_batch_norm(input, norm)))
    }

    /// Appends the elementwise step of a new node of `node_type`, and returns that node.
    fn push_term(&mut self, inputs: &[usize], node_type: NodeType, make_term: impl FnOnce(&[usize]) -> Term) -> usize {
        let output = self.add_node(node_type);
        let step = self.lower_term(inputs, output, make_term);
        self.steps.push(Step { output, ..step });
        output
    }

    fn push_binary(&mut self, function: BinaryOp, a: usize, b: usize) -> usize {
        self.push_term(&[a, b], self.node_types[a], |terms| Term::Binary(function, terms[0], terms[1]))
    }

    fn lower_norm_as_expression(
        &mut self,
        input: usize,
        keys: [&Option<String>; 4],
        epsilon: f64,
    ) -> Result<PendingStep> {
        let input_type = self.node_types[input];
        let [mean, variance, scale, shift] = keys.map(|key| self.load_vector(key, input));
        let inverse_deviation = variance?.map(|variance| {
            let vector_type = self.node_types[variance];
            let epsilon = self.push_term(&[], NodeType { channels: 1, ..vector_type }, |_| Term::Scalar(epsilon));
            let sum = self.push_binary(BinaryOp::Add, variance, epsilon);
            self.push_term(&[sum], vector_type, |terms| Term::Unary(UnaryOp::Rsqrt, terms[0]))
        });
        let accumulator_type = NodeType { dtype: input_type.dtype.accumulator(), ..input_type };
        let mut result = self.push_term(&[input], accumulator_type, |terms| Term::Cast(terms[0]));
        use BinaryOp::{Add, Multiply, Subtract};
        for (function, vector) in [(Subtract, mean?), (Multiply, inverse_deviation), (Multiply, scale?), (Add, shift?)]
        {
            result = vector.map_or(result, |vector| self.push_binary(function, result, vector));
        }
        Ok(self.lower_term(&[result], input, |terms| Term::Cast(terms[0])))
    }

    /// Returns the step of `layer` in a trainer's program, or `None` if it is lowered as for inference.
    pub(super) fn lower_training_layer(&mut self, layer: &Layer, output: usize) -> Result<Option<PendingStep>> {
        let Some(TrainingSettings { is_train_mode, .. }) = self.training else { return Ok(None) };
        let (network, input) = (self.network, layer.inputs().first().map_or(0, |node| node.0));
        let NodeType { level, dtype, .. } = self.node_types[output];
        let site_set = &network.site_sets[level];
        let mut make_sparse_kind = |geometry| ConvKind::Sparse(self.intern_map_key(input, output, geometry));
        Ok(Some(match layer {
            Layer::Conv { geometry, groups, weight, bias, .. }
            | Layer::ConvOnto { geometry, groups, weight, bias, .. } => {
                let kind = make_sparse_kind(*geometry);
                self.lower_trainable_conv(input, (kind, *groups), weight, bias)?
            }
            Layer::InverseConv { groups, weight, bias, .. } => {
                let kind = make_sparse_kind(network.find_producing_layer(network.node_types[input].level)?.1.inverse());
                self.lower_trainable_conv(input, (kind, *groups), weight, bias)?
            }
            Layer::Linear { weight, bias, .. } => {
                let kind = match site_set.get_kind() {
                    NodeKind::Site => make_sparse_kind(Geometry::submanifold(&vec![1; site_set.shape.len()])?),
                    _ => ConvKind::Dense(Window2d::new([1, 1])),
                };
                self.lower_trainable_conv(input, (kind, 1), weight, bias)?
            }
            Layer::Conv2d { window, groups, weight, bias, .. } => {
                self.lower_trainable_conv(input, (ConvKind::Dense(*window), *groups), weight, bias)?
            }
            Layer::BatchNorm { mean, variance, epsilon, scale, shift, momentum, batch_count, .. }
                if is_train_mode || mean.is_none() =>
            {
                let norm = self.load_norm(input, [&None, &None, scale, shift], *epsilon)?;
                let op = BatchNormOp {
                    running_moments: self.find_statistic(mean).zip(self.find_statistic(variance)).map(Into::into),
                    batch_count: self.find_statistic(batch_count),
                    momentum: *momentum,
                    ..self.make_batch_norm(input, norm)
                };
                make_batch_norm_step(input, op)
            }
            Layer::Norm { mean, variance, epsilon, scale, shift, .. }
            | Layer::BatchNorm { mean, variance, epsilon, scale, shift, .. } => {
                self.lower_fixed_norm(input, [mean, variance, scale, shift], *epsilon)?
            }
            &Layer::Dropout { probability, .. } if is_train_mode && probability > 0.0 => {
                let seed = self.load_source(Source::Seed, 1, DType::I64);
                Step::new(Op::Training(TrainingOp::Dropout(probability)), vec![input, seed], 0)
            }
            Layer::Detach { .. } => Step::new(Op::Training(TrainingOp::Detach), vec![input], 0),
            Layer::Constant { values, .. } if network.is_declared(values) => {
                let op = if self.is_constant(output) { Op::Slice(0) } else { Op::Training(TrainingOp::Repeat) };
                Step::new(op, vec![self.load_tensor(values, dtype)?], 0)
            }

            activation_layer!(_input) => return Ok(None),
            Layer::Dropout { .. }
            | Layer::Constant { .. }
            | Layer::Pool { .. }
            | Layer::FirstMaxPool { .. }
            | Layer::Add { .. }
            | Layer::Concat { .. }
            | Layer::Multiply { .. }
            | Layer::Slice { .. }
            | Layer::Above { .. }
            | Layer::Prune { .. }
            | Layer::Merge { .. }
            | Layer::Resample { .. }
            | Layer::Input(_)
            | Layer::Scalar { .. }
            | Layer::Cast { .. }
            | Layer::Unary { .. }
            | Layer::Binary { .. }
            | Layer::Select { .. }
            | Layer::SelectChannels { .. }
            | Layer::ReduceChannels { .. }
            | Layer::NormalizeChannels { .. }
            | Layer::Coordinates { .. }
            | Layer::RowIndices { .. }
            | Layer::PoolSamples { .. }
            | Layer::BroadcastSamples { .. }
            | Layer::GatherRows { .. }
            | Layer::ScatterRows { .. }
            | Layer::StackRows { .. }
            | Layer::AssignCoordinates { .. }
            | Layer::ToDense { .. }
            | Layer::Pool2d { .. }
            | Layer::Pad2d { .. }
            | Layer::Resize2d { .. }
            | Layer::DecodeBoxes { .. } => return Ok(None),
        }))
    }
}

fn make_batch_norm_step(input: usize, op: BatchNormOp) -> PendingStep {
    Step::new(Op::Training(TrainingOp::BatchNorm(op)), [input].into_iter().chain(op.norm.list_nodes()).collect(), 0)
}
