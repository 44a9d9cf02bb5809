// Functions that are one instruction each. They treat a subnormal argument or result as zero.
#pragma once
#include "common/types.cuh"

// `2^x`, within 2 ulp.
DEVICE float approximate_exp2(float x) {
    float result;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
    return result;
}

// `1 / x`, within 1 ulp.
DEVICE float approximate_reciprocal(float x) {
    float result;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
    return result;
}
