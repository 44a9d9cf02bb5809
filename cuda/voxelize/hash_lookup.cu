// Replaces each point's pair from `voxelize/hash_insert.cu` with (sort key, point index). The sort key is the lowest
// point index of its cell, or `point_count` for an out-of-range point.
#include "common/thread.cuh"

KERNEL(256)
sparsevox_voxelize_hash_lookup(const u32* __restrict__ hash_table, u64 point_count, uint2* pairs) {
    const u64 point = get_global_thread_index();
    if (point >= point_count) return;

    const uint2 pair = pairs[point];
    pairs[point] = {pair.y ? ~hash_table[pair.x] : u32(point_count), u32(point)};
}
