// The partition of a matrix that both batch norm kernels use. Block (x, y) has column tile x and row chunk y.
//
// Constants: DTYPE, VECTOR_SIZE, ACTIVATION; IS_BACKWARD, which selects the gradient; HAS_RESIDUAL.
#pragma once
#include "common/activation.cuh"
#include "common/vectorized.cuh"

constexpr int NUM_THREADS = BATCH_NORM_THREADS, NUM_WARPS = NUM_THREADS / 32;
constexpr int MAX_CHANNELS_PER_BLOCK = constexpr_min(256 / sizeof(Element), 32 * VECTOR_SIZE);
static_assert(MAX_CHANNELS_PER_BLOCK <= NUM_THREADS, "the block reductions need one thread per channel");

// The rows whose loads one thread has in flight.
constexpr int ROWS_PER_BATCH = IS_BACKWARD && HAS_RESIDUAL ? 3 : IS_BACKWARD || HAS_RESIDUAL ? 4 : 8;

struct Tiling {
    u32 row_count, rows_per_chunk, chunk_count, vectors_per_row, log2_lanes_per_row;

    // Partitions only the leading `*valid_row_count` rows, unless that is null. The result does not depend on the
    // number of padding rows. Returns whether this block has a chunk.
    DEVICE bool exclude_padding(const u32* valid_row_count) {
        if (!valid_row_count) return true;
        row_count = min(row_count, *valid_row_count);
        rows_per_chunk = max((row_count + chunk_count - 1) / chunk_count,
                             u32(BATCH_NORM_MIN_ROWS_PER_THREAD * NUM_THREADS) >> log2_lanes_per_row);
        chunk_count = max((row_count + rows_per_chunk - 1) / rows_per_chunk, 1u);
        return blockIdx.y < chunk_count;
    }

    DEVICE u64 get_channel_count() const { return u64(vectors_per_row) * VECTOR_SIZE; }
    DEVICE u32 get_lanes_per_row() const { return 1 << log2_lanes_per_row; }
    DEVICE u32 get_lane_in_row() const { return threadIdx.x & get_lanes_per_row() - 1; }
    DEVICE u32 get_column() const { return (blockIdx.x << log2_lanes_per_row) + get_lane_in_row(); }
    DEVICE u32 get_chunk_row_count(u32 chunk) const { return min(rows_per_chunk, row_count - chunk * rows_per_chunk); }

    // This thread processes that many vectors, `get_thread_pitch` apart, from `get_thread_offset`.
    DEVICE u32 get_thread_row_count() const {
        const u32 row_step = NUM_THREADS >> log2_lanes_per_row;
        return get_column() < vectors_per_row
                   ? (get_chunk_row_count(blockIdx.y) + row_step - 1 - (threadIdx.x >> log2_lanes_per_row)) / row_step
                   : 0;
    }

    // `row_pitch` is the number of vectors from one row of a matrix to the next.
    DEVICE u64 get_thread_offset(u32 row_pitch) const {
        return u64(blockIdx.y * rows_per_chunk + (threadIdx.x >> log2_lanes_per_row)) * row_pitch + get_column();
    }

    DEVICE u64 get_thread_pitch(u32 row_pitch) const { return u64(NUM_THREADS >> log2_lanes_per_row) * row_pitch; }
};
