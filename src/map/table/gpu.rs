//! Building a neighbor table on the GPU.

use super::{NeighborTable, SCHEDULE_TILE_ROWS, UsageHint, get_mask_shape, get_schedules_len};
use crate::{
    base::{DType, Result},
    launch::{
        ArgumentTracker, DevicePtr, KernelParams, KernelSpec, LaunchConfig, LaunchContext, define_kernel,
        define_parameters, load_sort_kernels, sort_by_key,
    },
    map::{
        MAX_DIMS, Sites,
        index::{CoordIndexLayout, OccupancyNode},
        window::{KernelShape, Window},
    },
    runtime::{
        Architecture,
        constants::{CONV_TILE_ROWS, MAX_SCHEDULE_TILES, RADIX_BITS, SORT_KEY_BITS, TABLE_BLOCK_ROWS},
    },
    tensor::Tensor,
};

define_parameters! {
    /// `TABLE_PARAMETERS` in `cuda/map/build_table.cuh`.
    struct TableParams {
        row_count: u32,
        sort_pairs: DevicePtr<[u32; 2]>,
        entries: DevicePtr<i32>,
        row_permutation: DevicePtr<i32>,
        tap_masks: DevicePtr<u32>,
    }
}

define_kernel! {
    path = "map/build_table_from_coords.cu";
    test_constants = "NUM_DIMS=3 KERNEL_SIZE_0=3 KERNEL_SIZE_1=3 KERNEL_SIZE_2=3 KERNEL_SIZE_3=1 IS_TRANSPOSED=0 \
        STRIDE_0=2 STRIDE_1=2 STRIDE_2=2 STRIDE_3=1 DILATION_0=1 DILATION_1=1 DILATION_2=1 DILATION_3=1 \
        WRITE_SORT_KEYS=0";
    struct BuildTableFromCoordsParams {
        ..table: TableParams,
        output_sites: DevicePtr<i32>,
        inverted_output_rows: DevicePtr<u32>,
        window: [u32; MAX_DIMS],
        index: CoordIndexLayout,
        nodes: DevicePtr<OccupancyNode>,
        is_submanifold: u64,
    }
    /// # Safety
    /// `table` must be from [`TableBuffers::make_params`] for the kernel's taps. `output_sites` must be packed, with
    /// `row_count` rows, and `inverted_output_rows` must be null or as long. `nodes` must have the layout `index`.
    unsafe fn launch_build_table_from_coords;
}

define_kernel! {
    path = "map/build_table_from_entries.cu";
    test_constants = "NUM_DIMS=3 KERNEL_SIZE_0=3 KERNEL_SIZE_1=3 KERNEL_SIZE_2=3 KERNEL_SIZE_3=1 WRITE_SORT_KEYS=1";
    struct BuildTableFromEntriesParams {
        ..table: TableParams,
        source_entries: DevicePtr<i32>,
    }
    /// # Safety
    /// `table` must be from [`TableBuffers::make_params`] for the kernel's taps, and `source_entries` must have an
    /// element for each tap and row.
    unsafe fn launch_build_table_from_entries;
}

define_kernel! {
    path = "map/sort_tiles_by_work.cu";
    test_constants = "";
    struct SortTilesByWorkParams {
        tap_masks: DevicePtr<u32>,
        tap_count: usize,
        row_count: usize,
        row_permutation: DevicePtr<i32>,
    }
    /// # Safety
    /// `tap_masks` must be the masks of a table with `tap_count` taps and `row_count` rows, in at most
    /// `MAX_SCHEDULE_TILES` tiles. `row_permutation` must have an element for each row, followed by all schedules, and
    /// the grid at most one block for each.
    unsafe fn launch_sort_tiles_by_work;
}

impl UsageHint {
    /// Returns the number of leading key bytes whose sort costs less time than the layers save by skipping taps. Times
    /// are in nanoseconds.
    fn get_sort_pass_count(self, gpu: &Architecture, tap_count: usize, row_count: usize) -> usize {
        const SAVING_FRACTIONS: [f64; 3] = [0.8, 0.15, 0.05];
        // The coefficients are for 27 taps.
        let normalized_rows = (row_count * tap_count.max(27)) as f64 / 27.0;
        let (key_cost, pass_cost) = (4e3 + 0.03 * normalized_rows, 7e3 + 0.007 * row_count as f64);
        // The table of a small kernel is usually shared with wider layers.
        let row_bytes = if tap_count > 32 { self.row_bytes } else { self.row_bytes.max(32) };
        // A tap takes about twice as long without `wgmma`.
        let saving = if gpu.has_wgmma { 0.2 } else { 0.4 }
            * (row_bytes as f64 / 128.0).powf(1.3)
            * self.expected_layer_count as f64
            * normalized_rows;
        let is_profitable =
            |&(fraction, cost): &(f64, f64)| tap_count > 1 && row_count >= 4096 && fraction * saving > cost;
        SAVING_FRACTIONS.into_iter().zip([key_cost + pass_cost, pass_cost, pass_cost]).take_while(is_profitable).count()
    }

    /// Only the kernels for wide rows read a schedule. They benefit if their blocks run several waves, or if they have
    /// idle blocks for some of the tiles of a sorted table, whose work varies.
    fn needs_schedules(self, launcher: &LaunchContext, row_count: usize, is_sorted: bool) -> bool {
        let (sm_count, tile_count) = (launcher.properties().processors, row_count.div_ceil(CONV_TILE_ROWS));
        let splits_tiles = is_sorted && launcher.architecture().has_wgmma;
        let min_tile_count = if splits_tiles { sm_count / 4 } else { sm_count * 256 / self.row_bytes.clamp(128, 512) };
        self.row_bytes > 64 && (min_tile_count..=MAX_SCHEDULE_TILES).contains(&tile_count)
    }
}

/// Allocates int32 tensors in one buffer, which is faster to allocate and to pass through a framework than several.
fn allocate_in_one_buffer<const N: usize>(launcher: &LaunchContext, shapes: [&[usize]; N]) -> Result<[Tensor; N]> {
    let lens = shapes.map(|shape| shape.iter().product::<usize>());
    let get_offset = |index: usize| lens[..index].iter().sum::<usize>();
    let buffer = launcher.allocate_uninit(DType::I32, &[get_offset(N)])?;
    let get_tensor =
        |index: usize| buffer.clone().slice(0, get_offset(index)..get_offset(index + 1))?.reshape(shapes[index]);
    Ok((0..N).map(get_tensor).collect::<Result<Vec<_>>>()?.try_into().expect("there is one tensor for each shape"))
}

/// The tensors of a table that is being built.
struct TableBuffers {
    sort_pairs: Option<Tensor>,
    entries: Tensor,
    row_permutation: Tensor,
    tap_masks: Tensor,
}

impl TableBuffers {
    fn make_params<'a>(&'a self, tracker: &mut ArgumentTracker<'a>) -> TableParams {
        TableParams {
            row_count: self.entries.shape()[1] as u32,
            sort_pairs: tracker.track(&self.sort_pairs),
            entries: tracker.track(&self.entries),
            row_permutation: tracker.track(&self.row_permutation),
            tap_masks: tracker.track(&self.tap_masks),
        }
    }
}

/// Builds a table with a kernel that includes `cuda/map/build_table.cuh`, by calling `launch` once or twice.
fn build_table<P: KernelParams>(
    launcher: &LaunchContext,
    make_spec: impl Fn() -> KernelSpec<P>,
    [tap_count, row_count]: [usize; 2],
    usage_hint: Option<UsageHint>,
    launch: impl Fn(LaunchConfig<P>, &TableBuffers) -> Result<()>,
) -> Result<NeighborTable> {
    let pass_count = usage_hint
        .map_or(0, |usage_hint| usage_hint.get_sort_pass_count(launcher.architecture(), tap_count, row_count));
    let has_schedules =
        tap_count > 1 && usage_hint.is_some_and(|hint| hint.needs_schedules(launcher, row_count, pass_count > 0));
    let schedule_len = if has_schedules { get_schedules_len(row_count, usize::MAX) } else { 0 };
    let [entries, row_permutation, tap_masks] = allocate_in_one_buffer(
        launcher,
        [&[tap_count, row_count], &[row_count + schedule_len], &get_mask_shape(tap_count, row_count)],
    )?;
    let mut buffers = TableBuffers { sort_pairs: None, entries, row_permutation, tap_masks };
    let configure = |write_sort_keys: bool| {
        let spec = make_spec().with("WRITE_SORT_KEYS", write_sort_keys.into());
        let function = launcher.get_or_load_function(&spec);
        function.map(|function| function.with_grid([row_count.div_ceil(TABLE_BLOCK_ROWS), 1]))
    };

    if pass_count > 0 {
        buffers.sort_pairs = Some(launcher.allocate_uninit(DType::I32, &[row_count, 2])?);
        launch(configure(true)?, &buffers)?;
        let key_bits = tap_count.min(SORT_KEY_BITS);
        let sorted_bits = key_bits.saturating_sub(RADIX_BITS * pass_count)..key_bits;
        buffers.sort_pairs =
            buffers.sort_pairs.take().map(|pairs| sort_by_key(launcher, pairs, sorted_bits)).transpose()?;
    } else if usage_hint.is_some() && tap_count > 1 {
        // Load the sort's kernels now, so that no later row count triggers a compilation.
        configure(true)?;
        load_sort_kernels(launcher)?;
    }
    launch(configure(false)?, &buffers)?;

    let grid = [if has_schedules { SCHEDULE_TILE_ROWS.len() } else { 0 }, 1];
    let config = launcher.get_or_load_function(&KernelSpec::new())?.with_grid(grid);
    // SAFETY: the grid is empty unless `row_permutation` has the schedules of at most `MAX_SCHEDULE_TILES` tiles.
    unsafe {
        launch_sort_tiles_by_work(launcher, config, |tracker| SortTilesByWorkParams {
            tap_masks: tracker.track(&buffers.tap_masks),
            tap_count,
            row_count,
            row_permutation: tracker.track(&buffers.row_permutation),
        })
    }?;
    Ok(NeighborTable {
        entries: buffers.entries,
        row_permutation: Some(buffers.row_permutation),
        tap_masks: Some(buffers.tap_masks),
    })
}

pub(super) fn build_table_from_coords(
    launcher: &LaunchContext,
    input: &Sites,
    output: &Sites,
    window: &Window,
    is_submanifold: bool,
    usage_hint: Option<UsageHint>,
) -> Result<NeighborTable> {
    let (index, shape) = (&output.index, [window.kernel_shape.tap_count(), output.len()]);
    let use_rank_order = usage_hint.is_some() && index.is_sorted == 0 && !output.has_duplicates();
    let inverted_output_rows = use_rank_order
        .then(|| output.index_buffer.erased().slice(0, index.first_rows_offset()..index.len()))
        .transpose()?;
    // SAFETY: the table has the taps of `window` and the rows of `output`, which has a site and an inverted row for
    // each. The buffer of `input` has the layout of its index.
    build_table(
        launcher,
        || window.make_kernel_spec(),
        shape,
        usage_hint,
        |config, buffers| unsafe {
            launch_build_table_from_coords(launcher, config, |tracker| BuildTableFromCoordsParams {
                table: buffers.make_params(tracker),
                output_sites: tracker.track(output.coords()),
                inverted_output_rows: tracker.track(&inverted_output_rows),
                window: window.padding,
                index: input.index,
                nodes: tracker.track(&input.index_buffer),
                is_submanifold: is_submanifold.into(),
            })
        },
    )
}

pub(super) fn build_table_from_entries(
    launcher: &LaunchContext,
    entries: &Tensor,
    kernel_shape: &KernelShape,
    usage_hint: UsageHint,
) -> Result<NeighborTable> {
    let shape = [kernel_shape.tap_count(), entries.shape()[1]];
    // SAFETY: the table has the taps of the kernel, and `entries` has an element for each tap and row.
    build_table(
        launcher,
        || kernel_shape.make_kernel_spec(),
        shape,
        Some(usage_hint),
        |config, buffers| unsafe {
            launch_build_table_from_entries(launcher, config, |tracker| BuildTableFromEntriesParams {
                table: buffers.make_params(tracker),
                source_entries: tracker.track(entries),
            })
        },
    )
}
