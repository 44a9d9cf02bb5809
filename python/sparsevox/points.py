"""Point-cloud files and voxelizers for NumPy arrays.

Nothing here needs torch, a GPU or a second thread, so it is safe in a forked data-loader worker.
"""

from collections.abc import Sequence
from os import PathLike
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from . import _native

__all__ = ["PointCloud", "Voxels", "grid_shape", "read_point_cloud", "read_points", "voxelize", "voxelize_dynamic"]

Floats = NDArray[np.floating[Any]]


class PointCloud(NamedTuple):
    """The `[N, C]` points of a file, with x, y and z first, and the name of each column."""

    points: Floats
    fields: list[str]


class Voxels(NamedTuple):
    """The `M` voxels of `N` points."""

    features: Floats
    """`[M, C]`, or `[M, max_points, C]` if padded, in the points' dtype."""
    coords: NDArray[np.int32]
    """`[M, D]` with x last, or `[M, 1 + D]` with a batch index."""
    counts: NDArray[np.int32]
    """`[M]`: the number of points that each voxel kept."""
    point_voxels: NDArray[np.int32]
    """`[N]`: each point's voxel, or -1 if it was dropped or its voxel was over the limit."""
    dropped: int
    """The number of points that were outside the grid or not finite."""
    shape: list[int]
    """The grid's cell count on each axis, x last."""
    minimum: list[float]
    """The grid's minimum corner, x first."""


def read_point_cloud(path: str | PathLike[str], columns: int | None = None) -> PointCloud:
    """As `read_points`, with the names of the columns."""
    return PointCloud(*_native.read_points(path, columns))


def read_points(path: str | PathLike[str], columns: int | None = None) -> Floats:
    """Reads a `.bin`, `.npy`, `.ply`, `.pcd`, `.las` or `.laz` file as an `[N, C]` array with x, y and z first.

    The array is float32 if that represents every field's type exactly, and float64 otherwise. A `.bin` file is
    float32 rows with no header, so it needs `columns` (4 for KITTI), unless it has nuScenes' extension `.pcd.bin`.

    Raises `OSError` if the file is unreadable or invalid, and `MemoryError` if an allocation fails.
    """
    return read_point_cloud(path, columns).points


def grid_shape(voxel_size: Sequence[float], point_range: Sequence[float]) -> list[int]:
    """Returns the cell count on each axis, x last, of the grid that `voxelize` builds from these arguments."""
    return _native.Grid(voxel_size, point_range).shape


def voxelize(
    points: ArrayLike,
    voxel_size: Sequence[float],
    point_range: Sequence[float] | None = None,
    *,
    max_points: int | None = None,
    max_voxels: int | None = None,
    features: Literal["mean", "zero_padded", "mean_padded"] = "mean",
    batch_index: int | None = None,
) -> Voxels:
    """Groups `[N, C]` points into voxels, in order of first appearance.

    `voxel_size` has a length for each axis, x first. `point_range` lists all minima and then all maxima; without it
    the grid is their bounding box. Each voxel keeps its first `max_points` points, and the first `max_voxels`
    voxels are kept. `batch_index` becomes an extra first column of the coordinates.
    """
    array = _to_float_array(points)
    grid = _make_grid(array, voxel_size, point_range)
    return Voxels(*grid.voxelize(array, max_points, max_voxels, features, batch_index), grid.shape, grid.minimum)


def voxelize_dynamic(
    points: ArrayLike,
    voxel_size: Sequence[float],
    point_range: Sequence[float] | None = None,
    *,
    reduce: Literal["sum", "mean", "max"] = "mean",
    batch_index: int | None = None,
) -> Voxels:
    """Reduces all points of each voxel to one row, with no limits. The voxels are sorted by their coordinates.

    The other arguments are those of `voxelize`.
    """
    array = _to_float_array(points)
    grid = _make_grid(array, voxel_size, point_range)
    return Voxels(*grid.voxelize_dynamic(array, reduce, batch_index), grid.shape, grid.minimum)


def _to_float_array(points: ArrayLike) -> Floats:
    """Returns an aligned array: float32 if that represents the dtype of `points` exactly, and float64 otherwise."""
    array = np.asarray(points)
    if array.dtype.kind not in "fiu":
        raise TypeError(f"points: expected real numbers, got dtype {array.dtype}")
    return np.require(array, np.float32 if np.can_cast(array.dtype, np.float32) else np.float64, "A")


def _make_grid(points: Floats, voxel_size: Sequence[float], point_range: Sequence[float] | None) -> _native.Grid:
    return _native.Grid.around(voxel_size, points) if point_range is None else _native.Grid(voxel_size, point_range)
