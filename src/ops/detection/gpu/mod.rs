//! The detection ops on the GPU. Boxes and scores are passed as maps of shape `[1, 1, boxes, columns]`.

mod decode;
mod map_view;
mod nms;
mod select;

use decode::decode_candidates;
use map_view::{MapView, Maps};
use nms::Candidates;

use super::{Decoder, Nms};
use crate::{
    base::{DType, Result},
    launch::{DevicePtr, GpuContext, KernelSpec, LaunchContext, define_kernel},
    runtime::constants::IOU_TILE_SIZE,
    tensor::{Tensor, TensorView},
};

define_kernel! {
    path = "detection/iou_matrix.cu";
    test_constants = "";
    struct IouMatrixParams {
        first: MapView,
        second: MapView,
        first_count: u32,
        second_count: u32,
        is_3d: u32,
        ious: DevicePtr<f32>,
    }
    /// # Safety
    /// `first` must be `[1, 1, first_count, 7]`, `second` must be `[1, 1, second_count, 7]`, and `ious` must be
    /// `[first_count, second_count]`.
    unsafe fn launch_iou_matrix;
}

define_kernel! {
    path = "detection/load_candidates.cu";
    test_constants = "";
    struct LoadCandidatesParams {
        candidate_counts: DevicePtr<u32>,
        rank_keys: DevicePtr<u64>,
        candidates: DevicePtr,
        boxes: MapView,
        scores: MapView,
        box_count: u32,
    }
    /// # Safety
    /// `boxes` must be `[1, 1, box_count, 7]`, and `scores` must be `[1, 1, box_count, 1]`. The outputs must be
    /// [`Candidates`] with a capacity of `box_count`.
    unsafe fn launch_load_candidates;
}

define_kernel! {
    path = "detection/write_boxes.cu";
    test_constants = "";
    struct WriteBoxesParams {
        kept_counts: DevicePtr<u32>,
        kept_slots: DevicePtr<u32>,
        candidates: DevicePtr,
        capacity: u32,
        group_count: u32,
        max_group_boxes: u32,
        column_count: u32,
        output: DevicePtr<f32>,
    }
    /// # Safety
    /// The inputs must be [`Candidates`] of `capacity` and their NMS result, with `group_count` segments for each grid
    /// row. `output` must be `[grid rows, group_count * max_group_boxes, column_count]`, with 9 or 11 columns.
    unsafe fn launch_write_boxes;
}

pub(super) fn compute_iou_matrix(
    gpu: &dyn GpuContext,
    first: TensorView,
    second: TensorView,
    is_3d: bool,
) -> Result<Tensor> {
    let launcher = LaunchContext::new(gpu)?;
    let (first_count, second_count) = (first.shape()[2], second.shape()[2]);
    let ious = launcher.allocate_uninit(DType::F32, &[first_count, second_count])?;
    let maps = Maps::new(&launcher, &[first, second])?;
    let tile_count = first_count.div_ceil(IOU_TILE_SIZE) * second_count.div_ceil(IOU_TILE_SIZE);
    let config = launcher.get_or_load_function(&KernelSpec::new())?.with_grid([tile_count, 1]);
    // SAFETY: the op has checked the shapes of the boxes, and `ious` is allocated for their counts.
    maps.read_in(&launcher, || unsafe {
        launch_iou_matrix(&launcher, config, |tracker| IouMatrixParams {
            first: maps.get_view(0),
            second: maps.get_view(1),
            first_count: first_count as u32,
            second_count: second_count as u32,
            is_3d: is_3d.into(),
            ious: tracker.track(&ious),
        })
    })?;
    Ok(ious)
}

pub(super) fn suppress_boxes(gpu: &dyn GpuContext, boxes: TensorView, scores: TensorView, nms: &Nms) -> Result<Tensor> {
    let (launcher, box_count) = (LaunchContext::new(gpu)?, boxes.shape()[2]);
    if box_count == 0 {
        return launcher.allocate_filled(DType::I32, &[nms.max_boxes], 0xff);
    }
    let maps = Maps::new(&launcher, &[boxes, scores])?;
    let candidates = Candidates::allocate(&launcher, 1, box_count)?;
    let config = launcher.configure_1d(&KernelSpec::new(), box_count)?;
    // SAFETY: the op has checked the shapes of the boxes and the scores, and `candidates` is allocated for their count.
    maps.read_in(&launcher, || unsafe {
        launch_load_candidates(&launcher, config, |tracker| LoadCandidatesParams {
            candidate_counts: tracker.track(&candidates.counts),
            rank_keys: tracker.track(&candidates.rank_keys),
            candidates: tracker.track(&candidates.records),
            boxes: maps.get_view(0),
            scores: maps.get_view(1),
            box_count: box_count as u32,
        })
    })?;
    // SAFETY: the launch above fills the candidates.
    Ok(unsafe { candidates.suppress(&launcher, nms, &[nms.max_boxes]) }?.slots)
}

pub(super) fn decode_boxes(
    gpu: &dyn GpuContext,
    maps: &[TensorView],
    decoder: &Decoder,
    output_shape @ [batch_size, max_boxes, column_count]: [usize; 3],
) -> Result<Tensor> {
    let launcher = LaunchContext::new(gpu)?;
    let output = launcher.allocate_uninit(DType::F32, &output_shape)?;
    let ([_, height, width, _], maps) = (maps[0].shape_array(), Maps::new(&launcher, maps)?);
    // SAFETY: the op has checked the maps against the decoder.
    let candidates = unsafe { decode_candidates(&launcher, &maps, [batch_size, height, width], decoder) }?;
    let max_group_boxes = decoder.get_max_group_boxes();
    let group_count = max_boxes / max_group_boxes;
    // SAFETY: `decode_candidates` has filled the candidates.
    let kept =
        unsafe { candidates.suppress(&launcher, decoder.get_nms(), &[batch_size, group_count, max_group_boxes]) }?;

    let write_boxes = launcher.get_or_load_function(&KernelSpec::new())?;
    let config = write_boxes.with_grid([write_boxes.get_block_count(max_boxes * column_count), batch_size]);
    // SAFETY: `kept` is the NMS result of `candidates`, and `output` has the decoder's output shape.
    unsafe {
        launch_write_boxes(&launcher, config, |tracker| WriteBoxesParams {
            kept_counts: tracker.track(&kept.counts),
            kept_slots: tracker.track(&kept.slots),
            candidates: tracker.track(&candidates.records),
            capacity: candidates.capacity as u32,
            group_count: group_count as u32,
            max_group_boxes: max_group_boxes as u32,
            column_count: column_count as u32,
            output: tracker.track(&output),
        })
    }?;
    Ok(output)
}
