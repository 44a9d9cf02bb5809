"""Benchmarks uncommon layer shapes on a GPU, including their kernel maps, in libraries with spconv's API.

python benches/layers.py spconv.pytorch sparsevox.pytorch
"""

import argparse
import importlib
import math
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import torch

from networks.timing import measure_wall_ms

WARMUP_STEP_COUNT = 2
TIMED_STEP_COUNT = 11


class Case(NamedTuple):
    name: str
    build_model: Callable[[ModuleType], Any]
    channel_count: int = 32
    row_count: int = 100_000
    batch_size: int = 1
    dimension_count: int = 3
    is_shuffled: bool = True


def build_submanifold(library: ModuleType, channel_count: int = 32, kernel_size: Any = 3) -> Any:
    return library.SubMConv3d(channel_count, channel_count, kernel_size, bias=False)


def build_strided_and_inverse(library: ModuleType) -> Any:
    strided = library.SparseConv3d(32, 64, 3, 2, 1, bias=False, indice_key="down")
    return library.SparseSequential(strided, library.SparseInverseConv3d(64, 32, 3, "down", bias=False))


def generate_channel_cases(*channel_counts: int) -> Iterator[Case]:
    for count in channel_counts:
        yield Case(f"{count} channels", partial(build_submanifold, channel_count=count), count)


def generate_cases() -> Iterator[Case]:
    yield Case("2,000 rows", build_submanifold, row_count=2_000)
    yield Case("4 million rows", build_submanifold, row_count=4_000_000)
    yield Case("sorted rows", build_submanifold, is_shuffled=False)
    yield Case("batch size 512", build_submanifold, row_count=50_000, batch_size=512)
    yield from generate_channel_cases(48, 96, 192, 1024)
    for kernel_size in (1, 5, 7, (3, 1, 1)):
        yield Case(f"kernel {kernel_size}", partial(build_submanifold, kernel_size=kernel_size))
    yield Case("kernel 2, stride 2", lambda library: library.SparseConv3d(32, 64, 2, 2, bias=False))
    yield Case("2D", lambda library: library.SubMConv2d(32, 32, 3, bias=False), dimension_count=2)
    yield Case("strided and inverse", build_strided_and_inverse)
    yield Case("transposed", lambda library: library.SparseConvTranspose3d(32, 32, 2, 2, bias=False))
    yield Case("max pooling", lambda library: library.SparseMaxPool3d(3, 2, 1))
    yield Case("dense", lambda library: library.ToDense())
    yield from generate_channel_cases(3, 5, 20)


def simulate_surface(case: Case) -> tuple[torch.Tensor, list[int]]:
    """Returns the coordinates and spatial shape of a sinusoidal height field with 80% of its columns occupied."""
    side_length = math.isqrt(case.row_count * 5 // 4 // case.batch_size)
    batch_index, y, x = (torch.rand(case.batch_size, side_length, side_length, device="cuda") < 0.8).nonzero().T
    z = (8 + 4 * torch.sin(x / 5) + 3 * torch.cos(y / 3 + batch_index)).long()
    coords = torch.stack([batch_index, z, y, x] if case.dimension_count == 3 else [batch_index, y, x], 1).int()
    coords = coords[torch.randperm(len(coords))] if case.is_shuffled else coords.unique(dim=0)
    return coords, [16, side_length, side_length][-case.dimension_count :]


def measure_case_ms(library: ModuleType, case: Case, coords: torch.Tensor, spatial_shape: list[int]) -> float:
    """Returns the median wall time of a synchronized forward pass in float16."""
    model = case.build_model(library).cuda().half().eval()
    features, times_ms = torch.randn(len(coords), case.channel_count, device="cuda").half(), []
    for _ in range(WARMUP_STEP_COUNT + TIMED_STEP_COUNT):
        input = library.SparseConvTensor(features, coords.clone(), spatial_shape, case.batch_size)
        times_ms.append(measure_wall_ms(partial(model, input), torch.cuda.synchronize))
    return statistics.median(times_ms[WARMUP_STEP_COUNT:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("libraries", nargs="+", help="modules with the API of spconv.pytorch")
    libraries = [importlib.import_module(name) for name in parser.parse_args().libraries]
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    print(f"{'ms':24}", *(f"{library.__name__:>18}" for library in libraries))
    for case in generate_cases():
        coords, spatial_shape = simulate_surface(case)
        times_ms = [measure_case_ms(library, case, coords, spatial_shape) for library in libraries]
        print(f"{case.name:24}", *(f"{time_ms:18.3f}" for time_ms in times_ms), flush=True)


if __name__ == "__main__":
    main()
