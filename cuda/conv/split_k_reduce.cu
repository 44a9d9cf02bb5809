// Adds the split-K partial weight gradients of tap `blockIdx.y` in a fixed order.
//
// `partials` is [split + tap][padded_c_out][vectors_per_row], and `weight_gradient` is [c_out][gridDim.y][c_in]. If
// `tap_offsets` is null, every tap has `split_count` splits. Otherwise the splits are those of `PairSplits`.
//
// Constants: DTYPE, of the result; THREADS_PER_VECTOR, the threads that divide the partials of one 16-byte vector.
#include "common/convert.cuh"
#include "conv/pair_splits.cuh"
#include "map/pair_list.cuh"
#include "ptx/grid_dependency.cuh"

constexpr int NUM_THREADS = 256;
constexpr int VECTORS_PER_BLOCK = NUM_THREADS / THREADS_PER_VECTOR;
constexpr int PARTIAL_SIZE = 16 / sizeof(Accum);
constexpr int LOADS_PER_BATCH = 4;
static_assert(NUM_THREADS % THREADS_PER_VECTOR == 0, "a vector must not span blocks");

using PartialVector = Vector<Accum, PARTIAL_SIZE>;

KERNEL(NUM_THREADS)
sparsevox_conv_split_k_reduce(const PartialVector* partials, u64 padded_c_out, FastDivmod vectors_per_row,
                              u64 pair_capacity, const u32* __restrict__ tap_offsets, u64 split_count, u64 granularity,
                              u64 c_out, u64 c_in, Element* weight_gradient) {
    __shared__ PartialVector thread_sums[THREADS_PER_VECTOR][VECTORS_PER_BLOCK];

    const u32 tap = blockIdx.y, vector_in_block = threadIdx.x % VECTORS_PER_BLOCK,
              thread_in_vector = threadIdx.x / VECTORS_PER_BLOCK;
    PositionRange range = {u32(tap * split_count), u32((tap + 1) * split_count)};
    u32 split_size = 1;
    if (tap_offsets) {
        const PairSplits splits(tap_offsets, gridDim.y, pair_capacity, split_count, granularity);
        range = splits.get_tap_range(tap);
        split_size = splits.split_size;
    }
    const u64 vector_index = u64(blockIdx.x) * VECTORS_PER_BLOCK + vector_in_block;
    const u64 partial_pitch = padded_c_out * vectors_per_row.divisor;
    u64 output_channel = vector_index;
    const u64 input_channel = vectors_per_row.divmod(output_channel) * PARTIAL_SIZE;

    wait_for_preceding_grid();

    // Add every THREADS_PER_VECTOR-th partial. Unsorted offsets are rejected, since they select uninitialized partials.
    PartialVector sum = {};
    if ((!tap_offsets || warp_is_sorted(tap_offsets, gridDim.y)) && !range.is_empty() && output_channel < c_out) {
        const u32 last_split = (range.end - 1) / split_size;
        for (u32 split = range.begin / split_size + thread_in_vector; split <= last_split;
             split += LOADS_PER_BATCH * THREADS_PER_VECTOR) {
            PartialVector values[LOADS_PER_BATCH] = {};
            #pragma unroll
            for (int j = 0; j < LOADS_PER_BATCH; j++) {
                if (split + j * THREADS_PER_VECTOR <= last_split) {
                    values[j] = partials[(split + j * THREADS_PER_VECTOR + tap) * partial_pitch + vector_index];
                }
            }
            #pragma unroll
            for (int i = 0; i < LOADS_PER_BATCH * PARTIAL_SIZE; i++)
                sum[i % PARTIAL_SIZE] += values[i / PARTIAL_SIZE][i % PARTIAL_SIZE];
        }
    }

    // Reduce over the threads of each vector.
    if constexpr (THREADS_PER_VECTOR > 1) {
        thread_sums[thread_in_vector][vector_in_block] = sum;
        __syncthreads();
        if (thread_in_vector) return;
        #pragma unroll
        for (int i = PARTIAL_SIZE; i < THREADS_PER_VECTOR * PARTIAL_SIZE; i++) {
            sum[i % PARTIAL_SIZE] += thread_sums[i / PARTIAL_SIZE][vector_in_block][i % PARTIAL_SIZE];
        }
    }

    // Store without the padding channels, as one vector if the row pitch keeps it aligned.
    if (output_channel >= c_out) return;
    Element* destination = weight_gradient + (output_channel * gridDim.y + tap) * c_in + input_channel;
    if (c_in % PARTIAL_SIZE == 0) {
        if (input_channel < c_in) store_vector(destination, from_accumulator<Element>(sum));
    } else {
        #pragma unroll
        for (int i = 0; i < PARTIAL_SIZE; i++) {
            if (input_channel + i < c_in) destination[i] = from_accumulator<Element>(sum[i]);
        }
    }
}
