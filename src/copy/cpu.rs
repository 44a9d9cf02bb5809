//! Copies within host memory.

use std::ptr;

use super::plan::{Axis, CopyPlan};
use crate::cpu::CpuContext;

const TASK_BYTES: usize = 1 << 19;
/// A transposing copy processes tiles of `TILE_LINES` lines by `TILE_WIDTH` runs, so that it uses whole cache lines of
/// both tensors. A line is one pass over the innermost axis.
const TILE_LINES: usize = 16;
const TILE_WIDTH: usize = 64;

/// Splits `byte_count` bytes into chunks of at most `TASK_BYTES`, each as `(offset, length)`.
fn split_into_chunks(byte_count: usize) -> impl ExactSizeIterator<Item = (usize, usize)> {
    (0..byte_count).step_by(TASK_BYTES).map(move |offset| (offset, TASK_BYTES.min(byte_count - offset)))
}

/// # Safety
/// `source_address` must be valid for reads and `target_address` for writes of `byte_count` bytes, and the two ranges
/// must not overlap.
#[inline(always)]
unsafe fn copy_run(source_address: usize, target_address: usize, byte_count: usize) {
    // SAFETY: the caller guarantees that both ranges are valid and do not overlap.
    unsafe {
        ptr::copy_nonoverlapping::<u8>(
            ptr::with_exposed_provenance(source_address),
            ptr::with_exposed_provenance_mut(target_address),
            byte_count,
        )
    }
}

/// # Safety
/// The target of `plan` must be one contiguous run of host memory that the caller holds exclusively.
pub(super) unsafe fn clear(threads: &dyn CpuContext, plan: &CopyPlan) {
    threads.for_each(split_into_chunks(plan.run_bytes), |(): &mut (), (offset, byte_count)| {
        // SAFETY: the chunks are disjoint parts of the target run, which the caller holds exclusively.
        unsafe { ptr::with_exposed_provenance_mut::<u8>(plan.target_address + offset).write_bytes(0, byte_count) }
    });
}

/// # Safety
/// `plan` must be built from two host views that are still borrowed, the target exclusively.
pub(super) unsafe fn copy(threads: &dyn CpuContext, plan: &CopyPlan) {
    let mut outer_axes = plan.axes.clone();
    let Some(inner) = outer_axes.pop() else {
        return threads.for_each(split_into_chunks(plan.run_bytes), |(): &mut (), (offset, byte_count)| {
            // SAFETY: the chunks are disjoint parts of the single run, which is valid in both borrowed views.
            unsafe { copy_run(plan.source_address + offset, plan.target_address + offset, byte_count) }
        });
    };
    let tile_width = plan.find_transposed_axis().map_or(inner.size, |index| {
        outer_axes[index..].rotate_left(1);
        TILE_WIDTH
    });
    let line_count: usize = outer_axes.iter().map(|axis| axis.size).product();
    let lines_per_task = (TASK_BYTES / (inner.size * plan.run_bytes)).max(1).next_multiple_of(TILE_LINES);
    threads.for_each((0..line_count).step_by(lines_per_task), |line_addresses: &mut Vec<_>, task_start| {
        for tile_start in (task_start..line_count.min(task_start + lines_per_task)).step_by(TILE_LINES) {
            line_addresses.clear();
            line_addresses.extend(
                (tile_start..line_count.min(tile_start + TILE_LINES))
                    .map(|line_index| get_line_addresses(plan, &outer_axes, line_index)),
            );
            // SAFETY: the lines are within both borrowed views, and no other task writes them. A constant `run_bytes`
            // compiles to a single load and store.
            unsafe {
                match plan.run_bytes {
                    1 => copy_lines(line_addresses, inner, tile_width, 1),
                    2 => copy_lines(line_addresses, inner, tile_width, 2),
                    4 => copy_lines(line_addresses, inner, tile_width, 4),
                    8 => copy_lines(line_addresses, inner, tile_width, 8),
                    run_bytes => copy_lines(line_addresses, inner, tile_width, run_bytes),
                }
            }
        }
    });
}

fn get_line_addresses(plan: &CopyPlan, outer_axes: &[Axis], mut line_index: usize) -> (usize, usize) {
    outer_axes.iter().rev().fold(
        (plan.source_address, plan.target_address),
        |(source_address, target_address), axis| {
            let index = (line_index % axis.size) as isize;
            line_index /= axis.size;
            (
                source_address.wrapping_add_signed(index * axis.source_stride),
                target_address.wrapping_add_signed(index * axis.target_stride),
            )
        },
    )
}

/// # Safety
/// At every index of `inner` from each pair in `line_addresses`, the source must be valid for reads and the target for
/// writes of `run_bytes` bytes, without overlap.
#[inline(always)]
unsafe fn copy_lines(line_addresses: &[(usize, usize)], inner: Axis, tile_width: usize, run_bytes: usize) {
    for tile_start in (0..inner.size).step_by(tile_width) {
        for &(source_address, target_address) in line_addresses {
            for i in tile_start as isize..inner.size.min(tile_start + tile_width) as isize {
                // SAFETY: `i < inner.size`, and the caller guarantees that these runs are valid and do not overlap.
                unsafe {
                    copy_run(
                        source_address.wrapping_add_signed(i * inner.source_stride),
                        target_address.wrapping_add_signed(i * inner.target_stride),
                        run_bytes,
                    )
                }
            }
        }
    }
}
