// Converts `box_count` boxes and scores to the candidates of one segment. A candidate's slot is its box's index.
#include "common/thread.cuh"
#include "detection/candidate.cuh"
#include "detection/map_view.cuh"

KERNEL(256)
sparsevox_detection_load_candidates(u32* candidate_counts, u64* rank_keys, Candidate* candidates, MapView boxes,
                                    MapView scores, u32 box_count) {
    u32 index = get_global_thread_index();
    if (index == 0) *candidate_counts = box_count;
    if (index >= box_count) return;

    Candidate candidate = {};
    boxes.read_channels<7>({0, 0, index}, 0, candidate.values);
    candidate.score = scores.read({0, 0, index}, 0);
    candidates[index] = candidate;
    rank_keys[index] = make_rank_key(make_score_key(candidate.score), index);
}
