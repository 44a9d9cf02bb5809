// Scatters pairs into `entries`, which is [tap_count][target_row_count] and initialized to INVALID_INDEX. Each entry
// receives the lowest source row of its tap and target row, or the lowest pair index if `source_rows` is null.
//
// The lists are compact if `tap_offsets` is not null, and may then end before `pair_count`. Otherwise each tap has
// `pair_counts[tap]` pairs, padded to `pitch`. If `readback` is not null, it is set for a count above `pitch`, an
// out-of-range row, or a target row that repeats within a tap.
#include "map/pair_list.cuh"

KERNEL(256)
sparsevox_map_scatter_pairs(const u32* source_rows, const u32* target_rows, u64 pair_count, const u32* tap_offsets,
                            const u32* pair_counts, u64 pitch, u64 tap_count, u64 source_row_count,
                            u64 target_row_count, u32* entries, u32* readback) {
    // The first `tap_count` threads also check the counts.
    const u64 pair = get_global_thread_index();
    if (pair_counts && pair < tap_count && pair_counts[pair] > pitch) readback[0] = 1;
    if (pair >= pair_count || tap_offsets && pair >= tap_offsets[tap_count]) return;

    // Find the tap, and skip padding.
    const u32 tap = tap_offsets ? find_tap(tap_offsets, tap_count, pair) : pair / pitch;
    if (pair_counts && pair % pitch >= pair_counts[tap]) return;

    // Check and store the pair.
    const u32 source_row = source_rows ? source_rows[pair] : pair, target_row = target_rows[pair];
    const bool is_valid = target_row < target_row_count && (!source_rows || source_row < source_row_count);
    if (!readback) {
        if (is_valid) atomicMin(&entries[tap * target_row_count + target_row], source_row);
    } else if (!is_valid || atomicMin(&entries[tap * target_row_count + target_row], source_row) != INVALID_INDEX) {
        readback[0] = 1;
    }
}
