// Writes the range [begin, end) of each key less than `target_row_count` in the sorted `pairs` to
// `segment_ranges[key]`, which must be zeroed.
#include "common/thread.cuh"

KERNEL(512)
sparsevox_scatter_find_segment_offsets(const uint2* __restrict__ pairs, u64 pair_count, u64 target_row_count,
                                       uint2* segment_ranges) {
    const u64 index = get_global_thread_index();
    if (index >= pair_count || pairs[index].x >= target_row_count) return;

    const u32 key = pairs[index].x;
    if (index == 0 || pairs[index - 1].x != key) segment_ranges[key].x = index;
    if (index + 1 == pair_count || pairs[index + 1].x != key) segment_ranges[key].y = index + 1;
}
