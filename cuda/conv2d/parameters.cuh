// The parameters that all dense 2D convolution kernels share. `src/ops/conv2d/phases.rs` defines phases and positions.
//
// Constants: those of `conv/forward_parameters.cuh`, where C_IN is per group and C_OUT is the total; NUM_PHASES;
// NUM_GROUPS, the entries of `groups`; N_TILES_PER_GROUP; STORE_ALIGNMENT, the alignment in bytes of every group's
// channels in the output and in the residual; HAS_RESIDUAL and FIXED_SLOPE.
#pragma once
#include "conv/forward_parameters.cuh"
#include "conv2d/weight_tables.cuh"

// The sample and the coordinates of a position.
struct Position {
    u32 sample, y, x;
};

// The division of the positions into rectangular tiles. `tile_counts` is per sample, and `tile_count` is the total.
struct Tiling {
    u32 tile_shape[2], tile_counts[2], tile_count;

    DEVICE Position get_first_position(u32 tile) const {
        const u32 row = tile / tile_counts[1];
        return {row / tile_counts[0], row % tile_counts[0] * tile_shape[0], tile % tile_counts[1] * tile_shape[1]};
    }
};

// Each array is {height, width}, and each pitch is the number of elements from one pixel to the next.
struct Geometry {
    u32 batch_size, input_shape[2], output_shape[2];
    u32 position_counts[2];  // Those of the first phase, which has the most.
    u32 input_stride[2], output_stride[2], tap_step[2];
    u32 input_pitch, residual_pitch, output_pitch;
    Phase first_phase;

    DEVICE Position get_position(u32 index) const {
        const u32 row = index / position_counts[1];
        return {row / position_counts[0], row % position_counts[0], index % position_counts[1]};
    }

    // Returns the input coordinate along `axis` that `tap` reads at `position`. A negative one wraps.
    DEVICE u32 get_input_coord(const Phase& phase, int axis, u32 position, u32 tap) const {
        return position * input_stride[axis] + phase.input_offset[axis] + tap * tap_step[axis];
    }

    // Both functions return INVALID_INDEX for a pixel that is out of bounds.
    DEVICE u32 find_input_pixel(const Phase& phase, Position position, u32 tap_y, u32 tap_x) const {
        return find_pixel(input_shape, position.sample, get_input_coord(phase, 0, position.y, tap_y),
                          get_input_coord(phase, 1, position.x, tap_x));
    }

    DEVICE u32 find_output_pixel(const Phase& phase, Position position) const {
        return find_pixel(output_shape, position.sample, position.y * output_stride[0] + phase.output_offset[0],
                          position.x * output_stride[1] + phase.output_offset[1]);
    }

    DEVICE u32 find_pixel(const u32 (&shape)[2], u32 sample, u32 y, u32 x) const {
        return sample < batch_size && y < shape[0] && x < shape[1] ? (sample * shape[0] + y) * shape[1] + x
                                                                   : INVALID_INDEX;
    }
};

// `weight` is [rows][NUM_TAPS][C_IN], with its taps in the order of the phases. `bias` to `shift` are [C_OUT] or null.
// `residual` may be null.
#define CONV2D_PARAMETERS                                                                                        \
    const Element *__restrict__ input, const Element *__restrict__ weight, const Phase *phases,                  \
        const ChannelGroup *groups, const void *bias, const void *mean, const void *variance, const void *scale, \
        const void *shift, const Residual *__restrict__ residual, Output *__restrict__ output,                   \
        const Geometry geometry, EpilogueParams epilogue

// The counterpart of `MatrixLayout` for channel slices of wider tensors.
struct SliceLayout {
    static constexpr int ALIGNMENT = STORE_ALIGNMENT;
    u32 output_pitch, residual_pitch, channel_end;

    DEVICE bool has_channel(u32 channel) const { return channel < channel_end; }
};

constexpr int NUM_COLUMN_TILES = NUM_PHASES * NUM_GROUPS * N_TILES_PER_GROUP;

// The phase and the channels that a block computes. Consecutive blocks compute the column tiles of the same positions,
// so they share input pixels in L2.
struct ColumnTile {
    Phase phase;
    u32 input_group;
    u32 n_offset;    // The first output channel. It is `layout.channel_end` or more if the group has fewer tiles.
    u32 weight_row;  // The weight row of that channel.
    SliceLayout layout;

    DEVICE ColumnTile(const Geometry& geometry, const Phase* phases, const ChannelGroup* groups) {
        const u32 index = blockIdx.x % NUM_COLUMN_TILES, offset = index % N_TILES_PER_GROUP * BLOCK_N;
        const ChannelGroup group =
            NUM_GROUPS == 1 ? ChannelGroup{0, 0, 0, C_OUT} : groups[index / N_TILES_PER_GROUP % NUM_GROUPS];
        phase = NUM_PHASES == 1 ? geometry.first_phase : phases[index / (N_TILES_PER_GROUP * NUM_GROUPS)];
        input_group = group.input_group;
        n_offset = group.first_channel + offset;
        weight_row = group.weight_row + offset;
        layout = {geometry.output_pitch, geometry.residual_pitch, group.channel_end};
    }
};
