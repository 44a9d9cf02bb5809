// The assignment of groups of channels to threads. LANES_PER_GROUP adjacent threads share a group, and take its vectors
// of VECTOR_SIZE channels in turn.
//
// Constants: INPUT_DTYPE; GROUP_SIZE and GROUP_STRIDE, the fields of the host's `ChannelGroups`; VECTOR_SIZE;
// LANES_PER_GROUP; IS_ALIGNED, whether the input's channels are consecutive and its vectors aligned.
#pragma once
#include "common/registers.cuh"
#include "common/thread.cuh"

using InputElement = StorageType<INPUT_DTYPE>;
using Register = RegisterType<INPUT_DTYPE>;
using RegisterVector = Vector<Register, VECTOR_SIZE>;

constexpr u32 VECTORS_PER_GROUP = GROUP_SIZE / VECTOR_SIZE;
constexpr u32 VECTORS_PER_LANE = (VECTORS_PER_GROUP + LANES_PER_GROUP - 1) / LANES_PER_GROUP;
static_assert(GROUP_SIZE % VECTOR_SIZE == 0 && (GROUP_STRIDE == 1 || VECTOR_SIZE == 1),
              "a vector must be in one group");
static_assert(32 % LANES_PER_GROUP == 0 && LANES_PER_GROUP <= VECTORS_PER_GROUP, "every lane must have a vector");

struct GroupLayout {
    u64 group_count;
    FastDivmod groups_per_row;
    i64 input_row_stride, input_channel_stride;
};

// One thread's part of a group.
struct GroupLane {
    // Threads beyond the last group repeat its loads, so that whole warps take part in the shuffles.
    bool is_active;
    u32 lane;
    u64 group, row, first_channel;
    const InputElement* input_row;
    i64 channel_stride;

    DEVICE GroupLane(const InputElement* input, const GroupLayout& layout) {
        group = get_global_thread_index() / LANES_PER_GROUP;
        lane = threadIdx.x % LANES_PER_GROUP;
        is_active = group < layout.group_count;
        row = is_active ? group : layout.group_count - 1;
        const u64 group_in_row = layout.groups_per_row.divmod(row);
        first_channel = group_in_row / GROUP_STRIDE * GROUP_STRIDE * GROUP_SIZE + group_in_row % GROUP_STRIDE;
        input_row = input + i64(row) * layout.input_row_stride;
        channel_stride = layout.input_channel_stride;
    }

    DEVICE bool has_vector(u32 step) const {
        return step + 1 < VECTORS_PER_LANE || step * LANES_PER_GROUP + lane < VECTORS_PER_GROUP;
    }

    // Returns the index within the group of the first element of this thread's vector number `step`.
    DEVICE u32 get_index(u32 step) const { return (step * LANES_PER_GROUP + lane) * VECTOR_SIZE; }

    DEVICE i64 get_channel(u32 step) const { return first_channel + u64(get_index(step)) * GROUP_STRIDE; }

    // Returns zeros if this thread has no vector number `step`.
    DEVICE RegisterVector load_vector(u32 step) const {
        if (!has_vector(step)) return {};
        if constexpr (IS_ALIGNED) {
            return load_registers<VECTOR_SIZE>(input_row + get_channel(step));
        } else {
            return load_strided_registers<VECTOR_SIZE>(input_row + get_channel(step) * channel_stride, channel_stride);
        }
    }
};

// Combines the values of a group's threads. If `combine` is commutative, they all get the same result.
template <class T, class Combine>
DEVICE T combine_lanes(T value, Combine combine) {
    #pragma unroll
    for (int distance = LANES_PER_GROUP / 2; distance > 0; distance /= 2) {
        value = combine(value, __shfl_xor_sync(FULL_WARP_MASK, value, distance));
    }
    return value;
}
