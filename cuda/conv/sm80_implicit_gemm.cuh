// A multistage implicit GEMM with `mma.sync`, for any channel count on every architecture.
//
// A block computes BLOCK_M rows by BLOCK_N channels. One stage holds STAGE_ROW_BYTES along K of one tap. All threads
// gather with `cp.async`, which writes zeros for absent neighbors. With a single stage, registers hold the next one
// instead, which also overlaps loads with products on a GPU without `cp.async`.
//
// Constants: those of `conv/forward_parameters.cuh`; WARP_M and WARP_N, the tile of one warp; STAGE_ROW_BYTES,
// NUM_STAGES, MIN_BLOCKS_PER_SM and SHARED_BYTES; SKIPS_ROW_GROUPS, whether warps skip 16 rows that lack a tap.
#pragma once
#include "conv/forward_parameters.cuh"
#include "mma/accumulator.cuh"
#include "mma/sm80_shared_tile.cuh"
#include "ptx/cp_async.cuh"

constexpr int BLOCK_M = CONV_TILE_ROWS;
constexpr int WARPS_M = BLOCK_M / WARP_M;
constexpr int NUM_THREADS = 32 * WARPS_M * (BLOCK_N / WARP_N);
constexpr int MMA_TILES_M = WARP_M / 16, MMA_TILES_N = WARP_N / 8;
constexpr int K_BLOCKS_PER_TAP = ceil_div(ROW_BYTES, STAGE_ROW_BYTES);
static_assert(ROW_BYTES % 16 == 0, "cp.async copies aligned 16-byte units");
static_assert(WARP_N % 32 == 0, "the epilogue stores groups of 32 channels");

// Each thread copies one 16-byte unit of a row.
constexpr int UNITS_PER_ROW = STAGE_ROW_BYTES / 16, ROWS_PER_LOAD = NUM_THREADS / UNITS_PER_ROW;
constexpr int INPUT_LOADS = BLOCK_M / ROWS_PER_LOAD, WEIGHT_LOADS = BLOCK_N / ROWS_PER_LOAD;
constexpr int NUM_LOADS = INPUT_LOADS + WEIGHT_LOADS;
static_assert(BLOCK_M % ROWS_PER_LOAD == 0 && BLOCK_N % ROWS_PER_LOAD == 0, "loads must cover both tiles exactly");
static_assert(ROWS_PER_LOAD % 16 == 0 && !(ROWS_PER_LOAD & ROWS_PER_LOAD - 1),
              "a thread's rows must differ in high bits");

struct alignas(128) Stage {
    SharedTile<BLOCK_M, UNITS_PER_ROW> inputs;
    SharedTile<BLOCK_N, UNITS_PER_ROW> weights;
};
static_assert(SHARED_BYTES == NUM_STAGES * sizeof(Stage), "the host must allocate all stages");

// One warp's accumulators for 16 rows.
using AccumulatorRow = MmaAccumulator<Element>[MMA_TILES_N];

// The tap of a stage, and the input row that each of this thread's loads reads.
struct Tap {
    int index;       // -1 from the last tap on.
    u32 group_mask;  // One bit for every 16 rows, which is clear if none of them has a neighbor.
    u32 input_rows[INPUT_LOADS];
};

// The `group_mask` of each step that is in flight, in one register.
struct GroupMaskQueue {
    static_assert(BLOCK_M <= 8 * 16 && NUM_STAGES <= 4, "each mask must have a byte");

    u32 bytes = 0;

    DEVICE void push(u32 mask) { bytes = bytes << 8 | mask; }

    // Returns the mask that was pushed `age` pushes before the last.
    DEVICE u32 get(int age) const { return SKIPS_ROW_GROUPS ? bytes >> 8 * age : ~0u; }
};

// Returns the row of the tile that this thread's load `i` copies.
DEVICE int get_load_row(int i) { return int(threadIdx.x / UNITS_PER_ROW) + i * ROWS_PER_LOAD; }

DEVICE u32 get_next_stage_offset(u32 offset) {
    return NUM_STAGES == 1 || offset == SHARED_BYTES - sizeof(Stage) ? 0 : offset + sizeof(Stage);
}

// Loads the fragments of a warp's rows of one operand.
template <bool IsOperandA>
struct FragmentLoader {
    u32 address;

    template <int NumRows>
    DEVICE FragmentLoader(SharedTile<NumRows, UNITS_PER_ROW>& first_stage_tile, int first_row)
        : address(keep_in_register(
              to_shared_address(first_stage_tile.template get_fragment_address<IsOperandA>(first_row, 0)))) {}

    // Loads bytes [32 * k, 32 * k + 32) of the warp's 16 rows from `16 * tile`.
    DEVICE Vector<Fragment, 2> load(u32 stage_offset, int tile, int k) const {
        return SharedTile<16, UNITS_PER_ROW>::load_fragments<IsOperandA>(
            from_shared_address<void>((address + stage_offset ^ 32 * k) + tile * 16 * STAGE_ROW_BYTES));
    }
};

// Adds the product of a stage's first `unit_count` units along K to a warp's accumulators, by FMA. The stage has its
// own partial sums, which limits the rounding error of a long sum.
DEVICE void multiply_by_fma(Stage& stage, int unit_count, int warp_m_offset, int warp_n_offset, AccumulatorRow* accum) {
    using Unit = Vector<float, 4>;
    const int first_row = warp_m_offset + get_lane_index() / 4, first_column = warp_n_offset + get_lane_index() % 4 * 2;

    float sums[2 * MMA_TILES_M][2 * MMA_TILES_N] = {};
    #pragma unroll 1
    for (int unit = 0; unit < unit_count; unit++) {
        Unit a[2 * MMA_TILES_M];
        #pragma unroll
        for (int m = 0; m < 2 * MMA_TILES_M; m++) a[m] = bit_cast<Unit>(stage.inputs.get_unit(first_row + 8 * m, unit));

        #pragma unroll
        for (int n = 0; n < 2 * MMA_TILES_N; n++) {
            const Unit b = bit_cast<Unit>(stage.weights.get_unit(first_column + n / 2 * 8 + n % 2, unit));
            #pragma unroll
            for (int i = 0; i < 8 * MMA_TILES_M; i++) sums[i / 4][n] += a[i / 4][i % 4] * b[i % 4];
        }
    }

    #pragma unroll
    for (int m = 0; m < 2 * MMA_TILES_M; m++) {
        #pragma unroll
        for (int n = 0; n < 2 * MMA_TILES_N; n++) accum[m / 2][n / 2].add(m % 2 * 2 + n % 2, sums[m][n]);
    }
}

// The MMA steps along K that one branch skips. NOTE: with a single step, a branch has too few products to hide it.
constexpr int K_BATCH_SIZE = SKIPS_ROW_GROUPS && sizeof(Element) == 2 ? 2 : 1;

// Adds the product of a stage's first `unit_count` units along K to a warp's accumulators, 32 bytes at a time. It skips
// the tiles of 16 rows whose bit in `tile_mask` is clear.
DEVICE void multiply_by_mma(FragmentLoader<true> inputs, FragmentLoader<false> weights, u32 stage_offset,
                            int unit_count, u32 tile_mask, AccumulatorRow* accum) {
    #pragma unroll MMA_UNROLL_FACTOR
    for (int first_k = 0; first_k < UNITS_PER_ROW / 2; first_k += K_BATCH_SIZE) {
        if (first_k > 0 && 2 * first_k >= unit_count) break;

        Vector<Fragment, 2> a[K_BATCH_SIZE][MMA_TILES_M], b[K_BATCH_SIZE][MMA_TILES_N / 2];
        #pragma unroll
        for (int m = 0; m < MMA_TILES_M; m++) a[0][m] = inputs.load(stage_offset, m, first_k);
        #pragma unroll
        for (int k = 0; k < K_BATCH_SIZE; k++) {
            #pragma unroll
            for (int n = 0; n < MMA_TILES_N / 2; n++) b[k][n] = weights.load(stage_offset, n, first_k + k);
        }

        #pragma unroll
        for (int m = 0; m < MMA_TILES_M; m++) {
            if (tile_mask >> m & 1) {
                #pragma unroll
                for (int k = 1; k < K_BATCH_SIZE; k++) a[k][m] = inputs.load(stage_offset, m, first_k + k);
                #pragma unroll
                for (int k = 0; k < K_BATCH_SIZE; k++) {
                    #pragma unroll
                    for (int n = 0; n < MMA_TILES_N; n++) accum[m][n].mma(a[k][m][0], a[k][m][1], b[k][n / 2][n % 2]);
                }
            }
        }
    }
}

// Computes the block's tile. `feature_pitch` is in bytes, and `weight` is [channels][NUM_TAPS][C_IN].
//
// - `get_next_tap()` returns the next `Tap`. It is called one step ahead of the tap's copies.
// - `load_affine()` loads the block's `ChannelAffine`, which is published before the first call of `store_rows`.
// - `store_rows(tiles, row, warp_n_offset)` stores a warp's accumulators, of which this lane has `row` and `row + 8`.
template <class Layout, class GetNextTap, class LoadAffine, class StoreRows>
DEVICE void run_implicit_gemm(const u8* __restrict__ features, u64 feature_pitch, u32 feature_row_count,
                              const u8* __restrict__ weight, int n_offset, const Layout& layout,
                              GetNextTap get_next_tap, LoadAffine load_affine, StoreRows store_rows) {
    extern __shared__ Stage stages[];

    // The addresses of this thread's first copies. The others are at constant offsets, because the swizzle repeats
    // every 8 rows and `get_permuted_channel`, which gives the channel order of the epilogue, only permutes bits.
    const int load_byte_offset = threadIdx.x % UNITS_PER_ROW * 16;
    const int first_channel = n_offset + get_permuted_channel<4>(get_load_row(0));
    const u32 first_destination =
        keep_in_register(to_shared_address(&stages[0].inputs.get_unit(get_load_row(0), threadIdx.x % UNITS_PER_ROW)));
    features = keep_in_register(features + load_byte_offset);
    weight = keep_in_register(weight + u64(first_channel) * NUM_TAPS * ROW_BYTES + load_byte_offset);

    Tap tap = get_next_tap();
    GroupMaskQueue group_masks;
    u32 load_k_block = 0, load_stage_offset = 0, loaded_step_count = 0;
    uint4 prefetched_units[NUM_LOADS];
    auto get_destination = [&](int load) {
        return from_shared_address<uint4>(first_destination + load_stage_offset +
                                          load * ROWS_PER_LOAD * STAGE_ROW_BYTES);
    };
    auto copy_unit = [&](int load, const u8* source, bool is_valid) {
        if constexpr (NUM_STAGES == 1) {
            prefetched_units[load] = load_or_zero(source, is_valid);
        } else {
            cp_async_zfill(get_destination(load), source, is_valid);
        }
    };
    auto load_next_stage = [&] {
        if (tap.index >= 0) {
            const u32 byte_offset = load_k_block * STAGE_ROW_BYTES;
            const bool is_within_row = ROW_BYTES % STAGE_ROW_BYTES == 0 || byte_offset + load_byte_offset < ROW_BYTES;

            // Gather the inputs.
            const u8* const stage_features = keep_in_register(features + byte_offset);
            #pragma unroll
            for (int i = 0; i < INPUT_LOADS; i++) {
                copy_unit(i, stage_features + tap.input_rows[i] * feature_pitch,
                          is_within_row && tap.input_rows[i] < feature_row_count);
            }

            // Load the weights.
            const u8* const stage_weight = weight + byte_offset + u64(u32(tap.index)) * ROW_BYTES;
            #pragma unroll
            for (int i = INPUT_LOADS; i < NUM_LOADS; i++) {
                const int channel_offset = get_permuted_channel<4>((i - INPUT_LOADS) * ROWS_PER_LOAD);
                copy_unit(i, stage_weight + u64(channel_offset) * NUM_TAPS * ROW_BYTES,
                          is_within_row && layout.has_channel(first_channel + channel_offset));
            }

            loaded_step_count++;
            load_stage_offset = get_next_stage_offset(load_stage_offset);

            // NOTE: the products of a step hide the loads of the next tap. A copy of their results would wait for them.
            if (K_BLOCKS_PER_TAP == 1 || ++load_k_block == K_BLOCKS_PER_TAP) {
                load_k_block = 0;
                tap = get_next_tap();
            }
        }

        // NOTE: `cp.async.wait_group` counts groups, so an empty group is committed after the last tap.
        cp_async_commit_group();
    };

    // Prologue: fill all stages but one, or the registers.
    constexpr int PREFETCH_DISTANCE = NUM_STAGES == 1 ? 1 : NUM_STAGES - 1;
    load_affine();
    #pragma unroll
    for (int i = 0; i < PREFETCH_DISTANCE; i++) {
        group_masks.push(tap.group_mask);
        load_next_stage();
    }

    // Main loop.
    const int warp = make_warp_uniform(threadIdx.x / 32);
    const int warp_m_offset = warp % WARPS_M * WARP_M, warp_n_offset = warp / WARPS_M * WARP_N;
    const FragmentLoader<true> inputs(stages[0].inputs, warp_m_offset);
    const FragmentLoader<false> weights(stages[0].weights, warp_n_offset);
    // NOTE: in an array of `AccumulatorRow`, NVRTC 13.0 would initialize only the first row.
    MmaAccumulator<Element> accum[MMA_TILES_M][MMA_TILES_N];
    for (u32 step = 0, stage_offset = 0; step < loaded_step_count;
         step++, stage_offset = get_next_stage_offset(stage_offset)) {
        // Wait for this step's stage. The barrier also frees the previous step's stage for the next load.
        if constexpr (NUM_STAGES == 1) {
            __syncthreads();
            #pragma unroll
            for (int i = 0; i < NUM_LOADS; i++) *get_destination(i) = prefetched_units[i];
        } else {
            cp_async_wait_group<NUM_STAGES - 2>();
        }
        __syncthreads();

        group_masks.push(tap.group_mask);
        const u32 tile_mask = group_masks.get(PREFETCH_DISTANCE) >> warp_m_offset / 16 & make_low_mask(MMA_TILES_M);
        load_next_stage();
        if (!tile_mask) continue;

        const int remaining_unit_count = ROW_BYTES / 16 - step % K_BLOCKS_PER_TAP * UNITS_PER_ROW;
        const int unit_count = ROW_BYTES % STAGE_ROW_BYTES ? min(UNITS_PER_ROW, remaining_unit_count) : UNITS_PER_ROW;
        if constexpr (USE_FMA) {
            multiply_by_fma(stages[stage_offset / sizeof(Stage)], unit_count, warp_m_offset, warp_n_offset, accum);
        } else {
            multiply_by_mma(inputs, weights, stage_offset, unit_count, tile_mask, accum);
        }
    }

    // Epilogue. The barrier publishes the `ChannelAffine` if the tile has no tap.
    __syncthreads();
    #pragma unroll
    for (int m = 0; m < MMA_TILES_M; m++)
        store_rows(accum[m], warp_m_offset + 16 * m + get_lane_index() / 4, warp_n_offset);
}
