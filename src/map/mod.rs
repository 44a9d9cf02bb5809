//! Geometry, coordinate sets, kernel maps and indice pairs.

mod backward;
mod bounds;
mod geometry;
mod index;
mod kernel_map;
mod lattice;
mod pairs;
mod parts;
mod sites;
mod table;
mod window;

pub use backward::BackwardMap;
pub use bounds::compute_bounds;
pub use geometry::{Geometry, MAX_DIMS, MAX_EXTENT, MAX_SPAN, MAX_TAPS};
pub(crate) use index::{CoordIndexLayout, Grid};
pub use index::{MAX_CELLS, MAX_ROWS};
pub use kernel_map::KernelMap;
pub use lattice::{Connection, KernelOffsets, Lattice};
pub(crate) use pairs::PairLists;
pub use pairs::indice_pairs;
pub use parts::Parts;
pub use sites::Sites;
pub(crate) use table::NeighborTable;
