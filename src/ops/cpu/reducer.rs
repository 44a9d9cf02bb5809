//! Row reductions for pooling and scatter.

use super::{Accumulator, MatrixView, RowScratch};
use crate::{
    base::{Result, host_memory::reserve_total},
    cpu::simd::dispatch,
    ops::Reduce,
};

/// Reduces rows in f64, which limits the rounding error of long reductions.
#[derive(Default)]
pub(in crate::ops) struct Reducer<A> {
    totals: Vec<f64>,
    scratch: Vec<A>,
}

impl<A: Accumulator> RowScratch for Reducer<A> {
    fn reserve_elements(&mut self, len: usize) -> Result<()> {
        reserve_total(&mut self.totals, len).and_then(|()| reserve_total(&mut self.scratch, len))
    }
}

impl<A: Accumulator> Reducer<A> {
    /// Returns the sum or the maximum of the rows at `row_indices`, and their count.
    #[inline(always)]
    pub fn accumulate_rows(
        &mut self,
        reduction: Reduce,
        matrix: MatrixView,
        row_indices: impl Iterator<Item = usize>,
    ) -> (&[f64], u32) {
        self.totals.clear();
        self.totals.resize(matrix.width, if reduction == Reduce::Max { f64::NEG_INFINITY } else { 0.0 });
        let mut row_count = 0;
        for row in row_indices {
            let pairs =
                self.totals.iter_mut().zip(matrix.get_row(row, &mut self.scratch).iter().map(|&value| value.into()));
            match reduction {
                Reduce::Max => pairs.for_each(|(maximum, x): (_, f64)| {
                    *maximum = if (x > *maximum) | x.is_nan() { x } else { *maximum }
                }),
                _ => pairs.for_each(|(total, x)| *total += x),
            }
            row_count += 1;
        }
        (&self.totals, row_count)
    }

    /// Writes the reduction of the rows at `row_indices` to `result`.
    pub fn reduce(
        &mut self,
        reduction: Reduce,
        matrix: MatrixView,
        row_indices: impl Iterator<Item = usize>,
        result: &mut [A],
    ) {
        dispatch!({
            let (totals, row_count) = self.accumulate_rows(reduction, matrix, row_indices);
            let pairs = result.iter_mut().zip(totals);
            match (row_count, reduction) {
                (0, _) => result.fill(A::zero()),
                (_, Reduce::Mean) => {
                    pairs.for_each(|(result, total)| *result = A::from_f64(total / f64::from(row_count)))
                }
                _ => pairs.for_each(|(result, &total)| *result = A::from_f64(total)),
            }
        })
    }
}
