// Writes the IoU of each box of `first` with each box of `second` to `ious`, which is [first_count][second_count].
// A block computes one tile of IOU_TILE_SIZE by IOU_TILE_SIZE pairs.
#include "detection/footprint.cuh"
#include "detection/map_view.cuh"

constexpr int NUM_THREADS = 256;
static_assert(2 * IOU_TILE_SIZE <= NUM_THREADS, "one thread loads each box of a tile");

struct Prism {
    Footprint footprint;
    float z, dz;
};

KERNEL(NUM_THREADS)
sparsevox_detection_iou_matrix(MapView first, MapView second, u32 first_count, u32 second_count, u32 is_3d,
                               float* __restrict__ ious) {
    __shared__ Prism prisms[2 * IOU_TILE_SIZE];
    u32 tiles_per_row = (second_count + IOU_TILE_SIZE - 1) / IOU_TILE_SIZE;
    u32 first_row = blockIdx.x / tiles_per_row * IOU_TILE_SIZE,
        first_column = blockIdx.x % tiles_per_row * IOU_TILE_SIZE;

    // Load the tile's boxes. In the bird's-eye view, all have the same unit height.
    bool is_first = threadIdx.x < IOU_TILE_SIZE;
    u32 index = (is_first ? first_row : first_column) + threadIdx.x % IOU_TILE_SIZE;
    if (threadIdx.x < 2 * IOU_TILE_SIZE && index < (is_first ? first_count : second_count)) {
        float box[7];
        MapView boxes = is_first ? first : second;
        boxes.read_channels<7>({0, 0, index}, 0, box);
        prisms[threadIdx.x] = {make_footprint(box), is_3d ? box[2] : 0.0f, is_3d ? box[5] : 1.0f};
    }
    __syncthreads();

    for (u32 pair = threadIdx.x; pair < IOU_TILE_SIZE * IOU_TILE_SIZE; pair += NUM_THREADS) {
        u32 row = first_row + pair / IOU_TILE_SIZE, column = first_column + pair % IOU_TILE_SIZE;
        if (row >= first_count || column >= second_count) continue;
        Prism a = prisms[pair / IOU_TILE_SIZE], b = prisms[IOU_TILE_SIZE + pair % IOU_TILE_SIZE];
        float overlap = 0.5f * (a.dz + b.dz) - fabsf(a.z - b.z);
        overlap = overlap > 0 ? fminf(overlap, fminf(a.dz, b.dz)) : 0.0f;
        ious[u64(row) * second_count + column] = compute_iou(
            a.footprint.intersect(b.footprint) * overlap, a.footprint.get_area() * a.dz, b.footprint.get_area() * b.dz);
    }
}
