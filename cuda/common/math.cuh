// Integer arithmetic.
#pragma once
#include "common/types.cuh"

__device__ constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

__device__ constexpr int constexpr_min(int a, int b) { return a < b ? a : b; }

// Returns the largest power of two, up to `max_alignment`, that divides `bytes`.
__device__ constexpr int get_alignment(int bytes, int max_alignment) {
    return constexpr_min(bytes & -bytes, max_alignment);
}

// Returns a mask of the lowest `bit_count` bits. `bit_count` must be less than 32.
DEVICE u32 make_low_mask(int bit_count) { return (1u << bit_count) - 1; }

// A run-time divisor with its reciprocal in 64-bit fixed point, which is exact while both operands fit in 32 bits.
struct FastDivmod {
    u64 divisor, reciprocal;

    // Replaces `value` with the quotient and returns the remainder.
    DEVICE u64 divmod(u64& value) const {
        u64 dividend = value;
        if ((value | divisor) >> 32) {
            value /= divisor;
        } else if (divisor > 1) {
            value = u32(__umul64hi(u32(value), reciprocal));
        }
        return dividend - value * divisor;
    }
};
