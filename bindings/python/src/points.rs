//! Point-cloud files and voxelizers for NumPy arrays.

use std::path::PathBuf;

use numpy::{PyArrayDyn, PyReadonlyArrayDyn};
use pyo3::prelude::*;
use sparsevox::{
    Allocation, Context, CpuContext, DType, Element, Error, Result, Tensor, TensorView,
    points::{self, Options, Voxels},
};

use crate::{error::to_exception, host_pool::HOST_POOL};

/// Runs on the calling thread only, because a pool's threads do not exist in a forked child.
struct SingleThreadContext;

impl CpuContext for SingleThreadContext {
    fn threads(&self) -> usize {
        1
    }

    fn run(&self, _: usize, worker: &(dyn Fn() + Sync)) {
        worker();
    }

    fn allocate(&self, dtype: DType, shape: &[usize]) -> Result<Allocation> {
        HOST_POOL.allocate(dtype, shape)
    }
}

const CONTEXT: Context = Context::Cpu(&SingleThreadContext);

#[derive(FromPyObject)]
enum Points<'py> {
    Float32(PyReadonlyArrayDyn<'py, f32>),
    Float64(PyReadonlyArrayDyn<'py, f64>),
}

impl Points<'_> {
    /// Calls `function` on the points with the GIL released.
    fn call_detached<R: Send>(&self, py: Python, function: impl FnOnce(TensorView) -> Result<R> + Send) -> PyResult<R> {
        let view = match self {
            Self::Float32(array) => TensorView::try_from(array.as_array()).map(TensorView::erase),
            Self::Float64(array) => TensorView::try_from(array.as_array()).map(TensorView::erase),
        };
        py.detach(|| function(view?)).map_err(to_exception)
    }
}

/// The base object of an array over a tensor's memory.
#[pyclass(frozen)]
struct Buffer(Tensor);

/// Wraps a newly allocated host tensor as a NumPy array, without a copy.
pub fn to_numpy(py: Python, tensor: Tensor) -> PyResult<Py<PyAny>> {
    fn to_typed_numpy<T: Element + numpy::Element>(buffer: &Bound<Buffer>) -> PyResult<Py<PyAny>> {
        let view = buffer.get().0.view::<T>().and_then(|view| view.to_ndarray()).map_err(to_exception)?;
        // SAFETY: the array keeps the buffer alive, and nothing else reads, writes or moves its elements.
        Ok(unsafe { PyArrayDyn::borrow_from_array(&view, buffer.clone().into_any()) }.into_any().unbind())
    }
    let buffer = Bound::new(py, Buffer(tensor))?;
    match buffer.get().0.dtype() {
        DType::F16 => to_typed_numpy::<half::f16>(&buffer),
        DType::F32 => to_typed_numpy::<f32>(&buffer),
        DType::F64 => to_typed_numpy::<f64>(&buffer),
        DType::I64 => to_typed_numpy::<i64>(&buffer),
        DType::Bool => to_typed_numpy::<bool>(&buffer),
        _ => to_typed_numpy::<i32>(&buffer),
    }
}

/// The features, coordinates, counts, each point's voxel, and the number of dropped points.
type VoxelArrays = (Py<PyAny>, Py<PyAny>, Py<PyAny>, Py<PyAny>, usize);

fn export_voxels(py: Python, voxels: Voxels) -> PyResult<VoxelArrays> {
    let Voxels { features, coords, counts, point_voxels, dropped } = voxels;
    Ok((to_numpy(py, features)?, to_numpy(py, coords)?, to_numpy(py, counts)?, to_numpy(py, point_voxels)?, dropped))
}

fn parse_count(name: &str, value: Option<i64>) -> PyResult<Option<usize>> {
    let convert = |value| usize::try_from(value).map_err(|_| Error::argument(name, "a positive number or None", value));
    value.map(convert).transpose().map_err(to_exception)
}

#[pyclass(frozen)]
struct Grid(points::Grid);

#[pymethods]
impl Grid {
    #[new]
    fn new(voxel_size: Vec<f64>, point_range: Vec<f64>) -> PyResult<Self> {
        points::Grid::new(&voxel_size, &point_range).map(Self).map_err(to_exception)
    }

    #[staticmethod]
    fn around(py: Python, voxel_size: Vec<f64>, points: Points) -> PyResult<Self> {
        points.call_detached(py, |points| points::Grid::around(&voxel_size, points)).map(Self)
    }

    #[getter]
    fn shape(&self) -> Vec<usize> {
        self.0.shape()
    }

    #[getter]
    fn minimum(&self) -> Vec<f64> {
        self.0.minimum().to_vec()
    }

    fn voxelize(
        &self,
        py: Python,
        points: Points,
        max_points: Option<i64>,
        max_voxels: Option<i64>,
        features: &str,
        batch_index: Option<i32>,
    ) -> PyResult<VoxelArrays> {
        let (max_points, max_voxels) = (parse_count("max_points", max_points)?, parse_count("max_voxels", max_voxels)?);
        let options =
            Options { max_points, max_voxels, features: features.parse().map_err(to_exception)?, batch_index };
        export_voxels(py, points.call_detached(py, |points| points::voxelize(CONTEXT, points, &self.0, &options))?)
    }

    fn voxelize_dynamic(
        &self,
        py: Python,
        points: Points,
        reduce: &str,
        batch_index: Option<i32>,
    ) -> PyResult<VoxelArrays> {
        let run = |points: TensorView| points::voxelize_dynamic(CONTEXT, points, &self.0, reduce.parse()?, batch_index);
        export_voxels(py, points.call_detached(py, run)?)
    }
}

#[pyfunction]
fn read_points(py: Python, path: PathBuf, columns: Option<i64>) -> PyResult<(Py<PyAny>, Vec<String>)> {
    let columns = parse_count("columns", columns)?;
    let cloud = py.detach(|| points::read_points(path, columns)).map_err(to_exception)?;
    Ok((to_numpy(py, cloud.points)?, cloud.fields))
}

pub fn register(module: &Bound<PyModule>) -> PyResult<()> {
    module.add_class::<Grid>()?;
    module.add_function(wrap_pyfunction!(read_points, module)?)
}
