// The neighbors of a site under a convolution window. On each axis, kernel coordinate r maps `coord` to
//
//   coord * stride - padding + r * dilation,  or if IS_TRANSPOSED to  (coord + padding - r * dilation) / stride.
//
// Constants: those of `map/kernel_shape.cuh`, STRIDE_0 to STRIDE_3, DILATION_0 to DILATION_3, IS_TRANSPOSED.
#pragma once
#include "map/kernel_shape.cuh"
#include "map/site.cuh"

__device__ constexpr u32 get_stride(int axis) { return select_by_axis(axis, STRIDE_0, STRIDE_1, STRIDE_2, STRIDE_3); }

__device__ constexpr u32 get_dilation(int axis) {
    return select_by_axis(axis, DILATION_0, DILATION_1, DILATION_2, DILATION_3);
}

struct Window {
    u32 padding[MAX_DIMS];

    // Returns the neighbor's coordinate on `axis`. A negative or fractional result is outside every grid.
    DEVICE u32 apply_offset(const Site& site, int axis, u32 tap_coord) const {
        if constexpr (IS_TRANSPOSED) {
            u32 dividend = site.coords[1 + axis] + padding[axis] - tap_coord * get_dilation(axis);
            return int(dividend) >= 0 && dividend % get_stride(axis) == 0 ? dividend / get_stride(axis) : INVALID_INDEX;
        } else {
            return site.coords[1 + axis] * get_stride(axis) - padding[axis] + tap_coord * get_dilation(axis);
        }
    }

    DEVICE Site get_neighbor(const Site& site, u32 tap_group, int index_in_group) const {
        Site neighbor = {{site.coords[0]}};
        #pragma unroll
        for (int axis = 0; axis < NUM_DIMS; axis++)
            neighbor.coords[1 + axis] = apply_offset(site, axis, get_tap_coord(axis, tap_group, index_in_group));
        return neighbor;
    }

    // Calls `visit(key)` for each neighbor of `site` within `bounds`, with its key in `grid`, which is at least as
    // large. `key_prefix` is the key of the axes before `Axis`.
    template <int Axis = 0, class Visit>
    DEVICE void for_each_neighbor(const Site& site, const Grid& grid, const Grid& bounds, u64 key_prefix,
                                  Visit visit) const {
        if constexpr (Axis == NUM_DIMS) {
            visit(key_prefix);
        } else {
            // In a transposed window without dilation, only every stride-th tap has an integer result.
            constexpr u32 TAP_STEP = IS_TRANSPOSED && get_dilation(Axis) == 1 ? get_stride(Axis) : 1;
            constexpr int NUM_ITERATIONS = ceil_div(get_kernel_size(Axis), TAP_STEP);
            constexpr int UNROLL_FACTOR = count_taps_from(Axis) <= 27 ? NUM_ITERATIONS : 1;

            #pragma unroll UNROLL_FACTOR
            for (int i = 0; i < NUM_ITERATIONS; i++) {
                const u32 tap_coord = (site.coords[1 + Axis] + padding[Axis]) % TAP_STEP + i * TAP_STEP;
                const u32 coord = apply_offset(site, Axis, tap_coord);
                if (tap_coord < get_kernel_size(Axis) && coord < bounds.shape[Axis]) {
                    for_each_neighbor<Axis + 1>(site, grid, bounds, key_prefix * grid.shape[Axis] + coord, visit);
                }
            }
        }
    }
};
