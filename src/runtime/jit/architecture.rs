//! The resources, instructions and relative rates of each GPU architecture.

/// The unit in which shared memory is allocated to a block, on the architecture with the largest one.
pub(crate) const SHARED_MEMORY_GRANULARITY: usize = 256;

/// Everything that kernel selection and compilation know about a GPU, except its number of SMs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Architecture {
    /// 10 × major + minor.
    pub compute_capability: u32,
    /// The maximum static and dynamic shared memory of one block, in bytes.
    pub shared_bytes_per_block: usize,
    /// It exceeds `shared_bytes_per_block` by the bytes that the driver reserves for each block.
    pub shared_bytes_per_sm: usize,
    pub threads_per_sm: usize,
    pub blocks_per_sm: usize,
    /// Whether it has `cp.async`, `redux.sync`, packed conversions, and `mma.sync` for m16n8k16, bf16, TF32 and f64.
    pub has_sm80_instructions: bool,
    /// Whether it has conversions and `mma.sync` for e4m3.
    pub has_fp8: bool,
    /// Whether `mma.sync` converts e4m3 operands to f16, because only other instructions multiply them.
    pub converts_fp8_operands: bool,
    /// Whether it runs the `sm90_*` kernels, which use `wgmma` and TMA.
    pub has_wgmma: bool,
    /// Whether its kernels use programmatic dependent launch.
    pub has_dependent_launch: bool,
    /// The peak rate of TF32 products as a multiple of that of f32 FMA, rounded down, on its slowest product.
    pub relative_tf32_rate: usize,
    /// Whether tests on hardware have shown that tensor cores ignore the low 13 bits of a TF32 operand.
    pub truncates_tf32: bool,
    /// Whether the heuristics were tuned by timing on its hardware. Otherwise they avoid every register spill.
    pub is_tuned: bool,
}

const SM75: Architecture = Architecture {
    compute_capability: 75,
    shared_bytes_per_block: 64 << 10,
    shared_bytes_per_sm: 64 << 10,
    threads_per_sm: 1024,
    blocks_per_sm: 16,
    has_sm80_instructions: false,
    has_fp8: false,
    converts_fp8_operands: false,
    has_wgmma: false,
    has_dependent_launch: false,
    relative_tf32_rate: 0,
    truncates_tf32: false,
    is_tuned: false,
};

const SM80: Architecture = Architecture {
    compute_capability: 80,
    shared_bytes_per_block: 163 << 10,
    shared_bytes_per_sm: 164 << 10,
    threads_per_sm: 2048,
    blocks_per_sm: 32,
    has_sm80_instructions: true,
    relative_tf32_rate: 8,
    ..SM75
};

const SM86: Architecture = Architecture {
    compute_capability: 86,
    shared_bytes_per_block: 99 << 10,
    shared_bytes_per_sm: 100 << 10,
    threads_per_sm: 1536,
    blocks_per_sm: 16,
    relative_tf32_rate: 1,
    ..SM80
};

const SM100: Architecture = Architecture {
    compute_capability: 100,
    shared_bytes_per_block: 227 << 10,
    shared_bytes_per_sm: 228 << 10,
    has_fp8: true,
    converts_fp8_operands: true,
    ..SM80
};

pub(crate) const ARCHITECTURE_COUNT: usize = 14;

/// Every architecture from 7.5 that NVRTC 12.0 to 13.5 supports, in ascending order. The rates from 10.0 to 11.0, and
/// the threads and blocks of 10.7, are lower bounds.
pub(crate) static ARCHITECTURES: [Architecture; ARCHITECTURE_COUNT] = [
    SM75,
    SM80,
    SM86,
    Architecture { compute_capability: 87, threads_per_sm: 1536, blocks_per_sm: 16, relative_tf32_rate: 4, ..SM80 },
    Architecture { compute_capability: 88, ..SM86 },
    Architecture { compute_capability: 89, blocks_per_sm: 24, has_fp8: true, ..SM86 },
    Architecture {
        compute_capability: 90,
        has_wgmma: true,
        has_dependent_launch: true,
        relative_tf32_rate: 7,
        truncates_tf32: true,
        is_tuned: true,
        ..SM100
    },
    SM100,
    Architecture { compute_capability: 101, threads_per_sm: 1536, blocks_per_sm: 24, ..SM100 },
    Architecture { compute_capability: 103, ..SM100 },
    Architecture { compute_capability: 107, threads_per_sm: 1024, blocks_per_sm: 16, ..SM100 },
    Architecture { compute_capability: 110, threads_per_sm: 1536, blocks_per_sm: 24, ..SM100 },
    Architecture { compute_capability: 120, blocks_per_sm: 24, has_fp8: true, ..SM86 },
    Architecture { compute_capability: 121, blocks_per_sm: 24, has_fp8: true, ..SM86 },
];

pub(crate) const MIN_COMPUTE_CAPABILITY: u32 = SM75.compute_capability;

impl Architecture {
    pub fn find(compute_capability: u32) -> Option<&'static Self> {
        ARCHITECTURES.iter().find(|entry| entry.compute_capability == compute_capability)
    }

    /// A GPU that is not listed is described as sm_86, which has the least resources since sm_80.
    pub fn get_or_default(compute_capability: u32) -> &'static Self {
        Self::find(compute_capability).unwrap_or(&SM86)
    }

    /// Whether FMA is at least as fast as the three TF32 products that an f32 product takes.
    pub fn prefers_fma(&self) -> bool {
        self.relative_tf32_rate <= 3
    }

    fn get_reserved_bytes(&self) -> usize {
        self.shared_bytes_per_sm - self.shared_bytes_per_block
    }

    /// Returns the maximum static and dynamic shared memory with which `block_count` blocks fit on an SM.
    pub fn get_shared_budget(&self, block_count: usize) -> usize {
        self.shared_bytes_per_sm / block_count / SHARED_MEMORY_GRANULARITY * SHARED_MEMORY_GRANULARITY
            - self.get_reserved_bytes()
    }

    /// Returns the number of blocks that an SM runs concurrently. `shared_bytes` is static and dynamic shared memory.
    pub fn count_resident_blocks(&self, block_size: usize, registers_per_thread: usize, shared_bytes: usize) -> usize {
        // Each of an SM's 4 partitions has 512 registers per lane, which it allocates in units of 8.
        let max_warp_count =
            (4 * (512 / registers_per_thread.max(1).next_multiple_of(8))).min(self.threads_per_sm / 32);
        let allocated_bytes = (shared_bytes + self.get_reserved_bytes()).next_multiple_of(SHARED_MEMORY_GRANULARITY);
        (max_warp_count / block_size.div_ceil(32))
            .min(self.shared_bytes_per_sm / allocated_bytes.max(1))
            .min(self.blocks_per_sm)
    }

    /// Returns the `-D` options that describe this architecture to every kernel.
    pub(super) fn get_constants(&self) -> [(&'static str, usize); 5] {
        [
            ("THREADS_PER_SM", self.threads_per_sm),
            ("HAS_SM80_INSTRUCTIONS", self.has_sm80_instructions.into()),
            ("HAS_DEPENDENT_LAUNCH", self.has_dependent_launch.into()),
            ("PREFERS_FMA", self.prefers_fma().into()),
            ("TRUNCATES_TF32", self.truncates_tf32.into()),
        ]
    }
}

/// What a kernel is compiled for.
#[derive(Clone, Copy, Debug)]
pub(crate) struct CompileTarget {
    /// The compute capability of the GPU that runs the machine code.
    pub device_arch: u32,
    /// The architecture whose instructions and resources the kernel uses. An emulated one differs from the GPU's.
    pub architecture: &'static Architecture,
}

impl CompileTarget {
    pub fn native(device_arch: u32) -> Self {
        Self { device_arch, architecture: Architecture::get_or_default(device_arch) }
    }

    /// Returns NVRTC's name for the target. `wgmma` requires the architecture-specific one, which has the suffix `a`.
    pub(super) fn get_name(&self) -> String {
        format!("sm_{}{}", self.device_arch, if self.architecture.has_wgmma { "a" } else { "" })
    }
}

/// Parses a compute capability such as `8.7`, `87` or `sm_87`.
pub(crate) fn parse_compute_capability(text: &str) -> Option<u32> {
    text.trim_start_matches("sm_").trim_end_matches('a').replacen('.', "", 1).parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn resident_blocks_are_limited_by_each_resource() {
        assert_eq!(SM86.count_resident_blocks(128, 32, 60 << 10), 1);
        assert_eq!(SM86.count_resident_blocks(128, 32, 49 << 10), 2);
        assert_eq!(SM86.count_resident_blocks(256, 32, 0), 6);
        assert_eq!(SM86.count_resident_blocks(32, 32, 0), 16);
        assert_eq!(SM80.count_resident_blocks(256, 129, 0), 1);
        assert_eq!(SM75.count_resident_blocks(256, 128, 32 << 10), 2);
        assert_eq!(SM75.count_resident_blocks(256, 32, 65 << 10), 0);
    }

    #[test]
    fn shared_budget_is_the_maximum_for_its_block_count() {
        for architecture in &ARCHITECTURES {
            for block_count in 1..=8 {
                let budget = architecture.get_shared_budget(block_count);
                assert_eq!(architecture.count_resident_blocks(32, 32, budget), block_count);
                assert_eq!(architecture.count_resident_blocks(32, 32, budget + 1), block_count - 1);
            }
        }
    }
}
