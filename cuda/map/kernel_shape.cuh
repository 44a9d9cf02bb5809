// The taps of a convolution kernel with NUM_DIMS axes of sizes KERNEL_SIZE_0 to KERNEL_SIZE_3. Unused axes have size 1.
#pragma once
#include "common/math.cuh"

static_assert(MAX_DIMS == 4, "per-axis constants have four values");

__device__ constexpr int select_by_axis(int axis, int value_0, int value_1, int value_2, int value_3) {
    return axis == 0 ? value_0 : axis == 1 ? value_1 : axis == 2 ? value_2 : axis == 3 ? value_3 : 1;
}

__device__ constexpr int get_kernel_size(int axis) {
    return select_by_axis(axis, KERNEL_SIZE_0, KERNEL_SIZE_1, KERNEL_SIZE_2, KERNEL_SIZE_3);
}

// Returns the product of the kernel sizes of `axis` and all subsequent axes.
__device__ constexpr int count_taps_from(int axis) {
    return get_kernel_size(axis) * get_kernel_size(axis + 1) * get_kernel_size(axis + 2) * get_kernel_size(axis + 3);
}

// The taps of a run read consecutive cells along the last axis, so one lookup serves all of them. Only the windows of
// `map/window.cuh` have runs.
#ifdef IS_TRANSPOSED
constexpr bool HAS_RUNS = !IS_TRANSPOSED && get_kernel_size(NUM_DIMS - 1) <= 9 &&
                          select_by_axis(NUM_DIMS - 1, DILATION_0, DILATION_1, DILATION_2, DILATION_3) == 1;
#else
constexpr bool HAS_RUNS = false;
#endif
constexpr int RUN_LENGTH = HAS_RUNS ? get_kernel_size(NUM_DIMS - 1) : 1;

// A tap group, which one thread looks up at once, spans the axes from FIRST_GROUP_AXIS. It has at most 9 runs.
constexpr int MAX_TAPS_PER_GROUP = constexpr_min(9 * RUN_LENGTH, 32);
constexpr int FIRST_GROUP_AXIS = count_taps_from(0) <= MAX_TAPS_PER_GROUP   ? 0
                                 : count_taps_from(1) <= MAX_TAPS_PER_GROUP ? 1
                                 : count_taps_from(2) <= MAX_TAPS_PER_GROUP ? 2
                                 : count_taps_from(3) <= MAX_TAPS_PER_GROUP ? 3
                                                                            : 4;
constexpr int NUM_TAPS = count_taps_from(0);
constexpr int TAPS_PER_GROUP = count_taps_from(FIRST_GROUP_AXIS), NUM_TAP_GROUPS = NUM_TAPS / TAPS_PER_GROUP;

// Returns the tap by which a submanifold convolution reads a row's own site.
__device__ constexpr int get_center_tap() {
    int tap = 0;
    for (int axis = 0; axis < NUM_DIMS; axis++) tap += get_kernel_size(axis) / 2 * count_taps_from(axis + 1);
    return tap;
}

// Returns the kernel coordinate on `axis` of tap `index_in_group` of `tap_group`.
DEVICE u32 get_tap_coord(int axis, u32 tap_group, int index_in_group) {
    return (axis < FIRST_GROUP_AXIS ? tap_group / (count_taps_from(axis + 1) / TAPS_PER_GROUP)
                                    : index_in_group / count_taps_from(axis + 1)) %
           get_kernel_size(axis);
}

// The bits that each tap sets in a row's sort key. With at most SORT_KEY_BITS taps, the key is the tap mask. Otherwise
// it has three fields, ordered so that sorting by any number of leading bytes groups similar rows:
//   1. two bits per axis for the sides that have a neighbor, which indicate the orientation of the surface;
//   2. the tap mask folded about the center tap, by increasing distance from it;
//   3. 8 bits for the first half of the tap mask, in the same order.
struct TapSortKeys {
    u32 bits[NUM_TAPS] = {};

    __device__ constexpr TapSortKeys() {
        constexpr int FOLDED_BITS = SORT_KEY_BITS - 2 * NUM_DIMS - 8;
        static_assert(FOLDED_BITS > 0, "the key must hold all three fields");

        for (int tap = 0; tap < NUM_TAPS; tap++) {
            // The center tap has distance -1, and sets no bit of a folded key.
            const int distance = tap < NUM_TAPS / 2 ? NUM_TAPS / 2 - 1 - tap : tap - (NUM_TAPS + 1) / 2;
            if (NUM_TAPS <= SORT_KEY_BITS) bits[tap] = 1u << tap;
            if (NUM_TAPS <= SORT_KEY_BITS || distance < 0) continue;

            // Fields 2 and 3.
            bits[tap] = 1u << 8 + FOLDED_BITS - 1 - 2 * distance * FOLDED_BITS / NUM_TAPS |
                        (tap < NUM_TAPS / 2) << 7 - 2 * distance * 8 / NUM_TAPS;

            // Field 1.
            for (int axis = 0; axis < NUM_DIMS; axis++) {
                int offset =
                    2 * (tap / count_taps_from(axis + 1) % get_kernel_size(axis)) - (get_kernel_size(axis) - 1);
                bits[tap] |= (offset < 0 ? 2u : offset > 0 ? 1u : 0u) << SORT_KEY_BITS - 2 - 2 * axis;
            }
        }
    }
};
