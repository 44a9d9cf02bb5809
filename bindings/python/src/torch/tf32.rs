//! The user's TF32 setting. torch's stable interface lacks it, so a Python function reads it.

#[cfg(feature = "python")]
use std::sync::OnceLock;

#[cfg(feature = "python")]
use pyo3::prelude::*;

#[cfg(feature = "python")]
static READER: OnceLock<Py<PyAny>> = OnceLock::new();

/// Sets, once, the function without arguments that returns whether TF32 is allowed.
#[cfg(feature = "python")]
#[pyfunction]
pub fn set_tf32_reader(reader: Py<PyAny>) {
    READER.get_or_init(|| reader);
}

/// Returns whether TF32 is allowed. It waits for the GIL.
pub(super) fn read_setting() -> bool {
    cfg_select! {
        feature = "python" => {
            let call = |reader: &Py<PyAny>| Python::try_attach(|py| reader.call0(py)?.is_truthy(py))?.ok();
            READER.get().and_then(call).unwrap_or(false)
        }
        _ => false,
    }
}
