//! 8-bit layers against convolutions in f64 of rounded values. Scales are powers of two, so int8 results are exact.

use fastrand::Rng;
use half::{bf16, f16};
use ndarray::{Array1, Array2, Array4, Axis, concatenate, s};
use sparsevox::{
    Context, DType, Engine, Geometry, KernelMap, Network, Result, Tensor,
    net::{Form, Frame, Node, Precision, Quantization, precompile},
    ops::{self, Activation, Conv2dWeight, Window2d},
};

use crate::support::{
    assertions::assert_error_contains,
    frames::{IntegerFrame, reload_engine},
    sites::make_sites,
    tensors::{to_device, to_f64, upload},
};

trials! {
    cpu_and_gpu: int8_residual_blocks_are_exact, fp8_residual_blocks_match, single_layers_are_exact,
        readers_of_other_formats_get_their_own_copy, int8_dense_layers_are_exact, fp8_dense_layers_match,
        values_beyond_the_ranges_saturate, int8_sums_beyond_24_bits_are_exact,
        concatenated_float_layers_are_exact;
    cpu_only: invalid_quantization_is_rejected, fp8_requires_its_tensor_cores, file_stores_the_quantization;
}

const CPU: Context = Context::CPU;
const SHAPE: [usize; 3] = [2, 12, 14];
const BATCH_SIZE: usize = 2;
/// The scale of the features after the first layer.
const SCALE: f64 = 1.0 / 16.0;

/// Returns the nearest value that `precision` stores.
fn round_to_8_bits(precision: Precision, value: f64) -> f64 {
    match precision {
        Precision::Int8 => value.round_ties_even().clamp(-128.0, 127.0),
        Precision::Fp8 => {
            let spacing = (value.abs().log2().floor().max(-6.0) - 3.0).exp2();
            ((value / spacing).round_ties_even() * spacing).clamp(-448.0, 448.0)
        }
    }
}

/// Whether the device has `precision`.
fn supports_precision(context: Context, precision: Precision) -> Result<bool> {
    let mut builder = Builder::new(DType::F16, precision, 1)?;
    let output = builder.add_conv(&builder.get_input(), Kernel::Sparse(1), 1, Some(1.0))?;
    builder.network.output("output", output.0, Form::Features)?;
    let result = Engine::new(context.device(), &builder.network)?.run(context, make_frame(context, 1)?.as_frame());
    match result {
        Err(error) if error.to_string().contains("has no fp8 tensor cores") => Ok(false),
        result => result.map(|_| true),
    }
}

fn make_frame(context: Context, channel_count: usize) -> Result<IntegerFrame> {
    IntegerFrame::new(context, &mut Rng::with_seed(0), &[&[BATCH_SIZE], &SHAPE[..]].concat(), [180, channel_count])
}

/// A node, and its expected values before they are stored.
#[derive(Clone)]
struct Value(Node, Array2<f64>);

#[derive(Clone, Copy)]
enum Kernel {
    /// A submanifold kernel of this size along each axis.
    Sparse(usize),
    /// A window, and the height and width of its input.
    Dense(Window2d, [usize; 2]),
}

struct Builder {
    network: Network,
    precision: Precision,
    frame: IntegerFrame,
    rng: Rng,
}

impl Builder {
    fn new(dtype: DType, precision: Precision, channel_count: usize) -> Result<Self> {
        let (network, frame) = (Network::new(dtype, channel_count, &SHAPE)?, make_frame(CPU, channel_count)?);
        Ok(Self { network, precision, frame, rng: Rng::with_seed(1) })
    }

    fn get_input(&self) -> Value {
        Value(self.network.input(), self.frame.values.clone())
    }

    /// Returns `value` as it is stored in 8 bits with `scale`, or else in the network's dtype.
    fn round_value(&self, Value(node, values): &Value, scale: Option<f64>) -> Value {
        let round = |value: f64| match (scale, self.network.dtype()) {
            (Some(scale), _) => round_to_8_bits(self.precision, value / scale) * scale,
            (None, DType::F16) => f16::from_f64(value).into(),
            (None, DType::BF16) => bf16::from_f64(value).into(),
            (None, _) => (value as f32).into(),
        };
        Value(*node, values.mapv(round))
    }

    /// Adds a convolution with a bias. It computes in 8 bits if it has an `input_scale`.
    fn add_conv(&mut self, input: &Value, kernel: Kernel, c_out: usize, input_scale: Option<f64>) -> Result<Value> {
        let (Value(node, values), c_in) = (self.round_value(input, input_scale), input.1.ncols());
        let kernel_shape = match kernel {
            Kernel::Sparse(size) => vec![size; 3],
            Kernel::Dense(window, _) => window.kernel.into(),
        };
        // Integers up to 15 are exact in e4m3. The scale keeps the magnitude of the features, and varies by channel.
        let sum_length = c_in * kernel_shape.iter().product::<usize>();
        let get_weight_scale =
            |channel: usize| (((4 * sum_length.isqrt().next_power_of_two()) << (channel % 2)) as f64).recip();
        let shape = [&[c_out], &kernel_shape[..], &[c_in]].concat();
        let weight = ndarray::ArrayD::from_shape_fn(shape, |index| {
            f64::from(self.rng.i8(-15..=15)) * get_weight_scale(index[0])
        });
        let bias = Array1::from_shape_simple_fn(c_out, || f64::from(self.rng.i8(-8..=8)) / 8.0);
        let [weight, bias, features] =
            [weight, bias.into_dyn(), values.into_dyn()].map(|array| to_device(CPU, DType::F64, &array).unwrap());
        let epilogue = ops::Epilogue { bias: Some(bias.erased()), ..Default::default() };
        let (expected, node) = match kernel {
            Kernel::Sparse(_) => {
                let (geometry, sites) =
                    (Geometry::submanifold(&kernel_shape)?, make_sites(CPU, &self.frame.sites, BATCH_SIZE, &SHAPE)?);
                let map = KernelMap::new(CPU, &sites, &sites, &geometry)?;
                (
                    ops::conv(CPU, features.erased(), weight.erased(), &map, &epilogue)?,
                    self.network.conv(node, &geometry, weight, Some(bias))?,
                )
            }
            Kernel::Dense(window, [height, width]) => {
                let (images, packed) = (
                    features.reshape(&[BATCH_SIZE, height, width, c_in])?,
                    Conv2dWeight::pack(CPU, weight.erased(), window, &[c_out])?,
                );
                (
                    ops::conv2d(CPU, images.erased(), &packed, &epilogue)?,
                    self.network.conv2d(node, window, 1, weight, Some(bias))?,
                )
            }
        };
        if let Some(scale) = input_scale {
            let (precision, max_value) = (self.precision, self.precision.max_value());
            let weight_ranges = Some((0..c_out).map(|channel| get_weight_scale(channel) as f32 * max_value).collect());
            self.network.set_quantization(
                node,
                Quantization { precision, input_range: scale as f32 * max_value, weight_ranges },
            )?;
        }
        let expected = to_f64(CPU, &expected)?;
        Ok(Value(node, Array2::from_shape_vec([expected.len() / c_out, c_out], expected).unwrap()))
    }

    fn add_relu(&mut self, Value(node, values): Value) -> Result<Value> {
        Ok(Value(self.network.activation(node, Activation::Relu)?, values.mapv(|value| value.max(0.0))))
    }

    /// Adds `residual`, which is stored with `residual_scale`, to the result of a convolution.
    fn add_residual(
        &mut self,
        Value(node, values): Value,
        residual: &Value,
        residual_scale: Option<f64>,
    ) -> Result<Value> {
        Ok(Value(self.network.add(node, residual.0)?, values + self.round_value(residual, residual_scale).1))
    }

    fn add_concat(&mut self, parts: &[Value]) -> Result<Value> {
        let (nodes, values): (Vec<_>, Vec<_>) = parts.iter().map(|Value(node, values)| (*node, values.view())).unzip();
        Ok(Value(self.network.concat(&nodes)?, concatenate(Axis(1), &values).unwrap()))
    }

    /// Asserts that each output's relative root mean square error is at most `tolerance`.
    fn check_outputs(mut self, context: Context, outputs: &[(Value, Form)], tolerance: f64) -> Result<()> {
        for (index, (value, form)) in outputs.iter().enumerate() {
            self.network.output(&index.to_string(), value.0, *form)?;
        }
        let (mut engine, frame) =
            (reload_engine(context, &self.network)?, make_frame(context, self.network.channels())?);
        for (output, (value, _)) in engine.run(context, frame.as_frame())?.iter().zip(outputs) {
            let expected = self.round_value(value, None).1;
            let actual = Array2::from_shape_vec(expected.dim(), to_f64(context, &output.features)?).unwrap();
            let error = ((actual - &expected).pow2().sum() / expected.pow2().sum()).sqrt();
            assert!(error <= tolerance, "{} with {:?}: error {error}", self.precision, expected.dim());
        }
        Ok(())
    }
}

/// A float stem, a residual block and a concatenation. No node between the stem and the output is a float.
fn check_residual_block(context: Context, mut builder: Builder, width: usize, tolerance: f64) -> Result<()> {
    let (kernel, scale) = (Kernel::Sparse(3), Some(SCALE));
    let stem = builder.add_conv(&builder.get_input(), kernel, width, None).and_then(|value| builder.add_relu(value))?;
    let hidden = builder.add_conv(&stem, kernel, width, scale).and_then(|value| builder.add_relu(value))?;
    let block = builder.add_conv(&hidden, kernel, width, Some(SCALE / 4.0))?;
    let block = builder.add_residual(block, &stem, scale)?;
    let joined = builder.add_concat(&[block, stem])?;
    let output = builder.add_conv(&joined, Kernel::Sparse(1), 40, scale)?;
    builder.check_outputs(context, &[(output, Form::Features)], tolerance)
}

fn int8_residual_blocks_are_exact(context: Context) -> Result<()> {
    let cases =
        [(DType::F16, 32), (DType::F16, 64), (DType::F32, 96), (DType::F16, 160), (DType::F16, 13), (DType::F16, 76)];
    cases.into_iter().try_for_each(|(dtype, width)| {
        check_residual_block(context, Builder::new(dtype, Precision::Int8, 4)?, width, 0.0)
    })
}

/// Tensor cores round the sums of e4m3 products, which moves a few values to the adjacent 8-bit one.
fn get_fp8_tolerance(context: Context) -> f64 {
    if matches!(context, Context::Cpu(_)) { 0.0 } else { 0.01 }
}

fn fp8_residual_blocks_match(context: Context) -> Result<()> {
    let widths: &[usize] = if supports_precision(context, Precision::Fp8)? { &[64, 128, 13] } else { &[] };
    widths.iter().try_for_each(|&width| {
        check_residual_block(context, Builder::new(DType::F16, Precision::Fp8, 4)?, width, get_fp8_tolerance(context))
    })
}

/// The sums are small integers, which e4m3 tensor cores also add exactly.
fn single_layers_are_exact(context: Context) -> Result<()> {
    use Precision::{Fp8, Int8};
    let has_fp8 = supports_precision(context, Fp8)?;
    for (precision, dtype, [c_in, c_out, size]) in [
        (Int8, DType::F16, [32, 128, 3]),
        (Int8, DType::F32, [64, 64, 5]),
        (Int8, DType::BF16, [16, 16, 3]),
        (Int8, DType::F16, [384, 256, 1]),
        (Int8, DType::F16, [48, 72, 3]),
        (Int8, DType::F16, [140, 100, 3]),
        (Fp8, DType::F16, [80, 40, 3]),
        (Fp8, DType::F32, [32, 32, 3]),
        (Fp8, DType::F16, [48, 24, 3]),
    ] {
        if precision == Int8 || has_fp8 {
            let mut builder = Builder::new(dtype, precision, c_in)?;
            let output = builder.add_conv(&builder.get_input(), Kernel::Sparse(size), c_out, Some(1.0))?;
            builder.check_outputs(context, &[(output, Form::Features)], 0.0)?;
        }
    }
    Ok(())
}

/// The sums are exact in f32. The offset of the last part is not aligned, so it is copied.
fn concatenated_float_layers_are_exact(context: Context) -> Result<()> {
    for dtype in [DType::F16, DType::F32] {
        let mut builder = Builder::new(dtype, Precision::Int8, 32)?;
        let parts = [16, 96, 5, 3].map(|c_out| builder.add_conv(&builder.get_input(), Kernel::Sparse(3), c_out, None));
        let output = builder.add_concat(&parts.into_iter().collect::<Result<Vec<_>>>()?)?;
        builder.check_outputs(context, &[(output, Form::Features)], 0.0)?;
    }
    Ok(())
}

fn readers_of_other_formats_get_their_own_copy(context: Context) -> Result<()> {
    let (mut builder, kernel) = (Builder::new(DType::F16, Precision::Int8, 32)?, Kernel::Sparse(3));
    let shared = builder.add_conv(&builder.get_input(), kernel, 32, Some(1.0))?;
    let stored = builder.round_value(&shared, None);
    let fine = builder.add_conv(&stored, kernel, 32, Some(SCALE / 8.0))?;
    let coarse = builder.add_conv(&stored, kernel, 32, Some(SCALE))?;
    let coarse = builder.add_residual(coarse, &shared, None)?;
    builder.check_outputs(context, &[shared, fine, coarse].map(|value| (value, Form::Features)), 0.0)
}

/// A bird's-eye view, a residual block, two scales that are concatenated in place, and heads that merge.
fn check_dense_layers(context: Context, precision: Precision, tolerance: f64) -> Result<()> {
    let (mut builder, scale, [depth, height, width]) = (Builder::new(DType::F16, precision, 32)?, Some(SCALE), SHAPE);
    let sparse = builder.add_conv(&builder.get_input(), Kernel::Sparse(3), 32, Some(1.0))?;
    let mut cells = Array4::zeros([BATCH_SIZE, height, width, 32 * depth]);
    for (site, row) in builder.frame.sites.iter().zip(sparse.1.rows()) {
        cells.slice_mut(s![site[0], site[2], site[3], site[1]..;depth]).assign(&row);
    }
    let cells = cells.into_shape_with_order([BATCH_SIZE * height * width, 32 * depth]).unwrap();
    let view = Value(builder.network.to_dense(sparse.0, Some(0))?, cells);

    let same = Window2d { padding: [[1, 1]; 2], ..Window2d::new([3, 3]) };
    let [kernel, strided] =
        [same, Window2d { stride: [2, 2], ..same }].map(|window| Kernel::Dense(window, [height, width]));
    let block = builder.add_conv(&view, kernel, 32 * depth, scale)?;
    let block = builder.add_residual(block, &view, scale).and_then(|value| builder.add_relu(value))?;
    let coarse = builder.add_conv(&block, strided, 144, scale).and_then(|value| builder.add_relu(value))?;
    let upsampling = Window2d { stride: [2, 2], transposed: true, ..Window2d::new([2, 2]) };
    let restored =
        builder.add_conv(&coarse, Kernel::Dense(upsampling, [height / 2, width / 2]), 96, Some(SCALE / 2.0))?;
    let neck = builder.add_concat(&[block, restored])?;
    let heads = [builder.add_conv(&neck, kernel, 3, scale)?, builder.add_conv(&neck, kernel, 18, scale)?];
    builder.check_outputs(context, &heads.map(|head| (head, Form::ChannelsLast)), tolerance)
}

fn int8_dense_layers_are_exact(context: Context) -> Result<()> {
    check_dense_layers(context, Precision::Int8, 0.0)
}

fn fp8_dense_layers_match(context: Context) -> Result<()> {
    if supports_precision(context, Precision::Fp8)? {
        check_dense_layers(context, Precision::Fp8, get_fp8_tolerance(context))?;
    }
    Ok(())
}

/// Returns a linear layer that computes `[x, 4 * x]`, with ranges that keep integers up to the precision's maximum.
fn build_linear_network(precision: Precision) -> Result<(Network, Node)> {
    let (mut network, max_value) = (Network::new(DType::F32, 1, &[16])?, precision.max_value());
    let node = network.linear(network.input(), Tensor::from_vec(vec![1.0f32, 4.0], &[2, 1])?, None)?;
    let weight_ranges = Some(vec![max_value, max_value / 128.0]);
    network.set_quantization(node, Quantization { precision, input_range: max_value, weight_ranges })?;
    network.output("output", node, Form::Features).map(|()| (network, node))
}

fn values_beyond_the_ranges_saturate(context: Context) -> Result<()> {
    let values = [2.5, 3.5, 1000.0, -1000.0, f32::INFINITY, f32::NEG_INFINITY, 1e30, -0.0, f32::NAN];
    let coords: Vec<_> = (0..values.len() as i32).flat_map(|x| [0, x]).collect();
    let (features, coords) =
        (upload(context, &values, &[values.len(), 1])?, upload(context, &coords, &[values.len(), 2])?);
    for (precision, expected) in [
        (Precision::Int8, [2.0, 4.0, 127.0, -128.0, 127.0, -128.0, 127.0, 0.0, 0.0]),
        (Precision::Fp8, [2.5, 3.5, 448.0, -448.0, 448.0, -448.0, 448.0, 0.0, f64::NAN]),
    ] {
        if supports_precision(context, precision)? {
            let frame = Frame::Voxels { features: features.erased(), coords: coords.view()?, batch: 1 };
            let outputs = Engine::new(context.device(), &build_linear_network(precision)?.0)?.run(context, frame)?;
            let saturated_weight = f64::from(precision.max_value()) / 128.0;
            let expected = expected.map(|value| [value, value * saturated_weight]).concat();
            assert_eq!(format!("{:?}", to_f64(context, &outputs[0].features)?), format!("{expected:?}"));
        }
    }
    Ok(())
}

fn invalid_quantization_is_rejected() -> Result<()> {
    let (mut network, node) = build_linear_network(Precision::Int8)?;
    let valid = Quantization { precision: Precision::Int8, input_range: 1.0, weight_ranges: None };
    for input_range in [0.0, -1.0, f32::NAN, f32::INFINITY] {
        let result = network.set_quantization(node, Quantization { input_range, ..valid.clone() });
        assert_error_contains(result, &["input_range", &format!("{input_range:?}")]);
    }
    for (ranges, text) in [(vec![1.0], "2 values"), (vec![1.0, -2.0], "-2.0"), (vec![f32::NAN, 0.0], "NaN")] {
        let result = network.set_quantization(node, Quantization { weight_ranges: Some(ranges), ..valid.clone() });
        assert_error_contains(result, &["weight_ranges", text]);
    }
    let make_weight = |shape: &[usize]| Tensor::zeros(&CPU, DType::F32, shape);
    let grouped = network.grouped_conv(node, &Geometry::submanifold(&[3])?, 2, make_weight(&[2, 3, 1])?, None)?;
    let double = network.cast(node, DType::F64)?;
    let double_linear = network.linear(double, make_weight(&[1, 2])?, None)?;
    let wide = network.linear(node, make_weight(&[1 << 16, 2])?, None)?;
    let long = network.conv(wide, &Geometry::submanifold(&[3])?, make_weight(&[1, 3, 1 << 16])?, None)?;
    for (node, text) in [
        (network.input(), "a convolution"),
        (double, "a convolution"),
        (grouped, "2 groups"),
        (double_linear, "float64"),
        (long, "196608"),
    ] {
        assert_error_contains(
            network.set_quantization(node, valid.clone()),
            &[&format!("node {}", node.index()), text],
        );
    }

    let infinite = network.linear(node, Tensor::from_vec(vec![1.0, f32::INFINITY], &[1, 2])?, None)?;
    network.set_quantization(infinite, valid).and(network.output("infinite", infinite, Form::Features))?;
    assert_error_contains(Engine::new(CPU.device(), &network), &["node 7, weight", "finite"]);
    Ok(())
}

fn fp8_requires_its_tensor_cores() -> Result<()> {
    let (directory, (network, _)) = (tempfile::tempdir().unwrap(), build_linear_network(Precision::Fp8)?);
    assert_error_contains(precompile(&network, 87, &directory), &["precision", "sm_87 has no fp8 tensor cores"]);
    assert!(precompile(&network, 89, &directory)? > 0);
    Ok(())
}

fn file_stores_the_quantization() -> Result<()> {
    let (file, (network, node)) = (tempfile::NamedTempFile::new().unwrap(), build_linear_network(Precision::Fp8)?);
    network.save(&file)?;
    assert!(network.get_quantization(node).is_some());
    assert_eq!(Network::load(&file)?.get_quantization(node), network.get_quantization(node));
    assert_eq!(sparsevox::TensorMap::load(CPU, &file)?.metadata["version"], "2");
    let (graph, tensors) = network.to_graph()?;
    assert_error_contains(Network::from_graph(&graph.replace("{\"1\":", "{\"9\":"), tensors), &["node 9"]);
    Ok(())
}

fn int8_sums_beyond_24_bits_are_exact(context: Context) -> Result<()> {
    // The first half of the products is odd and sums to about 2^25. The second half cancels all but one of them.
    let channel_count = 4096;
    let signs = Array2::from_shape_fn((1, channel_count), |(_, channel)| match channel {
        0 => 0.0,
        _ if channel < channel_count / 2 => 127.0,
        _ => -127.0,
    });
    let constants = Array2::from_elem(signs.dim(), 127.0);
    for (features, weight) in [(&constants, &signs), (&signs, &constants)] {
        let mut network = Network::new(DType::F32, channel_count, &[1])?;
        let weight = to_device(CPU, DType::F32, weight)?.reshape(&[1, 1, channel_count])?;
        let node = network.conv(network.input(), &Geometry::submanifold(&[1])?, weight, None)?;
        network.set_quantization(
            node,
            Quantization { precision: Precision::Int8, input_range: 127.0, weight_ranges: None },
        )?;
        network.output("output", node, Form::Features)?;
        let (features, coords) = (to_device(context, DType::F32, features)?, upload(context, &[0i32; 2], &[1, 2])?);
        let frame = Frame::Voxels { features: features.erased(), coords: coords.view()?, batch: 1 };
        let results = Engine::new(context.device(), &network)?.run(context, frame)?;
        assert_eq!(to_f64(context, &results[0].features)?, [-127.0 * 127.0]);
    }
    Ok(())
}
