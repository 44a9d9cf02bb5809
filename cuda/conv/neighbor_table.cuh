// Read access to a neighbor table of NUM_TAPS taps, which `src/map/table/mod.rs` describes.
//
// A slot is a row's index in the table's sorted order. Table values are not trusted: a kernel must check each against
// a row count before it uses it as an index.
#pragma once
#include "common/math.cuh"
#include "ptx/address.cuh"

constexpr int MASK_WORDS = ceil_div(NUM_TAPS, 32);

struct NeighborTable {
    const u32* entries;          // [NUM_TAPS][row_count]: the input row that each tap of each slot reads.
    const u32* row_permutation;  // [row_count]: the output row of each slot.
    const u32* tap_masks;        // [ceil(row_count / 16)][MASK_WORDS]: the active taps of every 16 slots.
    u32 row_count;

    // `is_active` is the bit of `tap` in the mask of `slot`. The entry of an inactive tap is not loaded.
    DEVICE u32 load_input_row(int tap, u32 slot, bool is_active) const {
        return is_active && slot < row_count ? __ldg(entries + u64(tap) * row_count + slot) : INVALID_INDEX;
    }

    // Returns the address of the first entry of `slot`, clamped to the last slot, for repeated calls of `load_entry`.
    DEVICE const u32* get_slot_entries(u32 slot) const { return keep_in_register(entries + min(slot, row_count - 1)); }

    // The pitch is in bytes, so the address takes one wide multiply-add.
    DEVICE const u32* get_tap_entry(const u32* slot_entries, u32 tap) const {
        return reinterpret_cast<const u32*>(reinterpret_cast<const u8*>(slot_entries) + u64(tap) * (4 * row_count));
    }

    // Returns INVALID_INDEX if `tap` is negative.
    DEVICE u32 load_entry(const u32* slot_entries, int tap) const {
        return tap < 0 ? INVALID_INDEX : __ldg(get_tap_entry(slot_entries, tap));
    }

    DEVICE u32 load_output_row(u32 slot) const {
        return slot < row_count ? __ldg(row_permutation + slot) : INVALID_INDEX;
    }
};

// Iterates in ascending order over the taps that are active in `slot_count` consecutive slots, a multiple of 16 up
// to `TileRows`. All lanes of a warp must advance it together.
template <int TileRows>
struct ActiveTapIterator {
    static_assert(TileRows % 16 == 0 && TileRows <= 16 * 32, "each lane holds the mask of 16 slots");

    NeighborTable table;
    u32 first_slot, slot_count;
    u32 lane_mask;       // The current mask word of this lane's 16 slots.
    u32 remaining_taps;  // The tile's taps in the current word that `next` has not returned.
    int word_index = 0;

    // `first_mask` is the result of `load_mask` for word 0, for callers that prefetch it.
    DEVICE ActiveTapIterator(const NeighborTable& table, u32 first_slot, u32 slot_count, u32 first_mask)
        : table(table), first_slot(first_slot), slot_count(slot_count) {
        set_mask(first_mask);
    }

    DEVICE ActiveTapIterator(const NeighborTable& table, u32 first_slot, u32 slot_count = TileRows)
        : ActiveTapIterator(table, first_slot, slot_count, load_mask(table, first_slot, slot_count)) {}

    DEVICE static void prefetch_masks(const NeighborTable& table, u32 first_slot) {
        if (first_slot < table.row_count) prefetch_l1(table.tap_masks + u64(first_slot / 16) * MASK_WORDS);
    }

    DEVICE static u32 load_mask(const NeighborTable& table, u32 first_slot, u32 slot_count = TileRows,
                                int word_index = 0) {
        const u32 index_in_tile = TileRows == 16 ? 0 : get_lane_index();
        const u32 mask_index = first_slot / 16 + index_in_tile;
        return index_in_tile < slot_count / 16 && mask_index * 16 < table.row_count
                   ? __ldg(table.tap_masks + u64(mask_index) * MASK_WORDS + word_index)
                   : 0;
    }

    DEVICE void set_mask(u32 mask) {
        lane_mask = mask;
        remaining_taps = TileRows == 16 ? lane_mask : warp_reduce_or(lane_mask);

        // Clear the bits beyond the last tap, since masks are not trusted.
        if (NUM_TAPS % 32 && word_index == MASK_WORDS - 1) remaining_taps &= make_low_mask(NUM_TAPS % 32);
    }

    DEVICE bool has_next() {
        if constexpr (MASK_WORDS > 1) {
            while (!remaining_taps && word_index + 1 < MASK_WORDS) {
                word_index++;
                set_mask(load_mask(table, first_slot, slot_count, word_index));
            }
        }
        return remaining_taps;
    }

    // Returns the next active tap, or -1 if none remains.
    DEVICE int next() {
        int tap = has_next() ? 32 * word_index + __ffs(remaining_taps) - 1 : -1;
        remaining_taps &= remaining_taps - 1;
        return tap;
    }

    // Like `next`, for aligned groups of `GroupSize` taps. Returns the index of the next group that has an active tap,
    // or -1, and writes the mask of its active taps to `group_taps`.
    template <int GroupSize>
    DEVICE int next_group(u32& group_taps) {
        static_assert(32 % GroupSize == 0, "a group must be within one word");
        if constexpr (GroupSize == 1) {
            group_taps = 1;
            return next();
        }

        const bool has_group = has_next();
        const u32 first_bit = __ffs(remaining_taps) - 1 & 32 - GroupSize;
        group_taps = remaining_taps >> first_bit & make_low_mask(GroupSize);
        remaining_taps ^= group_taps << first_bit;
        return has_group ? int((32 * word_index + first_bit) / GroupSize) : -1;
    }

    // Removes `tap` from the remaining taps of the current word, and returns whether it was one of them.
    DEVICE bool remove(int tap) {
        const u32 bit = tap / 32 == word_index ? remaining_taps & 1u << tap % 32 : 0;
        remaining_taps ^= bit;
        return bit;
    }

    // Prefetches the entries of `slot` for the remaining taps of the current word, one tap per lane.
    DEVICE void prefetch_entries(u32 slot) const {
        if (remaining_taps >> get_lane_index() & 1) {
            prefetch_l1(table.entries + u64(32 * word_index + get_lane_index()) * table.row_count +
                        min(slot, table.row_count - 1));
        }
    }

    // Returns one bit per 16 slots, set if `tap` is active in them. `tap` must be in the current word.
    DEVICE u32 get_row_mask(int tap) const {
        return __ballot_sync(FULL_WARP_MASK, tap >= 0 && lane_mask >> tap % 32 & 1);
    }
};
