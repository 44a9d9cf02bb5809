// Writes the batch index of each row of a dense node, whose grids have `cell_count` cells, with one thread per row.
#include "common/math.cuh"
#include "common/thread.cuh"

KERNEL(256)
sparsevox_engine_write_sample_indices(u64 row_count, FastDivmod cell_count, u32* indices) {
    const u64 row = get_global_thread_index();
    if (row >= row_count) return;
    u64 sample = row;
    cell_count.divmod(sample);
    indices[row] = sample;
}
