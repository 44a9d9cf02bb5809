//! The settings of 2D pooling, padding and resizing, and their output shapes.

use serde::{Deserialize, Serialize};

use crate::{
    base::{Error, Result, require},
    ops::window2d::{MAX_WINDOW_VALUE, Window2d, check_image_shape},
};

/// The settings of [`pool2d`](super::pool2d), with PyTorch's semantics. A maximum propagates NaN.
///
/// A window must not be transposed, and its padding must be at most half of its dilated kernel.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Pool2d {
    /// `max_pool2d`.
    Max {
        /// The window, whose padding is negative infinity.
        window: Window2d,
        /// Whether the output size is rounded up.
        ceil_mode: bool,
    },
    /// `avg_pool2d`.
    Average {
        /// The window, whose padding is zero and whose dilation must be 1.
        window: Window2d,
        /// Whether the output size is rounded up.
        ceil_mode: bool,
        /// Whether the divisor counts the padding.
        count_include_pad: bool,
    },
    /// `adaptive_max_pool2d`.
    AdaptiveMax {
        /// The output's height and width.
        size: [usize; 2],
    },
    /// `adaptive_avg_pool2d`.
    AdaptiveAverage {
        /// The output's height and width.
        size: [usize; 2],
    },
}

impl Pool2d {
    /// Returns the output's height and width, or an error if the settings are invalid for `input_shape`.
    pub fn infer_output_shape(&self, input_shape: [usize; 2]) -> Result<[usize; 2]> {
        let (window, ceil_mode) = match *self {
            Self::Max { window, ceil_mode } | Self::Average { window, ceil_mode, .. } => (window, ceil_mode),
            Self::AdaptiveMax { size } | Self::AdaptiveAverage { size } => {
                return check_image_shape("input", input_shape).and(check_image_shape("size", size));
            }
        };
        let Window2d { dilation, padding, transposed, .. } = window;
        require!(!transposed, "window", "one that is not transposed", "a transposed one");
        window.validate()?;
        let is_supported = dilation == [1, 1] || matches!(self, Self::Max { .. });
        require!(is_supported, "dilation", "[1, 1] for an average", "{dilation:?}");
        let max = [0, 1].map(|axis| window.get_extent(axis) / 2);
        let is_in_range = (0..2).all(|axis| padding[axis].iter().all(|&amount| amount <= max[axis]));
        require!(is_in_range, "padding", "at most half of the dilated kernel, {max:?}", "{padding:?}");
        window.infer_rounded_shape(input_shape, ceil_mode)
    }
}

/// The values that [`pad2d`](super::pad2d) adds.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum PaddingMode {
    /// This value, which must be finite.
    Constant(f64),
    /// The input mirrored about its border pixels. Each amount must be less than the size of its axis.
    Reflect,
    /// The nearest border pixel.
    Replicate,
}

/// The settings of [`pad2d`](super::pad2d).
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Padding2d {
    /// `[[top, bottom], [left, right]]`. A negative amount crops.
    pub amounts: [[i64; 2]; 2],
    /// The added values.
    pub mode: PaddingMode,
}

impl Padding2d {
    /// Returns the output's height and width, or an error if the settings are invalid for `input_shape`.
    pub fn infer_output_shape(&self, input_shape: [usize; 2]) -> Result<[usize; 2]> {
        let Self { amounts, mode } = *self;
        let sizes = check_image_shape("input", input_shape)?.map(|size| size as i64);
        if let PaddingMode::Constant(value) = mode {
            require!(value.is_finite(), "value", "a finite number", "{value}");
        }
        for (size, axis_amounts) in sizes.into_iter().zip(amounts) {
            let max = (MAX_WINDOW_VALUE as i64).min(if mode == PaddingMode::Reflect { size - 1 } else { i64::MAX });
            let is_in_range = axis_amounts.iter().all(|amount| (-size..=max).contains(amount));
            require!(is_in_range, "amounts", "-{size} to {max} for an axis of size {size}", "{axis_amounts:?}");
        }
        check_image_shape(
            "output",
            [0, 1].map(|axis| (sizes[axis] + amounts[axis][0] + amounts[axis][1]).max(0) as usize),
        )
    }
}

/// The `mode` of PyTorch's `interpolate`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Interpolation {
    /// The input pixel that contains the output pixel's top left corner.
    Nearest,
    /// The input pixel that contains the output pixel's center.
    NearestExact,
    /// Linear interpolation along both axes, without antialiasing.
    Bilinear {
        /// Whether the centers of the corner pixels coincide, instead of their outer corners.
        align_corners: bool,
    },
}

/// The settings of [`resize2d`](super::resize2d). It needs `size`, `scale_factors` or both.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Resize2d {
    /// The output's height and width. The default is the input's times `scale_factors`, rounded down.
    pub size: Option<[usize; 2]>,
    /// The factors from input to output coordinates. The default is `size` divided by the input's size.
    pub scale_factors: Option<[f64; 2]>,
    /// The interpolation.
    pub mode: Interpolation,
}

impl Resize2d {
    /// Returns the output's height and width, or an error if the settings are invalid for `input_shape`.
    pub fn infer_output_shape(&self, input_shape: [usize; 2]) -> Result<[usize; 2]> {
        check_image_shape("input", input_shape)?;
        if let Some(factors) = self.scale_factors {
            let is_in_range = factors.iter().all(|factor| (1e-9..=1e9).contains(factor));
            require!(is_in_range, "scale_factors", "1e-9 to 1e9", "{factors:?}");
        }
        match (self.size, self.scale_factors) {
            (Some(size), _) => check_image_shape("size", size),
            (None, Some(factors)) => {
                check_image_shape("output", [0, 1].map(|axis| (input_shape[axis] as f64 * factors[axis]) as usize))
            }
            (None, None) => Err(Error::argument("size", "a size or scale factors", "neither")),
        }
    }
}
