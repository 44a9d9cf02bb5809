// The entries of the two tables of a packed weight.
#pragma once
#include "common/types.cuh"

struct Phase {
    u32 first_tap, tap_counts[2];
    int input_offset[2];
    u32 output_offset[2];
};

// Consecutive output channels that read the same input channels.
struct ChannelGroup {
    u32 input_group, weight_row, first_channel, channel_end;
};
