// Searches in a compact pair list, in which tap t has the pairs in [tap_offsets[t], tap_offsets[t + 1]).
#pragma once
#include "common/math.cuh"
#include "common/thread.cuh"

// Returns the last tap that begins at or before `pair`, by binary search.
DEVICE u32 find_tap(const u32* tap_offsets, u32 tap_count, u32 pair) {
    u32 low = 0, high = tap_count;
    while (high - low > 1) {
        u32 middle = (low + high) / 2;
        if (tap_offsets[middle] <= pair) {
            low = middle;
        } else {
            high = middle;
        }
    }
    return low;
}

// Returns whether `tap_offsets` is nondecreasing. All lanes of a warp must call it.
DEVICE bool warp_is_sorted(const u32* tap_offsets, u32 tap_count) {
    bool is_sorted = true;
    for (u32 tap = get_lane_index(); tap < tap_count; tap += 32) is_sorted &= tap_offsets[tap] <= tap_offsets[tap + 1];
    return __all_sync(FULL_WARP_MASK, is_sorted);
}
