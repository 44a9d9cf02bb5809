// Writes the input pixel that each element of a max pooling selects: the last NaN, or else the first maximum. A thread
// processes one output vector.
//
// Constants: DTYPE, VECTOR_SIZE; SAMPLING_KIND, which `grid2d/sampling.cuh` lists.
#include "common/vectorized.cuh"
#include "grid2d/sampling.cuh"

constexpr SamplingKind KIND = SamplingKind(SAMPLING_KIND);

KERNEL(256)
sparsevox_grid2d_find_maxima(const StorageVector* __restrict__ input, Axis y_axis, Axis x_axis,
                             FastDivmod vectors_per_pixel, u64 vector_count,
                             Vector<u32, VECTOR_SIZE>* __restrict__ selected_pixels) {
    u64 quotient = get_global_thread_index();
    if (quotient >= vector_count) return;
    const u64 vector = vectors_per_pixel.divmod(quotient);
    const u32 pixel = quotient, output_row = pixel / x_axis.output_size;
    const Taps rows = get_taps<KIND>(y_axis, output_row % y_axis.output_size);
    const Taps columns = get_taps<KIND>(x_axis, pixel % x_axis.output_size);
    const u32 first_row = output_row / y_axis.output_size * y_axis.input_size + rows.first;

    AccumulatorVector maxima = {};
    Vector<u32, VECTOR_SIZE> selected = {};
    for (int row = 0; row < rows.count; row++) {
        #pragma unroll 4
        for (int column = 0; column < columns.count; column++) {
            const u32 source =
                (first_row + row * rows.step) * x_axis.input_size + columns.first + column * columns.step;
            const AccumulatorVector values = load_accumulator(input + source * vectors_per_pixel.divisor + vector);
            #pragma unroll
            for (int i = 0; i < VECTOR_SIZE; i++) {
                if ((row | column) == 0 || values[i] > maxima[i] || values[i] != values[i]) {
                    maxima[i] = values[i];
                    selected[i] = source;
                }
            }
        }
    }
    selected_pixels[get_global_thread_index()] = selected;
}
