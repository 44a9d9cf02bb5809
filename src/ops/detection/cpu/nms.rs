//! Ranking and greedy suppression of candidates.

use std::cmp::Reverse;

use super::footprint::{Footprint, compute_iou};
use crate::{
    base::{Result, host_memory::try_push},
    ops::detection::{Nms, NmsKind},
};

/// A key that sorts by descending score, and then by ascending index.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct RankKey(Reverse<i32>, u32);

impl RankKey {
    /// Returns `None` if `score` is NaN.
    #[inline]
    pub fn new(score: f32, index: usize) -> Option<Self> {
        let magnitude = score.abs().to_bits() as i32;
        (!score.is_nan()).then_some(Self(Reverse(if score < 0.0 { -magnitude } else { magnitude }), index as u32))
    }

    pub fn index(self) -> usize {
        self.1 as usize
    }
}

#[derive(Clone, Copy)]
pub(super) struct Candidate {
    pub key: RankKey,
    /// The box and its velocity.
    pub values: [f32; 9],
    pub score: f32,
    pub label: usize,
}

/// Replaces `candidates` with those that remain after NMS, in the order of their keys.
pub(super) fn suppress_candidates(candidates: &mut Vec<Candidate>, nms: &Nms) -> Result<()> {
    candidates.sort_unstable_by_key(|candidate| candidate.key);
    let mut kept: Vec<(Footprint, usize, f32)> = Vec::new();
    for index in 0..candidates.len().min(nms.max_candidates) {
        if kept.len() == nms.max_boxes {
            break;
        }
        let candidate = candidates[index];
        let footprint = Footprint::new(&candidate.values);
        let suppresses = |(other, label, threshold): &(Footprint, usize, f32)| match nms.kind {
            _ if nms.per_class && *label != candidate.label => false,
            NmsKind::Circle => other.is_within(&footprint, *threshold),
            NmsKind::Rotated => {
                let area = other.intersect(&footprint);
                area > 0.0 && compute_iou(area, other.get_area(), footprint.get_area()) > *threshold
            }
        };
        if !kept.iter().any(suppresses) {
            candidates[kept.len()] = candidate;
            try_push(&mut kept, (footprint, candidate.label, nms.get_threshold(candidate.label)))?;
        }
    }
    candidates.truncate(kept.len());
    Ok(())
}
