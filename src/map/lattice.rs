//! The placement of grids in unbounded signed coordinates, and the geometries between such grids.

use std::ops::RangeInclusive;

use super::{Geometry, Grid, MAX_DIMS, MAX_EXTENT};
use crate::base::{Error, Result, require};

/// The maximum magnitude of an origin. With [`MAX_EXTENT`] cells and as large a spacing, coordinates fit in an `i64`.
const MAX_ORIGIN: u64 = 1 << 32;
/// An origin is moved to a multiple of this many strides, so that the next layers need not move it again.
const ORIGIN_ALIGNMENT: i64 = 32;

/// A grid in unbounded signed coordinates. On each axis, position `i` has the coordinate `(origin + i) * spacing`.
///
/// The spacing is usually the tensor stride. [`Sites`](crate::Sites) hold the positions, on a grid of
/// [`Lattice::shape`]. A layer's [`Connection`] has the [`Geometry`] between the positions of two lattices.
///
/// ```
/// use sparsevox::{Context, KernelOffsets, Lattice, Sites, TensorView};
/// // The coordinates -3, -2 and 2, on one axis.
/// let fine = Lattice::new(&[-4], &[8], &[1])?;
/// let sites = Sites::new(Context::CPU, TensorView::new(&[0, 1, 0, 2, 0, 6], &[3, 2])?, 1, &fine.shape())?;
///
/// let layer = fine.downsample(&[2], &[KernelOffsets { size: 3, first: -1, step: 1 }])?;
/// assert_eq!((&layer.fine, &layer.coarse), (&fine, &Lattice::new(&[-2], &[4], &[2])?));
/// // The coordinates -4, -2 and 2.
/// assert_eq!(sites.convolved(Context::CPU, &layer.geometry)?.coords().as_slice::<i32>()?, [0, 0, 0, 1, 0, 3]);
/// # Ok::<(), sparsevox::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Lattice(Vec<Axis>);

/// The taps of a kernel on one axis. Tap `r` connects the coarse coordinate `c` to the fine one `c + first + r * step`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KernelOffsets {
    /// The number of taps.
    pub size: usize,
    /// The offset of the first tap, which is not positive.
    pub first: i64,
    /// The distance between adjacent taps.
    pub step: usize,
}

/// A layer between two lattices. If one differs from the lattice of its sites, the caller moves the sites to it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Connection {
    /// The lattice with the smaller spacing.
    pub fine: Lattice,
    /// The lattice whose spacing is a multiple of that of `fine`.
    pub coarse: Lattice,
    /// From `coarse` to `fine` for [`Lattice::upsample`], and otherwise from `fine` to `coarse`.
    pub geometry: Geometry,
}

/// The cells from `first` to `last`, inclusive, in units of `spacing`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Axis {
    first: i64,
    last: i64,
    spacing: i64,
}

fn compute_gcd(a: i64, b: i64) -> i64 {
    if b == 0 { a.abs() } else { compute_gcd(b, a % b) }
}

impl Axis {
    /// Returns the same coordinates with the largest spacing that divides its own and `distance`.
    fn refine(self, distance: i64) -> Self {
        let spacing = compute_gcd(self.spacing, distance);
        let factor = self.spacing / spacing;
        Self { first: self.first * factor, last: self.last * factor + factor - 1, spacing }
    }

    /// Returns the cells within `limits`. If there are none, it returns one cell beyond `self`, which no site reaches.
    fn clip(self, limits: &RangeInclusive<i64>) -> Self {
        let (first, last) = (self.first.max(*limits.start()), self.last.min(*limits.end()));
        if first <= last {
            Self { first, last, ..self }
        } else {
            Self { first: self.last + 1, last: self.last + 1, ..self }
        }
    }

    /// Returns the cells of `spacing` that contain those of `self`. `self.spacing` must divide it.
    fn coarsen(self, spacing: i64) -> Self {
        let stride = spacing / self.spacing;
        Self { first: self.first.div_euclid(stride), last: self.last.div_euclid(stride), spacing }
    }
}

impl KernelOffsets {
    fn get_last(&self) -> i64 {
        self.first + (self.size as i64 - 1) * self.step as i64
    }

    /// Returns the largest distance that divides `distance` and the offset of every tap.
    fn get_common_divisor(&self, distance: i64) -> i64 {
        compute_gcd(compute_gcd(distance, self.first), if self.size > 1 { self.step as i64 } else { 0 })
    }
}

impl Lattice {
    /// A grid of `shape` whose first cell has the coordinates `origin * spacing`.
    pub fn new(origin: &[i64], shape: &[usize], spacing: &[usize]) -> Result<Self> {
        let dims = shape.len();
        Grid::new(1, shape)?;
        let is_valid = origin.len() == dims && origin.iter().all(|value| value.unsigned_abs() <= MAX_ORIGIN);
        require!(is_valid, "origin", "{dims} values with a magnitude of at most {MAX_ORIGIN}", "{origin:?}");
        let axes = check_spacing(spacing, dims)?.zip(origin).zip(shape);
        Ok(Self(
            axes.map(|((spacing, &first), &size)| Axis { first, last: first + size as i64 - 1, spacing }).collect(),
        ))
    }

    /// The smallest lattice that has the cells from `min` to `max`, inclusive and in units of `spacing`, and whose
    /// origin and shape are multiples of `alignment`.
    pub fn enclose(min: &[i32], max: &[i32], spacing: &[usize], alignment: usize) -> Result<Self> {
        require!((1..=MAX_EXTENT).contains(&alignment), "alignment", "1 to {MAX_EXTENT}", "{alignment}");
        let is_valid = min.len() == max.len() && min.iter().zip(max).all(|(min, max)| min <= max);
        require!(is_valid, "max", "a value of at least that in `min` for each axis", "{max:?} for {min:?}");
        let round_down = |cell: i32| i64::from(cell).div_euclid(alignment as i64) * alignment as i64;
        let axes = check_spacing(spacing, min.len())?.zip(min.iter().zip(max));
        Self::from_axes(axes.map(|(spacing, (&min, &max))| Axis {
            first: round_down(min),
            last: round_down(max) + alignment as i64 - 1,
            spacing,
        }))
    }

    fn from_axes(axes: impl Iterator<Item = Axis>) -> Result<Self> {
        let lattice = Self(axes.collect());
        Self::new(&lattice.origin(), &lattice.shape(), &lattice.spacing()).map_err(|_| {
            let expected = format!("1 to {MAX_DIMS} axes that span at most 2^30 cells each and 2^59 in total");
            Error::argument("coordinates", expected, format!("{:?} cells from {:?}", lattice.shape(), lattice.origin()))
        })
    }

    /// The first cell on each axis, in units of the spacing.
    pub fn origin(&self) -> Vec<i64> {
        self.0.iter().map(|axis| axis.first).collect()
    }

    /// The number of cells on each axis.
    pub fn shape(&self) -> Vec<usize> {
        self.0.iter().map(|axis| axis.last.abs_diff(axis.first) as usize + 1).collect()
    }

    /// The distance between adjacent cells on each axis.
    pub fn spacing(&self) -> Vec<usize> {
        self.0.iter().map(|axis| axis.spacing as usize).collect()
    }

    /// Returns a lattice that has the cells of `self` and of `other`.
    pub fn union(&self, other: &Self) -> Result<Self> {
        self.require_dims("other", other.0.len())?;
        Self::from_axes(self.0.iter().zip(&other.0).map(|(a, b)| {
            let (a, b) = (a.refine(b.spacing), b.refine(a.spacing));
            Axis { first: a.first.min(b.first), last: a.last.max(b.last), ..a }
        }))
    }

    /// A layer whose output has the coordinates of its input, rounded down to multiples of `spacing`.
    pub fn downsample(&self, spacing: &[usize], kernel: &[KernelOffsets]) -> Result<Connection> {
        let refined = self.refine_for_layer(spacing, kernel)?;
        let fine = Self::from_axes(refined.0.iter().zip(spacing).map(|(&axis, &spacing)| {
            let stride = spacing as i64 / axis.spacing;
            let alignment = if axis.first % stride == 0 { stride } else { stride * ORIGIN_ALIGNMENT };
            Axis { first: axis.first.div_euclid(alignment) * alignment, ..axis }
        }))?;
        let coarse = Self::from_axes(fine.0.iter().zip(spacing).map(|(axis, &spacing)| axis.coarsen(spacing as i64)))?;
        fine.connect(&coarse, kernel)
    }

    /// A layer whose output has each multiple of `spacing` that a tap connects to an input site. `limits` has the
    /// output cells that are allowed on each axis, in units of `spacing`.
    pub fn expand(
        &self,
        spacing: &[usize],
        kernel: &[KernelOffsets],
        limits: &[RangeInclusive<i64>],
    ) -> Result<Connection> {
        let fine = self.refine_for_layer(spacing, kernel)?;
        self.require_dims("limits", limits.len())?;
        let coarse = Self::from_axes((0..self.0.len()).map(|index| {
            let (axis, taps, spacing) = (fine.0[index], kernel[index], spacing[index] as i64);
            let first = (axis.first * axis.spacing - taps.get_last()).div_euclid(spacing);
            let last = (axis.last * axis.spacing - taps.first).div_euclid(spacing);
            Axis { first, last, spacing }.clip(&limits[index])
        }))?;
        let geometry = make_explicit_geometry(&fine, &coarse, kernel, false)?;
        Ok(Connection { fine, coarse, geometry })
    }

    /// A transposed layer whose output has each coordinate that a tap connects to an input site. The output's spacing
    /// is the largest that divides `spacing` and those coordinates, and `limits` is in units of it.
    pub fn upsample(
        &self,
        spacing: &[usize],
        kernel: &[KernelOffsets],
        limits: &[RangeInclusive<i64>],
    ) -> Result<Connection> {
        let refined = self.refine_for_layer(spacing, kernel)?;
        self.require_dims("limits", limits.len())?;
        let fine = Self::from_axes((0..self.0.len()).map(|index| {
            let (axis, taps, fine) = (self.0[index], kernel[index], refined.0[index]);
            let last = (axis.last * axis.spacing + taps.get_last()) / fine.spacing;
            Axis { first: fine.first + taps.first / fine.spacing, last: last.max(fine.last), ..fine }
                .clip(&limits[index])
        }))?;
        let geometry = make_explicit_geometry(&fine, self, kernel, true)?;
        Ok(Connection { fine, coarse: self.clone(), geometry })
    }

    /// A layer between existing sites on `self` and on `coarse`. The [inverse](Geometry::inverse) of its geometry is
    /// the transposed layer, which therefore needs no record of the layer that produced `coarse`.
    pub fn connect(&self, coarse: &Self, kernel: &[KernelOffsets]) -> Result<Connection> {
        let fine = self.refine_for_layer(&coarse.spacing(), kernel)?;
        let is_floor = fine.0.iter().zip(&coarse.0).all(|(fine, coarse)| {
            fine.coarsen(coarse.spacing) == *coarse && fine.first * fine.spacing == coarse.first * coarse.spacing
        });
        let geometry = if is_floor {
            let padding = fine.0.iter().zip(kernel).map(|(axis, taps)| (-taps.first / axis.spacing) as usize);
            let [sizes, stride, dilation] = get_window_settings(&fine, coarse, kernel);
            Geometry::floor(&sizes, &stride, &Vec::from_iter(padding))?.with_dilation(&dilation)
        } else {
            make_explicit_geometry(&fine, coarse, kernel, false)
        }?;
        Ok(Connection { fine, coarse: coarse.clone(), geometry })
    }

    /// Validates a layer's settings, and returns `self` with a spacing that divides `spacing` and every tap's offset.
    fn refine_for_layer(&self, spacing: &[usize], kernel: &[KernelOffsets]) -> Result<Self> {
        self.require_dims("kernel", kernel.len())?;
        let is_in_range = |taps: &KernelOffsets| {
            let extent = taps.size.saturating_mul(taps.step);
            (1..=MAX_EXTENT).contains(&extent) && (-(MAX_EXTENT as i64)..=0).contains(&taps.first)
        };
        let expected = "a positive `size * step` and a `first` that is not positive, of at most 2^30 in magnitude";
        require!(kernel.iter().all(is_in_range), "kernel", "{expected}", "{kernel:?}");
        let axes = self.0.iter().zip(kernel).zip(check_spacing(spacing, self.0.len())?);
        Self::from_axes(axes.map(|((axis, taps), spacing)| axis.refine(taps.get_common_divisor(spacing))))
    }

    fn require_dims(&self, name: &str, dims: usize) -> Result<()> {
        let expected = self.0.len();
        require!(dims == expected, "{name}", "{expected} axes", "{dims}");
        Ok(())
    }
}

fn check_spacing(spacing: &[usize], dims: usize) -> Result<impl Iterator<Item = i64>> {
    let is_valid = spacing.len() == dims && spacing.iter().all(|value| (1..=MAX_EXTENT).contains(value));
    require!(is_valid, "spacing", "{dims} values from 1 to {MAX_EXTENT}", "{spacing:?}");
    Ok(spacing.iter().map(|&value| value as i64))
}

/// Returns the kernel size, the stride and the dilation, in cells of `fine`.
fn get_window_settings(fine: &Lattice, coarse: &Lattice, kernel: &[KernelOffsets]) -> [Vec<usize>; 3] {
    let get_dilation = |(axis, taps): (&Axis, &KernelOffsets)| match taps.size {
        1 => 1,
        _ => taps.step / axis.spacing as usize,
    };
    [
        kernel.iter().map(|taps| taps.size).collect(),
        fine.0.iter().zip(&coarse.0).map(|(fine, coarse)| (coarse.spacing / fine.spacing) as usize).collect(),
        fine.0.iter().zip(kernel).map(get_dilation).collect(),
    ]
}

/// Returns the geometry whose output grid is `coarse`, or `fine` if `is_transposed`.
fn make_explicit_geometry(
    fine: &Lattice,
    coarse: &Lattice,
    kernel: &[KernelOffsets],
    is_transposed: bool,
) -> Result<Geometry> {
    let [sizes, stride, dilation] = get_window_settings(fine, coarse, kernel);
    let axes = fine.0.iter().zip(&coarse.0).zip(kernel);
    let padding =
        axes.map(|((fine, coarse), taps)| fine.first - (coarse.first * coarse.spacing + taps.first) / fine.spacing);
    let construct = if is_transposed { Geometry::transposed } else { Geometry::strided };
    let output = if is_transposed { fine } else { coarse };
    let geometry = construct(&sizes, &stride, &vec![0; sizes.len()])?.with_dilation(&dilation)?;
    geometry.with_output_grid(&output.shape(), &Vec::from_iter(padding))
}
