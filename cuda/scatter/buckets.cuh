// One bucket of source rows per target row. A bucket consists of a zero-initialized header, and one column of
// `overflow_entries`, which is [capacity - INLINE_CAPACITY][target row count]. One extra header follows the last: its
// `count` is nonzero if the buckets are invalid.
#pragma once
#include "common/thread.cuh"

constexpr u32 INLINE_CAPACITY = BUCKET_INLINE_CAPACITY;

// One 64-bit atomic addition updates both `count` and `row_sum`. The first entry is not stored, because it equals
// `row_sum` minus the other entries.
struct alignas(16) BucketHeader {
    u32 count, row_sum, entries[INLINE_CAPACITY - 1];
};
static_assert(sizeof(BucketHeader) == 4 * (1 + INLINE_CAPACITY), "the host allocates headers without padding");
