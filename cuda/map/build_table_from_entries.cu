// Builds a neighbor table from `source_entries`, which is [NUM_TAPS][row_count] in row order.
//
// Constants: those of `map/kernel_shape.cuh`, WRITE_SORT_KEYS.
#include "map/build_table.cuh"

KERNEL(NUM_THREADS)
sparsevox_map_build_table_from_entries(TABLE_PARAMETERS, const u32* __restrict__ source_entries) {
    auto get_unsorted_row = [](u32 slot) { return slot; };

    auto find_neighbors = [&](u32 row, u32 tap_group, u32 absent_key_bits, u32(&neighbors)[TAPS_PER_GROUP]) {
        u32 active_taps = 0;
        #pragma unroll
        for (int i = 0; i < TAPS_PER_GROUP; i++) {
            const u32 tap = tap_group * TAPS_PER_GROUP + i;
            const bool is_candidate = row < row_count && !(TAP_SORT_KEYS.bits[tap] & absent_key_bits);
            neighbors[i] = is_candidate ? source_entries[u64(tap) * row_count + row] : INVALID_INDEX;
            active_taps |= u32(neighbors[i] != INVALID_INDEX) << i;
        }
        return active_taps;
    };

    build_table(TABLE_ARGUMENTS, get_unsorted_row, find_neighbors);
}
