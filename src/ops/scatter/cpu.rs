//! Reducing rows by an index on the CPU.

use crate::{
    base::{
        Result,
        host_memory::{try_filled, try_resize},
    },
    cpu::{
        CpuContext,
        simd::{dispatch, prefetch_range},
    },
    ops::{
        Reduce,
        cpu::{
            Accumulator, MatrixView, Reducer, RowScratch, fill_rows, from_accumulator, get_rows_per_task,
            to_accumulator,
        },
        gather::validate_indices,
    },
    tensor::{Tensor, TensorView, TensorViewMut},
};

/// The source rows of each target row in ascending order, in CSR format.
struct CsrSegments {
    offsets: Vec<u32>,
    sources: Vec<u32>,
}

impl CsrSegments {
    /// `target_rows` has the value `row_count` for a source row without a target.
    fn new(target_rows: &[u32], row_count: usize) -> Result<Self> {
        let (mut offsets, mut sources) = (try_filled(0, row_count + 1)?, try_filled(0, target_rows.len())?);
        target_rows.iter().for_each(|&row| offsets[row as usize] += 1);
        (1..=row_count).for_each(|row| offsets[row] += offsets[row - 1]);
        for (source, &row) in target_rows.iter().enumerate().rev() {
            offsets[row as usize] -= 1;
            sources[offsets[row as usize] as usize] = source as u32;
        }
        Ok(Self { offsets, sources })
    }

    /// Prefetches subsequent source rows, as many as `row` has.
    fn prefetch(&self, row: usize, source: MatrixView) {
        const PREFETCH_DISTANCE: usize = 16;
        let next_sources = self.sources.iter().skip(self.offsets[row] as usize + PREFETCH_DISTANCE);
        next_sources
            .take(self.iter_sources(row).len().min(PREFETCH_DISTANCE))
            .for_each(|&source_row| source.prefetch(source_row as usize));
    }

    fn iter_sources(&self, row: usize) -> impl ExactSizeIterator<Item = usize> {
        self.sources[self.offsets[row] as usize..self.offsets[row + 1] as usize].iter().map(|&source| source as usize)
    }
}

/// Adds all rows of `source` to the single row of `target`, through partial sums that do not depend on the thread
/// count.
fn add_all_rows<A: Accumulator>(
    threads: &dyn CpuContext,
    source: MatrixView,
    source_row_count: usize,
    target: TensorViewMut,
) -> Result<()> {
    let (rows_per_task, width) = (get_rows_per_task(source.width).max(64), source.width.max(1));
    let mut partials = try_filled(0.0, source_row_count.div_ceil(rows_per_task) * source.width)?;
    threads.try_for_each(partials.chunks_mut(width).enumerate(), |reducer: &mut Reducer<A>, (task, partial)| {
        let task_range = task * rows_per_task..source_row_count.min((task + 1) * rows_per_task);
        reducer.reserve_elements(source.width)?;
        dispatch!(partial.copy_from_slice(reducer.accumulate_rows(Reduce::Sum, source, task_range).0));
        Ok(())
    })?;
    let (bytes, mut sums) = (target.into_bytes()?, try_filled(A::zero(), source.width)?);
    to_accumulator(source.dtype, bytes, &mut sums);
    for (column, sum) in sums.iter_mut().enumerate() {
        *sum += A::from_f64(partials.iter().skip(column).step_by(width).sum());
    }
    from_accumulator(source.dtype, &sums, bytes);
    Ok(())
}

pub(super) fn reduce_into<A: Accumulator>(
    threads: &dyn CpuContext,
    source: TensorView,
    index: Option<TensorView>,
    reduction: Reduce,
    target: TensorViewMut,
) -> Result<()> {
    let (source_row_count, row_count, source) = (source.shape()[0], target.shape()[0], MatrixView::new(source)?);
    let segments = match index {
        None => return add_all_rows::<A>(threads, source, source_row_count, target),
        Some(index) => CsrSegments::new(&validate_indices(index, row_count)?, row_count)?,
    };
    let rows_per_task = get_rows_per_task(source.width * source_row_count.div_ceil(row_count.max(1)));
    let row_bytes = (source.width * source.dtype.size()).max(1);
    let tasks = target.into_bytes()?.chunks_mut(rows_per_task * row_bytes).enumerate();
    threads.try_for_each(tasks, |(reducer, scratch): &mut (Reducer<A>, Vec<A>), (task, bytes)| {
        reducer.reserve_elements(source.width)?;
        try_resize(scratch, 2 * source.width, A::zero())?;
        let (reduced, sums) = scratch.split_at_mut(source.width);
        for (bytes, row) in bytes.chunks_exact_mut(row_bytes).zip(task * rows_per_task..) {
            segments.prefetch(row, source);
            if segments.iter_sources(row).len() > 0 {
                reducer.reduce(reduction, source, segments.iter_sources(row), reduced);
                to_accumulator(source.dtype, bytes, sums);
                sums.iter_mut().zip(&*reduced).for_each(|(sum, &value)| *sum += value);
                from_accumulator(source.dtype, sums, bytes);
            }
        }
        Ok(())
    })
}

/// Returns the gradient of a mean, or of a maximum if `maxima` has the forward source and result.
pub(super) fn compute_scatter_gradient<A: Accumulator>(
    threads: &dyn CpuContext,
    gradient: TensorView,
    index: TensorView,
    maxima: Option<[TensorView; 2]>,
) -> Result<Tensor> {
    let (row_count, gradient) = (gradient.shape()[0], MatrixView::new(gradient)?);
    let (target_rows, width) = (validate_indices(index, row_count)?, gradient.width);
    let segments = CsrSegments::new(&target_rows, row_count)?;
    let mut argmax = Vec::new();
    if let Some([source, reduced]) = maxima {
        let (source, reduced, rows_per_task) =
            (MatrixView::new(source)?, MatrixView::new(reduced)?, get_rows_per_task(width));
        argmax = try_filled(u32::MAX, row_count * width)?;
        let tasks = argmax.chunks_mut((rows_per_task * width).max(1)).enumerate();
        threads.try_for_each(tasks, |[reduced_scratch, source_scratch]: &mut [Vec<A>; 2], (task, argmax)| {
            reduced.reserve_scratch(1, reduced_scratch)?;
            source.reserve_scratch(1, source_scratch)?;
            for (argmax, row) in argmax.chunks_exact_mut(width).zip(task * rows_per_task..) {
                segments.prefetch(row, source);
                let maximum = reduced.get_row(row, reduced_scratch);
                for source_row in segments.iter_sources(row) {
                    let candidates = source
                        .get_row(source_row, source_scratch)
                        .iter()
                        .zip(maximum)
                        .map(|(x, maximum)| if x == maximum { source_row as u32 } else { u32::MAX });
                    argmax
                        .iter_mut()
                        .zip(candidates)
                        .for_each(|(argmax_row, candidate)| *argmax_row = candidate.min(*argmax_row));
                }
            }
            Ok(())
        })?;
    }
    let is_mean = maxima.is_none();
    fill_rows(threads, gradient.dtype, [target_rows.len(), width], 1, |(), source, values: &mut [A]| {
        let row = target_rows[source] as usize;
        if let Some(&next_row) = target_rows.get(source + 8) {
            gradient.prefetch(next_row as usize);
            prefetch_range(argmax.as_ptr().wrapping_add(next_row as usize * width), width.min(argmax.len()));
        }
        if row == row_count {
            return values.fill(A::zero());
        }
        gradient.read(row, values);
        if is_mean {
            let divisor = A::from_f64(segments.iter_sources(row).len() as f64);
            values.iter_mut().for_each(|value| *value = *value / divisor);
        } else {
            let pairs = values.iter_mut().zip(&argmax[row * width..]);
            pairs
                .for_each(|(value, &argmax_row)| *value = if argmax_row == source as u32 { *value } else { A::zero() });
        }
    })
}
