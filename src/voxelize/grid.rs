//! The voxel grid: the mapping from points to cells.

use num_traits::{AsPrimitive, Float};

pub(super) use crate::runtime::constants::MAX_DIMS;
use crate::{
    base::{DType, Element, Result, require},
    tensor::{TensorView, check::arg},
};

/// The supported dtypes of points.
const POINT_DTYPES: &[DType] = &[DType::F32, DType::F64];

/// The element types of [`POINT_DTYPES`].
pub(crate) trait Real: Element + Float + AsPrimitive<f64> {
    fn from_f64(value: f64) -> Self;

    /// Truncates a position in units of cells to an integer. Returns -1 if it is not in `0..2^31`.
    fn to_cell_index(self) -> i32;
}

macro_rules! impl_real {
    ($($type:ty),+) => {$(
        impl Real for $type {
            fn from_f64(value: f64) -> Self {
                value as Self
            }

            #[inline(always)]
            fn to_cell_index(self) -> i32 {
                let bounded = if (0.0..2_147_483_648.0).contains(&self) { self } else { -1.0 };
                // SAFETY: `bounded` is finite and in the range of `i32`. A saturating cast would not be vectorized.
                unsafe { bounded.to_int_unchecked() }
            }
        }
    )+};
}
impl_real!(f32, f64);

/// A box of equal cells in 1 to 4 dimensions. It is described in the points' order, x first, while its shape and
/// voxel coordinates are in the reverse order, x last.
///
/// A point's cell is `floor((point - minimum) / size)`, computed in the point's own dtype.
///
/// ```
/// let grid = sparsevox::points::Grid::new(&[0.05, 0.05, 0.1], &[0.0, -40.0, -3.0, 70.4, 40.0, 1.0])?;
/// assert_eq!(grid.shape(), [40, 1600, 1408]);
/// # Ok::<(), sparsevox::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Grid {
    pub(crate) dims: usize,
    pub(crate) minimum: [f64; MAX_DIMS],
    pub(crate) voxel_size: [f64; MAX_DIMS],
    pub(crate) cell_counts: [u32; MAX_DIMS],
}

impl Grid {
    /// Returns a grid with cells of `voxel_size` over `range`, which lists all minima and then all maxima. Each axis's
    /// cell count is rounded to the nearest integer, and must be from 1 to 2^31 - 1. Their product must be below 2^63.
    pub fn new(voxel_size: &[f64], range: &[f64]) -> Result<Self> {
        let dims = check_voxel_size(voxel_size)?;
        require!(range.len() == 2 * dims, "range", "{dims} minima and {dims} maxima", "{range:?}");
        Self::from_cell_counts(voxel_size, range, |size, min, max| {
            // Round in float32, as spconv does, unless its error for this range is 0.01 cells or more.
            let (count_f64, count_f32) = ((max - min) / size, f64::from((max as f32 - min as f32) / size as f32));
            if (count_f64 - count_f32).abs() < 0.01 { count_f32.round() } else { count_f64.round() }
        })
    }

    /// Returns the smallest grid of `voxel_size` that contains all finite rows of `points`, a host `[N, C]` tensor.
    pub fn around<T>(voxel_size: &[f64], points: TensorView<T>) -> Result<Self> {
        let (dims, points) = (check_voxel_size(voxel_size)?, points.erase());
        check_points(points, dims)?;
        match points.dtype() {
            DType::F32 => Self::from_typed_points::<f32>(voxel_size, points.typed()?),
            _ => Self::from_typed_points::<f64>(voxel_size, points.typed()?),
        }
    }

    fn from_typed_points<T: Real>(voxel_size: &[f64], points: TensorView<T>) -> Result<Self> {
        let dims = voxel_size.len();
        let range = compute_bounds(points, dims)?.unwrap_or_else(|| vec![0.0; 2 * dims]);
        Self::from_cell_counts(voxel_size, &range, |size, min, max| {
            let last_cell: f64 = ((T::from_f64(max) - T::from_f64(min)) / T::from_f64(size)).floor().as_();
            last_cell + 1.0
        })
    }

    fn from_cell_counts(
        voxel_size: &[f64],
        range: &[f64],
        get_cell_count: impl Fn(f64, f64, f64) -> f64,
    ) -> Result<Self> {
        let dims = voxel_size.len();
        let mut grid = Self { dims, minimum: [0.0; MAX_DIMS], voxel_size: [1.0; MAX_DIMS], cell_counts: [1; MAX_DIMS] };
        for (axis, &size) in voxel_size.iter().enumerate() {
            let (min, max) = (range[axis], range[dims + axis]);
            let cell_count = get_cell_count(size, min, max);
            let is_in_range = (1.0..=i32::MAX as f64).contains(&cell_count);
            require!(
                is_in_range,
                "range",
                "1 to 2^31 - 1 cells on axis {axis}",
                "{min:?} to {max:?} in cells of {size:?}"
            );
            (grid.minimum[axis], grid.voxel_size[axis], grid.cell_counts[axis]) = (min, size, cell_count as u32);
        }
        let total_cell_count = grid
            .cell_counts
            .iter()
            .try_fold(1i64, |total_cell_count, &cells| total_cell_count.checked_mul(cells.into()));
        require!(total_cell_count.is_some(), "range", "fewer than 2^63 cells", "{:?}", grid.shape());
        Ok(grid)
    }

    /// The number of axes.
    pub fn dims(&self) -> usize {
        self.dims
    }

    /// The number of cells on each axis, x last.
    pub fn shape(&self) -> Vec<usize> {
        self.cell_counts[..self.dims].iter().rev().map(|&cells| cells as usize).collect()
    }

    /// The size of a cell, x first.
    pub fn voxel_size(&self) -> &[f64] {
        &self.voxel_size[..self.dims]
    }

    /// The minimum coordinate on each axis, x first.
    pub fn minimum(&self) -> &[f64] {
        &self.minimum[..self.dims]
    }
}

fn check_voxel_size(voxel_size: &[f64]) -> Result<usize> {
    let is_positive = voxel_size.iter().all(|size| size.is_finite() && *size > 0.0);
    let is_valid = is_positive && (1..=MAX_DIMS).contains(&voxel_size.len());
    require!(is_valid, "voxel_size", "1 to {MAX_DIMS} positive lengths", "{voxel_size:?}");
    Ok(voxel_size.len())
}

/// Checks that `points` is `[N, C]` with a column for each axis.
pub(crate) fn check_points(points: TensorView, dims: usize) -> Result<()> {
    arg("points", points).dtype_in(POINT_DTYPES)?.shape(&[None, None])?;
    let shape = points.shape();
    require!(shape[1] >= dims, "points", "at least {dims} columns", "shape {shape:?}");
    require!(shape[0] <= i32::MAX as usize, "points", "fewer than 2^31 rows", "shape {shape:?}");
    Ok(())
}

/// Returns the minima and then the maxima of the first `dims` columns, over the rows in which all of those are finite.
fn compute_bounds<T: Real>(points: TensorView<T>, dims: usize) -> Result<Option<Vec<f64>>> {
    arg("points", points).on(crate::base::Device::Cpu)?;
    let (mut min, mut max) = (vec![f64::INFINITY; dims], vec![f64::NEG_INFINITY; dims]);
    for row in points.slice(1, 0..dims)?.to_ndarray()?.rows() {
        if row.iter().all(|value| value.is_finite()) {
            for ((value, min), max) in row.iter().zip(&mut min).zip(&mut max) {
                (*min, *max) = (min.min(value.as_()), max.max(value.as_()));
            }
        }
    }
    Ok(min[0].is_finite().then(|| [min, max].concat()))
}
