//! Pair lists on the GPU.

use super::{ReversedEntries, check_pair_count};
use crate::{
    base::{DType, Result},
    cpu::Rayon,
    launch::{DevicePtr, FastDivmod, KernelSpec, LaunchContext, ReadbackBuffer, ScanGrid, define_kernel},
    map::{MAX_ROWS, NeighborTable},
    runtime::constants::TABLE_SEGMENT_SIZE,
    tensor::{Tensor, TensorView},
};

define_kernel! {
    path = "map/count_pairs.cu";
    test_constants = "";
    struct CountPairsParams {
        entries: DevicePtr<i32>,
        tap_masks: DevicePtr<u32>,
        tap_count: usize,
        row_count: usize,
        segments_per_tap: FastDivmod,
        segment_counts: DevicePtr<u32>,
        scan_state: DevicePtr<u64>,
        scan_state_size: usize,
    }
    /// # Safety
    /// `entries` and `tap_masks` must be those of a table with `tap_count` taps and `row_count` rows. `segment_counts`
    /// must have an element for each segment, and `scan_state` must have `scan_state_size`.
    unsafe fn launch_count_pairs;
}

define_kernel! {
    path = "map/scan_pair_counts.cu";
    test_constants = "";
    struct ScanPairCountsParams {
        segment_counts: DevicePtr<u32>,
        tap_count: usize,
        segments_per_tap: FastDivmod,
        scan_state: DevicePtr<u64>,
        tap_offsets: DevicePtr<u32>,
        readback: DevicePtr<u32>,
    }
    /// # Safety
    /// The grid and the zeroed `scan_state` must be those of the [`ScanGrid`] of the segments. `segment_counts` must
    /// have an element for each segment, `tap_offsets` must have `tap_count + 1`, and `readback` must be null or valid.
    unsafe fn launch_scan_pair_counts;
}

define_kernel! {
    path = "map/compact_pairs.cu";
    test_constants = "";
    struct CompactPairsParams {
        entries: DevicePtr<i32>,
        row_permutation: DevicePtr<i32>,
        tap_masks: DevicePtr<u32>,
        tap_count: usize,
        row_count: usize,
        segments_per_tap: FastDivmod,
        segment_offsets: DevicePtr<u32>,
        tap_offsets: DevicePtr<u32>,
        pitch: usize,
        pair_capacity: usize,
        is_reversed: usize,
        pairs: DevicePtr<i32>,
        pair_counts: DevicePtr<u32>,
    }
    /// # Safety
    /// The first five parameters must describe one table, and both offset arrays must be the results of
    /// [`launch_scan_pair_counts`] for it. `pairs` must have `2 * pair_capacity` elements. Unless `pitch` is 0,
    /// `pair_counts` must have `tap_count`.
    unsafe fn launch_compact_pairs;
}

define_kernel! {
    path = "map/scatter_pairs.cu";
    test_constants = "";
    struct ScatterPairsParams {
        source_rows: DevicePtr<i32>,
        target_rows: DevicePtr<i32>,
        pair_count: usize,
        tap_offsets: DevicePtr<u32>,
        pair_counts: DevicePtr<u32>,
        pitch: usize,
        tap_count: usize,
        source_row_count: usize,
        target_row_count: usize,
        entries: DevicePtr<i32>,
        readback: DevicePtr<u32>,
    }
    /// # Safety
    /// `target_rows`, and `source_rows` unless it is null, must have `pair_count` elements. `entries` must have
    /// `tap_count * target_row_count`. Either `tap_offsets` has `tap_count + 1` elements and `pair_counts` is null, or
    /// `pair_counts` has `tap_count`, `readback` has one, and `pair_count` is `tap_count * pitch`.
    unsafe fn launch_scatter_pairs;
}

define_kernel! {
    path = "map/assign_overflow_rows.cu";
    test_constants = "";
    struct AssignOverflowRowsParams {
        target_rows: DevicePtr<i32>,
        pair_count: usize,
        tap_offsets: DevicePtr<u32>,
        tap_count: usize,
        row_count: usize,
        first_pairs: DevicePtr<u32>,
        scan_state: DevicePtr<u64>,
        new_target_rows: DevicePtr<i32>,
        overflow_rows: DevicePtr<i32>,
        readback: DevicePtr<u32>,
    }
    /// # Safety
    /// The grid and the zeroed `scan_state` must be those of the [`ScanGrid`] of `pair_count`. The three row lists must
    /// have `pair_count` elements, `tap_offsets` must have `tap_count`, `first_pairs` must have
    /// `tap_count * row_count`, and `readback` must have one.
    unsafe fn launch_assign_overflow_rows;
}

/// The format of the results of [`list_pairs`].
#[derive(Clone, Copy)]
pub(in crate::map) enum PairFormat {
    /// `[2, pairs]`, and each tap's offset.
    Exact,
    /// `[2, capacity]` with an uninitialized end, and each tap's offset. It needs no synchronization.
    Capacity(usize),
    /// As `Capacity`, with the table's own rows as the input rows.
    Reversed(usize),
    /// `[2, taps, pitch]` with -1 after each tap's pairs, and each tap's count.
    Pitched(usize),
}

pub(in crate::map) fn list_pairs(
    launcher: &LaunchContext,
    table: &NeighborTable,
    format: PairFormat,
) -> Result<(Tensor, Tensor)> {
    let (capacity, pitch) = match format {
        PairFormat::Exact => (None, None),
        PairFormat::Capacity(capacity) | PairFormat::Reversed(capacity) => (Some(capacity), None),
        PairFormat::Pitched(pitch) => (None, Some(pitch)),
    };
    let (tap_count, row_count) = (table.tap_count(), table.row_count());
    let tap_segment_count = row_count.div_ceil(TABLE_SEGMENT_SIZE).max(1);
    let (segment_count, segments_per_tap) = (tap_count * tap_segment_count, FastDivmod::new(tap_segment_count));
    let scan = ScanGrid::new(segment_count);
    let scan_state = launcher.allocate_uninit(DType::I64, &[scan.state_len()])?;
    let segment_offsets = launcher.allocate_uninit(DType::I32, &[segment_count])?;
    let tap_offsets = launcher.allocate_uninit(DType::I32, &[tap_count + 1])?;
    let readback = capacity.is_none().then(|| launcher.allocate_readback()).transpose()?;

    let count_config = launcher.configure_1d(&KernelSpec::new(), 32 * segment_count)?;
    let scan_config = launcher.get_or_load_function(&KernelSpec::new())?.with_grid(scan.size());
    // SAFETY: each buffer is allocated above with the required length, and the first kernel zeroes `scan_state`.
    unsafe {
        launch_count_pairs(launcher, count_config, |tracker| CountPairsParams {
            entries: tracker.track(&table.entries),
            tap_masks: tracker.track(&table.tap_masks),
            tap_count,
            row_count,
            segments_per_tap,
            segment_counts: tracker.track(&segment_offsets),
            scan_state: tracker.track(&scan_state),
            scan_state_size: scan.state_len(),
        })?;
        launch_scan_pair_counts(launcher, scan_config, |tracker| ScanPairCountsParams {
            segment_counts: tracker.track(&segment_offsets),
            tap_count,
            segments_per_tap,
            scan_state: tracker.track(&scan_state),
            tap_offsets: tracker.track(&tap_offsets),
            readback: readback.as_ref().map_or(DevicePtr::NULL, ReadbackBuffer::pointer),
        })?;
    }

    let pair_count = check_pair_count(match readback {
        Some(readback) => readback.read()?[0] as usize,
        None => capacity.unwrap_or_default(),
    })?;
    let (pairs, pair_counts) = match pitch {
        Some(pitch) => (
            launcher.allocate_filled(DType::I32, &[2, tap_count, pitch], 0xff)?,
            Some(launcher.allocate_zeros(DType::I32, &[tap_count])?),
        ),
        None => (launcher.allocate_uninit(DType::I32, &[2, pair_count])?, None),
    };
    // SAFETY: the offsets are the scan's results for `table`, and `pair_counts` exists whenever `pitch` does.
    unsafe {
        launch_compact_pairs(launcher, launcher.configure_1d(&KernelSpec::new(), 32 * segment_count)?, |tracker| {
            CompactPairsParams {
                entries: tracker.track(&table.entries),
                row_permutation: tracker.track(&table.row_permutation),
                tap_masks: tracker.track(&table.tap_masks),
                tap_count,
                row_count,
                segments_per_tap,
                segment_offsets: tracker.track(&segment_offsets),
                tap_offsets: tracker.track(&tap_offsets),
                pitch: pitch.unwrap_or(0),
                pair_capacity: pairs.layout().len() / 2,
                is_reversed: matches!(format, PairFormat::Reversed(_)).into(),
                pairs: tracker.track(&pairs),
                pair_counts: tracker.track(&pair_counts),
            }
        })
    }?;
    Ok((pairs, pair_counts.unwrap_or(tap_offsets)))
}

/// Returns the input rows and the output rows of `pairs`.
fn split_pairs(pairs: TensorView) -> Result<[TensorView; 2]> {
    Ok([pairs.slice(0, 0..1)?, pairs.slice(0, 1..2)?])
}

/// Converts a caller's padded pair lists to table entries. `row_counts` are those of the input and the output.
pub(super) fn build_entries(
    launcher: &LaunchContext,
    pairs: TensorView,
    pair_counts: TensorView,
    row_counts: [usize; 2],
) -> Result<Tensor> {
    let (tap_count, pitch, [source_row_count, target_row_count]) = (pairs.shape()[1], pairs.shape()[2], row_counts);
    let entries = launcher.allocate_filled(DType::I32, &[tap_count, target_row_count], 0xff)?;
    let (readback, [source_rows, target_rows], pair_count) =
        (launcher.allocate_readback()?, split_pairs(pairs)?, tap_count * pitch);
    // SAFETY: both lists have `tap_count * pitch` elements, `pair_counts` has one for each tap, and `entries` is
    // allocated above.
    unsafe {
        launch_scatter_pairs(
            launcher,
            launcher.configure_1d(&KernelSpec::new(), pair_count.max(tap_count))?,
            |tracker| ScatterPairsParams {
                source_rows: tracker.track(&source_rows),
                target_rows: tracker.track(&target_rows),
                pair_count,
                tap_offsets: DevicePtr::NULL,
                pair_counts: tracker.track(&pair_counts),
                pitch,
                tap_count,
                source_row_count,
                target_row_count,
                entries: tracker.track(&entries),
                readback: readback.pointer(),
            },
        )
    }?;
    if readback.read()?[0] != 0 {
        // The CPU implementation returns an error that names the invalid pair.
        let (pairs, pair_counts) = (pairs.to_host(launcher.context())?, pair_counts.to_host(launcher.context())?);
        super::cpu::build_entries(&Rayon, pairs.erased(), pair_counts.erased(), row_counts)?;
    }
    Ok(entries)
}

/// Builds the entries of the reversed table from compact `pairs`. `row_count` is that of the forward input.
pub(in crate::map) fn reverse_pairs(
    launcher: &LaunchContext,
    pairs: &Tensor,
    tap_offsets: &Tensor,
    row_count: usize,
    is_injective: bool,
) -> Result<ReversedEntries> {
    let [input_rows, output_rows] = split_pairs(pairs.erased())?;
    let (tap_count, pair_count) = (tap_offsets.shape()[0] - 1, pairs.shape()[1]);
    let scatter_pairs =
        |source_rows: Option<TensorView>, target_rows: TensorView, target_row_count: usize| -> Result<Tensor> {
            let entries = launcher.allocate_filled(DType::I32, &[tap_count, target_row_count], 0xff)?;
            // SAFETY: both lists have `pair_count` elements, each tap has an offset, and `entries` is allocated above.
            unsafe {
                launch_scatter_pairs(launcher, launcher.configure_1d(&KernelSpec::new(), pair_count)?, |tracker| {
                    ScatterPairsParams {
                        source_rows: tracker.track(&source_rows),
                        target_rows: tracker.track(&target_rows),
                        pair_count,
                        tap_offsets: tracker.track(tap_offsets),
                        pair_counts: DevicePtr::NULL,
                        pitch: 0,
                        tap_count,
                        source_row_count: MAX_ROWS,
                        target_row_count,
                        entries: tracker.track(&entries),
                        readback: DevicePtr::NULL,
                    }
                })
            }?;
            Ok(entries)
        };
    if is_injective {
        let entries = scatter_pairs(Some(output_rows), input_rows, row_count)?;
        return Ok(ReversedEntries { entries, overflow_rows: launcher.allocate_uninit(DType::I32, &[0])? });
    }

    let (first_pairs, readback) = (scatter_pairs(None, input_rows, row_count)?, launcher.allocate_readback()?);
    let new_target_rows = launcher.allocate_uninit(DType::I32, &[pair_count])?;
    let overflow_rows = launcher.allocate_uninit(DType::I32, &[pair_count])?;
    let scan = ScanGrid::new(pair_count);
    let config = launcher.get_or_load_function(&KernelSpec::new())?.with_grid(scan.size());
    let scan_state = scan.allocate_state(launcher)?;
    // SAFETY: each list has `pair_count` elements, `first_pairs` has one for each tap and row, and the grid and
    // `scan_state` are those of `scan`.
    unsafe {
        launch_assign_overflow_rows(launcher, config, |tracker| AssignOverflowRowsParams {
            target_rows: tracker.track(&input_rows),
            pair_count,
            tap_offsets: tracker.track(tap_offsets),
            tap_count,
            row_count,
            first_pairs: tracker.track(&first_pairs),
            scan_state: tracker.track(&scan_state),
            new_target_rows: tracker.track(&new_target_rows),
            overflow_rows: tracker.track(&overflow_rows),
            readback: readback.pointer(),
        })
    }?;
    let overflow_count = readback.read()?[0] as usize;
    drop(first_pairs);
    let compact_overflow_rows = overflow_rows.erased().slice(0, 0..overflow_count)?.copy_to(launcher.context())?;
    Ok(ReversedEntries {
        entries: scatter_pairs(Some(output_rows), new_target_rows.erased(), row_count + overflow_count)?,
        overflow_rows: compact_overflow_rows,
    })
}
