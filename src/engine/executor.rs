//! The executor, which runs a program's steps in order on either device, and builds their sites and maps.

use std::collections::BTreeSet;

use super::{
    inputs::{InputValues, convert_value},
    rows::{self, IndexBounds},
};
use crate::{
    base::Result,
    copy::CowTensor,
    graph::{Op, Program, SiteSetSource, Step},
    launch::{Context, RowCount},
    map::{Geometry, Grid, KernelMap, Sites},
    ops,
    tensor::{AccessTracker, Tensor, TensorView},
};

/// Provides the contexts of an execution, and whatever depends on how it counts rows.
pub(super) trait Scheduler {
    fn context(&self) -> Context<'_>;

    /// Returns the context that builds the sites of `level`, and how it returns their number.
    fn get_site_context(&self, _level: usize) -> (Context<'_>, RowCount) {
        (self.context(), RowCount::Host)
    }

    /// Orders subsequent site construction, and the frame's status, after the enqueued feature kernels.
    fn wait_for_features(&self) -> Result<()> {
        Ok(())
    }

    /// Orders subsequent feature kernels after the enqueued site construction, for a step that uses sites without a
    /// map.
    fn wait_for_sites(&self) -> Result<()> {
        Ok(())
    }

    /// Builds the kernel map of `Program::map_keys[map_index]`.
    fn build_map(&self, map_index: usize, input: &Sites, output: &Sites, geometry: &Geometry) -> Result<KernelMap>;

    /// As [`rows::resolve_indices`], for `indices` that have the rows of `level`. Padding rows become -1.
    fn resolve_indices(&self, indices: TensorView, _level: usize, bounds: IndexBounds) -> Result<Tensor> {
        rows::resolve_indices(self.context(), indices, bounds)
    }

    /// As [`rows::stack_rows`], for `parts` that have the rows of the parents of `level`.
    fn stack_rows(&self, parts: &[TensorView], _level: usize) -> Result<Tensor> {
        rows::stack_rows(self.context(), parts)
    }
}

/// Sequential execution with exact row counts.
impl Scheduler for Context<'_> {
    fn context(&self) -> Context<'_> {
        *self
    }

    fn build_map(&self, _: usize, input: &Sites, output: &Sites, geometry: &Geometry) -> Result<KernelMap> {
        KernelMap::new(*self, input, output, geometry)
    }
}

/// Returns a view without access tracking. `tensor` is an immutable weight whose upload has completed.
pub(super) fn view_constant(tensor: &Tensor) -> TensorView<'_> {
    TensorView::from_tracked(tensor.raw, AccessTracker::Untracked)
}

const ORDER_INVARIANT: &str = "steps are in topological order";

/// The live values of an execution, indexed by node, by level and by map index.
pub(super) struct ExecutionState<'a> {
    pub values: Vec<Option<CowTensor<'a>>>,
    pub sites: Vec<Option<Sites>>,
    /// The rows of each level, including padding. It is 0 until the level has been built.
    pub row_counts: Vec<usize>,
    /// The source row indices of each pruned level. Like `sites`, they live until the state is dropped.
    pub selected_indices: Vec<Option<Tensor>>,
    pub maps: Vec<Option<KernelMap>>,
}

pub(super) fn get_live<T>(slots: &[Option<T>], index: usize) -> &T {
    slots[index].as_ref().expect(ORDER_INVARIANT)
}

impl<'a> ExecutionState<'a> {
    /// `sites` are those of `inputs`.
    pub fn new(program: &Program, inputs: InputValues<'a>, sites: Sites) -> Self {
        let site_sets = program.site_sets();
        let mut state = Self {
            values: program.node_types.iter().map(|_| None).collect(),
            sites: vec![None; site_sets.len()],
            row_counts: site_sets.iter().map(|set| set.get_static_row_count(sites.batch()).unwrap_or(0)).collect(),
            selected_indices: vec![None; site_sets.len()],
            maps: vec![None; program.map_keys.len()],
        };
        for (node, value) in inputs.nodes.into_iter().chain([(0, inputs.features)]) {
            state.row_counts[program.node_types[node].level] = value.view().shape()[0];
            state.values[node] = Some(value);
        }
        state.set_sites(0, sites);
        state
    }

    pub fn get_value(&self, node: usize) -> TensorView<'_> {
        get_live(&self.values, node).view()
    }

    /// Returns the value of `node`, without copying its elements.
    pub fn share_value(&self, node: usize) -> CowTensor<'a> {
        match get_live(&self.values, node) {
            CowTensor::Borrowed(view) => CowTensor::Borrowed(*view),
            CowTensor::Copied(tensor) => CowTensor::Copied(tensor.clone()),
        }
    }

    pub fn get_batch_size(&self) -> usize {
        get_live(&self.sites, 0).batch()
    }

    fn set_sites(&mut self, level: usize, sites: Sites) {
        (self.row_counts[level], self.sites[level]) = (sites.len(), Some(sites));
    }
}

impl Program {
    /// Builds the sites of every level that a step uses, without computing features. The program must have no
    /// [computed rows](Program::has_computed_rows).
    pub(super) fn build_all_sites(&self, scheduler: &dyn Scheduler, state: &mut ExecutionState) -> Result<()> {
        let mut levels = self.steps.iter().map(|step| self.node_types[step.output].level);
        levels.try_for_each(|level| self.build_level_sites(scheduler, state, level).map(drop))
    }

    /// Builds the convolved and merged sites that `level` has or derives from. Returns whether any were missing.
    fn build_level_sites(&self, scheduler: &dyn Scheduler, state: &mut ExecutionState, level: usize) -> Result<bool> {
        let (mut missing, mut pending) = (BTreeSet::new(), vec![level]);
        while let Some(level) = pending.pop() {
            let source = &self.site_sets()[level].source;
            let is_derived = matches!(source, SiteSetSource::Convolved(..) | SiteSetSource::Union(_));
            if is_derived && state.sites[level].is_none() && missing.insert(level) {
                pending.extend(source.parent_levels());
            }
        }
        for &level in &missing {
            let ((context, row_count), source) = (scheduler.get_site_context(level), &self.site_sets()[level].source);
            let parents: Vec<_> = source.parent_levels().iter().map(|&level| get_live(&state.sites, level)).collect();
            let sites = match source {
                SiteSetSource::Convolved(_, geometry) => parents[0].build_convolved(context, geometry, row_count),
                _ => Sites::build_union(context, &parents, row_count),
            }?;
            state.set_sites(level, sites);
        }
        Ok(!missing.is_empty())
    }

    /// Runs all steps. Afterwards `state` has the values of the outputs, and every level that was built. Other values
    /// and maps are dropped after their last use.
    pub(super) fn execute<'a>(&'a self, scheduler: &dyn Scheduler, state: &mut ExecutionState<'a>) -> Result<()> {
        self.execute_and_retain(scheduler, state, &[], &[], |step, state| self.execute_step(scheduler, step, state))
    }

    /// As [`Program::execute`]. It calls `observe` after each step, while the step's operands are in the state.
    pub(super) fn execute_observed<'a>(
        &'a self,
        scheduler: &dyn Scheduler,
        state: &mut ExecutionState<'a>,
        observe: &mut dyn FnMut(&Step, &ExecutionState) -> Result<()>,
    ) -> Result<()> {
        self.execute_and_retain(scheduler, state, &[], &[], |step, state| {
            self.execute_step(scheduler, step, state).and_then(|()| observe(step, state))
        })
    }

    /// As [`Program::execute`], with `execute_step` for each step. It also keeps `retained_nodes` and `retained_maps`.
    pub(super) fn execute_and_retain<'a>(
        &'a self,
        scheduler: &dyn Scheduler,
        state: &mut ExecutionState<'a>,
        retained_nodes: &[usize],
        retained_maps: &[usize],
        mut execute_step: impl FnMut(&'a Step, &mut ExecutionState<'a>) -> Result<()>,
    ) -> Result<()> {
        let features = state.values[0].take().expect("a new state has the input");
        state.values[0] = Some(convert_value(scheduler.context(), features, self.node_types[0].dtype)?);
        let mut last_node_use = vec![0; self.node_types.len()];
        let mut last_map_use = vec![0; self.map_keys.len()];
        for (index, step) in self.steps.iter().enumerate() {
            step.operands().for_each(|node| last_node_use[node] = index);
            step.map_index().into_iter().for_each(|map_index| last_map_use[map_index] = index);
        }
        self.network.graph.outputs.iter().for_each(|output| last_node_use[output.node.0] = usize::MAX);
        retained_nodes.iter().for_each(|&node| last_node_use[node] = usize::MAX);
        retained_maps.iter().for_each(|&map_index| last_map_use[map_index] = usize::MAX);

        for (index, step) in self.steps.iter().enumerate() {
            self.build_step_maps(scheduler, step, state)?;
            execute_step(step, state)?;
            step.operands().filter(|&node| last_node_use[node] == index).for_each(|node| state.values[node] = None);
            if let Some(map_index) = step.map_index().filter(|&map_index| last_map_use[map_index] == index) {
                state.maps[map_index] = None;
            }
        }
        Ok(())
    }

    /// Builds the sites of the level that a `Prune` or an `AssignCoordinates` step produces.
    fn build_computed_sites(&self, scheduler: &dyn Scheduler, step: &Step, state: &mut ExecutionState) -> Result<()> {
        let [input_level, level] = [step.inputs[0], step.output].map(|node| self.node_types[node].level);
        let (selector, (context, row_count)) = (state.get_value(step.inputs[1]), scheduler.get_site_context(level));
        let sites = if matches!(step.op, Op::Prune) {
            scheduler.wait_for_features()?;
            let (indices, sites) = ops::prune_sites(context, get_live(&state.sites, input_level), selector, row_count)?;
            state.selected_indices[level] = Some(indices);
            sites
        } else {
            let grid = Grid::new(state.get_batch_size(), &self.site_sets()[level].shape)?;
            scheduler.wait_for_sites()?;
            let coords = scheduler.resolve_indices(selector, input_level, IndexBounds::Grid(grid))?;
            scheduler.wait_for_features()?;
            Sites::index_coords(context, CowTensor::Borrowed(coords.erased()), grid, row_count, true)?
        };
        state.set_sites(level, sites);
        scheduler.wait_for_sites()
    }

    /// Builds the sites and the kernel map of `step`, unless `state` already has them.
    pub(super) fn build_step_maps(
        &self,
        scheduler: &dyn Scheduler,
        step: &Step,
        state: &mut ExecutionState,
    ) -> Result<()> {
        let level = self.node_types[step.output].level;
        if matches!(step.op, Op::Prune | Op::AssignCoordinates) && state.sites[level].is_none() {
            return self.build_computed_sites(scheduler, step, state);
        }
        let has_new_sites = self.build_level_sites(scheduler, state, level)?;
        match step.map_index() {
            Some(index) if state.maps[index].is_none() => {
                let key = &self.map_keys[index];
                let [input, output] = [key.input_level, key.output_level].map(|level| get_live(&state.sites, level));
                state.maps[index] = Some(scheduler.build_map(index, input, output, &key.geometry)?);
                Ok(())
            }
            // These read row counts, whose accesses are not tracked.
            _ if has_new_sites || matches!(step.op, Op::GatherRows | Op::ScatterRows(_) | Op::StackRows) => {
                scheduler.wait_for_sites()
            }
            _ => Ok(()),
        }
    }
}
