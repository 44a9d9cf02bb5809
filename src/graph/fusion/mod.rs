//! Lowers a network to a program of steps: removes dead layers, fuses layers and deduplicates kernel maps.

mod concatenation;
mod dense;
mod elementwise;
mod liveness;
mod lowering;
mod mlp;
mod quantization;
#[cfg(test)]
mod tests;
mod training;

use lowering::Lowering;
use mlp::HiddenLayer;
pub(crate) use training::{BatchNormOp, ConvKind, ConvOp, NormNodes, Source, TrainingOp, TrainingSettings};

use super::{Network, NodeType, SiteSet, SiteSetSource};
use crate::{
    base::{DType, Result, require},
    launch::Context,
    map::{Geometry, Grid},
    ops::{
        Activation, ChannelGroups, ChannelNorm, ChannelReduce, Conv2dWeight, Decoder, Expression, Padding2d, Pool2d,
        QuantizedFormat, Reduce, Resize2d, convert_dtype,
    },
    tensor::Tensor,
};

/// Identifies a kernel map between two site sets.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct MapKey {
    pub input_level: usize,
    pub output_level: usize,
    pub geometry: Geometry,
}

/// Unless it is documented here, a variant has the inputs and the settings of the layer of the same name.
pub(crate) enum Op {
    /// An index into [`Program::map_keys`], and the weight.
    Conv(usize, Tensor),
    /// A linear layer, followed by one with the fields of [`Op::Conv`].
    Mlp(usize, Box<HiddenLayer>, Tensor),
    /// An index into [`Program::map_keys`].
    Pool(usize, Reduce),
    FirstMaxPool(usize),
    Prune,
    Merge(Reduce),
    Resample,
    /// One row, or the rows of one sample of a dense node.
    Constant(Tensor),
    /// An expression of the step's inputs, and for each input the channels that it reads, if not all in order.
    Elementwise(Expression, Vec<Option<Tensor>>),
    Concat,
    /// A view of the input from this channel on.
    Slice(usize),
    ReduceChannels(ChannelGroups, ChannelReduce),
    /// The last field is the epsilon.
    NormalizeChannels(ChannelGroups, ChannelNorm, f64),
    Coordinates,
    RowIndices,
    PoolSamples(Reduce),
    BroadcastSamples,
    GatherRows,
    ScatterRows(Reduce),
    StackRows,
    AssignCoordinates,
    ToDense(Option<usize>),
    /// An index into [`Program::dense_weights`]. It is also a linear layer on rows other than sites.
    Conv2d(usize),
    Pool2d(Pool2d),
    Pad2d(Padding2d),
    Resize2d(Resize2d),
    DecodeBoxes(Decoder),
    /// Converts the input to the 8-bit format of the output.
    Quantize,
    Training(TrainingOp),
}

/// An op and, for convolutions and `NormalizeChannels`, its epilogue: `affine`, then `residual`, then `activation`.
pub(crate) struct Step<Vector = Tensor> {
    pub op: Op,
    pub inputs: Vec<usize>,
    /// The scale and the shift of each channel.
    pub affine: Option<[Vector; 2]>,
    pub residual: Option<usize>,
    pub activation: Activation,
    pub output: usize,
    /// The node of a concatenation, and the channel from which the step writes its result there in place of `output`.
    pub destination: Option<(usize, usize)>,
    /// The format of the inputs, if they have 8 bits.
    pub input_format: Option<QuantizedFormat>,
    /// For a convolution, the node of its layer. `output` is that of the last layer in its epilogue.
    pub layer_node: usize,
}

impl<Vector> Step<Vector> {
    fn new(op: Op, inputs: Vec<usize>, output: usize) -> Self {
        let (affine, residual, activation, destination, input_format) = Default::default();
        Self { op, inputs, affine, residual, activation, output, destination, input_format, layer_node: output }
    }

    pub fn operands(&self) -> impl Iterator<Item = usize> {
        self.inputs.iter().copied().chain(self.residual)
    }

    pub fn map_index(&self) -> Option<usize> {
        match self.op {
            Op::Conv(map_index, _)
            | Op::Mlp(map_index, ..)
            | Op::Pool(map_index, _)
            | Op::FirstMaxPool(map_index)
            | Op::Training(TrainingOp::Conv(ConvOp { kind: ConvKind::Sparse(map_index), .. })) => Some(map_index),
            _ => None,
        }
    }
}

/// Which layers share a step or a buffer.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Fusion {
    Full,
    /// Each convolution has its own step and its own result, so that they can be observed.
    SeparateConvolutions,
    /// The program of a trainer, whose weights are nodes.
    Training(TrainingSettings),
}

/// A lowered network. Steps refer to their operands by node index.
pub(crate) struct Program {
    pub network: Network,
    /// The network's nodes, followed by those that fusion adds.
    pub node_types: Vec<NodeType>,
    /// The format of each node that is stored in 8 bits.
    pub formats: Vec<Option<QuantizedFormat>>,
    pub map_keys: Vec<MapKey>,
    pub dense_weights: Vec<Conv2dWeight>,
    /// The columns of the voxelizer's coordinates in the network's axis order, if that differs.
    pub voxel_columns: Option<Tensor>,
    pub steps: Vec<Step>,
}

/// Returns a contiguous copy of the host `tensor` in `dtype`.
fn cast(tensor: &Tensor, dtype: DType) -> Result<Tensor> {
    let contiguous = tensor.erased().copy_to(Context::CPU)?;
    if tensor.dtype() == dtype {
        return Ok(contiguous);
    }
    let rows = contiguous.reshape(&[tensor.shape()[0], tensor.layout().len() / tensor.shape()[0]])?;
    convert_dtype(Context::CPU, rows.erased(), dtype)?.reshape(tensor.shape())
}

fn make_index_vector(indices: impl IntoIterator<Item = usize>) -> Result<Tensor> {
    let indices: Vec<_> = indices.into_iter().map(|index| index as i32).collect();
    let shape = [indices.len()];
    Tensor::from_vec(indices, &shape)
}

impl Program {
    /// `to_device` copies each constant from the host to the program's device.
    pub fn new(network: &Network, is_gpu: bool, to_device: impl FnMut(Tensor) -> Result<Tensor>) -> Result<Self> {
        Self::with_fusion(network, is_gpu, Fusion::Full, to_device)
    }

    /// As [`Program::new`], with a choice of fusion.
    pub fn with_fusion(
        network: &Network,
        is_gpu: bool,
        fusion: Fusion,
        mut to_device: impl FnMut(Tensor) -> Result<Tensor>,
    ) -> Result<Self> {
        network.require_outputs()?;
        let mut network = network.clone();
        let constant_level = network.intern_site_set(SiteSetSource::Constant, &[]);
        let training = if let Fusion::Training(settings) = fusion { Some(settings) } else { None };
        let mut lowering = Lowering::lower_network(&network, training, constant_level)?;
        if fusion == Fusion::Full {
            lowering.merge_parallel_convolutions(is_gpu)?;
        }
        lowering.remove_unused_steps();
        let formats = lowering.assign_formats();
        if fusion == Fusion::Full && is_gpu {
            lowering.fuse_mlps(&formats)?;
        }
        if fusion == Fusion::Full || training.is_some() {
            lowering.elide_concatenations(is_gpu);
        }

        let Lowering { node_types, map_keys, dense_convs, steps: pending_steps, .. } = lowering;
        let (mut steps, mut dense_weights) = (Vec::new(), Vec::new());
        for Step { op, inputs, affine, residual, activation, output, destination, input_format, layer_node } in
            pending_steps
        {
            let op = match op {
                Op::Conv(map_index, weight) => Op::Conv(map_index, to_device(weight)?),
                Op::Mlp(map_index, hidden, weight) => {
                    Op::Mlp(map_index, Box::new(hidden.map_tensors(&mut to_device)?), to_device(weight)?)
                }
                Op::Constant(values) => Op::Constant(to_device(values)?),
                Op::Elementwise(expression, channel_indices) => {
                    let copies = channel_indices.into_iter().map(|indices| indices.map(&mut to_device).transpose());
                    Op::Elementwise(expression, copies.collect::<Result<_>>()?)
                }
                Op::Conv2d(index) => {
                    let dense::DenseConv { weight, window, group_widths } = &dense_convs[index];
                    dense_weights.push(Conv2dWeight::new(
                        weight.erased(),
                        *window,
                        group_widths,
                        is_gpu,
                        &mut to_device,
                    )?);
                    Op::Conv2d(dense_weights.len() - 1)
                }
                op => op,
            };
            let NodeType { channels, dtype, .. } = node_types[output];
            let vector_dtype = if formats[output].is_some() { DType::F32 } else { dtype.accumulator() };
            let mut make_vector = |values| to_device(cast(&Tensor::from_vec(values, &[channels])?, vector_dtype)?);
            let affine =
                if let Some([scale, shift]) = affine { Some([make_vector(scale)?, make_vector(shift)?]) } else { None };
            steps.push(Step {
                op,
                inputs,
                affine,
                residual,
                activation,
                output,
                destination,
                input_format,
                layer_node,
            });
        }
        let columns = [0].into_iter().chain((1..=network.shape().len()).rev());
        let voxel_columns = network.get_voxel_layout().is_x_first.then(|| to_device(make_index_vector(columns)?));
        let voxel_columns = voxel_columns.transpose()?;
        Ok(Self { network, node_types, formats, map_keys, dense_weights, voxel_columns, steps })
    }

    pub fn site_sets(&self) -> &[SiteSet] {
        &self.network.site_sets
    }

    /// The steps that read the map `map_index`.
    pub fn iter_map_steps(&self, map_index: usize) -> impl Iterator<Item = &Step> {
        self.steps.iter().filter(move |step| step.map_index() == Some(map_index))
    }

    /// Returns the size of the largest row that a step reads or writes through the map `map_index`. The output of a
    /// step with a short input row does not count, because several of its taps share an MMA.
    pub fn get_row_bytes(&self, map_index: usize) -> usize {
        let get_bytes = |node: usize| self.node_types[node].channels * self.node_types[node].dtype.size();
        let row_bytes = self.iter_map_steps(map_index).map(|step| match get_bytes(step.inputs[0]) {
            input_bytes @ ..=16 => input_bytes,
            input_bytes => input_bytes.max(get_bytes(step.output)),
        });
        row_bytes.max().unwrap_or(0)
    }

    /// Whether the row counts of a frame, or its validity, depend on its features.
    pub fn has_computed_rows(&self) -> bool {
        self.steps.iter().any(|step| {
            matches!(step.op, Op::Prune | Op::GatherRows | Op::ScatterRows(_) | Op::StackRows | Op::AssignCoordinates)
        })
    }

    /// Returns the spatial shape of each level for `batch_size` grids of `input_shape`. It is an error if sites that a
    /// step combines are then on different grids.
    pub fn infer_level_shapes(&self, batch_size: usize, input_shape: &[usize]) -> Result<Vec<Vec<usize>>> {
        let require_equal = |a: &[usize], b: &[usize]| {
            let expected = "a shape for which the network combines only sites on equal grids";
            require!(a == b, "shape", "{expected}", "{input_shape:?}, which gives {a:?} and {b:?}");
            Ok(())
        };
        let mut shapes: Vec<Vec<usize>> = Vec::with_capacity(self.site_sets().len());
        for SiteSet { shape, source } in self.site_sets() {
            let shape = match source {
                SiteSetSource::Input => input_shape.into(),
                SiteSetSource::Convolved(level, geometry) => geometry.output_shape(&shapes[*level])?,
                SiteSetSource::Pruned(..) | SiteSetSource::Union(_) => {
                    let levels = source.parent_levels();
                    levels.iter().try_for_each(|&level| require_equal(&shapes[levels[0]], &shapes[level]))?;
                    shapes[levels[0]].clone()
                }
                _ => shape.clone(),
            };
            if !shape.is_empty() {
                Grid::new(batch_size, &shape)?;
            }
            shapes.push(shape);
        }
        for &MapKey { input_level, output_level, geometry } in &self.map_keys {
            let (geometry, source, target) = match geometry.is_inverse() {
                true => (geometry.inverse(), output_level, input_level),
                false => (geometry, input_level, output_level),
            };
            require_equal(&geometry.output_shape(&shapes[source])?, &shapes[target])?;
        }
        for step in self.steps.iter().filter(|step| matches!(step.op, Op::Resample)) {
            let [source, target] = [step.inputs[0], step.output].map(|node| self.node_types[node].level);
            require_equal(&shapes[source], &shapes[target])?;
        }
        Ok(shapes)
    }
}
