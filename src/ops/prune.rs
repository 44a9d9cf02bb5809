//! Pruning: selecting the rows for which a mask is nonzero.

use super::{
    AtSites, Reduce,
    cpu::{Accumulator, MatrixView, dispatch_accumulator},
    gather::{IndexValidation, gather_rows},
    scatter,
    union::check_features_at_sites,
    validate::check_float_matrix,
};
use crate::{
    base::{DType, Result, host_memory::try_collect, require},
    copy::{CowTensor, make_contiguous_aligned},
    launch::{Context, DevicePtr, DeviceRowCount, KernelSpec, LaunchContext, RowCount, ScanGrid, define_kernel},
    map::{Grid, MAX_ROWS, Sites},
    tensor::{Tensor, TensorView, check::arg},
};

define_kernel! {
    path = "prune/compact_rows.cu";
    test_constants = "NUM_DIMS=1 HAS_SITES=0";
    struct CompactRowsParams {
        sites: DevicePtr<i32>,
        mask: DevicePtr,
        row_count: usize,
        scan_state: DevicePtr<u64>,
        selected_indices: DevicePtr<i32>,
        selected_sites: DevicePtr<i32>,
        capacity: usize,
        selected_count: DevicePtr<u32>,
    }
    /// # Safety
    /// The grid and the zeroed `scan_state` must be those of the [`ScanGrid`] of `row_count`. `mask` must have
    /// `row_count` elements of the kernel's dtype, `selected_indices` must have `capacity`, and `selected_count` one.
    /// With `HAS_SITES`, `sites` and `selected_sites` must be packed, with `row_count` and `capacity` rows.
    unsafe fn launch_compact_rows;
}

/// The int32 indices of the selected rows, and their coordinates if those of the input were provided.
type CompactedRows = (Tensor, Option<Tensor>);

/// Checks a bool mask of `row_count` elements, if that is provided, or of at most `MAX_ROWS`.
fn pack_bool_mask<'a>(context: Context, mask: TensorView<'a, bool>, row_count: Option<usize>) -> Result<CowTensor<'a>> {
    arg("mask", mask).on(context.device())?.shape(&[row_count])?;
    require!(mask.shape()[0] <= MAX_ROWS, "mask", "at most {MAX_ROWS} rows", "{}", mask.shape()[0]);
    make_contiguous_aligned(context, mask)
}

/// Selects the rows for which `mask`, a packed bool vector or float column, is nonzero.
fn compact_rows(
    context: Context,
    mask: TensorView,
    sites: Option<&Sites>,
    row_count: RowCount,
) -> Result<CompactedRows> {
    let Context::Gpu(gpu) = context else {
        let indices = match mask.dtype() {
            DType::Bool => collect_indices(mask.typed::<bool>()?.as_slice()?.iter().copied()),
            dtype => dispatch_accumulator!(dtype, find_nonzero_rows(mask)),
        }?;
        let gather_coords =
            |sites: &Sites| gather_rows(context, sites.coords().erased(), indices.erased(), IndexValidation::Skip);
        let coords = sites.map(gather_coords).transpose()?;
        return Ok((indices, coords));
    };
    let launcher = LaunchContext::new(gpu)?;
    match row_count {
        // SAFETY: a `DeviceRowCount` is valid for two writes.
        RowCount::Device(count) => unsafe { compact_on_gpu(&launcher, mask, sites, count.capacity(), count.pointer()) },
        RowCount::Host => {
            let readback = launcher.allocate_readback()?;
            // SAFETY: `readback` has four values.
            let (indices, coords) =
                unsafe { compact_on_gpu(&launcher, mask, sites, mask.shape()[0], readback.pointer()) }?;
            let selected_count = readback.read()?[0] as usize;
            let truncate = |tensor: Tensor| tensor.slice(0, 0..selected_count);
            Ok((truncate(indices)?, coords.map(truncate).transpose()?))
        }
    }
}

fn find_nonzero_rows<A: Accumulator>(mask: TensorView) -> Result<Tensor> {
    let (rows, mut scratch) = (MatrixView::new(mask)?, Vec::<A>::new());
    collect_indices((0..mask.shape()[0]).map(|row| rows.get_row(row, &mut scratch)[0] != A::zero()))
}

fn collect_indices(mask: impl Iterator<Item = bool>) -> Result<Tensor> {
    let indices = try_collect((0i32..).zip(mask).filter_map(|(row, is_selected)| is_selected.then_some(row)))?;
    let shape = [indices.len()];
    Tensor::from_vec(indices, &shape)
}

/// Returns the first `capacity` selected rows, padded with -1, and writes the total count to `selected_count`.
///
/// # Safety
/// `selected_count` must be valid for one write when the kernel runs.
unsafe fn compact_on_gpu(
    launcher: &LaunchContext,
    mask: TensorView,
    sites: Option<&Sites>,
    capacity: usize,
    selected_count: DevicePtr<u32>,
) -> Result<CompactedRows> {
    let (row_count, dims, coords) = (mask.shape()[0], sites.map_or(1, Sites::dims), sites.map(Sites::coords));
    assert!(sites.is_none_or(|sites| sites.len() == row_count), "the mask must have one element for each site");
    let spec = KernelSpec::new().with("NUM_DIMS", dims).with("HAS_SITES", sites.is_some().into());
    let spec = if mask.dtype() == DType::Bool { spec } else { spec.with_dtype(mask.dtype()) };
    let scan = ScanGrid::new(row_count);
    let scan_state = scan.allocate_state(launcher)?;
    let indices = launcher.allocate_filled(DType::I32, &[capacity], 0xff)?;
    let selected_coords =
        sites.map(|_| launcher.allocate_filled(DType::I32, &[capacity, 1 + dims], 0xff)).transpose()?;
    // SAFETY: `mask` is packed and has the rows of `sites`, the outputs have `capacity` rows, and the grid and
    // `scan_state` are those of `scan`. The caller guarantees that `selected_count` is valid.
    unsafe {
        launch_compact_rows(launcher, launcher.get_or_load_function(&spec)?.with_grid(scan.size()), |tracker| {
            CompactRowsParams {
                sites: tracker.track(&coords),
                mask: tracker.track(&mask),
                row_count,
                scan_state: tracker.track(&scan_state),
                selected_indices: tracker.track(&indices),
                selected_sites: tracker.track(&selected_coords),
                capacity,
                selected_count,
            }
        })
    }?;
    Ok((indices, selected_coords))
}

/// Returns the indices and the sites of the rows that `compact_rows` selects.
fn compact_sites(context: Context, sites: &Sites, mask: TensorView, row_count: RowCount) -> Result<(Tensor, Sites)> {
    // Indexing the selected sites counts the distinct ones, which must not overwrite the number of rows.
    let scratch = row_count.capacity().map(|_| context.allocate_uninit(DType::I32, &[2])).transpose()?;
    let distinct_count = row_count.capacity().zip(scratch.as_ref()).map_or(RowCount::Host, |(capacity, scratch)| {
        // SAFETY: `scratch` has two elements, and is freed in the order of the stream that runs the kernels below.
        RowCount::Device(unsafe { DeviceRowCount::new(capacity, DevicePtr::untracked(scratch.as_ptr().cast())) })
    });
    let (indices, coords) = compact_rows(context, mask, Some(sites), row_count)?;
    let (coords, grid) = (coords.expect("the input has sites"), Grid::new(sites.batch(), &sites.shape())?);
    Ok((
        indices,
        Sites::index_coords(
            context,
            CowTensor::Borrowed(coords.erased()),
            grid,
            distinct_count,
            sites.has_duplicates(),
        )?,
    ))
}

/// Returns the int32 indices and the sites of the rows for which `mask`, a column of bools or floats, is nonzero.
pub(crate) fn prune_sites(
    context: Context,
    sites: &Sites,
    mask: TensorView,
    row_count: RowCount,
) -> Result<(Tensor, Sites)> {
    arg("mask", mask).shape(&[sites.len(), 1])?;
    let mask = match mask.dtype() {
        DType::Bool => pack_bool_mask(context, mask.squeeze(1)?.typed()?, None),
        _ => check_float_matrix(context, "mask", mask, None),
    }?;
    compact_sites(context, sites, mask.view(), row_count)
}

/// Returns the rows for which `mask` is true, in their order, with their sites. On the GPU it synchronizes to read
/// their number.
///
/// ```
/// use sparsevox::{Context, Sites, TensorView, ops};
/// let sites = Sites::new(Context::CPU, TensorView::new(&[0, 7, 0, 2, 0, 4], &[3, 2])?, 1, &[8])?;
/// let (features, mask) = (TensorView::new(&[1.0f32, 2.0, 3.0], &[3, 1])?, [true, false, true]);
/// let (features, sites) = ops::prune(Context::CPU, (features, &sites), TensorView::new(&mask, &[3])?)?;
/// assert_eq!(features.as_slice::<f32>()?, [1.0, 3.0]);
/// assert_eq!(sites.coords().as_slice::<i32>()?, [0, 7, 0, 4]);
/// # Ok::<(), sparsevox::Error>(())
/// ```
pub fn prune<T>(context: Context, input: AtSites<T>, mask: TensorView<bool>) -> Result<(Tensor, Sites)> {
    check_features_at_sites(context, "input", input)?;
    let (features, sites) = input;
    let mask = pack_bool_mask(context, mask, Some(sites.len()))?;
    let (indices, sites) = compact_sites(context, sites, mask.view(), RowCount::Host)?;
    Ok((gather_rows(context, features.erase(), indices.erased(), IndexValidation::Skip)?, sites))
}

/// Returns the gradient of [`prune`] with respect to its features.
pub fn prune_gradient<T>(context: Context, gradient: TensorView<T>, mask: TensorView<bool>) -> Result<Tensor> {
    let (indices, _) = compact_rows(context, pack_bool_mask(context, mask, None)?.view(), None, RowCount::Host)?;
    arg("gradient", gradient).shape(&[Some(indices.shape()[0]), None])?;
    scatter(context, gradient, indices.erased(), mask.shape()[0], Reduce::Sum)
}
