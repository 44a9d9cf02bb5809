// Copies rows into or out of a plan's fixed-capacity buffers, with one thread per site and per 16 bytes of features.
//
// It copies `*row_count_pointer` rows, or `source_row_count` if that pointer is null, and at most `capacity`. It pads
// `output_sites`, which may be null, with -1 up to `capacity`, and `output_features` with NaN if `pad_features` is
// nonzero. If `frame_state` is not null, it receives the row count, `serial_number` and whether the input is invalid.
// It also zeroes the `zeroed_count` elements of `zeroed`, with one thread per element.
//
// Constants: NUM_DIMS.
#include "common/thread.cuh"
#include "engine/frame_state.cuh"
#include "map/site.cuh"

KERNEL(256)
sparsevox_engine_copy_padded_rows(const u8* __restrict__ features, const Site* __restrict__ sites, u64 source_row_count,
                                  const u32* row_count_pointer, u64 row_bytes, u8* __restrict__ output_features,
                                  Site* __restrict__ output_sites, u64 capacity, u64 pad_features, Grid grid,
                                  FrameState* frame_state, u64 serial_number, uint4* zeroed, u64 zeroed_count) {
    const u64 index = get_global_thread_index();
    if (index < zeroed_count) zeroed[index] = {};

    const u64 requested_row_count = row_count_pointer ? *row_count_pointer : source_row_count;
    const u64 row_count = min(min(requested_row_count, source_row_count), capacity);

    // Copy and pad the features. A value whose bits are all set is NaN in every floating-point type.
    const u64 byte_count = row_count * row_bytes, padded_byte_count = pad_features ? capacity * row_bytes : byte_count;
    if (16 * index + 16 <= byte_count) {
        reinterpret_cast<uint4*>(output_features)[index] = reinterpret_cast<const uint4*>(features)[index];
    } else {
        for (u64 i = 16 * index; i < min(16 * index + 16, padded_byte_count); i++)
            output_features[i] = i < byte_count ? features[i] : 0xff;
    }

    // Copy, check and pad the sites.
    if (output_sites && index < capacity) {
        const Site site = index < row_count ? sites[index] : Site::make_padding();
        if (index < row_count && frame_state && !site.is_within(grid)) frame_state->is_invalid = 1;
        output_sites[index] = site;
    }

    // Record the frame.
    if (index == 0 && frame_state) {
        frame_state->input_row_count = requested_row_count;
        frame_state->serial_number = serial_number;
        if (requested_row_count > source_row_count) frame_state->is_invalid = 1;
    }
}
