"""Kernels that are stored as `[taps, in, out]`, as in MinkowskiEngine and TorchSparse."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor


class TapOrder(NamedTuple):
    """`sizes` splits a kernel's first axis, and `axes` then permutes it to `[out, *kernel, in]`."""

    sizes: tuple[int, ...]
    axes: tuple[int, ...]


@cache
def get_tap_order(kernel_size: tuple[int, ...], is_first_axis_fastest: bool) -> TapOrder:
    dims, step = len(kernel_size), -1 if is_first_axis_fastest else 1
    return TapOrder(kernel_size[::step], (dims + 1, *range(dims)[::step], dims))


def view_as_weight(kernel: Tensor, order: TapOrder | None) -> Tensor:
    """Returns the `[out, *kernel, in]` view that the operators take. Without `order`, `kernel` has that shape."""
    return kernel if order is None else torch.unflatten(kernel, 0, order.sizes).permute(order.axes)


def convert_to_kernel(weight: Tensor, order: TapOrder) -> Tensor:
    """The inverse of `view_as_weight`."""
    return weight.movedim(tuple(range(weight.dim())), order.axes).flatten(0, -3)
