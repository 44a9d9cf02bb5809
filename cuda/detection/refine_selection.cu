// Pass 1 or 2 of `select.cuh`. Pass 2 also writes each tile's counts to `tile_histograms`.
#include "detection/select.cuh"

KERNEL(NUM_THREADS)
sparsevox_detection_refine_selection(const KeyVector* __restrict__ score_keys, u32 pass, u32 top_k, SelectState* states,
                                     u32* __restrict__ tile_histograms) {
    __shared__ u32 counts[NUM_BINS];
    KeyVector keys = score_keys[get_tile_index() * NUM_THREADS + threadIdx.x];
    SelectState& state = states[blockIdx.y];
    Cutoff cutoff = refine_cutoff(state, pass - 1, pass == 1 ? Cutoff{0, top_k} : state.cutoffs[0]);
    if (blockIdx.x == 0 && threadIdx.x == 0) state.cutoffs[pass - 1] = cutoff;
    if (cutoff.tie_count == 0) return;

    count_digits(state, pass, keys, cutoff.key, counts);
    for (int bin = threadIdx.x; bin < SELECT_LAST_BINS && pass == 2; bin += NUM_THREADS) {
        tile_histograms[get_tile_index() * SELECT_LAST_BINS + bin] = counts[bin];
    }
}
