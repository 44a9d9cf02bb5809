//! Site sets, which identify the rows of nodes, and the queries of a node's type.

use super::{Network, Node, NodeKind};
use crate::{
    base::{DType, Error, Result, require},
    map::{Geometry, Grid},
};

/// A set of rows, shared by all layers that derive it in the same way. Its index in `Network::site_sets` is its level.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct SiteSet {
    /// The spatial shape. It is empty for rows that are not on a grid.
    pub shape: Vec<usize>,
    pub source: SiteSetSource,
}

/// How a site set is derived. Each `usize` is the level of a preceding site set.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum SiteSetSource {
    Input,
    Convolved(usize, Geometry),
    Union(Vec<usize>),
    /// The node is the mask.
    Pruned(usize, Node),
    /// The rows of a level that is not itself assigned, at the coordinates that the node holds.
    Assigned(usize, Node),
    /// The rows of these levels, none of which is assigned, in order.
    Stacked(Vec<usize>),
    /// Every cell of the batch.
    Dense,
    /// The rows of the point inputs.
    Points,
    Constant,
}

impl SiteSetSource {
    /// The union of `levels`, independent of their order and of duplicates.
    pub fn from_union(mut levels: Vec<usize>) -> Self {
        levels.sort_unstable();
        levels.dedup();
        Self::Union(levels)
    }

    pub fn parent_levels(&self) -> &[usize] {
        match self {
            Self::Input | Self::Dense | Self::Points | Self::Constant => &[],
            Self::Convolved(level, _) | Self::Pruned(level, _) | Self::Assigned(level, _) => {
                std::slice::from_ref(level)
            }
            Self::Union(levels) | Self::Stacked(levels) => levels,
        }
    }

    /// Whether the rows are known only once the layer of the level's first node has run.
    pub fn is_built_by_layer(&self) -> bool {
        matches!(self, Self::Pruned(..) | Self::Assigned(..) | Self::Stacked(_))
    }
}

impl SiteSet {
    pub fn get_kind(&self) -> NodeKind {
        match self.source {
            SiteSetSource::Input
            | SiteSetSource::Convolved(..)
            | SiteSetSource::Union(_)
            | SiteSetSource::Pruned(..)
            | SiteSetSource::Assigned(..) => NodeKind::Site,
            SiteSetSource::Stacked(_) | SiteSetSource::Points => NodeKind::Point,
            SiteSetSource::Dense if self.shape.is_empty() => NodeKind::Sample,
            SiteSetSource::Dense => NodeKind::Dense,
            SiteSetSource::Constant => NodeKind::Constant,
        }
    }

    /// The number of rows, if it does not depend on the data of a frame.
    pub fn get_static_row_count(&self, batch_size: usize) -> Option<usize> {
        match self.source {
            SiteSetSource::Dense => Some(self.shape.iter().fold(batch_size, |count, &size| count.saturating_mul(size))),
            SiteSetSource::Constant => Some(1),
            _ => None,
        }
    }
}

impl Network {
    /// Returns the channel count of `node`.
    pub fn get_channel_count(&self, node: Node) -> Result<usize> {
        Ok(self.get_node_type(node)?.channels)
    }

    /// Returns the dtype of `node`.
    pub fn get_dtype(&self, node: Node) -> Result<DType> {
        Ok(self.get_node_type(node)?.dtype)
    }

    /// Returns the spatial shape of the grid of `node`. It is empty for rows without a grid.
    pub fn get_shape(&self, node: Node) -> Result<&[usize]> {
        Ok(&self.site_sets[self.get_node_type(node)?.level].shape)
    }

    /// Returns what the rows of `node` are.
    pub fn get_kind(&self, node: Node) -> Result<NodeKind> {
        Ok(self.site_sets[self.get_node_type(node)?.level].get_kind())
    }

    /// Returns the level that has the rows of `level` and is not assigned.
    pub(crate) fn get_row_level(&self, level: usize) -> usize {
        if let SiteSetSource::Assigned(parent_level, _) = self.site_sets[level].source { parent_level } else { level }
    }

    /// Returns the level of `source` on a grid of `shape`, which is appended if it is new.
    pub(super) fn intern_site_set(&mut self, source: SiteSetSource, shape: &[usize]) -> usize {
        let site_set = SiteSet { shape: shape.into(), source };
        self.site_sets.iter().position(|existing| *existing == site_set).unwrap_or_else(|| {
            self.site_sets.push(site_set);
            self.site_sets.len() - 1
        })
    }

    pub(super) fn infer_output_level(&mut self, parent_level: usize, geometry: &Geometry) -> Result<usize> {
        self.require_kind("input", parent_level, &[NodeKind::Site])?;
        let shape = geometry.output_shape(&self.site_sets[parent_level].shape)?;
        Grid::new(1, &shape)?;
        let source = SiteSetSource::Convolved(parent_level, *geometry);
        Ok(if geometry.is_submanifold() { parent_level } else { self.intern_site_set(source, &shape) })
    }

    /// Returns the input level and the geometry of the strided or transposed layer that produced `level`, ignoring
    /// pruning.
    pub(crate) fn find_producing_layer(&self, mut level: usize) -> Result<(usize, Geometry)> {
        loop {
            let actual = match self.site_sets[level].source {
                SiteSetSource::Convolved(parent_level, geometry) => return Ok((parent_level, geometry)),
                SiteSetSource::Pruned(parent_level, _) => {
                    level = parent_level;
                    continue;
                }
                SiteSetSource::Input => "the input's sites",
                SiteSetSource::Union(_) => "merged sites",
                _ => "other rows",
            };
            return Err(Error::argument("input", "sites that a strided or transposed layer produced", actual));
        }
    }

    pub(super) fn require_kind(&self, name: &str, level: usize, expected: &[NodeKind]) -> Result<()> {
        let kind = self.site_sets[level].get_kind();
        require!(expected.contains(&kind), "{name}", "a node of one of the kinds {expected:?}", "{kind:?}");
        Ok(())
    }
}
