//! A sequential reference voxelizer, and random point clouds to test with.

use std::collections::HashMap;

use num_traits::{AsPrimitive, Float};
use sparsevox::{
    Context, Element, Result,
    points::{Features, Grid, Options, Voxels, voxelize},
};

use crate::support::tensors::{download, upload};

#[derive(Debug, Default, PartialEq)]
pub struct HostVoxels<T> {
    pub features: Vec<T>,
    pub coords: Vec<i32>,
    pub counts: Vec<i32>,
    pub point_voxels: Vec<i32>,
    pub dropped: usize,
}

pub fn download_voxels<T: Element>(context: Context, voxels: &Voxels) -> Result<HostVoxels<T>> {
    Ok(HostVoxels {
        features: download(context, voxels.features.erased())?,
        coords: download(context, voxels.coords.erased())?,
        counts: download(context, voxels.counts.erased())?,
        point_voxels: download(context, voxels.point_voxels.erased())?,
        dropped: voxels.dropped,
    })
}

pub fn run_voxelize<T: Element>(
    context: Context,
    points: &[T],
    width: usize,
    grid: &Grid,
    options: Options,
) -> Result<HostVoxels<T>> {
    let points = upload(context, points, &[points.len() / width, width])?;
    download_voxels(context, &voxelize(context, points.erased(), grid, &options)?)
}

pub fn voxelize_reference<T: Float + Default + AsPrimitive<f64>>(
    points: &[T],
    width: usize,
    grid: &Grid,
    options: Options,
) -> HostVoxels<T> {
    let cast = |value: f64| T::from(value).unwrap();
    let (mut result, mut voxel_indices, mut voxel_points) =
        (HostVoxels::default(), HashMap::new(), Vec::<Vec<&[T]>>::new());
    for point in points.chunks(width) {
        let cell = (0..grid.dims()).rev().zip(grid.shape()).map(|(axis, cells)| {
            let cell = ((point[axis] - cast(grid.minimum()[axis])) / cast(grid.voxel_size()[axis])).floor();
            (0.0..cells as f64).contains(&cell.as_()).then(|| cell.as_() as i32)
        });
        let Some(cell) = cell.collect::<Option<Vec<i32>>>() else {
            result.dropped += 1;
            result.point_voxels.push(-1);
            continue;
        };
        if !voxel_indices.contains_key(&cell) && Some(voxel_points.len()) != options.max_voxels {
            result.coords.extend(options.batch_index.iter().chain(&cell));
            voxel_indices.insert(cell.clone(), voxel_points.len());
            voxel_points.push(Vec::new());
        }
        result.point_voxels.push(voxel_indices.get(&cell).map_or(-1, |&voxel| voxel as i32));
        if let Some(&voxel) =
            voxel_indices.get(&cell).filter(|&&voxel| Some(voxel_points[voxel].len()) != options.max_points)
        {
            voxel_points[voxel].push(point);
        }
    }
    for retained in voxel_points {
        let sum = |column: usize| retained.iter().map(|point| point[column].as_()).sum::<f64>();
        let mean: Vec<T> = (0..width).map(|column| cast(sum(column) / retained.len() as f64)).collect();
        let padding_count = options.max_points.map_or(0, |limit| limit - retained.len());
        result.counts.push(retained.len() as i32);
        result.features.extend(match options.features {
            Features::Mean => mean,
            Features::ZeroPadded => [retained.concat(), vec![T::zero(); padding_count * width]].concat(),
            Features::MeanPadded => [retained.concat(), mean.repeat(padding_count)].concat(),
        });
    }
    result
}

/// Returns points, their column count and a grid. Many points are on cell boundaries, where multiplying by a reciprocal
/// rounds differently from dividing.
pub fn make_random_cloud(rng: &mut fastrand::Rng, point_count: usize) -> Result<(Vec<f64>, usize, Grid)> {
    let dims = rng.usize(1..=4);
    let (width, size) = (dims + rng.usize(..4), [0.05, 0.075, 0.3, 2.0][rng.usize(..4)]);
    let grid = Grid::new(&vec![size; dims], &[vec![-3.0; dims], vec![3.0; dims]].concat())?;
    let mut points: Vec<f64> = (0..point_count * width).map(|_| rng.f64() * 6.4 - 3.2).collect();
    for (index, value) in points.iter_mut().enumerate().filter(|(index, _)| index % width < dims) {
        match rng.u8(..100) {
            0 => *value = [f64::NAN, f64::INFINITY, f64::NEG_INFINITY, 1e30][index % 4],
            1..30 => *value = (*value / size).round() * size,
            _ => {}
        }
    }
    Ok((points, width, grid))
}
