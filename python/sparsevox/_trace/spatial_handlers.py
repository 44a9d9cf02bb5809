"""Rearrangements of a map's cells, as slices, paddings and resizes that constant masks select from."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import product

import torch
from torch import Tensor
from torch.nn import functional

from .broadcasting import fold_merged_axis
from .errors import raise_unsupported
from .proxy import ProxyTensor
from .registry import Result, register_operation


def is_map_axis(x: Tensor, dim: int) -> bool:
    """Whether `dim` is the height or the width of a `[batch, channels, height, width]` proxy."""
    if not isinstance(x, ProxyTensor) or x.dim() != 4 or dim % 4 < 2:
        return False
    value = fold_merged_axis(x.read())
    return len(value.row_sizes) == 3 and value.patterns[dim] in ((~1,), (~2,))


def concatenate_maps(maps: Sequence[Tensor], dim: int) -> Tensor:
    """`torch.cat` along the height or the width."""
    size, start, result = sum(each.shape[dim] for each in maps), 0, None
    positions = torch.arange(size, device=maps[0].device).view(-1, *[1] * (3 - dim % 4))
    for each in maps:
        padded = functional.pad(each, [0, 0] * (3 - dim % 4) + [start, size - start - each.shape[dim]])
        result = padded if result is None else torch.where(positions >= start, padded, result)
        start += each.shape[dim]
    assert result is not None
    return result


def roll_map(x: Tensor, shift: int, dim: int) -> Tensor:
    shift %= x.shape[dim]
    return concatenate_maps(x.split([x.shape[dim] - shift, shift], dim)[::-1], dim) if shift else x


@register_operation("pad")
def _trace_pad(
    _: Result, x: Tensor, amounts: Sequence[int], mode: str = "constant", value: float | None = None
) -> Tensor:
    if mode == "constant":
        return torch.constant_pad_nd(x, amounts, value or 0)
    if mode != "circular":
        if len(amounts) != 4:
            raise_unsupported(f"{mode} padding of anything but a height and a width")
        operator = torch.ops.aten.reflection_pad2d if mode == "reflect" else torch.ops.aten.replication_pad2d
        padded: Tensor = operator(x, amounts)
        return padded
    if min(amounts) < 0:
        raise_unsupported("circular padding by a negative amount")
    for index in range(len(amounts) // 2):
        dim, (before, after) = -1 - index, amounts[2 * index : 2 * index + 2]
        parts = [x.narrow(dim, x.shape[dim] - before, before)] if before else []
        x = torch.cat([*parts, x, *([x.narrow(dim, 0, after)] if after else [])], dim)
    return x


@register_operation("pixel_shuffle")
def _trace_pixel_shuffle(result: Result, x: Tensor, factor: int) -> Tensor:
    rows, columns = (torch.arange(size, device=x.device) % factor for size in result.shape[-2:])
    phases = rows[:, None] * factor + columns
    parts = [
        functional.interpolate(x[:, phase :: factor**2], result.shape[-2:], mode="nearest-exact")
        for phase in range(factor**2)
    ]
    shuffled: Tensor = parts[0]
    for phase, part in enumerate(parts[1:], 1):
        shuffled = torch.where(phases == phase, part, shuffled)
    return shuffled


@register_operation("pixel_unshuffle")
def _trace_pixel_unshuffle(_: Result, x: Tensor, factor: int) -> Tensor:
    parts = [x[..., row::factor, column::factor] for row, column in product(range(factor), repeat=2)]
    return torch.stack(parts, -3).flatten(-4, -3)
