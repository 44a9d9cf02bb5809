//! Running a GPU as another architecture: with that one's kernel selection, instructions and occupancy.

use std::{env, ffi::OsStr};

use super::jit::architecture::{ARCHITECTURES, Architecture, SHARED_MEMORY_GRANULARITY, parse_compute_capability};
use crate::base::{Error, Result, format_choices};

const VARIABLE: &str = "SPARSEVOX_EMULATE_ARCH";

/// Returns the architecture that `$SPARSEVOX_EMULATE_ARCH` selects for a GPU of compute capability `device_arch`,
/// unless the variable is unset or empty, or names the GPU's own.
pub(super) fn get_emulated_architecture(device_arch: u32) -> Result<Option<&'static Architecture>> {
    let setting = env::var_os(VARIABLE).filter(|setting| !setting.is_empty());
    let architecture = setting.map(|setting| parse_setting(&setting, device_arch)).transpose()?;
    Ok(architecture.filter(|architecture| architecture.compute_capability != device_arch))
}

fn parse_setting(setting: &OsStr, device_arch: u32) -> Result<&'static Architecture> {
    let device = Architecture::get_or_default(device_arch);
    let candidates = ARCHITECTURES.iter().filter(|candidate| {
        candidate.shared_bytes_per_sm <= device.shared_bytes_per_sm
            && candidate.threads_per_sm <= device.threads_per_sm
            && candidate.has_sm80_instructions <= device.has_sm80_instructions
            && candidate.has_fp8 <= device.has_fp8
            && candidate.has_wgmma <= device.has_wgmma
    });
    let requested = setting.to_str().and_then(parse_compute_capability);
    candidates.clone().find(|candidate| Some(candidate.compute_capability) == requested).ok_or_else(|| {
        let choices = format_choices(&Vec::from_iter(candidates.map(|candidate| candidate.compute_capability)));
        let expected = format!("a compute capability that an sm_{device_arch} GPU can emulate ({choices})");
        Error::argument(VARIABLE, expected, format!("{setting:?}"))
    })
}

/// Returns the least dynamic shared memory with which an SM of `device` runs at most `block_count` blocks.
pub(super) fn get_padded_shared_bytes(device: &Architecture, block_count: usize, static_bytes: usize) -> usize {
    (device.get_shared_budget(block_count + 1) + SHARED_MEMORY_GRANULARITY).saturating_sub(static_bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn setting_accepts_only_architectures_that_the_gpu_can_emulate() {
        for setting in ["86", "8.6", "sm_86"] {
            assert_eq!(parse_setting(setting.as_ref(), 90).unwrap().compute_capability, 86);
        }
        for (setting, device_arch) in [("hopper", 90), ("70", 90), ("90", 100), ("80", 86), ("86", 75)] {
            let message = parse_setting(setting.as_ref(), device_arch).unwrap_err().to_string();
            assert!([VARIABLE, setting, "(75"].iter().all(|part| message.contains(part)), "{message}");
        }
    }

    #[test]
    fn padding_leaves_exactly_the_requested_blocks() {
        let hopper = Architecture::get_or_default(90);
        for block_count in 1..=24 {
            let shared_bytes = 516 + get_padded_shared_bytes(hopper, block_count, 516);
            assert_eq!(hopper.count_resident_blocks(32, 32, shared_bytes), block_count);
        }
    }
}
