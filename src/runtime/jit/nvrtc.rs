//! Loading NVRTC, and compiling kernels with it.
//!
//! The library is loaded here rather than by cudarc, because its major version must not be newer than the driver's,
//! because it must support the GPU's architecture, and because pip installs it outside the loader's path.

use std::{
    collections::BTreeMap,
    env,
    ffi::{CStr, CString, c_char, c_int, c_void},
    path::{Path, PathBuf},
    ptr,
    sync::{Mutex, PoisonError},
};

use libloading::Library;

use super::{architecture::CompileTarget, constants::SHARED_CONSTANTS, kernel::list_sources};
use crate::{
    base::{DType, Error, Result},
    runtime::KernelKey,
};

type Program = *mut c_void;
type StringArray = *const *const c_char;
type GetIntegers = unsafe extern "C" fn(*mut c_int) -> c_int;
type GetSize = unsafe extern "C" fn(Program, *mut usize) -> c_int;
type GetBytes = unsafe extern "C" fn(Program, *mut u8) -> c_int;

struct Nvrtc {
    version: (i32, i32),
    /// The compute capabilities that it compiles for, as 10 × major + minor.
    architectures: Vec<u32>,
    create: unsafe extern "C" fn(*mut Program, *const c_char, *const c_char, c_int, StringArray, StringArray) -> c_int,
    compile: unsafe extern "C" fn(Program, c_int, StringArray) -> c_int,
    destroy: unsafe extern "C" fn(*mut Program) -> c_int,
    log: (GetSize, GetBytes),
    cubin: (GetSize, GetBytes),
    _libraries: (Library, Option<Library>),
}

static SEARCH_DIRECTORIES: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

/// Adds a directory to the NVRTC search path, after `$SPARSEVOX_NVRTC_DIR` and before the loader's path.
pub fn add_nvrtc_folder(directory: impl Into<PathBuf>) {
    let (mut directories, directory) =
        (SEARCH_DIRECTORIES.lock().unwrap_or_else(PoisonError::into_inner), directory.into());
    if !directories.contains(&directory) {
        directories.push(directory);
    }
}

/// Returns the major and minor version of the first NVRTC in the search path, or an error that names the package to
/// install. A GPU that this NVRTC does not support uses the next one that does.
pub fn nvrtc_version() -> Result<(i32, i32)> {
    Ok(Nvrtc::get_or_load(None)?.version)
}

/// Returns the major and minor version of the NVRTC that compiles for compute capability `arch`.
pub(crate) fn get_version_for_arch(arch: u32) -> Result<(i32, i32)> {
    Ok(Nvrtc::get_or_load(Some(arch))?.version)
}

/// Returns the maximum major version of NVRTC whose cubins the driver loads, which is the driver's own major version.
pub(crate) fn get_max_major_version() -> i32 {
    crate::runtime::driver_version().map_or(13, |version| (version / 1000).max(12))
}

impl Nvrtc {
    /// Returns the first NVRTC in the search path that supports compute capability `arch`, if that is specified.
    fn get_or_load(arch: Option<u32>) -> Result<&'static Self> {
        static SELECTED: Mutex<BTreeMap<Option<u32>, &Nvrtc>> = Mutex::new(BTreeMap::new());
        let lock_selected = || SELECTED.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(nvrtc) = lock_selected().get(&arch) {
            return Ok(nvrtc);
        }
        let mut directories: Vec<PathBuf> = env::var_os("SPARSEVOX_NVRTC_DIR").map(PathBuf::from).into_iter().collect();
        directories.extend(SEARCH_DIRECTORIES.lock().unwrap_or_else(PoisonError::into_inner).iter().cloned());
        directories.extend([PathBuf::new(), "/usr/local/cuda/lib64".into()]);
        let nvrtc = Self::find_library(&directories, get_max_major_version(), arch)?;
        Ok(lock_selected().entry(arch).or_insert_with(|| Box::leak(Box::new(nvrtc))))
    }

    /// Loads the first NVRTC in `directories` that supports `arch` and whose major version is at most
    /// `max_major_version`.
    fn find_library(directories: &[PathBuf], max_major_version: i32, arch: Option<u32>) -> Result<Self> {
        let mut rejected = BTreeMap::new();
        for directory in directories {
            for major in (12..=max_major_version).rev() {
                let Ok(nvrtc) = Self::open_library(directory, major) else { continue };
                if arch.is_none_or(|arch| nvrtc.architectures.contains(&arch)) {
                    return Ok(nvrtc);
                }
                rejected.entry(nvrtc.version).or_insert_with(|| nvrtc.describe(directory));
            }
        }
        let package = if max_major_version == 12 { "nvidia-cuda-nvrtc-cu12" } else { "nvidia-cuda-nvrtc" };
        let remedy = match arch.filter(|_| !rejected.is_empty()) {
            Some(arch) => format!(
                "no NVRTC supports compute capability {}.{} (sm_{arch}); found {}: install the latest CUDA \
                 {max_major_version} toolkit, or run `pip install --upgrade {package}`",
                arch / 10,
                arch % 10,
                Vec::from_iter(rejected.into_values()).join(" and ")
            ),
            None => format!(
                "NVRTC was not found (libnvrtc.so.{max_major_version}): install the CUDA {max_major_version} toolkit, \
                 or run `pip install {package}`"
            ),
        };
        Err(Error::Unavailable(format!(
            "{remedy} and set SPARSEVOX_NVRTC_DIR to the directory that contains the library"
        )))
    }

    /// Describes this library for an error message. An empty `directory` is the loader's path.
    fn describe(&self, directory: &Path) -> String {
        let (major, minor) = self.version;
        let location =
            if directory.as_os_str().is_empty() { "the loader's path".into() } else { directory.to_string_lossy() };
        format!("NVRTC {major}.{minor} in {location} (up to sm_{})", self.architectures.iter().max().unwrap_or(&0))
    }

    fn open_library(directory: &Path, major: i32) -> Result<Self, libloading::Error> {
        // SAFETY: the libraries are NVIDIA's, each symbol has the type that nvrtc.h declares, `architectures` has
        // the length that `nvrtcGetNumSupportedArchs` reports, and `_libraries` keeps the symbols loaded.
        unsafe {
            let library = Library::new(directory.join(format!("libnvrtc.so.{major}")))?;
            let mut version = (0, 0);
            library.get::<unsafe extern "C" fn(*mut c_int, *mut c_int) -> c_int>("nvrtcVersion")?(
                &mut version.0,
                &mut version.1,
            );
            let mut architecture_count = 0;
            library.get::<GetIntegers>("nvrtcGetNumSupportedArchs")?(&mut architecture_count);
            let mut architectures = vec![0; architecture_count as usize];
            library.get::<GetIntegers>("nvrtcGetSupportedArchs")?(architectures.as_mut_ptr());
            // NVRTC opens its builtins by soname only, which fails outside the loader's path unless they are loaded.
            let builtins = Library::new(directory.join(format!("libnvrtc-builtins.so.{}.{}", version.0, version.1)));
            Ok(Self {
                version,
                architectures: architectures.into_iter().map(c_int::cast_unsigned).collect(),
                create: *library.get("nvrtcCreateProgram")?,
                compile: *library.get("nvrtcCompileProgram")?,
                destroy: *library.get("nvrtcDestroyProgram")?,
                log: (*library.get("nvrtcGetProgramLogSize")?, *library.get("nvrtcGetProgramLog")?),
                cubin: (*library.get("nvrtcGetCUBINSize")?, *library.get("nvrtcGetCUBIN")?),
                _libraries: (library, builtins.ok()),
            })
        }
    }
}

/// Returns the compiler options for `kernel` on `target`.
pub(crate) fn get_compile_options(kernel: &KernelKey, target: CompileTarget) -> Vec<String> {
    let shared_constants = SHARED_CONSTANTS.iter().copied().chain(target.architecture.get_constants());
    let shared_definitions = shared_constants.map(|(name, value)| format!("{name}={value}"));
    let constants = shared_definitions.chain(kernel.iter_definitions()).map(|definition| format!("-D{definition}"));
    [format!("--gpu-architecture={}", target.get_name()), "--std=c++17".into()].into_iter().chain(constants).collect()
}

struct CStringList(Vec<CString>);

impl CStringList {
    fn new<S: Into<Vec<u8>>>(strings: impl IntoIterator<Item = S>) -> Self {
        Self(strings.into_iter().map(|string| CString::new(string).unwrap_or_default()).collect())
    }

    fn get_pointers(&self) -> Vec<*const c_char> {
        self.0.iter().map(|string| string.as_ptr()).collect()
    }
}

/// # Safety
/// `program` must be a valid handle, and `get_size` and `get_bytes` must query the same output of it.
unsafe fn read_output(program: Program, (get_size, get_bytes): (GetSize, GetBytes)) -> Vec<u8> {
    let mut len = 0;
    // SAFETY: the caller guarantees that `program` is valid, and that `get_bytes` writes the `len` bytes that
    // `get_size` reports.
    unsafe {
        get_size(program, &mut len);
        let mut bytes = vec![0; len];
        get_bytes(program, bytes.as_mut_ptr());
        bytes
    }
}

/// Returns an error if NVRTC `version` lacks an instruction of `kernel`.
pub(super) fn check_version(kernel: &KernelKey, version @ (major, minor): (i32, i32)) -> Result<()> {
    let uses_fp8 =
        ["DTYPE", "OUTPUT_DTYPE"].iter().any(|name| kernel.get_constant(name) == Some(DType::F8E4M3 as usize));
    if uses_fp8 && version < (12, 4) {
        return Err(Error::Unavailable(format!(
            "fp8 requires NVRTC 12.4 or later, found {major}.{minor}: use int8, or set SPARSEVOX_NVRTC_DIR to the \
             directory of a later one"
        )));
    }
    Ok(())
}

pub(crate) fn compile_kernel(kernel: &KernelKey, target: CompileTarget) -> Result<Vec<u8>> {
    let arch = target.device_arch;
    let nvrtc = Nvrtc::get_or_load(Some(arch))?;
    check_version(kernel, nvrtc.version)?;
    // NVRTC gets only the files in the cache key, so an include that the key misses is a compile error.
    let files = list_sources(kernel.path);
    let names = CStringList::new(files.iter().map(|&(name, _)| name));
    let sources = CStringList::new(files.iter().map(|&(_, source)| source));
    let options = CStringList::new(get_compile_options(kernel, target));
    let main_source = CStringList::new([format!("#include \"{}\"", kernel.path)]);
    let (mut program, source_count) = (ptr::null_mut(), files.len() as c_int);
    // SAFETY: each array has as many valid C strings as the count passed with it, and the program is destroyed last.
    let (status, log, cubin) = unsafe {
        let (sources, names) = (sources.get_pointers(), names.get_pointers());
        (nvrtc.create)(
            &mut program,
            main_source.0[0].as_ptr(),
            c"kernel".as_ptr(),
            source_count,
            sources.as_ptr(),
            names.as_ptr(),
        );
        let status = (nvrtc.compile)(program, options.0.len() as c_int, options.get_pointers().as_ptr());
        let outputs = (status, read_output(program, nvrtc.log), read_output(program, nvrtc.cubin));
        (nvrtc.destroy)(&mut program);
        outputs
    };
    if status == 0 {
        return Ok(cubin);
    }
    let (log, (major, minor)) = (CStr::from_bytes_until_nul(&log).unwrap_or_default().to_string_lossy(), nvrtc.version);
    Err(Error::Compile { kernel: format!("{kernel} for sm_{arch} with NVRTC {major}.{minor}"), log: log.into() })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::runtime::jit::architecture::{ARCHITECTURES, MIN_COMPUTE_CAPABILITY};

    #[test]
    fn architecture_table_lists_every_architecture_that_nvrtc_supports() -> Result<()> {
        for &arch in Nvrtc::get_or_load(None)?.architectures.iter().filter(|&&arch| arch >= MIN_COMPUTE_CAPABILITY) {
            assert!(ARCHITECTURES.iter().any(|entry| entry.compute_capability == arch), "sm_{arch}");
        }
        Ok(())
    }

    #[test]
    fn invalid_library_error_names_the_package_for_the_driver_version() -> std::io::Result<()> {
        let directory = tempfile::tempdir()?;
        std::fs::write(directory.path().join("libnvrtc.so.12"), "not a library")?;
        for (max_major_version, install_command) in
            [(12, "`pip install nvidia-cuda-nvrtc-cu12`"), (13, "`pip install nvidia-cuda-nvrtc`")]
        {
            let Err(Error::Unavailable(message)) =
                Nvrtc::find_library(&[directory.path().into()], max_major_version, Some(80))
            else {
                panic!()
            };
            assert!(message.contains(install_command) && message.contains("SPARSEVOX_NVRTC_DIR"), "{message}");
        }
        Ok(())
    }

    #[test]
    fn fp8_requires_nvrtc_12_4() {
        let make_key = |dtype: DType| KernelKey::new("conv/sm80_forward.cu").with("DTYPE", dtype as usize);
        let message = check_version(&make_key(DType::F8E4M3), (12, 3)).unwrap_err().to_string();
        assert!(message.contains("NVRTC 12.4 or later, found 12.3"), "{message}");
        assert!(check_version(&make_key(DType::F8E4M3), (12, 4)).is_ok());
        assert!(check_version(&make_key(DType::I8), (12, 0)).is_ok());
    }

    #[test]
    fn compile_error_contains_the_kernel_and_the_log() {
        let message = compile_kernel(&KernelKey::new("copy/strided.cu").with("RANK", 2), CompileTarget::native(80))
            .unwrap_err()
            .to_string();
        assert!(message.contains("copy/strided.cu RANK=2 for sm_80") && message.contains("UNIT_BYTES"), "{message}");
    }
}
