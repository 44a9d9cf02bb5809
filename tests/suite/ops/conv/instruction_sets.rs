//! Convolution, kernel maps and row ops with each fallback instruction set of the CPU.

use sparsevox::Result;

trials! {
    cpu_only: tests_pass_with_fallback_instruction_sets;
}

/// A process selects its instruction set once, so this test runs the test binary again.
fn tests_pass_with_fallback_instruction_sets() -> Result<()> {
    const FILTERS: [&str; 7] = [
        "ops::conv::ungrouped::",
        "ops::conv::zero_features::",
        "map::",
        "ops::pool::",
        "ops::gather_scatter::",
        "ops::dense::",
        "ops::conv2d::",
    ];
    for (instruction_set, filter) in
        ["avx2", "portable"].into_iter().flat_map(|instruction_set| FILTERS.map(|filter| (instruction_set, filter)))
    {
        let mut command = std::process::Command::new(std::env::current_exe().unwrap());
        let output = command
            .args([filter, "--skip", "::gpu", "--skip", "large_layers"])
            .env("SPARSEVOX_SIMD", instruction_set)
            .output()
            .unwrap();
        let stdout = String::from_utf8_lossy(&output.stdout);
        assert!(output.status.success() && !stdout.contains(" 0 passed"), "{instruction_set}, {filter}: {stdout}");
    }
    Ok(())
}
