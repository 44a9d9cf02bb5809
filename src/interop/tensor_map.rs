//! Tensors by name, and the safetensors format.

use std::{
    collections::{BTreeMap, HashMap},
    fs,
    io::Write,
    path::Path,
};

use safetensors::{Dtype, SafeTensors};

use crate::{
    base::{DType, Device, Error, Result, require},
    cpu::Host,
    launch::Context,
    tensor::Tensor,
};

/// Tensors by name, with free-form text metadata: the contents of a safetensors file.
///
/// ```
/// use sparsevox::{Tensor, TensorMap};
/// let mut map = TensorMap::default();
/// map.insert("bias", Tensor::from_vec(vec![0.5f32], &[1])?);
/// assert_eq!(map.get("weight").unwrap_err().to_string(), r#"key: expected one of ["bias"], got "weight""#);
/// # Ok::<(), sparsevox::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct TensorMap {
    tensors: BTreeMap<String, Tensor>,
    /// Saved and loaded with the tensors.
    pub metadata: BTreeMap<String, String>,
}

const fn to_safetensors_dtype(dtype: DType) -> Dtype {
    match dtype {
        DType::F64 => Dtype::F64,
        DType::F32 => Dtype::F32,
        DType::F16 => Dtype::F16,
        DType::BF16 => Dtype::BF16,
        DType::F8E4M3 => Dtype::F8_E4M3,
        DType::F8E5M2 => Dtype::F8_E5M2,
        DType::I64 => Dtype::I64,
        DType::I32 => Dtype::I32,
        DType::I16 => Dtype::I16,
        DType::I8 => Dtype::I8,
        DType::U8 => Dtype::U8,
        DType::Bool => Dtype::BOOL,
    }
}

impl TensorMap {
    /// Adds a tensor under `key`, which also becomes its name, and returns the one that it replaces.
    pub fn insert(&mut self, key: &str, tensor: Tensor) -> Option<Tensor> {
        self.tensors.insert(key.into(), tensor.named(key))
    }

    /// The tensor under `key`, or an error that lists the existing keys.
    pub fn get(&self, key: &str) -> Result<&Tensor> {
        self.tensors.get(key).ok_or_else(|| self.make_missing_key_error(key))
    }

    /// Removes and returns the tensor under `key`, with the same error as [`TensorMap::get`].
    pub fn remove(&mut self, key: &str) -> Result<Tensor> {
        self.tensors.remove(key).ok_or_else(|| self.make_missing_key_error(key))
    }

    fn make_missing_key_error(&self, key: &str) -> Error {
        Error::argument("key", format!("one of {:?}", self.tensors.keys().collect::<Vec<_>>()), format!("{key:?}"))
    }

    /// The keys and tensors, in the order of the keys.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, &Tensor)> {
        self.tensors.iter().map(|(key, tensor)| (key.as_str(), tensor))
    }

    /// Reads a safetensors file onto the context's device.
    pub fn load(context: Context, path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let bytes = fs::read(path).map_err(|error| Error::file(path, error))?;
        let (_, header) = SafeTensors::read_metadata(&bytes).map_err(|error| Error::file(path, error))?;
        let metadata = header.metadata().iter().flatten().map(|(key, text)| (key.clone(), text.clone())).collect();
        let mut map = Self { metadata, ..Self::default() };
        for (key, view) in SafeTensors::deserialize(&bytes).map_err(|error| Error::file(path, error))?.iter() {
            let tensor = decode_tensor(key, &view).map_err(|error| match error {
                Error::OutOfMemory { .. } => error,
                _ => Error::file(path, error),
            })?;
            map.insert(key, if context.device() == Device::Cpu { tensor } else { tensor.erased().copy_to(context)? });
        }
        Ok(map)
    }

    /// Writes a safetensors file, which replaces `path` atomically. `context` copies device tensors to the host.
    pub fn save(&self, context: Context, path: impl AsRef<Path>) -> Result<()> {
        require!(
            !self.tensors.contains_key("__metadata__"),
            "key",
            "a name that safetensors does not reserve",
            "\"__metadata__\""
        );
        let path = path.as_ref();
        let host_tensors =
            self.tensors.values().map(|tensor| tensor.erased().to_host(context)).collect::<Result<Vec<_>>>()?;
        let write_file = || -> Result<(), Box<dyn std::error::Error + Send + Sync>> {
            let mut views = Vec::new();
            for (key, tensor) in self.tensors.keys().zip(&host_tensors) {
                let (dtype, shape) = (to_safetensors_dtype(tensor.dtype()), tensor.shape().to_vec());
                views.push((key, safetensors::tensor::TensorView::new(dtype, shape, tensor.erased().as_bytes()?)?));
            }
            let metadata: HashMap<_, _> = self.metadata.clone().into_iter().collect();
            let bytes = safetensors::serialize(views, Some(metadata).filter(|entries| !entries.is_empty()))?;
            Ok(crate::base::atomic_file::write_atomically(path, |file| file.write_all(&bytes))?)
        };
        write_file().map_err(|error| Error::file(path, error))
    }
}

fn decode_tensor(key: &str, view: &safetensors::tensor::TensorView) -> Result<Tensor> {
    let dtype = DType::ALL.iter().find(|&&dtype| to_safetensors_dtype(dtype) == view.dtype());
    let &dtype = dtype.ok_or_else(|| Error::argument(key, crate::base::format_choices(DType::ALL), view.dtype()))?;
    let bytes = view.data();
    require!(dtype != DType::Bool || bytes.iter().all(|&byte| byte < 2), "{key}", "bools of 0 or 1", "another byte");
    let tensor = Tensor::allocate_uninit(&Host, dtype, view.shape())?;
    let byte_count = tensor.layout().len() * dtype.size();
    require!(bytes.len() == byte_count, "{key}", "{byte_count} bytes", "{}", bytes.len());
    // SAFETY: the tensor is newly allocated host memory of `byte_count` bytes, and `bytes` holds valid values of its
    // dtype.
    unsafe { tensor.raw.data_ptr.copy_from_nonoverlapping(bytes.as_ptr(), byte_count) };
    Ok(tensor)
}
