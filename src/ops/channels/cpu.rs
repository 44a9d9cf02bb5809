//! Channel reductions and normalizations on the CPU, as several passes over a block of rows that stays in the cache.

use std::mem::MaybeUninit;

use bytemuck::{Pod, cast_slice, cast_slice_mut};

use super::{
    ChannelGroups, ChannelNorm, ChannelReduce, NormProblem,
    gradient::{NormGradientTerms, ReduceGradientProblem},
};
use crate::{
    base::{
        DType, Result,
        host_memory::{cast_uninit, init_with, try_resize},
    },
    copy::make_contiguous_aligned,
    cpu::{CpuContext, simd::dispatch},
    launch::Context,
    ops::{
        cpu::{
            Accumulator, Block, BlockReader, MatrixView, dispatch_register, fill_rows, from_register_uninit,
            get_rows_per_task,
        },
        elementwise::arithmetic::{is_nan, select_maximum, select_minimum},
    },
    tensor::{Tensor, TensorView},
};

/// The number of elements of a block, unless one row has more.
const BLOCK_LEN: usize = 2048;

/// The number of partial results of a group of consecutive channels. It does not depend on the instruction set, so
/// neither does the order of a sum.
const LANE_COUNT: usize = 8;

/// Returns a `[rows, output_width]` tensor. For each block of rows, `compute(values, scratch, output)` receives the
/// values in the register type `T` and two scratch elements for each of them, and must initialize all of `output`.
fn map_row_blocks<T: Pod>(
    threads: &dyn CpuContext,
    input: TensorView,
    (dtype, output_width): (DType, usize),
    compute: impl Fn(&mut [T], &mut [u64], &mut [MaybeUninit<u8>]) + Sync,
) -> Result<Tensor> {
    let ([row_count, channel_count], reader) = (input.shape_array(), BlockReader::new(input, None)?);
    let mut output = Context::Cpu(threads).allocate_uninit(dtype, &[row_count, output_width])?;
    let (rows_per_block, row_bytes) = ((BLOCK_LEN / channel_count).clamp(1, row_count), output_width * dtype.size());
    let rows_per_task = get_rows_per_task(channel_count).next_multiple_of(rows_per_block);
    let tasks = output.as_uninit_bytes()?.chunks_mut(rows_per_task * row_bytes).enumerate();
    threads.try_for_each(tasks, |(values, scratch): &mut (Vec<T>, Vec<u64>), (task, bytes)| {
        try_resize(values, rows_per_block * channel_count, T::zeroed())?;
        try_resize(scratch, 2 * values.len(), 0)?;
        for (index, bytes) in bytes.chunks_mut(rows_per_block * row_bytes).enumerate() {
            let first_row = task * rows_per_task + index * rows_per_block;
            let block = Block { rows: first_row..first_row + bytes.len() / row_bytes, channels: 0..channel_count };
            let values = &mut values[..block.element_count()];
            reader.read_block(&block, cast_slice_mut(values), scratch);
            compute(values, scratch, bytes);
        }
        Ok(())
    })?;
    Ok(output)
}

impl ChannelGroups {
    /// Sets each group's element of `results` to the combination of `map(value)` over its values.
    fn fold_groups<T: Copy>(self, values: &[T], results: &mut [T], map: impl Fn(T) -> T, combine: impl Fn(T, T) -> T) {
        let Self { size, stride } = self;
        if stride > 1 {
            return dispatch!(for (values, results) in
                values.chunks_exact(size * stride).zip(results.chunks_exact_mut(stride))
            {
                results.iter_mut().zip(values).for_each(|(result, &x)| *result = map(x));
                for values in values[stride..].chunks_exact(stride) {
                    results.iter_mut().zip(values).for_each(|(result, &x)| *result = combine(*result, map(x)));
                }
            });
        }
        dispatch!(for (group, result) in values.chunks_exact(size).zip(results) {
            let (first, tail) = match group.as_chunks::<LANE_COUNT>() {
                ([first, vectors @ ..], tail) => {
                    let mut lanes = first.map(&map);
                    for vector in vectors {
                        lanes = std::array::from_fn(|lane| combine(lanes[lane], map(vector[lane])));
                    }
                    let half: [T; 4] = std::array::from_fn(|lane| combine(lanes[lane], lanes[lane + 4]));
                    (combine(combine(half[0], half[2]), combine(half[1], half[3])), tail)
                }
                _ => (map(group[0]), &group[1..]),
            };
            *result = tail.iter().fold(first, |result, &x| combine(result, map(x)));
        })
    }

    /// Replaces each value with `update(value, statistic)`, where `statistics` has an element for each group.
    fn update_groups<T: Copy>(self, values: &mut [T], statistics: &[T], update: impl Fn(T, T) -> T) {
        let Self { size, stride } = self;
        dispatch!(for (values, statistics) in
            values.chunks_exact_mut(size * stride).zip(statistics.chunks_exact(stride))
        {
            if let &[statistic] = statistics {
                values.iter_mut().for_each(|x| *x = update(*x, statistic));
            } else {
                for values in values.chunks_exact_mut(stride) {
                    values.iter_mut().zip(statistics).for_each(|(x, &statistic)| *x = update(*x, statistic));
                }
            }
        })
    }

    /// Sets each group's element of `indices` to the index of its first value that is NaN or equals its `extrema`.
    fn find_extrema<T: Copy + PartialOrd>(self, values: &[T], extrema: &[T], indices: &mut [u32]) {
        let Self { size, stride } = self;
        // The minimum of the candidates vectorizes, unlike a search.
        let get_candidate = |index: u32, x: T, extremum: T| if (x == extremum) | is_nan(&x) { index } else { !0 };
        let outputs = extrema.chunks_exact(stride).zip(indices.chunks_exact_mut(stride));
        dispatch!(for (values, (extrema, indices)) in values.chunks_exact(size * stride).zip(outputs) {
            if let &[extremum] = extrema {
                let mut first = u32::MAX;
                for (index, &x) in (0..size as u32).zip(values) {
                    first = first.min(get_candidate(index, x, extremum));
                }
                indices[0] = first;
                continue;
            }
            indices.fill(u32::MAX);
            for (index, values) in (0..).zip(values.chunks_exact(stride)) {
                for (first, (&x, &extremum)) in indices.iter_mut().zip(values.iter().zip(extrema)) {
                    *first = get_candidate(index, x, extremum).min(*first);
                }
            }
        })
    }
}

/// Addition that wraps for integers.
trait Summand: Copy {
    fn add_wrapping(self, other: Self) -> Self;
}

macro_rules! impl_summand {
    ($($type:ty: $add:path),+) => {$(
        impl Summand for $type {
            #[inline(always)]
            fn add_wrapping(self, other: Self) -> Self {
                $add(self, other)
            }
        }
    )+};
}
impl_summand!(f32: std::ops::Add::add, f64: std::ops::Add::add, i32: i32::wrapping_add, i64: i64::wrapping_add);

pub(super) fn reduce_channels(
    threads: &dyn CpuContext,
    input: TensorView,
    groups: ChannelGroups,
    reduction: ChannelReduce,
    dtype: DType,
) -> Result<Tensor> {
    let output_type = (dtype, input.shape()[1] / groups.size);
    dispatch_register!(input.dtype(), |T| map_row_blocks::<T>(
        threads,
        input,
        output_type,
        |values, scratch, output| {
            let group_count = values.len() / groups.size;
            let (results, indices) = scratch.split_at_mut(group_count);
            let results = &mut cast_slice_mut::<u64, T>(results)[..group_count];
            match reduction {
                ChannelReduce::Sum | ChannelReduce::Mean => groups.fold_groups(values, results, |x| x, T::add_wrapping),
                ChannelReduce::Max | ChannelReduce::Argmax => {
                    groups.fold_groups(values, results, |x| x, select_maximum)
                }
                ChannelReduce::Min | ChannelReduce::Argmin => {
                    groups.fold_groups(values, results, |x| x, select_minimum)
                }
            }
            match reduction {
                ChannelReduce::Mean => results.iter_mut().for_each(|sum| *sum /= groups.size as T),
                ChannelReduce::Argmax | ChannelReduce::Argmin => {
                    let indices = &mut cast_slice_mut(indices)[..group_count];
                    groups.find_extrema(values, results, indices);
                    init_with(cast_uninit(output), |group| i64::from(indices[group]));
                    return;
                }
                _ => {}
            }
            from_register_uninit(dtype, cast_slice(results), output);
        }
    ))
}

pub(super) fn normalize_channels<A: Accumulator>(threads: &dyn CpuContext, problem: &NormProblem) -> Result<Tensor> {
    let &NormProblem { input, groups, norm, epsilon, affine, activation } = problem;
    let [scale, shift] = affine.map(|vector| vector.map(|vector| vector.typed::<A>()?.as_slice()).transpose());
    let (affine, dtype, channel_count) = (scale?.zip(shift?), input.dtype(), input.shape()[1]);
    map_row_blocks::<A>(threads, input, (dtype, channel_count), |values, scratch, output| {
        normalize_groups(values, cast_slice_mut(scratch), groups, norm, A::from_f64(epsilon));
        if let Some((scale, shift)) = affine {
            dispatch!(for row in values.chunks_exact_mut(channel_count) {
                row.iter_mut().zip(scale.iter().zip(shift)).for_each(|(x, (&scale, &shift))| *x = *x * scale + shift);
            });
        }
        activation.apply(values);
        from_register_uninit(dtype, cast_slice(values), output);
    })
}

pub(super) fn reduce_gradient<A: Accumulator>(
    threads: &dyn CpuContext,
    problem: &ReduceGradientProblem,
) -> Result<Tensor> {
    let (gradient, ChannelGroups { size, stride }) = (MatrixView::new(problem.gradient)?, problem.groups);
    let selected_indices = problem.selected_indices.map(|view| view.typed::<i64>()?.as_slice()).transpose()?;
    let fill = |scratch: &mut Vec<A>, row: usize, values: &mut [A]| {
        let gradients = gradient.get_row(row, scratch);
        for (channel, value) in values.iter_mut().enumerate() {
            let (group, index) = (channel / (size * stride) * stride + channel % stride, channel / stride % size);
            let is_selected =
                selected_indices.is_none_or(|indices| indices[row * gradient.width + group] == index as i64);
            *value = if is_selected { gradients[group] / A::from_f64(problem.divisor) } else { A::zero() };
        }
    };
    fill_rows(threads, gradient.dtype, problem.get_input_shape(), 1, fill)
}

pub(super) fn normalize_gradient<A: Accumulator>(
    threads: &dyn CpuContext,
    problem: &NormProblem,
    gradient: TensorView,
) -> Result<NormGradientTerms> {
    let &NormProblem { input, groups, norm, epsilon, affine, activation } = problem;
    let [scale, shift] = affine.map(|vector| vector.map(|vector| vector.typed::<A>()?.as_slice()).transpose());
    let (affine, [row_count, width], epsilon) = (scale?.zip(shift?), input.shape_array(), A::from_f64(epsilon));
    let input = make_contiguous_aligned(Context::Cpu(threads), input)?;
    let (input, gradient) = (MatrixView::new(input.view())?, MatrixView::new(gradient)?);

    // A row of the result has the input's gradient, the normalized values and the gradient before the activation.
    let fill = |[scratch, products]: &mut [Vec<A>; 2], row: usize, values: &mut [A]| {
        let (result, values) = values.split_at_mut(width);
        let (normalized, affine_gradient) = values.split_at_mut(width);
        scratch.resize(3 * width, A::zero());
        input.read(row, normalized);
        gradient.read(row, affine_gradient);
        normalize_groups(normalized, scratch, groups, norm, epsilon);
        result.copy_from_slice(normalized);
        if let Some((scale, shift)) = affine {
            result.iter_mut().zip(scale.iter().zip(shift)).for_each(|(x, (&scale, &shift))| *x = *x * scale + shift);
        }
        activation.apply_gradient(result, affine_gradient);
        result.copy_from_slice(affine_gradient);
        if let Some((scale, _)) = affine {
            result.iter_mut().zip(scale).for_each(|(gradient, &scale)| *gradient = *gradient * scale);
        }
        products.clear();
        products.extend(result.iter().zip(&*normalized).map(|(&gradient, &value)| gradient * value));
        let (statistics, sums) = scratch.split_at_mut(width);
        let (sums, weighted_sums) = sums.split_at_mut(width);
        groups.fold_groups(result, sums, |x| x, A::add);
        groups.fold_groups(products, weighted_sums, |x| x, A::add);
        apply_norm_gradient(result, normalized, [statistics, sums, weighted_sums], groups, norm, epsilon);
    };
    let terms = fill_rows(threads, input.dtype, [row_count, 3 * width], 1, fill)?;
    let copy_part =
        |index: usize| terms.erased().slice(1, index * width..(index + 1) * width)?.copy_to(Context::Cpu(threads));
    let [normalized, affine_gradient] = [1, 2].map(|index| affine.map(|_| copy_part(index)).transpose());
    Ok(NormGradientTerms { input_gradient: copy_part(0)?, normalized: normalized?, affine_gradient: affine_gradient? })
}

/// Replaces the `gradients` of the `normalized` values with those of the inputs. Each group has the statistic that
/// [`normalize_groups`] leaves, the sum of its gradients, and the sum of their products with the normalized values.
fn apply_norm_gradient<A: Accumulator>(
    gradients: &mut [A],
    normalized: &[A],
    [statistics, sums, weighted_sums]: [&[A]; 3],
    ChannelGroups { size, stride }: ChannelGroups,
    norm: ChannelNorm,
    epsilon: A,
) {
    let (zero, count) = (A::zero(), A::from_f64(size as f64));
    for group in 0..gradients.len() / size {
        let (statistic, sum, weighted_sum) = (statistics[group], sums[group], weighted_sums[group]);
        let first_channel = group / stride * stride * size + group % stride;
        for (gradient, &value) in
            gradients[first_channel..].iter_mut().zip(&normalized[first_channel..]).step_by(stride).take(size)
        {
            *gradient = match norm {
                ChannelNorm::Layer => (*gradient - sum / count - value * (weighted_sum / count)) * statistic,
                ChannelNorm::Rms => (*gradient - value * (weighted_sum / count)) * statistic,
                // A divisor of `epsilon` does not depend on the input.
                ChannelNorm::L2 | ChannelNorm::L1 if statistic <= epsilon || value == zero => *gradient / statistic,
                ChannelNorm::L2 => (*gradient - value * weighted_sum) / statistic,
                ChannelNorm::L1 => (*gradient - value.signum() * weighted_sum) / statistic,
                ChannelNorm::Softmax => value * (*gradient - weighted_sum),
                ChannelNorm::LogSoftmax => *gradient - value.simd_exp() * sum,
            };
        }
    }
}

/// `scratch` must have two elements for each of `values`. Afterwards it begins with each group's factor or divisor.
fn normalize_groups<A: Accumulator>(
    values: &mut [A],
    scratch: &mut [A],
    groups: ChannelGroups,
    norm: ChannelNorm,
    epsilon: A,
) {
    macro_rules! map_in_place {
        ($values:ident, |$x:ident| $result:expr) => {
            dispatch!(for value in $values.iter_mut() {
                let $x = *value;
                *value = $result;
            })
        };
    }
    let (statistics, scratch) = scratch.split_at_mut(values.len() / groups.size);
    let size = A::from_f64(groups.size as f64);
    match norm {
        ChannelNorm::Layer | ChannelNorm::Rms => {
            if norm == ChannelNorm::Layer {
                groups.fold_groups(values, statistics, |x| x, A::add);
                map_in_place!(statistics, |sum| sum / size);
                groups.update_groups(values, statistics, A::sub);
            }
            groups.fold_groups(values, statistics, |x| x * x, A::add);
            map_in_place!(statistics, |sum| (sum / size + epsilon).sqrt().recip());
            groups.update_groups(values, statistics, A::mul);
        }
        ChannelNorm::L2 => {
            groups.fold_groups(values, statistics, |x| x * x, A::add);
            map_in_place!(statistics, |sum| select_maximum(sum.sqrt(), epsilon));
            groups.update_groups(values, statistics, A::div);
        }
        ChannelNorm::L1 => {
            groups.fold_groups(values, statistics, A::abs, A::add);
            map_in_place!(statistics, |sum| select_maximum(sum, epsilon));
            groups.update_groups(values, statistics, A::div);
        }
        ChannelNorm::Softmax | ChannelNorm::LogSoftmax => {
            // The maximum can ignore NaN, which propagates through the sum.
            groups.fold_groups(values, statistics, |x| x, |a, b| if a > b { a } else { b });
            groups.update_groups(values, statistics, A::sub);
            if norm == ChannelNorm::Softmax {
                map_in_place!(values, |x| x.simd_exp());
                groups.fold_groups(values, statistics, |x| x, A::add);
                map_in_place!(statistics, |sum| sum.recip());
                groups.update_groups(values, statistics, A::mul);
            } else {
                let exponentials = &mut scratch[..values.len()];
                exponentials.copy_from_slice(values);
                map_in_place!(exponentials, |x| x.simd_exp());
                groups.fold_groups(exponentials, statistics, |x| x, A::add);
                map_in_place!(statistics, |sum| sum.simd_ln());
                groups.update_groups(values, statistics, A::sub);
            }
        }
    }
}
