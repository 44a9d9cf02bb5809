//! Selection of an NVRTC that supports the GPU, with a mock driver whose GPU 0 is sm_999 and whose GPU 1 is sm_80.

use std::{env, path::PathBuf, process::Command};

use sparsevox::{Backend, Device, Result, gpu};

use super::mocks::{build_driver, build_library, get_mock_driver_version, make_child_command, make_layer};
use crate::support::{assertions::assert_error_contains, harness::assert_trial_passes};

trials! {
    cpu_only: first_nvrtc_that_supports_the_gpu_is_selected;
}

fn run_info() -> String {
    String::from_utf8(Command::new(env!("CARGO_BIN_EXE_sparsevox")).arg("info").output().unwrap().stdout).unwrap()
}

/// Two child processes share a kernel cache. The first has a CUDA 13 driver, and the second a CUDA 12 driver.
fn first_nvrtc_that_supports_the_gpu_is_selected() -> Result<()> {
    match get_mock_driver_version().as_deref() {
        Some("13000") => return check_selection(),
        Some(_) => return check_cache_without_nvrtc(),
        None => {}
    }
    let directory = tempfile::tempdir().unwrap();
    let [unsupported, supported, cache] = ["unsupported", "supported", "cache"].map(|name| directory.path().join(name));
    build_driver(directory.path(), "mock_libcuda_future.c");
    build_library(&unsupported, "libnvrtc.so.13", &["mock_libnvrtc.c", "-DMAJOR=13", "-DMINOR=77", "-DMAX_ARCH=90"]);
    build_library(&supported, "libnvrtc.so.12", &["mock_libnvrtc.c", "-DMAJOR=12", "-DMINOR=99", "-DMAX_ARCH=999"]);
    for driver_version in ["13000", "12000"] {
        let mut command = make_child_command(directory.path(), driver_version);
        command.envs([("SPARSEVOX_NVRTC_DIR", &unsupported), ("SPARSEVOX_CACHE_DIR", &cache)]);
        assert_trial_passes(&mut command, "runtime::nvrtc::first_nvrtc_that_supports_the_gpu_is_selected");
    }
    Ok(())
}

fn check_selection() -> Result<()> {
    let unsupported = PathBuf::from(env::var_os("SPARSEVOX_NVRTC_DIR").unwrap());
    let found = format!("NVRTC 13.77 in {} (up to sm_90)", unsupported.display());
    let expected = ["compute capability 99.9 (sm_999)", &found, "`pip install --upgrade nvidia-cuda-nvrtc`"];
    let backend = Backend::new(Device::Cuda(0))?;
    assert_error_contains(make_layer(backend.context()), &expected);
    let Backend::Cpu(Some(reason)) = Backend::auto() else { panic!("expected a fallback to the CPU") };
    assert_error_contains(Err::<(), _>(reason), &expected);
    let info = run_info();
    for line in ["default    cpu", "NVRTC      13.77 for sm_80", "NVRTC      unavailable: no NVRTC supports"] {
        assert!(info.contains(line), "{info}");
    }

    gpu::add_nvrtc_folder(unsupported.with_file_name("supported"));
    assert_eq!(Backend::auto().context().device(), Device::Cuda(0));
    make_layer(backend.context())?;
    assert_eq!(gpu::nvrtc_version()?, (13, 77));
    Ok(())
}

/// A CUDA 12 driver reads the entries only if their keys have the version of the NVRTC that compiled them.
fn check_cache_without_nvrtc() -> Result<()> {
    assert_eq!(Backend::auto().context().device(), Device::Cpu);
    make_layer(Backend::new(Device::Cuda(0))?.context()).map(drop)
}
