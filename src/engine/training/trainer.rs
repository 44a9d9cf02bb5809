//! `Trainer`: construction, argument validation, and the choice between a plan and exact row counts.

use std::{fmt, sync::Arc};

use super::{
    ExternalTensors, ForwardArguments, GradientLocation, Gradients, Mode, Tape, TrainerOptions, TrainingProgram,
    arguments::check_parameters,
    tape::{SavedPass, SharedPlanGroup, lock_group},
};
use crate::{
    base::{DType, Device, Error, Result, require},
    engine::{
        Inputs, Output,
        executor::ExecutionState,
        plan::{Capacities, InputSignature, PlanKey, upload},
    },
    graph::{Fusion, Network, Node, OutputInfo, Program, TrainingSettings},
    launch::{Context, GpuContext, LaunchContext, OwnedGpu},
    map::Sites,
    runtime::Stream,
    tensor::{Layout, Tensor, TensorView, check::optional},
};

/// The ratio of a new plan's capacities to the row counts of the frame that triggers it. It is less than an engine's,
/// because every saved activation is padded, and a training run amortizes a few more plans.
pub(super) const HEADROOM: f64 = 1.03125;

/// The forward and backward passes of a [`Network`], whose parameters and running statistics belong to the caller.
///
/// On a GPU each pass is a CUDA graph, and all activations are in one arena. The first frame builds that plan, and a
/// frame that exceeds its capacities runs again with a larger one. Equal sequences of calls return equal bits.
///
/// ```
/// use sparsevox::{Context, DType, Device, Network, Tensor, TensorView};
/// use sparsevox::net::{Form, ForwardArguments, Frame, Mode, Trainer};
/// let mut network = Network::new(DType::F32, 2, &[8])?;
/// let weight = network.add_parameter("weight", Tensor::from_vec(vec![1.0f32, -1.0], &[1, 2])?)?;
/// let result = network.linear(network.input(), weight.clone(), None)?;
/// network.output("result", result, Form::Sparse)?;
/// let mut trainer = Trainer::new(Device::Cpu, &network, &Default::default())?;
///
/// let features = TensorView::new(&[1.0f32, 2.0, 30.0, 40.0], &[2, 2])?.erase();
/// let frame = Frame::Voxels { features, coords: TensorView::new(&[0, 1, 0, 5], &[2, 2])?, batch: 1 };
/// let parameters = &[weight.erased()];
/// let arguments = ForwardArguments { parameters, statistics: &mut [], mode: Mode::Train, records_tape: true, seed: 0 };
/// let (outputs, tape) = trainer.forward(Context::CPU, frame, arguments)?;
/// assert_eq!(outputs[0].features.as_slice::<f32>()?, [-1.0, -10.0]);
///
/// let ones = TensorView::new(&[1.0f32; 2], &[2, 1])?.erase();
/// let gradients = trainer.backward(Context::CPU, &mut tape.unwrap(), parameters, &[Some(ones)])?;
/// assert_eq!(gradients.buffers[0].as_slice::<f32>()?, [31.0, 42.0]);
/// # Ok::<(), sparsevox::Error>(())
/// ```
pub struct Trainer {
    /// One for each tape that has been alive at the same time.
    plan_groups: Vec<SharedPlanGroup>,
    /// The first is that of [`Mode::Train`] with a tape. The others are lowered at their first use.
    programs: Vec<Arc<TrainingProgram>>,
    network: Network,
    options: TrainerOptions,
    outputs: Arc<[OutputInfo]>,
    /// The outputs that had a gradient in the last backward pass, which the next one probably repeats.
    used_outputs: Vec<bool>,
    /// Whether the last frame could not use a plan, which the next one probably repeats.
    was_unplanned: bool,
    /// `None` on the CPU.
    upload_stream: Option<Stream>,
}

fn lower_network(
    network: &Network,
    settings: TrainingSettings,
    options: &TrainerOptions,
    upload_stream: Option<&Stream>,
) -> Result<Arc<TrainingProgram>> {
    let to_device = |tensor: Tensor| upload_stream.map_or(Ok(tensor.clone()), |stream| upload(stream, tensor.erased()));
    let program = Program::with_fusion(network, upload_stream.is_some(), Fusion::Training(settings), to_device)?;
    TrainingProgram::new(program, settings, options).map(Arc::new)
}

/// The outputs of a forward pass, and what it has saved if it records a tape.
type ForwardResult = (Vec<Output>, Option<SavedPass>);

impl Trainer {
    /// Prepares `network` for training on `device`. It reads the shapes and the dtypes of the declared tensors, and
    /// copies the other tensors as constants.
    pub fn new(device: Device, network: &Network, options: &TrainerOptions) -> Result<Self> {
        options.check(network)?;
        require!(network.graph.quantization.is_empty(), "network", "no 8-bit layers for training", "such layers");
        let upload_stream =
            if let Device::Cuda(ordinal) = device { Some(OwnedGpu::new(ordinal)?.stream()?) } else { None };
        let settings = TrainingSettings { is_train_mode: true, has_backward: true };
        let program = lower_network(network, settings, options, upload_stream.as_ref())?;
        let outputs: Arc<[_]> = network.outputs().iter().map(OutputInfo::to_unconverted).collect();
        Ok(Self {
            plan_groups: Vec::new(),
            network: network.clone(),
            options: options.clone(),
            used_outputs: (0..outputs.len()).map(|index| program.is_differentiable(index)).collect(),
            was_unplanned: false,
            programs: vec![program],
            outputs,
            upload_stream,
        })
    }

    /// The network from which the trainer was built.
    pub fn network(&self) -> &Network {
        &self.network
    }

    /// The metadata of the outputs. As in [`Engine::run_unconverted`](crate::Engine::run_unconverted), each is a sparse
    /// or dense tensor without views.
    pub fn outputs(&self) -> &[OutputInfo] {
        &self.outputs
    }

    /// Whether there is an output at `output_index`, and its gradient reaches a parameter or a differentiable input.
    pub fn is_differentiable(&self, output_index: usize) -> bool {
        output_index < self.outputs.len() && self.programs[0].is_differentiable(output_index)
    }

    /// The location of each parameter's gradient, or `None` if it is frozen or no output depends on it.
    pub fn get_gradient_locations(&self) -> &[Option<GradientLocation>] {
        &self.programs[0].gradient_layout.locations
    }

    /// Whether there is a parameter at `parameter_index` that is the weight of a convolution or of a linear layer.
    /// [`Self::backward`] reads those again, and a tape has copies of the others.
    pub fn is_weight(&self, parameter_index: usize) -> bool {
        self.programs[0].is_weight.get(parameter_index) == Some(&true)
    }

    /// The device on which the trainer runs.
    pub fn device(&self) -> Device {
        self.upload_stream.as_ref().map_or(Device::Cpu, |stream| Device::Cuda(stream.device()))
    }

    /// The size in bytes of its arenas on the GPU.
    pub fn memory(&self) -> usize {
        self.plan_groups.iter().map(|group| lock_group(group).arena_bytes()).sum()
    }

    /// Frees each arena that no tape reserves, with its plans.
    pub fn release_memory(&mut self) {
        self.plan_groups.retain(|group| Arc::strong_count(group) > 1);
    }

    /// Returns the spatial shape of each output, for a frame of `shape`. See [`Network::allow_any_shape`].
    pub fn infer_output_shapes(&self, shape: &[usize]) -> Result<Vec<Vec<usize>>> {
        self.programs[0].program.infer_output_shapes(shape)
    }

    /// Runs a forward pass, and returns all outputs from the context's allocator, with a tape if one was requested.
    ///
    /// It updates the running statistics once, and not at all if the frame is invalid. A batch norm over exactly one
    /// row is an error. On a GPU it blocks until the row counts are known, and the results are ready in stream order.
    pub fn forward<'a>(
        &mut self,
        context: Context,
        inputs: impl Into<Inputs<'a>>,
        mut arguments: ForwardArguments,
    ) -> Result<(Vec<Output>, Option<Tape>)> {
        let (inputs, launcher) = (inputs.into(), self.check_context(context)?);
        inputs.check(&self.network, self.device()).and(inputs.frame.check_batch_size(&self.network))?;
        arguments.check(&self.network, self.device())?;
        let input_types = if arguments.records_tape { self.get_input_types(inputs)? } else { Vec::new() };
        let settings =
            TrainingSettings { is_train_mode: arguments.mode == Mode::Train, has_backward: arguments.records_tape };
        let program = self.get_program(settings)?;
        let (outputs, saved) = match launcher {
            Some(launcher) => self.run_on_gpu(&launcher, &program, inputs, &mut arguments),
            None => self.run_exact(context, &program, program.program.create_state(context, inputs)?, &mut arguments),
        }?;
        let output_layouts = outputs.iter().map(|output| *output.features.layout()).collect();
        Ok((outputs, saved.map(|saved| Tape { program, saved, output_layouts, input_types })))
    }

    /// Runs the backward pass of `tape`, and returns new tensors from the context's allocator. It does not block,
    /// unless it builds a plan or the forward pass had none.
    ///
    /// `parameters` are as in the forward pass, and each [weight](Self::is_weight) must still have its values.
    /// `output_gradients` has a tensor like each output's features, with any strides, or `None` if the output is unused.
    /// It may be called again with the same tape. On a GPU, that repeats the forward graph but not its update of the
    /// statistics.
    pub fn backward(
        &mut self,
        context: Context,
        tape: &mut Tape,
        parameters: &[TensorView],
        output_gradients: &[Option<TensorView>],
    ) -> Result<Gradients> {
        let launcher = self.check_context(context)?;
        let Tape { program, saved, output_layouts, input_types } = tape;
        let is_own_tape = self.programs.iter().any(|other| Arc::ptr_eq(other, program));
        require!(is_own_tape, "tape", "one that this trainer recorded", "that of another trainer");
        check_parameters(parameters, &self.network, self.device())?;
        let (expected, actual) = (self.outputs.len(), output_gradients.len());
        require!(actual == expected, "output_gradients", "one for each of the {expected} outputs", "{actual}");
        let mut gradients = Vec::with_capacity(expected);
        for ((info, &gradient), layout) in self.outputs.iter().zip(output_gradients).zip(output_layouts) {
            optional(&info.name, gradient).on(context.device())?.dtype(info.dtype)?.shape(layout.shape())?;
            gradients.push(gradient.filter(|_| program.is_differentiable(info.index)));
        }
        self.used_outputs = gradients.iter().map(Option::is_some).collect();
        let layout = &program.gradient_layout;
        match saved {
            SavedPass::Exact(state) => {
                let buffers = layout.allocate_buffers(context)?;
                let external = ExternalTensors::new(program, parameters, &buffers);
                let leaves = program.execute_exact_backward(context, &external, state, &self.outputs, &gradients)?;
                layout.make_gradients(context, buffers, leaves.map(Tensor::erased), input_types)
            }
            SavedPass::Planned(group, pass) => {
                let (launcher, stream) =
                    launcher.as_ref().zip(self.upload_stream.as_ref()).expect("a plan is on a GPU");
                let mut group = lock_group(group);
                let plan = group.restore_pass(launcher, stream, pass, parameters, &self.used_outputs)?;
                plan.launch_backward(launcher, pass, parameters, (&self.outputs, &gradients), input_types)
            }
        }
    }

    /// Returns the launch context, or `None` on the CPU.
    fn check_context<'a>(&self, context: Context<'a>) -> Result<Option<LaunchContext<'a>>> {
        let (device, context_device) = (self.device(), context.device());
        require!(context_device == device, "context", "the trainer's device {device}", "device {context_device}");
        let Context::Gpu(gpu) = context else { return Ok(None) };
        let launcher = LaunchContext::new(gpu)?;
        require!(!launcher.is_capturing()?, "stream", "a stream that can be synchronized", "a stream under capture");
        Ok(Some(launcher))
    }

    /// Returns the dtype and the layout of each differentiable input.
    fn get_input_types(&self, inputs: Inputs) -> Result<Vec<(DType, Layout)>> {
        let get_type = |&Node(node): &Node| {
            require!(!inputs.frame.is_points(), "frame", "voxels, since an input is differentiable", "points");
            let index = self.network.enumerate_inputs().position(|(other, _)| other == node);
            let tensor = index.map_or(inputs.frame.rows(), |index| inputs.tensors[index]);
            Ok((tensor.dtype(), *tensor.layout()))
        };
        self.options.differentiable_inputs.iter().map(get_type).collect()
    }

    fn get_program(&mut self, settings: TrainingSettings) -> Result<Arc<TrainingProgram>> {
        if let Some(program) = self.programs.iter().find(|program| program.settings == settings) {
            return Ok(program.clone());
        }
        let program = lower_network(&self.network, settings, &self.options, self.upload_stream.as_ref())?;
        self.programs.push(program.clone());
        Ok(program)
    }

    /// Runs the steps of a new `state` with exact row counts.
    fn run_exact(
        &self,
        context: Context,
        program: &TrainingProgram,
        state: ExecutionState,
        arguments: &mut ForwardArguments,
    ) -> Result<ForwardResult> {
        // The state borrows from the program and the parameters, which shortens its lifetime.
        let mut state: ExecutionState = state;
        program.execute_exact_forward(context, &mut state, arguments)?;
        let outputs = program.program.copy_outputs(context, &Vec::from_iter(&*self.outputs), &state)?;
        program.update_statistics(context, arguments.statistics, &state.row_counts, |node| state.get_value(node))?;
        let saved = arguments.records_tape.then(|| program.save_state(context, state).map(SavedPass::Exact));
        Ok((outputs, saved.transpose()?))
    }

    /// Runs `inputs` with an existing plan, or else with a larger one. A frame that no plan supports runs without one.
    fn run_on_gpu(
        &mut self,
        launcher: &LaunchContext,
        program: &Arc<TrainingProgram>,
        inputs: Inputs,
        arguments: &mut ForwardArguments,
    ) -> Result<ForwardResult> {
        let (context, signature) = (launcher.context(), InputSignature::new(launcher.context(), &inputs.frame));
        let used_outputs = if arguments.records_tape { self.used_outputs.clone() } else { Vec::new() };
        let key = PlanKey::new(program.clone(), signature, arguments.parameters, used_outputs);
        let (group, infos) = (self.get_idle_group(&key), self.outputs.clone());
        let try_launch = |arguments: &mut ForwardArguments| -> Result<Option<ForwardResult>> {
            let mut plans = lock_group(&group);
            let Some(plan) = plans.select(&key) else { return Ok(None) };
            let Some(outputs) = plan.launch_forward(launcher, inputs, arguments, &infos)? else { return Ok(None) };
            Ok(Some((outputs, arguments.records_tape.then(|| SavedPass::Planned(group.clone(), plan.describe_pass())))))
        };
        if !self.was_unplanned
            && let Some(result) = try_launch(arguments)?
        {
            return Ok(result);
        }

        let mut state = program.program.create_state(context, inputs)?;
        let is_supported = program.supports_plan(state.sites[0].as_ref().is_some_and(Sites::has_duplicates));
        let was_unplanned = std::mem::replace(&mut self.was_unplanned, !is_supported);
        if !is_supported {
            return self.run_exact(context, program, state, arguments);
        }
        if was_unplanned && let Some(result) = try_launch(arguments)? {
            return Ok(result);
        }
        match program.program.has_computed_rows() {
            true => program.execute_exact_forward(context, &mut state, arguments),
            false => program.program.build_all_sites(&context, &mut state),
        }?;
        let capacities = Capacities::from_state(context, &program.program, inputs, state);
        let previous = lock_group(&group).select(&key).map(|plan| plan.get_capacities().clone());
        let capacities = capacities.with_headroom(&program.program, HEADROOM, previous.as_ref());
        let stream = self.upload_stream.clone().expect("the trainer is on a GPU");
        let build_plan = |capacities| lock_group(&group).replace(&stream, key.clone(), capacities);
        match build_plan(capacities.clone()) {
            Err(Error::OutOfMemory { .. }) if self.plan_groups.len() > 1 => {
                self.release_memory();
                build_plan(capacities)
            }
            result => result,
        }?;
        try_launch(arguments)?.ok_or_else(|| {
            Error::argument("frame", "data that is not modified during the call", "row counts that changed")
        })
    }

    /// Returns a group that no tape reserves, preferably one that has a plan for `key`.
    fn get_idle_group(&mut self, key: &PlanKey) -> SharedPlanGroup {
        let mut idle_groups = self.plan_groups.iter().filter(|group| Arc::strong_count(group) == 1);
        let group = idle_groups.clone().find(|group| lock_group(group).select(key).is_some());
        group
            .or_else(|| idle_groups.next())
            .cloned()
            .unwrap_or_else(|| self.plan_groups.push_mut(Arc::default()).clone())
    }
}

impl fmt::Debug for Trainer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (parameter_count, dtype) = (self.network.get_parameters().len(), self.network.dtype());
        write!(f, "trainer of {parameter_count} parameters in {dtype} on {}", self.device())
    }
}
