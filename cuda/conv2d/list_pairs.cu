// Lists the (input pixel, output pixel) pairs of tap `blockIdx.y` of a window, with one thread per position of the
// window. A position is an output pixel, or an input pixel if `is_transposed`.
//
// `pairs` is [2][gridDim.y][position_count]. Both rows of a pair that reads the padding are INVALID_INDEX. Unless
// `valid_position_count` is null, the last tap's list ends after that many positions.
#include "common/math.cuh"
#include "common/thread.cuh"

struct WindowAxis {
    FastDivmod position_count;
    u32 size, kernel, stride, dilation, padding;

    // Returns the coordinate that `tap` reads at `position`. One in the padding is at least `size`.
    DEVICE u32 get_coordinate(u32 position, u32 tap) const { return position * stride + tap * dilation - padding; }
};

struct WindowAxes {
    WindowAxis y, x;
};

KERNEL(256)
sparsevox_conv2d_list_pairs(WindowAxes axes, u64 position_count, const u32* valid_position_count, u64 is_transposed,
                            u32* __restrict__ pairs, u32* tap_offsets) {
    const u64 position = get_global_thread_index(), tap_offset = blockIdx.y * position_count;
    if (position == 0) {
        tap_offsets[blockIdx.y] = tap_offset;
        if (blockIdx.y + 1 == gridDim.y)
            tap_offsets[gridDim.y] =
                tap_offset + min(u32(position_count), valid_position_count ? *valid_position_count : INVALID_INDEX);
    }
    if (position >= position_count) return;

    u64 sample = position;
    const u32 x = axes.x.get_coordinate(axes.x.position_count.divmod(sample), blockIdx.y % axes.x.kernel);
    const u32 y = axes.y.get_coordinate(axes.y.position_count.divmod(sample), blockIdx.y / axes.x.kernel);
    const bool is_valid = y < axes.y.size && x < axes.x.size;
    const u32 pixel = (u32(sample) * axes.y.size + y) * axes.x.size + x;
    pairs[tap_offset + position] = !is_valid ? INVALID_INDEX : is_transposed ? u32(position) : pixel;
    pairs[gridDim.y * position_count + tap_offset + position] = !is_valid       ? INVALID_INDEX
                                                                : is_transposed ? pixel
                                                                                : u32(position);
}
