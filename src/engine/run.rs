//! `Engine`: construction, argument validation and the ways to run a frame.

use std::{fmt, path::Path, sync::Arc};

use super::{
    Frame, Inputs, Output, Target,
    plan::{Capacities, InputSignature, LaunchedPlan, Plan, upload},
    plan_cache::PlanCache,
};
use crate::{
    base::{Device, Error, Result, require},
    cpu::CpuContext,
    graph::{Fusion, Network, OutputInfo, Program},
    launch::{Context, GpuContext, LaunchContext, OwnedGpu},
    runtime::Stream,
    tensor::{
        Tensor, TensorView, TensorViewMut,
        check::{arg, optional},
    },
};

/// The ratio of a new plan's capacities to the row counts of the frame that triggers it.
const HEADROOM: f64 = 1.125;

/// A fused [`Network`] with its weights on a device. Its results are bitwise deterministic.
///
/// On a GPU the first frame builds a plan: one memory arena and one CUDA graph, with headroom in its capacities. A
/// frame that exceeds them runs again with a larger plan. Each batch size and input dtype has its own plan. Frames of
/// one plan are serialized, even on different streams. Frames of different engines run concurrently.
pub struct Engine {
    // The plans are declared before `program`, because dropping a plan waits for the kernels that read the weights.
    plans: PlanCache,
    pub(super) program: Program,
    outputs: Arc<[OutputInfo]>,
    unconverted_outputs: Arc<[OutputInfo]>,
    weight_bytes: usize,
    /// `None` on the CPU.
    pub(super) upload_stream: Option<Stream>,
}

impl Engine {
    /// Fuses `network`, and copies its weights to `device`.
    pub fn new(device: Device, network: &Network) -> Result<Self> {
        Self::with_fusion(device, network, Fusion::Full)
    }

    pub(super) fn with_fusion(device: Device, network: &Network, fusion: Fusion) -> Result<Self> {
        let upload_stream =
            if let Device::Cuda(ordinal) = device { Some(OwnedGpu::new(ordinal)?.stream()?) } else { None };
        let mut weight_bytes = 0;
        let program = Program::with_fusion(network, upload_stream.is_some(), fusion, |tensor| {
            weight_bytes += tensor.layout().len() * tensor.dtype().size();
            upload_stream.as_ref().map_or(Ok(tensor.clone()), |stream| upload(stream, tensor.erased()))
        })?;
        let outputs: Arc<[_]> = network.outputs().into();
        let unconverted_outputs = outputs.iter().map(OutputInfo::to_unconverted).collect();
        Ok(Self { plans: PlanCache::default(), program, outputs, unconverted_outputs, weight_bytes, upload_stream })
    }

    /// Builds an engine from a model file: see [`Network::load`].
    pub fn load(device: Device, path: impl AsRef<Path>) -> Result<Self> {
        Self::new(device, &Network::load(path)?)
    }

    /// Writes its network as a model file.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        self.network().save(path)
    }

    /// The network from which the engine was built.
    pub fn network(&self) -> &Network {
        &self.program.network
    }

    /// The metadata of the outputs, in order.
    pub fn outputs(&self) -> &[OutputInfo] {
        &self.outputs
    }

    /// The device on which the engine runs.
    pub fn device(&self) -> Device {
        self.upload_stream.as_ref().map_or(Device::Cpu, |stream| Device::Cuda(stream.device()))
    }

    /// The size in bytes of the weights and the plans' arenas on the device.
    pub fn memory(&self) -> usize {
        self.weight_bytes + self.plans.iter().map(Plan::arena_bytes).sum::<usize>()
    }

    /// Returns the spatial shape of each output, for a frame of `shape`. See [`Network::allow_any_shape`].
    pub fn infer_output_shapes(&self, shape: &[usize]) -> Result<Vec<Vec<usize>>> {
        self.program.infer_output_shapes(shape)
    }

    /// Makes the plan for the kind, dtype and batch size of `frame` and the TF32 setting of `context` the current one,
    /// and returns whether there is such a plan.
    /// Running a frame, or reserving for it, does the same.
    pub fn select_plan(&mut self, context: Context, frame: &Frame) -> bool {
        self.plans.select(InputSignature::new(context, frame)).is_some()
    }

    /// Returns the [current](Self::select_plan) plan's capacity for each output: in grids if it is dense, and otherwise
    /// in rows. Returns `None` on the CPU, and before the first plan is built.
    pub fn capacities(&self) -> Option<Vec<usize>> {
        let plan = self.plans.get_current()?;
        Some(self.outputs.iter().map(|info| plan.get_output_capacity(info)).collect())
    }

    /// Allocates output buffers with the current plan's capacities from `context`, for [`Engine::enqueue`].
    pub fn buffers(&self, context: Context) -> Result<Vec<Output>> {
        let plan =
            self.plans.get_current().ok_or_else(|| Error::argument("engine", "a plan from `reserve`", "none"))?;
        plan.allocate_outputs(&Vec::from_iter(&*self.outputs), |dtype, shape| Tensor::zeros(&context, dtype, shape))
    }

    /// Replaces the plan for frames like `inputs` by one for up to `factor` times their row counts, which may be
    /// smaller than before. On the CPU it only validates `inputs`.
    pub fn reserve<'a>(&mut self, context: Context, inputs: impl Into<Inputs<'a>>, factor: f64) -> Result<()> {
        let inputs = inputs.into();
        require!(factor >= 1.0 && factor.is_finite(), "factor", "a finite number of at least 1", "{factor}");
        self.check_blocking_call(context, &inputs)?;
        self.replan(Capacities::measure_frame(context, &self.program, inputs)?.with_headroom(
            &self.program,
            factor,
            None,
        ))
    }

    /// Runs a frame on the context's stream or threads, with results from its allocator.
    ///
    /// On a GPU it blocks until the output row counts are known. The results are ready in stream order.
    pub fn run<'a>(&mut self, context: Context, inputs: impl Into<Inputs<'a>>) -> Result<Vec<Output>> {
        let inputs = inputs.into();
        inputs.frame.check_batch_size(self.network())?;
        self.run_outputs(context, inputs, &Vec::from_iter(&*self.outputs.clone()))
    }

    /// As [`Engine::run`], for a front end that applies views itself. It returns only the outputs with these
    /// `indices`, each as a sparse or dense tensor, and ignores [`Network::fixed_batch_size`].
    pub fn run_unconverted<'a>(
        &mut self,
        context: Context,
        inputs: impl Into<Inputs<'a>>,
        indices: &[usize],
    ) -> Result<Vec<Output>> {
        self.run_outputs(context, inputs.into(), &select_outputs(&self.unconverted_outputs.clone(), indices)?)
    }

    /// [`Engine::run`], or with `unconverted_indices` [`Engine::run_unconverted`], for an engine on the CPU. Several
    /// threads may call it concurrently.
    pub fn run_on_cpu<'a>(
        &self,
        threads: &dyn CpuContext,
        inputs: impl Into<Inputs<'a>>,
        unconverted_indices: Option<&[usize]>,
    ) -> Result<Vec<Output>> {
        let (context, inputs) = (Context::Cpu(threads), inputs.into());
        self.check_inputs(context, &inputs)?;
        let outputs = match unconverted_indices {
            Some(indices) => select_outputs(&self.unconverted_outputs, indices)?,
            None => inputs.frame.check_batch_size(self.network()).map(|()| self.outputs.iter().collect())?,
        };
        self.compute_cpu_outputs(context, inputs, &outputs)
    }

    fn run_outputs(&mut self, context: Context, inputs: Inputs, infos: &[&OutputInfo]) -> Result<Vec<Output>> {
        let Some(launcher) = self.check_blocking_call(context, &inputs)? else {
            return self.compute_cpu_outputs(context, inputs, infos);
        };
        let (outputs, item_counts) =
            self.run_with_replan(&launcher, inputs, infos, |launched| launched.copy_outputs(infos))?;
        let outputs = outputs.into_iter().zip(item_counts).zip(infos);
        outputs.map(|((output, item_count), info)| output.truncate(info, item_count)).collect()
    }

    /// As [`Engine::run`], into a caller's buffers. It returns the grid count of each dense output and the row count of
    /// each other one. On a GPU it allocates only scratch memory for outputs that are permuted.
    ///
    /// Returns [`Error::Capacity`], which includes those counts, if a target is too small.
    pub fn run_into<'a>(
        &mut self,
        context: Context,
        inputs: impl Into<Inputs<'a>>,
        targets: &mut [Target],
    ) -> Result<Vec<usize>> {
        let inputs = inputs.into();
        let launcher = self.check_blocking_call(context, &inputs)?;
        inputs.frame.check_batch_size(self.network())?;
        self.check_targets(targets)?;
        let outputs = self.outputs.clone();
        let infos = Vec::from_iter(&*outputs);
        let item_counts = match &launcher {
            Some(launcher) => {
                self.run_with_replan(launcher, inputs, &infos, |launched| launched.store_outputs(&infos, targets))?.1
            }
            None => self.run_on_cpu_into(context, inputs, targets)?,
        };
        self.check_target_capacities(targets, &item_counts).map(|()| item_counts)
    }

    /// Enqueues a frame on a GPU and returns without synchronizing. It never changes the capacities: build a plan with
    /// [`Engine::reserve`], and allocate each target with the capacity that [`Engine::capacities`] returns.
    ///
    /// `row_count`, a `[1]` device tensor, is the number of valid rows in the frame, and in the inputs that have its
    /// rows. With `None` all rows are valid.
    /// `status`, a `[1 + outputs]` device tensor, receives a [`Status`](super::Status), which the caller must check,
    /// and the site count of each output.
    ///
    /// It rejects a stream that is being captured: use [`Engine::enqueue_capturable`].
    pub fn enqueue<'a>(
        &mut self,
        gpu: &dyn GpuContext,
        inputs: impl Into<Inputs<'a>>,
        row_count: Option<TensorView<i32>>,
        targets: &mut [Target],
        status: TensorViewMut<i32>,
    ) -> Result<()> {
        let is_capturing = LaunchContext::new(gpu)?.is_capturing()?;
        require!(
            !is_capturing,
            "stream",
            "a stream that is not being captured",
            "a stream under capture: use `enqueue_capturable`"
        );
        // SAFETY: the stream is not being captured, so no graph refers to this call.
        unsafe { self.enqueue_capturable(gpu, inputs, row_count, targets, status) }
    }

    /// As [`Engine::enqueue`], on a stream that a caller's CUDA graph may be capturing. The captured plan then belongs
    /// to graphs: later frames outside a graph get a plan of their own.
    ///
    /// # Safety
    /// For each launch of a graph that captured this call:
    /// - The engine, `inputs`, `row_count`, `targets` and `status` must stay alive until the launch completes, and other
    ///   accesses to those tensors must be ordered with it.
    /// - Frames that the engine enqueued before the capture, and launches of other graphs that captured this engine,
    ///   must not run concurrently with it.
    pub unsafe fn enqueue_capturable<'a>(
        &mut self,
        gpu: &dyn GpuContext,
        inputs: impl Into<Inputs<'a>>,
        row_count: Option<TensorView<i32>>,
        targets: &mut [Target],
        status: TensorViewMut<i32>,
    ) -> Result<()> {
        let inputs = inputs.into();
        inputs.frame.check_batch_size(self.network())?;
        self.check_inputs(Context::Gpu(gpu), &inputs)?;
        self.check_targets(targets)?;
        optional("count", row_count).on(self.device())?.shape(&[1])?;
        arg("status", status.view()).on(self.device())?.shape(&[1 + self.outputs.len()])?.contiguous()?;
        let signature = InputSignature::new(Context::Gpu(gpu), &inputs.frame);
        let plan = self.plans.select(signature);
        require!(
            plan.is_some_and(|plan| plan.capacities.admits(&self.program, &inputs)),
            "frame",
            "the reserved input kind, dtype, batch size and TF32 setting, within the reserved shape and point count",
            "{inputs:?}"
        );
        self.check_target_capacities(targets, &self.capacities().unwrap_or_default())?;
        let launcher = LaunchContext::new(gpu)?;
        let plan = if launcher.is_capturing()? {
            self.plans.get_for_capture()
        } else {
            self.replace_captured_plan()?;
            self.plans.select(signature)
        };
        plan.expect("a plan was selected").launch(&launcher, &self.program, inputs, row_count, |launched| {
            launched.store_outputs(&Vec::from_iter(&*self.outputs), targets)?;
            launched.store_status(status)
        })
    }

    /// Whether a caller's CUDA graph has captured it, and so may refer to its memory.
    pub fn is_captured(&self) -> bool {
        self.plans.iter().any(|plan| plan.is_captured)
    }

    fn replace_captured_plan(&mut self) -> Result<()> {
        self.upload_stream.as_ref().map_or(Ok(()), |stream| self.plans.replace_if_captured(stream, &self.program))
    }

    fn check_inputs(&self, context: Context, inputs: &Inputs) -> Result<()> {
        let (device, context_device) = (self.device(), context.device());
        require!(context_device == device, "context", "the engine's device {device}", "device {context_device}");
        inputs.check(self.network(), device)
    }

    /// Validates the arguments of a call that synchronizes with the GPU. Returns the launch context, or `None` on the
    /// CPU.
    pub(super) fn check_blocking_call<'a>(
        &self,
        context: Context<'a>,
        inputs: &Inputs,
    ) -> Result<Option<LaunchContext<'a>>> {
        self.check_inputs(context, inputs)?;
        let Context::Gpu(gpu) = context else { return Ok(None) };
        let launcher = LaunchContext::new(gpu)?;
        require!(
            !launcher.is_capturing()?,
            "stream",
            "a stream that can be synchronized",
            "a stream under capture: use `enqueue`, in Rust `enqueue_capturable`"
        );
        Ok(Some(launcher))
    }

    fn check_targets(&self, targets: &[Target]) -> Result<()> {
        let output_count = self.outputs.len();
        require!(
            targets.len() == output_count,
            "targets",
            "one for each of the {output_count} outputs",
            "{}",
            targets.len()
        );
        targets.iter().zip(self.outputs()).try_for_each(|(target, info)| target.check(info, self.device()))
    }

    pub(super) fn check_target_capacities(&self, targets: &[Target], item_counts: &[usize]) -> Result<()> {
        for ((info, target), &item_count) in self.outputs.iter().zip(targets).zip(item_counts) {
            let capacity = info.get_capacity(target.features.layout());
            if capacity < item_count {
                return Err(Error::Capacity {
                    output: info.name.clone(),
                    room: capacity,
                    needed: item_count,
                    rows: item_counts.into(),
                });
            }
        }
        Ok(())
    }

    fn replan(&mut self, capacities: Capacities) -> Result<()> {
        self.upload_stream.as_ref().map_or(Ok(()), |stream| self.plans.replace(stream, &self.program, capacities))
    }

    /// Runs `inputs` with the plan for such frames, and again with a new plan if that is missing or too small. Returns
    /// the last result of `store_results`, and the grid count or the row count of each of `infos`.
    fn run_with_replan<T>(
        &mut self,
        launcher: &LaunchContext,
        inputs: Inputs,
        infos: &[&OutputInfo],
        mut store_results: impl FnMut(&LaunchedPlan) -> Result<T>,
    ) -> Result<(T, Vec<usize>)> {
        let signature = InputSignature::new(launcher.context(), &inputs.frame);
        let mut try_launch = |engine: &mut Self| -> Result<_> {
            let plan = engine.plans.select(signature).expect("the signature has a plan");
            let result = plan.launch(launcher, &engine.program, inputs, None, &mut store_results)?;
            Ok(plan.wait_for_row_counts()?.map(|row_counts| {
                let count_items =
                    |info: &&OutputInfo| info.get_item_count(signature.batch_size, row_counts[info.index]);
                (result, infos.iter().map(count_items).collect())
            }))
        };
        let is_compatible = |plan: &mut Plan| plan.capacities.admits_all_rows(&self.program, &inputs);
        if self.plans.select(signature).is_some_and(is_compatible) {
            self.replace_captured_plan()?;
            if let Some(result) = try_launch(self)? {
                return Ok(result);
            }
        }
        let capacities = Capacities::measure_frame(launcher.context(), &self.program, inputs)?;
        let previous = self.plans.select(signature).map(|plan| &plan.capacities);
        let capacities = capacities.with_headroom(&self.program, HEADROOM, previous);
        self.replan(capacities)?;
        try_launch(self)?.ok_or_else(|| {
            Error::argument("frame", "data that is not modified during the call", "row counts that changed")
        })
    }
}

fn select_outputs<'a>(outputs: &'a [OutputInfo], indices: &[usize]) -> Result<Vec<&'a OutputInfo>> {
    let build_error = || Error::argument("indices", format!("values below {}", outputs.len()), format!("{indices:?}"));
    indices.iter().map(|&index| outputs.get(index).ok_or_else(build_error)).collect()
}

impl fmt::Debug for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Program { steps, map_keys, network, .. }, device) = (&self.program, self.device());
        write!(f, "engine of {} steps and {} maps in {} on {device}", steps.len(), map_keys.len(), network.dtype())
    }
}
