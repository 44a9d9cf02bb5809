//! Runs a 3D detector's backbone on a LiDAR scan: `cargo run --release --example backbone [-- FILE --columns 4]`.

mod network;
mod simulation;

use std::{error::Error, path::PathBuf, process::ExitCode, time::Instant};

use clap::Parser;
use network::{CHANNELS, RANGE, VOXEL_SIZE, build_backbone};
use sparsevox::{
    Backend, Context, DType, Device, Engine, Tensor,
    net::{Frame, Output, OutputInfo},
    points::{Grid, Picture, read_points},
};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// Runs SECOND's backbone, with seeded weights, from a scan to the bird's-eye map.
#[derive(Parser)]
pub(crate) struct Arguments {
    /// A .bin, .npy, .ply, .pcd, .las or .laz file [default: a simulated street]
    file: Option<PathBuf>,
    /// The number of float32 values per point in a raw .bin file: 4 for KITTI.
    #[arg(long)]
    columns: Option<usize>,
    /// Rescale the points to the detector's range, for a cloud that is not a vehicle's scan in metres.
    #[arg(long)]
    fit: bool,
    /// cpu, cuda or cuda:N [default: the first GPU if it is usable]
    #[arg(long)]
    device: Option<Device>,
    /// f16, bf16, f32 or f64 [default: f16 on a GPU, f32 on the CPU]
    #[arg(long)]
    dtype: Option<DType>,
    /// The number of timed runs, after one warm-up run. The median is reported. 0 disables timing.
    #[arg(long, default_value_t = 11)]
    runs: u32,
    /// Save a bird's-eye-view image of the scan and of each stage's voxels.
    #[arg(long, value_name = "PNG")]
    picture: Option<PathBuf>,
    /// Save the network as a model file, for `sparsevox run` or the C interface.
    #[arg(long, value_name = "MODEL")]
    save: Option<PathBuf>,
    /// Compare the result with the CPU's in f64, and fail if the error exceeds the dtype's tolerance.
    #[arg(long)]
    check: bool,
}

/// Returns host float32 rows of x, y, z and reflectance, which is a file's fourth column if it has one.
fn load_points(arguments: &Arguments) -> Result<Tensor> {
    let mut rows: Vec<[f64; CHANNELS]> = match &arguments.file {
        None => simulation::simulate_scan().as_chunks().0.iter().map(|row| row.map(f64::from)).collect(),
        Some(path) => {
            let cloud = read_points(path, arguments.columns)?;
            let get_value =
                |row: &[f64], index: usize| row.get(index).copied().filter(|value| index < 3 || value.is_finite());
            let convert_row = |row| std::array::from_fn(|index| get_value(row, index).unwrap_or(0.0));
            download(Context::CPU, &cloud.points)?.chunks(cloud.fields.len()).map(convert_row).collect()
        }
    };
    if arguments.fit {
        let targets = (0..3).map(|axis| (RANGE[axis], RANGE[3 + axis] - VOXEL_SIZE[axis])).chain([(0.0, 1.0)]);
        for (column, (target_min, target_max)) in targets.enumerate() {
            let values = rows.iter().map(|row| row[column]).filter(|value| value.is_finite());
            let (min, max) = values.fold((f64::MAX, f64::MIN), |(min, max), value| (value.min(min), value.max(max)));
            rows.iter_mut().for_each(|row| {
                row[column] = target_min + (target_max - target_min) * (row[column] - min) / (max - min).max(1e-30)
            });
        }
    }
    Ok(Tensor::from_vec(rows.as_flattened().iter().map(|&value| value as f32).collect(), &[rows.len(), CHANNELS])?)
}

/// Returns the median time of `work` in milliseconds, after one warm-up run.
fn measure_median_ms<T>(
    context: Context,
    run_count: u32,
    mut work: impl FnMut() -> sparsevox::Result<T>,
) -> Result<f64> {
    let mut times = Vec::new();
    for _ in 0..=run_count {
        let start = Instant::now();
        let _result = work()?;
        context.synchronize()?;
        times.push(1e3 * start.elapsed().as_secs_f64());
    }
    times[1..].sort_by(f64::total_cmp);
    Ok(times[times.len().div_ceil(2)])
}

/// Returns the dense map, followed by each stage's voxels.
fn run_with_stages(context: Context, points: &Tensor, dtype: DType) -> Result<Vec<Output>> {
    let mut engine = Engine::new(context.device(), &build_backbone(dtype, true)?)?;
    Ok(engine.run(context, Frame::Points(points.erased()))?)
}

fn download_coords(context: Context, stage: &Output) -> Result<Tensor> {
    Ok(stage.coords.as_ref().ok_or("expected a sparse stage output")?.erased().to_host(context)?)
}

/// Fails unless the voxels equal those of the CPU's `reference`, and the map's relative error is within `tolerance`.
fn compare_outputs(context: Context, outputs: &[Output], reference: &[Output], tolerance: f64) -> Result<()> {
    for (index, (stage, expected)) in outputs.iter().zip(reference).enumerate().skip(1) {
        if download_coords(context, stage)?.as_slice::<i32>()?
            != download_coords(Context::CPU, expected)?.as_slice::<i32>()?
        {
            return Err(format!("the voxels of stage {index} differ from the CPU's").into());
        }
    }
    let (values, expected) = (download(context, &outputs[0].features)?, reference[0].features.as_slice::<f64>()?);
    let squared_error: f64 = values.iter().zip(expected).map(|(value, expected)| (value - expected).powi(2)).sum();
    let error = (squared_error / expected.iter().map(|value| value * value).sum::<f64>()).sqrt();
    println!("check     the same voxels as the CPU in f64; relative error {error:.1e}, limit {tolerance:.0e}");
    if error <= tolerance { Ok(()) } else { Err("the map differs from the CPU's".into()) }
}

/// Downloads a floating-point tensor from the context's device, as f64.
fn download(context: Context, tensor: &Tensor) -> Result<Vec<f64>> {
    let host = tensor.erased().to_host(context)?;
    Ok(match host.dtype() {
        DType::F16 => host.as_slice::<half::f16>()?.iter().map(|&value| value.into()).collect(),
        DType::BF16 => host.as_slice::<half::bf16>()?.iter().map(|&value| value.into()).collect(),
        DType::F32 => host.as_slice::<f32>()?.iter().map(|&value| value.into()).collect(),
        _ => host.as_slice()?.to_vec(),
    })
}

pub(crate) fn run(arguments: &Arguments) -> Result<()> {
    let backend = arguments.device.map_or_else(|| Ok(Backend::auto()), Backend::new)?;
    let context = backend.context();
    let dtype = arguments.dtype.unwrap_or(if context.device() == Device::Cpu { DType::F32 } else { DType::F16 });
    let tolerance = match dtype {
        DType::BF16 => 4e-2,
        DType::F16 => 5e-3,
        DType::F32 => 1e-5,
        DType::F64 => 1e-13,
        _ => return Err(format!("--dtype: expected f16, bf16, f32 or f64, got {dtype}").into()),
    };
    let (scan, grid) = (load_points(arguments)?, Grid::new(&VOXEL_SIZE, &RANGE)?);
    if scan.layout().is_empty() {
        return Err("the file has no points".into());
    }
    println!("{dtype} on {backend}");
    let points = scan.erased().copy_to(context)?;
    let outputs = run_with_stages(context, &points, dtype)?;
    if outputs[1].features.layout().is_empty() {
        return Err(format!("none of the {} points is in the range {RANGE:?}: try --fit", scan.shape()[0]).into());
    }
    let stages = outputs.iter().zip(build_backbone(dtype, true)?.outputs()).skip(1);
    println!("points    {:>6}", scan.shape()[0]);
    for (Output { features, .. }, OutputInfo { name, channels, shape, .. }) in stages.clone() {
        println!("{name:<9} {:>6} voxels x {channels:<3} on {shape:?}", features.shape()[0]);
    }
    println!("map       {:?}", outputs[0].features.shape());
    if arguments.runs > 0 {
        let mut engine = Engine::new(context.device(), &build_backbone(dtype, false)?)?;
        let median =
            measure_median_ms(context, arguments.runs, || engine.run(context, Frame::Points(points.erased())))?;
        println!("engine    {median:.3} ms from points to map, using {:.1} MB", engine.memory() as f64 / 1e6);
    }
    if let Some(path) = &arguments.save {
        build_backbone(dtype, false)?.save(path)?;
    }
    if let Some(path) = &arguments.picture {
        let mut picture = Picture::new(&grid, 400)?;
        picture.add_points(scan.erased())?;
        for (stage, info) in stages {
            picture.add_voxels(download_coords(context, stage)?.erased(), &info.shape)?;
        }
        picture.save(path)?;
    }
    if arguments.check {
        compare_outputs(context, &outputs, &run_with_stages(Context::CPU, &scan, DType::F64)?, tolerance)?;
    }
    Ok(())
}

fn main() -> ExitCode {
    run(&Arguments::parse())
        .inspect_err(|error| eprintln!("error: {error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
