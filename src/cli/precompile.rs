//! `sparsevox precompile`.

use std::{io::Write, path::PathBuf};

use super::CommandResult;
use crate::{
    engine::precompile,
    graph::Network,
    launch::OwnedGpu,
    runtime::{
        self,
        jit::{architecture::parse_compute_capability, nvrtc},
    },
};

/// Compile a model's kernels ahead of time. It needs NVRTC, but no GPU.
#[derive(clap::Args)]
pub(super) struct Precompile {
    /// A model file.
    model: PathBuf,
    /// Compute capabilities, such as 8.7, 87 or sm_87 [default: the first GPU's]
    #[arg(long, value_delimiter = ',', value_parser = parse_arch)]
    arch: Vec<u32>,
    /// The output directory. Set SPARSEVOX_CACHE_DIR to it on the target machine [default: this machine's cache]
    #[arg(long, value_name = "DIRECTORY")]
    output: Option<PathBuf>,
}

fn parse_arch(text: &str) -> Result<u32, &'static str> {
    parse_compute_capability(text).ok_or("expected a compute capability, such as 8.7, 87 or sm_87")
}

impl Precompile {
    pub(super) fn run(mut self, stdout: &mut dyn Write) -> CommandResult {
        let network = Network::load(&self.model)?;
        if self.arch.is_empty() {
            let gpu = OwnedGpu::new(0).map_err(|error| format!("--arch is required, because {error}"))?;
            self.arch.push(gpu.device_arch());
        }
        let directory = self
            .output
            .or_else(runtime::cache_folder)
            .ok_or("--output is required, because there is no cache directory")?;
        for arch in self.arch {
            let (kernel_count, (cuda_major, _)) =
                (precompile(&network, arch, &directory)?, nvrtc::get_version_for_arch(arch)?);
            writeln!(
                stdout,
                "sm_{arch}: {kernel_count} kernels in {}, for drivers of CUDA {cuda_major} or later",
                directory.display()
            )?;
        }
        Ok(())
    }
}
