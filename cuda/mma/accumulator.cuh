// A 16x8 `mma.sync` accumulator for each dtype.
//
// The order of values along K is arbitrary if both operands use the same one, so a kernel can form fragments from any
// 8 or 16 bytes that a lane has loaded.
//
// Constants: optionally USES_TF32, with which an f32 product is one TF32 product.
#pragma once
#include "ptx/convert.cuh"
#include "ptx/mma.cuh"

#ifndef USES_TF32
#define USES_TF32 0
#endif

// Whether a kernel whose operands are in shared memory multiplies by FMA instead of `MmaAccumulator::mma`.
constexpr bool USE_FMA = PREFERS_FMA && is_same_v<Element, float> && !USES_TF32;

// The unroll factor of a loop over the MMA steps of a stage. It is complete, unless masked TF32 operands would spill.
constexpr int MMA_UNROLL_FACTOR = is_same_v<Element, float> && !TRUNCATES_TF32 ? 1 : 32;

// Returns the product of `mma.sync` for a dtype that has no such instruction. Lanes exchange the operands by shuffles.
template <class T>
DEVICE Vector<T, 4> multiply_by_shuffles(Fragment a_upper, Fragment a_lower, Fragment b) {
    constexpr int FRAGMENT_SIZE = sizeof(Fragment) / sizeof(T);
    auto read_lane = [](Fragment fragment, int lane) {
        return bit_cast<Vector<T, FRAGMENT_SIZE>>(
            Fragment{{__shfl_sync(FULL_WARP_MASK, fragment[0], lane), __shfl_sync(FULL_WARP_MASK, fragment[1], lane)}});
    };

    Vector<T, 4> product = {};
    #pragma unroll 1
    for (int k = 0; k < 4; k++) {
        const int a_lane = get_lane_index() / 4 * 4 + k, b_lane = get_lane_index() % 4 * 8 + k;
        const Vector<T, FRAGMENT_SIZE> rows[] = {read_lane(a_upper, a_lane), read_lane(a_lower, a_lane)};
        const Vector<T, FRAGMENT_SIZE> columns[] = {read_lane(b, b_lane), read_lane(b, b_lane + 4)};
        #pragma unroll
        for (int i = 0; i < 4 * FRAGMENT_SIZE; i++) product[i % 4] += rows[i % 4 / 2][i / 4] * columns[i % 2][i / 4];
    }
    return product;
}

template <class T>
struct MmaAccumulator {
    Vector<conditional_t<is_same_v<T, double>, double, conditional_t<is_same_v<T, i8>, int, float>>, 4> accum = {};

    DEVICE void mma(Fragment a_upper, Fragment a_lower, Fragment b) {
        if constexpr (is_same_v<T, f16>) {
            accum = mma_f16(a_upper, a_lower, b, accum);
        } else if constexpr (is_same_v<T, i8>) {
            accum = mma_i8(a_upper, a_lower, b, accum);
#if HAS_SM80_INSTRUCTIONS
        } else if constexpr (is_same_v<T, e4m3>) {
            accum = mma_e4m3(a_upper, a_lower, b, accum);
        } else if constexpr (is_same_v<T, bf16>) {
            accum = mma_bf16(a_upper, a_lower, b, accum);
        } else if constexpr (is_same_v<T, float>) {
            // NOTE: tensor cores would truncate the operands, which shrinks every layer's result.
            auto round = [](Fragment x) { return Fragment{{round_to_tf32(x[0]), round_to_tf32(x[1])}}; };
            accum = mma_tf32(round(a_upper), round(a_lower), round(b), accum);
        } else if constexpr (is_same_v<T, double>) {
            // NOTE: sm_80 has only an 8x8 instruction for f64.
            mma_f64(a_upper, b, accum[0], accum[1]);
            mma_f64(a_lower, b, accum[2], accum[3]);
#endif
        } else {
            const Vector<T, 4> product = multiply_by_shuffles<T>(a_upper, a_lower, b);
            #pragma unroll
            for (int i = 0; i < 4; i++) add(i, product[i]);
        }
    }

    DEVICE void add(int i, Accum value) { accum[i] += value; }

    DEVICE Accum operator[](int i) const { return accum[i]; }
};

#if HAS_SM80_INSTRUCTIONS && !USES_TF32
// 3xTF32, which keeps f32 accuracy: each operand is split into a high part of 11 significant bits and a low part.
template <>
struct MmaAccumulator<float> {
    Vector<float, 4> high_accum = {}, cross_accum = {};

    DEVICE static Fragment get_high_part(Fragment fragment) {
        return {{get_tf32_high_part(fragment[0]), get_tf32_high_part(fragment[1])}};
    }

    DEVICE static Fragment get_low_part(Fragment fragment) {
        return {{get_tf32_low_part(fragment[0]), get_tf32_low_part(fragment[1])}};
    }

    // Returns the high part as an operand. PTX does not specify the effect of an operand's low 13 bits, so they are
    // cleared unless the architecture is known to ignore them.
    DEVICE static Fragment to_tf32(Fragment fragment) { return TRUNCATES_TF32 ? fragment : get_high_part(fragment); }

    DEVICE void mma(Fragment a_upper, Fragment a_lower, Fragment b) {
        auto multiply = [](Fragment a_upper, Fragment a_lower, Fragment b, Vector<float, 4> c) {
            return mma_tf32(to_tf32(a_upper), to_tf32(a_lower), to_tf32(b), c);
        };
        Vector<float, 4> high_product = multiply(a_upper, a_lower, b, {});
        cross_accum = multiply(get_low_part(a_upper), get_low_part(a_lower), b, cross_accum);
        cross_accum = multiply(a_upper, a_lower, get_low_part(b), cross_accum);

        // NOTE: tensor cores truncate when they accumulate, which biases a long sum, so CUDA cores add the large terms.
        #pragma unroll
        for (int i = 0; i < 4; i++) high_accum[i] += high_product[i];
    }

    DEVICE void add(int i, float value) { high_accum[i] += value; }

    DEVICE float operator[](int i) const { return add_tf32_cross_products(high_accum[i], cross_accum[i]); }
};
#endif
