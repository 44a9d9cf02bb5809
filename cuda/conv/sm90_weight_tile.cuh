// The tile of weights that TMA loads with a descriptor from `make_weight_tma_descriptor`: 128 bytes along K of BLOCK_N
// output channels, with zeros beyond the end of a tap and beyond the last channel.
//
// Its row `BLOCK_N / 4 * (channel / 2 % 4) + 2 * (channel / 8) + channel % 2` has `channel`, so that a lane's
// accumulators form groups of 8 consecutive channels.
#pragma once
#include "conv/epilogue.cuh"
#include "ptx/tma.cuh"

// Loads the tile from `byte_offset` of `tap` and from `first_channel`, a multiple of 8, with one arrival on `barrier`.
DEVICE void load_weight_tile(Mbarrier barrier, u32 destination, const TmaDescriptor& descriptor, int tap,
                             int byte_offset, u32 first_channel) {
    // TMA addresses the weights in pairs of bytes, or in f32 values, which it rounds to TF32.
    constexpr int ELEMENT_BYTES = is_same_v<Element, float> ? 4 : 2;
    tma_load_5d(barrier, destination, BLOCK_N * 128, descriptor,
                {byte_offset / ELEMENT_BYTES, 0, int(first_channel / 8), 0, tap});
}

// As `store_mma_tiles`, for the products of such weights.
template <int BatchChannels, class Sum, class Layout = MatrixLayout>
DEVICE void store_wgmma_tiles(const Sum (&tiles)[BLOCK_N / 8][4], const u32 (&output_rows)[2], u32 row_count,
                              int n_offset, const ChannelAffine& affine, const EpilogueParams& epilogue,
                              const Residual* residual, Output* output, const Layout& layout = {}) {
    Sum grouped_tiles[BLOCK_N / 8][4];
    #pragma unroll
    for (int i = 0; i < BLOCK_N / 2; i++)
        grouped_tiles[i / 4][i % 4] = tiles[i / 4 % 4 * (BLOCK_N / 32) + i / 16][i % 4];
    store_mma_tiles<BatchChannels>(grouped_tiles, output_rows, row_count, n_offset, 0, affine, epilogue, residual,
                                   output, layout);
}
