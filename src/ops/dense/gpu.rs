//! Dense conversion on the GPU.

use crate::{
    base::{DType, Result, require},
    launch::{AsKernelArg, DevicePtr, FastDivmod, KernelSpec, LaunchContext, ScanGrid, define_kernel},
    map::{CoordIndexLayout, Grid, MAX_DIMS, MAX_ROWS, Sites},
    tensor::{Tensor, TensorView},
};

define_kernel! {
    path = "dense/scatter_gather.cu";
    test_constants = "NUM_DIMS=3 UNIT_BYTES=2 TO_DENSE=1";
    struct ScatterGatherParams {
        sites: DevicePtr<i32>,
        index: CoordIndexLayout,
        nodes: DevicePtr,
        channel_count: usize,
        rows_are_inner: u64,
        inner_size: FastDivmod,
        features: DevicePtr,
        dense: DevicePtr,
        strides: [i64; MAX_DIMS + 2],
    }
    /// # Safety
    /// `sites`, `index` and `nodes`, which may be null, must belong to one [`Sites`]. `features` must be packed, with
    /// its rows and `channel_count` channels. `dense` must be valid at `strides` for every cell of its grid and
    /// channel.
    unsafe fn launch_scatter_gather;
}

define_kernel! {
    path = "dense/nonzero.cu";
    test_constants = "DTYPE=2 NUM_DIMS=3";
    struct NonzeroParams {
        dense: DevicePtr,
        cell_count: usize,
        channel_count: usize,
        grid: Grid,
        scan_state: DevicePtr<u64>,
        sites: DevicePtr<i32>,
        capacity: usize,
        readback: DevicePtr<u32>,
    }
    /// # Safety
    /// The grid and the zeroed `scan_state` must be those of the [`ScanGrid`] of `cell_count`. `dense` must have
    /// `cell_count * channel_count` elements of the kernel's dtype, and `sites` must have `capacity` rows. `readback`
    /// must be null or valid for one write.
    unsafe fn launch_nonzero;
}

/// Copies rows between the packed `features` and `dense`. `dense_view` is a channels-last view of `dense`.
pub(super) fn copy_sparse_dense(
    launcher: &LaunchContext,
    features: &dyn AsKernelArg,
    sites: &Sites,
    dense: &dyn AsKernelArg,
    dense_view: TensorView,
    to_dense: bool,
) -> Result<()> {
    let (row_count, dims, channel_count) = (sites.len(), sites.dims(), dense_view.shape()[1 + sites.dims()]);
    let mut strides = [0i64; MAX_DIMS + 2];
    strides.iter_mut().zip(dense_view.layout().strides()).for_each(|(element, &stride)| *element = stride as i64);
    strides[MAX_DIMS + 1] = strides[1 + dims];
    let rows_are_inner = strides[dims].unsigned_abs() < strides[MAX_DIMS + 1].unsigned_abs();
    let spec = KernelSpec::new().with("NUM_DIMS", dims).with("UNIT_BYTES", dense_view.dtype().size());
    let config = launcher.configure_1d(&spec.with("TO_DENSE", to_dense.into()), row_count * channel_count)?;
    let nodes = sites.has_duplicates().then_some(&sites.index_buffer);
    // SAFETY: `write_dense` and `sample_dense` have checked the shapes of `features` and `dense` against `sites`.
    unsafe {
        launch_scatter_gather(launcher, config, |tracker| ScatterGatherParams {
            sites: tracker.track(sites.coords()),
            index: sites.index,
            nodes: tracker.track(&nodes),
            channel_count,
            rows_are_inner: rows_are_inner.into(),
            inner_size: FastDivmod::new(if rows_are_inner { row_count } else { channel_count }),
            features: tracker.track(features),
            dense: tracker.track(dense),
            strides,
        })
    }
}

/// Returns the coordinates of the nonzero cells of the packed, channels-last `dense`.
pub(super) fn find_nonzero_cells(launcher: &LaunchContext, dense: TensorView, grid: Grid) -> Result<Tensor> {
    let (dims, cell_count) = (dense.shape().len() - 2, grid.cell_count() as usize);
    let function =
        launcher.get_or_load_function(&KernelSpec::new().with_dtype(dense.dtype()).with("NUM_DIMS", dims))?;
    let (channel_count, scan) = (dense.shape()[1 + dims], ScanGrid::new(cell_count));
    let run_scan = |capacity: usize, readback: DevicePtr<u32>| -> Result<Tensor> {
        let (scan_state, coords) =
            (scan.allocate_state(launcher)?, launcher.allocate_uninit(DType::I32, &[capacity, 1 + dims])?);
        // SAFETY: `dense` is packed and has the cells of `grid`, `coords` has `capacity` rows, the grid and
        // `scan_state` are those of `scan`, and both calls below pass a valid `readback`.
        unsafe {
            launch_nonzero(launcher, function.with_grid(scan.size()), |tracker| NonzeroParams {
                dense: tracker.track(&dense),
                cell_count,
                channel_count,
                grid,
                scan_state: tracker.track(&scan_state),
                sites: tracker.track(&coords),
                capacity,
                readback,
            })
        }?;
        Ok(coords)
    };
    let readback = launcher.allocate_readback()?;
    run_scan(0, readback.pointer())?;
    let row_count = readback.read()?[0] as usize;
    require!(row_count <= MAX_ROWS, "dense", "at most {MAX_ROWS} occupied cells", "{row_count}");
    run_scan(row_count, DevicePtr::NULL)
}
