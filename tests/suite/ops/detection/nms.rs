//! Rotated and circle NMS.

use fastrand::Rng;
use sparsevox::{
    Context, Result,
    ops::{self, Nms, NmsKind},
};

use crate::support::{
    assertions::assert_error_contains,
    box_reference::suppress_rows,
    tensors::{download, upload},
};

trials! {
    with_seeds: nms_matches_reference;
    cpu_and_gpu: nms_resolves_a_long_chain, nms_orders_special_scores, nms_rejects_invalid_arguments;
}

/// Each row is a box and its score.
fn run_nms(context: Context, rows: &[[f32; 8]], kind: NmsKind, threshold: f32, max_boxes: usize) -> Result<Vec<i32>> {
    let rows = upload(context, rows.as_flattened(), &[rows.len(), 8])?;
    let (boxes, scores) = (rows.erased(), rows.erased().slice(1, 7..8)?.squeeze(1)?);
    let indices = match kind {
        NmsKind::Rotated => ops::rotated_nms(context, boxes, scores, threshold, max_boxes),
        NmsKind::Circle => ops::circle_nms(context, boxes, scores, threshold, max_boxes),
    }?;
    download(context, indices.erased())
}

fn nms_matches_reference(context: Context, rng: &mut Rng) -> Result<()> {
    let box_count = rng.choice([1, 33, 64, 300, 1025, 2200]).unwrap();
    let extent = 1.5 * (box_count as f32).sqrt();
    let make_value = |rng: &mut Rng, column| match column {
        0..3 => extent * rng.f32(),
        3..7 => 1.0 + 4.0 * rng.f32(),
        _ => f32::from(rng.i8(-20..20)),
    };
    let rows: Vec<[f32; 8]> = (0..box_count).map(|_| std::array::from_fn(|column| make_value(rng, column))).collect();
    let mut ranked: Vec<Vec<f64>> = (0..)
        .zip(&rows)
        .map(|(index, row)| row.iter().copied().map(f64::from).chain([f64::from(index)]).collect())
        .collect();
    ranked.sort_by(|a, b| b[7].total_cmp(&a[7]));

    for (kind, threshold) in [(NmsKind::Rotated, 0.01 + 0.5 * rng.f32()), (NmsKind::Circle, 3.0 * rng.f32())] {
        let max_boxes = rng.choice([box_count / 5, box_count + 3]).unwrap();
        let nms = Nms { kind, thresholds: vec![threshold], per_class: false, max_candidates: box_count, max_boxes };
        let mut expected: Vec<i32> = suppress_rows(ranked.clone(), &nms).iter().map(|row| row[8] as i32).collect();
        expected.resize(max_boxes, -1);
        assert_eq!(run_nms(context, &rows, kind, threshold, max_boxes)?, expected, "{nms:?}");
    }
    Ok(())
}

/// Each box overlaps only its four nearest neighbors, so each decision depends on all earlier ones.
fn nms_resolves_a_long_chain(context: Context) -> Result<()> {
    let rows: Vec<_> = (0..3100).map(|index| [index as f32, 0.0, 0.0, 3.0, 1.0, 1.0, 0.0, 0.5]).collect();
    let expected: Vec<i32> = (0..3100).step_by(3).chain([-1; 66]).collect();
    assert_eq!(run_nms(context, &rows, NmsKind::Rotated, 0.0, 1100)?, expected);
    assert_eq!(run_nms(context, &rows, NmsKind::Circle, 2.0, 1100)?, expected);
    Ok(())
}

fn nms_orders_special_scores(context: Context) -> Result<()> {
    let scores = [f32::NAN, -0.0, f32::NEG_INFINITY, 0.0, -f32::NAN, f32::INFINITY, -1.0];
    let rows = scores.map(|score| [0.0, 0.0, 0.0, 2.0, 1.0, 1.0, 0.4, score]);
    assert_eq!(run_nms(context, &rows, NmsKind::Rotated, 1.0, 7)?, [5, 1, 3, 6, 2, -1, -1]);
    assert_eq!(run_nms(context, &rows, NmsKind::Rotated, 0.999, 2)?, [5, -1]);
    assert_eq!(run_nms(context, &rows[..1], NmsKind::Circle, 1.0, 2)?, [-1, -1]);
    assert_eq!(run_nms(context, &[], NmsKind::Rotated, 0.5, 2)?, [-1, -1]);
    Ok(())
}

fn nms_rejects_invalid_arguments(context: Context) -> Result<()> {
    let rows = [[1.0; 8]; 2];
    assert_error_contains(run_nms(context, &rows, NmsKind::Rotated, f32::NAN, 1), &["iou_threshold", "NaN"]);
    assert_error_contains(run_nms(context, &rows, NmsKind::Circle, -1.0, 1), &["radius", "-1"]);
    assert_error_contains(run_nms(context, &rows, NmsKind::Circle, 1.0, usize::MAX), &["max_boxes", "65536"]);
    assert_error_contains(run_nms(context, &vec![rows[0]; 65537], NmsKind::Circle, 1.0, 1), &["boxes", "65537"]);
    let (boxes, scores) = (upload(context, &[1f32; 14], &[2, 7])?, upload(context, &[1f32; 3], &[3])?);
    assert_error_contains(
        ops::rotated_nms(context, boxes.erased(), scores.erased(), 0.5, 1),
        &["scores", "[2]", "[3]"],
    );
    Ok(())
}
