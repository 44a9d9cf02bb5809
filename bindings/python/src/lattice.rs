//! The arithmetic of [`Lattice`], on tuples that Python can hash.

use pyo3::prelude::*;
use sparsevox::{Connection, Error, KernelOffsets, Lattice, Result};

use crate::error::to_exception;

/// The origin, the shape and the spacing.
type LatticeTuple = (Vec<i64>, Vec<usize>, Vec<usize>);
/// For each axis, the number of taps, the offset of the first, and the distance between them.
type KernelTuples = Vec<(usize, i64, usize)>;
/// The fine lattice, the coarse lattice, and the geometry as JSON.
type ConnectionTuple = (LatticeTuple, LatticeTuple, String);

fn parse_lattice((origin, shape, spacing): LatticeTuple) -> Result<Lattice> {
    Lattice::new(&origin, &shape, &spacing)
}

fn export_lattice(lattice: &Lattice) -> LatticeTuple {
    (lattice.origin(), lattice.shape(), lattice.spacing())
}

fn plan_layer(
    lattice: LatticeTuple,
    kernel: KernelTuples,
    plan: impl FnOnce(&Lattice, &[KernelOffsets]) -> Result<Connection>,
) -> PyResult<ConnectionTuple> {
    let kernel = Vec::from_iter(kernel.into_iter().map(|(size, first, step)| KernelOffsets { size, first, step }));
    let export = |Connection { fine, coarse, geometry }| {
        let json = serde_json::to_string(&geometry).expect("a geometry has only lists, strings and flags");
        (export_lattice(&fine), export_lattice(&coarse), json)
    };
    parse_lattice(lattice).and_then(|lattice| plan(&lattice, &kernel)).map(export).map_err(to_exception)
}

/// [`Lattice::enclose`].
#[pyfunction]
fn enclose_cells(min: Vec<i32>, max: Vec<i32>, spacing: Vec<usize>, alignment: usize) -> PyResult<LatticeTuple> {
    Lattice::enclose(&min, &max, &spacing, alignment).map(|lattice| export_lattice(&lattice)).map_err(to_exception)
}

/// [`Lattice::union`].
#[pyfunction]
fn unite_lattices(first: LatticeTuple, second: LatticeTuple) -> PyResult<LatticeTuple> {
    let union = parse_lattice(first).and_then(|first| first.union(&parse_lattice(second)?));
    union.map(|lattice| export_lattice(&lattice)).map_err(to_exception)
}

/// [`Lattice::connect`].
#[pyfunction]
fn connect_lattices(fine: LatticeTuple, coarse: LatticeTuple, kernel: KernelTuples) -> PyResult<ConnectionTuple> {
    plan_layer(fine, kernel, |fine, kernel| fine.connect(&parse_lattice(coarse)?, kernel))
}

/// The method of [`Lattice`] with the name `method`. `downsample` ignores `limits`.
#[pyfunction]
fn derive_lattice(
    method: &str,
    lattice: LatticeTuple,
    spacing: Vec<usize>,
    kernel: KernelTuples,
    limits: Vec<(i64, i64)>,
) -> PyResult<ConnectionTuple> {
    let limits = Vec::from_iter(limits.into_iter().map(|(first, last)| first..=last));
    plan_layer(lattice, kernel, |lattice, kernel| match method {
        "downsample" => lattice.downsample(&spacing, kernel),
        "expand" => lattice.expand(&spacing, kernel, &limits),
        "upsample" => lattice.upsample(&spacing, kernel, &limits),
        _ => Err(Error::argument("method", "downsample, expand or upsample", format!("{method:?}"))),
    })
}

/// Adds the functions to the module.
pub fn register(module: &Bound<PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(enclose_cells, module)?)?;
    module.add_function(wrap_pyfunction!(unite_lattices, module)?)?;
    module.add_function(wrap_pyfunction!(connect_lattices, module)?)?;
    module.add_function(wrap_pyfunction!(derive_lattice, module)?)
}
