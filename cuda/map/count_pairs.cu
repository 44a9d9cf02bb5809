// Writes the number of pairs in each segment of a neighbor table to `segment_counts`, with one warp per segment.
#include "map/table_segment.cuh"

KERNEL(256)
sparsevox_map_count_pairs(const int* __restrict__ entries, const u32* __restrict__ tap_masks, u64 tap_count,
                          u64 row_count, FastDivmod segments_per_tap, u32* segment_counts, u64* scan_state,
                          u64 scan_state_size) {
    // Zero the state of `map/scan_pair_counts.cu`, which saves a memset.
    if (get_global_thread_index() < scan_state_size) scan_state[get_global_thread_index()] = 0;

    // Count the valid entries.
    const TableSegment segment(entries, tap_masks, tap_count, row_count, segments_per_tap);
    u32 pair_count = 0;
    #pragma unroll
    for (int input_row : segment.input_rows) pair_count += input_row >= 0;
    pair_count = warp_reduce_add(pair_count);
    if (segment.tap < tap_count && get_lane_index() == 0) segment_counts[TableSegment::get_index()] = pair_count;
}
