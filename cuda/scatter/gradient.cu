// The gradient of a scatter mean or maximum, in two passes with one thread per source element.
//
// The COUNT_PASS fills the zeroed `counters`: for a mean with the source row count of each target row, and for a
// maximum with the bit-inverted lowest source row that equals each element of `maxima`. The second pass writes
// `output`.
//
// Constants: DTYPE, INDEX_BYTES, REDUCTION, COUNT_PASS; VECTOR_SIZE, which must be 1.
#include "common/reducer.cuh"

static_assert(REDUCTION == MEAN || REDUCTION == MAX, "the gradient of a sum is a gather");
static_assert(VECTOR_SIZE == 1, "each thread processes one element");

KERNEL(256)
sparsevox_scatter_gradient(const Element* source, const Index* indices, u64 source_row_count, FastDivmod channel_count,
                           const Element* maxima, const Element* gradient, u64 target_row_count, u32* counters,
                           Element* output) {
    const u64 source_offset = get_global_thread_index();
    u64 source_row = source_offset;
    const u64 channel = channel_count.divmod(source_row);
    if (source_row >= source_row_count) return;
    const u64 target_row = i64(indices[source_row]), target_offset = target_row * channel_count.divisor + channel;

    if constexpr (COUNT_PASS) {
        if (target_row >= target_row_count) return;
        if (REDUCTION == MEAN && channel == 0) atomicAdd(&counters[target_row], 1);
        if (REDUCTION == MAX && to_accumulator(source[source_offset]) == to_accumulator(maxima[target_offset])) {
            atomicMax(&counters[target_offset], ~u32(source_row));
        }
    } else {
        Accum value = 0;
        if (target_row < target_row_count && REDUCTION == MEAN)
            value = to_accumulator(gradient[target_offset]) / counters[target_row];
        if (target_row < target_row_count && REDUCTION == MAX && counters[target_offset] == ~u32(source_row)) {
            value = to_accumulator(gradient[target_offset]);
        }
        output[source_offset] = from_accumulator<Element>(value);
    }
}
