//! Registration of test functions as trials, and control of how they run.

use std::{path::PathBuf, process::Command, sync::LazyLock, thread, time::Duration};

use libtest_mimic::Trial;
use sparsevox::{Context, Result, gpu::OwnedGpu};

/// Defines a module's `list_trials()`. Each entry names a registration function of this file, and lists its tests.
macro_rules! trials {
    ($($register:ident: $($test:ident),+;)+) => {
        pub(crate) fn list_trials() -> Vec<libtest_mimic::Trial> {
            let module = module_path!().trim_start_matches("suite::");
            let mut trials = Vec::new();
            $($(
                let name = format!("{module}::{}", stringify!($test));
                trials.extend($crate::support::harness::$register(name, $test));
            )+)+
            trials
        }
    };
}

/// Defines a parent module's `list_trials()`, which concatenates those of the listed child modules.
macro_rules! child_trials {
    ($($(#[$attribute:meta])* $module:ident),+) => {
        pub(crate) fn list_trials() -> Vec<libtest_mimic::Trial> {
            [$($(#[$attribute])* $module::list_trials()),+].into_iter().flatten().collect()
        }
    };
}

/// Registers a test that takes no context.
pub fn cpu_only(name: String, test: fn() -> Result<()>) -> [Trial; 1] {
    [Trial::test(name, move || Ok(test()?))]
}

/// Registers a test that runs on a new GPU stream. It is ignored without a GPU.
pub fn gpu_only(name: String, test: impl FnOnce(&OwnedGpu) -> Result<()> + Send + 'static) -> [Trial; 1] {
    static HAS_GPU: LazyLock<bool> = LazyLock::new(|| sparsevox::gpu::device_count().is_ok_and(|count| count > 0));
    [Trial::test(name + "::gpu", move || Ok(test(&OwnedGpu::new(0)?)?)).with_ignored_flag(!*HAS_GPU)]
}

/// Registers a test once for the CPU and once for the GPU.
pub fn cpu_and_gpu(name: String, test: impl Fn(Context) -> Result<()> + Copy + Send + 'static) -> [Trial; 2] {
    let [gpu_trial] = gpu_only(name.clone(), move |gpu| test(gpu.into()));
    [Trial::test(name + "::cpu", move || Ok(test(Context::CPU)?)), gpu_trial]
}

/// Registers a test for the CPU and for the GPU with each of 12 seeds.
pub fn with_seeds(name: String, test: fn(Context, &mut fastrand::Rng) -> Result<()>) -> impl Iterator<Item = Trial> {
    (0..12).flat_map(move |seed| {
        cpu_and_gpu(format!("{name}::{seed}"), move |context| test(context, &mut fastrand::Rng::with_seed(seed)))
    })
}

/// Registers a test that reads files under `$SPARSEVOX_TEST_DATA`. It is ignored if the variable is unset.
pub fn with_test_data(name: String, test: fn(PathBuf) -> Result<()>) -> [Trial; 1] {
    let directory = std::env::var_os("SPARSEVOX_TEST_DATA");
    let is_unset = directory.is_none();
    [Trial::test(name, move || Ok(test(directory.unwrap_or_default().into())?)).with_ignored_flag(is_unset)]
}

/// Limits `iteration_count` to `$SPARSEVOX_TEST_REPEATS`, for sanitizers that make launches slow.
pub fn limit_iterations(iteration_count: usize) -> usize {
    std::env::var("SPARSEVOX_TEST_REPEATS").map_or(iteration_count, |limit| iteration_count.min(limit.parse().unwrap()))
}

/// Calls `work` with each index below `thread_count` on a separate thread, and calls `poll` until all have finished.
/// With `$SPARSEVOX_TEST_SERIAL` the threads run sequentially, for sanitizers that fail on concurrent GPU use.
pub fn run_on_threads<T: Send>(
    thread_count: u64,
    work: impl Fn(u64) -> Result<T> + Sync,
    mut poll: impl FnMut() -> Result<()>,
) -> Result<Vec<T>> {
    let (work, is_serial) = (&work, std::env::var_os("SPARSEVOX_TEST_SERIAL").is_some());
    thread::scope(|scope| {
        let threads = (0..thread_count).map(|index| scope.spawn(move || work(index)));
        if is_serial {
            return threads.map(|thread| thread.join().unwrap().and_then(|result| poll().map(|()| result))).collect();
        }
        let threads: Vec<_> = threads.collect();
        while !threads.iter().all(|thread| thread.is_finished()) {
            poll()?;
            thread::sleep(Duration::from_micros(10));
        }
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

/// Asserts that `command`, which starts the test binary, runs the trial `name` and that the trial passes.
#[track_caller]
pub fn assert_trial_passes(command: &mut Command, name: &str) {
    let output = command.args(["--exact", name]).output().unwrap();
    assert!(output.status.success() && String::from_utf8_lossy(&output.stdout).contains("1 passed"), "{output:?}");
}
