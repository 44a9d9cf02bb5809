//! Engines for Python: built from a network, a graph or a file, and run on NumPy arrays. Operators run torch's tensors.

use std::{
    collections::HashMap,
    path::PathBuf,
    sync::{Arc, OnceLock, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard},
};

use half::{bf16, f16};
use numpy::PyReadonlyArrayDyn;
use pyo3::prelude::*;
use sparsevox::{
    Backend, Context, DType, Device, Error, Network, Result, Tensor, TensorMap, TensorView,
    net::{Form, Frame, InputInfo, Inputs, OutputInfo, run_in_thread_pool},
    tensor::check::arg,
};

use crate::{
    builder,
    error::to_exception,
    handles::{Registered, Registry},
    host_pool::HOST_POOL,
    points::to_numpy,
};

/// Frames on the CPU take only the read lock, so a fork during another thread's frame cannot block the child.
pub struct SharedEngine(RwLock<sparsevox::Engine>);

impl SharedEngine {
    pub fn read(&self) -> RwLockReadGuard<'_, sparsevox::Engine> {
        self.0.read().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn write(&self) -> RwLockWriteGuard<'_, sparsevox::Engine> {
        self.0.write().unwrap_or_else(PoisonError::into_inner)
    }
}

static ENGINES: Registry<SharedEngine> = Registry::new();

/// The live engine that has this handle.
pub fn get_engine(handle: i64) -> Result<Arc<SharedEngine>> {
    ENGINES.find(handle).ok_or_else(|| Error::argument("engine", "the handle of a live engine", handle))
}

/// A frame of features at `coords`, or of points if `coords` is `None`.
pub fn make_frame<'a>(rows: TensorView<'a>, coords: Option<TensorView<'a>>, batch: i64) -> Result<Frame<'a>> {
    let batch = usize::try_from(batch).map_err(|_| Error::argument("batch_size", "a non-negative value", batch))?;
    match coords {
        Some(coords) => {
            arg("indices", coords).dtype(DType::I32)?;
            Ok(Frame::Voxels { features: rows, coords: coords.typed()?, batch })
        }
        None if batch == 1 => Ok(Frame::Points(rows)),
        None => Err(Error::argument("batch_size", "1 for points", batch)),
    }
}

/// The spatial shape of a frame. No sizes select the network's.
pub fn parse_shape(sizes: &[i64]) -> Result<Option<Vec<usize>>> {
    let shape = sizes.iter().map(|&size| usize::try_from(size)).collect::<std::result::Result<Vec<_>, _>>();
    let shape = shape.map_err(|_| Error::argument("spatial_shape", "positive sizes", format!("{sizes:?}")))?;
    Ok((!shape.is_empty()).then_some(shape))
}

#[derive(FromPyObject)]
pub enum Array<'py> {
    Float16(PyReadonlyArrayDyn<'py, f16>),
    Float32(PyReadonlyArrayDyn<'py, f32>),
    Float64(PyReadonlyArrayDyn<'py, f64>),
    Int32(PyReadonlyArrayDyn<'py, i32>),
    Int64(PyReadonlyArrayDyn<'py, i64>),
    Bool(PyReadonlyArrayDyn<'py, bool>),
}

impl Array<'_> {
    pub fn view(&self) -> Result<TensorView<'_>> {
        match self {
            Self::Float16(array) => TensorView::try_from(array.as_array()).map(TensorView::erase),
            Self::Float32(array) => TensorView::try_from(array.as_array()).map(TensorView::erase),
            Self::Float64(array) => TensorView::try_from(array.as_array()).map(TensorView::erase),
            Self::Int32(array) => TensorView::try_from(array.as_array()).map(TensorView::erase),
            Self::Int64(array) => TensorView::try_from(array.as_array()).map(TensorView::erase),
            Self::Bool(array) => TensorView::try_from(array.as_array()).map(TensorView::erase),
        }
    }
}

/// Converts a result to host memory, and to a dtype that NumPy supports.
fn convert_for_numpy(context: Context, tensor: Tensor) -> Result<Tensor> {
    let host = if tensor.device() == Device::Cpu { tensor } else { tensor.erased().to_host(context)? };
    if host.dtype() != DType::BF16 {
        return Ok(host);
    }
    Tensor::from_vec(host.as_slice::<bf16>()?.iter().map(|value| value.to_f32()).collect(), host.shape())
}

/// Copies the array of an input to the context's device. A bfloat16 input is passed as float32.
pub fn copy_input(context: Context, array: TensorView, dtype: &str) -> Result<Tensor> {
    if dtype.parse::<DType>()? != DType::BF16 {
        return array.copy_to(context);
    }
    let values = array.typed::<f32>()?.to_vec()?.into_iter().map(bf16::from_f32).collect();
    Tensor::from_vec(values, array.shape())?.erased().copy_to(context)
}

#[pyclass(frozen)]
struct Engine {
    shared: Registered<SharedEngine>,
    /// Runs the frames that are NumPy arrays.
    backend: Backend,
    #[pyo3(get)]
    handle: i64,
    #[pyo3(get)]
    device: String,
    #[pyo3(get)]
    dtype: String,
    #[pyo3(get)]
    channels: usize,
    #[pyo3(get)]
    shape: Vec<usize>,
    /// The name, the dtype and the shape after the first axis of each input other than the frame, and whether the
    /// voxelizer supplies it.
    #[pyo3(get)]
    inputs: Vec<(String, String, Vec<usize>, bool)>,
    /// Each output's name, whether it is sparse, and its spatial shape.
    #[pyo3(get)]
    outputs: Vec<(String, bool, Vec<usize>)>,
}

impl Engine {
    fn from_network(network: &Network, device: Option<&str>) -> Result<Self> {
        let backend = device.map_or_else(|| Ok(Backend::auto()), |device| Backend::new(device.parse()?))?;
        let device = backend.context().device();
        let shared = ENGINES.insert(SharedEngine(RwLock::new(sparsevox::Engine::new(device, network)?)));
        let handle = shared.handle;
        let to_tuple = |OutputInfo { name, form, shape, .. }| (name, form == Form::Sparse, shape);
        let outputs = network.outputs().into_iter().map(to_tuple).collect();
        let describe_input = |InputInfo { name, dtype, shape, channels, voxel_field, .. }: &InputInfo| {
            (name.clone(), dtype.to_string(), [&shape[..], &[*channels]].concat(), voxel_field.is_some())
        };
        let inputs = network.get_inputs().map(describe_input).collect();
        let (dtype, channels, shape) = (network.dtype().to_string(), network.channels(), network.shape().into());
        Ok(Self { shared, backend, handle, device: device.to_string(), dtype, channels, shape, inputs, outputs })
    }
}

/// Releases the GIL, and runs `function` in this process's thread pool, with torch's thread count if torch is imported.
pub fn run_detached<T: Send>(py: Python, function: impl FnOnce() -> Result<T> + Send) -> PyResult<T> {
    let torch = py.import("sys")?.getattr("modules")?.get_item("torch");
    let thread_count = torch.and_then(|torch| torch.call_method0("get_num_threads")?.extract()).ok();
    py.detach(|| run_in_thread_pool(thread_count, function)).map_err(to_exception)
}

#[pymethods]
impl Engine {
    #[new]
    fn new(py: Python, builder: &builder::Network, device: &str) -> PyResult<Self> {
        run_detached(py, || Self::from_network(&builder.network, Some(device)))
    }

    #[staticmethod]
    fn from_graph(py: Python, graph: &str, arrays: HashMap<String, Array>, device: &str) -> PyResult<Self> {
        let views: Vec<_> = arrays.iter().map(|(key, array)| (key, array.view())).collect();
        run_detached(py, || {
            let mut tensors = TensorMap::default();
            for (key, view) in views {
                tensors.insert(key, view?.copy_to(Context::CPU)?);
            }
            Self::from_network(&Network::from_graph(graph, tensors)?, Some(device))
        })
    }

    /// The `graph` and `arrays` from which `from_graph` rebuilds this engine.
    fn to_graph(&self, py: Python) -> PyResult<(String, HashMap<String, Py<PyAny>>)> {
        let (graph, tensors) = run_detached(py, || {
            let (graph, tensors) = self.shared.value.read().network().to_graph()?;
            let copies = tensors.iter().map(|(key, tensor)| {
                Ok((key.to_owned(), convert_for_numpy(Context::CPU, tensor.erased().copy_to(Context::CPU)?)?))
            });
            Ok((graph, copies.collect::<Result<Vec<_>>>()?))
        })?;
        Ok((graph, tensors.into_iter().map(|(key, tensor)| Ok((key, to_numpy(py, tensor)?))).collect::<PyResult<_>>()?))
    }

    #[staticmethod]
    fn load(py: Python, path: PathBuf, device: Option<&str>, outputs: Option<Vec<String>>) -> PyResult<Self> {
        run_detached(py, || {
            let mut network = Network::load(path)?;
            outputs.map(|names| network.select_outputs(&names)).transpose()?;
            Self::from_network(&network, device)
        })
    }

    /// The spatial shape of each output, for a frame of `shape`.
    fn infer_output_shapes(&self, py: Python, shape: Vec<usize>) -> PyResult<Vec<Vec<usize>>> {
        py.detach(|| self.shared.value.read().infer_output_shapes(&shape)).map_err(to_exception)
    }

    fn save(&self, py: Python, path: PathBuf) -> PyResult<()> {
        run_detached(py, || {
            let network = self.shared.value.read().network().clone();
            network.save(path)
        })
    }

    fn memory(&self, py: Python) -> usize {
        py.detach(|| self.shared.value.read().memory())
    }

    /// Each output's features, followed by its coordinates if it has any.
    fn run(
        &self,
        py: Python,
        rows: Array,
        coords: Option<Array>,
        batch: i64,
        arrays: Vec<Array>,
        shape: Vec<i64>,
    ) -> PyResult<Vec<Py<PyAny>>> {
        let arrays: Vec<_> = arrays.iter().map(Array::view).collect();
        let (rows, coords) = (rows.view(), coords.as_ref().map(Array::view));
        let is_cpu = self.backend.context().device() == Device::Cpu;
        let context = if is_cpu { Context::Cpu(&*HOST_POOL) } else { self.backend.context() };
        let run = || {
            let (rows, coords) = (rows?.copy_to(context)?, coords.map(|coords| coords?.copy_to(context)).transpose()?);
            let frame = make_frame(rows.erased(), coords.as_ref().map(Tensor::erased), batch)?;
            let passed_inputs = self.inputs.iter().filter(|&&(.., is_supplied)| coords.is_some() || !is_supplied);
            let tensors =
                arrays.into_iter().zip(passed_inputs).map(|(array, (_, dtype, ..))| copy_input(context, array?, dtype));
            let (tensors, shape) = (tensors.collect::<Result<Vec<_>>>()?, parse_shape(&shape)?);
            let views: Vec<_> = tensors.iter().map(Tensor::erased).collect();
            let inputs = Inputs { frame, tensors: &views, shape: shape.as_deref() };
            let outputs = if is_cpu {
                self.shared.value.read().run_on_cpu(&*HOST_POOL, inputs, None)
            } else {
                self.shared.value.write().run(context, inputs)
            }?;
            let tensors = outputs.into_iter().flat_map(|output| [output.features].into_iter().chain(output.coords));
            tensors.map(|tensor| convert_for_numpy(context, tensor)).collect::<Result<Vec<_>>>()
        };
        let tensors = if is_cpu { run_detached(py, run) } else { py.detach(run).map_err(to_exception) }?;
        tensors.into_iter().map(|tensor| to_numpy(py, tensor)).collect()
    }
}

/// Whether this process was forked after the module was imported.
pub fn is_forked() -> bool {
    IMPORTING_PROCESS_ID.get().is_some_and(|&id| id != std::process::id())
}

static IMPORTING_PROCESS_ID: OnceLock<u32> = OnceLock::new();

pub fn register(module: &Bound<PyModule>) -> PyResult<()> {
    IMPORTING_PROCESS_ID.get_or_init(std::process::id);
    module.add_class::<Engine>()
}
