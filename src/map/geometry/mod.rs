//! How a layer's kernel connects input sites to output sites.

mod schema;

use std::fmt;

use serde::{Deserialize, Serialize};

use super::window::{KernelShape, Window};
use crate::base::{Result, require};

/// The maximum number of spatial axes.
pub const MAX_DIMS: usize = crate::runtime::constants::MAX_DIMS;
/// The maximum size of a grid's axis, and the maximum batch size.
pub const MAX_EXTENT: usize = 1 << 30;
/// The maximum number of taps in a kernel.
pub const MAX_TAPS: usize = 4096;
/// The maximum stride, padding or dilated kernel size.
pub const MAX_SPAN: usize = 1 << 20;

pub(super) type Axes = [u32; MAX_DIMS];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum GeometryKind {
    Submanifold,
    Strided,
    Transposed,
    Floor,
}

/// A kernel's size, stride, padding and dilation on each axis. Taps are numbered row-major, last axis fastest.
///
/// On an axis of size `n`, tap `r` connects:
///
/// | Kind | Sites | Output size |
/// |---|---|---|
/// | submanifold | `in = out + (r - k / 2) d` | `n` |
/// | strided | `in = out s - p + r d` | `(n + 2p - d (k - 1) - 1) / s + 1` |
/// | transposed | `out = in s - p + r d` | `(n - 1) s - 2p + k + output_padding` |
/// | floor | `in = out s - p + r d` | `ceil(n / s)` |
///
/// ```
/// let geometry = sparsevox::Geometry::strided(&[3, 3], &[2, 2], &[1, 0])?;
/// assert_eq!(geometry.output_shape(&[8, 8])?, [4, 3]);
/// # Ok::<(), sparsevox::Error>(())
/// ```
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(into = "schema::GeometrySchema", try_from = "schema::GeometrySchema")]
pub struct Geometry {
    kind: GeometryKind,
    inverse: bool,
    kernel_shape: KernelShape,
    stride: Axes,
    /// In two's complement. It is negative only with an `output_shape`.
    padding: Axes,
    dilation: Axes,
    output_padding: Axes,
    output_shape: Option<Axes>,
}

/// Checks that `values` has `dims` elements in `min..=MAX_SPAN`, and pads it with `min` for the unused axes.
fn parse_axes(name: &str, values: &[usize], dims: usize, min: usize) -> Result<Axes> {
    let is_valid = values.len() == dims && values.iter().all(|value| (min..=MAX_SPAN).contains(value));
    require!(is_valid, "{name}", "{dims} values from {min} to {MAX_SPAN}", "{values:?}");
    Ok(std::array::from_fn(|axis| *values.get(axis).unwrap_or(&min) as u32))
}

impl Geometry {
    /// A convolution whose output sites are its input's.
    pub fn submanifold(kernel: &[usize]) -> Result<Self> {
        let (ones, zeros) = ([1; MAX_DIMS], [0; MAX_DIMS]);
        let (kind, kernel_shape) = (GeometryKind::Submanifold, KernelShape::new(kernel)?);
        Ok(Self {
            kind,
            inverse: false,
            kernel_shape,
            stride: ones,
            padding: zeros,
            dilation: ones,
            output_padding: zeros,
            output_shape: None,
        })
    }

    /// A regular convolution or pooling. Its output has every site whose receptive field contains an input site.
    pub fn strided(kernel: &[usize], stride: &[usize], padding: &[usize]) -> Result<Self> {
        let base = Self::submanifold(kernel)?;
        let (stride, padding) =
            (parse_axes("stride", stride, kernel.len(), 1)?, parse_axes("padding", padding, kernel.len(), 0)?);
        Ok(Self { kind: GeometryKind::Strided, stride, padding, ..base })
    }

    /// A transposed convolution. Its output has every site to which an input site contributes.
    pub fn transposed(kernel: &[usize], stride: &[usize], padding: &[usize]) -> Result<Self> {
        Ok(Self { kind: GeometryKind::Transposed, ..Self::strided(kernel, stride, padding)? })
    }

    /// A convolution or pooling whose output sites are the input's, divided by `stride` and rounded down. The kernel
    /// and `padding` select only the sites that each output reads.
    pub fn floor(kernel: &[usize], stride: &[usize], padding: &[usize]) -> Result<Self> {
        let geometry = Self::strided(kernel, stride, padding)?;
        // The output sites are those of a kernel of the size `stride`.
        require!(KernelShape::new(stride).is_ok(), "stride", "a product of at most {MAX_TAPS}", "{stride:?}");
        Ok(Self { kind: GeometryKind::Floor, ..geometry })
    }

    /// Returns this strided or transposed geometry with an output grid of `shape` for every input, and with `padding`,
    /// which may be negative. Output sites beyond `shape` are omitted.
    pub fn with_output_grid(self, shape: &[usize], padding: &[i64]) -> Result<Self> {
        let (dims, is_supported) = (self.dims(), matches!(self.kind, GeometryKind::Strided | GeometryKind::Transposed));
        require!(is_supported, "geometry", "a strided or transposed one for an explicit output grid", "{self}");
        let is_valid = shape.len() == dims && shape.iter().all(|size| (1..=MAX_EXTENT).contains(size));
        require!(is_valid, "shape", "{dims} sizes from 1 to {MAX_EXTENT}", "{shape:?}");
        let is_valid = padding.len() == dims && padding.iter().all(|value| value.unsigned_abs() < MAX_EXTENT as u64);
        require!(is_valid, "padding", "{dims} values with a magnitude below {MAX_EXTENT}", "{padding:?}");
        Ok(Self {
            padding: std::array::from_fn(|axis| *padding.get(axis).unwrap_or(&0) as u32),
            output_shape: Some(std::array::from_fn(|axis| *shape.get(axis).unwrap_or(&1) as u32)),
            ..self
        })
    }

    /// Returns this geometry with `dilation` as the spacing of its taps on each axis.
    pub fn with_dilation(mut self, dilation: &[usize]) -> Result<Self> {
        self.dilation = parse_axes("dilation", dilation, self.dims(), 1)?;
        let is_in_range =
            self.kernel().iter().zip(dilation).all(|(size, axis_dilation)| (size - 1) * axis_dilation < MAX_SPAN);
        require!(is_in_range, "dilation", "a dilated kernel of at most {MAX_SPAN} cells", "{dilation:?} for {self}");
        Ok(self)
    }

    /// Returns this geometry with `output_padding` extra cells on each axis of a transposed convolution's output. Other
    /// kinds ignore it.
    pub fn with_output_padding(self, output_padding: &[usize]) -> Result<Self> {
        Ok(Self { output_padding: parse_axes("output_padding", output_padding, self.dims(), 0)?, ..self })
    }

    /// Returns this geometry with each tap's connections reversed, from its output sites back to its input sites.
    pub fn inverse(self) -> Self {
        Self { inverse: !self.inverse, ..self }
    }

    /// The number of spatial axes.
    pub fn dims(&self) -> usize {
        self.kernel_shape.dims
    }

    /// The kernel's size on each axis.
    pub fn kernel(&self) -> Vec<usize> {
        self.kernel_shape.iter_sizes().collect()
    }

    /// The number of taps.
    pub fn taps(&self) -> usize {
        self.kernel_shape.tap_count()
    }

    /// Whether the output sites are the input's.
    pub fn is_submanifold(&self) -> bool {
        self.kind == GeometryKind::Submanifold
    }

    /// Whether this is an [inverse](Self::inverse).
    pub fn is_inverse(&self) -> bool {
        self.inverse
    }

    /// Returns an upper bound on the pairs between two sets of distinct sites. A tap pairs each row at most once, and
    /// without dilation only every `stride`-th tap reaches a site of the finer grid.
    pub(super) fn count_max_pairs(&self, [a, b]: [usize; 2]) -> usize {
        let count_taps = |(axis, size): (usize, usize)| match self.dilation[axis] {
            1 => size.div_ceil(self.stride[axis] as usize),
            _ => size,
        };
        let taps_per_site: usize = self.kernel().into_iter().enumerate().map(count_taps).product();
        (self.taps() * a.min(b)).min(taps_per_site * a.max(b))
    }

    /// Returns the output shape for the input `shape`. It is an error for an inverse, whose output sites are the input
    /// sites of its paired layer.
    pub fn output_shape(&self, shape: &[usize]) -> Result<Vec<usize>> {
        let dims = self.dims();
        require!(!self.inverse, "geometry", "a geometry that is not an inverse", "{self}");
        require!(shape.len() == dims, "shape", "{dims} axes, as in the kernel", "{shape:?}");
        let get_output_size = |axis: usize| {
            let [k, s, p, d, output_padding] =
                [self.kernel_shape.sizes, self.stride, self.padding, self.dilation, self.output_padding]
                    .map(|values| i128::from(values[axis]));
            let n = shape[axis] as i128;
            if let Some(output_shape) = self.output_shape {
                // The bound keeps the 32-bit positions of a window from wrapping into the grid.
                let size = i128::from(output_shape[axis]);
                let coarse_size = if self.kind == GeometryKind::Transposed { n } else { size };
                require!(
                    (coarse_size - 1) * s < MAX_EXTENT as i128,
                    "shape",
                    "at most {MAX_EXTENT} cells on each axis after multiplication by the stride",
                    "{coarse_size} on axis {axis} for {self}"
                );
                return Ok(size as usize);
            }
            let size = match self.kind {
                GeometryKind::Floor => (n + s - 1) / s,
                GeometryKind::Submanifold => n,
                GeometryKind::Strided => (n + 2 * p - d * (k - 1) - 1).div_euclid(s) + 1,
                GeometryKind::Transposed => (n - 1) * s - 2 * p + k + output_padding,
            };
            require!(
                (1..=MAX_EXTENT as i128).contains(&size),
                "shape",
                "an output size from 1 to {MAX_EXTENT} on each axis",
                "{size} on axis {axis}, of size {n}, from {self}"
            );
            Ok(size as usize)
        };
        (0..dims).map(get_output_size).collect()
    }

    /// Returns the window from an output site to the input sites that it reads.
    pub(super) fn get_input_window(&self) -> Window {
        let get_centered_padding =
            || std::array::from_fn(|axis| self.kernel_shape.sizes[axis] / 2 * self.dilation[axis]);
        Window {
            kernel_shape: self.kernel_shape,
            stride: self.stride,
            padding: if self.is_submanifold() { get_centered_padding() } else { self.padding },
            dilation: self.dilation,
            is_transposed: (self.kind == GeometryKind::Transposed) != self.inverse,
        }
    }

    /// Returns the window from an input site to the output sites that it creates.
    pub(super) fn get_output_window(&self) -> Window {
        if self.kind != GeometryKind::Floor {
            return self.inverse().get_input_window();
        }
        let kernel_shape = KernelShape { dims: self.dims(), sizes: self.stride };
        Window { kernel_shape, stride: self.stride, is_transposed: true, ..Window::identity(self.dims()) }
    }
}

impl fmt::Display for Geometry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (kind, dims) = (format!("{:?}", self.kind).to_lowercase(), self.dims());
        write!(f, "{}{kind} kernel {:?}", if self.inverse { "inverse of " } else { "" }, self.kernel())?;
        let settings = [
            ("stride", self.stride, 1),
            ("padding", self.padding, 0),
            ("dilation", self.dilation, 1),
            ("output padding", self.output_padding, 0),
        ];
        (settings.iter().filter(|(_, values, default)| values.iter().any(|value| value != default)))
            .try_for_each(|(name, values, _)| write!(f, ", {name} {:?}", &values.map(u32::cast_signed)[..dims]))?;
        self.output_shape.iter().try_for_each(|shape| write!(f, ", output shape {:?}", &shape[..dims]))
    }
}

impl fmt::Debug for Geometry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
