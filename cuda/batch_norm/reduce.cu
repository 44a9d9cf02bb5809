// The first pass of a batch norm: reduces each chunk of rows into `partials`, which is [gridDim.y][channel count], and
// increments `batch_counter` if it is not null. Only the backward pass reads `gradient` and `saved_statistics`. If
// the latter is null, the normalization is the identity. With HAS_RESIDUAL, the backward pass also writes the gradient
// of the activation's input to `residual_gradient`.
//
// Constants: those of `batch_norm/tiling.cuh`; optionally READS_RESULT, with which `residual` is the result of a ReLU.
#include "batch_norm/moments.cuh"
#include "batch_norm/tiling.cuh"
#include "ptx/address.cuh"
#include "ptx/grid_dependency.cuh"

#ifndef READS_RESULT
#define READS_RESULT 0
#endif

static_assert(IS_BACKWARD || !HAS_RESIDUAL, "the statistics do not depend on the residual");

KERNEL(NUM_THREADS, 1)
sparsevox_batch_norm_reduce(const StorageVector* features, const StorageVector* gradient, const StorageVector* residual,
                            Tiling tiling, const u32* valid_row_count, const Accum* saved_statistics, double slope,
                            PartialMoments* __restrict__ partials, i64* batch_counter,
                            StorageVector* __restrict__ residual_gradient, u32 gradient_row_pitch) {
    __shared__ Moments<1> warp_moments[NUM_WARPS][MAX_CHANNELS_PER_BLOCK];
    const bool has_chunk = tiling.exclude_padding(valid_row_count);
    const u32 row_count = keep_in_register(tiling.get_thread_row_count());
    wait_for_preceding_grid();
    if (batch_counter && (blockIdx.x | blockIdx.y | threadIdx.x) == 0) ++*batch_counter;
    if (!has_chunk) return;

    // Load the statistics of the forward pass.
    const u64 pitch = tiling.get_thread_pitch(tiling.vectors_per_row),
              gradient_pitch = tiling.get_thread_pitch(gradient_row_pitch);
    AccumulatorVector mean = {}, multiplier = {}, shift = {};
    if (IS_BACKWARD && row_count && saved_statistics) {
        const AccumulatorVector* statistics =
            reinterpret_cast<const AccumulatorVector*>(saved_statistics) + tiling.get_column();
        mean = statistics[MEAN * u64(tiling.vectors_per_row)];
        multiplier = statistics[MULTIPLIER * u64(tiling.vectors_per_row)];
        shift = statistics[SHIFT * u64(tiling.vectors_per_row)];
    }

    // Reduce this thread's rows.
    Moments<VECTOR_SIZE> moments = {};
    u64 offset = tiling.get_thread_offset(tiling.vectors_per_row);
    gradient += tiling.get_thread_offset(gradient_row_pitch);
    #pragma unroll 1
    for (u32 first_row = 0; first_row < row_count; first_row += ROWS_PER_BATCH, offset += ROWS_PER_BATCH * pitch) {
        // A row beyond the last repeats the batch's first row, which is the pivot and therefore adds zero.
        StorageVector inputs[ROWS_PER_BATCH], gradients[ROWS_PER_BATCH], residuals[ROWS_PER_BATCH];
        #pragma unroll
        for (int row = 0; row < ROWS_PER_BATCH; row++) {
            const u64 row_offset = first_row + row < row_count ? offset + row * pitch : offset;
            inputs[row] = load_vector(features + row_offset);
            if constexpr (IS_BACKWARD)
                gradients[row] = load_vector(first_row + row < row_count ? gradient + row * gradient_pitch : gradient);
            if constexpr (HAS_RESIDUAL) residuals[row] = load_streaming(residual + row_offset);
        }

        gradient += ROWS_PER_BATCH * gradient_pitch;

        Moments<VECTOR_SIZE> batch = {Accum(min(row_count - first_row, ROWS_PER_BATCH))};
        #pragma unroll
        for (int i = 0; i < VECTOR_SIZE; i++) {
            batch.pivot[i] = IS_BACKWARD ? mean[i] : to_accumulator(inputs[0][i]);
            if (first_row == 0) moments.pivot[i] = batch.pivot[i];
            #pragma unroll
            for (int row = 0; row < ROWS_PER_BATCH; row++) {
                const Accum deviation = to_accumulator(inputs[row][i]) - batch.pivot[i];
                Accum term = deviation;
                if constexpr (IS_BACKWARD) {
                    Accum value = normalize(deviation, multiplier[i], shift[i]);
                    if constexpr (HAS_RESIDUAL) {
                        const Accum operand = to_accumulator(residuals[row][i]);
                        value = READS_RESULT ? operand : value + operand;
                    }
                    term = compute_activation_gradient<ACTIVATION_KIND>(value, to_accumulator(gradients[row][i]),
                                                                        Accum(slope));
                    if constexpr (HAS_RESIDUAL) gradients[row][i] = from_accumulator<Element>(term);
                    if (first_row + row >= row_count) term = 0;
                }
                batch.sum[i] += term;
                batch.sum_products[i] += term * deviation;
            }
        }
        moments.merge(batch);
        moments.recenter_pivot();

        #pragma unroll
        for (int row = 0; row < ROWS_PER_BATCH; row++) {
            if (HAS_RESIDUAL && first_row + row < row_count)
                *reinterpret_cast<RawVector*>(residual_gradient + offset + row * pitch) =
                    bit_cast<RawVector>(gradients[row]);
        }
    }

    // Reduce over the rows of each warp, into its first lanes.
    #pragma unroll 1
    for (u32 distance = 16; distance >= tiling.get_lanes_per_row(); distance /= 2) {
        auto shuffle_down = [&](Accum value) { return __shfl_down_sync(FULL_WARP_MASK, value, distance); };
        Moments<VECTOR_SIZE> other = {IS_BACKWARD ? 0 : shuffle_down(moments.count)};
        #pragma unroll
        for (int i = 0; i < VECTOR_SIZE; i++) {
            if constexpr (!IS_BACKWARD) other.pivot[i] = shuffle_down(moments.pivot[i]);
            other.sum[i] = shuffle_down(moments.sum[i]);
            other.sum_products[i] = shuffle_down(moments.sum_products[i]);
        }
        moments.merge(other);
    }
    moments.recenter_pivot();
    if (get_lane_index() < tiling.get_lanes_per_row()) {
        #pragma unroll
        for (int i = 0; i < VECTOR_SIZE; i++) {
            warp_moments[threadIdx.x / 32][(i << tiling.log2_lanes_per_row) + tiling.get_lane_in_row()] = {
                moments.count, moments.pivot[i], moments.sum[i], moments.sum_products[i]};
        }
    }
    __syncthreads();

    // Reduce over the warps, with one thread per channel.
    const u32 index_in_vector = threadIdx.x >> tiling.log2_lanes_per_row;
    if (index_in_vector >= VECTOR_SIZE || tiling.get_column() >= tiling.vectors_per_row) return;
    const Moments<1> total = merge_strided(&warp_moments[0][threadIdx.x], NUM_WARPS, MAX_CHANNELS_PER_BLOCK);
    partials[blockIdx.y * tiling.get_channel_count() + u64(tiling.get_column()) * VECTOR_SIZE + index_in_vector] = {
        IS_BACKWARD ? total.sum[0] : total.pivot[0], total.sum_products[0]};
}
