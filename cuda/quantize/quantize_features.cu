// Multiplies `element_count` values by `multiplier`, and converts them to 8 bits, with QUANTIZE_VECTOR_SIZE values per
// thread.
//
// Constants: DTYPE and OUTPUT_DTYPE.
#include "common/convert.cuh"
#include "common/quantize.cuh"
#include "common/thread.cuh"

template <int Size>
DEVICE void quantize_vector(const Element* source, float multiplier, u8* output) {
    auto values = to_accumulator(Vector<Element, Size>(*reinterpret_cast<const Vector<Element, Size>*>(source)));
    *reinterpret_cast<RawBytes<Size>*>(output) = quantize<ElementType<OUTPUT_DTYPE>>(values, multiplier);
}

KERNEL(256)
sparsevox_quantize_quantize_features(const Element* source, u64 element_count, float multiplier, u8* output) {
    const u64 start = QUANTIZE_VECTOR_SIZE * get_global_thread_index();
    if (start + QUANTIZE_VECTOR_SIZE <= element_count) {
        quantize_vector<QUANTIZE_VECTOR_SIZE>(source + start, multiplier, output + start);
    } else {
        // The last vector is incomplete.
        for (u64 i = start; i < element_count; i++) quantize_vector<1>(source + i, multiplier, output + i);
    }
}
