// Builds a neighbor table, which `src/map/table/mod.rs` describes, from any source of neighbors. A block processes
// BLOCK_ROWS slots, and a warp processes one tap group of 32 slots at a time.
//
// With WRITE_SORT_KEYS it writes only (sort key, row) for each slot to `sort_pairs`. Otherwise it writes the table, in
// the order of `sort_pairs` if that is not null.
#pragma once
#include "common/math.cuh"
#include "common/thread.cuh"
#include "map/kernel_shape.cuh"

constexpr int BLOCK_ROWS = TABLE_BLOCK_ROWS;
constexpr int THREADS_PER_ROW = NUM_TAP_GROUPS <= 5 ? NUM_TAP_GROUPS : NUM_TAP_GROUPS % 5 ? 4 : 5;
constexpr int NUM_THREADS = BLOCK_ROWS * THREADS_PER_ROW;
constexpr int MASK_WORDS = ceil_div(NUM_TAPS, 32), MASKS_PER_BLOCK = BLOCK_ROWS / 16;
static_assert(BLOCK_ROWS % 32 == 0, "all lanes of a warp must have the same tap group");
static_assert(TAPS_PER_GROUP <= 32, "the mask of a tap group must fit in one word");

__constant__ constexpr TapSortKeys TAP_SORT_KEYS;

#define TABLE_PARAMETERS \
    u32 row_count, uint2 *__restrict__ sort_pairs, u32 *__restrict__ entries, u32 *row_permutation, u32 *tap_masks
#define TABLE_ARGUMENTS row_count, sort_pairs, entries, row_permutation, tap_masks

// `get_unsorted_row(slot)` returns the row of a slot before sorting.
// `find_neighbors(row, tap_group, absent_key_bits, neighbors)` writes the neighbors of one tap group, and returns the
// mask of those that exist. A `row` of `row_count` or more has none, and neither has a tap with one of
// `absent_key_bits`.
template <class GetUnsortedRow, class FindNeighbors>
DEVICE void build_table(TABLE_PARAMETERS, GetUnsortedRow get_unsorted_row, FindNeighbors find_neighbors) {
    // Zero the block's sort keys or tap masks.
    __shared__ u32 shared_bits[WRITE_SORT_KEYS ? BLOCK_ROWS : MASKS_PER_BLOCK * MASK_WORDS];
    #pragma unroll
    for (int i = 0; i < sizeof(shared_bits) / 4; i += NUM_THREADS) {
        if (i + threadIdx.x < sizeof(shared_bits) / 4) shared_bits[i + threadIdx.x] = 0;
    }
    __syncthreads();

    // Find the slot's row, and the bits that its sort key lacks.
    const u32 slot_in_block = threadIdx.x % BLOCK_ROWS, slot = blockIdx.x * BLOCK_ROWS + slot_in_block;
    u32 row = INVALID_INDEX, absent_key_bits = 0, key = 0;
    if (slot < row_count && !WRITE_SORT_KEYS && sort_pairs) {
        const uint2 pair = sort_pairs[slot];
        row = pair.y;
        absent_key_bits = ~(pair.x ^ pair.x >> 1);
    } else if (slot < row_count) {
        row = get_unsorted_row(slot);
    }

    #pragma unroll 1
    for (int iteration = 0; iteration < ceil_div(NUM_TAP_GROUPS, THREADS_PER_ROW); iteration++) {
        const u32 tap_group =
            iteration * THREADS_PER_ROW + (THREADS_PER_ROW > 1 ? make_warp_uniform(threadIdx.x / BLOCK_ROWS) : 0);
        if (NUM_TAP_GROUPS % THREADS_PER_ROW && tap_group >= NUM_TAP_GROUPS) break;

        u32 neighbors[TAPS_PER_GROUP];
        u32 active_taps = find_neighbors(row, tap_group, absent_key_bits, neighbors);

        // Add the active taps to the key.
        #pragma unroll
        for (int i = 0; i < TAPS_PER_GROUP; i++) {
            if (active_taps & 1u << i) key |= TAP_SORT_KEYS.bits[tap_group * TAPS_PER_GROUP + i];
        }
        if constexpr (WRITE_SORT_KEYS) continue;

        // Store the entries. Those of a tap that is inactive in the whole warp are rarely read, so they are
        // evict-first.
        const u32 lower_taps = warp_reduce_or(slot_in_block & 16 ? 0 : active_taps);
        const u32 upper_taps = warp_reduce_or(slot_in_block & 16 ? active_taps : 0);
        if (slot < row_count) {
            u32* entry = entries + u64(tap_group * TAPS_PER_GROUP) * row_count + slot;
            #pragma unroll
            for (int i = 0; i < TAPS_PER_GROUP; i++, entry += row_count) {
                if ((lower_taps | upper_taps) & 1u << i) {
                    *entry = neighbors[i];
                } else {
                    __stcs(entry, neighbors[i]);
                }
            }
        }

        // Merge the active taps of every 16 slots into their mask. A tap group can span two mask words.
        active_taps = slot_in_block & 16 ? upper_taps : lower_taps;
        if (active_taps && slot_in_block % 16 == 0) {
            const u64 shifted_taps = u64(active_taps) << tap_group * TAPS_PER_GROUP % 32;
            u32* mask_word = &shared_bits[slot_in_block / 16 * MASK_WORDS + tap_group * TAPS_PER_GROUP / 32];
            atomicOr(mask_word, u32(shifted_taps));
            if (MASK_WORDS > 1 && shifted_taps >> 32) atomicOr(mask_word + 1, u32(shifted_taps >> 32));
        }
    }
    if (WRITE_SORT_KEYS && key) atomicOr(&shared_bits[slot_in_block], key);
    __syncthreads();

    if constexpr (WRITE_SORT_KEYS) {
        // Store the key's index in Gray-code order, so that consecutive sorted keys differ in few taps.
        if (threadIdx.x >= BLOCK_ROWS || slot >= row_count) return;
        key = shared_bits[slot_in_block];
        #pragma unroll
        for (int shift = 1; shift < 32; shift *= 2) key ^= key >> shift;
        sort_pairs[slot] = {key, row};
    } else {
        // Store the permutation and the masks.
        if (threadIdx.x < BLOCK_ROWS && slot < row_count) row_permutation[slot] = row;
        #pragma unroll
        for (u32 start = 0; start < MASKS_PER_BLOCK * MASK_WORDS; start += NUM_THREADS) {
            const u32 i = start + threadIdx.x;
            if (i < MASKS_PER_BLOCK * MASK_WORDS && blockIdx.x * BLOCK_ROWS + i / MASK_WORDS * 16 < row_count) {
                tap_masks[u64(blockIdx.x) * MASKS_PER_BLOCK * MASK_WORDS + i] = shared_bits[i];
            }
        }
    }
}
