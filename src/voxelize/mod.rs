//! Grouping points into voxels.

mod cpu;
mod gpu;
pub(crate) mod grid;

use std::str::FromStr;

pub use grid::Grid;
use grid::check_points;

use crate::{
    base::{DType, Error, Result, require},
    copy::make_contiguous_aligned,
    launch::{Context, LaunchContext, RowCount},
    ops::{Reduce, scatter},
    tensor::{Tensor, TensorView, check::arg},
};

/// What [`voxelize`] returns as a voxel's features. It parses from a variant's name in snake case.
// Kernels receive a variant as its discriminant: see `cuda/voxelize/write_voxels.cu`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Features {
    /// `[M, C]`: the mean of the kept points, summed in float64.
    #[default]
    Mean,
    /// `[M, max_points, C]`: the kept points, then zeros.
    ZeroPadded,
    /// `[M, max_points, C]`: the kept points, then their mean.
    MeanPadded,
}

impl FromStr for Features {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text {
            "mean" => Ok(Self::Mean),
            "zero_padded" => Ok(Self::ZeroPadded),
            "mean_padded" => Ok(Self::MeanPadded),
            _ => Err(Error::argument("features", "mean, zero_padded or mean_padded", format!("{text:?}"))),
        }
    }
}

/// The limits and the form of a voxelizer's result. The default has no limits and returns means.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Options {
    /// The maximum number of points in a voxel. It keeps those with the lowest indices. Padded features require it.
    pub max_points: Option<usize>,
    /// The maximum number of voxels. Those that appear first are kept, and subsequent points are still added to them.
    pub max_voxels: Option<usize>,
    /// The form of the features.
    pub features: Features,
    /// The value of an extra first column of the coordinates, which convolutions require.
    pub batch_index: Option<i32>,
}

/// The `M` voxels of `N` points. Each has at least one point.
#[derive(Clone, Debug)]
pub struct Voxels {
    /// In the points' dtype, with the shape that [`Features`] specifies.
    pub features: Tensor,
    /// int32 `[M, D]`, x last, or `[M, 1 + D]` with a batch index.
    pub coords: Tensor,
    /// int32 `[M]`: the number of points that each voxel kept.
    pub counts: Tensor,
    /// int32 `[N]`: each point's voxel index, even if it exceeded `max_points`. It is -1 if the point was dropped or
    /// its voxel exceeded `max_voxels`.
    pub point_voxels: Tensor,
    /// The number of points that were outside the grid or not finite.
    pub dropped: usize,
}

/// Groups `points`, float32 or float64 `[N, C]` with the grid's axes first, into voxels in order of first appearance.
///
/// The CPU and the GPU return bitwise equal results. Memory use is proportional to the point count, and independent of
/// the grid size. On the GPU the call synchronizes once, to read the voxel count.
///
/// ```
/// use sparsevox::{Context, TensorView, points::{Grid, Options, voxelize}};
/// let points = TensorView::new(&[1.5f32, 0.5, 0.5, 0.5, 1.75, 0.25, 9.0, 0.0], &[4, 2])?;
/// let grid = Grid::new(&[1.0, 1.0], &[0.0, 0.0, 2.0, 2.0])?;
/// let voxels = voxelize(Context::CPU, points, &grid, &Options::default())?;
/// assert_eq!(voxels.coords.as_slice::<i32>()?, [0, 1, 0, 0]);
/// assert_eq!(voxels.features.as_slice::<f32>()?, [1.625, 0.375, 0.5, 0.5]);
/// assert_eq!(voxels.point_voxels.as_slice::<i32>()?, [0, 1, 0, -1]);
/// # Ok::<(), sparsevox::Error>(())
/// ```
pub fn voxelize<T>(context: Context, points: TensorView<T>, grid: &Grid, options: &Options) -> Result<Voxels> {
    voxelize_with_row_count(context, points.erase(), grid, options, RowCount::Host)
}

/// With [`RowCount::Device`] it uses only the capacity, and reports no dropped points. A padding row has -1 as its
/// first coordinate, and is otherwise uninitialized.
pub(crate) fn voxelize_with_row_count(
    context: Context,
    points: TensorView,
    grid: &Grid,
    options: &Options,
    row_count: RowCount,
) -> Result<Voxels> {
    let Options { max_points, max_voxels, features, batch_index } = *options;
    for (name, limit) in [("max_points", max_points), ("max_voxels", max_voxels)] {
        require!(limit != Some(0), "{name}", "at least 1", "0");
    }
    require!(max_points.is_some() || features == Features::Mean, "max_points", "a limit to pad up to", "none");
    let resolve_limit = |limit: Option<usize>| limit.unwrap_or(usize::MAX);
    let (max_points, max_voxels) = (resolve_limit(max_points), resolve_limit(max_voxels));
    validate_and_dispatch(
        context,
        points,
        &VoxelizeConfig {
            grid,
            max_points,
            max_voxels,
            features: Some(features),
            batch_index,
            sort_by_coords: false,
            row_count,
        },
    )
}

/// Reduces all points of each voxel to one `[M, C]` row, with no limits. The voxels are sorted by their coordinates,
/// before which `batch_index` adds a column.
///
/// The features are [`scatter`] of the points by `point_voxels`. The same call reduces any other features of the
/// points, [`scatter_gradient`](crate::ops::scatter_gradient) gives its gradient, and [`gather`](crate::ops::gather)
/// copies rows from voxels back to points.
///
/// ```
/// use sparsevox::{Context, TensorView, ops::Reduce, points::{Grid, voxelize_dynamic}};
/// let points = TensorView::new(&[1.5f32, 7.0, 0.5, 8.0, 1.25, 9.0], &[3, 2])?;
/// let voxels = voxelize_dynamic(Context::CPU, points, &Grid::new(&[1.0], &[0.0, 2.0])?, Reduce::Max, None)?;
/// assert_eq!(voxels.features.as_slice::<f32>()?, [0.5, 8.0, 1.5, 9.0]);
/// assert_eq!(voxels.point_voxels.as_slice::<i32>()?, [1, 0, 1]);
/// # Ok::<(), sparsevox::Error>(())
/// ```
pub fn voxelize_dynamic<T>(
    context: Context,
    points: TensorView<T>,
    grid: &Grid,
    reduction: Reduce,
    batch_index: Option<i32>,
) -> Result<Voxels> {
    let config = VoxelizeConfig {
        grid,
        max_points: usize::MAX,
        max_voxels: usize::MAX,
        features: None,
        batch_index,
        sort_by_coords: true,
        row_count: RowCount::Host,
    };
    let voxels = validate_and_dispatch(context, points.erase(), &config)?;
    let features = scatter(context, points, voxels.point_voxels.erased(), voxels.counts.shape()[0], reduction)?;
    Ok(Voxels { features, ..voxels })
}

/// The parameters of both voxelizers, for the CPU and GPU implementations.
struct VoxelizeConfig<'a> {
    grid: &'a Grid,
    max_points: usize,
    max_voxels: usize,
    /// With `None`, the features have no columns.
    features: Option<Features>,
    batch_index: Option<i32>,
    /// Whether to order the voxels by their coordinates. Both limits must then be `usize::MAX`.
    sort_by_coords: bool,
    /// See [`voxelize_with_row_count`].
    row_count: RowCount,
}

impl VoxelizeConfig<'_> {
    /// Allocates the features, coordinates and point counts of `voxel_count` voxels with `allocate`.
    fn allocate_outputs(
        &self,
        allocate: impl Fn(DType, &[usize]) -> Result<Tensor>,
        points: TensorView,
        voxel_count: usize,
    ) -> Result<[Tensor; 3]> {
        let feature_shape: &[usize] = match self.features {
            None => &[voxel_count, 0],
            Some(Features::Mean) => &[voxel_count, points.shape()[1]],
            Some(_) => &[voxel_count, self.max_points, points.shape()[1]],
        };
        let coord_column_count = self.grid.dims + usize::from(self.batch_index.is_some());
        let coords = allocate(DType::I32, &[voxel_count, coord_column_count])?;
        Ok([allocate(points.dtype(), feature_shape)?, coords, allocate(DType::I32, &[voxel_count])?])
    }
}

fn validate_and_dispatch(context: Context, points: TensorView, config: &VoxelizeConfig) -> Result<Voxels> {
    arg("points", points).on(context.device())?;
    check_points(points, config.grid.dims)?;
    let batch_index = config.batch_index.unwrap_or(0);
    require!(batch_index >= 0, "batch_index", "at least 0", "{batch_index}");
    let points = make_contiguous_aligned(context, points)?;
    match context {
        Context::Cpu(threads) => cpu::voxelize(threads, points.view(), config),
        Context::Gpu(gpu) => gpu::voxelize(&LaunchContext::new(gpu)?, points.view(), config),
    }
}
