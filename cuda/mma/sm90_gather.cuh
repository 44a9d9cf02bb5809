// Gathers rows from global memory into a swizzled `wgmma` operand tile.
// NOTE: TMA on sm_90 cannot gather by index, so the rows are copied by `cp.async`.
#pragma once
#include "ptx/cp_async.cuh"
#include "ptx/wgmma.cuh"

// Eight lanes copy one 128-byte tile row, so a warp copies four rows per instruction.
struct GatherLoader {
    const u8* source;  // Includes this lane's byte offset within a row.
    u32 source_row_count;
    u32 tile_offsets[2];  // The swizzle repeats every 8 rows, so two offsets cover all of this lane's rows.

    DEVICE GatherLoader(const u8* source, u32 source_row_count, u32 first_tile_row)
        : source(keep_in_register(source)), source_row_count(source_row_count) {
        #pragma unroll
        for (int i = 0; i < 2; i++) {
            tile_offsets[i] = get_swizzled_offset(first_tile_row + 4 * i + get_lane_index() / 8, get_lane_index() % 8);
        }
    }

    // Copies 16 bytes of `source_row` to tile row `first_tile_row + 4 * i + lane / 8`, or zeros if it is out of range.
    template <int RowBytes>
    DEVICE void load(u32 tile_address, int i, u32 source_row, int byte_offset = 0) const {
        cp_async_zfill(tile_address + tile_offsets[i % 2] + i / 2 * 1024,
                       source + u64(source_row) * RowBytes + byte_offset, source_row < source_row_count);
    }
};
