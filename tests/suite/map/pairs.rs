//! Conversion between kernel maps and pair lists.

use fastrand::Rng;
use sparsevox::{BackwardMap, Context, DType, KernelMap, Result, indice_pairs, ops};

use crate::support::{
    assertions::assert_error_contains,
    conv_reference::Layer,
    tensors::{download, make_random_values, to_device, to_f64, upload},
};

trials! {
    with_seeds: pair_lists_match_the_dense_reference;
    cpu_and_gpu: invalid_pair_lists_are_rejected;
}

fn pair_lists_match_the_dense_reference(context: Context, rng: &mut Rng) -> Result<()> {
    for _ in 0..2 {
        let layer = Layer::random(rng);
        let ((input, output, map), tap_count) = (layer.build(context)?, layer.tap_count());
        let (pairs, counts) = indice_pairs(context, &input, &output, &layer.to_geometry()?)?;
        let pitch = pairs.shape()[2];
        let (mut expected, mut expected_counts) = (vec![-1; 2 * tap_count * pitch], vec![0; tap_count]);
        for (tap, output_row, input_row) in layer.build_reference().list_pairs() {
            let index = tap * pitch + expected_counts[tap] as usize;
            (expected[index], expected[tap_count * pitch + index]) = (input_row as i32, output_row as i32);
            expected_counts[tap] += 1;
        }
        assert_eq!(download::<i32>(context, counts.erased())?, expected_counts, "{layer:?}");
        assert_eq!(download::<i32>(context, pairs.erased())?, expected, "{layer:?}");

        let rebuilt = KernelMap::from_pairs(context, pairs.view()?, counts.view()?, input.len(), output.len())?;
        let features = to_device(context, DType::F32, &make_random_values(rng, DType::F32, (input.len(), 4)))?;
        let sum_pool = |map| to_f64(context, &ops::pool(context, features.erased(), map, ops::Reduce::Sum)?);
        assert_eq!(sum_pool(&rebuilt)?, sum_pool(&map)?);
    }
    Ok(())
}

fn invalid_pair_lists_are_rejected(context: Context) -> Result<()> {
    let build_map = |pairs: [i32; 4], count| {
        KernelMap::from_pairs(
            context,
            upload(context, &pairs, &[2, 1, 2])?.view()?,
            upload(context, &[count], &[1])?.view()?,
            3,
            2,
        )
    };
    assert_error_contains(build_map([0, 3, 0, 1], 2), &["pairs", "below 3", "(3, 1) in tap 0"]);
    assert_error_contains(build_map([0, 1, 0, -1], 2), &["pairs", "below 2", "(1, -1)"]);
    assert_error_contains(build_map([0, 1, 1, 1], 2), &["pairs", "row 1 twice"]);
    assert_error_contains(build_map([0, 1, 0, 1], 3), &["counts", "0 to 2", "3 for tap 0"]);
    assert_error_contains(build_map([0, 1, 0, 1], -1), &["counts", "-1"]);
    assert_eq!(BackwardMap::new(context, &build_map([2, 99, 1, 99], 1)?)?.pairs(), 1);
    Ok(())
}
