//! 2D pooling, padding and resizing on the CPU.

use super::sampling::{Combination, Sampling};
use crate::{
    base::{
        Result,
        host_memory::{try_filled, try_resize},
    },
    cpu::{CpuContext, simd::dispatch},
    ops::{
        Reduce,
        cpu::{Accumulator, MatrixView, Reducer, fill_rows, get_rows_per_task},
    },
    tensor::{Tensor, TensorView},
};

/// Returns a matrix with a row for each output pixel. `input` must be contiguous.
pub(super) fn resample<A: Accumulator>(
    threads: &dyn CpuContext,
    input: TensorView,
    sampling: &Sampling,
) -> Result<Tensor> {
    let ([batch_size, input_height, input_width, channel_count], matrix) =
        (input.shape_array(), MatrixView::new(input)?);
    let [height, width] = sampling.axes.map(|axis| axis.output_size as usize);
    let get_taps =
        |pixel: usize| [sampling.get_taps::<A>(0, pixel / width % height), sampling.get_taps(1, pixel % width)];
    let cost = get_taps(0).iter().map(|taps| taps.count).product();
    let fill = |(reducer, scratch): &mut (Reducer<A>, Vec<A>), pixel: usize, values: &mut [A]| {
        let ([rows, columns], first_row) = (get_taps(pixel), pixel / (height * width) * input_height);
        let get_source = move |row: usize, column: usize| {
            (first_row + rows.first + row * rows.step) * input_width + columns.first + column * columns.step
        };
        let indices = (0..rows.count).flat_map(|row| (0..columns.count).map(move |column| (row, column)));
        let sources = indices.clone().map(|(row, column)| get_source(row, column));
        dispatch!(match sampling.combination {
            Combination::Copy if rows.count * columns.count == 0 => values.fill(A::from_f64(sampling.fill_value)),
            Combination::Copy => matrix.read(get_source(0, 0), values),
            Combination::Max => {
                let (maxima, _) = reducer.accumulate_rows(Reduce::Max, matrix, sources);
                values.iter_mut().zip(maxima).for_each(|(value, &maximum)| *value = A::from_f64(maximum));
            }
            Combination::Mean => {
                let (totals, _) = reducer.accumulate_rows(Reduce::Sum, matrix, sources);
                let divisor = (rows.divisor * columns.divisor) as f64;
                values.iter_mut().zip(totals).for_each(|(value, total)| *value = A::from_f64(total / divisor));
            }
            Combination::Interpolate => {
                values.fill(A::zero());
                for (row, column) in indices {
                    let weight = rows.get_weight(row) * columns.get_weight(column);
                    let source = matrix.get_row(get_source(row, column), scratch);
                    values.iter_mut().zip(source).for_each(|(value, &x)| *value += weight * x);
                }
            }
        })
    };
    fill_rows(threads, input.dtype(), [batch_size * height * width, channel_count], usize::max(cost, 1), fill)
}

/// Returns the input pixel that each element of a maximum selects: the last NaN, or else the first maximum.
fn find_maxima<A: Accumulator>(threads: &dyn CpuContext, input: TensorView, sampling: &Sampling) -> Result<Vec<u32>> {
    let ([batch_size, input_height, input_width, channel_count], matrix) =
        (input.shape_array(), MatrixView::new(input)?);
    let [height, width] = sampling.axes.map(|axis| axis.output_size as usize);
    let mut selected = try_filled(u32::MAX, (batch_size * height * width).saturating_mul(channel_count))?;
    let (pixels_per_task, pitch) = (get_rows_per_task(channel_count), channel_count.max(1));
    let tasks = selected.chunks_mut(pixels_per_task * pitch).enumerate();
    threads.try_for_each(tasks, |[maxima, scratch]: &mut [Vec<A>; 2], (task, selected)| {
        try_resize(maxima, channel_count, A::zero()).and(matrix.reserve_scratch(1, scratch))?;
        for (pixel, selected) in (task * pixels_per_task..).zip(selected.chunks_mut(pitch)) {
            let (rows, columns) =
                (sampling.get_taps::<A>(0, pixel / width % height), sampling.get_taps::<A>(1, pixel % width));
            for tap in 0..rows.count * columns.count {
                let row = pixel / (height * width) * input_height + rows.first + tap / columns.count * rows.step;
                let source = row * input_width + columns.first + tap % columns.count * columns.step;
                for ((maximum, selected), &x) in
                    maxima.iter_mut().zip(&mut *selected).zip(matrix.get_row(source, scratch))
                {
                    if tap == 0 || x > *maximum || x.is_nan() {
                        (*maximum, *selected) = (x, source as u32);
                    }
                }
            }
        }
        Ok(())
    })?;
    Ok(selected)
}

/// Returns a matrix with a row for each input pixel. The tensors must be contiguous, and a maximum requires `input`.
pub(super) fn compute_gradient<A: Accumulator>(
    threads: &dyn CpuContext,
    gradient: TensorView,
    input: Option<TensorView>,
    sampling: &Sampling,
) -> Result<Tensor> {
    let ([batch_size, height, width, channel_count], matrix) = (gradient.shape_array(), MatrixView::new(gradient)?);
    let [input_height, input_width] = sampling.axes.map(|axis| axis.input_size as usize);
    let selected = input.map(|input| find_maxima::<A>(threads, input, sampling)).transpose()?;
    let list_readers = |axis, index| {
        let get_reader = move |reader| Some((reader, sampling.get_reader_weight::<A>(axis, reader, index)?));
        sampling.find_readers::<A>(axis, index).filter_map(get_reader)
    };
    let fill = |scratch: &mut Vec<A>, pixel: usize, values: &mut [A]| {
        values.fill(A::zero());
        let (first_row, columns) =
            (pixel / (input_height * input_width) * height, list_readers(1, pixel % input_width));
        for (row, row_weight) in list_readers(0, pixel / input_width % input_height) {
            for (column, column_weight) in columns.clone() {
                let reader = (first_row + row) * width + column;
                for (channel, (value, &gradient)) in values.iter_mut().zip(matrix.get_row(reader, scratch)).enumerate()
                {
                    if selected
                        .as_ref()
                        .is_none_or(|selected| selected[reader * channel_count + channel] == pixel as u32)
                    {
                        *value += row_weight * column_weight * gradient;
                    }
                }
            }
        }
    };
    fill_rows(threads, gradient.dtype(), [batch_size * input_height * input_width, channel_count], 4, fill)
}
