// One segment's bit mask of the pairs `earlier < later` in which box `earlier` would suppress box `later`.
//
// Greedy NMS decides ROUND_SIZE boxes in each round. Within a round it needs every word, and reads those of one later
// box. Across rounds it needs only the rows of the boxes that it has kept. So the two kinds of pairs have transposed
// layouts. Only the words that have such a pair are defined.
#pragma once
#include "common/types.cuh"

constexpr u32 ROUND_SIZE = 32 * NMS_ROUND_WORDS;

template <class Word>
struct OverlapMask {
    Word* words;
    u32 capacity, words_per_row;

    DEVICE OverlapMask(Word* masks, u32 capacity) : capacity(capacity), words_per_row((capacity + 31) / 32) {
        words = masks + u64(blockIdx.y) * (NMS_ROUND_WORDS + words_per_row) * capacity;
    }

    // Bit i is for box `32 * word + i` of the round of `later`.
    DEVICE Word& get_same_round_word(u32 word, u32 later) const { return words[word * capacity + later]; }

    // Bit i is for box `32 * word + i`, which is in a later round than `earlier`.
    DEVICE Word& get_cross_round_word(u32 earlier, u32 word) const {
        return words[NMS_ROUND_WORDS * capacity + earlier * words_per_row + word];
    }
};
