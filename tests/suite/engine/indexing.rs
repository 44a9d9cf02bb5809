//! Typed nodes, and layers that move rows by sample, by index or by computed coordinates.

use std::collections::BTreeMap;

use fastrand::Rng;
use sparsevox::{
    Context, DType, Geometry, Network, Result, Tensor,
    net::{Form, InputInfo, Inputs, NodeKind, View},
    ops::{BinaryOp, ChannelGroups, ChannelReduce, Reduce},
};

use crate::support::{
    assertions::assert_error_contains,
    frames::{IntegerFrame, reload_engine},
    tensors::{download, to_f64, upload},
};

trials! {
    cpu_and_gpu: nodes_keep_their_dtypes, samples_are_pooled_and_broadcast, rows_are_gathered_and_scattered,
        stacked_rows_are_merged_at_computed_coordinates, computed_coordinates_outside_the_grid_are_rejected;
    cpu_only: invalid_layers_leave_the_network_unchanged;
}

/// Each frame exceeds or reuses the previous plan.
const ROW_COUNTS: [usize; 5] = [40, 0, 900, 1, 300];

fn nodes_keep_their_dtypes(context: Context) -> Result<()> {
    let mut network = Network::new(DType::F16, 4, &[3000, 8])?;
    let x = network.input();
    let coords = network.coordinates(x)?;
    let positions = network.select_channels(coords, &[2, 1])?;
    let positions = network.cast(positions, DType::F32)?;
    let origin = network.add_constant(Tensor::from_vec(vec![0.25f64, 0.5], &[2])?, DType::F32)?;
    let centers = network.add(positions, origin)?;
    let labels = network.reduce_channels(x, ChannelGroups { size: 4, stride: 1 }, ChannelReduce::Argmax)?;
    let (zero, lowest) = (network.add_scalar(0.0, DType::F16)?, network.add_scalar(f64::NEG_INFINITY, DType::F16)?);
    let is_positive = network.binary(x, zero, BinaryOp::Greater)?;
    let masked = network.select(is_positive, x, lowest)?;
    let padded = network.concat(&[zero, masked])?;
    let is_first_positive = network.slice(is_positive, 0..1)?;
    let pruned = network.prune(labels, is_first_positive)?;
    network.output("centers", centers, Form::Features)?;
    network.output("labels", pruned, Form::Vector)?;
    network.add_output_with_views("is_positive", is_positive, Form::Features, &[View::Reshape(vec![-1, 2, 2])])?;
    network.output("padded", padded, Form::Sparse)?;

    let (mut engine, mut rng) = (reload_engine(context, &network)?, Rng::with_seed(0));
    for row_count in ROW_COUNTS {
        let frame = IntegerFrame::new(context, &mut rng, &[2, 3000, 8], [row_count, 4])?;
        let outputs = engine.run(context, frame.as_frame())?;
        let expected: Vec<_> =
            frame.sites.iter().flat_map(|site| [site[2] as f32 + 0.25, site[1] as f32 + 0.5]).collect();
        assert_eq!(download::<f32>(context, outputs[0].features.erased())?, expected);
        let rows = || frame.values.rows().into_iter();
        let find_label = |row: ndarray::ArrayView1<f64>| (0..4).min_by_key(|&index| -row[index] as i64).unwrap() as i64;
        let expected: Vec<_> = rows().filter(|row| row[0] > 0.0).map(find_label).collect();
        assert_eq!(download::<i64>(context, outputs[1].features.erased())?, expected);
        assert_eq!(outputs[2].features.shape(), [frame.sites.len(), 2, 2]);
        let expected: Vec<_> = frame.values.iter().map(|&value| value > 0.0).collect();
        assert_eq!(download::<bool>(context, outputs[2].features.erased())?, expected);
        let mask_value = |&value: &f64| if value > 0.0 { value } else { f64::NEG_INFINITY };
        let expected: Vec<_> = rows().flat_map(|row| [0.0].into_iter().chain(row.map(mask_value))).collect();
        assert_eq!(to_f64(context, &outputs[3].features)?, expected);
    }
    Ok(())
}

fn samples_are_pooled_and_broadcast(context: Context) -> Result<()> {
    let mut network = Network::new(DType::F32, 2, &[30, 20])?;
    let dense = network.to_dense(network.input(), None)?;
    let sums = [network.pool_samples(network.input(), Reduce::Sum)?, network.pool_samples(dense, Reduce::Sum)?];
    let sums = network.concat(&sums)?;
    let totals = network.linear(sums, Tensor::from_vec(vec![1.0f32, 0.0, 0.0, 2.0], &[1, 4])?, None)?;
    let (at_sites, at_cells) =
        (network.broadcast_samples(totals, network.input())?, network.broadcast_samples(totals, dense)?);
    network.output("totals", totals, Form::ChannelsLast)?;
    network.output("at_sites", at_sites, Form::Vector)?;
    network.output("at_cells", at_cells, Form::ChannelsFirst)?;

    let (mut engine, mut rng) = (reload_engine(context, &network)?, Rng::with_seed(0));
    for (row_count, batch_size) in ROW_COUNTS.into_iter().zip([3, 3, 3, 1, 3]) {
        let frame = IntegerFrame::new(context, &mut rng, &[batch_size, 30, 20], [row_count, 2])?;
        let outputs = engine.run(context, frame.as_frame())?;
        let mut expected = vec![0.0; batch_size];
        frame.sites.iter().zip(frame.values.rows()).for_each(|(site, row)| expected[site[0]] += row[0] + 2.0 * row[1]);
        assert_eq!(outputs[0].features.shape(), [batch_size, 1]);
        assert_eq!(to_f64(context, &outputs[0].features)?, expected);
        assert_eq!(
            to_f64(context, &outputs[1].features)?,
            Vec::from_iter(frame.sites.iter().map(|site| expected[site[0]]))
        );
        assert_eq!(
            to_f64(context, &outputs[2].features)?,
            Vec::from_iter(expected.iter().flat_map(|&total| [total; 600]))
        );
    }
    Ok(())
}

fn rows_are_gathered_and_scattered(context: Context) -> Result<()> {
    let mut network = Network::new(DType::F32, 1, &[4000])?;
    let (name, kind, shape) = ("voxel".into(), NodeKind::Point, Vec::new());
    let indices =
        network.add_input(InputInfo { name, kind, channels: 1, dtype: DType::I64, shape, voxel_field: None })?;
    let gathered = network.gather_rows(network.input(), indices)?;
    let scattered = network.scatter_rows(gathered, indices, network.input(), Reduce::Sum)?;
    network.output("gathered", gathered, Form::Vector)?;
    network.output("scattered", scattered, Form::Sparse)?;

    let (mut engine, mut rng) = (reload_engine(context, &network)?, Rng::with_seed(0));
    for (row_count, point_count) in [(40, 100), (0, 0), (40, 2000), (900, 7), (1, 3)] {
        let frame = IntegerFrame::new(context, &mut rng, &[1, 4000], [row_count, 1])?;
        let row_count = frame.sites.len() as i64;
        let mut indices: Vec<_> = (0..point_count).map(|_| rng.i64(-row_count..row_count)).collect();
        let mut run_engine = |indices: &[i64]| {
            let tensor = upload(context, indices, &[point_count, 1])?;
            engine.run(context, Inputs { tensors: &[tensor.erased()], ..frame.as_frame().into() })
        };
        let outputs = run_engine(&indices)?;
        let rows: Vec<_> = indices.iter().map(|index| index.rem_euclid(row_count) as usize).collect();
        assert_eq!(
            to_f64(context, &outputs[0].features)?,
            Vec::from_iter(rows.iter().map(|&row| frame.values[[row, 0]]))
        );
        let mut expected = vec![0.0; frame.sites.len()];
        rows.iter().for_each(|&row| expected[row] += frame.values[[row, 0]]);
        assert_eq!(to_f64(context, &outputs[1].features)?, expected);
        for invalid_index in [row_count, -row_count - 1, 1 << 32].into_iter().filter(|_| point_count > 2) {
            indices[2] = invalid_index;
            assert_error_contains(run_engine(&indices), &["indices", &format!("{invalid_index} in row 2")]);
        }
    }
    assert_error_contains(
        engine.run(context, IntegerFrame::new(context, &mut rng, &[1, 9], [1, 1])?.as_frame()),
        &["voxel"],
    );
    Ok(())
}

/// The rows of two scales, at the finer scale's coordinates without the first axis, as VoxelNeXt merges them.
fn build_merging_network(shape: usize) -> Result<Network> {
    let mut network = Network::new(DType::F32, 3, &[4, 500])?;
    let fine = network.input();
    let coarse = network.pool(fine, &Geometry::strided(&[2, 2], &[2, 2], &[0, 0])?, Reduce::Sum)?;
    let scale = network.add_constant(Tensor::from_vec(vec![1, 2, 2], &[3])?, DType::I32)?;
    let (fine_coords, coarse_coords) = (network.coordinates(fine)?, network.coordinates(coarse)?);
    let coarse_coords = network.multiply(coarse_coords, scale)?;
    let (features, coords) = (network.stack_rows(&[fine, coarse])?, network.stack_rows(&[fine_coords, coarse_coords])?);
    let coords = network.select_channels(coords, &[0, 2])?;
    let assigned = network.assign_coordinates(features, coords, &[shape])?;
    let doubled = network.add(assigned, features)?;
    let merged = network.merge_duplicates(doubled, Reduce::Sum)?;
    network.output("merged", merged, Form::Sparse)?;
    network.output("stacked", assigned, Form::Sparse)?;
    Ok(network)
}

fn stacked_rows_are_merged_at_computed_coordinates(context: Context) -> Result<()> {
    let (mut engine, mut rng) = (reload_engine(context, &build_merging_network(500)?)?, Rng::with_seed(0));
    for row_count in ROW_COUNTS {
        let frame = IntegerFrame::new(context, &mut rng, &[2, 4, 500], [row_count, 3])?;
        let outputs = engine.run(context, frame.as_frame())?;
        let (mut expected, mut coarse_sites) = (BTreeMap::new(), BTreeMap::new());
        for (site, row) in frame.sites.iter().zip(frame.values.rows()) {
            coarse_sites.insert([site[0], site[1] / 2, site[2] / 2], [site[0] as i32, site[2] as i32 / 2 * 2]);
            for position in [site[2], site[2] / 2 * 2] {
                let sums = expected.entry([site[0] as i32, position as i32]).or_insert([0.0; 3]);
                sums.iter_mut().zip(row).for_each(|(sum, value)| *sum += 2.0 * value);
            }
        }
        let get_coords = |index: usize| download::<i32>(context, outputs[index].coords.as_ref().unwrap().erased());
        assert_eq!(get_coords(0)?, Vec::from_iter(expected.keys().flatten().copied()));
        assert_eq!(to_f64(context, &outputs[0].features)?, Vec::from_iter(expected.into_values().flatten()));
        let stacked = frame.sites.iter().map(|site| [site[0] as i32, site[2] as i32]).chain(coarse_sites.into_values());
        assert_eq!(get_coords(1)?, Vec::from_iter(stacked.flatten()));
    }
    Ok(())
}

fn computed_coordinates_outside_the_grid_are_rejected(context: Context) -> Result<()> {
    let (mut engine, mut rng) = (reload_engine(context, &build_merging_network(100)?)?, Rng::with_seed(0));
    let [valid, invalid] = [100, 500].map(|size| IntegerFrame::new(context, &mut rng, &[1, 4, size], [50, 3]).unwrap());
    for _ in 0..2 {
        assert_error_contains(engine.run(context, invalid.as_frame()), &["coordinates", "0..100"]);
        engine.run(context, valid.as_frame())?;
    }
    Ok(())
}

fn invalid_layers_leave_the_network_unchanged() -> Result<()> {
    let mut network = Network::new(DType::F32, 2, &[8, 8])?;
    let x = network.input();
    let (coords, dense) = (network.coordinates(x)?, network.to_dense(x, None)?);
    let (graph, _) = network.to_graph()?;
    assert_error_contains(network.add(x, dense), &["the same sites"]);
    assert_error_contains(network.concat(&[x, coords]), &["float32 and int32"]);
    assert_error_contains(network.select(x, x, x), &["condition", "bool"]);
    assert_error_contains(network.cast(x, DType::U8), &["dtype", "uint8"]);
    assert_error_contains(network.select_channels(x, &[0, 2]), &["indices", "below 2"]);
    let groups = ChannelGroups { size: usize::MAX, stride: 2 };
    assert_error_contains(network.reduce_channels(x, groups, ChannelReduce::Sum), &["groups"]);
    assert_error_contains(network.coordinates(dense), &["Site", "Dense"]);
    assert_error_contains(network.merge_duplicates(dense, Reduce::Sum), &["Site", "Dense"]);
    assert_error_contains(network.gather_rows(x, coords), &["indices", "3 of int32"]);
    assert_error_contains(network.assign_coordinates(x, coords, &[8]), &["coordinates", "2 channels"]);
    assert_error_contains(network.to_dense(x, Some(2)), &["folded_axis"]);
    assert_error_contains(network.stack_rows(&[]), &["at least one"]);
    assert_error_contains(network.output("dense", dense, Form::Sparse), &["node", "Dense"]);
    assert_error_contains(network.allow_any_shape(), &["no dense nodes"]);
    assert_eq!(network.to_graph()?.0, graph);
    Ok(())
}
