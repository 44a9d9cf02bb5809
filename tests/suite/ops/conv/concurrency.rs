//! Convolution on busy streams, from many threads, and after an out-of-memory error.

use std::assert_matches;

use fastrand::Rng;
use sparsevox::{
    BackwardMap, Context, DType, Error, Result, Tensor,
    gpu::OwnedGpu,
    ops::{self, Epilogue},
    tensor::copy,
};

use crate::support::{
    assertions::assert_close,
    conv_reference::{Layer, LayerKind},
    gpu::StreamBlocker,
    harness::run_on_threads,
    sites::make_random_coords,
    tensors::{make_random_values, to_device, to_f64},
};

trials! {
    gpu_only: conv_waits_for_pending_writes, concurrent_streams_match_serial_results, conv_succeeds_after_out_of_memory;
}

fn make_layer(kind: LayerKind, row_count: usize, rng: &mut Rng) -> Layer {
    Layer::cubic(kind, [3, 2, 1], [9, 20, 20], make_random_coords(rng, 2, &[9, 20, 20], row_count, false))
}

fn conv_waits_for_pending_writes(gpu: &OwnedGpu) -> Result<()> {
    let (other_gpu, rng) = (OwnedGpu::new(0)?, &mut Rng::with_seed(0));
    let (blocked_context, layer) = (Context::from(gpu), make_layer(LayerKind::Submanifold, 2000, rng));
    let (input, _, map) = layer.build(blocked_context)?;
    let (x, w) =
        (make_random_values(rng, DType::F16, (input.len(), 16)), make_random_values(rng, DType::F16, (16, 27, 16)));
    let (source, weight) = (to_device(blocked_context, DType::F16, &x)?, to_device(blocked_context, DType::F16, &w)?);
    let (expected, mut blocker) = (layer.build_reference().convolve(&x, &w), StreamBlocker::new(gpu)?);
    // The convolution runs on the blocked stream first, and then on another stream.
    for context in [blocked_context, (&other_gpu).into()] {
        let conv =
            |features: &Tensor| ops::conv(context, features.erased(), weight.erased(), &map, &Epilogue::default());
        let mut features = Tensor::zeros(&blocked_context, DType::F16, source.shape())?;
        // Compile the kernel first, because compilation takes longer than the delay.
        conv(&features)?;
        context.synchronize()?;
        blocker.enqueue_delay(blocked_context)?;
        copy(blocked_context, source.erased(), features.erased_mut()?)?;
        assert_close(context, "output", &conv(&features)?, &expected, 1.0);
    }
    Ok(())
}

/// Builds the maps of a strided layer on random sites, and returns its output and both gradients.
fn run_training_step(context: Context, seed: u64) -> Result<Vec<Vec<f64>>> {
    let rng = &mut Rng::with_seed(seed);
    let (input, _, map) = make_layer(LayerKind::Strided, rng.usize(500..3000), rng).build(context)?;
    let features = to_device(context, DType::F32, &make_random_values(rng, DType::F32, (input.len(), 16)))?;
    let weight = to_device(context, DType::F32, &make_random_values(rng, DType::F32, (32, 27, 16)))?;
    let (features, weight, backward) = (features.erased(), weight.erased(), BackwardMap::new(context, &map)?);
    let output = ops::conv(context, features, weight, &map, &Epilogue::default())?;
    let input_gradient = ops::conv_input_gradient(context, output.erased(), weight, &backward)?;
    let weight_gradient = ops::conv_weight_gradient(context, output.erased(), features, &backward)?;
    [output, input_gradient, weight_gradient].iter().map(|result| to_f64(context, result)).collect()
}

fn concurrent_streams_match_serial_results(gpu: &OwnedGpu) -> Result<()> {
    let work = |thread: u64| -> Result<Vec<_>> {
        let thread_gpu = OwnedGpu::new(0)?;
        (0..6).map(|step| run_training_step((&thread_gpu).into(), (thread + step) % 8)).collect()
    };
    let results = run_on_threads(8, work, || Ok(()))?;
    let serial_results = (0..8).map(|seed| run_training_step(gpu.into(), seed)).collect::<Result<Vec<_>>>()?;
    for (thread, steps) in results.iter().enumerate() {
        let is_equal = steps.iter().enumerate().all(|(step, result)| *result == serial_results[(thread + step) % 8]);
        assert!(is_equal, "thread {thread} differs from the single-threaded results");
    }
    Ok(())
}

fn conv_succeeds_after_out_of_memory(gpu: &OwnedGpu) -> Result<()> {
    let (context, row_count) = (Context::from(gpu), 1 << 22);
    let expected = run_training_step(context, 0)?;
    let coords = Tensor::zeros(&context, DType::I32, &[row_count, 2])?;
    let sites = sparsevox::Sites::new(context, coords.view()?, 1, &[4])?;
    let map = sparsevox::KernelMap::new(context, &sites, &sites, &sparsevox::Geometry::submanifold(&[1])?)?;
    // The output requires 1 TiB.
    let features = Tensor::zeros(&context, DType::F32, &[row_count, 4])?;
    let weight = Tensor::zeros(&context, DType::F32, &[ops::MAX_CHANNELS, 1, 4])?;
    let result = ops::conv(context, features.erased(), weight.erased(), &map, &Epilogue::default());
    assert_matches!(result, Err(Error::OutOfMemory { bytes, .. }) if bytes == 1 << 40);
    assert!(run_training_step(context, 0)? == expected);
    Ok(())
}
