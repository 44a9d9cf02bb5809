//! The bounds check of an index vector on the GPU, which gather and scatter share.

use super::validate_indices;
use crate::{
    base::Result,
    launch::{DevicePtr, KernelSpec, LaunchContext, ReadbackBuffer, define_kernel},
    tensor::{Tensor, TensorView},
};

define_kernel! {
    path = "scatter/write_sort_keys.cu";
    test_constants = "INDEX_BYTES=8";
    struct WriteSortKeysParams {
        indices: DevicePtr,
        source_row_count: usize,
        target_row_count: usize,
        pairs: DevicePtr<[u32; 2]>,
        readback: DevicePtr<u32>,
    }
    /// # Safety
    /// `indices`, and `pairs` unless it is null, must have `source_row_count` elements. `readback` must be null or
    /// valid for one write.
    unsafe fn launch_write_sort_keys;
}

/// Writes the sort key and the position of each of the packed `indices` to `pairs`, and sets `readback[0]` if an index
/// is outside `-1..row_count`. Both outputs are optional.
///
/// # Safety
/// `pairs` must be a newly allocated int32 `[indices.len(), 2]` tensor, and `readback` null or valid for one write.
pub(in crate::ops) unsafe fn write_sort_keys(
    launcher: &LaunchContext,
    indices: TensorView,
    row_count: usize,
    pairs: Option<&Tensor>,
    readback: DevicePtr<u32>,
) -> Result<()> {
    let source_row_count = indices.shape()[0];
    let config =
        launcher.configure_1d(&KernelSpec::new().with("INDEX_BYTES", indices.dtype().size()), source_row_count)?;
    // SAFETY: `indices` is packed, and the caller guarantees that `pairs` is as long and that `readback` is valid.
    unsafe {
        launch_write_sort_keys(launcher, config, |tracker| WriteSortKeysParams {
            indices: tracker.track(&indices),
            source_row_count,
            target_row_count: row_count,
            pairs: tracker.track(&pairs),
            readback,
        })
    }
}

/// A pending check that packed indices are within `-1..row_count`. It runs before the kernels that use them.
pub(in crate::ops) struct IndexCheck<'a> {
    readback: ReadbackBuffer,
    indices: TensorView<'a>,
    row_count: usize,
}

impl<'a> IndexCheck<'a> {
    /// Launches a kernel that only checks.
    pub fn start(launcher: &LaunchContext, indices: TensorView<'a>, row_count: usize) -> Result<Self> {
        // SAFETY: there are no pairs, and `start_with` passes a valid `readback`.
        Self::start_with(launcher, indices, row_count, |readback| unsafe {
            write_sort_keys(launcher, indices, row_count, None, readback)
        })
    }

    /// Calls `launch` with a pointer to four zeroed values. Its kernel must set the first for an invalid index.
    pub fn start_with(
        launcher: &LaunchContext,
        indices: TensorView<'a>,
        row_count: usize,
        launch: impl FnOnce(DevicePtr<u32>) -> Result<()>,
    ) -> Result<Self> {
        let mut readback = launcher.allocate_readback()?;
        launch(readback.pointer())?;
        readback.record_event()?;
        Ok(Self { readback, indices, row_count })
    }

    /// Synchronizes with the checking kernel only, and returns whether it set the second value.
    pub fn finish(self, launcher: &LaunchContext) -> Result<bool> {
        let [is_invalid, second_flag, ..] = self.readback.read()?;
        if is_invalid != 0 {
            validate_indices(self.indices.to_host(launcher.context())?.erased(), self.row_count)?;
        }
        Ok(second_flag != 0)
    }
}
