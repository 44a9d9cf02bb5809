//! Convolution with one group, and its gradients, against the dense reference.

use fastrand::Rng;
use ndarray::{Array1, Array2, Array3, Axis, s};
use sparsevox::{
    BackwardMap, Context, DType, Geometry, KernelMap, Rayon, Result, Tensor,
    gpu::OwnedGpu,
    ops::{self, Activation, Epilogue},
};

use crate::support::{
    assertions::{assert_close, assert_error_contains},
    conv_reference::{ACTIVATIONS, Layer, LayerKind, apply_activation},
    gpu::select_conv_dtype,
    harness::limit_iterations,
    sites::{download_coords, make_1d_sites, make_random_coords, make_sites},
    tensors::{make_random_values, to_device, to_f64, upload},
};

trials! {
    with_seeds: random_layers_match_the_dense_reference, small_channel_counts_match_the_dense_reference,
        epilogue_matches_its_formula, large_layers_match_f64_and_are_deterministic,
        every_tile_shape_matches_the_dense_reference;
    cpu_and_gpu: kernel_size_7_matches_the_dense_reference, neighbors_read_the_first_duplicate_row,
        accumulation_avoids_overflow_and_nan_stays_local, strided_and_unaligned_views_match_the_dense_reference,
        invalid_arguments_are_rejected, first_layers_with_many_taps_match_the_dense_reference,
        short_rows_match_the_dense_reference;
    cpu_only: results_are_independent_of_thread_count, many_tasks_match_the_dense_reference;
    gpu_only: features_may_exceed_2_gib;
}

pub(super) fn check_layer(
    context: Context,
    rng: &mut Rng,
    layer: &Layer,
    dtype: DType,
    [c_in, c_out]: [usize; 2],
) -> Result<()> {
    let dtype = select_conv_dtype(context, dtype);
    let (reference, (input, output, map)) = (layer.build_reference(), layer.build(context)?);
    let label = format!("{:?} on {input:?}, {dtype} {c_in} to {c_out}", layer.to_geometry()?);
    assert_eq!(download_coords(context, &input)?, reference.inputs, "{label}");
    assert_eq!(download_coords(context, &output)?, reference.outputs, "{label}");

    let x = make_random_values(rng, dtype, (input.len(), c_in));
    let w = make_random_values(rng, dtype, (c_out, layer.tap_count(), c_in));
    let g = make_random_values(rng, dtype, (output.len(), c_out));
    let (features, gradient) = (to_device(context, dtype, &x)?, to_device(context, dtype, &g)?);
    let weight = to_device(context, dtype, &w)?.reshape(&[&[c_out], &layer.kernel[..], &[c_in]].concat())?;
    let result = ops::conv(context, features.erased(), weight.erased(), &map, &Epilogue::default())?;
    assert_close(context, &label, &result, &reference.convolve(&x, &w), 1.0);

    let (mut dx, mut dw) = (Array2::zeros(x.dim()), Array3::zeros(w.dim()));
    for (tap, output_row, input_row) in reference.list_pairs() {
        for (channel, &factor) in g.row(output_row).iter().enumerate() {
            dx.row_mut(input_row).scaled_add(factor, &w.slice(s![channel, tap, ..]));
            dw.slice_mut(s![channel, tap, ..]).scaled_add(factor, &x.row(input_row));
        }
    }
    let backward = BackwardMap::new(context, &map)?;
    let result = ops::conv_input_gradient(context, gradient.erased(), weight.erased(), &backward)?;
    // The contribution of duplicate outputs to an input's gradient is rounded before it is accumulated.
    let rounding_count = if output.has_duplicates() { 3.0 } else { 1.0 };
    assert_close(context, &format!("input gradient of {label}"), &result, &dx, rounding_count);
    if dtype.size() == 2 {
        let f32_weight = to_device(context, DType::F32, &(&w * (1.0 + 1e-5)))?;
        assert!(
            to_f64(context, &ops::round_weight(context, f32_weight.erased(), dtype)?)? == to_f64(context, &weight)?
        );
        let mixed = ops::mixed_conv_input_gradient(context, gradient.erased(), f32_weight.erased(), &backward, 1)?;
        assert!(to_f64(context, &mixed)? == to_f64(context, &result)?, "mixed input gradient of {label}");
    }
    // A weight whose axes are in the reverse order in memory, so that none can be merged.
    let reversed_axes = Vec::from_iter((0..weight.shape().len()).rev());
    for weight_dtype in [dtype, DType::F32].into_iter().take(if dtype.size() == 2 { 2 } else { 1 }) {
        let stored = to_device(context, weight_dtype, &w)?.reshape(weight.shape())?;
        let stored = stored.erased().permute(&reversed_axes)?.copy_to(context)?;
        let (strided, gradient) = (stored.erased().permute(&reversed_axes)?, gradient.erased());
        let actual = if weight_dtype == dtype {
            ops::conv_input_gradient(context, gradient, strided, &backward)?
        } else {
            assert!(to_f64(context, &ops::round_weight(context, strided, dtype)?)? == to_f64(context, &weight)?);
            ops::mixed_conv_input_gradient(context, gradient, strided, &backward, 1)?
        };
        assert!(to_f64(context, &actual)? == to_f64(context, &result)?, "strided {weight_dtype} weight of {label}");
    }
    let result = ops::conv_weight_gradient(context, gradient.erased(), features.erased(), &backward)?;
    assert_close(context, &format!("weight gradient of {label}"), &result, &dw, 1.0);
    let result = ops::conv_weight_gradient_wide(context, gradient.erased(), features.erased(), &backward)?;
    assert_eq!(result.dtype(), dtype.accumulator());
    assert_close(context, &format!("accumulator-dtype weight gradient of {label}"), &result, &dw, 1.0);
    assert_close(context, "bias gradient", &ops::sum_rows(context, gradient.erased())?, &g.sum_axis(Axis(0)), 1.0);
    Ok(())
}

fn random_layers_match_the_dense_reference(context: Context, rng: &mut Rng) -> Result<()> {
    let mut channels = [1, 3, 5, 18, 129, 16, 32, 64];
    rng.shuffle(&mut channels);
    for (&dtype, &channels) in DType::FLOATS.iter().zip(channels.as_chunks().0) {
        let layer = Layer::random(rng);
        check_layer(context, rng, &layer, dtype, channels)?;
    }
    Ok(())
}

/// On sm_90 these weight gradients are computed from the neighbor table, with as many taps per MMA as the channel
/// counts allow.
fn small_channel_counts_match_the_dense_reference(context: Context, rng: &mut Rng) -> Result<()> {
    let seed = rng.get_seed() as usize;
    let channels = [[4, 16], [8, 8], [16, 64], [24, 40], [64, 16], [32, 64], [48, 48]][seed % 7];
    let (kernel, dtype) = ([[3, 3, 3], [1, 3, 3], [5, 1, 5]][seed % 3].to_vec(), [DType::F16, DType::BF16][seed % 2]);
    // Sample 0 is almost dense, and the sites of sample 1 are isolated.
    let mut coords: Vec<Vec<usize>> = ndarray::indices([2, 14, 15, 16])
        .into_iter()
        .map(|(sample, z, y, x)| vec![sample, z, y, x])
        .filter(|site| if site[0] == 0 { rng.u8(..) > 2 } else { site[1..].iter().all(|position| position % 3 == 0) })
        .collect();
    rng.shuffle(&mut coords);
    let layer = Layer::cubic(LayerKind::Submanifold, [3, 1, 0], [14, 15, 16], coords);
    check_layer(context, rng, &Layer { kernel, ..layer }, dtype, channels)
}

/// The 12 seeds cover each tile shape of the forward pass and of the weight gradient, in f16, f32 and f64.
fn every_tile_shape_matches_the_dense_reference(context: Context, rng: &mut Rng) -> Result<()> {
    let seed = rng.get_seed() as usize;
    let (dtype, c_in) = ([DType::F16, DType::F32, DType::F64][seed % 3], [16, 24, 64, 120][seed / 3]);
    let layer =
        Layer::cubic(LayerKind::Submanifold, [3, 1, 0], [4, 5, 6], make_random_coords(rng, 2, &[4, 5, 6], 140, false));
    let c_outs = if dtype == DType::F16 { &[16, 32, 56, 96, 128][..] } else { &[16, 32, 56] };
    c_outs.iter().try_for_each(|&c_out| check_layer(context, rng, &layer, dtype, [c_in, c_out]))
}

/// Two or four taps share an MMA step. The last group of taps is incomplete, and most groups are partly active.
fn short_rows_match_the_dense_reference(context: Context) -> Result<()> {
    let rng = &mut Rng::with_seed(0);
    for (c_in, size) in (1..=8).zip([3, 5].into_iter().cycle()) {
        let coords = make_random_coords(rng, 2, &[9, 10, 11], 20 * c_in, false);
        let layer = Layer::cubic(LayerKind::Submanifold, [size, 1, 0], [9, 10, 11], coords);
        check_layer(context, rng, &layer, DType::F16, [c_in, 16])?;
    }
    Ok(())
}

/// Depending on the GPU, their weights fit in shared memory only because several taps share an MMA step.
fn first_layers_with_many_taps_match_the_dense_reference(context: Context) -> Result<()> {
    let rng = &mut Rng::with_seed(0);
    for (size, dtype, channels) in
        [(5, DType::F16, [7, 32]), (7, DType::BF16, [4, 24]), (5, DType::F32, [3, 32]), (7, DType::F64, [2, 32])]
    {
        let coords = make_random_coords(rng, 1, &[7, 8, 9], 100, false);
        check_layer(
            context,
            rng,
            &Layer::cubic(LayerKind::Submanifold, [size, 1, 0], [7, 8, 9], coords),
            dtype,
            channels,
        )?;
    }
    Ok(())
}

fn kernel_size_7_matches_the_dense_reference(context: Context) -> Result<()> {
    let rng = &mut Rng::with_seed(0);
    let layer =
        Layer::cubic(LayerKind::Submanifold, [7, 1, 0], [7, 8, 9], make_random_coords(rng, 2, &[7, 8, 9], 200, false));
    check_layer(context, rng, &layer, DType::F16, [4, 8])?;
    check_layer(
        context,
        rng,
        &Layer { kind: LayerKind::Strided, stride: vec![2; 3], padding: vec![3; 3], ..layer },
        DType::F16,
        [72, 40],
    )
}

fn epilogue_matches_its_formula(context: Context, rng: &mut Rng) -> Result<()> {
    let layer =
        Layer::cubic(LayerKind::Submanifold, [3, 1, 0], [5, 6, 7], make_random_coords(rng, 2, &[5, 6, 7], 150, false));
    let (dtype, [c_in, c_out]) = (
        select_conv_dtype(context, *rng.choice(DType::FLOATS).unwrap()),
        rng.choice([[5, 18], [16, 32], [128, 136]]).unwrap(),
    );
    let (input, _, map) = layer.build(context)?;
    let (x, w) =
        (make_random_values(rng, dtype, (input.len(), c_in)), make_random_values(rng, dtype, (c_out, 27, c_in)));
    let residual_values = make_random_values(rng, dtype, (input.len(), c_out));
    let mut values: [Array1<f64>; 5] = std::array::from_fn(|_| make_random_values(rng, dtype, c_out));
    values[2].mapv_inplace(f64::abs);
    let mut vectors = Vec::new();
    for (values, default) in values.iter_mut().zip([0.0, 0.0, 0.5, 1.0, 0.0]) {
        let vector = to_device(context, if rng.bool() { dtype } else { dtype.accumulator() }, values)?;
        vectors.push((rng.u8(..4) > 0).then_some(vector).or_else(|| (values.fill(default), None).1));
    }
    let (activation, residual) = (rng.choice(ACTIVATIONS).unwrap(), to_device(context, dtype, &residual_values)?);
    let [bias, mean, variance, scale, shift] = std::array::from_fn(|index| vectors[index].as_ref().map(Tensor::erased));
    let epilogue =
        Epilogue { bias, mean, variance, epsilon: 0.5, scale, shift, residual: Some(residual.erased()), activation };
    let (features, weight) = (to_device(context, dtype, &x)?, to_device(context, dtype, &w)?);
    let result = ops::conv(context, features.erased(), weight.erased(), &map, &epilogue)?;

    let [bias, mean, variance, scale, shift] = values;
    let preactivation = (layer.build_reference().convolve(&x, &w) + bias - mean) * scale / (variance + 0.5).sqrt()
        + shift
        + residual_values;
    let expected = preactivation.mapv(|y| apply_activation(activation, y));
    // A bounded activation's outputs are small relative to its inputs, whose absolute errors they inherit.
    let is_bounded = matches!(activation, Activation::Sigmoid | Activation::Tanh | Activation::Hardsigmoid);
    let rounding_count = if is_bounded && dtype == DType::F32 { 200.0 } else { 1.0 };
    assert_close(context, &format!("{epilogue:?}"), &result, &expected, rounding_count);
    Ok(())
}

/// Returns the output, the input gradient and the weight gradient.
pub(super) fn run_forward_backward(
    context: Context,
    layer: &Layer,
    dtype: DType,
    [x, g]: [&Array2<f64>; 2],
    w: &Array3<f64>,
) -> Result<[Tensor; 3]> {
    let (map, weight) = (layer.build(context)?.2, to_device(context, dtype, w)?);
    let (features, gradient) = (to_device(context, dtype, x)?, to_device(context, dtype, g)?);
    let backward = BackwardMap::new(context, &map)?;
    Ok([
        ops::conv(context, features.erased(), weight.erased(), &map, &Epilogue::default())?,
        ops::conv_input_gradient(context, gradient.erased(), weight.erased(), &backward)?,
        ops::conv_weight_gradient(context, gradient.erased(), features.erased(), &backward)?,
    ])
}

/// Has enough rows for a sorted table and for several tiles per block. The CPU's f64 result is the reference.
fn large_layers_match_f64_and_are_deterministic(context: Context, rng: &mut Rng) -> Result<()> {
    use {DType::*, LayerKind::*};
    let (kind, window, dtype, [c_in, c_out]) = [
        (Submanifold, [3, 1, 0], F16, [16, 16]),
        (Submanifold, [3, 1, 0], BF16, [32, 32]),
        (Submanifold, [3, 1, 0], F16, [64, 64]),
        (Submanifold, [3, 1, 0], F16, [128, 128]),
        (Submanifold, [3, 1, 0], BF16, [192, 96]),
        (Submanifold, [5, 1, 0], F16, [4, 32]),
        (Submanifold, [3, 1, 0], F32, [64, 64]),
        (Strided, [3, 2, 1], F16, [64, 128]),
        (Strided, [2, 2, 0], F16, [256, 320]),
        (Strided, [3, 2, 1], F32, [16, 32]),
        (Inverse, [2, 2, 0], BF16, [256, 256]),
        (Transposed, [2, 2, 0], F16, [48, 20]),
    ][rng.get_seed() as usize];
    let dtype = select_conv_dtype(context, dtype);
    let (row_count, has_duplicates) =
        (if context.device() == sparsevox::Device::Cpu { 2000 } else { 45000 }, rng.get_seed() % 5 == 4);
    let shape = [20, 40, row_count / 200];
    let layer = Layer::cubic(kind, window, shape, make_random_coords(rng, 2, &shape, row_count, has_duplicates));
    let (input, output, _) = layer.build(Context::CPU)?;
    assert_eq!(download_coords(context, &layer.build(context)?.1)?, download_coords(Context::CPU, &output)?);
    let (x, g) =
        (make_random_values(rng, dtype, (input.len(), c_in)), make_random_values(rng, dtype, (output.len(), c_out)));
    let w = make_random_values(rng, dtype, (c_out, layer.tap_count(), c_in));
    let (expected, second_run) = (
        run_forward_backward(Context::CPU, &layer, F64, [&x, &g], &w)?,
        run_forward_backward(context, &layer, dtype, [&x, &g], &w)?,
    );
    for (index, result) in run_forward_backward(context, &layer, dtype, [&x, &g], &w)?.iter().enumerate() {
        let expected = expected[index].view::<f64>()?.to_ndarray()?.to_owned();
        let rounding_count = if index == 1 && has_duplicates { 3.0 } else { 1.0 };
        assert_close(
            context,
            ["output", "input gradient", "weight gradient"][index],
            result,
            &expected,
            rounding_count,
        );
        assert!(
            to_f64(context, result)? == to_f64(context, &second_run[index])?,
            "result {index} changed between runs"
        );
    }
    Ok(())
}

fn results_are_independent_of_thread_count() -> Result<()> {
    let rng = &mut Rng::with_seed(0);
    let layer = Layer::cubic(
        LayerKind::Submanifold,
        [3, 1, 0],
        [9, 30, 30],
        make_random_coords(rng, 2, &[9, 30, 30], 6000, true),
    );
    let (x, w) = (make_random_values(rng, DType::F32, (6000, 20)), make_random_values(rng, DType::F32, (20, 27, 20)));
    let run_with_threads = |count| {
        let pool = rayon::ThreadPoolBuilder::new().num_threads(count).build().unwrap();
        let results =
            pool.install(|| run_forward_backward(Context::Cpu(&Rayon), &layer, DType::F32, [&x, &x], &w)).unwrap();
        results.map(|result| to_f64(Context::CPU, &result).unwrap())
    };
    assert!(run_with_threads(1) == run_with_threads(13));
    Ok(())
}

/// Has enough rows that each pass is split into several tasks.
fn many_tasks_match_the_dense_reference() -> Result<()> {
    let (rng, pool) = (&mut Rng::with_seed(0), rayon::ThreadPoolBuilder::new().num_threads(5).build().unwrap());
    for (kind, window, dtype, channels) in [
        (LayerKind::Submanifold, [3, 1, 0], DType::F32, [16, 32]),
        (LayerKind::Strided, [3, 2, 1], DType::F16, [9, 16]),
        (LayerKind::Submanifold, [3, 1, 0], DType::BF16, [16, 70]),
        (LayerKind::Submanifold, [3, 1, 0], DType::F16, [32, 10]),
    ] {
        let layer = Layer::cubic(kind, window, [9, 40, 70], make_random_coords(rng, 2, &[9, 40, 70], 9000, false));
        pool.install(|| check_layer(Context::CPU, rng, &layer, dtype, channels))?;
    }
    Ok(())
}

/// Convolves one channel on a 1D grid with the kernel `[1, 1, 1]`.
fn sum_neighbors(context: Context, dtype: DType, positions: &[usize], values: &[f64]) -> Result<Vec<f64>> {
    let sites = make_1d_sites(context, positions, 9)?;
    let map = KernelMap::new(context, &sites, &sites, &Geometry::submanifold(&[3])?)?;
    let features = to_device(context, dtype, &Array1::from(values.to_vec()).insert_axis(Axis(1)))?;
    let weight = to_device(context, dtype, &Array3::ones((1, 3, 1)))?;
    to_f64(context, &ops::conv(context, features.erased(), weight.erased(), &map, &Epilogue::default())?)
}

fn neighbors_read_the_first_duplicate_row(context: Context) -> Result<()> {
    assert_eq!(sum_neighbors(context, DType::F32, &[1, 1, 2], &[1.0, 10.0, 100.0])?, [101.0, 110.0, 101.0]);
    Ok(())
}

fn accumulation_avoids_overflow_and_nan_stays_local(context: Context) -> Result<()> {
    assert_eq!(sum_neighbors(context, DType::F16, &[1, 2, 3], &[4e4, 4e4, -4e4])?, [f64::INFINITY, 4e4, 0.0]);
    for dtype in DType::FLOATS.iter().map(|&dtype| select_conv_dtype(context, dtype)) {
        let sums = sum_neighbors(context, dtype, &[0, 1, 2, 5, 8], &[f64::NAN, 1.0, 2.0, f64::INFINITY, 4.0])?;
        assert!(sums[0].is_nan() && sums[1].is_nan() && sums[2..] == [3.0, f64::INFINITY, 4.0], "{dtype}: {sums:?}");
    }
    Ok(())
}

fn strided_and_unaligned_views_match_the_dense_reference(context: Context) -> Result<()> {
    let rng = &mut Rng::with_seed(0);
    let layer =
        Layer::cubic(LayerKind::Submanifold, [3, 1, 0], [5, 6, 7], make_random_coords(rng, 2, &[5, 6, 7], 99, true));
    let (map, dtype) = (layer.build(context)?.2, DType::F16);
    let (padded_features, transposed_weight) =
        (make_random_values(rng, dtype, (99, 25)), make_random_values(rng, dtype, (27, 16, 16)));
    let expected = layer
        .build_reference()
        .convolve(&padded_features.slice(s![.., 9..]).to_owned(), &transposed_weight.clone().permuted_axes([2, 0, 1]));
    let (features, weight) = (
        to_device(context, dtype, &padded_features)?.slice(1, 9..25)?,
        to_device(context, dtype, &transposed_weight)?.permute(&[2, 0, 1])?,
    );
    let mut unaligned = Tensor::zeros(&context, dtype, &[1 + 99 * 16])?.slice(0, 1..1 + 99 * 16)?.reshape(&[99, 16])?;
    sparsevox::tensor::copy(context, features.erased(), unaligned.erased_mut()?)?;
    for features in [features, unaligned] {
        let result = ops::conv(context, features.erased(), weight.erased(), &map, &Epilogue::default())?;
        assert_close(context, &features.to_string(), &result, &expected, 1.0);
    }
    Ok(())
}

fn invalid_arguments_are_rejected(context: Context) -> Result<()> {
    let sites = make_sites(context, &[vec![0, 1, 1], vec![0, 1, 2]], 1, &[4, 4])?;
    let map = KernelMap::new(context, &sites, &sites, &Geometry::submanifold(&[1, 3])?)?;
    let zeros = |dtype, shape: &[usize]| Tensor::zeros(&context, dtype, shape).unwrap();
    let (features, weight) = (zeros(DType::F32, &[2, 4]), zeros(DType::F32, &[8, 1, 3, 4]));
    let conv = |features: &Tensor, weight: &Tensor, bias: Option<&Tensor>| {
        let epilogue = Epilogue { bias: bias.map(Tensor::erased), ..Epilogue::default() };
        ops::conv(context, features.erased(), weight.erased(), &map, &epilogue)
    };
    assert_error_contains(conv(&zeros(DType::F32, &[3, 4]), &weight, None), &["features", "[2, _]", "[3, 4]"]);
    assert_error_contains(conv(&zeros(DType::I32, &[2, 4]), &weight, None), &["features", "float32", "int32"]);
    assert_error_contains(conv(&features, &zeros(DType::F16, &[8, 1, 3, 4]), None), &["weight", "float32", "float16"]);
    assert_error_contains(
        conv(&features, &zeros(DType::F32, &[8, 3, 1, 4]), None),
        &["weight", "[_, 1, 3, 4]", "[8, 3, 1, 4]"],
    );
    assert_error_contains(
        conv(&features, &zeros(DType::F32, &[8, 1, 3, 5]), None),
        &["weight", "[_, 1, 3, 4]", "[8, 1, 3, 5]"],
    );
    assert_error_contains(conv(&features, &zeros(DType::F32, &[0, 1, 3, 4]), None), &["weight", "channels", "0"]);
    assert_error_contains(conv(&features, &weight, Some(&zeros(DType::F32, &[7]))), &["bias", "[8]", "[7]"]);
    if let Context::Gpu(_) = context {
        assert_error_contains(conv(&features, &weight.erased().to_host(context)?, None), &["weight", "cuda:0", "cpu"]);
    }
    assert_eq!(conv(&features, &weight, None)?.shape(), [2, 8]);
    Ok(())
}

fn features_may_exceed_2_gib(gpu: &OwnedGpu) -> Result<()> {
    let (context, row_count) = (gpu.into(), limit_iterations(2048) * 1024 + 1);
    let coords: Vec<i32> = (0..row_count as i32).flat_map(|x| [0, x]).collect();
    let sites = sparsevox::Sites::new(context, upload(context, &coords, &[row_count, 2])?.view()?, 1, &[row_count])?;
    let map = KernelMap::new(context, &sites, &sites, &Geometry::submanifold(&[3])?)?;
    let mut features = Tensor::zeros(&context, DType::F32, &[row_count, 256])?;
    let last_row = upload(context, &[2f32; 256], &[1, 256])?;
    sparsevox::tensor::copy(context, last_row.erased(), features.erased_mut()?.slice(0, row_count - 1..row_count)?)?;
    let (weight, backward) =
        (upload(context, &vec![1f32; 256 * 3 * 256], &[256, 3, 256])?, BackwardMap::new(context, &map)?);
    let output = ops::conv(context, features.erased(), weight.erased(), &map, &Epilogue::default())?;
    let input_gradient = ops::conv_input_gradient(context, features.erased(), weight.erased(), &backward)?;
    for result in [output, input_gradient] {
        assert_eq!(
            to_f64(context, &result.slice(0, row_count - 3..row_count)?)?,
            [[0.0; 256], [512.0; 256], [512.0; 256]].concat()
        );
    }
    let weight_gradient = ops::conv_weight_gradient(context, features.erased(), features.erased(), &backward)?;
    assert_eq!(to_f64(context, &weight_gradient)?, [[0.0; 256], [4.0; 256], [0.0; 256]].concat().repeat(256));
    Ok(())
}
