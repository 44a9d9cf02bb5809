//! All inputs of one run, their validation, and their conversion to the values of the input nodes.

use super::{Frame, executor::view_constant};
use crate::{
    base::{DType, Device, Result, require},
    copy::{CowTensor, make_contiguous_aligned},
    graph::{InputInfo, Network, NodeKind, Program, VoxelField},
    launch::{Context, RowCount},
    map::{Grid, MAX_ROWS},
    ops::{Expression, Operand, Term, convert_dtype, evaluate_into},
    tensor::{TensorView, check::arg},
    voxelize::voxelize_with_row_count,
};

/// A [`Frame`] with whatever else its network reads. A `Frame` converts to `Inputs` that have nothing else.
#[derive(Clone, Copy, Debug)]
pub struct Inputs<'a> {
    /// The features or the points.
    pub frame: Frame<'a>,
    /// A tensor for each of [`Network::get_inputs`], in order: `[rows, channels]`, or `[batch, *shape, channels]` for a
    /// dense or per-sample input. With a frame of points, the inputs that the voxelizer supplies are omitted.
    pub tensors: &'a [TensorView<'a>],
    /// The spatial shape of a frame of voxels, if the network [allows any](Network::allow_any_shape). The default is
    /// the network's.
    pub shape: Option<&'a [usize]>,
}

impl<'a> From<Frame<'a>> for Inputs<'a> {
    fn from(frame: Frame<'a>) -> Self {
        Self { frame, tensors: &[], shape: None }
    }
}

/// The values from which a program starts.
pub(super) struct InputValues<'a> {
    pub features: CowTensor<'a>,
    pub coords: CowTensor<'a>,
    /// The index and the `[rows, channels]` value of each other input node.
    pub nodes: Vec<(usize, CowTensor<'a>)>,
}

/// The node index and the description of each input for which the caller passes a tensor.
pub(super) fn enumerate_passed_inputs(network: &Network, is_points: bool) -> impl Iterator<Item = (usize, &InputInfo)> {
    network.enumerate_inputs().filter(move |(_, info)| !(is_points && info.voxel_field.is_some()))
}

impl<'a> Inputs<'a> {
    pub(super) fn get_shape<'b>(&self, network: &'b Network) -> &'b [usize]
    where
        'a: 'b,
    {
        self.shape.unwrap_or(network.shape())
    }

    /// The row count of the point inputs, which must have been validated.
    pub(super) fn count_points(&self, network: &Network) -> usize {
        let mut passed = enumerate_passed_inputs(network, false).zip(self.tensors);
        match self.frame {
            Frame::Points(points) => points.shape()[0],
            Frame::Voxels { .. } => {
                passed.find(|((_, info), _)| info.kind == NodeKind::Point).map_or(0, |(_, tensor)| tensor.shape()[0])
            }
        }
    }

    pub(super) fn check(&self, network: &Network, device: Device) -> Result<()> {
        let (frame, shape, expected) = (self.frame, self.get_shape(network), network.shape());
        frame.check(network, device)?;
        network.check_frame_shape(shape)?;
        require!(shape == expected || !frame.is_points(), "shape", "{expected:?} for a frame of points", "{shape:?}");
        let batch_size = Grid::new(frame.batch_size(), shape)?.batch as usize;
        let row_counts = network.site_sets.iter().filter_map(|site_set| site_set.get_static_row_count(batch_size));
        let cell_count = row_counts.max().unwrap_or(0);
        require!(cell_count < MAX_ROWS, "batch", "dense nodes of fewer than {MAX_ROWS} cells", "{cell_count} cells");

        let passed = || enumerate_passed_inputs(network, frame.is_points()).map(|(_, info)| info);
        if passed().count() != self.tensors.len() {
            let (names, count): (Vec<_>, _) = (passed().map(|info| &info.name).collect(), self.tensors.len());
            require!(false, "inputs", "a tensor for each of {names:?}", "{count} tensors");
        }
        let mut point_count = frame.is_points().then(|| frame.rows().shape()[0]);
        for (InputInfo { name, kind, channels, dtype, shape, .. }, &tensor) in passed().zip(self.tensors) {
            let row_count = match kind {
                NodeKind::Site => frame.rows().shape()[0],
                NodeKind::Point => *point_count.get_or_insert(tensor.shape().first().copied().unwrap_or(0)),
                _ => batch_size,
            };
            require!(row_count < MAX_ROWS, "{name}", "fewer than {MAX_ROWS} rows", "{row_count}");
            arg(name, tensor).on(device)?.dtype(*dtype)?.shape(&[&[row_count], &shape[..], &[*channels]].concat())?;
        }
        Ok(())
    }
}

/// Returns `[batch, *shape, channels]` as packed `[rows, channels]`.
pub(super) fn flatten_rows<'a>(context: Context, tensor: TensorView<'a>) -> Result<CowTensor<'a>> {
    let channels = tensor.shape()[tensor.shape().len() - 1];
    let shape = [tensor.layout().len() / channels, channels];
    Ok(match make_contiguous_aligned(context, tensor)? {
        CowTensor::Borrowed(view) => CowTensor::Borrowed(view.reshape(&shape)?),
        CowTensor::Copied(tensor) => CowTensor::Copied(tensor.reshape(&shape)?),
    })
}

/// Returns the matrix `value` in `dtype`.
pub(super) fn convert_value<'a>(context: Context, value: CowTensor<'a>, dtype: DType) -> Result<CowTensor<'a>> {
    if value.view().dtype() == dtype {
        Ok(value)
    } else {
        convert_dtype(context, value.view(), dtype).map(CowTensor::Copied)
    }
}

impl Program {
    /// Validates the `shape` of a frame, and returns the spatial shape of each output.
    pub(super) fn infer_output_shapes(&self, shape: &[usize]) -> Result<Vec<Vec<usize>>> {
        self.network.check_frame_shape(shape)?;
        let (shapes, outputs) = (self.infer_level_shapes(1, shape)?, &self.network.graph.outputs);
        Ok(outputs.iter().map(|output| shapes[self.node_types[output.node.0].level].clone()).collect())
    }

    /// Returns the values of the input nodes, after voxelizing a frame of points. The arguments must have been
    /// validated.
    pub(super) fn prepare_inputs<'a>(
        &self,
        context: Context,
        frame: Frame<'a>,
        tensors: &[TensorView<'a>],
        row_count: RowCount,
    ) -> Result<InputValues<'a>> {
        let network = &self.network;
        let passed = enumerate_passed_inputs(network, frame.is_points()).zip(tensors);
        let nodes = passed.map(|((node, _), &tensor)| Ok((node, flatten_rows(context, tensor)?)));
        let mut nodes = nodes.collect::<Result<Vec<_>>>()?;
        let points = match frame {
            Frame::Points(points) => points,
            Frame::Voxels { features, coords, .. } => {
                let [features, coords] = [features, coords.erase()].map(CowTensor::Borrowed);
                return Ok(InputValues { features, coords, nodes });
            }
        };

        let voxelizer = network.voxelizer().expect("the frame has been validated");
        let (grid, options) = voxelizer.to_grid_and_options(network.get_voxel_layout())?;
        let voxels = voxelize_with_row_count(context, points, &grid, &options, row_count)?;
        let voxel_count = voxels.coords.shape()[0];
        for (node, info) in network.enumerate_inputs() {
            let value = match info.voxel_field {
                Some(VoxelField::PointCount) => CowTensor::Copied(voxels.counts.clone().reshape(&[voxel_count, 1])?),
                Some(VoxelField::PointVoxel) => {
                    CowTensor::Copied(voxels.point_voxels.clone().reshape(&[points.shape()[0], 1])?)
                }
                Some(VoxelField::Points) => CowTensor::Borrowed(points),
                None => continue,
            };
            nodes.push((node, convert_value(context, value, info.dtype)?));
        }
        let mut coords = voxels.coords;
        if let Some(columns) = &self.voxel_columns {
            let mut reordered = context.allocate_uninit(DType::I32, coords.shape())?;
            let operand = Operand { values: coords.erased(), channel_indices: Some(view_constant(columns).typed()?) };
            let expression = Expression { terms: vec![(Term::Operand(0), DType::I32)] };
            evaluate_into(context, &expression, &[operand], reordered.erased_mut()?)?;
            coords = reordered;
        }
        let features = voxels.features.reshape(&[voxel_count, network.channels()])?;
        Ok(InputValues { features: CowTensor::Copied(features), coords: CowTensor::Copied(coords), nodes })
    }
}
