//! Convolutions in a context that allows TF32.

use fastrand::Rng;
use ndarray::Array;
use sparsevox::{Context, DType, Engine, Result, gpu::OwnedGpu};

use super::ungrouped::run_forward_backward;
use crate::support::{
    assertions::assert_close,
    conv_reference::{Layer, LayerKind},
    network_reference::{HostInput, build_network, download_features},
    sites::make_random_coords,
};

trials! {
    gpu_only: operands_are_rounded_to_nearest, engine_follows_each_context;
}

fn has_tf32(gpu: &OwnedGpu) -> bool {
    gpu.properties().arch >= 80
}

fn operands_are_rounded_to_nearest(gpu: &OwnedGpu) -> Result<()> {
    let (gpu, rng) = (gpu.clone().with_tf32(true), &mut Rng::with_seed(0));
    let round = |value: f64| match has_tf32(&gpu) {
        true => f32::from_bits(((value as f32).to_bits() + 0x1000) & !0x1fff).into(),
        false => value,
    };
    let coords = make_random_coords(rng, 2, &[4, 5, 12], 200, false);
    let (row_count, layer) = (coords.len(), Layer::cubic(LayerKind::Submanifold, [3, 1, 0], [4, 5, 12], coords));
    // The nearest TF32 values are multiples of 1/16, whose sums are exact although tensor cores truncate each addition.
    // Half of the values are below that multiple in magnitude, so that truncating them gives another result.
    let mut make_value = || f64::from(f32::from(rng.i8(-16..=16)) / 16.0 * (1.0 + (2.0 * rng.f32() - 1.0) / 8192.0));
    for [c_in, c_out] in [[5, 16], [16, 64], [40, 96], [36, 72], [128, 128]] {
        let [x, g] = [c_in, c_out].map(|channels| Array::from_shape_simple_fn((row_count, channels), &mut make_value));
        let w = Array::from_shape_simple_fn((c_out, 27, c_in), &mut make_value);
        let expected =
            run_forward_backward(Context::CPU, &layer, DType::F64, [&x.mapv(round), &g.mapv(round)], &w.mapv(round))?;
        let actual = run_forward_backward((&gpu).into(), &layer, DType::F32, [&x, &g], &w)?;
        for (index, label) in ["output", "input gradient", "weight gradient"].into_iter().enumerate() {
            let expected = expected[index].view::<f64>()?.to_ndarray()?.to_owned();
            assert_close((&gpu).into(), &format!("{label} of {c_in} to {c_out}"), &actual[index], &expected, 1.0);
        }
    }
    Ok(())
}

fn engine_follows_each_context(gpu: &OwnedGpu) -> Result<()> {
    let mut engine = Engine::new(Context::from(gpu).device(), &build_network(DType::F32, 16)?)?;
    let input = HostInput::random(0, 100).to_device(gpu.into(), DType::F32)?;
    let [exact, rounded, exact_again] = [false, true, false].map(|allows_tf32| {
        let gpu = &gpu.clone().with_tf32(allows_tf32);
        download_features(gpu.into(), &engine.run(gpu.into(), input.as_frame())?).map(|outputs| outputs.concat())
    });
    let (exact, rounded) = (exact?, rounded?);
    assert_eq!(exact, exact_again?);
    let squared_error: f64 = exact.iter().zip(&rounded).map(|(a, b)| (a - b).powi(2)).sum();
    let error = (squared_error / exact.iter().map(|value| value * value).sum::<f64>()).sqrt();
    assert!(error < 2e-3 && (error > 1e-5) == has_tf32(gpu), "relative error {error}");
    Ok(())
}
