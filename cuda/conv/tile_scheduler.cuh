// Schedulers that assign the work of a convolution to blocks and warps. Results do not depend on timing.
#pragma once
#include "common/thread.cuh"

// Each warp fetches its next tile of `TileRows` slots by `atomicAdd` on `tile_counter`. Tiles are interleaved over the
// blocks and issued in descending order, because the last slots of a sorted table have the most active taps.
template <int TileRows>
struct DynamicTileScheduler {
    u32* tile_counter;  // In shared memory. Its initial value is the number of statically assigned tiles.
    u32 row_count;

    // Returns the first slot of the block's tile `tile_index`. After the last tile it wraps to `row_count` or more.
    DEVICE u32 get_first_slot(u32 tile_index) const {
        return ((row_count - 1) / TileRows - tile_index * gridDim.x - blockIdx.x) * TileRows;
    }

    // Returns the first slot of the warp's next tile.
    DEVICE u32 fetch_next_tile() const {
        return get_first_slot(make_warp_uniform(get_lane_index() ? 0 : atomicAdd(tile_counter, 1)));
    }
};

// A range of slots, which may extend beyond the table.
struct SlotRange {
    u32 first_slot, slot_count;
};

// Assigns tiles of `TileRows` slots to persistent blocks in waves. `NumNTiles` consecutive blocks process the same
// ones.
//
// `schedule`, if not null, lists the tiles by descending work, followed by the number of those that have any. Odd waves
// then assign them in reverse block order, which balances the blocks.
//
// If there are few waves, and the last with work leaves blocks idle, its first tiles are each split between two blocks.
template <int TileRows, int NumNTiles>
struct PersistentTileScheduler {
    static constexpr u32 MAX_SPLIT_WAVES = 3;

    const u32* schedule;
    u32 tile_count, first_split_index = 0, split_count = 0, wave = 0;

    // The next tile, and its index among the halves. The tile is whole unless that is less than `2 * split_count`.
    u32 next_tile, next_half_index;

    DEVICE PersistentTileScheduler(const u32* schedule, u32 row_count)
        : schedule(schedule), tile_count((row_count + TileRows - 1) / TileRows) {
        if (tile_count < MAX_SPLIT_WAVES * get_block_count()) {
            const u32 active_count = schedule ? min(__ldg(schedule + tile_count), tile_count) : tile_count;
            const u32 last_wave_size = active_count % get_block_count(),
                      idle_count = get_block_count() - last_wave_size;

            // After the first wave, the tiles have similar work, so splitting only some of them would not save time.
            first_split_index = active_count - last_wave_size;
            split_count = first_split_index && idle_count < last_wave_size ? 0 : min(last_wave_size, idle_count);
        }
        prefetch_tile();
    }

    DEVICE static u32 get_block_count() { return gridDim.x / NumNTiles; }

    DEVICE void prefetch_tile() {
        const u32 block = blockIdx.x / NumNTiles;
        const u32 item = wave * get_block_count() + (schedule && wave % 2 ? get_block_count() - 1 - block : block);
        wave++;

        next_half_index = item - first_split_index;
        const u32 index = item < first_split_index            ? item
                          : next_half_index < 2 * split_count ? first_split_index + next_half_index / 2
                                                              : item - split_count;
        next_tile = index >= tile_count ? INVALID_INDEX : schedule ? __ldg(schedule + index) : index;
    }

    // Writes the slots of the next tile to `range`, and prefetches its successor. Returns false if no tile remains.
    DEVICE bool get_next_range(SlotRange& range) {
        const bool is_half = next_half_index < 2 * split_count, is_valid = next_tile < tile_count;
        range.first_slot = next_tile * TileRows + (is_half && next_half_index % 2 ? TileRows / 2 : 0);
        range.slot_count = is_half ? TileRows / 2 : TileRows;
        prefetch_tile();
        return is_valid;
    }
};

// Assigns the K blocks of one tap to the splits (`blockIdx.y`) that overlap it, interleaved in the order in which the
// splits reach them. All blocks then advance through the rows together, and reuse each other's rows in L2.
struct InterleavedSplitKScheduler {
    u32 base_k_block, split_stride;
    u32 first_split_begin;  // The iteration at which the tap's first split enters the tap.
    u32 last_split_end;     // The iteration at which its last split leaves the tap.
    u32 first_iteration, step_count;

    // The tap has the K blocks in [`begin`, `end`), and each split has `split_size` K blocks.
    DEVICE InterleavedSplitKScheduler(u32 begin, u32 end, u32 split_size)
        : base_k_block(begin + blockIdx.y - begin / split_size),
          split_stride(end / split_size - begin / split_size),
          first_split_begin(begin % split_size),
          last_split_end(end % split_size),
          first_iteration(max(begin, blockIdx.y * split_size) - blockIdx.y * split_size),
          step_count(min(end - blockIdx.y * split_size, split_size) - first_iteration) {}

    DEVICE u32 get_k_block(u32 step) const {
        const u32 iteration = first_iteration + step;
        return base_k_block + split_stride * iteration + min(last_split_end, iteration) -
               min(first_split_begin, iteration + 1);
    }
};
