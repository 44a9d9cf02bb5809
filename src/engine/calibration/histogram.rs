//! The distribution of a node's magnitudes, and the range that quantizes it.

use rayon::prelude::*;

use crate::{
    base::{DType, Result},
    launch::Context,
    ops::{Precision, QuantizedFormat, convert_dtype},
    tensor::TensorView,
};

/// The low bits of an f32 that do not select its bin. A bin spans less than 1% of its values.
const IGNORED_BITS: u32 = 16;
/// The number of bins, including those of infinity and NaN.
const BIN_COUNT: usize = 1 << (31 - IGNORED_BITS);
/// The fraction of the nonzero values that saturate in int8. `docs/benchmarks.md` compares it with other methods.
const INT8_SATURATED_FRACTION: f64 = 1e-4;
/// The ratio of an fp8 range to the maximum magnitude. The relative error of a float does not depend on its scale.
const FP8_HEADROOM: f32 = 2.0;
/// The elements that one task converts and counts.
const TASK_ELEMENTS: usize = 1 << 20;

fn get_bin(value: f32) -> usize {
    (value.abs().to_bits() >> IGNORED_BITS) as usize
}

/// Returns the lowest magnitude of `bin`.
fn get_bin_start(bin: usize) -> f32 {
    f32::from_bits((bin as u32) << IGNORED_BITS)
}

/// The counts are integers in fixed bins, so they do not depend on the order of the values or of the frames.
#[derive(Clone)]
pub(super) struct Histogram {
    counts: Vec<u64>,
}

impl Default for Histogram {
    fn default() -> Self {
        Self { counts: vec![0; BIN_COUNT] }
    }
}

impl Histogram {
    /// Counts the values of a host `matrix` of floats.
    pub fn from_matrix(matrix: TensorView) -> Result<Self> {
        let [row_count, channel_count] = matrix.shape_array();
        let rows_per_task = TASK_ELEMENTS.div_ceil(channel_count);
        let count_rows = |task: usize| -> Result<Self> {
            let rows = matrix.slice(0, task * rows_per_task..row_count.min((task + 1) * rows_per_task))?;
            let (values, mut histogram) = (convert_dtype(Context::CPU, rows, DType::F32)?, Self::default());
            values.as_slice()?.iter().for_each(|&value| histogram.counts[get_bin(value)] += 1);
            Ok(histogram)
        };
        let tasks = (0..row_count.div_ceil(rows_per_task)).into_par_iter();
        tasks.map(count_rows).try_reduce(Self::default, |mut total, part| {
            total.add_counts(&part);
            Ok(total)
        })
    }

    pub fn add_counts(&mut self, other: &Self) {
        self.counts.iter_mut().zip(&other.counts).for_each(|(count, other)| *count += other);
    }

    pub fn is_finite(&self) -> bool {
        self.counts[get_bin(f32::INFINITY)..].iter().all(|&count| count == 0)
    }

    /// Returns the end of the lowest bin above which at most `fraction` of the nonzero values lie, or `None` if all
    /// values are zero.
    fn find_upper_quantile(&self, fraction: f64) -> Option<f32> {
        let (limit, mut count) = ((self.counts[1..].iter().sum::<u64>() as f64 * fraction) as u64, 0);
        let bin = (1..BIN_COUNT).rfind(|&bin| {
            count += self.counts[bin];
            count > limit
        });
        bin.map(|bin| get_bin_start(bin + 1))
    }

    /// Returns the format for these values, which must be finite, or `None` if all are zero.
    pub fn select_format(&self, precision: Precision) -> Option<QuantizedFormat> {
        let range = match precision {
            Precision::Int8 => self.find_upper_quantile(INT8_SATURATED_FRACTION)?,
            Precision::Fp8 => FP8_HEADROOM * self.find_upper_quantile(0.0)?,
        };
        Some(QuantizedFormat::new(precision, range))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn select_range(values: &[f32], precision: Precision) -> Result<Option<f32>> {
        let histogram = Histogram::from_matrix(TensorView::new(values, &[values.len(), 1])?.erase())?;
        Ok(histogram.select_format(precision).map(|format| format.range))
    }

    #[test]
    fn int8_saturates_only_rare_values_and_ignores_zeros() -> Result<()> {
        let values = [vec![0.0; 2 * TASK_ELEMENTS], vec![1.0; 30_000], vec![-3.0; 2], vec![64.0; 2]].concat();
        assert_eq!(select_range(&values, Precision::Int8)?, Some(3.0 + 1.0 / 64.0));
        assert_eq!(select_range(&values, Precision::Fp8)?, Some(129.0));
        assert_eq!(select_range(&[0.0, -0.0], Precision::Int8)?, None);
        assert_eq!(select_range(&[f32::MAX], Precision::Int8)?, Some(1e15));
        Ok(())
    }
}
