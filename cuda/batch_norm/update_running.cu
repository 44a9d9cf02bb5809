// Adds the statistics of one batch to the running statistics of several layers, with one block per layer. It does
// nothing if `skip` is not null and holds a nonzero value.
//
// Constants: DTYPE, of the running statistics.
#include "batch_norm/channel_vector.cuh"

constexpr int NUM_THREADS = 256;

struct RunningUpdate {
    const Accum *batch_mean, *batch_variance;
    const u32* valid_row_count;
    void *running_mean, *running_variance;
    i64* batch_counter;
    double momentum;
    u32 row_capacity, channel_count;
};

struct RunningUpdates {
    RunningUpdate entries[MAX_RUNNING_UPDATES];
};

KERNEL(NUM_THREADS)
sparsevox_batch_norm_update_running(const __grid_constant__ RunningUpdates updates, const u32* skip) {
    if (skip && *skip) return;
    const RunningUpdate& update = updates.entries[blockIdx.x];
    if (update.batch_counter && threadIdx.x == 0) ++*update.batch_counter;
    __syncthreads();

    // Fewer than two rows have no unbiased variance.
    if (update.row_capacity < 2 || update.valid_row_count && *update.valid_row_count < 2) return;
    const Accum weight = get_batch_weight(update.momentum, update.batch_counter);
    const ChannelVector mean = {update.running_mean, false}, variance = {update.running_variance, false};
    for (u32 channel = threadIdx.x; channel < update.channel_count; channel += NUM_THREADS) {
        mean.store(channel, compute_running_average(mean.load(channel), update.batch_mean[channel], weight));
        variance.store(channel,
                       compute_running_average(variance.load(channel), update.batch_variance[channel], weight));
    }
}
