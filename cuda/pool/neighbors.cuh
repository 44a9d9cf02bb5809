// The traversal of one slot of a neighbor table.
#pragma once
#include "common/thread.cuh"

// Calls `visit(entry)` for each tap that is active in the 16 slots around `slot`, in ascending tap order. The entry is
// negative if the slot has no neighbor at that tap.
template <class Visit>
DEVICE void for_each_entry(const u32* __restrict__ entries, const u32* tap_masks, u64 tap_count, u64 row_count,
                           u64 slot, Visit visit) {
    const u64 mask_word_count = (tap_count + 31) / 32;
    for (u32 word_index = 0; word_index < mask_word_count; word_index++) {
        for (u32 active_taps = tap_masks[slot / 16 * mask_word_count + word_index]; active_taps;
             active_taps &= active_taps - 1) {
            const u64 tap = 32 * word_index + __ffs(active_taps) - 1;
            if (tap < tap_count) visit(entries[tap * row_count + slot]);
        }
    }
}
