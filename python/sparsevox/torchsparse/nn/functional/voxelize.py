"""From points to voxels. `coords` has each point's voxel, or -1."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ...._lattice.rows import scatter_rows, widen_features
from ...._lattice.tracing import pass_to_engine


def spcount(coords: Tensor, num: Any) -> Tensor:
    """Returns the int32 number of points in each of `num` voxels."""
    ones = torch.ones_like(coords, dtype=torch.float64)[:, None]
    return scatter_rows(ones, coords, num, "sum")[:, 0].int()


def spvoxelize(feats: Tensor, coords: Tensor, counts: Tensor) -> Tensor:
    """Returns the sum of each voxel's features, divided by its count."""
    sums = scatter_rows(widen_features(pass_to_engine(feats)), coords.flatten(), counts.shape[0], "sum")
    return (sums / counts.clamp(min=1)[:, None]).to(feats.dtype)
