// The elementwise operators on values of a register type. `src/ops/elementwise/operators.rs` has their semantics.
#pragma once
#include "common/registers.cuh"

// Mirrors the host's `UnaryOp`.
enum class UnaryOp {
    NEG,
    ABS,
    SIGN,
    EXP,
    EXP2,
    EXPM1,
    LOG,
    LOG2,
    LOG10,
    LOG1P,
    SQRT,
    RSQRT,
    RECIPROCAL,
    SIN,
    COS,
    TAN,
    ASIN,
    ACOS,
    ATAN,
    ERF,
    FLOOR,
    CEIL,
    ROUND,
    TRUNC,
    NOT,
    IS_NAN,
    IS_INF,
    IS_FINITE,
};

// Mirrors the host's `BinaryOp`.
enum class BinaryOp {
    ADD,
    SUBTRACT,
    MULTIPLY,
    DIVIDE,
    FLOOR_DIVIDE,
    TRUNC_DIVIDE,
    REMAINDER,
    FMOD,
    POWER,
    MINIMUM,
    MAXIMUM,
    ATAN2,
    EQUAL,
    NOT_EQUAL,
    LESS,
    LESS_EQUAL,
    GREATER,
    GREATER_EQUAL,
    AND,
    OR,
    XOR,
};

// Converts `x` to the register type of `Dtype`, and rounds it to `Dtype`.
template <int Dtype, class T>
DEVICE RegisterType<Dtype> cast_value(T x) {
    if constexpr (Dtype == DTYPE_BOOL) {
        return x != 0;
    } else if constexpr (Dtype == DTYPE_I64 && is_float_v<T>) {
        return x != x ? 0 : is_same_v<T, float> ? __float2ll_rz(x) : __double2ll_rz(x);
    } else if constexpr (Dtype == DTYPE_I32 && is_float_v<T>) {
        return x != x ? 0 : is_same_v<T, float> ? __float2int_rz(x) : __double2int_rz(x);
    } else {
        return to_register(from_register<StorageType<Dtype>>(RegisterType<Dtype>(x)));
    }
}

template <class T>
struct Division {
    T quotient, remainder;
};

// Both results are 0 if `b` is 0.
DEVICE Division<i64> trunc_divide(i64 a, i64 b) {
    if (b == 0) return {0, 0};
    // The quotient of the lowest integer would overflow.
    if (b == -1) return {i64(0 - u64(a)), 0};
    return {a / b, a % b};
}

DEVICE Division<i64> floor_divide(i64 a, i64 b) {
    const Division<i64> result = trunc_divide(a, b);
    if (result.remainder != 0 && (result.remainder < 0) != (b < 0)) return {result.quotient - 1, result.remainder + b};
    return result;
}

// The quotient is derived from the exact remainder, because `a / b` can round up to an integer.
template <class T>
DEVICE Division<T> floor_divide_floats(T a, T b) {
    T remainder = fmod(a, b), quotient = (a - remainder) / b;
    if (remainder != 0 && (remainder < 0) != (b < 0)) {
        quotient -= 1;
        remainder += b;
    }
    const T lower = floor(quotient);
    quotient = quotient - lower > T(0.5) ? lower + 1 : lower;
    return {b == 0 ? a / b : copysign(quotient, a / b), remainder};
}

DEVICE i64 compute_integer_power(i64 base, i64 exponent) {
    u64 result = exponent >= 0 || base == 1 || base == -1, factor = base;
    for (u64 bits = exponent < 0 ? 0 - u64(exponent) : exponent; bits; bits >>= 1) {
        if (bits & 1) result *= factor;
        factor *= factor;
    }
    return result;
}

// The compiler never contracts these products with a sum, which would change the result of a later comparison.
DEVICE float multiply_rounded(float a, float b) { return __fmul_rn(a, b); }

DEVICE double multiply_rounded(double a, double b) { return __dmul_rn(a, b); }

// Each case is followed by `else`, so a function ends with the statement for an `Op` that has no case.
#define OP_CASE(NAME, ...)                  \
    if constexpr (Op == decltype(Op)::NAME) \
        return __VA_ARGS__;                 \
    else

template <UnaryOp Op, class T>
DEVICE auto apply_unary(T x) {
    // clang-format off
    if constexpr (is_float_v<T>) {
        OP_CASE(NEG, -x)
        OP_CASE(ABS, fabs(x))
        OP_CASE(SIGN, T((x > 0) - (x < 0)))
        OP_CASE(EXP, exp(x))
        OP_CASE(EXP2, exp2(x))
        OP_CASE(EXPM1, expm1(x))
        OP_CASE(LOG, log(x))
        OP_CASE(LOG2, log2(x))
        OP_CASE(LOG10, log10(x))
        OP_CASE(LOG1P, log1p(x))
        OP_CASE(SQRT, sqrt(x))
        OP_CASE(RSQRT, rsqrt(x))
        OP_CASE(RECIPROCAL, 1 / x)
        OP_CASE(SIN, sin(x))
        OP_CASE(COS, cos(x))
        OP_CASE(TAN, tan(x))
        OP_CASE(ASIN, asin(x))
        OP_CASE(ACOS, acos(x))
        OP_CASE(ATAN, atan(x))
        OP_CASE(ERF, erf(x))
        OP_CASE(FLOOR, floor(x))
        OP_CASE(CEIL, ceil(x))
        OP_CASE(ROUND, rint(x))
        OP_CASE(TRUNC, trunc(x))
        OP_CASE(IS_NAN, x != x)
        OP_CASE(IS_INF, fabs(x) == __int_as_float(0x7f800000))
        OP_CASE(IS_FINITE, fabs(x) < __int_as_float(0x7f800000))
        static_assert(sizeof(T) == 0, "apply_unary has no case for Op on floats");
    } else {
        // Unsigned arithmetic wraps.
        OP_CASE(NEG, T(0 - u64(x)))
        OP_CASE(ABS, x < 0 ? T(0 - u64(x)) : x)
        OP_CASE(SIGN, (x > 0) - (x < 0))
        OP_CASE(NOT, ~x)
        static_assert(sizeof(T) == 0, "apply_unary has no case for Op on integers");
    }
    // clang-format on
}

template <BinaryOp Op, class T>
DEVICE auto apply_binary(T a, T b) {
    // clang-format off
    OP_CASE(MINIMUM, select_minimum(a, b))
    OP_CASE(MAXIMUM, select_maximum(a, b))
    OP_CASE(EQUAL, a == b)
    OP_CASE(NOT_EQUAL, a != b)
    OP_CASE(LESS, a < b)
    OP_CASE(LESS_EQUAL, a <= b)
    OP_CASE(GREATER, a > b)
    OP_CASE(GREATER_EQUAL, a >= b)
    if constexpr (is_float_v<T>) {
        OP_CASE(ADD, a + b)
        OP_CASE(SUBTRACT, a - b)
        OP_CASE(MULTIPLY, multiply_rounded(a, b))
        OP_CASE(DIVIDE, a / b)
        OP_CASE(FLOOR_DIVIDE, floor_divide_floats(a, b).quotient)
        OP_CASE(TRUNC_DIVIDE, trunc(a / b))
        OP_CASE(REMAINDER, floor_divide_floats(a, b).remainder)
        OP_CASE(FMOD, fmod(a, b))
        OP_CASE(POWER, pow(a, b))
        OP_CASE(ATAN2, atan2(a, b))
        static_assert(sizeof(T) == 0, "apply_binary has no case for Op on floats");
    } else {
        // Unsigned arithmetic wraps.
        OP_CASE(ADD, T(u64(a) + u64(b)))
        OP_CASE(SUBTRACT, T(u64(a) - u64(b)))
        OP_CASE(MULTIPLY, T(u64(a) * u64(b)))
        OP_CASE(FLOOR_DIVIDE, T(floor_divide(a, b).quotient))
        OP_CASE(TRUNC_DIVIDE, T(trunc_divide(a, b).quotient))
        OP_CASE(REMAINDER, T(floor_divide(a, b).remainder))
        OP_CASE(FMOD, T(trunc_divide(a, b).remainder))
        OP_CASE(POWER, T(compute_integer_power(a, b)))
        OP_CASE(AND, a & b)
        OP_CASE(OR, a | b)
        OP_CASE(XOR, a ^ b)
        static_assert(sizeof(T) == 0, "apply_binary has no case for Op on integers");
    }
    // clang-format on
}

#undef OP_CASE
