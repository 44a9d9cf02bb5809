// Loads by the Tensor Memory Accelerator (TMA), for sm_90.
#pragma once
#include "ptx/mbarrier.cuh"

// The driver's `CUtensorMap`. NOTE: TMA requires 64-byte alignment, and a kernel parameter must be `__grid_constant__`.
struct alignas(64) TmaDescriptor {
    u64 opaque[16];
};

// Loads the box at `coords` of a 5-D tensor to the shared address `destination`, with zeros for the elements that are
// out of bounds. It arrives on `barrier`, whose phase then stays incomplete until `byte_count` bytes have been written.
DEVICE void tma_load_5d(Mbarrier barrier, u32 destination, u32 byte_count, const TmaDescriptor& descriptor,
                        const int (&coords)[5]) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;\n"
                 "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%2], [%3, {%4, %5, %6, %7, %8}], [%0];" ::"r"(barrier.address),
                 "r"(byte_count), "r"(destination), "l"(&descriptor), "r"(coords[0]), "r"(coords[1]), "r"(coords[2]),
                 "r"(coords[3]), "r"(coords[4])
                 : "memory");
}
