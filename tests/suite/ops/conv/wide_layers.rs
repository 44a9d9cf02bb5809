//! Layers whose weights do not stay in shared memory: channel counts that fill no tile, and the accuracy of f32.

use fastrand::Rng;
use ndarray::{Array2, Array3};
use sparsevox::{
    Context, DType, Geometry, KernelMap, Result,
    ops::{self, Epilogue},
};

use super::ungrouped::check_layer;
use crate::support::{
    conv_reference::{Layer, LayerKind},
    sites::{make_1d_sites, make_random_coords},
    tensors::{make_random_values, to_device, to_f64},
};

trials! {
    cpu_and_gpu: partial_tiles_match_the_dense_reference, non_finite_inputs_reach_only_their_neighbors,
        f32_sums_keep_their_accuracy;
}

fn partial_tiles_match_the_dense_reference(context: Context) -> Result<()> {
    use DType::{BF16, F16, F32};
    let rng = &mut Rng::with_seed(0);
    for (dtype, size, channels) in [
        (F16, 3, [40, 72]),
        (BF16, 3, [100, 60]),
        (F16, 1, [136, 8]),
        (F16, 3, [9, 272]),
        (F32, 3, [36, 44]),
        (F32, 1, [67, 104]),
    ] {
        let coords = make_random_coords(rng, 2, &[4, 5, 6], 140, false);
        let layer = Layer::cubic(LayerKind::Submanifold, [size, 1, 0], [4, 5, 6], coords);
        check_layer(context, rng, &layer, dtype, channels)?;
    }
    Ok(())
}

/// Convolves the rows of `x` at `positions` of a 1D grid, with a kernel of size 3.
fn convolve(context: Context, dtype: DType, positions: &[usize], x: &Array2<f64>, w: &Array3<f64>) -> Result<Vec<f64>> {
    let sites = make_1d_sites(context, positions, 100)?;
    let map = KernelMap::new(context, &sites, &sites, &Geometry::submanifold(&[3])?)?;
    let (features, weight) = (to_device(context, dtype, x)?, to_device(context, dtype, w)?);
    to_f64(context, &ops::conv(context, features.erased(), weight.erased(), &map, &Epilogue::default())?)
}

fn non_finite_inputs_reach_only_their_neighbors(context: Context) -> Result<()> {
    let mut x = Array2::ones((4, 72));
    (x[[1, 0]], x[[3, 0]]) = (f64::INFINITY, f64::NAN);
    for dtype in [DType::F16, DType::F32] {
        let sums = convolve(context, dtype, &[0, 3, 4, 7], &x, &Array3::ones((40, 3, 72)))?;
        let expected = [[72.0; 40], [f64::INFINITY; 40], [f64::INFINITY; 40]].concat();
        assert!(sums[..120] == expected && sums[120..].iter().all(|sum| sum.is_nan()), "{dtype}: {sums:?}");
    }
    Ok(())
}

/// All products are positive, so a truncation of the operands or of the sums would bias the result.
fn f32_sums_keep_their_accuracy(context: Context) -> Result<()> {
    let (rng, positions) = (&mut Rng::with_seed(0), Vec::from_iter(0..100));
    let x = make_random_values(rng, DType::F32, (100, 512)).mapv(f64::abs);
    let w = make_random_values(rng, DType::F32, (64, 3, 512)).mapv(f64::abs);
    let expected = convolve(Context::CPU, DType::F64, &positions, &x, &w)?;
    let actual = convolve(context, DType::F32, &positions, &x, &w)?;
    let bias = actual.iter().sum::<f64>() / expected.iter().sum::<f64>() - 1.0;
    assert!(bias.abs() < 8.0 * f64::from(f32::EPSILON), "relative bias {bias}");
    Ok(())
}
