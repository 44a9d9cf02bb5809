//! Pooling on the GPU.

use super::PoolMode;
use crate::{
    base::{DType, Result},
    launch::{ArgumentTracker, DevicePtr, FastDivmod, LaunchContext, define_kernel, define_parameters},
    map::{BackwardMap, NeighborTable},
    ops::gpu::make_vectorized_spec,
    runtime::constants::{POOL_ARGMAX_GRADIENT, POOL_DIVIDE_BY_COUNT, POOL_MAX_GRADIENT},
    tensor::{Tensor, TensorView},
};

define_parameters! {
    /// The rows that a kernel reduces, and the table that lists them.
    struct NeighborParams {
        values: DevicePtr,
        value_row_count: usize,
        vectors_per_row: FastDivmod,
        entries: DevicePtr<i32>,
        row_permutation: DevicePtr<i32>,
        tap_masks: DevicePtr<u32>,
        tap_count: usize,
        row_count: usize,
    }
}

impl NeighborParams {
    fn new<'a>(
        tracker: &mut ArgumentTracker<'a>,
        values: &'a TensorView,
        vectors_per_row: usize,
        table: &'a NeighborTable,
    ) -> Self {
        Self {
            values: tracker.track(values),
            value_row_count: values.shape()[0],
            vectors_per_row: FastDivmod::new(vectors_per_row),
            entries: tracker.track(&table.entries),
            row_permutation: tracker.track(&table.row_permutation),
            tap_masks: tracker.track(&table.tap_masks),
            tap_count: table.tap_count(),
            row_count: table.row_count(),
        }
    }
}

define_kernel! {
    path = "pool/reduce_neighbors.cu";
    test_constants = "DTYPE=2 VECTOR_SIZE=8 POOL_MODE=4";
    struct ReduceNeighborsParams {
        ..neighbors: NeighborParams,
        inputs: DevicePtr,
        maxima: DevicePtr,
        argmax: DevicePtr<i32>,
        input_row_count: usize,
        overflow_rows: DevicePtr<i32>,
        output: DevicePtr,
    }
    /// # Safety
    /// `neighbors` must describe one table. All matrices must be packed, with `vectors_per_row` vectors of
    /// the kernel's dtype per row. `values` must have `value_row_count` rows, and `output` must have `row_count`.
    /// `POOL_DIVIDE_BY_COUNT` requires equal row counts. `POOL_MAX_GRADIENT` requires `maxima` with the rows of
    /// `values`, `inputs` with `input_row_count` rows, and an element of `overflow_rows` for each further table row.
    /// `POOL_ARGMAX_GRADIENT` requires the same `overflow_rows`, and `argmax` with the shape of `values`.
    unsafe fn launch_reduce_neighbors;
}

define_kernel! {
    path = "pool/find_argmax.cu";
    test_constants = "DTYPE=2 VECTOR_SIZE=8";
    struct FindArgmaxParams {
        ..neighbors: NeighborParams,
        argmax: DevicePtr<i32>,
    }
    /// # Safety
    /// `neighbors` must describe one table. `values` must be packed, with `value_row_count` rows of
    /// `vectors_per_row` vectors of the kernel's dtype. `argmax` must have `row_count` rows of as many channels.
    unsafe fn launch_find_argmax;
}

pub(super) fn find_argmax(launcher: &LaunchContext, values: TensorView, table: &NeighborTable) -> Result<Tensor> {
    let ((spec, vectors_per_row), row_count) = (make_vectorized_spec(values), table.row_count());
    let argmax = launcher.allocate_uninit(DType::I32, &[row_count, values.shape()[1]])?;
    let config = launcher.configure_1d(&spec, row_count * vectors_per_row)?;
    // SAFETY: `first_max_pool_gradient` has packed `values`, and `argmax` has the table's rows and their channels.
    unsafe {
        launch_find_argmax(launcher, config, |tracker| FindArgmaxParams {
            neighbors: NeighborParams::new(tracker, &values, vectors_per_row, table),
            argmax: tracker.track(&argmax),
        })
    }?;
    Ok(argmax)
}

pub(super) fn run_pool(
    launcher: &LaunchContext,
    values: TensorView,
    table: &NeighborTable,
    mode: PoolMode,
) -> Result<Tensor> {
    let (mode_constant, inputs, maxima, argmax, backward) = match mode {
        PoolMode::Reduce(reduction) => (reduction as usize, None, None, None, None),
        PoolMode::DivideByCount => (POOL_DIVIDE_BY_COUNT, None, None, None, None),
        PoolMode::MaxGradient { inputs, maxima, backward } => {
            (POOL_MAX_GRADIENT, Some(inputs), Some(maxima), None, Some(backward))
        }
        PoolMode::ArgmaxGradient { argmax, backward } => {
            (POOL_ARGMAX_GRADIENT, None, None, Some(argmax), Some(backward))
        }
    };
    let overflow_rows = backward.and_then(|backward| backward.overflow_rows.as_ref());
    let ((spec, vectors_per_row), row_count) = (make_vectorized_spec(values), table.row_count());
    let output = launcher.allocate_uninit(values.dtype(), &[row_count, values.shape()[1]])?;
    let config = launcher.configure_1d(&spec.with("POOL_MODE", mode_constant), row_count * vectors_per_row)?;
    // SAFETY: `pool` and its gradients have packed each matrix and checked its dtype, channels and rows against the
    // map. A mode's `backward` has `table`, and its overflow rows cover that table's rows beyond its input rows.
    unsafe {
        launch_reduce_neighbors(launcher, config, |tracker| ReduceNeighborsParams {
            neighbors: NeighborParams::new(tracker, &values, vectors_per_row, table),
            inputs: tracker.track(&inputs),
            maxima: tracker.track(&maxima),
            argmax: tracker.track(&argmax),
            input_row_count: backward.map_or(0, BackwardMap::input_rows),
            overflow_rows: tracker.track(&overflow_rows),
            output: tracker.track(&output),
        })
    }?;
    Ok(output)
}
