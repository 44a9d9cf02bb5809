// Dense 2D convolution with a stride of 1 and few output channels per group, such as the last layers of a detector's
// heads. Such a layer is memory-bound, so a block loads each pixel of its patch only once.
//
// The taps are columns of the GEMM instead of a part of K: a block multiplies its patch with all taps of up to BLOCK_N
// channels, and each output then adds its taps' products from shared memory.
//
// Constants: those of `conv2d/parameters.cuh`, PATCH_HEIGHT, MIN_BLOCKS_PER_SM and SHARED_BYTES.
#include "conv2d/parameters.cuh"
#include "mma/accumulator.cuh"
#include "mma/sm80_shared_tile.cuh"
#include "ptx/cp_async.cuh"

constexpr int PATCH_WIDTH = 32, PATCH_PIXELS = PATCH_HEIGHT * PATCH_WIDTH;
constexpr int WARP_PIXELS = 64, NUM_THREADS = 32 * PATCH_PIXELS / WARP_PIXELS;
constexpr int NUM_COLUMNS = BLOCK_N * NUM_TAPS, COLUMN_TILES = ceil_div(NUM_COLUMNS, 16), PIXEL_TILES = WARP_PIXELS / 8;
static_assert(NUM_PHASES == 1 && N_TILES_PER_GROUP == 1, "each entry of `groups` is one column tile");
static_assert(ROW_BYTES % 16 == 0, "cp.async copies aligned 16-byte units");

// The products replace the operands after the last multiplication.
union SharedStorage {
    struct {
        SharedTile<PATCH_PIXELS> pixels;
        SharedTile<32> weights;
    } operands;

    // NOTE: the padding puts the 8-byte stores of four adjacent columns in different banks.
    Accum products[NUM_COLUMNS][PATCH_PIXELS + 8];
};
static_assert(SHARED_BYTES == sizeof(SharedStorage), "the host must allocate the operands and the products");

// A tile has the outputs whose windows lie within one patch.
KERNEL(NUM_THREADS, MIN_BLOCKS_PER_SM)
sparsevox_conv2d_narrow(CONV2D_PARAMETERS, const Tiling tiling) {
    extern __shared__ SharedStorage storage[];
    __shared__ ChannelAffine affine;
    auto& operands = storage->operands;
    auto& products = storage->products;

    specialize_epilogue(epilogue, residual);
    const ColumnTile columns(geometry, phases, groups);
    const Phase& phase = columns.phase;
    const Position first = tiling.get_first_position(blockIdx.x / NUM_COLUMN_TILES);
    const u32 channel_count = columns.layout.channel_end - columns.n_offset;
    const int warp_offset = threadIdx.x / 32 * WARP_PIXELS;

    // Copies 128 bytes along K of both operands. Eight threads copy one row.
    auto load_operands = [&](int k_block) {
        const int unit = threadIdx.x % 8, k_offset = (128 * k_block + 16 * unit) / sizeof(Element);
        const bool is_within_row = ROW_BYTES % 128 == 0 || k_offset < C_IN;
        const Element* group_input = input + columns.input_group * C_IN + k_offset;
        #pragma unroll
        for (int i = 0; i < WARP_PIXELS; i += 4) {
            const u32 y = first.y + (warp_offset + i) / u32(PATCH_WIDTH),
                      x = first.x + i % PATCH_WIDTH + get_lane_index() / 8;
            const u32 pixel = geometry.find_input_pixel(phase, {first.sample, y, x}, 0, 0);
            cp_async_zfill(&operands.pixels.get_unit(warp_offset + i + get_lane_index() / 8, unit),
                           group_input + u64(pixel) * geometry.input_pitch, is_within_row && pixel != INVALID_INDEX);
        }
        for (int column = threadIdx.x / 8; column < 16 * COLUMN_TILES; column += NUM_THREADS / 8) {
            cp_async_zfill(&operands.weights.get_unit(column, unit),
                           weight + (u64(columns.weight_row) * NUM_TAPS + column) * C_IN + k_offset,
                           is_within_row && column < channel_count * NUM_TAPS);
        }
        cp_async_commit_group();
    };
    load_operands(0);
    affine.load(columns.n_offset, epilogue, bias, mean, variance, scale, shift);

    // Main loop. The other blocks of the SM hide the latency of the copies. The weights are operand A.
    MmaAccumulator<Element> accum[COLUMN_TILES][PIXEL_TILES];
    #pragma unroll 1
    for (int k_block = 0; k_block < ceil_div(ROW_BYTES, 128); k_block++) {
        if (k_block > 0) load_operands(k_block);
        cp_async_wait_group<0>();
        __syncthreads();

        #pragma unroll MMA_UNROLL_FACTOR
        for (int k = 0; k < constexpr_min(ceil_div(ROW_BYTES, 32), 4); k++) {
            Vector<Fragment, 2> a[COLUMN_TILES];
            #pragma unroll
            for (int m = 0; m < COLUMN_TILES; m++) a[m] = operands.weights.load_fragments<true>(16 * m, k);

            #pragma unroll
            for (int n = 0; n < PIXEL_TILES; n += 2) {
                const Vector<Fragment, 2> b = operands.pixels.load_fragments<false>(warp_offset + 8 * n, k);
                #pragma unroll
                for (int i = 0; i < 2 * COLUMN_TILES; i++)
                    accum[i / 2][n + i % 2].mma(a[i / 2][0], a[i / 2][1], b[i % 2]);
            }
        }
        __syncthreads();
    }

    // Store the products.
    #pragma unroll
    for (int i = 0; i < 2 * COLUMN_TILES; i++) {
        const int column = 8 * i + get_lane_index() / 4;
        if (column >= NUM_COLUMNS) break;
        #pragma unroll
        for (int n = 0; n < PIXEL_TILES; n++) {
            Accum* destination = &products[column][warp_offset + 8 * n + get_lane_index() % 4 * 2];
            *reinterpret_cast<Vector<Accum, 2>*>(destination) = {
                {accum[i / 2][n][i % 2 * 2], accum[i / 2][n][i % 2 * 2 + 1]}};
        }
    }
    __syncthreads();

    // The offset of each tap's product from that of the first tap.
    u32 tap_offsets[NUM_TAPS], tap_x = 0, row_offset = 0;
    #pragma unroll
    for (int tap = 0; tap < NUM_TAPS; tap++) {
        tap_offsets[tap] = row_offset + tap_x * geometry.tap_step[1];
        if (++tap_x == phase.tap_counts[1]) {
            tap_x = 0;
            row_offset += geometry.tap_step[0] * PATCH_WIDTH;
        }
    }

    // Add the taps in order. Adjacent threads store adjacent channels.
    for (u32 i = threadIdx.x; i < tiling.tile_shape[0] * PATCH_WIDTH * channel_count; i += NUM_THREADS) {
        const u32 offset = i / channel_count, channel = i % channel_count;
        if (offset % PATCH_WIDTH >= tiling.tile_shape[1]) continue;

        Vector<Accum, 1> sum[1] = {};
        #pragma unroll
        for (int tap = 0; tap < NUM_TAPS; tap++)
            sum[0][0] += products[channel * NUM_TAPS + tap][offset + tap_offsets[tap]];
        const u32 pixel = geometry.find_output_pixel(
            phase, {first.sample, first.y + offset / PATCH_WIDTH, first.x + offset % PATCH_WIDTH});
        store_channels(sum, {pixel}, INVALID_INDEX, columns.n_offset, channel, affine, epilogue, residual, output,
                       columns.layout);
    }
}
