//! Weights that are read, and gradients that are stored, in several batches.

use sparsevox::{Context, DType, Geometry, Network, Result, Tensor, gpu::OwnedGpu, net::Form, ops::Activation};

use super::fixtures::{Batch, Builder, Model, SHAPE, assert_vectors_close, copy_all, make_loss_weights};
use crate::support::tensors::{to_device, to_f64};

trials! {
    cpu_and_gpu: large_weights_have_the_gradients_of_finite_differences, weights_may_move_between_the_passes;
    gpu_only: arena_has_no_copy_of_all_weights;
}

/// A float64 weight has 1.1 MiB. One is constant, and one is shared by the first and the last layer. The first
/// parameter has 3 elements, so the other gradients are misaligned. The second output skips the last two layers.
fn build_wide_network() -> Result<Network> {
    const CHANNELS: usize = 128;
    let (mut builder, geometry) = (Builder::new(DType::F64, 4, &SHAPE)?, Geometry::submanifold(&[3, 3])?);
    let bias = builder.add_parameter(&[3])?;
    let stem = builder.add_conv(builder.network.input(), &geometry, CHANNELS)?;
    let shared = builder.add_weight(stem, &[3, 3], CHANNELS)?;
    let constant = builder.make_values(&[CHANNELS, 3, 3, CHANNELS], 0.0)?;
    let mut x = builder.network.conv(stem, &geometry, shared.clone(), None)?;
    x = builder.add_batch_norm(x, Activation::Sigmoid)?;
    x = builder.network.conv(x, &geometry, constant, None)?;
    x = builder.add_conv(x, &geometry, CHANNELS)?;
    let middle = builder.add_batch_norm(x, Activation::Sigmoid)?;
    x = builder.network.conv(middle, &geometry, shared, None)?;
    let head = builder.add_weight(x, &[], 3)?;
    x = builder.network.linear(x, head, Some(bias))?;
    builder.network.output("head", x, Form::Sparse)?;
    builder.network.output("middle", middle, Form::Sparse).map(|()| builder.network)
}

fn large_weights_have_the_gradients_of_finite_differences(context: Context) -> Result<()> {
    const STEP: f64 = 1e-6;
    let network = build_wide_network()?;
    let (mut model, batch) = (Model::new(context, &network, &[])?, Batch::new(&network, 0, 12, false));
    let gradients = model.download_step(&batch)?;
    let mut directions = Builder::new(DType::F64, 1, &SHAPE)?;
    for (index, parameter) in model.parameters.clone().into_iter().enumerate() {
        let direction = to_f64(Context::CPU, &directions.make_values(parameter.shape(), 0.0)?)?;
        let values = to_f64(context, &parameter)?;
        let mut compute_loss = |step: f64| -> Result<f64> {
            let moved = values.iter().zip(&direction).map(|(value, direction)| value + step * direction).collect();
            let moved = ndarray::ArrayD::from_shape_vec(parameter.shape(), moved).unwrap();
            model.parameters[index] = to_device(context, DType::F64, &moved)?;
            let (outputs, _) = model.run_forward(&batch, false)?;
            let weights = make_loss_weights(&outputs).into_iter().flatten();
            Ok(model.download_outputs(&outputs)?.concat().into_iter().zip(weights).map(|(a, b)| a * b).sum())
        };
        let expected = (compute_loss(STEP)? - compute_loss(-STEP)?) / (2.0 * STEP);
        let actual = gradients[2 + index].iter().zip(&direction).map(|(a, b)| a * b).sum();
        assert_vectors_close(&[vec![actual]], &[vec![expected]], 1e-6);
        model.parameters[index] = parameter;
    }
    Ok(())
}

fn weights_may_move_between_the_passes(context: Context) -> Result<()> {
    let network = build_wide_network()?;
    let (mut model, batch) = (Model::new(context, &network, &[])?, Batch::new(&network, 0, 12, false));
    let mut reference = Model::new(Context::CPU, &network, &[])?;
    // The kernel axes of the result cannot be merged.
    let reverse_axes = |tensor: &Tensor| {
        let axes = Vec::from_iter((0..tensor.shape().len()).rev());
        tensor.erased().permute(&axes)?.copy_to(context)?.permute(&axes)
    };
    for (changes_layout, first_used_output) in [(false, 0), (true, 0), (false, 0), (false, 1), (false, 1)] {
        let (outputs, tape) = model.run_forward(&batch, true)?;
        let moved = match changes_layout {
            true => model.parameters.iter().map(reverse_axes).collect(),
            false => copy_all(context, &model.parameters),
        }?;
        for mut tensor in std::mem::replace(&mut model.parameters, moved) {
            sparsevox::tensor::clear(context, tensor.erased_mut()?)?;
        }
        let actual = model.run_backward(&outputs, &mut tape.unwrap(), |index| index >= first_used_output)?;
        let (outputs, tape) = reference.run_forward(&batch, true)?;
        let expected = reference.run_backward(&outputs, &mut tape.unwrap(), |index| index >= first_used_output)?;
        assert_vectors_close(&model.download_gradients(&actual)?, &reference.download_gradients(&expected)?, 1e-10);
        let buffers = [to_f64(context, &actual.buffers[0])?, to_f64(Context::CPU, &expected.buffers[0])?];
        assert_vectors_close(&buffers[..1], &buffers[1..], 1e-10);
    }
    Ok(())
}

fn arena_has_no_copy_of_all_weights(gpu: &OwnedGpu) -> Result<()> {
    let (mut builder, geometry) = (Builder::new(DType::F16, 256, &SHAPE)?, Geometry::submanifold(&[3, 3])?);
    let mut x = builder.network.input();
    for _ in 0..40 {
        x = builder.add_conv(x, &geometry, 256)?;
    }
    builder.network.output("x", x, Form::Sparse)?;
    let mut model = Model::new(gpu.into(), &builder.network, &[])?;
    model.run_step(&Batch::new(&builder.network, 0, 12, false))?;
    let weight_bytes = 40 * 256 * 9 * 256 * DType::F16.size();
    assert!(model.trainer.memory() < weight_bytes, "the arena has {} bytes", model.trainer.memory());
    Ok(())
}
