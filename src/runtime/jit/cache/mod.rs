//! The disk cache of compiled kernels.

use std::{
    env, fs,
    io::{self, Write},
    path::{Path, PathBuf},
};

use xxhash_rust::xxh3::{Xxh3, xxh3_128};

use super::{architecture::CompileTarget, kernel::list_sources, nvrtc};
use crate::{
    base::{Error, Result},
    runtime::KernelKey,
};

/// A directory of cubins, each named by a hash of its compilation inputs and prefixed with a checksum.
///
/// An entry is created by an atomic rename, so processes can write the cache concurrently. A corrupt entry or a
/// read-only directory only causes a recompilation.
pub(crate) struct KernelCache {
    directory: Option<PathBuf>,
}

/// Returns the kernel cache directory: `$SPARSEVOX_CACHE_DIR`, or `sparsevox` in the user's cache directory.
pub fn cache_folder() -> Option<PathBuf> {
    let configured = env::var_os("SPARSEVOX_CACHE_DIR").filter(|directory| !directory.is_empty());
    configured.map(PathBuf::from).or_else(|| Some(dirs::cache_dir()?.join("sparsevox")))
}

impl KernelCache {
    pub fn from_env() -> Self {
        Self { directory: cache_folder() }
    }

    pub fn get_or_compile(&self, kernel: &KernelKey, target: CompileTarget) -> Result<Vec<u8>> {
        let get_path = |nvrtc_major| {
            self.directory.as_ref().map(|directory| directory.join(get_entry_name(kernel, target, nvrtc_major)))
        };
        if let Some(cubin) =
            (12..=nvrtc::get_max_major_version()).rev().find_map(|nvrtc_major| read_entry(&get_path(nvrtc_major)?))
        {
            return Ok(cubin);
        }
        let cubin = nvrtc::compile_kernel(kernel, target)?;
        if let Some(path) = get_path(nvrtc::get_version_for_arch(target.device_arch)?.0) {
            let _ = write_entry(&path, &cubin);
        }
        Ok(cubin)
    }
}

/// Compiles a kernel into `directory`, which can then be the cache of another machine.
pub(crate) fn export_cubin(directory: &Path, kernel: &KernelKey, target: CompileTarget) -> Result<()> {
    let path = directory.join(get_entry_name(kernel, target, nvrtc::get_version_for_arch(target.device_arch)?.0));
    write_entry(&path, &nvrtc::compile_kernel(kernel, target)?).map_err(|error| Error::file(directory, error))
}

/// `nvrtc_major` is the major version of the NVRTC that compiles it.
fn get_entry_name(kernel: &KernelKey, target: CompileTarget, nvrtc_major: i32) -> String {
    let options = nvrtc::get_compile_options(kernel, target);
    let inputs = format!("{} {nvrtc_major} {} {options:?}", hash_sources(kernel.path), kernel.path);
    format!("{}-{:032x}.cubin", kernel.entry_point().to_string_lossy(), xxh3_128(inputs.as_bytes()))
}

/// Hashes only the files that `path` is compiled from, so that an upgrade keeps the entries of unchanged kernels.
fn hash_sources(path: &str) -> u128 {
    let mut hash = Xxh3::new();
    list_sources(path).iter().for_each(|(_, text)| hash.update(text.as_bytes()));
    hash.digest128()
}

fn read_entry(path: &Path) -> Option<Vec<u8>> {
    let bytes = fs::read(path).ok()?;
    let (checksum, cubin) = bytes.split_first_chunk()?;
    (u128::from_le_bytes(*checksum) == xxh3_128(cubin)).then(|| cubin.to_vec())
}

fn write_entry(path: &Path, cubin: &[u8]) -> io::Result<()> {
    path.parent().map(fs::create_dir_all).transpose()?;
    crate::base::atomic_file::write_atomically(path, |file| {
        file.write_all(&[&xxh3_128(cubin).to_le_bytes(), cubin].concat())
    })
}

#[cfg(test)]
mod tests;
