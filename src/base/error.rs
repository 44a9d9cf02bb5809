//! The error type, and helpers that construct argument errors.

use std::{fmt::Display, io, path::PathBuf};

use super::Device;

/// The result of any fallible call in this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The error of any fallible call. An invalid argument or a failed allocation does not affect subsequent calls.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An argument is invalid.
    #[error("{name}: expected {expected}, got {actual}")]
    Argument {
        /// The argument's name.
        name: String,
        /// A description of the valid values.
        expected: String,
        /// A description of the actual value.
        actual: String,
    },
    /// The driver, a supported GPU or NVRTC is missing. The message says what to install.
    #[error("{0}")]
    Unavailable(String),
    /// An allocation failed.
    #[error("out of memory: could not allocate {bytes} bytes on {device}")]
    OutOfMemory {
        /// The requested size in bytes.
        bytes: usize,
        /// The device of the requested memory.
        device: Device,
    },
    /// A caller's buffer for an engine's output is too small.
    #[error("{output}: expected a buffer of at least {needed} rows, got {room}")]
    Capacity {
        /// The output's name.
        output: String,
        /// The capacity of the buffer in rows.
        room: usize,
        /// The required row count of this output.
        needed: usize,
        /// The required row count of each output.
        rows: Vec<usize>,
    },
    /// A call to the CUDA driver failed.
    #[error("CUDA driver: {0}")]
    Cuda(#[from] cudarc::driver::DriverError),
    /// NVRTC rejected a kernel.
    #[error("could not compile {kernel}: {log}")]
    Compile {
        /// The kernel and its configuration.
        kernel: String,
        /// The compiler's log.
        log: String,
    },
    /// A file could not be read or written, or its contents are not valid.
    #[error("{}: {source}", path.display())]
    File {
        /// The file's path.
        path: PathBuf,
        /// The cause.
        source: io::Error,
    },
    /// The framework that supplies memory, streams or threads reported a failure.
    #[error("{0}")]
    Framework(String),
}

impl Error {
    /// Creates an [`Error::Argument`].
    pub fn argument(name: impl Display, expected: impl Display, actual: impl Display) -> Self {
        Self::Argument { name: name.to_string(), expected: expected.to_string(), actual: actual.to_string() }
    }

    /// Prepends `prefix` to the argument name of an [`Error::Argument`].
    pub(crate) fn with_prefix(self, prefix: impl Display) -> Self {
        match self {
            Self::Argument { name, expected, actual } => Self::argument(format!("{prefix}, {name}"), expected, actual),
            other => other,
        }
    }

    /// Creates an [`Error::File`].
    pub fn file(path: impl Into<PathBuf>, cause: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        let source = cause.into().downcast::<io::Error>().map_or_else(io::Error::other, |error| *error);
        Self::File { path: path.into(), source }
    }
}

/// Formats `choices` as "a, b or c".
pub(crate) fn format_choices(choices: &[impl Display]) -> String {
    let names: Vec<String> = choices.iter().map(ToString::to_string).collect();
    match names.split_last() {
        Some((last, rest)) if !rest.is_empty() => format!("{} or {last}", rest.join(", ")),
        _ => names.concat(),
    }
}

/// Returns an [`Error::Argument`] if `$condition` is false. The three strings are format strings.
macro_rules! require {
    ($condition:expr, $name:literal, $expected:literal, $($actual:tt)+) => {
        let is_valid: bool = $condition;
        if !is_valid {
            return Err($crate::base::Error::argument(format!($name), format!($expected), format!($($actual)+)));
        }
    };
}
pub(crate) use require;
