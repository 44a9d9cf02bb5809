//! Selecting and decoding the candidates of one score group in one sample.

use std::f32::consts::TAU;

use super::{
    map_reader::{Cell, MapReader},
    nms::{Candidate, RankKey},
};
use crate::{
    base::{
        Result,
        host_memory::{try_collect, try_push},
    },
    ops::detection::{
        AnchorDecoder, CenterDecoder, Decoder,
        decoder::{ScoreGroup, Selection},
    },
};

/// A selected score: a class of a task, or an anchor, in one cell.
struct Item {
    key: RankKey,
    cell: Cell,
    index_in_cell: usize,
}

fn compute_sigmoid(logit: f32) -> f32 {
    1.0 / (1.0 + (-logit).exp())
}

/// Returns the keys of the group's `top_k` highest logits that pass the selection, in no particular order.
fn select_keys(
    map: &MapReader,
    [sample, height, width]: [usize; 3],
    group: ScoreGroup,
    selection: Selection,
) -> Result<Vec<RankKey>> {
    let get_neighbors = |index: usize, size: usize| index.saturating_sub(1)..size.min(index + 2);
    let mut keys = Vec::new();
    for row in 0..height {
        for column in 0..width {
            for item in 0..group.items_per_cell {
                let channel = group.first_channel + item * group.channel_step;
                let (_, logit) = map.find_max([sample, row, column], channel, group.channel_count);
                let has_greater_neighbor = || {
                    get_neighbors(row, height)
                        .any(|y| get_neighbors(column, width).any(|x| map.read([sample, y, x], channel) > logit))
                };
                if logit >= selection.min_logit
                    && !(selection.peaks_only && has_greater_neighbor())
                    && let Some(key) = RankKey::new(logit, (row * width + column) * group.items_per_cell + item)
                {
                    try_push(&mut keys, key)?;
                }
            }
        }
    }
    if keys.len() > selection.top_k {
        keys.select_nth_unstable(selection.top_k);
        keys.truncate(selection.top_k);
    }
    Ok(keys)
}

/// `maps` starts with the task's heatmap. Returns `None` if the centre is out of range or the score is NaN.
fn decode_center(decoder: &CenterDecoder, labels: &[usize], maps: &[MapReader], item: Item) -> Option<Candidate> {
    let Item { mut key, cell: cell @ [_, row, column], index_in_cell } = item;
    let [offset_x, offset_y] = maps[1].read_channels(cell, 0);
    let x = (column as f32 + offset_x) * decoder.cell_size[0] + decoder.origin[0];
    let y = (row as f32 + offset_y) * decoder.cell_size[1] + decoder.origin[1];
    let z = maps[2].read(cell, 0);
    let [dx, dy, dz] = maps[3].read_channels(cell, 0).map(f32::exp);
    let [cos, sin] = maps[4].read_channels(cell, 0);
    let [vx, vy] = if decoder.has_velocity { maps[5].read_channels(cell, 0) } else { [0.0; 2] };
    let values = [x, y, z, dx, dy, dz, sin.atan2(cos), vx, vy];

    let (label, mut score) = (labels[index_in_cell], compute_sigmoid(maps[0].read(cell, index_in_cell)));
    if let Some(exponents) = &decoder.iou_exponents {
        let iou = (0.5 * (maps[decoder.get_maps_per_task() - 1].read(cell, 0) + 1.0)).clamp(0.0, 1.0);
        score = score.powf(1.0 - exponents[label]) * iou.powf(exponents[label]);
        key = RankKey::new(score, key.index())?;
    }
    let contains_center = |range: [f32; 6]| (0..3).all(|axis| (range[axis]..=range[axis + 3]).contains(&values[axis]));
    decoder.center_range.is_none_or(contains_center).then_some(Candidate { key, values, score, label })
}

fn decode_anchor(decoder: &AnchorDecoder, group: ScoreGroup, maps: &[MapReader], item: Item) -> Candidate {
    let Item { key, cell: cell @ [_, row, column], index_in_cell } = item;
    let [anchor_z, anchor_dx, anchor_dy, anchor_dz, anchor_yaw] = decoder.anchors[index_in_cell];
    let residual_count = decoder.get_residual_count();
    let read_residual = |offset: usize| maps[1].read(cell, index_in_cell * residual_count + offset);
    let diagonal = anchor_dx.hypot(anchor_dy);

    let mut yaw = match decoder.has_sincos_yaw {
        true => (read_residual(7) + anchor_yaw.sin()).atan2(read_residual(6) + anchor_yaw.cos()),
        false => read_residual(6) + anchor_yaw,
    };
    if let Some(direction) = decoder.direction {
        let (bin, _) = maps[2].find_max(cell, index_in_cell * direction.bin_count, direction.bin_count);
        let (period, angle) = (TAU / direction.bin_count as f32, yaw - direction.offset);
        let wrapped = angle - (angle / period + direction.limit_offset).floor() * period;
        yaw = wrapped + direction.offset + period * bin as f32;
    }
    let [vx, vy] =
        if decoder.has_velocity { [residual_count - 2, residual_count - 1].map(read_residual) } else { [0.0; 2] };
    let values = [
        read_residual(0) * diagonal + (column as f32 * decoder.cell_size[0] + decoder.origin[0]),
        read_residual(1) * diagonal + (row as f32 * decoder.cell_size[1] + decoder.origin[1]),
        read_residual(2) * anchor_dz + anchor_z,
        read_residual(3).exp() * anchor_dx,
        read_residual(4).exp() * anchor_dy,
        read_residual(5).exp() * anchor_dz,
        yaw,
        vx,
        vy,
    ];
    let first_channel = group.first_channel + index_in_cell * group.channel_step;
    let (class, logit) = maps[0].find_max(cell, first_channel, group.channel_count);
    Candidate { key, values, score: compute_sigmoid(logit), label: group.first_channel + class }
}

/// Returns the candidates of group `group_index` in one sample, in no particular order.
pub(super) fn decode_candidates(
    decoder: &Decoder,
    maps: &[MapReader],
    [sample, height, width]: [usize; 3],
    (group_index, group): (usize, ScoreGroup),
) -> Result<Vec<Candidate>> {
    let maps = &maps[group.map_index..];
    let keys = select_keys(&maps[0], [sample, height, width], group, decoder.get_selection())?;
    try_collect(keys.into_iter().filter_map(|key| {
        let (cell, index_in_cell) = (key.index() / group.items_per_cell, key.index() % group.items_per_cell);
        let item = Item { key, cell: [sample, cell / width, cell % width], index_in_cell };
        match decoder {
            Decoder::Center(center) => decode_center(center, &center.task_labels[group_index], maps, item),
            Decoder::Anchor(anchor) => Some(decode_anchor(anchor, group, maps, item)),
        }
    }))
}
