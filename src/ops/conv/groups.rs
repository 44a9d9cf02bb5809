//! Grouped convolution as ungrouped convolutions. Groups with small channel counts share one GEMM with a block-diagonal
//! weight.
//!
//! The off-diagonal zeros turn an infinity or a NaN in one group into a NaN in the others, so each NaN output is
//! recomputed from its own group. Weight gradients are unaffected, because they discard the off-diagonal blocks.

use std::ops::Range;

use super::{Epilogue, Problem, gpu::grouped_nan_fixup::recompute_nan_outputs, run_conv};
use crate::{
    base::{DType, Result},
    copy::{copy, make_contiguous_aligned},
    cpu::simd::dispatch,
    launch::{Context, LaunchContext},
    map::PairLists,
    ops::cpu::{Accumulator, MatrixView, dispatch_accumulator},
    tensor::{Layout, Tensor, TensorView, TensorViewMut},
};

/// Returns the number of groups that share a GEMM. Up to these channel counts, gathering rows costs more than
/// multiplying zeros.
fn get_groups_per_gemm(context: Context, channel_counts: [usize; 2]) -> usize {
    let width = if let Context::Cpu(_) = context { 32 } else { 64 };
    (width / channel_counts[0].max(channel_counts[1])).max(1)
}

fn chunk_range(range: Range<usize>, chunk_len: usize) -> impl Iterator<Item = Range<usize>> {
    range.clone().step_by(chunk_len).map(move |first| first..range.end.min(first + chunk_len))
}

fn get_channel_range(groups: &Range<usize>, width: usize) -> Range<usize> {
    groups.start * width..groups.end * width
}

/// Returns the `[groups, out, taps, in]` diagonal blocks of a contiguous `[groups * out, taps, groups * in]` weight.
fn get_diagonal_blocks(weight: &mut Tensor, group_count: usize) -> Result<TensorViewMut<'_>> {
    let [total_c_out, tap_count, total_c_in] = weight.erased().shape_array();
    let (c_out, c_in, mut view) = (total_c_out / group_count, total_c_in / group_count, weight.erased_mut()?);
    let strides =
        [c_out * tap_count * total_c_in + c_in, tap_count * total_c_in, total_c_in, 1].map(|stride| stride as isize);
    view.raw = view.raw.with_layout((Layout::strided(&[group_count, c_out, tap_count, c_in], &strides)?, 0));
    Ok(view)
}

/// Returns the output channels of `groups`, computed by one GEMM.
fn convolve_block_diagonal(
    context: Context,
    problem: &Problem,
    groups: &Range<usize>,
    [c_out, c_in]: [usize; 2],
) -> Result<Tensor> {
    let (output_channels, group_count, tap_count) =
        (get_channel_range(groups, c_out), groups.len(), problem.table.tap_count());
    let [bias, mean, variance, scale, shift, residual] = std::array::from_fn(|index| {
        let view = *problem.vectors.get(index).unwrap_or(&problem.residual);
        view.map(|view| view.slice(view.shape().len() - 1, output_channels.clone())).transpose()
    });
    let epilogue = Epilogue {
        bias: bias?,
        mean: mean?,
        variance: variance?,
        epsilon: problem.epsilon,
        scale: scale?,
        shift: shift?,
        residual: residual?,
        activation: problem.activation,
    };
    let (features, blocks) = (
        make_contiguous_aligned(context, problem.features.slice(1, get_channel_range(groups, c_in))?)?,
        problem.weight.slice(0, output_channels)?,
    );
    if group_count == 1 {
        return run_conv(
            context,
            features.view(),
            make_contiguous_aligned(context, blocks)?.view(),
            problem.table,
            &epilogue,
        );
    }
    let mut weight = Tensor::zeros(&context, blocks.dtype(), &[group_count * c_out, tap_count, group_count * c_in])?;
    copy(
        context,
        blocks.reshape(&[group_count, c_out, tap_count, c_in])?,
        get_diagonal_blocks(&mut weight, group_count)?,
    )?;
    run_conv(context, features.view(), weight.erased(), problem.table, &epilogue)
}

fn has_nan<A: Accumulator>(matrix: TensorView) -> Result<bool> {
    let (rows, row_count, mut scratch) = (MatrixView::new(matrix)?, matrix.shape()[0], Vec::<A>::new());
    Ok(dispatch!(
        chunk_range(0..row_count, 256)
            .any(|chunk| rows.get_rows(chunk, &mut scratch).iter().fold(false, |nan, value| nan | value.is_nan()))
    ))
}

pub(super) fn forward(context: Context, problem: &Problem, group_count: usize) -> Result<Tensor> {
    let (dtype, [c_out, _, c_in]) = (problem.features.dtype(), problem.weight.shape_array());
    let group_channel_counts = [c_out / group_count, c_in];
    let (groups_per_gemm, mut output) = (get_groups_per_gemm(context, group_channel_counts), None);
    let mut pending: Vec<_> = chunk_range(0..group_count, groups_per_gemm).collect();
    while let Some(group_chunk) = pending.pop() {
        let chunk_output = convolve_block_diagonal(context, problem, &group_chunk, group_channel_counts)?;
        if matches!(context, Context::Cpu(_))
            && group_chunk.len() > 1
            && dispatch_accumulator!(dtype, has_nan(chunk_output.erased()))?
        {
            pending.extend(chunk_range(group_chunk, 1));
        } else if group_chunk.len() == group_count {
            output = Some(chunk_output);
        } else {
            let mut full_output =
                output.map_or_else(|| context.allocate_uninit(dtype, &[problem.table.row_count(), c_out]), Ok)?;
            copy(
                context,
                chunk_output.erased(),
                full_output.erased_mut()?.slice(1, get_channel_range(&group_chunk, group_channel_counts[0]))?,
            )?;
            output = Some(full_output);
        }
    }
    let mut output = output.expect("there is at least one group");
    if let (Context::Gpu(gpu), 2..) = (context, groups_per_gemm) {
        recompute_nan_outputs(&LaunchContext::new(gpu)?, problem, group_count, output.erased_mut()?)?;
    }
    Ok(output)
}

pub(super) fn weight_gradient(
    context: Context,
    [gradient, features]: [TensorView; 2],
    pairs: PairLists,
    group_count: usize,
    result_dtype: DType,
) -> Result<Tensor> {
    let (c_out, tap_count, c_in) =
        (gradient.shape()[1] / group_count, pairs.tap_count(), features.shape()[1] / group_count);
    let mut output = context.allocate_uninit(result_dtype, &[group_count, c_out, tap_count, c_in])?;
    for group_chunk in chunk_range(0..group_count, get_groups_per_gemm(context, [c_out, c_in])) {
        let (gradient, features) = (
            gradient.slice(1, get_channel_range(&group_chunk, c_out))?,
            features.slice(1, get_channel_range(&group_chunk, c_in))?,
        );
        let mut gemm_gradient = super::run_weight_gradient(context, gradient, features, pairs, 1, result_dtype)?;
        copy(
            context,
            get_diagonal_blocks(&mut gemm_gradient, group_chunk.len())?.view(),
            output.erased_mut()?.slice(0, group_chunk)?,
        )?;
    }
    output.reshape(&[group_count * c_out, tap_count, c_in])
}
