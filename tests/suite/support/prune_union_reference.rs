//! A network with pruning and union layers, and its expected outputs.

use ndarray::s;
use sparsevox::{
    Context, DType, Geometry, Host, KernelMap, Network, Result, Sites, Tensor,
    net::{Form, Node},
    ops::{self, AtSites, Reduce},
};

use crate::support::{
    network_reference::{HostInput, ReferenceModel, ReferenceNode, array_to_tensor, tensor_to_array},
    tensors::{to_device, upload},
};

const CPU: Context = Context::CPU;

impl ReferenceNode {
    /// Returns `node` with the values and sites that `op` computes from `self`.
    fn apply_op(&self, node: Node, op: impl FnOnce(AtSites<f64>) -> Result<(Tensor, Sites)>) -> Result<Self> {
        let (values, sites) = op((array_to_tensor(&self.values)?.view()?, &self.sites))?;
        Ok(Self { node, values: tensor_to_array(values)?, sites })
    }
}

impl ReferenceModel {
    /// Builds the model with pruning and union layers. Every mask is computed from values that all dtypes represent
    /// exactly, so rounding cannot change it.
    pub fn with_prune_union_layers(dtype: DType, host_input: &HostInput) -> Result<Self> {
        let (mut model, x) = Self::without_layers(dtype, host_input)?;
        let (submanifold, strided) =
            (Geometry::submanifold(&[3; 3])?, Geometry::strided(&[3; 3], &[2; 3], &[0, 1, 1])?);
        let stem = model.add_conv(&x, Some(submanifold), 16, None)?;
        let [mask_a, mask_b] = [0, 1].map(|channel| model.add_mask(&x, channel, 0.0).unwrap());
        let (a, b, pruned_input) =
            (model.add_prune(&stem, &mask_a)?, model.add_prune(&stem, &mask_b)?, model.add_prune(&x, &mask_a)?);
        let projected = model.add_conv(&pruned_input, Some(submanifold), 16, None)?;
        let a = model.add_sum(projected, &a)?;

        let pooled = model.add_pool(&x, strided, Reduce::Max)?;
        let score_mask = model.add_mask(&pooled, 2, 0.5)?;
        let pruned_pooled = model.add_prune(&pooled, &score_mask)?;
        let inverted = model.add_conv(&pruned_pooled, Some(strided.inverse()), 16, Some(&x.sites))?;
        let expanded = model.add_pool(&pruned_pooled, Geometry::transposed(&[2; 3], &[2; 3], &[0; 3])?, Reduce::Max)?;
        let score_mask = model.add_mask(&expanded, 3, 0.25)?;
        let expanded = model.add_prune(&expanded, &score_mask)?;
        let [same_level, downsampled, upsampled] =
            [(&a, &b, submanifold), (&b, &pruned_pooled, strided), (&pruned_pooled, &b, strided.inverse())]
                .map(|(from, onto, geometry)| model.add_conv_onto(from, onto, geometry).unwrap());

        let (other, gate) = (array_to_tensor(&b.values)?, array_to_tensor(&mask_b.values)?);
        let other = (other.view()?, &b.sites);
        let concatenated = a.apply_op(model.network.concat_across(&[a.node, b.node, mask_b.node])?, |a| {
            ops::concat(CPU, &[a, other, (gate.view()?, &x.sites)])
        })?;
        let product = a.apply_op(model.network.multiply_across(a.node, b.node)?, |a| {
            Ok((ops::multiply(CPU, a, other)?, a.1.clone()))
        })?;
        let sum = a.apply_op(model.network.add_across(&[a.node, b.node])?, |a| {
            let union = Sites::union(CPU, &[a.1, other.1])?;
            let mut total = Tensor::zeros(&Host, DType::F64, &[union.len(), 16])?;
            for (features, sites) in [a, other] {
                ops::scatter_add(CPU, features, union.rows_of(CPU, sites)?.erased(), total.view_mut()?)?;
            }
            Ok((total, union))
        })?;
        let sum = model.add_conv(&sum, Some(submanifold), 16, None)?;
        let gated = ReferenceNode {
            node: model.network.multiply(mask_b.node, stem.node)?,
            values: &stem.values * &mask_b.values,
            ..x.clone()
        };

        let outputs =
            [&a, &inverted, &expanded, &same_level, &downsampled, &upsampled, &concatenated, &product, &sum, &gated];
        outputs.into_iter().try_for_each(|rows| model.add_output(&format!("{:?}", rows.node), rows, Form::Sparse))?;
        model.add_output("dense", &pruned_input, Form::ChannelsFirst)?;
        for (rows, reduction) in [(&x, Reduce::Max), (&stem, Reduce::Mean), (&b, Reduce::Sum)] {
            let node = model.network.merge_duplicates(rows.node, reduction)?;
            model.add_output(
                &format!("{reduction:?}"),
                &rows.apply_op(node, |x| ops::merge_duplicates(CPU, x, reduction))?,
                Form::Sparse,
            )?;
        }
        Ok(model)
    }

    fn add_mask(&mut self, x: &ReferenceNode, channel: usize, threshold: f64) -> Result<ReferenceNode> {
        let scores = self.network.slice(x.node, channel..channel + 1)?;
        let values = x.values.slice(s![.., channel..=channel]).mapv(|value| f64::from(value > threshold));
        Ok(ReferenceNode { node: self.network.above(scores, threshold)?, values, sites: x.sites.clone() })
    }

    fn add_prune(&mut self, x: &ReferenceNode, mask: &ReferenceNode) -> Result<ReferenceNode> {
        let flags: Vec<bool> = mask.values.iter().map(|&flag| flag != 0.0).collect();
        let flags = upload(CPU, &flags, &[flags.len()])?;
        x.apply_op(self.network.prune(x.node, mask.node)?, |x| ops::prune(CPU, x, flags.view()?))
    }

    fn add_conv_onto(&mut self, x: &ReferenceNode, onto: &ReferenceNode, geometry: Geometry) -> Result<ReferenceNode> {
        let weight = self.make_random_weight(&geometry.kernel(), x.values.ncols(), 16);
        let weight = to_device(CPU, DType::F64, &weight)?;
        x.apply_op(
            self.network.conv_onto(x.node, onto.node, &geometry, 1, weight.clone(), None)?,
            |(features, sites)| {
                let map = KernelMap::new(CPU, sites, &onto.sites, &geometry)?;
                Ok((ops::conv(CPU, features, weight.view()?, &map, &Default::default())?, onto.sites.clone()))
            },
        )
    }
}

pub fn build_prune_union_network(dtype: DType) -> Result<Network> {
    Ok(ReferenceModel::with_prune_union_layers(dtype, &HostInput::random(0, 0))?.network)
}
