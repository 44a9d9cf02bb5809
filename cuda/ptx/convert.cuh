// Conversions between a scalar storage type and its accumulator type. Conversion to 16 bits rounds to nearest even.
#pragma once
#include "common/types.cuh"

DEVICE double to_accumulator(double value) { return value; }

DEVICE float to_accumulator(float value) { return value; }

DEVICE float to_accumulator(bf16 value) { return __uint_as_float(u32(value.bits) << 16); }

DEVICE float to_accumulator(f16 value) {
    float result;
    asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(value.bits));
    return result;
}

// Returns the bits of an f32 without those that TF32 lacks.
DEVICE u32 get_tf32_high_part(u32 bits) { return bits & 0xffffe000; }

// Returns the difference of an f32 and its high part, which is exact, or NaN if the value is not finite.
DEVICE u32 get_tf32_low_part(u32 bits) {
    return __float_as_uint(__uint_as_float(bits) - __uint_as_float(get_tf32_high_part(bits)));
}

// Adds the products that have a low part to those of the high parts, which alone are correct for infinite operands.
DEVICE float add_tf32_cross_products(float high_sum, float cross_sum) {
    return isfinite(cross_sum) ? high_sum + cross_sum : high_sum;
}

#if HAS_SM80_INSTRUCTIONS
// Rounds the bits of an f32 to the nearest TF32 value, with ties away from zero.
DEVICE u32 round_to_tf32(u32 bits) {
    u32 result;
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(result) : "f"(__uint_as_float(bits)));
    return result;
}
#endif

// Converts two values to the 16-bit type `T`, and packs them in one register.
// NOTE: `cvt` puts its first source operand in the upper half.
template <class T>
DEVICE u32 convert_and_pack(float low, float high);

#if HAS_SM80_INSTRUCTIONS
template <>
DEVICE u32 convert_and_pack<f16>(float low, float high) {
    u32 packed;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(packed) : "f"(high), "f"(low));
    return packed;
}

template <>
DEVICE u32 convert_and_pack<bf16>(float low, float high) {
    u32 packed;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(packed) : "f"(high), "f"(low));
    return packed;
}
#else
template <>
DEVICE u32 convert_and_pack<f16>(float low, float high) {
    auto convert = [](float value) -> u32 {
        u16 bits;
        asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
        return bits;
    };
    return convert(low) | convert(high) << 16;
}

template <>
DEVICE u32 convert_and_pack<bf16>(float low, float high) {
    auto convert = [](float value) -> u32 {
        const u32 bits = __float_as_uint(value);
        return isnan(value) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    };
    return convert(low) | convert(high) << 16;
}
#endif

template <class T>
DEVICE T from_accumulator(double value) {
    return value;
}

template <class T>
DEVICE T from_accumulator(float value) {
    if constexpr (sizeof(T) == 2) {
        return T{u16(convert_and_pack<T>(value, 0))};
    } else {
        return value;
    }
}
