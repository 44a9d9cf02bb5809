//! The serialized form of a geometry. The field names are part of the model file format.

use serde::{Deserialize, Serialize};

use super::{Axes, Geometry, GeometryKind};
use crate::base::{Error, Result, require};

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct GeometrySchema {
    kind: GeometryKind,
    kernel: Vec<usize>,
    stride: Vec<usize>,
    padding: Vec<i64>,
    dilation: Vec<usize>,
    output_padding: Vec<usize>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    inverse: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    output_shape: Option<Vec<usize>>,
}

impl From<Geometry> for GeometrySchema {
    fn from(geometry: Geometry) -> Self {
        let to_vec = |values: Axes| values[..geometry.dims()].iter().map(|&value| value as usize).collect();
        let [stride, dilation, output_padding] =
            [geometry.stride, geometry.dilation, geometry.output_padding].map(to_vec);
        let padding = geometry.padding[..geometry.dims()].iter().map(|value| value.cast_signed().into()).collect();
        let (Geometry { kind, inverse, .. }, output_shape) = (geometry, geometry.output_shape.map(to_vec));
        Self { kind, kernel: geometry.kernel(), stride, padding, dilation, output_padding, inverse, output_shape }
    }
}

impl TryFrom<GeometrySchema> for Geometry {
    type Error = Error;

    fn try_from(
        GeometrySchema { kind, kernel, stride, padding, dilation, output_padding, inverse, output_shape }: GeometrySchema,
    ) -> Result<Self> {
        let has_default_stride_and_padding =
            stride.iter().all(|&value| value == 1) && padding.iter().all(|&value| value == 0);
        require!(
            has_default_stride_and_padding || kind != GeometryKind::Submanifold,
            "geometry",
            "a submanifold kernel with stride 1 and padding 0",
            "{stride:?} and {padding:?}"
        );
        let unsigned_padding = match output_shape {
            Some(_) => vec![0; kernel.len()],
            None => {
                require!(padding.iter().all(|&value| value >= 0), "padding", "no negative value", "{padding:?}");
                padding.iter().map(|&value| value as usize).collect()
            }
        };
        let construct = if kind == GeometryKind::Floor { Self::floor } else { Self::strided };
        let geometry = construct(&kernel, &stride, &unsigned_padding)?.with_dilation(&dilation)?;
        let geometry = Self { kind, inverse, ..geometry.with_output_padding(&output_padding)? };
        output_shape.map_or(Ok(geometry), |shape| geometry.with_output_grid(&shape, &padding))
    }
}
