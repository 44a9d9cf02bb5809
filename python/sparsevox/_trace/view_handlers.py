"""Views, copies and concatenations, which rearrange channels and add no layer."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from . import layout
from .broadcasting import conform, fold_merged_axis, require_channel_axes, unify_rows
from .dense_handlers import slice_map
from .errors import UnsupportedError, raise_unsupported
from .graph import PLACEHOLDER_SIZES, Graph, Rows
from .proxy import Content, ProxyTensor, Rearranged, create_proxy, get_value, read
from .registry import Result, register_decomposition, register_operation, register_view
from .spatial_handlers import concatenate_maps, is_map_axis, roll_map
from .value import Value

Shape = tuple[int, ...]


@register_view("view", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze", "alias", "detach", "lift_fresh")
def _trace_reshape(shape: Shape, content: Content, *args: Any) -> Content:
    if args and isinstance(args[0], torch.dtype):
        raise_unsupported("`view` as another dtype")
    if isinstance(content, Rearranged):
        return content._replace(views=(*content.views, ("reshape", shape)))
    value = get_value(content)
    if value.shape == shape:
        return value
    error = UnsupportedError("a view that splits the rows, the batch or a spatial axis")
    is_dense = value.rows is not None and value.rows.is_dense
    return value.try_reshape(shape) or (Rearranged(value, (("reshape", shape),), error) if is_dense else error)


@register_view("permute")
def _trace_permute(shape: Shape, content: Content, dims: Sequence[int]) -> Content:
    dims = tuple(dim % len(shape) for dim in dims)
    if isinstance(content, Rearranged):
        return content._replace(views=(*content.views, ("permute", dims)))
    return get_value(content).permute(dims)


@register_view("transpose", "t")
def _trace_transpose(shape: Shape, content: Content, first: int = 0, second: int = -1) -> Content:
    dims = list(range(len(shape)))
    if dims:
        dims[first], dims[second] = dims[second], dims[first]
    return _trace_permute(shape, content, dims)


def take_channels(value: Value, dim: int, indices: Any) -> Value:
    """Replaces the axis `dim` with the axes of `indices`, which select along it."""
    dim %= len(value.patterns)
    value, indices = require_channel_axes(value, [dim]), np.asarray(indices)
    patterns = (*value.patterns[:dim], *[()] * indices.ndim, *value.patterns[dim + 1 :])
    return value.with_channels(np.take(value.channels, indices.astype(np.int64), dim), patterns)


@register_view("slice")
def _trace_slice(
    shape: Shape, content: Content, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Content:
    value = get_value(content)
    positions, size = range(value.shape[dim])[start:end:step], value.shape[dim]
    if len(positions) == size:
        return value
    value = fold_merged_axis(value) if layout.get_row_axes(value.patterns[dim]) else value
    is_spatial = len(value.row_sizes) == 3 and value.patterns[dim] in ((~1,), (~2,))
    if is_spatial and positions and value.dtype.is_floating_point:
        return slice_map(value, dim, positions)
    return take_channels(require_channel_axes(value, [dim]), dim, positions)


@register_view("select")
def _trace_select(shape: Shape, content: Content, dim: int, index: int) -> Content:
    return take_channels(get_value(content), dim, index)


def find_rows(graph: Graph, shape: Sequence[int]) -> tuple[Rows, layout.Patterns]:
    """The rows whose placeholder is one of the sizes of `shape`, and the patterns of that shape."""
    sizes = [size for size in shape if size in PLACEHOLDER_SIZES]
    if len(sizes) != 1 or sizes[0] not in graph.rows_by_size:
        raise_unsupported("a size that depends on the number of rows")
    return graph.rows_by_size[sizes[0]], layout.create_patterns(
        [~0 if size in sizes else size for size in shape], sizes
    )


@register_view("expand")
def _trace_expand(shape: Shape, content: Content, *_: Any, **__: Any) -> Content:
    value = get_value(content).with_rank(len(shape))
    if any(size in PLACEHOLDER_SIZES and size != own for size, own in zip(shape, value.shape, strict=True)):
        return conform(value, *find_rows(value.graph, shape))
    patterns = tuple(own or layout.create_pattern([size]) for own, size in zip(value.patterns, shape, strict=True))
    return conform(value, value.rows, patterns)


@register_decomposition("split", "unsafe_split", "split_with_sizes", "unsafe_split_with_sizes")
def _trace_split(_: Graph, x: Tensor, sizes: int | Sequence[int], dim: int = 0) -> list[Tensor]:
    length = x.shape[dim]
    if length in PLACEHOLDER_SIZES:
        raise RuntimeError("the number of parts depends on the number of rows")
    if isinstance(sizes, int):
        sizes = [min(sizes, length - start) for start in range(0, length, sizes)]
    if sum(sizes) != length:
        raise RuntimeError(f"split_sizes: expected a sum of {length}, got {sizes}")
    return [x.narrow(dim, end - size, size) for size, end in zip(sizes, accumulate(sizes), strict=True)]


@register_decomposition("unbind")
def _trace_unbind(graph: Graph, x: Tensor, dim: int = 0) -> list[Tensor]:
    return [part.squeeze(dim) for part in _trace_split(graph, x, 1, dim)]


@register_operation("clone", "_to_copy")
def _trace_copy(result: Result, x: ProxyTensor, device: torch.device | None = None, **_: Any) -> Content:
    if device is not None and (device.type != x.device.type or device.index not in (None, x.device.index)):
        raise_unsupported(f"moving a tensor to {device}")
    content = x.get_content()
    return content if isinstance(content, Rearranged) else get_value(content)


@register_operation("copy", "fill")
def _trace_assignment(result: Result, target: ProxyTensor, source: Any, non_blocking: bool = False) -> Value:
    value = read(result.graph, source if isinstance(source, Tensor) else torch.tensor(source, dtype=result.dtype))
    if value.shape == result.shape and value.rows is not None:
        return value
    current = target.read()
    return conform(value, current.rows or (None if value.has_row_axes else value.rows), current.patterns)


@register_operation("zero")
def _trace_zero(result: Result, target: ProxyTensor) -> Value:
    return _trace_assignment(result, target, 0)


def _stack_rows(values: list[Value], dim: int) -> Value:
    if any(value.rows is None or value.rows.is_dense or value.patterns[dim] != (~0,) for value in values):
        raise_unsupported("`cat` of rows with anything but the rows of sparse tensors or of arguments")
    graph = values[0].graph
    rows = graph.get_rows(
        "stacked", [value.rows for value in values if value.rows], sizes=(sum(v.shape[dim] for v in values),)
    )
    node = graph.add_node("stack_rows", [[value.to_node() for value in values]], level=rows)
    return Value.from_node(node, values[0].patterns)


@register_operation("cat")
def _trace_cat(result: Result, tensors: Sequence[Tensor], dim: int = 0) -> Any:
    dim %= len(result.shape)
    if any(is_map_axis(each, dim) for each in tensors):
        return concatenate_maps([each.to(result.dtype) for each in tensors if each.numel()], dim)
    values = [read(result.graph, each).cast(result.dtype) for each in tensors if each.numel()]
    if len(values) == 1:
        return values[0]
    if result.shape[dim] in PLACEHOLDER_SIZES:
        return _stack_rows(values, dim)
    values = [require_channel_axes(value, [dim]) for value in values]
    parts = unify_rows(
        values, lambda leader, own: (*leader.patterns[:dim], own.patterns[dim], *leader.patterns[dim + 1 :])
    )
    return parts[0].with_channels(np.concatenate([part.channels for part in parts], dim), parts[0].patterns)


@register_operation("stack")
def _trace_stack(result: Result, tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    return torch.cat([tensor.unsqueeze(dim) for tensor in tensors], dim)


@register_operation("flip")
def _trace_flip(_: Result, x: ProxyTensor, dims: Sequence[int]) -> Value:
    value = require_channel_axes(x.read(), dims)
    return replace(value, channels=np.flip(value.channels, tuple(dims)))


@register_operation("roll")
def _trace_roll(_: Result, x: ProxyTensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> Any:
    if any(is_map_axis(x, dim) for dim in dims):
        rolled: Tensor = x
        for shift, dim in zip(shifts, dims, strict=True):
            rolled = roll_map(rolled, shift, dim) if is_map_axis(x, dim) else rolled.roll(shift, dim)
        return rolled
    value = require_channel_axes(x.read(), dims or range(x.dim()))
    return replace(value, channels=np.roll(value.channels, tuple(shifts), tuple(dims) or None))


@register_operation("repeat")
def _trace_repeat(result: Result, x: Tensor, counts: Sequence[int]) -> Value:
    value = read(result.graph, x).with_rank(len(counts))
    dims = [dim for dim, count in enumerate(counts) if count != 1 and value.shape[dim] != 1]
    value = require_channel_axes(value, dims)
    tiles = [count if dim in dims else 1 for dim, count in enumerate(counts)]
    return get_value(_trace_expand(result.shape, value.with_channels(np.tile(value.channels, tiles), value.patterns)))


@register_decomposition("repeat_interleave")
def _trace_repeat_interleave(_: Graph, x: Tensor, repeats: Any = None, dim: int | None = None, **__: Any) -> Tensor:
    if not isinstance(x, ProxyTensor) or isinstance(repeats, ProxyTensor) or dim is None:
        raise_unsupported("`repeat_interleave`, except along channels with constant counts")
    value = require_channel_axes(x.read(), [dim])
    counts = repeats.tolist() if isinstance(repeats, Tensor) else repeats
    return create_proxy(value.with_channels(np.repeat(value.channels, counts, dim), value.patterns))
