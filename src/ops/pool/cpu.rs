//! Pooling on the CPU.

use super::PoolMode;
use crate::{
    base::{DType, Result, host_memory::try_resize},
    cpu::{
        CpuContext,
        simd::{dispatch, iter_set_bits, pack_bitmask},
    },
    launch::Context,
    map::{BackwardMap, MAX_ROWS, NeighborTable},
    ops::cpu::{Accumulator, MatrixView, Reducer, RowScratch, fill_rows, get_rows_per_task},
    tensor::{Tensor, TensorView},
};

/// The source rows of each table row. They are collected for a block of rows at a time, so that their values can be
/// prefetched.
#[derive(Default)]
struct NeighborCache {
    block: Option<usize>,
    counts: Vec<usize>,
    /// `[BLOCK_ROWS, tap_count]`.
    source_rows: Vec<u32>,
}

/// Its buffers hold row indices, whose number is bounded by `BLOCK_ROWS` and the taps.
impl RowScratch for NeighborCache {
    fn reserve_elements(&mut self, _: usize) -> Result<()> {
        Ok(())
    }
}

impl NeighborCache {
    const BLOCK_ROWS: usize = 64;

    /// Returns the entries of `row` that are below `bound`, in tap order. It prefetches their rows of `matrices`.
    fn get_source_rows(
        &mut self,
        entries: &[i32],
        [tap_count, row_count]: [usize; 2],
        row: usize,
        bound: usize,
        matrices: &[MatrixView],
    ) -> &[u32] {
        let (block, index_in_block) = (row / Self::BLOCK_ROWS, row % Self::BLOCK_ROWS);
        if self.block.replace(block) != Some(block) {
            self.counts.clear();
            self.counts.resize(Self::BLOCK_ROWS, 0);
            self.source_rows.resize(Self::BLOCK_ROWS * tap_count, 0);
            dispatch!(for tap_entries in entries.chunks_exact(row_count) {
                let tap_entries =
                    &tap_entries[row - index_in_block..row_count.min(row - index_in_block + Self::BLOCK_ROWS)];
                for index_in_block in
                    iter_set_bits(pack_bitmask(tap_entries.iter().map(|&source| (source as u32) < bound as u32)))
                {
                    self.source_rows[index_in_block * tap_count + self.counts[index_in_block]] =
                        tap_entries[index_in_block] as u32;
                    self.counts[index_in_block] += 1;
                    matrices.iter().for_each(|matrix| matrix.prefetch(tap_entries[index_in_block] as usize));
                }
            });
        }
        &self.source_rows[index_in_block * tap_count..][..self.counts[index_in_block]]
    }
}

pub(super) fn run_pool<A: Accumulator>(
    threads: &dyn CpuContext,
    view: TensorView,
    table: &NeighborTable,
    mode: PoolMode,
) -> Result<Tensor> {
    let (values, entries, row_count, tap_count) =
        (MatrixView::new(view)?, table.entries.as_slice::<i32>()?, table.row_count(), table.tap_count());
    let (dtype, shape, value_row_count) = (values.dtype, [row_count, values.width], view.shape()[0]);
    match mode {
        PoolMode::Reduce(reduction) => fill_rows(
            threads,
            dtype,
            shape,
            tap_count,
            |(sources, reducer): &mut (NeighborCache, Reducer<A>), row, result| {
                let sources = sources.get_source_rows(entries, [tap_count, row_count], row, value_row_count, &[values]);
                reducer.reduce(reduction, values, sources.iter().map(|&source| source as usize), result);
            },
        ),
        PoolMode::DivideByCount => {
            fill_rows(threads, dtype, shape, 1, |sources: &mut NeighborCache, row, result: &mut [A]| {
                let count = A::from_f64(
                    sources.get_source_rows(entries, [tap_count, row_count], row, MAX_ROWS, &[]).len().max(1) as f64,
                );
                values.read(row, result);
                result.iter_mut().for_each(|value| *value = *value / count);
            })
        }
        PoolMode::MaxGradient { inputs, maxima, backward } => {
            let (inputs, maxima) = (MatrixView::new(inputs)?, MatrixView::new(maxima)?);
            sum_max_gradients(
                threads,
                view,
                backward,
                &[values, maxima],
                |scratch: &mut [Vec<A>; 3], input_row, sources, sums: &mut [A]| {
                    let [input_scratch, maxima_scratch, value_scratch] = scratch;
                    let input = inputs.get_row(input_row, input_scratch);
                    dispatch!(for &source in sources {
                        let terms = values
                            .get_row(source as usize, value_scratch)
                            .iter()
                            .zip(maxima.get_row(source as usize, maxima_scratch))
                            .zip(input);
                        for (sum, ((&value, maximum), input)) in sums.iter_mut().zip(terms) {
                            *sum += if maximum == input { value } else { A::zero() };
                        }
                    });
                },
            )
        }
        PoolMode::ArgmaxGradient { argmax, backward } => {
            let argmax = argmax.as_slice::<i32>()?;
            sum_max_gradients(
                threads,
                view,
                backward,
                &[values],
                |scratch: &mut Vec<A>, input_row, sources, sums: &mut [A]| {
                    dispatch!(for &source in sources {
                        let terms = values.get_row(source as usize, scratch).iter();
                        let maximum_rows = &argmax[source as usize * values.width..];
                        for (sum, (&value, &maximum_row)) in sums.iter_mut().zip(terms.zip(maximum_rows)) {
                            *sum += if maximum_row == input_row as i32 { value } else { A::zero() };
                        }
                    });
                },
            )
        }
    }
}

/// Returns a row for each row of the reverse table, which `accumulate(scratch, input_row, sources, sums)` adds to
/// zeros. `sources` are rows of `gradient`, and are prefetched from `matrices`.
fn sum_max_gradients<A: Accumulator, S: RowScratch>(
    threads: &dyn CpuContext,
    gradient: TensorView,
    backward: &BackwardMap,
    matrices: &[MatrixView],
    accumulate: impl Fn(&mut S, usize, &[u32], &mut [A]) + Sync,
) -> Result<Tensor> {
    let (table, input_row_count) = (&backward.reverse_table, backward.input_rows());
    let (entries, row_count, tap_count) = (table.entries.as_slice::<i32>()?, table.row_count(), table.tap_count());
    let overflow_rows = backward.overflow_rows.as_ref().map_or(Ok(&[][..]), Tensor::as_slice::<i32>)?;
    let (shape, source_row_count) = ([row_count, gradient.shape()[1]], gradient.shape()[0]);
    fill_rows(threads, gradient.dtype(), shape, tap_count, |(cache, scratch): &mut (NeighborCache, S), row, sums| {
        sums.fill(A::zero());
        let input_row = if row < input_row_count { row } else { overflow_rows[row - input_row_count] as usize };
        if input_row < input_row_count {
            let sources = cache.get_source_rows(entries, [tap_count, row_count], row, source_row_count, matrices);
            accumulate(scratch, input_row, sources, sums);
        }
    })
}

/// Returns the row of `view` that has the maximum of each channel among each table row's neighbors. The first tap wins
/// a tie, a NaN exceeds every number, and -1 means no neighbor.
pub(super) fn find_argmax<A: Accumulator>(
    threads: &dyn CpuContext,
    view: TensorView,
    table: &NeighborTable,
) -> Result<Tensor> {
    let (values, entries) = (MatrixView::new(view)?, table.entries.as_slice::<i32>()?);
    let (row_count, tap_count, width) = (table.row_count(), table.tap_count(), values.width.max(1));
    let mut argmax = Context::Cpu(threads).allocate_uninit(DType::I32, &[row_count, values.width])?;
    let (rows_per_task, value_row_count) = (get_rows_per_task(width * tap_count), view.shape()[0]);
    let tasks = argmax.as_uninit_slice::<i32>()?.chunks_mut(rows_per_task * width).enumerate();
    threads.try_for_each(
        tasks,
        |(cache, [scratch, maxima], maximum_rows): &mut (NeighborCache, [Vec<A>; 2], Vec<i32>), (task, rows)| {
            scratch.reserve_elements(width)?;
            try_resize(maxima, width, A::zero())?;
            try_resize(maximum_rows, width, -1)?;
            for (row, destination) in (task * rows_per_task..).zip(rows.chunks_exact_mut(width)) {
                maximum_rows.fill(-1);
                let sources = cache.get_source_rows(entries, [tap_count, row_count], row, value_row_count, &[values]);
                dispatch!(for &source in sources {
                    let candidates = values.get_row(source as usize, scratch);
                    for ((maximum_row, maximum), &value) in maximum_rows.iter_mut().zip(&mut *maxima).zip(candidates) {
                        let is_greater = (*maximum_row < 0) | (value > *maximum) | (value.is_nan() & !maximum.is_nan());
                        (*maximum_row, *maximum) =
                            if is_greater { (source as i32, value) } else { (*maximum_row, *maximum) };
                    }
                });
                destination.write_copy_of_slice(maximum_rows);
            }
            Ok(())
        },
    )?;
    Ok(argmax)
}
