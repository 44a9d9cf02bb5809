//! Reference reductions over groups of rows, for pooling and scatter.

use fastrand::Rng;
use ndarray::{Array2, ArrayView1, Axis};
use sparsevox::ops::Reduce;

pub fn reduce_groups(x: &Array2<f64>, groups: &[Vec<usize>], reduction: Reduce) -> Array2<f64> {
    let reduce_column = |values: ArrayView1<f64>| match reduction {
        _ if values.is_empty() => 0.0,
        Reduce::Sum => values.sum(),
        Reduce::Mean => values.sum() / values.len() as f64,
        Reduce::Max => values.fold(f64::MIN, |max, &value| max.max(value)),
    };
    Array2::from_shape_fn((groups.len(), x.ncols()), |(row, c)| {
        reduce_column(x.column(c).select(Axis(0), &groups[row]).view())
    })
}

pub fn compute_reduction_gradient(
    x: &Array2<f64>,
    g: &Array2<f64>,
    groups: &[Vec<usize>],
    reduction: Reduce,
    include_all_ties: bool,
) -> Array2<f64> {
    let (mut dx, reduced) = (Array2::zeros(x.dim()), reduce_groups(x, groups, reduction));
    for ((row, c), &gradient) in g.indexed_iter() {
        let recipients =
            groups[row].iter().filter(|&&member| reduction != Reduce::Max || x[[member, c]] == reduced[[row, c]]);
        for &member in recipients.take(if reduction == Reduce::Max && !include_all_ties { 1 } else { usize::MAX }) {
            dx[[member, c]] += if reduction == Reduce::Mean { gradient / groups[row].len() as f64 } else { gradient };
        }
    }
    dx
}

/// Returns a matrix with few distinct values, so that maxima have ties.
pub fn make_quantized_values(rng: &mut Rng, shape: (usize, usize)) -> Array2<f64> {
    Array2::from_shape_simple_fn(shape, || f64::from(rng.i8(-9..4)) / 8.0)
}
