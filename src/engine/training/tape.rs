//! `Tape`: what a forward pass saves.

use std::{
    fmt,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use super::TrainingProgram;
use crate::{
    base::DType,
    engine::{
        executor::ExecutionState,
        plan::{PlanGroup, PlannedPass},
    },
    tensor::Layout,
};

/// The activations that one forward pass has saved for [`Trainer::backward`](super::Trainer::backward).
///
/// It does not refer to the inputs of that pass, and has no copy of the weights. On a GPU it reserves one of the
/// trainer's arenas, so drop it before the next pass unless it is still needed.
pub struct Tape {
    pub(super) program: Arc<TrainingProgram>,
    pub(super) saved: SavedPass,
    /// The layout of each output's features.
    pub(super) output_layouts: Vec<Layout>,
    /// The dtype and the layout of each differentiable input.
    pub(super) input_types: Vec<(DType, Layout)>,
}

// A framework may run the backward pass on another thread.
const _: () = {
    const fn assert_send_sync<T: Send + Sync>() {}
    assert_send_sync::<Tape>();
};

impl fmt::Debug for Tape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = if matches!(self.saved, SavedPass::Exact(_)) { "without a plan" } else { "in a plan's arena" };
        write!(f, "tape of {} steps {kind}", self.program.program.steps.len())
    }
}

/// A group of plans. It is idle while only its trainer refers to it.
pub(super) type SharedPlanGroup = Arc<Mutex<PlanGroup>>;

pub(super) fn lock_group(group: &SharedPlanGroup) -> MutexGuard<'_, PlanGroup> {
    group.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(super) enum SavedPass {
    /// A pass without a plan. The state owns its values.
    Exact(ExecutionState<'static>),
    Planned(SharedPlanGroup, PlannedPass),
}
