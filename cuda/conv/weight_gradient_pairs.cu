// Partial weight gradients from compact pair lists: for each tap, a split-K GEMM of gradient^T times input.
//
// Block (x, y) computes one tile of BLOCK_M output by BLOCK_N input channels over split y of `PairSplits`.
// For each tap in the split it writes `partials[y + tap]`, an index that no other split uses.
// `conv/split_k_reduce.cu` adds the partials.
//
// Constants: DTYPE, C_IN, C_OUT, BLOCK_M, BLOCK_N; BLOCK_K, the pairs per stage; WARP_M, the output channels per warp
// without `wgmma`; NUM_STAGES, MIN_BLOCKS_PER_SM, USE_WGMMA, SHARED_BYTES.
#include "conv/pair_splits.cuh"
#include "conv/tile_scheduler.cuh"
#include "ptx/cp_async.cuh"
#include "ptx/grid_dependency.cuh"

#if USE_WGMMA
#include "conv/sm90_weight_gradient_mma.cuh"
#else
#include "conv/sm80_weight_gradient_mma.cuh"
#endif

constexpr int NUM_N_TILES = ceil_div(C_IN, BLOCK_N);
constexpr int PREFETCH_DISTANCE = NUM_STAGES - 1 - NUM_PENDING_MMA_GROUPS;
static_assert(PREFETCH_DISTANCE >= 1, "at least one stage must be available for copies");

// Gathers `TileChannels` of the `NumChannels` channels of one operand.
template <int TileChannels, int NumChannels>
struct OperandLoader {
    static constexpr int UNIT_SIZE = 16 / sizeof(Element);
    static constexpr int THREADS_PER_ROW = constexpr_min(TileChannels / UNIT_SIZE, 8);
    static constexpr int ROWS_PER_LOAD = NUM_THREADS / THREADS_PER_ROW;
    static_assert(NumChannels % UNIT_SIZE == 0, "cp.async copies aligned 16-byte units");

    const Element* source;
    u32 source_row_count;
    int channel_offset;
    u32 rows[ceil_div(BLOCK_K, ROWS_PER_LOAD)];

    // Selects the rows of the next `load`. `get_row(k)` returns that of pair k of the K block.
    template <class GetRow>
    DEVICE void select_rows(GetRow get_row) {
        #pragma unroll
        for (int i = 0; i * ROWS_PER_LOAD < BLOCK_K; i++)
            rows[i] = get_row((threadIdx.x / THREADS_PER_ROW + i * ROWS_PER_LOAD) % BLOCK_K);
    }

    DEVICE void load(SharedTile<TileChannels>& tile) const {
        #pragma unroll
        for (int i = 0; i * ROWS_PER_LOAD < BLOCK_K; i++) {
            const int k = threadIdx.x / THREADS_PER_ROW + i * ROWS_PER_LOAD;
            if (BLOCK_K % ROWS_PER_LOAD && k >= BLOCK_K) break;

            const bool is_valid = rows[i] < source_row_count;
            const Element* row = source + u64(rows[i]) * NumChannels + channel_offset;
            #pragma unroll
            for (int start = 0; start < TileChannels; start += THREADS_PER_ROW * UNIT_SIZE) {
                // Channels beyond the last stay uninitialized. They affect only results that are not stored.
                const int channel = start + threadIdx.x % THREADS_PER_ROW * UNIT_SIZE;
                if (NumChannels % TileChannels == 0 || channel_offset + channel < NumChannels) {
                    cp_async_zfill(tile.get_address(k, channel), row + channel, is_valid);
                }
            }
        }
    }
};

union SharedStorage {
    struct {
        SharedTile<BLOCK_M> gradients;
        SharedTile<BLOCK_N> inputs;
    } stages[NUM_STAGES];
    WeightGradientMma::Scratch scratch;
};
static_assert(SHARED_BYTES == sizeof(SharedStorage), "the host must allocate the stages and the scratch");

// `pairs` is [2][pair_capacity]: the input rows, then the output rows. `granularity` must be a multiple of BLOCK_K.
// `partials` is [gridDim.y + tap_count][C_OUT][C_IN].
KERNEL(NUM_THREADS, MIN_BLOCKS_PER_SM)
sparsevox_conv_weight_gradient_pairs(const Element* gradient, u64 gradient_row_count, const Element* features,
                                     u64 feature_row_count, const u32* pairs, u64 pair_capacity, const u32* tap_offsets,
                                     u64 tap_count, u64 granularity, Accum* partials) {
    extern __shared__ SharedStorage shared_memory[];
    SharedStorage& storage = shared_memory[0];

    const int m_offset = blockIdx.x / NUM_N_TILES * BLOCK_M, n_offset = blockIdx.x % NUM_N_TILES * BLOCK_N;
    OperandLoader<BLOCK_M, C_OUT> gradient_loader = {gradient, u32(gradient_row_count), m_offset};
    OperandLoader<BLOCK_N, C_IN> input_loader = {features, u32(feature_row_count), n_offset};

    const PairSplits splits(tap_offsets, tap_count, pair_capacity, gridDim.y, granularity);
    wait_for_preceding_grid();
    splits.for_each_tap(blockIdx.y, [&](u32 tap, PositionRange range) {
        // Select this split's K blocks of the tap.
        const InterleavedSplitKScheduler scheduler(range.begin / BLOCK_K, (range.end + BLOCK_K - 1) / BLOCK_K,
                                                   splits.split_size / BLOCK_K);
        const u32 step_count = scheduler.step_count;

        // Returns the index in each list of pair `k` of a step, or INVALID_INDEX if it belongs to another tap.
        auto get_pair = [&](u32 step, u32 k) {
            const u32 position = scheduler.get_k_block(step) * BLOCK_K + k;
            return range.contains(position) ? position - tap * splits.gap : INVALID_INDEX;
        };

#if USE_WGMMA
        // A step is shorter than the latency of a load, so row indices are copied to a queue in shared memory,
        // PREFETCH_DISTANCE steps before their rows.
        constexpr u32 QUEUE_LENGTH = 2 * PREFETCH_DISTANCE;
        static_assert(2 * BLOCK_K <= NUM_THREADS, "a thread copies one index");
        __shared__ u32 queue[QUEUE_LENGTH][2][BLOCK_K];
        auto enqueue_rows = [&](u32 step) {
            const u32 list = threadIdx.x / BLOCK_K, k = threadIdx.x % BLOCK_K, pair = get_pair(step, k);
            if (step >= step_count || list >= 2) return;
            if (pair == INVALID_INDEX) {
                queue[step % QUEUE_LENGTH][list][k] = INVALID_INDEX;
            } else {
                cp_async_word(&queue[step % QUEUE_LENGTH][list][k], pairs + list * pair_capacity + pair);
            }
        };
        auto get_row = [&](u32 list, u32 step, u32 k) { return queue[step % QUEUE_LENGTH][list][k]; };

        #pragma unroll
        for (int step = 0; step < PREFETCH_DISTANCE; step++) enqueue_rows(step);
        cp_async_commit_group();
        cp_async_wait_group<0>();
        __syncthreads();
#else
        // Row indices are loaded one step ahead.
        auto enqueue_rows = [](u32) {};
        auto get_row = [&](u32 list, u32 step, u32 k) {
            const u32 pair = get_pair(step, k);
            return pair == INVALID_INDEX ? INVALID_INDEX : __ldg(pairs + list * pair_capacity + pair);
        };
#endif

        auto select_rows = [&](u32 step) {
            gradient_loader.select_rows([&](u32 k) { return get_row(1, step, k); });
            input_loader.select_rows([&](u32 k) { return get_row(0, step, k); });
        };
        auto load_stage = [&](u32 step) {
            if (step < step_count) {
                enqueue_rows(step + PREFETCH_DISTANCE);
                if (USE_WGMMA) select_rows(step);
                gradient_loader.load(storage.stages[step % NUM_STAGES].gradients);
                input_loader.load(storage.stages[step % NUM_STAGES].inputs);
                if (!USE_WGMMA) select_rows(step + 1);
            }

            // NOTE: `cp.async.wait_group` counts groups, so an empty group is committed after the last step.
            cp_async_commit_group();
        };

        // Prologue.
        if (!USE_WGMMA) select_rows(0);
        #pragma unroll
        for (int step = 0; step < PREFETCH_DISTANCE; step++) load_stage(step);

        // Main loop.
        WeightGradientMma mma;
        for (u32 step = 0; step < step_count; step++) {
            cp_async_wait_group<PREFETCH_DISTANCE - 1>();
            WeightGradientMma::fence_copies();
            __syncthreads();

            const auto& stage = storage.stages[step % NUM_STAGES];
            mma.accumulate(stage.gradients, stage.inputs, [&] { load_stage(step + PREFETCH_DISTANCE); });
        }

        // Store the partial. The barrier frees shared memory for the next tap.
        Accum* partial = partials + (u64(blockIdx.y + tap) * C_OUT + m_offset) * C_IN + n_offset;
        mma.store_results(storage.scratch, [&](int m, int n, const Vector<Accum, 2>& values) {
            if (m_offset + m < C_OUT && n_offset + n < C_IN) store_vector(partial + m * C_IN + n, values);
        });
        __syncthreads();
    });
}
