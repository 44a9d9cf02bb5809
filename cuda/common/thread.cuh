// Thread indices, warp-uniform values and warp reductions.
#pragma once
#include "common/types.cuh"

constexpr u32 FULL_WARP_MASK = 0xffffffff;

DEVICE u64 get_global_thread_index() { return u64(blockIdx.x) * blockDim.x + threadIdx.x; }

DEVICE int get_lane_index() { return threadIdx.x % 32; }

// Broadcasts lane 0's `value`. The compiler then knows that the result is warp-uniform, and can use uniform registers.
DEVICE u32 make_warp_uniform(u32 value) { return __shfl_sync(FULL_WARP_MASK, value, 0); }

// These return the sum and the bitwise OR of `value` over all lanes. Every lane must call them.
#if HAS_SM80_INSTRUCTIONS
DEVICE u32 warp_reduce_add(u32 value) { return __reduce_add_sync(FULL_WARP_MASK, value); }

DEVICE u32 warp_reduce_or(u32 value) { return __reduce_or_sync(FULL_WARP_MASK, value); }
#else
DEVICE u32 warp_reduce_add(u32 value) {
    #pragma unroll
    for (int distance = 16; distance > 0; distance /= 2) value += __shfl_xor_sync(FULL_WARP_MASK, value, distance);
    return value;
}

DEVICE u32 warp_reduce_or(u32 value) {
    #pragma unroll
    for (int distance = 16; distance > 0; distance /= 2) value |= __shfl_xor_sync(FULL_WARP_MASK, value, distance);
    return value;
}
#endif
