// A copy whose source is contiguous along the second-to-last axis, and whose destination is contiguous along the last.
// A block transposes one tile of those two axes in shared memory. Their sizes in `layout` count tiles, whereas `height`
// and `width` count units.
//
// Constants: UNIT_BYTES, RANK.
#include "copy/axes.cuh"

constexpr int NUM_THREADS = 256;
constexpr int TILE_SIZE = TRANSPOSE_TILE_SIZE, LINES_PER_ITERATION = NUM_THREADS / TILE_SIZE;
constexpr int NUM_ITERATIONS = TILE_SIZE / LINES_PER_ITERATION;
static_assert(NUM_THREADS % TILE_SIZE == 0 && TILE_SIZE % LINES_PER_ITERATION == 0,
              "threads must cover a tile exactly");
static_assert(RANK >= 2, "a transpose needs two axes");

KERNEL(NUM_THREADS)
sparsevox_copy_transpose(const u8* source, i64 source_byte_offset, u8* destination, i64 destination_byte_offset,
                         CopyAxes layout, i64 height, i64 width) {
    // NOTE: padding of at least one 4-byte bank avoids bank conflicts in column reads.
    __shared__ Unit tile[TILE_SIZE][TILE_SIZE + (UNIT_BYTES < 4 ? 4 / UNIT_BYTES : 1)];

    // Locate the tile.
    const CopyAxis &row_axis = layout.axes[RANK - 2], &column_axis = layout.axes[RANK - 1];
    u64 index = blockIdx.x;
    i64 first_column = column_axis.size.divmod(index) * TILE_SIZE, first_row = row_axis.size.divmod(index) * TILE_SIZE;
    i64 source_offset = first_row * row_axis.source_stride + first_column * column_axis.source_stride;
    i64 destination_offset = first_row * row_axis.destination_stride + first_column * column_axis.destination_stride;
    layout.add_offsets<RANK - 2>(index, source_offset, destination_offset);
    int row_count = min(height - first_row, i64(TILE_SIZE)), column_count = min(width - first_column, i64(TILE_SIZE));
    int thread_x = threadIdx.x % TILE_SIZE, thread_y = threadIdx.x / TILE_SIZE;

    // Load the tile, with adjacent threads on adjacent rows.
    const Unit* thread_source =
        reinterpret_cast<const Unit*>(source + source_byte_offset) + source_offset + thread_x * row_axis.source_stride;
    Unit values[NUM_ITERATIONS] = {};
    #pragma unroll
    for (int i = 0; i < NUM_ITERATIONS; i++) {
        if (thread_x < row_count && thread_y + i * LINES_PER_ITERATION < column_count) {
            values[i] = thread_source[(thread_y + i * LINES_PER_ITERATION) * column_axis.source_stride];
        }
    }
    #pragma unroll
    for (int i = 0; i < NUM_ITERATIONS; i++) tile[thread_y + i * LINES_PER_ITERATION][thread_x] = values[i];
    __syncthreads();

    // Store it, with adjacent threads on adjacent columns.
    Unit* thread_destination = reinterpret_cast<Unit*>(destination + destination_byte_offset) + destination_offset +
                               thread_x * column_axis.destination_stride;
    #pragma unroll
    for (int i = 0; i < NUM_ITERATIONS; i++) {
        int row = thread_y + i * LINES_PER_ITERATION;
        if (thread_x < column_count && row < row_count)
            thread_destination[row * row_axis.destination_stride] = tile[thread_x][row];
    }
}
