// Casts `element_count` float32 values to `Element`, with CAST_VECTOR_SIZE values per thread.
//
// Constants: DTYPE.
#include "common/convert.cuh"
#include "common/thread.cuh"

KERNEL(256)
sparsevox_elementwise_cast(const float* source, u64 element_count, Element* output) {
    const u64 index = get_global_thread_index();
    if (CAST_VECTOR_SIZE * index + CAST_VECTOR_SIZE <= element_count) {
        const auto values = reinterpret_cast<const Vector<float, CAST_VECTOR_SIZE>*>(source)[index];
        reinterpret_cast<Vector<Element, CAST_VECTOR_SIZE>*>(output)[index] = from_accumulator<Element>(values);
    } else {
        // The last vector is incomplete.
        for (u64 i = CAST_VECTOR_SIZE * index; i < element_count; i++) output[i] = from_accumulator<Element>(source[i]);
    }
}
