//! Sums the gradients of the parameters, and moves them to the caller's buffers in batches.

use super::add_matrices;
use crate::{
    base::Result,
    engine::training::{ExternalTensors, TrainingProgram, TrainingScheduler},
    launch::Context,
    tensor::Tensor,
};

/// A larger batch needs fewer launches, and more memory.
const GRADIENT_BATCH_BYTES: usize = 1 << 20;

pub(super) struct ParameterGradients<'a> {
    program: &'a TrainingProgram,
    scheduler: &'a dyn TrainingScheduler,
    external: &'a ExternalTensors<'a>,
    /// For each parameter that has not been stored, its gradient from each use. The branch may still be writing them.
    terms: Vec<Vec<Tensor>>,
    is_stored: Vec<bool>,
}

impl<'a> ParameterGradients<'a> {
    pub fn new(
        program: &'a TrainingProgram,
        scheduler: &'a dyn TrainingScheduler,
        external: &'a ExternalTensors<'a>,
    ) -> Self {
        let parameter_count = program.is_weight.len();
        let (terms, is_stored) = (vec![Vec::new(); parameter_count], vec![false; parameter_count]);
        Self { program, scheduler, external, terms, is_stored }
    }

    /// Adds one row of any float dtype to the gradient of the parameter `index`.
    pub fn add_term(&mut self, index: usize, term: Tensor) {
        assert!(!self.is_stored[index], "a gradient is stored after its last term");
        self.terms[index].push(term);
    }

    /// Stores the complete gradients if they fill a batch. `branch` has just computed those of the weight and the bias
    /// of the convolution `step_index`, whose input gradient is still missing.
    pub fn store_batch(&mut self, branch: Context, step_index: usize) -> Result<()> {
        let program = self.program;
        let input_parameter = program.parameter_indices[program.program.steps[step_index].inputs[0]];
        let is_complete =
            |&index: &usize| program.first_parameter_uses[index] >= Some(step_index) && input_parameter != Some(index);
        let indices: Vec<_> = self.list_pending().filter(is_complete).collect();
        let terms = indices.iter().flat_map(|&index| &self.terms[index]);
        let byte_count: usize = terms.map(|term| term.layout().len() * term.dtype().size()).sum();
        if byte_count < GRADIENT_BATCH_BYTES { Ok(()) } else { self.store(branch, &indices) }
    }

    /// Stores all other gradients, once `context` has joined the branch. Returns whether each parameter has one.
    pub fn store_remaining(mut self, context: Context) -> Result<Vec<bool>> {
        self.store(context, &Vec::from_iter(self.list_pending())).map(|()| self.is_stored)
    }

    fn list_pending(&self) -> impl Iterator<Item = usize> {
        (0..self.terms.len()).filter(|&index| !self.terms[index].is_empty())
    }

    fn store(&mut self, context: Context, indices: &[usize]) -> Result<()> {
        let (scheduler, mut sums) = (self.scheduler, Vec::with_capacity(indices.len()));
        for &index in indices {
            let mut terms = std::mem::take(&mut self.terms[index]);
            terms.sort_by_key(|term| std::cmp::Reverse(term.dtype().size()));
            let add_term = |sum: Tensor, term: &Tensor| {
                add_matrices(context, scheduler.share_with_branch(&sum), scheduler.share_with_branch(term))
            };
            sums.push((index, terms[1..].iter().try_fold(terms[0].clone(), add_term)?));
            self.is_stored[index] = true;
        }
        let views: Vec<_> = sums.iter().map(|(index, sum)| (*index, scheduler.share_with_branch(sum))).collect();
        self.external.store_gradients(context, &views)
    }
}
