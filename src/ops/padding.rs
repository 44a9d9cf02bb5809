//! Matrices that end with padding rows.
//!
//! An op's `row_count` argument is one int32 element on its device: the number of leading rows that are valid. It is
//! clamped to the matrix. Padding rows may hold any values, and those of a result are unspecified.

use crate::{
    base::{DType, Result, require},
    copy::{CowTensor, copy},
    launch::Context,
    tensor::{Tensor, TensorView, check::arg},
};

/// Checks that `counter`, if present, is one int32 element on the context's device.
pub(super) fn check_counter(context: Context, name: &str, counter: Option<TensorView>) -> Result<()> {
    let Some(counter) = counter else { return Ok(()) };
    arg(name, counter).on(context.device())?.dtype(DType::I32)?;
    require!(counter.layout().len() == 1, "{name}", "one element", "shape {:?}", counter.shape());
    Ok(())
}

/// Returns the value of a checked host `row_count`, for a matrix of `capacity` rows. Like a kernel, it reads the count
/// as unsigned.
pub(super) fn read_row_count(row_count: Option<TensorView>, capacity: usize) -> Result<usize> {
    let Some(row_count) = row_count else { return Ok(capacity) };
    Ok(capacity.min(row_count.typed::<i32>()?.as_slice()?[0] as u32 as usize))
}

/// Extends `matrix` to `capacity` rows with zeros.
pub(super) fn pad_rows<'a>(context: Context, matrix: CowTensor<'a>, capacity: usize) -> Result<CowTensor<'a>> {
    let [row_count, channel_count] = matrix.view().shape_array();
    if row_count == capacity {
        return Ok(matrix);
    }
    let mut padded = Tensor::zeros(&context, matrix.view().dtype(), &[capacity, channel_count])?;
    copy(context, matrix.view(), padded.erased_mut()?.slice(0, 0..row_count)?)?;
    Ok(CowTensor::Copied(padded))
}

/// [`pad_rows`] for an owned matrix.
pub(super) fn pad_result(context: Context, matrix: Tensor, capacity: usize) -> Result<Tensor> {
    match pad_rows(context, CowTensor::Copied(matrix), capacity)? {
        CowTensor::Copied(padded) => Ok(padded),
        CowTensor::Borrowed(view) => view.copy_to(context),
    }
}
