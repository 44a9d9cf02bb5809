//! Pruning, merging of duplicates, and ops over different sets of sites, on small literal inputs.

use ndarray::{Array2, Array3};
use sparsevox::{
    BackwardMap, Context, DType, Geometry, KernelMap, Result, Tensor,
    ops::{self, Reduce},
};

use crate::support::{
    assertions::assert_error_contains,
    sites::{download_coords, make_1d_sites},
    tensors::{to_device, to_f64, upload},
};

trials! {
    cpu_and_gpu: prune_preserves_row_order, merge_duplicates_reduces_rows, concat_fills_missing_sites_with_zeros,
        multiply_uses_the_sites_of_its_first_operand, conv_accepts_arbitrary_output_sites;
}

fn upload_matrix(context: Context, width: usize, values: &[f64]) -> Result<Tensor> {
    to_device(context, DType::F32, &Array2::from_shape_vec((values.len() / width, width), values.to_vec()).unwrap())
}

fn prune_preserves_row_order(context: Context) -> Result<()> {
    let (x, sites) = (upload_matrix(context, 1, &[1.0, 2.0, 3.0])?, make_1d_sites(context, &[7, 2, 4], 9)?);
    let prune =
        |mask: &[bool]| ops::prune(context, (x.erased(), &sites), upload(context, mask, &[mask.len()])?.view()?);
    let (y, pruned_sites) = prune(&[true, false, true])?;
    assert_eq!(
        (to_f64(context, &y)?, download_coords(context, &pruned_sites)?),
        (vec![1.0, 3.0], vec![vec![0, 7], vec![0, 4]])
    );
    let mask = upload(context, &[true, false, true], &[3])?;
    assert_eq!(to_f64(context, &ops::prune_gradient(context, y.erased(), mask.view()?)?)?, [1.0, 0.0, 3.0]);
    assert_error_contains(ops::prune_gradient(context, x.erased(), mask.view()?), &["gradient", "[2, _]", "[3, 1]"]);
    assert_error_contains(prune(&[true; 2]), &["mask", "[3]", "[2]"]);
    assert_eq!(prune(&[false; 3])?.0.shape(), [0, 1]);
    Ok(())
}

fn merge_duplicates_reduces_rows(context: Context) -> Result<()> {
    let (x, sites) = (upload_matrix(context, 1, &[-3.0, 2.0, -1.0])?, make_1d_sites(context, &[7, 2, 7], 9)?);
    let (input, gradient) = ((x.erased(), &sites), upload_matrix(context, 1, &[10.0, 100.0])?);
    for (reduction, values, expected_gradient) in [
        (Reduce::Sum, [2.0, -4.0], [100.0, 10.0, 100.0]),
        (Reduce::Mean, [2.0, -2.0], [50.0, 10.0, 50.0]),
        (Reduce::Max, [2.0, -1.0], [0.0, 10.0, 100.0]),
    ] {
        let (y, merged) = ops::merge_duplicates(context, input, reduction)?;
        assert_eq!(
            (to_f64(context, &y)?, download_coords(context, &merged)?),
            (values.into(), vec![vec![0, 2], vec![0, 7]])
        );
        let result =
            ops::merge_duplicates_gradient(context, gradient.erased(), input, (y.erased(), &merged), reduction)?;
        assert_eq!(to_f64(context, &result)?, expected_gradient, "{reduction:?}");
    }
    Ok(())
}

fn concat_fills_missing_sites_with_zeros(context: Context) -> Result<()> {
    let (a, a_sites) = (upload_matrix(context, 1, &[1.0, 2.0, 3.0])?, make_1d_sites(context, &[7, 2, 7], 9)?);
    let (b, b_sites) = (upload_matrix(context, 2, &[4.0, 5.0, 6.0, 7.0])?, make_1d_sites(context, &[4, 2], 9)?);
    let (y, union) = ops::concat(context, &[(a.erased(), &a_sites), (b.erased(), &b_sites)])?;
    assert_eq!(download_coords(context, &union)?, [[0, 2], [0, 4], [0, 7]]);
    assert_eq!(to_f64(context, &y)?, [2.0, 6.0, 7.0, 0.0, 4.0, 5.0, 1.0, 0.0, 0.0]);
    let run_backward =
        |channels, sites| ops::resample_gradient(context, (y.erased().slice(1, channels)?, &union), sites);
    assert_eq!(to_f64(context, &run_backward(0..1, &a_sites)?)?, [1.0, 2.0, 0.0]);
    assert_eq!(to_f64(context, &run_backward(1..3, &b_sites)?)?, [4.0, 5.0, 6.0, 7.0]);
    assert_error_contains(ops::concat(context, &[(a.erased(), &b_sites)]), &["inputs", "[2, _]", "[3, 1]"]);
    assert_error_contains(ops::concat::<f32>(context, &[]), &["at least one"]);
    Ok(())
}

fn multiply_uses_the_sites_of_its_first_operand(context: Context) -> Result<()> {
    let (x, x_sites) = (upload_matrix(context, 1, &[2.0, 3.0, 5.0])?, make_1d_sites(context, &[7, 2, 7], 9)?);
    let (y, y_sites) = (upload_matrix(context, 1, &[11.0, 13.0])?, make_1d_sites(context, &[4, 7], 9)?);
    let (a, b, gradient) =
        ((x.erased(), &x_sites), (y.erased(), &y_sites), upload_matrix(context, 1, &[1.0, 10.0, 100.0])?);
    assert_eq!(to_f64(context, &ops::multiply(context, a, b)?)?, [26.0, 0.0, 65.0]);
    let [a_gradient, b_gradient] = ops::multiply_gradient(context, gradient.erased(), a, b)?;
    assert_eq!(
        (to_f64(context, &a_gradient)?, to_f64(context, &b_gradient)?),
        (vec![13.0, 0.0, 1300.0], vec![0.0, 502.0])
    );
    let two_channels = upload_matrix(context, 2, &[0.0; 4])?;
    assert_error_contains(ops::multiply(context, a, (two_channels.erased(), &y_sites)), &["b: ", "[3, 1]", "[3, 2]"]);
    Ok(())
}

fn conv_accepts_arbitrary_output_sites(context: Context) -> Result<()> {
    let (x, weight) =
        (upload_matrix(context, 1, &[1.0, 10.0])?, Array3::from_shape_fn((1, 3, 1), |(_, tap, _)| 1.0 + tap as f64));
    let (input, target_sites, weight) = (
        make_1d_sites(context, &[1, 2], 9)?,
        make_1d_sites(context, &[3, 8, 0, 3], 9)?,
        to_device(context, DType::F32, &weight)?,
    );
    let map = KernelMap::new(context, &input, &target_sites, &Geometry::submanifold(&[3])?)?;
    let y = ops::conv(context, x.erased(), weight.erased(), &map, &Default::default())?;
    assert_eq!(to_f64(context, &y)?, [10.0, 0.0, 3.0, 10.0]);
    let x_gradient = ops::conv_input_gradient(context, y.erased(), weight.erased(), &BackwardMap::new(context, &map)?)?;
    assert_eq!(to_f64(context, &x_gradient)?, [9.0, 20.0]);
    Ok(())
}
