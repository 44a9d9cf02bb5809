// Forward convolution for any channel count and architecture. A block computes BLOCK_M slots by BLOCK_N channels over
// the tile's active taps.
//
// Constants: those of `conv/sm80_implicit_gemm.cuh`.
#include "conv/sm80_implicit_gemm.cuh"

constexpr int NUM_N_TILES = ceil_div(C_OUT, BLOCK_N);

// `schedule` is null or lists the tiles by descending work. Without it, the last tiles of a sorted table have the most.
KERNEL(NUM_THREADS, MIN_BLOCKS_PER_SM)
sparsevox_conv_sm80_forward(FORWARD_PARAMETERS, const u32* schedule) {
    __shared__ ChannelAffine affine;

    specialize_epilogue(epilogue, residual);

    // Consecutive blocks compute the N tiles of the same slots, so they share input rows in L2.
    const NeighborTable table = {entries, row_permutation, tap_masks, u32(row_count)};
    const u32 tile_index = blockIdx.x / NUM_N_TILES, last_tile = gridDim.x / NUM_N_TILES - 1;
    const u32 first_slot = (schedule ? min(__ldg(schedule + tile_index), last_tile) : last_tile - tile_index) * BLOCK_M;
    const int n_offset = blockIdx.x % NUM_N_TILES * BLOCK_N;

    ActiveTapIterator<BLOCK_M> active_taps(table, first_slot);
    if (threadIdx.x < BLOCK_M) {
        active_taps.prefetch_entries(first_slot + (threadIdx.x | 31));
        prefetch_l1(row_permutation + min(first_slot + threadIdx.x, table.row_count - 1));
    }

    // The number of slots from this thread's first one.
    const int slot_count = keep_in_register(min(table.row_count - first_slot, BLOCK_M) - get_load_row(0));
    const u32* const first_entries = table.get_slot_entries(first_slot + get_load_row(0));

    auto get_next_tap = [&] {
        Tap tap;
        tap.index = active_taps.next();
        tap.group_mask = active_taps.get_row_mask(tap.index);
        const u32* const tap_entries = keep_in_register(table.get_tap_entry(first_entries, max(tap.index, 0)));
        #pragma unroll
        for (int i = 0; i < INPUT_LOADS; i++)
            tap.input_rows[i] = i * ROWS_PER_LOAD < slot_count ? __ldg(tap_entries + i * ROWS_PER_LOAD) : INVALID_INDEX;
        return tap;
    };
    auto load_affine = [&] { affine.load(n_offset, epilogue, bias, mean, variance, scale, shift); };
    auto store_rows = [&](const AccumulatorRow& tiles, int row, int warp_n_offset) {
        const u32 output_rows[] = {table.load_output_row(first_slot + row),
                                   table.load_output_row(first_slot + row + 8)};
        store_mma_tiles<WARP_N>(tiles, output_rows, row_count, n_offset, warp_n_offset, affine, epilogue, residual,
                                output);
    };
    run_implicit_gemm(features, ROW_BYTES, feature_row_count, weight, n_offset, MatrixLayout(), get_next_tap,
                      load_affine, store_rows);
}
