//! Batch norm on the CPU. Each loop processes a chunk of several rows, so that small channel counts also fill the SIMD
//! vectors.

use std::{mem::MaybeUninit, ops::Range};

use super::{BATCH_NORM_SAVED_ROWS, FusedNormalization, NormGradients, Running, StatisticsUse};
use crate::{
    base::{
        DType, Result,
        host_memory::{cast_uninit, init_filled, init_with, try_collect, try_filled, try_repeat, try_resize},
    },
    cpu::{
        CpuContext,
        simd::{dispatch, prefetch_range},
    },
    launch::Context,
    ops::Activation,
    ops::cpu::{
        Accumulator, MatrixView, RowScratch, from_accumulator, from_accumulator_uninit, get_rows_per_task,
        to_accumulator,
    },
    tensor::{Tensor, TensorView},
};

/// The target element count of a chunk.
const CHUNK_ELEMENTS: usize = 256;

/// The partition of the rows into tasks, and of each task into chunks. It does not depend on the thread count.
#[derive(Clone, Copy)]
struct RowPartition {
    row_count: usize,
    channel_count: usize,
    rows_per_chunk: usize,
    rows_per_task: usize,
}

impl RowPartition {
    fn new([row_count, channel_count]: [usize; 2]) -> Self {
        let rows_per_chunk = CHUNK_ELEMENTS.div_ceil(channel_count.max(1)).min(row_count.max(1));
        Self {
            row_count,
            channel_count,
            rows_per_chunk,
            rows_per_task: get_rows_per_task(channel_count).max(64).next_multiple_of(rows_per_chunk),
        }
    }

    #[inline(always)]
    fn iter_chunks(self, task: usize) -> impl Iterator<Item = Range<usize>> {
        let end = self.row_count.min((task + 1) * self.rows_per_task);
        (task * self.rows_per_task..end)
            .step_by(self.rows_per_chunk)
            .map(move |start| start..end.min(start + self.rows_per_chunk))
    }

    /// Returns two sums over the rows for each channel. `add(scratch, rows, first, second)` adds a chunk to the two
    /// accumulators of each of its elements.
    fn sum_rows<S: RowScratch>(
        self,
        threads: &dyn CpuContext,
        add: impl Fn(&mut S, Range<usize>, &mut [f64], &mut [f64]) + Sync,
    ) -> Result<Vec<[f64; 2]>> {
        let (channel_count, chunk_len) = (self.channel_count, self.rows_per_chunk * self.channel_count);
        let mut partials = try_filled([0.0; 2], self.row_count.div_ceil(self.rows_per_task).max(1) * channel_count)?;
        let tasks = partials.chunks_mut(channel_count.max(1)).enumerate();
        threads.try_for_each(tasks, |(scratch, sums): &mut (S, Vec<f64>), (task, totals)| {
            sums.clear();
            try_resize(sums, 2 * chunk_len, 0.0)?;
            scratch.reserve_elements(chunk_len)?;
            let (first, second) = sums.split_at_mut(chunk_len);
            self.iter_chunks(task).for_each(|rows| add(scratch, rows, first, second));
            for (first, second) in first.chunks(channel_count).zip(second.chunks(channel_count)) {
                accumulate(totals, first.iter().zip(second).map(|(&first, &second)| [first, second]));
            }
            Ok(())
        })?;
        let (totals, other_partials) = partials.split_at_mut(channel_count);
        other_partials.chunks(channel_count.max(1)).for_each(|partial| accumulate(totals, partial.iter().copied()));
        partials.truncate(channel_count);
        Ok(partials)
    }

    /// Returns a matrix of `dtype`. `fill(scratch, rows, values)` initializes and returns each chunk.
    fn fill_matrix<A: Accumulator, S: RowScratch>(
        self,
        threads: &dyn CpuContext,
        dtype: DType,
        fill: impl for<'a> Fn(&mut S, Range<usize>, &'a mut [MaybeUninit<A>]) -> &'a mut [A] + Sync,
    ) -> Result<Tensor> {
        let mut output = Context::Cpu(threads).allocate_uninit(dtype, &[self.row_count, self.channel_count])?;
        let row_bytes = (self.channel_count * dtype.size()).max(1);
        let tasks = output.as_uninit_bytes()?.chunks_mut(self.rows_per_task * row_bytes).enumerate();
        // The rows that were summed last are still in the cache.
        threads.try_for_each(tasks.rev(), |scratch: &mut (S, Vec<A>), (task, bytes)| {
            scratch.reserve_elements(self.rows_per_chunk * self.channel_count)?;
            let (scratch, values) = scratch;
            for (rows, bytes) in self.iter_chunks(task).zip(bytes.chunks_mut(self.rows_per_chunk * row_bytes)) {
                if dtype == A::DTYPE {
                    fill(scratch, rows, cast_uninit(bytes));
                } else {
                    let values = &mut values.spare_capacity_mut()[..rows.len() * self.channel_count];
                    let values = fill(scratch, rows, values);
                    dispatch!(from_accumulator_uninit(dtype, values, bytes));
                }
            }
            Ok(())
        })?;
        Ok(output)
    }

    /// Returns the rows of the `saved` statistics, each repeated to the length of a chunk.
    fn repeat_statistics<A: Accumulator>(self, saved: &[A]) -> Result<[Vec<A>; BATCH_NORM_SAVED_ROWS]> {
        let repeat_row =
            |row: usize| try_repeat(&saved[row * self.channel_count..][..self.channel_count], self.rows_per_chunk);
        Ok([repeat_row(0)?, repeat_row(1)?, repeat_row(2)?, repeat_row(3)?])
    }
}

fn accumulate(totals: &mut [[f64; 2]], sums: impl Iterator<Item = [f64; 2]>) {
    totals.iter_mut().zip(sums).for_each(|(total, [first, second])| *total = [total[0] + first, total[1] + second]);
}

/// Returns a chunk of rows. It prefetches a subsequent chunk, because the ReLU makes loads of the gradient depend on
/// the features.
#[inline(always)]
fn read_chunk<'a, A: Accumulator>(matrix: &'a MatrixView, rows: Range<usize>, scratch: &'a mut Vec<A>) -> &'a [A] {
    const PREFETCH_DISTANCE: usize = 4 << 10;
    let (bytes, row_bytes) = matrix.as_bytes_with_pitch();
    prefetch_range(
        bytes.as_ptr().wrapping_add(rows.start * row_bytes + PREFETCH_DISTANCE),
        PREFETCH_DISTANCE.min(rows.len() * row_bytes),
    );
    matrix.get_rows(rows, scratch)
}

/// Returns the first `len` elements of each vector. Loops over slices of equal length need no bounds checks.
#[inline(always)]
fn get_prefixes<A, const N: usize>(vectors: [&Vec<A>; N], len: usize) -> [&[A]; N] {
    let mut prefixes = [&[][..]; N];
    for index in 0..N {
        prefixes[index] = &vectors[index][..len];
    }
    prefixes
}

/// Returns the value before the residual and the activation. Both passes use this expression, so that they compute the
/// same signs.
#[inline(always)]
fn normalize<A: Accumulator>(deviation: A, factor: A, shift: A) -> A {
    deviation * factor + shift
}

/// Returns zero if `relu` is set and the ReLU's input `y` is not positive, and `value` otherwise.
#[inline(always)]
fn apply_relu_mask<A: Accumulator>(relu: bool, y: A, value: A) -> A {
    if relu & (y <= A::zero()) { A::zero() } else { value }
}

/// `moments` has each channel's mean, and its unbiased variance times `divisor`. If that is 0, only the counter changes.
fn update_running_statistics<A: Accumulator>(running: Running, divisor: usize, moments: &[[f64; 2]]) -> Result<()> {
    // An allocation failure must leave all running statistics unchanged.
    let mut values = try_filled(A::zero(), moments.len())?;
    let mut batch_count = 1;
    if let Some(counter) = running.batches {
        let counter = &mut counter.typed::<i64>()?.into_slice()?[0];
        batch_count = counter.wrapping_add(1);
        *counter = batch_count;
    }
    if divisor == 0 {
        return Ok(());
    }
    let momentum = running.momentum.unwrap_or(1.0 / batch_count as f64);
    for (moment_index, (vector, divisor)) in [(running.mean, 1), (running.variance, divisor)].into_iter().enumerate() {
        let (dtype, bytes) = (vector.dtype(), vector.into_bytes()?);
        to_accumulator(dtype, bytes, &mut values);
        for (value, moments) in values.iter_mut().zip(moments) {
            *value =
                A::from_f64((1.0 - momentum) * (*value).into() + momentum * moments[moment_index] / divisor as f64);
        }
        from_accumulator(dtype, &values, bytes);
    }
    Ok(())
}

pub(super) fn apply_saved_statistics<A: Accumulator>(
    running: Running,
    statistics: TensorView,
    has_variance: bool,
) -> Result<()> {
    let (saved, channel_count) = (statistics.typed::<A>()?.as_slice()?, statistics.shape()[1]);
    let pairs = saved.iter().zip(&saved[BATCH_NORM_SAVED_ROWS * channel_count..]);
    let moments = try_collect(pairs.map(|(&mean, &variance)| [mean.into(), variance.into()]))?;
    update_running_statistics::<A>(running, has_variance.into(), &moments)
}

/// Returns whether the ReLU that the main loops apply is the complete epilogue of `normalization`, and whether it is
/// on.
fn select_relu(normalization: &FusedNormalization) -> (bool, bool) {
    let is_complete =
        normalization.residual.is_none() && matches!(normalization.activation, Activation::None | Activation::Relu);
    (is_complete, is_complete && normalization.activation == Activation::Relu)
}

/// Adds `rows` of `residual`, if there is one, to `values`.
#[inline(always)]
fn add_residual<A: Accumulator>(
    residual: &Option<MatrixView>,
    rows: Range<usize>,
    scratch: &mut Vec<A>,
    values: &mut [A],
) {
    if let Some(residual) = residual {
        dispatch!(
            values.iter_mut().zip(read_chunk(residual, rows, scratch)).for_each(|(value, &addend)| *value += addend)
        );
    }
}

fn make_vector<A: Accumulator>(threads: &dyn CpuContext, dtype: DType, values: &[A]) -> Result<Tensor> {
    let mut tensor = Context::Cpu(threads).allocate_uninit(dtype, &[values.len()])?;
    from_accumulator_uninit(dtype, values, tensor.as_uninit_bytes()?);
    Ok(tensor)
}

/// Returns each channel's mean, and the sum of its squared deviations.
fn compute_moments<A: Accumulator>(
    threads: &dyn CpuContext,
    partition: RowPartition,
    x: MatrixView,
) -> Result<Vec<[f64; 2]>> {
    let (RowPartition { row_count, channel_count, .. }, divisor) = (partition, partition.row_count.max(1) as f64);

    // The moments are of deviations from the first row, in f64.
    let mut pivot = try_filled(A::zero(), channel_count)?;
    if row_count > 0 {
        x.read(0, &mut pivot);
    }
    let pivot = try_repeat::<f64>(&try_collect(pivot.into_iter().map(A::into))?, partition.rows_per_chunk)?;
    let mut moments = partition.sum_rows(threads, |scratch: &mut Vec<A>, rows, sum, sum_squares| {
        dispatch!(for (((&x, pivot), sum), sum_squares) in
            read_chunk(&x, rows, scratch).iter().zip(&pivot).zip(sum).zip(sum_squares)
        {
            let deviation = x.into() - pivot;
            *sum += deviation;
            *sum_squares += deviation * deviation;
        })
    })?;
    for (moments, pivot) in moments.iter_mut().zip(&pivot) {
        let [sum, sum_squares] = *moments;
        *moments = [pivot + sum / divisor, (sum_squares - sum * sum / divisor).clamp(0.0, f64::INFINITY)];
    }
    Ok(moments)
}

fn read_frozen_moments<A: Accumulator>(vectors: [TensorView; 2]) -> Result<Vec<[f64; 2]>> {
    let [mean, variance] = vectors.map(|vector| -> Result<Vec<A>> {
        let mut values = try_filled(A::zero(), vector.shape()[0])?;
        MatrixView::new(vector)?.read(0, &mut values);
        Ok(values)
    });
    try_collect(mean?.into_iter().zip(variance?).map(|(mean, variance)| [mean.into(), variance.into()]))
}

pub(super) fn forward<A: Accumulator>(
    threads: &dyn CpuContext,
    features: TensorView,
    normalization: &FusedNormalization,
    statistics_use: StatisticsUse,
) -> Result<(Tensor, Tensor)> {
    let (partition, x) = (RowPartition::new(features.shape_array()), MatrixView::new(features)?);
    let RowPartition { row_count, channel_count, .. } = partition;
    let (moments, divisor) = match normalization.frozen {
        Some(vectors) => (read_frozen_moments::<A>(vectors)?, 1.0),
        None => (compute_moments::<A>(threads, partition, x)?, row_count.max(1) as f64),
    };

    let saved_row_count = statistics_use.get_saved_row_count();
    let mut statistics = Context::Cpu(threads).allocate_uninit(A::DTYPE, &[saved_row_count, channel_count])?;
    let saved = init_filled(statistics.as_uninit_slice()?, A::zero());
    for (row, vector, default) in [(2, normalization.scale, A::one()), (3, normalization.shift, A::zero())] {
        let values = &mut saved[row * channel_count..][..channel_count];
        match vector {
            Some(vector) => MatrixView::new(vector)?.read(0, values),
            None => values.fill(default),
        }
    }
    for (channel, &[mean, squared_deviations]) in moments.iter().enumerate() {
        let inverse_std =
            if row_count > 0 { (squared_deviations / divisor + normalization.epsilon).sqrt().recip() } else { 0.0 };
        let [scale, shift]: [f64; 2] = [2, 3].map(|row| saved[row * channel_count + channel].into());
        let values = [mean, inverse_std, inverse_std * scale, shift, squared_deviations / (divisor - 1.0).max(1.0)];
        for (row, &value) in values[..saved_row_count].iter().enumerate() {
            saved[row * channel_count + channel] = A::from_f64(value);
        }
    }

    let output = normalize_rows(threads, features, saved, normalization)?;
    if let StatisticsUse::Update(Some(running)) = statistics_use {
        update_running_statistics::<A>(running, row_count.saturating_sub(1), &moments)?;
    }
    Ok((output, statistics))
}

pub(super) fn recompute<A: Accumulator>(
    threads: &dyn CpuContext,
    [features, saved]: [TensorView; 2],
    normalization: &FusedNormalization,
) -> Result<Tensor> {
    normalize_rows(threads, features, saved.typed::<A>()?.as_slice()?, normalization)
}

fn normalize_rows<A: Accumulator>(
    threads: &dyn CpuContext,
    features: TensorView,
    saved: &[A],
    normalization: &FusedNormalization,
) -> Result<Tensor> {
    let (partition, x) = (RowPartition::new(features.shape_array()), MatrixView::new(features)?);
    let (is_complete, relu) = select_relu(normalization);
    let [mean, _, factor, shift] = &partition.repeat_statistics(saved)?;
    let residual = normalization.residual.map(MatrixView::new).transpose()?;

    partition.fill_matrix(threads, x.dtype, |scratch: &mut Vec<A>, rows, values: &mut [MaybeUninit<A>]| {
        let values = dispatch!({
            let (x, [mean, factor, shift]) = (
                &read_chunk(&x, rows.clone(), scratch)[..values.len()],
                get_prefixes([mean, factor, shift], values.len()),
            );
            init_with(
                values,
                #[inline(always)]
                |index| {
                    let y = normalize(x[index] - mean[index], factor[index], shift[index]);
                    apply_relu_mask(relu, y, y)
                },
            )
        });
        if !is_complete {
            add_residual(&residual, rows, scratch, values);
            normalization.activation.apply(values);
        }
        values
    })
}

/// Returns the gradient of the activation's input. `statistics` is the result of [`RowPartition::repeat_statistics`].
fn compute_activation_gradient<A: Accumulator>(
    threads: &dyn CpuContext,
    partition: RowPartition,
    [g, x]: [MatrixView; 2],
    [mean, _, factor, shift]: &[Vec<A>; BATCH_NORM_SAVED_ROWS],
    normalization: &FusedNormalization,
) -> Result<Tensor> {
    let residual = normalization.residual.map(MatrixView::new).transpose()?;
    partition.fill_matrix(
        threads,
        x.dtype,
        |[scratch, inputs]: &mut [Vec<A>; 2], rows, values: &mut [MaybeUninit<A>]| {
            inputs.clear();
            let operands = dispatch!(read_chunk(&x, rows.clone(), scratch)).iter().zip(mean).zip(factor).zip(shift);
            inputs.extend(operands.map(|(((&x, &mean), &factor), &shift)| normalize(x - mean, factor, shift)));
            add_residual(&residual, rows.clone(), scratch, inputs);
            let values = values.write_copy_of_slice(dispatch!(read_chunk(&g, rows, scratch)));
            normalization.activation.apply_gradient(inputs, values);
            values
        },
    )
}

pub(super) fn sum_products<A: Accumulator>(
    threads: &dyn CpuContext,
    [gradient, features]: [TensorView; 2],
    dtype: DType,
) -> Result<[Tensor; 2]> {
    let (partition, g, x) =
        (RowPartition::new(features.shape_array()), MatrixView::new(gradient)?, MatrixView::new(features)?);
    let sums = partition.sum_rows(threads, |[x_scratch, g_scratch]: &mut [Vec<A>; 2], rows, weighted_sum, sum| {
        dispatch!({
            let operands = read_chunk(&x, rows.clone(), x_scratch).iter().zip(read_chunk(&g, rows, g_scratch));
            for (((&x, &g), weighted_sum), sum) in operands.zip(weighted_sum).zip(sum) {
                let g: f64 = g.into();
                *weighted_sum += g * x.into();
                *sum += g;
            }
        })
    })?;
    let to_vector =
        |index: usize| make_vector(threads, dtype, &try_collect(sums.iter().map(|sums| A::from_f64(sums[index])))?);
    Ok([to_vector(0)?, to_vector(1)?])
}

pub(super) fn backward<A: Accumulator>(
    threads: &dyn CpuContext,
    [gradient, features, saved]: [TensorView; 3],
    normalization: &FusedNormalization,
    parameter_dtype: DType,
) -> Result<NormGradients> {
    let (partition, g, x) =
        (RowPartition::new(features.shape_array()), MatrixView::new(gradient)?, MatrixView::new(features)?);
    let statistics @ [mean, inverse_std, factor, shift] =
        &partition.repeat_statistics(saved.typed::<A>()?.as_slice()?)?;
    let (is_complete, relu) = select_relu(normalization);
    let inner_gradient = (!is_complete)
        .then(|| compute_activation_gradient(threads, partition, [g, x], statistics, normalization))
        .transpose()?;
    let g = inner_gradient.as_ref().map_or(Ok(g), |gradient| MatrixView::new(gradient.erased()))?;
    let sums =
        partition.sum_rows(threads, |[x_scratch, g_scratch]: &mut [Vec<A>; 2], rows, gradient_sum, weighted_sum| {
            dispatch!({
                let (x, len) = (read_chunk(&x, rows.clone(), x_scratch), rows.len() * partition.channel_count);
                let (x, g, [mean, factor, shift]) =
                    (&x[..len], &read_chunk(&g, rows, g_scratch)[..len], get_prefixes([mean, factor, shift], len));
                let (gradient_sum, weighted_sum) = (&mut gradient_sum[..len], &mut weighted_sum[..len]);
                for index in 0..len {
                    let deviation = x[index] - mean[index];
                    let g: f64 =
                        apply_relu_mask(relu, normalize(deviation, factor[index], shift[index]), g[index]).into();
                    gradient_sum[index] += g;
                    weighted_sum[index] += g * deviation.into();
                }
            })
        })?;

    let map_channels = |value: &dyn Fn([f64; 2], f64) -> f64| -> Result<Vec<A>> {
        try_collect(
            sums.iter().zip(inverse_std).map(|(&sums, &inverse_std)| A::from_f64(value(sums, inverse_std.into()))),
        )
    };
    // Frozen statistics do not depend on the features.
    let average = |sum: f64| if normalization.frozen.is_some() { 0.0 } else { sum / partition.row_count as f64 };
    let offset = &try_repeat(&map_channels(&|[gradient_sum, _], _| average(gradient_sum))?, partition.rows_per_chunk)?;
    let slope = &try_repeat(
        &map_channels(&|[_, weighted_sum], inverse_std| average(weighted_sum * inverse_std * inverse_std))?,
        partition.rows_per_chunk,
    )?;
    let output = partition.fill_matrix(
        threads,
        x.dtype,
        |[x_scratch, g_scratch]: &mut [Vec<A>; 2], rows, values: &mut [MaybeUninit<A>]| {
            dispatch!({
                let (x, g) = (
                    &read_chunk(&x, rows.clone(), x_scratch)[..values.len()],
                    &read_chunk(&g, rows, g_scratch)[..values.len()],
                );
                let [mean, factor, shift, offset, slope] =
                    get_prefixes([mean, factor, shift, offset, slope], values.len());
                init_with(
                    values,
                    #[inline(always)]
                    |index| {
                        let deviation = x[index] - mean[index];
                        let g = apply_relu_mask(relu, normalize(deviation, factor[index], shift[index]), g[index]);
                        (g - offset[index] - deviation * slope[index]) * factor[index]
                    },
                )
            })
        },
    )?;
    let scale = map_channels(&|[_, weighted_sum], inverse_std| weighted_sum * inverse_std)?;
    Ok(NormGradients {
        features: output,
        residual: inner_gradient.filter(|_| normalization.residual.is_some()),
        scale: make_vector(threads, parameter_dtype, &scale)?,
        shift: make_vector(threads, parameter_dtype, &map_channels(&|[gradient_sum, _], _| gradient_sum)?)?,
    })
}
