//! The decoding of centre heads and anchor heads.

use std::f64::consts::TAU;

use fastrand::Rng;
use ndarray::{Array3, Array4, ArrayView3, Axis, indices, s};
use serde_json::json;
use sparsevox::{
    Context, DType, Result, Tensor,
    ops::{self, AnchorDecoder, CenterDecoder, Decoder, DirectionBins, Nms, NmsKind},
};

use crate::support::{
    assertions::{assert_close, assert_error_contains},
    box_reference::suppress_rows,
    tensors::{make_random_values, to_device, to_f64},
};

trials! {
    with_seeds: center_head_matches_reference, anchor_head_matches_reference;
    cpu_and_gpu: equal_scores_are_selected_in_index_order, nan_scores_and_empty_maps_give_padding;
    cpu_only: decoder_rejects_invalid_settings_and_maps;
}

type Rows = Vec<Vec<f64>>;

fn compute_sigmoid(logit: f64) -> f64 {
    1.0 / (1.0 + (-logit).exp())
}

fn sort_by_score(rows: &mut Rows) {
    rows.sort_by(|a, b| b[b.len() - 2].partial_cmp(&a[a.len() - 2]).unwrap());
}

/// Returns the index of the first maximum.
fn find_max_index(values: &[f64]) -> usize {
    (0..values.len()).fold(0, |best, index| if values[index] > values[best] { index } else { best })
}

fn decode_centers(decoder: &CenterDecoder, maps: &[ArrayView3<f64>]) -> Rows {
    let decode_task = |(labels, maps): (&Vec<usize>, &[ArrayView3<f64>])| {
        let (height, width, _) = maps[0].dim();
        let mut items: Vec<_> = maps[0].indexed_iter().collect();
        items.retain(|&((y, x, class), &logit)| {
            let window = s![y.saturating_sub(1)..height.min(y + 2), x.saturating_sub(1)..width.min(x + 2), class];
            compute_sigmoid(logit) > decoder.score_threshold.into()
                && (!decoder.peaks_only || maps[0].slice(window).iter().all(|&other| other <= logit))
        });
        items.sort_by(|a, b| b.1.partial_cmp(a.1).unwrap());
        items.truncate(decoder.top_k);
        items.sort_by_key(|item| item.0);
        let decode_item = |((y, x, class), &logit): ((usize, usize, usize), &f64)| {
            let read = |map: usize, channel: usize| maps[map][[y, x, channel]];
            let to_position = |axis: usize| {
                ([x, y][axis] as f64 + read(1, axis)) * f64::from(decoder.cell_size[axis])
                    + f64::from(decoder.origin[axis])
            };
            let mut row = vec![to_position(0), to_position(1), read(2, 0)];
            row.extend((0..3).map(|axis| read(3, axis).exp()).chain([read(4, 1).atan2(read(4, 0))]));
            row.extend((0..2).filter(|_| decoder.has_velocity).map(|axis| read(5, axis)));
            let exponent = decoder.iou_exponents.as_ref().map_or(0.0, |exponents| exponents[labels[class]].into());
            let iou = ((read(maps.len() - 1, 0) + 1.0) / 2.0).clamp(0.0, 1.0);
            row.extend([compute_sigmoid(logit).powf(1.0 - exponent) * iou.powf(exponent), labels[class] as f64]);
            row
        };
        let mut rows: Rows = items.into_iter().map(decode_item).collect();
        if let Some(range) = decoder.center_range {
            rows.retain(|row| (0..3).all(|axis| (range[axis].into()..=range[axis + 3].into()).contains(&row[axis])));
        }
        sort_by_score(&mut rows);
        suppress_rows(rows, &decoder.nms)
    };
    decoder.task_labels.iter().zip(maps.chunks(maps.len() / decoder.task_labels.len())).flat_map(decode_task).collect()
}

fn decode_anchors(decoder: &AnchorDecoder, maps: &[ArrayView3<f64>]) -> Rows {
    let ((height, width, _), anchor_count) = (maps[0].dim(), decoder.anchors.len());
    let mut groups = vec![Rows::new(); decoder.class_count];
    for (y, x, anchor) in indices((height, width, anchor_count)) {
        let read = |map: usize| {
            let count = maps[map].dim().2 / anchor_count;
            maps[map].slice(s![y, x, anchor * count..(anchor + 1) * count]).to_vec()
        };
        let ([z, dx, dy, dz, yaw], logits, residuals) = (decoder.anchors[anchor].map(f64::from), read(0), read(1));
        let to_position = |axis: usize| {
            [x, y][axis] as f64 * f64::from(decoder.cell_size[axis])
                + f64::from(decoder.origin[axis])
                + residuals[axis] * dx.hypot(dy)
        };
        let mut yaw = if decoder.has_sincos_yaw {
            (residuals[7] + yaw.sin()).atan2(residuals[6] + yaw.cos())
        } else {
            residuals[6] + yaw
        };
        if let Some(direction) = decoder.direction {
            let period = TAU / direction.bin_count as f64;
            let start = f64::from(direction.offset) - f64::from(direction.limit_offset) * period;
            yaw = start + (yaw - start).rem_euclid(period) + period * find_max_index(&read(2)) as f64;
        }
        let mut values = vec![to_position(0), to_position(1), z + residuals[2] * dz];
        values.extend([dx * residuals[3].exp(), dy * residuals[4].exp(), dz * residuals[5].exp(), yaw]);
        values.extend(&residuals[7 + usize::from(decoder.has_sincos_yaw)..]);
        for (class, score) in logits.iter().copied().map(compute_sigmoid).enumerate() {
            if score >= decoder.score_threshold.into() && (decoder.nms.per_class || class == find_max_index(&logits)) {
                groups[if decoder.nms.per_class { class } else { 0 }]
                    .push([&values[..], &[score, class as f64]].concat());
            }
        }
    }
    groups.iter_mut().for_each(sort_by_score);
    groups.into_iter().flat_map(|rows| suppress_rows(rows, &decoder.nms)).collect()
}

/// Passes even maps as permuted channels-first tensors, and odd maps as channel slices of channels-last tensors.
fn assert_matches_reference(context: Context, decoder: &Decoder, maps: &[(DType, Array4<f64>)]) -> Result<()> {
    let upload_map = |(index, (dtype, map)): (usize, &(DType, Array4<f64>))| {
        if index % 2 == 0 {
            return to_device(context, *dtype, &map.clone().permuted_axes([0, 3, 1, 2]))?.permute(&[0, 2, 3, 1]);
        }
        let doubled = ndarray::concatenate![Axis(3), -map, *map];
        to_device(context, *dtype, &doubled)?.slice(3, map.dim().3..doubled.dim().3)
    };
    let tensors = maps.iter().enumerate().map(upload_map).collect::<Result<Vec<_>>>()?;
    let actual = ops::decode_boxes(context, &tensors.iter().map(Tensor::erased).collect::<Vec<_>>(), decoder)?;

    let [max_boxes, column_count] = decoder.get_output_shape()?;
    let mut expected = Array3::zeros((maps[0].1.dim().0, max_boxes, column_count));
    expected.slice_mut(s![.., .., -1]).fill(-1.0);
    for (sample, mut expected) in expected.outer_iter_mut().enumerate() {
        let maps: Vec<_> = maps.iter().map(|(_, map)| map.index_axis(Axis(0), sample)).collect();
        let rows = match decoder {
            Decoder::Center(center) => decode_centers(center, &maps),
            Decoder::Anchor(anchor) => decode_anchors(anchor, &maps),
        };
        assert!(!rows.is_empty(), "the reference must find boxes");
        expected.iter_mut().zip(rows.concat()).for_each(|(expected, value)| *expected = value);
    }
    assert_close(context, &format!("{decoder:?}"), &actual, &expected, 1.0);
    Ok(())
}

fn make_random_maps(rng: &mut Rng, channel_counts: impl Iterator<Item = usize>) -> Vec<(DType, Array4<f64>)> {
    let (batch_size, height, width) = (rng.usize(1..3), rng.usize(8..50), rng.usize(8..50));
    let make_map = |channel_count| {
        let dtype = rng.choice(DType::FLOATS).copied().unwrap();
        let precision = if dtype == DType::F64 { DType::F32 } else { dtype };
        (dtype, 2.0 * make_random_values(rng, precision, (batch_size, height, width, channel_count)))
    };
    channel_counts.map(make_map).collect()
}

fn make_random_nms(rng: &mut Rng, label_count: usize) -> Nms {
    Nms {
        kind: if rng.u8(..3) == 0 { NmsKind::Circle } else { NmsKind::Rotated },
        thresholds: (0..rng.choice([1, label_count]).unwrap()).map(|_| 0.05 + 0.6 * rng.f32()).collect(),
        per_class: rng.bool(),
        max_candidates: rng.usize(50..400),
        max_boxes: rng.usize(20..300),
    }
}

fn center_head_matches_reference(context: Context, rng: &mut Rng) -> Result<()> {
    let decoder = CenterDecoder {
        task_labels: [vec![4, 0, 2], vec![1], vec![5, 3], vec![6]][..rng.usize(1..5)].to_vec(),
        origin: [-5.0, -3.0],
        cell_size: [0.4, 0.6],
        top_k: rng.usize(30..300),
        score_threshold: rng.choice([0.0, 0.1, 0.86]).unwrap(),
        peaks_only: rng.bool(),
        center_range: rng.bool().then_some([-4.1, -10.0, -1.5, 10.1, 20.1, 1.75]),
        has_velocity: rng.bool(),
        iou_exponents: rng.bool().then(|| (0..7).map(|_| rng.f32()).collect()),
        nms: make_random_nms(rng, 7),
    };
    let optional_counts = [decoder.has_velocity.then_some(2), decoder.iou_exponents.is_some().then_some(1)];
    let list_counts =
        |labels: &Vec<usize>| [labels.len(), 2, 1, 3, 2].into_iter().chain(optional_counts.into_iter().flatten());
    let maps = make_random_maps(rng, decoder.task_labels.iter().flat_map(list_counts));
    assert_matches_reference(context, &Decoder::Center(decoder), &maps)
}

fn anchor_head_matches_reference(context: Context, rng: &mut Rng) -> Result<()> {
    let class_count = rng.usize(1..4);
    let decoder = AnchorDecoder {
        anchors: (0..rng.usize(1..5)).map(|_| std::array::from_fn(|_| 0.5 + rng.f32())).collect(),
        class_count,
        origin: [0.0, -4.0],
        cell_size: [0.3, 0.5],
        score_threshold: rng.choice([0.0, 0.1, 0.86]).unwrap(),
        has_sincos_yaw: rng.bool(),
        has_velocity: rng.bool(),
        direction: rng.bool().then(|| DirectionBins {
            bin_count: rng.usize(2..4),
            offset: 0.78,
            limit_offset: rng.f32(),
        }),
        nms: make_random_nms(rng, class_count),
    };
    let residual_count = 7 + usize::from(decoder.has_sincos_yaw) + 2 * usize::from(decoder.has_velocity);
    let counts = [class_count, residual_count].into_iter().chain(decoder.direction.map(|bins| bins.bin_count));
    let maps = make_random_maps(rng, counts.map(|count| count * decoder.anchors.len()));
    assert_matches_reference(context, &Decoder::Anchor(decoder), &maps)
}

/// Returns the settings of a head with one class and one anchor, whose boxes do not overlap at zero residuals.
fn make_anchor_settings(max_boxes: usize) -> serde_json::Value {
    json!({"anchor": {
        "anchors": [[0, 1, 1, 1, 0]], "class_count": 1, "origin": [0, 0], "cell_size": [4, 4], "score_threshold": 0.5,
        "nms": {"kind": "rotated", "thresholds": [0.1], "max_candidates": max_boxes, "max_boxes": max_boxes},
    }})
}

fn equal_scores_are_selected_in_index_order(context: Context) -> Result<()> {
    let decoder = serde_json::from_value(make_anchor_settings(1200)).unwrap();
    // The logits differ only in their last bits, or equal that of the threshold. The selected ties span several tiles.
    for levels in [[1.0 + 2f64.powi(-22), 1.0 + 2f64.powi(-23), 1.0], [3.0, 0.0, -1.0]] {
        let get_logit = |(_, y, x, _)| levels[usize::from(x != 7) + usize::from(x != 7 && (x + y) % 4 != 0)];
        let maps = [Array4::from_shape_fn((1, 90, 80, 1), get_logit), Array4::zeros((1, 90, 80, 7))];
        assert_matches_reference(context, &decoder, &maps.map(|map| (DType::F32, map)))?;
    }
    Ok(())
}

fn nan_scores_and_empty_maps_give_padding(context: Context) -> Result<()> {
    let decoder = serde_json::from_value(make_anchor_settings(3)).unwrap();
    for (batch_size, height) in [(2, 5), (2, 0), (0, 5)] {
        let maps = to_device(context, DType::F16, &Array4::from_elem((batch_size, height, 4, 7), f64::NAN))?;
        let boxes = ops::decode_boxes(context, &[maps.erased().slice(3, 0..1)?, maps.erased()], &decoder)?;
        assert_eq!(boxes.shape(), [batch_size, 3, 9]);
        assert_eq!(to_f64(context, &boxes)?, [0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, -1.0].repeat(3 * batch_size));
    }
    Ok(())
}

fn decoder_rejects_invalid_settings_and_maps() -> Result<()> {
    let center = json!({"center": {
        "task_labels": [[0, 1]], "origin": [0, 0], "cell_size": [1, 1], "top_k": 9, "score_threshold": 0.1,
        "center_range": null, "iou_exponents": null, "nms": make_anchor_settings(4)["anchor"]["nms"],
    }});
    let anchor = make_anchor_settings(4);
    for (settings, pointer, value, name) in [
        (&center, "/center/task_labels", json!([]), "task_labels"),
        (&center, "/center/task_labels", json!([[0], []]), "task_labels"),
        (&center, "/center/task_labels", json!([[usize::MAX]]), "task_labels"),
        (&center, "/center/top_k", json!(0), "top_k"),
        (&center, "/center/center_range", json!([0, 0, 2, 1, 1, 1]), "center_range"),
        (&center, "/center/iou_exponents", json!([0.5]), "iou_exponents"),
        (&center, "/center/nms/thresholds", json!([]), "nms.thresholds"),
        (&anchor, "/anchor/anchors", json!([[0, 1, 0, 1, 0]]), "anchors"),
        (&anchor, "/anchor/class_count", json!(65), "class_count"),
        (&anchor, "/anchor/origin", json!([1e300, 0]), "origin"),
        (&anchor, "/anchor/score_threshold", json!(1.5), "score_threshold"),
        (&anchor, "/anchor/nms/max_candidates", json!(1 << 20), "nms.max_candidates"),
    ] {
        let mut settings = settings.clone();
        *settings.pointer_mut(pointer).unwrap() = value;
        assert_error_contains(serde_json::from_value::<Decoder>(settings).unwrap().get_output_shape(), &[name]);
    }

    let decoder: Decoder = serde_json::from_value(center).unwrap();
    assert_eq!(decoder.infer_output_shape([5, 6], &[2, 2, 1, 3, 2])?, [4, 9]);
    assert_error_contains(decoder.infer_output_shape([5, 6], &[2, 2, 1, 2, 2]), &["maps[3]", "3 channels", "size"]);
    assert_error_contains(decoder.infer_output_shape([usize::MAX; 2], &[2, 2, 1, 3, 2]), &["maps[0]", "at most"]);
    assert_error_contains(ops::decode_boxes(Context::CPU, &[], &decoder), &["maps", "5 maps", "0"]);
    let map = Tensor::from_vec(vec![0f32; 8], &[1, 2, 2, 2])?;
    let maps = [map.erased(), map.erased().slice(1, 0..1)?];
    assert_error_contains(ops::decode_boxes(Context::CPU, &maps, &decoder), &["maps[1]", "[1, 2, 2, _]"]);
    Ok(())
}
