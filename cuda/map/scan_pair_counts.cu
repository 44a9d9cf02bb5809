// Replaces `segment_counts` with their exclusive prefix sum, and writes the offset of each tap to `tap_offsets`. The
// total goes to `tap_offsets[tap_count]` and, unless that is null, to `readback`.
#include "common/scan.cuh"

KERNEL(SCAN_THREADS)
sparsevox_map_scan_pair_counts(u32* segment_counts, u64 tap_count, FastDivmod segments_per_tap, u64* scan_state,
                               u32* tap_offsets, u32* readback) {
    auto load_count = [&](u64 segment) { return segment_counts[segment]; };

    auto store_offset = [&](u64 segment, u32 offset, u32) {
        segment_counts[segment] = offset;
        u64 tap = segment;
        if (segments_per_tap.divmod(tap) == 0) tap_offsets[tap] = offset;
    };

    auto store_total = [&](u32 total) {
        tap_offsets[tap_count] = total;
        if (readback) readback[0] = total;
    };

    grid_exclusive_scan(scan_state, tap_count * segments_per_tap.divisor, load_count, store_offset, store_total);
}
