// Writes the `prefix_count` of the `node_count` nodes from `level_offset`. The scan's state is in the same buffer, at
// `scan_state_offset`. If `readback` is not null, it receives the number of set bits in the level.
#include "common/scan.cuh"
#include "map/coord_index.cuh"

static_assert(sizeof(OccupancyNode) == sizeof(u64), "the scan's state is allocated in nodes");

KERNEL(SCAN_THREADS, constexpr_min(1536, THREADS_PER_SM) / SCAN_THREADS)
sparsevox_map_scan_popcounts(OccupancyNode* nodes, u64 level_offset, u64 node_count, u64 scan_state_offset,
                             u32* readback) {
    OccupancyNode* level_nodes = nodes + level_offset;

    auto load_popcount = [&](u64 i) { return __popc(level_nodes[i].bits); };
    auto store_prefix = [&](u64 i, u32 prefix, u32) { level_nodes[i].prefix_count = prefix; };
    auto store_total = [&](u32 total) {
        if (readback) readback[0] = total;
    };

    grid_exclusive_scan(reinterpret_cast<u64*>(nodes + scan_state_offset), node_count, load_popcount, store_prefix,
                        store_total);
}
