// The records that the stages of NMS exchange. A segment is one NMS problem, and is `blockIdx.y` in every stage.
#pragma once
#include "detection/footprint.cuh"

struct alignas(16) Candidate {
    // The box and its velocity.
    float values[9];
    float score;
    u32 label, padding;
};
static_assert(sizeof(Candidate) == 4 * NMS_CANDIDATE_LEN, "the host allocates candidates");

// A candidate in rank order. It suppresses only those with the same `class_id`.
struct alignas(16) RankedBox {
    Footprint footprint;
    float threshold;
    u32 class_id;
};
static_assert(sizeof(RankedBox) == 4 * NMS_RANKED_BOX_LEN, "the host allocates ranked boxes");

// Returns a key with the order of `score`, in which both zeros are equal. NaN has the key 0, which means "ignored".
DEVICE u32 make_score_key(float score) {
    u32 magnitude = bit_cast<u32>(score) & 0x7fffffff;
    return score != score ? 0 : score < 0 ? 0x80000000 - magnitude : 0x80000000 + magnitude;
}

// Returns a key that is greater for a higher score, and then for a lower index. It is 0 if `score_key` is 0.
DEVICE u64 make_rank_key(u32 score_key, u32 index) { return score_key ? u64(score_key) << 32 | ~index : 0; }

DEVICE float compute_score(float logit) { return 1 / (1 + expf(-logit)); }
