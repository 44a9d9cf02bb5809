import multiprocessing
import subprocess
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pytest

import sparsevox

SIZE, BOUNDS = [0.05, 0.05, 0.1], [0, -2, -1, 3, 2, 1]


def make_points(count: int = 20_000) -> np.ndarray:
    points = np.random.default_rng(0).normal(size=(count, 4)).astype(np.float32)
    points[::3] = np.round(points[::3] * 20) / 20
    return points


def assert_arrays_equal(first: Iterable[Any], second: Iterable[Any]) -> None:
    for actual, expected in zip(first, second, strict=True):
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("dtype", ["<f2", "<f4", ">f4", "<f8", "i1", ">i2", "i8"])
@pytest.mark.parametrize("order", "CF")
def test_reads_npy_dtypes_and_orders(tmp_path: Path, dtype: str, order: Literal["C", "F"]) -> None:
    saved = np.asarray(make_points(7) * 10, dtype, order)
    np.save(tmp_path / "点群.npy", saved)
    points = sparsevox.read_points(tmp_path / "点群.npy")
    assert points.dtype == (np.float64 if saved.itemsize == 8 else np.float32)
    assert points.flags.writeable and points.flags.c_contiguous
    np.testing.assert_array_equal(points, saved)


def test_reads_named_fields(tmp_path: Path) -> None:
    dtype = np.dtype([("ring", "u1"), ("x", "f8"), ("y", "f4"), ("z", "f4"), ("normal", "f4", 2)], align=True)
    np.save(tmp_path / "a.npy", np.array([(7, 5400000.01, 2, 3, (4, 5))], dtype))
    points, fields = sparsevox.read_point_cloud(str(tmp_path / "a.npy"))
    assert fields == ["x", "y", "z", "ring", "normal_0", "normal_1"]
    assert points.tolist() == [[5400000.01, 2, 3, 7, 4, 5]]


def test_file_errors_name_the_cause(tmp_path: Path) -> None:
    np.zeros(21, np.float32).tofile(tmp_path / "a.bin")
    with pytest.raises(FileNotFoundError, match=r"absent\.laz"):
        sparsevox.read_points(tmp_path / "absent.laz")
    with pytest.raises(OSError, match=r"a\.bin.*columns"):
        sparsevox.read_points(tmp_path / "a.bin")
    with pytest.raises(OSError, match="84 bytes"):
        sparsevox.read_points(tmp_path / "a.bin", columns=4)
    with pytest.raises(ValueError, match=r"columns.*-1"):
        sparsevox.read_points(tmp_path / "a.bin", columns=-1)
    assert sparsevox.read_points(tmp_path / "a.bin", columns=3).shape == (7, 3)


# Reads the file under increasing address-space limits until it succeeds, and prints the number of failures.
READ_UNDER_MEMORY_LIMITS = """
import itertools, resource, sys
import sparsevox

for failure_count in itertools.count():
    with open("/proc/self/statm") as statm:
        used = int(statm.read().split()[0]) * resource.getpagesize()
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (used + failure_count * 2**18, limits[1]))
    try:
        sparsevox.read_points(sys.argv[1], columns=3)
        break
    except MemoryError:
        pass
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)
print(failure_count)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("name", ["a.bin", "a.npy", "a.ply", "a.pcd", "every_layer.laz", "pointwise.laz"])
def test_readers_raise_memory_error(tmp_path: Path, name: str) -> None:
    row_count, path = 100_000, tmp_path / name
    properties = "".join(f"property double {axis}\n" for axis in "xyz")
    if name == "a.ply":
        path.write_text(
            f"ply\nformat ascii 1.0\nelement vertex {row_count}\n{properties}end_header\n" + "1 2 3\n" * row_count
        )
    elif name == "a.pcd":
        # One literal zero, and back-references of 264 bytes.
        data = b"\0\0" + b"\xe0\xff\0" * 10_000 + b"\x0a" + bytes(11)
        header = b"VERSION .7\nFIELDS x y z\nSIZE 4 4 4\nTYPE F F F\nWIDTH 220001\nHEIGHT 1\nPOINTS 220001\n"
        path.write_bytes(
            header + b"DATA binary_compressed\n" + np.array([len(data), 12 * 220_001], "<u4").tobytes() + data
        )
    elif name == "a.npy":
        np.save(path, np.zeros((row_count, 3)))
    elif name == "a.bin":
        path.write_bytes(bytes(12 * row_count))
    else:
        path = Path(__file__).parents[2] / "fuzz/seeds/point_file" / name
    result = subprocess.run(
        [sys.executable, "-c", READ_UNDER_MEMORY_LIMITS, path], capture_output=True, text=True, timeout=60
    )
    assert result.returncode == 0 and int(result.stdout) > 0, result.stderr


def test_matches_spconv() -> None:
    reference = pytest.importorskip("spconv.utils").Point2VoxelCPU3d(SIZE, BOUNDS, 4, 5000, 2)
    points = make_points()
    expected = reference.point_to_voxel(pytest.importorskip("cumm.tensorview").from_numpy(points))
    voxels = sparsevox.voxelize(points, SIZE, BOUNDS, max_points=2, max_voxels=5000, features="zero_padded")
    assert_arrays_equal(voxels[:3], [tensor.numpy() for tensor in expected])
    assert voxels.shape == reference.grid_size == sparsevox.points.grid_shape(SIZE, BOUNDS)


@pytest.mark.parametrize(("reduce", "reference"), [("sum", np.sum), ("mean", np.mean), ("max", np.max)])
def test_voxelize_dynamic_matches_numpy(reduce: Literal["sum", "mean", "max"], reference: Callable[..., Any]) -> None:
    points = make_points(2000).astype(np.float64)
    cells, inverse = np.unique(np.floor(points[:, 2::-1] + 8), axis=0, return_inverse=True)
    voxels = sparsevox.voxelize_dynamic(points, [1] * 3, [-8] * 3 + [8] * 3, reduce=reduce)
    assert_arrays_equal([voxels.coords, voxels.point_voxels], [cells, inverse.ravel()])
    expected = [reference(points[inverse.ravel() == voxel], axis=0) for voxel in range(len(cells))]
    np.testing.assert_allclose(voxels.features, expected, atol=1e-12)


def test_voxels_are_independent_of_memory_layout() -> None:
    points = make_points(500)
    unaligned = np.frombuffer(b"\0" + points.tobytes(), np.float32, offset=1).reshape(-1, 4)
    strided, reversed_rows = np.hstack([points, points])[:, :4], points[::-1].copy()[::-1]
    for variant in [np.asfortranarray(points), points.astype(">f4"), unaligned, strided, reversed_rows]:
        assert_arrays_equal(sparsevox.voxelize(variant, SIZE, BOUNDS), sparsevox.voxelize(points, SIZE, BOUNDS))


def test_grid_defaults_to_bounding_box() -> None:
    voxels = sparsevox.voxelize([[5400000.0, 1], [5400000.015, 3], [np.nan, 0]], [0.01], batch_index=2)
    assert (voxels.coords.tolist(), voxels.point_voxels.tolist()) == ([[2, 0], [2, 1]], [0, 1, -1])
    assert (voxels.dropped, voxels.shape, voxels.minimum) == (1, [2], [5400000.0])
    assert sparsevox.voxelize(np.zeros((0, 4)), np.array(SIZE)).features.shape == (0, 4)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"points": np.zeros(3)}, r"points.*\[3\]"),
        ({"points": np.zeros((2, 3), complex)}, "points.*complex"),
        ({"voxel_size": [0, 1, 1]}, "voxel_size"),
        ({"point_range": [0, 1]}, "range"),
        ({"max_points": -1}, "max_points.*-1"),
        ({"features": "median"}, "features.*median"),
    ],
)
def test_voxelize_rejects_invalid_arguments(overrides: dict[str, Any], message: str) -> None:
    with pytest.raises((TypeError, ValueError), match=message):
        sparsevox.voxelize(**{"points": make_points(9), "voxel_size": SIZE, "point_range": BOUNDS, **overrides})


@pytest.mark.filterwarnings("ignore:.*fork")
def test_voxelize_runs_in_forked_worker() -> None:
    arguments = (make_points(200_000)[:, :3], SIZE, BOUNDS)
    expected = sparsevox.voxelize(*arguments)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert_arrays_equal(pool.apply_async(sparsevox.voxelize, arguments).get(60), expected)


def test_voxelize_does_not_import_torch() -> None:
    code = "import sys, sparsevox; sparsevox.voxelize([[0.0]], [1]); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_command_matches_python_api(tmp_path: Path) -> None:
    def run_command(*arguments: str | Path) -> subprocess.CompletedProcess[str]:
        return subprocess.run([sys.executable, "-m", "sparsevox", *arguments], capture_output=True, text=True)

    np.save(tmp_path / "a.npy", make_points())
    assert ".pcd .las .laz" in run_command("info").stdout
    assert run_command("voxelize", tmp_path / "a.npy", "--output", tmp_path).returncode == 0
    saved = [np.load(tmp_path / f"{name}.npy") for name in ["features", "coords", "counts", "point_voxels"]]
    assert_arrays_equal(saved, sparsevox.voxelize(make_points(), [0.1] * 3)[:4])
    failed = run_command("voxelize", "absent.ply")
    assert failed.returncode == 1 and "absent.ply" in failed.stderr and "Traceback" not in failed.stderr
