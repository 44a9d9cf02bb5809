//! Gathering rows by index, and the index validation that scatter shares.

mod gpu;
pub(super) mod index_check;

use super::cpu::get_rows_per_task;
use crate::{
    base::{
        DType, Result,
        host_memory::{init_filled, try_collect},
        require,
    },
    copy::{CowTensor, make_contiguous_aligned},
    launch::{Context, LaunchContext},
    map::MAX_ROWS,
    tensor::{Tensor, TensorView, check::arg},
};

/// Checks an int32 or int64 vector, of `len` elements if that is provided, and makes it contiguous.
pub(super) fn check_index_vector<'a, I>(
    context: Context,
    index: TensorView<'a, I>,
    len: Option<usize>,
) -> Result<CowTensor<'a>> {
    arg("index", index).on(context.device())?.dtype_in(&[DType::I32, DType::I64])?.shape(&[len])?;
    require!(index.shape()[0] <= MAX_ROWS, "index", "at most {MAX_ROWS} entries", "{}", index.shape()[0]);
    make_contiguous_aligned(context, index)
}

/// Converts a packed host `index` to row indices, with `row_count` in place of -1. A value outside `-1..row_count` is
/// an error.
pub(super) fn validate_indices(index: TensorView, row_count: usize) -> Result<Vec<u32>> {
    fn convert(values: &[impl Copy + Into<i64>], row_count: usize) -> Result<Vec<u32>> {
        if let Some(position) = values.iter().position(|&row| !(-1..row_count as i64).contains(&row.into())) {
            require!(
                false,
                "index",
                "-1 or a row below {row_count}",
                "{} at position {position}",
                values[position].into()
            );
        }
        try_collect(values.iter().map(|&row| (row.into() as u32).min(row_count as u32)))
    }
    match index.dtype() {
        DType::I32 => convert(index.typed::<i32>()?.as_slice()?, row_count),
        _ => convert(index.typed::<i64>()?.as_slice()?, row_count),
    }
}

/// Whether an op checks its indices on the GPU, which synchronizes.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum IndexValidation {
    /// An index outside `-1..row_count` is an error.
    Check,
    /// The GPU treats such an index as -1.
    Skip,
}

/// Returns the rows of `source`, a matrix of any dtype, at an int32 or int64 `index`. -1 produces a row of zeros, and
/// any other value out of range is an error. On the GPU it synchronizes with that check, but not with the copy.
///
/// ```
/// use sparsevox::{Context, TensorView, ops::gather};
/// let source = TensorView::new(&[1u8, 2, 3, 4], &[2, 2])?;
/// let rows = gather(Context::CPU, source, TensorView::new(&[1, -1, 0], &[3])?)?;
/// assert_eq!(rows.as_slice::<u8>()?, [3, 4, 0, 0, 1, 2]);
/// # Ok::<(), sparsevox::Error>(())
/// ```
pub fn gather<T, I>(context: Context, source: TensorView<T>, index: TensorView<I>) -> Result<Tensor> {
    gather_rows(context, source.erase(), index.erase(), IndexValidation::Check)
}

pub(crate) fn gather_rows(
    context: Context,
    source: TensorView,
    index: TensorView,
    validation: IndexValidation,
) -> Result<Tensor> {
    arg("source", source).on(context.device())?.shape(&[None, None])?;
    let (row_count, row_bytes) = (source.shape()[0], source.shape()[1] * source.dtype().size());
    require!(row_count <= MAX_ROWS, "source", "at most {MAX_ROWS} rows", "{row_count}");
    let (index, source) = (check_index_vector(context, index, None)?, make_contiguous_aligned(context, source)?);
    let (index, source) = (index.view(), source.view());
    let mut output = context.allocate_uninit(source.dtype(), &[index.shape()[0], source.shape()[1]])?;
    match context {
        Context::Cpu(threads) => {
            let (row_indices, source, rows_per_task) =
                (validate_indices(index, row_count)?, source.as_bytes()?, get_rows_per_task(row_bytes / 4));
            let tasks = output.as_uninit_bytes()?.chunks_mut((rows_per_task * row_bytes).max(1));
            threads.for_each(tasks.zip(row_indices.chunks(rows_per_task)), |(), (output, row_indices)| {
                for (target, &row) in output.chunks_exact_mut(row_bytes).zip(row_indices) {
                    match source[row as usize * row_bytes..].get(..row_bytes) {
                        Some(values) => target.write_copy_of_slice(values),
                        None => init_filled(target, 0),
                    };
                }
            });
        }
        Context::Gpu(gpu) => {
            gpu::gather_rows(&LaunchContext::new(gpu)?, source, index, output.erased_mut()?, validation)?
        }
    }
    Ok(output)
}
