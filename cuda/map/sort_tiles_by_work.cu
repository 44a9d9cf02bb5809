// Writes a table's schedules for `PersistentTileScheduler`, which follow the `row_count` elements of `row_permutation`.
// Block i sorts the tiles of CONV_TILE_ROWS << i slots by descending active tap count, and appends the number of those
// that have any. It is a stable counting sort of up to MAX_SCHEDULE_TILES tiles.
#include "common/scan.cuh"

constexpr int NUM_THREADS = 1024, NUM_WARPS = NUM_THREADS / 32, NUM_BINS = 32;
constexpr int TILES_PER_THREAD = MAX_SCHEDULE_TILES / NUM_THREADS;
constexpr int LOADS_PER_BATCH = 8;
constexpr int MIN_MASKS_PER_TILE = CONV_TILE_ROWS / 16;
static_assert(MAX_SCHEDULE_TILES % NUM_THREADS == 0, "threads must divide the tiles evenly");
static_assert(NUM_BINS == 32 && NUM_WARPS == 32, "each thread scans one counter");

KERNEL(NUM_THREADS)
sparsevox_map_sort_tiles_by_work(const u32* tap_masks, u64 tap_count, u64 row_count, u32* row_permutation) {
    __shared__ u32 counters[NUM_BINS][NUM_WARPS];
    __shared__ u16 active_tap_counts[MAX_SCHEDULE_TILES];
    u32& thread_counter = counters[threadIdx.x / 32][get_lane_index()];
    thread_counter = 0;

    const u32 mask_word_count = (tap_count + 31) / 32, mask_count = (row_count + 15) / 16, warp = threadIdx.x / 32;
    const u32 masks_per_tile = MIN_MASKS_PER_TILE << blockIdx.x;
    const u32 tile_count = (mask_count + masks_per_tile - 1) / masks_per_tile;
    const u32 first_schedule_size = (mask_count + MIN_MASKS_PER_TILE - 1) / MIN_MASKS_PER_TILE + 1;
    u32* const schedule = row_permutation + row_count + blockIdx.x * first_schedule_size;

    // Count each tile's active taps. Adjacent lanes load its masks.
    for (u32 word_index = 0; word_index < mask_word_count; word_index++) {
        for (u32 start = 0; start < mask_count; start += LOADS_PER_BATCH * NUM_THREADS) {
            u32 masks[LOADS_PER_BATCH];
            #pragma unroll
            for (int i = 0; i < LOADS_PER_BATCH; i++) {
                const u32 index = start + i * NUM_THREADS + threadIdx.x;
                masks[i] = index < mask_count ? tap_masks[index * mask_word_count + word_index] : 0;
            }

            #pragma unroll
            for (int i = 0; i < LOADS_PER_BATCH && start + i * NUM_THREADS < mask_count; i++) {
                #pragma unroll
                for (u32 distance = 1; distance < 32 && distance < masks_per_tile; distance *= 2)
                    masks[i] |= __shfl_xor_sync(FULL_WARP_MASK, masks[i], distance);
                const u32 tile = (start + i * NUM_THREADS + threadIdx.x) / MIN_MASKS_PER_TILE >> blockIdx.x;
                if ((threadIdx.x & masks_per_tile - 1) == 0 && tile < tile_count)
                    active_tap_counts[tile] = (word_index ? active_tap_counts[tile] : 0) + __popc(masks[i]);
            }
        }
    }
    __syncthreads();

    // Compute each tile's bin. Tiles beyond the last have no taps and the highest indices, so they sort last.
    u32 bins[TILES_PER_THREAD], ranks[TILES_PER_THREAD];
    #pragma unroll
    for (int i = 0; i < TILES_PER_THREAD; i++) {
        const u32 tile = warp * 32 * TILES_PER_THREAD + i * 32 + get_lane_index();
        const u32 active_tap_count = tile < tile_count ? active_tap_counts[tile] : 0;
        bins[i] = NUM_BINS - 1 - min((active_tap_count + mask_word_count - 1) / mask_word_count, NUM_BINS - 1u);
    }

    // Rank each tile within its bin and warp. The highest lane of each bin updates the counter.
    #pragma unroll
    for (int i = 0; i < TILES_PER_THREAD; i++) {
        const u32 peer_lanes = __match_any_sync(FULL_WARP_MASK, bins[i]);
        ranks[i] = counters[bins[i]][warp] + __popc(peer_lanes & make_low_mask(get_lane_index()));
        __syncwarp();
        if (peer_lanes >> get_lane_index() == 1) counters[bins[i]][warp] = ranks[i] + 1;
        __syncwarp();
    }
    __syncthreads();

    // Convert the counts to offsets.
    u32 total;
    thread_counter = block_exclusive_sum<NUM_THREADS>(thread_counter, total);
    __syncthreads();

    // Scatter the tile indices. The last bin has the tiles without a tap.
    if (threadIdx.x == 0) schedule[tile_count] = counters[NUM_BINS - 1][0];
    #pragma unroll
    for (int i = 0; i < TILES_PER_THREAD; i++) {
        const u32 tile = warp * 32 * TILES_PER_THREAD + i * 32 + get_lane_index();
        if (tile < tile_count) schedule[counters[bins[i]][warp] + ranks[i]] = tile;
    }
}
