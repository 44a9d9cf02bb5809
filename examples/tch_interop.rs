//! A sparse convolution between tch operations, checked against tch's dense `conv3d`.
//!
//! With a GPU it runs on torch's default stream and then on another. Run it with
//! `cargo run --features torch --example tch_interop`.

use std::error::Error;

use sparsevox::{
    Context, Geometry, KernelMap, Sites, Tensor,
    ops::{Epilogue, conv},
    torch::{StreamGuard, TorchGpu},
};
use tch::{Device, Kind};

const BATCH_SIZE: i64 = 2;
const GRID_SHAPE: [i64; 3] = [20, 32, 32];
const CHANNELS: [i64; 2] = [16, 32];

fn main() -> Result<(), Box<dyn Error>> {
    tch::manual_seed(0);
    match TorchGpu::new(0) {
        Ok(gpu) => {
            compare_with_dense((&gpu).into(), "cuda:0, default stream")?;
            let _guard = StreamGuard::new(&gpu.new_stream()?)?;
            compare_with_dense((&gpu).into(), "cuda:0, another stream")
        }
        Err(reason) => compare_with_dense(Context::CPU, &format!("cpu, because {reason}")),
    }
}

/// A 3×3×3 convolution of stride 2, from tch tensors to the output's coordinates and features as tch tensors.
fn downsample(
    context: Context,
    coords: &tch::Tensor,
    features: &tch::Tensor,
    weight: &tch::Tensor,
) -> sparsevox::Result<(tch::Tensor, tch::Tensor)> {
    let geometry = Geometry::strided(&[3; 3], &[2; 3], &[1; 3])?;
    let input = Sites::new(
        context,
        Tensor::from_tch(coords)?.view()?,
        BATCH_SIZE as usize,
        &GRID_SHAPE.map(|size| size as usize),
    )?;
    let output = input.convolved(context, &geometry)?;
    let map = KernelMap::new(context, &input, &output, &geometry)?;
    let (features, weight) = (Tensor::from_tch(features)?, Tensor::from_tch(weight)?);
    let result = conv(context, features.erased(), weight.erased(), &map, &Epilogue::default())?;
    Ok((output.coords().clone().into_tch()?, result.into_tch()?))
}

fn compare_with_dense(context: Context, device_label: &str) -> Result<(), Box<dyn Error>> {
    let options = (Kind::Float, context.device().into());
    let ([depth, height, width], [in_channels, out_channels]) = (GRID_SHAPE, CHANNELS);
    let occupied = tch::Tensor::rand([BATCH_SIZE, depth, height, width], options).lt(0.05);
    let volume = tch::Tensor::randn([BATCH_SIZE, depth, height, width, in_channels], options) * occupied.unsqueeze(-1);
    let weight = tch::Tensor::randn([out_channels, 3, 3, 3, in_channels], options);

    // On a GPU, the tch and sparsevox operations below are all enqueued on torch's current stream.
    let features = volume.index(&[Some(&occupied)]).tanh();
    let (sites, result) = downsample(context, &occupied.nonzero().to_kind(Kind::Int), &features, &weight)?;
    let cells: Vec<_> = sites.to_kind(Kind::Int64).unbind(1).into_iter().map(Some).collect();
    let grid = tch::Tensor::zeros([BATCH_SIZE, depth / 2, height / 2, width / 2, out_channels], options);
    let sparse = grid.index_put(&cells, &result.relu(), false);

    // The dense reference is channels-first. It is computed in float64 on the CPU, to avoid TF32 rounding.
    let to_reference =
        |tensor: &tch::Tensor| tensor.to_device(Device::Cpu).to_kind(Kind::Double).permute([0, 4, 1, 2, 3]);
    let dense = to_reference(&volume).tanh().conv3d(&to_reference(&weight), None::<tch::Tensor>, 2, 1, 1, 1).relu();
    let error = ((to_reference(&sparse) - &dense).abs().max() / dense.max()).double_value(&[]);
    println!("{device_label}: {} sites in, {} out, relative error {error:.1e}", features.size()[0], result.size()[0]);
    if error < 1e-5 { Ok(()) } else { Err("the sparse and the dense convolution differ by more than 1e-5".into()) }
}
