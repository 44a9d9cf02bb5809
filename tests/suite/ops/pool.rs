//! Pooling and its gradient.

use fastrand::Rng;
use sparsevox::{
    BackwardMap, Context, DType, Result,
    ops::{self, Reduce},
};

use crate::support::{
    assertions::assert_close,
    conv_reference::Layer,
    reduce_reference::{compute_reduction_gradient, make_quantized_values, reduce_groups},
    tensors::{make_random_values, to_device},
};

trials! {
    with_seeds: pooling_matches_the_dense_reference;
}

fn pooling_matches_the_dense_reference(context: Context, rng: &mut Rng) -> Result<()> {
    let (layer, dtype, channel_count) =
        (Layer::random(rng), *rng.choice(DType::FLOATS).unwrap(), rng.choice([3, 32]).unwrap());
    let (input, output, map) = layer.build(context)?;
    let (mut groups, backward) = (vec![Vec::new(); output.len()], BackwardMap::new(context, &map)?);
    let mut pairs = layer.build_reference().list_pairs();
    pairs.sort_unstable();
    pairs.into_iter().for_each(|(_, output_row, input_row)| groups[output_row].push(input_row));
    let (x, g) = (
        make_quantized_values(rng, (input.len(), channel_count)),
        make_random_values(rng, dtype, (output.len(), channel_count)),
    );
    let (features, gradient) = (to_device(context, dtype, &x)?, to_device(context, dtype, &g)?);
    for reduction in [Reduce::Sum, Reduce::Mean, Reduce::Max] {
        let (pooled, label) = (
            ops::pool(context, features.erased(), &map, reduction)?,
            format!("{reduction:?} over {:?}", layer.to_geometry()?),
        );
        assert_close(context, &label, &pooled, &reduce_groups(&x, &groups, reduction), 1.0);
        let result = ops::pool_gradient(
            context,
            gradient.erased(),
            features.erased(),
            pooled.erased(),
            &map,
            &backward,
            reduction,
        )?;
        assert_close(
            context,
            &format!("gradient of {label}"),
            &result,
            &compute_reduction_gradient(&x, &g, &groups, reduction, true),
            3.0,
        );
    }
    let result = ops::first_max_pool_gradient(context, gradient.erased(), features.erased(), &map, &backward)?;
    let expected = compute_reduction_gradient(&x, &g, &groups, Reduce::Max, false);
    assert_close(
        context,
        &format!("gradient of the first maximum over {:?}", layer.to_geometry()?),
        &result,
        &expected,
        3.0,
    );
    Ok(())
}
