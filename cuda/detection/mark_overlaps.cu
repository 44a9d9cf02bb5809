// Writes each segment's `OverlapMask`.
//
// A block processes tiles of NMS_TILE_SIZE by NMS_TILE_SIZE pairs. Few pairs are near enough to intersect, so it
// compacts those into a queue, which keeps all lanes active in the exact test.
#include "common/scan.cuh"
#include "detection/candidate.cuh"
#include "detection/overlap_mask.cuh"

constexpr int NUM_THREADS = 256, PAIRS_PER_THREAD = NMS_TILE_SIZE * NMS_TILE_SIZE / NUM_THREADS;
constexpr int TILE_WORDS = NMS_TILE_SIZE / 32 * NMS_TILE_SIZE;
static_assert(PAIRS_PER_THREAD <= 32 && TILE_WORDS <= NUM_THREADS && 2 * NMS_TILE_SIZE <= NUM_THREADS,
              "a thread has one mask of pairs, and at most one word and one box");

static_assert(ROUND_SIZE % NMS_TILE_SIZE == 0, "a tile's earlier boxes and later boxes are each in one round");

struct alignas(16) AxisAlignedBounds {
    float x, y, half_width, half_height;
};

// The extents of a degenerate box are NaN, which fails every comparison.
DEVICE AxisAlignedBounds compute_bounds(Footprint box) {
    float abs_cos = box.half_dx > 0 ? fabsf(box.cos) : bit_cast<float>(0x7fc00000), abs_sin = fabsf(box.sin);
    return {box.x, box.y, abs_cos * box.half_dx + abs_sin * box.half_dy, abs_sin * box.half_dx + abs_cos * box.half_dy};
}

DEVICE bool is_suppressing(const RankedBox& earlier, const RankedBox& later, bool is_circle) {
    if (earlier.class_id != later.class_id) return false;
    Footprint a = earlier.footprint, b = later.footprint;
    if (is_circle)
        return (b.x - a.x) * (b.x - a.x) + (b.y - a.y) * (b.y - a.y) <= earlier.threshold * earlier.threshold;
    return compute_iou(a.intersect(b), a.get_area(), b.get_area()) > earlier.threshold;
}

KERNEL(NUM_THREADS)
sparsevox_detection_mark_overlaps(const u32* __restrict__ ranked_counts, const RankedBox* __restrict__ ranked_boxes,
                                  u32 ranked_capacity, u32 is_circle, u32* __restrict__ overlaps) {
    // The tile's earlier boxes, followed by its later boxes.
    __shared__ RankedBox boxes[2 * NMS_TILE_SIZE];
    __shared__ AxisAlignedBounds bounds[2 * NMS_TILE_SIZE];
    __shared__ u16 queue[NMS_TILE_SIZE * NMS_TILE_SIZE];
    __shared__ u32 words[TILE_WORDS], queue_length;

    u64 segment = blockIdx.y;
    u32 count = ranked_counts[segment], side = (count + NMS_TILE_SIZE - 1) / NMS_TILE_SIZE;
    ranked_boxes += segment * ranked_capacity;
    OverlapMask<u32> mask(overlaps, ranked_capacity);

    for (u32 tile = blockIdx.x; tile < side * (side + 1) / 2; tile += gridDim.x) {
        // Invert the triangular numbering of the tiles, and correct the rounding of the square root.
        u32 later_tile = sqrtf(2.0f * tile);
        while (later_tile * (later_tile + 1) / 2 > tile) later_tile--;
        while ((later_tile + 1) * (later_tile + 2) / 2 <= tile) later_tile++;
        u32 first_earlier = (tile - later_tile * (later_tile + 1) / 2) * NMS_TILE_SIZE;
        u32 first_later = later_tile * NMS_TILE_SIZE;
        bool is_same_round = first_earlier / ROUND_SIZE == first_later / ROUND_SIZE;

        // Load the boxes. Indices past the count repeat the last box, and their pairs are masked below.
        if (threadIdx.x < 2 * NMS_TILE_SIZE) {
            bool is_earlier = threadIdx.x < NMS_TILE_SIZE;
            u32 index = (is_earlier ? first_earlier : first_later) + threadIdx.x % NMS_TILE_SIZE;
            RankedBox box = ranked_boxes[min(index, count - 1)];
            float radius = is_earlier ? box.threshold : 0.0f;
            boxes[threadIdx.x] = box;
            bounds[threadIdx.x] = is_circle ? AxisAlignedBounds{box.footprint.x, box.footprint.y, radius, radius}
                                            : compute_bounds(box.footprint);
        }
        if (threadIdx.x < TILE_WORDS) words[threadIdx.x] = 0;
        if (threadIdx.x == 0) queue_length = 0;
        __syncthreads();

        // Test the bounds of one later box and PAIRS_PER_THREAD earlier boxes.
        u32 later = threadIdx.x % NMS_TILE_SIZE, earlier_begin = threadIdx.x / NMS_TILE_SIZE * PAIRS_PER_THREAD;
        AxisAlignedBounds own = bounds[NMS_TILE_SIZE + later];
        u32 near_mask = 0;
        #pragma unroll
        for (int i = 0; i < PAIRS_PER_THREAD; i++) {
            AxisAlignedBounds other = bounds[earlier_begin + i];
            bool is_near = fabsf(own.x - other.x) <= own.half_width + other.half_width &&
                           fabsf(own.y - other.y) <= own.half_height + other.half_height;
            near_mask |= u32(is_near) << i;
        }
        int valid_count = first_later + later < count ? int(first_later + later - first_earlier - earlier_begin) : 0;
        if (valid_count < PAIRS_PER_THREAD) near_mask &= make_low_mask(max(valid_count, 0));

        // Append the near pairs to the queue, with one atomic per warp.
        u32 near_count = __popc(near_mask), inclusive_sum = warp_inclusive_sum(near_count), warp_offset = 0;
        if (get_lane_index() == 31) warp_offset = atomicAdd(&queue_length, inclusive_sum);
        u32 offset = __shfl_sync(FULL_WARP_MASK, warp_offset, 31) + inclusive_sum - near_count;
        for (; near_mask; near_mask &= near_mask - 1) {
            queue[offset++] = (earlier_begin + __ffs(near_mask) - 1) * NMS_TILE_SIZE + later;
        }
        __syncthreads();

        // Test the queued pairs exactly.
        for (u32 position = threadIdx.x; position < queue_length; position += NUM_THREADS) {
            u32 i = queue[position] / NMS_TILE_SIZE, j = queue[position] % NMS_TILE_SIZE;
            if (is_suppressing(boxes[i], boxes[NMS_TILE_SIZE + j], is_circle)) {
                u32 bit = is_same_round ? i : j, box = is_same_round ? j : i;
                atomicOr(&words[bit / 32 * NMS_TILE_SIZE + box], 1u << bit % 32);
            }
        }
        __syncthreads();

        // A thread stores the word that it clears for the next tile, so no further barrier is needed.
        if (threadIdx.x >= TILE_WORDS) continue;
        u32 word = threadIdx.x / NMS_TILE_SIZE, box = threadIdx.x % NMS_TILE_SIZE;
        if (is_same_round && first_later + box < count) {
            mask.get_same_round_word(first_earlier % ROUND_SIZE / 32 + word, first_later + box) = words[threadIdx.x];
        } else if (!is_same_round && first_later + 32 * word < count) {
            mask.get_cross_round_word(first_earlier + box, first_later / 32 + word) = words[threadIdx.x];
        }
    }
}
