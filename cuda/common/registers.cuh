// The storage type and the register type of each dtype, and loads and stores that convert between them.
#pragma once
#include "common/convert.cuh"
#include "common/math.cuh"

// The discriminants of the host's `DType`.
constexpr int DTYPE_F64 = 0, DTYPE_F32 = 1, DTYPE_F16 = 2, DTYPE_BF16 = 3;
constexpr int DTYPE_I64 = 6, DTYPE_I32 = 7, DTYPE_BOOL = 11;

template <int Dtype>
using StorageType = conditional_t<Dtype <= DTYPE_BF16, FloatType<Dtype>,
                                  conditional_t<Dtype == DTYPE_I64, i64, conditional_t<Dtype == DTYPE_I32, int, u8>>>;

// The type that values are computed in. A bool is an `int` of 0 or 1.
template <int Dtype>
using RegisterType = conditional_t<Dtype == DTYPE_F16 || Dtype == DTYPE_BF16, float,
                                   conditional_t<Dtype == DTYPE_BOOL, int, StorageType<Dtype>>>;

template <class T>
constexpr bool is_float_v = is_same_v<T, float> || is_same_v<T, double>;

template <class T>
DEVICE auto to_register(T value) {
    if constexpr (sizeof(T) == 2) {
        return to_accumulator(value);
    } else if constexpr (sizeof(T) == 1) {
        return int(value != 0);
    } else {
        return value;
    }
}

template <class T, class Register>
DEVICE T from_register(Register value) {
    if constexpr (sizeof(T) == 2) {
        return from_accumulator<T>(value);
    } else {
        return T(value);
    }
}

// Loads `Size` consecutive elements. `source` must be aligned to their size, or to 16 bytes if that is less.
template <int Size, class T>
DEVICE auto load_registers(const T* source) {
    constexpr int CHUNK_BYTES = constexpr_min(Size * sizeof(T), 16), CHUNK_SIZE = CHUNK_BYTES / sizeof(T);
    Vector<decltype(to_register(T())), Size> values;
    #pragma unroll
    for (int start = 0; start < Size; start += CHUNK_SIZE) {
        const auto chunk =
            bit_cast<Vector<T, CHUNK_SIZE>>(*reinterpret_cast<const RawBytes<CHUNK_BYTES>*>(source + start));
        #pragma unroll
        for (int i = 0; i < CHUNK_SIZE; i++) values[start + i] = to_register(chunk[i]);
    }
    return values;
}

// Loads `Size` elements that are `stride` elements apart.
template <int Size, class T>
DEVICE auto load_strided_registers(const T* source, i64 stride) {
    Vector<decltype(to_register(T())), Size> values;
    #pragma unroll
    for (int i = 0; i < Size; i++) values[i] = to_register(source[i * stride]);
    return values;
}

// Stores `Size` consecutive elements, with the alignment that `load_registers` requires.
template <class T, class Register, int Size>
DEVICE void store_registers(T* destination, const Vector<Register, Size>& values) {
    constexpr int CHUNK_BYTES = constexpr_min(Size * sizeof(T), 16), CHUNK_SIZE = CHUNK_BYTES / sizeof(T);
    #pragma unroll
    for (int start = 0; start < Size; start += CHUNK_SIZE) {
        Vector<T, CHUNK_SIZE> chunk;
        if constexpr (sizeof(T) == 2) {
            chunk = from_accumulator<T>(values);
        } else {
            #pragma unroll
            for (int i = 0; i < CHUNK_SIZE; i++) chunk[i] = from_register<T>(values[start + i]);
        }
        *reinterpret_cast<RawBytes<CHUNK_BYTES>*>(destination + start) = bit_cast<RawBytes<CHUNK_BYTES>>(chunk);
    }
}

// Returns the lesser value, or NaN if either is NaN.
template <class T>
DEVICE T select_minimum(T a, T b) {
    return b < a || b != b ? b : a;
}

// Returns the greater value, or NaN if either is NaN.
template <class T>
DEVICE T select_maximum(T a, T b) {
    return b > a || b != b ? b : a;
}
