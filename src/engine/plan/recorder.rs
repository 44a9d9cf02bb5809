//! Records a frame at a plan's full capacities, for a dry run or for graph construction.
//!
//! Stream 0 computes features, stream 1 builds the sites of each derived level in order, stream 2 indexes the input's
//! sites, and each kernel map has its own stream. Sites and maps do not depend on features, so in the graph they run
//! ahead, up to the next step that computes rows or indices.

use std::cell::Cell;

use super::{
    arena::{Arena, ArenaStream},
    capacity::Capacities,
    frame_state::{CopyPaddedRowsArgs, FrameStatePointers, WriteValuesParams},
    rows::{self, IndexCounters},
};
use crate::{
    base::{DType, Result},
    copy::{CowTensor, make_contiguous_aligned},
    engine::{
        Frame,
        executor::{ExecutionState, Scheduler},
        inputs::enumerate_passed_inputs,
        rows::IndexBounds,
    },
    graph::{NodeKind, OutputInfo, Program},
    launch::{Context, DevicePtr, DeviceRowCount, KernelSpec, LaunchContext, RowCount},
    map::{Geometry, Grid, KernelMap, Sites},
    runtime::{KernelCollector, LaunchTarget},
    tensor::{AccessTracker, RawTensor, Tensor, TensorView},
};

const SITE_STREAM: usize = 1;
const INPUT_INDEX_STREAM: usize = 2;
const FIRST_MAP_STREAM: usize = 3;
/// Map `i + MAP_LOOKAHEAD` starts when map `i` is first used. A smaller value allows more memory reuse.
const MAP_LOOKAHEAD: usize = 3;

/// The input and output buffers of a recorded frame. They neither own their memory nor track stream accesses.
pub(super) struct IoBuffers {
    pub features: RawTensor,
    pub coords: Option<RawTensor>,
    /// The `[rows, channels]` buffer of each of [`Inputs::tensors`](crate::net::Inputs::tensors).
    pub tensors: Vec<RawTensor>,
    pub outputs: Vec<OutputBuffers>,
}

/// The buffers to which a frame's inputs are copied before the graph is launched.
pub(super) struct InputBuffers {
    rows: Tensor,
    coords: Option<Tensor>,
    tensors: Vec<Tensor>,
}

pub(super) struct OutputBuffers {
    pub features: RawTensor,
    /// The [`Parts`](crate::Parts) of its sites, the coordinates first. They are empty unless the node is sparse.
    pub header: Vec<i64>,
    pub sites: Vec<RawTensor>,
}

pub(super) fn view_untracked<'a>(raw: RawTensor) -> TensorView<'a> {
    TensorView::from_tracked(raw, AccessTracker::Untracked)
}

pub(super) struct Recorder<'a> {
    program: &'a Program,
    pub capacities: &'a Capacities,
    frame_state: FrameStatePointers,
    pub arena_streams: Vec<ArenaStream<'a>>,
    next_map_stream: Cell<usize>,
}

impl Scheduler for Recorder<'_> {
    fn context(&self) -> Context<'_> {
        (&self.arena_streams[0]).into()
    }

    fn get_site_context(&self, level: usize) -> (Context<'_>, RowCount) {
        // SAFETY: the caller of `Recorder::new` guarantees that the counters of every level are valid when the work
        // runs.
        let row_count = unsafe {
            let row_count =
                DeviceRowCount::new(self.capacities.levels[level], self.frame_state.get_level_counters(level));
            match self.capacities.has_variable_shape {
                true => row_count.with_shape(self.frame_state.get_level_shape(level)),
                false => row_count,
            }
        };
        ((&self.arena_streams[SITE_STREAM]).into(), RowCount::Device(row_count))
    }

    fn wait_for_features(&self) -> Result<()> {
        self.arena_streams[SITE_STREAM].target.wait_for(&self.arena_streams[0].target)
    }

    fn wait_for_sites(&self) -> Result<()> {
        self.arena_streams[0].target.wait_for(&self.arena_streams[SITE_STREAM].target)
    }

    fn build_map(&self, map_index: usize, input: &Sites, output: &Sites, geometry: &Geometry) -> Result<KernelMap> {
        let stream_index = self.next_map_stream.replace(self.next_map_stream.get() + 1);
        let map_stream = &self.arena_streams[stream_index];
        let lookahead_stream = self.arena_streams.get(stream_index + MAP_LOOKAHEAD);
        let (row_bytes, layer_count) =
            (self.program.get_row_bytes(map_index), self.program.iter_map_steps(map_index).count());
        let map = KernelMap::for_layers(map_stream.into(), [input, output], geometry, row_bytes, layer_count)?;
        self.arena_streams[0].target.wait_for(&map_stream.target)?;
        lookahead_stream
            .map_or(Ok(()), |lookahead_stream| lookahead_stream.fork_from(&self.arena_streams[0]))
            .map(|()| map)
    }

    fn resolve_indices(&self, indices: TensorView, level: usize, bounds: IndexBounds) -> Result<Tensor> {
        let (bound, grid) = match bounds {
            IndexBounds::Rows { level, .. } => (self.get_row_count(level), Grid::new(1, &[1])?),
            IndexBounds::Grid(grid) => (DevicePtr::NULL, grid),
        };
        let (row_count, has_invalid_index) = (self.get_row_count(level), self.frame_state.get_invalid_index_flag());
        let (launcher, counters) =
            (LaunchContext::new(&self.arena_streams[0])?, IndexCounters { row_count, bound, has_invalid_index });
        // SAFETY: shape inference has checked the columns, and the caller of `Recorder::new` guarantees the counters.
        unsafe { rows::resolve_indices(&launcher, indices, grid, counters) }
    }

    fn stack_rows(&self, parts: &[TensorView], level: usize) -> Result<Tensor> {
        let row_counts = self.program.site_sets()[level].source.parent_levels().iter();
        let parts: Vec<_> = parts.iter().copied().zip(row_counts.map(|&level| self.get_row_count(level))).collect();
        let launcher = LaunchContext::new(&self.arena_streams[0])?;
        // SAFETY: shape inference has checked the parts, and the caller of `Recorder::new` guarantees the counters.
        unsafe { rows::stack_rows(&launcher, &parts, self.capacities.levels[level], self.get_row_count(level)) }
    }
}

impl<'a> Recorder<'a> {
    pub fn count_streams(program: &Program) -> usize {
        FIRST_MAP_STREAM + program.map_keys.len()
    }

    /// `targets` has one element for each stream, at least [`Recorder::count_streams`].
    ///
    /// # Safety
    /// If the recorded kernels run, the arena's memory must be alive and [`Arena::allocations`] must equal the records
    /// from which its offsets were assigned. The device memory of `frame_state` must hold
    /// [`FrameStatePointers::make_initial_values`] before the first frame, and its pinned memory must have `2 +
    /// output_count` elements. The arena's prezeroed allocations must be zeroed before each frame.
    pub unsafe fn new(
        program: &'a Program,
        capacities: &'a Capacities,
        frame_state: FrameStatePointers,
        arena: &'a Arena,
        targets: &[LaunchTarget],
    ) -> Self {
        let (arena_streams, allows_tf32) = (targets.iter().enumerate(), capacities.signature.allows_tf32);
        // SAFETY: the caller guarantees that the kernels run only while the arena's memory is alive, and only if its
        // offsets were assigned for these allocations.
        let mut arena_streams: Vec<_> = arena_streams
            .map(|(index, target)| unsafe { arena.make_stream(index, target.clone(), allows_tf32) })
            .collect();
        arena_streams[SITE_STREAM..FIRST_MAP_STREAM].iter_mut().for_each(|stream| stream.uses_prezeroed_memory = true);
        Self { program, capacities, frame_state, arena_streams, next_map_stream: FIRST_MAP_STREAM.into() }
    }

    /// Creates a recorder that adds its kernels to `collector`.
    pub fn for_dry_run(
        program: &'a Program,
        capacities: &'a Capacities,
        arena: &'a Arena,
        collector: &KernelCollector,
        stream_count: usize,
    ) -> Self {
        // SAFETY: a dry run executes no kernel.
        unsafe {
            Self::new(
                program,
                capacities,
                FrameStatePointers::new(DevicePtr::NULL, DevicePtr::NULL, program),
                arena,
                &vec![LaunchTarget::DryRun(collector.clone()); stream_count],
            )
        }
    }

    pub fn get_row_count(&self, level: usize) -> DevicePtr<u32> {
        self.frame_state.get_row_count(self.program, self.capacities, level)
    }

    /// Allocates the buffer of each of [`Inputs::tensors`](crate::net::Inputs::tensors).
    fn allocate_input_tensors(&self) -> Result<Vec<Tensor>> {
        let (Self { program, capacities, .. }, signature) = (self, self.capacities.signature);
        let allocate_tensor = |node: usize| {
            let node_type = program.node_types[node];
            let row_count = program.site_sets()[node_type.level].get_static_row_count(signature.batch_size);
            let row_count = row_count.unwrap_or(capacities.levels[node_type.level]);
            self.context().allocate_uninit(node_type.dtype, &[row_count, node_type.channels])
        };
        enumerate_passed_inputs(&program.network, signature.is_points).map(|(node, _)| allocate_tensor(node)).collect()
    }

    pub fn allocate_inputs(&self) -> Result<InputBuffers> {
        let (network, capacities, context) = (&self.program.network, self.capacities, self.context());
        let signature = capacities.signature;
        let channels = if signature.is_points { network.get_point_column_count() } else { network.channels() };
        let rows = context.allocate_uninit(signature.dtype, &[capacities.input_rows, channels])?;
        // A stream that reads a tensor waits for the stream that allocated it, which must not delay it by features.
        let site_context = Context::from(&self.arena_streams[SITE_STREAM]);
        let coords = (!signature.is_points)
            .then(|| site_context.allocate_uninit(DType::I32, &[capacities.input_rows, 1 + network.shape().len()]));
        Ok(InputBuffers { rows, coords: coords.transpose()?, tensors: self.allocate_input_tensors()? })
    }

    /// Enqueues the conversion of `inputs` and the indexing of their sites, and returns the state before the first
    /// step.
    pub fn create_state<'b>(
        &self,
        InputBuffers { rows, coords, tensors }: &'b InputBuffers,
    ) -> Result<ExecutionState<'b>> {
        let (Self { program, capacities, .. }, batch_size) = (self, self.capacities.signature.batch_size);
        let frame = match coords {
            Some(coords) => Frame::Voxels { features: rows.erased(), coords: coords.view()?, batch: batch_size },
            None => Frame::Points(rows.erased()),
        };
        let views: Vec<_> = tensors.iter().map(Tensor::erased).collect();
        let (index_stream, row_count) = (&self.arena_streams[INPUT_INDEX_STREAM], self.get_site_context(0).1);
        let values = program.prepare_inputs(self.context(), frame, &views, row_count)?;
        // Without a copy of a frame's coordinates, derived levels do not wait for their index.
        let input_coords = coords.clone().map_or(CowTensor::Borrowed(values.coords.view()), CowTensor::Copied);
        let grid = Grid::new(batch_size, &capacities.shape)?;
        let sites = Sites::index_coords(index_stream.into(), input_coords, grid, row_count, capacities.has_duplicates)?;
        self.arena_streams[0].target.wait_for(&index_stream.target)?;
        Ok(ExecutionState::new(program, values, sites))
    }

    /// Enqueues all work between a frame's input copies and its output copies. With `include_io_kernels` it also
    /// records the kernels of those copies and of the output conversions.
    pub fn record(self, include_io_kernels: bool) -> Result<IoBuffers> {
        let inputs = self.allocate_inputs()?;
        let mut state = self.create_state(&inputs)?;
        self.program.execute(&self, &mut state)?;
        self.finish_frame(&inputs, &state, include_io_kernels)
    }

    /// Enqueues the work after the last step. The sites of `state` must not have been dropped, which would make the
    /// status kernel wait for the feature kernels. The outputs' memory is valid until the next allocation.
    pub fn finish_frame(
        &self,
        InputBuffers { rows, coords, tensors }: &InputBuffers,
        state: &ExecutionState,
        include_io_kernels: bool,
    ) -> Result<IoBuffers> {
        let (Self { program, capacities, frame_state, .. }, context) = (self, self.context());
        let (network, sites_launcher) = (&program.network, LaunchContext::new(&self.arena_streams[SITE_STREAM])?);
        sites_launcher.target.wait_for(&self.arena_streams[INPUT_INDEX_STREAM].target)?;
        // SAFETY: the caller of `Recorder::new` guarantees that the counters are valid when the work runs.
        unsafe { frame_state.write_status(&sites_launcher, capacities) }?;

        let infos = network.outputs();
        let outputs = network.graph.outputs.iter().zip(&infos).map(|(output, info)| match info.kind {
            NodeKind::Dense | NodeKind::Sample => Ok(CowTensor::Borrowed(state.get_value(output.node.0))),
            _ => make_contiguous_aligned(context, state.get_value(output.node.0)),
        });
        let outputs = outputs.collect::<Result<Vec<_>>>()?;
        let mut output_buffers = Vec::new();
        for (features, info) in outputs.iter().zip(infos) {
            let sites = state.sites[info.level].as_ref();
            let (header, parts) =
                sites.map(Sites::to_parts).map(|parts| (parts.header, parts.tensors)).unwrap_or_default();
            let parts = parts.iter().map(|tensor| tensor.raw).collect();
            output_buffers.push(OutputBuffers { features: features.view().raw, header, sites: parts });
            if include_io_kernels {
                self.record_output_kernels(info, features.view(), sites)?;
            }
        }
        if include_io_kernels {
            sites_launcher.get_or_load_function(&CopyPaddedRowsArgs::make_spec(network.shape().len()))?;
            if capacities.has_variable_shape || program.find_point_level().is_some() {
                sites_launcher.get_or_load_function(&KernelSpec::<WriteValuesParams>::new())?;
            }
        }
        Ok(IoBuffers {
            features: rows.raw,
            coords: coords.as_ref().map(|coords| coords.raw),
            tensors: tensors.iter().map(|tensor| tensor.raw).collect(),
            outputs: output_buffers,
        })
    }

    /// Records the kernels that copy an output to its target, with and without its views.
    fn record_output_kernels(&self, info: OutputInfo, features: TensorView, sites: Option<&Sites>) -> Result<()> {
        let (context, batch_size) = (self.context(), self.capacities.signature.batch_size);
        let is_valid_batch = self.program.network.fixed_batch_size().is_none_or(|fixed| fixed == batch_size);
        for info in [Some(info.to_unconverted()), is_valid_batch.then_some(info)].into_iter().flatten() {
            if info.form.is_dense() {
                let mut target = context.allocate_uninit(info.dtype, &info.features_shape(batch_size, 0))?;
                info.write_grids(context, features, sites, batch_size, target.erased_mut()?)?;
            } else {
                let spec = CopyPaddedRowsArgs::make_spec(info.shape.len());
                LaunchContext::new(&self.arena_streams[0])?.get_or_load_function(&spec)?;
            }
        }
        Ok(())
    }
}
