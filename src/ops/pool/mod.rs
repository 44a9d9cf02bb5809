//! Pooling over a kernel map.

mod cpu;
mod gpu;

use super::{
    Reduce,
    cpu::dispatch_accumulator,
    scatter::accumulate_overflow_rows,
    validate::{check_float_matrix, check_matrix_like},
};
use crate::{
    base::{Result, require},
    copy::CowTensor,
    launch::{Context, LaunchContext},
    map::{BackwardMap, KernelMap, NeighborTable},
    tensor::{Tensor, TensorView},
};

/// One pass over a neighbor table, which produces an output row for each table row.
#[derive(Clone, Copy)]
#[expect(clippy::large_enum_variant, reason = "it lives on the stack for one call")]
enum PoolMode<'a> {
    /// Reduces the values of each row's neighbors.
    Reduce(Reduce),
    /// Divides each row's own value by its number of neighbors.
    DivideByCount,
    /// Sums the values of those neighbors whose maximum equals the row's input.
    MaxGradient { inputs: TensorView<'a>, maxima: TensorView<'a>, backward: &'a BackwardMap },
    /// Sums the values of those neighbors whose argmax is the row.
    ArgmaxGradient { argmax: &'a Tensor, backward: &'a BackwardMap },
}

fn run_pool(context: Context, values: TensorView, table: &NeighborTable, mode: PoolMode) -> Result<Tensor> {
    match context {
        Context::Cpu(threads) => dispatch_accumulator!(values.dtype(), cpu::run_pool(threads, values, table, mode)),
        Context::Gpu(gpu) => gpu::run_pool(&LaunchContext::new(gpu)?, values, table, mode),
    }
}

/// Returns the gradient of each input row, from a pass over the reverse table.
fn run_reverse_pool(context: Context, values: TensorView, backward: &BackwardMap, mode: PoolMode) -> Result<Tensor> {
    accumulate_overflow_rows(context, run_pool(context, values, &backward.reverse_table, mode)?, backward)
}

/// Returns `gradient` packed, after checking it against `map` and `backward`.
fn check_gradient<'a, T>(
    context: Context,
    gradient: TensorView<'a, T>,
    map: &KernelMap,
    backward: &BackwardMap,
) -> Result<CowTensor<'a>> {
    map.require_on(context).and(backward.require_on(context))?;
    let (expected, actual) = ([map.input_rows(), map.output_rows()], [backward.input_rows(), backward.output_rows()]);
    require!(expected == actual, "backward", "the map's input and output rows, {expected:?}", "{actual:?}");
    check_float_matrix(context, "gradient", gradient, Some(map.output_rows()))
}

/// Reduces, for each output row, the input rows that its taps read. Empty sites are excluded: a maximum may be
/// negative, and a mean divides by the number of rows read.
pub fn pool<T>(context: Context, features: TensorView<T>, map: &KernelMap, reduction: Reduce) -> Result<Tensor> {
    map.require_on(context)?;
    run_pool(
        context,
        check_float_matrix(context, "features", features, Some(map.input_rows()))?.view(),
        &map.table,
        PoolMode::Reduce(reduction),
    )
}

/// Returns the gradient of [`pool`] with respect to its `features`, from the `gradient` of its result, `pooled`. Every
/// input that ties for a maximum receives the full gradient.
pub fn pool_gradient<T>(
    context: Context,
    gradient: TensorView<T>,
    features: TensorView<T>,
    pooled: TensorView<T>,
    map: &KernelMap,
    backward: &BackwardMap,
    reduction: Reduce,
) -> Result<Tensor> {
    let gradient = check_gradient(context, gradient, map, backward)?;
    let gradient = gradient.view();
    match reduction {
        Reduce::Sum => run_reverse_pool(context, gradient, backward, PoolMode::Reduce(Reduce::Sum)),
        Reduce::Mean => {
            let quotients = run_pool(context, gradient, &map.table, PoolMode::DivideByCount)?;
            run_reverse_pool(context, quotients.erased(), backward, PoolMode::Reduce(Reduce::Sum))
        }
        Reduce::Max => {
            let inputs = check_matrix_like(context, "features", features, map.input_rows(), gradient)?;
            let maxima = check_matrix_like(context, "pooled", pooled, map.output_rows(), gradient)?;
            let mode = PoolMode::MaxGradient { inputs: inputs.view(), maxima: maxima.view(), backward };
            run_reverse_pool(context, gradient, backward, mode)
        }
    }
}

/// Like [`pool_gradient`] of [`Reduce::Max`], but of the inputs that tie for a maximum, only the one at the first tap
/// receives the gradient.
pub fn first_max_pool_gradient<T>(
    context: Context,
    gradient: TensorView<T>,
    features: TensorView<T>,
    map: &KernelMap,
    backward: &BackwardMap,
) -> Result<Tensor> {
    let gradient = check_gradient(context, gradient, map, backward)?;
    let inputs = check_matrix_like(context, "features", features, map.input_rows(), gradient.view())?;
    let inputs = inputs.view();
    let argmax = match context {
        Context::Cpu(threads) => dispatch_accumulator!(inputs.dtype(), cpu::find_argmax(threads, inputs, &map.table)),
        Context::Gpu(gpu) => gpu::find_argmax(&LaunchContext::new(gpu)?, inputs, &map.table),
    }?;
    run_reverse_pool(context, gradient.view(), backward, PoolMode::ArgmaxGradient { argmax: &argmax, backward })
}
