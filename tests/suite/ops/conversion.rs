//! Batched conversion of tensors to another layout and dtype.

use fastrand::Rng;
use ndarray::{ArrayD, Axis};
use sparsevox::{Context, DType, Result, Tensor, ops::convert_tensors};

use crate::support::{
    assertions::{assert_close, assert_error_contains},
    tensors::{make_random_values, to_device, upload},
};

trials! {
    cpu_and_gpu: conversions_match_the_permuted_values, invalid_arguments_are_rejected;
}

/// The first 50 tensors have the same dtypes, which is more than one launch takes.
fn conversions_match_the_permuted_values(context: Context) -> Result<()> {
    const SHAPES: [&[usize]; 8] =
        [&[], &[0, 3], &[7], &[9000], &[70, 3, 65], &[2, 5, 9, 4], &[3, 2, 4, 2, 3], &[1, 66, 1]];
    let (rng, mut cases) = (&mut Rng::with_seed(0), Vec::new());
    for index in 0..80 {
        let shape = SHAPES[index % SHAPES.len()];
        let dtypes =
            [DType::F32, DType::F16].map(|dtype| if index < 50 { dtype } else { *rng.choice(DType::FLOATS).unwrap() });
        let (values, mut axes) = (make_random_values(rng, dtypes[0], shape), (0..shape.len()).collect::<Vec<_>>());
        rng.shuffle(&mut axes);
        let (mut source, mut expected): (_, ArrayD<f64>) =
            (to_device(context, dtypes[0], &values)?.permute(&axes)?, values.permuted_axes(axes));
        if !shape.is_empty() && rng.bool() {
            let axis = rng.usize(..shape.len());
            source = source.flip(axis)?;
            expected.invert_axis(Axis(axis));
        }
        // An offset of one element misaligns the destination.
        let (offset, len) = (rng.usize(..2), expected.len());
        let destination = Tensor::zeros(&context, dtypes[1], &[offset + len])?.slice(0, offset..offset + len)?;
        cases.push((source, destination.reshape(expected.shape())?, expected));
    }
    let views = cases.iter_mut().map(|(source, destination, _)| Ok((source.erased(), destination.erased_mut()?)));
    convert_tensors(context, views.collect::<Result<_>>()?)?;
    for (source, destination, expected) in &cases {
        assert_close(context, &format!("{source:?} to {destination:?}"), destination, expected, 1.0);
    }
    Ok(())
}

fn invalid_arguments_are_rejected(context: Context) -> Result<()> {
    let mut destination = Tensor::zeros(&context, DType::F16, &[2; 6])?;
    let mut convert = |source: Tensor| convert_tensors(context, vec![(source.erased(), destination.erased_mut()?)]);
    assert_error_contains(convert(upload(context, &[0; 64], &[2; 6])?), &["source", "int32"]);
    assert_error_contains(convert(upload(context, &[0f32; 64], &[64])?), &["destination", "shape [64]"]);
    let reversed = upload(context, &[0f32; 64], &[2; 6])?.permute(&[5, 4, 3, 2, 1, 0])?;
    assert_error_contains(convert(reversed), &["source", "at most 5 axes"]);
    Ok(())
}
