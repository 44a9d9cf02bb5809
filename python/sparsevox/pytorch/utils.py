"""The voxelizer for torch tensors."""

from typing import Any

import torch
from torch import Tensor

from ..dropin.utils import Voxelizer


class PointToVoxel(Voxelizer):
    """Returns the same voxels on every device. On the CPU it is single-threaded and fork-safe."""

    def __init__(
        self,
        vsize_xyz: Any,
        coors_range_xyz: Any,
        num_point_features: int,
        max_num_voxels: int,
        max_num_points_per_voxel: int,
        device: torch.device | str = "cpu",
    ) -> None:
        super().__init__(vsize_xyz, coors_range_xyz, num_point_features, max_num_voxels, max_num_points_per_voxel)
        self.device = torch.device(device)

    def __call__(self, pc: Tensor, clear_voxels: bool = True, empty_mean: bool = False) -> tuple[Tensor, ...]:
        """Returns `[M, max_points, F]` voxels, `[M, D]` coordinates and `[M]` counts."""
        return self.generate_voxel_with_id(pc, clear_voxels, empty_mean)[:3]

    def generate_voxel_with_id(
        self, pc: Tensor, clear_voxels: bool = True, empty_mean: bool = False
    ) -> tuple[Tensor, ...]:
        """Also returns each point's voxel index: -1 if it is out of range or its voxel exceeds `max_num_voxels`."""
        if pc.device.type != self.device.type:
            raise ValueError(f"pc: expected device {self.device}, got {pc.device}")
        return tuple(map(torch.as_tensor, self._voxelize(pc if pc.is_cuda else pc.detach().numpy(), empty_mean)))


def gather_features_by_pc_voxel_id(seg_res_features: Tensor, pc_voxel_id: Tensor, invalid_value: float = 0) -> Tensor:
    """Returns the row of `seg_res_features` for each point's voxel, or `invalid_value` where `pc_voxel_id` is -1."""
    index, row_shape = pc_voxel_id.to(seg_res_features.device), seg_res_features.shape[1:]
    matrix = seg_res_features.reshape(seg_res_features.shape[0], row_shape.numel())
    rows: Tensor = torch.ops.sparsevox.gather(matrix, index)
    if invalid_value != 0:
        rows = rows.masked_fill(index[:, None] < 0, invalid_value)
    return rows.view(index.shape[0], *row_shape)
