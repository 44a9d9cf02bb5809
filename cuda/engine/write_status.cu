// Compares each level's row count with its capacity. Writes the `FrameStatus` to `status_buffer[0]`, and the row count
// of output i to `status_buffer[1 + i]`. `host_buffer` receives the frame's serial number, followed by the same values.
//
// Output i has its row count `output_count_offsets[i]` words after the start of `frame_state`. If
// `requires_distinct_sites`, duplicate input coordinates also report CAPACITY_EXCEEDED, because the frame needs another
// plan.
#include "common/thread.cuh"
#include "engine/frame_state.cuh"

KERNEL(32)
sparsevox_engine_write_status(FrameState* frame_state, const LevelCounters* levels, u64 level_count,
                              const u32* output_count_offsets, u64 output_count, u64 requires_distinct_sites,
                              u32* status_buffer, volatile u32* host_buffer) {
    // Compute the status.
    const FrameState frame = *frame_state;
    bool capacity_exceeded = frame.input_row_count >= frame.input_capacity ||
                             (requires_distinct_sites && levels[0].row_count != frame.input_row_count);
    for (u64 i = get_lane_index(); i < level_count; i += 32)
        capacity_exceeded |= levels[i].row_count >= levels[i].capacity;
    capacity_exceeded = __any_sync(FULL_WARP_MASK, capacity_exceeded);
    const bool is_invalid = frame.is_invalid || (frame.has_invalid_index && !capacity_exceeded);
    const u32 status = is_invalid ? INVALID_INPUT : capacity_exceeded ? CAPACITY_EXCEEDED : SUCCESS;
    __syncwarp();
    if (get_lane_index()) return;

    // Reset the flags for the next frame, and write the results.
    frame_state->is_invalid = frame_state->has_invalid_index = 0;
    host_buffer[1] = status_buffer[0] = status;
    for (u64 i = 0; i < output_count; i++) {
        const u32 row_count = status ? 0 : reinterpret_cast<const u32*>(frame_state)[output_count_offsets[i]];
        host_buffer[2 + i] = status_buffer[1 + i] = row_count;
    }

    // NOTE: the host polls the serial number, so a system-scope fence must order the results before it.
    __threadfence_system();
    host_buffer[0] = frame.serial_number;
}
