//! Dry runs, which execute no GPU work and collect the kernels that it requires.

use std::{
    collections::HashSet,
    path::Path,
    sync::{Arc, LazyLock, Mutex, PoisonError},
};

use rayon::prelude::*;

use super::{
    KernelKey, Properties,
    device::Gpu,
    jit::{
        architecture::{ARCHITECTURE_COUNT, ARCHITECTURES},
        cache,
    },
};
use crate::base::{Error, Result, format_choices};

/// The kernels that ops have requested in a dry run and that are not loaded. Clones share the set.
#[derive(Clone)]
pub(crate) struct KernelCollector {
    pub(super) gpu: &'static Gpu,
    kernels: Arc<Mutex<HashSet<KernelKey>>>,
}

impl PartialEq for KernelCollector {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.kernels, &other.kernels)
    }
}

impl KernelCollector {
    pub fn new(gpu: &'static Gpu) -> Self {
        Self { gpu, kernels: Arc::default() }
    }

    /// Creates a collector for compute capability `arch`. It requires no GPU and no driver.
    pub fn for_arch(arch: u32) -> Result<Self> {
        static GPUS: LazyLock<[Gpu; ARCHITECTURE_COUNT]> = LazyLock::new(|| {
            ARCHITECTURES.each_ref().map(|entry| {
                Gpu::from_properties(Properties {
                    name: format!("sm_{}", entry.compute_capability),
                    arch: entry.compute_capability,
                    processors: 128,
                    shared_memory: entry.shared_bytes_per_block,
                })
            })
        });
        let gpu = GPUS.iter().find(|gpu| gpu.properties.arch == arch);
        let expected = || format_choices(&ARCHITECTURES.each_ref().map(|entry| entry.compute_capability));
        gpu.map(Self::new).ok_or_else(|| Error::argument("arch", expected(), arch))
    }

    pub fn record_kernel(&self, kernel: &KernelKey) {
        self.kernels.lock().unwrap_or_else(PoisonError::into_inner).insert(kernel.clone());
    }

    pub fn get_kernels(&self) -> Vec<KernelKey> {
        self.kernels.lock().unwrap_or_else(PoisonError::into_inner).iter().cloned().collect()
    }

    /// Compiles the kernels in parallel, and loads them on the GPU.
    pub fn load_kernels(&self) -> Result<()> {
        let is_missing = |kernel: &&KernelKey| self.gpu.get_loaded_function(kernel).is_none();
        self.get_kernels().par_iter().filter(is_missing).try_for_each(|kernel| self.gpu.load_function(kernel).map(drop))
    }

    /// Compiles the kernels in parallel into `directory`, and returns their number.
    pub fn export_kernels(&self, directory: &Path) -> Result<usize> {
        let (kernels, target) = (self.get_kernels(), self.gpu.compile_target);
        kernels.par_iter().try_for_each(|kernel| cache::export_cubin(directory, kernel, target))?;
        Ok(kernels.len())
    }
}
