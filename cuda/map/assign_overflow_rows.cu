// Assigns an overflow row to each pair that collides with a lower pair of the same tap and target row.
//
// `first_pairs` is [tap_count][row_count], and holds the lowest pair index of each entry. The i-th colliding pair gets
// the target `row_count + i` in `new_target_rows`, and `overflow_rows[i]` receives its original target. `readback[0]`
// receives the number of collisions.
#include "common/scan.cuh"
#include "map/pair_list.cuh"

KERNEL(SCAN_THREADS)
sparsevox_map_assign_overflow_rows(const u32* target_rows, u64 pair_count, const u32* tap_offsets, u64 tap_count,
                                   u64 row_count, const u32* first_pairs, u64* scan_state, u32* new_target_rows,
                                   u32* overflow_rows, u32* readback) {
    auto is_collision = [&](u64 pair) -> u32 {
        return target_rows[pair] < row_count &&
               first_pairs[find_tap(tap_offsets, tap_count, pair) * row_count + target_rows[pair]] != pair;
    };

    auto store_target = [&](u64 pair, u32 overflow_index, u32 collides) {
        new_target_rows[pair] = collides ? row_count + overflow_index : target_rows[pair];
        if (collides) overflow_rows[overflow_index] = target_rows[pair];
    };

    grid_exclusive_scan(scan_state, pair_count, is_collision, store_target, [&](u32 total) { readback[0] = total; });
}
