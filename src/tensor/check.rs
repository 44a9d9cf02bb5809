//! The argument checks that every op shares. Each error names the argument, the expected and the actual value.
//!
//! ```
//! use sparsevox::{Device, TensorView, tensor::check::arg};
//! let features = TensorView::new(&[0.0f32; 6], &[2, 3])?;
//! let error = arg("features", features).on(Device::Cpu)?.shape(&[None, Some(4)]).unwrap_err();
//! assert_eq!(error.to_string(), "features: expected shape [_, 4], got [2, 3]");
//! # Ok::<(), sparsevox::Error>(())
//! ```

use super::TensorView;
use crate::base::{DType, Device, Error, Result, format_choices};

/// A named argument to validate. An absent optional argument passes every check.
#[derive(Clone, Copy, Debug)]
pub struct Arg<'a> {
    name: &'a str,
    view: Option<TensorView<'a>>,
}

/// Starts checking a required tensor.
pub fn arg<'a, T>(name: &'a str, view: TensorView<'a, T>) -> Arg<'a> {
    optional(name, Some(view))
}

/// Starts checking an optional tensor.
pub fn optional<'a, T>(name: &'a str, view: Option<TensorView<'a, T>>) -> Arg<'a> {
    Arg { name, view: view.map(TensorView::erase) }
}

impl Arg<'_> {
    /// `find_mismatch` returns the expected and the actual value if the view fails the check.
    fn check_with(&self, find_mismatch: impl FnOnce(&TensorView) -> Option<(String, String)>) -> Result<&Self> {
        match self.view.as_ref().and_then(find_mismatch) {
            Some((expected, actual)) => Err(Error::argument(self.name, expected, actual)),
            None => Ok(self),
        }
    }

    /// Checks that the tensor is on `device`.
    pub fn on(&self, device: Device) -> Result<&Self> {
        self.check_with(|view| {
            (view.device() != device).then(|| (format!("device {device}"), view.device().to_string()))
        })
    }

    /// Checks that the tensor's dtype is `dtype`.
    pub fn dtype(&self, dtype: DType) -> Result<&Self> {
        self.dtype_in(&[dtype])
    }

    /// Checks that the tensor's dtype is one of `dtypes`.
    pub fn dtype_in(&self, dtypes: &[DType]) -> Result<&Self> {
        self.check_with(|view| {
            (!dtypes.contains(&view.dtype()))
                .then(|| (format!("dtype {}", format_choices(dtypes)), view.dtype().to_string()))
        })
    }

    /// Checks that the tensor has the device and dtype of `other`.
    pub fn like<T>(&self, other: TensorView<T>) -> Result<&Self> {
        self.on(other.device())?.dtype(other.dtype())
    }

    /// Checks that the tensor's shape is `shape`, in which `None` matches any size.
    pub fn shape<S: Copy + Into<Option<usize>>>(&self, shape: &[S]) -> Result<&Self> {
        self.check_with(|view| {
            let expected_sizes = || shape.iter().map(|&size| size.into());
            let is_match = view.shape().len() == shape.len()
                && expected_sizes()
                    .zip(view.shape())
                    .all(|(expected, &size)| expected.is_none_or(|expected| expected == size));
            (!is_match).then(|| {
                let expected_sizes: Vec<String> =
                    expected_sizes().map(|size| size.map_or("_".into(), |size| size.to_string())).collect();
                (format!("shape [{}]", expected_sizes.join(", ")), format!("{:?}", view.shape()))
            })
        })
    }

    /// Checks that the tensor is row-major without gaps.
    pub fn contiguous(&self) -> Result<&Self> {
        self.check_with(|view| {
            (!view.layout().is_contiguous()).then(|| ("a contiguous layout".into(), view.layout().to_string()))
        })
    }
}
