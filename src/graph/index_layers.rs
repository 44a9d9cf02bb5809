//! Layers that move values between the rows of different site sets, by sample, by index or by computed coordinates.

use super::{Layer, Network, Node};
use crate::{base::Result, ops::Reduce};

impl Network {
    /// The int32 coordinates of the sparse node `of`: a batch index and a position.
    pub fn coordinates(&mut self, of: Node) -> Result<Node> {
        self.add_layer(Layer::Coordinates { of })
    }

    /// The int32 index of each row of the sparse node `of`. [Resampling](Self::resample) it looks up rows by site.
    pub fn row_indices(&mut self, of: Node) -> Result<Node> {
        self.add_layer(Layer::RowIndices { of })
    }

    /// Global pooling: for each sample, the reduction of its rows of a sparse or dense node, or zeros if it has none.
    pub fn pool_samples(&mut self, input: Node, reduce: Reduce) -> Result<Node> {
        self.add_layer(Layer::PoolSamples { input, reduce })
    }

    /// For each row of the sparse or dense node `onto`, the row of its sample in `input`.
    pub fn broadcast_samples(&mut self, input: Node, onto: Node) -> Result<Node> {
        self.add_layer(Layer::BroadcastSamples { input, onto })
    }

    /// The rows of `input` at `indices`, a node with one channel of integers. A negative index counts from the last
    /// row. A frame with an index out of range is an error.
    pub fn gather_rows(&mut self, input: Node, indices: Node) -> Result<Node> {
        self.add_layer(Layer::GatherRows { inputs: [input, indices] })
    }

    /// For each row of `onto`, the reduction of the rows of `input` that have its index in `indices`, or zeros if there
    /// are none. Indices are read as in [`Network::gather_rows`].
    pub fn scatter_rows(&mut self, input: Node, indices: Node, onto: Node, reduce: Reduce) -> Result<Node> {
        self.add_layer(Layer::ScatterRows { inputs: [input, indices], onto, reduce })
    }

    /// The rows of sparse or point nodes in order, without coordinates. Stacks of nodes with the same rows have the
    /// same site set.
    pub fn stack_rows(&mut self, inputs: &[Node]) -> Result<Node> {
        self.add_layer(Layer::StackRows { inputs: inputs.into() })
    }

    /// The rows of `input` as a sparse node on a grid of `shape`. `coordinates` has the same rows, each a batch index
    /// and a position, which may repeat. A frame with a coordinate outside the grid is an error.
    pub fn assign_coordinates(&mut self, input: Node, coordinates: Node, shape: &[usize]) -> Result<Node> {
        self.add_layer(Layer::AssignCoordinates { inputs: [input, coordinates], shape: shape.into() })
    }
}
