//! Layers that compute each row from the same row of their operands, for nodes of any kind.

use super::{Layer, Network, Node};
use crate::{
    base::{DType, Result},
    ops::{BinaryOp, ChannelGroups, ChannelNorm, ChannelReduce, UnaryOp},
    tensor::Tensor,
};

impl Network {
    /// The host tensor `values`, converted to `dtype`. A vector is a constant row. `[*shape, channels]` is a dense node
    /// that is equal in every sample.
    pub fn add_constant(&mut self, values: Tensor, dtype: DType) -> Result<Node> {
        self.add_layer_with_tensors([("values", Some(values))], |[values]| Layer::Constant {
            values: values.unwrap_or_default(),
            dtype,
        })
    }

    /// A constant with one channel. Arithmetic in a 16-bit `dtype` reads it with the precision of float32.
    pub fn add_scalar(&mut self, value: f64, dtype: DType) -> Result<Node> {
        self.add_layer(Layer::Scalar { value, dtype })
    }

    /// A conversion to `dtype`: a float of 16 to 64 bits, int32, int64 or bool.
    pub fn cast(&mut self, input: Node, dtype: DType) -> Result<Node> {
        self.add_layer(Layer::Cast { input, dtype })
    }

    /// An elementwise function.
    pub fn unary(&mut self, input: Node, function: UnaryOp) -> Result<Node> {
        self.add_layer(Layer::Unary { input, function })
    }

    /// An elementwise function of two nodes with the same rows and dtype. A constant row and a single channel are
    /// broadcast. A chain of elementwise layers runs as one kernel.
    ///
    /// ```
    /// use sparsevox::{Context, DType, Device, Engine, Network, TensorView, net::{Form, Frame}, ops::BinaryOp};
    /// let mut network = Network::new(DType::F32, 1, &[8])?;
    /// let limit = network.add_scalar(2.5, DType::F32)?;
    /// let is_large = network.binary(network.input(), limit, BinaryOp::Greater)?;
    /// network.output("is_large", is_large, Form::Vector)?;
    ///
    /// let features = TensorView::new(&[4.0f32, 2.0], &[2, 1])?.erase();
    /// let frame = Frame::Voxels { features, coords: TensorView::new(&[0, 7, 0, 2], &[2, 2])?, batch: 1 };
    /// let outputs = Engine::new(Device::Cpu, &network)?.run(Context::CPU, frame)?;
    /// assert_eq!(outputs[0].features.as_slice::<bool>()?, [true, false]);
    /// # Ok::<(), sparsevox::Error>(())
    /// ```
    pub fn binary(&mut self, a: Node, b: Node, function: BinaryOp) -> Result<Node> {
        self.add_layer(Layer::Binary { inputs: [a, b], function })
    }

    /// `a` where the bool `condition` is true, and otherwise `b`. They are broadcast as in [`Network::binary`].
    pub fn select(&mut self, condition: Node, a: Node, b: Node) -> Result<Node> {
        self.add_layer(Layer::Select { inputs: [condition, a, b] })
    }

    /// The channels of `input` at `indices`, which may repeat.
    pub fn select_channels(&mut self, input: Node, indices: &[usize]) -> Result<Node> {
        self.add_layer(Layer::SelectChannels { input, indices: indices.into() })
    }

    /// As [`ops::reduce_channels`](crate::ops::reduce_channels).
    pub fn reduce_channels(&mut self, input: Node, groups: ChannelGroups, reduce: ChannelReduce) -> Result<Node> {
        self.add_layer(Layer::ReduceChannels { input, reduce, size: groups.size, stride: groups.stride })
    }

    /// As [`ops::normalize_channels`](crate::ops::normalize_channels). A [`norm`](Self::norm) and an activation that
    /// follow it run in the same kernel.
    pub fn normalize_channels(
        &mut self,
        input: Node,
        ChannelGroups { size, stride }: ChannelGroups,
        norm: ChannelNorm,
        epsilon: f64,
    ) -> Result<Node> {
        self.add_layer(Layer::NormalizeChannels { input, norm, size, stride, epsilon })
    }
}
