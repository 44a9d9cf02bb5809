//! The part of the build script that feature `torch` needs.

use std::{env, path::PathBuf};

/// Compiles `bridge.cpp` against the libtorch that torch-sys found, and defines `WITHOUT_CUDA` if that is CPU-only.
pub fn build() {
    println!("cargo::rerun-if-changed=src/interop/torch/bridge.cpp");
    println!("cargo::rerun-if-env-changed=LIBTORCH_INCLUDE");
    // With tch's `doc-only` there is no libtorch, and nothing is linked.
    let Some(library_directory) = env::var_os("DEP_TCH_LIBTORCH_LIB").map(PathBuf::from) else { return };
    let root_directory = env::var_os("LIBTORCH_INCLUDE").map_or_else(|| library_directory.join(".."), PathBuf::from);
    let mut build = cc::Build::new();
    if !library_directory.join("libtorch_cuda.so").exists() {
        build.define("WITHOUT_CUDA", None);
    }
    build.cpp(true).std("c++20").warnings(false).include(root_directory.join("include"));
    build.file("src/interop/torch/bridge.cpp").compile("sparsevox_torch");
}
