//! A plan: the memory arena and the CUDA graph of a program, for frames within fixed capacities.
//!
//! The graph runs the ops' kernels on rows that are padded to the capacities. One launch before it copies each
//! input, and one launch after it copies each output.

mod address_table;
mod arena;
mod capacity;
mod frame_state;
mod precompile;
mod recorder;
mod results;
mod rows;
mod training;
mod training_recorder;

use std::sync::{
    Arc,
    atomic::{self, AtomicU32},
};

use arena::{Arena, assign_offsets, count_prezeroed_bytes};
pub(super) use capacity::{Capacities, InputSignature};
use frame_state::{CopyPaddedRowsArgs, FrameStatePointers, write_values};
pub use precompile::precompile;
use recorder::{IoBuffers, Recorder, view_untracked};
pub(super) use results::LaunchedPlan;
pub(super) use training::{PlanGroup, PlanKey, PlannedPass};

use super::{Frame, Inputs, Output, Status, inputs::flatten_rows};
use crate::{
    base::{DType, Error, Result},
    copy::{CowTensor, clear, copy, make_contiguous_aligned},
    cpu::Allocator,
    graph::{OutputInfo, Program},
    launch::{DevicePtr, LaunchContext, Pinned, UnpooledAllocator},
    map::Grid,
    runtime::{Event, Graph, KernelCollector, Stream},
    tensor::{Allocation, Tensor, TensorView},
};

/// The memory of an arena. Plans that share it run one at a time.
struct PlanMemory {
    arena: Tensor,
    /// Recorded after each use that is not captured.
    completion_event: Event,
}

impl PlanMemory {
    fn allocate(stream: &Stream, byte_count: usize) -> Result<Arc<Self>> {
        // Kernels also read padding rows, which would otherwise be uninitialized.
        let mut arena = Tensor::allocate_uninit(&UnpooledAllocator::for_stream(stream), DType::U8, &[byte_count])?;
        clear(stream.into(), arena.erased_mut()?).and_then(|()| stream.synchronize())?;
        Ok(Arc::new(Self { arena, completion_event: Event::new(stream)? }))
    }

    fn byte_count(&self) -> usize {
        self.arena.shape()[0]
    }
}

/// Returns a nonzero number that no recent frame of any plan has. A frame may be repeated by another plan.
fn make_serial_number() -> u32 {
    static NEXT: AtomicU32 = AtomicU32::new(1);
    NEXT.fetch_add(1, atomic::Ordering::Relaxed).max(1)
}

pub(super) struct Plan {
    pub capacities: Capacities,
    /// Whether a caller's CUDA graph has captured this plan.
    pub is_captured: bool,
    graph: Graph,
    io_buffers: IoBuffers,
    frame_state: FrameStatePointers,
    serial_number: u32,
    memory: Arc<PlanMemory>,
    /// The size of the start of the arena, which must be zeroed before each launch of `graph`.
    prezeroed_bytes: usize,
    device_counters: Tensor,
    _host_counters: Allocation,
}

/// Copies the host `tensor` to an unpooled device allocation, and synchronizes `stream`.
pub(super) fn upload(stream: &Stream, tensor: TensorView) -> Result<Tensor> {
    let mut copied = Tensor::allocate_uninit(&UnpooledAllocator::for_stream(stream), tensor.dtype(), tensor.shape())?;
    copy(stream.into(), tensor, copied.erased_mut()?)?;
    stream.synchronize().map(|()| copied)
}

impl Plan {
    /// `stream` must have no other user.
    pub fn new(stream: &Stream, program: &Program, capacities: Capacities) -> Result<Self> {
        let get_memory = |byte_count| PlanMemory::allocate(stream, byte_count);
        let record = |recorder: Recorder, include_io_kernels| Ok((recorder.record(include_io_kernels)?, ()));
        Ok(Self::build(stream, program, capacities, Recorder::count_streams(program), get_memory, record)?.0)
    }

    /// Compiles the kernels of a plan in parallel and loads them, without building the plan.
    pub fn load_kernels(stream: &Stream, program: &Program, capacities: &Capacities) -> Result<()> {
        let (collector, arena) = (KernelCollector::new(stream.gpu), Arena::default());
        Recorder::for_dry_run(program, capacities, &arena, &collector, Recorder::count_streams(program))
            .record(false)?;
        collector.load_kernels()
    }

    /// Builds a plan of the work that `record` enqueues on `stream_count` streams, and returns its other result.
    /// `record` is called as [`Recorder::record`] is. `get_memory` returns at least the given number of bytes.
    fn build<T>(
        stream: &Stream,
        program: &Program,
        capacities: Capacities,
        stream_count: usize,
        get_memory: impl FnOnce(usize) -> Result<Arc<PlanMemory>>,
        record: impl Fn(Recorder, bool) -> Result<(IoBuffers, T)>,
    ) -> Result<(Self, T)> {
        let collector = KernelCollector::new(stream.gpu);
        let collect_allocations = |include_io_kernels| {
            let arena = Arena::default();
            record(Recorder::for_dry_run(program, &capacities, &arena, &collector, stream_count), include_io_kernels)
                .map(|_| arena.allocations())
        };
        collect_allocations(true)?;
        collector.load_kernels()?;
        // Scratch sizes may depend on the loaded kernels, so the allocations come from a second dry run.
        let allocations = collect_allocations(false)?;
        let (offsets, bytes) = assign_offsets(&allocations);

        let memory = get_memory(bytes)?;
        assert!(memory.byte_count() >= bytes, "the memory must hold the arena");
        let initial_values = FrameStatePointers::make_initial_values(program, &capacities);
        let output_count = program.list_reported_levels().len();
        let device_counters = upload(stream, TensorView::new(&initial_values, &[initial_values.len()])?.erase())?;
        let host = Pinned::new(stream.device())?.allocate(DType::I32, &[2 + output_count])?;
        // SAFETY: `host` is newly allocated, with `2 + output_count` elements.
        unsafe { host.base_ptr.cast::<u32>().write_bytes(0, 2 + output_count) };
        let frame_state = FrameStatePointers::new(
            DevicePtr::untracked(device_counters.as_ptr().cast()),
            DevicePtr::untracked(host.base_ptr.cast()),
            program,
        );

        let arena = Arena::with_offsets(memory.arena.as_ptr().addr(), &offsets);
        let (graph, (io_buffers, recorded)) = Graph::build(stream.gpu, stream_count, |branches| {
            // SAFETY: the plan owns `memory` and the counters for the lifetime of the graph, and the graph is discarded
            // below unless its allocations equal those of the dry run.
            record(unsafe { Recorder::new(program, &capacities, frame_state, &arena, branches) }, false)
        })?;
        if arena.allocations() != allocations {
            let message = "internal error: the allocations of graph construction differ from those of the dry run";
            return Err(Error::Framework(message.into()));
        }
        let plan = Self {
            capacities,
            is_captured: false,
            graph,
            io_buffers,
            frame_state,
            serial_number: 0,
            memory,
            prezeroed_bytes: count_prezeroed_bytes(&allocations),
            device_counters,
            _host_counters: host,
        };
        Ok((plan, recorded))
    }

    /// The size of the arena in bytes.
    pub fn arena_bytes(&self) -> usize {
        self.memory.byte_count()
    }

    /// The capacity for an output: in grids if it is dense, and otherwise in rows.
    pub fn get_output_capacity(&self, info: &OutputInfo) -> usize {
        info.get_item_count(self.capacities.signature.batch_size, self.capacities.levels[info.level])
    }

    /// Allocates the outputs of `infos` with the plan's capacities.
    pub fn allocate_outputs(
        &self,
        infos: &[&OutputInfo],
        allocate_tensor: impl Fn(DType, &[usize]) -> Result<Tensor>,
    ) -> Result<Vec<Output>> {
        infos.iter().map(|info| Output::allocate(info, self.get_output_capacity(info), &allocate_tensor)).collect()
    }

    /// Enqueues `inputs`, which must have been validated, and which the plan's signature and capacities must admit.
    /// `row_count` is a device scalar with the number of valid input rows. `store_results` runs once the graph has been
    /// launched, so that its host work overlaps the GPU's.
    pub fn launch<T>(
        &mut self,
        launcher: &LaunchContext,
        program: &Program,
        inputs: Inputs,
        row_count: Option<TensorView<i32>>,
        store_results: impl FnOnce(&LaunchedPlan) -> Result<T>,
    ) -> Result<T> {
        self.run_ordered(launcher, |plan, stream| {
            plan.enqueue_inputs(launcher, program, inputs, row_count)?;
            // SAFETY: the plan's memory outlives the kernels, and `run_ordered` orders the frames that use it.
            unsafe { plan.graph.launch(stream) }?;
            store_results(&LaunchedPlan { plan, launcher })
        })
    }

    /// Calls `enqueue`, whose work accesses the plan's memory. Unless it is captured, that work is ordered after
    /// earlier uses of the memory, and before later ones.
    fn run_ordered<T>(
        &mut self,
        launcher: &LaunchContext,
        enqueue: impl FnOnce(&mut Self, &Stream) -> Result<T>,
    ) -> Result<T> {
        let (stream, is_capturing) = (launcher.target.require_stream("run a plan")?, launcher.is_capturing()?);
        self.is_captured |= is_capturing;
        if !is_capturing {
            self.memory.completion_event.enqueue_wait(stream)?;
        }
        let result = enqueue(self, stream);
        if !is_capturing {
            self.memory.completion_event.record(stream)?;
        }
        result
    }

    /// Copies `inputs` and their sizes into the plan's memory, and zeroes the prezeroed part.
    fn enqueue_inputs(
        &mut self,
        launcher: &LaunchContext,
        program: &Program,
        inputs: Inputs,
        row_count: Option<TensorView<i32>>,
    ) -> Result<()> {
        let (context, frame, shape) = (launcher.context(), inputs.frame, inputs.get_shape(&program.network));
        if self.capacities.has_variable_shape {
            let shapes = program.infer_level_shapes(frame.batch_size(), shape)?;
            let pad_shape = |shape: &Vec<usize>| Grid::new(1, shape).map(|grid| grid.shape).unwrap_or_default();
            let sizes: Vec<_> = shapes.iter().flat_map(pad_shape).collect();
            // SAFETY: the plan's counters have `MAX_DIMS` sizes for each level.
            unsafe { write_values(launcher, &sizes, self.frame_state.get_level_shape(0)) }?;
        }
        if let Some(level) = program.find_point_level().filter(|_| !frame.is_points()) {
            let point_count = inputs.count_points(&program.network) as u32;
            // SAFETY: the plan has counters for each level.
            unsafe { write_values(launcher, &[point_count], self.frame_state.get_level_counters(level)) }?;
        }
        let null = DevicePtr::<u32>::NULL;
        for (&tensor, &buffer) in inputs.tensors.iter().zip(&self.io_buffers.tensors) {
            let (rows, buffer) = (flatten_rows(context, tensor)?, view_untracked(buffer));
            let load = CopyPaddedRowsArgs {
                features: rows.view(),
                coords: &null,
                row_count: &null,
                output_features: &buffer,
                output_coords: &null,
                capacity: buffer.shape()[0],
                plan: None,
            };
            // SAFETY: `rows` is contiguous and aligned, and has been validated to have the dtype and the columns of
            // `buffer`. The plan's memory outlives the kernel.
            unsafe { load.launch(launcher, shape) }?;
        }

        let coords = if let Frame::Voxels { coords, .. } = frame {
            Some(make_contiguous_aligned(context, coords)?)
        } else {
            None
        };
        let features: CowTensor = make_contiguous_aligned(context, frame.rows())?;
        self.serial_number = make_serial_number();
        let load = CopyPaddedRowsArgs {
            features: features.view(),
            coords: &coords.as_ref().map(CowTensor::view),
            row_count: &row_count,
            output_features: &view_untracked(self.io_buffers.features),
            output_coords: &self.io_buffers.coords.map(view_untracked),
            capacity: self.capacities.input_rows,
            plan: Some(self),
        };
        // SAFETY: the frame is contiguous and aligned, and has the dtype and the column counts of the plan's input
        // buffers. The plan's memory outlives the kernel.
        unsafe { load.launch(launcher, shape) }
    }

    /// Waits for the row count of each reported level of the last frame, which must not have been captured. Returns
    /// `None` unless its status is `Done`. The feature kernels may still be running on return.
    pub fn wait_for_row_counts(&self) -> Result<Option<Vec<usize>>> {
        // SAFETY: the plan owns the `2 + output_count` pinned counters. The GPU writes the serial number at index 0
        // last, and writes nothing more until the next frame.
        let read_counter = |index: usize| unsafe { self.frame_state.host.as_ptr().add(index).read_volatile() };
        // Polling the serial number has lower latency than the event, which is queried only to detect failures.
        while !(0..4096).any(|_| read_counter(0) == self.serial_number) {
            if self.memory.completion_event.is_complete()? && read_counter(0) != self.serial_number {
                return Err(Error::Framework("the engine ran concurrently with a CUDA graph that captured it".into()));
            }
        }
        atomic::fence(atomic::Ordering::Acquire);
        Ok((read_counter(1) == Status::Done as u32)
            .then(|| (0..self.frame_state.output_count).map(|index| read_counter(2 + index) as usize).collect()))
    }
}

impl Drop for Plan {
    fn drop(&mut self) {
        let _ = self.memory.completion_event.synchronize();
    }
}
