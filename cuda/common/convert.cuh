// Conversions between vectors of a storage type and of its accumulator type.
#pragma once
#include "ptx/convert.cuh"

template <class T, int Size>
DEVICE auto to_accumulator(const Vector<T, Size>& values) {
    Vector<decltype(to_accumulator(values[0])), Size> result;
    #pragma unroll
    for (int i = 0; i < Size; i++) result[i] = to_accumulator(values[i]);
    return result;
}

template <class T, class From, int Size>
DEVICE Vector<T, Size> from_accumulator(const Vector<From, Size>& values) {
    Vector<T, Size> result;
    if constexpr (sizeof(T) == 2 && Size % 2 == 0) {
        // One instruction converts two 16-bit values.
        Vector<u32, Size / 2> pairs;
        #pragma unroll
        for (int i = 0; i < Size / 2; i++) pairs[i] = convert_and_pack<T>(values[2 * i], values[2 * i + 1]);
        result = bit_cast<Vector<T, Size>>(pairs);
    } else {
        #pragma unroll
        for (int i = 0; i < Size; i++) result[i] = from_accumulator<T>(values[i]);
    }
    return result;
}
