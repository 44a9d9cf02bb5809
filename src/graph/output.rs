//! A network's outputs, with their shape, element order and dtype.

use super::{Form, GraphOutput, Layer, MAX_LAYERS, Network, Node, NodeKind, NodeType, View};
use crate::{
    base::{DType, Error, Result, require},
    ops::get_dense_shape,
    tensor::Layout,
};

/// The frame-independent metadata of an output.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct OutputInfo {
    /// The output's name.
    pub name: String,
    /// The layout before `views` are applied.
    pub form: Form,
    /// The channel count of the features.
    pub channels: usize,
    /// What the rows of its node are.
    pub kind: NodeKind,
    /// The spatial shape of the grid, for a frame of the network's shape. It is empty for rows without a grid.
    pub shape: Vec<usize>,
    /// The reshapes and permutations that are applied to a dense output, in order. Features may have one reshape of
    /// their channels.
    pub views: Vec<View>,
    /// The dtype of [`Output::features`](crate::net::Output::features).
    pub dtype: DType,
    /// Whether it is the result of [`Network::decode_boxes`].
    pub has_boxes: bool,
    /// The level of its node.
    pub(crate) level: usize,
    /// Its index among the network's outputs.
    pub(crate) index: usize,
}

fn count_elements(shape: impl IntoIterator<Item = usize>) -> usize {
    shape.into_iter().fold(1, usize::saturating_mul)
}

impl Network {
    /// Appends `node` to the outputs. Dense and per-sample nodes need a dense `form`, and point nodes need
    /// [`Form::Features`] or [`Form::Vector`].
    pub fn output(&mut self, name: &str, node: Node, form: Form) -> Result<()> {
        self.add_output_with_views(name, node, form, &[])
    }

    /// As [`Network::output`], with [`views`](OutputInfo::views).
    pub fn add_output_with_views(&mut self, name: &str, node: Node, form: Form, views: &[View]) -> Result<()> {
        use NodeKind::{Dense, Point, Sample, Site};
        let NodeType { level, channels, dtype } = self.get_node_type(node)?;
        let is_unique = self.graph.outputs.iter().all(|output| output.name != name);
        let output_count = self.graph.outputs.len();
        require!(is_unique && !name.contains('\0'), "name", "a name that no other output has, without NUL", "{name:?}");
        require!(output_count < MAX_LAYERS, "network", "at most {MAX_LAYERS} outputs", "{}", output_count + 1);
        let kinds: &[_] = match form {
            Form::Sparse => &[Site],
            Form::Features | Form::Vector => &[Site, Point],
            Form::ChannelsFirst | Form::ChannelsLast => &[Site, Dense, Sample],
        };
        self.require_kind("node", level, kinds)?;
        let layer = node.0.checked_sub(1).map(|index| &self.graph.layers[index]);
        let info = OutputInfo {
            name: name.into(),
            form,
            channels,
            kind: self.site_sets[level].get_kind(),
            shape: self.site_sets[level].shape.clone(),
            views: views.into(),
            dtype,
            has_boxes: matches!(layer, Some(Layer::DecodeBoxes { .. }))
                && form == Form::ChannelsLast
                && views.is_empty(),
            level,
            index: output_count,
        };
        info.validate(self.graph.batch_size).and(self.check_any_shape_output(&info))?;
        self.outputs.push(info);
        self.graph.outputs.push(GraphOutput { name: name.into(), node, form, views: views.into() });
        Ok(())
    }

    /// The metadata of the outputs, in order.
    pub fn outputs(&self) -> Vec<OutputInfo> {
        self.outputs.clone()
    }

    /// Keeps only the outputs with these `names`, in that order. An engine does not run the layers that only the others
    /// need.
    pub fn select_outputs(&mut self, names: &[impl AsRef<str>]) -> Result<()> {
        let available: Vec<_> = self.outputs.iter().map(|output| &*output.name).collect();
        let mut indices = Vec::new();
        for name in names.iter().map(AsRef::as_ref) {
            let index = available.iter().position(|&other| other == name).filter(|index| !indices.contains(index));
            let expected = || format!("distinct names among {available:?}");
            indices.push(index.ok_or_else(|| Error::argument("outputs", expected(), format!("{name:?}")))?);
        }
        require!(!indices.is_empty(), "outputs", "at least one name", "none");
        self.graph.outputs = indices.iter().map(|&index| self.graph.outputs[index].clone()).collect();
        let reindex = |(index, &source): (usize, &usize)| OutputInfo { index, ..self.outputs[source].clone() };
        self.outputs = indices.iter().enumerate().map(reindex).collect();
        Ok(())
    }

    pub(crate) fn require_outputs(&self) -> Result<()> {
        require!(!self.graph.outputs.is_empty(), "network", "at least one output", "none");
        Ok(())
    }

    /// Checks that `output` is valid for every shape that the network accepts.
    pub(super) fn check_any_shape_output(&self, output: &OutputInfo) -> Result<()> {
        let is_valid = !(self.graph.any_shape && output.form.is_dense() && output.kind == NodeKind::Site);
        require!(is_valid, "network", "no dense outputs, since it accepts any shape", "the output {:?}", output.name);
        Ok(())
    }
}

impl View {
    /// The shape of the result, for an operand of `shape`.
    pub(crate) fn infer_shape(&self, shape: &[usize]) -> Vec<usize> {
        match self {
            Self::Permute(axes) => axes.iter().filter_map(|&axis| shape.get(axis).copied()).collect(),
            Self::Reshape(sizes) => {
                let explicit_count = count_elements(sizes.iter().filter_map(|&size| usize::try_from(size).ok()));
                let inferred_size = count_elements(shape.iter().copied()) / explicit_count.max(1);
                sizes.iter().map(|&size| usize::try_from(size).unwrap_or(inferred_size)).collect()
            }
        }
    }
}

impl OutputInfo {
    /// Returns the shape of [`Output::features`](crate::net::Output::features): for `batch_size` grids if the output is
    /// dense, and otherwise with `row_count` rows.
    pub fn features_shape(&self, batch_size: usize, row_count: usize) -> Vec<usize> {
        self.views.iter().fold(self.get_base_shape(batch_size, row_count), |shape, view| view.infer_shape(&shape))
    }

    /// The number of elements in one grid if the output is dense, and otherwise in one row.
    pub fn get_item_length(&self) -> usize {
        count_elements(self.get_base_shape(1, 1))
    }

    pub(crate) fn get_base_shape(&self, batch_size: usize, row_count: usize) -> Vec<usize> {
        match self.form {
            Form::Sparse | Form::Features => vec![row_count, self.channels],
            Form::Vector => vec![row_count],
            Form::ChannelsFirst => get_dense_shape(batch_size, &self.shape, self.channels, true),
            Form::ChannelsLast => get_dense_shape(batch_size, &self.shape, self.channels, false),
        }
    }

    /// The number of rows, or of grids, that a target can hold.
    pub(crate) fn get_capacity(&self, target: &Layout) -> usize {
        target.len() / self.get_item_length()
    }

    /// The number of rows, or of grids, that a frame fills.
    pub(crate) fn get_item_count(&self, batch_size: usize, site_count: usize) -> usize {
        if self.form.is_dense() { batch_size } else { site_count }
    }

    /// The same node as a sparse or dense output without views.
    pub(crate) fn to_unconverted(&self) -> Self {
        let form = if self.form.is_dense() || self.kind != NodeKind::Site { self.form } else { Form::Sparse };
        let form = if form == Form::Vector { Form::Features } else { form };
        Self { form, views: Vec::new(), ..self.clone() }
    }

    /// Checks that the form and the views are valid for `batch_size`, or for every batch size if it is `None`.
    pub(crate) fn validate(&self, batch_size: Option<usize>) -> Result<()> {
        let Self { form, channels, views, .. } = self;
        require!(*form != Form::Vector || *channels == 1, "form", "1 channel for a vector", "{channels}");
        if let (Form::Features, [View::Reshape(sizes)]) = (form, &views[..]) {
            let is_valid = sizes.first() == Some(&-1) && sizes[1..].iter().all(|&size| size > 0);
            require!(is_valid, "views", "a reshape whose first size is -1, for the rows", "{sizes:?}");
            return Layout::contiguous(&[1, *channels])?
                .reshape(&[&[1], &self.features_shape(1, 1)[1..]].concat())
                .map(drop);
        }
        require!(views.is_empty() || form.is_dense(), "views", "none for the form {form:?}", "{views:?}");
        let mut shape = self.get_base_shape(batch_size.unwrap_or(1), 0);
        for view in views {
            let (layout, next_shape) = (Layout::contiguous(&shape)?, view.infer_shape(&shape));
            match view {
                View::Permute(axes) => layout.permute(axes)?,
                View::Reshape(sizes) => {
                    let expected = usize::from(batch_size.is_none());
                    let is_valid = sizes.iter().all(|&size| size >= -1)
                        && (expected..=1).contains(&sizes.iter().filter(|&&size| size == -1).count());
                    require!(is_valid, "views", "one size of -1, for the axis that scales with the batch", "{sizes:?}");
                    layout.reshape(&next_shape)?
                }
            };
            shape = next_shape;
        }
        Ok(())
    }
}
