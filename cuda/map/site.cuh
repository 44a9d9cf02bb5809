// The coordinates of a site in a grid with NUM_DIMS spatial axes.
#pragma once
#include "common/math.cuh"

struct Grid {
    u32 batch_size, shape[MAX_DIMS];
};

#ifdef NUM_DIMS
static_assert(NUM_DIMS >= 1 && NUM_DIMS <= MAX_DIMS, "Grid must hold every axis");

// The batch index, followed by the spatial coordinates. A padding row has INVALID_INDEX as its batch index.
struct alignas(get_alignment(4 * (1 + NUM_DIMS), 16)) Site {
    u32 coords[1 + NUM_DIMS];

    DEVICE static Site make_padding() {
        Site site;
        #pragma unroll
        for (int axis = 0; axis <= NUM_DIMS; axis++) site.coords[axis] = INVALID_INDEX;
        return site;
    }

    DEVICE bool is_within(const Grid& grid) const {
        bool is_inside = coords[0] < grid.batch_size;
        #pragma unroll
        for (int axis = 0; axis < NUM_DIMS; axis++) is_inside &= coords[1 + axis] < grid.shape[axis];
        return is_inside;
    }

    // Returns the row-major index of the site's cell.
    DEVICE u64 get_key(const Grid& grid) const {
        u64 key = coords[0];
        #pragma unroll
        for (int axis = 0; axis < NUM_DIMS; axis++) key = key * grid.shape[axis] + coords[1 + axis];
        return key;
    }
};
#endif
