//! The input pixels that each output pixel reads. All ops of this module are separable, so they are described per axis.
//! `cuda/grid2d/sampling.cuh` mirrors this file.

use std::ops::Range;

use super::{Interpolation, Padding2d, PaddingMode, Pool2d, Resize2d};
use crate::ops::cpu::Accumulator;

/// How an output index selects input indices.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum SamplingKind {
    Window,
    /// A window whose divisor counts the padding.
    PaddedWindow,
    Adaptive,
    Constant,
    Reflect,
    Replicate,
    Nearest,
    Linear,
}

/// How the selected pixels are combined.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Combination {
    /// The only selected pixel, or the fill value if there is none.
    Copy,
    Max,
    Mean,
    Interpolate,
}

/// The parameters of one axis. Each kind reads only some of them.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub(super) struct Axis {
    pub input_size: i32,
    pub output_size: i32,
    kernel: i32,
    stride: i32,
    dilation: i32,
    padding: [i32; 2],
    /// The input step per output step.
    scale: f64,
    /// The coordinate of a pixel's sample point within the pixel, which is 0 or 0.5.
    center: f64,
}

/// The input indices `first + i * step` for `i` in `0..count`, which are all in bounds.
#[derive(Clone, Copy)]
pub(super) struct Taps<A> {
    pub first: usize,
    pub step: usize,
    pub count: usize,
    /// The divisor of a mean.
    pub divisor: usize,
    /// The weight of the second index in an interpolation. It is 0 if there is only one.
    pub fraction: A,
}

impl<A: Accumulator> Taps<A> {
    /// Returns the weight of the index at `position` in an interpolation.
    pub fn get_weight(&self, position: usize) -> A {
        if position == 0 { A::one() - self.fraction } else { self.fraction }
    }
}

/// A checked op.
pub(super) struct Sampling {
    pub kind: SamplingKind,
    pub combination: Combination,
    pub axes: [Axis; 2],
    pub fill_value: f64,
}

impl Sampling {
    /// `make_axis` receives the index of an axis, and an [`Axis`] that has only its sizes.
    fn new(
        kind: SamplingKind,
        combination: Combination,
        [input_shape, output_shape]: [[usize; 2]; 2],
        make_axis: impl Fn(usize, Axis) -> Axis,
    ) -> Self {
        let axes = [0, 1].map(|axis| {
            let (input_size, output_size) = (input_shape[axis] as i32, output_shape[axis] as i32);
            make_axis(axis, Axis { input_size, output_size, ..Axis::default() })
        });
        Self { kind, combination, axes, fill_value: 0.0 }
    }

    pub fn from_pool(pool: &Pool2d, shapes: [[usize; 2]; 2]) -> Self {
        let (kind, combination, window) = match *pool {
            Pool2d::Max { window, .. } => (SamplingKind::Window, Combination::Max, Some(window)),
            Pool2d::Average { window, count_include_pad: false, .. } => {
                (SamplingKind::Window, Combination::Mean, Some(window))
            }
            Pool2d::Average { window, .. } => (SamplingKind::PaddedWindow, Combination::Mean, Some(window)),
            Pool2d::AdaptiveMax { .. } => (SamplingKind::Adaptive, Combination::Max, None),
            Pool2d::AdaptiveAverage { .. } => (SamplingKind::Adaptive, Combination::Mean, None),
        };
        Self::new(kind, combination, shapes, |index, axis| {
            window.map_or(axis, |window| Axis {
                kernel: window.kernel[index] as i32,
                stride: window.stride[index] as i32,
                dilation: window.dilation[index] as i32,
                padding: window.padding[index].map(|amount| amount as i32),
                ..axis
            })
        })
    }

    pub fn from_padding(padding: &Padding2d, shapes: [[usize; 2]; 2]) -> Self {
        let (kind, fill_value) = match padding.mode {
            PaddingMode::Constant(value) => (SamplingKind::Constant, value),
            PaddingMode::Reflect => (SamplingKind::Reflect, 0.0),
            PaddingMode::Replicate => (SamplingKind::Replicate, 0.0),
        };
        let make_axis =
            |index: usize, axis| Axis { padding: padding.amounts[index].map(|amount| amount as i32), ..axis };
        Self { fill_value, ..Self::new(kind, Combination::Copy, shapes, make_axis) }
    }

    pub fn from_resize(resize: &Resize2d, shapes: [[usize; 2]; 2]) -> Self {
        let (kind, combination) = match resize.mode {
            Interpolation::Bilinear { .. } => (SamplingKind::Linear, Combination::Interpolate),
            _ => (SamplingKind::Nearest, Combination::Copy),
        };
        Self::new(kind, combination, shapes, |index, axis| {
            let [input_size, output_size] = shapes.map(|shape| shape[index] as f64);
            let scale = resize.scale_factors.map_or(input_size / output_size, |factors| factors[index].recip());
            let (scale, center) = match resize.mode {
                // PyTorch ignores the scale factor in these two cases.
                Interpolation::Nearest if [input_size, 2.0 * input_size].contains(&output_size) => {
                    (input_size / output_size, 0.0)
                }
                Interpolation::Bilinear { .. } if input_size == output_size => (1.0, 0.0),
                Interpolation::Nearest => (scale, 0.0),
                Interpolation::Bilinear { align_corners: true } => {
                    ((input_size - 1.0) / (output_size - 1.0).max(1.0), 0.0)
                }
                _ => (scale, 0.5),
            };
            Axis { scale, center, ..axis }
        })
    }

    /// Returns a range that has every output index that reads the input `index` along `axis`.
    pub fn find_readers<A: Accumulator>(&self, axis: usize, index: usize) -> Range<usize> {
        let Axis { input_size, output_size, kernel, stride, dilation, padding, .. } = self.axes[axis];
        let (input_index, shifted) = (index as i32, index as i32 + padding[0]);
        let find_first = |predicate: &dyn Fn(Taps<A>) -> bool| {
            let (mut low, mut high) = (0, output_size);
            while low < high {
                let middle = low.midpoint(high);
                (low, high) =
                    if predicate(self.get_taps(axis, middle as usize)) { (low, middle) } else { (middle + 1, high) };
            }
            low
        };
        let [begin, end] = match self.kind {
            SamplingKind::Window | SamplingKind::PaddedWindow => {
                [(shifted - (kernel - 1) * dilation + stride - 1) / stride, shifted / stride + 1]
            }
            SamplingKind::Constant => [shifted, shifted + 1],
            SamplingKind::Reflect | SamplingKind::Replicate => {
                let reach = padding.map(|amount| if self.kind == SamplingKind::Reflect { amount } else { 0 });
                let is_near_end = input_size - 1 - input_index <= reach[1];
                [if input_index <= reach[0] { 0 } else { shifted }, if is_near_end { output_size } else { shifted + 1 }]
            }
            // Both ends of the taps ascend with the output index.
            SamplingKind::Adaptive | SamplingKind::Nearest | SamplingKind::Linear => {
                [find_first(&|taps| taps.first + taps.count > index), find_first(&|taps| taps.first > index)]
            }
        };
        begin.max(0) as usize..end.clamp(0, output_size) as usize
    }

    /// Returns the factor along `axis` of the input `index` in the output `reader`, if that reads it.
    pub fn get_reader_weight<A: Accumulator>(&self, axis: usize, reader: usize, index: usize) -> Option<A> {
        let taps = self.get_taps::<A>(axis, reader);
        let distance = index.checked_sub(taps.first)?;
        (distance.is_multiple_of(taps.step) && distance / taps.step < taps.count).then(|| match self.combination {
            Combination::Copy | Combination::Max => A::one(),
            Combination::Mean => A::from_f64(taps.divisor as f64).recip(),
            Combination::Interpolate => taps.get_weight(distance),
        })
    }

    /// Returns the input indices that the output `index` reads along `axis`.
    pub fn get_taps<A: Accumulator>(&self, axis: usize, index: usize) -> Taps<A> {
        let Axis { input_size, output_size, kernel, stride, dilation, padding, scale, center } = self.axes[axis];
        let (index, last) = (index as i32, input_size - 1);
        let make_range = |first: i32, count: i32| {
            let count = count as usize;
            Taps { first: first as usize, step: 1, count, divisor: count, fraction: A::zero() }
        };
        let shifted = || index - padding[0];
        match self.kind {
            SamplingKind::Window | SamplingKind::PaddedWindow => {
                let start = index * stride - padding[0];
                let count_taps_below = |end: i32| (((end - start).max(0) + dilation - 1) / dilation).min(kernel);
                let skipped = count_taps_below(0);
                let taps = make_range(start + skipped * dilation, count_taps_below(input_size) - skipped);
                let divisor = match self.kind {
                    SamplingKind::PaddedWindow => count_taps_below(input_size + padding[1]) as usize,
                    _ => taps.count,
                };
                Taps { step: dilation as usize, divisor, ..taps }
            }
            SamplingKind::Adaptive => {
                let [index, input_size, output_size] = [index, input_size, output_size].map(|value| value as u64);
                let (first, end) = (index * input_size / output_size, ((index + 1) * input_size).div_ceil(output_size));
                make_range(first as i32, (end - first) as i32)
            }
            SamplingKind::Constant => make_range(shifted().max(0), (0..=last).contains(&shifted()).into()),
            SamplingKind::Reflect => make_range(last - (last - shifted().abs()).abs(), 1),
            SamplingKind::Replicate => make_range(shifted().clamp(0, last), 1),
            // PyTorch computes this index in f32.
            SamplingKind::Nearest => make_range((((index as f32 + center as f32) * scale as f32) as i32).min(last), 1),
            SamplingKind::Linear => {
                let [index, scale, center] = [index.into(), scale, center].map(A::from_f64);
                let position: f64 = ((index + center) * scale - center).max(A::zero()).into();
                match position as i32 {
                    first if first >= last => make_range(last, 1),
                    first => Taps { fraction: A::from_f64(position - f64::from(first)), ..make_range(first, 2) },
                }
            }
        }
    }
}
