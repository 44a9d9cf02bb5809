//! The detection ops on the CPU. Boxes and scores are passed as maps of shape `[1, 1, boxes, columns]`.

mod decode;
mod footprint;
mod map_reader;
mod nms;

use decode::decode_candidates;
use footprint::{Footprint, compute_iou};
use map_reader::MapReader;
use nms::{Candidate, RankKey, suppress_candidates};

use super::{BOX_COLUMNS, Decoder, Nms};
use crate::{
    base::{
        DType, Result,
        host_memory::{init_filled, init_with, try_collect, try_filled},
    },
    cpu::CpuContext,
    launch::Context,
    ops::cpu::fill_rows,
    tensor::{Tensor, TensorView},
};

/// Returns the footprint, the z and the dz of each box.
fn read_prisms(boxes: TensorView) -> Result<Vec<(Footprint, f32, f32)>> {
    let reader = MapReader::new(boxes)?;
    let rows = (0..boxes.shape()[2]).map(|index| reader.read_channels::<BOX_COLUMNS>([0, 0, index], 0));
    try_collect(rows.map(|values| (Footprint::new(&values), values[2], values[5])))
}

pub(super) fn compute_iou_matrix(
    threads: &dyn CpuContext,
    first: TensorView,
    second: TensorView,
    is_3d: bool,
) -> Result<Tensor> {
    let (first, second) = (read_prisms(first)?, read_prisms(second)?);
    fill_rows(threads, DType::F32, [first.len(), second.len()], 4, |(): &mut (), row, ious: &mut [f32]| {
        let (footprint, z, dz) = first[row];
        for (iou, (other, other_z, other_dz)) in ious.iter_mut().zip(&second) {
            let [height, other_height, overlap] = match is_3d {
                true => {
                    let overlap = 0.5 * (dz + other_dz) - (z - other_z).abs();
                    [dz, *other_dz, if overlap > 0.0 { overlap.min(dz).min(*other_dz) } else { 0.0 }]
                }
                false => [1.0; 3],
            };
            let intersection = footprint.intersect(other) * overlap;
            *iou = compute_iou(intersection, footprint.get_area() * height, other.get_area() * other_height);
        }
    })
}

pub(super) fn suppress_boxes(
    threads: &dyn CpuContext,
    boxes: TensorView,
    scores: TensorView,
    nms: &Nms,
) -> Result<Tensor> {
    let (box_reader, score_reader) = (MapReader::new(boxes)?, MapReader::new(scores)?);
    let mut candidates = try_collect((0..boxes.shape()[2]).filter_map(|index| {
        let (mut values, score) = ([0.0; _], score_reader.read([0, 0, index], 0));
        values[..BOX_COLUMNS].copy_from_slice(&box_reader.read_channels::<BOX_COLUMNS>([0, 0, index], 0));
        Some(Candidate { key: RankKey::new(score, index)?, values, score, label: 0 })
    }))?;
    suppress_candidates(&mut candidates, nms)?;
    let mut indices = Context::Cpu(threads).allocate_uninit(DType::I32, &[nms.max_boxes])?;
    init_with(indices.as_uninit_slice()?, |rank| candidates.get(rank).map_or(-1, |kept| kept.key.index() as i32));
    Ok(indices)
}

pub(super) fn decode_boxes(
    threads: &dyn CpuContext,
    maps: &[TensorView],
    decoder: &Decoder,
    output_shape @ [batch_size, max_boxes, column_count]: [usize; 3],
) -> Result<Tensor> {
    let mut output = Context::Cpu(threads).allocate_uninit(DType::F32, &output_shape)?;
    let readers = maps.iter().copied().map(MapReader::new).collect::<Result<Vec<_>>>()?;
    let ([_, height, width, _], groups) = (maps[0].shape_array(), decoder.list_score_groups());
    let mut segments = try_filled(Vec::new(), batch_size * groups.len())?;
    threads.try_for_each(segments.iter_mut().enumerate(), |(), (segment, candidates)| {
        let (sample, group_index) = (segment / groups.len(), segment % groups.len());
        *candidates =
            decode_candidates(decoder, &readers, [sample, height, width], (group_index, groups[group_index]))?;
        suppress_candidates(candidates, decoder.get_nms())
    })?;

    let samples = init_filled(output.as_uninit_slice::<f32>()?, 0.0).chunks_mut(max_boxes * column_count);
    for (rows, segments) in samples.zip(segments.chunks(groups.len())) {
        let mut candidates = segments.iter().flatten();
        for row in rows.chunks_mut(column_count) {
            let (values, score_and_label) = row.split_at_mut(column_count - 2);
            match candidates.next() {
                Some(candidate) => {
                    values.copy_from_slice(&candidate.values[..values.len()]);
                    score_and_label.copy_from_slice(&[candidate.score, candidate.label as f32]);
                }
                None => score_and_label[1] = -1.0,
            }
        }
    }
    Ok(output)
}
