// Converts computed indices to packed int32 values, with one thread per row.
//
// If NUM_DIMS is 0, a row is one index below `*bound_pointer`, or below `grid.sizes[0]` if that pointer is null, and
// a negative index counts from that bound. Otherwise a row is a site of `grid`.
//
// The rows from `*row_count_pointer` on are padding, and become -1. So does a row that is out of bounds, which also
// sets
// `*has_invalid_index`. `row_count_pointer` is null if there is no padding.
//
// Constants: NUM_DIMS, which may be 0; INDEX_BYTES.
#include "common/thread.cuh"

// As `Grid` in `map/site.cuh`.
struct Bounds {
    u32 sizes[1 + MAX_DIMS];
};

KERNEL(256)
sparsevox_engine_resolve_indices(const Index* __restrict__ source, u64 capacity, const u32* row_count_pointer,
                                 const u32* bound_pointer, Bounds grid, u32* __restrict__ output,
                                 u32* has_invalid_index) {
    const u64 row = get_global_thread_index();
    if (row >= capacity) return;

    // Load and check the row.
    const bool is_padding = row_count_pointer && row >= *row_count_pointer;
    bool is_valid = !is_padding;
    i64 values[1 + NUM_DIMS] = {};
    #pragma unroll
    for (int column = 0; column <= NUM_DIMS; column++) {
        const i64 bound = bound_pointer ? *bound_pointer : grid.sizes[column];
        if (!is_padding) values[column] = source[row * (1 + NUM_DIMS) + column];
        if (NUM_DIMS == 0 && values[column] < 0) values[column] += bound;
        is_valid &= values[column] >= 0 && values[column] < bound;
    }

    if (!is_valid && !is_padding) *has_invalid_index = 1;
    #pragma unroll
    for (int column = 0; column <= NUM_DIMS; column++)
        output[row * (1 + NUM_DIMS) + column] = is_valid ? u32(values[column]) : INVALID_INDEX;
}
