// Greedy NMS over an `OverlapMask`, with one block per segment. Writes the slots of the first `max_boxes`
// remaining boxes to `kept_slots`, padded with -1, and their number to `kept_counts`.
//
// A thread decides one box of each round. It loads all its words before the round's sequential part, in
// which the warps decide their boxes in turn.
#include "common/math.cuh"
#include "common/thread.cuh"
#include "detection/overlap_mask.cuh"

constexpr int NUM_WARPS = NMS_ROUND_WORDS, NUM_THREADS = ROUND_SIZE;
static_assert(NMS_ROUND_WORDS == 32, "a warp loads one word of a round with each lane");

KERNEL(NUM_THREADS)
sparsevox_detection_suppress_overlaps(const u32* __restrict__ ranked_counts, const u32* __restrict__ ranked_slots,
                                      const u32* __restrict__ overlaps, u32 ranked_capacity, u32 max_boxes,
                                      u32* __restrict__ kept_counts, u32* __restrict__ kept_slots) {
    __shared__ u32 kept_masks[MAX_NMS_BOXES / 32], suppressed_masks[NUM_WARPS];
    u64 segment = blockIdx.y;
    u32 count = ranked_counts[segment], warp = threadIdx.x / 32, kept_count = 0;
    OverlapMask<const u32> mask(overlaps, ranked_capacity);
    kept_slots += segment * max_boxes;

    for (u32 first_box = 0; first_box < count && kept_count < max_boxes; first_box += NUM_THREADS) {
        u32 box = first_box + threadIdx.x, first_word = first_box / 32;

        // Combine the rows of the boxes that earlier rounds have kept. A warp reads those that it has decided.
        u32 suppressed_mask = 0, lane_word = first_word + get_lane_index();
        for (u32 word = warp; word < first_word; word += NUM_WARPS) {
            u32 kept_mask = 32 * lane_word < count ? kept_masks[word] : 0, row_words[32];
            #pragma unroll
            for (int i = 0; i < 32; i++) {
                row_words[i] = kept_mask >> i & 1 ? mask.get_cross_round_word(32 * word + i, lane_word) : 0;
            }
            #pragma unroll
            for (int i = 0; i < 32; i++) suppressed_mask |= row_words[i];
        }
        if (warp == 0) suppressed_masks[get_lane_index()] = 0;
        __syncthreads();
        if (suppressed_mask) atomicOr(&suppressed_masks[get_lane_index()], suppressed_mask);
        __syncthreads();
        u32 suppressors = box >= count || (suppressed_masks[warp] >> get_lane_index() & 1);

        u32 words[NUM_WARPS], position = INVALID_INDEX;
        #pragma unroll
        for (int i = 0; i < NUM_WARPS; i++) {
            words[i] = !suppressors && i <= warp ? mask.get_same_round_word(i, box) : 0;
        }

        #pragma unroll
        for (int i = 0; i < NUM_WARPS; i++) {
            if (first_box + 32 * i >= count || kept_count >= max_boxes) break;
            if (i == warp) {
                // A lane depends only on lower lanes, so iteration k finalizes lane k, and the fixed point is unique.
                u32 kept_mask = __ballot_sync(FULL_WARP_MASK, !suppressors), previous_mask;
                do {
                    previous_mask = kept_mask;
                    kept_mask = __ballot_sync(FULL_WARP_MASK, !suppressors && !(words[i] & previous_mask));
                } while (kept_mask != previous_mask);
                if (get_lane_index() == 0) kept_masks[first_word + i] = kept_mask;
                if (kept_mask >> get_lane_index() & 1) {
                    position = kept_count + __popc(kept_mask & make_low_mask(get_lane_index()));
                }
            }
            __syncthreads();
            u32 kept_mask = kept_masks[first_word + i];
            suppressors |= words[i] & kept_mask;
            kept_count += __popc(kept_mask);
        }
        if (position < max_boxes) kept_slots[position] = ranked_slots[segment * ranked_capacity + box];
    }

    for (u32 position = kept_count + threadIdx.x; position < max_boxes; position += NUM_THREADS) {
        kept_slots[position] = INVALID_INDEX;
    }
    if (threadIdx.x == 0) kept_counts[segment] = min(kept_count, max_boxes);
}
