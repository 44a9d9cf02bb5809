// The last pass of `select.cuh`, which appends the selected items to their segment's candidates.
#pragma once
#include "detection/map_view.cuh"
#include "detection/select.cuh"

// The buffers of all segments. `tile_histograms` has each tile's counts of the last digit.
struct CollectBuffers {
    const SelectState* states;
    const KeyVector* score_keys;
    const u32* tile_histograms;
    u32* candidate_counts;
    u64* rank_keys;
    Candidate* candidates;
    u64 capacity;
};

// Calls `decode(index, score_key, candidate)` for each selected item of the block's tile. It fills `candidate`, and
// returns the score key by which to rank it, or 0 to drop it. The order of the slots is arbitrary.
template <class Decode>
DEVICE void collect_candidates(const CollectBuffers& buffers, Decode decode) {
    __shared__ u32 selected_keys[SELECT_TILE_SIZE], earlier_tie_count, first_slot;
    __shared__ u16 selected_offsets[SELECT_TILE_SIZE];
    if (threadIdx.x == 0) earlier_tie_count = 0;
    KeyVector keys = buffers.score_keys[get_tile_index() * NUM_THREADS + threadIdx.x];
    const SelectState& state = buffers.states[blockIdx.y];
    Cutoff cutoff = refine_cutoff(state, 2, state.cutoffs[1]);

    // Count the keys that equal the cutoff in earlier tiles.
    for (u32 tile = threadIdx.x; tile < blockIdx.x && cutoff.tie_count; tile += NUM_THREADS) {
        u64 histogram = u64(blockIdx.y) * gridDim.x + tile;
        u32 count = buffers.tile_histograms[histogram * SELECT_LAST_BINS + cutoff.key % SELECT_LAST_BINS];
        if (count) atomicAdd(&earlier_tie_count, count);
    }

    // One scan counts the greater keys in its low half, and the equal keys in its high half.
    u32 counts = 0, totals;
    #pragma unroll
    for (int i = 0; i < 4; i++) counts += keys[i] > cutoff.key ? 1 : keys[i] == cutoff.key ? 1 << 16 : 0;
    u32 prefixes = block_exclusive_sum<NUM_THREADS>(counts, totals);
    u32 greater_count = totals & 0xffff;
    u32 selected_count = greater_count + min(totals >> 16, cutoff.tie_count - min(cutoff.tie_count, earlier_tie_count));
    if (selected_count == 0) return;

    // Compact the selected keys, so that all threads share the decoding.
    if (threadIdx.x == 0) first_slot = atomicAdd(&buffers.candidate_counts[blockIdx.y], selected_count);
    u32 greater_position = prefixes & 0xffff, tie_position = greater_count + (prefixes >> 16);
    #pragma unroll
    for (int i = 0; i < 4; i++) {
        u32 position = keys[i] > cutoff.key    ? greater_position++
                       : keys[i] == cutoff.key ? tie_position++
                                               : INVALID_INDEX;
        if (position < selected_count) {
            selected_keys[position] = keys[i];
            selected_offsets[position] = 4 * threadIdx.x + i;
        }
    }
    __syncthreads();

    for (u32 position = threadIdx.x; position < selected_count; position += NUM_THREADS) {
        u32 index = blockIdx.x * SELECT_TILE_SIZE + selected_offsets[position];
        u64 slot = blockIdx.y * buffers.capacity + first_slot + position;
        Candidate candidate = {};
        buffers.rank_keys[slot] = make_rank_key(decode(index, selected_keys[position], candidate), index);
        buffers.candidates[slot] = candidate;
    }
}
