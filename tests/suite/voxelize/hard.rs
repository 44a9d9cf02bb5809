//! Hard voxelization, against the reference.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use sparsevox::{
    Allocation, Allocator, Context, CpuContext, DType, Host, Result, TensorView,
    points::{Features, Grid, Options, voxelize},
};

use crate::support::{
    assertions::assert_error_contains,
    tensors::upload,
    voxel_reference::{HostVoxels, download_voxels, make_random_cloud, run_voxelize, voxelize_reference},
};

trials! {
    cpu_and_gpu: random_clouds_match_the_reference, out_of_range_and_non_finite_points_are_dropped,
        mean_padding_fills_unused_slots, strided_points_are_supported, huge_grids_are_supported,
        large_f64_coordinates_keep_their_precision, invalid_arguments_are_rejected;
    cpu_only: context_provides_threads_and_memory;
}

fn random_clouds_match_the_reference(context: Context) -> Result<()> {
    let mut rng = fastrand::Rng::with_seed(7);
    for (iteration, point_count) in
        [0, 1, 2, 33, 255, 257, 4096, 4097, 20_000, 70_000].repeat(3).into_iter().enumerate()
    {
        let (points, width, grid) = make_random_cloud(&mut rng, point_count)?;
        let features = [Features::Mean, Features::ZeroPadded, Features::MeanPadded][iteration % 3];
        let options = Options {
            max_points: (features != Features::Mean || rng.bool()).then(|| rng.usize(1..12)),
            max_voxels: rng.bool().then(|| rng.usize(1..=point_count / 4 + 1)),
            features,
            batch_index: rng.bool().then(|| rng.i32(0..9)),
        };
        let f32_points: Vec<f32> = points.iter().map(|&value| value as f32).collect();
        let is_equal = run_voxelize(context, &points, width, &grid, options)?
            == voxelize_reference(&points, width, &grid, options)
            && run_voxelize(context, &f32_points, width, &grid, options)?
                == voxelize_reference(&f32_points, width, &grid, options);
        assert!(is_equal, "{point_count} points of width {width} on {grid:?} with {options:?}");
    }
    Ok(())
}

fn out_of_range_and_non_finite_points_are_dropped(context: Context) -> Result<()> {
    let grid = Grid::new(&[0.5], &[0.0, 1.0])?;
    let voxels = run_voxelize(context, &[0.0, 0.5, 1.0, -0.1, f32::NAN, f32::INFINITY], 1, &grid, Options::default())?;
    assert_eq!((voxels.coords, voxels.point_voxels, voxels.dropped), (vec![0, 1], vec![0, 1, -1, -1, -1, -1], 4));
    let empty = run_voxelize(context, &[f32::NAN; 3], 1, &grid, Options::default())?;
    assert_eq!(empty, HostVoxels { point_voxels: vec![-1; 3], dropped: 3, ..HostVoxels::default() });
    Ok(())
}

fn mean_padding_fills_unused_slots(context: Context) -> Result<()> {
    let grid = Grid::new(&[8.0], &[0.0, 16.0])?;
    let options = Options { max_points: Some(3), features: Features::MeanPadded, ..Options::default() };
    let first = voxelize(context, upload(context, &[1f32, 10.0, 3.0], &[3, 1])?.erased(), &grid, &options)?;
    assert_eq!(run_voxelize(context, &[5f32], 1, &grid, options)?.features, [5.0; 3]);
    assert_eq!(first.features.shape(), [2, 3, 1]);
    assert_eq!(download_voxels::<f32>(context, &first)?.features, [1.0, 3.0, 2.0, 10.0, 10.0, 10.0]);
    Ok(())
}

fn strided_points_are_supported(context: Context) -> Result<()> {
    let grid = Grid::new(&[1.0, 1.0], &[0.0, 0.0, 4.0, 4.0])?;
    let columns = upload(context, &[9f32, 9.0, 0.5, 3.5, 1.5, 2.5], &[3, 2])?;
    let points = columns.erased().permute(&[1, 0])?.slice(1, 1..3)?;
    assert_eq!(
        download_voxels::<f32>(context, &voxelize(context, points, &grid, &Options::default())?)?.coords,
        [1, 0, 2, 3]
    );
    Ok(())
}

fn huge_grids_are_supported(context: Context) -> Result<()> {
    let grid = Grid::new(&[1.0; 3], &[0.0, 0.0, 0.0, 2e9, 2e9, 2.0])?;
    let points = [1_999_999_999.5, 1_999_999_999.5, 1.5, 0.5, 0.5, 0.5, 2e9, 0.0, 0.0];
    let voxels = run_voxelize(context, &points, 3, &grid, Options::default())?;
    assert_eq!((voxels.coords, voxels.dropped), (vec![1, 1_999_999_999, 1_999_999_999, 0, 0, 0], 1));
    Ok(())
}

fn large_f64_coordinates_keep_their_precision(context: Context) -> Result<()> {
    let grid = Grid::new(&[0.01], &[5_400_000.1, 5_400_001.1])?;
    assert_eq!(grid.shape(), [100]);
    let points = [5_400_000.105, 5_400_000.115, 5_400_001.095];
    let voxels = run_voxelize(context, &points, 1, &grid, Options::default())?;
    assert_eq!((voxels.coords, voxels.features), (vec![0, 1, 99], points.to_vec()));
    Ok(())
}

/// Reports four threads but runs on the calling thread, and counts `run` calls and allocated bytes.
#[derive(Default)]
struct CountingContext {
    run_count: AtomicUsize,
    bytes: AtomicUsize,
}

impl CpuContext for CountingContext {
    fn threads(&self) -> usize {
        4
    }

    fn run(&self, _: usize, worker: &(dyn Fn() + Sync)) {
        self.run_count.fetch_add(1, Relaxed);
        worker();
    }

    fn allocate(&self, dtype: DType, shape: &[usize]) -> Result<Allocation> {
        self.bytes.fetch_add(dtype.size() * shape.iter().product::<usize>(), Relaxed);
        Host.allocate(dtype, shape)
    }
}

fn context_provides_threads_and_memory() -> Result<()> {
    let (grid, mut rng) = (Grid::new(&[1.0; 3], &[0.0, 0.0, 0.0, 1e6, 1e6, 1e6])?, fastrand::Rng::with_seed(9));
    for features in [Features::Mean, Features::ZeroPadded, Features::MeanPadded] {
        let options = Options { max_points: Some(2), features, ..Options::default() };
        for point_count in [10, 9000, 90_000] {
            let (points, counter): (Vec<f32>, _) =
                ((0..3 * point_count).map(|_| 60.0 * rng.f32()).collect(), CountingContext::default());
            let voxels =
                voxelize(Context::Cpu(&counter), TensorView::new(&points, &[point_count, 3])?, &grid, &options)?;
            assert!(download_voxels(Context::CPU, &voxels)? == voxelize_reference(&points, 3, &grid, options));
            assert!((50 * point_count..100 * point_count).contains(&counter.bytes.into_inner()));
            assert_eq!(counter.run_count.into_inner(), usize::from(point_count == 90_000));
        }
    }
    Ok(())
}

fn invalid_arguments_are_rejected(context: Context) -> Result<()> {
    let (grid, default) = (Grid::new(&[1.0; 2], &[0.0, 0.0, 1.0, 1.0])?, Options::default());
    let run_with_options = |options| run_voxelize(context, &[0.5f32; 2], 2, &grid, options);
    assert_error_contains(run_voxelize(context, &[0i32; 2], 2, &grid, default), &["points", "float32", "int32"]);
    assert_error_contains(run_voxelize(context, &[0f32; 2], 1, &grid, default), &["points", "2 columns", "[2, 1]"]);
    assert_error_contains(run_with_options(Options { max_points: Some(0), ..default }), &["max_points", "0"]);
    assert_error_contains(run_with_options(Options { max_voxels: Some(0), ..default }), &["max_voxels", "0"]);
    assert_error_contains(run_with_options(Options { batch_index: Some(-1), ..default }), &["batch_index", "-1"]);
    assert_error_contains(run_with_options(Options { features: Features::ZeroPadded, ..default }), &["max_points"]);
    assert!(
        run_with_options(Options { features: Features::ZeroPadded, max_points: Some(usize::MAX), ..default }).is_err()
    );
    assert_eq!(run_with_options(default)?.counts, [1]);
    Ok(())
}
