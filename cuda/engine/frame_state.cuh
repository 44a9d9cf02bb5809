// The device-side counters of a frame. `src/engine/plan/frame_state.rs` computes their addresses.
#pragma once
#include "common/types.cuh"

enum FrameStatus : u32 { SUCCESS, CAPACITY_EXCEEDED, INVALID_INPUT };

struct FrameState {
    u32 input_row_count, is_invalid, serial_number, input_capacity;
    // Whether an index that the network computed is out of range, which may follow from an exceeded capacity.
    u32 has_invalid_index;
};
static_assert(sizeof(FrameState) == 4 * FRAME_STATE_LEN, "the host must compute the same offsets");

// The first two fields are the `readback` of the kernel that counts the level's rows.
struct LevelCounters {
    u32 row_count, scratch, capacity;
};
static_assert(sizeof(LevelCounters) == 4 * LEVEL_COUNTERS_LEN, "the host must compute the same offsets");
