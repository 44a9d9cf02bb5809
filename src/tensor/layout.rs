//! Shapes and strides.

use std::{cmp::Reverse, fmt, ops::Range};

use crate::base::{Error, Result, require};

/// The maximum number of axes of a tensor.
pub const MAX_RANK: usize = 8;

/// The maximum element count and span of a layout, such that byte offsets fit in an `isize` for every dtype.
const MAX_ELEMENTS: usize = isize::MAX as usize / 16;

/// A shape with strides, counted in elements. Strides may be zero or negative.
///
/// Construction bounds the element count and every offset, so later arithmetic cannot overflow.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Layout {
    rank: usize,
    shape: [usize; MAX_RANK],
    strides: [isize; MAX_RANK],
}

/// Unlike `copy_from_slice`, it does not call `memmove`, which dominates for so few values.
fn pad_with_zeros<T: Copy + Default>(values: &[T]) -> [T; MAX_RANK] {
    std::array::from_fn(|axis| values.get(axis).copied().unwrap_or_default())
}

impl Layout {
    /// The row-major layout of `shape`.
    pub fn contiguous(shape: &[usize]) -> Result<Self> {
        let mut layout = Self::with_zero_strides(shape)?;
        let mut stride = 1;
        for axis in (0..shape.len()).rev() {
            layout.strides[axis] = stride;
            stride *= shape[axis].max(1) as isize;
        }
        Ok(layout)
    }

    /// A layout with the given strides.
    #[inline]
    pub fn strided(shape: &[usize], strides: &[isize]) -> Result<Self> {
        let mut layout = Self::with_zero_strides(shape)?;
        require!(strides.len() == shape.len(), "strides", "one for each axis of {shape:?}", "{strides:?}");
        let span = shape.iter().zip(strides).try_fold(0usize, |span, (size, stride)| {
            span.checked_add(stride.unsigned_abs().checked_mul(size.saturating_sub(1))?)
        });
        let is_in_range = span.is_some_and(|span| span <= MAX_ELEMENTS);
        require!(
            is_in_range,
            "strides",
            "a span of at most {MAX_ELEMENTS} elements",
            "{strides:?} for shape {shape:?}"
        );
        layout.strides = pad_with_zeros(strides);
        Ok(layout)
    }

    /// A layout from the signed sizes and strides that C interfaces use.
    pub fn from_i64(shape: &[i64], strides: &[i64]) -> Result<Self> {
        require!(shape.len() <= MAX_RANK && strides.len() <= MAX_RANK, "shape", "at most {MAX_RANK} axes", "{shape:?}");
        require!(shape.iter().all(|&size| size >= 0), "shape", "no negative size", "{shape:?}");
        let sizes: [usize; MAX_RANK] = std::array::from_fn(|axis| shape.get(axis).map_or(0, |&size| size as usize));
        let converted_strides: [isize; MAX_RANK] =
            std::array::from_fn(|axis| strides.get(axis).map_or(0, |&stride| stride as isize));
        Self::strided(&sizes[..shape.len()], &converted_strides[..strides.len()])
    }

    /// The number of elements of `shape`, or an error if no layout can have it.
    #[inline]
    pub(super) fn count_elements(shape: &[usize]) -> Result<usize> {
        require!(shape.len() <= MAX_RANK, "shape", "at most {MAX_RANK} axes", "{shape:?}");
        let count = shape.iter().try_fold(1usize, |count, &size| count.checked_mul(size.max(1)));
        require!(count.is_some_and(|n| n <= MAX_ELEMENTS), "shape", "at most {MAX_ELEMENTS} elements", "{shape:?}");
        Ok(shape.iter().product())
    }

    #[inline]
    fn with_zero_strides(shape: &[usize]) -> Result<Self> {
        Self::count_elements(shape)?;
        Ok(Self { rank: shape.len(), shape: pad_with_zeros(shape), strides: [0; MAX_RANK] })
    }

    /// The size of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape[..self.rank]
    }

    /// The stride of each axis, in elements.
    pub fn strides(&self) -> &[isize] {
        &self.strides[..self.rank]
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.shape().iter().product()
    }

    /// Whether some axis has size zero.
    pub fn is_empty(&self) -> bool {
        self.shape().contains(&0)
    }

    /// Whether the elements lie in row-major order without gaps.
    pub fn is_contiguous(&self) -> bool {
        let mut expected_stride = 1;
        self.is_empty()
            || self.iter_axes().rev().filter(|&(size, _)| size > 1).all(|(size, stride)| {
                let is_dense = stride == expected_stride;
                expected_stride *= size as isize;
                is_dense
            })
    }

    fn iter_axes(&self) -> impl DoubleEndedIterator<Item = (usize, isize)> + '_ {
        self.shape().iter().copied().zip(self.strides().iter().copied())
    }

    /// The range of the elements' offsets, relative to the element at index zero.
    pub fn span(&self) -> Range<isize> {
        if self.is_empty() {
            return 0..0;
        }
        let max_offsets = || self.iter_axes().map(|(size, stride)| (size as isize - 1) * stride);
        max_offsets().filter(|&offset| offset < 0).sum()..max_offsets().filter(|&offset| offset > 0).sum::<isize>() + 1
    }

    /// Returns the axis indices in descending order of absolute stride.
    pub(crate) fn sort_axes_by_stride(&self) -> Vec<usize> {
        let mut axes: Vec<usize> = (0..self.rank).collect();
        axes.sort_by_key(|&axis| Reverse(self.strides[axis].unsigned_abs()));
        axes
    }

    /// Checks that distinct indices address distinct elements, as a mutable view requires.
    pub(crate) fn require_no_overlap(&self) -> Result<()> {
        let mut inner_span = 0;
        let is_disjoint = self.is_contiguous()
            || self.sort_axes_by_stride().into_iter().rev().filter(|&axis| self.shape[axis] > 1).all(|axis| {
                let stride = self.strides[axis].unsigned_abs();
                let exceeds_inner_span = stride > inner_span;
                inner_span += (self.shape[axis] - 1) * stride;
                exceeds_inner_span
            });
        require!(is_disjoint, "layout", "elements that do not overlap in a mutable view", "{self}");
        Ok(())
    }

    /// Checks that every element is within a buffer of `len` elements if index zero is at `offset`.
    pub(crate) fn require_within(&self, offset: usize, len: usize) -> Result<()> {
        let span = self.span();
        let is_in_range = offset.checked_add_signed(span.start).is_some()
            && offset.checked_add_signed(span.end).is_some_and(|end| end <= len);
        require!(is_in_range, "layout", "elements within a buffer of {len}", "{self} at offset {offset}");
        Ok(())
    }

    fn get_axis_size(&self, axis: usize) -> Result<usize> {
        let size = self.shape().get(axis).copied();
        size.ok_or_else(|| Error::argument("axis", format!("an axis of {:?}", self.shape()), axis))
    }

    // Each transformation returns the new layout and the offset of its element at index zero.

    pub(crate) fn reshape(&self, shape: &[usize]) -> Result<(Self, isize)> {
        let (mut layout, len) = (Self::contiguous(shape)?, self.len());
        require!(layout.len() == len, "shape", "{len} elements, as in {self}", "{shape:?}");
        if self.is_contiguous() {
            return Ok((layout, 0));
        }
        // From the innermost axis outwards, each new axis is split off a run of old axes that has a uniform stride.
        let mut old_axes = self.iter_axes().rev().filter(|&(size, _)| size > 1);
        let (mut run_size, mut run_stride) = (1, 1);
        for axis in (0..shape.len()).rev() {
            while run_size % shape[axis] != 0 {
                let next =
                    old_axes.next().filter(|&(_, stride)| run_size == 1 || stride == run_stride * run_size as isize);
                let Some((size, stride)) = next else {
                    return Err(Error::argument(
                        "shape",
                        format!("a shape to which {self} can be reshaped in place"),
                        layout,
                    ));
                };
                run_stride = if run_size == 1 { stride } else { run_stride };
                run_size *= size;
            }
            layout.strides[axis] = run_stride;
            run_stride *= shape[axis] as isize;
            run_size /= shape[axis];
        }
        Ok((layout, 0))
    }

    pub(crate) fn squeeze(&self, axis: usize) -> Result<(Self, isize)> {
        require!(self.get_axis_size(axis)? == 1, "axis", "an axis of size 1 in {self}", "{axis}");
        let mut shape = self.shape().to_vec();
        shape.remove(axis);
        self.reshape(&shape)
    }

    pub(crate) fn slice(&self, axis: usize, range: Range<usize>) -> Result<(Self, isize)> {
        let size = self.get_axis_size(axis)?;
        require!(range.start <= range.end && range.end <= size, "range", "a part of 0..{size}", "{range:?}");
        let mut layout = *self;
        layout.shape[axis] = range.len();
        Ok((layout, if layout.is_empty() { 0 } else { range.start as isize * self.strides[axis] }))
    }

    pub(crate) fn flip(&self, axis: usize) -> Result<(Self, isize)> {
        let (mut layout, size) = (*self, self.get_axis_size(axis)?);
        layout.strides[axis] = self.strides[axis].wrapping_neg();
        Ok((layout, if layout.is_empty() { 0 } else { (size as isize - 1) * self.strides[axis] }))
    }

    pub(crate) fn permute(&self, axes: &[usize]) -> Result<(Self, isize)> {
        let rank = self.rank;
        let is_permutation = axes.len() == rank && (0..rank).all(|axis| axes.contains(&axis));
        require!(is_permutation, "axes", "a permutation of 0..{rank}", "{axes:?}");
        let mut layout = *self;
        for (new_axis, &old_axis) in axes.iter().enumerate() {
            (layout.shape[new_axis], layout.strides[new_axis]) = (self.shape[old_axis], self.strides[old_axis]);
        }
        Ok((layout, 0))
    }
}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}", self.shape())?;
        if self.is_contiguous() { Ok(()) } else { write!(f, " with strides {:?}", self.strides()) }
    }
}

impl fmt::Debug for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
