//! Calibration: the selected layers and ranges, the report, and invalid frames.

use fastrand::Rng;
use sparsevox::{
    Context, DType, Engine, Geometry, Network, Result,
    net::{Calibration, Form, Frame, Node, Precision},
    ops::Activation,
};

use crate::support::{
    assertions::assert_error_contains,
    frames::IntegerFrame,
    tensors::{download_bytes, make_random_values, to_device, to_f64, upload},
};

trials! {
    cpu_and_gpu: calibrated_network_is_accurate_and_equal_on_both_devices, invalid_frames_are_rejected;
    cpu_only: slow_and_excluded_layers_keep_their_dtype, ranges_do_not_depend_on_the_order_of_frames;
}

const CPU: Context = Context::CPU;
const SHAPE: [usize; 3] = [4, 8, 8];

fn make_frame(context: Context, seed: u64, size: [usize; 2]) -> Result<IntegerFrame> {
    IntegerFrame::new(context, &mut Rng::with_seed(seed), &[&[1], &SHAPE[..]].concat(), size)
}

/// Adds a convolution with random weights. Without a `geometry`, it inverts the last strided one.
fn add_conv(network: &mut Network, input: Node, geometry: Option<Geometry>, [c_in, c_out]: [usize; 2]) -> Result<Node> {
    let size = geometry.map_or(2, |geometry| geometry.kernel()[0]);
    let values =
        make_random_values(&mut Rng::with_seed(input.index() as u64), DType::F32, [c_out, size, size, size, c_in]);
    let weight = to_device(CPU, DType::F32, &(values / ((c_in * size) as f64).sqrt()))?;
    match geometry {
        Some(geometry) => network.conv(input, &geometry, weight, None),
        None => network.inverse_conv(input, weight, None),
    }
}

/// Returns a U-Net of two levels on 32 channels, and its convolutions: stem, down, residual, up and head.
fn build_unet(dtype: DType) -> Result<(Network, [Node; 5])> {
    let (mut network, same) = (Network::new(dtype, 32, &SHAPE)?, Some(Geometry::submanifold(&[3; 3])?));
    let input = network.input();
    let stem = add_conv(&mut network, input, same, [32, 32])?;
    let skip = network.activation(stem, Activation::LeakyRelu(0.1))?;
    let down = add_conv(&mut network, skip, Some(Geometry::strided(&[2; 3], &[2; 3], &[0; 3])?), [32, 64])?;
    let residual = add_conv(&mut network, down, same, [64, 64])?;
    let sum = network.add(residual, down)?;
    let up = add_conv(&mut network, sum, None, [64, 32])?;
    let joined = network.concat(&[up, skip])?;
    let head = add_conv(&mut network, joined, same, [64, 5])?;
    network.output("logits", head, Form::Features).map(|()| (network, [stem, down, residual, up, head]))
}

fn calibrate(context: Context, network: &Network, seeds: &[u64]) -> Result<Calibration> {
    let mut calibration = Calibration::new(context.device(), network)?;
    for &seed in seeds {
        calibration.add_frame(context, make_frame(context, seed, [100, network.channels()])?.as_frame())?;
    }
    Ok(calibration)
}

fn calibrated_network_is_accurate_and_equal_on_both_devices(context: Context) -> Result<()> {
    let (network, layers) = build_unet(DType::F32)?;
    let calibration = calibrate(context, &network, &[0, 1])?;
    let quantized = calibration.quantize_network(Precision::Int8, &[])?;
    let ranges = layers.map(|node| quantized.get_quantization(node).unwrap().input_range);
    assert_eq!(ranges[1], ranges[4], "both layers read the skip connection");

    let run_network = |context: Context, network| -> Result<_> {
        let frame = make_frame(context, 2, [100, 32])?;
        Ok(Engine::new(context.device(), network)?.run(context, frame.as_frame())?.remove(0).features)
    };
    let (output, expected) = (run_network(context, &quantized)?, to_f64(CPU, &run_network(CPU, &network)?)?);
    assert_eq!(download_bytes(context, output.erased())?, download_bytes(CPU, run_network(CPU, &quantized)?.erased())?);
    let squared_error: f64 = to_f64(context, &output)?.iter().zip(&expected).map(|(a, b)| (a - b).powi(2)).sum();
    let error = (squared_error / expected.iter().map(|value| value * value).sum::<f64>()).sqrt();
    assert!(error > 0.001 && error < 0.04, "{error}");

    let report = calibration.measure_errors(context, &quantized, make_frame(context, 2, [100, 32])?.as_frame())?;
    assert_eq!(Vec::from_iter(report.layers.iter().map(|layer| layer.node)), layers);
    assert!(report.layers.iter().all(|layer| layer.relative_error.is_some_and(|error| error < 0.04)), "{report}");
    assert!((report.layers[4].relative_error.unwrap() - error).abs() < 1e-4, "{report}");
    assert_eq!(report.to_string().matches("int8").count(), 5);
    Ok(())
}

fn invalid_frames_are_rejected(context: Context) -> Result<()> {
    let (network, _) = build_unet(DType::F16)?;
    let mut calibration = calibrate(context, &network, &[])?;
    assert_error_contains(calibration.quantize_network(Precision::Int8, &[]), &["calibration", "0 frames"]);
    calibration.add_frame(context, make_frame(context, 0, [0, 32])?.as_frame())?;
    assert_error_contains(calibration.quantize_network(Precision::Int8, &[]), &["calibration", "a site"]);
    let coords = upload(context, &[0; 4], &[1, 4])?;
    for (value, location) in [(f32::NAN, "its inputs"), (f32::NEG_INFINITY, "its inputs"), (1e6, "node 0")] {
        let features = upload(context, &[value; 32], &[1, 32])?;
        let frame = Frame::Voxels { features: features.erased(), coords: coords.view()?, batch: 1 };
        assert_error_contains(calibration.add_frame(context, frame), &["calibration frame 1", "finite", location]);
    }
    assert_error_contains(calibration.add_frame(context, make_frame(context, 0, [5, 3])?.as_frame()), &["features"]);

    calibration.add_frame(context, make_frame(context, 0, [100, 32])?.as_frame())?;
    let [actual, expected] = [calibration, calibrate(context, &network, &[0])?]
        .map(|calibration| calibration.quantize_network(Precision::Int8, &[]).unwrap().to_graph().unwrap().0);
    assert_eq!(actual, expected);
    Ok(())
}

fn slow_and_excluded_layers_keep_their_dtype() -> Result<()> {
    let mut network = Network::new(DType::F32, 16, &SHAPE)?;
    let ([same, pointwise], input) = ([3, 1].map(|size| Geometry::submanifold(&[size; 3]).ok()), network.input());
    let narrow = add_conv(&mut network, input, same, [16, 32])?;
    let after_conv = add_conv(&mut network, narrow, pointwise, [32, 32])?;
    let squared = network.multiply(after_conv, after_conv)?;
    let after_expression = add_conv(&mut network, squared, pointwise, [32, 32])?;
    let excluded = add_conv(&mut network, after_expression, same, [32, 32])?;
    let wide = add_conv(&mut network, excluded, same, [32, 40])?;
    let unaligned = add_conv(&mut network, wide, same, [40, 32])?;
    let zeros = network.above(unaligned, 1e9)?;
    let after_zeros = add_conv(&mut network, zeros, same, [32, 32])?;
    network.output("output", after_zeros, Form::Features)?;

    let calibration = calibrate(CPU, &network, &[0])?;
    let quantized = calibration.quantize_network(Precision::Int8, &[excluded])?;
    let layers = [narrow, after_conv, after_expression, excluded, wide, unaligned, after_zeros];
    assert_eq!(
        Vec::from_iter(layers.into_iter().filter(|&node| quantized.get_quantization(node).is_some())),
        [after_conv, wide]
    );
    assert_error_contains(calibration.quantize_network(Precision::Int8, &[squared]), &["float_layers", "node 3"]);
    let frame = make_frame(CPU, 0, [9, 16])?;
    assert_error_contains(
        calibration.measure_errors(CPU, &build_unet(DType::F32)?.0, frame.as_frame()),
        &["quantized"],
    );
    Ok(())
}

fn ranges_do_not_depend_on_the_order_of_frames() -> Result<()> {
    let (network, _) = build_unet(DType::F32)?;
    let get_graph =
        |seeds| Result::<_>::Ok(calibrate(CPU, &network, seeds)?.quantize_network(Precision::Fp8, &[])?.to_graph()?.0);
    assert_eq!(get_graph(&[0, 1, 2])?, get_graph(&[2, 0, 1])?);
    assert_ne!(get_graph(&[0, 1, 2])?, get_graph(&[3])?);
    Ok(())
}
