"""Measures one library on one workload, in the current process."""

import importlib
import statistics
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.profiler import DeviceType, ProfilerActivity, profile

from .comparison import OutputSample, sample_output
from .datasets import DATASETS
from .models import initialize_weights
from .timing import get_peak_resident_mib, measure_wall_ms
from .workloads import Frame, Workload

Mode = Literal["inference", "engine", "training", "compiled training"]
TRAINING_MODES: tuple[Mode, ...] = ("training", "compiled training")

# Passes over all frames on the GPU. The CPU has one warm-up step and one timed pass.
GPU_WARMUP_PASS_COUNT = 2
GPU_TIMED_PASS_COUNT = 10
BYTES_PER_MIB = 2**20


@dataclass
class Measurement:
    wall_ms: float
    peak_mib: float
    gpu_ms: float | None = None


class StepRunner:
    """Runs steps of a workload in one `mode`: in float16 on the GPU, with autocast for training, or in float32.

    An eager mode may have the `precision` "float32" or "tf32", and an engine "int8" or "fp8".
    """

    def __init__(
        self,
        library_name: str,
        workload: Workload,
        frames: list[Frame],
        device: str,
        mode: Mode,
        precision: str | None = None,
    ) -> None:
        self.library = import_library(library_name)
        self.device, self.mode, self.is_training = device, mode, mode in TRAINING_MODES
        self.allows_tf32, uses_float16 = precision == "tf32", device == "cuda" and precision not in ("float32", "tf32")
        self.uses_autocast = uses_float16 and self.is_training
        dtype = torch.float16 if uses_float16 and not self.is_training else torch.float32
        self.inputs = [
            (torch.from_numpy(features).to(device, dtype), torch.from_numpy(indices).to(device), shape, batch_size)
            for features, indices, shape, batch_size in frames
        ]
        model = self.build_model(workload, DATASETS[workload.dataset_name].channel_count)
        initialize_weights(model)
        self.model: Any = model.to(device, dtype).train(self.is_training)
        if mode in ("engine", "compiled training"):
            example, *others = map(self.build_input, range(len(frames)))
            options = {} if precision is None else {"precision": precision, "calibration": others}
            self.model = self.library.compile(self.model, example, **options)

    def apply_settings(self) -> None:
        """Sets the global state on which its steps depend."""
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = self.allows_tf32

    def build_model(self, workload: Workload, channel_count: int) -> nn.Module:
        return workload.build_model(self.library, channel_count)

    def get_values(self, output: Any) -> Tensor:
        values: Tensor = output if isinstance(output, Tensor) else output.features
        return values

    def build_input(self, frame_index: int) -> Any:
        """Clones the indices, so that no library can reuse the kernel maps of an earlier step."""
        features, indices, spatial_shape, batch_size = self.inputs[frame_index]
        return self.library.SparseConvTensor(features, indices.clone(), spatial_shape, batch_size)

    def run_step(self, frame_index: int) -> Any:
        if not self.is_training:
            with torch.no_grad():
                return self.model(self.build_input(frame_index))
        with torch.autocast(self.device, torch.float16, enabled=self.uses_autocast):
            output = self.model(self.build_input(frame_index))
        # The loss is half the squared norm of the output, whose gradient is the output and needs no kernel.
        values = self.get_values(output)
        torch.autograd.backward(values, values.detach())
        self.model.zero_grad()
        return output

    def run_passes(self, pass_count: int) -> float:
        """Runs every frame `pass_count` times, and returns the median wall time of a step in milliseconds."""
        self.apply_settings()
        synchronize = torch.cuda.synchronize if self.device == "cuda" else torch.cpu.synchronize
        steps = [partial(self.run_step, frame_index) for frame_index in range(len(self.inputs))]
        return statistics.median(measure_wall_ms(step, synchronize) for step in steps * pass_count)


def import_library(library_name: str) -> Any:
    return importlib.import_module(f"{library_name}.pytorch")


def preload_library(library_name: str) -> None:
    """Imports the library in a worker process. It returns nothing, because a module cannot be pickled."""
    import_library(library_name)


def measure_on_cpu(runner: StepRunner) -> Measurement:
    """The peak memory is the growth of the process's peak resident set, so it is valid once in each process."""
    baseline_mib = get_peak_resident_mib()
    runner.run_step(0)
    wall_ms = runner.run_passes(1)
    return Measurement(wall_ms, get_peak_resident_mib() - baseline_mib)


def measure_on_gpu(runner: StepRunner) -> Measurement:
    """The peak memory is a step's allocations from torch, plus the engine's weights and buffers if there is one."""
    runner.run_passes(GPU_WARMUP_PASS_COUNT)
    torch.cuda.reset_peak_memory_stats()
    baseline_bytes = torch.cuda.memory_allocated()
    wall_ms = runner.run_passes(GPU_TIMED_PASS_COUNT)
    peak_bytes = torch.cuda.max_memory_allocated() - baseline_bytes
    if runner.mode == "engine":
        peak_bytes += runner.model.engine.memory()
    elif runner.mode == "compiled training":
        peak_bytes += runner.model.memory()
    return Measurement(wall_ms, peak_bytes / BYTES_PER_MIB)


def profile_gpu_ms(runner: StepRunner) -> float | None:
    """Returns the time in a step during which any kernel or copy runs, or `None` if the profiler records none."""
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as profiler:
        runner.run_passes(1)
    intervals = [event.time_range for event in profiler.events() if event.device_type == DeviceType.CUDA]
    busy_us = busy_until = 0.0
    for start, end in sorted((interval.start, interval.end) for interval in intervals):
        busy_us += max(end - max(start, busy_until), 0)
        busy_until = max(busy_until, end)
    return busy_us / 1e3 / len(runner.inputs) or None


def measure_library(
    library_name: str, workload: Workload, frames: list[Frame], device: str
) -> tuple[dict[Mode, Measurement], dict[Mode, OutputSample]]:
    """Returns the measurement of each mode, and the first frame's output in each inference mode."""
    modes: list[Mode] = ["inference"]
    if device == "cuda":
        modes += ["engine", *TRAINING_MODES] if library_name == "sparsevox" else ["training"]
    runners, measurements = {}, {}
    torch.backends.cudnn.benchmark = True
    for mode in modes:
        # Each model is built just before it runs: sparsevox's first step compiles the kernels of all new layers.
        runner = runners[mode] = StepRunner(library_name, workload, frames, device, mode)
        measurements[mode] = measure_on_gpu(runner) if device == "cuda" else measure_on_cpu(runner)

    if device == "cuda":
        # CUPTI stays attached after a profile and slows later launches, so this follows all wall times.
        for mode, runner in runners.items():
            measurements[mode].gpu_ms = profile_gpu_ms(runner)
    elif library_name == "spconv":
        # spconv's CPU scatter has a data race, so its output is correct only on one thread.
        torch.set_num_threads(1)
    return measurements, {
        mode: sample_output(runners[mode].run_step(0)) for mode in modes if mode not in TRAINING_MODES
    }
