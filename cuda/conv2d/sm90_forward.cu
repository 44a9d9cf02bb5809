// Dense 2D convolution of 16-bit and 8-bit layers on sm_90: a persistent, warp-specialized implicit GEMM.
//
// A tile is a vertical stack of subtiles of 64 positions, and its width is a power of two. Its shape is a run-time
// value, so that the host can fit the tiles of any image to the SMs. One thread loads inputs and weights with TMA,
// which writes zeros for the padding. Three consumer warpgroups each compute up to two subtiles with `wgmma`.
//
// An input stage holds 128 bytes along K of the tile and of a vertical halo, so it serves TAPS_PER_STAGE vertically
// adjacent taps. A weight stage holds the same K range of one tap.
//
// Constants: those of `conv2d/parameters.cuh`; TAPS_PER_STAGE; INPUT_STAGE_BYTES; NUM_INPUT_STAGES, NUM_WEIGHT_STAGES
// and SHARED_BYTES.
#include "conv/sm90_weight_tile.cuh"
#include "conv2d/parameters.cuh"
#include "mma/sm90_pipeline.cuh"
#include "ptx/grid_dependency.cuh"
#include "ptx/tma.cuh"
#include "ptx/warpgroup.cuh"
#include "ptx/wgmma.cuh"

constexpr int NUM_CONSUMER_WARPGROUPS = 3;
constexpr int NUM_THREADS = 128 * (NUM_CONSUMER_WARPGROUPS + 1);
constexpr int PRODUCER_REGISTERS = 32, CONSUMER_REGISTERS = 160;
static_assert(128 * (PRODUCER_REGISTERS + NUM_CONSUMER_WARPGROUPS * CONSUMER_REGISTERS) == 1 << 16,
              "the warpgroups must share the registers of one SM");

constexpr int SUBTILE_BYTES = 64 * 128, WEIGHT_STAGE_BYTES = BLOCK_N * 128;
constexpr int K_BLOCKS_PER_TAP = ceil_div(ROW_BYTES, 128);
static_assert(ROW_BYTES % 16 == 0, "a tap must be aligned for TMA, whose zeros complete the last 32 bytes along K");
static_assert(BLOCK_N % 32 == 0, "the TMA descriptor permutes groups of 32 channels");

// NOTE: the 128-byte swizzle requires 1024-byte alignment, also of the rows at which a tap starts. So a tile with a
// halo must be at least 8 positions wide.
static_assert(INPUT_STAGE_BYTES % 1024 == 0, "stages must be aligned");
struct alignas(1024) Stages {
    u8 inputs[NUM_INPUT_STAGES][INPUT_STAGE_BYTES], weights[NUM_WEIGHT_STAGES][WEIGHT_STAGE_BYTES];
};
static_assert(SHARED_BYTES == sizeof(Stages), "the host must allocate all stages");
static_assert(NUM_INPUT_STAGES >= 2 && NUM_WEIGHT_STAGES >= 2, "a stage is released after the next one is full");

using InputPipeline = PipelineState<NUM_INPUT_STAGES, INPUT_STAGE_BYTES>;
using WeightPipeline = PipelineState<NUM_WEIGHT_STAGES, WEIGHT_STAGE_BYTES>;

DEVICE void run_producer(InputPipeline inputs, WeightPipeline weights, const Geometry& geometry, const Tiling& tiling,
                         u32 box_bytes, const ColumnTile& columns, const TmaDescriptor& input_descriptor,
                         const TmaDescriptor& weight_descriptor) {
    const Phase& phase = columns.phase;
    for (u32 tile = blockIdx.x / NUM_COLUMN_TILES; tile < tiling.tile_count; tile += gridDim.x / NUM_COLUMN_TILES) {
        const Position first = tiling.get_first_position(tile);
        #pragma unroll 1
        for (u32 tap_y = 0; tap_y < phase.tap_counts[0]; tap_y += TAPS_PER_STAGE) {
            #pragma unroll 1
            for (u32 tap_x = 0; tap_x < phase.tap_counts[1]; tap_x++) {
                const int y = geometry.get_input_coord(phase, 0, first.y, tap_y),
                          x = geometry.get_input_coord(phase, 1, first.x, tap_x);
                #pragma unroll 1
                for (int k_block = 0; k_block < K_BLOCKS_PER_TAP; k_block++, inputs.advance()) {
                    const u32 input_address = inputs.producer_acquire();
                    tma_load_5d(inputs.full_barrier(), input_address, box_bytes, input_descriptor,
                                {64 * k_block, int(columns.input_group), x, y, int(first.sample)});

                    #pragma unroll 1
                    for (int i = 0; i < TAPS_PER_STAGE; i++, weights.advance()) {
                        const int tap = phase.first_tap + (tap_y + i) * phase.tap_counts[1] + tap_x;
                        const u32 weight_address = weights.producer_acquire();
                        load_weight_tile(weights.full_barrier(), weight_address, weight_descriptor, tap, 128 * k_block,
                                         columns.weight_row);
                    }
                }
            }
        }
    }
}

// Computes the subtiles `warpgroup + NUM_CONSUMER_WARPGROUPS * i` of each tile, for i less than `NumSubtiles`.
template <int NumSubtiles>
DEVICE void run_consumer(InputPipeline inputs, WeightPipeline weights, int warpgroup, const Geometry& geometry,
                         const Tiling& tiling, const ColumnTile& columns, const ChannelAffine& affine,
                         const EpilogueParams& epilogue, const Residual* residual, Output* output) {
    const u32 tap_group_count = columns.phase.tap_counts[0] / TAPS_PER_STAGE * columns.phase.tap_counts[1];
    const u32 tile_width = tiling.tile_shape[1], tap_step_bytes = geometry.tap_step[0] * tile_width * 128;

    for (u32 tile = blockIdx.x / NUM_COLUMN_TILES; tile < tiling.tile_count; tile += gridDim.x / NUM_COLUMN_TILES) {
        ProductSum accum[NumSubtiles][BLOCK_N / 8][4] = {};
        warpgroup_fence_operand(accum);

        // The stages of the latest `wgmma` group, which may still be reading them.
        Mbarrier input_empty_barrier = {0}, weight_empty_barrier = {0};

        // Multiplies the first `k_bytes` of one input stage with each of its taps.
        auto multiply_stage = [&](int k_bytes) {
            const u32 input_address = inputs.consumer_wait() + warpgroup * SUBTILE_BYTES;
            #pragma unroll
            for (int i = 0; i < TAPS_PER_STAGE; i++, weights.advance()) {
                const u32 a_desc = make_smem_desc(input_address + i * tap_step_bytes);
                const u32 b_desc = make_smem_desc(weights.consumer_wait());
                warpgroup_arrive();
                #pragma unroll
                for (int k = 0; k < 4 && k * 32 < k_bytes; k++) {
                    #pragma unroll
                    for (int m = 0; m < NumSubtiles; m++) {
                        wgmma_async<false>(accum[m], a_desc + m * NUM_CONSUMER_WARPGROUPS * SUBTILE_BYTES / 16 + 2 * k,
                                           b_desc + 2 * k);
                    }
                }
                warpgroup_commit_batch();
                warpgroup_wait<1>();

                // Release the stages of the previous group.
                if (i > 0 || weight_empty_barrier.address) {
                    consumer_release(weight_empty_barrier);
                    if (i == 0) consumer_release(input_empty_barrier);
                }
                weight_empty_barrier = weights.empty_barrier();
            }
            input_empty_barrier = inputs.empty_barrier();
            inputs.advance();
        };

        // Main loop.
        #pragma unroll 1
        for (u32 tap_group = 0; tap_group < tap_group_count; tap_group++) {
            #pragma unroll 1
            for (int k_block = 0; k_block < ROW_BYTES / 128; k_block++) multiply_stage(128);
            if constexpr (ROW_BYTES % 128 != 0) multiply_stage(ROW_BYTES % 128);
        }

        // Wait for the last group, and release its stages. A phase of a transposed layer may have no tap.
        warpgroup_wait<0>();
        warpgroup_fence_operand(accum);
        if (tap_group_count) {
            consumer_release(weight_empty_barrier);
            consumer_release(input_empty_barrier);
        }

        // Epilogue.
        const Position first = tiling.get_first_position(tile);
        auto find_output_pixel = [&](u32 row) {
            return geometry.find_output_pixel(columns.phase, {first.sample, first.y + (row >> __popc(tile_width - 1)),
                                                              first.x + (row & tile_width - 1)});
        };
        #pragma unroll
        for (int m = 0; m < NumSubtiles; m++) {
            const u32 row =
                (warpgroup + m * NUM_CONSUMER_WARPGROUPS) * 64 + threadIdx.x / 32 % 4 * 16 + get_lane_index() / 4;
            const u32 pixels[] = {find_output_pixel(row), find_output_pixel(row + 8)};
            store_wgmma_tiles<32>(accum[m], pixels, INVALID_INDEX, columns.n_offset, affine, epilogue, residual, output,
                                  columns.layout);
        }
    }
}

// The axes of `input_descriptor` are channel, group, x, y and sample, and a load of its box writes `box_bytes`.
// `weight_descriptor` describes `weight`. The elements of both descriptors are pairs of bytes.
KERNEL(NUM_THREADS, 1)
sparsevox_conv2d_sm90_forward(CONV2D_PARAMETERS, const Tiling tiling, u32 box_bytes,
                              const __grid_constant__ TmaDescriptor input_descriptor,
                              const __grid_constant__ TmaDescriptor weight_descriptor) {
    extern __shared__ Stages stages[];
    __shared__ ChannelAffine affine;
    __shared__ InputPipeline::Barriers input_barriers;
    __shared__ WeightPipeline::Barriers weight_barriers;

    specialize_epilogue(epilogue, residual);
    const ColumnTile columns(geometry, phases, groups);
    if (!columns.layout.has_channel(columns.n_offset)) return;
    const u32 warpgroup = make_warp_uniform(threadIdx.x / 128);
    const u32 subtile_count = tiling.tile_shape[0] * tiling.tile_shape[1] / 64;
    const InputPipeline inputs(stages->inputs, input_barriers);
    const WeightPipeline weights(stages->weights, weight_barriers);

    // Initialize the barriers. Only the warpgroups that have a subtile release stages.
    // NOTE: TMA accesses the barriers through the async proxy, so the initialization needs a proxy fence.
    if (threadIdx.x < 32) {
        const u32 consumer_warp_count = 4 * min(subtile_count, NUM_CONSUMER_WARPGROUPS);
        inputs.init_barriers(1, consumer_warp_count);
        weights.init_barriers(1, consumer_warp_count);
    }
    wait_for_preceding_grid();
    fence_proxy_async();
    __syncthreads();

    // Producer warpgroup.
    if (warpgroup == NUM_CONSUMER_WARPGROUPS) {
        warpgroup_reg_dealloc<PRODUCER_REGISTERS>();
        if (threadIdx.x % 128 == 0)
            run_producer(inputs, weights, geometry, tiling, box_bytes, columns, input_descriptor, weight_descriptor);
        return;
    }

    // Consumer warpgroups. They load the channels' coefficients while the first stages are in flight.
    static_assert(BLOCK_N <= 128 * NUM_CONSUMER_WARPGROUPS, "the consumers must load all coefficients");
    warpgroup_reg_alloc<CONSUMER_REGISTERS>();
    affine.load(columns.n_offset, epilogue, bias, mean, variance, scale, shift);
    sync_warpgroups<NUM_CONSUMER_WARPGROUPS>();
    if (warpgroup + NUM_CONSUMER_WARPGROUPS < subtile_count) {
        run_consumer<2>(inputs, weights, warpgroup, geometry, tiling, columns, affine, epilogue, residual, output);
    } else if (warpgroup < subtile_count) {
        run_consumer<1>(inputs, weights, warpgroup, geometry, tiling, columns, affine, epilogue, residual, output);
    }
}
