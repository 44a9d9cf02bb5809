//! Frames with their own shape, batch size or further tensors, the voxelizer's layouts, and the choice of outputs.

use fastrand::Rng;
use sparsevox::{
    Context, DType, Engine, Geometry, Network, Result, Tensor,
    gpu::OwnedGpu,
    net::{Form, Frame, InputInfo, Inputs, NodeKind, VoxelField, VoxelLayout, Voxelizer},
    ops::{BinaryOp, ChannelGroups, ChannelReduce, Reduce},
};

use crate::support::{
    assertions::assert_error_contains,
    frames::{IntegerFrame, reload_engine},
    tensors::{download, to_f64, upload},
};

trials! {
    cpu_and_gpu: any_shape_equals_a_network_of_that_shape, shape_that_separates_merged_grids_is_rejected,
        site_sample_and_dense_inputs_are_read, voxelizer_supplies_inputs_in_either_axis_order,
        selected_outputs_are_reordered;
    gpu_only: alternating_batch_sizes_keep_their_plans;
}

fn make_input_info(name: &str, kind: NodeKind, dtype: DType) -> InputInfo {
    InputInfo { name: name.into(), kind, channels: 1, dtype, shape: Vec::new(), voxel_field: None }
}

/// Both strided layers drop sites at the upper border, depending on the shape.
fn build_pyramid(shape: &[usize]) -> Result<Network> {
    let mut network = Network::new(DType::F32, 1, shape)?;
    let ones = |size: usize| Tensor::from_vec(vec![1.0f32; size * size], &[1, size, size, 1]);
    let half = network.conv(network.input(), &Geometry::strided(&[2, 2], &[2, 2], &[0, 0])?, ones(2)?, None)?;
    let quarter = network.conv(half, &Geometry::strided(&[3, 3], &[2, 2], &[1, 1])?, ones(3)?, None)?;
    let restored = network.inverse_conv(quarter, ones(3)?, None)?;
    let restored = network.inverse_conv(restored, ones(2)?, None)?;
    network.output("quarter", quarter, Form::Sparse)?;
    network.output("restored", restored, Form::Sparse)?;
    Ok(network)
}

fn any_shape_equals_a_network_of_that_shape(context: Context) -> Result<()> {
    let mut network = build_pyramid(&[16, 16])?;
    let (mut fixed_engine, mut rng) = (reload_engine(context, &network)?, Rng::with_seed(0));
    network.allow_any_shape()?;
    let (mut engine, mut memory_sizes) = (reload_engine(context, &network)?, Vec::new());
    for shape in [[16, 16], [9, 13], [41, 7], [16, 16], [2, 3], [33, 16]] {
        let frame = IntegerFrame::new(context, &mut rng, &[2, shape[0], shape[1]], [100, 1])?;
        let inputs = Inputs { shape: Some(&shape), ..frame.as_frame().into() };
        let mut reference = Engine::new(context.device(), &build_pyramid(&shape)?)?;
        for (actual, expected) in engine.run(context, inputs)?.iter().zip(reference.run(context, frame.as_frame())?) {
            assert_eq!(to_f64(context, &actual.features)?, to_f64(context, &expected.features)?, "{shape:?}");
            let [actual, expected] = [actual, &expected].map(|output| output.coords.as_ref().unwrap().erased());
            assert_eq!(download::<i32>(context, actual)?, download::<i32>(context, expected)?, "{shape:?}");
        }
        let expected_shapes: Vec<_> = reference.outputs().iter().map(|info| info.shape.clone()).collect();
        assert_eq!(engine.infer_output_shapes(&shape)?, expected_shapes);
        memory_sizes.push(engine.memory());
        if shape == [9, 13] {
            assert_error_contains(fixed_engine.run(context, inputs), &["shape", "[16, 16]", "[9, 13]"]);
            assert_error_contains(
                engine.run(context, Inputs { shape: Some(&[9, 4]), ..inputs }),
                &["coords", "below 4"],
            );
        }
    }
    assert_eq!(memory_sizes[3..], [memory_sizes[2]; 3], "smaller grids must reuse the plan");
    Ok(())
}

fn shape_that_separates_merged_grids_is_rejected(context: Context) -> Result<()> {
    let mut network = Network::new(DType::F32, 1, &[8])?;
    let half = network.pool(network.input(), &Geometry::strided(&[2], &[2], &[0])?, Reduce::Sum)?;
    let weight = Tensor::from_vec(vec![1.0f32; 2], &[1, 2, 1])?;
    let restored = network.conv(half, &Geometry::transposed(&[2], &[2], &[0])?, weight, None)?;
    let sum = network.add_across(&[network.input(), restored])?;
    network.output("sum", sum, Form::Sparse)?;
    network.allow_any_shape()?;
    let mut engine = Engine::new(context.device(), &network)?;
    let frame = IntegerFrame::new(context, &mut Rng::with_seed(0), &[1, 6], [4, 1])?;
    for _ in 0..2 {
        assert_error_contains(
            engine.run(context, Inputs { shape: Some(&[7]), ..frame.as_frame().into() }),
            &["[6]", "[7]"],
        );
        engine.run(context, Inputs { shape: Some(&[12]), ..frame.as_frame().into() })?;
    }
    Ok(())
}

fn site_sample_and_dense_inputs_are_read(context: Context) -> Result<()> {
    let mut network = Network::new(DType::F32, 1, &[3])?;
    let weights = network.add_input(make_input_info("weights", NodeKind::Site, DType::F32))?;
    let offsets = network.add_input(make_input_info("offsets", NodeKind::Sample, DType::F32))?;
    let image =
        network.add_input(InputInfo { shape: vec![3], ..make_input_info("image", NodeKind::Dense, DType::F32) })?;
    let ramp = network.add_constant(Tensor::from_vec(vec![0.5f32, 0.25, 0.125], &[3, 1])?, DType::F32)?;
    let (weighted, offsets) = (network.multiply(network.input(), weights)?, network.broadcast_samples(offsets, image)?);
    let dense = network.to_dense(weighted, None)?;
    let sum = [offsets, image, ramp].into_iter().try_fold(dense, |sum, term| network.add(sum, term))?;
    network.output("sum", sum, Form::ChannelsFirst)?;

    let mut engine = reload_engine(context, &network)?;
    let (features, coords) = (upload(context, &[2.0f32, 3.0], &[2, 1])?, upload(context, &[1, 0, 0, 2], &[2, 2])?);
    let frame = Frame::Voxels { features: features.erased(), coords: coords.view()?, batch: 2 };
    let (weights, offsets) = (upload(context, &[2.0f32, -1.0], &[2, 1])?, upload(context, &[10.0f32, 20.0], &[2, 1])?);
    let image = upload(context, &[100.0f32, 400.0, 200.0, 500.0, 300.0, 600.0], &[3, 2, 1])?;
    let tensors = [weights.erased(), offsets.erased(), image.erased()];
    assert_error_contains(engine.run(context, Inputs { tensors: &tensors, ..frame.into() }), &["image", "[3, 2, 1]"]);
    let tensors = [weights.erased(), offsets.erased(), image.erased().permute(&[1, 0, 2])?];
    let outputs = engine.run(context, Inputs { tensors: &tensors, ..frame.into() })?;
    assert_eq!(to_f64(context, &outputs[0].features)?, [110.5, 210.25, 307.125, 424.5, 520.25, 620.125]);
    Ok(())
}

fn voxelizer_supplies_inputs_in_either_axis_order(context: Context) -> Result<()> {
    let points = upload(context, &[3.5f32, 0.5, 0.5, 1.5, 3.25, 0.25, 9.0, 0.0], &[4, 2])?;
    for (is_x_first, shape, expected_coords) in
        [(false, [2, 4], [0, 0, 3, 0, 1, 0]), (true, [4, 2], [0, 3, 0, 0, 0, 1])]
    {
        let mut network = Network::new(DType::F16, 6, &shape)?;
        network.set_input_dtype(DType::F32)?;
        let voxelizer = Voxelizer {
            voxel_size: vec![1.0; 2],
            range: vec![0.0, 0.0, 4.0, 2.0],
            max_points: Some(3),
            max_voxels: None,
        };
        network.set_voxelizer_with_layout(voxelizer, VoxelLayout { is_x_first, is_padded: true })?;
        let mut add_field = |field: VoxelField, kind, channels, dtype| {
            let info = make_input_info(&format!("{field:?}"), kind, dtype);
            network.add_input(InputInfo { channels, voxel_field: Some(field), ..info })
        };
        let counts = add_field(VoxelField::PointCount, NodeKind::Site, 1, DType::F32)?;
        let point_voxels = add_field(VoxelField::PointVoxel, NodeKind::Point, 1, DType::I64)?;
        let positions = add_field(VoxelField::Points, NodeKind::Point, 2, DType::F32)?;
        let sums =
            network.reduce_channels(network.input(), ChannelGroups { size: 3, stride: 2 }, ChannelReduce::Sum)?;
        let means = network.binary(sums, counts, BinaryOp::Divide)?;
        let centers = network.gather_rows(means, point_voxels)?;
        let offsets = network.binary(positions, centers, BinaryOp::Subtract)?;
        network.output("means", means, Form::Sparse)?;
        network.output("point_voxels", point_voxels, Form::Vector)?;
        network.output("offsets", offsets, Form::Features)?;

        let outputs = reload_engine(context, &network)?.run(context, Frame::Points(points.erased()))?;
        assert_eq!(download::<f32>(context, outputs[0].features.erased())?, [3.375, 0.375, 0.5, 1.5]);
        assert_eq!(download::<i32>(context, outputs[0].coords.as_ref().unwrap().erased())?, expected_coords);
        assert_eq!(download::<i64>(context, outputs[1].features.erased())?, [0, 1, 0, -1]);
        assert_eq!(to_f64(context, &outputs[2].features)?, [0.125, 0.125, 0.0, 0.0, -0.125, -0.125, 8.5, -1.5]);
    }
    Ok(())
}

fn selected_outputs_are_reordered(context: Context) -> Result<()> {
    let mut network = build_pyramid(&[16, 16])?;
    let frame = IntegerFrame::new(context, &mut Rng::with_seed(0), &[1, 16, 16], [50, 1])?;
    let expected = Engine::new(context.device(), &network)?.run(context, frame.as_frame())?;
    assert_error_contains(network.select_outputs(&["half"]), &["outputs", "quarter", "half"]);
    for (names, index) in [(&["restored", "quarter"][..], 1), (&["quarter"], 0)] {
        network.select_outputs(names)?;
        let outputs = reload_engine(context, &network)?.run(context, frame.as_frame())?;
        assert_eq!(outputs.len(), names.len());
        assert_eq!(to_f64(context, &outputs[0].features)?, to_f64(context, &expected[index].features)?);
    }
    Ok(())
}

fn alternating_batch_sizes_keep_their_plans(gpu: &OwnedGpu) -> Result<()> {
    let (context, mut rng) = (Context::from(gpu), Rng::with_seed(0));
    let mut engine = Engine::new(context.device(), &build_pyramid(&[16, 16])?)?;
    let frames = [1, 2].map(|batch_size| IntegerFrame::new(context, &mut rng, &[batch_size, 16, 16], [50, 1]).unwrap());
    // A plan that `run` builds is smaller than these.
    frames.iter().try_for_each(|frame| engine.reserve(context, frame.as_frame(), 20.0))?;
    let memory = engine.memory();
    for frame in frames.iter().cycle().take(4) {
        assert_eq!(engine.run(context, frame.as_frame())?[1].features.shape()[0], frame.sites.len());
        assert_eq!(engine.memory(), memory);
    }
    Ok(())
}
