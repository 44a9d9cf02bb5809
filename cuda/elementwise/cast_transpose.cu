// Casts a float32 weight of shape [c_out][tap_count][c_in] to `Element` and transposes it to [c_in][tap_count][c_out].
// If `flip_taps` is nonzero, it also reverses the taps. A block transposes one tile of one tap.
//
// Constants: DTYPE.
#include "common/convert.cuh"
#include "common/math.cuh"

constexpr int NUM_THREADS = 256;
constexpr int TILE_SIZE = CAST_TILE_SIZE, ROWS_PER_ITERATION = NUM_THREADS / TILE_SIZE;
static_assert(NUM_THREADS % TILE_SIZE == 0 && TILE_SIZE % ROWS_PER_ITERATION == 0, "threads must cover a tile exactly");

KERNEL(NUM_THREADS)
sparsevox_elementwise_cast_transpose(const float* source, i64 c_out, i64 tap_count, i64 c_in, i64 flip_taps,
                                     Element* output) {
    // NOTE: the padding avoids bank conflicts in column reads.
    __shared__ float tile[TILE_SIZE][TILE_SIZE + 1];

    const u32 tiles_per_tap = ceil_div(c_in, TILE_SIZE);
    const int tap = blockIdx.x / tiles_per_tap;
    const int c_in_offset = blockIdx.x % tiles_per_tap * TILE_SIZE, c_out_offset = blockIdx.y * TILE_SIZE;
    const int column = threadIdx.x % TILE_SIZE, first_row = threadIdx.x / TILE_SIZE;

    // Load the tile, coalesced along the input channels.
    #pragma unroll
    for (int i = 0; i < TILE_SIZE / ROWS_PER_ITERATION; i++) {
        const int row = first_row + i * ROWS_PER_ITERATION;
        const bool is_valid = c_out_offset + row < c_out && c_in_offset + column < c_in;
        tile[row][column] =
            is_valid ? source[((c_out_offset + row) * tap_count + tap) * c_in + c_in_offset + column] : 0;
    }
    __syncthreads();

    // Store it, coalesced along the output channels.
    const i64 output_tap = flip_taps ? tap_count - 1 - tap : tap;
    #pragma unroll
    for (int i = 0; i < TILE_SIZE / ROWS_PER_ITERATION; i++) {
        const int row = first_row + i * ROWS_PER_ITERATION;
        if (c_in_offset + row < c_in && c_out_offset + column < c_out) {
            output[((c_in_offset + row) * tap_count + output_tap) * c_out + c_out_offset + column] =
                from_accumulator<Element>(tile[column][row]);
        }
    }
}
