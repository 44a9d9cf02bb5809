// A radix select of each segment's `top_k` greatest nonzero score keys, in which equal keys are taken in index order.
//
// Three passes count the digits of the keys that match the digits found so far, from the most significant one. That
// finds the k-th key, and a fourth pass collects the selected indices. In each, a block processes one tile of keys.
#pragma once
#include "common/scan.cuh"
#include "detection/candidate.cuh"

constexpr int NUM_THREADS = SELECT_TILE_SIZE / 4, NUM_BINS = 2048, BINS_PER_THREAD = NUM_BINS / NUM_THREADS;
static_assert(NUM_BINS % NUM_THREADS == 0 && SELECT_LAST_BINS == 1024, "the digits have 11, 11 and 10 bits");

using KeyVector = Vector<u32, 4>;

// The known digits of the k-th key, and how many of the keys with those digits are selected. Both are 0 if there are
// fewer than k keys.
struct Cutoff {
    u32 key, tie_count;
};

// The zero-initialized state of one segment. `cutoffs[i]` is the result of `histograms[i]`.
struct alignas(16) SelectState {
    u32 histograms[3][NUM_BINS];
    Cutoff cutoffs[2];
};
static_assert(sizeof(SelectState) == 4 * SELECT_STATE_LEN, "the host allocates the states");

DEVICE int get_digit_shift(int pass) { return pass == 0 ? 21 : pass == 1 ? 10 : 0; }

DEVICE u64 get_tile_index() { return u64(blockIdx.y) * gridDim.x + blockIdx.x; }

// Adds the digit of `pass` to the `previous` cutoff. Every thread must call it, and it ends with a barrier.
DEVICE Cutoff refine_cutoff(const SelectState& state, int pass, Cutoff previous) {
    __shared__ Cutoff cutoff;
    if (threadIdx.x == 0) cutoff = {previous.key, 0};

    // Threads take the bins in descending order, so that the prefix sum counts the greater keys.
    u32 last_bin = NUM_BINS - 1 - threadIdx.x * BINS_PER_THREAD, counts[BINS_PER_THREAD], sum = 0, total;
    #pragma unroll
    for (int i = 0; i < BINS_PER_THREAD; i++) sum += counts[i] = state.histograms[pass][last_bin - i];
    u32 greater_count = block_exclusive_sum<NUM_THREADS>(sum, total);
    #pragma unroll
    for (int i = 0; i < BINS_PER_THREAD; i++) {
        if (greater_count < previous.tie_count && previous.tie_count <= greater_count + counts[i]) {
            cutoff = {previous.key | (last_bin - i) << get_digit_shift(pass), previous.tie_count - greater_count};
        }
        greater_count += counts[i];
    }
    __syncthreads();
    return cutoff;
}

// Counts the digits of `pass` of the nonzero `keys` that match `cutoff_key` in all earlier digits. Writes the block's
// counts to the shared array `counts`, and adds them to the segment's histogram.
DEVICE void count_digits(SelectState& state, int pass, KeyVector keys, u32 cutoff_key, u32* counts) {
    for (int bin = threadIdx.x; bin < NUM_BINS; bin += NUM_THREADS) counts[bin] = 0;
    __syncthreads();

    u32 known_bits = pass == 0 ? 0 : ~make_low_mask(get_digit_shift(pass - 1));
    #pragma unroll
    for (int i = 0; i < 4; i++) {
        if (keys[i] != 0 && (keys[i] & known_bits) == cutoff_key) {
            atomicAdd(&counts[(keys[i] & ~known_bits) >> get_digit_shift(pass)], 1u);
        }
    }
    __syncthreads();

    for (int bin = threadIdx.x; bin < NUM_BINS; bin += NUM_THREADS) {
        if (counts[bin]) atomicAdd(&state.histograms[pass][bin], counts[bin]);
    }
}
