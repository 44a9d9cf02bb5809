//! Converts the crate's errors to Python exceptions.

use pyo3::{
    exceptions::{PyMemoryError, PyRuntimeError, PyValueError},
    prelude::*,
};
use sparsevox::Error;

/// The Python exception for an error of the crate.
pub fn to_exception(error: Error) -> PyErr {
    let message = error.to_string();
    match error {
        Error::Argument { .. } => PyValueError::new_err(message),
        Error::OutOfMemory { .. } => PyMemoryError::new_err(message),
        Error::File { source, .. } => std::io::Error::new(source.kind(), message).into(),
        _ => PyRuntimeError::new_err(message),
    }
}
