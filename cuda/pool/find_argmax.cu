// Finds the row of `values` that has the maximum of each channel among an output row's neighbors in a table, with one
// thread per vector of a slot. The first tap wins a tie, a NaN exceeds every number, and -1 means no neighbor.
//
// Constants: DTYPE, VECTOR_SIZE.
#include "common/vectorized.cuh"
#include "pool/neighbors.cuh"

KERNEL(256)
sparsevox_pool_find_argmax(const StorageVector* __restrict__ values, u64 value_row_count, FastDivmod vectors_per_row,
                           const u32* __restrict__ entries, const u32* row_permutation, const u32* tap_masks,
                           u64 tap_count, u64 row_count, int* __restrict__ argmax) {
    u64 slot = get_global_thread_index();
    const u64 column = vectors_per_row.divmod(slot);
    if (slot >= row_count || row_permutation[slot] >= row_count) return;

    AccumulatorVector maxima = {};
    int maximum_rows[VECTOR_SIZE];
    #pragma unroll
    for (int i = 0; i < VECTOR_SIZE; i++) maximum_rows[i] = -1;

    for_each_entry(entries, tap_masks, tap_count, row_count, slot, [&](u64 neighbor) {
        if (neighbor >= value_row_count) return;
        const AccumulatorVector value = load_accumulator(values + neighbor * vectors_per_row.divisor + column);
        #pragma unroll
        for (int i = 0; i < VECTOR_SIZE; i++) {
            if (maximum_rows[i] < 0 || (maxima[i] == maxima[i] && !(value[i] <= maxima[i]))) {
                maxima[i] = value[i];
                maximum_rows[i] = neighbor;
            }
        }
    });

    const u64 offset = (u64(row_permutation[slot]) * vectors_per_row.divisor + column) * VECTOR_SIZE;
    #pragma unroll
    for (int i = 0; i < VECTOR_SIZE; i++) argmax[offset + i] = maximum_rows[i];
}
