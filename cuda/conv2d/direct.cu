// Dense 2D convolution without tensor cores, for depthwise layers and others whose groups have few input channels.
// A thread computes VECTOR_SIZE channels of DIRECT_POSITIONS_PER_THREAD positions.
//
// `weight` is [NUM_TAPS][C_IN][C_OUT]. `groups` has an entry for each output channel, although NUM_GROUPS is 1.
//
// Constants: those of `conv2d/parameters.cuh`; BLOCK_SIZE; IS_DEPTHWISE; VECTOR_SIZE, which is otherwise 1.
#include "common/vectorized.cuh"
#include "conv2d/parameters.cuh"

constexpr int LANES_PER_PIXEL = BLOCK_N / VECTOR_SIZE, PIXELS_PER_STEP = BLOCK_SIZE / LANES_PER_PIXEL;
static_assert(NUM_GROUPS == 1 && BLOCK_SIZE % LANES_PER_PIXEL == 0, "the threads must cover whole pixels");
static_assert(IS_DEPTHWISE || VECTOR_SIZE == 1, "the channels of a vector must read consecutive inputs");

KERNEL(BLOCK_SIZE)
sparsevox_conv2d_direct(CONV2D_PARAMETERS) {
    __shared__ ChannelAffine affine;

    specialize_epilogue(epilogue, residual);
    const ColumnTile columns(geometry, phases, groups);
    const Phase& phase = columns.phase;
    affine.load(columns.n_offset, epilogue, bias, mean, variance, scale, shift);
    __syncthreads();

    const u32 channel_in_block = threadIdx.x % LANES_PER_PIXEL * VECTOR_SIZE,
              channel = columns.n_offset + channel_in_block;
    if (channel >= C_OUT) return;
    const Element* group_input = input + (IS_DEPTHWISE ? channel : groups[channel].input_group * C_IN);
    auto load = [](const Element* pointer) {
        return load_accumulator(reinterpret_cast<const StorageVector*>(pointer));
    };

    Position positions[DIRECT_POSITIONS_PER_THREAD];
    #pragma unroll
    for (int i = 0; i < DIRECT_POSITIONS_PER_THREAD; i++) {
        const u32 step = blockIdx.x / NUM_COLUMN_TILES * DIRECT_POSITIONS_PER_THREAD + i;
        positions[i] = geometry.get_position(step * PIXELS_PER_STEP + threadIdx.x / LANES_PER_PIXEL);
    }

    // The padding is skipped.
    AccumulatorVector accum[DIRECT_POSITIONS_PER_THREAD] = {};
    const Element* weights = weight + u64(phase.first_tap) * C_IN * C_OUT + channel;
    for (u32 tap_y = 0; tap_y < phase.tap_counts[0]; tap_y++) {
        for (u32 tap_x = 0; tap_x < phase.tap_counts[1]; tap_x++) {
            #pragma unroll
            for (int k = 0; k < C_IN; k++, weights += C_OUT) {
                const AccumulatorVector factors = load(weights);
                #pragma unroll
                for (int i = 0; i < DIRECT_POSITIONS_PER_THREAD; i++) {
                    const u32 pixel = geometry.find_input_pixel(phase, positions[i], tap_y, tap_x);
                    if (pixel == INVALID_INDEX) continue;
                    const AccumulatorVector values = load(group_input + u64(pixel) * geometry.input_pitch + k);
                    #pragma unroll
                    for (int j = 0; j < VECTOR_SIZE; j++) accum[i][j] = fma(values[j], factors[j], accum[i][j]);
                }
            }
        }
    }

    u32 pixels[DIRECT_POSITIONS_PER_THREAD];
    #pragma unroll
    for (int i = 0; i < DIRECT_POSITIONS_PER_THREAD; i++) pixels[i] = geometry.find_output_pixel(phase, positions[i]);
    store_channels(accum, pixels, INVALID_INDEX, columns.n_offset, channel_in_block, affine, epilogue, residual, output,
                   columns.layout);
}
