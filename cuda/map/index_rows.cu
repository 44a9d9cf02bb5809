// Completes the index of caller-provided `sites`: copies them to `copied_sites` unless that is null, and records the
// lowest row of each rank. Sets `readback[1]` if a site is outside the grid.
//
// Constants: NUM_DIMS.
#include "map/coord_index.cuh"

KERNEL(256)
sparsevox_map_index_rows(const Site* sites, const __grid_constant__ CoordIndex index, OccupancyNode* nodes,
                         Site* copied_sites, u32* readback) {
    const u64 row = get_global_thread_index();
    if (row >= index.row_count) return;

    // Copy and check the site.
    const Site site = sites[row];
    if (copied_sites) copied_sites[row] = site;
    if (!site.is_within(index.grid)) {
        readback[1] = 1;
        return;
    }

    // Rows are bit-inverted, so that `atomicMax` on zeroed memory selects the lowest.
    const u32 rank = index.find(nodes, site.get_key(index.grid));
    if (rank < index.row_count) atomicMax(index.get_inverted_first_rows(nodes) + rank, ~u32(row));
}
