//! The input signature and the row capacities of a plan.

use crate::{
    base::{DType, Result},
    engine::{Frame, Inputs, executor::ExecutionState},
    graph::{Program, SiteSetSource},
    launch::Context,
    map::{MAX_ROWS, Sites},
};

/// The properties that all frames of a plan share.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(in crate::engine) struct InputSignature {
    pub is_points: bool,
    pub dtype: DType,
    pub batch_size: usize,
    pub allows_tf32: bool,
}

impl InputSignature {
    pub fn new(context: Context, frame: &Frame) -> Self {
        let allows_tf32 = matches!(context, Context::Gpu(gpu) if gpu.allows_tf32());
        Self { is_points: frame.is_points(), dtype: frame.rows().dtype(), batch_size: frame.batch_size(), allows_tf32 }
    }
}

/// The capacities of a plan, or the row counts of one frame. A frame's row counts must be less than the capacities.
#[derive(Clone, Debug, PartialEq)]
pub(in crate::engine) struct Capacities {
    pub signature: InputSignature,
    /// The number of input voxels or points.
    pub input_rows: usize,
    /// The row count of each level.
    pub levels: Vec<usize>,
    /// Whether the input has duplicate coordinates.
    pub has_duplicates: bool,
    /// The spatial shape of the input's grid.
    pub shape: Vec<usize>,
    /// Whether `shape` is an upper bound, and each frame writes its own shapes to the device.
    pub has_variable_shape: bool,
}

impl Capacities {
    /// Validates the coordinates of `inputs` and counts their rows, with one readback for each level. A program with
    /// computed rows is executed in full.
    pub fn measure_frame(context: Context, program: &Program, inputs: Inputs) -> Result<Self> {
        let mut state = program.create_state(context, inputs)?;
        match program.has_computed_rows() {
            true => program.execute(&context, &mut state),
            false => program.build_all_sites(&context, &mut state),
        }?;
        Ok(Self::from_state(context, program, inputs, state))
    }

    /// The row counts of `inputs`, whose levels have all been built in `state`.
    pub fn from_state(context: Context, program: &Program, inputs: Inputs, state: ExecutionState) -> Self {
        let shape = inputs.get_shape(&program.network);
        Self {
            signature: InputSignature::new(context, &inputs.frame),
            input_rows: inputs.frame.rows().shape()[0],
            has_duplicates: state.sites[0].as_ref().is_some_and(Sites::has_duplicates),
            levels: state.row_counts,
            shape: shape.into(),
            has_variable_shape: shape != program.network.shape(),
        }
    }

    /// Returns capacities for up to `factor` times these row counts, and no less than `previous`, which has the same
    /// signature.
    pub fn with_headroom(mut self, program: &Program, factor: f64, previous: Option<&Self>) -> Self {
        for count in self.levels.iter_mut().chain([&mut self.input_rows]) {
            *count = (((*count as f64 * factor) as usize).min(MAX_ROWS) + 256).min(MAX_ROWS);
        }
        let mut shape = self.shape.clone();
        if let Some(previous) = previous {
            for (counts, previous) in [(&mut self.levels, &previous.levels), (&mut shape, &previous.shape)] {
                counts.iter_mut().zip(previous).for_each(|(count, &previous)| *count = previous.max(*count));
            }
            self.input_rows = self.input_rows.max(previous.input_rows);
            self.has_duplicates |= previous.has_duplicates;
            self.has_variable_shape |= previous.has_variable_shape;
        }
        if self.has_variable_shape {
            let rounded = shape.iter().map(|size| size.next_power_of_two()).collect();
            let is_valid = |shape: &Vec<usize>| program.infer_level_shapes(self.signature.batch_size, shape).is_ok();
            self.shape = [rounded, shape].into_iter().find(is_valid).unwrap_or(self.shape);
        }
        self
    }

    /// Whether all sizes of `inputs` that the host knows are within the capacities.
    pub fn admits_all_rows(&self, program: &Program, inputs: &Inputs) -> bool {
        inputs.frame.rows().shape()[0] < self.input_rows && self.admits(program, inputs)
    }

    /// Whether the sizes of `inputs` that the host knows, other than the frame's row count, are within the capacities.
    pub fn admits(&self, program: &Program, inputs: &Inputs) -> bool {
        let (network, shape) = (&program.network, inputs.get_shape(&program.network));
        let is_within_grid =
            self.has_variable_shape && shape.iter().zip(&self.shape).all(|(size, bound)| size <= bound);
        let has_point_capacity =
            |level: usize| inputs.frame.is_points() || inputs.count_points(network) < self.levels[level];
        (is_within_grid || shape == self.shape) && program.find_point_level().is_none_or(has_point_capacity)
    }
}

impl Program {
    /// The levels whose row counts a plan reports to the host: that of each output, and then those over which batch
    /// norms compute statistics.
    pub(super) fn list_reported_levels(&self) -> Vec<usize> {
        let mut levels: Vec<_> =
            self.network.graph.outputs.iter().map(|output| self.node_types[output.node.0].level).collect();
        for (step, _) in self.iter_batch_norms() {
            let level = self.node_types[step.output].level;
            levels.extend((!levels.contains(&level)).then_some(level));
        }
        levels
    }

    /// The level of the point inputs, if there are any.
    pub(super) fn find_point_level(&self) -> Option<usize> {
        self.site_sets().iter().position(|site_set| site_set.source == SiteSetSource::Points)
    }
}
