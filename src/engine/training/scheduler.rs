//! What the passes of training need from an execution, beyond a [`Scheduler`].

use crate::{
    base::Result,
    engine::{executor::Scheduler, plan::Capacities},
    launch::Context,
    tensor::{Tensor, TensorView},
};

/// The default methods run sequentially, with exact row counts.
pub(in crate::engine) trait TrainingScheduler {
    fn as_scheduler(&self) -> &dyn Scheduler;

    /// Returns the capacities of the plan, if there is one.
    fn get_capacities(&self) -> Option<&Capacities> {
        None
    }

    /// Returns the number of valid rows of `level` as one int32 on the device, or `None` if it has no padding rows.
    fn get_row_count(&self, _level: usize) -> Option<TensorView<'_>> {
        None
    }

    /// Returns the context that builds the next backward map.
    fn get_map_context(&self) -> Context<'_> {
        self.as_scheduler().context()
    }

    /// Orders subsequent steps after the work of [`Self::get_map_context`].
    fn wait_for_map(&self) -> Result<()> {
        Ok(())
    }

    /// Lets the next backward map wait for the enqueued steps, so that it can reuse the memory that they have freed.
    fn postpone_next_map(&self) -> Result<()> {
        Ok(())
    }

    /// Returns the context that copies the next weights, whose memory no step writes.
    fn get_weight_context(&self) -> Context<'_> {
        self.as_scheduler().context()
    }

    /// Orders subsequent steps after the work of [`Self::get_weight_context`].
    fn wait_for_weights(&self) -> Result<()> {
        Ok(())
    }

    /// Starts work that follows the enqueued steps, and whose results are not read before [`Self::join_branch`].
    fn fork_branch(&self) -> Result<Context<'_>> {
        Ok(self.as_scheduler().context())
    }

    /// Returns the view through which the branch reads `tensor`.
    fn share_with_branch<'a>(&self, tensor: &'a Tensor) -> TensorView<'a> {
        tensor.erased()
    }

    fn join_branch(&self) -> Result<()> {
        Ok(())
    }
}

impl TrainingScheduler for Context<'_> {
    fn as_scheduler(&self) -> &dyn Scheduler {
        self
    }
}
