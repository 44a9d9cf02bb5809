// Adds the reduction of each bucket to its row of `output`. Source rows are reduced in ascending order, so the result
// is deterministic. If the buckets are invalid, `output` is unchanged.
//
// Constants: DTYPE, VECTOR_SIZE, REDUCTION; LANES_PER_ROW threads of VECTORS_PER_THREAD vectors cover one row.
#include "common/reducer.cuh"
#include "scatter/buckets.cuh"

constexpr int NUM_THREADS = 256;
constexpr int ROWS_PER_BATCH = VECTORS_PER_THREAD > 1 ? 3 : 4;
constexpr int VECTORS_PER_ROW = VECTORS_PER_THREAD * LANES_PER_ROW;

KERNEL(NUM_THREADS, VECTORS_PER_THREAD > 1 ? 3 : 4)
sparsevox_scatter_bucket_reduce(const StorageVector* __restrict__ source, const BucketHeader* __restrict__ headers,
                                const u32* __restrict__ overflow_entries, u32 target_row_count,
                                StorageVector* __restrict__ output) {
    // Headers are loaded one iteration ahead.
    u64 work_index = u64(blockIdx.x) * NUM_THREADS * BUCKET_ROWS_PER_THREAD + threadIdx.x;
    u32 next_row, next_lane_in_row;
    BucketHeader next_header;
    auto prefetch_header = [&](u64 index) {
        next_lane_in_row = index % LANES_PER_ROW;
        next_row = index / LANES_PER_ROW;
        next_header = next_row < target_row_count ? headers[next_row] : BucketHeader{};
    };
    prefetch_header(work_index);
    if (headers[target_row_count].count) return;

    #pragma unroll 1
    for (int iteration = 1; iteration <= BUCKET_ROWS_PER_THREAD; iteration++) {
        const u32 row = next_row, lane_in_row = next_lane_in_row;
        const BucketHeader header = next_header;
        if (iteration < BUCKET_ROWS_PER_THREAD) prefetch_header(work_index += NUM_THREADS);
        if (!header.count) continue;

        // Load the output's initial values.
        StorageVector* destination = output + u64(row) * VECTORS_PER_ROW + lane_in_row;
        StorageVector initial_values[VECTORS_PER_THREAD];
        #pragma unroll
        for (int j = 0; j < VECTORS_PER_THREAD; j++) initial_values[j] = load_vector(destination + j * LANES_PER_ROW);

        Reducer<REDUCTION> reducers[VECTORS_PER_THREAD];
        #pragma unroll 1
        for (u32 reduced_count = 0, min_source_row = 0; reduced_count < header.count; reduced_count += ROWS_PER_BATCH) {
            // Select the lowest entries from `min_source_row` by insertion sort, and recover the unstored first entry.
            u32 source_rows[ROWS_PER_BATCH], first_entry = header.row_sum;
            #pragma unroll
            for (u32& source_row : source_rows) source_row = INVALID_INDEX;
            auto insert_entry = [&](u32 entry) {
                first_entry -= entry;
                entry = entry < min_source_row ? INVALID_INDEX : entry;
                #pragma unroll
                for (u32& source_row : source_rows) {
                    const u32 lower = min(source_row, entry);
                    entry = max(source_row, entry);
                    source_row = lower;
                }
            };
            #pragma unroll
            for (u32 i = 1; i < INLINE_CAPACITY; i++) {
                if (i < header.count) insert_entry(header.entries[i - 1]);
            }
            #pragma unroll 1
            for (u32 i = INLINE_CAPACITY; i < header.count; i += 4) {
                u32 entries[4];
                #pragma unroll
                for (u32 k = 0; k < 4; k++) {
                    if (i + k < header.count)
                        entries[k] = overflow_entries[u64(i + k - INLINE_CAPACITY) * target_row_count + row];
                }
                #pragma unroll
                for (u32 k = 0; k < 4; k++) {
                    if (i + k < header.count) insert_entry(entries[k]);
                }
            }
            insert_entry(first_entry);
            min_source_row = source_rows[ROWS_PER_BATCH - 1] + 1;

            // Load the selected rows.
            StorageVector values[ROWS_PER_BATCH][VECTORS_PER_THREAD];
            #pragma unroll
            for (u32 i = 0; i < ROWS_PER_BATCH; i++) {
                const StorageVector* lane_source = source + u64(source_rows[i]) * VECTORS_PER_ROW + lane_in_row;
                #pragma unroll
                for (int j = 0; j < VECTORS_PER_THREAD; j++) {
                    if (source_rows[i] != INVALID_INDEX) values[i][j] = load_streaming(lane_source + j * LANES_PER_ROW);
                }
            }

            // Reduce them in order.
            #pragma unroll
            for (u32 i = 0; i < ROWS_PER_BATCH; i++) {
                #pragma unroll
                for (int j = 0; j < VECTORS_PER_THREAD; j++) {
                    if (source_rows[i] != INVALID_INDEX) reducers[j].add(to_accumulator(values[i][j]));
                }
            }
        }

        // Add the result to the output.
        #pragma unroll
        for (int j = 0; j < VECTORS_PER_THREAD; j++) {
            AccumulatorVector result = to_accumulator(initial_values[j]);
            reducers[j].add_result_to(result, header.count);
            store_accumulator(destination + j * LANES_PER_ROW, result);
        }
    }
}
