// Converts and packs the taps of phase `blockIdx.y` of a strided weight, with one thread for each row and input channel
// of `values`. Padding rows and channels are zeros. It also writes the weight's tables.
//
// Constants: SOURCE_DTYPE, DESTINATION_DTYPE.
#include "common/registers.cuh"
#include "common/thread.cuh"
#include "conv2d/weight_tables.cuh"

using Source = StorageType<SOURCE_DTYPE>;
using Destination = StorageType<DESTINATION_DTYPE>;
using Register = RegisterType<DESTINATION_DTYPE>;

struct PackLayout {
    i64 group_stride, output_channel_stride, input_channel_stride;
    u64 value_row_stride, value_tap_stride, value_channel_stride;
    FastDivmod padded_c_in;
    u32 group_count, group_c_in, group_width, rows_per_group, entries_per_group, entry_width;
};

struct PhaseSource {
    i64 first_offset, tap_strides[2];
    Phase phase;
};

struct PhaseSources {
    PhaseSource entries[MAX_PACKED_PHASES];
};

KERNEL(256)
sparsevox_conv2d_pack_weight(const Source* __restrict__ source, PackLayout layout,
                             const __grid_constant__ PhaseSources phase_sources, Destination* __restrict__ values,
                             Phase* phases, ChannelGroup* groups) {
    const PhaseSource& phase_source = phase_sources.entries[blockIdx.y];
    const Phase phase = phase_source.phase;
    const u64 index = get_global_thread_index();

    // Write the tables. There are no more entries than rows.
    if (index == 0) phases[blockIdx.y] = phase;
    if (blockIdx.y == 0 && index < layout.group_count * layout.entries_per_group) {
        const u32 group = u32(index) / layout.entries_per_group,
                  start = u32(index) % layout.entries_per_group * layout.entry_width;
        const u32 first_channel = group * layout.group_width;
        groups[index] = {group, group * layout.rows_per_group + start, first_channel + start,
                         first_channel + min(start + layout.entry_width, layout.group_width)};
    }

    // Copy the taps.
    u64 row = index;
    const u32 channel = layout.padded_c_in.divmod(row);
    const u32 group = u32(row) / layout.rows_per_group, row_in_group = u32(row) % layout.rows_per_group;
    if (group >= layout.group_count) return;
    const bool is_padding = row_in_group >= layout.group_width || channel >= layout.group_c_in;
    const i64 offset = phase_source.first_offset + group * layout.group_stride +
                       row_in_group * layout.output_channel_stride + channel * layout.input_channel_stride;
    values += row * layout.value_row_stride + phase.first_tap * layout.value_tap_stride +
              channel * layout.value_channel_stride;
    #pragma unroll 3
    for (u32 tap = 0; tap < phase.tap_counts[0] * phase.tap_counts[1]; tap++) {
        const i64 tap_offset = tap / phase.tap_counts[1] * phase_source.tap_strides[0] +
                               tap % phase.tap_counts[1] * phase_source.tap_strides[1];
        values[tap * layout.value_tap_stride] =
            from_register<Destination>(is_padding ? Register(0) : Register(to_register(source[offset + tap_offset])));
    }
}
