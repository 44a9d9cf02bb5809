//! Dynamic voxelization and its gradient.

use sparsevox::{
    Context, Result,
    ops::{self, Reduce},
    points::{Grid, Options, Voxels, voxelize_dynamic},
};

use crate::support::{
    tensors::{download, upload},
    voxel_reference::{download_voxels, make_random_cloud, voxelize_reference},
};

trials! {
    cpu_and_gpu: dynamic_voxels_equal_sorted_hard_voxels, gradients_propagate_to_points;
}

fn dynamic_voxels_equal_sorted_hard_voxels(context: Context) -> Result<()> {
    let mut rng = fastrand::Rng::with_seed(8);
    for (iteration, point_count) in [0, 1, 300, 5000, 30_000].repeat(3).into_iter().enumerate() {
        let (points, width, mut grid) = make_random_cloud(&mut rng, point_count)?;
        let dims = grid.dims();
        if iteration % 2 == 1 {
            // In more than one dimension, the linear cell index needs more than 32 bits.
            let end = 2f64.powi([30, 30, 20, 15][dims - 1]);
            grid = Grid::new(&vec![1.0; dims], &[vec![2.0 - end; dims], vec![2.0; dims]].concat())?;
        }
        let (reduction, uploaded) =
            ([Reduce::Sum, Reduce::Mean, Reduce::Max][iteration % 3], upload(context, &points, &[point_count, width])?);
        let voxels =
            download_voxels::<f64>(context, &voxelize_dynamic(context, uploaded.erased(), &grid, reduction, None)?)?;
        let hard = voxelize_reference(&points, width, &grid, Options::default());
        let mut sorted: Vec<(&[i32], i32)> = hard.coords.chunks(dims).zip(hard.counts).collect();
        sorted.sort();
        assert!(
            voxels.coords.chunks(dims).zip(voxels.counts.iter().copied()).eq(sorted) && voxels.dropped == hard.dropped
        );
        let mut expected = vec![if reduction == Reduce::Max { f64::MIN } else { 0.0 }; voxels.features.len()];
        for ((point, &voxel), &hard_voxel) in points.chunks(width).zip(&voxels.point_voxels).zip(&hard.point_voxels) {
            let get_cell =
                |coords: &[i32], voxel: i32| (voxel >= 0).then(|| coords[voxel as usize * dims..][..dims].to_vec());
            assert_eq!(get_cell(&voxels.coords, voxel), get_cell(&hard.coords, hard_voxel));
            let Ok(voxel) = usize::try_from(voxel) else { continue };
            for (result, value) in expected[voxel * width..].iter_mut().zip(point) {
                *result = match reduction {
                    Reduce::Sum => *result + value,
                    Reduce::Mean => *result + value / f64::from(voxels.counts[voxel]),
                    Reduce::Max => value.max(*result),
                };
            }
        }
        assert!(
            expected.iter().zip(&voxels.features).all(|(a, b)| (a - b).abs() <= 1e-11 * a.abs().max(1.0)),
            "{reduction:?}"
        );
    }
    Ok(())
}

fn gradients_propagate_to_points(context: Context) -> Result<()> {
    let grid = Grid::new(&[1.0], &[0.0, 2.0])?;
    let points = upload(context, &[1.5f32, 0.5, f32::NAN, 1.5], &[4, 1])?;
    let gradient = upload(context, &[2f32, 8.0], &[2, 1])?;
    for (reduction, expected) in
        [(Reduce::Sum, [8., 2., 0., 8.]), (Reduce::Mean, [4., 2., 0., 4.]), (Reduce::Max, [8., 2., 0., 0.])]
    {
        let Voxels { features, point_voxels, .. } =
            voxelize_dynamic(context, points.erased(), &grid, reduction, Some(0))?;
        let (gradient, index) = (gradient.erased(), point_voxels.erased());
        let result = ops::scatter_gradient(context, gradient, points.erased(), index, features.erased(), reduction)?;
        assert_eq!(download::<f32>(context, result.erased())?, expected);
    }
    Ok(())
}
