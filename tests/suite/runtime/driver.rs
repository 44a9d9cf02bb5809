//! Multiple, unsupported and emulated GPUs, and old and stub drivers, with the mocks in `tests/data/`. No kernel runs.

use std::{fs, path::Path, process::Command};

use cudarc::driver::result::ctx;
use sparsevox::{
    Backend, Context, DType, Device, Engine, Geometry, Result, Tensor,
    gpu::OwnedGpu,
    net::Output,
    ops::{self, Upcoming},
};

use super::mocks::{
    build_driver, build_library, get_mock_driver_version, make_child_command, make_layer, read_mock_variable,
};
use crate::support::{
    assertions::assert_error_contains, harness::assert_trial_passes, network_reference::HostInput,
    prune_union_reference::build_prune_union_network,
};

trials! {
    cpu_only: ops_use_the_device_of_their_context, unsupported_devices_are_rejected, old_driver_is_rejected,
        gpu_without_memory_pools_allocates_and_frees, turing_rejects_bf16_convolutions, stub_library_is_bypassed,
        stub_library_without_a_driver_is_rejected, emulation_limits_occupancy, invalid_emulation_is_rejected;
}

/// Runs the trial `test` in a child process with the mock driver and returns false. Returns true in that child process.
fn rerun_with_mock_driver(test: &str, version: &str) -> bool {
    rerun_with_setup(test, version, |_, _| {})
}

/// Like [`rerun_with_mock_driver`]. `set_up` receives the driver's directory and the child's command.
fn rerun_with_setup(test: &str, version: &str, set_up: impl FnOnce(&Path, &mut Command)) -> bool {
    if get_mock_driver_version().is_some() {
        return true;
    }
    let directory = tempfile::tempdir().unwrap();
    build_driver(directory.path(), "mock_libcuda.c");
    let mut command = make_child_command(directory.path(), version);
    set_up(directory.path(), &mut command);
    assert_trial_passes(&mut command, &format!("runtime::driver::{test}"));
    false
}

fn ops_use_the_device_of_their_context() -> Result<()> {
    if !rerun_with_mock_driver("ops_use_the_device_of_their_context", "13000") {
        return Ok(());
    }
    let gpus = [OwnedGpu::new(0)?, OwnedGpu::new(1)?];
    assert_eq!(ctx::get_current()?, None);
    gpus[0].cudarc().context().bind_to_thread()?;
    let (current, [first, second]) = (ctx::get_current()?, gpus.each_ref().map(Context::from));
    let (([x0, w0], map0), ([x1, w1], map1)) = (make_layer(first)?, make_layer(second)?);
    let conv =
        |context, x: &Tensor, w: &Tensor, map| ops::conv(context, x.erased(), w.erased(), map, &Default::default());
    assert_eq!(conv(first, &x0, &w0, &map0)?.device(), Device::Cuda(0));
    assert_eq!(conv(second, &x1, &w1, &map1)?.device(), Device::Cuda(1));
    for (name, x, w, map) in [("features", &x0, &w1, &map1), ("weight", &x1, &w0, &map1), ("map", &x1, &w1, &map0)] {
        assert_error_contains(conv(second, x, w, map), &[name, "cuda:0", "cuda:1"]);
    }

    let geometry = Geometry::strided(&[2; 3], &[2; 3], &[0; 3])?;
    ops::prepare(
        &gpus[1],
        &[Upcoming { geometry, dtype: DType::F16, channels: [16, 16], groups: 4, gradients: true }],
    )?;

    let (mut engine, input) =
        (Engine::new(Device::Cuda(1), &build_prune_union_network(DType::F16)?)?, HostInput::random(0, 9));
    assert_error_contains(
        engine.reserve(first, input.to_device(first, DType::F16)?.as_frame(), 1.0),
        &["cuda:1", "cuda:0"],
    );
    let input = input.to_device(second, DType::F16)?;
    engine.reserve(second, input.as_frame(), 1.0)?;
    let mut outputs = engine.buffers(second)?;
    let mut status = Tensor::zeros(&second, DType::I32, &[1 + outputs.len()])?;
    let mut targets = outputs.iter_mut().map(Output::target).collect::<Result<Vec<_>>>()?;
    engine.enqueue(&gpus[1], input.as_frame(), None, &mut targets, status.view_mut()?)?;
    drop((engine, outputs, x1, map1));
    assert_eq!(ctx::get_current()?, current);
    Ok(())
}

fn unsupported_devices_are_rejected() -> Result<()> {
    if rerun_with_mock_driver("unsupported_devices_are_rejected", "13000") {
        assert_error_contains(Backend::new(Device::Cuda(2)), &["Volta", "7.0", "7.5"]);
        assert_error_contains(make_layer((&OwnedGpu::new(3)?).into()), &["sm_999", "NVRTC"]);
        assert_error_contains(Backend::new(Device::Cuda(5)), &["5 GPUs", "cuda:5"]);
        assert_eq!(ctx::get_current()?, None);
        make_layer((&OwnedGpu::new(0)?).into())?;
    }
    Ok(())
}

fn old_driver_is_rejected() -> Result<()> {
    if rerun_with_mock_driver("old_driver_is_rejected", "11080") {
        assert_error_contains(Backend::new(Device::Cuda(0)), &["CUDA 11.8", "driver 525"]);
        assert_eq!(Backend::auto().context().device(), Device::Cpu);
    }
    Ok(())
}

fn gpu_without_memory_pools_allocates_and_frees() -> Result<()> {
    if rerun_with_mock_driver("gpu_without_memory_pools_allocates_and_frees", "13000") {
        let gpu = OwnedGpu::new(4)?;
        let ([features, weight], map) = make_layer((&gpu).into())?;
        let block_count = read_mock_variable("mock_unpooled_block_count");
        let output = ops::conv((&gpu).into(), features.erased(), weight.erased(), &map, &Default::default())?;
        assert_eq!(read_mock_variable("mock_unpooled_block_count"), block_count + 1);
        drop(output);
        assert_eq!(read_mock_variable("mock_unpooled_block_count"), block_count);
    }
    Ok(())
}

fn turing_rejects_bf16_convolutions() -> Result<()> {
    if rerun_with_mock_driver("turing_rejects_bf16_convolutions", "13000") {
        let gpu = OwnedGpu::new(4)?;
        let context = Context::from(&gpu);
        let (tensors, map) = make_layer(context)?;
        let [features, weight] = tensors.map(|tensor| Tensor::zeros(&context, DType::BF16, tensor.shape()).unwrap());
        let result = ops::conv(context, features.erased(), weight.erased(), &map, &Default::default());
        assert_error_contains(result, &["features", "sm_75", "got bfloat16"]);
    }
    Ok(())
}

/// Replaces the file `name` in `directory` with a stub that has the driver's soname, as the toolkit's has.
fn install_stub(directory: &Path, name: &str) {
    fs::remove_file(directory.join(name)).unwrap();
    build_library(directory, name, &["mock_libcuda_stub.c", "-Wl,-soname,libcuda.so.1"]);
}

fn stub_library_is_bypassed() -> Result<()> {
    if rerun_with_setup("stub_library_is_bypassed", "13000", |directory, _| install_stub(directory, "libcuda.so")) {
        assert_eq!(sparsevox::gpu::driver_version()?, 13000);
        make_layer((&OwnedGpu::new(0)?).into())?;
    }
    Ok(())
}

fn stub_library_without_a_driver_is_rejected() -> Result<()> {
    let set_up = |directory: &Path, _: &mut Command| install_stub(directory, "libcuda.so.1");
    if rerun_with_setup("stub_library_without_a_driver_is_rejected", "13000", set_up) {
        assert_error_contains(Backend::new(Device::Cuda(0)), &["stub", "LD_LIBRARY_PATH"]);
        assert_eq!(Backend::auto().context().device(), Device::Cpu);
    }
    Ok(())
}

/// The mock reports 2 blocks per SM and 256 registers per thread for every kernel, so the emulated SM runs one block.
fn emulation_limits_occupancy() -> Result<()> {
    let set_up = |_: &Path, command: &mut Command| _ = command.env("SPARSEVOX_EMULATE_ARCH", "8.6");
    if rerun_with_setup("emulation_limits_occupancy", "13000", set_up) {
        let gpu = OwnedGpu::new(0)?;
        let properties = gpu.properties();
        assert_eq!((&*properties.name, properties.arch), ("First emulating sm_86", 86));
        assert_eq!(properties.shared_memory, 99 << 10);
        make_layer((&gpu).into())?;
        // With 1 KiB of reserved and 256 bytes of static shared memory, two blocks exceed the 164 KiB of an sm_80 SM.
        assert_eq!(read_mock_variable("mock_launch_shared_bytes"), 81 << 10);
    }
    Ok(())
}

fn invalid_emulation_is_rejected() -> Result<()> {
    let set_up = |_: &Path, command: &mut Command| _ = command.env("SPARSEVOX_EMULATE_ARCH", "90");
    if rerun_with_setup("invalid_emulation_is_rejected", "13000", set_up) {
        assert_error_contains(OwnedGpu::new(0), &["SPARSEVOX_EMULATE_ARCH", "sm_80", "75, 80, 86", "got \"90\""]);
    }
    Ok(())
}
