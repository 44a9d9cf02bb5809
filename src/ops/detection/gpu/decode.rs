//! Decoding the selected scores of a centre head or an anchor head into candidates.

use super::{
    map_view::{MapView, Maps},
    nms::Candidates,
    select::{CollectBuffers, SelectedScores},
};
use crate::{
    base::Result,
    launch::{KernelSpec, LaunchContext, define_kernel},
    ops::detection::{AnchorDecoder, CenterDecoder, Decoder},
    runtime::constants::{MAX_CELL_ANCHORS, MAX_CENTER_TASKS, MAX_DETECTION_CLASSES},
};

/// `CenterTask` of `cuda/detection/decode_centers.cu`.
#[derive(Clone, Copy)]
#[repr(C)]
struct CenterTask {
    /// The heatmap, the offset, the height, the size and the rotation.
    required_maps: [MapView; 5],
    velocity: MapView,
    iou: MapView,
    first_class: u32,
    class_count: u32,
}

/// `CenterHead` of `cuda/detection/decode_centers.cu`.
#[repr(C)]
struct CenterHead {
    tasks: [CenterTask; MAX_CENTER_TASKS],
    labels: [u32; MAX_DETECTION_CLASSES],
    iou_exponents: [f32; MAX_DETECTION_CLASSES],
    origin: [f32; 2],
    cell_size: [f32; 2],
    center_range: [f32; 6],
    has_center_range: u32,
    task_count: u32,
}

/// `AnchorHead` of `cuda/detection/decode_anchors.cu`.
#[repr(C)]
struct AnchorHead {
    classes: MapView,
    residuals: MapView,
    directions: MapView,
    anchors: [[f32; 5]; MAX_CELL_ANCHORS],
    origin: [f32; 2],
    cell_size: [f32; 2],
    direction_offset: f32,
    direction_limit_offset: f32,
    anchor_count: u32,
    class_count: u32,
    group_count: u32,
    residual_count: u32,
    bin_count: u32,
    has_sincos_yaw: u32,
    has_velocity: u32,
}

define_kernel! {
    path = "detection/decode_centers.cu";
    test_constants = "";
    struct DecodeCentersParams {
        buffers: CollectBuffers,
        head: CenterHead,
        width: u32,
    }
    /// # Safety
    /// The grid and `buffers` must be those of the [`SelectedScores`] of the decoder and the maps in `head`.
    unsafe fn launch_decode_centers;
}

define_kernel! {
    path = "detection/decode_anchors.cu";
    test_constants = "";
    struct DecodeAnchorsParams {
        buffers: CollectBuffers,
        head: AnchorHead,
        width: u32,
    }
    /// # Safety
    /// The grid and `buffers` must be those of the [`SelectedScores`] of the decoder and the maps in `head`.
    unsafe fn launch_decode_anchors;
}

impl CenterHead {
    fn new(decoder: &CenterDecoder, maps: &Maps) -> Self {
        let (task_count, maps_per_task) = (decoder.task_labels.len(), decoder.get_maps_per_task());
        // The kernel ignores the elements after the last task and the last class.
        let tasks = std::array::from_fn(|task| {
            let task = task.min(task_count - 1);
            let get_map = |index: usize| maps.get_view(task * maps_per_task + index);
            CenterTask {
                required_maps: std::array::from_fn(get_map),
                velocity: if decoder.has_velocity { get_map(5) } else { MapView::ABSENT },
                iou: if decoder.iou_exponents.is_some() { get_map(maps_per_task - 1) } else { MapView::ABSENT },
                first_class: decoder.task_labels[..task].iter().map(|labels| labels.len() as u32).sum(),
                class_count: decoder.task_labels[task].len() as u32,
            }
        });
        let labels = decoder.task_labels.concat();
        let labels: [usize; _] = std::array::from_fn(|class| labels[class.min(labels.len() - 1)]);
        Self {
            tasks,
            labels: labels.map(|label| label as u32),
            iou_exponents: labels.map(|label| decoder.iou_exponents.as_ref().map_or(0.0, |exponents| exponents[label])),
            origin: decoder.origin,
            cell_size: decoder.cell_size,
            center_range: decoder.center_range.unwrap_or_default(),
            has_center_range: decoder.center_range.is_some().into(),
            task_count: task_count as u32,
        }
    }
}

impl AnchorHead {
    fn new(decoder: &AnchorDecoder, maps: &Maps) -> Self {
        Self {
            classes: maps.get_view(0),
            residuals: maps.get_view(1),
            directions: decoder.direction.map_or(MapView::ABSENT, |_| maps.get_view(2)),
            anchors: std::array::from_fn(|index| decoder.anchors.get(index).copied().unwrap_or_default()),
            origin: decoder.origin,
            cell_size: decoder.cell_size,
            direction_offset: decoder.direction.map_or(0.0, |direction| direction.offset),
            direction_limit_offset: decoder.direction.map_or(0.0, |direction| direction.limit_offset),
            anchor_count: decoder.anchors.len() as u32,
            class_count: decoder.class_count as u32,
            group_count: if decoder.nms.per_class { decoder.class_count as u32 } else { 1 },
            residual_count: decoder.get_residual_count() as u32,
            bin_count: decoder.direction.map_or(0, |direction| direction.bin_count as u32),
            has_sincos_yaw: decoder.has_sincos_yaw.into(),
            has_velocity: decoder.has_velocity.into(),
        }
    }
}

/// Returns the filled candidates of each score group of each sample.
///
/// # Safety
/// `maps` must be `[batch_size, height, width, _]`, and `decoder` must have accepted their shapes.
pub(super) unsafe fn decode_candidates(
    launcher: &LaunchContext,
    maps: &Maps,
    shape: [usize; 3],
    decoder: &Decoder,
) -> Result<Candidates> {
    // SAFETY: this function has the same preconditions.
    let selected = unsafe { SelectedScores::new(launcher, maps, shape, decoder) }?;
    let width = shape[2] as u32;
    match decoder {
        Decoder::Center(center) => {
            let config = launcher.get_or_load_function(&KernelSpec::new())?.with_grid(selected.grid);
            // SAFETY: `selected` is that of `decoder` and `maps`.
            maps.read_in(launcher, || unsafe {
                launch_decode_centers(launcher, config, |tracker| DecodeCentersParams {
                    buffers: selected.track_buffers(tracker),
                    head: CenterHead::new(center, maps),
                    width,
                })
            })
        }
        Decoder::Anchor(anchor) => {
            let config = launcher.get_or_load_function(&KernelSpec::new())?.with_grid(selected.grid);
            // SAFETY: `selected` is that of `decoder` and `maps`.
            maps.read_in(launcher, || unsafe {
                launch_decode_anchors(launcher, config, |tracker| DecodeAnchorsParams {
                    buffers: selected.track_buffers(tracker),
                    head: AnchorHead::new(anchor, maps),
                    width,
                })
            })
        }
    }?;
    Ok(selected.candidates)
}
