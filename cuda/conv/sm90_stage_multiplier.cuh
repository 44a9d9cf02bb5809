// The products of one pipeline stage of `conv/sm90_forward.cu`: 128 bytes along K of BLOCK_M rows of inputs, followed
// by those of BLOCK_N channels of weights. In 3xTF32 the weights' low parts follow their high parts.
//
// Constants: BLOCK_M, BLOCK_N, USES_TF32.
#pragma once
#include "ptx/convert.cuh"
#include "ptx/mma.cuh"
#include "ptx/wgmma.cuh"

constexpr bool IS_F32 = is_same_v<Element, float>, IS_3XTF32 = IS_F32 && !USES_TF32;

// Accumulates the products of a warpgroup's 64 rows, for 8-bit and 16-bit elements.
template <class T, class Sum, bool IsSplit = IS_3XTF32>
struct StageMultiplier {
    Sum accum[BLOCK_N / 8][4] = {};

    // Adds those of the first `byte_count` bytes. It returns when those of the preceding stage are complete.
    DEVICE void multiply(u32 stage_address, int warpgroup, int byte_count) {
        // NOTE: `cp.async` writes through the generic proxy, and `wgmma` reads through the async proxy.
        const u32 b_desc = make_smem_desc(stage_address + BLOCK_M * 128);
        const u32 a_desc = make_smem_desc(stage_address + warpgroup * 64 * 128);
        fence_proxy_async();
        warpgroup_arrive();
        #pragma unroll
        for (int k = 0; k < 4 && k * 32 < byte_count; k++) wgmma_async<false>(accum, a_desc + 2 * k, b_desc + 2 * k);
        warpgroup_commit_batch();
        warpgroup_wait<1>();
    }

    DEVICE void finish() {}
};

// For f32, whose inputs pass through registers. `multiply` returns when its own products are complete.
template <bool IsSplit>
struct StageMultiplier<float, float, IsSplit> {
    using Tiles = float[BLOCK_N / 8][4];
    using Inputs = Vector<u32, 4>[4];

    Tiles accum = {}, cross_accum = {};

    // Writes `convert` of each of `inputs` to `operands`.
    template <class Convert>
    DEVICE static void convert_inputs(Inputs& operands, const Inputs& inputs, int byte_count, Convert convert) {
        #pragma unroll
        for (int i = 0; i < 16 && i / 4 * 32 < byte_count; i++) {
            operands[i / 4][i % 4] = convert(inputs[i / 4][i % 4]);
            warpgroup_fence_operand(operands[i / 4][i % 4]);
        }
    }

    DEVICE static void issue_products(Tiles& sums, const Inputs& operands, u32 b_desc, int byte_count) {
        #pragma unroll
        for (int k = 0; k < 4 && k * 32 < byte_count; k++)
            wgmma_async_from_registers(sums, operands[k], b_desc + 2 * k);
    }

    DEVICE void multiply(u32 stage_address, int, int byte_count) {
        const u32 b_desc = make_smem_desc(stage_address + BLOCK_M * 128);
        Inputs inputs;
        #pragma unroll
        for (int k = 0; k < 4 && k * 32 < byte_count; k++) {
            const u32 row = threadIdx.x / 32 * 16 + threadIdx.x % 16, unit = 2 * k + get_lane_index() / 16;
            inputs[k] = ldmatrix_x4<false>(from_shared_address<u8>(stage_address + get_swizzled_offset(row, unit)));
        }

        // NOTE: tensor cores truncate the inputs to their high parts.
        if constexpr (IsSplit) {
            Inputs low_parts;
            convert_inputs(low_parts, inputs, byte_count, [](u32 bits) { return get_tf32_low_part(bits); });
            Tiles high_products = {};
            warpgroup_fence_operand(high_products);
            warpgroup_arrive();
            issue_products(high_products, inputs, b_desc, byte_count);
            warpgroup_commit_batch();
            issue_products(cross_accum, low_parts, b_desc, byte_count);
            issue_products(cross_accum, inputs, b_desc + BLOCK_N * 128 / 16, byte_count);
            warpgroup_commit_batch();

            // NOTE: they also truncate when they accumulate, which biases a long sum, so CUDA cores add the large
            // terms.
            warpgroup_wait<1>();
            warpgroup_fence_operand(high_products);
            #pragma unroll
            for (int i = 0; i < BLOCK_N / 2; i++) accum[i / 4][i % 4] += high_products[i / 4][i % 4];
            warpgroup_fence_operand(accum);
        } else {
            convert_inputs(inputs, inputs, byte_count, [](u32 bits) { return round_to_tf32(bits); });
            warpgroup_arrive();
            issue_products(accum, inputs, b_desc, byte_count);
            warpgroup_commit_batch();
        }
        warpgroup_wait<0>();
    }

    // Completes `accum` after the last stage.
    DEVICE void finish() {
        if constexpr (IsSplit) {
            warpgroup_fence_operand(cross_accum);
            #pragma unroll
            for (int i = 0; i < BLOCK_N / 2; i++)
                accum[i / 4][i % 4] = add_tf32_cross_products(accum[i / 4][i % 4], cross_accum[i / 4][i % 4]);
        }
    }
};
