"""The order of a kernel's taps."""

from __future__ import annotations

import itertools
from math import prod
from operator import mul
from typing import Any

import torch
from torch import Tensor

from ...._lattice.planning import Integers
from ...utils.utils import make_ntuple


def is_x_fastest(size: Integers) -> bool:
    """Whether x varies fastest along the taps, which holds for an odd number of them. Otherwise z does."""
    return prod(size) % 2 == 1


def list_kernel_offsets(size: Integers) -> list[Integers]:
    """Returns each tap's offset. An axis of even size has one more positive offset than negative ones."""
    step = -1 if is_x_fastest(size) else 1
    ranges = [range(-((count - 1) // 2), count // 2 + 1) for count in size]
    return [offset[::step] for offset in itertools.product(*ranges[::step])]


def get_kernel_offsets(size: Any, stride: Any = 1, dilation: Any = 1, device: Any = "cpu") -> Tensor:
    """Returns the int32 `[taps, 3]` offsets, multiplied by `stride` and `dilation`."""
    scale = tuple(map(mul, make_ntuple(stride, 3), make_ntuple(dilation, 3)))
    offsets = [tuple(map(mul, offset, scale)) for offset in list_kernel_offsets(make_ntuple(size, 3))]
    return torch.tensor(offsets, dtype=torch.int32, device=device)
