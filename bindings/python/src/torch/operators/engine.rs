//! The private operators through which `sparsevox.Engine` takes torch's tensors, streams and memory.

use sparsevox::{
    Allocation, Context, CpuContext, DType, Error, Rayon, Result, Tensor, TensorView,
    net::{Frame, Inputs, Output, run_in_thread_pool},
};

use crate::engine::{get_engine, is_forked, make_frame, parse_shape};
use crate::torch::{
    abi::{boxing::operators, tensor::TorchTensor},
    context::TorchContext,
    parts::TensorList,
};

/// The tensors and the shape of an operator's call, from which [`Inputs`] borrow.
pub struct InputArguments<'a> {
    frame: Frame<'a>,
    tensors: Vec<TensorView<'a>>,
    shape: Option<Vec<usize>>,
}

impl<'a> InputArguments<'a> {
    pub fn new(
        rows: &'a TorchTensor,
        indices: &'a Option<TorchTensor>,
        batch: i64,
        tensors: &'a TensorList,
        shape: &[i64],
    ) -> Result<Self> {
        let frame = make_frame(rows.view()?, indices.as_ref().map(TorchTensor::view).transpose()?, batch)?;
        Ok(Self {
            frame,
            tensors: tensors.iter().map(TorchTensor::view).collect::<Result<_>>()?,
            shape: parse_shape(shape)?,
        })
    }

    pub fn list_views(&self) -> impl Iterator<Item = TensorView<'a>> {
        let (Frame::Points(rows) | Frame::Voxels { features: rows, .. }) = self.frame;
        let coords = if let Frame::Voxels { coords, .. } = self.frame { Some(coords.erase()) } else { None };
        [rows].into_iter().chain(coords).chain(self.tensors.iter().copied())
    }

    pub fn get_inputs(&self) -> Inputs<'_> {
        Inputs { frame: self.frame, tensors: &self.tensors, shape: self.shape.as_deref() }
    }
}

/// Each output's features, followed by its coordinates if it has any, and then `status`.
pub fn export_outputs(torch: &TorchContext, outputs: Vec<Output>, status: Option<Tensor>) -> Result<TensorList> {
    let tensors = outputs.into_iter().flat_map(|output| [output.features].into_iter().chain(output.coords));
    tensors.chain(status).map(|tensor| torch.export(tensor)).collect()
}

/// torch's allocator with the current rayon pool. After a fork, an OpenMP region would wait for the parent's threads.
struct ForkedContext<'a>(&'a dyn CpuContext);

impl CpuContext for ForkedContext<'_> {
    fn threads(&self) -> usize {
        Rayon.threads()
    }

    fn run(&self, count: usize, worker: &(dyn Fn() + Sync)) {
        Rayon.run(count, worker);
    }

    fn allocate(&self, dtype: DType, shape: &[usize]) -> Result<Allocation> {
        self.0.allocate(dtype, shape)
    }
}

operators! {
    fn _run_engine(
        rows: TorchTensor,
        indices: Option<TorchTensor>,
        batch: i64,
        engine: i64,
        unconverted_outputs: Vec<i64>,
        tensors: TensorList,
        shape: Vec<i64>,
    ) -> TensorList {
        let arguments = InputArguments::new(&rows, &indices, batch, &tensors, &shape)?;
        let (torch, inputs) = (TorchContext::for_network(&rows)?, arguments.get_inputs());
        let engine = get_engine(engine)?;
        let selection: Vec<_> = unconverted_outputs.iter().map(|&index| index as usize).collect();
        let selection = (!selection.is_empty()).then_some(&selection[..]);
        let outputs = match (torch.context(), selection) {
            (Context::Cpu(threads), _) if is_forked() => run_in_thread_pool(Some(threads.threads()), || {
                engine.read().run_on_cpu(&ForkedContext(threads), inputs, selection)
            }),
            (Context::Cpu(threads), _) => engine.read().run_on_cpu(threads, inputs, selection),
            (context, Some(selection)) => engine.write().run_unconverted(context, inputs, selection),
            (context, None) => engine.write().run(context, inputs),
        }?;
        export_outputs(&torch, outputs, None)
    }

    fn _reserve_engine(
        rows: TorchTensor,
        indices: Option<TorchTensor>,
        batch: i64,
        engine: i64,
        factor: f64,
        tensors: TensorList,
        shape: Vec<i64>,
    ) -> TensorList {
        let arguments = InputArguments::new(&rows, &indices, batch, &tensors, &shape)?;
        let (torch, inputs) = (TorchContext::for_network(&rows)?, arguments.get_inputs());
        get_engine(engine)?.write().reserve(torch.context(), inputs, factor).map(|()| TensorList::new())
    }

    fn _enqueue_engine(
        rows: TorchTensor,
        indices: Option<TorchTensor>,
        batch: i64,
        engine: i64,
        count: Option<TorchTensor>,
        tensors: TensorList,
        shape: Vec<i64>,
    ) -> TensorList {
        let arguments = InputArguments::new(&rows, &indices, batch, &tensors, &shape)?;
        let (torch, inputs) = (TorchContext::for_network(&rows)?, arguments.get_inputs());
        let context @ Context::Gpu(gpu) = torch.context() else {
            return Err(Error::argument("features", "a tensor on a GPU", "a tensor on the CPU"));
        };
        let count = count.as_ref().map(|count| count.view()?.typed()).transpose()?;
        let shared = get_engine(engine)?;
        let mut engine = shared.write();
        engine.select_plan(context, &inputs.frame);
        let mut outputs = engine.buffers(context)?;
        let mut status = Tensor::zeros(&context, DType::I32, &[1 + outputs.len()])?;
        let mut targets = outputs.iter_mut().map(Output::target).collect::<Result<Vec<_>>>()?;
        let was_captured = engine.is_captured();
        // SAFETY: a captured engine is never dropped, see below. The outputs belong to the graph's memory pool, and
        // torch's rules for graphs cover the inputs and the order of replays.
        let result = unsafe { engine.enqueue_capturable(gpu, inputs, count, &mut targets, status.view_mut()?) };
        if engine.is_captured() && !was_captured {
            // torch does not report when a graph is destroyed, so the engine must outlive every graph.
            std::mem::forget(shared.clone());
        }
        result.and_then(|()| export_outputs(&torch, outputs, Some(status)))
    }
}
