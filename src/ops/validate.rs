//! Argument validation that several ops share.

use crate::{
    base::{DType, Error, Result, format_choices, require},
    copy::{CowTensor, make_contiguous_aligned},
    launch::Context,
    map::MAX_ROWS,
    tensor::{TensorView, check::arg},
};

/// The dtypes of the elementwise ops and the channel reductions.
pub(super) const ALL_DTYPES: &[DType] =
    &[DType::F16, DType::BF16, DType::F32, DType::F64, DType::I32, DType::I64, DType::Bool];

/// The floats and the integers.
pub(super) const NUMERIC_DTYPES: &[DType] = ALL_DTYPES.split_at(6).0;

/// The integers and bool.
pub(super) const BITWISE_DTYPES: &[DType] = ALL_DTYPES.split_at(4).1;

/// Checks that the dtype of an operand of `op` is one of `supported`.
pub(super) fn check_operand_dtype(op: impl std::fmt::Debug, actual: DType, supported: &[DType]) -> Result<()> {
    if supported.contains(&actual) {
        return Ok(());
    }
    Err(Error::argument(format!("{op:?}"), format!("dtype {}", format_choices(supported)), actual))
}

/// Checks that `actual` is `dtype` or its accumulator.
pub(super) fn check_storage_or_accumulator_dtype(name: &str, actual: DType, dtype: DType) -> Result<()> {
    let allowed = [dtype, dtype.accumulator()];
    if allowed.contains(&actual) {
        return Ok(());
    }
    let distinct = &allowed[usize::from(allowed[0] == allowed[1])..];
    Err(Error::argument(name, format!("dtype {}", format_choices(distinct)), actual))
}

/// Checks that `vector`, if present, has `channel_count` elements and a device and dtype that are compatible with
/// `features`.
pub(super) fn check_channel_vector(
    name: &str,
    vector: Option<TensorView>,
    features: TensorView,
    channel_count: usize,
) -> Result<()> {
    let Some(vector) = vector else { return Ok(()) };
    arg(name, vector).on(features.device())?;
    check_storage_or_accumulator_dtype(name, vector.dtype(), features.dtype())?;
    arg(name, vector).shape(&[channel_count]).map(drop)
}

/// Checks a float matrix, of `row_count` rows if that is provided, and makes it contiguous.
pub(super) fn check_float_matrix<'a, T>(
    context: Context,
    name: &str,
    view: TensorView<'a, T>,
    row_count: Option<usize>,
) -> Result<CowTensor<'a>> {
    arg(name, view).on(context.device())?.dtype_in(DType::FLOATS)?.shape(&[row_count, None])?;
    require!(view.shape()[0] <= MAX_ROWS, "{name}", "at most {MAX_ROWS} rows", "{}", view.shape()[0]);
    make_contiguous_aligned(context, view)
}

/// Checks a matrix with the device, dtype and width of `reference`, and makes it contiguous.
pub(super) fn check_matrix_like<'a, T>(
    context: Context,
    name: &str,
    view: TensorView<'a, T>,
    row_count: usize,
    reference: TensorView,
) -> Result<CowTensor<'a>> {
    arg(name, view).like(reference)?.shape(&[row_count, reference.shape()[1]])?;
    make_contiguous_aligned(context, view)
}
