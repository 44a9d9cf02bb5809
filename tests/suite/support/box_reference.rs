//! Box intersection by Sutherland-Hodgman polygon clipping in f64, and greedy NMS.

use sparsevox::ops::{Nms, NmsKind};

type Point = [f64; 2];

fn list_corners(values: &[f64]) -> Vec<Point> {
    let (sin, cos) = values[6].sin_cos();
    let make_corner = |(sign_x, sign_y): (f64, f64)| {
        let (x, y) = (sign_x * values[3], sign_y * values[4]);
        [values[0] + cos * x - sin * y, values[1] + sin * x + cos * y]
    };
    [(0.5, 0.5), (-0.5, 0.5), (-0.5, -0.5), (0.5, -0.5)].map(make_corner).into()
}

fn list_edges(polygon: &[Point]) -> impl Iterator<Item = (Point, Point)> {
    polygon.iter().copied().zip(polygon.iter().copied().cycle().skip(1))
}

fn compute_intersection_area(first: &[f64], second: &[f64]) -> f64 {
    let mut polygon = list_corners(first);
    for (start, end) in list_edges(&list_corners(second)) {
        let get_side = |[x, y]: Point| (end[0] - start[0]) * (y - start[1]) - (end[1] - start[1]) * (x - start[0]);
        let mut clipped = Vec::new();
        for (from, to) in list_edges(&polygon) {
            if get_side(from) >= 0.0 {
                clipped.push(from);
            }
            if (get_side(from) >= 0.0) != (get_side(to) >= 0.0) {
                let fraction = get_side(from) / (get_side(from) - get_side(to));
                clipped.push([0, 1].map(|axis| from[axis] + fraction * (to[axis] - from[axis])));
            }
        }
        polygon = clipped;
    }
    list_edges(&polygon).map(|(from, to)| 0.5 * (from[0] * to[1] - from[1] * to[0])).sum()
}

/// Both boxes must have positive sizes.
pub fn compute_iou(first: &[f64], second: &[f64], is_3d: bool) -> f64 {
    let get_interval = |values: &[f64]| match is_3d {
        true => (values[2] - values[5] / 2.0, values[2] + values[5] / 2.0),
        false => (0.0, 1.0),
    };
    let ((bottom, top), (other_bottom, other_top)) = (get_interval(first), get_interval(second));
    let intersection =
        compute_intersection_area(first, second) * (top.min(other_top) - bottom.max(other_bottom)).max(0.0);
    let total = first[3] * first[4] * (top - bottom) + second[3] * second[4] * (other_top - other_bottom);
    intersection / (total - intersection)
}

/// Applies NMS to `rows`, which start with a box, end with a label, and are in rank order.
pub fn suppress_rows(rows: Vec<Vec<f64>>, nms: &Nms) -> Vec<Vec<f64>> {
    let mut kept: Vec<Vec<f64>> = Vec::new();
    for row in rows.into_iter().take(nms.max_candidates) {
        let suppresses = |other: &Vec<f64>| {
            let label = other[other.len() - 1];
            let threshold = f64::from(nms.thresholds[if nms.thresholds.len() == 1 { 0 } else { label as usize }]);
            let distance = (row[0] - other[0]).hypot(row[1] - other[1]);
            let may_intersect = distance < row[3] + row[4] + other[3] + other[4];
            (!nms.per_class || label == row[row.len() - 1])
                && match nms.kind {
                    NmsKind::Rotated => may_intersect && compute_iou(other, &row, false) > threshold,
                    NmsKind::Circle => distance <= threshold,
                }
        };
        if kept.len() < nms.max_boxes && !kept.iter().any(suppresses) {
            kept.push(row);
        }
    }
    kept
}
