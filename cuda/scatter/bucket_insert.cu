// Inserts each source row i into the bucket of `indices[i]`, in an undefined order. An index of -1 is skipped. Sets
// `readback[0]` for any other index outside [0, target_row_count), and `readback[1]` if a bucket exceeds `capacity`.
//
// Constants: INDEX_BYTES.
#include "scatter/buckets.cuh"

KERNEL(512)
sparsevox_scatter_bucket_insert(const Index* indices, u64 source_row_count, BucketHeader* headers,
                                u32* overflow_entries, u64 target_row_count, u64 capacity, u32* readback) {
    const u64 source_row = get_global_thread_index();
    if (source_row >= source_row_count) return;

    // Check the index.
    const i64 target_row = indices[source_row];
    if (u64(target_row) >= target_row_count) {
        if (target_row != -1) headers[target_row_count].count = readback[0] = 1;
        return;
    }

    // Reserve an entry and store the row.
    const u32 rank = atomicAdd(reinterpret_cast<u64*>(headers + target_row), source_row << 32 | 1);
    if (rank && rank < INLINE_CAPACITY) headers[target_row].entries[rank - 1] = source_row;
    if (rank >= INLINE_CAPACITY && rank < capacity)
        overflow_entries[(rank - INLINE_CAPACITY) * target_row_count + target_row] = source_row;
    if (rank == capacity) headers[target_row_count].count = readback[1] = 1;
}
