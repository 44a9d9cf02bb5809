// Sorts each segment's candidates by descending key: a candidate's rank is the number of keys above its own. A block
// ranks NMS_RANK_SLOTS candidates, and stages all keys through shared memory.
//
// Writes the first `ranked_capacity` candidates with nonzero keys to `ranked_boxes`, their slots to `ranked_slots`, and
// their number to `ranked_counts`.
#include "common/thread.cuh"
#include "detection/candidate.cuh"

constexpr int NUM_THREADS = 256, SLOTS_PER_WARP = NMS_RANK_SLOTS / (NUM_THREADS / 32);
constexpr int KEYS_PER_THREAD = 8, CHUNK_SIZE = KEYS_PER_THREAD * NUM_THREADS;
static_assert(NMS_RANK_SLOTS % (NUM_THREADS / 32) == 0 && SLOTS_PER_WARP <= 32, "one lane writes each slot of a warp");

struct LabelThresholds {
    float values[MAX_DETECTION_CLASSES];
};

KERNEL(NUM_THREADS)
sparsevox_detection_rank_candidates(const u32* __restrict__ candidate_counts, const u64* __restrict__ rank_keys,
                                    const Candidate* __restrict__ candidates, u32 capacity, u32 ranked_capacity,
                                    const __grid_constant__ LabelThresholds thresholds, u32 per_class,
                                    u32* __restrict__ ranked_counts, RankedBox* __restrict__ ranked_boxes,
                                    u32* __restrict__ ranked_slots) {
    __shared__ u64 chunk[CHUNK_SIZE];
    u64 segment = blockIdx.y;
    u32 count = candidate_counts[segment], first_slot = blockIdx.x * NMS_RANK_SLOTS + threadIdx.x / 32 * SLOTS_PER_WARP;
    if (blockIdx.x * NMS_RANK_SLOTS > count) return;

    // The slot after the last candidate has the key 0, so its rank is the number of nonzero keys.
    auto load_key = [&](u32 slot) { return slot < count ? rank_keys[segment * capacity + slot] : 0; };
    u64 keys[SLOTS_PER_WARP];
    u32 greater_counts[SLOTS_PER_WARP] = {};
    #pragma unroll
    for (int i = 0; i < SLOTS_PER_WARP; i++) keys[i] = load_key(first_slot + i);

    for (u32 chunk_begin = 0; chunk_begin < count; chunk_begin += CHUNK_SIZE) {
        u64 loaded_keys[KEYS_PER_THREAD];
        #pragma unroll
        for (int i = 0; i < KEYS_PER_THREAD; i++)
            loaded_keys[i] = load_key(chunk_begin + i * NUM_THREADS + threadIdx.x);
        __syncthreads();
        #pragma unroll
        for (int i = 0; i < KEYS_PER_THREAD; i++) chunk[i * NUM_THREADS + threadIdx.x] = loaded_keys[i];
        __syncthreads();

        for (u32 offset = 0; offset < CHUNK_SIZE && chunk_begin + offset < count; offset += NUM_THREADS) {
            #pragma unroll
            for (int step = 0; step < NUM_THREADS; step += 32) {
                u64 other_key = chunk[offset + step + get_lane_index()];
                #pragma unroll
                for (int i = 0; i < SLOTS_PER_WARP; i++) greater_counts[i] += other_key > keys[i];
            }
        }
    }

    // Lane i writes slot i of the warp.
    u32 slot = first_slot + get_lane_index(), rank = 0;
    u64 key = 0;
    #pragma unroll
    for (int i = 0; i < SLOTS_PER_WARP; i++) {
        u32 greater_count = warp_reduce_add(greater_counts[i]);
        if (i == get_lane_index()) rank = greater_count, key = keys[i];
    }
    if (slot == count && get_lane_index() < SLOTS_PER_WARP) ranked_counts[segment] = min(rank, ranked_capacity);
    if (key == 0 || rank >= ranked_capacity) return;
    Candidate candidate = candidates[segment * capacity + slot];
    ranked_boxes[segment * ranked_capacity + rank] = {
        make_footprint(candidate.values), thresholds.values[candidate.label], per_class ? candidate.label : 0};
    ranked_slots[segment * ranked_capacity + rank] = slot;
}
