// Stream compaction of a neighbor table into `pairs`, which is [2][pair_capacity]: input rows, then output rows.
//
// If `pitch` is 0, each tap's pairs follow those of the previous tap. Otherwise they begin at `tap * pitch`, and
// `pair_counts[tap]` receives their number. `is_reversed` exchanges the two lists.
#include "map/table_segment.cuh"

KERNEL(256)
sparsevox_map_compact_pairs(const int* __restrict__ entries, const int* __restrict__ row_permutation,
                            const u32* __restrict__ tap_masks, u64 tap_count, u64 row_count,
                            FastDivmod segments_per_tap, const u32* __restrict__ segment_offsets,
                            const u32* tap_offsets, u64 pitch, u64 pair_capacity, u64 is_reversed,
                            int* __restrict__ pairs, u32* pair_counts) {
    const TableSegment segment(entries, tap_masks, tap_count, row_count, segments_per_tap);
    if (segment.tap >= tap_count) return;

    // Compute the segment's output offset.
    u64 offset = segment_offsets[TableSegment::get_index()];
    if (pitch) offset += segment.tap * pitch - tap_offsets[segment.tap];
    if (pitch && segment.first_slot == 0)
        pair_counts[segment.tap] = tap_offsets[segment.tap + 1] - tap_offsets[segment.tap];

    // Load the output rows.
    int output_rows[ENTRIES_PER_LANE];
    #pragma unroll
    for (int i = 0; i < ENTRIES_PER_LANE; i++)
        output_rows[i] = segment.input_rows[i] >= 0 ? row_permutation[segment.first_slot + 32 * i] : -1;

    // Store the valid pairs in slot order.
    #pragma unroll
    for (int i = 0; i < ENTRIES_PER_LANE; i++) {
        const u32 valid_lanes = __ballot_sync(FULL_WARP_MASK, segment.input_rows[i] >= 0);
        const u64 index = offset + __popc(valid_lanes & make_low_mask(get_lane_index()));
        if (segment.input_rows[i] >= 0 && index < pair_capacity) {
            pairs[is_reversed ? pair_capacity + index : index] = segment.input_rows[i];
            pairs[is_reversed ? index : pair_capacity + index] = output_rows[i];
        }
        offset += __popc(valid_lanes);
    }
}
