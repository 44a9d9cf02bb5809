// Reduces each group of channels of `input` to one element of `output`.
//
// Constants: those of `groups.cuh`; REDUCTION, a `ChannelReduce`.
#include "channels/groups.cuh"

// Mirrors the host's `ChannelReduce`.
enum class ChannelReduce { SUM, MEAN, MAX, MIN, ARGMAX, ARGMIN };

constexpr ChannelReduce KIND = ChannelReduce(REDUCTION);
constexpr bool IS_SUM = KIND == ChannelReduce::SUM || KIND == ChannelReduce::MEAN;
constexpr bool IS_MAXIMUM = KIND == ChannelReduce::MAX || KIND == ChannelReduce::ARGMAX;
constexpr bool RETURNS_INDEX = KIND == ChannelReduce::ARGMAX || KIND == ChannelReduce::ARGMIN;
using OutputElement = conditional_t<RETURNS_INDEX, i64, InputElement>;

DEVICE Register combine_values(Register a, Register b) {
    if constexpr (!IS_SUM) {
        return IS_MAXIMUM ? select_maximum(a, b) : select_minimum(a, b);
    } else if constexpr (is_float_v<Register>) {
        return a + b;
    } else {
        // Unsigned arithmetic wraps.
        return Register(u64(a) + u64(b));
    }
}

// NaN equals NaN here.
DEVICE bool is_same_value(Register a, Register b) { return a == b || (a != a && b != b); }

template <class T>
DEVICE void store_result(T* destination, Register result, u32 index) {
    if constexpr (RETURNS_INDEX) {
        *destination = index;
    } else {
        *destination = from_register<T>(result);
    }
}

KERNEL(256)
sparsevox_channels_reduce(const InputElement* __restrict__ input, GroupLayout layout,
                          OutputElement* __restrict__ output) {
    const GroupLane thread(input, layout);

    // Reduce this thread's vectors. `index` is that of the first element that equals `partial`.
    Register partial = 0;
    u32 index = thread.get_index(0);
    #pragma unroll 8
    for (u32 step = 0; step < VECTORS_PER_LANE; step++) {
        const RegisterVector values = thread.load_vector(step);
        if (step == 0 && !IS_SUM) partial = values[0];
        #pragma unroll
        for (int i = 0; i < VECTOR_SIZE; i++) {
            const Register combined = thread.has_vector(step) ? combine_values(partial, values[i]) : partial;
            if (RETURNS_INDEX && !is_same_value(combined, partial)) index = thread.get_index(step) + i;
            partial = combined;
        }
    }

    // Reduce across the group's threads and store.
    Register result = combine_lanes(partial, [](Register a, Register b) { return combine_values(a, b); });
    if constexpr (RETURNS_INDEX) {
        index = is_same_value(partial, result) ? index : INVALID_INDEX;
        index = combine_lanes(index, [](u32 a, u32 b) { return min(a, b); });
    }
    if constexpr (KIND == ChannelReduce::MEAN) result /= GROUP_SIZE;
    if (thread.is_active && thread.lane == 0) store_result(output + thread.group, result, index);
}
