// If `readback` is not null, sets it for an index outside [-1, target_row_count). If `pairs` is not null, writes
// (indices[i], i) to it, with the key `target_row_count` for an index that selects no row.
//
// Constants: INDEX_BYTES.
#include "common/thread.cuh"

KERNEL(1024)
sparsevox_scatter_write_sort_keys(const Index* indices, u64 source_row_count, u64 target_row_count, uint2* pairs,
                                  u32* readback) {
    const u64 source_row = get_global_thread_index();
    if (source_row >= source_row_count) return;

    const i64 target_row = indices[source_row];
    if (readback && (target_row < -1 || target_row >= i64(target_row_count))) readback[0] = 1;
    if (pairs) pairs[source_row] = {u32(min(u64(target_row), target_row_count)), u32(source_row)};
}
