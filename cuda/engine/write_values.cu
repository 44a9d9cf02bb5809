// Copies the first `count` of `values` to `destination`, in one block. Unlike a copy from host memory, a graph that
// captures this launch keeps the values.
#include "common/types.cuh"

struct Values {
    u32 elements[MAX_WRITTEN_VALUES];
};

KERNEL(MAX_WRITTEN_VALUES)
sparsevox_engine_write_values(const __grid_constant__ Values values, u64 count, u32* destination) {
    if (threadIdx.x < count) destination[threadIdx.x] = values.elements[threadIdx.x];
}
