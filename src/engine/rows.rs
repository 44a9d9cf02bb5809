//! Row indices that a network computes, and stacks of rows, for exact row counts. `plan/rows.rs` handles padded rows.

use crate::{
    base::{DType, Error, Result, host_memory::try_collect, require},
    copy::concatenate_rows,
    launch::{Context, DevicePtr, FastDivmod, KernelSpec, LaunchContext, define_kernel},
    map::{Grid, MAX_ROWS},
    ops::convert_dtype,
    tensor::{Tensor, TensorView},
};

define_kernel! {
    path = "engine/write_sample_indices.cu";
    test_constants = "";
    struct WriteSampleIndicesParams {
        row_count: usize,
        cell_count: FastDivmod,
        indices: DevicePtr<i32>,
    }
    /// # Safety
    /// `indices` must have `row_count` elements.
    unsafe fn launch_write_sample_indices;
}

/// The valid values in each row of a matrix of indices.
#[derive(Clone, Copy)]
pub(super) enum IndexBounds {
    /// An index into the rows of `level`, which counts from the end if it is negative. `row_count` includes padding.
    Rows { level: usize, row_count: usize },
    /// A batch index and a position.
    Grid(Grid),
}

/// Returns the int32 or int64 matrix `indices` as nonnegative int32 values. A value outside `bounds` is an error.
pub(super) fn resolve_indices(context: Context, indices: TensorView, bounds: IndexBounds) -> Result<Tensor> {
    let wide = convert_dtype(Context::CPU, indices.to_host(context)?.erased(), DType::I64)?;
    let (values, column_count) = (wide.as_slice::<i64>()?, indices.shape()[1]);
    let (name, ranges): (_, Vec<_>) = match bounds {
        IndexBounds::Rows { row_count, .. } => {
            ("indices", std::iter::once(-(row_count as i64)..row_count as i64).collect())
        }
        IndexBounds::Grid(Grid { batch, shape }) => {
            ("coordinates", [batch].into_iter().chain(shape).take(column_count).map(|size| 0..size.into()).collect())
        }
    };
    let bounded = || values.iter().zip(ranges.iter().cycle());
    if let Some(index) = bounded().position(|(value, range)| !range.contains(value)) {
        let (row, column) = (index / column_count, index % column_count);
        let expected = format!("a value in {:?} for column {column}", ranges[column]);
        return Err(Error::argument(name, expected, format!("{} in row {row}", values[index])));
    }
    let resolved =
        try_collect(bounded().map(|(&value, range)| (value + if value < 0 { range.end } else { 0 }) as i32))?;
    Tensor::from_vec(resolved, indices.shape())?.erased().copy_to(context)
}

/// Concatenates the rows of `parts`, which are at least one matrix of equal channel counts and dtypes.
pub(super) fn stack_rows(context: Context, parts: &[TensorView]) -> Result<Tensor> {
    let row_count: usize = parts.iter().map(|part| part.shape()[0]).sum();
    require!(row_count < MAX_ROWS, "inputs", "fewer than {MAX_ROWS} rows in total", "{row_count}");
    concatenate_rows(context, parts)
}

/// Returns the int32 batch index of each of `row_count` rows, in grids of `cell_count` cells.
pub(super) fn make_sample_indices(context: Context, row_count: usize, cell_count: usize) -> Result<Tensor> {
    let Context::Gpu(gpu) = context else {
        return Tensor::from_vec(try_collect((0..row_count).map(|row| (row / cell_count) as i32))?, &[row_count]);
    };
    let launcher = LaunchContext::new(gpu)?;
    let indices = launcher.allocate_uninit(DType::I32, &[row_count])?;
    // SAFETY: `indices` is newly allocated with `row_count` elements.
    unsafe {
        launch_write_sample_indices(&launcher, launcher.configure_1d(&KernelSpec::new(), row_count)?, |tracker| {
            WriteSampleIndicesParams {
                row_count,
                cell_count: FastDivmod::new(cell_count),
                indices: tracker.track(&indices),
            }
        })
    }?;
    Ok(indices)
}
