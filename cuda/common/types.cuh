// Scalar and vector types for every kernel. Kernels include no toolkit header, so NVRTC alone can compile them.
//
// Upper-case constants that no file defines are `-D` options. A kernel's file comment lists those that select its
// variant, `src/runtime/jit/constants.rs` defines those that all variants share with the host, and
// `src/runtime/jit/architecture.rs` those that describe the GPU.
#pragma once

#define DEVICE __device__ __forceinline__
#define KERNEL(...) extern "C" __global__ void __launch_bounds__(__VA_ARGS__)

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i8 = signed char;
using i64 = long long;

struct f16 {
    u16 bits;
};

struct bf16 {
    u16 bits;
};

// An 8-bit float with 4 exponent bits, 3 mantissa bits and no infinities.
struct e4m3 {
    u8 bits;
};

// An absent row, rank or cell. It exceeds every count, so a bounds check also rejects it.
constexpr u32 INVALID_INDEX = 0xffffffff;

// Equivalents of the `std` type traits, which NVRTC does not provide.
template <class A, class B>
constexpr bool is_same_v = false;
template <class A>
constexpr bool is_same_v<A, A> = true;

template <bool Condition, class IfTrue, class IfFalse>
struct conditional {
    using type = IfFalse;
};
template <class IfTrue, class IfFalse>
struct conditional<true, IfTrue, IfFalse> {
    using type = IfTrue;
};
template <bool Condition, class IfTrue, class IfFalse>
using conditional_t = typename conditional<Condition, IfTrue, IfFalse>::type;

// The floating-point type whose discriminant in the host's `DType` is `Dtype`.
template <int Dtype>
using FloatType =
    conditional_t<Dtype == 0, double, conditional_t<Dtype == 1, float, conditional_t<Dtype == 2, f16, bf16>>>;

// As `FloatType`, including the types of quantized values.
template <int Dtype>
using ElementType = conditional_t<Dtype == 4, e4m3, conditional_t<Dtype == 9, i8, FloatType<Dtype>>>;

#ifdef DTYPE
static_assert(DTYPE <= 4 || DTYPE == 9, "DTYPE must be a floating-point type or int8");
using Element = ElementType<DTYPE>;
using Accum = conditional_t<DTYPE == 0, double, float>;

// The type in which tensor cores add products.
using ProductSum = conditional_t<is_same_v<Element, i8>, int, Accum>;
#endif

#ifdef INDEX_BYTES
static_assert(INDEX_BYTES == 4 || INDEX_BYTES == 8, "an index tensor must be int32 or int64");
using Index = conditional_t<INDEX_BYTES == 8, i64, int>;
#endif

// `Size` values, aligned so that they move in as few accesses of up to 16 bytes as possible.
template <class T, int Size>
struct alignas(sizeof(T) * Size < 16 ? sizeof(T) * Size : 16) Vector {
    T data[Size];

    DEVICE T& operator[](int i) { return data[i]; }
    DEVICE const T& operator[](int i) const { return data[i]; }
};

// An opaque value of 1, 2, 4, 8 or 16 bytes, which moves in one access.
template <int Size>
using RawBytes =
    conditional_t<Size == 1, u8,
                  conditional_t<Size == 2, u16, conditional_t<Size == 4, u32, conditional_t<Size == 8, uint2, uint4>>>>;

// NOTE: `from` is passed by value, because a `memcpy` directly from memory compiles to one load per byte.
template <class To, class From>
DEVICE To bit_cast(From from) {
    static_assert(sizeof(To) == sizeof(From), "bit_cast requires types of equal size");
    To to;
    memcpy(&to, &from, sizeof(To));
    return to;
}

// Stores up to 16 bytes to global memory in one access. NOTE: an assignment may compile to one store for each element,
// and such writes of partial sectors are several times slower.
template <class T, int Size>
DEVICE void store_vector(T* destination, Vector<T, Size> values) {
    using Bytes = RawBytes<sizeof(values)>;
    __stwb(reinterpret_cast<Bytes*>(destination), bit_cast<Bytes>(values));
}
