"""Selects the rows inside a box."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from ..._coordinates import move_batch_first
from ...tensor import SparseTensor


def spcrop(
    input: SparseTensor, coords_min: Sequence[int] | None = None, coords_max: Sequence[int] | None = None
) -> SparseTensor:
    """Keeps the positions from `coords_min` to below `coords_max`. The result has a new cache."""
    positions = move_batch_first(input.coords)[:, 1:]
    is_inside = torch.ones_like(positions, dtype=torch.bool)
    for bound, compare in ((coords_min, torch.ge), (coords_max, torch.lt)):
        if bound is not None:
            is_inside = is_inside & compare(positions, torch.as_tensor(bound, device=positions.device))
    mask = is_inside.all(1)
    return SparseTensor(input.feats[mask], input.coords[mask], input.stride)
