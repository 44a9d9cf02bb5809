//! Consecutive linear layers, which a GPU may fuse, against a formula in f64.

use fastrand::Rng;
use ndarray::{Array1, Array2};
use sparsevox::{Context, DType, Network, Result, net::Form, ops::Activation};

use crate::support::{
    conv_reference::apply_activation,
    frames::{IntegerFrame, reload_engine},
    gpu::select_conv_dtype,
    tensors::{make_random_values, to_device, to_f64},
};

trials! {
    cpu_and_gpu: two_linear_layers_match_their_formula;
}

const SHAPE: [usize; 3] = [8, 64, 64];

fn two_linear_layers_match_their_formula(context: Context) -> Result<()> {
    use Activation::{Gelu, LeakyRelu, Relu, Silu};
    let rng = &mut Rng::with_seed(0);
    // The first cases have several passes for each block, and the last pass leaves warpgroups without rows.
    for (dtype, row_count, channel_counts, activations) in [
        (DType::F16, 60_000, [32, 192, 32], [Gelu, Activation::None]),
        (DType::F16, 40_000, [16, 128, 128], [Silu, Activation::None]),
        (DType::F16, 30_000, [16, 64, 192], [Relu, Activation::None]),
        (DType::F16, 700, [128, 512, 128], [Gelu, Activation::None]),
        (DType::BF16, 700, [256, 1024, 256], [Silu, Relu]),
        (DType::F16, 130, [72, 64, 160], [LeakyRelu(0.25), Silu]),
        (DType::F16, 1, [8, 128, 96], [Activation::None, Relu]),
    ] {
        let (dtype, c_in) = (select_conv_dtype(context, dtype), channel_counts[0]);
        let frame = IntegerFrame::new(context, rng, &[&[2], &SHAPE[..]].concat(), [row_count, c_in])?;
        let mut network = Network::new(dtype, c_in, &SHAPE)?;
        let (mut node, mut expected) = (network.input(), frame.values.clone());
        for (index, (&[c_in, c_out], activation)) in channel_counts.array_windows().zip(activations).enumerate() {
            let weight = make_random_values(rng, dtype, (c_out, c_in)) / c_in.next_power_of_two().isqrt() as f64;
            let bias: Array1<f64> = make_random_values(rng, dtype, c_out);
            expected = expected.dot(&weight.t()) + &bias;
            let [weight, bias] =
                [weight.into_dyn(), bias.into_dyn()].map(|values| to_device(Context::CPU, dtype, &values));
            node = network.linear(node, weight?, Some(bias?))?;
            if index == 1 && c_out == channel_counts[0] {
                (node, expected) = (network.add(node, network.input())?, expected + &frame.values);
            }
            node = network.activation(node, activation)?;
            expected.mapv_inplace(|value| apply_activation(activation, value));
        }
        network.output("output", node, Form::Features)?;

        let outputs = reload_engine(context, &network)?.run(context, frame.as_frame())?;
        let actual = Array2::from_shape_vec(expected.dim(), to_f64(context, &outputs[0].features)?).unwrap();
        // The weights, the hidden features and the result are each rounded.
        let tolerance = if dtype == DType::F16 { 1e-3 } else { 8e-3 };
        let error = ((actual - &expected).pow2().sum() / expected.pow2().sum()).sqrt();
        assert!(error < tolerance, "{channel_counts:?} in {dtype}: relative error {error}");
    }
    Ok(())
}
