// Stream compaction of the rows whose `mask` value is nonzero. Writes the indices and sites of the first `capacity`
// such rows in ascending order, and their total count to `selected_count`. Padding rows, whose mask is undefined, are
// skipped.
//
// Constants: DTYPE, of `mask`, which holds bool if DTYPE is undefined; NUM_DIMS; HAS_SITES, without which `sites` and
// `selected_sites` are unused.
#include "common/convert.cuh"
#include "common/scan.cuh"
#include "map/site.cuh"

#ifdef DTYPE
using Mask = Element;
DEVICE bool is_nonzero(Mask value) { return to_accumulator(value) != 0; }
#else
using Mask = u8;
DEVICE bool is_nonzero(Mask value) { return value != 0; }
#endif

KERNEL(SCAN_THREADS)
sparsevox_prune_compact_rows(const Site* __restrict__ sites, const Mask* __restrict__ mask, u64 row_count,
                             u64* scan_state, u32* __restrict__ selected_indices, Site* __restrict__ selected_sites,
                             u64 capacity, u32* selected_count) {
    auto is_selected = [&](u64 row) -> u32 {
        return (!HAS_SITES || sites[row].coords[0] != INVALID_INDEX) && is_nonzero(mask[row]);
    };

    auto store_row = [&](u64 row, u32 output_row, u32 selected) {
        if (selected && output_row < capacity) {
            selected_indices[output_row] = row;
            if constexpr (HAS_SITES) selected_sites[output_row] = sites[row];
        }
    };

    grid_exclusive_scan(scan_state, row_count, is_selected, store_row, [&](u32 total) { *selected_count = total; });
}
