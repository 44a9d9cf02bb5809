//! Layers on dense nodes, from a sparse backbone's result to boxes.

use super::{Layer, Network, Node};
use crate::{
    base::Result,
    ops::{Decoder, Padding2d, Pool2d, Resize2d, Window2d},
    tensor::Tensor,
};

impl Network {
    /// A sparse node as a dense one, with zeros in empty cells. The spatial axis `folded_axis`, of size `D`, joins the
    /// channels: channel `c` at position `d` becomes channel `c * D + d`, as in a bird's-eye view.
    pub fn to_dense(&mut self, input: Node, folded_axis: Option<usize>) -> Result<Node> {
        self.add_layer(Layer::ToDense { input, folded_axis })
    }

    /// A convolution of a dense node with two spatial axes, and an `[out, *kernel, in / groups]` weight.
    pub fn conv2d(
        &mut self,
        input: Node,
        window: Window2d,
        groups: usize,
        weight: Tensor,
        bias: Option<Tensor>,
    ) -> Result<Node> {
        self.add_weighted_layer(weight, bias, |weight, bias| Layer::Conv2d { input, window, groups, weight, bias })
    }

    /// As [`ops::pool2d`](crate::ops::pool2d).
    pub fn pool2d(&mut self, input: Node, settings: Pool2d) -> Result<Node> {
        self.add_layer(Layer::Pool2d { input, settings })
    }

    /// As [`ops::pad2d`](crate::ops::pad2d).
    pub fn pad2d(&mut self, input: Node, settings: Padding2d) -> Result<Node> {
        self.add_layer(Layer::Pad2d { input, settings })
    }

    /// As [`ops::resize2d`](crate::ops::resize2d).
    pub fn resize2d(&mut self, input: Node, settings: Resize2d) -> Result<Node> {
        self.add_layer(Layer::Resize2d { input, settings })
    }

    /// As [`ops::decode_boxes`](crate::ops::decode_boxes). The result is a dense node with a cell for each box.
    pub fn decode_boxes(&mut self, maps: &[Node], decoder: Decoder) -> Result<Node> {
        self.add_layer(Layer::DecodeBoxes { inputs: maps.into(), decoder })
    }
}
