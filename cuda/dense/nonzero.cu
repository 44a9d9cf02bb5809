// Writes to `sites`, in ascending order, the coordinates of the first `capacity` cells of a contiguous channels-last
// tensor that have a nonzero channel. If `readback` is not null, it receives the number of such cells.
//
// Constants: DTYPE, NUM_DIMS.
#include "common/convert.cuh"
#include "common/scan.cuh"
#include "map/site.cuh"

KERNEL(SCAN_THREADS)
sparsevox_dense_nonzero(const Element* __restrict__ dense, u64 cell_count, u64 channel_count, Grid grid,
                        u64* scan_state, Site* sites, u64 capacity, u32* readback) {
    auto is_nonzero = [&](u64 cell) -> u32 {
        for (u64 channel = 0; channel < channel_count; channel++) {
            if (to_accumulator(dense[cell * channel_count + channel]) != 0) return 1;
        }
        return 0;
    };

    auto store_site = [&](u64 cell, u32 row, u32 is_selected) {
        if (!is_selected || row >= capacity) return;
        #pragma unroll
        for (int axis = NUM_DIMS - 1; axis >= 0; axis--) {
            sites[row].coords[1 + axis] = cell % grid.shape[axis];
            cell /= grid.shape[axis];
        }
        sites[row].coords[0] = cell;
    };

    auto store_total = [&](u32 total) {
        if (readback) readback[0] = total;
    };

    grid_exclusive_scan(scan_state, cell_count, is_nonzero, store_site, store_total);
}
