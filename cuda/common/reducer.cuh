// The elementwise sum, mean or maximum of a sequence of vectors.
#pragma once
#include "common/vectorized.cuh"

// Mirrors the host's `Reduce`.
enum Reduction { SUM, MEAN, MAX };

template <int Kind>
struct Reducer {
    static_assert(Kind == SUM || Kind == MEAN || Kind == MAX, "Kind must be a Reduction");

    AccumulatorVector accum;

    // Starts from the identity element: negative infinity for a maximum, and zero otherwise.
    DEVICE Reducer() {
        #pragma unroll
        for (int i = 0; i < VECTOR_SIZE; i++) accum[i] = Kind == MAX ? -__int_as_float(0x7f800000) : 0;
    }

    // A maximum propagates NaN.
    DEVICE void add(const AccumulatorVector& values) {
        #pragma unroll
        for (int i = 0; i < VECTOR_SIZE; i++) {
            if (Kind != MAX) {
                accum[i] += values[i];
            } else if (values[i] > accum[i] || values[i] != values[i]) {
                accum[i] = values[i];
            }
        }
    }

    // Adds `load(0)` to `load(count - 1)` in order, with `BatchSize` loads in flight.
    template <int BatchSize, class Load>
    DEVICE void add_range(u32 count, Load load) {
        for (u32 start = 0; start < count; start += BatchSize) {
            AccumulatorVector values[BatchSize];
            #pragma unroll
            for (int i = 0; i < BatchSize; i++) values[i] = load(min(start + i, count - 1));
            #pragma unroll
            for (int i = 0; i < BatchSize; i++) {
                if (start + i < count) add(values[i]);
            }
        }
    }

    // Returns the reduction of the `count` vectors that were added, or zeros if `count` is 0.
    DEVICE AccumulatorVector get_result(u32 count) const {
        AccumulatorVector result = {};
        #pragma unroll
        for (int i = 0; i < VECTOR_SIZE; i++) {
            if (count) result[i] = Kind == MEAN ? accum[i] / count : accum[i];
        }
        return result;
    }

    DEVICE void add_result_to(AccumulatorVector& total, u32 count) const {
        const AccumulatorVector result = get_result(count);
        #pragma unroll
        for (int i = 0; i < VECTOR_SIZE; i++) total[i] += result[i];
    }
};
