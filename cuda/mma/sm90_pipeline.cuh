// A producer/consumer pipeline over a circular buffer of stages in shared memory, synchronized by mbarriers.
#pragma once
#include "ptx/address.cuh"
#include "ptx/mbarrier.cuh"

// One warp's position in a pipeline.
template <int NumStages, int StageBytes>
struct PipelineState {
    static_assert(2 * NumStages <= 32, "one warp must initialize all barriers");

    // The full and the empty barrier of each stage.
    using Barriers = u64[NumStages][2];

    u32 stages_address, barriers_address, stage = 0, phase = 0;

    DEVICE PipelineState(const void* stages, const Barriers& barriers)
        : stages_address(make_uniform_shared_address(stages)),
          barriers_address(make_uniform_shared_address(barriers)) {}

    DEVICE Mbarrier full_barrier() const { return {barriers_address + 16 * stage}; }
    DEVICE Mbarrier empty_barrier() const { return {barriers_address + 16 * stage + 8}; }

    // One warp must call this, followed by `__syncthreads`.
    DEVICE void init_barriers(u32 producer_arrival_count, u32 consumer_arrival_count) const {
        if (get_lane_index() < 2 * NumStages) {
            Mbarrier{barriers_address + 8 * get_lane_index()}.init(get_lane_index() % 2 ? consumer_arrival_count
                                                                                        : producer_arrival_count);
        }
    }

    // Waits until the current stage is empty, and returns its shared address. The first pass does not block.
    DEVICE u32 producer_acquire() const {
        empty_barrier().wait(phase ^ 1);
        return stages_address + stage * StageBytes;
    }

    // Waits until the current stage is full, and returns its shared address.
    DEVICE u32 consumer_wait() const {
        full_barrier().wait(phase);
        return stages_address + stage * StageBytes;
    }

    DEVICE void advance() {
        if (++stage == NumStages) {
            stage = 0;
            phase ^= 1;
        }
    }
};

// Signals that this warp has finished reading the stage of `empty_barrier`.
DEVICE void consumer_release(Mbarrier empty_barrier) {
    if (get_lane_index() == 0) empty_barrier.arrive();
}
