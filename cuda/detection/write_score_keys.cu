// The first pass of `select.cuh`. Writes the key of each item's logit to `score_keys`, or 0 if the item is not eligible
// or pads the tile. Segment `sample * group_count + group` has the items of `groups.values[group]` in row-major order.
// It also zeroes `candidate_counts`.
#include "detection/map_view.cuh"
#include "detection/select.cuh"

// Item `i` of a cell has the maximum logit of `channel_count` channels from `first_channel + i * channel_step`.
struct ScoreGroup {
    MapView map;
    u32 items_per_cell, first_channel, channel_step, channel_count;
};

struct ScoreGroups {
    ScoreGroup values[MAX_DETECTION_CLASSES];
};

DEVICE bool has_greater_neighbor(const MapView& map, Cell cell, u32 channel, u32 height, u32 width, float logit) {
    bool is_found = false;
    for (u32 row = max(cell.row, 1u) - 1; row < min(cell.row + 2, height); row++) {
        for (u32 column = max(cell.column, 1u) - 1; column < min(cell.column + 2, width); column++) {
            is_found |= map.read({cell.sample, row, column}, channel) > logit;
        }
    }
    return is_found;
}

KERNEL(NUM_THREADS, 2)
sparsevox_detection_write_score_keys(const __grid_constant__ ScoreGroups groups, u32 group_count, u32 height, u32 width,
                                     float min_logit, u32 peaks_only, SelectState* states, u32* __restrict__ score_keys,
                                     u32* __restrict__ candidate_counts) {
    __shared__ u32 counts[NUM_BINS];
    if (blockIdx.x == 0 && threadIdx.x == 0) candidate_counts[blockIdx.y] = 0;
    ScoreGroup group = groups.values[blockIdx.y % group_count];

    KeyVector keys = {};
    #pragma unroll
    for (int i = 0; i < 4; i++) {
        u32 index = blockIdx.x * SELECT_TILE_SIZE + i * NUM_THREADS + threadIdx.x;
        u32 cell_index = index / group.items_per_cell;
        if (cell_index >= height * width) continue;
        Cell cell = {blockIdx.y / group_count, cell_index / width, cell_index % width};
        u32 channel = group.first_channel + index % group.items_per_cell * group.channel_step;
        float logit = group.map.find_max(cell, channel, group.channel_count).value;
        if (logit >= min_logit &&
            !(peaks_only && has_greater_neighbor(group.map, cell, channel, height, width, logit))) {
            keys[i] = make_score_key(logit);
        }
    }
    #pragma unroll
    for (int i = 0; i < 4; i++)
        score_keys[get_tile_index() * SELECT_TILE_SIZE + i * NUM_THREADS + threadIdx.x] = keys[i];
    count_digits(states[blockIdx.y], 0, keys, 0, counts);
}
