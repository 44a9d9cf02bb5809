// Reduces the rows of `values` over each output row's neighbors in a table, with one thread per vector of a slot.
//
// Constants: DTYPE, VECTOR_SIZE; POOL_MODE, which is a `Reduction` or one of the gradient modes below.
#include "common/reducer.cuh"
#include "pool/neighbors.cuh"

// Divides each row of `values` by its neighbor count: the first step of the gradient of average pooling.
constexpr int DIVIDE_BY_COUNT = POOL_DIVIDE_BY_COUNT;

// Sums `values` over the neighbors whose `maxima` equal the row's `inputs`: the gradient of max pooling. Row
// `input_row_count + i` is an overflow row, which stands for row `overflow_rows[i]`.
constexpr int MAX_GRADIENT = POOL_MAX_GRADIENT;

// Like MAX_GRADIENT, but over the neighbors whose `argmax` is the row.
constexpr int ARGMAX_GRADIENT = POOL_ARGMAX_GRADIENT;

constexpr bool IS_MAX_GRADIENT = POOL_MODE == MAX_GRADIENT || POOL_MODE == ARGMAX_GRADIENT;

KERNEL(256)
sparsevox_pool_reduce_neighbors(const StorageVector* __restrict__ values, u64 value_row_count,
                                FastDivmod vectors_per_row, const u32* __restrict__ entries, const u32* row_permutation,
                                const u32* tap_masks, u64 tap_count, u64 row_count, const StorageVector* inputs,
                                const StorageVector* maxima, const u32* argmax, u64 input_row_count,
                                const u32* overflow_rows, StorageVector* __restrict__ output) {
    u64 slot = get_global_thread_index();
    const u64 column = vectors_per_row.divmod(slot);
    if (slot >= row_count || row_permutation[slot] >= row_count) return;
    const u64 row = row_permutation[slot];

    // Load the row's forward input.
    const u64 input_row = IS_MAX_GRADIENT && row >= input_row_count ? overflow_rows[row - input_row_count] : row;
    AccumulatorVector input = {};
    if (POOL_MODE == MAX_GRADIENT && input_row < input_row_count)
        input = load_accumulator(inputs + input_row * vectors_per_row.divisor + column);

    // Reduce over the neighbors.
    Reducer<POOL_MODE == DIVIDE_BY_COUNT ? MEAN : IS_MAX_GRADIENT ? SUM : POOL_MODE> reducer;
    u32 neighbor_count = 0;
    for_each_entry(entries, tap_masks, tap_count, row_count, slot, [&](u64 neighbor) {
        if (POOL_MODE == DIVIDE_BY_COUNT ? int(neighbor) < 0 : neighbor >= value_row_count) return;
        neighbor_count++;
        if constexpr (POOL_MODE == DIVIDE_BY_COUNT) return;

        const u64 offset = neighbor * vectors_per_row.divisor + column;
        AccumulatorVector value = load_accumulator(values + offset);
        if constexpr (POOL_MODE == MAX_GRADIENT) {
            AccumulatorVector maximum = load_accumulator(maxima + offset);
            #pragma unroll
            for (int i = 0; i < VECTOR_SIZE; i++) value[i] = maximum[i] == input[i] ? value[i] : 0;
        } else if constexpr (POOL_MODE == ARGMAX_GRADIENT) {
            #pragma unroll
            for (int i = 0; i < VECTOR_SIZE; i++)
                value[i] = argmax[offset * VECTOR_SIZE + i] == input_row ? value[i] : 0;
        }
        reducer.add(value);
    });

    // Store the result.
    if constexpr (POOL_MODE == DIVIDE_BY_COUNT)
        reducer.add(load_accumulator(values + row * vectors_per_row.divisor + column));
    store_accumulator(output + row * vectors_per_row.divisor + column, reducer.get_result(neighbor_count));
}
