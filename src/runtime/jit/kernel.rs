//! The identity of one compiled variant of a kernel.

use std::{
    ffi::CString,
    fmt,
    hash::{Hash, Hasher},
};

use arrayvec::ArrayVec;

/// The path under `cuda/` and the contents of every source file.
pub(crate) const SOURCES: &[(&str, &str)] = include!(concat!(env!("OUT_DIR"), "/sources.rs"));

/// Returns the entries of [`SOURCES`] for `path` and for the files that it includes, directly or indirectly.
pub(super) fn list_sources(path: &str) -> Vec<(&'static str, &'static str)> {
    let (mut sources, mut pending_paths) = (Vec::new(), vec![path]);
    while let Some(path) = pending_paths.pop() {
        let source = SOURCES.iter().find(|source| source.0 == path && !sources.contains(*source));
        if let Some(&(path, text)) = source {
            sources.push((path, text));
            pending_paths.extend(text.lines().filter_map(|line| line.strip_prefix("#include \"")?.split('"').next()));
        }
    }
    sources
}

/// The constant that sets a kernel's dynamic shared memory.
pub(crate) const SHARED_BYTES: &str = "SHARED_BYTES";

/// The constant that marks a kernel which follows the rules of `cuda/ptx/grid_dependency.cuh`.
pub(crate) const EARLY_LAUNCH: &str = "EARLY_LAUNCH";

const MAX_CONSTANT_COUNT: usize = 24;

/// A file under `cuda/` with the integer constants that it is compiled for. No caller-provided text enters a source.
///
/// The file `a/b.cu` defines the entry point `sparsevox_a_b`, whose `__launch_bounds__` is its block size.
#[derive(Clone, PartialEq, Eq)]
pub(crate) struct KernelKey {
    pub(super) path: &'static str,
    pub(super) constants: ArrayVec<(&'static str, usize), MAX_CONSTANT_COUNT>,
    /// A constant that expands to integers separated by commas.
    list: Option<(&'static str, Box<[u64]>)>,
}

impl KernelKey {
    #[inline]
    pub fn new(path: &'static str) -> Self {
        Self { path, constants: ArrayVec::new(), list: None }
    }

    #[inline]
    pub fn with(mut self, name: &'static str, value: usize) -> Self {
        self.constants.push((name, value));
        self
    }

    /// Sets the one constant that is a list.
    pub fn with_list(self, name: &'static str, values: Box<[u64]>) -> Self {
        Self { list: Some((name, values)), ..self }
    }

    /// Returns `NAME=value` for each constant.
    pub(super) fn iter_definitions(&self) -> impl Iterator<Item = String> {
        let list = self.list.iter().map(|(name, values)| {
            format!("{name}={}", values.iter().map(u64::to_string).collect::<Vec<_>>().join(","))
        });
        self.constants.iter().map(|(name, value)| format!("{name}={value}")).chain(list)
    }

    pub(crate) fn get_constant(&self, name: &str) -> Option<usize> {
        self.constants.iter().find(|constant| constant.0 == name).map(|&(_, value)| value)
    }

    pub fn shared_bytes(&self) -> usize {
        self.get_constant(SHARED_BYTES).unwrap_or(0)
    }

    pub fn entry_point(&self) -> CString {
        CString::new(format!("sparsevox_{}", self.path.trim_end_matches(".cu").replace('/', "_"))).unwrap_or_default()
    }
}

/// Omits the names of the constants, because every launch hashes a key and the path almost always determines them.
impl Hash for KernelKey {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.path.hash(state);
        self.constants.iter().for_each(|(_, value)| value.hash(state));
        self.list.iter().for_each(|(_, values)| values.hash(state));
    }
}

impl fmt::Display for KernelKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.path)?;
        self.iter_definitions().try_for_each(|definition| write!(f, " {definition}"))
    }
}
