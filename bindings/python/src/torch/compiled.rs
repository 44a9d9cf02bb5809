//! The native calls of compiled modules. Each takes the arguments of the operator of its name, and returns `None` if
//! torch must intercept that: see [`DispatcherBypass`].

use pyo3::{prelude::*, types::PyList};

use super::{
    abi::{boxing::Mutable, pyobject::DispatcherBypass, tensor::TorchTensor},
    bypass::{Object, run_detached, some_or_fallback},
    operators::{engine, trainer},
    parts::TensorList,
};

type List<'a, 'py> = &'a Bound<'py, PyList>;

/// The rows, the indices and the other inputs of a frame.
fn extract_frame(rows: Object, indices: Object, tensors: List) -> Option<(TorchTensor, TorchTensor, TensorList)> {
    let bypass = DispatcherBypass::get_if_allowed(rows.py())?;
    let tensors = tensors.iter().map(|tensor| bypass.extract_tensor(&tensor)).collect::<Option<_>>()?;
    Some((bypass.extract_tensor(rows)?, bypass.extract_tensor(indices)?, tensors))
}

#[pyfunction(signature = (rows, indices, batch, engine, outputs, tensors, shape, /))]
fn run_engine(
    rows: Object,
    indices: Object,
    batch: i64,
    engine: i64,
    outputs: Vec<i64>,
    tensors: List,
    shape: Vec<i64>,
) -> PyResult<Option<TensorList>> {
    let py = rows.py();
    let (rows, indices, tensors) = some_or_fallback!(extract_frame(rows, indices, tensors));
    run_detached(py, "run_engine", || engine::_run_engine(rows, Some(indices), batch, engine, outputs, tensors, shape))
}

#[allow(clippy::too_many_arguments)]
#[pyfunction(signature = (rows, indices, batch, trainer, tensors, shape, parameters, statistics, seed, tape, /))]
fn run_trainer_forward(
    rows: Object,
    indices: Object,
    batch: i64,
    trainer: i64,
    tensors: List,
    shape: Vec<i64>,
    parameters: List,
    statistics: List,
    seed: i64,
    tape: Option<i64>,
) -> PyResult<Option<TensorList>> {
    let py = rows.py();
    let (rows, indices, tensors) = some_or_fallback!(extract_frame(rows, indices, tensors));
    let bypass = some_or_fallback!(DispatcherBypass::get(py));
    let parameters = some_or_fallback!(parameters.iter().map(|each| bypass.extract_strided(&each)).collect());
    let statistics =
        some_or_fallback!(statistics.iter().map(|each| bypass.extract_strided(&each).map(Mutable)).collect());
    run_detached(py, "run_trainer_forward", || {
        let indices = Some(indices);
        trainer::_run_trainer_forward(rows, indices, batch, trainer, tensors, shape, parameters, statistics, seed, tape)
    })
}

/// Unlike the operator, it returns one list, which has `None` for each missing gradient.
#[pyfunction(signature = (gradients, outputs, tape, /))]
fn run_trainer_backward(gradients: List, outputs: Vec<i64>, tape: i64) -> PyResult<Option<Vec<Option<TorchTensor>>>> {
    let py = gradients.py();
    let bypass = some_or_fallback!(DispatcherBypass::get_if_allowed(py));
    let gradients: TensorList = some_or_fallback!(gradients.iter().map(|each| bypass.extract_tensor(&each)).collect());
    run_detached(py, "run_trainer_backward", || trainer::compute_gradients(&gradients, &outputs, tape))
}

/// Adds the functions to the module.
pub fn register(module: &Bound<PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(run_engine, module)?)?;
    module.add_function(wrap_pyfunction!(run_trainer_forward, module)?)?;
    module.add_function(wrap_pyfunction!(run_trainer_backward, module)?)
}
