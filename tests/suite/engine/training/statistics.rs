//! Running statistics, and frames that are empty, invalid or beyond a plan's capacities.

use ndarray::{Array1, Axis};
use sparsevox::{
    Context, DType, Engine, Geometry, Network, Result,
    net::{Form, Mode},
    ops::Activation,
};

use super::fixtures::{Batch, Builder, Model, SHAPE, assert_vectors_close, build_unet};
use crate::support::{
    assertions::assert_error_contains,
    tensors::{download, to_f64},
};

trials! {
    cpu_and_gpu: statistics_are_updated_once_for_each_frame, rejected_frame_changes_no_statistic,
        empty_frame_has_zero_gradients, eval_mode_matches_an_engine_with_the_current_values;
}

/// Three batch norms of the input: one with a momentum, and an unused cumulative one that is applied twice. A dilating
/// layer has up to 25 times the input's rows.
fn build_norms() -> Result<Network> {
    let mut builder = Builder::new(DType::F64, 2, &SHAPE)?;
    let (input, exponential, cumulative) =
        (builder.network.input(), builder.make_batch_norm(2, Some(0.25))?, builder.make_batch_norm(2, None)?);
    let normalized = builder.network.batch_norm(input, exponential)?;
    builder.network.batch_norm(input, cumulative.clone()).and(builder.network.batch_norm(input, cumulative))?;
    let dilated = builder.add_conv(normalized, &Geometry::strided(&[5, 5], &[1, 1], &[2, 2])?, 2)?;
    builder.network.output("normalized", normalized, Form::Sparse)?;
    builder.network.output("dilated", dilated, Form::Sparse).map(|()| builder.network)
}

/// Returns the means and the variances, and the batch counts.
fn download_statistics(model: &Model) -> Result<(Vec<Vec<f64>>, Vec<i64>)> {
    let (mut moments, mut batch_counts) = (Vec::new(), Vec::new());
    for tensor in &model.statistics {
        match tensor.dtype() {
            DType::I64 => batch_counts.extend(download::<i64>(model.context, tensor.erased())?),
            _ => moments.push(to_f64(model.context, tensor)?),
        }
    }
    Ok((moments, batch_counts))
}

fn statistics_are_updated_once_for_each_frame(context: Context) -> Result<()> {
    let network = build_norms()?;
    let (mut model, mut reference) = (Model::new(context, &network, &[])?, Model::new(Context::CPU, &network, &[])?);
    let mut expected = download_statistics(&model)?.0;
    let [scale, shift] = [0, 1].map(|index| Array1::from(to_f64(context, &model.parameters[index]).unwrap()));
    // The second frame exceeds the capacity of the dilated sites, and the fourth that of the input.
    for (frame_count, row_count) in (1..).zip([4, 120, 30, 700, 30]) {
        let (batch, previous_bytes) = (Batch::new(&network, frame_count, row_count, false), model.trainer.memory());
        let actual = model.download_step(&batch)?;
        assert_vectors_close(&actual, &reference.download_step(&batch)?, 1e-11);
        assert_eq!(model.trainer.memory() > previous_bytes, row_count != 30 && matches!(context, Context::Gpu(_)));

        let (features, mean) = (&batch.features, batch.features.mean_axis(Axis(0)).unwrap());
        let normalized = (features - &mean) / (features.var_axis(Axis(0), 0.0) + 1e-3).sqrt() * &scale + &shift;
        assert_vectors_close(&actual[..1], &[normalized.into_iter().collect()], 1e-11);
        let moments = [mean, features.var_axis(Axis(0), 1.0)];
        for (index, running) in expected.iter_mut().enumerate() {
            let weight = if index < 2 { 0.25 } else { 1.0 / frame_count as f64 };
            running
                .iter_mut()
                .zip(&moments[index % 2])
                .for_each(|(running, value)| *running += weight * (value - *running));
        }
        let (actual, batch_counts) = download_statistics(&model)?;
        assert_vectors_close(&actual, &expected, 1e-12);
        assert_eq!(batch_counts, [frame_count as i64, 2 * frame_count as i64]);
    }
    Ok(())
}

fn rejected_frame_changes_no_statistic(context: Context) -> Result<()> {
    let network = build_norms()?;
    let (mut model, batch) = (Model::new(context, &network, &[])?, Batch::new(&network, 0, 30, false));
    let (expected, statistics) = (model.download_step(&batch)?, download_statistics(&model)?);
    let mut outside = batch.clone();
    outside.sites[3][1] = SHAPE[0];
    assert_error_contains(model.run_forward(&outside, true), &["coords", "row 3"]);
    assert_error_contains(model.run_forward(&Batch::new(&network, 0, 1, false), true), &["batch norm", "1 row"]);
    assert_eq!(download_statistics(&model)?, statistics);
    assert_eq!(model.download_step(&batch)?, expected);
    Ok(())
}

fn empty_frame_has_zero_gradients(context: Context) -> Result<()> {
    let network = build_unet(DType::F64, 4, Activation::Relu)?;
    let mut model = Model::new(context, &network, &[])?;
    // The first empty frame builds the plan, and the second follows a frame that has rows.
    for batch_count in [1, 3] {
        let (moments, _) = download_statistics(&model)?;
        let (outputs, gradients) = model.run_step(&Batch::new(&network, 0, 0, false))?;
        assert_eq!([outputs[0].features.shape(), gradients.inputs[0].as_ref().unwrap().shape()], [[0, 3], [0, 4]]);
        assert!(gradients.parameters.iter().all(Option::is_some));
        let values = [model.download_outputs(&outputs)?, model.download_gradients(&gradients)?].concat();
        assert!(values.iter().flatten().all(|&value| value == 0.0));
        assert_eq!(download_statistics(&model)?, (moments.clone(), vec![batch_count; moments.len() / 2]));
        model.run_step(&Batch::new(&network, 0, 40, false))?;
    }
    Ok(())
}

fn eval_mode_matches_an_engine_with_the_current_values(context: Context) -> Result<()> {
    let mut network = build_unet(DType::F64, 4, Activation::Relu)?;
    let (mut model, batch) = (Model::new(context, &network, &[])?, Batch::new(&network, 0, 60, false));
    model.parameters = model.run_step(&batch)?.1.parameters.into_iter().flatten().collect();
    let (statistics, training_bytes) = (download_statistics(&model)?, model.trainer.memory());
    model.mode = Mode::Eval;
    let (outputs, tape) = model.run_forward(&batch, false)?;
    assert!(tape.is_none());
    assert_eq!((download_statistics(&model)?, model.trainer.memory()), (statistics, training_bytes));

    let declared = model.trainer.network().get_parameters().chain(model.trainer.network().get_statistics());
    for ((name, _), values) in declared.zip(model.parameters.iter().chain(&model.statistics)) {
        network.set_values(name, values.erased().to_host(context)?)?;
    }
    let file = tempfile::NamedTempFile::new().unwrap();
    let loaded = network.save(&file).and_then(|()| Network::load(&file))?;
    let expected =
        batch.upload(context, &loaded, |inputs| Engine::new(context.device(), &loaded)?.run(context, inputs))?;
    assert_vectors_close(&model.download_outputs(&outputs)?, &model.download_outputs(&expected)?, 1e-11);
    model.mode = Mode::Train;
    assert_vectors_close(
        &Model::new(context, &loaded, &[])?.download_step(&batch)?,
        &model.download_step(&batch)?,
        1e-11,
    );
    Ok(())
}
