// The mapping from points to grid cells, which `src/voxelize/grid.rs` describes.
//
// Constants: DTYPE, of the points; NUM_DIMS.
#pragma once
#include "common/thread.cuh"

// The points are a contiguous [point_count][column_count] tensor. Per-axis arrays begin with x.
struct VoxelizeParams {
    double range_min[MAX_DIMS], voxel_size[MAX_DIMS];
    u32 grid_size[MAX_DIMS], point_count, padding;
    u64 column_count;
    u64 invalid_key;  // The number of cells, which is also the key of an out-of-range point.

    // Returns INVALID_INDEX if the coordinate is negative, too large for an `int`, or NaN.
    DEVICE u32 get_cell_coord(const Element* points, u32 point, int axis) const {
        Element coord = (points[point * column_count + axis] - Element(range_min[axis])) / Element(voxel_size[axis]);
        return coord >= 0 && coord < Element(1u << 31) ? u32(coord) : INVALID_INDEX;
    }

    // Returns the row-major index of the point's cell, with x as the innermost axis.
    DEVICE u64 get_key(const Element* points, u32 point) const {
        u64 key = 0;
        bool is_inside = true;
        #pragma unroll
        for (int axis = NUM_DIMS - 1; axis >= 0; axis--) {
            u32 coord = get_cell_coord(points, point, axis);
            is_inside &= coord < grid_size[axis];
            key = key * grid_size[axis] + coord;
        }
        return is_inside ? key : invalid_key;
    }
};
