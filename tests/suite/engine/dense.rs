//! A detector's dense half, with every fusion, against the ops in f64.

use fastrand::Rng;
use ndarray::{Array1, Array4, Axis, Ix4, concatenate, s};
use sparsevox::{
    Context, DType, Network, Result, Tensor,
    net::{Form, Node, View, precompile},
    ops::{self, Activation, Conv2dWeight, Epilogue, Padding2d, PaddingMode, Window2d},
};

use crate::support::{
    assertions::assert_close,
    frames::{IntegerFrame, reload_engine},
    tensors::{make_random_values, to_device},
};

trials! {
    cpu_and_gpu: f32_detector_matches_the_ops, f16_detector_matches_the_ops;
    cpu_only: detector_kernels_are_precompiled;
}

const CPU: Context = Context::CPU;
const SHAPE: [usize; 3] = [6, 2, 10];
const CHANNELS: usize = 8;

/// A node, and its expected values with channels last.
#[derive(Clone)]
struct Map(Node, Array4<f64>);

fn to_array(tensor: Tensor) -> Result<Array4<f64>> {
    let values = ndarray::ArrayD::from_shape_vec(tensor.shape(), tensor.view()?.to_vec()?).unwrap();
    Ok(values.into_dimensionality::<Ix4>().unwrap())
}

struct Builder {
    network: Network,
    rng: Rng,
}

impl Builder {
    fn add_conv(
        &mut self,
        Map(node, values): &Map,
        channels: usize,
        window: Window2d,
        activation: Activation,
    ) -> Result<Map> {
        let ([height, width], input_channels) = (window.kernel, values.dim().3);
        let scale = ((height * width * input_channels).isqrt().next_power_of_two() as f64).recip();
        let weight = make_random_values(&mut self.rng, DType::BF16, [channels, height, width, input_channels]) * scale;
        let bias: Array1<_> = make_random_values(&mut self.rng, DType::BF16, channels);
        let (weight, bias) = (to_device(CPU, DType::F64, &weight)?, to_device(CPU, DType::F64, &bias)?);
        let packed = Conv2dWeight::pack(CPU, weight.erased(), window, &[channels])?;
        let epilogue = Epilogue { bias: Some(bias.erased()), activation, ..Epilogue::default() };
        let expected = to_array(ops::conv2d(CPU, to_device(CPU, DType::F64, values)?.erased(), &packed, &epilogue)?)?;
        let node = self.network.conv2d(*node, window, 1, weight, Some(bias))?;
        Ok(Map(self.network.activation(node, activation)?, expected))
    }

    fn add_concat(&mut self, maps: &[Map]) -> Result<Map> {
        let (nodes, values): (Vec<_>, Vec<_>) = maps.iter().map(|Map(node, values)| (*node, values.view())).unzip();
        Ok(Map(self.network.concat(&nodes)?, concatenate(Axis(3), &values).unwrap()))
    }
}

/// Returns the network, and the expected values of its two outputs for `frame`.
fn build_detector(dtype: DType, frame: &IntegerFrame) -> Result<(Network, [Array4<f64>; 2])> {
    let mut builder = Builder { network: Network::new(dtype, CHANNELS, &SHAPE)?, rng: Rng::with_seed(1) };
    let mut bev = Array4::zeros([frame.batch_size, SHAPE[0], SHAPE[2], CHANNELS * SHAPE[1]]);
    for (site, row) in frame.sites.iter().zip(frame.values.rows()) {
        bev.slice_mut(s![site[0], site[1], site[3], site[2]..;SHAPE[1]]).assign(&row);
    }
    let bev = Map(builder.network.to_dense(builder.network.input(), Some(1))?, bev);
    let (same, relu) = (Window2d { padding: [[1, 1]; 2], ..Window2d::new([3, 3]) }, Activation::Relu);
    let fine = builder.add_conv(&bev, 16, same, relu)?;

    let settings = Padding2d { amounts: [[1, 0], [0, 1]], mode: PaddingMode::Constant(0.0) };
    let padded = to_array(ops::pad2d(CPU, to_device(CPU, DType::F64, &fine.1)?.erased(), &settings)?)?;
    let padded = Map(builder.network.pad2d(fine.0, settings)?, padded);
    let coarse = builder.add_conv(&padded, 24, Window2d { stride: [2, 2], ..Window2d::new([3, 3]) }, relu)?;
    let upsampling = Window2d { stride: [2, 2], transposed: true, ..Window2d::new([2, 2]) };
    let restored = builder.add_conv(&coarse, 8, upsampling, relu)?;
    let block = builder.add_conv(&fine, 16, same, Activation::None)?;
    let block = Map(builder.network.add(block.0, fine.0)?, block.1 + &fine.1);
    let neck = builder.add_concat(&[block, fine, restored])?;

    let mut heads = Vec::new();
    for channels in [1, 3, 2] {
        let hidden = builder.add_conv(&neck, 16, same, relu)?;
        heads.push(builder.add_conv(&hidden, channels, same, Activation::None)?);
    }
    let (merged, mut network) = (builder.add_concat(&heads)?, builder.network);
    network.output("heads", merged.0, Form::ChannelsFirst)?;
    let views = [View::Permute(vec![0, 2, 1, 3]), View::Reshape(vec![-1, 1, 60, 3]), View::Permute(vec![0, 1, 3, 2])];
    network.add_output_with_views("sizes", heads[1].0, Form::ChannelsLast, &views)?;
    let sizes =
        heads[1].1.view().permuted_axes([0, 3, 2, 1]).to_shape([frame.batch_size, 1, 3, 60]).unwrap().to_owned();
    Ok((network, [merged.1.permuted_axes([0, 3, 1, 2]), sizes]))
}

fn make_frame(context: Context, batch_size: usize, row_count: usize) -> Result<IntegerFrame> {
    IntegerFrame::new(context, &mut Rng::with_seed(0), &[&[batch_size], &SHAPE[..]].concat(), [row_count, CHANNELS])
}

fn check_detector(context: Context, dtype: DType) -> Result<()> {
    let mut engine = reload_engine(context, &build_detector(dtype, &make_frame(CPU, 1, 0)?)?.0)?;
    for (batch_size, row_count) in [(1, 30), (2, 80), (1, 0)] {
        let frame = make_frame(context, batch_size, row_count)?;
        for (output, expected) in engine.run(context, frame.as_frame())?.iter().zip(build_detector(dtype, &frame)?.1) {
            assert_close(context, &format!("batch of {batch_size}"), &output.features, &expected, 5.0);
        }
    }
    Ok(())
}

fn f32_detector_matches_the_ops(context: Context) -> Result<()> {
    check_detector(context, DType::F32)
}

fn f16_detector_matches_the_ops(context: Context) -> Result<()> {
    check_detector(context, DType::F16)
}

fn detector_kernels_are_precompiled() -> Result<()> {
    let directory = tempfile::tempdir().unwrap();
    precompile(&build_detector(DType::F16, &make_frame(CPU, 1, 0)?)?.0, 87, &directory)?;
    let names = format!("{:?}", std::fs::read_dir(&directory).unwrap().collect::<Vec<_>>());
    assert!(names.contains("sparsevox_conv2d"), "{names}");
    Ok(())
}
