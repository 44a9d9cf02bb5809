//! Validation of the layers and outputs that are added to a network.

use sparsevox::{
    DType, Device, Engine, Geometry, Host, Network, Result, Tensor,
    net::{Form, NodeKind, View, Voxelizer},
    ops::{Activation, Reduce},
};

use crate::support::{assertions::assert_error_contains, network_reference::build_converting_network};

trials! {
    cpu_only: invalid_layers_are_rejected, invalid_prune_and_union_layers_are_rejected, invalid_views_are_rejected,
        equally_derived_nodes_share_their_rows, fixed_batch_size_permits_explicit_reshapes, names_are_parsed;
}

fn equally_derived_nodes_share_their_rows() -> Result<()> {
    let mut network = Network::new(DType::F32, 4, &[8, 8])?;
    let (x, strided) = (network.input(), Geometry::strided(&[2, 2], &[2, 2], &[0, 0])?);
    let pooled = [network.pool(x, &strided, Reduce::Max)?, network.pool(x, &strided, Reduce::Sum)?];
    let pooled = network.concat(&pooled)?;
    let upsampled = network.grouped_inverse_conv(pooled, 2, Tensor::zeros(&Host, DType::F32, &[6, 2, 2, 4])?, None)?;
    let (joined, mask) = (network.concat(&[upsampled, x])?, network.slice(x, 0..1)?);
    let pruned = [network.prune(x, mask)?, network.prune(joined, mask)?];
    let pruned = network.concat(&pruned)?;
    let merged = [network.merge(pruned, &[x], Reduce::Sum)?, network.merge(x, &[pruned, pruned], Reduce::Sum)?];
    let merged = network.concat(&merged)?;
    assert_eq!((network.get_kind(merged)?, network.get_channel_count(merged)?), (NodeKind::Site, 18));
    let dense = network.to_dense(merged, Some(0))?;
    let dense = network.cast(dense, DType::I64)?;
    assert_eq!((network.get_kind(dense)?, network.get_dtype(dense)?), (NodeKind::Dense, DType::I64));
    assert_eq!(network.get_channel_count(dense)?, 18 * 8);
    Ok(())
}

fn fixed_batch_size_permits_explicit_reshapes() -> Result<()> {
    let mut network = Network::new(DType::F32, 2, &[3])?;
    let (x, views) = (network.input(), [View::Reshape(vec![12])]);
    assert_error_contains(network.add_output_with_views("y", x, Form::ChannelsFirst, &views), &["size of -1"]);
    assert_error_contains(network.set_fixed_batch_size(0), &["batch_size", "at least 1"]);
    network.set_fixed_batch_size(2)?;
    network.add_output_with_views("y", x, Form::ChannelsFirst, &views)?;
    assert_error_contains(network.set_fixed_batch_size(3), &["18 elements"]);
    assert_eq!(network.fixed_batch_size(), Some(2));
    Ok(())
}

fn names_are_parsed() -> Result<()> {
    assert_eq!("channels_last".parse::<Form>()?, Form::ChannelsLast);
    assert_error_contains("dense".parse::<Form>(), &["form", "dense", "channels_first"]);
    assert_eq!(Activation::from_name("LeakyRelu", &[0.5])?, Activation::LeakyRelu(0.5));
    assert_error_contains(Activation::from_name("Relu", &[0.5]), &["Sigmoid", "Relu with [0.5]"]);
    Ok(())
}

fn invalid_layers_are_rejected() -> Result<()> {
    let mut network = Network::new(DType::F32, 4, &[8, 8])?;
    let (x, zeros) = (network.input(), |shape: &[usize]| Tensor::zeros(&Host, DType::F32, shape).unwrap());
    let strided = Geometry::strided(&[2, 2], &[2, 2], &[0, 0])?;
    assert_error_contains(Engine::new(Device::Cpu, &network), &["at least one output"]);
    assert_error_contains(
        network.conv(x, &strided, zeros(&[8, 2, 2, 3]), None),
        &["1.weight", "[_, 2, 2, 4]", "[8, 2, 2, 3]"],
    );
    assert_error_contains(
        network.conv(x, &strided, zeros(&[8, 2, 2, 4]), Some(zeros(&[7]))),
        &["1.bias", "[8]", "[7]"],
    );
    assert_error_contains(network.conv(x, &strided.inverse(), zeros(&[8, 2, 2, 4]), None), &["geometry", "inverse"]);
    for (groups, message) in
        [(0, "4 input channels"), (3, "4 input channels"), (2, "7 output channels"), (4, "[_, 2, 2, 1]")]
    {
        assert_error_contains(network.grouped_conv(x, &strided, groups, zeros(&[7, 2, 2, 2]), None), &[message]);
    }
    assert_error_contains(network.inverse_conv(x, zeros(&[8, 2, 2, 4]), None), &["strided or transposed"]);
    let (downsampled, six_channels) =
        (network.conv(x, &strided, zeros(&[4, 2, 2, 4]), None)?, network.linear(x, zeros(&[6, 4]), None)?);
    assert_error_contains(network.add(x, downsampled), &["the same sites"]);
    assert_error_contains(network.add(x, six_channels), &["4 and 6"]);
    assert_error_contains(network.concat(&[]), &["at least one"]);
    assert_error_contains(Network::new(DType::F32, 4, &[8, 8])?.output("y", downsampled, Form::Sparse), &["node 1"]);
    let voxelizer =
        Voxelizer { voxel_size: vec![1.0; 2], range: vec![0.0, 0.0, 9.0, 8.0], max_points: None, max_voxels: None };
    assert_error_contains(network.set_voxelizer(voxelizer), &["[8, 8]", "[8, 9]"]);
    network.output("y", downsampled, Form::Sparse)?;
    assert_error_contains(network.output("y", x, Form::Sparse), &["no other output"]);
    assert_eq!(format!("{:?}", Engine::new(Device::Cpu, &network)?), "engine of 1 steps and 1 maps in float32 on cpu");
    Ok(())
}

fn invalid_prune_and_union_layers_are_rejected() -> Result<()> {
    let mut network = Network::new(DType::F32, 4, &[8, 8])?;
    let (x, strided) = (network.input(), Geometry::strided(&[2, 2], &[2, 2], &[0, 0])?);
    let (pooled, two_channels, flags) =
        (network.pool(x, &strided, Reduce::Max)?, network.slice(x, 0..2)?, network.slice(x, 3..4)?);
    let (merged, weight) =
        (network.merge_duplicates(pooled, Reduce::Sum)?, Tensor::zeros(&Host, DType::F32, &[4, 2, 2, 4])?);
    let before = format!("{network:?}");
    assert_error_contains(network.slice(x, 3..5), &["channels", "4", "3..5"]);
    assert_error_contains(network.slice(x, 2..2), &["channels", "2..2"]);
    assert_error_contains(network.above(x, f64::NAN), &["threshold", "NaN"]);
    assert_error_contains(network.prune(x, two_channels), &["mask", "one channel", "2"]);
    assert_error_contains(network.prune(pooled, flags), &["the same sites"]);
    assert_error_contains(network.multiply(x, two_channels), &["4 and 2"]);
    assert_error_contains(network.multiply_across(x, two_channels), &["4 and 2"]);
    assert_error_contains(network.add_across(&[x, two_channels]), &["4 and 2"]);
    assert_error_contains(network.add_across(&[]), &["at least one"]);
    assert_error_contains(network.concat_across(&[x, pooled]), &["inputs", "[8, 8]", "[4, 4]"]);
    assert_error_contains(network.resample(x, pooled), &["onto", "[8, 8]", "[4, 4]"]);
    assert_error_contains(network.conv_onto(x, x, &strided, 1, weight.clone(), None), &["onto", "[4, 4]", "[8, 8]"]);
    assert_error_contains(
        network.conv_onto(x, x, &strided.inverse(), 1, weight.clone(), None),
        &["input", "[4, 4]", "[8, 8]"],
    );
    assert_error_contains(network.inverse_conv(merged, weight, None), &["strided or transposed", "merged"]);
    assert_eq!(format!("{network:?}"), before);
    Ok(())
}

fn invalid_views_are_rejected() -> Result<()> {
    let mut network = build_converting_network()?;
    for (form, view, message) in [
        (Form::ChannelsFirst, View::Reshape(vec![6]), "one size of -1"),
        (Form::ChannelsFirst, View::Reshape(vec![-1, 4]), "6 elements"),
        (Form::ChannelsFirst, View::Reshape(vec![-1, 0]), "6 elements"),
        (Form::ChannelsFirst, View::Permute(vec![0, 1, 7]), "a permutation"),
        (Form::Sparse, View::Permute(vec![1, 0]), "views"),
    ] {
        assert_error_contains(network.add_output_with_views("invalid", network.input(), form, &[view]), &[message]);
    }
    assert_error_contains(network.output("invalid", network.input(), Form::Vector), &["1 channel", "2"]);
    network.output("valid", network.input(), Form::Sparse)
}
