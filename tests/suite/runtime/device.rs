//! Errors for a GPU or a driver that does not exist.

use sparsevox::{
    Backend, Device, Error, Result,
    gpu::{self, OwnedGpu, Pinned},
};

use crate::support::assertions::assert_error_contains;

trials! {
    cpu_only: invalid_ordinal_is_rejected, missing_gpu_error_states_its_cause;
}

/// The error depends on whether a driver is installed.
fn invalid_ordinal_is_rejected() -> Result<()> {
    let device_count = sparsevox::gpu::device_count();
    for ordinal in [*device_count.as_ref().unwrap_or(&0), usize::MAX] {
        let message = Backend::new(Device::Cuda(ordinal)).unwrap_err().to_string();
        assert!(
            message.contains(&ordinal.to_string()) || (device_count.is_err() && message.contains("driver")),
            "{message}"
        );
    }
    assert_eq!(Backend::new(Device::Cpu)?.context().device(), Device::Cpu);
    Ok(())
}

fn missing_gpu_error_states_its_cause() -> Result<()> {
    let Err(Error::Unavailable(reason)) = gpu::device_count() else {
        assert_error_contains(Backend::new(Device::Cuda(999)), &["device", "GPUs", "cuda:999"]);
        return Ok(());
    };
    assert!(reason.contains("NVIDIA driver"), "{reason}");
    assert_error_contains(OwnedGpu::new(0), &[&reason]);
    assert_error_contains(Pinned::new(0), &[&reason]);
    assert_error_contains(Backend::new(Device::Cuda(0)), &[&reason]);
    let fallback = Backend::auto();
    assert!(fallback.context().device() == Device::Cpu && fallback.to_string().ends_with(&reason));
    Ok(())
}
