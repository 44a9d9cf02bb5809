// Copies the first `*row_count_pointer` rows of `source` to `output` from row `*start_pointer` on, or from row 0 if
// that pointer is null, with one thread per unit. It omits rows beyond either capacity, and writes the sum of both
// counts, at most `capacity`, to `*end_pointer`.
//
// Constants: UNIT_BYTES, the size of one access.
#include "common/thread.cuh"

using Unit = RawBytes<UNIT_BYTES>;

KERNEL(256)
sparsevox_engine_append_rows(const Unit* __restrict__ source, u64 source_capacity, const u32* row_count_pointer,
                             u64 units_per_row, const u32* start_pointer, Unit* __restrict__ output, u64 capacity,
                             u32* end_pointer) {
    const u64 unit = get_global_thread_index(), row_count = min(u64(*row_count_pointer), source_capacity);
    const u64 start = start_pointer ? *start_pointer : 0, output_unit = start * units_per_row + unit;
    if (unit < row_count * units_per_row && output_unit < capacity * units_per_row) output[output_unit] = source[unit];
    if (unit == 0) *end_pointer = min(start + row_count, capacity);
}
