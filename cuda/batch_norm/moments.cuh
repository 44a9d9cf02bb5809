// The per-channel statistics of a batch norm.
#pragma once
#include "common/types.cuh"

// The rows of `saved_statistics`. MULTIPLIER is the scale times INVERSE_STD.
enum SavedRow { MEAN, INVERSE_STD, MULTIPLIER, SHIFT, NUM_SAVED_ROWS };
static_assert(NUM_SAVED_ROWS == BATCH_NORM_SAVED_ROWS, "the host must allocate every row");

// One chunk's mean and sum of squared deviations, or with IS_BACKWARD its `sum` and `sum_products`.
using PartialMoments = Vector<Accum, 2>;

// Shifted moments of `count` rows: `sum` adds `x - pivot`, and `sum_products` adds its square. The pivot stays near the
// mean, which avoids cancellation. With IS_BACKWARD they add `gradient` and `gradient * (x - mean)`, with no pivot.
template <int NumChannels>
struct alignas(16) Moments {
    Accum count, pivot[NumChannels], sum[NumChannels], sum_products[NumChannels];

    // Moments of zero rows have no valid pivot, so they must not be the left operand of nonempty ones.
    DEVICE void merge(const Moments& other) {
        #pragma unroll
        for (int i = 0; i < NumChannels; i++) {
            if constexpr (IS_BACKWARD) {
                sum[i] += other.sum[i];
                sum_products[i] += other.sum_products[i];
            } else {
                const Accum delta = other.pivot[i] - pivot[i], shifted_sum = other.sum[i] + other.count * delta;
                sum[i] += shifted_sum;
                sum_products[i] += other.sum_products[i] + delta * (other.sum[i] + shifted_sum);
            }
        }
        if constexpr (!IS_BACKWARD) count += other.count;
    }

    // Moves the pivot to the mean.
    DEVICE void recenter_pivot() {
        if constexpr (!IS_BACKWARD) {
            const Accum inverse_count = 1 / max(count, Accum(1));
            #pragma unroll
            for (int i = 0; i < NumChannels; i++) {
                const Accum mean = pivot[i] + sum[i] * inverse_count, delta = mean - pivot[i];
                const Accum shifted_sum = sum[i] - count * delta;
                sum_products[i] -= delta * (sum[i] + shifted_sum);
                sum[i] = shifted_sum;
                pivot[i] = mean;
            }
        }
    }
};

// Merges `moments[i * stride]` for i < `count` in order, and recenters the result.
DEVICE Moments<1> merge_strided(const Moments<1>* moments, u32 count, u32 stride) {
    Moments<1> result = moments[0];
    #pragma unroll 8
    for (u32 i = 1; i < count; i++) result.merge(moments[i * stride]);
    result.recenter_pivot();
    return result;
}

// Returns the output before the residual and the activation. Both directions call it, so they round identically and
// agree on its sign.
DEVICE Accum normalize(Accum deviation, Accum multiplier, Accum shift) { return fma(deviation, multiplier, shift); }
