"""Benchmarks depthwise convolutions against a full convolution, with 64 channels on a nuScenes scan.

python benches/depthwise.py sweeps.npy [--batch 4] [--device cpu]
"""

import argparse
from collections.abc import Callable
from functools import partial

import torch

import sparsevox
import sparsevox.ops
from networks.datasets import DATASETS
from networks.timing import measure_wall_ms

CHANNEL_COUNT = 64
LAUNCH_COUNT = 20
ops = torch.ops.sparsevox


def measure_gpu_ms(function: Callable[[], object]) -> float:
    """Returns the mean GPU time of a call. The calls are queued behind a spin kernel, which hides launch overhead."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(4_000_000)
    start.record()
    for _ in range(LAUNCH_COUNT):
        function()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / LAUNCH_COUNT


def measure_minimum_us(function: Callable[[], object], device: str) -> float:
    """Returns the minimum of three measurements after a warm-up call, in microseconds."""
    function()
    return 1e3 * min(measure_wall_ms(function) if device == "cpu" else measure_gpu_ms(function) for _ in range(3))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("points", help="a point cloud file")
    parser.add_argument("--batch", type=int, default=1, help="the batch size (default: 1)")
    parser.add_argument("--device", default="cuda")
    arguments = parser.parse_args()
    device, dtype = arguments.device, torch.float32 if arguments.device == "cpu" else torch.float16
    points, dataset = sparsevox.read_points(arguments.points), DATASETS["nuscenes"]
    samples = [
        sparsevox.voxelize(points, dataset.voxel_size, dataset.point_range, batch_index=batch_index)
        for batch_index in range(arguments.batch)
    ]
    indices = torch.cat([torch.from_numpy(sample.coords) for sample in samples]).to(device)
    sites = ops.sites(indices, arguments.batch, samples[0].shape)
    features, gradient = torch.randn(2, len(indices), CHANNEL_COUNT, dtype=dtype, device=device)
    print(f"{len(indices)} rows of {dtype} on {device}. Microseconds (picoseconds per pair):")
    for kernel_size, group_count in [([3] * 3, 1), ([3] * 3, CHANNEL_COUNT), ([7] * 3, CHANNEL_COUNT)]:
        kernel_map = ops.kernel_map(sites, sites, *sparsevox.ops.Geometry("submanifold", tuple(kernel_size)))
        maps = kernel_map, ops.backward_map(kernel_map)
        pair_count = int(ops.pool(torch.ones_like(features[:, :1]), kernel_map, "sum").double().sum())
        weight = torch.randn(CHANNEL_COUNT, *kernel_size, CHANNEL_COUNT // group_count, dtype=dtype, device=device)
        functions = {
            "forward": partial(ops.conv, features, weight, kernel_map, None, group_count),
            "input gradient": partial(ops.conv_input_gradient, gradient, weight, *maps, group_count),
            "weight gradient": partial(
                ops.conv_weight_gradient, gradient, features, *maps, kernel_size, False, group_count
            ),
        }
        times_us = {name: measure_minimum_us(function, device) for name, function in functions.items()}
        columns = (f"{name} {time_us:.1f} ({1e6 * time_us / pair_count:.1f})" for name, time_us in times_us.items())
        layer_kind = "full" if group_count == 1 else "depthwise"
        print(f"{layer_kind:9} {kernel_size}, {pair_count} pairs:", ", ".join(columns))


if __name__ == "__main__":
    main()
