// Computes `level` of a `ReductionTree` from the level below it, with one thread per vector of a node.
//
// Constants: those of `scatter/segments.cuh`.
#include "scatter/segments.cuh"

KERNEL(128)
sparsevox_scatter_reduce_tree_level(const StorageVector* source, const uint2* pairs, AccumulatorVector* partials,
                                    u64 source_row_count, FastDivmod vectors_per_row, u64 level) {
    const ReductionTree tree = {source, pairs, partials, source_row_count, vectors_per_row.divisor};
    u64 node = get_global_thread_index();
    const u64 column = vectors_per_row.divmod(node), shift = TREE_ARITY_BITS * level;

    // Skip a node that spans several segments.
    if (node >= source_row_count >> shift || tree.get_key(node << shift) != tree.get_key((node + 1 << shift) - 1))
        return;

    // Reduce its children.
    Reducer<REDUCTION> reducer;
    tree.add_nodes(reducer, level - 1, node * TREE_ARITY, TREE_ARITY, column);
    tree.get_level(level)[node * vectors_per_row.divisor + column] = reducer.accum;
}
