//! The layers of a network that compute in 8 bits.

use super::{Layer, Network, Node, Quantization};
use crate::{
    base::{DType, Error, Result, require},
    ops::QuantizedFormat,
    tensor::Tensor,
};

/// The maximum number of products in the sum of an 8-bit layer. A longer sum could overflow 32 bits.
const MAX_SUM_LENGTH: usize = 1 << 17;

impl Node {
    /// 0 for the input, and `i + 1` for the result of layer `i`.
    pub fn index(self) -> usize {
        self.0
    }
}

impl Network {
    /// Returns the node whose [index](Node::index) is `index`.
    pub fn get_node(&self, index: usize) -> Result<Node> {
        let node_count = self.node_types.len();
        require!(index < node_count, "node", "an index below {node_count}", "{index}");
        Ok(Node(index))
    }

    /// Returns the weight of the layer that produces `node`, or an error if that layer cannot compute in 8 bits.
    pub(crate) fn get_quantizable_weight(&self, node: Node) -> Result<&Tensor> {
        let (dtype, name) = (self.get_node_type(node)?.dtype, format!("node {}", node.0));
        let (weight, groups) = match node.0.checked_sub(1).map(|index| &self.graph.layers[index]) {
            Some(
                Layer::Conv { weight, groups, .. }
                | Layer::InverseConv { weight, groups, .. }
                | Layer::ConvOnto { weight, groups, .. }
                | Layer::Conv2d { weight, groups, .. },
            ) => (self.tensors.get(weight)?, *groups),
            Some(Layer::Linear { weight, .. }) => (self.tensors.get(weight)?, 1),
            _ => return Err(Error::argument(name, "a convolution or a linear layer to quantize", "another layer")),
        };
        require!(groups == 1, "{name}", "a layer with one group to quantize", "{groups} groups");
        require!(dtype != DType::F64, "{name}", "a layer of float16, bfloat16 or float32 to quantize", "{dtype}");
        let sum_length = weight.layout().len() / weight.shape()[0];
        require!(
            sum_length <= MAX_SUM_LENGTH,
            "{name}",
            "at most {MAX_SUM_LENGTH} weights per output channel to quantize",
            "{sum_length}"
        );
        Ok(weight)
    }

    /// Makes the convolution or the linear layer that produces `node` compute in 8 bits. It must have one group, and
    /// must not be in float64. Its node keeps its dtype, but an engine stores any node in 8 bits that only 8-bit layers
    /// read.
    pub fn set_quantization(&mut self, node: Node, quantization: Quantization) -> Result<()> {
        let (channel_count, input_range) = (self.get_quantizable_weight(node)?.shape()[0], quantization.input_range);
        let valid_ranges = QuantizedFormat::VALID_RANGES;
        require!(valid_ranges.contains(&input_range), "input_range", "a value in {valid_ranges:?}", "{input_range:?}");
        if let Some(ranges) = &quantization.weight_ranges {
            require!(ranges.len() == channel_count, "weight_ranges", "{channel_count} values", "{}", ranges.len());
            for range in ranges {
                let valid_ranges = 0.0..=*valid_ranges.end();
                require!(valid_ranges.contains(range), "weight_ranges", "values in {valid_ranges:?}", "{range:?}");
            }
        }
        self.graph.quantization.insert(node.0, quantization);
        Ok(())
    }

    /// How the layer that produces `node` computes in 8 bits, if it does.
    pub fn get_quantization(&self, node: Node) -> Option<&Quantization> {
        self.graph.quantization.get(&node.0)
    }
}
