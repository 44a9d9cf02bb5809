"""Convolution, pooling, padding and resizing of `[batch, channels, height, width]` maps."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from . import layout
from .broadcasting import fold_axis
from .elementwise_handlers import widen
from .errors import UnsupportedError, raise_unsupported
from .graph import Node
from .layer_handlers import add_linear
from .proxy import ProxyTensor, create_proxy, read
from .reduction_handlers import reduce_axes
from .registry import Result, register_operation
from .value import Value
from .window import create_window, to_pair


def _get_map_patterns(value: Value, channel_count: int, is_transposed: bool) -> layout.Patterns:
    return layout.create_patterns([~0, channel_count, *((~2, ~1) if is_transposed else (~1, ~2))], value.row_sizes)


def _find_map(x: Tensor, allows_transposed: bool = True) -> tuple[Value, bool]:
    """Returns `x` on a grid of two axes, and whether its height and width are that grid's width and height."""
    if not isinstance(x, ProxyTensor):
        raise_unsupported("a dense layer on a constant, with parameters that depend on the input")
    value = x.read()
    if x.dim() == 4 and value.dtype.is_floating_point and len(value.row_sizes) in (3, 4):
        for axis in (None,) if len(value.row_sizes) == 3 else (1, 2, 3):
            sizes = [size for other, size in enumerate(value.row_sizes) if other != axis]
            if sorted(sizes[1:]) != sorted(x.shape[2:]):
                continue
            with suppress(UnsupportedError):
                folded = value if axis is None else fold_axis(value, axis)
                for is_transposed in (False, True)[: 1 + allows_transposed]:
                    if folded.patterns == _get_map_patterns(folded, x.shape[1], is_transposed):
                        return folded, is_transposed
    raise_unsupported("a dense layer on anything but floats of shape [batch, channels, height, width] from `dense()`")


def get_map_node(x: Tensor) -> Node:
    """The dense node of a `[batch, channels, height, width]` proxy."""
    return _find_map(x, allows_transposed=False)[0].to_node()


def _transpose_settings(settings: Any) -> Any:
    """Every list among the settings of a dense layer has an element for each axis."""
    if isinstance(settings, dict):
        return {name: _transpose_settings(value) for name, value in settings.items()}
    if isinstance(settings, Tensor) and settings.dim() == 4:
        return settings.transpose(1, 2)
    return settings[::-1] if isinstance(settings, list) else settings


def _add_map_layer(method: str, shape: Sequence[int], x: Tensor, **settings: Any) -> Value:
    """Adds a layer whose result has `shape`."""
    value, is_transposed = _find_map(x)
    if is_transposed:
        settings = _transpose_settings(settings)
    rows = value.graph.get_dense_rows(shape[:1:-1] if is_transposed else shape[2:], value.row_sizes[0])
    node = value.graph.add_node(method, [value.to_node()], level=rows, channel_count=shape[1], **settings)
    return Value.from_node(node, _get_map_patterns(Value.from_node(node), shape[1], is_transposed))


def _is_within_rows(x: ProxyTensor) -> bool:
    """Whether all axes after the first are channel axes."""
    return not any(map(layout.get_row_axes, x.read().patterns[1:]))


def _convolve_within_rows(x: Tensor, weight: Tensor, bias: Tensor | None, groups: int, *window: int) -> Tensor:
    """A 1D convolution along a channel axis, as a sum of products. `window` is its stride, padding and dilation."""
    (stride, padding, dilation), size = window, weight.shape[2]
    padded = functional.pad(widen(x), (padding, padding))
    starts = torch.arange(0, padded.shape[2] - (size - 1) * dilation, stride, device=x.device)
    windows = padded[:, :, starts[:, None] + torch.arange(size, device=x.device) * dilation]
    # The axes are the rows, the groups, the outputs and the inputs of a group, the positions, and the taps.
    kernel = widen(weight).reshape(groups, -1, weight.shape[1], 1, size)
    result: Tensor = (torch.unflatten(windows, 1, (groups, 1, -1)) * kernel).sum((3, 5)).flatten(1, 2)
    return result if bias is None else result + bias[:, None]


@register_operation("convolution")
def _trace_convolution(result: Result, x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Any:
    stride, padding, dilation, is_transposed, output_padding, groups = settings
    if isinstance(weight, ProxyTensor):
        raise_unsupported("a weight that depends on the input")
    if is_transposed:
        weight = torch.unflatten(weight, 0, (groups, -1)).transpose(1, 2).flatten(0, 1)
    is_pointwise = groups == 1 and {*weight.shape[2:], *stride} == {1} and not any([*padding, *output_padding])
    is_map = isinstance(x, ProxyTensor) and x.dim() == 4 and len(x.read().row_sizes) > 2
    if is_pointwise and not is_map:
        return create_proxy(add_linear(x.movedim(1, -1), weight.flatten(1), bias)).movedim(-1, 1)
    if isinstance(x, ProxyTensor) and x.dim() == 3 and not is_transposed and _is_within_rows(x):
        return _convolve_within_rows(x, weight, bias, groups, *stride, *padding, *dilation)
    if x.dim() != 4:
        raise_unsupported(f"a dense convolution over {x.dim() - 2} axes, with a kernel larger than 1")
    fields = {"transposed": True, "output_padding": to_pair(output_padding)} if is_transposed else {}
    window = create_window(weight.shape[2:], stride, padding, dilation, **fields)
    return _add_map_layer(
        "conv2d", result.shape, x, weight=weight.movedim(1, -1), bias=bias, groups=groups, window=window
    )


@register_operation("max_pool2d")
def _trace_max_pool(
    result: Result,
    x: Tensor,
    kernel: Any,
    stride: Any = (),
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> Value:
    settings = {"window": create_window(kernel, stride, padding, dilation), "ceil_mode": ceil_mode}
    return _add_map_layer("pool2d", result.shape, x, settings={"max": settings})


@register_operation("avg_pool2d")
def _trace_average_pool(
    result: Result,
    x: Tensor,
    kernel: Any,
    stride: Any = (),
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor: int | None = None,
) -> Value:
    if divisor is not None:
        raise_unsupported("`avg_pool2d` with `divisor_override`")
    settings = {
        "window": create_window(kernel, stride, padding),
        "ceil_mode": ceil_mode,
        "count_include_pad": count_include_pad,
    }
    return _add_map_layer("pool2d", result.shape, x, settings={"average": settings})


def _trace_adaptive_pool(name: str, result: Result, x: Tensor, size: Sequence[int]) -> Any:
    if set(size) == {1}:
        dims = list(range(x.dim() - len(size), x.dim()))
        return reduce_axes(read(result.graph, x), dims, "max") if name == "adaptive_max" else x.mean(dims, True)
    return _add_map_layer("pool2d", result.shape, x, settings={name: {"size": list(result.shape[2:])}})


@register_operation("adaptive_max_pool1d", "adaptive_max_pool2d", "adaptive_max_pool3d")
def _trace_adaptive_max_pool(result: Result, x: Tensor, size: Sequence[int]) -> Any:
    return _trace_adaptive_pool("adaptive_max", result, x, size), UnsupportedError("the indices of a maximum pool")


def _add_padding(shape: Sequence[int], x: Tensor, amounts: Sequence[int], mode: Any) -> Value:
    left, right, top, bottom = (*amounts, 0, 0)[:4]
    return _add_map_layer("pad2d", shape, x, settings={"amounts": [[top, bottom], [left, right]], "mode": mode})


def slice_map(value: Value, dim: int, positions: range) -> Value:
    """Keeps `positions` of the axis `dim`, which is one of the two spatial axes."""
    graph, node, sizes = value.graph, value.to_node(), list(value.row_sizes)
    axis, amounts, stride = ~value.patterns[dim][0], [[0, 0], [0, 0]], [1, 1]
    amounts[axis - 1], stride[axis - 1] = [-positions.start, positions.stop - sizes[axis]], positions.step
    crop = {"amounts": amounts, "mode": {"constant": 0.0}}
    pool = {"max": {"window": create_window(1, stride, 0), "ceil_mode": False}}
    for method, settings, size in (("pad2d", crop, positions.stop - positions.start), ("pool2d", pool, len(positions))):
        if size != sizes[axis]:
            sizes[axis] = size
            node = graph.add_node(method, [node], level=graph.get_dense_rows(sizes[1:], sizes[0]), settings=settings)
    return Value.from_node(node, tuple(layout.create_pattern(pattern, sizes) for pattern in value.patterns))


@register_operation("constant_pad_nd")
def _trace_constant_pad(result: Result, x: ProxyTensor, amounts: Sequence[int], fill_value: float = 0) -> Any:
    pairs = [(-1 - index, amounts[2 * index : 2 * index + 2]) for index in range(len(amounts) // 2)]
    padded: Tensor = x
    patterns = x.read().patterns
    is_map = (
        x.dim() == 4
        and len(x.read().row_sizes) > 2
        and all(pattern in ((), (~1,), (~2,), (~3,)) for pattern in patterns[2:])
    )
    if is_map and any(amounts[:4]):
        shape = (*x.shape[:2], *result.shape[2:])
        padded, pairs = create_proxy(_add_padding(shape, x, amounts, {"constant": float(fill_value)})), pairs[2:]
    for dim, (before, after) in pairs:
        if before or after:
            if 0 in layout.get_row_axes(patterns[dim]):
                raise_unsupported("padding along the axis of the rows or of the batch")
            cropped = padded.narrow(dim, -min(before, 0), padded.shape[dim] + min(before, 0) + min(after, 0))
            filler = torch.full_like(padded.narrow(dim, 0, 1), fill_value)
            padded = torch.cat([*[filler] * before, cropped, *[filler] * after], dim)
    return padded


def _trace_border_pad(mode: str, result: Result, x: Tensor, amounts: Sequence[int]) -> Value:
    return _add_padding(result.shape, x, amounts, mode)


def _trace_resize(mode: Any, result: Result, x: ProxyTensor, _: Any, *settings: Any) -> Any:
    """The overloads end with a list of scale factors, or with one for each axis."""
    if not any(map(layout.get_row_axes, x.read().patterns[2:])) and x.shape[2:].numel() == 1:
        return x.expand(result.shape)
    if mode == "bilinear":
        mode, settings = {"bilinear": {"align_corners": settings[0]}}, settings[1:]
    factors = settings[0] if len(settings) == 1 and not isinstance(settings[0], float) else settings
    factors = list(factors) if factors and len(factors) == 2 and None not in factors else None
    return _add_map_layer(
        "resize2d", result.shape, x, settings={"size": list(result.shape[2:]), "scale_factors": factors, "mode": mode}
    )


register_operation("adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_avg_pool3d")(
    partial(_trace_adaptive_pool, "adaptive_average")
)
register_operation("reflection_pad2d")(partial(_trace_border_pad, "reflect"))
register_operation("replication_pad2d")(partial(_trace_border_pad, "replicate"))
register_operation("upsample_nearest2d")(partial(_trace_resize, "nearest"))
register_operation("_upsample_nearest_exact2d")(partial(_trace_resize, "nearest_exact"))
register_operation("upsample_bilinear2d")(partial(_trace_resize, "bilinear"))
