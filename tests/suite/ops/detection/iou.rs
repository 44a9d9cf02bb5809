//! The IoU of rotated boxes.

use std::f64::consts::{FRAC_PI_2, FRAC_PI_4, PI};

use fastrand::Rng;
use ndarray::{Array2, arr2};
use sparsevox::{Context, DType, Result, ops};

use crate::support::{
    assertions::assert_error_contains,
    box_reference::compute_iou,
    tensors::{to_device, to_f64, upload},
};

trials! {
    with_seeds: iou_matches_polygon_clipping;
    cpu_and_gpu: iou_is_exact_for_identical_touching_and_nested_boxes, degenerate_boxes_have_zero_iou,
        iou_rejects_invalid_boxes;
}

fn iou_matches_polygon_clipping(context: Context, rng: &mut Rng) -> Result<()> {
    // Half of the seeds use a lattice, on which many edges and corners coincide.
    let (is_lattice, dtype) = (rng.bool(), rng.choice(DType::FLOATS).copied().unwrap());
    let values = Array2::from_shape_fn((110, 8), |(_, column)| match (column, is_lattice) {
        (0..3, true) => 60.0 + f64::from(rng.u8(..6)) / 2.0,
        (0..3, false) => 60.0 + 6.0 * rng.f64(),
        (3..6, true) => f64::from(rng.u8(1..5)),
        (3..6, false) => 0.05 + 6.0 * rng.f64(),
        (_, true) => f64::from(rng.i8(-4..5)) * FRAC_PI_4,
        (_, false) => 14.0 * rng.f64() - 7.0,
    });
    let columns = to_device(context, dtype, &values.reversed_axes())?;
    let boxes = columns.erased().permute(&[1, 0])?;
    let values = to_f64(context, &boxes.copy_to(context)?)?;
    let (first, second) = (boxes.slice(0, 0..37)?, boxes.slice(0, 30..110)?);
    for (is_3d, ious) in
        [(false, ops::box_iou_bev(context, first, second)?), (true, ops::box_iou_3d(context, first, second)?)]
    {
        assert_eq!((ious.dtype(), ious.shape()), (DType::F32, &[37, 80][..]));
        for (index, actual) in to_f64(context, &ious)?.into_iter().enumerate() {
            // The op rounds f64 boxes to f32.
            let [a, b] = [index / 80, 30 + index % 80]
                .map(|row| values[8 * row..][..7].iter().map(|&value| f64::from(value as f32)).collect::<Vec<_>>());
            let expected = compute_iou(&a, &b, is_3d);
            assert!((actual - expected).abs() < 5e-6, "{a:?} and {b:?}: {actual}, expected {expected}");
        }
    }
    Ok(())
}

fn iou_is_exact_for_identical_touching_and_nested_boxes(context: Context) -> Result<()> {
    let compute = |first: [f64; 7], second: [f64; 7]| -> Result<f64> {
        let boxes = to_device(context, DType::F32, &arr2(&[first, second]))?;
        Ok(to_f64(context, &ops::box_iou_3d(context, boxes.erased(), boxes.erased())?)?[1])
    };
    let (rotated, aligned) = ([71.3, -40.9, 0.3, 4.7, 1.9, 1.6, 0.7], [0.0, 0.0, 0.0, 4.0, 2.0, 2.0, 0.0]);
    assert_eq!(compute(rotated, rotated)?, 1.0);
    assert_eq!(compute(aligned, [4.0, 0.0, 0.0, 4.0, 2.0, 2.0, 0.0])?, 0.0);
    assert_eq!(compute(aligned, [4.0, 2.0, 0.0, 4.0, 2.0, 2.0, 0.0])?, 0.0);
    assert_eq!(compute(aligned, [0.0, 0.0, 2.0, 4.0, 2.0, 2.0, 0.0])?, 0.0);
    assert_eq!(compute(aligned, [1.0, 0.0, 0.0, 2.0, 2.0, 1.0, 0.0])?, 0.25);
    for equivalent in [[0.0, 0.0, 0.0, 4.0, 2.0, 2.0, PI], [0.0, 0.0, 0.0, 2.0, 4.0, 2.0, FRAC_PI_2]] {
        assert!((1.0 - 1e-6..=1.0).contains(&compute(aligned, equivalent)?));
    }
    Ok(())
}

fn degenerate_boxes_have_zero_iou(context: Context) -> Result<()> {
    let mut boxes = vec![[0.0f32, 0.0, 0.0, 4.0, 2.0, 2.0, 0.3]];
    for column in 0..7 {
        let sizes: &[f32] = if (3..6).contains(&column) { &[0.0, -1.0] } else { &[] };
        for &value in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY].iter().chain(sizes) {
            boxes.push(std::array::from_fn(|index| if index == column { value } else { boxes[0][index] }));
        }
    }
    let tensor = upload(context, boxes.as_flattened(), &[boxes.len(), 7])?;
    let ious = to_f64(context, &ops::box_iou_3d(context, tensor.erased(), tensor.erased())?)?;
    assert!(ious[0] == 1.0 && ious[1..].iter().all(|&iou| iou == 0.0), "{ious:?}");

    let has_valid_footprint = |row: usize| [0, 1, 3, 4, 6].iter().all(|&column| boxes[row][column] == boxes[0][column]);
    for (index, iou) in
        to_f64(context, &ops::box_iou_bev(context, tensor.erased(), tensor.erased())?)?.into_iter().enumerate()
    {
        assert_eq!(
            iou,
            f64::from(has_valid_footprint(index / boxes.len()) && has_valid_footprint(index % boxes.len()))
        );
    }
    Ok(())
}

fn iou_rejects_invalid_boxes(context: Context) -> Result<()> {
    let (boxes, integers) = (upload(context, &[1f32; 14], &[2, 7])?, upload(context, &[1; 7], &[1, 7])?);
    let boxes = boxes.erased();
    assert_error_contains(ops::box_iou_bev(context, boxes, boxes.slice(1, 0..5)?), &["second", "7 columns", "5"]);
    assert_error_contains(ops::box_iou_bev(context, integers.erased(), boxes), &["first", "int32"]);
    assert_eq!(ops::box_iou_bev(context, boxes.slice(0, 0..0)?, boxes)?.shape(), [0, 2]);
    assert_eq!(ops::box_iou_3d(context, boxes, boxes.slice(0, 0..0)?)?.shape(), [2, 0]);
    Ok(())
}
