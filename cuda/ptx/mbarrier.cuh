// Shared-memory barriers and the proxy fence, for sm_90.
#pragma once
#include "common/types.cuh"

// Orders generic-proxy accesses to shared memory before those of the async proxy, which `wgmma` and TMA use.
DEVICE void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// A handle to an `mbarrier` object, which occupies 8 bytes of shared memory at `address`.
struct Mbarrier {
    u32 address;

    DEVICE void init(u32 arrival_count) const {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrival_count) : "memory");
    }

    DEVICE void arrive() const { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory"); }

    // Arrives when all of this thread's preceding `cp.async` copies have completed.
    // NOTE: with `.noinc`, the `arrival_count` passed to `init` must include this arrival.
    DEVICE void arrive_on_cp_async() const {
        asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address) : "memory");
    }

    // Waits until the phase with `parity` has completed. On a newly initialized barrier, parity 1 returns immediately.
    DEVICE void wait(u32 parity) const {
        asm volatile("{\n"
                     ".reg .pred done;\n"
                     "retry:\n"
                     "mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
                     "@!done bra retry;\n"
                     "}" ::"r"(address),
                     "r"(parity)
                     : "memory");
    }
};
