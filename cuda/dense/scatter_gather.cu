// Scatters `features` to the strided tensor `dense`, or gathers them from it, with one thread per element. Of rows with
// equal coordinates only the first is copied, and a gather writes zeros to the others. `nodes` is null if all
// coordinates are distinct.
//
// Constants: NUM_DIMS; UNIT_BYTES, the element size; TO_DENSE, which selects the scatter.
#include "map/coord_index.cuh"

using Unit = RawBytes<UNIT_BYTES>;

// In elements.
struct DenseStrides {
    i64 coords[1 + MAX_DIMS], channel;
};

// `inner_size` is the row count if `rows_are_inner`, and otherwise the channel count. The host selects the order that
// coalesces the accesses to `dense`.
KERNEL(256)
sparsevox_dense_scatter_gather(const Site* sites, const __grid_constant__ CoordIndex index, const OccupancyNode* nodes,
                               u64 channel_count, u64 rows_are_inner, FastDivmod inner_size, Unit* features,
                               Unit* dense, DenseStrides strides) {
    u64 outer_index = get_global_thread_index();
    const u64 inner_index = inner_size.divmod(outer_index);
    const u64 row = rows_are_inner ? inner_index : outer_index, channel = rows_are_inner ? outer_index : inner_index;
    if (row >= index.row_count || channel >= channel_count) return;

    // Reject padding and duplicate rows.
    const Site site = sites[row];
    bool is_valid = site.is_within(index.grid);
    if (is_valid && nodes) is_valid = index.get_first_row(nodes, index.find(nodes, site.get_key(index.grid))) == row;

    // Copy the element.
    i64 offset = channel * strides.channel;
    #pragma unroll
    for (int axis = 0; axis <= NUM_DIMS; axis++) offset += site.coords[axis] * strides.coords[axis];
    if (!TO_DENSE) {
        features[row * channel_count + channel] = is_valid ? dense[offset] : Unit{};
    } else if (is_valid) {
        dense[offset] = features[row * channel_count + channel];
    }
}
