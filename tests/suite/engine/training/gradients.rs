//! The gradients of every kind of layer, against finite differences in float64.

use fastrand::Rng;
use ndarray::{ArrayD, IxDyn};
use sparsevox::{
    Context, DType, Geometry, Network, Result, Tensor,
    gpu::OwnedGpu,
    net::{BatchNorm, Form, InputInfo, Mode, Node, NodeKind, Norm},
    ops::{
        Activation, BinaryOp, ChannelGroups, ChannelNorm, ChannelReduce, Interpolation, Padding2d, PaddingMode, Pool2d,
        Reduce, Resize2d, UnaryOp, Window2d,
    },
};

use super::fixtures::{BATCH_SIZE, Batch, Builder, Model, SHAPE, assert_vectors_close, build_unet, make_loss_weights};
use crate::support::{
    gpu::select_conv_dtype,
    harness::limit_iterations,
    tensors::{make_random_values, to_device, to_f64},
};

trials! {
    cpu_and_gpu: unet_gradients_are_exact, gradients_with_duplicate_sites_are_exact, eval_mode_gradients_are_exact,
        gradients_of_recomputed_values_are_exact,
        channel_layer_gradients_are_exact, site_layer_gradients_are_exact, index_layer_gradients_are_exact,
        assigned_site_gradients_are_exact, dense_layer_gradients_are_exact, mixed_precision_matches_float64;
    with_seeds: random_network_gradients_are_exact;
    gpu_only: wide_layers_match_float64_in_every_step;
}

fn compute_loss(model: &mut Model, batch: &Batch) -> Result<f64> {
    let (outputs, _) = model.run_forward(batch, false)?;
    let (values, weights) = (model.download_outputs(&outputs)?, make_loss_weights(&outputs));
    Ok(values.iter().flatten().zip(weights.iter().flatten()).map(|(value, weight)| value * weight).sum())
}

/// Returns the host `tensor` plus `change`.
fn perturb_tensor(tensor: &Tensor, change: &ArrayD<f64>) -> Result<Tensor> {
    let values = ArrayD::from_shape_vec(tensor.shape(), to_f64(Context::CPU, tensor)?).unwrap();
    to_device(Context::CPU, DType::F64, &(values + change))
}

/// Compares the gradient of each parameter and input, along a random direction, with a central difference on the CPU.
/// `other_inputs` are the first of the network's further inputs.
fn check_gradients(
    context: Context,
    network: &Network,
    other_inputs: &[Node],
    batch: &Batch,
    mode: Mode,
) -> Result<()> {
    const STEP: f64 = 1e-6;
    let (mut model, mut reference) =
        (Model::new(context, network, other_inputs)?, Model::new(Context::CPU, network, &[])?);
    (model.mode, reference.mode) = (mode, mode);
    // This step leaves NaN in the padding rows of the next.
    let mut poisoned = Batch { tensors: batch.tensors.clone(), ..Batch::new(network, 9, 4 * batch.sites.len(), false) };
    poisoned.features.fill(f64::NAN);
    model.run_step(&poisoned).and_then(|_| model.reset_statistics())?;
    let (outputs, gradients) = model.run_step(batch)?;
    let (expected_outputs, _) = reference.run_forward(batch, false)?;
    assert_vectors_close(&model.download_outputs(&outputs)?, &reference.download_outputs(&expected_outputs)?, 1e-11);

    let (parameters, mut rng) = (reference.parameters.clone(), Rng::with_seed(3));
    for (index, gradient) in gradients.parameters.iter().chain(&gradients.inputs).enumerate() {
        // An absent gradient must be zero.
        let shape = parameters.get(index).map_or(batch.features.shape(), Tensor::shape);
        let gradient = &gradient.clone().map_or_else(|| Tensor::zeros(&context, DType::F64, shape), Ok)?;
        let direction = make_random_values(&mut rng, DType::F64, IxDyn(gradient.shape()));
        let mut compute_perturbed_loss = |step: f64| {
            let (mut batch, change) = (batch.clone(), &direction * step);
            reference.parameters = parameters.clone();
            match index.checked_sub(parameters.len()) {
                None => reference.parameters[index] = perturb_tensor(&parameters[index], &change)?,
                Some(0) => batch.features += &change,
                Some(input) => batch.tensors[input - 1] = perturb_tensor(&batch.tensors[input - 1], &change)?,
            }
            compute_loss(&mut reference, &batch)
        };
        let expected = (compute_perturbed_loss(STEP)? - compute_perturbed_loss(-STEP)?) / (2.0 * STEP);
        let actual: f64 = to_f64(context, gradient)?.iter().zip(&direction).map(|(a, b)| a * b).sum();
        assert!(
            (actual - expected).abs() <= 1e-6 * (1.0 + expected.abs()),
            "leaf {index}: {actual}, expected {expected}"
        );
    }
    Ok(())
}

fn check_network(context: Context, network: &Network) -> Result<()> {
    check_gradients(context, network, &[], &Batch::new(network, 0, 60, false), Mode::Train)
}

/// Adds each of `nodes` as an output.
fn finish_network(builder: Builder, nodes: &[Node]) -> Result<Network> {
    let mut network = builder.network;
    for (index, &node) in nodes.iter().enumerate() {
        let form = match network.get_kind(node)? {
            NodeKind::Site => Form::Sparse,
            NodeKind::Point => Form::Features,
            _ => [Form::ChannelsFirst, Form::ChannelsLast][index % 2],
        };
        network.output(&format!("output{index}"), node, form)?;
    }
    Ok(network)
}

fn unet_gradients_are_exact(context: Context) -> Result<()> {
    check_network(context, &build_unet(DType::F64, 4, Activation::Relu)?)
}

fn gradients_with_duplicate_sites_are_exact(context: Context) -> Result<()> {
    let network = build_unet(DType::F64, 4, Activation::Relu)?;
    check_gradients(context, &network, &[], &Batch::new(&network, 0, 60, true), Mode::Train)
}

fn eval_mode_gradients_are_exact(context: Context) -> Result<()> {
    let network = build_unet(DType::F64, 4, Activation::Relu)?;
    check_gradients(context, &network, &[], &Batch::new(&network, 0, 60, false), Mode::Eval)
}

/// The parameters are larger than the activations, so the forward pass keeps as little as it can.
fn gradients_of_recomputed_values_are_exact(context: Context) -> Result<()> {
    let mut builder = Builder::new(DType::F64, 4, &SHAPE)?;
    let stem = builder.add_conv(builder.network.input(), &Geometry::submanifold(&[7, 7])?, 16)?;
    let stem = builder.add_batch_norm(stem, Activation::Relu)?;
    let first = builder.add_residual_block(stem, 16, Activation::Relu)?;
    let second = builder.add_residual_block(first, 16, Activation::Silu)?;
    let joined = builder.network.concat(&[second, first])?;
    let mut x = builder.add_batch_norm(joined, Activation::Relu)?;
    let dilated = Geometry::strided(&[3, 2], &[2, 2], &[2, 0])?.with_dilation(&[2, 1])?;
    for geometry in [dilated, Geometry::transposed(&[3, 1], &[2, 1], &[1, 0])?] {
        x = builder.add_conv(x, &geometry, 16)?;
    }
    check_network(context, &finish_network(builder, &[x])?)
}

fn channel_layer_gradients_are_exact(context: Context) -> Result<()> {
    let mut builder = Builder::new(DType::F64, 4, &SHAPE)?;
    let (input, geometry) = (builder.network.input(), Geometry::submanifold(&[3, 3])?);
    let (depthwise, grouped) = (builder.add_parameter(&[4, 3, 3, 1])?, builder.add_parameter(&[4, 3, 3, 2])?);
    let (scale, shift, layer_scale) =
        (builder.add_parameter(&[4])?, builder.add_parameter(&[4])?, builder.add_parameter(&[4])?);
    let (constant_weight, running) = (builder.make_values(&[4, 4], 0.0)?, builder.make_batch_norm(4, None)?.norm);

    // Two blocks share the depthwise weight, the norm and the layer scale.
    let mut x = input;
    for _ in 0..2 {
        let network = &mut builder.network;
        let y = network.grouped_conv(x, &geometry, 4, depthwise.clone(), Some(shift.clone()))?;
        let y = network.normalize_channels(y, ChannelGroups { size: 4, stride: 1 }, ChannelNorm::Layer, 1e-3)?;
        let y = network.norm(y, Norm { scale: Some(scale.clone()), shift: Some(shift.clone()), ..Norm::default() })?;
        let y = builder.add_linear(y, 8)?;
        let y = builder.network.activation(y, Activation::Gelu)?;
        let y = builder.network.dropout(y, 0.25)?;
        let y = builder.add_linear(y, 4)?;
        let factor = builder.network.add_constant(layer_scale.clone(), DType::F64)?;
        let y = builder.network.multiply(y, factor)?;
        x = builder.network.add(x, y)?;
    }

    let network = &mut builder.network;
    let y = network.grouped_conv(x, &geometry, 2, grouped, None)?;
    let y = network.add(y, input)?;
    let y = network.linear(y, constant_weight, None)?;
    let frozen = network.norm(y, running.clone())?;
    let frozen = network.activation(frozen, Activation::Silu)?;
    let scaled = network.norm(y, Norm { mean: None, ..running })?;
    let untracked =
        network.batch_norm(y, BatchNorm { norm: Norm { epsilon: 1e-3, ..Norm::default() }, ..Default::default() })?;
    let untracked = network.add(untracked, x)?;

    let pairs = ChannelGroups { size: 2, stride: 2 };
    let (left, middle) = (network.slice(x, 0..2)?, network.slice(x, 1..3)?);
    let maxima = network.reduce_channels(x, pairs, ChannelReduce::Max)?;
    let (gate, selected) = (network.slice(y, 3..4)?, network.select_channels(x, &[3, 0, 3])?);
    let gate = network.unary(gate, UnaryOp::Sin)?;
    let gated = network.multiply(selected, gate)?;
    let is_less = network.binary(left, middle, BinaryOp::Less)?;
    let chosen = network.select(is_less, middle, maxima)?;
    let row = network.add_constant(layer_scale, DType::F64)?;
    let joined = network.concat(&[gated, row, chosen, left])?;
    let softmax = network.normalize_channels(y, pairs, ChannelNorm::Softmax, 0.0)?;
    check_network(context, &finish_network(builder, &[frozen, scaled, untracked, joined, softmax, x, x])?)
}

fn site_layer_gradients_are_exact(context: Context) -> Result<()> {
    let mut builder = Builder::new(DType::F64, 4, &SHAPE)?;
    let (input, strided) = (builder.network.input(), Geometry::strided(&[3, 3], &[2, 2], &[1, 1])?);
    let x = builder.add_linear(input, 3)?;
    let mut outputs = Vec::new();
    for reduce in [Reduce::Sum, Reduce::Mean, Reduce::Max] {
        outputs.push(builder.network.pool(x, &Geometry::strided(&[2, 2], &[2, 2], &[0, 0])?, reduce)?);
        let pooled = builder.network.pool_samples(x, reduce)?;
        outputs.push(builder.network.broadcast_samples(pooled, x)?);
    }
    outputs.push(builder.network.first_max_pool(x, &strided)?);
    let score = builder.network.slice(input, 0..1)?;
    let mask = builder.network.above(score, 0.0)?;
    let pruned = builder.network.prune(x, mask)?;
    let pruned = builder.add_batch_norm(pruned, Activation::Tanh)?;
    let dilated = builder.add_conv(pruned, &Geometry::transposed(&[3, 3], &[1, 1], &[1, 1])?, 3)?;
    let coarse = builder.add_conv(x, &strided, 2)?;
    let weight = builder.add_weight(pruned, &[3, 3], 2)?;
    let network = &mut builder.network;
    outputs.push(network.conv_onto(pruned, coarse, &strided, 1, weight, None)?);
    outputs.extend([coarse, network.add_across(&[x, dilated])?, network.multiply_across(x, dilated)?]);
    check_network(context, &finish_network(builder, &outputs)?)
}

fn add_input(network: &mut Network, name: &str, kind: NodeKind, channels: usize, dtype: DType) -> Result<Node> {
    network.add_input(InputInfo { name: name.into(), kind, channels, dtype, shape: Vec::new(), voxel_field: None })
}

fn index_layer_gradients_are_exact(context: Context) -> Result<()> {
    const POINT_COUNT: usize = 50;
    let mut builder = Builder::new(DType::F64, 4, &SHAPE)?;
    let points = add_input(&mut builder.network, "points", NodeKind::Point, 4, DType::F64)?;
    let condition = add_input(&mut builder.network, "condition", NodeKind::Sample, 4, DType::F64)?;
    let indices = add_input(&mut builder.network, "indices", NodeKind::Point, 1, DType::I64)?;
    let input = builder.network.input();
    let gathered = builder.network.gather_rows(input, indices)?;
    let sum = builder.network.add(gathered, points)?;
    let hidden = builder.add_linear(sum, 4)?;
    let hidden = builder.add_batch_norm(hidden, Activation::Elu(1.0))?;
    let embedding = builder.add_linear(condition, 4)?;
    let mut outputs = vec![builder.network.broadcast_samples(embedding, input)?];
    for reduce in [Reduce::Sum, Reduce::Mean, Reduce::Max] {
        outputs.push(builder.network.scatter_rows(hidden, indices, input, reduce)?);
    }
    let stacked = builder.network.stack_rows(&[input, hidden, outputs[1]])?;
    outputs.push(builder.add_batch_norm(stacked, Activation::None)?);

    let mut rng = Rng::with_seed(5);
    let tensors = vec![
        builder.make_values(&[POINT_COUNT, 4], 0.0)?,
        builder.make_values(&[BATCH_SIZE, 4], 0.0)?,
        Tensor::from_vec((0..POINT_COUNT).map(|_| rng.i64(-20..20)).collect(), &[POINT_COUNT, 1])?,
    ];
    let network = finish_network(builder, &outputs)?;
    let batch = Batch { tensors, ..Batch::new(&network, 0, 60, false) };
    check_gradients(context, &network, &[points, condition], &batch, Mode::Train)
}

/// The sites have duplicates. A network that merges them has a plan on a GPU, and one that convolves them has none.
fn assigned_site_gradients_are_exact(context: Context) -> Result<()> {
    for is_merged in [true, false] {
        let mut builder = Builder::new(DType::F64, 4, &SHAPE)?;
        let x = builder.add_linear(builder.network.input(), 4)?;
        let network = &mut builder.network;
        let (coordinates, divisors) = (network.coordinates(x)?, Tensor::from_vec(vec![1, 4, 4], &[3])?);
        let divisors = network.add_constant(divisors, DType::I32)?;
        let coordinates = network.binary(coordinates, divisors, BinaryOp::FloorDivide)?;
        let assigned = network.assign_coordinates(x, coordinates, &[10, 10])?;
        let x = if is_merged { network.merge_duplicates(assigned, Reduce::Mean)? } else { assigned };
        let output = builder.add_conv(x, &Geometry::submanifold(&[3, 3])?, 4)?;
        check_network(context, &finish_network(builder, &[output])?)?;
    }
    Ok(())
}

fn dense_layer_gradients_are_exact(context: Context) -> Result<()> {
    let mut builder = Builder::new(DType::F64, 2, &[2, 7, 6])?;
    let map = builder.network.to_dense(builder.network.input(), Some(0))?;
    let embedding = builder.add_parameter(&[7, 6, 4])?;
    let embedding = builder.network.add_constant(embedding, DType::F64)?;
    let map = builder.network.add(map, embedding)?;
    let padded = Window2d { padding: [[1; 2]; 2], ..Window2d::new([3, 3]) };
    let mut add_conv2d = |input, window: Window2d, group_count: usize| {
        let weight = builder.add_parameter(&[4, window.kernel[0], window.kernel[1], 4 / group_count])?;
        let bias = builder.add_parameter(&[4])?;
        builder.network.conv2d(input, window, group_count, weight, Some(bias))
    };
    let (x, grouped) = (add_conv2d(map, padded, 1)?, add_conv2d(map, padded, 2)?);
    let coarse = add_conv2d(x, Window2d { stride: [2, 2], ..padded }, 1)?;
    let fine = add_conv2d(coarse, Window2d { stride: [2, 2], transposed: true, ..Window2d::new([2, 2]) }, 1)?;
    let fine = builder.add_batch_norm(fine, Activation::Relu)?;
    let fine = builder.add_linear(fine, 3)?;
    let network = &mut builder.network;
    let outputs = [
        fine,
        network.add(grouped, map)?,
        network.pool2d(x, Pool2d::Max { window: padded, ceil_mode: false })?,
        network.pad2d(x, Padding2d { amounts: [[2, 0], [-1, 1]], mode: PaddingMode::Reflect })?,
        network.resize2d(
            x,
            Resize2d {
                size: Some([9, 4]),
                scale_factors: None,
                mode: Interpolation::Bilinear { align_corners: false },
            },
        )?,
        network.pool_samples(x, Reduce::Mean)?,
    ];
    check_network(context, &finish_network(builder, &outputs)?)
}

/// Adds a random layer of 4 channels, whose operands are two of `nodes`, usually recent ones.
fn add_random_layer(builder: &mut Builder, rng: &mut Rng, nodes: &[Node]) -> Result<Node> {
    let [a, b] = [2, 6].map(|window| nodes[rng.usize(nodes.len().saturating_sub(window)..nodes.len())]);
    let network = &mut builder.network;
    match rng.u8(..16) {
        0..3 => builder.add_conv(a, &Geometry::submanifold(&[3, 3])?, 4),
        3..6 => builder.add_batch_norm(a, Activation::None),
        6..9 => network.add(a, b),
        9..11 => network.activation(a, if rng.bool() { Activation::Relu } else { Activation::Tanh }),
        11 => network.concat(&[a, b]).and_then(|joined| network.slice(joined, 2..6)),
        12 => network.dropout(b, 0.25),
        13 => builder.add_linear(b, 4),
        14 => builder.make_batch_norm(4, None).and_then(|batch_norm| builder.network.norm(a, batch_norm.norm)),
        _ => network.normalize_channels(a, ChannelGroups { size: 4, stride: 1 }, ChannelNorm::Rms, 0.1),
    }
}

/// Which values are fused, saved or computed again depends on all readers of a node.
fn random_network_gradients_are_exact(context: Context, rng: &mut Rng) -> Result<()> {
    let mut builder = Builder::new(DType::F64, 4, &SHAPE)?;
    let mut nodes = vec![builder.network.input()];
    for _ in 0..24 {
        nodes.push(add_random_layer(&mut builder, rng, &nodes)?);
    }
    check_network(context, &finish_network(builder, &[nodes[24], nodes[rng.usize(..24)], nodes[rng.usize(12..24)]])?)
}

/// A smooth activation keeps rounding from changing which units pass a gradient.
fn mixed_precision_matches_float64(context: Context) -> Result<()> {
    let network = build_unet(DType::F64, 16, Activation::Silu)?;
    let batch = Batch::new(&network, 0, 100, false);
    let expected = Model::new(Context::CPU, &network, &[])?.download_step(&batch)?;
    for (dtype, tolerance) in [(DType::F32, 2e-5), (DType::F16, 1e-2), (DType::BF16, 8e-2)] {
        if select_conv_dtype(context, dtype) != dtype {
            continue;
        }
        let mut model = Model::new(context, &build_unet(dtype, 16, Activation::Silu)?, &[])?;
        let (outputs, gradients) = model.run_step(&batch)?;
        assert!(outputs.iter().all(|output| output.features.dtype() == dtype));
        assert!(
            gradients
                .buffers
                .iter()
                .chain(gradients.inputs.iter().flatten())
                .all(|tensor| tensor.dtype() == DType::F32)
        );
        assert_vectors_close(
            &[model.download_outputs(&outputs)?, model.download_gradients(&gradients)?].concat(),
            &expected,
            tolerance,
        );
    }
    Ok(())
}

/// These layers use the tensor core kernels, and run long enough for the branches of the graph to overlap.
fn wide_layers_match_float64_in_every_step(gpu: &OwnedGpu) -> Result<()> {
    let [reference, network] = [DType::F64, DType::F16].map(|dtype| build_unet(dtype, 64, Activation::Silu).unwrap());
    let (mut model, batch) = (Model::new(gpu.into(), &network, &[])?, Batch::new(&network, 0, 3000, false));
    let first = model.download_step(&batch)?;
    assert_vectors_close(&first, &Model::new(Context::CPU, &reference, &[])?.download_step(&batch)?, 1e-2);
    for _ in 1..limit_iterations(20) {
        assert!(model.download_step(&batch)? == first);
    }
    Ok(())
}
