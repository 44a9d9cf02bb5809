"""Argument conversions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._torch.sites import Sites


def make_ntuple(x: Any, ndim: int) -> tuple[int, ...]:
    """Returns `ndim` integers, from one integer, a sequence or a tensor."""
    if type(x) is int:
        return (x,) * ndim
    values = x.reshape(-1).tolist() if hasattr(x, "reshape") and x.ndim else x
    values = tuple(values) if isinstance(values, Sequence) else (int(values),) * ndim
    if len(values) != ndim:
        raise ValueError(f"expected an integer or {ndim} integers, got {x}")
    return values


def make_tensor(x: Any, dtype: torch.dtype, device: Any) -> Tensor:
    return torch.tensor(x, dtype=dtype, device=device)


def make_divisible(x: int, divisor: int) -> int:
    """Rounds `x` up to a multiple of `divisor`."""
    return -(-x // divisor) * divisor


def to_dense(feats: Tensor, coords: Tensor, spatial_range: Sequence[int]) -> Tensor:
    """Returns `[*spatial_range, channels]`. The first column of `coords`, and the first size, are the batch's."""
    batch_size, *shape = spatial_range
    sites = Sites.from_indices(coords.int(), batch_size, shape)
    dense: Tensor = torch.ops.sparsevox.to_dense(feats, sites.parts, batch_size, shape, False)
    return dense
