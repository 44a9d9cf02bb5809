// One pass of a stable least-significant-digit radix sort of (key, value) pairs. The digit is the RADIX_BITS bits of
// the key from `shift`. Each warp processes `pairs_per_warp` consecutive pairs.
#pragma once
#include "common/thread.cuh"

constexpr int NUM_WARPS = SORT_WARPS, NUM_THREADS = 32 * NUM_WARPS;
constexpr int NUM_BINS = 1 << RADIX_BITS;
static_assert(NUM_BINS <= NUM_THREADS, "the block reductions need one thread per bin");

// Waits for the preceding kernel, computes the digit histogram of each warp, and ends with a barrier.
DEVICE void count_digits(u32 (&counts)[NUM_WARPS][NUM_BINS], const uint2* pairs, u32 pair_count, u32 pairs_per_warp,
                         int shift) {
    u32* warp_counts = counts[threadIdx.x / 32];
    for (int bin = get_lane_index(); bin < NUM_BINS; bin += 32) warp_counts[bin] = 0;
    __syncwarp();

    u32 begin = (blockIdx.x * NUM_WARPS + threadIdx.x / 32) * pairs_per_warp,
        end = min(begin + pairs_per_warp, pair_count);
    #pragma unroll 8
    for (u32 i = begin + get_lane_index(); i < end; i += 32)
        atomicAdd(&warp_counts[pairs[i].x >> shift & NUM_BINS - 1], 1);
    __syncthreads();
}
