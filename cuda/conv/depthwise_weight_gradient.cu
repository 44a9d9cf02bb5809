// Partial weight gradients of a depthwise convolution: for each tap and channel, the sum of gradient times input.
//
// Block (x, y) processes LANES_PER_ROW vectors of channels and split y of the pairs. The parameters and the layout of
// `partials` are those of `conv/weight_gradient_pairs.cu`, for one input channel that is padded to 16 bytes.
//
// Constants: DTYPE; C_OUT; VECTOR_SIZE, the channels per lane; LANES_PER_ROW.
#include "common/vectorized.cuh"
#include "conv/pair_splits.cuh"

constexpr int NUM_THREADS = 256, NUM_WARPS = NUM_THREADS / 32;
constexpr int PAIRS_PER_LOAD = NUM_THREADS / LANES_PER_ROW;
constexpr int LOADS_PER_BATCH = 4;
constexpr int VECTORS_PER_ROW = C_OUT / VECTOR_SIZE;
static_assert(C_OUT % VECTOR_SIZE == 0, "a row must consist of complete vectors");
static_assert(LANES_PER_ROW * VECTOR_SIZE <= NUM_THREADS, "the block reduction needs one thread per channel");

using PaddedPartial = Vector<Accum, 16 / sizeof(Accum)>;

KERNEL(NUM_THREADS, 3)
sparsevox_conv_depthwise_weight_gradient(const StorageVector* __restrict__ gradient, u64 gradient_row_count,
                                         const StorageVector* __restrict__ features, u64 feature_row_count,
                                         const u32* __restrict__ pairs, u64 pair_capacity,
                                         const u32* __restrict__ tap_offsets, u64 tap_count, u64 granularity,
                                         PaddedPartial* __restrict__ partials) {
    __shared__ AccumulatorVector warp_sums[NUM_WARPS][LANES_PER_ROW];

    const u32 column = blockIdx.x * LANES_PER_ROW + threadIdx.x % LANES_PER_ROW;
    const PairSplits splits(tap_offsets, tap_count, pair_capacity, gridDim.y, granularity);
    splits.for_each_tap(blockIdx.y, [&](u32 tap, PositionRange tap_range) {
        const PositionRange range = tap_range.intersect(splits.get_split_range(blockIdx.y));
        const u32 begin = range.begin - tap * splits.gap, end = range.end - tap * splits.gap;

        // The (input row, output row) pairs are loaded one batch ahead.
        uint2 next_pairs[LOADS_PER_BATCH];
        auto prefetch_batch = [&](u32 first_pair) {
            #pragma unroll
            for (int j = 0; j < LOADS_PER_BATCH; j++) {
                const u32 pair = first_pair + j * PAIRS_PER_LOAD;
                next_pairs[j] = pair < end && column < VECTORS_PER_ROW ? uint2{pairs[pair], pairs[pair_capacity + pair]}
                                                                       : uint2{INVALID_INDEX, INVALID_INDEX};
            }
        };
        u32 first_pair = begin + threadIdx.x / LANES_PER_ROW;
        prefetch_batch(first_pair);

        // Accumulate this thread's pairs.
        AccumulatorVector accum = {};
        while (first_pair < end) {
            StorageVector inputs[LOADS_PER_BATCH] = {}, gradients[LOADS_PER_BATCH] = {};
            #pragma unroll
            for (int j = 0; j < LOADS_PER_BATCH; j++) {
                if (next_pairs[j].x >= feature_row_count || next_pairs[j].y >= gradient_row_count) continue;
                inputs[j] = load_vector(features + u64(next_pairs[j].x) * VECTORS_PER_ROW + column);
                gradients[j] = load_vector(gradient + u64(next_pairs[j].y) * VECTORS_PER_ROW + column);
            }
            prefetch_batch(first_pair += LOADS_PER_BATCH * PAIRS_PER_LOAD);

            #pragma unroll
            for (int j = 0; j < LOADS_PER_BATCH; j++) {
                const AccumulatorVector input_values = to_accumulator(inputs[j]),
                                        gradient_values = to_accumulator(gradients[j]);
                #pragma unroll
                for (int i = 0; i < VECTOR_SIZE; i++) accum[i] = fma(input_values[i], gradient_values[i], accum[i]);
            }
        }

        // Reduce within each warp.
        #pragma unroll
        for (int distance = 16; distance >= LANES_PER_ROW; distance /= 2) {
            #pragma unroll
            for (int i = 0; i < VECTOR_SIZE; i++) accum[i] += __shfl_xor_sync(FULL_WARP_MASK, accum[i], distance);
        }
        if (get_lane_index() < LANES_PER_ROW) warp_sums[threadIdx.x / 32][get_lane_index()] = accum;
        __syncthreads();

        // Reduce over the warps in a fixed order, with one thread per channel.
        const u32 channel = blockIdx.x * LANES_PER_ROW * VECTOR_SIZE + threadIdx.x;
        if (threadIdx.x < LANES_PER_ROW * VECTOR_SIZE && channel < C_OUT) {
            PaddedPartial total = {};
            #pragma unroll
            for (int warp = 0; warp < NUM_WARPS; warp++)
                total[0] += warp_sums[warp][threadIdx.x / VECTOR_SIZE][threadIdx.x % VECTOR_SIZE];
            partials[u64(blockIdx.y + tap) * C_OUT + channel] = total;
        }
        __syncthreads();
    });
}
