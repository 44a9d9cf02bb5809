// Warpgroup matrix instructions (`wgmma`), for sm_90a.
#pragma once
#include "ptx/mbarrier.cuh"

// Returns the byte offset of 16-byte unit `unit` of `row` in a tile of 128-byte rows with the 128-byte swizzle.
// NOTE: the hardware swizzles address bits, so the tile must be 1024-byte aligned.
DEVICE u32 get_swizzled_offset(u32 row, u32 unit) { return row * 128 + (unit ^ row % 8) * 16; }

// Returns the low half of a matrix descriptor. Adding n to it advances the operand by 16 * n bytes.
DEVICE u32 make_smem_desc(u32 address, u32 leading_byte_offset = 0) {
    return leading_byte_offset / 16 << 16 | address / 16;
}

// The high half of a descriptor selects the 128-byte swizzle, with 1024 bytes between groups of 8 rows.
constexpr u64 DESC_HIGH = 1ull << 62 | u64(1024 / 16) << 32;

// NOTE: the instruction lists each accumulator register, so every N needs its own operand list.
// clang-format off
#define REGISTERS_16 "%2, %3, %4, %5, %6, %7, %8, %9"
#define REGISTERS_32 REGISTERS_16 ", %10, %11, %12, %13, %14, %15, %16, %17"
#define REGISTERS_64 REGISTERS_32 ", %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, %32, %33"
#define REGISTERS_96 REGISTERS_64 ", %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49"
#define REGISTERS_128 REGISTERS_96 ", %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63, %64, %65"
#define REGISTERS_160 REGISTERS_128 ", %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, %80, %81"
#define REGISTERS_192 REGISTERS_160 ", %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, %96, %97"
#define REGISTERS_224 REGISTERS_192 \
    ", %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, %112, %113"
#define REGISTERS_256 REGISTERS_224 \
    ", %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127, %128, %129"
// clang-format on

// `C` is the constraint of an accumulator register.
#define TILE_OPERANDS(C, i) C(accum[i][0]), C(accum[i][1]), C(accum[i][2]), C(accum[i][3])
#define TILE_OPERANDS_X4(C, i) \
    TILE_OPERANDS(C, i), TILE_OPERANDS(C, i + 1), TILE_OPERANDS(C, i + 2), TILE_OPERANDS(C, i + 3)
#define OPERANDS_16(C) TILE_OPERANDS(C, 0), TILE_OPERANDS(C, 1)
#define OPERANDS_32(C) TILE_OPERANDS_X4(C, 0)
#define OPERANDS_64(C) OPERANDS_32(C), TILE_OPERANDS_X4(C, 4)
#define OPERANDS_96(C) OPERANDS_64(C), TILE_OPERANDS_X4(C, 8)
#define OPERANDS_128(C) OPERANDS_96(C), TILE_OPERANDS_X4(C, 12)
#define OPERANDS_160(C) OPERANDS_128(C), TILE_OPERANDS_X4(C, 16)
#define OPERANDS_192(C) OPERANDS_160(C), TILE_OPERANDS_X4(C, 20)
#define OPERANDS_224(C) OPERANDS_192(C), TILE_OPERANDS_X4(C, 24)
#define OPERANDS_256(C) OPERANDS_224(C), TILE_OPERANDS_X4(C, 28)

// `SUFFIX` is K and the types. `OPTIONS` are the operands after the one that enables accumulation.
#define WGMMA(N, SUFFIX, OPTIONS, CONSTRAINT)                                                                \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #N SUFFIX " {" REGISTERS_##N "}, %0, %1, 1" OPTIONS ";" \
                 : "+l"(a_desc), "+l"(b_desc), OPERANDS_##N(CONSTRAINT))

#define WGMMA_CASE(N)                                                   \
    if constexpr (8 * NumTiles == N) {                                  \
        if constexpr (is_same_v<Sum, int>) {                            \
            WGMMA(N, "k32.s32.s8.s8", "", "+r");                        \
        } else if constexpr (is_same_v<Element, e4m3>) {                \
            WGMMA(N, "k32.f32.e4m3.e4m3", ", 1, 1", "+f");              \
        } else if constexpr (is_same_v<Element, f16> && IsTransposed) { \
            WGMMA(N, "k16.f32.f16.f16", ", 1, 1, 1, 1", "+f");          \
        } else if constexpr (is_same_v<Element, f16>) {                 \
            WGMMA(N, "k16.f32.f16.f16", ", 1, 1, 0, 0", "+f");          \
        } else if constexpr (IsTransposed) {                            \
            WGMMA(N, "k16.f32.bf16.bf16", ", 1, 1, 1, 1", "+f");        \
        } else {                                                        \
            WGMMA(N, "k16.f32.bf16.bf16", ", 1, 1, 0, 0", "+f");        \
        }                                                               \
    }

// Issues `accum += A * B^T` with M = 64, N = 8 * NumTiles and 32 bytes along K. Each warp holds 16 rows, as 16x8 tiles
// in the layout of `ptx/mma.cuh`. The operands are in shared memory, K-major, or MN-major if `IsTransposed`.
template <bool IsTransposed, class Sum, int NumTiles>
DEVICE void wgmma_async(Sum (&accum)[NumTiles][4], u32 a_desc_low, u32 b_desc_low) {
    static_assert(sizeof(Element) == 2 || sizeof(Element) == 1 && !IsTransposed,
                  "Element must have 16 bits, or 8 in K-major operands");
    static_assert((NumTiles == 2 || NumTiles % 4 == 0) && NumTiles <= 32, "N must be 16 or a multiple of 32 up to 256");

    u64 a_desc = DESC_HIGH | a_desc_low, b_desc = DESC_HIGH | b_desc_low;

    WGMMA_CASE(16);
    WGMMA_CASE(32);
    WGMMA_CASE(64);
    WGMMA_CASE(96);
    WGMMA_CASE(128);
    WGMMA_CASE(160);
    WGMMA_CASE(192);
    WGMMA_CASE(224);
    WGMMA_CASE(256);
}

// `A_OPERANDS` are the three inputs, whose numbers follow those of the accumulators.
// clang-format off
#define WGMMA_FROM_REGISTERS(N, A_OPERANDS, SUFFIX, OPTIONS)                          \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #N SUFFIX " {" REGISTERS_##N "}" \
                 ", {%0, " A_OPERANDS "}, %1, 1" OPTIONS ";"                          \
                 : "+r"(a[0]), "+l"(b_desc), OPERANDS_##N("+f")                       \
                 : "r"(a[1]), "r"(a[2]), "r"(a[3]))
// clang-format on

#define WGMMA_FROM_REGISTERS_CASE(N, A_OPERANDS)                                   \
    if constexpr (8 * NumTiles == N) {                                             \
        if constexpr (is_same_v<Element, float>) {                                 \
            WGMMA_FROM_REGISTERS(N, A_OPERANDS, "k8.f32.tf32.tf32", ", 1, 1");     \
        } else if constexpr (is_same_v<Element, f16>) {                            \
            WGMMA_FROM_REGISTERS(N, A_OPERANDS, "k16.f32.f16.f16", ", 1, 1, 0");   \
        } else {                                                                   \
            WGMMA_FROM_REGISTERS(N, A_OPERANDS, "k16.f32.bf16.bf16", ", 1, 1, 0"); \
        }                                                                          \
    }

// As `wgmma_async`, for K-major 16-bit or TF32 operands. `a` is this lane's part of A, in the register order of
// `mma.sync`. Its registers are read asynchronously, so they must not be written until the instruction has completed.
template <int NumTiles>
DEVICE void wgmma_async_from_registers(float (&accum)[NumTiles][4], Vector<u32, 4> a, u32 b_desc_low) {
    static_assert(NumTiles % 4 == 0 && NumTiles <= 32, "N must be a multiple of 32 up to 256");
    u64 b_desc = DESC_HIGH | b_desc_low;

    WGMMA_FROM_REGISTERS_CASE(32, "%18, %19, %20");
    WGMMA_FROM_REGISTERS_CASE(64, "%34, %35, %36");
    WGMMA_FROM_REGISTERS_CASE(96, "%50, %51, %52");
    WGMMA_FROM_REGISTERS_CASE(128, "%66, %67, %68");
    WGMMA_FROM_REGISTERS_CASE(160, "%82, %83, %84");
    WGMMA_FROM_REGISTERS_CASE(192, "%98, %99, %100");
    WGMMA_FROM_REGISTERS_CASE(224, "%114, %115, %116");
    WGMMA_FROM_REGISTERS_CASE(256, "%130, %131, %132");
}

// Orders preceding accesses to the accumulator registers before subsequent `wgmma_async` calls.
DEVICE void warpgroup_arrive() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

DEVICE void warpgroup_commit_batch() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits until at most `NumPending` of this warp's committed groups are incomplete.
template <int NumPending>
DEVICE void warpgroup_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(NumPending) : "memory");
}

// Prevents the compiler from moving accesses to an operand across this point.
// NOTE: `wgmma` accesses its registers asynchronously, which the constraints of its `asm` statement cannot express.
template <class T>
DEVICE void warpgroup_fence_operand(T& value) {
    if constexpr (is_same_v<T, float>) {
        asm volatile("" : "+f"(value)::"memory");
    } else {
        asm volatile("" : "+r"(value)::"memory");
    }
}

template <class T, int Size>
DEVICE void warpgroup_fence_operand(T (&values)[Size]) {
    #pragma unroll
    for (int i = 0; i < Size; i++) warpgroup_fence_operand(values[i]);
}
