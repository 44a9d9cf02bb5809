//! The steps that fusion produces. The suite checks their results.

use super::*;
use crate::{
    cpu::Host,
    graph::{Form, Node, Norm},
    ops::{BinaryOp, UnaryOp, Window2d},
};

fn make_zeros(shape: &[usize]) -> Result<Tensor> {
    Tensor::zeros(&Host, DType::F32, shape)
}

/// The steps that launch kernels.
fn list_kernel_steps(program: &Program) -> Vec<&Step> {
    program.steps.iter().filter(|step| !matches!(step.op, Op::Slice(_) | Op::Constant(_))).collect()
}

#[test]
fn residual_block_fuses_into_two_steps_with_one_map() -> Result<()> {
    let mut network = Network::new(DType::F16, 4, &[8, 8])?;
    let (geometry, mut x) = (Geometry::submanifold(&[3, 3])?, network.input());
    for is_last in [false, true] {
        x = network.conv(x, &geometry, make_zeros(&[4, 3, 3, 4])?, Some(make_zeros(&[4])?))?;
        x = network.norm(x, Norm { variance: Some(make_zeros(&[4])?), epsilon: 0.25, ..Norm::default() })?;
        x = if is_last { network.add(x, network.input())? } else { x };
        x = network.activation(x, Activation::Relu)?;
    }
    network.pool(x, &Geometry::strided(&[2, 2], &[2, 2], &[0, 0])?, Reduce::Max)?;
    network.output("x", x, Form::Sparse)?;
    let program = Program::new(&network, false, Ok)?;
    assert_eq!((program.steps.len(), program.map_keys.len()), (2, 1));
    let Step { affine: Some([scale, _]), residual: Some(0), activation: Activation::Relu, .. } = &program.steps[1]
    else {
        panic!("the epilogue is not fused")
    };
    assert_eq!(scale.as_slice::<f32>()?, [2.0; 4]);
    Ok(())
}

#[test]
fn elementwise_chain_is_one_step() -> Result<()> {
    let mut network = Network::new(DType::F16, 4, &[8])?;
    let half = network.add_scalar(0.5, DType::F16)?;
    let mut x = network.select_channels(network.input(), &[3, 2, 1, 0])?;
    x = network.binary(x, half, BinaryOp::Multiply)?;
    x = network.norm(x, Norm { shift: Some(make_zeros(&[4])?), ..Norm::default() })?;
    x = network.unary(x, UnaryOp::Exp)?;
    x = network.multiply(x, x)?;
    x = network.binary(x, half, BinaryOp::Maximum)?;
    x = network.add(x, network.input())?;
    network.output("x", x, Form::Features)?;
    assert_eq!(list_kernel_steps(&Program::new(&network, true, Ok)?).len(), 1);
    Ok(())
}

#[test]
fn layer_norm_under_autocast_is_one_step() -> Result<()> {
    let mut network = Network::new(DType::F16, 4, &[8])?;
    let mut x = network.linear(network.input(), make_zeros(&[4, 4])?, None)?;
    x = network.cast(x, DType::F32)?;
    x = network.normalize_channels(x, ChannelGroups { size: 4, stride: 1 }, ChannelNorm::Layer, 1e-5)?;
    x = network.norm(x, Norm { shift: Some(make_zeros(&[4])?), ..Norm::default() })?;
    x = network.cast(x, DType::F16)?;
    network.output("x", x, Form::Features)?;
    assert_eq!(Program::new(&network, true, Ok)?.steps.len(), 2);
    Ok(())
}

fn add_conv2d(network: &mut Network, input: Node, channels: usize, size: usize) -> Result<Node> {
    let window = Window2d { padding: [[size / 2; 2]; 2], ..Window2d::new([size; 2]) };
    let weight = make_zeros(&[channels, size, size, network.get_channel_count(input)?])?;
    network.conv2d(input, window, 1, weight, Some(make_zeros(&[channels])?))
}

#[test]
fn parallel_heads_are_two_convolutions_and_concatenations_copy_nothing() -> Result<()> {
    let mut network = Network::new(DType::F16, 4, &[2, 8, 8])?;
    let map = network.to_dense(network.input(), Some(0))?;
    let scales = [add_conv2d(&mut network, map, 8, 1)?, add_conv2d(&mut network, map, 8, 3)?];
    let neck = network.concat(&scales)?;
    let mut heads = Vec::new();
    for channels in [1, 3, 2] {
        let hidden = add_conv2d(&mut network, neck, 64, 3)?;
        let hidden = network.activation(hidden, Activation::Relu)?;
        heads.push(add_conv2d(&mut network, hidden, channels, 3)?);
    }
    let output = network.concat(&heads)?;
    network.output("heads", output, Form::ChannelsFirst)?;
    let program = Program::new(&network, true, Ok)?;
    let steps = list_kernel_steps(&program);
    let widths: Vec<_> = steps.iter().map(|step| program.node_types[step.output].channels).collect();
    assert_eq!(widths, [8, 8, 8, 16, 192, 6]);
    assert_eq!([steps[1].destination, steps[2].destination], [Some((neck.0, 0)), Some((neck.0, 8))]);
    Ok(())
}

#[test]
fn sparse_convolutions_write_aligned_parts_in_place_on_the_gpu() -> Result<()> {
    let mut network = Network::new(DType::F16, 4, &[8, 8])?;
    let (geometry, input) = (Geometry::submanifold(&[3, 3])?, network.input());
    let parts = [16, 5, 3].map(|c_out| network.conv(input, &geometry, make_zeros(&[c_out, 3, 3, 4])?, None));
    let output = network.concat(&parts.into_iter().collect::<Result<Vec<_>>>()?)?;
    network.output("x", output, Form::Sparse)?;
    for (is_gpu, expected) in [(true, [Some(0), Some(16), None]), (false, [None; 3])] {
        let program = Program::new(&network, is_gpu, Ok)?;
        assert_eq!([0, 1, 2].map(|index| program.steps[index].destination.map(|(_, start)| start)), expected);
    }
    Ok(())
}

#[test]
fn linear_layers_fuse_in_pairs_unless_the_hidden_features_are_used() -> Result<()> {
    let mut network = Network::new(DType::F16, 32, &[8, 8])?;
    let mut nodes = vec![network.input()];
    for [c_out, c_in] in [[128, 32], [64, 128], [64, 64], [32, 64]] {
        nodes.push(network.linear(nodes[nodes.len() - 1], make_zeros(&[c_out, c_in])?, None)?);
    }
    network.output("x", nodes[4], Form::Sparse)?;
    let list_fused = |network: &Network, is_gpu| -> Result<Vec<bool>> {
        Ok(Program::new(network, is_gpu, Ok)?.steps.iter().map(|step| matches!(step.op, Op::Mlp(..))).collect())
    };
    assert_eq!(list_fused(&network, true)?, [true, true]);
    assert_eq!(list_fused(&network, false)?, [false; 4]);
    network.output("hidden", nodes[1], Form::Sparse)?;
    assert_eq!(list_fused(&network, true)?, [false, true, false]);
    Ok(())
}
