//! The input and output types of an engine.

use crate::{
    base::{DType, Device, Result, require},
    graph::{Form, Network, OutputInfo},
    map::MAX_ROWS,
    tensor::{
        Tensor, TensorView, TensorViewMut,
        check::{arg, optional},
    },
};

/// One input, on the engine's device.
#[derive(Clone, Copy, Debug)]
pub enum Frame<'a> {
    /// Features at sites.
    Voxels {
        /// `[rows, channels]` of any float dtype.
        features: TensorView<'a>,
        /// `[rows, 1 + axes]`: a batch index and a position.
        coords: TensorView<'a, i32>,
        /// The number of grids.
        batch: usize,
    },
    /// One point cloud for the network's [`Voxelizer`](crate::net::Voxelizer): float32 or float64 `[points, channels]`,
    /// x first.
    Points(TensorView<'a>),
}

impl<'a> Frame<'a> {
    /// The features or the points.
    pub(super) fn rows(&self) -> TensorView<'a> {
        let (Self::Voxels { features: rows, .. } | Self::Points(rows)) = *self;
        rows
    }

    pub(super) fn is_points(&self) -> bool {
        matches!(self, Self::Points(_))
    }

    pub(super) fn batch_size(&self) -> usize {
        if let Self::Voxels { batch, .. } = *self { batch } else { 1 }
    }

    pub(super) fn check_batch_size(&self, network: &Network) -> Result<()> {
        let (actual, expected) = (self.batch_size(), network.fixed_batch_size().unwrap_or(self.batch_size()));
        require!(
            actual == expected,
            "batch_size",
            "{expected}, which the model's constants or output shapes depend on",
            "{actual}"
        );
        Ok(())
    }

    pub(super) fn check(&self, network: &Network, device: Device) -> Result<()> {
        let (name, dtypes) = match self {
            Self::Voxels { .. } => ("features", DType::FLOATS),
            Self::Points(_) => ("points", &[DType::F32, DType::F64][..]),
        };
        let is_accepted = name == "features" || network.voxelizer().is_some();
        require!(is_accepted, "frame", "voxels, since the network has no voxelizer", "points");
        let channels = if name == "features" { network.channels() } else { network.get_point_column_count() };
        arg(name, self.rows()).on(device)?.dtype_in(dtypes)?.shape(&[None, Some(channels)])?;
        let row_count = self.rows().shape()[0];
        require!(row_count < MAX_ROWS, "{name}", "fewer than {MAX_ROWS} rows", "{row_count}");
        if let Self::Voxels { coords, .. } = *self {
            arg("coords", coords).on(device)?.shape(&[row_count, 1 + network.shape().len()])?;
        }
        Ok(())
    }
}

/// One output of a frame. The caller owns it, and subsequent frames do not modify it.
#[derive(Clone, Debug)]
pub struct Output {
    /// Contiguous, with the output's [dtype](OutputInfo::dtype) and [shape](OutputInfo::features_shape).
    pub features: Tensor,
    /// int32 `[rows, 1 + axes]`, if the output is sparse. Rows at the input's sites are in input order, pruning
    /// preserves the order, and all other rows are sorted by coordinate.
    pub coords: Option<Tensor>,
}

impl Output {
    /// Allocates `item_count` grids if the output is dense, and otherwise that many rows.
    pub(super) fn allocate(
        info: &OutputInfo,
        item_count: usize,
        allocate_tensor: impl Fn(DType, &[usize]) -> Result<Tensor>,
    ) -> Result<Self> {
        let coords =
            (info.form == Form::Sparse).then(|| allocate_tensor(DType::I32, &[item_count, 1 + info.shape.len()]));
        Ok(Self {
            features: allocate_tensor(info.dtype, &info.features_shape(item_count, item_count))?,
            coords: coords.transpose()?,
        })
    }

    /// Removes the rows from `row_count` on, unless the output is dense.
    pub(super) fn truncate(self, info: &OutputInfo, row_count: usize) -> Result<Self> {
        if info.form.is_dense() {
            return Ok(self);
        }
        let coords = self.coords.map(|coords| coords.slice(0, 0..row_count)).transpose()?;
        Ok(Self { features: self.features.slice(0, 0..row_count)?, coords })
    }

    /// Returns the tensors as the target of another frame. Fails if their storage is shared.
    pub fn target(&mut self) -> Result<Target<'_>> {
        Ok(Target {
            features: self.features.erased_mut()?,
            coords: self.coords.as_mut().map(Tensor::view_mut).transpose()?,
        })
    }
}

/// A caller's buffers for one output: contiguous, and on a GPU aligned to 16 bytes.
#[derive(Debug)]
pub struct Target<'a> {
    /// Shaped as the output's [`Form`] says. The first axis, of rows or of grids, may be longer than a frame needs.
    /// For a dense output with views it may have any shape, and the result fills its first elements.
    pub features: TensorViewMut<'a>,
    /// The optional coordinates of a sparse output, with as many rows as `features`. Unused rows are set to -1.
    pub coords: Option<TensorViewMut<'a, i32>>,
}

impl Target<'_> {
    pub(super) fn check(&self, info: &OutputInfo, device: Device) -> Result<()> {
        let (name, features, coords) =
            (&info.name, self.features.view(), self.coords.as_ref().map(TensorViewMut::view));
        let row_count = features.shape().first().copied().unwrap_or(0);
        let shape = if info.views.is_empty() || !info.form.is_dense() {
            info.features_shape(row_count, row_count)
        } else {
            features.shape().into()
        };
        arg(name, features).on(device)?.dtype(info.dtype)?.shape(&shape)?.contiguous()?;
        require!(
            coords.is_none() || info.form == Form::Sparse,
            "{name}",
            "no coordinates for a dense output, or for features alone",
            "{coords:?}"
        );
        optional("coords", coords).on(device)?.shape(&[row_count, 1 + info.shape.len()])?.contiguous()?;
        for view in coords.map(TensorView::erase).into_iter().chain([features]) {
            require!(
                view.layout().is_empty() || view.is_contiguous_aligned(),
                "{name}",
                "buffers aligned to 16 bytes",
                "{:p}",
                view.as_ptr()
            );
        }
        Ok(())
    }
}

/// The first element of the `status` tensor of [`Engine::enqueue`](super::Engine::enqueue).
// The values equal those of `FrameStatus` in `cuda/engine/frame_state.cuh`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    /// The outputs are valid.
    Done = 0,
    /// The frame exceeds the plan's capacities, or has duplicate sites while the reserved frame had none. The outputs
    /// are invalid.
    Outgrown = 1,
    /// A coordinate is outside the grid, or a row index or `row_count` is out of range. The outputs are invalid.
    Invalid = 2,
}
