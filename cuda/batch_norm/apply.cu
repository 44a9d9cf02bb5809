// The second pass of a batch norm. Every block merges the `partials` of its channels in the same order, and then writes
// its chunk of `output`. The blocks of chunk 0 also write the per-channel results.
//
// Constants: those of `batch_norm/tiling.cuh`.
#include "batch_norm/channel_vector.cuh"
#include "batch_norm/moments.cuh"
#include "batch_norm/tiling.cuh"
#include "ptx/address.cuh"
#include "ptx/grid_dependency.cuh"

static_assert(!IS_BACKWARD || !HAS_RESIDUAL, "the first pass applies the residual to the gradient");

// Mirrors the host's `StatisticsSource`.
enum class StatisticsSource : u32 { BATCH, RUNNING, SAVED };

// The per-channel coefficients of the elementwise pass. Only the backward pass has the last two.
enum Coefficient {
    COEFFICIENT_MEAN,
    COEFFICIENT_MULTIPLIER,
    COEFFICIENT_SHIFT,
    GRADIENT_OFFSET,
    GRADIENT_SLOPE,
    NUM_COEFFICIENTS
};

// Merges the partials of all chunks for `channel`. The result is valid in the first `channels_per_block` threads.
DEVICE Moments<1> merge_partials(const PartialMoments* partials, Tiling tiling, u32 channels_per_block, u64 channel) {
    constexpr int LOADS_PER_BATCH = 9;
    __shared__ Moments<1> thread_moments[NUM_THREADS];

    // Each group of `channels_per_block` threads merges every `group_count`-th chunk.
    const u32 chunk_count = tiling.chunk_count, group_count = NUM_THREADS / channels_per_block,
              group = threadIdx.x / channels_per_block;
    Moments<1> moments = {};
    #pragma unroll 1
    for (u32 first_chunk = group; first_chunk < chunk_count && channel < tiling.get_channel_count();
         first_chunk += LOADS_PER_BATCH * group_count) {
        PartialMoments batch[LOADS_PER_BATCH];
        #pragma unroll
        for (int i = 0; i < LOADS_PER_BATCH; i++) {
            batch[i] =
                partials[min(first_chunk + i * group_count, chunk_count - 1) * tiling.get_channel_count() + channel];
        }

        if (first_chunk == group) moments.pivot[0] = batch[0][0];
        #pragma unroll
        for (int i = 0; i < LOADS_PER_BATCH; i++) {
            const u32 chunk = first_chunk + i * group_count;
            if (chunk < chunk_count) {
                moments.merge({Accum(tiling.get_chunk_row_count(chunk)), batch[i][0], IS_BACKWARD ? batch[i][0] : 0,
                               batch[i][1]});
            }
        }
    }
    moments.recenter_pivot();

    // The first group merges all groups.
    thread_moments[threadIdx.x] = moments;
    __syncthreads();
    return group == 0 ? merge_strided(thread_moments + threadIdx.x, min(group_count, chunk_count), channels_per_block)
                      : moments;
}

// The forward pass writes `saved_statistics`, reads `scale` and `shift`, and updates `running_mean` and
// `running_variance`. Those four may be null. A negative `momentum` means 1 / `*batch_counter`. The backward pass reads
// `saved_statistics`, and writes the parameter gradients to `scale` and `shift`.
//
// If `source` is RUNNING, the forward pass reads the running statistics instead of `partials`, and the backward pass
// treats them as constants. If it is SAVED, the forward pass only reads `saved_statistics`.
//
// The forward pass writes the batch's unbiased variance to `batch_variance`, unless that is null. In a backward pass
// without `saved_statistics` and `output`, the normalization is the identity.
//
// `strided_row_pitch` is that of `output` in the forward pass, and of `gradient` in the backward pass.
//
// Bit 0 of `accumulator_dtype_mask` is set if the parameters hold `Accum`, and bit 1 if the running statistics do.
KERNEL(NUM_THREADS, 1)
sparsevox_batch_norm_apply(const StorageVector* features, const StorageVector* gradient, const StorageVector* residual,
                           Tiling tiling, const u32* valid_row_count, Accum* saved_statistics, double slope,
                           const PartialMoments* partials, const i64* batch_counter, void* scale, void* shift,
                           void* running_mean, void* running_variance, u64 accumulator_dtype_mask, double epsilon,
                           double momentum, StatisticsSource source, Accum* batch_variance,
                           StorageVector* __restrict__ output, u32 strided_row_pitch) {
    __shared__ Vector<Accum, MAX_CHANNELS_PER_BLOCK> coefficients[NUM_COEFFICIENTS];

    const u32 channels_per_block = VECTOR_SIZE << tiling.log2_lanes_per_row;
    const u64 channel_count = tiling.get_channel_count();
    const u64 channel = u64(blockIdx.x) * channels_per_block + threadIdx.x % channels_per_block;
    const bool owns_channel = threadIdx.x < channels_per_block && channel < channel_count,
               is_first_chunk = blockIdx.y == 0;
    const ChannelVector scale_vector = {scale, bool(accumulator_dtype_mask & 1)};
    const ChannelVector shift_vector = {shift, bool(accumulator_dtype_mask & 1)};
    const ChannelVector mean_vector = {running_mean, bool(accumulator_dtype_mask & 2)};
    const ChannelVector variance_vector = {running_variance, bool(accumulator_dtype_mask & 2)};

    const bool is_frozen = source == StatisticsSource::RUNNING;

    // Process the rows in descending order, because the rows that the first pass read last are still in L2.
    const bool has_chunk = tiling.exclude_padding(valid_row_count);
    int remaining_rows = has_chunk && output ? keep_in_register(tiling.get_thread_row_count()) : 0;
    const u64 pitch = tiling.get_thread_pitch(tiling.vectors_per_row),
              strided_pitch = tiling.get_thread_pitch(strided_row_pitch);
    u64 offset = tiling.get_thread_offset(tiling.vectors_per_row) + (remaining_rows - 1) * pitch;
    u64 strided_offset = tiling.get_thread_offset(strided_row_pitch) + (remaining_rows - 1) * strided_pitch;
    wait_for_preceding_grid();
    if (!has_chunk) return;

    // Issue the per-channel loads and those of the first rows early, so that the merge hides their latency.
    Accum statistics[NUM_SAVED_ROWS] = {0, 1, 1, 0}, previous_mean = 0, previous_variance = 0;
    if (owns_channel) {
        if (IS_BACKWARD || source == StatisticsSource::SAVED) {
            #pragma unroll
            for (int i = 0; i < NUM_SAVED_ROWS; i++) {
                if (saved_statistics) statistics[i] = saved_statistics[i * channel_count + channel];
            }
        } else {
            if (scale) statistics[MULTIPLIER] = scale_vector.load(channel);
            if (shift) statistics[SHIFT] = shift_vector.load(channel);
            if ((is_first_chunk || is_frozen) && running_mean) {
                previous_mean = mean_vector.load(channel);
                previous_variance = variance_vector.load(channel);
            }
        }
    }

    StorageVector inputs[ROWS_PER_BATCH], gradients[ROWS_PER_BATCH], residuals[ROWS_PER_BATCH];
    auto load_batch = [&] {
        #pragma unroll
        for (int row = 0; row < ROWS_PER_BATCH; row++) {
            const u64 row_offset = row < remaining_rows ? offset - row * pitch : offset;
            inputs[row] = load_streaming(features + row_offset);
            if constexpr (IS_BACKWARD)
                gradients[row] = load_streaming(
                    gradient + (row < remaining_rows ? strided_offset - row * strided_pitch : strided_offset));
            if constexpr (HAS_RESIDUAL) residuals[row] = load_streaming(residual + row_offset);
        }
    };
    if (remaining_rows) load_batch();

    // Compute the per-channel results and coefficients.
    const Moments<1> total = partials ? merge_partials(partials, tiling, channels_per_block, channel) : Moments<1>{};
    if (owns_channel) {
        const Accum row_count = max(tiling.row_count, 1u);
        if constexpr (IS_BACKWARD) {
            const Accum scale_gradient = total.sum_products[0] * statistics[INVERSE_STD];
            coefficients[GRADIENT_OFFSET][threadIdx.x] = is_frozen ? 0 : total.sum[0] / row_count;
            coefficients[GRADIENT_SLOPE][threadIdx.x] =
                is_frozen ? 0 : scale_gradient * statistics[INVERSE_STD] / row_count;
            if (is_first_chunk) {
                scale_vector.store(channel, scale_gradient);
                shift_vector.store(channel, total.sum[0]);
            }
        } else if (source != StatisticsSource::SAVED) {
            // Rounding can make the sum of squares negative. This comparison, unlike `max`, preserves NaN.
            const Accum sum_squares = total.sum_products[0] < 0 ? 0 : total.sum_products[0];
            const Accum variance = is_frozen ? previous_variance : sum_squares / row_count;
            const Accum unbiased_variance = sum_squares / max(row_count - 1, Accum(1));
            statistics[MEAN] = is_frozen ? previous_mean : total.pivot[0];
            statistics[INVERSE_STD] = tiling.row_count ? 1 / sqrt(variance + Accum(epsilon)) : 0;
            statistics[MULTIPLIER] *= statistics[INVERSE_STD];
            if (is_first_chunk) {
                #pragma unroll
                for (int i = 0; i < NUM_SAVED_ROWS; i++) saved_statistics[i * channel_count + channel] = statistics[i];
                if (batch_variance) batch_variance[channel] = unbiased_variance;
            }

            // Update the running statistics, with the unbiased variance.
            if (is_first_chunk && running_mean && tiling.row_count && !is_frozen) {
                const Accum weight = get_batch_weight(momentum, batch_counter);
                mean_vector.store(channel, compute_running_average(previous_mean, statistics[MEAN], weight));
                variance_vector.store(channel, compute_running_average(previous_variance, unbiased_variance, weight));
            }
        }
        coefficients[COEFFICIENT_MEAN][threadIdx.x] = statistics[MEAN];
        coefficients[COEFFICIENT_MULTIPLIER][threadIdx.x] = statistics[MULTIPLIER];
        coefficients[COEFFICIENT_SHIFT][threadIdx.x] = statistics[SHIFT];
    }
    __syncthreads();

    // Load this thread's coefficients.
    if (!remaining_rows) return;
    auto load_coefficient = [&](int coefficient) {
        return reinterpret_cast<const AccumulatorVector*>(&coefficients[coefficient])[tiling.get_lane_in_row()];
    };
    const AccumulatorVector mean = load_coefficient(COEFFICIENT_MEAN);
    const AccumulatorVector multiplier = load_coefficient(COEFFICIENT_MULTIPLIER);
    const AccumulatorVector addend = load_coefficient(COEFFICIENT_SHIFT);
    const AccumulatorVector gradient_offset = IS_BACKWARD ? load_coefficient(GRADIENT_OFFSET) : AccumulatorVector{};
    const AccumulatorVector gradient_slope = IS_BACKWARD ? load_coefficient(GRADIENT_SLOPE) : AccumulatorVector{};

    #pragma unroll 1
    while (true) {
        #pragma unroll
        for (int row = 0; row < ROWS_PER_BATCH; row++) {
            AccumulatorVector result;
            #pragma unroll
            for (int i = 0; i < VECTOR_SIZE; i++) {
                const Accum deviation = to_accumulator(inputs[row][i]) - mean[i];
                Accum value = normalize(deviation, multiplier[i], addend[i]);
                if constexpr (IS_BACKWARD) {
                    value = compute_activation_gradient<ACTIVATION_KIND>(value, to_accumulator(gradients[row][i]),
                                                                         Accum(slope));
                    value = (value - gradient_offset[i] - deviation * gradient_slope[i]) * multiplier[i];
                } else {
                    if constexpr (HAS_RESIDUAL) value += to_accumulator(residuals[row][i]);
                    apply_activation(value, Accum(slope));
                }
                result[i] = value;
            }
            const u64 output_offset = IS_BACKWARD ? offset - row * pitch : strided_offset - row * strided_pitch;
            if (row < remaining_rows) store_accumulator(output + output_offset, result);
        }

        remaining_rows -= ROWS_PER_BATCH;
        if (remaining_rows <= 0) break;
        offset -= ROWS_PER_BATCH * pitch;
        strided_offset -= ROWS_PER_BATCH * strided_pitch;
        load_batch();
    }
}
