//! 8-bit values on the CPU. A convolution runs in a float dtype in which the sums of their products are exact.

use super::{Precision, QuantizedEpilogue, QuantizedFormat, Requantization};
use crate::{
    base::{DType, Result, host_memory::try_resize},
    copy::make_contiguous_aligned,
    cpu::{CpuContext, simd::dispatch},
    launch::Context,
    ops::cpu::{Accumulator, MatrixView, fill_rows, from_accumulator, get_rows_per_task},
    tensor::{Tensor, TensorView},
};

/// Reads the rows of a contiguous tensor of floats or of 8-bit values, without their scale.
struct RowReader<'a> {
    matrix: MatrixView<'a>,
    /// The value of each byte, for an 8-bit dtype.
    table: Option<[f32; 256]>,
}

impl<'a> RowReader<'a> {
    fn new(view: TensorView<'a>) -> Result<Self> {
        let make_table = |precision: Precision| std::array::from_fn(|byte| precision.decode_value(byte as u8));
        Ok(Self { matrix: MatrixView::new(view)?, table: Precision::from_dtype(view.dtype()).map(make_table) })
    }

    fn read_row(&self, row: usize, values: &mut [f32]) {
        let Some(table) = &self.table else { return self.matrix.read(row, values) };
        let bytes = self.matrix.get_bytes(row * self.matrix.width, values.len());
        let pairs = values.iter_mut().zip(bytes);
        match self.matrix.dtype {
            DType::I8 => dispatch!(pairs.for_each(|(value, &byte)| *value = Precision::Int8.decode_value(byte))),
            _ => pairs.for_each(|(value, &byte)| *value = table[usize::from(byte)]),
        }
    }
}

/// Returns the row count and the width of `view` as a matrix of its last axis, which must not be empty.
fn get_matrix_shape(view: TensorView) -> [usize; 2] {
    let width = view.shape()[view.shape().len() - 1];
    [view.layout().len() / width, width]
}

/// Returns a matrix of `dtype`, whose rows `fill(row, values, scratch)` computes. An 8-bit dtype uses `multiplier`.
fn write_rows(
    threads: &dyn CpuContext,
    (dtype, multiplier): (DType, f32),
    [row_count, width]: [usize; 2],
    fill: impl Fn(usize, &mut [f32], &mut [f32]) + Sync,
) -> Result<Tensor> {
    let mut output = Tensor::zeros(&Context::Cpu(threads), dtype, &[row_count, width])?;
    let (rows_per_task, row_bytes) = (get_rows_per_task(width), width * dtype.size());
    let tasks = output.erased_mut()?.into_bytes()?.chunks_mut(rows_per_task * row_bytes).enumerate();
    threads.try_for_each(tasks, |buffer: &mut Vec<f32>, (task, bytes)| {
        try_resize(buffer, 2 * width, 0.0)?;
        let (values, scratch) = buffer.split_at_mut(width);
        for (bytes, row) in bytes.chunks_exact_mut(row_bytes).zip(task * rows_per_task..) {
            fill(row, values, scratch);
            match Precision::from_dtype(dtype) {
                Some(precision) => dispatch!(for (byte, value) in bytes.iter_mut().zip(&*values) {
                    *byte = precision.encode_value(value * multiplier);
                }),
                None => from_accumulator(dtype, values, bytes),
            }
        }
        Ok(())
    })?;
    Ok(output)
}

/// `features` must be contiguous.
pub(super) fn quantize_features(
    threads: &dyn CpuContext,
    features: TensorView,
    format: QuantizedFormat,
) -> Result<Tensor> {
    let (reader, target) = (RowReader::new(features)?, (format.precision.dtype(), format.get_multiplier()));
    write_rows(threads, target, get_matrix_shape(features), |row, values, _| reader.read_row(row, values))
}

/// Returns whether both operands are int8, and f32 represents every partial sum of their convolution, in any order.
pub(in crate::ops) fn has_exact_f32_sums(features: TensorView, weight: TensorView) -> bool {
    let [Ok(values), Ok(weights)] = [features, weight].map(|view| view.typed::<i8>()?.as_slice()) else { return false };
    let has_negative_value = dispatch!(values.iter().fold(0, |bits, &value| bits | value) < 0);
    weights.chunks(weights.len() / weight.shape()[0]).all(|channel_weights| {
        let [positive_sum, negative_sum] =
            dispatch!(channel_weights.iter().fold([0i64; 2], |[positive, negative], &weight| {
                [positive + i64::from(weight.max(0)), negative - i64::from(weight.min(0))]
            }));
        let max_weight_sum =
            if has_negative_value { positive_sum + negative_sum } else { positive_sum.max(negative_sum) };
        128 * max_weight_sum <= 1 << f32::MANTISSA_DIGITS
    })
}

/// Returns floats of up to 32 bits, or 8-bit values without their scale, in the dtype of `A`.
pub(in crate::ops) fn decode_values<A: Accumulator>(threads: &dyn CpuContext, view: TensorView) -> Result<Tensor> {
    let contiguous = make_contiguous_aligned(Context::Cpu(threads), view)?;
    let reader = RowReader::new(contiguous.view())?;
    let convert_row = |scratch: &mut Vec<f32>, row, values: &mut [A]| {
        scratch.resize(values.len(), 0.0);
        reader.read_row(row, scratch);
        values.iter_mut().zip(&*scratch).for_each(|(value, &source)| *value = A::from_f64(source.into()));
    };
    fill_rows(threads, A::DTYPE, get_matrix_shape(view), 1, convert_row)?.reshape(view.shape())
}

/// Applies a checked `epilogue` to contiguous f32 or f64 `sums`, with the roundings of `cuda/conv/epilogue.cuh`.
pub(in crate::ops) fn apply_epilogue(
    threads: &dyn CpuContext,
    sums: &Tensor,
    epilogue: &QuantizedEpilogue,
) -> Result<Tensor> {
    let Requantization { output_dtype, output_multiplier, residual_scale } = epilogue.requantization;
    let residual = epilogue.residual.map(|view| make_contiguous_aligned(Context::Cpu(threads), view)).transpose()?;
    let residual = residual.as_ref().map(|residual| RowReader::new(residual.view())).transpose()?;
    let [scales, shifts] = epilogue.affine.map(|vector| vector.typed::<f32>()?.to_vec());
    let (scales, shifts, sum_values) = (scales?, shifts?, MatrixView::new(sums.erased())?);
    let compute_row = |row: usize, values: &mut [f32], scratch: &mut [f32]| {
        match sum_values.as_slice::<f64>() {
            Some(sums) => {
                let sums = &sums[row * values.len()..];
                dispatch!(values.iter_mut().zip(sums).for_each(|(value, &sum)| *value = sum as f32))
            }
            None => sum_values.read(row, values),
        }
        dispatch!(for (value, (&scale, &shift)) in values.iter_mut().zip(scales.iter().zip(&shifts)) {
            // A GPU's sums start from +0.
            *value = (*value + 0.0).mul_add(scale, shift);
        });
        if let Some(residual) = &residual {
            residual.read_row(row, scratch);
            let scale = if residual.table.is_some() { residual_scale } else { 1.0 };
            dispatch!(for (value, term) in values.iter_mut().zip(&*scratch) {
                *value = term.mul_add(scale, *value);
            });
        }
        epilogue.activation.apply(values);
    };
    write_rows(threads, (output_dtype, output_multiplier), get_matrix_shape(sums.erased()), compute_row)?
        .reshape(sums.shape())
}
