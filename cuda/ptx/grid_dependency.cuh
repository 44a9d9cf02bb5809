// Programmatic dependent launch, with which a kernel's prologue overlaps the end of the preceding kernel.
//
// A kernel that has the constant EARLY_LAUNCH may start before another such kernel ends, if it follows that one in a
// graph. These kernels write only features. Before a block calls `wait_for_preceding_grid`, which every block must do,
// it may access only memory that no other such kernel writes, and write only memory that none reads.
#pragma once
#include "common/types.cuh"

// Waits until the preceding kernel's results are visible, and then lets the next kernel start. Because of that order,
// all earlier kernels have ended when the next one starts. It does nothing in a launch that did not start early.
DEVICE void wait_for_preceding_grid() {
#if HAS_DEPENDENT_LAUNCH
    asm volatile("griddepcontrol.wait;" ::: "memory");
    asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}
