//! A validated, indexed set of coordinates.

mod cpu;
mod gpu;

use std::fmt;

use super::{
    Geometry, Grid, MAX_EXTENT, MAX_ROWS, NeighborTable, Parts, index::CoordIndexLayout, parts::PartsReader,
    window::Window,
};
use crate::{
    base::{Device, Error, Result, require},
    copy::{CowTensor, concatenate_rows, make_contiguous_aligned},
    launch::{Context, LaunchContext, RowCount},
    tensor::{Tensor, TensorView, check::arg},
};

/// The occupied sites of a batch of grids, one for each row of features. Cloning is cheap.
///
/// Rows may be in any order, and several may share a site. A lookup then returns the lowest row index.
///
/// ```
/// use sparsevox::{Context, Geometry, Sites, TensorView};
/// let coords = TensorView::new(&[0, 5, 5, 0, 0, 1], &[2, 3])?;
/// let sites = Sites::new(Context::CPU, coords, 1, &[8, 8])?;
/// let halved = sites.convolved(Context::CPU, &Geometry::strided(&[2, 2], &[2, 2], &[0, 0])?)?;
/// assert_eq!(halved.coords().as_slice::<i32>()?, [0, 0, 0, 0, 2, 2]);
/// # Ok::<(), sparsevox::Error>(())
/// ```
#[derive(Clone)]
pub struct Sites {
    coords: Tensor,
    pub(crate) index: CoordIndexLayout,
    pub(crate) index_buffer: Tensor,
    has_duplicates: bool,
}

/// Returns an error that names the first row of `coords` outside `grid`, if there is one.
fn check_in_bounds(coords: &[i32], grid: &Grid, dims: usize) -> Result<()> {
    let bounds: Vec<u32> = [grid.batch].into_iter().chain(grid.shape).collect();
    for (row, site) in coords.chunks_exact(1 + dims).enumerate() {
        if let Some(column) = site.iter().zip(&bounds).position(|(&position, &bound)| position as u32 >= bound) {
            let description =
                if column == 0 { "a batch index".into() } else { format!("a position on axis {}", column - 1) };
            let expected = format!("{description} from 0 to below {}", bounds[column]);
            return Err(Error::argument("coords", expected, format!("{} in row {row}, {site:?}", site[column])));
        }
    }
    Ok(())
}

fn check_row_count(row_count: usize) -> Result<u32> {
    require!(row_count <= MAX_ROWS, "coords", "at most {MAX_ROWS} rows", "{row_count}");
    Ok(row_count as u32)
}

impl Sites {
    /// Validates, copies and indexes `[rows, 1 + axes]` coordinates, each a batch index and a position in `shape`. On
    /// the GPU it synchronizes to read the result of the validation.
    pub fn new(context: Context, coords: TensorView<i32>, batch: usize, shape: &[usize]) -> Result<Self> {
        let grid = Grid::new(batch, shape)?;
        arg("coords", coords).on(context.device())?.shape(&[None, Some(1 + shape.len())])?;
        Self::index_coords(context, CowTensor::Borrowed(coords.erase()), grid, RowCount::Host, false)
    }

    /// Indexes the int32 `coords`, which has the axes of `grid`. With [`RowCount::Device`] it may end with padding
    /// rows, and is not checked: rows that repeat a site then count as padding, unless `may_have_duplicates`.
    ///
    /// Borrowed coordinates are copied. Owned ones are kept, and must be contiguous on the CPU.
    pub(crate) fn index_coords(
        context: Context,
        coords: CowTensor,
        grid: Grid,
        row_count: RowCount,
        may_have_duplicates: bool,
    ) -> Result<Self> {
        let input_row_count = check_row_count(coords.view().shape()[0])?;
        let mut index = CoordIndexLayout::new(grid, context.device(), input_row_count as usize, 1);
        (index.row_count, index.is_sorted) = (input_row_count, 0);
        let sites = match context {
            Context::Cpu(threads) => cpu::build_input_index(threads, coords.into_owned(context)?, index),
            Context::Gpu(gpu) => {
                let coords = match coords {
                    CowTensor::Borrowed(view) => make_contiguous_aligned(context, view)?,
                    CowTensor::Copied(tensor) if tensor.erased().is_contiguous_aligned() => CowTensor::Copied(tensor),
                    CowTensor::Copied(tensor) => CowTensor::Copied(tensor.erased().copy_to(context)?),
                };
                gpu::build_input_index(&LaunchContext::new(gpu)?, coords, index, row_count)
            }
        }?;
        Ok(Self {
            has_duplicates: sites.has_duplicates || may_have_duplicates && row_count.capacity().is_some(),
            ..sites
        })
    }

    /// Returns the output sites of a layer: `self` for a submanifold layer, and otherwise the sites that its
    /// [`Geometry`] describes, in coordinate order. On the GPU it synchronizes to read their count.
    pub fn convolved(&self, context: Context, geometry: &Geometry) -> Result<Self> {
        self.build_convolved(context, geometry, RowCount::Host)
    }

    pub(crate) fn build_convolved(&self, context: Context, geometry: &Geometry, row_count: RowCount) -> Result<Self> {
        let grid = Grid::new(self.batch(), &geometry.output_shape(&self.shape())?)?;
        self.require_on("sites", context)?;
        if geometry.is_submanifold() {
            return Ok(self.clone());
        }
        Self::build_output_sites(context, &self.coords, &geometry.get_output_window(), grid, row_count)
    }

    /// Returns the distinct sites of all `sets`, in coordinate order. The sets must have the same batch size and shape.
    pub fn union(context: Context, sets: &[&Self]) -> Result<Self> {
        Self::build_union(context, sets, RowCount::Host)
    }

    pub(crate) fn build_union(context: Context, sets: &[&Self], row_count: RowCount) -> Result<Self> {
        let all_coords = Self::concatenate_coords(context, sets)?;
        Self::build_output_sites(context, &all_coords, &Window::identity(sets[0].dims()), sets[0].index.grid, row_count)
    }

    /// Concatenates the coordinates of `sets`, which must be nonempty and share one grid.
    fn concatenate_coords(context: Context, sets: &[&Self]) -> Result<Tensor> {
        let first = sets.first().ok_or_else(|| Error::argument("sets", "at least one", "none"))?;
        sets.iter().try_for_each(|set| set.require_on("sets", context).and(set.require_same_grid("sets", first)))?;
        check_row_count(sets.iter().map(|set| set.len()).sum())?;
        concatenate_rows(context, &Vec::from_iter(sets.iter().map(|set| set.coords.erased())))
    }

    fn build_output_sites(
        context: Context,
        coords: &Tensor,
        window: &Window,
        grid: Grid,
        row_count: RowCount,
    ) -> Result<Self> {
        match context {
            Context::Cpu(threads) => {
                let index = CoordIndexLayout::new(grid, Device::Cpu, coords.shape()[0], window.max_fan_out());
                cpu::build_output_sites(threads, coords.as_slice()?, window, index)
            }
            Context::Gpu(gpu) => gpu::build_output_sites(&LaunchContext::new(gpu)?, coords, window, grid, row_count),
        }
    }

    /// Returns, for each row of `other`, the lowest row index of `self` at the same site, or -1. The result is an int32
    /// index for [`gather`](crate::ops::gather) and [`scatter`](crate::ops::scatter).
    pub fn rows_of(&self, context: Context, other: &Self) -> Result<Tensor> {
        self.require_on("sites", context)?;
        other.require_on("other", context).and(other.require_same_grid("other", self))?;
        let table = NeighborTable::from_sites(context, self, other, &Window::identity(self.dims()), None, None)?;
        table.entries.reshape(&[other.len()])
    }

    /// The int32 coordinates, `[rows, 1 + axes]`.
    pub fn coords(&self) -> &Tensor {
        &self.coords
    }

    /// The number of rows.
    pub fn len(&self) -> usize {
        self.index.row_count as usize
    }

    /// Whether there are no rows.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The batch size.
    pub fn batch(&self) -> usize {
        self.index.grid.batch as usize
    }

    /// The size of a grid on each axis.
    pub fn shape(&self) -> Vec<usize> {
        self.index.grid.shape[..self.dims()].iter().map(|&size| size as usize).collect()
    }

    /// The number of spatial axes.
    pub fn dims(&self) -> usize {
        self.coords.shape()[1] - 1
    }

    /// The device that stores the coordinates.
    pub fn device(&self) -> Device {
        self.coords.device()
    }

    /// Whether any two rows share a site.
    pub fn has_duplicates(&self) -> bool {
        self.has_duplicates
    }

    /// Returns an error that names the first two rows that share a site, if there are duplicates.
    pub fn require_distinct(&self, context: Context) -> Result<()> {
        if !self.has_duplicates {
            return Ok(());
        }
        let first_rows = self.rows_of(context, self)?.erased().to_host(context)?;
        let coords = self.coords.erased().to_host(context)?;
        let mut rows = (0..).zip(first_rows.as_slice::<i32>()?).zip(coords.as_slice::<i32>()?.chunks(1 + self.dims()));
        rows.try_for_each(|((row, &first_row), site)| {
            require!(
                first_row == row,
                "coords",
                "a different site in each row",
                "{site:?} in rows {first_row} and {row}"
            );
            Ok(())
        })
    }

    /// Decomposes the sites into a header and tensors.
    pub fn to_parts(&self) -> Parts {
        let mut parts =
            Parts { header: Vec::with_capacity(16), tensors: vec![self.coords.clone(), self.index_buffer.clone()] };
        parts.push_integers([self.has_duplicates.into(), self.batch()]);
        parts.push_list(&self.index.grid.shape[..self.dims()]);
        self.index.write_parts(&mut parts.header);
        parts
    }

    /// Reconstructs sites from the result of [`Sites::to_parts`].
    ///
    /// # Safety
    /// `parts` must meet the [precondition](Parts#safety) of [`Parts`].
    pub unsafe fn from_parts(parts: Parts) -> Result<Self> {
        let mut reader = PartsReader::new(parts);
        let (has_duplicates, batch, shape) =
            (reader.read_flag()?, reader.read_integer(0..=MAX_EXTENT)?, reader.read_list()?);
        let index = CoordIndexLayout::read_parts(Grid::new(batch, &shape)?, &mut reader)?;
        let coords = reader.read_aligned_tensor(&[index.row_count as usize, 1 + shape.len()])?;
        Ok(Self { coords, index, index_buffer: reader.read_aligned_tensor(&[index.len(), 2])?, has_duplicates })
    }

    pub(crate) fn require_on(&self, name: &str, context: Context) -> Result<()> {
        arg(name, self.coords.erased()).on(context.device()).map(drop)
    }

    fn require_same_grid(&self, name: &str, other: &Self) -> Result<()> {
        let is_same_grid = self.index.grid == other.index.grid && self.dims() == other.dims();
        require!(is_same_grid, "{name}", "the batch and shape of {other:?}", "{self:?}");
        Ok(())
    }

    /// Whether `self` and `other` share their buffers.
    pub(super) fn is_clone_of(&self, other: &Self) -> bool {
        self.index_buffer.as_ptr() == other.index_buffer.as_ptr() && self.len() == other.len()
    }
}

impl fmt::Debug for Sites {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} sites in {} grids of {:?} on {}", self.len(), self.batch(), self.shape(), self.device())
    }
}
