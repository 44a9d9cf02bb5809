//! The gradients of channel reductions and normalizations, against finite differences.

use fastrand::Rng;
use ndarray::{Array1, Array2, ArrayView1, Axis, array};
use sparsevox::{
    Context, DType, Result, Tensor,
    ops::{self, Activation, ChannelGroups, ChannelNorm, ChannelReduce},
};

use crate::support::{
    assertions::{assert_error_contains, assert_gradient_close},
    conv_reference::apply_activation,
    gradients::{differentiate_loss, upload_padded},
    tensors::{make_random_values, to_device, to_f64, upload},
};

trials! {
    with_seeds: normalization_gradients_match_finite_differences;
    cpu_and_gpu: reduction_gradients_select_the_first_extremum;
}

fn normalize_group(x: ArrayView1<f64>, norm: ChannelNorm, epsilon: f64) -> Array1<f64> {
    match norm {
        ChannelNorm::Layer => (&x - x.mean().unwrap()) / (x.var(0.0) + epsilon).sqrt(),
        ChannelNorm::Rms => &x / (x.dot(&x) / x.len() as f64 + epsilon).sqrt(),
        ChannelNorm::L2 => &x / x.dot(&x).sqrt().max(epsilon),
        ChannelNorm::L1 => &x / x.abs().sum().max(epsilon),
        ChannelNorm::Softmax => x.exp() / x.exp().sum(),
        ChannelNorm::LogSoftmax => &x - x.exp().sum().ln(),
    }
}

fn normalization_gradients_match_finite_differences(context: Context, rng: &mut Rng) -> Result<()> {
    use ChannelNorm::*;
    let seed = rng.get_seed() as usize;
    let (norm, dtype, has_affine) =
        ([Layer, Rms, L2, L1, Softmax, LogSoftmax][seed % 6], DType::FLOATS[seed % 4], seed % 5 != 1);
    let (size, stride, outer_count) = [(96, 1, 1), (5, 3, 2), (20, 1, 2), (3, 1, 4), (67, 2, 1)][seed % 5];
    let (groups, shape) = (ChannelGroups { size, stride }, (3, size * stride * outer_count));
    let activation = [Activation::None, Activation::Gelu, Activation::Silu][seed / 2 % 3];
    // Some groups of three channels have a norm below `epsilon`.
    let epsilon = if size == 3 { 1.1 } else { 1e-3 };
    let [x, g] = [(); 2].map(|()| make_random_values(rng, dtype, shape));
    let [scale, shift] = [1.0, 0.0].map(|default| match has_affine {
        true => make_random_values(rng, dtype, shape.1),
        false => Array1::from_elem(shape.1, default),
    });
    let compute_loss = |x: &Array2<f64>, scale: &Array1<f64>, shift: &Array1<f64>| {
        let mut normalized = x.to_shape((shape.0 * outer_count, size, stride)).unwrap().into_owned();
        normalized
            .lanes_mut(Axis(1))
            .into_iter()
            .for_each(|mut group| normalize_group(group.view(), norm, epsilon).move_into(&mut group));
        let output = (normalized.into_shape_with_order(shape).unwrap() * scale + shift)
            .mapv(|y| apply_activation(activation, y));
        (output * &g).sum()
    };

    let [input, gradient] = [&x, &g].map(|values| upload_padded(context, dtype, values, 2).unwrap());
    let vectors = [&scale, &shift].map(|values| to_device(context, dtype.accumulator(), values).unwrap());
    let (affine, row_count) = (has_affine.then(|| vectors.each_ref().map(Tensor::erased)), upload(context, &[3], &[])?);
    let (input, gradient, row_count) = (input.erased(), gradient.erased(), Some(row_count.erased()));
    let (input_gradient, vector_gradients) = ops::normalize_channels_gradient(
        context, gradient, input, groups, norm, epsilon, affine, activation, row_count,
    )?;
    let label = format!("{dtype} {norm:?} of {groups:?} with {activation:?}");
    let expected = differentiate_loss(&x, |x| compute_loss(x, &scale, &shift));
    assert_gradient_close(context, &label, &input_gradient.slice(0, 0..3)?, &expected, 1.0);
    assert_eq!(vector_gradients.is_some(), has_affine);
    let expected = [
        differentiate_loss(&scale, |scale| compute_loss(&x, scale, &shift)),
        differentiate_loss(&shift, |shift| compute_loss(&x, &scale, shift)),
    ];
    for (actual, expected) in vector_gradients.iter().flatten().zip(&expected) {
        // Both factors of each term are rounded to `dtype`.
        assert_eq!(actual.dtype(), dtype.accumulator());
        let rounded = to_device(context, dtype, &Array1::from(to_f64(context, actual)?))?;
        assert_gradient_close(context, &format!("vector of {label}"), &rounded, expected, 4.0);
    }
    Ok(())
}

fn reduction_gradients_select_the_first_extremum(context: Context) -> Result<()> {
    let input = to_device(context, DType::F16, &array![[1.0, 5.0, 3.0, 5.0, 0.0, 2.0, 0.0, -1.0]])?;
    let (gradient, groups) =
        (to_device(context, DType::F16, &array![[2.0, 4.0, 6.0, 8.0]])?, ChannelGroups { size: 2, stride: 2 });
    let run = |reduction| ops::reduce_channels_gradient(context, gradient.erased(), input.erased(), groups, reduction);
    for (reduction, expected) in [
        (ChannelReduce::Sum, [2, 4, 2, 4, 6, 8, 6, 8]),
        (ChannelReduce::Mean, [1, 2, 1, 2, 3, 4, 3, 4]),
        (ChannelReduce::Max, [0, 4, 2, 0, 6, 8, 0, 0]),
        (ChannelReduce::Min, [2, 4, 0, 0, 6, 0, 0, 8]),
    ] {
        assert_eq!(to_f64(context, &run(reduction)?)?, expected.map(f64::from), "{reduction:?}");
    }
    assert_error_contains(run(ChannelReduce::Argmax), &["reduction", "Argmax"]);
    Ok(())
}
