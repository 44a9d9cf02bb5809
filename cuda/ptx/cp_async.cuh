// Asynchronous copies from global to shared memory. Before sm_80 they are synchronous, and pass through registers.
#pragma once
#include "ptx/address.cuh"

// Returns the 16 aligned bytes at `source`, or zeros without reading them if `is_valid` is false.
DEVICE uint4 load_or_zero(const void* source, bool is_valid) {
    uint4 values = {};
    if (is_valid) values = __ldg(static_cast<const uint4*>(source));
    return values;
}

#if HAS_SM80_INSTRUCTIONS
// Copies 16 bytes, bypassing L1. If `is_valid` is false it writes zeros and does not read `source`, which may then be
// any address. NOTE: `cp.async.cg` requires both addresses to be 16-byte aligned.
DEVICE void cp_async_zfill(u32 destination, const void* source, bool is_valid) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(destination), "l"(source), "r"(is_valid ? 16 : 0)
                 : "memory");
}

DEVICE void cp_async_zfill(void* destination, const void* source, bool is_valid) {
    cp_async_zfill(to_shared_address(destination), source, is_valid);
}

// Copies one word from global to shared memory.
DEVICE void cp_async_word(u32* destination, const u32* source) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(to_shared_address(destination)), "l"(source)
                 : "memory");
}

DEVICE void cp_async_commit_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most `NumPending` of this thread's committed groups are incomplete.
template <int NumPending>
DEVICE void cp_async_wait_group() {
    asm volatile("cp.async.wait_group %0;" ::"n"(NumPending) : "memory");
}
#else
DEVICE void cp_async_zfill(void* destination, const void* source, bool is_valid) {
    *static_cast<uint4*>(destination) = load_or_zero(source, is_valid);
}

DEVICE void cp_async_commit_group() {}

template <int NumPending>
DEVICE void cp_async_wait_group() {}
#endif
