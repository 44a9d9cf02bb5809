"""Wall time and resident memory, for all Python benchmarks. This module does not import torch."""

import resource
import time
from collections.abc import Callable


def measure_wall_ms(function: Callable[[], object], synchronize: Callable[[], object] = lambda: None) -> float:
    """Returns the duration of one call of `function`, including the asynchronous work that `synchronize` awaits."""
    synchronize()
    start = time.perf_counter()
    function()
    synchronize()
    return 1e3 * (time.perf_counter() - start)


def get_peak_resident_mib() -> float:
    """Returns the peak resident set size of this Linux process."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
