//! Trainers and their tapes for Python. Operators run them on torch's tensors.

use std::sync::{Arc, Mutex};

use pyo3::prelude::*;
use sparsevox::{Error, Result, net};

use crate::{
    builder,
    engine::run_detached,
    handles::{Registered, Registry, lock},
    torch::TorchTensor,
};

pub struct SharedTrainer {
    pub trainer: Mutex<net::Trainer>,
    /// The indices of the parameters and of the outputs that have gradients.
    pub trainable_parameters: Vec<usize>,
    pub differentiable_outputs: Vec<usize>,
}

/// What a forward pass has recorded, the trainer that ran it, and its parameters.
pub type TapeSlot = Mutex<Option<(net::Tape, Arc<SharedTrainer>, Vec<TorchTensor>)>>;

static TRAINERS: Registry<SharedTrainer> = Registry::new();
static TAPES: Registry<TapeSlot> = Registry::new();

pub fn get_trainer(handle: i64) -> Result<Arc<SharedTrainer>> {
    TRAINERS.find(handle).ok_or_else(|| Error::argument("trainer", "the handle of a live trainer", handle))
}

pub fn get_tape(handle: i64) -> Result<Arc<TapeSlot>> {
    let actual = "one that was freed, as by a hook that copies saved tensors";
    TAPES.find(handle).ok_or_else(|| Error::argument("tape", "the activations of a forward pass", actual))
}

fn find_indices(flags: &[bool], expected: bool) -> Vec<usize> {
    (0..flags.len()).filter(|&index| flags[index] == expected).collect()
}

#[pyclass(frozen)]
struct Trainer(Registered<SharedTrainer>);

#[pymethods]
impl Trainer {
    /// Each list says which of the network's inputs, parameters or outputs have gradients. The features are input 0.
    #[new]
    fn new(
        py: Python,
        builder: &builder::Network,
        device: &str,
        inputs: Vec<bool>,
        parameters: Vec<bool>,
        outputs: Vec<bool>,
    ) -> PyResult<Self> {
        let input_nodes = builder.input_nodes.iter().zip(inputs);
        let options = net::TrainerOptions {
            frozen_parameters: find_indices(&parameters, false),
            differentiable_inputs: input_nodes
                .filter_map(|(&node, has_gradient)| has_gradient.then_some(node))
                .collect(),
        };
        let trainer = run_detached(py, || net::Trainer::new(device.parse()?, &builder.network, &options))?;
        Ok(Self(TRAINERS.insert(SharedTrainer {
            trainer: Mutex::new(trainer),
            trainable_parameters: find_indices(&parameters, true),
            differentiable_outputs: find_indices(&outputs, true),
        })))
    }

    #[getter]
    fn get_handle(&self) -> i64 {
        self.0.handle
    }

    fn is_weight(&self, py: Python, parameter_index: usize) -> bool {
        py.detach(|| lock(&self.0.value.trainer).is_weight(parameter_index))
    }

    fn memory(&self, py: Python) -> usize {
        py.detach(|| lock(&self.0.value.trainer).memory())
    }

    fn release_memory(&self, py: Python) {
        py.detach(|| lock(&self.0.value.trainer).release_memory());
    }
}

/// Owns the activations of the forward pass that receives its handle.
#[pyclass(frozen)]
struct Tape(Registered<TapeSlot>);

#[pymethods]
impl Tape {
    #[new]
    fn new() -> Self {
        Self(TAPES.insert(Mutex::new(None)))
    }

    #[getter]
    fn get_handle(&self) -> i64 {
        self.0.handle
    }
}

pub fn register(module: &Bound<PyModule>) -> PyResult<()> {
    module.add_class::<Trainer>()?;
    module.add_class::<Tape>()
}
