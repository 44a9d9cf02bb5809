// The parameters and the running statistics of a batch norm.
#pragma once
#include "common/convert.cuh"

// A per-channel vector of `Element` or `Accum`.
struct ChannelVector {
    void* data;
    bool has_accumulator_dtype;

    DEVICE Accum load(u64 channel) const {
        return has_accumulator_dtype ? static_cast<Accum*>(data)[channel]
                                     : to_accumulator(static_cast<Element*>(data)[channel]);
    }

    DEVICE void store(u64 channel, Accum value) const {
        if (has_accumulator_dtype) {
            static_cast<Accum*>(data)[channel] = value;
        } else {
            static_cast<Element*>(data)[channel] = from_accumulator<Element>(value);
        }
    }
};

// Returns the weight of a batch in the running statistics. A negative `momentum` selects a cumulative average.
DEVICE Accum get_batch_weight(double momentum, const i64* batch_counter) {
    return momentum < 0 ? 1 / Accum(*batch_counter) : Accum(momentum);
}

DEVICE Accum compute_running_average(Accum previous, Accum value, Accum weight) {
    return (1 - weight) * previous + weight * value;
}
