"""Compares sparsevox's precisions, or its APIs, in one process. The variants of a workload run alternately."""

import statistics
from collections.abc import Sequence
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn

import sparsevox

from .lattice_unet import LatticeUNet34
from .measurement import GPU_TIMED_PASS_COUNT, GPU_WARMUP_PASS_COUNT, Mode, StepRunner, profile_gpu_ms
from .models import UNet34
from .report import format_number, format_table
from .workloads import WORKLOADS, Frame, Workload

EAGER_MODES: tuple[Mode, ...] = ("inference", "training")
# The release of TorchSparse that each API follows, if it is that library's.
API_VERSIONS = {"MinkowskiEngine": None, "TorchSparse 1.4": "1.4", "TorchSparse 2.1": "2.1"}


class LatticeStepRunner(StepRunner):
    """Runs the U-Net through one of `API_VERSIONS`."""

    def __init__(self, api_name: str, workload: Workload, frames: list[Frame], device: str, mode: Mode) -> None:
        self.version = API_VERSIONS[api_name]
        self.api = import_module("sparsevox.torchsparse" if self.version else "sparsevox.minkowski")
        if self.version == "1.4":  # the batch index is last
            frames = [frame._replace(indices=frame.indices[:, [1, 2, 3, 0]].copy()) for frame in frames]
        self.apply_settings()
        super().__init__("sparsevox", workload, frames, device, mode)

    def apply_settings(self) -> None:
        if self.version:
            sparsevox.install_as_torchsparse(version=self.version)

    def build_model(self, workload: Workload, channel_count: int) -> nn.Module:
        return LatticeUNet34(self.api, channel_count)

    def build_input(self, frame_index: int) -> Any:
        features, indices, _, _ = self.inputs[frame_index]
        return self.api.SparseTensor(features, indices.clone())

    def get_values(self, output: Any) -> Tensor:
        features: Tensor = output.F
        return features


def measure_alternately(runners: Sequence[StepRunner]) -> list[float]:
    """Returns the median wall time of each runner's steps in milliseconds."""
    is_gpu = runners[0].device == "cuda"
    warmup_count, timed_count = (GPU_WARMUP_PASS_COUNT, GPU_TIMED_PASS_COUNT) if is_gpu else (0, 1)
    passes = [[runner.run_passes(1) for runner in runners] for _ in range(warmup_count + timed_count)]
    return [statistics.median(times) for times in zip(*passes[warmup_count:], strict=True)]


def compare_apis(frames: dict[str, list[Frame]], device: str) -> str:
    """Returns a table for the U-Nets among `frames`."""
    rows = []
    for name in (name for name in frames if WORKLOADS[name].build_model is UNet34):
        for mode in EAGER_MODES:
            arguments = WORKLOADS[name], frames[name], device, mode
            runners = [
                StepRunner("sparsevox", *arguments),
                *(LatticeStepRunner(api, *arguments) for api in API_VERSIONS),
            ]
            baseline_ms, *times = measure_alternately(runners)
            rows.append([f"{name}, {mode}", *(f"{wall_ms / baseline_ms:.2f}" for wall_ms in times)])
    return "## Wall time relative to sparsevox.pytorch\n\n" + format_table(["Workload", *API_VERSIONS], rows)


def compare_precisions(frames: dict[str, list[Frame]], device: str) -> str:
    """Returns a table of 8-bit engines, and on a GPU one of eager float32 and TF32."""
    precisions = ["int8", "fp8"] if device == "cpu" or torch.cuda.get_device_capability() >= (8, 9) else ["int8"]
    rows = []
    for name in frames:
        runners = [
            StepRunner("sparsevox", WORKLOADS[name], frames[name], device, "engine", precision)
            for precision in (None, *precisions)
        ]
        baseline_ms, *times = measure_alternately(runners)
        rows.append([name, *(cell for wall_ms in times for cell in (f"{wall_ms:.2f}", f"{baseline_ms / wall_ms:.1f}"))])
    header = [title for precision in precisions for title in (f"{precision}, wall ms", "Speedup")]
    tables = ["## Inference with the engine, 8 bits\n\n" + format_table(["Workload", *header], rows)]
    if device == "cuda":
        rows = [
            [f"{name}, {mode}", *(profile_eager(name, frames[name], mode, each) for each in ("float32", "tf32"))]
            for name in frames
            for mode in EAGER_MODES
        ]
        header = ["Workload", "float32, GPU ms", "TF32, GPU ms"]
        tables.append("## Eager float32 and TF32\n\n" + format_table(header, rows))
    return "\n\n".join(tables)


def profile_eager(name: str, frames: list[Frame], mode: Mode, precision: str) -> str:
    runner = StepRunner("sparsevox", WORKLOADS[name], frames, "cuda", mode, precision)
    runner.run_passes(GPU_WARMUP_PASS_COUNT)
    return format_number(profile_gpu_ms(runner), ".2f")


COMPARISONS = {"precisions": compare_precisions, "apis": compare_apis}
