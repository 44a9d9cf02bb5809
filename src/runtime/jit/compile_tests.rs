//! Helpers for tests that compile kernels, which requires NVRTC but no GPU.

use std::{collections::HashSet, env};

use rayon::prelude::*;

use super::{
    architecture::{ARCHITECTURES, Architecture, CompileTarget, parse_compute_capability},
    cubin::Cubin,
    nvrtc::{check_version, get_version_for_arch},
};
use crate::{
    base::DType,
    runtime::{KernelCache, KernelKey},
};

/// One compute capability of each GPU generation.
pub(crate) const TEST_ARCHITECTURES: &[u32] = &[75, 80, 90, 120];

pub(crate) fn compile_for_test(kernel: &KernelKey, arch: u32) -> Vec<u8> {
    KernelCache::from_env()
        .get_or_compile(kernel, CompileTarget::native(arch))
        .unwrap_or_else(|error| panic!("{error}"))
}

pub(crate) fn assert_compiles(kernels: &[KernelKey], architectures: &[u32]) {
    kernels.par_iter().for_each(|kernel| {
        for &arch in architectures {
            assert!(compile_for_test(kernel, arch).starts_with(b"\x7fELF"), "{kernel}");
        }
    });
}

fn get_assumed_block_count(kernel: &KernelKey) -> usize {
    kernel.get_constant("MIN_BLOCKS_PER_SM").unwrap_or(1)
}

/// Returns a description of the problem if the cubin misses its assumed occupancy or spills in its main loop.
fn find_resource_problem(kernel: &KernelKey, architecture: &Architecture) -> Option<String> {
    let arch = architecture.compute_capability;
    let bytes = compile_for_test(kernel, arch);
    let cubin = Cubin::parse(&bytes, kernel, arch);
    let (register_count, spill_count) = (cubin.get_registers_per_thread(), cubin.count_main_loop_spills());
    let shared_bytes = cubin.get_static_shared_bytes() + kernel.shared_bytes();
    let block_count = architecture.count_resident_blocks(cubin.get_block_size(), register_count, shared_bytes);
    // Where they were tuned, these kernels have more warps at the cost of a few spills.
    let is_16_bit = kernel.get_constant("DTYPE").is_some_and(|dtype| dtype >= DType::F16 as usize);
    let may_spill = architecture.is_tuned && (!is_16_bit || kernel.path == "conv/sm80_forward_smem_weights.cu");
    (block_count < get_assumed_block_count(kernel) || spill_count > 0 && !may_spill).then(|| {
        format!(
            "sm_{arch} {kernel}: {block_count} blocks per SM with {register_count} registers and {shared_bytes} bytes \
             of shared memory, and {spill_count} local-memory accesses in the main loop"
        )
    })
}

/// Asserts that the kernels that `list_kernels` selects for an architecture compile, reach `MIN_BLOCKS_PER_SM`, and do
/// not spill in their main loops. Of those that differ only in their channel and tap counts, it checks the first.
///
/// It checks the dynamic shared memory of all, and compiles a seeded sample of `sample_size`. If
/// `$SPARSEVOX_TEST_ARCHITECTURES` is `all` or a list such as `75,86`, it compiles every one for those architectures.
pub(crate) fn assert_configurations_fit(
    sample_size: usize,
    list_kernels: impl Fn(&'static Architecture) -> Vec<KernelKey>,
) {
    let mut cases = Vec::new();
    for architecture in &ARCHITECTURES {
        let (arch, mut configurations) = (architecture.compute_capability, HashSet::new());
        let version = get_version_for_arch(arch).ok();
        for kernel in list_kernels(architecture) {
            let budget = architecture.get_shared_budget(get_assumed_block_count(&kernel));
            assert!(kernel.shared_bytes() <= budget, "sm_{arch} {kernel}: expected at most {budget} SHARED_BYTES");
            let mut configuration = kernel.clone();
            configuration.constants.retain(|(name, _)| !["C_IN", "C_OUT", "NUM_TAPS"].contains(name));
            let is_compilable = version.is_some_and(|version| check_version(&kernel, version).is_ok());
            if is_compilable && configurations.insert(configuration) {
                cases.push((kernel, architecture));
            }
        }
    }
    match env::var("SPARSEVOX_TEST_ARCHITECTURES").as_deref() {
        Ok("all") => {}
        Ok(list) => {
            let selected = Vec::from_iter(list.split(',').map(|text| parse_compute_capability(text).expect(text)));
            cases.retain(|(_, architecture)| selected.contains(&architecture.compute_capability));
        }
        Err(_) => {
            fastrand::Rng::with_seed(0).shuffle(&mut cases);
            cases.truncate(sample_size);
        }
    }
    assert!(!cases.is_empty(), "no NVRTC supports the selected architectures");
    let problems: Vec<_> =
        cases.par_iter().filter_map(|(kernel, architecture)| find_resource_problem(kernel, architecture)).collect();
    println!("compiled {} configurations", cases.len());
    assert!(problems.is_empty(), "{}", problems.join("\n"));
}
