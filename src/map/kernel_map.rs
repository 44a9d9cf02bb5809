//! The connections of one layer.

use super::{
    Geometry, MAX_ROWS, NeighborTable, Parts, Sites, parts::PartsReader, table::UsageHint, window::KernelShape,
};
use crate::{
    base::{Device, Result, require},
    launch::Context,
    tensor::check::arg,
};

/// The size of a row of 64 16-bit channels.
pub(super) const DEFAULT_ROW_BYTES: usize = 128;

/// For each output row and tap, the input row that it reads. Build it once for a set of sites and a geometry, and
/// use it for every layer that has them. Cloning is cheap.
///
/// If input rows share a site, the center tap of a submanifold map reads the output's own row, and every other tap
/// reads the lowest row index.
#[derive(Clone, Debug)]
pub struct KernelMap {
    pub(crate) table: NeighborTable,
    pub(super) kernel_shape: KernelShape,
    pub(super) input_row_count: usize,
    pub(super) row_bytes: usize,
    pub(super) symmetry: Symmetry,
}

/// What is known about a map's reverse.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Symmetry {
    /// Several outputs may read one input through the same tap.
    Unknown,
    /// No two outputs read one input through the same tap.
    Injective,
    /// The reverse is the same table with its taps in the opposite order.
    Symmetric,
}

impl KernelMap {
    /// The map from `input` to `output`, which is usually [`input.convolved(..)`](Sites::convolved) but may be any
    /// sites on that grid. For an [inverse](Geometry::inverse), `output` is the paired layer's input.
    pub fn new(context: Context, input: &Sites, output: &Sites, geometry: &Geometry) -> Result<Self> {
        Self::tuned(context, input, output, geometry, DEFAULT_ROW_BYTES)
    }

    /// Like [`KernelMap::new`], for layers whose larger row, of the input and the output, has about `row_bytes` bytes.
    /// On the GPU, that determines whether sorting the rows by their active taps is profitable. Any layer can use the
    /// map, and its output does not depend on `row_bytes`.
    pub fn tuned(
        context: Context,
        input: &Sites,
        output: &Sites,
        geometry: &Geometry,
        row_bytes: usize,
    ) -> Result<Self> {
        Self::for_layers(context, [input, output], geometry, row_bytes, 1)
    }

    /// Like [`KernelMap::tuned`], for at least `layer_count` layers.
    pub(crate) fn for_layers(
        context: Context,
        [input, output]: [&Sites; 2],
        geometry: &Geometry,
        row_bytes: usize,
        layer_count: usize,
    ) -> Result<Self> {
        let usual_count =
            if geometry.is_submanifold() { 4 } else { 1 + usize::from(geometry.get_input_window().is_transposed) };
        let usage_hint =
            UsageHint { row_bytes: row_bytes.min(MAX_ROWS), expected_layer_count: layer_count.max(usual_count) };
        Self::build(context, input, output, geometry, Some(usage_hint))
    }

    pub(super) fn build(
        context: Context,
        input: &Sites,
        output: &Sites,
        geometry: &Geometry,
        usage_hint: Option<UsageHint>,
    ) -> Result<Self> {
        input.require_on("input", context).and(output.require_on("output", context))?;
        let (name, forward_input, forward_output, forward_geometry) = match geometry.is_inverse() {
            false => ("output", input, output, *geometry),
            true => ("input", output, input, geometry.inverse()),
        };
        let (batch, shape) = (forward_input.batch(), forward_geometry.output_shape(&forward_input.shape())?);
        require!(
            forward_output.batch() == batch && forward_output.shape() == shape,
            "{name}",
            "{batch} grids of {shape:?} for {geometry}",
            "{forward_output:?}"
        );

        let window = geometry.get_input_window();
        let center_tap =
            (geometry.is_submanifold() && input.is_clone_of(output)).then(|| window.kernel_shape.center_tap());
        let symmetry = match output.has_duplicates() {
            true => Symmetry::Unknown,
            false if center_tap.is_some() && window.kernel_shape.iter_sizes().all(|size| size % 2 == 1) => {
                Symmetry::Symmetric
            }
            false => Symmetry::Injective,
        };
        let table = NeighborTable::from_sites(context, input, output, &window, center_tap, usage_hint)?;
        Ok(Self {
            table,
            kernel_shape: window.kernel_shape,
            input_row_count: input.len(),
            row_bytes: usage_hint.map_or(DEFAULT_ROW_BYTES, |usage_hint| usage_hint.row_bytes),
            symmetry,
        })
    }

    /// The number of taps.
    pub fn taps(&self) -> usize {
        self.table.tap_count()
    }

    /// The row count of a layer's input features.
    pub fn input_rows(&self) -> usize {
        self.input_row_count
    }

    /// The row count of a layer's output features.
    pub fn output_rows(&self) -> usize {
        self.table.row_count()
    }

    /// The device that stores the map.
    pub fn device(&self) -> Device {
        self.table.entries.device()
    }

    /// Decomposes the map into a header and tensors.
    pub fn to_parts(&self) -> Parts {
        let mut parts = Parts::default();
        parts.push_list(&self.kernel_shape.sizes[..self.kernel_shape.dims]);
        parts.push_integers([self.input_row_count, self.row_bytes, self.symmetry as usize]);
        self.table.write_parts(&mut parts);
        parts
    }

    /// Reconstructs a map from the result of [`KernelMap::to_parts`].
    ///
    /// # Safety
    /// `parts` must meet the [precondition](Parts#safety) of [`Parts`].
    pub unsafe fn from_parts(parts: Parts) -> Result<Self> {
        let mut reader = PartsReader::new(parts);
        let (kernel_shape, input_row_count, row_bytes) =
            (reader.read_kernel_shape()?, reader.read_integer(0..=MAX_ROWS)?, reader.read_integer(0..=MAX_ROWS)?);
        let symmetry = [Symmetry::Unknown, Symmetry::Injective, Symmetry::Symmetric][reader.read_integer(0..=2)?];
        let table = NeighborTable::read_parts(kernel_shape.tap_count(), &mut reader)?;
        let (row_count, is_consistent) =
            (table.row_count(), symmetry != Symmetry::Symmetric || table.row_count() == input_row_count);
        require!(is_consistent, "parts", "{input_row_count} rows in a symmetric map", "{row_count}");
        Ok(Self { table, kernel_shape, input_row_count, row_bytes, symmetry })
    }

    pub(crate) fn require_on(&self, context: Context) -> Result<()> {
        arg("map", self.table.entries.erased()).on(context.device()).map(drop)
    }

    /// Whether `kernel`, a weight's shape without its channel axes, is the kernel's shape or all taps as one axis. A
    /// map built from pair lists checks only the number of taps.
    pub(crate) fn matches_kernel_shape(&self, kernel: &[usize]) -> bool {
        let is_from_pairs = self.kernel_shape.iter_sizes().eq([self.taps(), 1]);
        kernel.iter().product::<usize>() == self.taps()
            && (kernel.len() <= 1 || is_from_pairs || self.kernel_shape.iter_sizes().eq(kernel.iter().copied()))
    }

    /// Whether the reverse is the same table with its taps in the opposite order.
    #[doc(hidden)]
    pub fn is_symmetric(&self) -> bool {
        self.symmetry == Symmetry::Symmetric
    }

    /// The kernel's size on each axis.
    pub(crate) fn get_kernel_sizes(&self) -> Vec<usize> {
        self.kernel_shape.iter_sizes().collect()
    }
}
