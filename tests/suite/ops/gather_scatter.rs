//! Gather, scatter and the gradient of scatter.

use fastrand::Rng;
use ndarray::Axis;
use sparsevox::{
    Context, DType, Result, Tensor,
    ops::{self, Reduce},
};

use crate::support::{
    assertions::{assert_close, assert_error_contains},
    reduce_reference::{compute_reduction_gradient, make_quantized_values, reduce_groups},
    tensors::{download, make_random_values, to_device, to_f64, upload},
};

trials! {
    with_seeds: scatter_matches_the_reference;
    cpu_and_gpu: gather_copies_any_dtype, invalid_index_is_rejected_before_any_write;
}

fn scatter_matches_the_reference(context: Context, rng: &mut Rng) -> Result<()> {
    let (source_count, row_count) =
        [(0, 3), (1, 1), (500, 700), (9000, 2), (20000, 300), (70000, 66000)][rng.get_seed() as usize % 6];
    let (dtype, channel_count) = (*rng.choice(DType::FLOATS).unwrap(), rng.choice([3, 8]).unwrap());
    // In half of the cases, a third of the indices collide in at most two rows.
    let collision_row_count = if rng.bool() { row_count.min(2) } else { row_count };
    let indices: Vec<i32> = (0..source_count)
        .map(|position| rng.i32(-1..if position % 3 == 0 { collision_row_count } else { row_count } as i32))
        .collect();
    let index = match rng.bool() {
        true => upload(context, &indices, &[source_count]),
        false => upload(context, &indices.iter().map(|&row| i64::from(row)).collect::<Vec<_>>(), &[source_count]),
    }?;
    let mut groups = vec![Vec::new(); row_count];
    indices
        .iter()
        .enumerate()
        .filter(|(_, row)| **row >= 0)
        .for_each(|(source, &row)| groups[row as usize].push(source));
    let (x, g) = (
        make_quantized_values(rng, (source_count, channel_count)),
        make_random_values(rng, dtype, (row_count, channel_count)),
    );
    let (source, gradient) = (to_device(context, dtype, &x)?, to_device(context, dtype, &g)?);
    for reduction in [Reduce::Sum, Reduce::Mean, Reduce::Max] {
        let reduced = ops::scatter(context, source.erased(), index.erased(), row_count, reduction)?;
        assert_close(context, &format!("{reduction:?}"), &reduced, &reduce_groups(&x, &groups, reduction), 1.0);
        let result = ops::scatter_gradient(
            context,
            gradient.erased(),
            source.erased(),
            index.erased(),
            reduced.erased(),
            reduction,
        )?;
        assert_close(
            context,
            &format!("gradient of {reduction:?}"),
            &result,
            &compute_reduction_gradient(&x, &g, &groups, reduction, false),
            1.0,
        );
    }
    let mut target = to_device(context, dtype, &g.t().to_owned())?.permute(&[1, 0])?;
    ops::scatter_add(context, source.erased(), index.erased(), target.erased_mut()?)?;
    assert_close(context, "scatter_add", &target, &(reduce_groups(&x, &groups, Reduce::Sum) + &g), 1.0);
    assert_close(context, "sum_rows", &ops::sum_rows(context, source.erased())?, &x.sum_axis(Axis(0)), 1.0);
    Ok(())
}

fn gather_copies_any_dtype(context: Context) -> Result<()> {
    let rng = &mut Rng::with_seed(0);
    for width in [0, 1, 6, 20, 64] {
        let (bytes, indices): (Vec<u8>, Vec<i64>) =
            ((0..50 * width).map(|_| rng.u8(..)).collect(), (0..3000).map(|_| rng.i64(-1..50)).collect());
        let (source, index) = (upload(context, &bytes, &[50, width])?, upload(context, &indices, &[3000])?);
        let get_row =
            |&row: &i64| if row < 0 { vec![0; width] } else { bytes[row as usize * width..][..width].to_vec() };
        let result = ops::gather(context, source.erased(), index.erased())?;
        assert_eq!(download::<u8>(context, result.erased())?, indices.iter().flat_map(get_row).collect::<Vec<_>>());
    }
    Ok(())
}

fn invalid_index_is_rejected_before_any_write(context: Context) -> Result<()> {
    let (source, mut target) = (upload(context, &[1f32, 2.0], &[2, 1])?, Tensor::zeros(&context, DType::F32, &[2, 1])?);
    for invalid_index in [2, -2, 1 << 32, i64::MIN] {
        let (index, substrings) = (
            upload(context, &[0, invalid_index], &[2])?,
            ["index", "below 2", &format!("{invalid_index} at position 1")],
        );
        assert_error_contains(ops::gather(context, source.erased(), index.erased()), &substrings);
        assert_error_contains(
            ops::scatter_add(context, source.erased(), index.erased(), target.erased_mut()?),
            &substrings,
        );
    }
    assert_error_contains(
        ops::gather(context, source.erased(), source.erased()),
        &["index", "int32 or int64", "float32"],
    );
    assert_eq!(to_f64(context, &target)?, [0.0; 2]);
    Ok(())
}
