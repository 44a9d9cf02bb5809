// Dense 2D convolution of any dtype, geometry and architecture. A block computes BLOCK_M consecutive positions of
// one column tile, and derives their neighbors from their coordinates.
//
// Constants: those of `conv2d/parameters.cuh` and `conv/sm80_implicit_gemm.cuh`.
#include "conv/sm80_implicit_gemm.cuh"
#include "conv2d/parameters.cuh"

KERNEL(NUM_THREADS, MIN_BLOCKS_PER_SM)
sparsevox_conv2d_sm80_forward(CONV2D_PARAMETERS) {
    __shared__ ChannelAffine affine;

    specialize_epilogue(epilogue, residual);
    const ColumnTile columns(geometry, phases, groups);
    if (!columns.layout.has_channel(columns.n_offset)) return;
    const Phase& phase = columns.phase;
    const u32 first_position = blockIdx.x / NUM_COLUMN_TILES * BLOCK_M;

    Position positions[INPUT_LOADS];
    #pragma unroll
    for (int i = 0; i < INPUT_LOADS; i++) positions[i] = geometry.get_position(first_position + get_load_row(i));

    u32 tap_y = 0, tap_x = 0;
    auto get_next_tap = [&] {
        Tap tap = {-1, ~0u};
        #pragma unroll
        for (int i = 0; i < INPUT_LOADS; i++)
            tap.input_rows[i] = geometry.find_input_pixel(phase, positions[i], tap_y, tap_x);
        if (tap_y >= phase.tap_counts[0] || tap_x >= phase.tap_counts[1]) return tap;

        tap.index = phase.first_tap + tap_y * phase.tap_counts[1] + tap_x;
        if (++tap_x == phase.tap_counts[1]) {
            tap_x = 0;
            tap_y++;
        }
        return tap;
    };
    auto load_affine = [&] { affine.load(columns.n_offset, epilogue, bias, mean, variance, scale, shift); };
    auto store_rows = [&](const AccumulatorRow& tiles, int row, int warp_n_offset) {
        const u32 pixels[] = {geometry.find_output_pixel(phase, geometry.get_position(first_position + row)),
                              geometry.find_output_pixel(phase, geometry.get_position(first_position + row + 8))};
        store_mma_tiles<WARP_N>(tiles, pixels, INVALID_INDEX, columns.n_offset, warp_n_offset, affine, epilogue,
                                residual, output, columns.layout);
    };

    // The GEMM indexes the weight by output channel, so the padding rows of the preceding groups are skipped here.
    const Element* group_weight = weight + u64(columns.weight_row - columns.n_offset) * NUM_TAPS * C_IN;
    run_implicit_gemm(reinterpret_cast<const u8*>(input + columns.input_group * C_IN),
                      u64(geometry.input_pitch) * sizeof(Element), INVALID_INDEX,
                      reinterpret_cast<const u8*>(group_weight), columns.n_offset, columns.layout, get_next_tap,
                      load_affine, store_rows);
}
