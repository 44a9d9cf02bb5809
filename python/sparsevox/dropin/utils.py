"""spconv's voxelizers over `cumm.tensorview` arrays. The CPU path does not import torch, and is fork-safe."""

from contextlib import nullcontext as nullcontext
from math import prod
from typing import Any

import numpy as np

from .. import points
from .cppconstants import CPU_ONLY_BUILD as CPU_ONLY_BUILD
from .cumm.tensorview import Tensor


class Voxelizer:
    """Returns voxels in order of first appearance, each with its first points. x is first in sizes, last in results."""

    def __init__(
        self,
        vsize_xyz: Any,
        coors_range_xyz: Any,
        num_point_features: int,
        max_num_voxels: int,
        max_num_points_per_voxel: int,
    ) -> None:
        self._size = [float(value) for value in vsize_xyz]
        self._bounds = [float(value) for value in coors_range_xyz]
        self.ndim = len(self._size)
        self.vsize, self.grid_size, self.grid_stride, self.coors_range = self.calc_meta_data(self._size, self._bounds)
        self.num_point_features = int(num_point_features)
        self.max_num_voxels = int(max_num_voxels)
        self.max_num_points_per_voxel = int(max_num_points_per_voxel)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.grid_stride = self.calc_meta_data(state["_size"], state["_bounds"])[2]  # pickles of 0.1.0 have none
        vars(self).update(state)

    @staticmethod
    def calc_meta_data(vsize_xyz: Any, coors_range_xyz: Any) -> tuple[list[float], list[int], list[int], list[float]]:
        """Returns the voxel size, the grid's shape and row-major strides, and the coordinate range, all with x last."""
        size, bounds = [float(value) for value in vsize_xyz], [float(value) for value in coors_range_xyz]
        shape = points.grid_shape(size, bounds)
        strides = [prod(shape[axis + 1 :]) for axis in range(len(shape))]
        return size[::-1], shape, strides, bounds[: len(size)][::-1] + bounds[len(size) :][::-1]

    def _voxelize(self, point_cloud: Any, empty_mean: bool) -> tuple[Any, Any, Any, Any]:
        """Returns float32 voxels, coordinates, counts and int64 voxel indices, for a NumPy array or a CUDA tensor."""
        if len(point_cloud.shape) != 2 or point_cloud.shape[1] != self.num_point_features:
            raise ValueError(f"points: expected shape [rows, {self.num_point_features}], got {list(point_cloud.shape)}")
        max_points, max_voxels = self.max_num_points_per_voxel, self.max_num_voxels
        if isinstance(point_cloud, np.ndarray):
            result = points.voxelize(
                point_cloud,
                self._size,
                self._bounds,
                max_points=max_points,
                max_voxels=max_voxels,
                features="mean_padded" if empty_mean else "zero_padded",
            )
            voxels = result.features.astype(np.float32, copy=False)
            return voxels, result.coords, result.counts, result.point_voxels.astype(np.int64)

        import torch

        from .. import ops  # noqa: F401

        arguments = (self._size, self._bounds, max_points, max_voxels, empty_mean)
        features, coords, counts, voxel_indices = torch.ops.sparsevox.voxelize(point_cloud.detach(), *arguments)
        return features.float(), coords, counts, voxel_indices.long()


class _Point2Voxel(Voxelizer):
    """Runs on the device of the `points` argument."""

    def point_to_voxel(self, points: Tensor, clear_voxels: bool = True) -> tuple[Tensor, ...]:
        """Returns `[M, max_points, F]` voxels padded with zeros, `[M, D]` coordinates and `[M]` counts."""
        return tuple(map(Tensor, self._voxelize(points.data, False)[:3]))

    def point_to_voxel_empty_mean(self, points: Tensor, clear_voxels: bool = True) -> tuple[Tensor, ...]:
        """Like `point_to_voxel`, but pads each voxel with the mean of its points."""
        return tuple(map(Tensor, self._voxelize(points.data, True)[:3]))

    def point_to_voxel_hash(
        self, points: Tensor, clear_voxels: bool = True, empty_mean: bool = False
    ) -> tuple[Tensor, ...]:
        """The method of spconv's GPU classes: `point_to_voxel`, padded with the mean if `empty_mean` is set."""
        return tuple(map(Tensor, self._voxelize(points.data, empty_mean)[:3]))


Point2VoxelCPU1d = Point2VoxelCPU2d = Point2VoxelCPU3d = Point2VoxelCPU4d = _Point2Voxel
Point2VoxelGPU1d = Point2VoxelGPU2d = Point2VoxelGPU3d = Point2VoxelGPU4d = _Point2Voxel
