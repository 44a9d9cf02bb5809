// The MMA main loop of `conv/weight_gradient_pairs.cu` with `wgmma`, for two warpgroups of 64 output channels each.
// It has the interface of `conv/sm80_weight_gradient_mma.cuh`.
#pragma once
#include "ptx/address.cuh"
#include "ptx/wgmma.cuh"

// One `wgmma` group still reads its stage when the next step begins.
constexpr int NUM_PENDING_MMA_GROUPS = 1;

constexpr int NUM_THREADS = 256;
constexpr int SUBTILE_BYTES = BLOCK_K * 128;
static_assert(BLOCK_M == NUM_THREADS / 128 * 64, "wgmma computes 64 rows per warpgroup");
static_assert(BLOCK_N % 64 == 0, "a swizzled row holds 64 channels");
static_assert(BLOCK_K % 16 == 0, "wgmma consumes 16 values along K");

// One swizzled subtile of BLOCK_K rows for every 64 channels. NOTE: the 128-byte swizzle requires 1024-byte alignment.
template <int NumChannels>
struct alignas(1024) SharedTile {
    u8 subtiles[NumChannels / 64][SUBTILE_BYTES];

    DEVICE void* get_address(int k, int channel) {
        return subtiles[channel / 64] + get_swizzled_offset(k, channel % 64 / 8);
    }
};

struct WeightGradientMma {
    // Unused, because the warps do not split K.
    using Scratch = u8;

    float accum[1][BLOCK_N / 8][4] = {};

    DEVICE WeightGradientMma() { warpgroup_fence_operand(accum); }

    // NOTE: `cp.async` writes through the generic proxy, and `wgmma` reads through the async proxy.
    DEVICE static void fence_copies() { fence_proxy_async(); }

    template <class Load>
    DEVICE void accumulate(const SharedTile<BLOCK_M>& gradients, const SharedTile<BLOCK_N>& inputs,
                           Load load_next_stage) {
        const u32 a_desc = make_smem_desc(to_shared_address(gradients.subtiles[threadIdx.x / 128]), SUBTILE_BYTES);
        const u32 b_desc = make_smem_desc(to_shared_address(inputs.subtiles), SUBTILE_BYTES);

        // Issue the MMAs. Each one advances by 16 rows of 128 bytes, which is 128 in descriptor units.
        warpgroup_arrive();
        #pragma unroll
        for (int k = 0; k < BLOCK_K / 16; k++) wgmma_async<true>(accum[0], a_desc + 128 * k, b_desc + 128 * k);
        warpgroup_commit_batch();

        // Issue the next copies while they run.
        load_next_stage();
        warpgroup_wait<NUM_PENDING_MMA_GROUPS>();
    }

    template <class Store>
    DEVICE void store_results(Scratch&, Store store) {
        warpgroup_wait<0>();
        warpgroup_fence_operand(accum);

        #pragma unroll
        for (int i = 0; i < BLOCK_N / 4; i++) {
            const int m = threadIdx.x / 32 * 16 + i % 2 * 8 + get_lane_index() / 4;
            store(m, i / 2 * 8 + get_lane_index() % 4 * 2,
                  Vector<Accum, 2>{{accum[0][i / 2][i % 2 * 2], accum[0][i / 2][i % 2 * 2 + 1]}});
        }
    }
};
