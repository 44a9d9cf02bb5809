//! The options of a trainer and the arguments of a forward pass, with their validation.

use crate::{
    base::{DType, Device, Result, require},
    graph::{Network, Node, Source},
    tensor::{Tensor, TensorView, TensorViewMut, check::arg},
};

/// Selects the gradients that a [`Trainer`](super::Trainer) computes. The default is those of all parameters and of no
/// input.
#[derive(Clone, Debug, Default)]
pub struct TrainerOptions {
    /// The indices among [`Network::get_parameters`] of those that need no gradient.
    pub frozen_parameters: Vec<usize>,
    /// The inputs that need a gradient: [`Network::input`], or nodes of floats from [`Network::add_input`].
    pub differentiable_inputs: Vec<Node>,
}

impl TrainerOptions {
    pub(super) fn check(&self, network: &Network) -> Result<()> {
        let parameter_count = network.get_parameters().len();
        for &index in &self.frozen_parameters {
            require!(index < parameter_count, "frozen_parameters", "indices below {parameter_count}", "{index}");
        }
        for &Node(node) in &self.differentiable_inputs {
            let is_float_input =
                network.enumerate_inputs().any(|(other, info)| other == node && DType::FLOATS.contains(&info.dtype));
            require!(node == 0 || is_float_input, "differentiable_inputs", "input nodes of floats", "node {node}");
        }
        Ok(())
    }
}

/// The behavior of [batch norms](Network::batch_norm) and of [dropout](Network::dropout).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// Batch norms use the statistics of the batch and update their running statistics, and dropout applies.
    Train,
    /// Batch norms use their running statistics, and dropout is the identity.
    Eval,
}

/// The arguments of [`Trainer::forward`](super::Trainer::forward) other than the inputs.
#[derive(Debug)]
pub struct ForwardArguments<'a, 'b> {
    /// A tensor on the trainer's device for each of [`Network::get_parameters`], with its shape and dtype.
    pub parameters: &'a [TensorView<'a>],
    /// A contiguous tensor on the trainer's device for each of [`Network::get_statistics`], with its shape and dtype.
    pub statistics: &'a mut [TensorViewMut<'b>],
    /// The mode of this pass.
    pub mode: Mode,
    /// Whether to return a [`Tape`](super::Tape) for a backward pass. Otherwise no activation is saved.
    pub records_tape: bool,
    /// Selects the masks of dropout. Pass another value for each step.
    pub seed: u64,
}

fn check_declared_tensors<'a>(
    argument_name: &str,
    declared: impl ExactSizeIterator<Item = (&'a str, &'a Tensor)>,
    views: impl ExactSizeIterator<Item = TensorView<'a>>,
    device: Device,
) -> Result<()> {
    let (expected, actual) = (declared.len(), views.len());
    require!(actual == expected, "{argument_name}", "the {expected} tensors that the network declares", "{actual}");
    declared.zip(views).try_for_each(|((name, expected), view)| {
        arg(name, view).on(device)?.dtype(expected.dtype())?.shape(expected.shape()).map(drop)
    })
}

pub(super) fn check_parameters(parameters: &[TensorView], network: &Network, device: Device) -> Result<()> {
    check_declared_tensors("parameters", network.get_parameters(), parameters.iter().copied(), device)
}

impl ForwardArguments<'_, '_> {
    pub(super) fn check(&self, network: &Network, device: Device) -> Result<()> {
        let statistics = self.statistics.iter().map(TensorViewMut::view);
        check_parameters(self.parameters, network, device)?;
        check_declared_tensors("statistics", network.get_statistics(), statistics.clone(), device)?;
        let mut named = network.graph.statistics.iter().zip(statistics);
        named.try_for_each(|(name, view)| arg(name, view).contiguous().map(drop))
    }

    /// Returns the tensor of `source`, or `None` for the seed.
    pub(in crate::engine) fn get_tensor(&self, source: Source) -> Option<TensorView<'_>> {
        match source {
            Source::Parameter(index) => Some(self.parameters[index]),
            Source::Statistic(index) => Some(self.statistics[index].view()),
            Source::Seed => None,
        }
    }
}
