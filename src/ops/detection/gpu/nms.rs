//! Ranking and greedy suppression of the candidates of independent segments.

use crate::{
    base::{DType, Result},
    launch::{DevicePtr, KernelSpec, LaunchContext, define_kernel},
    ops::detection::{Nms, NmsKind},
    runtime::constants::{
        MAX_DETECTION_CLASSES, MAX_NMS_BOXES, NMS_CANDIDATE_LEN, NMS_RANK_SLOTS, NMS_RANKED_BOX_LEN, NMS_ROUND_WORDS,
        NMS_TILE_SIZE,
    },
    tensor::Tensor,
};

define_kernel! {
    path = "detection/rank_candidates.cu";
    test_constants = "";
    struct RankCandidatesParams {
        candidate_counts: DevicePtr<u32>,
        rank_keys: DevicePtr<u64>,
        candidates: DevicePtr,
        capacity: u32,
        ranked_capacity: u32,
        thresholds: [f32; MAX_DETECTION_CLASSES],
        per_class: u32,
        ranked_counts: DevicePtr<u32>,
        ranked_boxes: DevicePtr,
        ranked_slots: DevicePtr<u32>,
    }
    /// # Safety
    /// The inputs must be filled [`Candidates`] of `capacity`. Each segment must have a grid row that covers
    /// `capacity + 1` slots, and in the outputs one count and `ranked_capacity` boxes and slots.
    unsafe fn launch_rank_candidates;
}

define_kernel! {
    path = "detection/mark_overlaps.cu";
    test_constants = "";
    struct MarkOverlapsParams {
        ranked_counts: DevicePtr<u32>,
        ranked_boxes: DevicePtr,
        ranked_capacity: u32,
        is_circle: u32,
        overlaps: DevicePtr<u32>,
    }
    /// # Safety
    /// The inputs must be the results of [`launch_rank_candidates`], with one grid row for each segment. `overlaps`
    /// must be `[segments, NMS_ROUND_WORDS + ceil(ranked_capacity / 32), ranked_capacity]`.
    unsafe fn launch_mark_overlaps;
}

define_kernel! {
    path = "detection/suppress_overlaps.cu";
    test_constants = "";
    struct SuppressOverlapsParams {
        ranked_counts: DevicePtr<u32>,
        ranked_slots: DevicePtr<u32>,
        overlaps: DevicePtr<u32>,
        ranked_capacity: u32,
        max_boxes: u32,
        kept_counts: DevicePtr<u32>,
        kept_slots: DevicePtr<u32>,
    }
    /// # Safety
    /// The inputs must be the results of [`launch_rank_candidates`] and [`launch_mark_overlaps`], and `ranked_capacity`
    /// at most `MAX_NMS_BOXES`. The grid must be `[1, segments]`, and the outputs must have one count and `max_boxes`
    /// slots for each segment.
    unsafe fn launch_suppress_overlaps;
}

/// The unordered inputs of NMS. They are filled when each segment has a count of at most `capacity`, and that many
/// keys and candidates. The nonzero keys of a segment must be distinct, and labels below `MAX_DETECTION_CLASSES`.
pub(super) struct Candidates {
    pub capacity: usize,
    pub counts: Tensor,
    pub rank_keys: Tensor,
    pub records: Tensor,
}

/// The result of NMS: each segment's count, and the slots of its remaining candidates, padded with -1.
pub(super) struct KeptCandidates {
    pub counts: Tensor,
    pub slots: Tensor,
}

impl Candidates {
    pub fn allocate(launcher: &LaunchContext, segment_count: usize, capacity: usize) -> Result<Self> {
        assert!((1..=MAX_NMS_BOXES).contains(&capacity), "the capacity {capacity} is out of range");
        Ok(Self {
            capacity,
            counts: launcher.allocate_uninit(DType::I32, &[segment_count])?,
            rank_keys: launcher.allocate_uninit(DType::I64, &[segment_count, capacity])?,
            records: launcher.allocate_uninit(DType::F32, &[segment_count, capacity, NMS_CANDIDATE_LEN])?,
        })
    }

    /// Applies `nms`. The result's slots have `slots_shape`, which ends with the maximum number of boxes of a segment.
    ///
    /// # Safety
    /// The kernels that fill the candidates must be enqueued.
    pub unsafe fn suppress(
        &self,
        launcher: &LaunchContext,
        nms: &Nms,
        slots_shape: &[usize],
    ) -> Result<KeptCandidates> {
        let (segment_count, ranked_capacity) = (self.counts.shape()[0], self.capacity.min(nms.max_candidates));
        let allocate = |shape: &[usize]| launcher.allocate_uninit(DType::I32, shape);
        let ranked_counts = allocate(&[segment_count])?;
        let ranked_boxes = allocate(&[segment_count, ranked_capacity, NMS_RANKED_BOX_LEN])?;
        let ranked_slots = allocate(&[segment_count, ranked_capacity])?;
        let overlaps = allocate(&[segment_count, NMS_ROUND_WORDS + ranked_capacity.div_ceil(32), ranked_capacity])?;
        let kept = KeptCandidates { counts: allocate(&[segment_count])?, slots: allocate(slots_shape)? };
        let max_boxes = slots_shape[slots_shape.len() - 1];
        assert_eq!(kept.slots.layout().len(), segment_count * max_boxes, "each segment must have `max_boxes` slots");

        let rank = launcher.get_or_load_function(&KernelSpec::new())?;
        let rank = rank.with_grid([(self.capacity + 1).div_ceil(NMS_RANK_SLOTS), segment_count]);
        let mark = launcher.get_or_load_function(&KernelSpec::new())?;
        let side = ranked_capacity.div_ceil(NMS_TILE_SIZE);
        let mark = mark.with_grid([(side * (side + 1) / 2).min(mark.resident_block_count().max(1)), segment_count]);
        let suppress = launcher.get_or_load_function(&KernelSpec::new())?.with_grid([1, segment_count]);
        // SAFETY: the caller has filled the candidates, whose capacity `allocate` has checked. The buffers above have
        // the shapes that the launch functions require, and each kernel reads the results of the preceding ones.
        unsafe {
            launch_rank_candidates(launcher, rank, |tracker| RankCandidatesParams {
                candidate_counts: tracker.track(&self.counts),
                rank_keys: tracker.track(&self.rank_keys),
                candidates: tracker.track(&self.records),
                capacity: self.capacity as u32,
                ranked_capacity: ranked_capacity as u32,
                thresholds: std::array::from_fn(|label| nms.get_threshold(label)),
                per_class: nms.per_class.into(),
                ranked_counts: tracker.track(&ranked_counts),
                ranked_boxes: tracker.track(&ranked_boxes),
                ranked_slots: tracker.track(&ranked_slots),
            })?;
            launch_mark_overlaps(launcher, mark, |tracker| MarkOverlapsParams {
                ranked_counts: tracker.track(&ranked_counts),
                ranked_boxes: tracker.track(&ranked_boxes),
                ranked_capacity: ranked_capacity as u32,
                is_circle: (nms.kind == NmsKind::Circle).into(),
                overlaps: tracker.track(&overlaps),
            })?;
            launch_suppress_overlaps(launcher, suppress, |tracker| SuppressOverlapsParams {
                ranked_counts: tracker.track(&ranked_counts),
                ranked_slots: tracker.track(&ranked_slots),
                overlaps: tracker.track(&overlaps),
                ranked_capacity: ranked_capacity as u32,
                max_boxes: max_boxes as u32,
                kept_counts: tracker.track(&kept.counts),
                kept_slots: tracker.track(&kept.slots),
            })?;
        }
        Ok(kept)
    }
}
