// Copies several strided tensors, and converts them to another floating-point type. A block processes one tile of one
// tensor: TILE_SIZE by TILE_SIZE elements of its last two axes, or as many consecutive elements if it is packed.
//
// Constants: SOURCE_DTYPE, DESTINATION_DTYPE.
#include "common/registers.cuh"

using Source = StorageType<SOURCE_DTYPE>;
using Destination = StorageType<DESTINATION_DTYPE>;
using Register = RegisterType<DESTINATION_DTYPE>;

constexpr int NUM_THREADS = 256, RANK = MAX_CONVERSION_RANK;
constexpr int TILE_SIZE = CONVERSION_TILE_SIZE, LINES_PER_ITERATION = NUM_THREADS / TILE_SIZE;
constexpr int NUM_ITERATIONS = TILE_SIZE / LINES_PER_ITERATION;
constexpr int PACKED_VECTOR_SIZE = 4;

// Mirrors the host's `ConversionKind`.
enum class ConversionKind : u32 { PACKED, STRIDED, TRANSPOSED };

struct Conversion {
    const Source* source;
    Destination* destination;
    u32 first_block;
    ConversionKind kind;
    // Unless it is negative, the pointer is a byte offset from this element of `base_addresses`.
    int source_base_index, destination_base_index;
    int sizes[RANK], source_strides[RANK], destination_strides[RANK];
};

struct Conversions {
    Conversion entries[MAX_CONVERSIONS];
};

DEVICE void convert_packed(const Source* __restrict__ source, Destination* __restrict__ destination, u32 element_count,
                           u32 tile) {
    constexpr int VECTORS_PER_THREAD = NUM_ITERATIONS / PACKED_VECTOR_SIZE, PITCH = NUM_THREADS * PACKED_VECTOR_SIZE;
    const u32 begin = tile * TILE_SIZE * TILE_SIZE, first_index = begin + threadIdx.x * PACKED_VECTOR_SIZE;
    const u32 end = min(element_count, begin + TILE_SIZE * TILE_SIZE);
    const bool is_aligned = (u64(source) | u64(destination)) % 16 == 0;
    if (!is_aligned || end - begin < TILE_SIZE * TILE_SIZE) {
        #pragma unroll 4
        for (u32 i = begin + threadIdx.x; i < end; i += NUM_THREADS)
            destination[i] = from_register<Destination>(Register(to_register(source[i])));
        return;
    }

    Vector<Register, PACKED_VECTOR_SIZE> values[VECTORS_PER_THREAD];
    #pragma unroll
    for (int i = 0; i < VECTORS_PER_THREAD; i++) {
        const auto loaded = load_registers<PACKED_VECTOR_SIZE>(source + first_index + i * PITCH);
        #pragma unroll
        for (int j = 0; j < PACKED_VECTOR_SIZE; j++) values[i][j] = Register(loaded[j]);
    }
    #pragma unroll
    for (int i = 0; i < VECTORS_PER_THREAD; i++) store_registers(destination + first_index + i * PITCH, values[i]);
}

template <typename T>
DEVICE T* resolve_address(T* pointer, int base_index, const u64* base_addresses) {
    return base_index < 0 ? pointer : reinterpret_cast<T*>(base_addresses[base_index] + u64(pointer));
}

// `conversions` has `conversion_count` entries in ascending order of `first_block`.
KERNEL(NUM_THREADS)
sparsevox_elementwise_convert_tensors(const __grid_constant__ Conversions conversions, u64 conversion_count,
                                      const u64* base_addresses) {
    // NOTE: the padding avoids bank conflicts in column reads.
    __shared__ Register shared_tile[TILE_SIZE][TILE_SIZE + 1];

    // Find the tensor.
    int index = 0;
    #pragma unroll
    for (int i = 1; i < MAX_CONVERSIONS; i++)
        index += i < conversion_count && conversions.entries[i].first_block <= blockIdx.x;
    const Conversion& conversion = conversions.entries[index];
    const Source* source = resolve_address(conversion.source, conversion.source_base_index, base_addresses);
    Destination* destination =
        resolve_address(conversion.destination, conversion.destination_base_index, base_addresses);
    u32 tile = blockIdx.x - conversion.first_block;
    if (conversion.kind == ConversionKind::PACKED)
        return convert_packed(source, destination, conversion.sizes[RANK - 1], tile);

    // Locate the tile.
    int extents[RANK];
    #pragma unroll
    for (int axis = RANK - 1; axis >= 0; axis--) {
        const u32 step = axis >= RANK - 2 ? TILE_SIZE : 1, count = (conversion.sizes[axis] + step - 1) / step;
        const int start = tile % count * step;
        tile /= count;
        extents[axis] = conversion.sizes[axis] - start;
        source += start * conversion.source_strides[axis];
        destination += start * conversion.destination_strides[axis];
    }
    const int row_count = extents[RANK - 2], column_count = extents[RANK - 1];
    const int thread_x = threadIdx.x % TILE_SIZE, thread_y = threadIdx.x / TILE_SIZE;

    // Load the tile. In a transpose, adjacent threads load adjacent rows.
    const bool is_transposed = conversion.kind == ConversionKind::TRANSPOSED;
    Register values[NUM_ITERATIONS] = {};
    #pragma unroll
    for (int i = 0; i < NUM_ITERATIONS; i++) {
        const int line = thread_y + i * LINES_PER_ITERATION;
        const int row = is_transposed ? thread_x : line, column = is_transposed ? line : thread_x;
        if (row < row_count && column < column_count) {
            values[i] = Register(to_register(
                source[row * conversion.source_strides[RANK - 2] + column * conversion.source_strides[RANK - 1]]));
        }
    }
    if (is_transposed) {
        #pragma unroll
        for (int i = 0; i < NUM_ITERATIONS; i++) shared_tile[thread_y + i * LINES_PER_ITERATION][thread_x] = values[i];
        __syncthreads();
        #pragma unroll
        for (int i = 0; i < NUM_ITERATIONS; i++) values[i] = shared_tile[thread_x][thread_y + i * LINES_PER_ITERATION];
    }

    // Store it, with adjacent threads on adjacent columns.
    #pragma unroll
    for (int i = 0; i < NUM_ITERATIONS; i++) {
        const int row = thread_y + i * LINES_PER_ITERATION;
        if (row < row_count && thread_x < column_count) {
            destination[row * conversion.destination_strides[RANK - 2] +
                        thread_x * conversion.destination_strides[RANK - 1]] = from_register<Destination>(values[i]);
        }
    }
}
