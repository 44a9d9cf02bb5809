// Warp-level matrix instructions (`mma.sync` and `ldmatrix`). Before sm_80, `mma.sync` supports only f16 and int8.
#pragma once
#include "ptx/address.cuh"

// One lane's 8 bytes of an operand row. Four adjacent lanes hold the row's 32 bytes along K, and a warp holds 8 rows.
using Fragment = Vector<u32, 2>;

// Returns A * B^T + C for a 16x8 tile, where `a_upper` has rows 0 to 7 of A and `a_lower` rows 8 to 15.
// NOTE: a lane holds columns 2t and 2t + 1 of rows g and g + 8 of the result, where g = lane / 4 and t = lane % 4.
#define DEFINE_MMA(NAME, INSTRUCTION)                                                                              \
    DEVICE Vector<float, 4> NAME(Fragment a_upper, Fragment a_lower, Fragment b, Vector<float, 4> c) {             \
        Vector<float, 4> d;                                                                                        \
        asm(INSTRUCTION " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%10, %11, %12, %13};"                     \
            : "=f"(d[0]), "=f"(d[1]), "=f"(d[2]), "=f"(d[3])                                                       \
            : "r"(a_upper[0]), "r"(a_lower[0]), "r"(a_upper[1]), "r"(a_lower[1]), "r"(b[0]), "r"(b[1]), "f"(c[0]), \
              "f"(c[1]), "f"(c[2]), "f"(c[3]));                                                                    \
        return d;                                                                                                  \
    }

#if HAS_SM80_INSTRUCTIONS
// NOTE: it requires sm_89.
DEFINE_MMA(mma_e4m3, "mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32")
DEFINE_MMA(mma_f16, "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32")
DEFINE_MMA(mma_bf16, "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32")
DEFINE_MMA(mma_tf32, "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32")

DEVICE Vector<int, 4> mma_i8(Fragment a_upper, Fragment a_lower, Fragment b, Vector<int, 4> c) {
    asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
        : "r"(a_upper[0]), "r"(a_lower[0]), "r"(a_upper[1]), "r"(a_lower[1]), "r"(b[0]), "r"(b[1]));
    return c;
}

// Accumulates an 8x8 tile, of which a lane holds the adjacent columns `d0` and `d1`.
DEVICE void mma_f64(Fragment a, Fragment b, double& d0, double& d1) {
    asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%0, %1};"
        : "+d"(d0), "+d"(d1)
        : "d"(bit_cast<double>(a)), "d"(bit_cast<double>(b)));
}
#else
// Each instruction takes one half of K.
DEVICE Vector<float, 4> mma_f16(Fragment a_upper, Fragment a_lower, Fragment b, Vector<float, 4> c) {
    #pragma unroll
    for (int i = 0; i < 2; i++) {
        asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
            : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
            : "r"(a_upper[i]), "r"(a_lower[i]), "r"(b[i]));
    }
    return c;
}

// Each instruction takes one half of K, and 8 rows of A.
DEVICE Vector<int, 4> mma_i8(Fragment a_upper, Fragment a_lower, Fragment b, Vector<int, 4> c) {
    #pragma unroll
    for (int i = 0; i < 4; i++) {
        asm("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0, %1}, {%2}, {%3}, {%0, %1};"
            : "+r"(c[i % 2 * 2]), "+r"(c[i % 2 * 2 + 1])
            : "r"((i % 2 ? a_lower : a_upper)[i / 2]), "r"(b[i / 2]));
    }
    return c;
}
#endif

#define LDMATRIX_X4(MODIFIER)                                                                   \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" MODIFIER ".shared.b16 {%0, %1, %2, %3}, [%4];" \
                 : "=r"(matrices[0]), "=r"(matrices[1]), "=r"(matrices[2]), "=r"(matrices[3])   \
                 : "r"(to_shared_address(row))                                                  \
                 : "memory")

// Loads four 8x8 matrices of 16-bit values. Lane i passes the shared-memory address of row i % 8 of matrix i / 8.
template <bool IsTransposed>
DEVICE Vector<u32, 4> ldmatrix_x4(const void* row) {
    Vector<u32, 4> matrices;
    if constexpr (IsTransposed) {
        LDMATRIX_X4(".trans");
    } else {
        LDMATRIX_X4("");
    }
    return matrices;
}

// Returns this lane's argument of `ldmatrix_fragments`. `get_address(row_half, k_half, matrix_row)` returns the address
// of one row of an 8x8 matrix. NOTE: `mma.sync` takes A's registers in a different order from B's, so the matrices are
// loaded in the order of the operand, which avoids register moves.
template <bool IsOperandA, class GetAddress>
DEVICE const void* get_ldmatrix_row(GetAddress get_address) {
    const int low_bit = get_lane_index() / 8 % 2, high_bit = get_lane_index() / 16;
    return get_address(IsOperandA ? low_bit : high_bit, IsOperandA ? high_bit : low_bit, get_lane_index() % 8);
}

// Loads the two fragments of 16 rows of values of up to 32 bits.
template <bool IsOperandA, bool IsTransposed>
DEVICE Vector<Fragment, 2> ldmatrix_fragments(const void* row) {
    const Vector<u32, 4> matrices = ldmatrix_x4<IsTransposed>(row);
    return {{{{matrices[0], matrices[IsOperandA ? 2 : 1]}}, {{matrices[IsOperandA ? 1 : 2], matrices[3]}}}};
}
