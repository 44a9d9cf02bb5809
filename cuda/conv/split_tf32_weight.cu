// Splits the `row_length` f32 values of each output channel of `weight` for 3xTF32. A row of `parts` has their high
// parts, followed by their low parts.
#include "common/thread.cuh"
#include "ptx/convert.cuh"

KERNEL(256)
sparsevox_conv_split_tf32_weight(const u32* __restrict__ weight, u64 element_count, u64 row_length,
                                 u32* __restrict__ parts) {
    const u64 index = get_global_thread_index();
    if (index >= element_count) return;

    // A value that is not finite is entirely in its high part.
    const u32 bits = weight[index];
    const bool is_finite = isfinite(__uint_as_float(bits));
    u32* high_part = parts + index + index / row_length * row_length;
    high_part[0] = is_finite ? get_tf32_high_part(bits) : bits;
    high_part[row_length] = is_finite ? get_tf32_low_part(bits) : 0;
}
