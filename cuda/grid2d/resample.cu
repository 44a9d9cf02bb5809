// Pools, pads or resizes `[batch, height, width, channels]` images. `split_count` threads of a block share each output
// vector, which gives the large windows of an adaptive pooling enough parallelism.
//
// Constants: DTYPE, VECTOR_SIZE and BLOCK_SIZE; SAMPLING_KIND and COMBINATION, which `grid2d/sampling.cuh` lists.
#include "common/reducer.cuh"
#include "grid2d/sampling.cuh"

constexpr SamplingKind KIND = SamplingKind(SAMPLING_KIND);
constexpr Combination COMBINE = Combination(COMBINATION);

KERNEL(BLOCK_SIZE)
sparsevox_grid2d_resample(const StorageVector* __restrict__ input, Axis y_axis, Axis x_axis, double fill_value,
                          FastDivmod vectors_per_pixel, u64 vector_count, u64 split_count,
                          StorageVector* __restrict__ output) {
    // Adjacent threads have adjacent vectors. Threads beyond the last vector repeat it, since they reach the barriers.
    const u32 splits = KIND == SamplingKind::ADAPTIVE ? split_count : 1;
    const u32 vectors_per_block = BLOCK_SIZE / splits, split = threadIdx.x / vectors_per_block;
    const u64 index = u64(blockIdx.x) * vectors_per_block + threadIdx.x % vectors_per_block;
    u64 quotient = min(index, vector_count - 1);
    const u64 vector = vectors_per_pixel.divmod(quotient);
    const u32 pixel = quotient, output_row = pixel / x_axis.output_size;

    const Taps rows = get_taps<KIND>(y_axis, output_row % y_axis.output_size);
    const Taps columns = get_taps<KIND>(x_axis, pixel % x_axis.output_size);
    const u32 first_row = output_row / y_axis.output_size * y_axis.input_size + rows.first;
    const u32 tap_count = rows.count * columns.count;
    auto load = [&](int row, int column) {
        const u32 source = (first_row + row * rows.step) * x_axis.input_size + columns.first + column * columns.step;
        return load_accumulator(input + source * vectors_per_pixel.divisor + vector);
    };

    AccumulatorVector result = {};
    if constexpr (COMBINE == Combination::COPY) {
        #pragma unroll
        for (int i = 0; i < VECTOR_SIZE; i++) result[i] = fill_value;
        if (tap_count) result = load(0, 0);
    } else if constexpr (COMBINE == Combination::INTERPOLATE) {
        #pragma unroll
        for (int tap = 0; tap < 4; tap++) {
            if (tap / 2 >= rows.count || tap % 2 >= columns.count) continue;
            const AccumulatorVector values = load(tap / 2, tap % 2);
            const Accum weight = rows.get_weight(tap / 2) * columns.get_weight(tap % 2);
            #pragma unroll
            for (int i = 0; i < VECTOR_SIZE; i++) result[i] += weight * values[i];
        }
    } else {
        // Each thread reduces every `splits`-th tap.
        Reducer<COMBINE == Combination::MAX ? MAX : SUM> reducer;
        reducer.add_range<4>((tap_count + splits - 1 - split) / splits, [&](u32 i) {
            const u32 tap = i * splits + split;
            return load(tap / columns.count, tap % columns.count);
        });

        // Reduce the splits in a tree.
        if constexpr (KIND == SamplingKind::ADAPTIVE) {
            __shared__ AccumulatorVector partials[BLOCK_SIZE];
            for (u32 half = splits / 2; half; half /= 2) {
                if (split >= half && split < 2 * half) partials[threadIdx.x] = reducer.accum;
                __syncthreads();
                if (split < half) reducer.add(partials[threadIdx.x + half * vectors_per_block]);
            }
        }

        const Accum divisor = COMBINE == Combination::MEAN ? Accum(rows.divisor) * columns.divisor : 1;
        #pragma unroll
        for (int i = 0; i < VECTOR_SIZE; i++) result[i] = reducer.accum[i] / divisor;
    }
    if (split == 0 && index < vector_count) store_accumulator(output + index, result);
}
