//! Helpers of the CPU ops, which read and write rows of any float dtype in its accumulator type.

mod accumulator;
mod blocks;
pub(super) mod half_convert;
mod math;
mod matrix_view;
mod reducer;

pub(super) use accumulator::{
    Accumulator, dispatch_accumulator, from_accumulator, from_accumulator_uninit, to_accumulator, to_accumulator_uninit,
};
pub(super) use blocks::{Block, BlockReader, BlockWriter, dispatch_register, from_register_uninit, get_register_size};
pub(super) use math::MAX_SIMD_ANGLE;
pub(super) use matrix_view::MatrixView;
pub(super) use reducer::Reducer;

use crate::{
    base::{
        DType, Result,
        host_memory::{reserve_total, try_resize},
    },
    copy::CowTensor,
    cpu::{CpuContext, simd::dispatch},
    launch::Context,
    tensor::{Tensor, TensorView},
};

/// The minimum element count that amortizes the cost of a task.
const TASK_ELEMENTS: usize = 1 << 15;

/// Returns the row count of a task for rows of `elements_per_row` elements.
pub(super) fn get_rows_per_task(elements_per_row: usize) -> usize {
    TASK_ELEMENTS.div_ceil(elements_per_row.max(1))
}

/// The buffers that a thread reuses from one task to the next.
pub(super) trait RowScratch: Default {
    /// Reserves `len` elements in each buffer that holds rows, so that resizing it up to `len` does not allocate.
    fn reserve_elements(&mut self, len: usize) -> Result<()>;
}

impl RowScratch for () {
    fn reserve_elements(&mut self, _: usize) -> Result<()> {
        Ok(())
    }
}

impl<T> RowScratch for Vec<T> {
    fn reserve_elements(&mut self, len: usize) -> Result<()> {
        reserve_total(self, len)
    }
}

impl<A: RowScratch, B: RowScratch> RowScratch for (A, B) {
    fn reserve_elements(&mut self, len: usize) -> Result<()> {
        self.0.reserve_elements(len).and_then(|()| self.1.reserve_elements(len))
    }
}

impl<T: RowScratch, const N: usize> RowScratch for [T; N]
where
    Self: Default,
{
    fn reserve_elements(&mut self, len: usize) -> Result<()> {
        self.iter_mut().try_for_each(|scratch| scratch.reserve_elements(len))
    }
}

/// Returns the contiguous `view` in its accumulator dtype.
pub(super) fn convert_tensor_to_accumulator<'a, A: Accumulator>(
    threads: &dyn CpuContext,
    view: TensorView<'a>,
) -> Result<CowTensor<'a>> {
    if view.dtype() == A::DTYPE {
        return Ok(CowTensor::Borrowed(view));
    }
    let (mut converted, dtype) = (Context::Cpu(threads).allocate_uninit(A::DTYPE, view.shape())?, view.dtype());
    let tasks = view
        .as_bytes()?
        .chunks(TASK_ELEMENTS * dtype.size())
        .zip(converted.as_uninit_slice::<A>()?.chunks_mut(TASK_ELEMENTS));
    threads.for_each(tasks, |(), (source, destination)| dispatch!(to_accumulator_uninit(dtype, source, destination)));
    Ok(CowTensor::Copied(converted))
}

/// Returns a `[row_count, width]` tensor, each row of which `fill(scratch, row, values)` writes. `cost` is the number
/// of rows that one call processes, and determines the task size.
pub(super) fn fill_rows<A: Accumulator, S: RowScratch>(
    threads: &dyn CpuContext,
    dtype: DType,
    [row_count, width]: [usize; 2],
    cost: usize,
    fill: impl Fn(&mut S, usize, &mut [A]) + Sync,
) -> Result<Tensor> {
    let mut output = Context::Cpu(threads).allocate_uninit(dtype, &[row_count, width])?;
    let (rows_per_task, row_bytes) = (get_rows_per_task(width * cost), (width * dtype.size()).max(1));
    let tasks = output.as_uninit_bytes()?.chunks_mut(rows_per_task * row_bytes).enumerate();
    threads.try_for_each(tasks, |(scratch, values): &mut (S, Vec<A>), (task, bytes)| {
        scratch.reserve_elements(width)?;
        try_resize(values, width, A::zero())?;
        for (row, bytes) in bytes.chunks_exact_mut(row_bytes).enumerate() {
            fill(scratch, task * rows_per_task + row, values);
            // Only the bf16 conversion depends on SIMD dispatch.
            if dtype == DType::BF16 {
                dispatch!(from_accumulator_uninit(dtype, values, bytes))
            } else {
                from_accumulator_uninit(dtype, values, bytes)
            }
        }
        Ok(())
    })?;
    Ok(output)
}
