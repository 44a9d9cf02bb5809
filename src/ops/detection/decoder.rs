//! The settings of box decoding, and their validation.

use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::BOX_COLUMNS;
use crate::{
    base::{Error, Result, require},
    runtime::constants::{MAX_CELL_ANCHORS, MAX_CENTER_TASKS, MAX_DETECTION_CLASSES, MAX_NMS_BOXES},
};

/// The maximum number of values in one sample of a map.
const MAX_MAP_VALUES: usize = 1 << 28;
/// The maximum number of direction bins of an anchor.
const MAX_DIRECTION_BINS: usize = 360;

/// How [`decode_boxes`](super::decode_boxes) converts the raw maps of a detection head to boxes.
///
/// A map's width is the x axis, and its height is the y axis. Labels start at 0, and are below 64.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Decoder {
    /// A centre head, as in CenterPoint.
    Center(CenterDecoder),
    /// An anchor head, as in SECOND and PointPillars.
    Anchor(AnchorDecoder),
}

/// The settings of a centre head, which has one or more tasks.
///
/// The maps are listed task by task. Those of one task are, in order:
///
/// | Map | Channels |
/// |---|---|
/// | Heatmap | One logit for each of the task's labels |
/// | Offset | x and y within the cell, in cells |
/// | Height | z |
/// | Size | The logarithms of dx, dy and dz |
/// | Rotation | The cosine and the sine of the yaw |
/// | Velocity, with `has_velocity` | vx and vy |
/// | IoU, with `iou_exponents` | The predicted IoU, scaled to the range from -1 to 1 |
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct CenterDecoder {
    /// For each of up to 12 tasks, the label of each heatmap channel. All tasks have at most 64 channels in total.
    pub task_labels: Vec<Vec<usize>>,
    /// The x and y of the lower corner of cell (0, 0).
    pub origin: [f32; 2],
    /// The x and y extents of a cell.
    pub cell_size: [f32; 2],
    /// The number of highest heatmap values that each task decodes.
    pub top_k: usize,
    /// A box's heatmap score must exceed this value, which is from 0 to 1.
    pub score_threshold: f32,
    /// Whether to ignore a heatmap value that has a greater one in its 3x3 neighborhood.
    #[serde(default)]
    pub peaks_only: bool,
    /// The inclusive bounds of a box's centre: the minimum x, y and z, then the maximum.
    #[serde(default)]
    pub center_range: Option<[f32; 6]>,
    /// Whether each task has a velocity map.
    #[serde(default)]
    pub has_velocity: bool,
    /// For each label, an exponent `e` from 0 to 1. NMS and the result then use `score^(1 - e) * iou^e`.
    #[serde(default)]
    pub iou_exponents: Option<Vec<f32>>,
    /// The NMS of each task.
    pub nms: Nms,
}

/// The settings of an anchor head, whose cells all have the same anchors.
///
/// | Map | Channels for each anchor |
/// |---|---|
/// | Classes | `class_count` logits |
/// | Residuals | x, y, z, dx, dy, dz, the yaw or its cosine and sine, and with `has_velocity` vx and vy |
/// | Direction, with `direction` | One logit for each bin |
///
/// The x and y residuals are in units of the anchor's diagonal, that of z is in units of its height, and those of the
/// size are logarithms of ratios.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct AnchorDecoder {
    /// The `[z, dx, dy, dz, yaw]` of each of a cell's anchors, of which there are at most 64.
    pub anchors: Vec<[f32; 5]>,
    /// The number of classes.
    pub class_count: usize,
    /// The x and y of the anchors of cell (0, 0).
    pub origin: [f32; 2],
    /// The x and y distances between the anchors of adjacent cells.
    pub cell_size: [f32; 2],
    /// The minimum score of a box, from 0 to 1.
    pub score_threshold: f32,
    /// Whether the residual of the yaw is two values, which are added to the cosine and the sine of the anchor's yaw.
    #[serde(default)]
    pub has_sincos_yaw: bool,
    /// Whether the residuals end with a velocity.
    #[serde(default)]
    pub has_velocity: bool,
    /// The direction classifier, if the head has one.
    #[serde(default)]
    pub direction: Option<DirectionBins>,
    /// With `per_class`, each class has a separate NMS over all anchors. Otherwise an anchor has only its best class.
    pub nms: Nms,
}

/// A classifier that selects one of `bin_count` equal sectors for a yaw.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct DirectionBins {
    /// The number of sectors.
    pub bin_count: usize,
    /// The yaw at which sector 0 starts if `limit_offset` is 0.
    pub offset: f32,
    /// The fraction of a sector by which every sector starts earlier.
    pub limit_offset: f32,
}

/// The settings of greedy non-maximum suppression in a [`Decoder`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Nms {
    /// The measure that `thresholds` apply to.
    pub kind: NmsKind,
    /// One threshold, or one for each label. That of the box with the higher score applies.
    pub thresholds: Vec<f32>,
    /// Whether a box suppresses only boxes with the same label.
    #[serde(default)]
    pub per_class: bool,
    /// The number of highest-scoring boxes that enter one NMS.
    pub max_candidates: usize,
    /// The maximum number of boxes that one NMS returns.
    pub max_boxes: usize,
}

/// The condition under which a box suppresses one with a lower score.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum NmsKind {
    /// Their bird's-eye-view IoU exceeds the threshold, which is from 0 to 1.
    Rotated,
    /// The distance between their centres in x and y is at most the threshold.
    Circle,
}

/// The scores that compete in one top-k selection and one NMS: a task, a class, or all anchors.
///
/// Item `i` of a cell has the maximum logit of `channel_count` channels from `first_channel + i * channel_step`.
#[derive(Clone, Copy)]
pub(super) struct ScoreGroup {
    pub map_index: usize,
    pub items_per_cell: usize,
    pub first_channel: usize,
    pub channel_step: usize,
    pub channel_count: usize,
}

/// Which items of a [`ScoreGroup`] are decoded.
#[derive(Clone, Copy)]
pub(super) struct Selection {
    pub top_k: usize,
    pub min_logit: f32,
    pub peaks_only: bool,
}

fn check_count(name: &str, count: usize, max_count: usize) -> Result<()> {
    require!((1..=max_count).contains(&count), "{name}", "a count from 1 to {max_count}", "{count}");
    Ok(())
}

fn check_finite(name: &str, values: &[f32]) -> Result<()> {
    require!(values.iter().all(|value| value.is_finite()), "{name}", "finite values", "{values:?}");
    Ok(())
}

fn check_fraction(name: &str, value: f32) -> Result<()> {
    require!((0.0..=1.0).contains(&value), "{name}", "a value from 0 to 1", "{value}");
    Ok(())
}

/// Returns the smallest logit whose sigmoid exceeds `score`, or also equals it with `is_inclusive`.
fn compute_min_logit(score: f32, is_inclusive: bool) -> f32 {
    let exact = (f64::from(score) / (1.0 - f64::from(score))).ln();
    let rounded = exact as f32;
    let passes = f64::from(rounded) > exact || (is_inclusive && f64::from(rounded) == exact);
    if passes { rounded } else { rounded.next_up() }
}

impl NmsKind {
    pub(super) fn check_threshold(self, name: &str, threshold: f32) -> Result<()> {
        if self == Self::Rotated {
            return check_fraction(name, threshold);
        }
        require!(threshold.is_finite() && threshold >= 0.0, "{name}", "a finite distance of at least 0", "{threshold}");
        Ok(())
    }
}

impl Nms {
    fn validate(&self, label_count: usize) -> Result<()> {
        let count = self.thresholds.len();
        require!(
            count == 1 || (label_count..=MAX_DETECTION_CLASSES).contains(&count),
            "nms.thresholds",
            "one value, or one for each of {label_count} labels",
            "{count} values"
        );
        self.thresholds.iter().try_for_each(|&threshold| self.kind.check_threshold("nms.thresholds", threshold))?;
        check_count("nms.max_candidates", self.max_candidates, MAX_NMS_BOXES)?;
        check_count("nms.max_boxes", self.max_boxes, MAX_NMS_BOXES)
    }

    pub(super) fn get_threshold(&self, label: usize) -> f32 {
        self.thresholds[label.min(self.thresholds.len() - 1)]
    }
}

impl CenterDecoder {
    fn validate(&self) -> Result<()> {
        check_count("task_labels", self.task_labels.len(), MAX_CENTER_TASKS)?;
        let labels = self.task_labels.concat();
        require!(
            self.task_labels.iter().all(|labels| !labels.is_empty()) && labels.len() <= MAX_DETECTION_CLASSES,
            "task_labels",
            "at least 1 label in each task and at most {MAX_DETECTION_CLASSES} in total",
            "{:?} labels",
            self.task_labels.iter().map(Vec::len).collect::<Vec<_>>()
        );
        let max_label = labels.into_iter().max().unwrap_or(0);
        require!(
            max_label < MAX_DETECTION_CLASSES,
            "task_labels",
            "labels below {MAX_DETECTION_CLASSES}",
            "{max_label}"
        );
        let label_count = max_label + 1;
        check_count("top_k", self.top_k, MAX_NMS_BOXES)?;
        if let Some(range) = self.center_range {
            check_finite("center_range", &range)?;
            let is_ordered = (0..3).all(|axis| range[axis] <= range[axis + 3]);
            require!(is_ordered, "center_range", "three minima followed by three maxima", "{range:?}");
        }
        if let Some(exponents) = &self.iou_exponents {
            let count = exponents.len();
            require!(count >= label_count, "iou_exponents", "one value for each of {label_count} labels", "{count}");
            exponents.iter().try_for_each(|&exponent| check_fraction("iou_exponents", exponent))?;
        }
        self.nms.validate(label_count)
    }

    pub(super) fn get_maps_per_task(&self) -> usize {
        5 + usize::from(self.has_velocity) + usize::from(self.iou_exponents.is_some())
    }

    fn list_maps(&self) -> Vec<(&'static str, usize)> {
        let list_task_maps = |labels: &Vec<usize>| {
            [("heatmap", labels.len()), ("offset", 2), ("height", 1), ("size", 3), ("rotation", 2)]
                .into_iter()
                .chain(self.has_velocity.then_some(("velocity", 2)))
                .chain(self.iou_exponents.is_some().then_some(("IoU", 1)))
        };
        self.task_labels.iter().flat_map(list_task_maps).collect()
    }
}

impl AnchorDecoder {
    fn validate(&self) -> Result<()> {
        check_count("anchors", self.anchors.len(), MAX_CELL_ANCHORS)?;
        for anchor in &self.anchors {
            check_finite("anchors", anchor)?;
            require!(anchor[1..4].iter().all(|&size| size > 0.0), "anchors", "positive sizes", "{anchor:?}");
        }
        check_count("class_count", self.class_count, MAX_DETECTION_CLASSES)?;
        if let Some(direction) = self.direction {
            check_count("direction.bin_count", direction.bin_count, MAX_DIRECTION_BINS)?;
            check_finite("direction", &[direction.offset, direction.limit_offset])?;
        }
        self.nms.validate(self.class_count)
    }

    pub(super) fn get_residual_count(&self) -> usize {
        BOX_COLUMNS + usize::from(self.has_sincos_yaw) + 2 * usize::from(self.has_velocity)
    }

    fn list_maps(&self) -> Vec<(&'static str, usize)> {
        [("classes", self.class_count), ("residuals", self.get_residual_count())]
            .into_iter()
            .chain(self.direction.map(|direction| ("direction", direction.bin_count)))
            .map(|(name, channels_per_anchor)| (name, channels_per_anchor * self.anchors.len()))
            .collect()
    }
}

/// Parses the JSON that serde writes for a decoder.
impl FromStr for Decoder {
    type Err = Error;

    fn from_str(json: &str) -> Result<Self> {
        serde_json::from_str(json).map_err(|error| Error::argument("decoder", "the JSON of a decoder", error))
    }
}

impl Decoder {
    /// Checks the settings, and returns the `[max_boxes, columns]` of one sample's result, which do not depend on the
    /// maps.
    pub fn get_output_shape(&self) -> Result<[usize; 2]> {
        let (origin, cell_size, score_threshold, has_velocity) = match self {
            Self::Center(center) => {
                center.validate()?;
                (center.origin, center.cell_size, center.score_threshold, center.has_velocity)
            }
            Self::Anchor(anchor) => {
                anchor.validate()?;
                (anchor.origin, anchor.cell_size, anchor.score_threshold, anchor.has_velocity)
            }
        };
        check_finite("origin", &origin)?;
        check_finite("cell_size", &cell_size)?;
        check_fraction("score_threshold", score_threshold)?;
        let max_boxes = self.list_score_groups().len() * self.get_max_group_boxes();
        Ok([max_boxes, BOX_COLUMNS + 2 * usize::from(has_velocity) + 2])
    }

    /// [`Decoder::get_output_shape`], which also checks the `[height, width]` of the maps and the channel count of
    /// each.
    pub fn infer_output_shape(&self, map_shape: [usize; 2], channel_counts: &[usize]) -> Result<[usize; 2]> {
        let output_shape = self.get_output_shape()?;
        let expected_maps = match self {
            Self::Center(center) => center.list_maps(),
            Self::Anchor(anchor) => anchor.list_maps(),
        };
        let map_count = expected_maps.len();
        require!(channel_counts.len() == map_count, "maps", "{map_count} maps", "{}", channel_counts.len());
        for (index, (&actual, (name, expected))) in channel_counts.iter().zip(expected_maps).enumerate() {
            require!(actual == expected, "maps[{index}]", "{expected} channels in the {name} map", "{actual}");
            require!(
                map_shape.iter().fold(actual, |count, &size| count.saturating_mul(size.max(1))) <= MAX_MAP_VALUES,
                "maps[{index}]",
                "at most {MAX_MAP_VALUES} values in each sample",
                "{map_shape:?} cells of {actual} channels"
            );
        }
        Ok(output_shape)
    }

    pub(super) fn get_nms(&self) -> &Nms {
        match self {
            Self::Center(center) => &center.nms,
            Self::Anchor(anchor) => &anchor.nms,
        }
    }

    pub(super) fn get_selection(&self) -> Selection {
        match self {
            Self::Center(center) => Selection {
                top_k: center.top_k,
                min_logit: compute_min_logit(center.score_threshold, false),
                peaks_only: center.peaks_only,
            },
            Self::Anchor(anchor) => Selection {
                top_k: anchor.nms.max_candidates,
                min_logit: compute_min_logit(anchor.score_threshold, true),
                peaks_only: false,
            },
        }
    }

    /// Returns the maximum number of boxes that one [`ScoreGroup`] contributes to a sample.
    pub(super) fn get_max_group_boxes(&self) -> usize {
        let nms = self.get_nms();
        nms.max_boxes.min(nms.max_candidates).min(self.get_selection().top_k)
    }

    pub(super) fn list_score_groups(&self) -> Vec<ScoreGroup> {
        match self {
            Self::Center(center) => {
                let make_group = |(task, labels): (usize, &Vec<usize>)| ScoreGroup {
                    map_index: task * center.get_maps_per_task(),
                    items_per_cell: labels.len(),
                    first_channel: 0,
                    channel_step: 1,
                    channel_count: 1,
                };
                center.task_labels.iter().enumerate().map(make_group).collect()
            }
            Self::Anchor(anchor) => {
                let channel_count = if anchor.nms.per_class { 1 } else { anchor.class_count };
                let make_group = |first_channel| ScoreGroup {
                    map_index: 0,
                    items_per_cell: anchor.anchors.len(),
                    first_channel,
                    channel_step: anchor.class_count,
                    channel_count,
                };
                (0..anchor.class_count).step_by(channel_count).map(make_group).collect()
            }
        }
    }
}
