//! `sparsevox info`.

use std::{collections::BTreeSet, fs, io::Write};

use super::CommandResult;
use crate::{
    base::Result,
    launch::{Backend, OwnedGpu},
    runtime::{self, jit::nvrtc},
};

pub(super) fn print_info(stdout: &mut dyn Write) -> CommandResult {
    let mut print_line = |name: &str, value: Result<String>| {
        writeln!(stdout, "{name:<10} {}", value.unwrap_or_else(|error| format!("unavailable: {error}")))
    };
    print_line("sparsevox", Ok(env!("CARGO_PKG_VERSION").into()))?;
    print_line("default", Ok(Backend::auto().to_string()))?;
    let driver = runtime::driver_version().and_then(|version| Ok((version, runtime::device_count()?)));
    let device_count = driver.as_ref().map_or(0, |&(_, device_count)| device_count);
    print_line("driver", driver.map(|(version, _)| format!("CUDA {}.{}", version / 1000, version % 1000 / 10)))?;
    let mut architectures = BTreeSet::new();
    for ordinal in 0..device_count {
        let gpu = OwnedGpu::new(ordinal);
        architectures.extend(gpu.iter().map(OwnedGpu::device_arch));
        print_line(&format!("cuda:{ordinal}"), gpu.map(|gpu| describe_gpu(gpu.properties())))?;
    }
    if architectures.is_empty() {
        print_line("NVRTC", runtime::nvrtc_version().map(|(major, minor)| format!("{major}.{minor}")))?;
    }
    for arch in architectures {
        let version = nvrtc::get_version_for_arch(arch);
        print_line("NVRTC", version.map(|(major, minor)| format!("{major}.{minor} for sm_{arch}")))?;
    }
    print_line("cache", Ok(describe_cache()))?;
    let las_extensions = if cfg!(feature = "las") { " .las .laz" } else { "" };
    Ok(print_line("formats", Ok(format!(".bin .npy .ply .pcd{las_extensions}")))?)
}

fn describe_gpu(runtime::Properties { name, arch, processors, .. }: &runtime::Properties) -> String {
    format!("{name}, compute capability {}.{}, {processors} multiprocessors", arch / 10, arch % 10)
}

fn describe_cache() -> String {
    let Some(directory) = runtime::cache_folder() else {
        return "none: set SPARSEVOX_CACHE_DIR to cache kernels".into();
    };
    let entries = fs::read_dir(&directory).into_iter().flatten().flatten();
    let kernels = entries.filter(|entry| entry.path().extension().is_some_and(|extension| extension == "cubin"));
    let sizes: Vec<u64> = kernels.filter_map(|entry| Some(entry.metadata().ok()?.len())).collect();
    format!("{} ({} kernels, {:.1} MB)", directory.display(), sizes.len(), sizes.iter().sum::<u64>() as f64 / 1e6)
}
