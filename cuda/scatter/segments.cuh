// A deterministic segmented reduction over rows that are sorted by key, as a tree of fixed shape.
//
// Level 0 is the rows. Node i of level l covers the sorted indices [i * TREE_ARITY^l, (i + 1) * TREE_ARITY^l), and
// holds a partial result only if they all have the same key. The levels from 1 are consecutive in `partials`.
//
// Constants: DTYPE, VECTOR_SIZE, REDUCTION.
#pragma once
#include "common/reducer.cuh"

constexpr int TREE_ARITY = 1 << TREE_ARITY_BITS;

struct ReductionTree {
    const StorageVector* source;
    const uint2* pairs;  // (key, source row) in key order, or null for one segment of all rows with key 0.
    AccumulatorVector* partials;
    u64 source_row_count, vectors_per_row;

    DEVICE u32 get_key(u64 index) const { return pairs ? pairs[index].x : 0; }

    DEVICE AccumulatorVector* get_level(int level) const {
        u64 node_offset = 0;
        for (int i = 1; i < level; i++) node_offset += source_row_count >> TREE_ARITY_BITS * i;
        return partials + node_offset * vectors_per_row;
    }

    // Adds vector `column` of the `node_count` nodes from `first_node` in `level`.
    DEVICE void add_nodes(Reducer<REDUCTION>& reducer, int level, u64 first_node, int node_count, u64 column) const {
        if (level) {
            const AccumulatorVector* nodes = get_level(level) + first_node * vectors_per_row + column;
            reducer.add_range<8>(node_count, [&](u32 i) { return nodes[i * vectors_per_row]; });
        } else if (pairs) {
            reducer.add_range<8>(node_count, [&](u32 i) {
                return load_accumulator(source + pairs[first_node + i].y * vectors_per_row + column);
            });
        } else {
            reducer.add_range<8>(node_count, [&](u32 i) {
                return load_accumulator(source + (first_node + i) * vectors_per_row + column);
            });
        }
    }
};
