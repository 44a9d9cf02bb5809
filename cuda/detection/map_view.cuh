// Reading single values of a strided map of any float dtype.
#pragma once
#include "common/convert.cuh"

struct Cell {
    u32 sample, row, column;
};

struct ChannelMax {
    u32 offset;
    float value;
};

// A tensor of shape [batch, height, width, channels]. Strides are in elements.
struct MapView {
    const void* data;
    i64 sample_stride;
    int row_stride, column_stride, channel_stride;
    u32 dtype;

    template <int Dtype>
    DEVICE float read_element(i64 offset) const {
        return float(to_accumulator(static_cast<const FloatType<Dtype>*>(data)[offset]));
    }

    // Reads `Count` channels. The loads share one branch on the dtype, so that their latencies overlap.
    template <int Count>
    DEVICE void read_channels(Cell cell, u32 first_channel, float* values) const {
        i64 offset = cell.sample * sample_stride + i64(cell.row) * row_stride + i64(cell.column) * column_stride +
                     i64(first_channel) * channel_stride;
        if (dtype == 0) {
            for (int i = 0; i < Count; i++) values[i] = read_element<0>(offset + i64(i) * channel_stride);
        } else if (dtype == 1) {
            for (int i = 0; i < Count; i++) values[i] = read_element<1>(offset + i64(i) * channel_stride);
        } else if (dtype == 2) {
            for (int i = 0; i < Count; i++) values[i] = read_element<2>(offset + i64(i) * channel_stride);
        } else {
            for (int i = 0; i < Count; i++) values[i] = read_element<3>(offset + i64(i) * channel_stride);
        }
    }

    DEVICE float read(Cell cell, u32 channel) const {
        float value;
        read_channels<1>(cell, channel, &value);
        return value;
    }

    // Returns the offset from `first_channel` and the value of the first maximum of `count` channels. NaN is greatest.
    DEVICE ChannelMax find_max(Cell cell, u32 first_channel, u32 count) const {
        ChannelMax best = {0, read(cell, first_channel)};
        for (u32 offset = 1; offset < count; offset++) {
            float value = read(cell, first_channel + offset);
            if (value > best.value || (value != value && best.value == best.value)) best = {offset, value};
        }
        return best;
    }
};
static_assert(sizeof(MapView) == 32, "MapView must match the host's struct");
