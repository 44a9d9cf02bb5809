//! What the native calls that bypass the dispatcher have in common.

use pyo3::{exceptions::PyRuntimeError, prelude::*};
use sparsevox::{Error, Result};

use super::{
    abi::allocation,
    operators::{catch_panic, format_error},
};

pyo3::import_exception!(torch, OutOfMemoryError);

pub type Object<'a, 'py> = &'a Bound<'py, PyAny>;

/// Unwraps an `Option`, or returns `Ok(None)` so that the caller falls back to the operator.
macro_rules! some_or_fallback {
    ($value:expr) => {
        match $value {
            Some(value) => value,
            None => return Ok(None),
        }
    };
}
pub(super) use some_or_fallback;

/// Runs `function` without the GIL, and raises the error that the operator `name` would.
pub fn run_detached<T: Send>(
    py: Python,
    name: &str,
    function: impl FnOnce() -> Result<T> + Send,
) -> PyResult<Option<T>> {
    py.detach(|| catch_panic(function)).map(Some).map_err(|error| {
        let message = allocation::take_failure().unwrap_or_else(|| format_error(name, &error));
        match error {
            Error::OutOfMemory { .. } => OutOfMemoryError::new_err(message),
            _ => PyRuntimeError::new_err(message),
        }
    })
}
