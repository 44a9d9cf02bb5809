//! A row's result does not depend on the tile sizes and the schedule that the other rows select.

use fastrand::Rng;
use ndarray::{Array1, Axis, concatenate};
use sparsevox::{
    Context, DType, Geometry, KernelMap, Result, Sites,
    gpu::OwnedGpu,
    ops::{self, Epilogue},
};

use crate::support::{
    sites::{make_random_coords, make_sites},
    tensors::{make_random_values, to_device, to_f64},
};

trials! {
    gpu_only: results_are_independent_of_row_count, tf32_results_are_independent_of_row_count,
        f32_results_are_independent_of_row_count, partial_tiles_are_independent_of_row_count;
    cpu_and_gpu: tiles_without_neighbors_get_the_bias;
}

const SHAPE: [usize; 3] = [8, 16, 16];

/// It has about 600 sites.
fn make_sample() -> Vec<Vec<usize>> {
    make_random_coords(&mut Rng::with_seed(0), 1, &SHAPE, 700, false)
}

/// Returns `copy_count` copies of one sample, as the first samples of a batch.
fn make_copies(context: Context, copy_count: usize, batch_size: usize) -> Result<Sites> {
    let sample = &make_sample();
    let copy_sample = |index| sample.iter().map(move |site| [&[index], &site[1..]].concat());
    make_sites(context, &Vec::from_iter((0..copy_count).flat_map(copy_sample)), batch_size, &SHAPE)
}

/// The copies of one sample have enough rows to select each of a layer's configurations.
fn check_row_counts(context: Context, dtype: DType, channel_counts: &[[usize; 2]]) -> Result<()> {
    let rng = &mut Rng::with_seed(1);
    for &[c_in, c_out] in channel_counts {
        let x = make_random_values(rng, dtype, (make_sample().len(), c_in));
        let weight = to_device(context, dtype, &make_random_values(rng, dtype, (c_out, 27, c_in)))?;
        let convolve_copies = |batch_size: usize| {
            let sites = make_copies(context, batch_size, batch_size)?;
            let map = KernelMap::new(context, &sites, &sites, &Geometry::submanifold(&[3; 3])?)?;
            let features = to_device(context, dtype, &concatenate(Axis(0), &vec![x.view(); batch_size]).unwrap())?;
            to_f64(context, &ops::conv(context, features.erased(), weight.erased(), &map, &Epilogue::default())?)
        };
        let expected = convolve_copies(1)?;
        for batch_size in [8, 20, 35, 80, 240] {
            let is_equal = convolve_copies(batch_size)? == expected.repeat(batch_size);
            assert!(is_equal, "{c_in} to {c_out} channels, {batch_size} samples");
        }
    }
    Ok(())
}

fn results_are_independent_of_row_count(gpu: &OwnedGpu) -> Result<()> {
    let channel_counts = [[4, 16], [16, 16], [16, 32], [32, 32], [32, 64], [64, 64], [96, 96], [128, 128], [64, 256]];
    check_row_counts(gpu.into(), DType::F16, &channel_counts)
}

fn tf32_results_are_independent_of_row_count(gpu: &OwnedGpu) -> Result<()> {
    check_row_counts((&gpu.clone().with_tf32(true)).into(), DType::F32, &[[32, 32], [40, 64], [64, 96], [24, 128]])
}

fn f32_results_are_independent_of_row_count(gpu: &OwnedGpu) -> Result<()> {
    check_row_counts(gpu.into(), DType::F32, &[[32, 32], [64, 64], [36, 72], [64, 128]])
}

fn partial_tiles_are_independent_of_row_count(gpu: &OwnedGpu) -> Result<()> {
    check_row_counts(gpu.into(), DType::F16, &[[40, 40], [72, 80], [100, 100], [24, 232]])
}

/// Only the first samples of the output have inputs, so a sorted table has many tiles without an active tap.
fn tiles_without_neighbors_get_the_bias(context: Context) -> Result<()> {
    let (rng, geometry) = (&mut Rng::with_seed(1), Geometry::strided(&[3; 3], &[1; 3], &[1; 3])?);
    for (channel_count, input_count, output_count) in [(128, 20, 35), (128, 1, 60), (96, 40, 240)] {
        let x = make_random_values(rng, DType::F16, (make_sample().len(), channel_count));
        let weight = make_random_values(rng, DType::F16, (channel_count, 27, channel_count));
        let bias = Array1::from_shape_fn(channel_count, |channel| channel as f64);
        let [weight, device_bias] = [to_device(context, DType::F16, &weight)?, to_device(context, DType::F16, &bias)?];
        let convolve_copies = |input_count: usize, output_count: usize| {
            let [input, output] = [input_count, output_count].map(|count| make_copies(context, count, output_count));
            let map = KernelMap::tuned(context, &input?, &output?, &geometry, 512)?;
            let features =
                to_device(context, DType::F16, &concatenate(Axis(0), &vec![x.view(); input_count]).unwrap())?;
            let epilogue = Epilogue { bias: Some(device_bias.erased()), ..Epilogue::default() };
            to_f64(context, &ops::conv(context, features.erased(), weight.erased(), &map, &epilogue)?)
        };
        let mut expected = convolve_copies(1, 1)?.repeat(input_count);
        expected.extend(bias.to_vec().repeat((output_count - input_count) * x.nrows()));
        assert!(convolve_copies(input_count, output_count)? == expected, "{input_count} of {output_count} samples");
    }
    Ok(())
}
