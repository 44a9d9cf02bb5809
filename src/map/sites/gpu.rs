//! Building a coordinate index on the GPU.

use super::{Sites, check_in_bounds, check_row_count};
use crate::{
    base::{DType, Result},
    copy::CowTensor,
    launch::{DevicePtr, FastDivmod, KernelSpec, LaunchContext, RowCount, ScanGrid, define_kernel},
    map::{
        Grid, MAX_DIMS,
        index::{CoordIndexLayout, OccupancyNode},
        window::Window,
    },
    runtime::constants::DECODE_MAX_LEAVES_PER_THREAD,
    tensor::{Tensor, TensorView},
};

define_kernel! {
    path = "map/set_occupancy_bits.cu";
    test_constants = "NUM_DIMS=3 KERNEL_SIZE_0=3 KERNEL_SIZE_1=3 KERNEL_SIZE_2=3 KERNEL_SIZE_3=1 IS_TRANSPOSED=1 \
        STRIDE_0=2 STRIDE_1=2 STRIDE_2=2 STRIDE_3=1 DILATION_0=1 DILATION_1=1 DILATION_2=1 DILATION_3=1";
    struct SetOccupancyBitsParams {
        sites: DevicePtr<i32>,
        row_count: usize,
        window: [u32; MAX_DIMS],
        index: CoordIndexLayout,
        nodes: DevicePtr<OccupancyNode>,
        level: usize,
        shape: DevicePtr<u32>,
    }
    /// # Safety
    /// `sites` must be packed, with `row_count` rows of `1 + NUM_DIMS` coordinates. `nodes` must have the layout
    /// `index`, and `level` must be one of its levels. `shape` must be null or have `NUM_DIMS` sizes.
    unsafe fn launch_set_occupancy_bits;
}

define_kernel! {
    path = "map/scan_popcounts.cu";
    test_constants = "";
    struct ScanPopcountsParams {
        nodes: DevicePtr<OccupancyNode>,
        level_offset: usize,
        node_count: usize,
        scan_state_offset: usize,
        readback: DevicePtr<u32>,
    }
    /// # Safety
    /// The grid must be the [`ScanGrid`] of `node_count`. `nodes` must have that many nodes from `level_offset`, and a
    /// zeroed scan state from `scan_state_offset`. `readback` must be null or valid for one write.
    unsafe fn launch_scan_popcounts;
}

define_kernel! {
    path = "map/index_rows.cu";
    test_constants = "NUM_DIMS=3";
    struct IndexRowsParams {
        sites: DevicePtr<i32>,
        index: CoordIndexLayout,
        nodes: DevicePtr<OccupancyNode>,
        copied_sites: DevicePtr<i32>,
        readback: DevicePtr<u32>,
    }
    /// # Safety
    /// `sites`, and `copied_sites` unless it is null, must be packed, with `index.row_count` rows of `1 + NUM_DIMS` coordinates. `nodes`
    /// must have the layout `index`, which must be unsorted. `readback` must be valid for two values.
    unsafe fn launch_index_rows;
}

define_kernel! {
    path = "map/decode_coords.cu";
    test_constants = "NUM_DIMS=3";
    struct DecodeCoordsParams {
        index: CoordIndexLayout,
        nodes: DevicePtr<OccupancyNode>,
        shape: GridDivisors,
        leaves_per_thread: usize,
        sites: DevicePtr<i32>,
    }
    /// # Safety
    /// `nodes` must have the layout `index`, and `sites` must be packed, with `index.row_count` rows of `1 + NUM_DIMS`
    /// coordinates.
    unsafe fn launch_decode_coords;
}

/// `Vector<FastDivmod, MAX_DIMS>` in CUDA.
#[repr(C, align(16))]
struct GridDivisors([FastDivmod; MAX_DIMS]);

/// Returns the buffer of `index` for the neighbors of the packed `coords` under `window`, and writes the number of
/// distinct neighbors to `site_count`. Unless `shape` is null, neighbors beyond its sizes are omitted.
///
/// # Safety
/// When the kernels run, `site_count` must be valid for one write, and `shape` must be null or have a size for each
/// axis.
unsafe fn build_levels(
    launcher: &LaunchContext,
    coords: TensorView,
    window: &Window,
    index: CoordIndexLayout,
    site_count: DevicePtr<u32>,
    shape: DevicePtr<u32>,
) -> Result<Tensor> {
    let set_bits = window.make_kernel_spec();
    let scan_popcounts = launcher.get_or_load_function(&KernelSpec::new())?;
    let nodes = launcher.allocate_zeros(DType::I32, &[index.len(), 2])?;
    let (row_count, level_count, mut scan_state_offset) = (coords.shape()[0], index.level_count as usize, 0);
    for level in 0..level_count {
        let level_range = index.get_level_range(level);
        let scan = ScanGrid::new(level_range.len());
        // SAFETY: `nodes` is zeroed and has the layout `index`, which begins with the scan state of each level in
        // order. The caller guarantees that `site_count` and `shape` are valid.
        unsafe {
            launch_set_occupancy_bits(launcher, launcher.configure_1d(&set_bits, row_count)?, |tracker| {
                SetOccupancyBitsParams {
                    sites: tracker.track(&coords),
                    row_count,
                    window: window.padding,
                    index,
                    nodes: tracker.track(&nodes),
                    level,
                    shape,
                }
            })?;
            launch_scan_popcounts(launcher, scan_popcounts.with_grid(scan.size()), |tracker| ScanPopcountsParams {
                nodes: tracker.track(&nodes),
                level_offset: level_range.start,
                node_count: level_range.len(),
                scan_state_offset,
                readback: if level + 1 == level_count { site_count } else { DevicePtr::NULL },
            })?;
        }
        scan_state_offset += scan.state_len();
    }
    Ok(nodes)
}

/// Indexes the packed `coords`, and copies them if they are borrowed. `readback` receives the number of distinct sites,
/// followed by a flag that is set if a row is outside the grid.
///
/// # Safety
/// `index` must be unsorted and have the rows of `coords`. `readback` must be valid for two writes when the
/// kernels run.
unsafe fn index_rows(
    launcher: &LaunchContext,
    coords: CowTensor,
    index: CoordIndexLayout,
    readback: DevicePtr<u32>,
) -> Result<Sites> {
    let input_coords = coords.view();
    let (row_count, dims) = (input_coords.shape()[0], input_coords.shape()[1] - 1);
    let is_borrowed = matches!(coords, CowTensor::Borrowed(_));
    let copied_coords = is_borrowed.then(|| launcher.allocate_uninit(DType::I32, input_coords.shape())).transpose()?;
    // SAFETY: the caller guarantees that `readback` is valid.
    let nodes =
        unsafe { build_levels(launcher, input_coords, &Window::identity(dims), index, readback, DevicePtr::NULL) }?;
    let config = launcher.configure_1d(&KernelSpec::new().with("NUM_DIMS", dims), row_count)?;
    // SAFETY: `nodes` has the layout `index`, and a copy has the shape of `input_coords`. The caller guarantees that
    // `index` is unsorted and has that many rows, and that `readback` is valid.
    unsafe {
        launch_index_rows(launcher, config, |tracker| IndexRowsParams {
            sites: tracker.track(&input_coords),
            index,
            nodes: tracker.track(&nodes),
            copied_sites: tracker.track(&copied_coords),
            readback,
        })
    }?;
    let coords = copied_coords.map_or_else(|| coords.into_owned(launcher.context()), Ok)?;
    Ok(Sites { coords, index, index_buffer: nodes, has_duplicates: false })
}

/// Indexes the packed `coords`. If the row count is on the host, it checks them and finds whether any repeat.
pub(super) fn build_input_index(
    launcher: &LaunchContext,
    coords: CowTensor,
    index: CoordIndexLayout,
    row_count: RowCount,
) -> Result<Sites> {
    debug_assert!(index.is_sorted == 0 && index.row_count as usize == coords.view().shape()[0]);
    if let RowCount::Device(count) = row_count {
        // SAFETY: `Sites::index_coords` has computed `index` for `coords`, and a `DeviceRowCount` is valid for two
        // writes.
        return unsafe { index_rows(launcher, coords, index, count.pointer()) };
    }
    let readback = launcher.allocate_readback()?;
    // SAFETY: `Sites::index_coords` has computed `index` for `coords`, and `readback` has four values.
    let sites = unsafe { index_rows(launcher, coords, index, readback.pointer()) }?;
    let [distinct_count, is_out_of_bounds, ..] = readback.read()?;
    if is_out_of_bounds != 0 {
        check_in_bounds(sites.coords.erased().to_host(launcher.context())?.as_slice()?, &index.grid, sites.dims())?;
    }
    Ok(Sites { has_duplicates: distinct_count < index.row_count, ..sites })
}

/// Returns the distinct neighbors in `grid` of `input_coords` under `window`, in coordinate order.
pub(super) fn build_output_sites(
    launcher: &LaunchContext,
    input_coords: &Tensor,
    window: &Window,
    grid: Grid,
    row_count: RowCount,
) -> Result<Sites> {
    let (device, [input_row_count, column_count]) = (input_coords.device(), input_coords.erased().shape_array());
    let (index, nodes, coords) = match row_count {
        RowCount::Host => {
            let mut index = CoordIndexLayout::new(grid, device, input_row_count, window.max_fan_out());
            let readback = launcher.allocate_readback()?;
            // SAFETY: `readback` has four values.
            let nodes = unsafe {
                build_levels(launcher, input_coords.erased(), window, index, readback.pointer(), DevicePtr::NULL)
            }?;
            index.row_count = check_row_count(readback.read()?[0] as usize)?;
            (index, nodes, launcher.allocate_uninit(DType::I32, &[index.row_count as usize, column_count])?)
        }
        RowCount::Device(count) => {
            let mut index = CoordIndexLayout::new(grid, device, count.capacity(), 1);
            index.row_count = check_row_count(count.capacity())?;
            let coords = launcher.allocate_uninit(DType::I32, &[count.capacity(), column_count])?;
            // SAFETY: a `DeviceRowCount` is valid for two writes, and its shape is null or has `MAX_DIMS` sizes.
            (
                index,
                unsafe {
                    build_levels(launcher, input_coords.erased(), window, index, count.pointer(), count.shape())
                }?,
                coords,
            )
        }
    };

    let leaf_count = index.get_level_range(index.level_count as usize - 1).len();
    let spec = KernelSpec::new().with("NUM_DIMS", column_count - 1);
    // Threads take several leaves only if they still fill the GPU.
    let leaves_per_thread =
        (leaf_count / (launcher.properties().processors * 1024)).clamp(1, DECODE_MAX_LEAVES_PER_THREAD);
    let thread_count = leaf_count.div_ceil(leaves_per_thread).max(row_count.capacity().unwrap_or(0).div_ceil(8));
    let config = launcher.configure_1d(&spec, thread_count)?;
    let shape = GridDivisors(grid.shape.map(|size| FastDivmod::new(size as usize)));
    // SAFETY: `nodes` has the layout `index`, and `coords` is newly allocated with `index.row_count` rows.
    unsafe {
        launch_decode_coords(launcher, config, |tracker| DecodeCoordsParams {
            index,
            nodes: tracker.track(&nodes),
            shape,
            leaves_per_thread,
            sites: tracker.track(&coords),
        })
    }?;
    Ok(Sites { coords, index, index_buffer: nodes, has_duplicates: false })
}
