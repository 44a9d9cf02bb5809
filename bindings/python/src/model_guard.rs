//! Detects a change to a torch model between calls. In Python, this loop would take a quarter of a small step.

use std::ptr;

use pyo3::{
    PyTraverseError, PyVisit, ffi, intern,
    prelude::*,
    types::{PyDict, PyList},
};

/// What `Module.to` and `requires_grad_` change in a tensor that stays in its module.
struct TensorState {
    dtype: Py<PyAny>,
    requires_grad: bool,
    device_index: i64,
}

impl TensorState {
    fn read(tensor: &Bound<PyAny>) -> PyResult<Self> {
        let py = tensor.py();
        Ok(Self {
            dtype: tensor.getattr(intern!(py, "dtype"))?.unbind(),
            requires_grad: tensor.getattr(intern!(py, "requires_grad"))?.extract()?,
            device_index: tensor.call_method0(intern!(py, "get_device"))?.extract()?,
        })
    }

    fn is_equal_to(&self, other: &Self) -> bool {
        self.dtype.is(&other.dtype)
            && (self.requires_grad, self.device_index) == (other.requires_grad, other.device_index)
    }
}

/// A key of a dict, and its value unless that may change.
type Entry = (Py<PyAny>, Option<Py<PyAny>>);

/// Only the values of `guarded_keys` are recorded, or all if it is `None`.
fn list_entries(dict: &Bound<PyDict>, guarded_keys: Option<&Bound<PyAny>>) -> PyResult<Vec<Entry>> {
    let items: Vec<_> = dict.iter().collect();
    let make_entry = |(key, value): (Bound<PyAny>, Bound<PyAny>)| {
        let is_guarded = guarded_keys.map_or(Ok(true), |keys| keys.contains(&key))?;
        Ok((key.unbind(), is_guarded.then(|| value.unbind())))
    };
    items.into_iter().map(make_entry).collect()
}

/// Whether `dict` has exactly the objects of `entries`, in their order.
fn has_entries(dict: &Bound<PyDict>, entries: &[Entry]) -> bool {
    let (mut position, mut key, mut value) = (0, ptr::null_mut(), ptr::null_mut());
    dict.len() == entries.len()
        && entries.iter().all(|entry| {
            // SAFETY: the dict is alive, the GIL is held, and the borrowed results are only compared.
            let is_found = unsafe { ffi::PyDict_Next(dict.as_ptr(), &mut position, &mut key, &mut value) } != 0;
            is_found && key == entry.0.as_ptr() && entry.1.as_ref().is_none_or(|expected| value == expected.as_ptr())
        })
}

fn has_items(list: &Bound<PyList>, items: &[Py<PyAny>]) -> bool {
    list.len() == items.len() && list.iter().zip(items).all(|(actual, expected)| actual.is(expected))
}

/// The contents of some dicts and lists, and the states of some tensors, at the time of its construction.
#[pyclass(frozen)]
struct ModelGuard {
    dicts: Vec<(Py<PyDict>, Vec<Entry>)>,
    lists: Vec<(Py<PyList>, Vec<Py<PyAny>>)>,
    tensors: Vec<(Py<PyAny>, TensorState)>,
}

#[pymethods]
impl ModelGuard {
    /// Each dict comes with the keys whose values are guarded, or with `None` for all.
    #[new]
    fn new(
        dicts: Vec<(Bound<PyDict>, Option<Bound<PyAny>>)>,
        lists: Vec<Bound<PyList>>,
        tensors: Vec<Bound<PyAny>>,
    ) -> PyResult<Self> {
        let dicts = dicts.iter().map(|(dict, keys)| Ok((dict.clone().unbind(), list_entries(dict, keys.as_ref())?)));
        let tensors = tensors.iter().map(|tensor| Ok((tensor.clone().unbind(), TensorState::read(tensor)?)));
        Ok(Self {
            dicts: dicts.collect::<PyResult<_>>()?,
            lists: lists.iter().map(|list| (list.clone().unbind(), list.iter().map(Bound::unbind).collect())).collect(),
            tensors: tensors.collect::<PyResult<_>>()?,
        })
    }

    /// Whether each dict and list has the same objects, and each tensor the same dtype, device and `requires_grad`.
    fn is_unchanged(&self, py: Python) -> PyResult<bool> {
        if !self.dicts.iter().all(|(dict, entries)| has_entries(dict.bind(py), entries))
            || !self.lists.iter().all(|(list, items)| has_items(list.bind(py), items))
        {
            return Ok(false);
        }
        for (tensor, state) in &self.tensors {
            if !state.is_equal_to(&TensorState::read(tensor.bind(py))?) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn __traverse__(&self, visit: PyVisit) -> Result<(), PyTraverseError> {
        for (dict, entries) in &self.dicts {
            visit.call(dict)?;
            entries.iter().try_for_each(|(key, value)| visit.call(key).and_then(|()| visit.call(value)))?;
        }
        for (list, items) in &self.lists {
            visit.call(list)?;
            items.iter().try_for_each(|item| visit.call(item))?;
        }
        self.tensors.iter().try_for_each(|(tensor, _)| visit.call(tensor))
    }
}

pub fn register(module: &Bound<PyModule>) -> PyResult<()> {
    module.add_class::<ModelGuard>()
}
