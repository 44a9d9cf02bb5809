// The gradient of `grid2d/resample.cu`. A thread sums the output pixels that read one input vector, in row-major order.
// Only a maximum reads `selected_pixels`, the result of `grid2d/find_maxima.cu`.
//
// Constants: DTYPE, VECTOR_SIZE; SAMPLING_KIND and COMBINATION, which `grid2d/sampling.cuh` lists.
#include "common/vectorized.cuh"
#include "grid2d/sampling.cuh"

constexpr SamplingKind KIND = SamplingKind(SAMPLING_KIND);
constexpr Combination COMBINE = Combination(COMBINATION);

// Returns the factor along one axis of the input `index`, which `taps` contains.
DEVICE Accum get_reader_weight(const Taps& taps, int index) {
    return COMBINE == Combination::MEAN          ? 1 / Accum(taps.divisor)
           : COMBINE == Combination::INTERPOLATE ? taps.get_weight(index - taps.first)
                                                 : 1;
}

KERNEL(256)
sparsevox_grid2d_gradient(const StorageVector* __restrict__ gradient,
                          const Vector<u32, VECTOR_SIZE>* __restrict__ selected_pixels, Axis y_axis, Axis x_axis,
                          FastDivmod vectors_per_pixel, u64 vector_count, StorageVector* __restrict__ output) {
    u64 quotient = get_global_thread_index();
    if (quotient >= vector_count) return;
    const u64 vector = vectors_per_pixel.divmod(quotient);
    const u32 pixel = quotient, input_row = pixel / x_axis.input_size;
    const int y = input_row % y_axis.input_size, x = pixel % x_axis.input_size;
    const u32 first_row = input_row / y_axis.input_size * y_axis.output_size;
    const IndexRange rows = find_readers<KIND>(y_axis, y), columns = find_readers<KIND>(x_axis, x);

    AccumulatorVector sum = {};
    for (int row = rows.begin; row < rows.end; row++) {
        const Taps row_taps = get_taps<KIND>(y_axis, row);
        if (!row_taps.contains(y)) continue;
        for (int column = columns.begin; column < columns.end; column++) {
            const Taps column_taps = get_taps<KIND>(x_axis, column);
            if (!column_taps.contains(x)) continue;

            const u64 offset = ((first_row + row) * x_axis.output_size + column) * vectors_per_pixel.divisor + vector;
            const AccumulatorVector values = load_accumulator(gradient + offset);
            const Accum weight = get_reader_weight(row_taps, y) * get_reader_weight(column_taps, x);
            Vector<u32, VECTOR_SIZE> selected = {};
            if constexpr (COMBINE == Combination::MAX) selected = selected_pixels[offset];
            #pragma unroll
            for (int i = 0; i < VECTOR_SIZE; i++) {
                if (COMBINE != Combination::MAX || selected[i] == pixel) sum[i] += weight * values[i];
            }
        }
    }
    store_accumulator(output + get_global_thread_index(), sum);
}
