// Writes the sites of `index` in ascending key order, and pads them to `index.row_count` rows. A block processes
// `leaves_per_thread` leaves for each thread, up to DECODE_MAX_LEAVES_PER_THREAD. `shape` is the shape of the grid.
//
// Constants: NUM_DIMS.
#include "map/coord_index.cuh"

constexpr int NUM_THREADS = 256;

DEVICE void decode_leaf(const CoordIndex& index, const OccupancyNode* nodes, const Vector<FastDivmod, MAX_DIMS>& shape,
                        u32 leaf_index, Site* sites) {
    const u32 leaf_level = index.level_count - 1;
    OccupancyNode leaf = index.get_level(nodes, leaf_level)[leaf_index];

    // Reconstruct the key of the leaf's first cell, 5 bits per level, from the leaf to the root.
    u32 node_index = leaf_index, shift = 5;
    u64 first_key = 0;
    for (int level = leaf_level - 1; level >= 0; level--, shift += 5) {
        // Find the parent by 4-ary search, which has half as many dependent loads as a binary search.
        const OccupancyNode* level_nodes = nodes + index.level_offsets[level];
        u32 parent = 0, node_count = index.get_node_count(level);
        for (u32 step = 1u << (31 - __clz(node_count) & ~1); step; step /= 4) {
            u32 step_count = 0;
            #pragma unroll
            for (u64 i = 1; i < 4; i++)
                step_count +=
                    parent + i * step < node_count && level_nodes[parent + i * step].prefix_count <= node_index;
            parent += step_count * step;
        }

        // Select the parent's bit whose rank is `node_index`.
        first_key |= u64(__fns(level_nodes[parent].bits, 0, node_index - level_nodes[parent].prefix_count + 1) & 31)
                     << shift;
        node_index = parent;
    }
    first_key |= u64(node_index) << shift;

    // Write one site per set bit. A key is decoded only when the last coordinate overflows, as it does initially.
    Site site;
    site.coords[NUM_DIMS] = index.grid.shape[NUM_DIMS - 1];
    for (u32 previous_bit = 0; leaf.bits && leaf.prefix_count < index.row_count; leaf.bits &= leaf.bits - 1) {
        const u32 bit = __ffs(leaf.bits) - 1;
        site.coords[NUM_DIMS] += bit - previous_bit;
        previous_bit = bit;
        if (site.coords[NUM_DIMS] >= index.grid.shape[NUM_DIMS - 1]) {
            u64 key = first_key + bit;
            #pragma unroll
            for (int axis = NUM_DIMS - 1; axis >= 0; axis--) site.coords[1 + axis] = shape[axis].divmod(key);
            site.coords[0] = key;
        }
        sites[leaf.prefix_count++] = site;
    }
}

KERNEL(NUM_THREADS)
sparsevox_map_decode_coords(const __grid_constant__ CoordIndex index, const OccupancyNode* __restrict__ nodes,
                            Vector<FastDivmod, MAX_DIMS> shape, u64 leaves_per_thread, Site* __restrict__ sites) {
    __shared__ u32 occupied_leaves[NUM_THREADS * DECODE_MAX_LEAVES_PER_THREAD], occupied_count;
    if (threadIdx.x == 0) occupied_count = 0;
    __syncthreads();

    // Load the leaves.
    const OccupancyLevel leaves = index.get_level(nodes, index.level_count - 1);
    const OccupancyNode last_leaf = leaves[leaves.node_count - 1];
    const u32 first_leaf = blockIdx.x * NUM_THREADS * u32(leaves_per_thread) + threadIdx.x;
    u32 bits[DECODE_MAX_LEAVES_PER_THREAD];
    #pragma unroll
    for (u32 i = 0; i < DECODE_MAX_LEAVES_PER_THREAD; i++)
        bits[i] = leaves[i < u32(leaves_per_thread) ? first_leaf + i * NUM_THREADS : INVALID_INDEX].bits;

    // List the occupied ones, which in a root level are few, so that whole warps decode them.
    #pragma unroll
    for (u32 i = 0; i < DECODE_MAX_LEAVES_PER_THREAD; i++) {
        if (bits[i]) occupied_leaves[atomicAdd(&occupied_count, 1)] = first_leaf + i * NUM_THREADS;
    }
    __syncthreads();
    for (u32 i = threadIdx.x; i < occupied_count; i += NUM_THREADS)
        decode_leaf(index, nodes, shape, occupied_leaves[i], sites);

    // Write the padding rows, which follow the sites of the last leaf.
    for (u64 row = get_global_thread_index() + last_leaf.prefix_count + __popc(last_leaf.bits); row < index.row_count;
         row += u64(gridDim.x) * NUM_THREADS)
        sites[row] = Site::make_padding();
}
