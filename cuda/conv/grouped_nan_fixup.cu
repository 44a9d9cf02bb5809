// Recomputes each NaN in the output of a grouped convolution from its own group alone. When several groups run as one
// block-diagonal GEMM, a non-finite input times a zero weight puts NaN in the outputs of the other groups.
//
// Constants: those of `conv/forward_parameters.cuh`; GROUP_C_IN and GROUP_C_OUT, the channel counts of one group;
// VECTOR_SIZE, the channels per thread. `weight` is [C_OUT][NUM_TAPS][GROUP_C_IN].
#include "common/vectorized.cuh"
#include "conv/forward_parameters.cuh"

constexpr int NUM_THREADS = 256;
constexpr int LANES_PER_ROW = BLOCK_N / VECTOR_SIZE;
static_assert(NUM_THREADS % LANES_PER_ROW == 0, "a row must not span blocks");
static_assert(C_OUT % VECTOR_SIZE == 0, "a row must consist of complete vectors");

KERNEL(NUM_THREADS)
sparsevox_conv_grouped_nan_fixup(FORWARD_PARAMETERS) {
    __shared__ ChannelAffine affine;

    const NeighborTable table = {entries, row_permutation, tap_masks, u32(row_count)};
    const int n_offset = blockIdx.y * BLOCK_N, lane_n_offset = threadIdx.x % LANES_PER_ROW * VECTOR_SIZE;
    const u32 slot = get_global_thread_index() / LANES_PER_ROW, output_row = table.load_output_row(slot);

    // Find the NaNs in this thread's vector. A block without any exits.
    u32 nan_mask = 0;
    if (output_row < table.row_count && n_offset + lane_n_offset < C_OUT) {
        const auto* source =
            reinterpret_cast<const RawVector*>(output + u64(output_row) * C_OUT + n_offset + lane_n_offset);
        const auto values = to_accumulator(bit_cast<StorageVector>(*source));
        #pragma unroll
        for (int i = 0; i < VECTOR_SIZE; i++) nan_mask |= u32(values[i] != values[i]) << i;
    }
    if (!__syncthreads_or(nan_mask)) return;

    affine.load(n_offset, epilogue, bias, mean, variance, scale, shift);
    __syncthreads();

    // Recompute each one as a scalar dot product.
    for (; nan_mask; nan_mask &= nan_mask - 1) {
        const int channel_in_block = lane_n_offset + __ffs(nan_mask) - 1, channel = n_offset + channel_in_block;
        Vector<Accum, 1> accum[1] = {};
        for (int tap = 0; tap < NUM_TAPS; tap++) {
            const bool is_active = tap_masks[u64(slot / 16) * MASK_WORDS + tap / 32] >> tap % 32 & 1;
            const u64 input_row = table.load_input_row(tap, slot, is_active);
            if (input_row >= feature_row_count) continue;

            const Element* inputs =
                reinterpret_cast<const Element*>(features) + input_row * C_IN + channel / GROUP_C_OUT * GROUP_C_IN;
            const Element* weights =
                reinterpret_cast<const Element*>(weight) + (u64(channel) * NUM_TAPS + tap) * GROUP_C_IN;
            for (int i = 0; i < GROUP_C_IN; i++) {
                accum[0][0] = fma(to_accumulator(inputs[i]), to_accumulator(weights[i]), accum[0][0]);
            }
        }
        store_channels(accum, {output_row}, table.row_count, n_offset, channel_in_block, affine, epilogue, residual,
                       output);
    }
}
