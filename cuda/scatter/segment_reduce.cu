// Adds the reduction of each segment to the row of `output` that its key selects, with one thread per vector. The tree
// has `level_count` levels of partials. If `segment_ranges` is null, one segment has all rows.
//
// Constants: those of `scatter/segments.cuh`.
#include "scatter/segments.cuh"

KERNEL(128)
sparsevox_scatter_segment_reduce(const StorageVector* source, const uint2* pairs, AccumulatorVector* partials,
                                 u64 source_row_count, FastDivmod vectors_per_row, u64 level_count,
                                 const uint2* segment_ranges, StorageVector* output, u64 target_row_count) {
    const ReductionTree tree = {source, pairs, partials, source_row_count, vectors_per_row.divisor};
    u64 row = get_global_thread_index();
    const u64 column = vectors_per_row.divmod(row);
    if (row >= target_row_count) return;

    // Load the segment's range and the output's initial value.
    const u32 begin = segment_ranges ? segment_ranges[row].x : 0,
              end = segment_ranges ? segment_ranges[row].y : source_row_count;
    if (begin == end) return;
    AccumulatorVector result = load_accumulator(output + row * vectors_per_row.divisor + column);

    // Cover the segment with the largest nodes that it contains.
    Reducer<REDUCTION> reducer;
    for (u32 index = begin; index < end;) {
        int level = 0;
        while (level < level_count && index % (TREE_ARITY << TREE_ARITY_BITS * level) == 0 &&
               end - index >= TREE_ARITY << TREE_ARITY_BITS * level) {
            level++;
        }

        u32 first_node = index >> TREE_ARITY_BITS * level;
        u32 node_count = min(end - index >> TREE_ARITY_BITS * level, TREE_ARITY - first_node % TREE_ARITY);
        tree.add_nodes(reducer, level, first_node, node_count, column);
        index += node_count << TREE_ARITY_BITS * level;
    }

    // Add the result to the output.
    reducer.add_result_to(result, end - begin);
    store_accumulator(output + row * vectors_per_row.divisor + column, result);
}
