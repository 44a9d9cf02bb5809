//! Layers that prune or merge sites, or that combine features of different site sets.

use super::{Layer, Network, Node, NodeKind, SiteSetSource};
use crate::{
    base::{Error, Result, require},
    map::Geometry,
    ops::Reduce,
    tensor::Tensor,
};

impl Network {
    /// The rows of `input` at which `mask` is nonzero, in their original order. `mask` has the same sites and one
    /// channel of bool or floats, such as a [slice](Self::slice) of the network's input, or the result of
    /// [`above`](Self::above). Nodes that are pruned by the same mask have the same sites.
    ///
    /// ```
    /// use sparsevox::{Context, DType, Device, Engine, Network, TensorView, net::{Form, Frame}};
    /// let mut network = Network::new(DType::F32, 1, &[8])?;
    /// let mask = network.above(network.input(), 2.5)?;
    /// let pruned = network.prune(network.input(), mask)?;
    /// network.output("pruned", pruned, Form::Sparse)?;
    ///
    /// let features = TensorView::new(&[4.0f32, 2.0, 3.0], &[3, 1])?.erase();
    /// let frame = Frame::Voxels { features, coords: TensorView::new(&[0, 7, 0, 2, 0, 4], &[3, 2])?, batch: 1 };
    /// let outputs = Engine::new(Device::Cpu, &network)?.run(Context::CPU, frame)?;
    /// assert_eq!(outputs[0].features.as_slice::<f32>()?, [4.0, 3.0]);
    /// # Ok::<(), sparsevox::Error>(())
    /// ```
    pub fn prune(&mut self, input: Node, mask: Node) -> Result<Node> {
        self.add_layer(Layer::Prune { inputs: [input, mask] })
    }

    /// As [`ops::merge_duplicates`](crate::ops::merge_duplicates).
    pub fn merge_duplicates(&mut self, input: Node, reduce: Reduce) -> Result<Node> {
        self.merge(input, &[], reduce)
    }

    /// For each site that `input` or any of `others` has, in coordinate order, the reduction of the rows of `input` at
    /// that site, or zeros if it has none. Only the sites of `others` are read.
    pub fn merge(&mut self, input: Node, others: &[Node], reduce: Reduce) -> Result<Node> {
        self.add_layer(Layer::Merge { input, reduce, others: others.into() })
    }

    /// As [`ops::resample`](crate::ops::resample), at the sites of `onto`.
    pub fn resample(&mut self, input: Node, onto: Node) -> Result<Node> {
        self.add_layer(Layer::Resample { input, onto })
    }

    /// [`Network::grouped_conv`] at the sites of `onto`, which must be on the output grid of `geometry`. For an
    /// [inverse](Geometry::inverse) geometry, `input` must be on the output grid of the forward geometry applied to
    /// `onto`.
    pub fn conv_onto(
        &mut self,
        input: Node,
        onto: Node,
        geometry: &Geometry,
        groups: usize,
        weight: Tensor,
        bias: Option<Tensor>,
    ) -> Result<Node> {
        let geometry = *geometry;
        self.add_weighted_layer(weight, bias, |weight, bias| Layer::ConvOnto {
            input,
            onto,
            geometry,
            groups,
            weight,
            bias,
        })
    }

    /// The sum of `inputs` over the union of their sites, in coordinate order.
    pub fn add_across(&mut self, inputs: &[Node]) -> Result<Node> {
        self.with_rollback(|network| {
            let mut total = network.merge(get_first_input(inputs)?, inputs, Reduce::Sum)?;
            for &input in &inputs[1..] {
                total = network.merge(input, inputs, Reduce::Sum).and_then(|term| network.add(total, term))?;
            }
            Ok(total)
        })
    }

    /// As [`ops::concat`](crate::ops::concat): the channel concatenation of `inputs` over the union of their sites.
    pub fn concat_across(&mut self, inputs: &[Node]) -> Result<Node> {
        self.with_rollback(|network| {
            let union = network.merge(get_first_input(inputs)?, inputs, Reduce::Sum)?;
            let parts = inputs.iter().map(|&input| network.resample(input, union)).collect::<Result<Vec<_>>>()?;
            network.concat(&parts)
        })
    }

    /// Each row of `a` [times](Self::multiply) the row of `b` that is [resampled](Self::resample) onto it.
    pub fn multiply_across(&mut self, a: Node, b: Node) -> Result<Node> {
        self.with_rollback(|network| network.resample(b, a).and_then(|factors| network.multiply(a, factors)))
    }

    /// Calls `add_layers`, and removes its layers if it fails. Those layers must have no tensors.
    fn with_rollback(&mut self, add_layers: impl FnOnce(&mut Self) -> Result<Node>) -> Result<Node> {
        let (layer_count, level_count) = (self.graph.layers.len(), self.site_sets.len());
        add_layers(self).inspect_err(|_| {
            self.graph.layers.truncate(layer_count);
            self.node_types.truncate(1 + layer_count);
            self.site_sets.truncate(level_count);
        })
    }

    /// Returns the level of `node`, which must be on a grid of `shape`.
    pub(super) fn get_level_on_grid(&self, name: &str, node: Node, shape: &[usize]) -> Result<usize> {
        let level = self.get_node_type(node)?.level;
        self.require_kind(name, level, &[NodeKind::Site])?;
        let actual = &self.site_sets[level].shape;
        require!(actual == shape, "{name}", "sites on a grid of {shape:?}", "node {} on a grid of {actual:?}", node.0);
        Ok(level)
    }

    /// Returns the level of the union of the sites of `level` and of `others`.
    pub(super) fn infer_union_level(&mut self, level: usize, others: &[Node]) -> Result<usize> {
        self.require_kind("input", level, &[NodeKind::Site])?;
        let shape = self.site_sets[level].shape.clone();
        let levels = others.iter().map(|&other| self.get_level_on_grid("inputs", other, &shape)).chain([Ok(level)]);
        let source = SiteSetSource::from_union(levels.collect::<Result<_>>()?);
        Ok(self.intern_site_set(source, &shape))
    }
}

fn get_first_input(inputs: &[Node]) -> Result<Node> {
    inputs.first().copied().ok_or_else(|| Error::argument("inputs", "at least one node", "none"))
}
