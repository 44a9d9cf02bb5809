// Writes the `coords`, `point_counts` and `features` of `voxel_count` voxels, with one thread per feature element.
// `features` is [voxel_count][slots_per_voxel][columns_per_slot]. Each row of `coords` begins with `batch_index` if
// `batch_column_count` is 1.
//
// If `segment_counts` is not null, it is the readback of `voxelize/assign_voxel_ids.cu`, and `voxel_count` is a
// capacity.
//
// Constants: those of `voxelize/params.cuh`, FEATURE_MODE.
#include "common/math.cuh"
#include "voxelize/params.cuh"

// The first three mirror the host's `Features`.
enum FeatureMode { MEAN, ZERO_PADDED, MEAN_PADDED, NO_FEATURES };
static_assert(NO_FEATURES == VOXELIZE_NO_FEATURES, "the host must select the same mode");

KERNEL(256)
sparsevox_voxelize_write_voxels(const Element* __restrict__ points, const __grid_constant__ VoxelizeParams params,
                                const uint2* __restrict__ pairs, const u32* __restrict__ segment_offsets,
                                u64 voxel_count, FastDivmod slots_per_voxel, FastDivmod columns_per_slot,
                                u64 max_points, u64 batch_column_count, u64 batch_index, Element* features, int* coords,
                                int* point_counts, const u32* segment_counts, u64 max_voxels) {
    u64 voxel = get_global_thread_index();
    const u64 column = columns_per_slot.divmod(voxel), slot = slots_per_voxel.divmod(voxel);
    if (voxel >= voxel_count) return;

    // Mark the unused capacity as padding rows.
    if (segment_counts && (voxel >= segment_counts[0] - (segment_counts[1] > 0) || voxel >= max_voxels)) {
        if (column == 0 && slot == 0) coords[voxel * (batch_column_count + NUM_DIMS)] = -1;
        return;
    }

    // The voxel's first thread writes its point count and its coordinates, with x last.
    const uint2* voxel_pairs = pairs + segment_offsets[voxel];
    const u32 point_count = min(u64(segment_offsets[voxel + 1] - segment_offsets[voxel]), max_points);
    if (column == 0 && slot == 0) {
        point_counts[voxel] = point_count;
        int* row = coords + voxel * (batch_column_count + NUM_DIMS);
        if (batch_column_count) *row++ = batch_index;
        #pragma unroll
        for (int axis = 0; axis < NUM_DIMS; axis++)
            row[NUM_DIMS - 1 - axis] = params.get_cell_coord(points, voxel_pairs[0].y, axis);
    }

    // Write a point's value, the mean, or zero.
    if constexpr (FEATURE_MODE != NO_FEATURES) {
        Element value = 0;
        if (FEATURE_MODE != MEAN && slot < point_count) {
            value = points[voxel_pairs[slot].y * params.column_count + column];
        } else if (FEATURE_MODE != ZERO_PADDED) {
            double sum = 0;
            #pragma unroll 4
            for (u32 i = 0; i < point_count; i++) sum += points[voxel_pairs[i].y * params.column_count + column];
            value = sum / point_count;
        }
        features[get_global_thread_index()] = value;
    }
}
