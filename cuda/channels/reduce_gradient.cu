// The gradient of `channels/reduce.cu`, with one thread for each element of `output`. An element receives its group's
// `gradient` divided by `divisor`. If `selected_indices` is not null, only the element at that index of a group does.
//
// Constants: DTYPE.
#include "common/convert.cuh"
#include "common/math.cuh"
#include "common/thread.cuh"

KERNEL(256)
sparsevox_channels_reduce_gradient(const Element* __restrict__ gradient, const i64* __restrict__ selected_indices,
                                   double divisor, FastDivmod group_size, FastDivmod group_stride, u64 element_count,
                                   Element* __restrict__ output) {
    u64 outer_index = get_global_thread_index();
    if (outer_index >= element_count) return;
    const u64 inner_index = group_stride.divmod(outer_index);
    const u64 index_in_group = group_size.divmod(outer_index);
    const u64 group = outer_index * group_stride.divisor + inner_index;

    const bool is_selected = !selected_indices || selected_indices[group] == index_in_group;
    output[get_global_thread_index()] =
        from_accumulator<Element>(is_selected ? to_accumulator(gradient[group]) / Accum(divisor) : 0);
}
