// Forward depthwise convolution: each of the C_OUT channels has its own NUM_TAPS weights.
//
// The lanes of a row look up one chunk of their tile's active taps at a time, and compact the row's neighbors into a
// list in shared memory, so that all subsequent loads and multiplications are for pairs that exist. Each sum is in
// ascending tap order.
//
// Constants: those of `conv/forward_parameters.cuh`; VECTOR_SIZE, the channels per lane; LANES_PER_ROW; SHARED_BYTES.
// `weight` is [C_OUT][NUM_TAPS].
#include "common/vectorized.cuh"
#include "conv/forward_parameters.cuh"
#include "conv/tile_scheduler.cuh"

constexpr int NUM_THREADS = 512, NUM_WARPS = NUM_THREADS / 32;
constexpr int TILE_ROWS = 32 / LANES_PER_ROW;
static_assert(32 % LANES_PER_ROW == 0, "a row must not span warps");
static_assert(BLOCK_N == LANES_PER_ROW * VECTOR_SIZE, "the lanes of a row must cover the block's channels");
static_assert(C_OUT % VECTOR_SIZE == 0, "a row must consist of complete vectors");

constexpr int TAPS_PER_LANE = NUM_TAPS > 2 * LANES_PER_ROW ? 4 : NUM_TAPS > LANES_PER_ROW ? 2 : 1;
constexpr int TAPS_PER_CHUNK = LANES_PER_ROW * TAPS_PER_LANE;
constexpr int PAIRS_PER_BATCH = 4;
constexpr int LIST_CAPACITY =
    ceil_div(NUM_TAPS > TAPS_PER_CHUNK ? 2 * TAPS_PER_CHUNK : TAPS_PER_CHUNK, PAIRS_PER_BATCH) * PAIRS_PER_BATCH;
constexpr int QUEUE_CAPACITY = TAPS_PER_CHUNK > 32 ? 2 * TAPS_PER_CHUNK : 64;

// NOTE: one vector of padding after each tap's weights reduces bank conflicts when they are transposed.
constexpr int WEIGHT_PITCH = LANES_PER_ROW + (LANES_PER_ROW > 1);
static_assert(SHARED_BYTES == NUM_TAPS * WEIGHT_PITCH * sizeof(StorageVector), "the host must allocate all weights");

// Queues the active taps of a warp's tile in a circular buffer in shared memory. Each lane holds one mask word.
struct ActiveTapQueue {
    u32 first_slot, first_word = 0;
    u32 lane_mask;      // Mask word `first_word + lane`.
    u32 pending_lanes;  // The lanes whose word is nonzero and not yet queued.
    u32 head = 0, tail = 0;

    DEVICE static u32 load_mask(const NeighborTable& table, u32 first_slot, u32 first_word = 0) {
        const u32 word_index = first_word + get_lane_index();
        u32 mask = 0;
        #pragma unroll
        for (u32 i = 0; i < TILE_ROWS; i += 16) {
            if (first_slot + i < table.row_count && word_index < MASK_WORDS) {
                mask |= __ldg(table.tap_masks + u64((first_slot + i) / 16) * MASK_WORDS + word_index);
            }
        }
        return mask;
    }

    // `first_mask` is the result of `load_mask`, which the caller prefetches.
    DEVICE ActiveTapQueue(u32 first_slot, u32 first_mask) : first_slot(first_slot) { set_mask(first_mask); }

    DEVICE void set_mask(u32 mask) {
        lane_mask = mask;
        pending_lanes = __ballot_sync(FULL_WARP_MASK, mask);
    }

    DEVICE bool has_pending_words() const { return pending_lanes || MASK_WORDS > 32 && first_word + 32 < MASK_WORDS; }

    // Appends taps to `buffer` until it holds TAPS_PER_CHUNK of them or none remains.
    DEVICE void refill(const NeighborTable& table, u16* buffer) {
        __syncwarp();
        while (tail < head + TAPS_PER_CHUNK && has_pending_words()) {
            // Load the next 32 mask words.
            if (MASK_WORDS > 32 && !pending_lanes) {
                set_mask(load_mask(table, first_slot, first_word += 32));
                continue;
            }

            // Expand one word, one bit per lane. The tap is clamped because masks are not trusted.
            const u32 source_lane = MASK_WORDS > 1 ? __ffs(pending_lanes) - 1 : 0;
            const u32 mask = __shfl_sync(FULL_WARP_MASK, lane_mask, source_lane);
            const u32 tap = 32 * (first_word + source_lane) + get_lane_index();
            const u32 index = tail + __popc(mask & make_low_mask(get_lane_index()));
            if (mask >> get_lane_index() & 1) buffer[index % QUEUE_CAPACITY] = min(tap, NUM_TAPS - 1);
            tail += __popc(mask);
            pending_lanes = MASK_WORDS > 1 ? pending_lanes & pending_lanes - 1 : 0;
        }
        __syncwarp();
    }
};

KERNEL(NUM_THREADS, 2)
sparsevox_conv_depthwise_forward(FORWARD_PARAMETERS) {
    extern __shared__ uint4 shared_weights[];
    __shared__ uint2 pair_lists[NUM_THREADS / LANES_PER_ROW][LIST_CAPACITY + 1];  // (input row, tap)
    __shared__ u16 queue_buffers[NUM_WARPS][QUEUE_CAPACITY];
    __shared__ ChannelAffine affine;
    __shared__ u32 tile_counter;

    const NeighborTable table = {entries, row_permutation, tap_masks, u32(row_count)};
    const u32 lane_in_row = threadIdx.x % LANES_PER_ROW, slot_in_tile = get_lane_index() / LANES_PER_ROW;
    const u32 input_row_count = feature_row_count;
    const int n_offset = blockIdx.y * BLOCK_N;

    // Each warp's first two tiles are assigned statically.
    const DynamicTileScheduler<TILE_ROWS> scheduler = {&tile_counter, table.row_count};
    if (threadIdx.x == 0) tile_counter = 2 * NUM_WARPS;

    // Masks are loaded one tile ahead, and table entries one chunk ahead, also across tiles.
    const u32 warp = make_warp_uniform(threadIdx.x / 32), first_slot = scheduler.get_first_slot(warp);
    ActiveTapQueue queue(first_slot, ActiveTapQueue::load_mask(table, first_slot));
    u32 next_first_slot = scheduler.get_first_slot(NUM_WARPS + warp);
    u32 next_mask = ActiveTapQueue::load_mask(table, next_first_slot);
    u32 next_input_rows[TAPS_PER_LANE];
    u16* const queue_buffer = make_uniform_shared_pointer(queue_buffers[warp]);
    auto has_tap = [&](int i) { return queue.head + i * LANES_PER_ROW + lane_in_row < queue.tail; };
    auto get_tap = [&](int i) -> u32 {
        return (queue_buffer + queue.head % QUEUE_CAPACITY + lane_in_row)[i * LANES_PER_ROW];
    };
    auto prefetch_next_chunk = [&] {
        queue.refill(table, queue_buffer);
        const u32* slot_entries = table.get_slot_entries(queue.first_slot + slot_in_tile);

        // NOTE: a lane without a tap loads the center tap's entry, because a select on the loaded value would stall.
        #pragma unroll
        for (int i = 0; i < TAPS_PER_LANE; i++) {
            next_input_rows[i] = table.load_entry(slot_entries, has_tap(i) ? get_tap(i) : NUM_TAPS / 2);
        }
    };
    prefetch_next_chunk();

    // Load the block's weights, transposed to [tap][channel].
    const int weight_count = constexpr_min(BLOCK_N, C_OUT - n_offset) * NUM_TAPS;
    #pragma unroll 16
    for (int i = threadIdx.x; i < weight_count; i += NUM_THREADS) {
        reinterpret_cast<Element*>(shared_weights)[i % NUM_TAPS * WEIGHT_PITCH * VECTOR_SIZE + i / NUM_TAPS] =
            reinterpret_cast<const Element*>(weight)[u64(n_offset) * NUM_TAPS + i];
    }
    affine.load(n_offset, epilogue, bias, mean, variance, scale, shift);
    __syncthreads();

    const bool has_channels = C_OUT % BLOCK_N == 0 || n_offset + lane_in_row * VECTOR_SIZE < C_OUT;
    const RawVector* const lane_features =
        keep_in_register(reinterpret_cast<const RawVector*>(features) + n_offset / VECTOR_SIZE + lane_in_row);
    const RawVector* const lane_weights =
        reinterpret_cast<const RawVector*>(make_uniform_shared_pointer(shared_weights)) + lane_in_row;
    const u32 row_lane_mask = FULL_WARP_MASK >> (32 - LANES_PER_ROW) << slot_in_tile * LANES_PER_ROW;
    uint2* const pair_list = pair_lists[threadIdx.x / LANES_PER_ROW];

    // Main loop over chunks of taps.
    AccumulatorVector accum = {};
    for (u32 list_size = 0; queue.first_slot < table.row_count;) {
        // Append the chunk's existing neighbors to the row's list.
        #pragma unroll
        for (int i = 0; i < TAPS_PER_LANE; i++) {
            const bool is_valid = has_tap(i) && next_input_rows[i] < input_row_count;
            const u32 valid_lanes = __ballot_sync(FULL_WARP_MASK, is_valid) & row_lane_mask;
            if (is_valid) {
                pair_list[list_size + __popc(valid_lanes & make_low_mask(get_lane_index()))] = {next_input_rows[i],
                                                                                                get_tap(i)};
            }
            list_size += __popc(valid_lanes);
        }

        // Prefetch the next chunk, from the next tile if this one has no more taps.
        queue.head += TAPS_PER_CHUNK;
        const bool is_last_chunk = NUM_TAPS <= TAPS_PER_CHUNK || queue.head >= queue.tail && !queue.has_pending_words();
        u32 output_row = INVALID_INDEX;
        if (is_last_chunk) {
            output_row = table.load_output_row(queue.first_slot + slot_in_tile);
            queue = ActiveTapQueue(next_first_slot, next_mask);
            next_first_slot = scheduler.fetch_next_tile();
            next_mask = ActiveTapQueue::load_mask(table, next_first_slot);
        }
        prefetch_next_chunk();

        // Keep appending while every list has capacity for another chunk.
        if (!is_last_chunk && __all_sync(FULL_WARP_MASK, list_size + TAPS_PER_CHUNK <= LIST_CAPACITY)) continue;

        // Accumulate the listed pairs, with PAIRS_PER_BATCH loads in flight.
        const uint2* batch = pair_list;
        for (int remaining = has_channels ? list_size : 0; remaining > 0;
             remaining -= PAIRS_PER_BATCH, batch += PAIRS_PER_BATCH) {
            uint2 pairs[PAIRS_PER_BATCH];
            RawVector raw_inputs[PAIRS_PER_BATCH];
            #pragma unroll
            for (int j = 0; j < PAIRS_PER_BATCH; j++) {
                pairs[j] = batch[j];
                raw_inputs[j] =
                    j < remaining ? __ldg(lane_features + u64(pairs[j].x) * (C_OUT / VECTOR_SIZE)) : RawVector{};
            }
            #pragma unroll
            for (int j = 0; j < PAIRS_PER_BATCH; j++) {
                if (j >= remaining) break;
                const RawVector raw_weights = lane_weights[pairs[j].y * WEIGHT_PITCH];
                const auto inputs = to_accumulator(bit_cast<StorageVector>(raw_inputs[j]));
                const auto weights = to_accumulator(bit_cast<StorageVector>(raw_weights));
                #pragma unroll
                for (int i = 0; i < VECTOR_SIZE; i++) accum[i] = fma(inputs[i], weights[i], accum[i]);
            }
        }
        list_size = 0;
        __syncwarp();
        if (!is_last_chunk) continue;

        // Epilogue.
        store_channels({accum}, {output_row}, table.row_count, n_offset, lane_in_row * VECTOR_SIZE, affine, epilogue,
                       residual, output);
        accum = {};
    }
}
