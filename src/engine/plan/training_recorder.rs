//! Records a forward and a backward pass as two graphs over one arena.
//!
//! The backward pass adds streams to those of the [`Recorder`]. Each backward map has its own, which starts up to two
//! layers before its first use. Another copies the next batch of weights, in the forward pass too. A third computes
//! and stores the gradients of parameters, and stream 0 joins it at the next layer. More such branches would keep
//! more operands alive.

use std::cell::Cell;

use super::{
    Capacities,
    arena::ArenaStream,
    recorder::{IoBuffers, Recorder, view_untracked},
};
use crate::{
    base::{DType, Result},
    copy::CowTensor,
    engine::{
        executor::Scheduler,
        training::{ExternalTensors, LeafGradients, TrainingProgram, TrainingScheduler},
    },
    graph::NodeType,
    launch::Context,
    runtime::{Graph, LaunchTarget},
    tensor::{Layout, RawTensor, Tensor, TensorView},
};

/// The buffers that training adds to the [`IoBuffers`] of a plan, all in its arena.
pub(super) struct TrainingBuffers {
    /// The row of each of [`TrainingProgram::sources`]. Like the inputs, they stay valid until the next frame.
    pub sources: Vec<RawTensor>,
    /// For the node of each batch norm's statistics, its value until the backward pass.
    pub statistics: Vec<Option<RawTensor>>,
    /// The rows to which the gradient of each used output is copied before the backward pass.
    pub output_gradients: Vec<Option<RawTensor>>,
    pub leaves: LeafGradients<RawTensor>,
}

struct TrainingRecorder<'r, 'a> {
    program: &'r TrainingProgram,
    recorder: &'r Recorder<'a>,
    main: &'r ArenaStream<'a>,
    weight_stream: &'r ArenaStream<'a>,
    branch: &'r ArenaStream<'a>,
    map_streams: &'r [ArenaStream<'a>],
    next_map_stream: Cell<usize>,
}

impl TrainingScheduler for TrainingRecorder<'_, '_> {
    fn as_scheduler(&self) -> &dyn Scheduler {
        self.recorder
    }

    fn get_capacities(&self) -> Option<&Capacities> {
        Some(self.recorder.capacities)
    }

    fn get_row_count(&self, level: usize) -> Option<TensorView<'_>> {
        let is_padded = self.program.program.site_sets()[level].get_static_row_count(1).is_none();
        is_padded.then(|| {
            view_untracked(RawTensor {
                data_ptr: self.recorder.get_row_count(level).as_ptr().cast_mut().cast(),
                dtype: DType::I32,
                layout: Layout::contiguous(&[1]).expect("one element is a valid shape"),
                device: self.recorder.context().device(),
            })
        })
    }

    fn get_map_context(&self) -> Context<'_> {
        (&self.map_streams[self.next_map_stream.get()]).into()
    }

    fn wait_for_map(&self) -> Result<()> {
        let index = self.next_map_stream.replace(self.next_map_stream.get() + 1);
        self.map_streams[index].join(self.main).and_then(|()| self.postpone_next_map())
    }

    fn postpone_next_map(&self) -> Result<()> {
        self.map_streams.get(self.next_map_stream.get()).map_or(Ok(()), |stream| stream.fork_from(self.main))
    }

    fn get_weight_context(&self) -> Context<'_> {
        self.weight_stream.into()
    }

    fn wait_for_weights(&self) -> Result<()> {
        self.weight_stream.join(self.main).and_then(|()| self.weight_stream.fork_from(self.main))
    }

    fn fork_branch(&self) -> Result<Context<'_>> {
        self.branch.begin_parallel_work(self.main).map(|()| self.branch.into())
    }

    /// A tracked read would make the tensor's deallocation wait for later work on the branch.
    fn share_with_branch<'t>(&self, tensor: &'t Tensor) -> TensorView<'t> {
        self.branch.retain(tensor.clone());
        view_untracked(tensor.raw)
    }

    fn join_branch(&self) -> Result<()> {
        self.branch.join(self.main)
    }
}

pub(super) fn count_training_streams(program: &TrainingProgram) -> usize {
    Recorder::count_streams(&program.program) + 2 + program.program.map_keys.len()
}

/// Records a forward pass, and the backward pass from the gradients of `used_outputs`. Unless it is a dry run, it
/// returns the graph of the former, and the latter is the graph under construction. `include_io_kernels` is as in
/// [`Recorder::record`].
pub(super) fn record_passes(
    recorder: &Recorder,
    program: &TrainingProgram,
    external: &ExternalTensors,
    used_outputs: &[bool],
    include_io_kernels: bool,
) -> Result<(IoBuffers, (TrainingBuffers, Option<Graph>))> {
    let (context, node_types) = (recorder.context(), &program.program.node_types);
    let backward_streams = &recorder.arena_streams[Recorder::count_streams(&program.program)..];
    let scheduler = TrainingRecorder {
        program,
        recorder,
        main: &recorder.arena_streams[0],
        weight_stream: &backward_streams[0],
        branch: &backward_streams[1],
        map_streams: &backward_streams[2..],
        next_map_stream: 0.into(),
    };

    let inputs = recorder.allocate_inputs()?;
    let allocate_source =
        |&(node, _): &(usize, _)| context.allocate_uninit(node_types[node].dtype, &[1, node_types[node].channels]);
    let sources = program.sources.iter().map(allocate_source).collect::<Result<Vec<_>>>()?;
    let mut state = recorder.create_state(&inputs)?;
    for (&(node, _), buffer) in program.sources.iter().zip(&sources) {
        state.values[node] = Some(CowTensor::Borrowed(view_untracked(buffer.raw)));
    }
    program.execute_forward(&scheduler, external, &mut state)?;
    let io_buffers = recorder.finish_frame(&inputs, &state, include_io_kernels)?;
    let mut statistics = vec![None; node_types.len()];
    for (_, op) in program.program.iter_batch_norms() {
        statistics[op.statistics] = Some(state.get_value(op.statistics).raw);
    }
    program.drop_unsaved_values(&mut state);
    let forward_graph = match &scheduler.main.target {
        LaunchTarget::GraphBranch(branch) => Some(branch.finish_graph()?),
        _ => None,
    };

    let allocate_gradient = |node: usize| {
        let NodeType { level, channels, dtype } = node_types[node];
        context.allocate_uninit(dtype, &[state.row_counts[level], channels])
    };
    let outputs = program.program.network.graph.outputs.iter().zip(used_outputs);
    let gradients = outputs.map(|(output, is_used)| is_used.then(|| allocate_gradient(output.node.0)).transpose());
    let gradients = gradients.collect::<Result<Vec<_>>>()?;
    let output_gradients = gradients.iter().map(|gradient| gradient.as_ref().map(|gradient| gradient.raw)).collect();
    // The forward graph has completed when the backward graph starts.
    backward_streams.iter().try_for_each(|stream| stream.fork_from(scheduler.main))?;
    let leaves = program.execute_backward(&scheduler, external, &mut state, gradients)?.map(|leaf| leaf.raw);
    let sources = sources.iter().map(|buffer| buffer.raw).collect();
    Ok((io_buffers, (TrainingBuffers { sources, statistics, output_gradients, leaves }, forward_graph)))
}
