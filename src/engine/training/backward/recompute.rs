//! Computing the values that the forward pass has not kept.

use super::BackwardPass;
use crate::{
    base::Result,
    copy::CowTensor,
    engine::executor::get_live,
    graph::{Op, Step, TrainingOp},
    launch::Context,
    ops,
    tensor::{Tensor, TensorView},
};

impl BackwardPass<'_, '_> {
    /// Computes the value of `node` again, unless the state has it. It is then kept until its last use.
    pub(super) fn restore_value(&mut self, node: usize) -> Result<()> {
        if self.state.values[node].is_some() {
            return Ok(());
        }
        let program = self.program;
        let step = program.program.steps.iter().find(|step| step.output == node).expect("an input is always kept");
        // An operand that is present may have been restored for the caller, which still needs it.
        let absent_operands: Vec<_> = step.operands().filter(|&operand| self.state.values[operand].is_none()).collect();
        absent_operands.iter().try_for_each(|&operand| self.restore_value(operand))?;
        if matches!(step.op, Op::Training(TrainingOp::BatchNorm(_))) {
            let result = self.recompute_batch_norm(self.context, step, |node| self.state.get_value(node))?;
            self.state.values[node] = Some(CowTensor::Copied(result));
        } else {
            program.execute_training_step(self.scheduler, step, self.state)?;
        }
        for operand in absent_operands {
            self.state.values[operand].take_if(|_| program.first_node_uses[operand].is_none());
        }
        Ok(())
    }

    /// Restores the operands of [`Self::get_branch_value`] for `node`.
    pub(super) fn restore_branch_operands(&mut self, node: usize) -> Result<()> {
        let program = self.program;
        program.recomputing_steps[node]
            .map_or(Ok(()), |index| self.restore_value(program.program.steps[index].inputs[0]))
    }

    /// Returns the value of `node` for the `branch`, which computes it again if no other gradient reads it.
    pub(super) fn get_branch_value(&self, branch: Context, node: usize) -> Result<CowTensor<'_>> {
        let get_value = |node| match get_live(&self.state.values, node) {
            CowTensor::Borrowed(view) => *view,
            CowTensor::Copied(tensor) => self.scheduler.share_with_branch(tensor),
        };
        match self.program.recomputing_steps[node] {
            Some(index) => {
                self.recompute_batch_norm(branch, &self.program.program.steps[index], get_value).map(CowTensor::Copied)
            }
            None => Ok(CowTensor::Borrowed(get_value(node))),
        }
    }

    fn recompute_batch_norm<'v>(
        &'v self,
        context: Context,
        step: &Step,
        get_value: impl Fn(usize) -> TensorView<'v>,
    ) -> Result<Tensor> {
        let Op::Training(TrainingOp::BatchNorm(op)) = step.op else { unreachable!("the step is a batch norm") };
        let normalization =
            self.program.make_normalization(self.scheduler, (step, op), step.residual.map(&get_value), &get_value);
        ops::recompute_batch_norm(context, get_value(step.inputs[0]), get_value(op.statistics), &normalization)
    }
}
