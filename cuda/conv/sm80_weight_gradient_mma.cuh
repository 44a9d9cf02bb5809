// The MMA main loop of `conv/weight_gradient_pairs.cu` with `mma.sync`. The 8 warps split M and N first, and then K.
#pragma once
#include "common/math.cuh"
#include "mma/accumulator.cuh"

// `mma.sync` is synchronous, so no stage is still being read when the next step begins.
constexpr int NUM_PENDING_MMA_GROUPS = 0;

constexpr int NUM_THREADS = 256;
constexpr int MMA_K = 32 / sizeof(Element);
constexpr int WARP_N = constexpr_min(BLOCK_N, 32);
constexpr int WARPS_M = BLOCK_M / WARP_M, WARPS_N = BLOCK_N / WARP_N, WARPS_K = NUM_THREADS / 32 / (WARPS_M * WARPS_N);
static_assert(BLOCK_K % (WARPS_K * MMA_K) == 0, "warps must divide K evenly");

// `NumChannels` channels of BLOCK_K gathered rows. NOTE: the row padding avoids bank conflicts in column reads.
template <int NumChannels>
struct SharedTile {
    alignas(16) Element rows[BLOCK_K][NumChannels + (sizeof(Element) == 2 ? 16 : 32) / sizeof(Element)];

    DEVICE void* get_address(int k, int channel) { return &rows[k][channel]; }

    // Loads the transposed fragments of 16 channels from `channel` and MMA_K rows from `k`.
    template <bool IsOperandA>
    DEVICE Vector<Fragment, 2> load_fragments(int k, int channel) const {
        const int lane = get_lane_index();
        if constexpr (sizeof(Element) == 2) {
            return ldmatrix_fragments<IsOperandA, true>(
                get_ldmatrix_row<IsOperandA>([&](int channel_half, int k_half, int matrix_row) {
                    return &rows[k + 8 * k_half + matrix_row][channel + 8 * channel_half];
                }));
        } else {
            // NOTE: `ldmatrix` can transpose only 16-bit values.
            constexpr int FRAGMENT_SIZE = 8 / sizeof(Element);
            Vector<Element, 2 * FRAGMENT_SIZE> values;
            #pragma unroll
            for (int i = 0; i < 2 * FRAGMENT_SIZE; i++) {
                values[i] = rows[k + lane % 4 + i % FRAGMENT_SIZE * 4][channel + lane / 4 + i / FRAGMENT_SIZE * 8];
            }
            return bit_cast<Vector<Fragment, 2>>(values);
        }
    }
};

struct WeightGradientMma {
    using Scratch = Accum[WARPS_K][WARPS_K > 1 ? BLOCK_M : 1][BLOCK_N];

    const int warp = threadIdx.x / 32, warp_k = warp / (WARPS_M * WARPS_N);
    const int m_offset = warp % WARPS_M * WARP_M, n_offset = warp / WARPS_M % WARPS_N * WARP_N;
    MmaAccumulator<Element> accum[WARP_M / 16][WARP_N / 8];

    // `ldmatrix` reads through the generic proxy, so completed copies need no fence.
    DEVICE static void fence_copies() {}

    // These return the row of this lane's accumulators `m`, and the first column of its accumulator pairs `n`. With FMA
    // a lane has consecutive channels, which it loads as vectors.
    DEVICE int get_row(int m) const {
        return USE_FMA ? m_offset + get_lane_index() / 4 * (WARP_M / 8) + m : m_offset + 8 * m + get_lane_index() / 4;
    }

    DEVICE int get_column(int n) const {
        return USE_FMA ? n_offset + get_lane_index() % 4 * (WARP_N / 4) + 2 * n
                       : n_offset + 8 * n + get_lane_index() % 4 * 2;
    }

    // Each stage has its own partial sums, which limits the rounding error of a long sum.
    DEVICE void multiply_by_fma(const SharedTile<BLOCK_M>& gradients, const SharedTile<BLOCK_N>& inputs) {
        constexpr int LANE_M = WARP_M / 8, LANE_N = WARP_N / 4;
        float sums[LANE_M][LANE_N] = {};
        #pragma unroll 4
        for (int i = 0; i < BLOCK_K / WARPS_K; i++) {
            const int k = i * WARPS_K + warp_k;
            const auto a = reinterpret_cast<const Vector<float, LANE_M>&>(gradients.rows[k][get_row(0)]);
            const auto b = reinterpret_cast<const Vector<float, LANE_N>&>(inputs.rows[k][get_column(0)]);
            #pragma unroll
            for (int j = 0; j < LANE_M * LANE_N; j++) sums[j / LANE_N][j % LANE_N] += a[j / LANE_N] * b[j % LANE_N];
        }

        #pragma unroll
        for (int m = 0; m < LANE_M; m++) {
            #pragma unroll
            for (int n = 0; n < LANE_N; n++) accum[m / 2][n / 2].add(m % 2 * 2 + n % 2, sums[m][n]);
        }
    }

    // Accumulates one stage, and calls `load_next_stage` so that its copies overlap the MMAs.
    template <class Load>
    DEVICE void accumulate(const SharedTile<BLOCK_M>& gradients, const SharedTile<BLOCK_N>& inputs,
                           Load load_next_stage) {
        load_next_stage();
        if constexpr (USE_FMA) return multiply_by_fma(gradients, inputs);

        #pragma unroll MMA_UNROLL_FACTOR
        for (int k_offset = 0; k_offset < BLOCK_K; k_offset += WARPS_K * MMA_K) {
            const int k = k_offset + warp_k * MMA_K;
            Vector<Fragment, 2> b[WARP_N / 16];
            #pragma unroll
            for (int n = 0; n < WARP_N / 16; n++) b[n] = inputs.load_fragments<false>(k, n_offset + 16 * n);

            #pragma unroll
            for (int m = 0; m < WARP_M / 16; m++) {
                Vector<Fragment, 2> a = gradients.load_fragments<true>(k, m_offset + 16 * m);
                #pragma unroll
                for (int n = 0; n < WARP_N / 8; n++) accum[m][n].mma(a[0], a[1], b[n / 2][n % 2]);
            }
        }
    }

    // Calls `store(m, n, values)` for every two adjacent results of the block's tile.
    template <class Store>
    DEVICE void store_results(Scratch& scratch, Store store) {
        auto get_scratch = [&](int k, int m, int n) { return reinterpret_cast<Vector<Accum, 2>*>(&scratch[k][m][n]); };

        // If the warps do not split K, their accumulators are the results.
        if constexpr (WARPS_K == 1) {
            #pragma unroll
            for (int m = 0; m < WARP_M / 8; m++) {
                #pragma unroll
                for (int n = 0; n < WARP_N / 8; n++)
                    store(get_row(m), get_column(n), {{accum[m / 2][n][m % 2 * 2], accum[m / 2][n][m % 2 * 2 + 1]}});
            }
            return;
        }

        // Write each warp's accumulators. `scratch` aliases the stages, so all warps must have finished reading them.
        __syncthreads();
        #pragma unroll
        for (int m = 0; m < WARP_M / 8; m++) {
            #pragma unroll
            for (int n = 0; n < WARP_N / 8; n++) {
                *get_scratch(warp_k, get_row(m),
                             get_column(n)) = {{accum[m / 2][n][m % 2 * 2], accum[m / 2][n][m % 2 * 2 + 1]}};
            }
        }
        __syncthreads();

        // Reduce over the warps that split K, in a fixed order.
        for (int i = 2 * threadIdx.x; i < BLOCK_M * BLOCK_N; i += 2 * NUM_THREADS) {
            Vector<Accum, 2> total = {};
            #pragma unroll
            for (int k = 0; k < WARPS_K; k++) {
                const Vector<Accum, 2> partial = *get_scratch(k, i / BLOCK_N, i % BLOCK_N);
                total[0] += partial[0];
                total[1] += partial[1];
            }
            store(i / BLOCK_N, i % BLOCK_N, total);
        }
    }
};
