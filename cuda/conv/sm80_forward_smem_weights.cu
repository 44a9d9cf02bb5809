// Forward convolution on every architecture, for layers whose weights all fit in shared memory.
//
// Blocks are persistent and load the weights once. Each warp then runs independently: it fetches a tile of 16 slots,
// skips the inactive taps, and loads input rows from global memory directly into MMA fragments.
// NOTE: the weights are operand A, because only operand B takes a row's registers in the order of a vector load.
//
// Constants: those of `conv/forward_parameters.cuh`; NUM_WARPS; TAPS_PER_GROUP, the consecutive taps whose short rows
// share one K block; GROUPS_PER_BATCH, the groups whose loads are in flight together; SHARED_BYTES.
#include "conv/forward_parameters.cuh"
#include "conv/tile_scheduler.cuh"
#include "mma/accumulator.cuh"
#include "ptx/grid_dependency.cuh"

constexpr int NUM_THREADS = 32 * NUM_WARPS;
constexpr int NUM_CHANNEL_TILES = BLOCK_N / 16;
static_assert(BLOCK_N % 16 == 0, "operand A has 16 rows");

// A quad (4 adjacent lanes) loads one K block of a group of taps, LANE_BYTES per lane.
constexpr int LANE_BYTES = ROW_BYTES <= 32 ? 8 : 16, LANES_PER_TAP = 4 / TAPS_PER_GROUP;
constexpr int NUM_GROUPS = ceil_div(NUM_TAPS, TAPS_PER_GROUP);
constexpr int K_BLOCKS_PER_GROUP = ceil_div(ROW_BYTES, 4 * LANE_BYTES);
constexpr int MMAS_PER_K_BLOCK = LANE_BYTES / 8;
static_assert(TAPS_PER_GROUP == 1 || ROW_BYTES <= LANES_PER_TAP * LANE_BYTES, "a tap's lanes must cover its row");
static_assert(SHARED_BYTES == NUM_GROUPS * K_BLOCKS_PER_GROUP * BLOCK_N * 4 * LANE_BYTES,
              "the host must allocate all weights");

using LaneFragments = Vector<Fragment, MMAS_PER_K_BLOCK>;

// The fragments of two adjacent channels, interleaved in the register order of operand A.
using WeightFragment = Vector<u32, 4>;

// Returns this lane's byte offset within a K block of its tap.
DEVICE int get_lane_offset() { return get_lane_index() % LANES_PER_TAP * LANE_BYTES; }

// Loads this lane's part of `k_block`, with zeros beyond the end of the row. `row` includes the lane's byte offset.
DEVICE LaneFragments load_lane_fragments(const u8* row, int k_block, bool is_valid) {
    // NOTE: a vector load must be aligned to its size, which the row pitch limits.
    constexpr int LOAD_BYTES = get_alignment(ROW_BYTES, LANE_BYTES);

    Vector<RawBytes<LOAD_BYTES>, LANE_BYTES / LOAD_BYTES> values = {};
    #pragma unroll
    for (int i = 0; i < LANE_BYTES / LOAD_BYTES; i++) {
        const int byte_offset = k_block * 4 * LANE_BYTES + i * LOAD_BYTES;
        if (is_valid &&
            (ROW_BYTES % (LANES_PER_TAP * LANE_BYTES) == 0 || byte_offset + get_lane_offset() < ROW_BYTES)) {
            values[i] = __ldg(reinterpret_cast<const RawBytes<LOAD_BYTES>*>(row + byte_offset));
        }
    }
    return bit_cast<LaneFragments>(values);
}

KERNEL(NUM_THREADS, 1)
sparsevox_conv_sm80_forward_smem_weights(FORWARD_PARAMETERS) {
    // [NUM_GROUPS][K_BLOCKS_PER_GROUP][NUM_CHANNEL_TILES][MMAS_PER_K_BLOCK][32]
    extern __shared__ WeightFragment shared_weights[];
    __shared__ ChannelAffine affine;
    __shared__ u32 tile_counter;

    specialize_epilogue(epilogue, residual);
    const NeighborTable table = {entries, row_permutation, tap_masks, u32(row_count)};
    const int n_offset = blockIdx.y * BLOCK_N, warp = threadIdx.x / 32;
    const int quad = get_lane_index() / 4, lane_in_quad = get_lane_index() % 4;
    const int tap_in_group = lane_in_quad / LANES_PER_TAP;

    // Each warp's first tile is assigned statically.
    const DynamicTileScheduler<16> scheduler = {&tile_counter, table.row_count};
    if (threadIdx.x == 0) tile_counter = NUM_WARPS;

    // Table entries are loaded one batch ahead, also across tiles.
    ActiveTapIterator<16> active_taps(table, scheduler.get_first_slot(warp));
    const u32* slot_entries[2];
    u32 next_input_rows[GROUPS_PER_BATCH][2];
    int next_groups[GROUPS_PER_BATCH];
    auto begin_tile = [&] {
        #pragma unroll
        for (int i = 0; i < 2; i++) slot_entries[i] = table.get_slot_entries(active_taps.first_slot + quad + 8 * i);
        if (GROUPS_PER_BATCH < 4) active_taps.prefetch_entries(active_taps.first_slot + 15);
    };
    auto prefetch_next_batch = [&] {
        #pragma unroll
        for (int j = 0; j < GROUPS_PER_BATCH; j++) {
            u32 group_taps;
            next_groups[j] = active_taps.next_group<TAPS_PER_GROUP>(group_taps);
            const int tap = group_taps >> tap_in_group & 1 ? next_groups[j] * TAPS_PER_GROUP + tap_in_group : -1;
            #pragma unroll
            for (int i = 0; i < 2; i++) next_input_rows[j][i] = table.load_entry(slot_entries[i], tap);
        }
    };
    begin_tile();
    prefetch_next_batch();

    // Load the weights, permuted so that each quad accumulates 2 * NUM_CHANNEL_TILES consecutive channels.
    #pragma unroll 4
    for (int weight_tile = warp; weight_tile < NUM_GROUPS * K_BLOCKS_PER_GROUP * NUM_CHANNEL_TILES;
         weight_tile += NUM_WARPS) {
        LaneFragments fragments[2];
        #pragma unroll
        for (int i = 0; i < 2; i++) {
            const int channel = n_offset + 2 * (quad * NUM_CHANNEL_TILES + weight_tile % NUM_CHANNEL_TILES) + i;
            const int step = weight_tile / NUM_CHANNEL_TILES;
            const int tap = step / K_BLOCKS_PER_GROUP * TAPS_PER_GROUP + tap_in_group;
            const u8* row = weight + (u64(channel) * NUM_TAPS + tap) * ROW_BYTES + get_lane_offset();
            const bool is_valid = channel < C_OUT && (NUM_TAPS % TAPS_PER_GROUP == 0 || tap < NUM_TAPS);
            fragments[i] = load_lane_fragments(row, step % K_BLOCKS_PER_GROUP, is_valid);
        }
        #pragma unroll
        for (int k = 0; k < MMAS_PER_K_BLOCK; k++) {
            shared_weights[(weight_tile * MMAS_PER_K_BLOCK + k) * 32 + get_lane_index()] = {
                {fragments[0][k][0], fragments[1][k][0], fragments[0][k][1], fragments[1][k][1]}};
        }
    }
    affine.load(n_offset, epilogue, bias, mean, variance, scale, shift);
    wait_for_preceding_grid();
    __syncthreads();

    const u8* const lane_features = keep_in_register(features + get_lane_offset());
    const WeightFragment* const lane_weights = make_uniform_shared_pointer(shared_weights) + get_lane_index();
    while (active_taps.first_slot < table.row_count) {
        // Load the output rows and the next tile's mask early, so that the main loop hides their latency.
        const u32 lane_output_row = table.load_output_row(active_taps.first_slot + get_lane_index() % 16);
        const u32 next_first_slot = scheduler.fetch_next_tile();
        const u32 next_mask = active_taps.load_mask(table, next_first_slot);

        // Main loop over batches of active groups.
        MmaAccumulator<Element> accum[2][NUM_CHANNEL_TILES];
        for (bool has_more_taps = true; has_more_taps;) {
            // Issue the input loads of the batch.
            int groups[GROUPS_PER_BATCH];
            LaneFragments inputs[GROUPS_PER_BATCH][K_BLOCKS_PER_GROUP][2];
            #pragma unroll
            for (int j = 0; j < GROUPS_PER_BATCH; j++) {
                groups[j] = next_groups[j];
                #pragma unroll
                for (int i = 0; i < 2; i++) {
                    const u32 input_row = next_input_rows[j][i];
                    const u8* row = lane_features + u64(input_row) * ROW_BYTES;
                    #pragma unroll
                    for (int k_block = 0; k_block < K_BLOCKS_PER_GROUP; k_block++) {
                        inputs[j][k_block][i] = load_lane_fragments(row, k_block, input_row < u32(feature_row_count));
                    }
                }
            }

            // Prefetch the next batch, from the next tile if this one has no more taps.
            has_more_taps = active_taps.has_next();
            if (!has_more_taps) {
                active_taps = ActiveTapIterator<16>(table, next_first_slot, 16, next_mask);
                begin_tile();
            }
            prefetch_next_batch();

            // Multiply.
            #pragma unroll
            for (int j = 0; j < GROUPS_PER_BATCH; j++) {
                if (groups[j] < 0) break;
                const WeightFragment* group_weights =
                    lane_weights + groups[j] * K_BLOCKS_PER_GROUP * NUM_CHANNEL_TILES * MMAS_PER_K_BLOCK * 32;
                #pragma unroll
                for (int step = 0; step < K_BLOCKS_PER_GROUP * NUM_CHANNEL_TILES * MMAS_PER_K_BLOCK; step++) {
                    const WeightFragment a = group_weights[32 * step];
                    #pragma unroll
                    for (int i = 0; i < 2; i++) {
                        const Fragment b =
                            inputs[j][step / (NUM_CHANNEL_TILES * MMAS_PER_K_BLOCK)][i][step % MMAS_PER_K_BLOCK];
                        accum[i][step / MMAS_PER_K_BLOCK % NUM_CHANNEL_TILES].mma({{a[0], a[2]}}, {{a[1], a[3]}}, b);
                    }
                }
            }
        }

        // Epilogue. The accumulators are transposed, so each lane holds consecutive channels of four slots.
        u32 output_rows[4];
        Vector<Accum, 2 * NUM_CHANNEL_TILES> values[4];
        #pragma unroll
        for (int i = 0; i < 4; i++) {
            output_rows[i] = __shfl_sync(FULL_WARP_MASK, lane_output_row, i / 2 * 8 + 2 * lane_in_quad + i % 2);
            #pragma unroll
            for (int j = 0; j < 2 * NUM_CHANNEL_TILES; j++) values[i][j] = accum[i / 2][j / 2][j % 2 * 2 + i % 2];
        }
        store_channels(values, output_rows, table.row_count, n_offset, quad * 2 * NUM_CHANNEL_TILES, affine, epilogue,
                       residual, output);
    }
}
