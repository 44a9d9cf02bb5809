"""Benchmarks the voxelizers against spconv's, after checking that their outputs are equal.

python benches/voxelize.py --nuscenes sweeps.npy --waymo frame.npy [--device cuda]
"""

import argparse
import multiprocessing
import statistics
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import sparsevox
from networks.datasets import DATASETS
from networks.timing import get_peak_resident_mib, measure_wall_ms
from sparsevox.points import Floats, Voxels


class VoxelizerConfig(NamedTuple):
    voxel_size: Sequence[float]
    point_range: Sequence[float]
    max_points: int
    max_voxels: int

    def get_spconv_arguments(self, points: Floats) -> tuple[Any, ...]:
        """Returns the leading constructor arguments of spconv's voxelizers."""
        return list(self.voxel_size), list(self.point_range), points.shape[1], self.max_voxels, self.max_points


CONFIGS = {
    name: VoxelizerConfig(DATASETS[name].voxel_size, DATASETS[name].point_range, max_points, max_voxels)
    for name, max_points, max_voxels in [("kitti", 5, 40_000), ("nuscenes", 10, 160_000), ("waymo", 5, 150_000)]
}
SCALE_FACTOR = 10

Function = Callable[[], Any]


def measure_medians_ms(functions: list[Function], synchronize: Function = lambda: None) -> list[float]:
    """Returns each function's median wall time. Their calls are interleaved, so that system load affects all alike."""
    times_ms: list[list[float]] = [[] for _ in functions]
    warmup_call_count, timed_call_count = 2, 3
    for _ in range(4):
        for function, function_times_ms in zip(functions, times_ms, strict=True):
            samples = [measure_wall_ms(function, synchronize) for _ in range(warmup_call_count + timed_call_count)]
            function_times_ms += samples[warmup_call_count:]
    return [statistics.median(function_times_ms) for function_times_ms in times_ms]


def voxelize_padded(points: Floats, config: VoxelizerConfig) -> Voxels:
    voxel_size, point_range, max_points, max_voxels = config
    return sparsevox.voxelize(
        points, voxel_size, point_range, max_points=max_points, max_voxels=max_voxels, features="zero_padded"
    )


def assert_voxels_equal(arrays: list[Any], points: Floats, config: VoxelizerConfig) -> None:
    """Compares the features, coordinates and counts in `arrays` with those of sparsevox's CPU voxelizer."""
    for actual, expected in zip(arrays, voxelize_padded(points, config)[:3], strict=True):
        np.testing.assert_array_equal(actual, expected)


def build_spconv_cpu_functions(points: Floats, config: VoxelizerConfig) -> dict[str, Function]:
    """Returns two calls of spconv's voxelizer: with and without a copy out of its reused output buffers."""
    voxelizer = import_module("spconv.utils").Point2VoxelCPU3d(*config.get_spconv_arguments(points))
    voxelize_in_place = partial(voxelizer.point_to_voxel, import_module("cumm.tensorview").from_numpy(points))

    def voxelize_to_arrays() -> list[Any]:
        return [tensor.numpy() for tensor in voxelize_in_place()]

    assert_voxels_equal(voxelize_to_arrays(), points, config)
    return {"Point2VoxelCPU3d, to arrays": voxelize_to_arrays, "Point2VoxelCPU3d, without a copy": voxelize_in_place}


def build_gpu_function(points: Floats, config: VoxelizerConfig, library_name: str, device: str) -> Function:
    torch = import_module("torch")
    voxelizer_class = import_module(f"{library_name}.pytorch.utils").PointToVoxel
    voxelizer = voxelizer_class(*config.get_spconv_arguments(points), torch.device(device))
    function = partial(voxelizer, torch.from_numpy(points).to(device))
    if library_name == "sparsevox":
        assert_voxels_equal([tensor.cpu().numpy() for tensor in function()], points, config)
    return function


def scale_scene(points: Floats, config: VoxelizerConfig) -> tuple[Floats, VoxelizerConfig]:
    """Returns `SCALE_FACTOR` copies of `points` stacked along z, and a configuration that covers them."""
    min_z, max_z = config.point_range[2], config.point_range[5]
    in_range = (points[:, 2] >= min_z) & (points[:, 2] < max_z)
    stacked = np.tile(points, (SCALE_FACTOR, 1, 1))
    stacked[:, in_range, 2] += (max_z - min_z) * np.arange(SCALE_FACTOR)[:, None]
    stacked[:, ~in_range, 2] = np.nan
    point_range = [*config.point_range[:5], min_z + SCALE_FACTOR * (max_z - min_z)]
    scaled_config = config._replace(point_range=point_range, max_voxels=SCALE_FACTOR * config.max_voxels)
    return np.concatenate(stacked), scaled_config


def measure_peak_growth_mib(path: Path, config: VoxelizerConfig) -> float:
    points = np.load(path)
    voxelize_padded(points[:1], config)
    baseline_mib = get_peak_resident_mib()
    voxelize_padded(points, config)
    return get_peak_resident_mib() - baseline_mib


def measure_memory_mib(points: Floats, config: VoxelizerConfig) -> float:
    """Returns what one call's outputs and scratch memory add to the peak resident set of a new process."""
    with tempfile.TemporaryDirectory() as directory, multiprocessing.get_context("forkserver").Pool(1) as pool:
        path = Path(directory, "points.npy")
        np.save(path, points)
        return pool.apply(measure_peak_growth_mib, (path, config))


def print_scaling(label: str, value: float, scaled_value: float, unit: str) -> None:
    ratio = f" ({scaled_value / value:.1f}x)" if value else ""
    print(f"  {label}: {value:.3f} {unit}; {SCALE_FACTOR} times the points {scaled_value:.3f} {unit}{ratio}")


def benchmark_device(
    device: str, functions: list[Function], baselines: dict[str, Function], synchronize: Function = lambda: None
) -> None:
    """Prints the times of sparsevox's `functions`, on the scan and on the scaled scene, and of spconv's `baselines`."""
    *baseline_times_ms, time_ms, scaled_time_ms = measure_medians_ms([*baselines.values(), *functions], synchronize)
    print_scaling(device, time_ms, scaled_time_ms, "ms")
    for name, baseline_ms in zip(baselines, baseline_times_ms, strict=True):
        print(f"    {name}: {baseline_ms:.3f} ms ({baseline_ms / time_ms:.1f}x)")


def benchmark_scan(name: str, points: Floats, config: VoxelizerConfig, device: str | None) -> None:
    scenes = [(points, config), scale_scene(points, config)]
    print(f"{name}: {len(points)} points, {len(voxelize_padded(points, config).counts)} voxels")
    functions: list[Function] = [partial(voxelize_padded, *scene) for scene in scenes]
    benchmark_device("cpu", functions, build_spconv_cpu_functions(points, config))
    print_scaling("cpu peak memory", measure_memory_mib(*scenes[0]), measure_memory_mib(*scenes[1]), "MiB")
    if device:
        functions = [build_gpu_function(*scene, "sparsevox", device) for scene in scenes]
        baselines = {"PointToVoxel": build_gpu_function(points, config, "spconv", device)}
        benchmark_device(device, functions, baselines, partial(import_module("torch").cuda.synchronize, device))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in CONFIGS:
        parser.add_argument(f"--{name}", type=Path, metavar="FILE", help=f"a scan to voxelize on the {name} grid")
    parser.add_argument("--columns", type=int, help="the number of float32 values per point in a raw .bin file")
    parser.add_argument("--device", help="a GPU to benchmark in addition to the CPU, such as cuda")
    arguments = parser.parse_args()
    scan_paths = {name: path for name in CONFIGS if (path := getattr(arguments, name))}
    if not scan_paths:
        parser.error(f"expected at least one of {', '.join(f'--{name}' for name in CONFIGS)}")
    for name, path in scan_paths.items():
        benchmark_scan(name, sparsevox.read_points(path, arguments.columns), CONFIGS[name], arguments.device)


if __name__ == "__main__":
    main()
