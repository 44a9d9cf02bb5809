//! Builds the mock libraries in `tests/data/`, for trials that load them in a child process.

use std::{
    env, fs,
    path::Path,
    process::Command,
    sync::atomic::{AtomicI32, Ordering},
};

use sparsevox::{Context, DType, Geometry, KernelMap, Result, Sites, Tensor};

const DRIVER_VERSION_VARIABLE: &str = "MOCK_DRIVER_VERSION";
const SOURCES: [(&str, &str); 4] = [
    ("mock_libcuda.c", include_str!("../../data/mock_libcuda.c")),
    ("mock_libcuda_future.c", include_str!("../../data/mock_libcuda_future.c")),
    ("mock_libcuda_stub.c", include_str!("../../data/mock_libcuda_stub.c")),
    ("mock_libnvrtc.c", include_str!("../../data/mock_libnvrtc.c")),
];

/// Builds the shared library `name` in `directory`. `arguments` are a file of `SOURCES` and any compiler options.
pub fn build_library(directory: &Path, name: &str, arguments: &[&str]) {
    fs::create_dir_all(directory).unwrap();
    for (file_name, source) in SOURCES {
        fs::write(directory.join(file_name), source).unwrap();
    }
    let status =
        Command::new("cc").args(["-shared", "-fPIC", "-o", name]).args(arguments).current_dir(directory).status();
    assert!(status.unwrap().success());
}

/// Builds the mock driver `source` in `directory`, under both file names that a real driver has.
pub fn build_driver(directory: &Path, source: &str) {
    build_library(directory, "libcuda.so.1", &[source]);
    std::os::unix::fs::symlink("libcuda.so.1", directory.join("libcuda.so")).unwrap();
}

/// Returns a command that runs this executable with the mock driver in `directory`, which reports `driver_version`.
pub fn make_child_command(directory: &Path, driver_version: &str) -> Command {
    let path = format!("{}:{}", directory.display(), env::var("LD_LIBRARY_PATH").unwrap_or_default());
    let mut command = Command::new(env::current_exe().unwrap());
    command.envs([(DRIVER_VERSION_VARIABLE, driver_version), ("LD_LIBRARY_PATH", &path)]);
    command.env_remove("SPARSEVOX_EMULATE_ARCH");
    command
}

/// Returns the mock driver's version in a child process of [`make_child_command`], and `None` in any other process.
pub fn get_mock_driver_version() -> Option<String> {
    env::var(DRIVER_VERSION_VARIABLE).ok()
}

/// Returns the value of the loaded mock driver's variable `name`.
pub fn read_mock_variable(name: &str) -> i32 {
    // SAFETY: the mock is already loaded, and each variable that it exports is an atomic `int`.
    unsafe {
        let library = libloading::Library::new("libcuda.so.1").unwrap();
        (**library.get::<*const AtomicI32>(name).unwrap()).load(Ordering::SeqCst)
    }
}

/// Returns the features, the weight and the kernel map of a small layer.
pub fn make_layer(context: Context) -> Result<([Tensor; 2], KernelMap)> {
    let zeros = |dtype, shape: &[usize]| Tensor::zeros(&context, dtype, shape);
    let sites = Sites::new(context, zeros(DType::I32, &[5, 4])?.view()?, 1, &[8; 3])?;
    let map = KernelMap::new(context, &sites, &sites, &Geometry::submanifold(&[3; 3])?)?;
    Ok(([zeros(DType::F16, &[5, 16])?, zeros(DType::F16, &[16, 27, 16])?], map))
}
