// Scatters `pairs` to `sorted_pairs` by one digit, and preserves the order of equal digits. `histograms` is the result
// of `sort/histogram.cu` for the same grid.
#include "common/scan.cuh"
#include "sort/radix_pass.cuh"

constexpr int LOADS_PER_BATCH = 8;
constexpr int VECTORS_PER_HISTOGRAM = NUM_BINS / 4;

KERNEL(NUM_THREADS)
sparsevox_sort_scatter(const uint2* __restrict__ pairs, u64 pair_count, u64 pairs_per_warp, u64 shift,
                       const Vector<u32, 4>* histograms, uint2* __restrict__ sorted_pairs) {
    __shared__ u32 offsets[NUM_WARPS][NUM_BINS], total_counts[NUM_BINS], preceding_counts[NUM_BINS];
    if (threadIdx.x < NUM_BINS) total_counts[threadIdx.x] = preceding_counts[threadIdx.x] = 0;
    count_digits(offsets, pairs, pair_count, pairs_per_warp, shift);

    // Sum the histograms of all blocks and of the preceding blocks. There are few, so each block does so redundantly.
    Vector<u32, 4> total_sums = {}, preceding_sums = {};
    #pragma unroll 8
    for (u32 block = threadIdx.x / VECTORS_PER_HISTOGRAM; block < gridDim.x;
         block += NUM_THREADS / VECTORS_PER_HISTOGRAM) {
        Vector<u32, 4> counts = histograms[block * VECTORS_PER_HISTOGRAM + threadIdx.x % VECTORS_PER_HISTOGRAM];
        #pragma unroll
        for (int i = 0; i < 4; i++) {
            total_sums[i] += counts[i];
            preceding_sums[i] += block < blockIdx.x ? counts[i] : 0;
        }
    }
    #pragma unroll
    for (int i = 0; i < 4; i++) {
        if (total_sums[i]) atomicAdd(&total_counts[threadIdx.x % VECTORS_PER_HISTOGRAM * 4 + i], total_sums[i]);
        if (preceding_sums[i])
            atomicAdd(&preceding_counts[threadIdx.x % VECTORS_PER_HISTOGRAM * 4 + i], preceding_sums[i]);
    }
    __syncthreads();

    // Convert each warp's counts to output offsets.
    u32 total, offset = block_exclusive_sum<NUM_THREADS>(threadIdx.x < NUM_BINS ? total_counts[threadIdx.x] : 0, total);
    if (threadIdx.x < NUM_BINS) {
        offset += preceding_counts[threadIdx.x];
        #pragma unroll
        for (int warp = 0; warp < NUM_WARPS; warp++) {
            u32 count = offsets[warp][threadIdx.x];
            offsets[warp][threadIdx.x] = offset;
            offset += count;
        }
    }
    __syncthreads();

    // Scatter the warp's pairs in order.
    u32* warp_offsets = offsets[threadIdx.x / 32];
    u32 begin = (blockIdx.x * NUM_WARPS + threadIdx.x / 32) * pairs_per_warp,
        end = min(begin + pairs_per_warp, pair_count);
    for (; begin < end; begin += 32 * LOADS_PER_BATCH) {
        uint2 batch[LOADS_PER_BATCH] = {};
        #pragma unroll
        for (int i = 0; i < LOADS_PER_BATCH; i++) {
            if (begin + 32 * i + get_lane_index() < end) batch[i] = pairs[begin + 32 * i + get_lane_index()];
        }

        #pragma unroll
        for (int i = 0; i < LOADS_PER_BATCH; i++) {
            if (begin + 32 * i >= end) break;

            // Find the lanes with the same digit, with one ballot per bit.
            bool is_valid = begin + 32 * i + get_lane_index() < end;
            u32 digit = batch[i].x >> shift & NUM_BINS - 1, peer_lanes = __ballot_sync(FULL_WARP_MASK, is_valid);
            #pragma unroll
            for (int bit = 0; bit < RADIX_BITS; bit++) {
                u32 set_lanes = __ballot_sync(FULL_WARP_MASK, digit >> bit & 1);
                peer_lanes &= digit >> bit & 1 ? set_lanes : ~set_lanes;
            }

            // Store the pair. The lowest lane of each digit advances its offset.
            u32 digit_offset = warp_offsets[digit], rank = __popc(peer_lanes & make_low_mask(get_lane_index()));
            __syncwarp();
            if (is_valid) sorted_pairs[digit_offset + rank] = batch[i];
            if (is_valid && rank == 0) warp_offsets[digit] = digit_offset + __popc(peer_lanes);
            __syncwarp();
        }
    }
}
