//! Pruning, merging and layers over different sets of sites, against the ops.

use ndarray::Array2;
use sparsevox::{
    Context, DType, Device, Engine, Geometry, Network, Result, Tensor,
    gpu::OwnedGpu,
    net::{Form, Frame, Output, Status, Voxelizer},
    ops::Reduce,
};

use crate::support::{
    network_reference::{HostInput, ReferenceModel, download_features, download_status, trim_padding},
    prune_union_reference::build_prune_union_network,
    tensors::{download, upload},
};

trials! {
    cpu_and_gpu: f16_matches_the_ops, f32_matches_the_ops, pruned_points_match_their_voxels,
        unused_features_are_eliminated_but_their_sites_are_built;
    gpu_only: mask_over_capacity_sets_the_status;
}

/// Returns the same sites with every feature set to `value`, so that the masks select all rows or none.
fn fill_features(host_input: &HostInput, value: f64) -> HostInput {
    HostInput { features: Array2::from_elem(host_input.features.dim(), value), ..host_input.clone() }
}

fn check_against_ops(context: Context, dtype: DType) -> Result<()> {
    let file = tempfile::NamedTempFile::new().unwrap();
    build_prune_union_network(dtype)?.save(&file)?;
    let (mut engine, typical) = (Engine::load(context.device(), &file)?, HostInput::random(1, 5000));
    let mut with_duplicates = HostInput::random(2, 3000);
    with_duplicates.coords.copy_within(..2000, 4000);
    (1..100).for_each(|row| with_duplicates.coords.copy_within(..4, 8000 + 4 * row));
    let [all_pruned, none_pruned] = [-1.0, 1.0].map(|value| fill_features(&typical, value));
    let mut results = Vec::new();
    for (frame_index, host_input) in [
        &all_pruned,
        &typical,
        &none_pruned,
        &HostInput::random(3, 0),
        &HostInput::random(4, 1),
        &with_duplicates,
        &typical,
    ]
    .iter()
    .enumerate()
    {
        let outputs = engine.run(context, host_input.to_device(context, dtype)?.as_frame())?;
        ReferenceModel::with_prune_union_layers(dtype, host_input)?.assert_outputs_match(
            context,
            &format!("frame {frame_index}"),
            &outputs,
        )?;
        results.push(download_features(context, &outputs)?);
    }
    assert!(results[1] == results[6], "the results differ after the plan has grown");
    Ok(())
}

fn f16_matches_the_ops(context: Context) -> Result<()> {
    check_against_ops(context, DType::F16)
}

fn f32_matches_the_ops(context: Context) -> Result<()> {
    check_against_ops(context, DType::F32)
}

fn pruned_points_match_their_voxels(context: Context) -> Result<()> {
    let mut network = Network::new(DType::F32, 2, &[8])?;
    network.set_voxelizer(Voxelizer {
        voxel_size: vec![1.0],
        range: vec![0.0, 8.0],
        max_points: None,
        max_voxels: None,
    })?;
    let flags = network.slice(network.input(), 1..2)?;
    let pruned = network.prune(network.input(), flags)?;
    network.output("kept", pruned, Form::Sparse)?;
    let points = upload(context, &[6.5f32, 1.0, 2.5, 0.0, 9.0, 1.0, 1.5, -2.0, 6.5, 0.0], &[5, 2])?;
    let outputs = Engine::new(context.device(), &network)?.run(context, Frame::Points(points.erased()))?;
    assert_eq!(download_features(context, &outputs)?, [[6.5, 0.5, 1.5, -2.0]]);
    assert_eq!(download::<i32>(context, outputs[0].coords.as_ref().unwrap().erased())?, [0, 6, 0, 1]);
    Ok(())
}

/// The output depends on the sites of pool, prune and pool layers, but not on the last pool's features.
fn unused_features_are_eliminated_but_their_sites_are_built(context: Context) -> Result<()> {
    let (mut network, window) = (Network::new(DType::F32, 1, &[9])?, Geometry::strided(&[3], &[1], &[1])?);
    let x = network.input();
    let dilated = network.pool(x, &window, Reduce::Max)?;
    let mask = network.above(dilated, 2.0)?;
    let pruned = network.prune(dilated, mask)?;
    let neighborhood = network.pool(pruned, &window, Reduce::Sum)?;
    let sampled = network.resample(x, neighborhood)?;
    network.output("sampled", sampled, Form::Sparse)?;
    let (features, coords) =
        (upload(context, &[3.0f32, 1.0, 2.0], &[3, 1])?, upload(context, &[0, 7, 0, 0, 0, 5], &[3, 2])?);
    let mut engine = Engine::new(context.device(), &network)?;
    let outputs =
        engine.run(context, Frame::Voxels { features: features.erased(), coords: coords.view()?, batch: 1 })?;
    assert_eq!(download_features(context, &outputs)?, [[2.0, 0.0, 3.0, 0.0]]);
    assert!(format!("{engine:?}").contains("4 steps and 1 maps"), "{engine:?}");
    Ok(())
}

fn mask_over_capacity_sets_the_status(gpu: &OwnedGpu) -> Result<()> {
    let (context, typical): (Context, _) = (gpu.into(), HostInput::random(5, 3000));
    let mut engine = Engine::new(Device::Cuda(0), &build_prune_union_network(DType::F16)?)?;
    engine.reserve(context, typical.to_device(context, DType::F16)?.as_frame(), 1.1)?;
    let mut outputs = engine.buffers(context)?;
    let mut status = Tensor::zeros(&context, DType::I32, &[1 + outputs.len()])?;
    for (host_input, expected) in [(fill_features(&typical, 1.0), Status::Outgrown), (typical, Status::Done)] {
        let mut targets = outputs.iter_mut().map(Output::target).collect::<Result<Vec<_>>>()?;
        engine.enqueue(
            gpu,
            host_input.to_device(context, DType::F16)?.as_frame(),
            None,
            &mut targets,
            status.view_mut()?,
        )?;
        let status_values = download_status(context, &status)?;
        assert_eq!(status_values[0], expected as usize, "{status_values:?}");
        if expected == Status::Done {
            ReferenceModel::with_prune_union_layers(DType::F16, &host_input)?.assert_outputs_match(
                context,
                "enqueued",
                &trim_padding(context, &outputs, &status_values[1..])?,
            )?;
        }
    }
    Ok(())
}
