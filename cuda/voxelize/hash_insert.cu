// Inserts each point's cell into the zeroed `hash_table`, and writes (slot, whether the point is in range) to `pairs`.
// A slot ends with the bit-inverted lowest point index of its cell. The key is recomputed from that point.
//
// Constants: those of `voxelize/params.cuh`.
#include "voxelize/params.cuh"

KERNEL(256)
sparsevox_voxelize_hash_insert(const Element* __restrict__ points, const __grid_constant__ VoxelizeParams params,
                               u32* hash_table, u64 slot_count, uint2* pairs) {
    if (get_global_thread_index() >= params.point_count) return;
    const u32 point = get_global_thread_index();
    const u64 key = params.get_key(points, point);

    // Fibonacci hashing with linear probing.
    u32 slot = __umul64hi(key * 0x9e3779b97f4a7c15, slot_count);
    while (key != params.invalid_key) {
        u32 previous = atomicCAS(hash_table + slot, 0, ~point);
        if (!previous) break;
        if (params.get_key(points, ~previous) == key) {
            if (point < ~previous) atomicMax(hash_table + slot, ~point);
            break;
        }
        slot = slot + 1 == slot_count ? 0 : slot + 1;
    }

    pairs[point] = {slot, key != params.invalid_key};
}
