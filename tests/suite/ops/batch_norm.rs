//! Batch norm and its gradient, against the definition in f64.

use fastrand::Rng;
use ndarray::{Array1, Array2, Axis};
use sparsevox::{
    Context, DType, Result, Tensor,
    ops::{Normalization, Running, batch_norm, batch_norm_gradient},
};

use crate::support::{
    assertions::{assert_close, assert_error_contains},
    tensors::{download, make_random_values, to_device, to_f64, upload},
};

trials! {
    with_seeds: forward_and_backward_match_the_definition;
    cpu_and_gpu: variance_is_accurate_with_offsets_and_outliers, no_momentum_uses_the_cumulative_average,
        empty_input_only_increments_the_batch_count, nan_stays_in_its_channel, invalid_arguments_are_rejected;
    cpu_only: results_are_independent_of_thread_count;
}

/// The running mean, the running variance and the batch count.
struct RunningStatistics([Tensor; 3]);

impl RunningStatistics {
    fn new(context: Context, dtype: DType, channel_count: usize) -> Result<Self> {
        let make_vector = |value| to_device(context, dtype, &Array1::from_elem(channel_count, value));
        Ok(Self([make_vector(0.5)?, make_vector(2.0)?, upload(context, &[0i64], &[])?]))
    }

    fn as_running(&mut self, momentum: Option<f64>) -> Result<Option<Running<'_>>> {
        let [mean, variance, batches] = self.0.each_mut().map(Tensor::erased_mut);
        Ok(Some(Running { mean: mean?, variance: variance?, momentum, batches: Some(batches?) }))
    }

    fn download(&self, context: Context) -> Result<(Vec<f64>, Vec<f64>, i64)> {
        let [mean, variance, batches] = &self.0;
        Ok((to_f64(context, mean)?, to_f64(context, variance)?, download(context, batches.erased())?[0]))
    }
}

fn forward_and_backward_match_the_definition(context: Context, rng: &mut Rng) -> Result<()> {
    let seed = rng.get_seed() as usize;
    let row_count = [2, 37, 2049, 300, 9001, 700, 1500, 5000, 130, 40000, 3, 513][seed];
    let channel_count = [16, 1, 16, 512, 64, 37, 96, 6, 4100, 8, 200, 130][seed];
    for (&dtype, relu) in DType::FLOATS.iter().zip([true, rng.bool(), true, rng.bool()]) {
        let [parameter_dtype, running_dtype] = [(); 2].map(|()| if rng.bool() { dtype } else { dtype.accumulator() });
        let [x, g] = [(); 2].map(|()| make_random_values(rng, dtype, (row_count, channel_count)));
        let [scale, shift] =
            [(); 2].map(|()| (rng.u8(..4) > 0).then(|| make_random_values(rng, parameter_dtype, channel_count)));
        let [scale_tensor, shift_tensor] = [&scale, &shift]
            .map(|vector| vector.as_ref().map(|vector| to_device(context, parameter_dtype, vector).unwrap()));
        let normalization = Normalization {
            scale: scale_tensor.as_ref().map(Tensor::erased),
            shift: shift_tensor.as_ref().map(Tensor::erased),
            epsilon: 0.03,
            relu,
        };
        let (scale, shift) =
            (scale.unwrap_or(Array1::ones(channel_count)), shift.unwrap_or(Array1::zeros(channel_count)));
        let make_label = |name| format!("{name} of {row_count} by {channel_count} in {dtype}");

        let (features, mut statistics) =
            (to_device(context, dtype, &x)?, RunningStatistics::new(context, running_dtype, channel_count)?);
        let (output, saved) =
            batch_norm(context, features.erased(), &normalization, statistics.as_running(Some(0.25))?)?;
        let (mean, inverse_std) = (x.mean_axis(Axis(0)).unwrap(), (x.var_axis(Axis(0), 0.0) + 0.03).powf(-0.5));
        let normalized = (&x - &mean) * &inverse_std;
        let y = &normalized * &scale + shift;
        assert_close(context, &make_label("output"), &output, &y.mapv(|y| if relu { y.max(0.0) } else { y }), 1.0);
        assert_close(context, &make_label("mean"), &statistics.0[0], &(0.375 + 0.25 * mean), 1.0);
        assert_close(context, &make_label("variance"), &statistics.0[1], &(1.5 + 0.25 * x.var_axis(Axis(0), 1.0)), 1.0);
        assert_eq!(statistics.download(context)?.2, 1);

        // Zero the gradient near the ReLU's discontinuity, where rounding determines the sign of `y`.
        let g = g * y.mapv(|y| f64::from(y.abs() > 1e-4));
        let gradient = to_device(context, dtype, &g.t().to_owned())?.permute(&[1, 0])?;
        let [dx, scale_gradient, shift_gradient] =
            batch_norm_gradient(context, gradient.erased(), features.erased(), saved.erased(), relu, parameter_dtype)?;
        let g = g * y.mapv(|y| f64::from(!relu || y > 0.0));
        let (expected_shift_gradient, expected_scale_gradient) =
            (g.sum_axis(Axis(0)), (&g * &normalized).sum_axis(Axis(0)));
        let expected = (g - (normalized * &expected_scale_gradient + &expected_shift_gradient) / row_count as f64)
            * scale
            * inverse_std;
        assert_close(context, &make_label("input gradient"), &dx, &expected, 1.0);
        assert_close(context, &make_label("scale gradient"), &scale_gradient, &expected_scale_gradient, 1.0);
        assert_close(context, &make_label("shift gradient"), &shift_gradient, &expected_shift_gradient, 1.0);
        assert_eq!([scale_gradient.dtype(), shift_gradient.dtype()], [parameter_dtype; 2]);
    }
    Ok(())
}

fn variance_is_accurate_with_offsets_and_outliers(context: Context) -> Result<()> {
    let rng = &mut Rng::with_seed(0);
    let x = Array2::from_shape_fn((30000, 4), |(row, channel)| {
        f64::from([1e4 + rng.f32(), if row == 0 { 1e3 } else { rng.f32() }, row as f32, -0.1][channel])
    });
    let (features, mut statistics) =
        (to_device(context, DType::F32, &x)?, RunningStatistics::new(context, DType::F32, 4)?);
    batch_norm(context, features.erased(), &Normalization::default(), statistics.as_running(Some(1.0))?)?;
    let (mean, variance, _) = statistics.download(context)?;
    for (channel, column) in x.columns().into_iter().enumerate().take(3) {
        let errors = [mean[channel] / column.mean().unwrap() - 1.0, variance[channel] / column.var(1.0) - 1.0];
        assert!(errors.iter().all(|error| error.abs() < 1e-4), "channel {channel}: {errors:?}");
    }
    assert_eq!((mean[3], variance[3]), (x[[0, 3]], 0.0));
    Ok(())
}

fn no_momentum_uses_the_cumulative_average(context: Context) -> Result<()> {
    let mut statistics = RunningStatistics::new(context, DType::F32, 1)?;
    for batch in [[0f32, 2.0], [3.0, 7.0]] {
        batch_norm(
            context,
            upload(context, &batch, &[2, 1])?.erased(),
            &Normalization::default(),
            statistics.as_running(None)?,
        )?;
    }
    assert_eq!(statistics.download(context)?, (vec![3.0], vec![5.0], 2));
    Ok(())
}

fn empty_input_only_increments_the_batch_count(context: Context) -> Result<()> {
    for [row_count, channel_count] in [[0, 3], [5, 0], [0, 0]] {
        let (x, mut statistics) = (
            upload::<f32>(context, &[], &[row_count, channel_count])?,
            RunningStatistics::new(context, DType::F32, channel_count)?,
        );
        let (y, saved) = batch_norm(context, x.erased(), &Normalization::default(), statistics.as_running(Some(0.1))?)?;
        assert_eq!(statistics.download(context)?, (vec![0.5; channel_count], vec![2.0; channel_count], 1));
        let [dx, scale, shift] =
            batch_norm_gradient(context, y.erased(), x.erased(), saved.erased(), true, DType::F32)?;
        assert_eq!([y.shape(), dx.shape()], [[row_count, channel_count]; 2]);
        assert_eq!([to_f64(context, &scale)?, to_f64(context, &shift)?].concat(), vec![0.0; 2 * channel_count]);
    }
    Ok(())
}

fn nan_stays_in_its_channel(context: Context) -> Result<()> {
    let x = upload(context, &[1.0, 1.0, f32::NAN, 3.0], &[2, 2])?;
    let normalization = Normalization { epsilon: 0.0, relu: true, ..Normalization::default() };
    let y = to_f64(context, &batch_norm(context, x.erased(), &normalization, None)?.0)?;
    assert_eq!(format!("{y:?}"), "[NaN, 0.0, NaN, 1.0]");
    Ok(())
}

fn invalid_arguments_are_rejected(context: Context) -> Result<()> {
    let zeros = |dtype, shape: &[usize]| Tensor::zeros(&context, dtype, shape);
    let (x, f16_vector, f32_vector) = (zeros(DType::F16, &[4, 3])?, zeros(DType::F16, &[3])?, zeros(DType::F32, &[3])?);
    let (x, default, mut statistics) =
        (x.erased(), Normalization::default(), RunningStatistics::new(context, DType::F32, 3)?);
    assert_error_contains(batch_norm(context, x.slice(0, 0..1)?, &default, None), &["features", "one row", "[1, 3]"]);
    let run_with_affine = |scale, shift| batch_norm(context, x, &Normalization { scale, shift, ..default }, None);
    assert_error_contains(run_with_affine(Some(f16_vector.erased().slice(0, 0..2)?), None), &["scale", "[3]", "[2]"]);
    assert_error_contains(
        run_with_affine(Some(f16_vector.erased()), Some(f32_vector.erased())),
        &["shift", "float16", "float32"],
    );
    assert_error_contains(
        batch_norm(context, x, &Normalization { epsilon: -1.0, ..default }, None),
        &["epsilon", "-1"],
    );
    assert_error_contains(
        batch_norm(context, x, &default, statistics.as_running(Some(f64::NAN))?),
        &["momentum", "NaN"],
    );
    let without_count = statistics.as_running(None)?.map(|running| Running { batches: None, ..running });
    assert_error_contains(batch_norm(context, x, &default, without_count), &["momentum", "count of batches"]);
    let mut f64_statistics = RunningStatistics::new(context, DType::F64, 3)?;
    assert_error_contains(
        batch_norm(context, x, &default, f64_statistics.as_running(None)?),
        &["running mean", "float16 or float32"],
    );
    assert_eq!(statistics.download(context)?, (vec![0.5; 3], vec![2.0; 3], 0));

    let (_, saved) = batch_norm(context, x, &default, None)?;
    let run_backward = |gradient, saved, dtype| batch_norm_gradient(context, gradient, x, saved, true, dtype);
    assert_error_contains(
        run_backward(x.slice(0, 0..2)?, saved.erased(), DType::F16),
        &["gradient", "[4, 3]", "[2, 3]"],
    );
    assert_error_contains(run_backward(x, f32_vector.erased(), DType::F16), &["statistics", "[4, 3]", "[3]"]);
    assert_error_contains(
        run_backward(x, saved.erased(), DType::F64),
        &["parameters", "float16 or float32", "float64"],
    );
    Ok(())
}

fn results_are_independent_of_thread_count() -> Result<()> {
    let x = to_device(Context::CPU, DType::F64, &make_random_values(&mut Rng::with_seed(0), DType::F64, (20000, 24)))?;
    let run = || -> Result<Vec<Vec<f64>>> {
        let (y, saved) = batch_norm(Context::CPU, x.erased(), &Normalization::default(), None)?;
        let gradients = batch_norm_gradient(Context::CPU, y.erased(), x.erased(), saved.erased(), true, DType::F64)?;
        gradients.iter().chain([&y]).map(|tensor| to_f64(Context::CPU, tensor)).collect()
    };
    let run_with_threads =
        |thread_count| rayon::ThreadPoolBuilder::new().num_threads(thread_count).build().unwrap().install(run);
    assert!(run_with_threads(1)? == run_with_threads(5)?);
    Ok(())
}
