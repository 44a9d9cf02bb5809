//! The radix select of `cuda/detection/select.cuh`, which finds the top-k scores of each segment.

use super::{
    map_view::{MapView, Maps},
    nms::Candidates,
};
use crate::{
    base::{DType, Result},
    launch::{ArgumentTracker, DevicePtr, KernelSpec, LaunchContext, define_kernel},
    ops::detection::Decoder,
    runtime::constants::{MAX_DETECTION_CLASSES, SELECT_LAST_BINS, SELECT_STATE_LEN, SELECT_TILE_SIZE},
    tensor::Tensor,
};

/// `ScoreGroup` of `cuda/detection/write_score_keys.cu`.
#[derive(Clone, Copy)]
#[repr(C)]
struct ScoreGroupParams {
    map: MapView,
    items_per_cell: u32,
    first_channel: u32,
    channel_step: u32,
    channel_count: u32,
}

/// `CollectBuffers` of `cuda/detection/collect.cuh`.
#[repr(C)]
pub(super) struct CollectBuffers {
    states: DevicePtr,
    score_keys: DevicePtr<u32>,
    tile_histograms: DevicePtr<u32>,
    candidate_counts: DevicePtr<u32>,
    rank_keys: DevicePtr<u64>,
    candidates: DevicePtr,
    capacity: usize,
}

define_kernel! {
    path = "detection/write_score_keys.cu";
    test_constants = "";
    struct WriteScoreKeysParams {
        groups: [ScoreGroupParams; MAX_DETECTION_CLASSES],
        group_count: u32,
        height: u32,
        width: u32,
        min_logit: f32,
        peaks_only: u32,
        states: DevicePtr,
        score_keys: DevicePtr<u32>,
        candidate_counts: DevicePtr<u32>,
    }
    /// # Safety
    /// The grid must be `[tiles, batch * group_count]`. Each group's map must be `[batch, height, width, _]` and have
    /// the group's channels. Each segment must have a zeroed state and a count, and each block a tile of `score_keys`.
    unsafe fn launch_write_score_keys;
}

define_kernel! {
    path = "detection/refine_selection.cu";
    test_constants = "";
    struct RefineSelectionParams {
        score_keys: DevicePtr<u32>,
        pass: u32,
        top_k: u32,
        states: DevicePtr,
        tile_histograms: DevicePtr<u32>,
    }
    /// # Safety
    /// `pass` must be 1 or 2, and the earlier passes must be enqueued with the same grid and buffers. `tile_histograms`
    /// must have `SELECT_LAST_BINS` elements for each block.
    unsafe fn launch_refine_selection;
}

/// The state after the three counting passes. A kernel that includes `collect.cuh` then fills `candidates`.
pub(super) struct SelectedScores {
    pub grid: [usize; 2],
    pub candidates: Candidates,
    states: Tensor,
    score_keys: Tensor,
    tile_histograms: Tensor,
}

impl SelectedScores {
    /// # Safety
    /// `maps` must be `[batch_size, height, width, _]`, and `decoder` must have accepted their shapes.
    pub unsafe fn new(
        launcher: &LaunchContext,
        maps: &Maps,
        [batch_size, height, width]: [usize; 3],
        decoder: &Decoder,
    ) -> Result<Self> {
        let (groups, selection) = (decoder.list_score_groups(), decoder.get_selection());
        let item_count = groups.iter().map(|group| height * width * group.items_per_cell).fold(1, usize::max);
        let grid @ [tile_count, segment_count] = [item_count.div_ceil(SELECT_TILE_SIZE), batch_size * groups.len()];
        let candidates = Candidates::allocate(launcher, segment_count, selection.top_k.min(item_count))?;
        let states = launcher.allocate_zeros(DType::I32, &[segment_count, SELECT_STATE_LEN])?;
        let score_keys = launcher.allocate_uninit(DType::I32, &[segment_count, tile_count, SELECT_TILE_SIZE])?;
        let tile_histograms = launcher.allocate_uninit(DType::I32, &[segment_count, tile_count, SELECT_LAST_BINS])?;

        // The kernel ignores the elements after the last group.
        let group_params = std::array::from_fn(|index| {
            let group = groups[index.min(groups.len() - 1)];
            ScoreGroupParams {
                map: maps.get_view(group.map_index),
                items_per_cell: group.items_per_cell as u32,
                first_channel: group.first_channel as u32,
                channel_step: group.channel_step as u32,
                channel_count: group.channel_count as u32,
            }
        });
        let write_keys = launcher.get_or_load_function(&KernelSpec::new())?.with_grid(grid);
        let refine = launcher.get_or_load_function(&KernelSpec::new())?;
        // SAFETY: the caller has checked the maps, and the buffers are allocated above for `grid`.
        maps.read_in(launcher, || unsafe {
            launch_write_score_keys(launcher, write_keys, |tracker| WriteScoreKeysParams {
                groups: group_params,
                group_count: groups.len() as u32,
                height: height as u32,
                width: width as u32,
                min_logit: selection.min_logit,
                peaks_only: selection.peaks_only.into(),
                states: tracker.track(&states),
                score_keys: tracker.track(&score_keys),
                candidate_counts: tracker.track(&candidates.counts),
            })
        })?;
        for pass in [1, 2] {
            // SAFETY: the passes are enqueued in order, with the same grid and buffers.
            unsafe {
                launch_refine_selection(launcher, refine.with_grid(grid), |tracker| RefineSelectionParams {
                    score_keys: tracker.track(&score_keys),
                    pass,
                    top_k: candidates.capacity as u32,
                    states: tracker.track(&states),
                    tile_histograms: tracker.track(&tile_histograms),
                })
            }?;
        }
        Ok(Self { grid, candidates, states, score_keys, tile_histograms })
    }

    pub fn track_buffers<'a>(&'a self, tracker: &mut ArgumentTracker<'a>) -> CollectBuffers {
        CollectBuffers {
            states: tracker.track(&self.states),
            score_keys: tracker.track(&self.score_keys),
            tile_histograms: tracker.track(&self.tile_histograms),
            candidate_counts: tracker.track(&self.candidates.counts),
            rank_keys: tracker.track(&self.candidates.rank_keys),
            candidates: tracker.track(&self.candidates.records),
            capacity: self.candidates.capacity,
        }
    }
}
