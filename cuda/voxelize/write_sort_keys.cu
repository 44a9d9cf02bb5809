// Writes (32 bits of the cell key, point index) for each point. If `key_shift` is 0 it writes the low half in point
// order. If it is 32 it writes the high half, in the order that `pairs` already has.
//
// Constants: those of `voxelize/params.cuh`.
#include "voxelize/params.cuh"

KERNEL(256)
sparsevox_voxelize_write_sort_keys(const Element* __restrict__ points, const __grid_constant__ VoxelizeParams params,
                                   u64 key_shift, uint2* pairs) {
    const u64 index = get_global_thread_index();
    if (index >= params.point_count) return;

    const u32 point = key_shift ? pairs[index].y : u32(index);
    pairs[index] = {u32(params.get_key(points, point) >> key_shift), point};
}
