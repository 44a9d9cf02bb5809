// Partial weight gradients of 16-bit layers with small channel counts on sm_90, read from the neighbor table. A tile's
// gradient rows are gathered once for many taps, whereas pair lists would gather them once per tap.
//
// A stage has TILE_ROWS rows of 128 bytes: a tile's gradients, or its inputs for one group of TAPS_PER_GROUP taps. The
// tap groups are divided among NUM_TAP_SPLITS blocks, and within a block among the consumer warpgroups, which keep
// all their accumulators in registers. Each consumer has its own input pipeline, and all share one gradient pipeline.
// Each pipeline has one producer warp.
//
// Constants: DTYPE, C_IN, C_OUT, NUM_TAPS; PADDED_C_IN and PADDED_C_OUT, the channel counts rounded up to powers of
// two; NUM_TAP_SPLITS, SHARED_BYTES. Padding channels affect only results that are not stored.
#include "conv/neighbor_table.cuh"
#include "mma/sm90_gather.cuh"
#include "mma/sm90_pipeline.cuh"
#include "ptx/grid_dependency.cuh"

constexpr int TILE_ROWS = CONV_TILE_ROWS;
constexpr int NUM_CONSUMER_WARPGROUPS = 3;
constexpr int NUM_THREADS = 128 * (NUM_CONSUMER_WARPGROUPS + 1);
static_assert(TILE_ROWS == 4 * 32, "each warp of a consumer prefetches 32 slots");
static_assert(NUM_THREADS == TABLE_GRADIENT_MAX_TILES, "each thread computes the stage mask of one tile");

constexpr int NUM_INPUT_STAGES = 2, NUM_GRADIENT_STAGES = 3;
constexpr int STAGE_BYTES = TILE_ROWS * 128;
static_assert(SHARED_BYTES == (NUM_CONSUMER_WARPGROUPS * NUM_INPUT_STAGES + NUM_GRADIENT_STAGES) * STAGE_BYTES,
              "the host must allocate all stages");

constexpr int TAPS_PER_GROUP = 64 / PADDED_C_IN;
constexpr int NUM_TAP_GROUPS = ceil_div(NUM_TAPS, TAPS_PER_GROUP);
constexpr int TAP_GROUPS_PER_WARPGROUP = ceil_div(NUM_TAP_GROUPS, NUM_TAP_SPLITS* NUM_CONSUMER_WARPGROUPS);
static_assert(NUM_TAPS <= 32, "a tap mask must fit in one word");
static_assert(64 % PADDED_C_IN == 0 && PADDED_C_OUT <= 64, "a stage row holds 64 channels");
static_assert(C_IN % 8 == 0 && C_OUT % 8 == 0, "cp.async copies aligned 16-byte units");
static_assert(TAP_GROUPS_PER_WARPGROUP <= 8, "a stage mask has one byte per pipeline");

// The gradient pipeline's index follows those of the input pipelines.
constexpr int GRADIENT_PIPELINE = NUM_CONSUMER_WARPGROUPS;

using InputPipeline = PipelineState<NUM_INPUT_STAGES, STAGE_BYTES>;
using GradientPipeline = PipelineState<NUM_GRADIENT_STAGES, STAGE_BYTES>;

// Returns the first tap of a consumer's `tap_group`. Groups rotate over the tap splits, which balances the active taps.
DEVICE u32 get_first_tap(u32 warpgroup, u32 tap_group) {
    const u32 index = tap_group * NUM_CONSUMER_WARPGROUPS + warpgroup;
    return (index * NUM_TAP_SPLITS + (blockIdx.x + index + tap_group) % NUM_TAP_SPLITS) * TAPS_PER_GROUP;
}

// Returns the first slot of this block's `tile`. Tiles are interleaved over the row splits.
DEVICE u32 get_first_slot(u32 tile) {
    return (tile * (gridDim.x / NUM_TAP_SPLITS) + blockIdx.x / NUM_TAP_SPLITS) * TILE_ROWS;
}

// Returns the stages that `tile` needs, with one byte per pipeline and one bit per active tap group.
DEVICE u32 compute_stage_mask(const NeighborTable& table, u32 tile) {
    u32 tap_mask = 0, stage_mask = 0;
    #pragma unroll
    for (int i = 0; i < TILE_ROWS; i += 16) {
        if (get_first_slot(tile) + i < table.row_count)
            tap_mask |= __ldg(table.tap_masks + (get_first_slot(tile) + i) / 16);
    }

    #pragma unroll
    for (int i = 0; i < NUM_CONSUMER_WARPGROUPS * TAP_GROUPS_PER_WARPGROUP; i++) {
        const u32 tap = get_first_tap(i / TAP_GROUPS_PER_WARPGROUP, i % TAP_GROUPS_PER_WARPGROUP);
        if (tap < NUM_TAPS && tap_mask >> tap & make_low_mask(TAPS_PER_GROUP)) {
            stage_mask |=
                1 << i / TAP_GROUPS_PER_WARPGROUP * 8 + i % TAP_GROUPS_PER_WARPGROUP | 1 << 8 * GRADIENT_PIPELINE;
        }
    }
    return stage_mask;
}

// Fills `pipeline` with the stages in byte `pipeline_index` of each stage mask. `LanesPerRow` lanes copy one row of
// `NumChannels` values. `get_row_indices(tap_group)` returns this lane's source row for each slot, or null.
template <int NumChannels, int LanesPerRow, class Pipeline, class GetRowIndices>
DEVICE void run_producer(Pipeline pipeline, const u32* stage_masks, u32 tile_count, u32 pipeline_index, u32 slot_count,
                         const Element* source, u32 source_row_count, GetRowIndices get_row_indices) {
    constexpr int LOADS_PER_STAGE = TILE_ROWS / 4;
    const int lane_in_row = get_lane_index() % LanesPerRow;
    const GatherLoader loader(reinterpret_cast<const u8*>(source) + 16 * lane_in_row, source_row_count, 0);

    // Row indices are loaded one stage ahead. `tile` starts at -1, so that the first increment selects tile 0.
    u32 tile = INVALID_INDEX, remaining_stages = 0, next_rows[LOADS_PER_STAGE / LanesPerRow];
    auto prefetch_next_stage = [&] {
        for (remaining_stages &= remaining_stages - 1; !remaining_stages;
             remaining_stages = stage_masks[tile] >> 8 * pipeline_index & 0xff) {
            if (++tile == tile_count) return false;
        }

        const u32 slot = get_first_slot(tile) + 4 * lane_in_row + get_lane_index() / 8;
        const u32* row_indices = get_row_indices(__ffs(remaining_stages) - 1);
        const int remaining_slots = row_indices ? slot_count - slot : 0;
        #pragma unroll
        for (int i = 0; i < LOADS_PER_STAGE / LanesPerRow; i++) {
            next_rows[i] =
                4 * LanesPerRow * i < remaining_slots ? __ldg(row_indices + slot + 4 * LanesPerRow * i) : INVALID_INDEX;
        }
        return true;
    };

    for (bool has_stage = prefetch_next_stage(); has_stage; pipeline.advance()) {
        // Exchange the row indices among the lanes of a row.
        u32 rows[LOADS_PER_STAGE];
        #pragma unroll
        for (int i = 0; i < LOADS_PER_STAGE; i++)
            rows[i] = __shfl_sync(FULL_WARP_MASK, next_rows[i / LanesPerRow], i % LanesPerRow, LanesPerRow);
        has_stage = prefetch_next_stage();

        // Gather the rows.
        const u32 stage_address = pipeline.producer_acquire();
        if (8 * LanesPerRow == NumChannels || 8 * lane_in_row < NumChannels) {
            #pragma unroll
            for (int i = 0; i < LOADS_PER_STAGE; i++) loader.load<2 * NumChannels>(stage_address, i, rows[i]);
        }
        pipeline.full_barrier().arrive_on_cp_async();
    }

    // Complete this thread's copies before it exits.
    cp_async_commit_group();
    cp_async_wait_group<0>();
}

// `gradient` is [row_count][C_OUT]. `partials` is [NUM_TAPS][gridDim.x / NUM_TAP_SPLITS + 1][C_OUT][C_IN], the layout
// that `conv/split_k_reduce.cu` reads.
KERNEL(NUM_THREADS, 1)
sparsevox_conv_sm90_weight_gradient_table(const Element* gradient, const Element* features, u64 feature_row_count,
                                          const u32* entries, const u32* row_permutation, const u32* tap_masks,
                                          u64 row_count, float* partials) {
    // NOTE: the 128-byte swizzle requires 1024-byte alignment.
    extern __shared__ __align__(1024) u8 stages[];
    __shared__ InputPipeline::Barriers input_barriers[NUM_CONSUMER_WARPGROUPS];
    __shared__ GradientPipeline::Barriers gradient_barriers;
    __shared__ u32 shared_stage_masks[NUM_THREADS];

    // Consumer warpgroup p reads pipeline p, and warp p of the last warpgroup fills it.
    const NeighborTable table = {entries, row_permutation, tap_masks, u32(row_count)};
    const u32 warp = make_warp_uniform(threadIdx.x / 32);
    const u32 pipeline_index = warp < 4 * NUM_CONSUMER_WARPGROUPS ? warp / 4 : warp % 4;
    const bool is_producer = warp >= 4 * NUM_CONSUMER_WARPGROUPS;
    InputPipeline input_pipeline(stages + pipeline_index % NUM_CONSUMER_WARPGROUPS * NUM_INPUT_STAGES * STAGE_BYTES,
                                 input_barriers[pipeline_index % NUM_CONSUMER_WARPGROUPS]);
    GradientPipeline gradient_pipeline(stages + NUM_CONSUMER_WARPGROUPS * NUM_INPUT_STAGES * STAGE_BYTES,
                                       gradient_barriers);

    // Initialize the barriers and the stage masks.
    if (is_producer) {
        if (pipeline_index < GRADIENT_PIPELINE) {
            input_pipeline.init_barriers(32, 4);
        } else {
            gradient_pipeline.init_barriers(32, 4 * NUM_CONSUMER_WARPGROUPS);
        }
    }
    u32* const stage_masks = make_uniform_shared_pointer(shared_stage_masks);
    stage_masks[threadIdx.x] = compute_stage_mask(table, threadIdx.x);
    const u32 tile_count = make_warp_uniform(__syncthreads_count(get_first_slot(threadIdx.x) < table.row_count));

    wait_for_preceding_grid();

    // Producer warps.
    if (is_producer && pipeline_index == GRADIENT_PIPELINE) {
        auto get_output_rows = [&](u32) { return row_permutation; };
        return run_producer<C_OUT, 8>(gradient_pipeline, stage_masks, tile_count, pipeline_index, row_count, gradient,
                                      row_count, get_output_rows);
    } else if (is_producer) {
        auto get_input_rows = [&](u32 tap_group) {
            const u32 tap = get_first_tap(pipeline_index, tap_group) + get_lane_index() % 8 / (PADDED_C_IN / 8);
            return tap < NUM_TAPS ? entries + u64(tap) * table.row_count : nullptr;
        };
        return run_producer<C_IN, PADDED_C_IN / 8>(input_pipeline, stage_masks, tile_count, pipeline_index, row_count,
                                                   features, feature_row_count, get_input_rows);
    }

    // Consumer warpgroups. They prefetch row indices into L2 for the producers: each warp covers 32 slots, with one
    // lane per tap, and lane 31 of the first consumer covers `row_permutation`.
    const u32 lane_tap_group = get_lane_index() / TAPS_PER_GROUP;
    const u32 lane_tap = get_first_tap(pipeline_index, lane_tap_group) + get_lane_index() % TAPS_PER_GROUP;
    const u32* const lane_row_indices = lane_tap_group < TAP_GROUPS_PER_WARPGROUP && lane_tap < NUM_TAPS
                                            ? entries + u64(lane_tap) * table.row_count
                                        : get_lane_index() == 31 && !pipeline_index ? row_permutation
                                                                                    : nullptr;
    const u32 lane_stage_bit = !lane_row_indices        ? 0
                               : get_lane_index() == 31 ? 1 << 8 * GRADIENT_PIPELINE
                                                        : 1 << 8 * pipeline_index + lane_tap_group;
    auto prefetch_row_indices = [&](u32 tile) {
        const u32 slot = get_first_slot(tile) + warp % 4 * 32;
        if (tile < tile_count && stage_masks[tile] & lane_stage_bit) {
            prefetch_l2(lane_row_indices + min(slot, table.row_count - 1));
            prefetch_l2(lane_row_indices + min(slot + 31, table.row_count - 1));
        }
    };
    constexpr int PREFETCH_DISTANCE = NUM_GRADIENT_STAGES + 2;
    for (int tile = 1; tile < PREFETCH_DISTANCE; tile++) prefetch_row_indices(tile);

    // Main loop: accumulate input^T times gradient for each active tap group.
    float accum[TAP_GROUPS_PER_WARPGROUP][PADDED_C_OUT / 8][4] = {};
    warpgroup_fence_operand(accum);
    for (u32 tile = 0; tile < tile_count; tile++) {
        prefetch_row_indices(tile + PREFETCH_DISTANCE);
        const u32 stage_mask = make_warp_uniform(stage_masks[tile]);
        if (!stage_mask) continue;

        const u32 b_desc = make_smem_desc(gradient_pipeline.consumer_wait());
        #pragma unroll
        for (int i = 0; i < TAP_GROUPS_PER_WARPGROUP; i++) {
            if (!(stage_mask >> 8 * pipeline_index & 1 << i)) continue;
            const u32 a_desc = make_smem_desc(input_pipeline.consumer_wait());

            // NOTE: `cp.async` writes through the generic proxy, and `wgmma` reads through the async proxy.
            fence_proxy_async();
            warpgroup_arrive();
            #pragma unroll
            for (int k = 0; k < TILE_ROWS / 16; k++) wgmma_async<true>(accum[i], a_desc + 128 * k, b_desc + 128 * k);
            warpgroup_commit_batch();
            warpgroup_wait<0>();

            consumer_release(input_pipeline.empty_barrier());
            input_pipeline.advance();
        }
        consumer_release(gradient_pipeline.empty_barrier());
        gradient_pipeline.advance();
    }
    warpgroup_fence_operand(accum);

    // Store the partials. Accumulator row m is input channel m % PADDED_C_IN of the group's tap m / PADDED_C_IN.
    #pragma unroll
    for (int i = 0; i < 2 * TAP_GROUPS_PER_WARPGROUP; i++) {
        const u32 m = warp % 4 * 16 + i % 2 * 8 + get_lane_index() / 4;
        const u32 tap = get_first_tap(pipeline_index, i / 2) + m / PADDED_C_IN;
        if (tap >= NUM_TAPS || m % PADDED_C_IN >= C_IN) continue;

        float* partial = partials +
                         (u64(tap) * (gridDim.x / NUM_TAP_SPLITS + 1) + blockIdx.x / NUM_TAP_SPLITS) * C_OUT * C_IN +
                         m % PADDED_C_IN;
        #pragma unroll
        for (int j = 0; j < C_OUT / 4; j++) {
            partial[(j / 2 * 8 + get_lane_index() % 4 * 2 + j % 2) * C_IN] = accum[i / 2][j / 2][i % 2 * 2 + j % 2];
        }
    }
}
