// Conversions between f32 and the 8-bit types. Conversion to 8 bits rounds to nearest even, and saturates.
// NOTE: those of e4m3 require sm_89.
#pragma once
#include "common/types.cuh"

// Converts four values to the 8-bit type `T`, and packs them in one register. In int8, NaN becomes 0.
// NOTE: `cvt` puts its first source operand in the upper byte.
template <class T>
DEVICE u32 quantize_and_pack(const float (&values)[4]) {
    if constexpr (is_same_v<T, i8>) {
        // Each instruction shifts its last operand up by two bytes.
        u32 packed = 0;
        #pragma unroll
        for (int i = 2; i >= 0; i -= 2) {
            asm("cvt.pack.sat.s8.s32.b32 %0, %1, %2, %0;"
                : "+r"(packed)
                : "r"(__float2int_rn(values[i + 1])), "r"(__float2int_rn(values[i])));
        }
        return packed;
    } else {
        u16 pairs[2];
        #pragma unroll
        for (int i = 0; i < 2; i++) {
            asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;"
                : "=h"(pairs[i])
                : "f"(values[2 * i + 1]), "f"(values[2 * i]));
        }
        return pairs[0] | u32(pairs[1]) << 16;
    }
}

// Converts two packed e4m3 values to f16, which is exact.
DEVICE Vector<f16, 2> convert_e4m3_pair(u16 pair) {
    u32 packed;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(packed) : "h"(pair));
    return bit_cast<Vector<f16, 2>>(packed);
}
