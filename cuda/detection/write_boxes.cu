// Concatenates the kept candidates of each sample's `group_count` segments into `output`, which is
// [gridDim.y][group_count * max_group_boxes][column_count]. One thread writes one value.
#include "common/thread.cuh"
#include "detection/candidate.cuh"

KERNEL(256)
sparsevox_detection_write_boxes(const u32* __restrict__ kept_counts, const u32* __restrict__ kept_slots,
                                const Candidate* __restrict__ candidates, u32 capacity, u32 group_count,
                                u32 max_group_boxes, u32 column_count, float* __restrict__ output) {
    u32 index = get_global_thread_index(), sample_size = group_count * max_group_boxes * column_count;
    if (index >= sample_size) return;
    u32 row = index / column_count, column = index % column_count;

    // Find the segment that contains the row.
    u32 segment = INVALID_INDEX, position = 0, first_row = 0;
    #pragma unroll 4
    for (u32 group = 0; group < group_count; group++) {
        u32 kept_count = kept_counts[blockIdx.y * group_count + group];
        if (row - first_row < kept_count) segment = blockIdx.y * group_count + group, position = row - first_row;
        first_row += kept_count;
    }

    float value = column == column_count - 1 ? -1 : 0;
    if (segment != INVALID_INDEX) {
        u32 slot = kept_slots[u64(segment) * max_group_boxes + position];
        const Candidate& candidate = candidates[u64(segment) * capacity + slot];
        value = column < column_count - 2    ? candidate.values[column]
                : column == column_count - 2 ? candidate.score
                                             : float(candidate.label);
    }
    output[u64(blockIdx.y) * sample_size + index] = value;
}
