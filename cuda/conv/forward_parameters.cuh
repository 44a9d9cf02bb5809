// The parameters that all forward kernels share.
//
// Constants: DTYPE; C_IN and C_OUT, the channel counts; NUM_TAPS; BLOCK_N, the output channels per block; ACTIVATION;
// optionally OUTPUT_PITCH, the elements from one row of `output` to the next.
#pragma once
#include "conv/epilogue.cuh"
#include "conv/neighbor_table.cuh"

// `features` is [feature_row_count][C_IN] and `weight` is [C_OUT][NUM_TAPS][C_IN]. `entries` to `row_count` form a
// `NeighborTable`. `bias` to `shift` are [C_OUT] or null. `residual`, which may be null, and `output` are
// [row_count][C_OUT]. It is a macro because the compiler ignores `__restrict__` on the members of a struct.
#define FORWARD_PARAMETERS                                                                                     \
    const u8 *__restrict__ features, u64 feature_row_count, const u8 *__restrict__ weight, const u32 *entries, \
        const u32 *row_permutation, const u32 *tap_masks, u64 row_count, const void *bias, const void *mean,   \
        const void *variance, const void *scale, const void *shift, const Residual *__restrict__ residual,     \
        EpilogueParams epilogue, Output *__restrict__ output

constexpr int ROW_BYTES = C_IN * sizeof(Element);
