//! Shapes and validation of voxel grids.

use sparsevox::{
    Context, Result, TensorView,
    points::{Grid, Options},
};

use crate::support::{assertions::assert_error_contains, voxel_reference::run_voxelize};

trials! {
    cpu_only: grid_shape_covers_the_range, invalid_grids_are_rejected;
}

fn grid_shape_covers_the_range() -> Result<()> {
    assert_eq!(Grid::new(&[0.075, 0.075, 0.2], &[-54.0, -54.0, -5.0, 54.0, 54.0, 3.0])?.shape(), [40, 1440, 1440]);
    assert_eq!(Grid::new(&[0.1, 0.1, 0.15], &[-75.2, -75.2, -2.0, 75.2, 75.2, 4.0])?.shape(), [40, 1504, 1504]);
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..200 {
        let mut points: Vec<f32> = (0..20).map(|_| rng.i32(-999..999) as f32 * 0.05).collect();
        points.extend([f32::NAN, 1e9]);
        let grid = Grid::around(&[0.05, 0.1], TensorView::new(&points, &[11, 2])?)?;
        let voxels = run_voxelize(Context::CPU, &points, 2, &grid, Options::default())?;
        let expected_shape = [0, 1].map(|axis| *voxels.coords[axis..].iter().step_by(2).max().unwrap() as usize + 1);
        assert_eq!((voxels.dropped, grid.shape()), (1, expected_shape.to_vec()));
    }
    Ok(())
}

fn invalid_grids_are_rejected() -> Result<()> {
    for size in [&[][..], &[0.0], &[-1.0], &[f64::NAN], &[f64::INFINITY], &[1.0; 5]] {
        assert_error_contains(Grid::new(size, &[0.0, 1.0]), &["voxel_size", "positive"]);
    }
    assert_error_contains(Grid::new(&[1.0, 1.0], &[0.0, 1.0]), &["range", "2 minima", "[0.0, 1.0]"]);
    for range in [[1.0, 0.0], [0.0, 0.0], [0.0, f64::NAN], [0.0, f64::INFINITY], [0.0, 3e9]] {
        assert_error_contains(Grid::new(&[1.0], &range), &["range", "axis 0"]);
    }
    assert_error_contains(Grid::new(&[1.0; 3], &[0.0, 0.0, 0.0, 1e9, 1e9, 1e9]), &["range", "2^63"]);
    Ok(())
}
