// TABLE_SEGMENT_SIZE consecutive entries of one tap of a neighbor table, which one warp loads.
#pragma once
#include "common/math.cuh"
#include "common/thread.cuh"

constexpr int ENTRIES_PER_LANE = TABLE_SEGMENT_SIZE / 32;
static_assert(TABLE_SEGMENT_SIZE == 32 * 16, "each lane loads the mask of 16 slots");

struct TableSegment {
    u64 tap, first_slot;
    int input_rows[ENTRIES_PER_LANE];  // The entries of slots `first_slot + 32 * i`, or -1.

    DEVICE static u64 get_index() { return get_global_thread_index() / 32; }

    DEVICE TableSegment(const int* entries, const u32* tap_masks, u64 tap_count, u64 row_count,
                        FastDivmod segments_per_tap)
        : tap(get_index()) {
        // Load the tap's bit of each mask.
        const u64 segment_begin = segments_per_tap.divmod(tap) * TABLE_SEGMENT_SIZE,
                  mask_index = segment_begin / 16 + get_lane_index();
        const bool is_active = tap < tap_count && mask_index * 16 < row_count &&
                               tap_masks[mask_index * ((tap_count + 31) / 32) + tap / 32] >> tap % 32 & 1;
        const u32 active_mask = __ballot_sync(FULL_WARP_MASK, is_active) >> get_lane_index() / 16;

        // Load the entries of the active slots.
        first_slot = segment_begin + get_lane_index();
        #pragma unroll
        for (int i = 0; i < ENTRIES_PER_LANE; i++) {
            input_rows[i] = active_mask >> 2 * i & 1 && first_slot + 32 * i < row_count
                                ? entries[tap * row_count + first_slot + 32 * i]
                                : -1;
        }
    }
};
