// Address-space conversions, optimization barriers for addresses, and prefetches.
#pragma once
#include "common/thread.cuh"

DEVICE u32 to_shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

template <class T>
DEVICE T* from_shared_address(u32 address) {
    return static_cast<T*>(__cvta_shared_to_generic(address));
}

// Hides how `pointer` was computed, so that the compiler does not recompute it at each use.
template <class T>
DEVICE T* keep_in_register(T* pointer) {
    asm("" : "+l"(pointer));
    return pointer;
}

// NOTE: `ptxas` recomputes a value that derives from the thread index at each use, unless it passes through a shuffle.
DEVICE u32 keep_in_register(u32 value) { return __shfl_xor_sync(FULL_WARP_MASK, value, 0); }

// The equivalents of `keep_in_register` for shared memory. All lanes of a warp must pass the same `pointer`.
DEVICE u32 make_uniform_shared_address(const void* pointer) { return make_warp_uniform(to_shared_address(pointer)); }

template <class T>
DEVICE T* make_uniform_shared_pointer(T* pointer) {
    return from_shared_address<T>(make_uniform_shared_address(pointer));
}

DEVICE void prefetch_l1(const void* pointer) { asm volatile("prefetch.global.L1 [%0];" ::"l"(pointer)); }

DEVICE void prefetch_l2(const void* pointer) { asm volatile("prefetch.global.L2 [%0];" ::"l"(pointer)); }
