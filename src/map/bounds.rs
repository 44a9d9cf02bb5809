//! The bounding box of signed coordinates.

use std::borrow::Cow;

use super::MAX_DIMS;
use crate::{
    base::{Result, require},
    copy::make_contiguous_aligned,
    launch::{Context, DevicePtr, KernelSpec, LaunchContext, ReadbackBuffer, define_kernel},
    tensor::{TensorView, check::arg},
};

define_kernel! {
    path = "map/reduce_bounds.cu";
    test_constants = "NUM_DIMS=3";
    struct ReduceBoundsParams {
        sites: DevicePtr<i32>,
        row_count: usize,
        partials: DevicePtr<u32>,
    }
    /// # Safety
    /// `sites` must be packed, with `row_count` rows of `1 + NUM_DIMS` coordinates, and at least one. `partials` must
    /// have two such rows for each block.
    unsafe fn launch_reduce_bounds;
}

/// Returns a few rows that have the same bounds as the packed, nonempty `coords`.
fn reduce_rows(launcher: &LaunchContext, coords: TensorView) -> Result<Vec<i32>> {
    const MAX_BLOCK_COUNT: usize = 100;
    let [row_count, column_count] = coords.shape_array();
    let function = launcher.get_or_load_function(&KernelSpec::new().with("NUM_DIMS", column_count - 1))?;
    let block_count = function.get_block_count(row_count.div_ceil(8)).min(MAX_BLOCK_COUNT);
    let readback = ReadbackBuffer::<{ 2 * MAX_BLOCK_COUNT * (1 + MAX_DIMS) }>::new(&launcher.target)?;
    // SAFETY: the kernel is compiled for the columns of `coords`, and `readback` has two rows for each block.
    unsafe {
        launch_reduce_bounds(launcher, function.with_grid([block_count, 1]), |tracker| ReduceBoundsParams {
            sites: tracker.track(&coords),
            row_count,
            partials: readback.pointer(),
        })
    }?;
    Ok(readback.read()?[..2 * block_count * column_count].iter().map(|value| value.cast_signed()).collect())
}

/// Returns the minimum and the maximum of each column of `[rows, 1 + axes]` coordinates, or zeros if there are no rows.
/// Without the batch index, they are the arguments of [`Lattice::enclose`](crate::Lattice::enclose). On the GPU it
/// synchronizes.
///
/// ```
/// use sparsevox::{Context, TensorView, compute_bounds};
/// let coords = TensorView::new(&[0, -3, 1, 2], &[2, 2])?;
/// assert_eq!(compute_bounds(Context::CPU, coords)?, [[0, -3], [1, 2]]);
/// # Ok::<(), sparsevox::Error>(())
/// ```
pub fn compute_bounds(context: Context, coords: TensorView<i32>) -> Result<[Vec<i32>; 2]> {
    arg("coords", coords).on(context.device())?.shape(&[None, None::<usize>])?;
    let [row_count, column_count] = coords.erase().shape_array();
    let expected = format_args!("a batch index and 1 to {MAX_DIMS} positions in each row");
    require!((2..=1 + MAX_DIMS).contains(&column_count), "coords", "{expected}", "{column_count} columns");
    if row_count == 0 {
        return Ok([vec![0; column_count], vec![0; column_count]]);
    }

    let coords = make_contiguous_aligned(context, coords.erase())?;
    let rows: Cow<[i32]> = match context {
        Context::Cpu(_) => coords.view().typed()?.as_slice()?.into(),
        Context::Gpu(gpu) => reduce_rows(&LaunchContext::new(gpu)?, coords.view())?.into(),
    };
    let (mut minimum, mut maximum) = (vec![i32::MAX; column_count], vec![i32::MIN; column_count]);
    for row in rows.chunks_exact(column_count) {
        for ((minimum, maximum), &value) in minimum.iter_mut().zip(&mut maximum).zip(row) {
            (*minimum, *maximum) = (value.min(*minimum), value.max(*maximum));
        }
    }
    Ok([minimum, maximum])
}
