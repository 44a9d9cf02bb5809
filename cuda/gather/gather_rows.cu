// Copies row `indices[i]` of `source` to row i of `output`, or zeros if the index is out of range. `unit_count` is the
// size of `output` in units.
//
// Constants: UNIT_BYTES, the size of one access; INDEX_BYTES.
#include "common/math.cuh"

constexpr int NUM_THREADS = 256;
using Unit = RawBytes<UNIT_BYTES>;

KERNEL(NUM_THREADS)
sparsevox_gather_gather_rows(const Unit* __restrict__ source, u64 source_row_count, FastDivmod units_per_row,
                             const Index* __restrict__ indices, u64 unit_count, Unit* __restrict__ output) {
    // Load the indices.
    const u64 first_unit = u64(blockIdx.x) * NUM_THREADS * GATHER_UNITS_PER_THREAD + threadIdx.x;
    u64 source_rows[GATHER_UNITS_PER_THREAD], columns[GATHER_UNITS_PER_THREAD];
    #pragma unroll
    for (int i = 0; i < GATHER_UNITS_PER_THREAD; i++) {
        u64 row = first_unit + i * NUM_THREADS;
        columns[i] = units_per_row.divmod(row);
        source_rows[i] = first_unit + i * NUM_THREADS < unit_count ? i64(indices[row]) : -1;
    }

    // Issue all loads before the first store.
    Unit values[GATHER_UNITS_PER_THREAD] = {};
    #pragma unroll
    for (int i = 0; i < GATHER_UNITS_PER_THREAD; i++) {
        if (source_rows[i] < source_row_count) values[i] = source[source_rows[i] * units_per_row.divisor + columns[i]];
    }

    #pragma unroll
    for (int i = 0; i < GATHER_UNITS_PER_THREAD; i++) {
        if (first_unit + i * NUM_THREADS < unit_count) output[first_unit + i * NUM_THREADS] = values[i];
    }
}
