// The coordinate index: a 32-ary tree of occupancy bit masks over cell keys, which `src/map/index.rs` describes.
//
// Each level consumes 5 bits of a key. The rank of a set bit within its level is the index of its child in the next
// level. In the last level it is the index of the site in ascending key order.
#pragma once
#include "map/site.cuh"
#include "ptx/address.cuh"

struct alignas(8) OccupancyNode {
    u32 bits;          // One bit per occupied child.
    u32 prefix_count;  // The number of set bits in the preceding nodes of the level.

    DEVICE u32 count_bits_before(u32 child) const {
        return prefix_count + __popc(bits & ~__funnelshift_l(0, ~0u, child));
    }

    DEVICE u32 get_rank(u32 child) const { return bits >> child & 1 ? count_bits_before(child) : INVALID_INDEX; }
};

// The nodes of one level. An out-of-range index reads an empty node.
struct OccupancyLevel {
    const OccupancyNode* nodes;
    u32 node_count;

    DEVICE OccupancyNode operator[](u32 index) const {
        return bit_cast<OccupancyNode>(index < node_count ? __ldg(reinterpret_cast<const u64*>(nodes + index)) : 0);
    }
};

// The layout of an index. Its methods take the index's buffer as `nodes`.
struct CoordIndex {
    Grid grid;
    u32 level_count, row_count, is_sorted;
    u64 level_offsets[MAX_INDEX_LEVELS + 1];  // In nodes. Entry `level_count` is the offset of the inverted first rows.

    DEVICE u32 get_node_count(u32 level) const { return level_offsets[level + 1] - level_offsets[level]; }

    DEVICE OccupancyLevel get_level(const OccupancyNode* nodes, u32 level) const {
        return {keep_in_register(nodes + level_offsets[level]), get_node_count(level)};
    }

    DEVICE u32 get_root_index(u64 key) const { return key >> 5 * level_count; }

    DEVICE u32 get_child(u64 key, u32 level) const { return key >> 5 * (level_count - 1 - level) & 31; }

    // Returns the index of the node of `key` in `target_level`, or INVALID_INDEX if it is absent. Beyond the last
    // level, that is its rank.
    DEVICE u32 find(const OccupancyNode* nodes, u64 key, u32 target_level = INVALID_INDEX) const {
        u32 node_index = get_root_index(key);
        #pragma unroll 1
        for (u32 level = 0; level < min(target_level, level_count); level++)
            node_index = get_level(nodes, level)[node_index].get_rank(get_child(key, level));
        return node_index;
    }

    // Looks up the `RunLength` consecutive cells from each key. `indices` start as root indices, or as INVALID_INDEX to
    // skip a run, and end as the rank of each run's first occupied cell. The low bits of `occupancy` receive one bit
    // per cell. All runs descend together, so that their loads overlap.
    //
    // A run spans at most two adjacent nodes of a level. Between levels, the two low bits of `occupancy` indicate which
    // of them exist. Those that do are consecutive, from `indices` on.
    template <int RunLength, int NumKeys>
    DEVICE void find_runs(const OccupancyNode* nodes, const u64 (&keys)[NumKeys], u32 (&indices)[NumKeys],
                          u32 (&occupancy)[NumKeys]) const {
        static_assert(RunLength < 32, "a run must span at most two leaves");

        auto descend_level = [&](u32 level, bool is_root) {
            const OccupancyLevel level_nodes = get_level(nodes, level);
            const u32 shift = 5 * (level_count - 1 - level) & 63;

            // Load the first node, and the bits of the next if the run spans two leaves. The buffer ends with padding.
            OccupancyNode first_nodes[NumKeys];
            u32 next_bits[NumKeys];
            #pragma unroll
            for (int i = 0; i < NumKeys; i++) {
                if (!is_root && !(occupancy[i] & (RunLength > 1 ? 3 : 1))) indices[i] = INVALID_INDEX;
                const bool needs_next = int(~u32(keys[i]) % 32) < RunLength - 1;
                const OccupancyNode* node = level_nodes.nodes + indices[i];
                first_nodes[i] = level_nodes[indices[i]];
                next_bits[i] = needs_next & indices[i] < level_nodes.node_count ? __ldg(&node[1].bits) : 0;
            }

            #pragma unroll
            for (int i = 0; i < NumKeys; i++) {
                if (RunLength > 1 && !is_root) {
                    const bool has_first = occupancy[i] & 1, has_second = occupancy[i] & 2;
                    next_bits[i] = !has_first ? first_nodes[i].bits : has_second ? next_bits[i] : 0;
                    first_nodes[i].bits = has_first ? first_nodes[i].bits : 0;
                }
                indices[i] = first_nodes[i].count_bits_before(keys[i] >> shift);
                occupancy[i] = __funnelshift_r(first_nodes[i].bits, next_bits[i], keys[i] >> shift);
            }
        };

        descend_level(0, true);
        #pragma unroll 1
        for (u32 level = 1; level < level_count; level++) descend_level(level, false);
    }

    // Returns the bit-inverted lowest row index of each rank. The array exists only if the rows are not sorted.
    template <class Node>
    DEVICE auto* get_inverted_first_rows(Node* nodes) const {
        return reinterpret_cast<conditional_t<is_same_v<Node, OccupancyNode>, u32, const u32>*>(
            nodes + level_offsets[level_count]);
    }

    DEVICE u32 get_first_row(const OccupancyNode* nodes, u32 rank) const {
        return rank >= row_count ? INVALID_INDEX : is_sorted ? rank : ~get_inverted_first_rows(nodes)[rank];
    }
};
