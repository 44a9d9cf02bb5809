//! Batch norm with padding rows, frozen statistics, a residual and an activation, against the definition in f64.

use fastrand::Rng;
use ndarray::{Array1, Array2, Axis, array};
use sparsevox::{
    Context, DType, Result, Tensor,
    ops::{self, Activation, FusedNormalization, Running, RunningUpdate},
};

use crate::support::{
    assertions::{assert_close, assert_error_contains, assert_gradient_close},
    conv_reference::{ACTIVATIONS, apply_activation},
    gradients::{differentiate_scalar, upload_padded},
    tensors::{download, make_random_values, to_device, to_f64, upload},
};

trials! {
    with_seeds: forward_and_backward_match_the_definition;
    cpu_and_gpu: padding_does_not_change_the_statistics, no_valid_rows_give_zero_gradients,
        relu_gradient_reads_its_mask_from_the_result,
        channel_slices_match_packed_matrices,
        running_statistics_are_updated_once_unless_skipped, invalid_arguments_are_rejected;
}

const EPSILON: f64 = 1e-3;

fn forward_and_backward_match_the_definition(context: Context, rng: &mut Rng) -> Result<()> {
    let seed = rng.get_seed() as usize;
    let (dtype, is_frozen, has_residual) = (DType::FLOATS[seed % 4], seed % 3 == 2, seed % 5 < 3);
    // A numerical derivative is wrong near a discontinuity, which more values would make likely.
    let activation = ACTIVATIONS[seed + 1];
    let shape = if seed < 2 { (60, 24) } else { rng.choice([(2, 16), (700, 5), (300, 136), (2500, 8)]).unwrap() };
    let label = format!("{dtype} {shape:?}, {activation:?}, frozen: {is_frozen}, residual: {has_residual}");
    let [x, residual, g] = [(); 3].map(|()| make_random_values(rng, dtype, shape));
    let [scale, shift, frozen_mean, frozen_variance] = [(); 4].map(|()| make_random_values(rng, dtype, shape.1));
    let (mean, variance) = match is_frozen {
        true => (frozen_mean, frozen_variance.abs()),
        false => (x.mean_axis(Axis(0)).unwrap(), x.var_axis(Axis(0), 0.0)),
    };
    let inverse_std = variance.mapv(|variance| (variance + EPSILON).sqrt().recip());
    let normalized = (&x - &mean) * &inverse_std;
    let sum = &normalized * &scale + &shift + &residual * f64::from(has_residual);
    let inner_gradient = &g * sum.mapv(|value| differentiate_scalar(|x| apply_activation(activation, x), value));
    let (scale_gradient, shift_gradient) =
        ((&inner_gradient * &normalized).sum_axis(Axis(0)), inner_gradient.sum_axis(Axis(0)));
    let correction = (&normalized * &scale_gradient + &shift_gradient) * (f64::from(!is_frozen) / shape.0 as f64);
    let input_gradient = (&inner_gradient - correction) * &scale * &inverse_std;

    let padding_count = rng.choice([0, 1, 3000]).unwrap();
    let [features, addend, gradient] =
        [&x, &residual, &g].map(|values| upload_padded(context, dtype, values, padding_count).unwrap());
    let vector_dtype = if rng.bool() { dtype } else { dtype.accumulator() };
    let vectors = [&scale, &shift, &mean, &variance].map(|values| to_device(context, vector_dtype, values).unwrap());
    let ([scale, shift, mean, variance], row_count) =
        (vectors.each_ref().map(Tensor::erased), upload(context, &[shape.0 as i32], &[])?);
    let normalization = FusedNormalization {
        scale: Some(scale),
        shift: Some(shift),
        epsilon: EPSILON,
        frozen: is_frozen.then_some([mean, variance]),
        residual: has_residual.then(|| addend.erased()),
        result: None,
        activation,
        row_count: (padding_count > 0).then(|| row_count.erased()),
    };
    let (output, statistics) = ops::fused_batch_norm(context, features.erased(), &normalization)?;
    let gradients = ops::fused_batch_norm_gradient(
        context,
        gradient.erased(),
        features.erased(),
        statistics.erased(),
        &normalization,
        dtype,
    )?;
    let check_matrix = |name: &str, actual: Tensor, expected: &Array2<f64>, rounding_count| {
        assert_eq!(actual.shape(), features.shape());
        let valid_rows = actual.slice(0, 0..shape.0).unwrap();
        assert_gradient_close(context, &format!("{name} of {label}"), &valid_rows, expected, rounding_count);
    };
    let recomputed = ops::recompute_batch_norm(context, features.erased(), statistics.erased(), &normalization)?;
    assert!(
        to_f64(context, &recomputed.slice(0, 0..shape.0)?)? == to_f64(context, &output.clone().slice(0, 0..shape.0)?)?,
        "{label}"
    );
    check_matrix("output", output, &sum.mapv(|value| apply_activation(activation, value)), 1.0);
    check_matrix("input gradient", gradients.features, &input_gradient, 4.0);
    assert_eq!(gradients.residual.is_some(), has_residual);
    gradients.residual.into_iter().for_each(|actual| check_matrix("residual gradient", actual, &inner_gradient, 1.0));
    assert_gradient_close(context, &format!("scale gradient of {label}"), &gradients.scale, &scale_gradient, 3.0);
    assert_gradient_close(context, &format!("shift gradient of {label}"), &gradients.shift, &shift_gradient, 3.0);
    let bias_gradient = ops::sum_valid_rows(context, gradient.erased(), normalization.row_count, vector_dtype)?;
    assert_close(context, &format!("sum of {label}"), &bias_gradient, &g.sum_axis(Axis(0)), 1.0);
    Ok(())
}

fn relu_gradient_reads_its_mask_from_the_result(context: Context) -> Result<()> {
    let mut rng = Rng::with_seed(0);
    let matrices =
        [(); 3].map(|()| to_device(context, DType::F32, &make_random_values(&mut rng, DType::F32, (700, 12))));
    let [features, residual, gradient] = matrices.each_ref().map(|matrix| matrix.as_ref().unwrap().erased());
    let relu = FusedNormalization { epsilon: EPSILON, activation: Activation::Relu, ..Default::default() };
    let with_residual = FusedNormalization { residual: Some(residual), ..relu };
    let (result, statistics) = ops::fused_batch_norm(context, features, &with_residual)?;
    let compute_gradients = |normalization: FusedNormalization| -> Result<_> {
        let gradients = ops::fused_batch_norm_gradient(
            context,
            gradient,
            features,
            statistics.erased(),
            &normalization,
            DType::F32,
        )?;
        Ok([to_f64(context, &gradients.features)?, to_f64(context, &gradients.residual.unwrap())?])
    };
    let result = Some(result.erased());
    assert!(compute_gradients(FusedNormalization { result, ..relu })? == compute_gradients(with_residual)?);
    assert_error_contains(compute_gradients(FusedNormalization { result, ..with_residual }), &["result", "residual"]);
    Ok(())
}

fn channel_slices_match_packed_matrices(context: Context) -> Result<()> {
    let values = make_random_values(&mut Rng::with_seed(0), DType::F16, (2500, 16));
    let features = to_device(context, DType::F16, &values)?;
    let normalization = FusedNormalization { epsilon: EPSILON, activation: Activation::Silu, ..Default::default() };
    let (result, statistics) = ops::fused_batch_norm(context, features.erased(), &normalization)?;
    let compute_gradient = |gradient: &Tensor| {
        let [gradient, features, statistics] = [gradient, &features, &statistics].map(Tensor::erased);
        let gradients =
            ops::fused_batch_norm_gradient(context, gradient, features, statistics, &normalization, DType::F32)?;
        to_f64(context, &gradients.features)
    };
    // The second slice is not aligned.
    for start in [8, 3] {
        let mut wide = Tensor::zeros(&context, DType::F16, &[2500, 32])?;
        let output = wide.erased_mut()?.slice(1, start..start + 16)?;
        ops::fused_batch_norm_into(context, features.erased(), &normalization, output)?;
        let slice = wide.clone().slice(1, start..start + 16)?;
        assert!(to_f64(context, &slice)? == to_f64(context, &result)?);
        assert!(to_f64(context, &wide.slice(1, start + 16..32)?)?.iter().all(|&value| value == 0.0));
        assert!(compute_gradient(&slice)? == compute_gradient(&result)?);
    }
    Ok(())
}

fn padding_does_not_change_the_statistics(context: Context) -> Result<()> {
    let values = make_random_values(&mut Rng::with_seed(0), DType::F32, (1500, 32));
    let features = to_device(context, DType::F32, &values)?;
    let expected = ops::batch_norm(context, features.erased(), &Default::default(), None)?.1;
    for (padding_count, row_count) in [(0, i32::MAX), (1, 1500), (9000, 1500)] {
        let (padded, row_count) =
            (upload_padded(context, DType::F32, &values, padding_count)?, upload(context, &[row_count], &[1])?);
        let normalization =
            FusedNormalization { epsilon: 1e-5, row_count: Some(row_count.erased()), ..Default::default() };
        let statistics = ops::fused_batch_norm(context, padded.erased(), &normalization)?.1;
        assert_eq!(to_f64(context, &statistics.slice(0, 0..4)?)?, to_f64(context, &expected)?);
    }
    Ok(())
}

fn no_valid_rows_give_zero_gradients(context: Context) -> Result<()> {
    let (features, row_count) =
        (upload_padded(context, DType::F16, &Array2::zeros((0, 8)), 40)?, upload(context, &[0], &[])?);
    let (features, row_count) = (features.erased(), Some(row_count.erased()));
    let normalization = FusedNormalization { activation: Activation::Relu, row_count, ..Default::default() };
    let statistics = ops::fused_batch_norm(context, features, &normalization)?.1;
    let gradients =
        ops::fused_batch_norm_gradient(context, features, features, statistics.erased(), &normalization, DType::F32)?;
    for vector in [gradients.scale, gradients.shift, ops::sum_valid_rows(context, features, row_count, DType::F32)?] {
        assert_eq!(to_f64(context, &vector)?, [0.0; 8]);
    }
    Ok(())
}

/// There are more layers than one launch takes. Layer `i` has `i % 4` valid rows.
fn running_statistics_are_updated_once_unless_skipped(context: Context) -> Result<()> {
    let (values, mut layers) = (array![[1.0, 8.0], [3.0, 0.0], [8.0, 1.0]], Vec::new());
    let features = upload_padded(context, DType::F16, &values, 2)?;
    for index in 0..70 {
        let row_count = upload(context, &[index % 4], &[])?;
        let normalization = FusedNormalization { row_count: Some(row_count.erased()), ..Default::default() };
        let statistics = ops::fused_batch_norm(context, features.erased(), &normalization)?.1;
        let make_vector = || to_device(context, if index < 66 { DType::F32 } else { DType::F16 }, &array![4.0, 4.0]);
        layers.push((statistics, row_count, [make_vector()?, make_vector()?, upload(context, &[3i64], &[])?]));
    }
    let get_momentum = |index: usize| index.is_multiple_of(3).then_some(0.5);
    for skip in [2, 0] {
        let updates = layers.iter_mut().enumerate().map(|(index, (statistics, row_count, tensors))| {
            let [mean, variance, batches] = tensors.each_mut().map(|tensor| tensor.erased_mut().unwrap());
            let running = Running { mean, variance, momentum: get_momentum(index), batches: Some(batches) };
            RunningUpdate {
                statistics: statistics.erased(),
                row_count: Some(row_count.erased()),
                row_capacity: 5,
                running,
            }
        });
        ops::update_running_statistics(context, updates.collect(), Some(upload(context, &[skip], &[])?.erased()))?;
    }
    for (index, (_, _, [mean, variance, batches])) in layers.iter().enumerate() {
        let rows = values.slice(ndarray::s![..(index % 4).max(2), ..]);
        let weight = if index % 4 < 2 { 0.0 } else { get_momentum(index).unwrap_or(0.25) };
        let blend = |values: Array1<f64>| values * weight + 4.0 * (1.0 - weight);
        assert_close(context, &format!("mean {index}"), mean, &blend(rows.mean_axis(Axis(0)).unwrap()), 1.0);
        assert_close(context, &format!("variance {index}"), variance, &blend(rows.var_axis(Axis(0), 1.0)), 1.0);
        assert_eq!(download::<i64>(context, batches.erased())?, [4]);
    }
    Ok(())
}

fn invalid_arguments_are_rejected(context: Context) -> Result<()> {
    let (features, counts) = (Tensor::zeros(&context, DType::F32, &[4, 3])?, upload(context, &[1, 2], &[2])?);
    let (features, default) = (features.erased(), FusedNormalization::default());
    let run = |normalization| ops::fused_batch_norm(context, features, &normalization);
    assert_error_contains(
        run(FusedNormalization { row_count: Some(counts.erased()), ..default }),
        &["row_count", "one element"],
    );
    assert_error_contains(run(FusedNormalization { row_count: Some(features), ..default }), &["row_count", "int32"]);
    assert_error_contains(
        run(FusedNormalization { residual: Some(features.slice(0, 0..2)?), ..default }),
        &["residual", "[4, 3]"],
    );
    assert_error_contains(run(FusedNormalization { frozen: Some([features; 2]), ..default }), &["running mean", "[3]"]);
    assert_error_contains(
        ops::fused_batch_norm_gradient(context, features, features, features, &default, DType::F32),
        &["statistics", "[5, 3]"],
    );
    Ok(())
}
