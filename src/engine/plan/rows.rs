//! Row indices that a network computes, and stacks of rows, for rows whose counts are on the GPU.

use crate::{
    base::{DType, Result},
    copy::{get_common_alignment, make_contiguous_aligned},
    launch::{DevicePtr, KernelSpec, LaunchContext, define_kernel},
    map::Grid,
    tensor::{Tensor, TensorView},
};

define_kernel! {
    path = "engine/resolve_indices.cu";
    test_constants = "NUM_DIMS=0 INDEX_BYTES=8";
    struct ResolveIndicesParams {
        source: DevicePtr,
        capacity: usize,
        row_count_pointer: DevicePtr<u32>,
        bound_pointer: DevicePtr<u32>,
        grid: Grid,
        output: DevicePtr<i32>,
        has_invalid_index: DevicePtr<u32>,
    }
    /// # Safety
    /// `source` and `output` must be packed, with `capacity` rows of `1 + NUM_DIMS` indices. `has_invalid_index` must be
    /// valid for a write, and the other two pointers must each be null or valid for a read.
    unsafe fn launch_resolve_indices;
}

define_kernel! {
    path = "engine/append_rows.cu";
    test_constants = "UNIT_BYTES=16";
    struct AppendRowsParams {
        source: DevicePtr,
        source_capacity: usize,
        row_count_pointer: DevicePtr<u32>,
        units_per_row: usize,
        start_pointer: DevicePtr<u32>,
        output: DevicePtr,
        capacity: usize,
        end_pointer: DevicePtr<u32>,
    }
    /// # Safety
    /// `source` and `output` must be packed and aligned to a unit, with `source_capacity` and `capacity` rows of
    /// `units_per_row`. The three counters must be distinct and valid, except that `start_pointer` may be null.
    unsafe fn launch_append_rows;
}

/// The counters of `cuda/engine/resolve_indices.cu`.
pub(super) struct IndexCounters {
    pub row_count: DevicePtr<u32>,
    /// The bound of a row index, or null if the matrix has coordinates.
    pub bound: DevicePtr<u32>,
    pub has_invalid_index: DevicePtr<u32>,
}

/// Returns the int32 or int64 matrix `indices` as int32, with -1 in padding rows and in rows that are out of bounds.
///
/// # Safety
/// `indices` must have at most `1 + MAX_DIMS` columns. `counters` must be valid when the kernel runs.
pub(super) unsafe fn resolve_indices(
    launcher: &LaunchContext,
    indices: TensorView,
    grid: Grid,
    counters: IndexCounters,
) -> Result<Tensor> {
    let (source, [capacity, column_count]) =
        (make_contiguous_aligned(launcher.context(), indices)?, indices.shape_array());
    let (source, output) = (source.view(), launcher.allocate_uninit(DType::I32, indices.shape())?);
    let spec = KernelSpec::new().with("NUM_DIMS", column_count - 1).with("INDEX_BYTES", indices.dtype().size());
    // SAFETY: `source` and `output` are packed, with the shape of `indices`. The caller guarantees the counters.
    unsafe {
        launch_resolve_indices(launcher, launcher.configure_1d(&spec, capacity)?, |tracker| ResolveIndicesParams {
            source: tracker.track(&source),
            capacity,
            row_count_pointer: counters.row_count,
            bound_pointer: counters.bound,
            grid,
            output: tracker.track(&output),
            has_invalid_index: counters.has_invalid_index,
        })
    }?;
    Ok(output)
}

/// Concatenates the valid rows of `parts`, each a matrix and the address of its row count, into `capacity` rows. Their
/// number is written to `total_count`.
///
/// # Safety
/// `parts` must be at least one, with equal channel counts and dtypes. The counters must be valid when the kernels run.
pub(super) unsafe fn stack_rows(
    launcher: &LaunchContext,
    parts: &[(TensorView, DevicePtr<u32>)],
    capacity: usize,
    total_count: DevicePtr<u32>,
) -> Result<Tensor> {
    let (dtype, channels) = (parts[0].0.dtype(), parts[0].0.shape()[1]);
    let stacked = launcher.allocate_uninit(dtype, &[capacity, channels])?;
    let ends = launcher.allocate_uninit(DType::I32, &[parts.len()])?;
    let unit_bytes = get_common_alignment([channels * dtype.size()]);
    let (spec, units_per_row) =
        (KernelSpec::new().with("UNIT_BYTES", unit_bytes), channels * dtype.size() / unit_bytes);
    for (index, &(part, row_count_pointer)) in parts.iter().enumerate() {
        let (source, source_capacity) = (make_contiguous_aligned(launcher.context(), part)?, part.shape()[0]);
        let (source, config) = (source.view(), launcher.configure_1d(&spec, (source_capacity * units_per_row).max(1))?);
        // SAFETY: `source` and `stacked` are packed and aligned, with equal rows of `units_per_row`. `ends` has an
        // element for each part, and the caller guarantees the other counters.
        unsafe {
            launch_append_rows(launcher, config, |tracker| {
                let ends: DevicePtr<u32> = tracker.track(&ends);
                AppendRowsParams {
                    source: tracker.track(&source),
                    source_capacity,
                    row_count_pointer,
                    units_per_row,
                    start_pointer: index.checked_sub(1).map_or(DevicePtr::NULL, |previous| ends.wrapping_add(previous)),
                    output: tracker.track(&stacked),
                    capacity,
                    end_pointer: if index + 1 == parts.len() { total_count } else { ends.wrapping_add(index) },
                }
            })
        }?;
    }
    Ok(stacked)
}
