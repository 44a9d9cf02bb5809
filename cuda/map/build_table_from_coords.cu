// Builds the neighbor table of `window` by looking up the neighbors of each of `output_sites` in the input's `index`.
//
// `inverted_output_rows` is null or holds the bit-inverted output row of each rank. Starting from that order improves
// the locality of the lookups and of the convolution's gathers. If `is_submanifold`, the center tap reads the row
// itself.
//
// Constants: those of `map/window.cuh`, WRITE_SORT_KEYS.
#include "map/build_table.cuh"
#include "map/coord_index.cuh"
#include "map/window.cuh"

constexpr int RUNS_PER_GROUP = TAPS_PER_GROUP / RUN_LENGTH, CENTER_TAP = get_center_tap();
static_assert(RUN_LENGTH <= 2 * INDEX_PADDING_NODES, "the padding must hold the inverted rows of a run");

// The most threads per SM that leave registers for all runs.
constexpr int TARGET_THREAD_COUNT = RUNS_PER_GROUP <= 4                          ? 1536
                                    : TAPS_PER_GROUP <= 9 || RUNS_PER_GROUP <= 5 ? 1024
                                                                                 : 768;

KERNEL(NUM_THREADS, constexpr_min(TARGET_THREAD_COUNT, THREADS_PER_SM) / NUM_THREADS)
sparsevox_map_build_table_from_coords(TABLE_PARAMETERS, const Site* __restrict__ output_sites,
                                      const u32* inverted_output_rows, Window window,
                                      const __grid_constant__ CoordIndex index, const OccupancyNode* __restrict__ nodes,
                                      u64 is_submanifold) {
    auto get_unsorted_row = [&](u32 slot) { return inverted_output_rows ? ~inverted_output_rows[slot] : slot; };

    auto find_neighbors = [&](u32 row, u32 tap_group, u32 absent_key_bits, u32(&neighbors)[TAPS_PER_GROUP]) {
        const Site site = row < row_count ? output_sites[row] : Site::make_padding();
        if (site.coords[0] >= index.grid.batch_size) {
            #pragma unroll
            for (int i = 0; i < TAPS_PER_GROUP; i++) neighbors[i] = INVALID_INDEX;
            return 0u;
        }

        // Compute the first key of each run, and clip the run to the grid.
        u64 keys[RUNS_PER_GROUP];
        u32 ranks[RUNS_PER_GROUP], occupancy[RUNS_PER_GROUP], clipped_count = 0, valid_length = 1;
        #pragma unroll
        for (int run = 0; run < RUNS_PER_GROUP; run++) {
            Site neighbor = window.get_neighbor(site, tap_group, run * RUN_LENGTH);
            if constexpr (RUN_LENGTH > 1) {
                clipped_count = -neighbor.coords[NUM_DIMS] < RUN_LENGTH ? -neighbor.coords[NUM_DIMS] : 0;
                neighbor.coords[NUM_DIMS] += clipped_count;
                valid_length =
                    min(index.grid.shape[NUM_DIMS - 1] - neighbor.coords[NUM_DIMS], RUN_LENGTH - clipped_count);
            }

            u32 shared_key_bits = absent_key_bits;
            #pragma unroll
            for (int i = 0; i < RUN_LENGTH; i++)
                shared_key_bits &= TAP_SORT_KEYS.bits[tap_group * TAPS_PER_GROUP + run * RUN_LENGTH + i];
            keys[run] = neighbor.get_key(index.grid);
            ranks[run] =
                !shared_key_bits & neighbor.is_within(index.grid) ? index.get_root_index(keys[run]) : INVALID_INDEX;
        }

        // Look up the runs. A sort key needs only the occupancy.
        index.find_runs<RUN_LENGTH>(nodes, keys, ranks, occupancy);
        u32 active_taps = 0;
        #pragma unroll
        for (int run = 0; run < RUNS_PER_GROUP; run++) {
            occupancy[run] = (occupancy[run] & make_low_mask(valid_length)) << clipped_count;
            active_taps += occupancy[run] << run * RUN_LENGTH;
        }
        if (WRITE_SORT_KEYS) return active_taps;

        // The occupied cells of a run have consecutive ranks. Those of a clamped run are within the buffer's padding.
        const u32* inverted_first_rows = keep_in_register(index.get_inverted_first_rows(nodes));
        auto write_neighbors = [&](bool is_sorted) {
            #pragma unroll
            for (int i = 0; i < TAPS_PER_GROUP; i++) {
                const u32 run = i / RUN_LENGTH, preceding_taps = occupancy[run] & make_low_mask(i % RUN_LENGTH);
                const u32 rank =
                    min(ranks[run], index.row_count) + (i % RUN_LENGTH < 2 ? preceding_taps : __popc(preceding_taps));
                const bool is_occupied = occupancy[run] & 1u << i % RUN_LENGTH;
                neighbors[i] = is_sorted ? (is_occupied ? rank : INVALID_INDEX)
                                         : ~(is_occupied ? __ldg(inverted_first_rows + rank) : 0);
            }
        };
        index.is_sorted ? write_neighbors(true) : write_neighbors(false);

        // The center tap reads the row itself, even if a lower row has the same coordinates.
        if (is_submanifold && tap_group == CENTER_TAP / TAPS_PER_GROUP) neighbors[CENTER_TAP % TAPS_PER_GROUP] = row;
        return active_taps;
    };

    build_table(TABLE_ARGUMENTS, get_unsorted_row, find_neighbors);
}
