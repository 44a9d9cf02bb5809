// Assigns consecutive ids to the segments of equal keys in the sorted `pairs`. Out-of-range points have
// `invalid_sort_key`, and form the last segment.
//
// `segment_offsets` receives each segment's first index, followed by the point count. `point_voxel_ids` receives each
// point's id, or -1 if it is out of range or its id is at least `max_voxels`. `readback[0]` receives the segment count,
// and `readback[1]` the number of out-of-range points if there are any.
//
// Constants: those of `voxelize/params.cuh`.
#include "common/scan.cuh"
#include "voxelize/params.cuh"

KERNEL(SCAN_THREADS)
sparsevox_voxelize_assign_voxel_ids(const Element* __restrict__ points, const __grid_constant__ VoxelizeParams params,
                                    const uint2* __restrict__ pairs, u64 invalid_sort_key, u64 max_voxels,
                                    u64* scan_state, u32* segment_offsets, int* point_voxel_ids, u32* readback) {
    // A key of more than 32 bits does not fit in its pair, and is recomputed.
    auto get_sort_key = [&](u64 i) -> u64 {
        return invalid_sort_key >> 32 ? params.get_key(points, pairs[i].y) : pairs[i].x;
    };
    auto is_segment_head = [&](u64 i) -> u32 { return i == 0 || get_sort_key(i) != get_sort_key(i - 1); };

    auto store_id = [&](u64 i, u32 preceding_head_count, u32 is_head) {
        u32 segment = preceding_head_count + is_head - 1;
        bool is_out_of_range = get_sort_key(i) == invalid_sort_key;
        point_voxel_ids[pairs[i].y] = is_out_of_range || segment >= max_voxels ? -1 : int(segment);
        if (is_head) segment_offsets[segment] = i;
        if (is_head && is_out_of_range) readback[1] = params.point_count - i;
    };

    auto store_total = [&](u32 segment_count) {
        segment_offsets[segment_count] = params.point_count;
        readback[0] = segment_count;
    };

    grid_exclusive_scan(scan_state, params.point_count, is_segment_head, store_id, store_total);
}
