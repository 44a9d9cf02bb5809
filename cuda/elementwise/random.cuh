// A counter-based random number generator. It mirrors `src/ops/elementwise/random.rs`.
#pragma once
#include "common/types.cuh"

DEVICE u64 mix_bits(u64 bits) {
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    return bits ^ bits >> 31;
}

// Returns a multiple of 2^-24 in [0, 1).
DEVICE float generate_uniform(u64 key, u64 row, u64 channel) {
    const u64 counter = (row << 32) + channel + 1;
    return u32(mix_bits(mix_bits(key) + counter * 0x9e3779b97f4a7c15) >> 40) * (1.0f / (1 << 24));
}
