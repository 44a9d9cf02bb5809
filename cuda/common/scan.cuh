// Prefix sums over a warp, a block and a grid.
#pragma once
#include "common/math.cuh"
#include "common/thread.cuh"

// Returns the sum of `value` over this lane and all lower lanes.
DEVICE u32 warp_inclusive_sum(u32 value) {
    #pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
        u32 lower_sum = __shfl_up_sync(FULL_WARP_MASK, value, distance);
        if (get_lane_index() >= distance) value += lower_sum;
    }
    return value;
}

// Returns the sum of `value` over all lower threads, and writes the block's sum to `total`. Every thread must call it,
// and only once per kernel, because no barrier protects the reuse of `warp_totals`.
template <int NumThreads>
DEVICE u32 block_exclusive_sum(u32 value, u32& total) {
    static_assert(NumThreads % 32 == 0 && NumThreads <= 32 * 32, "one warp must cover the totals of all warps");
    __shared__ u32 warp_totals[32];

    // Scan within each warp.
    u32 inclusive_sum = warp_inclusive_sum(value);
    if (get_lane_index() == 31) warp_totals[threadIdx.x / 32] = inclusive_sum;
    __syncthreads();

    // Add the totals of the lower warps.
    u32 warp_total = get_lane_index() < NumThreads / 32 ? warp_totals[get_lane_index()] : 0;
    total = warp_reduce_add(warp_total);
    return inclusive_sum - value + warp_reduce_add(get_lane_index() < threadIdx.x / 32 ? warp_total : 0);
}

constexpr int SCAN_THREADS = 512;
constexpr int SCAN_ITEMS_PER_THREAD = SCAN_TILE_SIZE / SCAN_THREADS;
static_assert(SCAN_TILE_SIZE % SCAN_THREADS == 0, "threads must divide a tile evenly");

// The statuses that each lane loads together in the look-back.
constexpr int LOOK_BACK_BATCH_SIZE = 4;

// A single-pass exclusive prefix sum with decoupled look-back over `item_count` items, with one block per
// SCAN_TILE_SIZE items. Sums saturate at 2^32 - 1.
//
// `load(i)` returns the value of item i and may be called repeatedly, `store(i, prefix, value)` receives its result,
// and one thread calls `store_total(total)`. `scan_state` must be zeroed, and holds a tile counter followed by one
// status per block.
template <class Load, class Store, class StoreTotal>
DEVICE void grid_exclusive_scan(u64* scan_state, u64 item_count, Load load, Store store, StoreTotal store_total) {
    // A tile's status is a flag in the top two bits and a sum in the others, so that one store publishes both.
    constexpr u64 AGGREGATE_FLAG = 1ull << 62, INCLUSIVE_FLAG = 2ull << 62, SUM_MASK = AGGREGATE_FLAG - 1;
    __shared__ u32 shared_tile;
    __shared__ u64 tile_prefix;

    // Fetch a tile. NOTE: blocks start in no defined order, so using `blockIdx` could deadlock the look-back.
    if (threadIdx.x == 0) shared_tile = atomicAdd(scan_state, 1ull);
    __syncthreads();
    int tile = shared_tile;
    if (tile && u64(tile) * SCAN_TILE_SIZE >= item_count) return;

    // Load the items, striped over the lanes of a warp so that accesses coalesce.
    // NOTE: the offsets are clamped, because a predicate for each load would exceed the predicate registers and
    // serialize the loads.
    const u64 tile_begin = u64(tile) * SCAN_TILE_SIZE;
    const u32 tile_size = min(item_count - tile_begin, u64(SCAN_TILE_SIZE));
    const u32 first_offset = threadIdx.x / 32 * 32 * SCAN_ITEMS_PER_THREAD + get_lane_index();
    u32 values[SCAN_ITEMS_PER_THREAD] = {}, prefixes[SCAN_ITEMS_PER_THREAD], warp_total = 0, tile_total;
    if (first_offset < tile_size) {
        #pragma unroll
        for (int i = 0; i < SCAN_ITEMS_PER_THREAD; i++)
            values[i] = load(tile_begin + min(first_offset + 32 * i, tile_size - 1));
    }

    // Scan within the tile.
    #pragma unroll
    for (int i = 0; i < SCAN_ITEMS_PER_THREAD; i++) {
        if (first_offset + 32 * i >= tile_size) values[i] = 0;
        u32 inclusive_sum = warp_inclusive_sum(values[i]);
        prefixes[i] = warp_total + inclusive_sum - values[i];
        warp_total += __shfl_sync(FULL_WARP_MASK, inclusive_sum, 31);
    }
    u32 warp_prefix =
        make_warp_uniform(block_exclusive_sum<SCAN_THREADS>(get_lane_index() ? 0 : warp_total, tile_total));

    // Look back: the first warp adds the preceding tiles, 32 at a time, until one has published its inclusive sum.
    if (threadIdx.x < 32) {
        volatile u64* statuses = scan_state + 1;
        if (threadIdx.x == 0) statuses[tile] = AGGREGATE_FLAG | tile_total;

        u64 exclusive_sum = 0;
        u32 inclusive_lanes = 0;
        for (int predecessor = tile - 1 - get_lane_index(); !inclusive_lanes;) {
            u64 batch[LOOK_BACK_BATCH_SIZE];
            #pragma unroll
            for (int i = 0; i < LOOK_BACK_BATCH_SIZE; i++)
                batch[i] = predecessor >= 32 * i ? statuses[predecessor - 32 * i] : INCLUSIVE_FLAG;
            #pragma unroll
            for (int i = 0; i < LOOK_BACK_BATCH_SIZE && !inclusive_lanes; i++, predecessor -= 32) {
                while (!batch[i]) batch[i] = statuses[predecessor];
                inclusive_lanes = __ballot_sync(FULL_WARP_MASK, batch[i] >= INCLUSIVE_FLAG);
                exclusive_sum += inclusive_lanes & make_low_mask(get_lane_index()) ? 0 : batch[i] & SUM_MASK;
            }
        }
        #pragma unroll
        for (int distance = 16; distance; distance /= 2)
            exclusive_sum += __shfl_xor_sync(FULL_WARP_MASK, exclusive_sum, distance);

        if (threadIdx.x == 0) {
            statuses[tile] = INCLUSIVE_FLAG | (exclusive_sum + tile_total);
            tile_prefix = exclusive_sum;
            if (u64(tile + 1) * SCAN_TILE_SIZE >= item_count) {
                store_total(u32(min(exclusive_sum + tile_total, 0xffffffffull)));
            }
        }
    }
    __syncthreads();

    // Store the results.
    #pragma unroll
    for (int i = 0; i < SCAN_ITEMS_PER_THREAD; i++) {
        u32 prefix = min(tile_prefix + warp_prefix + prefixes[i], 0xffffffffull);
        if (first_offset + 32 * i < tile_size) store(tile_begin + first_offset + 32 * i, prefix, values[i]);
    }
}
