//! What training loops do with passes and tapes, and their invalid arguments.

use ndarray::Array2;
use sparsevox::{
    Context, DType, Device, Engine, Geometry, Network, Result, Tensor,
    net::{BatchNorm, Form, Frame, GradientLocation, Inputs, Mode, Norm, Trainer, TrainerOptions, Voxelizer},
    ops::{Activation, UnaryOp},
};

use super::fixtures::{Batch, Builder, Model, SHAPE, assert_vectors_close, build_unet, copy_all, make_loss_weights};
use crate::support::{
    assertions::assert_error_contains,
    harness::limit_iterations,
    tensors::{to_device, to_f64},
};

trials! {
    cpu_and_gpu: steps_are_bitwise_equal_and_memory_is_flat, tapes_are_independent_and_reusable,
        unused_output_does_not_reach_a_gradient, frozen_parameters_have_no_gradient, dropout_follows_the_seed_and_the_mode,
        invalid_arguments_are_rejected,
        points_and_other_shapes_match_voxels_on_the_cpu;
    cpu_only: invalid_declarations_are_rejected;
}

fn steps_are_bitwise_equal_and_memory_is_flat(context: Context) -> Result<()> {
    let network = build_unet(DType::F16, 16, Activation::Relu)?;
    let (mut model, batch) = (Model::new(context, &network, &[])?, Batch::new(&network, 0, 100, false));
    let (expected, byte_count) = (model.download_step(&batch)?, model.trainer.memory());
    for seed in 1..=limit_iterations(3) {
        model.run_step(&Batch::new(&network, seed as u64, 30 * seed, false))?;
        // The parameters move, and have a negative stride.
        let reverse = |tensor: &Tensor| tensor.erased().flip(0)?.copy_to(context)?.flip(0);
        model.parameters = model.parameters.iter().map(reverse).collect::<Result<_>>()?;
        assert_eq!((model.download_step(&batch)?, model.trainer.memory()), (expected.clone(), byte_count));
    }
    Ok(())
}

fn tapes_are_independent_and_reusable(context: Context) -> Result<()> {
    let network = build_unet(DType::F64, 4, Activation::Relu)?;
    let (mut model, mut reference) = (Model::new(context, &network, &[])?, Model::new(Context::CPU, &network, &[])?);
    let batches = [0, 1].map(|seed| Batch::new(&network, seed, 60, false));
    let passes = [model.run_forward(&batches[0], true)?, model.run_forward(&batches[1], true)?];
    model.run_forward(&batches[1], false)?;
    let (statistics, byte_count) = (copy_all(context, &model.statistics)?, model.trainer.memory());
    for (_, tensor) in model.parameters.iter_mut().enumerate().filter(|(index, _)| !model.trainer.is_weight(*index)) {
        sparsevox::tensor::clear(context, tensor.erased_mut()?)?;
    }
    model.trainer.release_memory();
    assert_eq!(model.trainer.memory() < byte_count, matches!(context, Context::Gpu(_)));

    for ((outputs, tape), batch) in passes.into_iter().zip(&batches) {
        let (mut tape, (expected_outputs, expected_tape)) = (tape.unwrap(), reference.run_forward(batch, true)?);
        let mut expected_tape = expected_tape.unwrap();
        for used_outputs in [0..2, 0..2, 1..2, 0..2] {
            let is_used = |index| used_outputs.contains(&index);
            let actual = model.run_backward(&outputs, &mut tape, is_used)?;
            let expected = reference.run_backward(&expected_outputs, &mut expected_tape, is_used)?;
            assert_vectors_close(&model.download_gradients(&actual)?, &reference.download_gradients(&expected)?, 1e-11);
        }
    }
    assert_eq!(to_f64(context, &model.statistics[0])?, to_f64(context, &statistics[0])?);
    model.trainer.release_memory();
    assert_eq!(model.trainer.memory(), 0);
    Ok(())
}

fn unused_output_does_not_reach_a_gradient(context: Context) -> Result<()> {
    let mut builder = Builder::new(DType::F64, 2, &SHAPE)?;
    let shared = builder.add_linear(builder.network.input(), 2)?;
    let (head, detached) = (builder.add_linear(shared, 2)?, builder.network.detach(shared)?);
    let network = &mut builder.network;
    // Its derivative is NaN for a negative value, even when it is multiplied by zero.
    let root = network.unary(head, UnaryOp::Sqrt)?;
    let sum = network.add(shared, detached)?;
    for (name, node) in [("sum", sum), ("root", root), ("detached", detached), ("shared", shared)] {
        network.output(name, node, Form::Sparse)?;
    }
    let (mut model, batch) = (Model::new(context, network, &[])?, Batch::new(network, 0, 30, false));
    assert_eq!([0, 1, 2, 3, 4].map(|index| model.trainer.is_differentiable(index)), [true, true, false, true, false]);
    assert!(model.download_step(&batch)?[4].iter().all(|value| value.is_nan()));

    for _ in 0..2 {
        let (outputs, mut tape) = model.run_forward(&batch, true)?;
        let gradients = model.run_backward(&outputs, tape.as_mut().unwrap(), |index| index % 2 == 0)?;
        assert_eq!(Vec::from_iter(gradients.parameters.iter().map(Option::is_some)), [true, true, false, false]);
        let (values, weights) = (to_f64(context, &gradients.buffers[0])?, make_loss_weights(&outputs));
        assert_vectors_close(
            &[values[4..6].into()],
            &[weights[0].sum_axis(ndarray::Axis(0)).into_iter().collect()],
            1e-12,
        );
        assert_eq!(values[6..], [0.0; 6]);
        let gradients = model.run_backward(&outputs, tape.as_mut().unwrap(), |_| false)?;
        assert!(gradients.parameters.iter().chain(&gradients.inputs).all(Option::is_none));
    }
    Ok(())
}

fn frozen_parameters_have_no_gradient(context: Context) -> Result<()> {
    let network = build_unet(DType::F64, 4, Activation::Relu)?;
    let (batch, frozen_parameters) = (Batch::new(&network, 0, 60, false), vec![0, 1, 2, 4, 6, 9]);
    let mut expected = Model::new(Context::CPU, &network, &[])?.download_step(&batch)?;
    frozen_parameters.iter().for_each(|index| expected[2 + index].clear());
    let mut model =
        Model::with_options(context, &network, &TrainerOptions { frozen_parameters, ..Default::default() })?;
    assert_vectors_close(&model.download_step(&batch)?, &expected[..expected.len() - 1], 1e-11);

    let location = |offset| Some(GradientLocation { buffer_index: 0, offset });
    assert_eq!(model.trainer.get_gradient_locations()[..6], [None, None, None, location(0), None, location(64)]);
    let (_, gradients) = model.run_step(&batch)?;
    assert_eq!(to_f64(context, &gradients.buffers[0])?, model.download_gradients(&gradients)?.concat());
    Ok(())
}

fn dropout_follows_the_seed_and_the_mode(context: Context) -> Result<()> {
    let mut network = Builder::new(DType::F64, 16, &SHAPE)?.network;
    for name in ["first", "second"] {
        let dropped = network.dropout(network.input(), 0.75)?;
        network.output(name, dropped, Form::Sparse)?;
    }
    let (mut model, mut batch) = (Model::new(context, &network, &[])?, Batch::new(&network, 0, 100, false));
    batch.features.fill(1.0);
    let first = model.download_step(&batch)?;
    assert!(first[0].iter().all(|value| [0.0, 4.0].contains(value)) && first[0] != first[1]);
    assert!((first[0].iter().sum::<f64>() / first[0].len() as f64 - 1.0).abs() < 0.15);
    assert_eq!(Model::new(Context::CPU, &network, &[])?.download_step(&batch)?, first);
    model.seed ^= 1 << 40;
    assert_ne!(model.download_step(&batch)?[0], first[0]);
    model.mode = Mode::Eval;
    assert!(model.download_step(&batch)?[0].iter().all(|&value| value == 1.0));
    Ok(())
}

fn points_and_other_shapes_match_voxels_on_the_cpu(context: Context) -> Result<()> {
    let build_network = |shape: &[usize]| -> Result<Network> {
        let mut builder = Builder::new(DType::F64, 2, shape)?;
        let x = builder.add_conv(builder.network.input(), &Geometry::strided(&[3, 3], &[2, 2], &[1, 1])?, 4)?;
        let x = builder.add_batch_norm(x, Activation::Relu)?;
        builder.network.output("x", x, Form::Sparse).map(|()| builder.network)
    };
    let mut network = build_network(&SHAPE)?;
    let range = vec![0.0, 0.0, SHAPE[1] as f64, SHAPE[0] as f64];
    network.set_voxelizer(Voxelizer { voxel_size: vec![1.0; 2], range, max_points: None, max_voxels: None })?;
    network.allow_any_shape()?;
    let mut model = Model::with_options(context, &network, &TrainerOptions::default())?;
    for (shape, is_points) in [(SHAPE, true), ([10, 50], false), ([8, 6], false), (SHAPE, true)] {
        let reference = build_network(&shape)?;
        let mut batch = Batch::new(&reference, 0, 80, false);
        batch.sites.retain(|site| site[0] == 0);
        // The features of a voxel are its only point, x first.
        let get_point = |(row, column): (usize, usize)| batch.sites[row][2 - column] as f64 + 0.5;
        batch.features = Array2::from_shape_fn((batch.sites.len(), 2), get_point).into_dyn();
        let expected =
            Model::with_options(Context::CPU, &reference, &TrainerOptions::default())?.download_step(&batch)?;

        let points = to_device(context, DType::F64, &batch.features)?;
        let (outputs, tape) = batch.upload(context, &reference, |inputs| match is_points {
            true => model.run_inputs(Frame::Points(points.erased()).into(), true),
            false => model.run_inputs(Inputs { shape: Some(&shape), ..inputs }, true),
        })?;
        let gradients = model.run_backward(&outputs, &mut tape.unwrap(), |_| true)?;
        assert_vectors_close(
            &[model.download_outputs(&outputs)?, model.download_gradients(&gradients)?].concat(),
            &expected,
            1e-11,
        );
    }
    Ok(())
}

fn invalid_arguments_are_rejected(context: Context) -> Result<()> {
    let mut builder = Builder::new(DType::F64, 2, &SHAPE)?;
    let normalized = builder.add_batch_norm(builder.network.input(), Activation::None)?;
    builder.network.output("normalized", normalized, Form::Sparse)?;
    let (network, batch) = (&builder.network, Batch::new(&builder.network, 0, 20, false));
    for (frozen_parameters, differentiable_inputs, name) in
        [(vec![2], vec![], "frozen_parameters"), (vec![], vec![normalized], "differentiable_inputs")]
    {
        let options = TrainerOptions { frozen_parameters, differentiable_inputs };
        assert_error_contains(Trainer::new(context.device(), network, &options), &[name]);
    }

    let mut model = Model::new(context, network, &[])?;
    let shift = model.parameters.pop().unwrap();
    assert_error_contains(model.run_forward(&batch, true), &["parameters", "2 tensors", "got 1"]);
    for (dtype, length) in [(DType::F32, 2), (DType::F64, 3)] {
        model.parameters.push(Tensor::zeros(&context, dtype, &[length])?);
        assert_error_contains(model.run_forward(&batch, true), &["parameter1"]);
        model.parameters.pop();
    }
    model.parameters.push(shift);
    let (outputs, tape) = model.run_forward(&batch, true)?;
    let (tape, too_short) = (&mut tape.unwrap(), outputs[0].features.erased().slice(0, 0..3)?);
    let parameters = &Vec::from_iter(model.parameters.iter().map(Tensor::erased));
    assert_error_contains(model.trainer.backward(context, tape, &[], &[None]), &["parameters", "2 tensors", "got 0"]);
    assert_error_contains(model.trainer.backward(context, tape, parameters, &[]), &["output_gradients", "got 0"]);
    assert_error_contains(
        model.trainer.backward(context, tape, parameters, &[Some(too_short)]),
        &["normalized", "[3, 2]"],
    );
    assert_error_contains(
        Model::new(context, network, &[])?.run_backward(&outputs, tape, |_| true),
        &["another trainer"],
    );
    let gradients = model.run_backward(&outputs, tape, |_| true)?;
    assert_vectors_close(&model.download_gradients(&gradients)?, &model.download_step(&batch)?[1..], 1e-12);
    Ok(())
}

fn invalid_declarations_are_rejected() -> Result<()> {
    let mut builder = Builder::new(DType::F32, 2, &SHAPE)?;
    let (weight, valid, values) =
        (builder.add_parameter(&[2, 2])?, builder.make_batch_norm(2, None)?, builder.make_values(&[2], 0.0)?);
    let (network, input) = (&mut builder.network, Builder::new(DType::F32, 2, &SHAPE)?.network.input());
    assert_error_contains(network.add_parameter("parameter0", values.clone()), &["name", "parameter0"]);
    assert_error_contains(
        network.add_parameter("integers", Tensor::from_vec(vec![1i64], &[1])?),
        &["integers", "int64"],
    );
    assert_error_contains(
        network.add_statistic("counts", Tensor::from_vec(vec![1i64; 2], &[2])?),
        &["counts", "one int64"],
    );
    assert_error_contains(network.set_values("integers", values.clone()), &["name", "integers"]);
    assert_error_contains(network.set_values("parameter0", values.clone()), &["parameter0", "[2, 2]"]);
    assert_error_contains(network.linear(input, weight.clone().permute(&[1, 0])?, None), &["parameter0", "a view"]);
    assert_error_contains(network.linear(input, weight.clone(), Some(weight.clone())), &["parameter0"]);
    assert_error_contains(network.dropout(input, 1.5), &["probability", "1.5"]);
    let replace_mean = |mean| BatchNorm { norm: Norm { mean, ..valid.norm.clone() }, ..valid.clone() };
    for (batch_norm, message) in [
        (replace_mean(Some(values)), "add_statistic"),
        (replace_mean(None), "statistics"),
        (replace_mean(valid.norm.variance.clone()), "distinct"),
        (BatchNorm { batch_count: None, ..valid.clone() }, "momentum"),
        (BatchNorm { momentum: Some(2.0), ..valid.clone() }, "0 to 1"),
    ] {
        assert_error_contains(network.batch_norm(input, batch_norm), &[message]);
    }

    let widened = network.cast(input, DType::F64)?;
    assert_error_contains(network.batch_norm(widened, valid), &["statistics", "float64", "got float32"]);

    let result = network.linear(input, weight, None)?;
    let result = network.batch_norm(result, BatchNorm::default())?;
    network.output("result", result, Form::Sparse)?;
    assert_error_contains(Engine::new(Device::Cpu, network), &["running statistics", "node 3"]);
    Trainer::new(Device::Cpu, network, &Default::default()).map(drop)
}
