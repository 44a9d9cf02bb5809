// Forward convolution of wide 8-bit, 16-bit and f32 layers on sm_90: a persistent, warp-specialized implicit GEMM.
//
// One pipeline stage holds 128 bytes along K of one tap. Producer warps each gather 32 input rows with `cp.async`, and
// one loads the weights with TMA. Consumer warpgroups each compute 64 slots with `wgmma`, and skip their inactive taps.
//
// Constants: those of `conv/forward_parameters.cuh`; BLOCK_M, the slots per tile; TAPS_PER_STAGE, NUM_STAGES,
// MIN_BLOCKS_PER_SM and SHARED_BYTES.
#include "conv/forward_parameters.cuh"
#include "conv/sm90_stage_multiplier.cuh"
#include "conv/sm90_weight_tile.cuh"
#include "conv/tile_scheduler.cuh"
#include "mma/sm90_gather.cuh"
#include "mma/sm90_pipeline.cuh"
#include "ptx/grid_dependency.cuh"
#include "ptx/warpgroup.cuh"

constexpr int NUM_CONSUMER_WARPGROUPS = BLOCK_M / 64, NUM_PRODUCER_WARPS = BLOCK_M / 32;
constexpr int NUM_THREADS = 128 * NUM_CONSUMER_WARPGROUPS + 32 * NUM_PRODUCER_WARPS;

// Short 8-bit rows would leave most of a stage empty. Their stage starts at an active tap, and also holds the taps that
// follow it in the weight, with zeros as the inputs of the inactive ones. Their descriptor has all taps as one.
static_assert(TAPS_PER_STAGE == 1 || TAPS_PER_STAGE * ROW_BYTES == 128, "several taps must fill a stage");
constexpr int LANES_PER_TAP = 8 / TAPS_PER_STAGE, K_BYTES = TAPS_PER_STAGE * ROW_BYTES;
constexpr int K_BLOCKS_PER_TAP = ceil_div(ROW_BYTES, 128);
constexpr int NUM_N_TILES = ceil_div(C_OUT, BLOCK_N);
static_assert(BLOCK_M == 128 || BLOCK_M == 256, "the producers must form complete warpgroups");
static_assert(ROW_BYTES % 16 == 0 && ROW_BYTES > 16, "a row must have several units of 16 bytes");

// The largest tiles for 24 and for 12 warps per SM take registers from the producers, for the epilogue.
constexpr bool HAS_24_WARPS = NUM_THREADS * MIN_BLOCKS_PER_SM == 24 * 32;
constexpr bool MOVES_REGISTERS = BLOCK_N > (HAS_24_WARPS ? (IS_F32 ? 32 : 64) : IS_3XTF32 ? 64 : 192);
constexpr int PRODUCER_REGISTERS = HAS_24_WARPS ? 48 : 72, CONSUMER_REGISTERS = HAS_24_WARPS ? 96 : 216;
constexpr int RESIDUAL_BATCH_CHANNELS = IS_F32 || HAS_24_WARPS && BLOCK_N > 64 && sizeof(Residual) > 1 ? 32 : 128;

constexpr int NUM_WEIGHT_PARTS = IS_3XTF32 ? 2 : 1;

// NOTE: the 128-byte swizzle requires 1024-byte alignment.
struct alignas(1024) Stage {
    u8 inputs[BLOCK_M * 128], weights[NUM_WEIGHT_PARTS * BLOCK_N * 128];
};
static_assert(SHARED_BYTES == NUM_STAGES * sizeof(Stage), "the host must allocate all stages");

using Pipeline = PipelineState<NUM_STAGES, sizeof(Stage)>;
using TileScheduler = PersistentTileScheduler<BLOCK_M, NUM_N_TILES>;

// A stage's metadata has one bit per 16 slots in which its tap is active, and LAST_TAP_FLAG on the tile's last tap.
constexpr u32 LAST_TAP_FLAG = 1u << 31;
constexpr u32 MASK_BITS_PER_WARPGROUP = 64 / 16;

DEVICE u32 get_warpgroup_row_mask(int warpgroup) {
    return make_low_mask(MASK_BITS_PER_WARPGROUP) << warpgroup * MASK_BITS_PER_WARPGROUP;
}

DEVICE void run_producer(Pipeline pipeline, u32* stage_metadata, const NeighborTable& table, const u8* features,
                         u32 feature_row_count, const TmaDescriptor& weight_descriptor, int n_offset,
                         TileScheduler scheduler) {
    // A group of LANES_PER_TAP lanes copies 8 rows of one tap, and divides the loads of their table entries.
    const int warp = make_warp_uniform(threadIdx.x / 32 - 4 * NUM_CONSUMER_WARPGROUPS);
    const int m_offset = warp * 32, unit = get_lane_index() % 8;
    GatherLoader loader(features + unit % LANES_PER_TAP * 16, feature_row_count, m_offset);
    const u32 slot_in_tile = m_offset + 4 * (unit % LANES_PER_TAP) + get_lane_index() / 8;

    for (SlotRange tile; scheduler.get_next_range(tile);) {
        // Table entries are loaded one tap ahead, and masks are prefetched one tile ahead.
        ActiveTapIterator<BLOCK_M> active_taps(table, tile.first_slot, tile.slot_count);
        const u32* slot_entries[TAPS_PER_STAGE];
        #pragma unroll
        for (int i = 0; i < TAPS_PER_STAGE; i++) {
            slot_entries[i] = table.get_slot_entries(tile.first_slot + slot_in_tile + 4 * LANES_PER_TAP * i);
        }
        int next_tap;
        u32 next_row_mask, next_input_rows[TAPS_PER_STAGE];
        auto prefetch_next_tap = [&] {
            next_tap = active_taps.next();
            next_row_mask = active_taps.get_row_mask(next_tap);
            int lane_tap = unit < LANES_PER_TAP ? next_tap : -1;
            #pragma unroll
            for (int i = 1; i < TAPS_PER_STAGE; i++) {
                if (!active_taps.remove(next_tap + i)) continue;
                next_row_mask |= active_taps.get_row_mask(next_tap + i);
                if (unit / LANES_PER_TAP == i) lane_tap = next_tap + i;
            }
            #pragma unroll
            for (int i = 0; i < TAPS_PER_STAGE; i++) next_input_rows[i] = table.load_entry(slot_entries[i], lane_tap);
        };
        prefetch_next_tap();
        active_taps.prefetch_entries(tile.first_slot + m_offset + 31);
        ActiveTapIterator<BLOCK_M>::prefetch_masks(table, scheduler.next_tile * BLOCK_M);
        wait_for_preceding_grid();

        // A tile with no active tap issues tap 0 with an empty row mask, so that the consumers see LAST_TAP_FLAG.
        do {
            // Exchange the input rows within each group of lanes.
            const u32 tap = max(next_tap, 0), row_mask = next_row_mask;
            u32 input_rows[8];
            #pragma unroll
            for (int i = 0; i < 8; i++) {
                input_rows[i] =
                    __shfl_sync(FULL_WARP_MASK, next_input_rows[i / LANES_PER_TAP], i % LANES_PER_TAP, LANES_PER_TAP);
            }
            prefetch_next_tap();

            #pragma unroll 2
            for (int k_block = 0; k_block < K_BLOCKS_PER_TAP; k_block++, pipeline.advance()) {
                // Gather the inputs, unless their consumer skips this tap. Zeros complete the last 32 bytes along K.
                const u32 stage_address = pipeline.producer_acquire(), byte_offset = k_block * 128 + unit * 16;
                if (row_mask & get_warpgroup_row_mask(warp / 2) &&
                    (K_BYTES % 128 == 0 || byte_offset < ceil_div(K_BYTES, 32) * 32)) {
                    if constexpr (K_BYTES % 32 != 0)
                        loader.source_row_count = byte_offset < K_BYTES ? feature_row_count : 0;
                    #pragma unroll
                    for (int i = 0; i < 8; i++) loader.load<ROW_BYTES>(stage_address, i, input_rows[i], k_block * 128);
                }
                pipeline.full_barrier().arrive_on_cp_async();

                // One thread writes the metadata and loads the weights. Its arrival publishes the metadata. It is in
                // the last warp, which has no rows in half of a tile.
                if (warp == NUM_PRODUCER_WARPS - 1 && get_lane_index() == 0) {
                    stage_metadata[pipeline.stage] = row_mask | (next_tap < 0 ? LAST_TAP_FLAG : 0);
                    #pragma unroll
                    for (int part = 0; part < NUM_WEIGHT_PARTS; part++) {
                        load_weight_tile(pipeline.full_barrier(), stage_address + (BLOCK_M + part * BLOCK_N) * 128,
                                         weight_descriptor, TAPS_PER_STAGE > 1 ? 0 : part * NUM_TAPS + tap,
                                         TAPS_PER_STAGE > 1 ? tap * ROW_BYTES : k_block * 128, n_offset);
                    }
                }
            }
        } while (next_tap >= 0);
    }

    // Complete this thread's copies before it exits.
    cp_async_commit_group();
    cp_async_wait_group<0>();
}

// `schedule` is that of `PersistentTileScheduler`. `weight_descriptor` describes `weight`.
KERNEL(NUM_THREADS, MIN_BLOCKS_PER_SM)
sparsevox_conv_sm90_forward(FORWARD_PARAMETERS, const u32* schedule,
                            const __grid_constant__ TmaDescriptor weight_descriptor) {
    extern __shared__ Stage stages[];
    __shared__ ChannelAffine affine;
    __shared__ Pipeline::Barriers barriers;
    __shared__ u32 shared_stage_metadata[NUM_STAGES];

    specialize_epilogue(epilogue, residual);
    const NeighborTable table = {entries, row_permutation, tap_masks, u32(row_count)};
    const int n_offset = blockIdx.x % NUM_N_TILES * BLOCK_N, warpgroup = make_warp_uniform(threadIdx.x / 128);
    TileScheduler scheduler(schedule, table.row_count);
    Pipeline pipeline(stages, barriers);
    u32* const stage_metadata = make_uniform_shared_pointer(shared_stage_metadata);

    // Initialize the barriers. A stage is full after each producer thread's `cp.async` arrival and those of TMA. It is
    // empty after one arrival of each consumer warp, or of each thread if the threads read the inputs themselves.
    // NOTE: TMA accesses the barriers through the async proxy, so the initialization needs a proxy fence.
    if (threadIdx.x < 32)
        pipeline.init_barriers(32 * NUM_PRODUCER_WARPS + NUM_WEIGHT_PARTS,
                               (IS_F32 ? 128 : 4) * NUM_CONSUMER_WARPGROUPS);
    fence_proxy_async();
    affine.load(n_offset, epilogue, bias, mean, variance, scale, shift);
    __syncthreads();

    // Producer warpgroups.
    if (warpgroup >= NUM_CONSUMER_WARPGROUPS) {
        if constexpr (MOVES_REGISTERS) warpgroup_reg_dealloc<PRODUCER_REGISTERS>();
        return run_producer(pipeline, stage_metadata, table, features, feature_row_count, weight_descriptor, n_offset,
                            scheduler);
    }

    // Consumer warpgroups.
    if constexpr (MOVES_REGISTERS) warpgroup_reg_alloc<CONSUMER_REGISTERS>();
    const u32 lane = keep_in_register(u32(get_lane_index())), warpgroup_row_mask = get_warpgroup_row_mask(warpgroup);
    wait_for_preceding_grid();
    for (SlotRange tile; scheduler.get_next_range(tile);) {
        // Load the output rows early, so that the main loop hides their latency.
        const bool has_rows = warpgroup * 64 < tile.slot_count;
        const u32 slot = has_rows ? tile.first_slot + threadIdx.x / 32 * 16 + lane / 4 : table.row_count;
        const u32 output_rows[] = {table.load_output_row(slot), table.load_output_row(slot + 8)};

        // Main loop over the active taps.
        StageMultiplier<Element, ProductSum> multiplier;
        warpgroup_fence_operand(multiplier.accum);
        Mbarrier empty_barrier = {0};
        auto release_stage = [&] {
            if (empty_barrier.address) empty_barrier.arrive();
        };
        bool is_last_tap, is_active;
        do {
            #pragma unroll
            for (int k_block = 0; k_block < K_BLOCKS_PER_TAP; k_block++, pipeline.advance()) {
                const u32 stage_address = pipeline.consumer_wait();
                if (k_block == 0) {
                    // NOTE: unlike a shuffle, a vote does not queue behind the accesses to shared memory.
                    const u32 metadata = lane ? 0 : stage_metadata[pipeline.stage];
                    is_last_tap = __any_sync(FULL_WARP_MASK, metadata & LAST_TAP_FLAG);
                    is_active = __any_sync(FULL_WARP_MASK, metadata & warpgroup_row_mask);
                }

                if (is_active) {
                    multiplier.multiply(stage_address, warpgroup, K_BYTES - k_block * 128);
                } else {
                    warpgroup_wait<0>();
                }

                // Release the last stage whose products are complete.
                if constexpr (IS_F32) {
                    pipeline.empty_barrier().arrive();
                } else {
                    release_stage();
                    empty_barrier.address = lane ? 0 : pipeline.empty_barrier().address;
                }
            }
        } while (!is_last_tap);

        // Wait for the last group, and release its stage.
        warpgroup_wait<0>();
        warpgroup_fence_operand(multiplier.accum);
        release_stage();

        // Epilogue.
        if (!has_rows) continue;
        multiplier.finish();
        store_wgmma_tiles<RESIDUAL_BATCH_CHANNELS>(multiplier.accum, output_rows, row_count, n_offset, affine, epilogue,
                                                   residual, output);
    }
}
