// Copies `unit_count` units between arbitrary strided layouts. Adjacent threads differ in the innermost axis.
//
// Constants: UNIT_BYTES, RANK, UNITS_PER_THREAD; USE_64BIT_INDEX, if an offset can exceed the range of `int`.
#include "copy/axes.cuh"

constexpr int NUM_THREADS = 256;
using UnitIndex = conditional_t<USE_64BIT_INDEX, u64, u32>;
using Offset = conditional_t<USE_64BIT_INDEX, i64, int>;

KERNEL(NUM_THREADS)
sparsevox_copy_strided(const u8* source, i64 source_byte_offset, u8* destination, i64 destination_byte_offset,
                       CopyAxes layout, u64 unit_count) {
    const UnitIndex first_unit = UnitIndex(blockIdx.x) * NUM_THREADS * UNITS_PER_THREAD + threadIdx.x,
                    last_unit = unit_count - 1;

    // Issue all loads. Out-of-range indices are clamped to `last_unit`, so that no load depends on a branch.
    Unit values[UNITS_PER_THREAD];
    Offset destination_offsets[UNITS_PER_THREAD] = {};
    #pragma unroll
    for (int i = 0; i < UNITS_PER_THREAD; i++) {
        Offset source_offset = 0;
        layout.add_offsets<RANK>(min(first_unit + i * NUM_THREADS, last_unit), source_offset, destination_offsets[i]);
        values[i] = reinterpret_cast<const Unit*>(source + source_byte_offset)[source_offset];
    }

    // Store the units that are in range.
    #pragma unroll
    for (int i = 0; i < UNITS_PER_THREAD; i++) {
        if (first_unit + i * NUM_THREADS <= last_unit) {
            reinterpret_cast<Unit*>(destination + destination_byte_offset)[destination_offsets[i]] = values[i];
        }
    }
}
