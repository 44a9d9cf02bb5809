//! The counters of a frame on the GPU, and the kernels that use them.

use super::{Plan, capacity::Capacities};
use crate::{
    base::Result,
    graph::{Program, SiteSetSource},
    launch::{AsKernelArg, DevicePtr, KernelSpec, LaunchContext, define_kernel},
    map::{Grid, MAX_DIMS},
    runtime::constants::{FRAME_STATE_LEN, LEVEL_COUNTERS_LEN, MAX_WRITTEN_VALUES},
    tensor::TensorView,
};

define_kernel! {
    path = "engine/write_status.cu";
    test_constants = "";
    struct WriteStatusParams {
        frame_state: DevicePtr<u32>,
        levels: DevicePtr<u32>,
        level_count: usize,
        output_count_offsets: DevicePtr<u32>,
        output_count: usize,
        requires_distinct_sites: u64,
        status_buffer: DevicePtr<u32>,
        host_buffer: DevicePtr<u32>,
    }
    /// # Safety
    /// `frame_state` must be a `FrameState`, and `levels` must have `level_count` `LevelCounters`, at least one.
    /// `output_count_offsets` must have `output_count` offsets of counters from `frame_state`. `status_buffer` must
    /// have one more element than that, and `host_buffer` two more.
    unsafe fn launch_write_status;
}

define_kernel! {
    path = "engine/copy_padded_rows.cu";
    test_constants = "NUM_DIMS=3";
    pub(super) struct CopyPaddedRowsParams {
        features: DevicePtr,
        sites: DevicePtr<i32>,
        source_row_count: usize,
        row_count_pointer: DevicePtr<u32>,
        row_bytes: usize,
        output_features: DevicePtr,
        output_sites: DevicePtr<i32>,
        capacity: usize,
        pad_features: u64,
        grid: Grid,
        frame_state: DevicePtr<u32>,
        serial_number: u64,
        zeroed: DevicePtr,
        zeroed_count: usize,
    }
    /// # Safety
    /// The four buffers must be contiguous, 16-byte aligned and disjoint. `features` must have `source_row_count` rows
    /// of `row_bytes`, and `output_features` must have `capacity`. Unless `output_sites` is null, it and `sites` must
    /// have as many rows. `row_count_pointer` and `frame_state` must each be null or valid. `zeroed` must
    /// be aligned to 16 bytes, and have `zeroed_count` times as many.
    unsafe fn launch_copy_padded_rows;
}

define_kernel! {
    path = "engine/write_values.cu";
    test_constants = "";
    pub(super) struct WriteValuesParams {
        values: [u32; MAX_WRITTEN_VALUES],
        count: usize,
        destination: DevicePtr<u32>,
    }
    /// # Safety
    /// The grid must have one block, and `destination` must have `count` elements.
    unsafe fn launch_write_values;
}

/// Enqueues a write of `values` to `destination`.
///
/// # Safety
/// `destination` must be valid for that many writes when the kernels run.
pub(super) unsafe fn write_values(launcher: &LaunchContext, values: &[u32], destination: DevicePtr<u32>) -> Result<()> {
    for (index, chunk) in values.chunks(MAX_WRITTEN_VALUES).enumerate() {
        let config = launcher.get_or_load_function(&KernelSpec::new())?.with_grid([1, 1]);
        let values = std::array::from_fn(|index| chunk.get(index).copied().unwrap_or(0));
        let destination = destination.wrapping_add(index * MAX_WRITTEN_VALUES);
        // SAFETY: the caller guarantees that `destination` has an element for each value.
        unsafe {
            launch_write_values(launcher, config, |_| WriteValuesParams { values, count: chunk.len(), destination })
        }?;
    }
    Ok(())
}

/// Returns the offset from the `FrameState` of the number of valid rows of `level`.
fn get_row_count_offset(program: &Program, capacities: &Capacities, level: usize) -> usize {
    let level = program.network.get_row_level(level);
    let frame_source = if capacities.signature.is_points { SiteSetSource::Points } else { SiteSetSource::Input };
    if program.site_sets()[level].source == frame_source { 0 } else { FRAME_STATE_LEN + LEVEL_COUNTERS_LEN * level }
}

/// The addresses of a plan's counters. Device memory holds the `FrameState` of `cuda/engine/frame_state.cuh`, each
/// level's `LevelCounters`, the offset of each output's row count, the status buffer, and `MAX_DIMS` sizes for each
/// level. Pinned memory holds a serial number and a copy of the status buffer.
#[derive(Clone, Copy)]
pub(super) struct FrameStatePointers {
    device: DevicePtr<u32>,
    pub host: DevicePtr<u32>,
    level_count: usize,
    /// The number of [reported levels](Program::list_reported_levels), each of which counts as an output.
    pub output_count: usize,
}

impl FrameStatePointers {
    pub fn new(device: DevicePtr<u32>, host: DevicePtr<u32>, program: &Program) -> Self {
        Self {
            device,
            host,
            level_count: program.site_sets().len(),
            output_count: program.list_reported_levels().len(),
        }
    }

    /// Returns the contents of the device memory before the first frame.
    pub fn make_initial_values(program: &Program, capacities: &Capacities) -> Vec<i32> {
        let frame_state: [usize; FRAME_STATE_LEN] = [0, 0, 0, capacities.input_rows, 0];
        let levels = program.site_sets().iter().zip(&capacities.levels).flat_map(|(site_set, &capacity)| {
            let row_count = site_set.get_static_row_count(capacities.signature.batch_size);
            let counters: [usize; LEVEL_COUNTERS_LEN] =
                row_count.map_or([0, 0, capacity], |count| [count, 0, count + 1]);
            counters
        });
        let outputs = program.list_reported_levels();
        let offsets = outputs.iter().map(|&level| get_row_count_offset(program, capacities, level));
        let zeros = std::iter::repeat_n(0, 1 + outputs.len() + MAX_DIMS * capacities.levels.len());
        let values = frame_state.into_iter().chain(levels).chain(offsets).chain(zeros);
        values.map(|value| value as i32).collect()
    }

    /// Returns the address of the row count of `level`, which one scratch value follows.
    pub fn get_level_counters(&self, level: usize) -> DevicePtr<u32> {
        self.device.wrapping_add(FRAME_STATE_LEN + LEVEL_COUNTERS_LEN * level)
    }

    /// Returns the address of the number of valid rows of `level`, which may exceed its capacity.
    pub fn get_row_count(&self, program: &Program, capacities: &Capacities, level: usize) -> DevicePtr<u32> {
        self.device.wrapping_add(get_row_count_offset(program, capacities, level))
    }

    /// Returns the address of `FrameState::has_invalid_index`.
    pub fn get_invalid_index_flag(&self) -> DevicePtr<u32> {
        self.device.wrapping_add(FRAME_STATE_LEN - 1)
    }

    /// Returns the address of the spatial shape of `level`, which is valid in a plan with a variable shape.
    pub fn get_level_shape(&self, level: usize) -> DevicePtr<u32> {
        self.status_buffer().wrapping_add(1 + self.output_count + MAX_DIMS * level)
    }

    fn output_count_offsets(&self) -> DevicePtr<u32> {
        self.get_level_counters(self.level_count)
    }

    /// The status code, followed by the row count of each output.
    pub fn status_buffer(&self) -> DevicePtr<u32> {
        self.output_count_offsets().wrapping_add(self.output_count)
    }

    /// # Safety
    /// When the kernel runs, the device memory must have been initialized with [`Self::make_initial_values`], and the
    /// pinned memory must have `2 + output_count` elements.
    pub unsafe fn write_status(&self, launcher: &LaunchContext, capacities: &Capacities) -> Result<()> {
        let input_has_sites = !capacities.signature.is_points;
        let config = launcher.get_or_load_function(&KernelSpec::new())?.with_grid([1, 1]);
        // SAFETY: the caller guarantees that both buffers have the layout from which these pointers are computed.
        unsafe {
            launch_write_status(launcher, config, |_| WriteStatusParams {
                frame_state: self.device,
                levels: self.get_level_counters(0),
                level_count: self.level_count,
                output_count_offsets: self.output_count_offsets(),
                output_count: self.output_count,
                requires_distinct_sites: (input_has_sites && !capacities.has_duplicates).into(),
                status_buffer: self.status_buffer(),
                host_buffer: self.host,
            })
        }
    }
}

/// A copy of rows into or out of a plan.
pub(super) struct CopyPaddedRowsArgs<'a> {
    pub features: TensorView<'a>,
    pub coords: &'a dyn AsKernelArg,
    /// The number of rows to copy, or null for all.
    pub row_count: &'a dyn AsKernelArg,
    pub output_features: &'a dyn AsKernelArg,
    /// Null if the coordinates are not requested.
    pub output_coords: &'a dyn AsKernelArg,
    /// The rows of both outputs.
    pub capacity: usize,
    /// For the copy of a frame into a plan. It also writes the plan's counters, and zeroes its prezeroed memory.
    pub plan: Option<&'a Plan>,
}

impl CopyPaddedRowsArgs<'_> {
    pub fn make_spec(axis_count: usize) -> KernelSpec<CopyPaddedRowsParams> {
        KernelSpec::new().with("NUM_DIMS", axis_count.max(1))
    }

    /// # Safety
    /// The four buffers must be contiguous, 16-byte aligned and disjoint. Each output must have `capacity` rows like
    /// those of its source, and no other work may access the memory of `plan`. Unless `output_coords` is null, `coords`
    /// must have the rows of `features` and the axes of `shape`.
    pub unsafe fn launch(&self, launcher: &LaunchContext, shape: &[usize]) -> Result<()> {
        let Self { features, capacity, .. } = *self;
        let (source_row_count, row_bytes) = (features.shape()[0], features.shape()[1] * features.dtype().size());
        let (frame_state, batch_size, pad_features, serial_number) = match self.plan {
            Some(Plan { frame_state, capacities: Capacities { signature, .. }, serial_number, .. }) => {
                (frame_state.device, signature.batch_size, signature.is_points, *serial_number)
            }
            None => (DevicePtr::NULL, 1, false, 0),
        };
        let (zeroed, zeroed_count) = self.plan.map_or((DevicePtr::NULL, 0), |plan| {
            (DevicePtr::untracked(plan.memory.arena.as_ptr().cast()), plan.prezeroed_bytes / 16)
        });
        let grid = Grid::new(batch_size, if shape.is_empty() { &[1] } else { shape })?;
        let written_row_count = if pad_features { capacity } else { source_row_count.min(capacity) };
        let thread_count = (written_row_count * row_bytes).div_ceil(16).max(capacity).max(zeroed_count);
        // SAFETY: the caller guarantees the sizes of the buffers, and the kernel clamps `row_count` to both.
        unsafe {
            launch_copy_padded_rows(
                launcher,
                launcher.configure_1d(&Self::make_spec(shape.len()), thread_count)?,
                |tracker| CopyPaddedRowsParams {
                    features: tracker.track(&features),
                    sites: tracker.track(self.coords),
                    source_row_count,
                    row_count_pointer: tracker.track(self.row_count),
                    row_bytes,
                    output_features: tracker.track(self.output_features),
                    output_sites: tracker.track(self.output_coords),
                    capacity,
                    pad_features: pad_features.into(),
                    grid,
                    frame_state,
                    serial_number: serial_number.into(),
                    zeroed,
                    zeroed_count,
                },
            )
        }
    }
}
