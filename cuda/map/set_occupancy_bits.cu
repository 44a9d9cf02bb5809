// Sets the bit, in `level` of `index`, of every neighbor of `sites` under `window`, with one thread per row. The
// preceding levels must be complete. Unless `shape` is null, neighbors beyond its sizes are omitted.
//
// Constants: those of `map/window.cuh`.
#include "map/coord_index.cuh"
#include "map/window.cuh"

KERNEL(256)
sparsevox_map_set_occupancy_bits(const Site* sites, u64 row_count, Window window,
                                 const __grid_constant__ CoordIndex index, OccupancyNode* nodes, u64 level,
                                 const u32* shape) {
    if (get_global_thread_index() >= row_count) return;
    const Site site = sites[get_global_thread_index()];
    if (site.coords[0] >= index.grid.batch_size) return;

    Grid bounds = index.grid;
    if (shape) {
        #pragma unroll
        for (int axis = 0; axis < NUM_DIMS; axis++) bounds.shape[axis] = min(bounds.shape[axis], shape[axis]);
    }

    // Consecutive neighbors in the same node share one atomic operation.
    u32 node_shift = 5 * (index.level_count - level), pending_bits = 0;
    u64 pending_key = 0;
    auto flush_bits = [&] {
        const u32 node_index = pending_bits ? index.find(nodes, pending_key, level) : INVALID_INDEX;
        if (node_index < index.get_node_count(level))
            atomicOr(&nodes[index.level_offsets[level] + node_index].bits, pending_bits);
    };

    window.for_each_neighbor(site, index.grid, bounds, site.coords[0], [&](u64 key) {
        if (key >> node_shift != pending_key >> node_shift) {
            flush_bits();
            pending_bits = 0;
        }
        pending_key = key;
        pending_bits |= 1u << index.get_child(key, level);
    });
    flush_bits();
}
