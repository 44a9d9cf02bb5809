"""Tests of benches/networks."""

import json
import math
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch

from networks.__main__ import parse_scan_paths
from networks.comparison import OutputSample, compute_relative_error, sample_output
from networks.datasets import DATASETS
from networks.measurement import TRAINING_MODES, Measurement, StepRunner
from networks.report import format_report
from networks.runner import Result, compare_outputs
from networks.simulation import simulate_scan
from networks.workloads import WORKLOADS, build_frames


def simulate_small_scan(dataset_name, azimuth_count):
    """Returns a narrow sector of the dataset's simulated scan, at the same angular resolution."""
    scanner = DATASETS[dataset_name].scanner
    azimuth_span = scanner.azimuth_span * azimuth_count / scanner.azimuth_count
    return simulate_scan(scanner._replace(azimuth_count=azimuth_count, azimuth_span=azimuth_span, sweep_count=1))


def run_benchmark(*arguments):
    command = [sys.executable, "-m", "benches.networks", "--devices", "cpu", *map(str, arguments)]
    return subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=300)


@pytest.mark.parametrize("name", ["second-kitti-8", "centerpoint-nuscenes-1", "unet-semantickitti-1"])
def test_engine_matches_eager_model(device, name):
    workload = WORKLOADS[name]
    azimuth_counts, tolerance = ((20, 200), 1e-2) if device == "cuda" else ((1, 3), 1e-4)
    example, large = (build_frames(workload, simulate_small_scan(workload.dataset_name, n))[0] for n in azimuth_counts)
    empty = example._replace(features=example.features[:0], indices=example.indices[:0])
    frames = [example, empty, large]
    engine, eager = (StepRunner("sparsevox", workload, frames, device, mode) for mode in ("engine", "inference"))
    for frame_index, frame in enumerate(frames):
        actual, expected = engine.run_step(frame_index), eager.run_step(frame_index)
        assert actual.spatial_shape == expected.spatial_shape
        assert torch.equal(actual.indices, expected.indices)
        assert actual.features.shape == expected.features.shape
        if frame is not empty:
            assert compute_relative_error(sample_output(actual), sample_output(expected)) < tolerance


@pytest.mark.parametrize("mode", TRAINING_MODES)
def test_training_step_computes_all_gradients(device, mode):
    workload = WORKLOADS["second-kitti-1"]
    frames = build_frames(workload, simulate_small_scan("kitti", 2))
    runner, gradients = StepRunner("sparsevox", workload, frames, device, mode), []
    for parameter in runner.model.parameters():
        parameter.register_hook(gradients.append)
    runner.run_step(0)
    assert len(gradients) == len(list(runner.model.parameters()))


@pytest.mark.parametrize("options", [[], ["--no-spconv"]], ids=["default", "no_spconv"])
def test_command_prints_tables_and_writes_json(tmp_path, options):
    scan_path, json_path = tmp_path / "scan.bin", tmp_path / "results.json"
    simulate_small_scan("kitti", 3).tofile(scan_path)
    process = run_benchmark(
        "--workloads=second-kitti-1", f"--scan=kitti={scan_path}", "--columns=3", f"--json={json_path}", *options
    )
    assert process.returncode == 0, process.stderr

    has_spconv = not options and find_spec("spconv") is not None
    [result] = json.loads(json_path.read_text())["results"]
    assert set(result["measurements"]) == ({"sparsevox", "spconv"} if has_spconv else {"sparsevox"})
    assert set(result["relative_errors"]) == ({"inference"} if has_spconv else set())
    assert f"| second-kitti-1 | {result['voxel_count']} |" in process.stdout
    assert f"| {result['measurements']['sparsevox']['inference']['wall_ms']:.2f} |" in process.stdout
    assert ("Speedup over spconv" in process.stdout) == has_spconv


@pytest.mark.parametrize(
    ("comparison", "workload", "row_names"),
    [
        ("precisions", "second-kitti-1", ["second-kitti-1"]),
        ("apis", "unet-semantickitti-1", ["unet-semantickitti-1, inference", "unet-semantickitti-1, training"]),
    ],
)
def test_comparison_prints_a_row_for_each_case(tmp_path, comparison, workload, row_names):
    simulate_small_scan("kitti", 2).tofile(scan_path := tmp_path / "scan.bin")
    process = run_benchmark(f"--compare={comparison}", f"--workloads={workload}", f"--scan={scan_path}", "--columns=3")
    assert process.returncode == 0, process.stderr
    rows = [line.strip("| ").split(" | ") for line in process.stdout.splitlines() if line.startswith(f"| {workload}")]
    assert [row[0] for row in rows] == row_names
    assert all(float(row[1]) > 0 for row in rows)


def test_dataset_scan_overrides_default_scan():
    paths = parse_scan_paths(["waymo=frame.npy", "scan.ply"])
    assert paths == {name: "frame.npy" if name == "waymo" else "scan.ply" for name in DATASETS}
    with pytest.raises(ValueError, match=r"expected a dataset .* got 'second'"):
        parse_scan_paths(["second=scan.ply"])


def test_scan_outside_grid_is_rejected():
    with pytest.raises(ValueError, match="kitti scan: expected points within"):
        build_frames(WORKLOADS["second-kitti-1"], np.full((5, 3), 1000.0))


@pytest.mark.parametrize(
    ("index_offset", "feature_value", "failure_count"), [(0, 1, 0), (1, 1, 1), (0, 1.1, 1), (0, math.nan, 1)]
)
def test_different_outputs_are_failures(index_offset, feature_value, failure_count):
    expected = OutputSample(np.arange(4), np.ones((4, 2)))
    actual = OutputSample(np.arange(4) + index_offset, np.full((4, 2), feature_value))
    result = Result("second-kitti-1", "cuda", 4)
    compare_outputs(result, {"spconv": {"inference": expected}, "sparsevox": {"engine": actual}})
    assert len(result.failures) == failure_count


def test_report_summarizes_speedup_ranges():
    def make_result(spconv_ms):
        spconv = {"inference": Measurement(spconv_ms, 9, 6), "training": Measurement(5 * spconv_ms, 9, 6)}
        sparsevox = {
            "inference": Measurement(4, 8, 3),
            "engine": Measurement(1, 7, 2),
            "training": Measurement(10, 8, 4),
            "compiled training": Measurement(4, 8, 2),
        }
        return Result("network", "cuda", 1000, {"spconv": spconv, "sparsevox": sparsevox})

    lines = format_report([make_result(8), make_result(12), Result("failed", "cuda", 1000)]).splitlines()
    assert "| network | 1,000 | 8.00 | 1.00 | 6.00 | 2.00 | 9 | 7 |" in lines
    assert lines[-4:] == [
        "| Inference with the engine, float16 | 8.0 to 12.0 | 3.0 |",
        "| Eager inference, float16 | 2.0 to 3.0 | 2.0 |",
        "| Compiled training, float16 autocast | 10.0 to 15.0 | 3.0 |",
        "| Eager training, float16 autocast | 4.0 to 6.0 | 1.5 |",
    ]
