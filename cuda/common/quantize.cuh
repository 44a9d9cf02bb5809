// Conversions between vectors of f32 and of an 8-bit type.
#pragma once
#include "common/math.cuh"
#include "ptx/convert.cuh"
#include "ptx/quantize.cuh"

// Returns the `Size` bytes of `values` times `multiplier` as `T`.
template <class T, int Size>
DEVICE RawBytes<Size> quantize(Vector<float, Size> values, float multiplier) {
    #pragma unroll
    for (int i = 0; i < Size; i++) values[i] *= multiplier;

    Vector<u32, ceil_div(Size, 4)> words;
    #pragma unroll
    for (int i = 0; i < Size; i += 4) {
        words[i / 4] =
            quantize_and_pack<T>({values[i], values[(i + 1) % Size], values[(i + 2) % Size], values[(i + 3) % Size]});
    }
    if constexpr (Size < 4) {
        return words[0];
    } else {
        return bit_cast<RawBytes<Size>>(words);
    }
}

// Returns the values of `Size` bytes of `T`, without their scale.
template <class T, int Size>
DEVICE Vector<float, Size> dequantize(RawBytes<Size> bytes) {
    Vector<u32, ceil_div(Size, 4)> words;
    if constexpr (Size < 4) {
        words[0] = bytes;
    } else {
        words = bit_cast<decltype(words)>(bytes);
    }

    Vector<float, Size> values;
    #pragma unroll
    for (int i = 0; i < Size; i++) {
        if constexpr (is_same_v<T, i8>) {
            // The float 2^23 + 128 + x has the biased byte as its lowest. A conversion instruction would be slower.
            const u32 bits = __byte_perm(words[i / 4] ^ 0x80808080, 0x4b000000, 0x7650 + i % 4);
            values[i] = __uint_as_float(bits) - float((1 << 23) + 128);
        } else {
            values[i] = to_accumulator(convert_e4m3_pair(words[i / 4] >> i / 2 % 2 * 16)[i % 2]);
        }
    }
    return values;
}
