// Writes the digit histogram of each block's pairs to `histograms`, which is [gridDim.x][NUM_BINS].
#include "sort/radix_pass.cuh"

KERNEL(NUM_THREADS)
sparsevox_sort_histogram(const uint2* pairs, u64 pair_count, u64 pairs_per_warp, u64 shift, u32* histograms) {
    __shared__ u32 counts[NUM_WARPS][NUM_BINS];
    count_digits(counts, pairs, pair_count, pairs_per_warp, shift);

    // Reduce over the warps, with one thread per bin.
    if (threadIdx.x >= NUM_BINS) return;
    u32 total = 0;
    #pragma unroll
    for (int warp = 0; warp < NUM_WARPS; warp++) total += counts[warp][threadIdx.x];
    histograms[blockIdx.x * NUM_BINS + threadIdx.x] = total;
}
