//! Gathering rows on the GPU.

use super::{IndexValidation, index_check::IndexCheck};
use crate::{
    base::Result,
    copy::get_common_alignment,
    launch::{DevicePtr, FastDivmod, KernelSpec, LaunchContext, define_kernel},
    runtime::constants::GATHER_UNITS_PER_THREAD,
    tensor::{TensorView, TensorViewMut},
};

define_kernel! {
    path = "gather/gather_rows.cu";
    test_constants = "UNIT_BYTES=16 INDEX_BYTES=8";
    struct GatherRowsParams {
        source: DevicePtr,
        source_row_count: usize,
        units_per_row: FastDivmod,
        indices: DevicePtr,
        unit_count: usize,
        output: DevicePtr,
    }
    /// # Safety
    /// `source` and `output` must be packed, with `units_per_row` units per row. `source` must have `source_row_count`
    /// rows, `output` must have `unit_count` units, and `indices` must have an element for each row of `output`.
    unsafe fn launch_gather_rows;
}

/// All tensors are packed. `output` has the dtype and the columns of `source`, and a row for each of `indices`.
pub(super) fn gather_rows(
    launcher: &LaunchContext,
    source: TensorView,
    indices: TensorView,
    output: TensorViewMut,
    validation: IndexValidation,
) -> Result<()> {
    let (source_row_count, row_bytes) = (source.shape()[0], source.shape()[1] * source.dtype().size());
    let is_checked = validation == IndexValidation::Check;
    let check = is_checked.then(|| IndexCheck::start(launcher, indices, source_row_count)).transpose()?;
    let unit_bytes = get_common_alignment([row_bytes]);
    let unit_count = indices.shape()[0] * row_bytes / unit_bytes;
    let spec = KernelSpec::new().with("UNIT_BYTES", unit_bytes).with("INDEX_BYTES", indices.dtype().size());
    let config = launcher.configure_1d(&spec, unit_count.div_ceil(GATHER_UNITS_PER_THREAD))?;
    // SAFETY: `super::gather_rows` has packed the inputs, and allocated `output` with a row for each index.
    unsafe {
        launch_gather_rows(launcher, config, |tracker| GatherRowsParams {
            source: tracker.track(&source),
            source_row_count,
            units_per_row: FastDivmod::new(row_bytes / unit_bytes),
            indices: tracker.track(&indices),
            unit_count,
            output: tracker.track(&output),
        })
    }?;
    check.map(|check| check.finish(launcher)).transpose().map(drop)
}
