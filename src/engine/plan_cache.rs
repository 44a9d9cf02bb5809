//! The plans of an engine: one for each recent input signature, and those that callers' CUDA graphs may launch.

use super::plan::{Capacities, InputSignature, Plan};
use crate::{
    base::{Error, Result},
    graph::Program,
    runtime::Stream,
};

/// The number of input signatures whose plans are kept.
const MAX_PLANS: usize = 8;

#[derive(Default)]
pub(super) struct PlanCache {
    /// From the least to the most recently selected.
    plans: Vec<Plan>,
    /// Replaced plans that a caller's CUDA graph may still launch.
    retired_plans: Vec<Plan>,
}

impl PlanCache {
    pub fn iter(&self) -> impl Iterator<Item = &Plan> {
        self.plans.iter().chain(&self.retired_plans)
    }

    /// The most recently selected plan.
    pub fn get_current(&self) -> Option<&Plan> {
        self.plans.last()
    }

    /// Makes the plan of `signature` the current one, and returns it.
    pub fn select(&mut self, signature: InputSignature) -> Option<&mut Plan> {
        let index = self.plans.iter().position(|plan| plan.capacities.signature == signature)?;
        self.plans[index..].rotate_left(1);
        self.plans.last_mut()
    }

    /// Returns the plan that a capture of the current one uses. Repeated captures share one plan, which bounds the
    /// memory that is retained for graphs.
    pub fn get_for_capture(&mut self) -> Option<&mut Plan> {
        let plan = self.plans.last_mut()?;
        Some(self.retired_plans.iter_mut().find(|retired| retired.capacities == plan.capacities).unwrap_or(plan))
    }

    fn retire_plans(&mut self, mut is_retired: impl FnMut(&Plan) -> bool) {
        self.retired_plans.extend(self.plans.extract_if(.., |plan| is_retired(plan)).filter(|plan| plan.is_captured));
    }

    /// Builds a plan as the current one, in place of that of its signature. If memory is short, it frees the others.
    pub fn replace(&mut self, stream: &Stream, program: &Program, capacities: Capacities) -> Result<()> {
        self.retire_plans(|plan| plan.capacities.signature == capacities.signature);
        if self.plans.len() == MAX_PLANS {
            let oldest = self.plans[0].capacities.signature;
            self.retire_plans(|plan| plan.capacities.signature == oldest);
        }
        let plan = match Plan::new(stream, program, capacities.clone()) {
            Err(Error::OutOfMemory { .. }) if !self.plans.is_empty() => {
                self.retire_plans(|_| true);
                Plan::new(stream, program, capacities)
            }
            result => result,
        }?;
        self.plans.push(plan);
        Ok(())
    }

    /// Replaces the current plan by an equal one if it has been captured. A caller's graph may be launched at any time
    /// on any stream, so no other frame can share that plan's memory.
    pub fn replace_if_captured(&mut self, stream: &Stream, program: &Program) -> Result<()> {
        let Some(plan) = self.plans.last_mut().filter(|plan| plan.is_captured) else { return Ok(()) };
        let replacement = Plan::new(stream, program, plan.capacities.clone())?;
        self.retired_plans.push(std::mem::replace(plan, replacement));
        Ok(())
    }
}
