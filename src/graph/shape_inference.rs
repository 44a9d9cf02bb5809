//! Shape inference: validates each layer as it is added, and infers its site set, channel count and dtype.

use super::{Layer, MAX_LAYERS, Network, Node, NodeKind, SiteSetSource, activation_layer};
use crate::{
    base::{DType, Device, Error, Result, require},
    map::{Geometry, Grid, MAX_ROWS},
    ops::{BinaryOp, ChannelGroups, Conv2dWeight, check_channel_count},
    tensor::check::arg,
};

const NODE_DTYPES: &[DType] = &[DType::F16, DType::BF16, DType::F32, DType::F64, DType::I32, DType::I64, DType::Bool];

/// The site set, the channel count and the dtype of a node.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct NodeType {
    pub level: usize,
    pub channels: usize,
    pub dtype: DType,
}

pub(super) fn check_node_dtype(dtype: DType) -> Result<DType> {
    require!(NODE_DTYPES.contains(&dtype), "dtype", "a float of 16 to 64 bits, int32, int64 or bool", "{dtype}");
    Ok(dtype)
}

fn check_epsilon(epsilon: f64) -> Result<()> {
    require!(epsilon.is_finite() && epsilon >= 0.0, "epsilon", "a finite number of at least 0", "{epsilon}");
    Ok(())
}

/// Returns the dtype that all `operands` have.
fn get_common_dtype(operands: &[NodeType]) -> Result<DType> {
    let dtype = operands.first().ok_or_else(|| Error::argument("inputs", "at least one node", "none"))?.dtype;
    let other = operands.iter().map(|operand| operand.dtype).find(|&other| other != dtype);
    other.map_or(Ok(dtype), |other| Err(Error::argument("inputs", "one dtype", format!("{dtype} and {other}"))))
}

/// Returns the channel count of an elementwise layer, in which a single channel is broadcast.
fn broadcast_channels(operands: &[NodeType]) -> Result<usize> {
    let channels = operands.iter().map(|operand| operand.channels).max().unwrap_or(1);
    for other in operands.iter().map(|operand| operand.channels) {
        require!(other == channels || other == 1, "inputs", "the same channels, or one", "{channels} and {other}");
    }
    Ok(channels)
}

impl NodeType {
    fn require_float(self) -> Result<Self> {
        require!(DType::FLOATS.contains(&self.dtype), "input", "a node of floats", "{}", self.dtype);
        Ok(self)
    }

    /// Checks a node of integers with `channels` channels.
    fn require_indices(self, name: &str, channels: usize) -> Result<()> {
        let is_valid = [DType::I32, DType::I64].contains(&self.dtype) && self.channels == channels;
        require!(is_valid, "{name}", "{channels} channels of int32 or int64", "{} of {}", self.channels, self.dtype);
        Ok(())
    }
}

impl Network {
    pub(super) fn get_node_type(&self, node: Node) -> Result<NodeType> {
        let node_count = self.node_types.len();
        require!(node.0 < node_count, "input", "one of the {node_count} earlier nodes", "node {}", node.0);
        Ok(self.node_types[node.0])
    }

    /// Validates the tensor of `key` against `shape`, and returns its first dimension, or 0 if `key` is `None`.
    fn check_tensor(&self, key: Option<&String>, dtypes: &[DType], shape: &[Option<usize>]) -> Result<usize> {
        let Some(key) = key else { return Ok(0) };
        let tensor = self.tensors.get(key).map_err(|_| Error::argument(key, "a tensor", "none"))?;
        arg(key, tensor.erased()).on(Device::Cpu)?.dtype_in(dtypes)?.shape(shape)?;
        Ok(tensor.shape()[0])
    }

    /// Validates `input`, `weight` and `bias`, and returns the output channel count.
    fn check_weight(
        &self,
        input: NodeType,
        (weight, bias): (&String, &Option<String>),
        kernel: &[usize],
        groups: usize,
    ) -> Result<usize> {
        let channels = input.require_float()?.channels;
        require!(channels.is_multiple_of(groups), "groups", "a divisor of the {channels} input channels", "{groups}");
        let channels = channels / groups;
        let shape: Vec<_> = [None].into_iter().chain(kernel.iter().chain([&channels]).copied().map(Some)).collect();
        let channels = check_channel_count("weight", self.check_tensor(Some(weight), DType::FLOATS, &shape)?)?;
        require!(channels.is_multiple_of(groups), "groups", "a divisor of the {channels} output channels", "{groups}");
        self.check_tensor(bias.as_ref(), DType::FLOATS, &[Some(channels)]).map(|_| channels)
    }

    /// Returns the level of the first of `operands` that is not constant. The others must have its rows.
    fn broadcast_rows(&self, operands: &[NodeType]) -> Result<usize> {
        let mut levels = operands.iter().map(|operand| operand.level);
        let is_variable = |&level: &usize| self.site_sets[level].source != SiteSetSource::Constant;
        let level = levels.find(is_variable).unwrap_or(operands[0].level);
        levels.filter(is_variable).try_for_each(|other| self.require_same_rows(level, other)).map(|()| level)
    }

    fn require_same_rows(&self, level: usize, other: usize) -> Result<()> {
        let is_same = self.get_row_level(level) == self.get_row_level(other);
        require!(is_same, "inputs", "nodes with the same sites", "the site sets {level} and {other}");
        Ok(())
    }

    fn infer_binary_type(&self, operands: &[NodeType], function: BinaryOp) -> Result<NodeType> {
        let dtype = function.infer_dtype(get_common_dtype(operands)?)?;
        Ok(NodeType { level: self.broadcast_rows(operands)?, channels: broadcast_channels(operands)?, dtype })
    }

    /// Returns the level of all cells of a batch of `shape`, which is empty for the samples themselves.
    pub(super) fn intern_dense_level(&mut self, shape: &[usize]) -> Result<usize> {
        let cell_count = if shape.is_empty() { 1 } else { Grid::new(1, shape)?.cell_count() };
        require!(cell_count < MAX_ROWS as u64, "shape", "a dense grid of fewer than {MAX_ROWS} cells", "{shape:?}");
        Ok(self.intern_site_set(SiteSetSource::Dense, shape))
    }

    /// Returns the height and the width of a dense node of floats.
    fn get_map_shape(&self, input: NodeType) -> Result<[usize; 2]> {
        self.require_kind("input", input.require_float()?.level, &[NodeKind::Dense])?;
        let shape = &self.site_sets[input.level].shape;
        shape.as_array().copied().ok_or_else(|| Error::argument("input", "2 spatial axes", format!("{shape:?}")))
    }

    fn infer_map_type(
        &mut self,
        input: NodeType,
        infer_shape: impl FnOnce([usize; 2]) -> Result<[usize; 2]>,
    ) -> Result<NodeType> {
        Ok(NodeType { level: self.intern_dense_level(&infer_shape(self.get_map_shape(input)?)?)?, ..input })
    }

    /// Returns the level of the rows of `input` at the coordinates that `node` holds.
    fn infer_assigned_level(&mut self, input: NodeType, node: Node, shape: &[usize]) -> Result<usize> {
        let coords = self.get_node_type(node)?;
        Grid::new(1, shape)?;
        coords.require_indices("coordinates", 1 + shape.len())?;
        self.require_kind("input", input.level, &[NodeKind::Site, NodeKind::Point])?;
        self.require_same_rows(input.level, coords.level)?;
        let layer = node.0.checked_sub(1).map(|index| &self.graph.layers[index]);
        if matches!(layer, Some(Layer::Coordinates { .. })) && self.site_sets[coords.level].shape == shape {
            return Ok(coords.level);
        }
        Ok(self.intern_site_set(SiteSetSource::Assigned(self.get_row_level(input.level), node), shape))
    }

    /// `operands` are the types of [`Layer::inputs`].
    fn infer_type(&mut self, layer: &Layer, operands: &[NodeType]) -> Result<NodeType> {
        use NodeKind::{Dense, Point, Sample, Site};
        // Layers that have no operands do not use it.
        let input = *operands.first().unwrap_or(&self.node_types[0]);
        let NodeType { level, channels, dtype } = input;
        Ok(match layer {
            Layer::Input(info) => self.infer_input_type(info)?,
            Layer::Constant { values, dtype } => {
                let shape = self.tensors.get(values).map_or(Vec::new(), |tensor| tensor.shape().into());
                self.check_tensor(Some(values), NODE_DTYPES, &vec![None; shape.len().max(1)])?;
                let (grid, channels) = (&shape[..shape.len() - 1], shape[shape.len() - 1]);
                let level = match grid {
                    [] => self.intern_site_set(SiteSetSource::Constant, &[]),
                    _ => self.intern_dense_level(grid)?,
                };
                NodeType { level, channels: check_channel_count("values", channels)?, dtype: check_node_dtype(*dtype)? }
            }
            &Layer::Scalar { dtype, .. } => NodeType {
                dtype: check_node_dtype(dtype)?,
                channels: 1,
                level: self.intern_site_set(SiteSetSource::Constant, &[]),
            },

            Layer::Conv { geometry, groups, weight, bias, .. } => NodeType {
                channels: self.check_weight(input, (weight, bias), &geometry.kernel(), *groups)?,
                level: self.infer_output_level(level, geometry)?,
                dtype,
            },
            Layer::InverseConv { groups, weight, bias, .. } => {
                let (level, geometry) = self.find_producing_layer(level)?;
                NodeType {
                    level,
                    channels: self.check_weight(input, (weight, bias), &geometry.kernel(), *groups)?,
                    dtype,
                }
            }
            Layer::ConvOnto { input: node, onto, geometry, groups, weight, bias } => {
                let target_level = self.get_node_type(*onto)?.level;
                [level, target_level].iter().try_for_each(|&level| self.require_kind("inputs", level, &[Site]))?;
                let get_output_shape =
                    |geometry: Geometry, level: usize| geometry.output_shape(&self.site_sets[level].shape);
                match geometry.is_inverse() {
                    false => self.get_level_on_grid("onto", *onto, &get_output_shape(*geometry, level)?),
                    true => {
                        self.get_level_on_grid("input", *node, &get_output_shape(geometry.inverse(), target_level)?)
                    }
                }?;
                let channels = self.check_weight(input, (weight, bias), &geometry.kernel(), *groups)?;
                NodeType { level: target_level, channels, dtype }
            }
            Layer::Pool { geometry, .. } | Layer::FirstMaxPool { geometry, .. } => {
                NodeType { level: self.infer_output_level(input.require_float()?.level, geometry)?, ..input }
            }
            &Layer::Prune { inputs: [_, node] } => {
                let mask = operands[1];
                self.require_kind("input", level, &[Site])?;
                self.require_same_rows(level, mask.level)?;
                require!(mask.channels == 1, "mask", "one channel", "{}", mask.channels);
                let is_supported = mask.dtype == DType::Bool || DType::FLOATS.contains(&mask.dtype);
                require!(is_supported, "mask", "bool or a float", "{}", mask.dtype);
                let shape = self.site_sets[level].shape.clone();
                NodeType { level: self.intern_site_set(SiteSetSource::Pruned(level, node), &shape), ..input }
            }
            Layer::Merge { others, .. } => {
                NodeType { level: self.infer_union_level(input.require_float()?.level, others)?, ..input }
            }
            Layer::Resample { onto, .. } => {
                self.require_kind("input", level, &[Site])?;
                NodeType { level: self.get_level_on_grid("onto", *onto, &self.site_sets[level].shape)?, ..input }
            }

            Layer::Linear { weight, bias, .. } => {
                NodeType { channels: self.check_weight(input, (weight, bias), &[], 1)?, ..input }
            }
            Layer::Norm { mean, variance, epsilon, scale, shift, .. }
            | Layer::BatchNorm { mean, variance, epsilon, scale, shift, .. } => {
                check_epsilon(*epsilon)?;
                for key in [mean, variance, scale, shift] {
                    self.check_tensor(key.as_ref(), DType::FLOATS, &[Some(channels)])?;
                }
                if let Layer::BatchNorm { momentum, batch_count, .. } = layer {
                    self.require_kind("input", level, &[Site, Point, Sample, Dense])?;
                    self.check_running_statistics([mean, variance, batch_count], *momentum, dtype)?;
                }
                input.require_float()?
            }
            Layer::Dropout { probability, .. } => {
                require!((0.0..=1.0).contains(probability), "probability", "0 to 1", "{probability}");
                input.require_float()?
            }
            Layer::Detach { .. } => input,
            activation_layer!(_input) => layer.activation().check_parameters().and(input.require_float())?,
            Layer::Add { .. } => {
                let other_channels = operands[1].channels;
                require!(other_channels == channels, "inputs", "the same channels", "{channels} and {other_channels}");
                self.infer_binary_type(operands, BinaryOp::Add)?
            }
            Layer::Multiply { .. } => self.infer_binary_type(operands, BinaryOp::Multiply)?,
            Layer::Binary { function, .. } => self.infer_binary_type(operands, *function)?,
            Layer::Unary { function, .. } => NodeType { dtype: function.infer_dtype(dtype)?, ..input },
            Layer::Cast { dtype, .. } => NodeType { dtype: check_node_dtype(*dtype)?, ..input },
            Layer::Select { .. } => {
                require!(dtype == DType::Bool, "condition", "a node of bool", "{dtype}");
                let dtype = get_common_dtype(&operands[1..])?;
                NodeType { level: self.broadcast_rows(operands)?, channels: broadcast_channels(operands)?, dtype }
            }
            Layer::Above { threshold, .. } => {
                require!(threshold.is_finite(), "threshold", "a finite number", "{threshold}");
                input.require_float()?
            }

            Layer::Concat { .. } => NodeType {
                dtype: get_common_dtype(operands)?,
                level: self.broadcast_rows(operands)?,
                channels: check_channel_count("inputs", operands.iter().map(|operand| operand.channels).sum())?,
            },
            &Layer::Slice { start, end, .. } => {
                let is_valid = start < end && end <= channels;
                require!(is_valid, "channels", "a nonempty range within 0..{channels}", "{start}..{end}");
                NodeType { channels: end - start, ..input }
            }
            Layer::SelectChannels { indices, .. } => {
                let max_index = indices.iter().copied().max().unwrap_or(0);
                require!(max_index < channels, "indices", "values below {channels}", "{max_index}");
                NodeType { channels: check_channel_count("indices", indices.len())?, ..input }
            }
            &Layer::ReduceChannels { reduce, size, stride, .. } => NodeType {
                level,
                channels: ChannelGroups { size, stride }.count_groups(channels)?,
                dtype: reduce.infer_dtype(dtype)?,
            },
            &Layer::NormalizeChannels { size, stride, epsilon, .. } => {
                check_epsilon(epsilon).and(ChannelGroups { size, stride }.count_groups(channels))?;
                input.require_float()?
            }

            &Layer::Coordinates { of } => {
                let level = self.get_node_type(of)?.level;
                self.require_kind("input", level, &[Site])?;
                NodeType { level, channels: 1 + self.site_sets[level].shape.len(), dtype: DType::I32 }
            }
            &Layer::RowIndices { of } => {
                let level = self.get_node_type(of)?.level;
                self.require_kind("input", level, &[Site])?;
                NodeType { level, channels: 1, dtype: DType::I32 }
            }
            Layer::PoolSamples { .. } => {
                self.require_kind("input", input.require_float()?.level, &[Site, Dense])?;
                NodeType { level: self.intern_dense_level(&[])?, ..input }
            }
            &Layer::BroadcastSamples { onto, .. } => {
                let target_level = self.get_node_type(onto)?.level;
                self.require_kind("input", level, &[Sample])?;
                self.require_kind("onto", target_level, &[Site, Dense])?;
                NodeType { level: target_level, ..input }
            }
            Layer::GatherRows { .. } => {
                operands[1].require_indices("indices", 1)?;
                NodeType { level: operands[1].level, ..input }
            }
            &Layer::ScatterRows { onto, .. } => {
                operands[1].require_indices("indices", 1)?;
                self.require_same_rows(input.require_float()?.level, operands[1].level)?;
                NodeType { level: self.get_node_type(onto)?.level, ..input }
            }
            Layer::StackRows { .. } => {
                get_common_dtype(operands)?;
                for &NodeType { level, channels: other, .. } in operands {
                    self.require_kind("inputs", level, &[Site, Point])?;
                    require!(other == channels, "inputs", "the same channels", "{channels} and {other}");
                }
                let levels = operands.iter().map(|operand| self.get_row_level(operand.level)).collect();
                NodeType { level: self.intern_site_set(SiteSetSource::Stacked(levels), &[]), ..input }
            }
            Layer::AssignCoordinates { inputs: [_, coords], shape } => {
                NodeType { level: self.infer_assigned_level(input, *coords, shape)?, ..input }
            }

            &Layer::ToDense { folded_axis, .. } => {
                self.require_kind("input", level, &[Site])?;
                let mut shape = self.site_sets[level].shape.clone();
                let is_valid = folded_axis.is_none_or(|axis| axis < shape.len());
                require!(is_valid, "folded_axis", "an axis of {shape:?}", "{folded_axis:?}");
                let channels =
                    check_channel_count("input", channels * folded_axis.map_or(1, |axis| shape.remove(axis)))?;
                NodeType { level: self.intern_dense_level(&shape)?, channels, dtype }
            }
            Layer::Conv2d { window, groups, weight, bias, .. } => {
                let channels = self.check_weight(input, (weight, bias), &window.kernel, *groups)?;
                Conv2dWeight::validate(self.tensors.get(weight)?.erased(), *window, &vec![channels / groups; *groups])?;
                NodeType { channels, ..self.infer_map_type(input, |shape| window.infer_output_shape(shape))? }
            }
            Layer::Pool2d { settings, .. } => self.infer_map_type(input, |shape| settings.infer_output_shape(shape))?,
            Layer::Pad2d { settings, .. } => self.infer_map_type(input, |shape| settings.infer_output_shape(shape))?,
            Layer::Resize2d { settings, .. } => {
                self.infer_map_type(input, |shape| settings.infer_output_shape(shape))?
            }
            Layer::DecodeBoxes { decoder, .. } => {
                require!(!operands.is_empty(), "inputs", "at least one node", "none");
                for &map in operands {
                    self.get_map_shape(map).and(self.require_same_rows(level, map.level))?;
                }
                let channel_counts: Vec<_> = operands.iter().map(|map| map.channels).collect();
                let [box_count, channels] = decoder.infer_output_shape(self.get_map_shape(input)?, &channel_counts)?;
                NodeType { level: self.intern_dense_level(&[box_count])?, channels, dtype: DType::F32 }
            }
        })
    }

    pub(super) fn add_layer(&mut self, layer: Layer) -> Result<Node> {
        let (node, level_count) = (Node(self.node_types.len()), self.site_sets.len());
        require!(node.0 <= MAX_LAYERS, "network", "at most {MAX_LAYERS} layers", "{}", node.0);
        let operands = layer.inputs().iter().map(|&node| self.get_node_type(node)).collect::<Result<Vec<_>>>()?;
        let node_type = self.infer_type(&layer, &operands).and_then(|node_type| {
            self.check_any_shape(node_type.level)?;
            Ok(node_type)
        });
        let node_type = node_type.inspect_err(|_| self.site_sets.truncate(level_count))?;
        self.node_types.push(node_type);
        self.input_nodes.extend(matches!(layer, Layer::Input(_)).then_some(node.0));
        self.graph.layers.push(layer);
        Ok(node)
    }
}
