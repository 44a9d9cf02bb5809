//! The engine against the ops, on frames of every size and input type.

use ndarray::Array2;
use sparsevox::{
    Context, DType, Device, Engine, Error, Result,
    net::{Frame, Output, Voxelizer},
    points::{Grid, Options, voxelize},
};

use crate::support::{
    assertions::assert_error_contains,
    gpu::select_conv_dtype,
    network_reference::{
        HostInput, INPUT_CHANNELS, ReferenceModel, allocate_outputs, build_network, download_features, trim_padding,
    },
    tensors::{download, to_device, to_f64, upload},
};

trials! {
    cpu_and_gpu: f16_matches_the_ops, bf16_matches_the_ops, f32_matches_the_ops, f64_matches_the_ops,
        results_are_deterministic_and_outlive_the_engine, duplicate_sites_match_the_ops,
        batch_dtype_and_strides_may_change, points_are_voxelized, run_into_writes_the_output_buffers,
        invalid_frames_are_rejected;
}

fn check_against_ops(context: Context, dtype: DType, width: usize) -> Result<()> {
    let mut engine = Engine::new(context.device(), &build_network(dtype, width)?)?;
    for (seed, row_count) in (0..).zip([400, 0, 10, 20_000, 400, 1]) {
        let host_input = HostInput::random(seed, row_count);
        let outputs = engine.run(context, host_input.to_device(context, dtype)?.as_frame())?;
        ReferenceModel::new(dtype, width, &host_input)?.assert_outputs_match(
            context,
            &format!("frame {seed} of {row_count} rows"),
            &outputs,
        )?;
    }
    Ok(())
}

fn f16_matches_the_ops(context: Context) -> Result<()> {
    check_against_ops(context, DType::F16, 96)
}

fn bf16_matches_the_ops(context: Context) -> Result<()> {
    check_against_ops(context, select_conv_dtype(context, DType::BF16), 32)
}

fn f32_matches_the_ops(context: Context) -> Result<()> {
    check_against_ops(context, DType::F32, 34)
}

fn f64_matches_the_ops(context: Context) -> Result<()> {
    check_against_ops(context, DType::F64, 8)
}

fn results_are_deterministic_and_outlive_the_engine(context: Context) -> Result<()> {
    let mut engine = Engine::new(context.device(), &build_network(DType::F16, 32)?)?;
    let [small, large] =
        [3000, 30_000].map(|row_count| HostInput::random(1, row_count).to_device(context, DType::F16).unwrap());
    let first = engine.run(context, small.as_frame())?;
    let expected = download_features(context, &first)?;
    for iteration in 0..3 {
        engine.run(context, large.as_frame())?;
        assert!(
            download_features(context, &engine.run(context, small.as_frame())?)? == expected,
            "iteration {iteration} differs"
        );
    }
    let peak_memory = engine.memory();
    engine.reserve(context, small.as_frame(), 1.0)?;
    assert!(engine.memory() < peak_memory / 2 || context.device() == Device::Cpu);
    drop(engine);
    assert!(download_features(context, &first)? == expected);
    Ok(())
}

fn duplicate_sites_match_the_ops(context: Context) -> Result<()> {
    let (mut engine, distinct) =
        (Engine::new(context.device(), &build_network(DType::F16, 32)?)?, HostInput::random(2, 30_000));
    let mut with_duplicates = distinct.clone();
    with_duplicates.coords.copy_within(..4000, 8000);
    for (label, host_input) in
        [("distinct", &distinct), ("duplicates", &with_duplicates), ("distinct again", &distinct)]
    {
        let outputs = engine.run(context, host_input.to_device(context, DType::F16)?.as_frame())?;
        ReferenceModel::new(DType::F16, 32, host_input)?.assert_outputs_match(context, label, &outputs)?;
    }
    Ok(())
}

fn batch_dtype_and_strides_may_change(context: Context) -> Result<()> {
    let mut engine = Engine::new(context.device(), &build_network(DType::F16, 32)?)?;
    for (batch, dtype) in [(2, DType::F32), (3, DType::F32), (3, DType::F64)] {
        let host_input = HostInput { batch, ..HostInput::random(3, 501) };
        let (device_input, transposed) =
            (host_input.to_device(context, dtype)?, to_device(context, dtype, &host_input.features.t().to_owned())?);
        let frame =
            Frame::Voxels { features: transposed.erased().permute(&[1, 0])?, coords: device_input.1.view()?, batch };
        ReferenceModel::new(DType::F16, 32, &host_input)?.assert_outputs_match(
            context,
            &format!("{batch} grids of {dtype}"),
            &engine.run(context, frame)?,
        )?;
    }
    Ok(())
}

fn points_are_voxelized(context: Context) -> Result<()> {
    let (voxel_size, range) = (vec![0.5, 0.5, 0.25], vec![0.0, -16.0, 0.0, 30.0, 16.0, 5.0]);
    let (grid, rng) = (Grid::new(&voxel_size, &range)?, &mut fastrand::Rng::with_seed(4));
    for (max_points, max_voxels) in [(None, None), (Some(2), Some(900))] {
        let mut network = build_network(DType::F32, 8)?;
        network.set_voxelizer(Voxelizer {
            voxel_size: voxel_size.clone(),
            range: range.clone(),
            max_points,
            max_voxels,
        })?;
        let mut engine = Engine::new(context.device(), &network)?;
        // The second cloud has no more points than the first, but many more voxels.
        for (point_count, extent) in [(3000, 2.0), (3000, 20.0), (0, 1.0), (20_000, 10.0), (5, 1.0)] {
            let cloud: Vec<f32> = (0..point_count * INPUT_CHANNELS)
                .map(|index| if index % 997 == 0 { f32::NAN } else { rng.f32() * extent })
                .collect();
            let cloud: Vec<f32> = (0..)
                .zip(cloud)
                .map(|(index, x)| if index % INPUT_CHANNELS > 2 && x.is_nan() { 0.0 } else { x })
                .collect();
            let [host_points, points] = [Context::CPU, context]
                .map(|location| upload(location, &cloud, &[point_count, INPUT_CHANNELS]).unwrap());
            let options = Options { max_points, max_voxels, batch_index: Some(0), ..Options::default() };
            let voxels = voxelize(Context::CPU, host_points.erased(), &grid, &options)?;
            let features = Array2::from_shape_vec(
                (voxels.counts.shape()[0], INPUT_CHANNELS),
                to_f64(Context::CPU, &voxels.features)?,
            );
            let host_input = HostInput {
                features: features.unwrap(),
                coords: download(Context::CPU, voxels.coords.erased())?,
                batch: 1,
            };
            let outputs = engine.run(context, Frame::Points(points.erased()))?;
            ReferenceModel::new(DType::F32, 8, &host_input)?.assert_outputs_match(
                context,
                &format!("{point_count} points, {options:?}"),
                &outputs,
            )?;
        }
    }
    Ok(())
}

fn run_into_writes_the_output_buffers(context: Context) -> Result<()> {
    let host_input = HostInput::random(5, 700);
    let (model, device_input) =
        (ReferenceModel::new(DType::F16, 32, &host_input)?, host_input.to_device(context, DType::F16)?);
    let mut engine = Engine::new(context.device(), &model.network)?;
    let mut run = |buffers: &mut [Output]| {
        engine.run_into(
            context,
            device_input.as_frame(),
            &mut buffers.iter_mut().map(Output::target).collect::<Result<Vec<_>>>()?,
        )
    };
    let error = run(&mut allocate_outputs(context, &model.network, &[699; 6])?).unwrap_err();
    assert_eq!(error.to_string(), "scores: expected a buffer of at least 700 rows, got 699");
    let Error::Capacity { rows: required_rows, .. } = error else { panic!() };
    for padding in [0, 5000] {
        let mut outputs = allocate_outputs(
            context,
            &model.network,
            &required_rows.iter().map(|rows| rows + padding).collect::<Vec<_>>(),
        )?;
        assert_eq!(run(&mut outputs)?, required_rows);
        model.assert_outputs_match(
            context,
            &format!("{padding} padding rows"),
            &trim_padding(context, &outputs, &required_rows)?,
        )?;
        assert_error_contains(run(&mut outputs[1..]), &["targets", "6 outputs", "got 5"]);
        outputs.swap(0, 1);
        assert_error_contains(run(&mut outputs), &["scores", "shape"]);
    }
    Ok(())
}

fn invalid_frames_are_rejected(context: Context) -> Result<()> {
    let host_input = HostInput::random(6, 100);
    let (model, valid) =
        (ReferenceModel::new(DType::F16, 32, &host_input)?, host_input.to_device(context, DType::F16)?);
    let mut engine = Engine::new(context.device(), &model.network)?;
    let mut with_duplicates = host_input.clone();
    with_duplicates.coords.copy_within(..4, 4);
    // Before the first plan, with a plan for distinct sites, and with a plan for duplicates.
    for next in [&host_input, &with_duplicates, &host_input] {
        for (index, value, message) in [(31, 60, "60 in row 7"), (40, -1, "-1 in row 10"), (0, 2, "batch index")] {
            let mut invalid = host_input.clone();
            invalid.coords[index] = value;
            assert_error_contains(
                engine.run(context, invalid.to_device(context, DType::F16)?.as_frame()),
                &["coords", message],
            );
        }
        engine.run(context, next.to_device(context, DType::F16)?.as_frame())?;
    }
    let (features, coords) = (valid.0.erased(), valid.1.view()?);
    let mut run = |features, coords| engine.run(context, Frame::Voxels { features, coords, batch: 2 });
    assert_error_contains(run(features.slice(1, 0..4)?, coords), &["features", "[_, 5]", "[100, 4]"]);
    assert_error_contains(run(features, coords.slice(0, 0..99)?), &["coords", "[100, 4]", "[99, 4]"]);
    assert_error_contains(run(valid.1.erased(), coords), &["features", "int32"]);
    assert_error_contains(engine.run(context, Frame::Points(features)), &["no voxelizer"]);
    model.assert_outputs_match(context, "after errors", &engine.run(context, valid.as_frame())?)
}
