// Each block writes the minimum and then the maximum of each column of its rows of signed coordinates to `partials`.
//
// Constants: NUM_DIMS.
#include "common/thread.cuh"
#include "map/site.cuh"

KERNEL(256)
sparsevox_map_reduce_bounds(const Site* __restrict__ sites, u64 row_count, Site* __restrict__ partials) {
    // Every thread starts from the first row, which changes no bound.
    __shared__ Site bounds[2];
    Site minimum = sites[0], maximum = minimum;
    if (threadIdx.x < 2) bounds[threadIdx.x] = minimum;
    __syncthreads();

    #pragma unroll 4
    for (u64 row = get_global_thread_index(); row < row_count; row += u64(gridDim.x) * blockDim.x) {
        const Site site = sites[row];
        #pragma unroll
        for (int column = 0; column <= NUM_DIMS; column++) {
            minimum.coords[column] = min(int(minimum.coords[column]), int(site.coords[column]));
            maximum.coords[column] = max(int(maximum.coords[column]), int(site.coords[column]));
        }
    }

    #pragma unroll
    for (int column = 0; column <= NUM_DIMS; column++) {
        atomicMin(reinterpret_cast<int*>(&bounds[0].coords[column]), int(minimum.coords[column]));
        atomicMax(reinterpret_cast<int*>(&bounds[1].coords[column]), int(maximum.coords[column]));
    }
    __syncthreads();
    if (threadIdx.x < 2) partials[2 * blockIdx.x + threadIdx.x] = bounds[threadIdx.x];
}
