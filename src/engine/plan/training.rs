//! The plans of a trainer. Each has a forward and a backward graph, and the plans of a group share one arena.
//!
//! The graphs read weights and write gradients through a table of addresses. Other parameters are converted into the
//! arena before the forward graph. Running statistics are updated outside the graph, once the host knows that the frame
//! was within the capacities.

use std::sync::Arc;

use super::{
    Capacities, InputSignature, LaunchedPlan, Plan, PlanMemory,
    address_table::AddressTable,
    frame_state::write_values,
    recorder::view_untracked,
    training_recorder::{TrainingBuffers, count_training_streams, record_passes},
};
use crate::{
    base::{DType, Device, Result},
    copy::copy,
    engine::{
        ForwardArguments, Gradients, Inputs, Output,
        training::{ExternalTensors, TrainingProgram},
    },
    graph::OutputInfo,
    launch::{AsKernelArg, DevicePtr, LaunchContext},
    ops,
    runtime::{Graph, Stream},
    tensor::{AccessTracker, Layout, RawTensor, Tensor, TensorView, TensorViewMut},
};

/// The number of plans that a group keeps.
const MAX_PLANS: usize = 16;

/// Everything but the capacities that determines the graphs of a plan.
#[derive(Clone)]
pub(in crate::engine) struct PlanKey {
    program: Arc<TrainingProgram>,
    signature: InputSignature,
    /// The layout of each parameter that is a weight.
    weight_layouts: Vec<Option<Layout>>,
    /// Whether each output has a gradient. It is empty for a program without a backward pass.
    used_outputs: Vec<bool>,
}

impl PlanKey {
    pub fn new(
        program: Arc<TrainingProgram>,
        signature: InputSignature,
        parameters: &[TensorView],
        used_outputs: Vec<bool>,
    ) -> Self {
        let parameters = parameters.iter().zip(&program.is_weight);
        let weight_layouts = parameters.map(|(view, is_weight)| is_weight.then(|| *view.layout())).collect();
        Self { program, signature, weight_layouts, used_outputs }
    }
}

impl PartialEq for PlanKey {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.program, &other.program)
            && self.signature == other.signature
            && self.weight_layouts == other.weight_layouts
            && self.used_outputs == other.used_outputs
    }
}

/// The forward pass that a tape refers to.
pub(in crate::engine) struct PlannedPass {
    key: PlanKey,
    capacities: Capacities,
    /// Whether the arena has its activations, which a backward pass overwrites. Its inputs are never overwritten.
    has_activations: bool,
    /// Its inputs, while it is moving to another plan.
    input_copies: Option<Vec<Tensor>>,
}

pub(in crate::engine) struct TrainingPlan {
    // It is declared first, because dropping it waits for the kernels that read `addresses` and the constants of `key`.
    plan: Plan,
    backward_graph: Graph,
    buffers: TrainingBuffers,
    addresses: AddressTable,
    reported_levels: Vec<usize>,
    key: PlanKey,
}

/// Returns a mutable view of a plan's buffer, whose accesses [`Plan::run_ordered`] orders.
fn view_untracked_mut<'a>(raw: RawTensor) -> Result<TensorViewMut<'a>> {
    TensorViewMut::from_tracked(raw, AccessTracker::Untracked)
}

/// Calls `launch_graphs`, which reads the weights among `parameters` and writes `gradient_buffers` through `table`.
///
/// # Safety
/// As for [`AddressTable::write`].
unsafe fn launch_with_addresses(
    launcher: &LaunchContext,
    (table, program): (&mut AddressTable, &TrainingProgram),
    parameters: &[TensorView],
    gradient_buffers: &[TensorViewMut],
    launch_graphs: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let weights = parameters.iter().zip(&program.is_weight).map(|(view, is_weight)| is_weight.then_some(view));
    let weight_addresses = weights.clone().map(|weight| weight.map_or(0, |view| view.as_ptr() as u64));
    let addresses: Vec<_> = weight_addresses.chain(gradient_buffers.iter().map(|view| view.as_ptr() as u64)).collect();
    // SAFETY: the caller orders the write.
    unsafe { table.write(launcher, &addresses) }?;
    let reads = weights.flatten().map(AsKernelArg::as_kernel_arg);
    let arguments: Vec<_> = reads.chain(gradient_buffers.iter().map(AsKernelArg::as_kernel_arg)).collect();
    launcher.enqueue_with_dependencies(&arguments, launch_graphs)
}

impl TrainingPlan {
    pub fn get_capacities(&self) -> &Capacities {
        &self.plan.capacities
    }

    /// Describes the forward pass that has just been launched.
    pub fn describe_pass(&self) -> PlannedPass {
        let (key, capacities) = (self.key.clone(), self.plan.capacities.clone());
        PlannedPass { key, capacities, has_activations: true, input_copies: None }
    }

    /// Runs the forward pass of validated arguments that have the plan's key, and returns the outputs of `infos`.
    /// Returns `None`, and updates no statistic, if the frame is invalid or exceeds the capacities.
    pub fn launch_forward(
        &mut self,
        launcher: &LaunchContext,
        inputs: Inputs,
        arguments: &mut ForwardArguments,
        infos: &[OutputInfo],
    ) -> Result<Option<Vec<Output>>> {
        let (Self { plan, buffers, addresses, key: PlanKey { program, .. }, .. }, context) =
            (&mut *self, launcher.context());
        if !plan.capacities.admits_all_rows(&program.program, &inputs) {
            return Ok(None);
        }
        let outputs = plan.run_ordered(launcher, |plan, stream| {
            let mut conversions = Vec::with_capacity(buffers.sources.len());
            for (&(_, source), &buffer) in program.sources.iter().zip(&buffers.sources) {
                if let Some(tensor) = arguments.get_tensor(source) {
                    conversions.push((tensor, view_untracked_mut(buffer)?.reshape(tensor.shape())?));
                } else {
                    let words = [arguments.seed as u32, (arguments.seed >> 32) as u32];
                    // SAFETY: the buffer of the seed is one int64 in the plan's memory, which outlives the kernel.
                    unsafe { write_values(launcher, &words, DevicePtr::untracked(buffer.data_ptr.cast())) }?;
                }
            }
            ops::convert_tensors(context, conversions)?;
            plan.enqueue_inputs(launcher, &program.program, inputs, None)?;
            // SAFETY: the plan's memory outlives the kernels, and `run_ordered` orders the passes that use it. The
            // table has the addresses of the weights, whose layouts are those of the key.
            unsafe {
                launch_with_addresses(launcher, (addresses, program), arguments.parameters, &[], || {
                    plan.graph.launch(stream)
                })
            }?;
            LaunchedPlan { plan, launcher }.copy_outputs(&Vec::from_iter(infos))
        })?;

        let Some(reported_counts) = plan.wait_for_row_counts()? else { return Ok(None) };
        let mut row_counts = vec![0; plan.capacities.levels.len()];
        self.reported_levels.iter().zip(reported_counts).for_each(|(&level, count)| row_counts[level] = count);
        let get_value = |node: usize| view_untracked(self.buffers.statistics[node].expect("the node has statistics"));
        self.plan.run_ordered(launcher, |_, _| {
            self.key.program.update_statistics(context, arguments.statistics, &row_counts, get_value)
        })?;
        let outputs =
            outputs.into_iter().zip(infos).map(|(output, info)| output.truncate(info, row_counts[info.level]));
        outputs.collect::<Result<_>>().map(Some)
    }

    /// Runs the backward pass of `pass`, for which [`PlanGroup::restore_pass`] returned this plan, given `parameters`.
    /// `gradients` are those of the outputs of `infos`, and have been validated.
    pub fn launch_backward(
        &mut self,
        launcher: &LaunchContext,
        pass: &mut PlannedPass,
        parameters: &[TensorView],
        (infos, gradients): (&[OutputInfo], &[Option<TensorView>]),
        input_types: &[(DType, Layout)],
    ) -> Result<Gradients> {
        let Self { plan, backward_graph, buffers, addresses, key: PlanKey { program, .. }, .. } = self;
        let (context, layout) = (launcher.context(), &program.gradient_layout);
        let mut results = layout.allocate_buffers(context)?;
        plan.run_ordered(launcher, |plan, stream| {
            let launch_graphs = || {
                if !std::mem::take(&mut pass.has_activations) {
                    // SAFETY: the plan's memory outlives the kernels, and `run_ordered` orders the passes that use it.
                    // The arena and the counters have the inputs of an earlier launch, which are not in the prezeroed
                    // part. The table has the addresses of tensors whose layouts are those of the key.
                    unsafe {
                        launcher.fill_bytes(plan.memory.arena.as_ptr() as u64, 0, plan.prezeroed_bytes)?;
                        plan.graph.launch(stream)
                    }?;
                }
                let launched = LaunchedPlan { plan, launcher };
                for ((info, gradient), buffer) in infos.iter().zip(gradients).zip(&buffers.output_gradients) {
                    let Some((gradient, buffer)) = gradient.zip(*buffer) else { continue };
                    let sites = if info.form.is_dense() { launched.borrow_sites(info)? } else { None };
                    info.write_gradient_rows(context, gradient, sites.as_ref(), view_untracked_mut(buffer)?)?;
                }
                // SAFETY: as above. The last graph that used the arena is this plan's forward graph, so the maps and
                // the indices that the kernels read are valid.
                unsafe { backward_graph.launch(stream) }
            };
            let views = results.iter_mut().map(Tensor::erased_mut).collect::<Result<Vec<_>>>()?;
            // SAFETY: `run_ordered` orders the passes that use the table, and the plan outlives them.
            unsafe { launch_with_addresses(launcher, (addresses, program), parameters, &views, launch_graphs) }?;
            layout.make_gradients(context, results, buffers.leaves.map(|&raw| view_untracked(raw)), input_types)
        })
    }

    /// The buffers that determine the result of the forward graph. Plans that differ only in their used outputs or
    /// weight layouts have equal lists of shapes.
    fn list_input_buffers(&self) -> Vec<RawTensor> {
        let inputs = &self.plan.io_buffers;
        let frame = [self.plan.device_counters.raw, inputs.features].into_iter().chain(inputs.coords);
        frame.chain(inputs.tensors.iter().chain(&self.buffers.sources).copied()).collect()
    }
}

/// Plans that share one arena, which has the size of the largest. A tape reserves the whole group.
#[derive(Default)]
pub(in crate::engine) struct PlanGroup {
    /// From the least to the most recently selected.
    plans: Vec<TrainingPlan>,
    memory: Option<Arc<PlanMemory>>,
}

impl PlanGroup {
    pub fn arena_bytes(&self) -> usize {
        self.memory.as_ref().map_or(0, |memory| memory.byte_count())
    }

    pub fn select(&mut self, key: &PlanKey) -> Option<&mut TrainingPlan> {
        let index = self.plans.iter().position(|plan| plan.key == *key)?;
        self.plans[index..].rotate_left(1);
        self.plans.last_mut()
    }

    /// Builds a plan in place of that of `key`. If it needs a larger arena, the other plans are dropped first. `stream`
    /// must have no other user.
    pub fn replace(&mut self, stream: &Stream, key: PlanKey, capacities: Capacities) -> Result<()> {
        let get_memory = |byte_count| match &self.memory {
            Some(memory) if memory.byte_count() >= byte_count => Ok(memory.clone()),
            _ => {
                *self = Self::default();
                Ok(self.memory.insert(PlanMemory::allocate(stream, byte_count)?).clone())
            }
        };
        let program = &key.program;
        let addresses =
            AddressTable::new(stream, program.is_weight.len() + program.gradient_layout.buffer_types.len())?;
        // SAFETY: the plan owns the table, and `launch_with_addresses` writes it for tensors of these layouts.
        let external = unsafe {
            ExternalTensors::for_plan(program, Device::Cuda(stream.device()), &key.weight_layouts, addresses.as_ptr())
        };
        let (mut plan, (buffers, forward_graph)) = Plan::build(
            stream,
            &program.program,
            capacities,
            count_training_streams(program),
            get_memory,
            |recorder, include_io_kernels| {
                record_passes(&recorder, program, &external, &key.used_outputs, include_io_kernels)
            },
        )?;
        let backward_graph = std::mem::replace(&mut plan.graph, forward_graph.expect("it was not a dry run"));
        self.plans.retain(|plan| plan.key != key);
        self.plans.drain(..self.plans.len().saturating_sub(MAX_PLANS - 1));
        let reported_levels = program.program.list_reported_levels();
        self.plans.push(TrainingPlan { plan, backward_graph, buffers, addresses, reported_levels, key });
        Ok(())
    }

    /// Returns a plan that has the inputs of `pass`, the group's last forward pass, and whose backward graph starts
    /// from `used_outputs`. If the plan of `pass` expected other outputs, or other layouts of `parameters`, its inputs
    /// move to one that is built on `stream`.
    pub fn restore_pass(
        &mut self,
        launcher: &LaunchContext,
        stream: &Stream,
        pass: &mut PlannedPass,
        parameters: &[TensorView],
        used_outputs: &[bool],
    ) -> Result<&mut TrainingPlan> {
        const INVARIANT: &str = "the group has the plan of the pass";
        let context = launcher.context();
        let key = PlanKey::new(pass.key.program.clone(), pass.key.signature, parameters, used_outputs.into());
        if pass.key != key && pass.input_copies.is_none() {
            let plan = self.select(&pass.key).expect(INVARIANT);
            let copies = plan.list_input_buffers().into_iter().map(|raw| view_untracked(raw).copy_to(context));
            pass.input_copies = Some(plan.plan.run_ordered(launcher, |_, _| copies.collect())?);
        }
        if let Some(copies) = &pass.input_copies {
            (pass.key, pass.has_activations) = (key, false);
            if self.select(&pass.key).is_none_or(|plan| plan.plan.capacities != pass.capacities) {
                self.replace(stream, pass.key.clone(), pass.capacities.clone())?;
            }
            let plan = self.select(&pass.key).expect(INVARIANT);
            let mut pairs = copies.iter().zip(plan.list_input_buffers());
            plan.plan.run_ordered(launcher, |_, _| {
                pairs.try_for_each(|(source, buffer)| copy(context, source.erased(), view_untracked_mut(buffer)?))
            })?;
            pass.input_copies = None;
        }
        Ok(self.select(&pass.key).expect(INVARIANT))
    }
}
