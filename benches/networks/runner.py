"""Runs each library and workload in a new process, because spconv reuses the kernels tuned on its first input."""

import multiprocessing
import sys
import traceback
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import ExitStack
from dataclasses import dataclass, field

from .comparison import OutputSample, compute_relative_error
from .measurement import Measurement, Mode, measure_library, preload_library
from .workloads import WORKLOADS, Frame

# The largest accepted relative error: of float16 on the GPU, and of float32 on the CPU.
TOLERANCES = {"cuda": 3e-2, "cpu": 1e-4}


@dataclass
class Result:
    workload: str
    device: str
    voxel_count: int
    measurements: dict[str, dict[Mode, Measurement]] = field(default_factory=dict)
    """Indexed by library name. A library that raised an exception is absent."""
    relative_errors: dict[Mode, float] = field(default_factory=dict)
    """The error of sparsevox's outputs against spconv's, or without spconv, the engine's against eager inference."""
    failures: list[str] = field(default_factory=list)


def compare_outputs(result: Result, outputs: dict[str, dict[Mode, OutputSample]]) -> None:
    """Records in `result` the relative errors of sparsevox's `outputs`, and a failure for each above the tolerance."""
    if "sparsevox" not in outputs:
        return
    expected, tolerance = outputs.get("spconv", outputs["sparsevox"])["inference"], TOLERANCES[result.device]
    for mode, actual in outputs["sparsevox"].items():
        if actual is not expected:
            error = result.relative_errors[mode] = compute_relative_error(actual, expected)
            if not error <= tolerance:
                result.failures.append(f"{mode}: expected a relative error of at most {tolerance}, got {error:.1e}")


def run_workload(name: str, frames: list[Frame], device: str, workers: dict[str, ProcessPoolExecutor]) -> Result:
    """Measures each library in its worker, one at a time, and shuts the workers down."""
    result, outputs = Result(name, device, len(frames[0].indices)), {}
    for library_name, worker in workers.items():
        print(f"measuring {name} in {library_name} on {device}", file=sys.stderr, flush=True)
        with worker:
            try:
                future = worker.submit(measure_library, library_name, WORKLOADS[name], frames, device)
                result.measurements[library_name], outputs[library_name] = future.result()
            except Exception as error:
                traceback.print_exc()
                result.failures.append(f"{library_name} raised {error!r}")
    compare_outputs(result, outputs)
    return result


def run_workloads(frames: dict[str, list[Frame]], library_names: list[str], device: str) -> Iterator[Result]:
    """Yields a result for each workload name in `frames`."""
    context = multiprocessing.get_context("forkserver")
    # The first backward pass in a process would otherwise import torch._dynamo's dependencies, which takes seconds.
    context.set_forkserver_preload(["torch", "torch._dynamo"])
    with ExitStack() as stack:
        workers = {
            name: {library: stack.enter_context(ProcessPoolExecutor(1, context)) for library in library_names}
            for name in frames
        }
        # All workers import their library in parallel, and are idle while another one measures.
        wait([workers[name][library].submit(preload_library, library) for name in frames for library in library_names])
        for name in frames:
            yield run_workload(name, frames[name], device, workers[name])
