// The split-K partition of a pair list, whose length is known only on the device.
//
// Splits are equal ranges of positions. Pair p of tap t has the position `p + t * gap`. A split that spans two taps
// fills its pipeline and stores a partial twice, and the gap between them gives it fewer pairs to compensate.
#pragma once
#include "common/math.cuh"
#include "common/thread.cuh"

// The half-open range of positions from `begin` to `end`.
struct PositionRange {
    u32 begin, end;

    DEVICE bool is_empty() const { return begin >= end; }

    DEVICE bool contains(u32 position) const { return position - begin < end - begin; }

    DEVICE PositionRange intersect(PositionRange other) const { return {max(begin, other.begin), min(end, other.end)}; }
};

struct PairSplits {
    static constexpr u32 MAX_GAP = 512;

    const u32* tap_offsets;
    u32 tap_count, pair_count, gap, split_size;

    // `gap` and `split_size` are multiples of `granularity`. Splits beyond the list are empty.
    DEVICE PairSplits(const u32* tap_offsets, u32 tap_count, u32 pair_capacity, u32 split_count, u32 granularity)
        : tap_offsets(tap_offsets), tap_count(tap_count), pair_count(min(tap_offsets[tap_count], pair_capacity)) {
        // Gaps are omitted if the splits have their minimum size, or if they would add more positions than pairs.
        const u32 mean_size = pair_count / split_count;
        const bool has_gaps = mean_size > MIN_PAIRS_PER_SPLIT && tap_count <= split_count;
        gap = has_gaps ? min(mean_size, MAX_GAP) / granularity * granularity : 0;

        const u32 position_count = pair_count + gap * (tap_count - 1);
        const u32 min_size = max((position_count + split_count - 1) / split_count, u32(MIN_PAIRS_PER_SPLIT));
        split_size = (min_size + granularity - 1) / granularity * granularity;
    }

    DEVICE PositionRange get_split_range(u32 split) const { return {split * split_size, (split + 1) * split_size}; }

    DEVICE PositionRange get_tap_range(u32 tap) const {
        return {min(tap_offsets[tap], pair_count) + tap * gap, min(tap_offsets[tap + 1], pair_count) + tap * gap};
    }

    // Calls `visit(tap, range)` for each tap that has pairs in `split`, with the range of all its pairs. All lanes of a
    // warp must call it with the same `split`.
    template <class Visit>
    DEVICE void for_each_tap(u32 split, Visit visit) const {
        const PositionRange split_range = get_split_range(split);
        u32 preceding_count = 0;
        for (u32 tap = 1 + get_lane_index(); tap < tap_count; tap += 32)
            preceding_count += get_tap_range(tap).begin <= split_range.begin;

        for (u32 tap = warp_reduce_add(preceding_count); tap < tap_count; tap++) {
            const PositionRange range = get_tap_range(tap);
            if (range.begin >= split_range.end) break;
            if (!range.intersect(split_range).is_empty()) visit(tap, range);
        }
    }
};
