//! Converts between torch's Python tensors and handles, for calls that bypass the dispatcher.

use std::{ffi::c_void, ptr};

use pyo3::{exceptions::PyRuntimeError, ffi::PyObject, intern, prelude::*, sync::PyOnceLock, types::PyString};

use super::{
    shim::{Handle, Status, call, find_function, open_loaded_library},
    tensor::TorchTensor,
};

/// `THPVariable_Wrap(const at::TensorBase&)`, which may throw.
type Wrap = *const c_void;

unsafe extern "C" {
    fn sparsevox_wrap(wrap: Wrap, tensor: Handle) -> *mut PyObject;
}

enum PyObjectAbi {
    /// The stable interface of torch 2.14 and later.
    Stable {
        from: unsafe extern "C" fn(*mut PyObject, *mut Handle) -> Status,
        to: unsafe extern "C" fn(Handle, *mut c_void, *mut *mut PyObject) -> Status,
    },
    /// In torch 2.10 to 2.13, a handle points to the address of the tensor's `TensorImpl`.
    Legacy(Wrap),
}

// SAFETY: it holds only the addresses of functions.
unsafe impl Send for PyObjectAbi {}
// SAFETY: as for `Send`.
unsafe impl Sync for PyObjectAbi {}

impl PyObjectAbi {
    fn find() -> sparsevox::Result<Self> {
        let library = open_loaded_library("libtorch_cpu.so")?;
        // SAFETY: the types are those of libtorch's headers.
        Ok(unsafe {
            match find_function(&library, "torch_tensor_from_pyobject") {
                Ok(from) => Self::Stable { from, to: find_function(&library, "torch_tensor_to_pyobject")? },
                Err(_) => Self::Legacy(find_function(
                    &open_loaded_library("libtorch_python.so")?,
                    "_Z16THPVariable_WrapRKN2at10TensorBaseE",
                )?),
            }
        })
    }
}

/// What a call needs to bypass the dispatcher. `sparsevox._torch.compat` supplies the private names of torch.
pub struct DispatcherBypass {
    abi: PyObjectAbi,
    /// `Tensor` and `Parameter`.
    types: [Py<PyAny>; 2],
    /// Functions that return true while a mode, a transform or a trace intercepts operators.
    mode_probes: Vec<Py<PyAny>>,
    has_storage: Py<PyAny>,
    /// The module and the name of the forward-mode nesting level, which is negative outside any level.
    dual_level_attribute: (Py<PyAny>, Py<PyString>),
    /// The attribute of a tensor that holds the address of its `TensorImpl`.
    address_attribute: Py<PyString>,
}

impl DispatcherBypass {
    fn load(py: Python) -> PyResult<Self> {
        let (torch, compat) = (py.import("torch")?, py.import("sparsevox._torch.compat")?);
        Ok(Self {
            abi: PyObjectAbi::find().map_err(crate::error::to_exception)?,
            types: [torch.getattr("Tensor")?.unbind(), torch.getattr("nn")?.getattr("Parameter")?.unbind()],
            mode_probes: compat.getattr("MODE_PROBES")?.extract()?,
            has_storage: compat.getattr("has_storage")?.unbind(),
            dual_level_attribute: compat.getattr("DUAL_LEVEL_ATTRIBUTE")?.extract()?,
            address_attribute: compat.getattr("ADDRESS_ATTRIBUTE")?.extract()?,
        })
    }

    /// The bypass, if this version of torch supports it.
    pub fn get(py: Python) -> Option<&'static Self> {
        static BYPASS: PyOnceLock<Option<DispatcherBypass>> = PyOnceLock::new();
        BYPASS.get_or_init(py, || Self::load(py).ok()).as_ref()
    }

    /// The bypass, unless a mode, a transform, a trace or forward-mode differentiation must intercept the operators.
    pub fn get_if_allowed(py: Python) -> Option<&'static Self> {
        let is_inactive = |probe: &Py<PyAny>| matches!(probe.bind(py).call0().and_then(|it| it.is_truthy()), Ok(false));
        let bypass = Self::get(py).filter(|bypass| bypass.mode_probes.iter().all(is_inactive))?;
        let (module, name) = &bypass.dual_level_attribute;
        let dual_level: i64 = module.bind(py).getattr(name).ok()?.extract().ok()?;
        (dual_level < 0).then_some(bypass)
    }

    /// Converts a tensor whose values are those in its memory, and whose type overrides nothing.
    pub fn extract_strided(&self, object: &Bound<PyAny>) -> Option<TorchTensor> {
        let (py, object_type) = (object.py(), object.get_type_ptr().cast());
        let is_exact_type = self.types.iter().any(|tensor_type| tensor_type.as_ptr() == object_type);
        if !is_exact_type || object.call_method0(intern!(py, "is_neg")).ok()?.is_truthy().ok()? {
            return None;
        }
        let mut handle = ptr::null_mut();
        // SAFETY: the object is a live tensor, the GIL is held, and either call creates a new reference.
        let tensor = unsafe {
            match self.abi {
                PyObjectAbi::Stable { from, .. } => (from(object.as_ptr(), &mut handle) == 0).then_some(())?,
                PyObjectAbi::Legacy(_) => {
                    let mut address: usize = object.getattr(&self.address_attribute).ok()?.extract().ok()?;
                    call!(aoti_torch_new_tensor_handle((&raw mut address).cast(), &mut handle)).ok()?;
                }
            }
            TorchTensor::from_raw(handle)
        };
        tensor.device().is_ok().then_some(tensor)
    }

    /// As [`DispatcherBypass::extract_strided`], for several tensors.
    pub fn extract_all_strided<const N: usize>(&self, objects: [&Bound<PyAny>; N]) -> Option<[TorchTensor; N]> {
        let tensors = objects.map(|object| self.extract_strided(object));
        tensors.iter().all(Option::is_some).then(|| tensors.map(|tensor| tensor.expect("every tensor is `Some`")))
    }

    /// As [`DispatcherBypass::extract_strided`], for an object that may be `None`.
    pub fn extract_optional(&self, object: &Bound<PyAny>) -> Option<Option<TorchTensor>> {
        if object.is_none() { Some(None) } else { self.extract_strided(object).map(Some) }
    }

    /// As [`DispatcherBypass::extract_strided`], for an object that may be sparse or batched.
    pub fn extract_tensor(&self, object: &Bound<PyAny>) -> Option<TorchTensor> {
        let tensor = self.extract_strided(object)?;
        self.has_storage.bind(object.py()).call1((object,)).ok()?.is_truthy().ok()?.then_some(tensor)
    }

    fn wrap_tensor<'py>(&self, py: Python<'py>, tensor: &TorchTensor) -> Option<Bound<'py, PyAny>> {
        let mut object = ptr::null_mut();
        // SAFETY: the handle is alive, the GIL is held, and either call returns a new reference or null.
        unsafe {
            match self.abi {
                PyObjectAbi::Stable { to, .. } => {
                    (to(tensor.as_raw(), ptr::null_mut(), &mut object) == 0).then_some(())?
                }
                PyObjectAbi::Legacy(wrap) => object = sparsevox_wrap(wrap, tensor.as_raw()),
            }
            Bound::from_owned_ptr_or_opt(py, object)
        }
    }
}

impl<'py> IntoPyObject<'py> for TorchTensor {
    type Target = PyAny;
    type Output = Bound<'py, PyAny>;
    type Error = PyErr;

    fn into_pyobject(self, py: Python<'py>) -> PyResult<Self::Output> {
        let object = DispatcherBypass::get(py).and_then(|bypass| bypass.wrap_tensor(py, &self));
        object.ok_or_else(|| {
            PyErr::take(py)
                .unwrap_or_else(|| PyRuntimeError::new_err("torch failed to create the Python object of a tensor"))
        })
    }
}
