// Register reallocation between warpgroups, and a barrier among some of them, for sm_90a.
#pragma once
#include "common/types.cuh"

// Lowers the registers per thread to `NumRegisters`. All threads of a warpgroup must call it.
template <int NumRegisters>
DEVICE void warpgroup_reg_dealloc() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(NumRegisters));
}

// Raises the registers per thread to `NumRegisters`, and waits until the block's other warpgroups have released them.
template <int NumRegisters>
DEVICE void warpgroup_reg_alloc() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(NumRegisters));
}

// A `__syncthreads` of `NumWarpgroups` warpgroups, on another hardware barrier.
template <int NumWarpgroups>
DEVICE void sync_warpgroups() {
    asm volatile("bar.sync 1, %0;" ::"n"(128 * NumWarpgroups) : "memory");
}
