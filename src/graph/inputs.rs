//! The inputs of a network: the frame's dtype and shape, the voxelizer, and further tensors.

use super::{
    InputInfo, Layer, Network, Node, NodeKind, NodeType, SiteSetSource, VoxelField, VoxelLayout, Voxelizer,
    shape_inference::check_node_dtype,
};
use crate::{
    base::{DType, Error, Result, require},
    ops::check_channel_count,
    voxelize::{self, Features},
};

impl Voxelizer {
    pub(crate) fn to_grid_and_options(&self, layout: VoxelLayout) -> Result<(voxelize::Grid, voxelize::Options)> {
        let (max_points, max_voxels) = (self.max_points, self.max_voxels);
        let features = if layout.is_padded { Features::ZeroPadded } else { Features::Mean };
        let options = voxelize::Options { max_points, max_voxels, features, batch_index: Some(0) };
        Ok((voxelize::Grid::new(&self.voxel_size, &self.range)?, options))
    }

    /// Returns the column count of points whose voxels have `channels` channels.
    fn count_point_columns(&self, layout: VoxelLayout, channels: usize) -> Result<usize> {
        let point_count = if layout.is_padded { self.max_points.unwrap_or(0) } else { 1 };
        let is_valid = channels.is_multiple_of(point_count);
        require!(is_valid, "max_points", "a divisor of the {channels} input channels", "{:?}", self.max_points);
        Ok(channels / point_count)
    }
}

impl Network {
    /// Makes node 0 have `dtype`, a float, in place of the network's dtype. It must precede the first layer.
    pub fn set_input_dtype(&mut self, dtype: DType) -> Result<()> {
        require!(DType::FLOATS.contains(&dtype), "dtype", "a float of 16 to 64 bits", "{dtype}");
        let count = self.graph.layers.len() + self.outputs.len();
        require!(count == 0, "network", "no layers and no outputs", "{count}");
        (self.node_types[0].dtype, self.graph.input_dtype) = (dtype, (dtype != self.dtype).then(|| dtype.to_string()));
        Ok(())
    }

    /// Lets each frame have its [own spatial shape](crate::net::Inputs::shape). Such a network has no dense nodes, no
    /// dense outputs of sparse nodes, and no [assigned coordinates](Self::assign_coordinates).
    pub fn allow_any_shape(&mut self) -> Result<()> {
        let was_allowed = std::mem::replace(&mut self.graph.any_shape, true);
        let result = (0..self.site_sets.len()).try_for_each(|level| self.check_any_shape(level));
        let result = result.and(self.outputs.iter().try_for_each(|output| self.check_any_shape_output(output)));
        result.inspect_err(|_| self.graph.any_shape = was_allowed)
    }

    /// Whether each frame may have its own spatial shape.
    pub fn accepts_any_shape(&self) -> bool {
        self.graph.any_shape
    }

    pub(crate) fn check_frame_shape(&self, shape: &[usize]) -> Result<()> {
        let expected = self.shape();
        require!(shape == expected || self.graph.any_shape, "shape", "the network's shape {expected:?}", "{shape:?}");
        require!(shape.len() == expected.len(), "shape", "as many axes as {expected:?}", "{shape:?}");
        Ok(())
    }

    /// Checks that `level` is valid for every shape that the network accepts.
    pub(super) fn check_any_shape(&self, level: usize) -> Result<()> {
        let site_set = &self.site_sets[level];
        let is_fixed = site_set.get_kind() == NodeKind::Dense || matches!(site_set.source, SiteSetSource::Assigned(..));
        require!(
            !(is_fixed && self.graph.any_shape),
            "network",
            "no dense nodes and no assigned coordinates, since it accepts any shape",
            "a node on a fixed grid of {:?}",
            site_set.shape
        );
        Ok(())
    }

    /// Makes the network also accept [points](crate::net::Frame::Points). The voxelizer's grid must not exceed the
    /// network's.
    pub fn set_voxelizer(&mut self, voxelizer: Voxelizer) -> Result<()> {
        self.set_voxelizer_with_layout(voxelizer, VoxelLayout::default())
    }

    /// As [`Network::set_voxelizer`], for a network with another axis order, or one that reads a voxel's points.
    pub fn set_voxelizer_with_layout(&mut self, voxelizer: Voxelizer, layout: VoxelLayout) -> Result<()> {
        let (mut voxel_shape, shape) = (voxelizer.to_grid_and_options(layout)?.0.shape(), self.shape());
        if layout.is_x_first {
            voxel_shape.reverse();
        }
        let is_within_grid = voxel_shape.len() == shape.len()
            && voxel_shape.iter().zip(shape).all(|(voxel_count, size)| voxel_count <= size);
        require!(is_within_grid, "voxelizer", "a grid within {shape:?}", "{voxel_shape:?}");
        let limits = [voxelizer.max_points, voxelizer.max_voxels];
        require!(!limits.contains(&Some(0)), "voxelizer", "limits of at least 1", "{voxelizer:?}");
        let columns = voxelizer.count_point_columns(layout, self.channels())?;
        require!(columns >= shape.len(), "voxelizer", "an input channel for each axis", "{columns} channels");
        for input in self.get_inputs() {
            let name = &input.name;
            let is_supplied = input.kind != NodeKind::Site || input.voxel_field.is_some();
            require!(is_supplied, "voxelizer", "a network whose site inputs it supplies", "the input {name:?}");
            let is_valid = input.voxel_field != Some(VoxelField::Points) || input.channels == columns;
            require!(is_valid, "{name}", "the {columns} columns of the points", "{} channels", input.channels);
        }
        (self.graph.voxelizer, self.graph.voxel_layout) = (Some(voxelizer), layout);
        Ok(())
    }

    /// How the network reads the result of its voxelizer.
    pub fn get_voxel_layout(&self) -> VoxelLayout {
        self.graph.voxel_layout
    }

    /// The column count of a frame of points.
    pub fn get_point_column_count(&self) -> usize {
        let count =
            self.voxelizer().map(|voxelizer| voxelizer.count_point_columns(self.get_voxel_layout(), self.channels()));
        count.and_then(Result::ok).unwrap_or(self.channels())
    }

    /// Adds an input, whose tensor is passed in [`Inputs::tensors`](crate::net::Inputs::tensors).
    pub fn add_input(&mut self, info: InputInfo) -> Result<Node> {
        self.add_layer(Layer::Input(info))
    }

    /// The inputs other than the frame, in the order in which they were added.
    pub fn get_inputs(&self) -> impl Iterator<Item = &InputInfo> {
        self.enumerate_inputs().map(|(_, info)| info)
    }

    /// The node index and the description of each input other than the frame.
    pub(crate) fn enumerate_inputs(&self) -> impl Iterator<Item = (usize, &InputInfo)> {
        self.input_nodes.iter().filter_map(|&node| match &self.graph.layers[node - 1] {
            Layer::Input(info) => Some((node, info)),
            _ => None,
        })
    }

    pub(super) fn infer_input_type(&mut self, info: &InputInfo) -> Result<NodeType> {
        let &InputInfo { ref name, kind, channels, dtype, ref shape, voxel_field } = info;
        let is_unique = self.get_inputs().all(|input| input.name != *name);
        require!(is_unique && !name.contains('\0'), "name", "a name that no other input has, without NUL", "{name:?}");
        require!(shape.is_empty() != (kind == NodeKind::Dense), "shape", "sizes for a dense input alone", "{shape:?}");
        let has_voxelizer = self.voxelizer().is_some();
        let expected = match voxel_field {
            Some(VoxelField::PointCount) => (NodeKind::Site, 1),
            Some(VoxelField::PointVoxel) => (NodeKind::Point, 1),
            Some(VoxelField::Points) if has_voxelizer => (NodeKind::Point, self.get_point_column_count()),
            Some(VoxelField::Points) => (NodeKind::Point, channels),
            None => {
                let is_supplied = kind != NodeKind::Site || !has_voxelizer;
                require!(is_supplied, "voxel_field", "a field for a site input of a network with a voxelizer", "none");
                (kind, channels)
            }
        };
        require!(
            (kind, channels) == expected,
            "{name}",
            "the kind and channels {expected:?}",
            "{:?}",
            (kind, channels)
        );
        let level = match kind {
            NodeKind::Site => 0,
            NodeKind::Point => self.intern_site_set(SiteSetSource::Points, &[]),
            NodeKind::Sample | NodeKind::Dense => self.intern_dense_level(shape)?,
            NodeKind::Constant => return Err(Error::argument("kind", "Site, Point, Sample or Dense", "Constant")),
        };
        Ok(NodeType { level, channels: check_channel_count("channels", channels)?, dtype: check_node_dtype(dtype)? })
    }
}
