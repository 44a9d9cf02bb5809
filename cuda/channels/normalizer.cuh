// The statistics of a group of channels, and the formulas of each normalization and of its gradient.
//
// Constants: those of `groups.cuh`; NORM, a `ChannelNorm`; ACTIVATION_FUNCTION, an `ActivationKind`.
#pragma once
#include "channels/groups.cuh"
#include "common/activation.cuh"

// Mirrors the host's `ChannelNorm`.
enum class ChannelNorm { LAYER, RMS, L2, L1, SOFTMAX, LOG_SOFTMAX };

constexpr ChannelNorm KIND = ChannelNorm(NORM);

// Whether a thread keeps its values in registers. Otherwise each pass loads them again.
constexpr bool IS_CACHED = VECTORS_PER_LANE * VECTOR_SIZE <= 64;
constexpr int UNROLL_COUNT = IS_CACHED ? VECTORS_PER_LANE : 4;

struct GroupValues {
    GroupLane thread;
    RegisterVector cache[IS_CACHED ? VECTORS_PER_LANE : 1];

    DEVICE GroupValues(const InputElement* input, const GroupLayout& layout) : thread(input, layout) {
        if constexpr (IS_CACHED) {
            #pragma unroll
            for (u32 step = 0; step < VECTORS_PER_LANE; step++) cache[step] = thread.load_vector(step);
        }
    }

    // Calls `visit(step, values)` for each of this thread's vectors.
    template <class Visit>
    DEVICE void for_each_vector(Visit visit) const {
        #pragma unroll UNROLL_COUNT
        for (u32 step = 0; step < VECTORS_PER_LANE; step++) {
            if (thread.has_vector(step)) visit(step, IS_CACHED ? cache[step] : thread.load_vector(step));
        }
    }

    // Returns the combination of `map(value)` over the whole group.
    template <class Map, class Combine>
    DEVICE Register fold_values(Register result, Map map, Combine combine) const {
        for_each_vector([&](u32, const RegisterVector& values) {
            #pragma unroll
            for (int i = 0; i < VECTOR_SIZE; i++) result = combine(result, map(values[i]));
        });
        return combine_lanes(result, combine);
    }

    template <class Map>
    DEVICE Register sum_values(Map map) const {
        return fold_values(0, map, [](Register a, Register b) { return a + b; });
    }
};

struct Normalizer {
    // The mean or the maximum. The factor, the divisor or the logarithm of the sum.
    Register offset = 0, statistic;

    DEVICE Normalizer(const GroupValues& group, Register epsilon) {
        if constexpr (KIND == ChannelNorm::LAYER || KIND == ChannelNorm::RMS) {
            if constexpr (KIND == ChannelNorm::LAYER)
                offset = group.sum_values([](Register x) { return x; }) / GROUP_SIZE;
            const Register variance =
                group.sum_values([&](Register x) { return (x - offset) * (x - offset); }) / GROUP_SIZE;
            statistic = rsqrt(variance + epsilon);
        } else if constexpr (KIND == ChannelNorm::L2 || KIND == ChannelNorm::L1) {
            const Register sum = group.sum_values([](Register x) { return KIND == ChannelNorm::L2 ? x * x : fabs(x); });
            statistic = select_maximum(KIND == ChannelNorm::L2 ? sqrt(sum) : sum, epsilon);
        } else {
            // The maximum can ignore NaN, which propagates through the sum.
            offset = group.fold_values(
                -__int_as_float(0x7f800000), [](Register x) { return x; },
                [](Register a, Register b) { return fmax(a, b); });
            const Register sum = group.sum_values([&](Register x) { return exp(x - offset); });
            statistic = KIND == ChannelNorm::SOFTMAX ? 1 / sum : log(sum);
        }
    }

    DEVICE Register normalize(Register x) const {
        if constexpr (KIND == ChannelNorm::LAYER || KIND == ChannelNorm::RMS) {
            return (x - offset) * statistic;
        } else if constexpr (KIND == ChannelNorm::L2 || KIND == ChannelNorm::L1) {
            return x / statistic;
        } else if constexpr (KIND == ChannelNorm::SOFTMAX) {
            return exp(x - offset) * statistic;
        } else {
            return x - offset - statistic;
        }
    }

    // Returns the gradient of an input, from its `normalized` value and the `gradient` of that. `sum` adds the group's
    // gradients, and `weighted_sum` their products with the normalized values.
    DEVICE Register compute_gradient(Register normalized, Register gradient, Register sum, Register weighted_sum,
                                     Register epsilon) const {
        if constexpr (KIND == ChannelNorm::LAYER || KIND == ChannelNorm::RMS) {
            const Register mean = KIND == ChannelNorm::LAYER ? sum / GROUP_SIZE : 0;
            return (gradient - mean - normalized * (weighted_sum / GROUP_SIZE)) * statistic;
        } else if constexpr (KIND == ChannelNorm::L2 || KIND == ChannelNorm::L1) {
            // A divisor of `epsilon` does not depend on the input.
            const Register slope = KIND == ChannelNorm::L2 ? normalized : Register((normalized > 0) - (normalized < 0));
            return (gradient - (statistic > epsilon ? slope * weighted_sum : 0)) / statistic;
        } else if constexpr (KIND == ChannelNorm::SOFTMAX) {
            return normalized * (gradient - weighted_sum);
        } else {
            return gradient - exp(normalized) * sum;
        }
    }
};

// Applies the `scale` and the `shift` of the channels from `channel`, unless they are null.
DEVICE void apply_affine(RegisterVector& values, const Register* scale, const Register* shift, i64 channel) {
    if (!scale) return;
    const RegisterVector scales = load_registers<VECTOR_SIZE>(scale + channel);
    const RegisterVector shifts = load_registers<VECTOR_SIZE>(shift + channel);
    #pragma unroll
    for (int i = 0; i < VECTOR_SIZE; i++) values[i] = fma(values[i], scales[i], shifts[i]);
}
