"""Reductions over channel axes, over the cells of each sample, and over all rows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from . import layout
from .broadcasting import fold_axis, require_channel_axes
from .elementwise_handlers import mask_operand, widen
from .errors import raise_unsupported
from .graph import Graph, Node
from .proxy import ProxyTensor, create_proxy, read
from .registry import Result, register_operation
from .sites import find_batch_column, strip_integer_casts
from .ties import average_ties, select_ties
from .value import Value, broadcast_constant, get_anchor

# The limit for `cumsum`, which takes a channel for each pair of channels.
_MAX_CUMULATIVE_CHANNELS = 64


def normalize_dims(dims: int | Sequence[int] | None, rank: int) -> list[int]:
    """The sorted, nonnegative axes. None and an empty list mean all."""
    dims = [dims] if isinstance(dims, int) else dims or range(rank)
    return sorted(dim % rank for dim in dims) if rank else []


class ChannelGroups(NamedTuple):
    """The channels of `node` as `[outer, size, stride]`. `order` is the order in which it has the tensor's axes."""

    node: Node
    size: int
    stride: int
    order: list[int]


def group_channels(value: Value, dims: list[int]) -> ChannelGroups:
    shape = value.channels.shape
    others = [dim for dim in range(len(shape)) if dim not in dims]
    before = [dim for dim in others if dim < max(dims, default=0)]
    order = [*before, *dims, *others[len(before) :]]
    stride = math.prod(shape[dim] for dim in others[len(before) :])
    return ChannelGroups(value.permute(order).to_node(), math.prod(shape[dim] for dim in dims), stride, order)


def ungroup_channels(node: Node, patterns: layout.Patterns, order: list[int]) -> Value:
    """The tensor of `patterns`, whose axes `node` has in `order`."""
    return Value.from_node(node, tuple(patterns[dim] for dim in order)).permute(np.argsort(order).tolist())


def _create_column(graph: Graph, value: Value, constant: Tensor) -> Node:
    return broadcast_constant(Value.from_constant(graph, constant).to_operand(), value.rows)


def _reduce_rows(value: Value, dims: list[int], reduce: str, includes_batch: bool) -> Value:
    """Removes the row factors of `dims`. After a reduction that includes the batch, every sample has the result."""
    graph = value.graph
    is_integer = value.dtype in (torch.int32, torch.int64) and reduce in ("sum", "max", "min")
    # Rows are reduced as floats. float64 represents every int32, but not every int64.
    if is_integer and (value.dtype == torch.int32 or strip_integer_casts(value.to_operand()).dtype != torch.int64):
        return _reduce_rows(value.cast(torch.float64), dims, reduce, includes_batch).cast(value.dtype)
    if reduce not in ("sum", "mean", "max", "min") or not value.dtype.is_floating_point:
        raise_unsupported(f"the {reduce} of {value.dtype} over rows or cells")
    node, samples = value.to_node(), graph.get_dense_rows([])
    is_negated = reduce == "min"
    if is_negated:
        node, reduce = graph.add_node("unary", [node], op="neg"), "max"
    if includes_batch:
        zero = torch.zeros((), dtype=torch.int32, device="cpu")
        inputs = [node, _create_column(graph, value, zero), get_anchor(graph, samples)]
        node = graph.add_node("scatter_rows", inputs, level=samples, reduce=reduce)
        node = graph.add_node("gather_rows", [node, _create_column(graph, Value.from_node(node), zero)])
    else:
        node = graph.add_node("pool_samples", [node], level=samples, reduce=reduce)
    if is_negated:
        node = graph.add_node("unary", [node], op="neg")
    patterns = [
        layout.create_pattern(factor for factor in pattern if factor >= 0) if dim in dims else pattern
        for dim, pattern in enumerate(value.patterns)
    ]
    return Value.from_node(node, tuple(patterns))


def reduce_axes(value: Value, dims: list[int], reduce: str) -> Value:
    """The axes `dims` remain, with size 1."""
    reduced_axes = {axis for dim in dims for axis in layout.get_row_axes(value.patterns[dim])}
    kept_axes = {axis for pattern in value.patterns for axis in layout.get_row_axes(pattern)} - reduced_axes - {0}
    if len(reduced_axes) > 1 and len(kept_axes) == 1:
        value = fold_axis(value, kept_axes.pop())
    if reduced_axes and not kept_axes:
        value = _reduce_rows(value, dims, reduce, 0 in reduced_axes)
    else:
        value = require_channel_axes(value, dims)
    node, size, stride, order = group_channels(value, dims)
    patterns = tuple(() if dim in dims else pattern for dim, pattern in enumerate(value.patterns))
    is_index = reduce.startswith("arg")
    if size != 1 or is_index:
        fields: Any = {"channel_count": node.channel_count // size, "dtype": torch.int64 if is_index else node.dtype}
        node = value.graph.add_node("reduce_channels", [node], reduce=reduce, size=size, stride=stride, **fields)
    return ungroup_channels(node, patterns, order)


def _reduce(reduce: str, x: Tensor, dims: Any, keepdim: bool = True) -> Tensor:
    assert isinstance(x, ProxyTensor)
    dims = normalize_dims(dims, x.dim())
    result = create_proxy(reduce_axes(x.read(), dims, reduce))
    return result if keepdim else result.squeeze(dims)


def _has_sparse_rows(x: ProxyTensor, dims: Any) -> bool:
    value = x.read()
    is_sparse = value.rows is not None and not value.rows.is_dense
    return is_sparse and any(layout.get_row_axes(value.patterns[dim]) for dim in normalize_dims(dims, x.dim()))


def _count_elements(x: ProxyTensor, dims: Any, keepdim: bool) -> Any:
    """The number of elements of each reduced group: a tensor if they span sparse rows, and otherwise an integer."""
    if _has_sparse_rows(x, dims):
        return _reduce("sum", torch.ones_like(x, dtype=torch.float64), dims, keepdim)
    return math.prod(x.shape[dim] for dim in normalize_dims(dims, x.dim()))


@register_operation("sum")
def _trace_sum(result: Result, x: ProxyTensor, dims: Any = None, keepdim: bool = False, **_: Any) -> Tensor:
    is_counted = x.dtype == torch.bool and _has_sparse_rows(x, dims)
    return _reduce("sum", x.to(torch.float64 if is_counted else result.dtype), dims, keepdim)


@register_operation("mean")
def _trace_mean(result: Result, x: ProxyTensor, dims: Any = None, keepdim: bool = False, **_: Any) -> Any:
    if _has_sparse_rows(x, dims):  # the mean of no rows is NaN
        return _reduce("sum", widen(x.to(result.dtype)), dims, keepdim) / _count_elements(x, dims, keepdim)
    return _reduce("mean", x.to(result.dtype), dims, keepdim)


def _trace_extreme(reduce: str, _: Result, x: ProxyTensor, dims: Any = None, keepdim: bool = False) -> Tensor:
    if reduce.startswith("arg") or not x.get_requires_grad():
        return _reduce(reduce, x, dims, keepdim)
    extreme = _reduce(reduce, x.detach(), dims)
    total, count = (_reduce("sum", each, dims) for each in select_ties(x, extreme))
    result = average_ties(extreme, total, count)
    return result if keepdim else result.squeeze(normalize_dims(dims, x.dim()))


def _trace_max_or_min(reduce: str, result: Result, x: ProxyTensor, other: Any = None, keepdim: bool = False) -> Any:
    if isinstance(other, Tensor):
        return (torch.maximum if reduce == "max" else torch.minimum)(x, other)
    if other is None:
        extreme = _trace_extreme(reduce, result, x)
        if reduce == "max" and (sites := find_batch_column(x.read())):
            result.graph.batch_maxima[strip_integer_casts(read(result.graph, extreme).to_operand())] = sites
        return extreme
    return _reduce(reduce, x, other, keepdim), getattr(x, f"arg{reduce}")(other, keepdim)


def _trace_any_or_all(reduce: str, _: Result, x: ProxyTensor, dims: Any = None, keepdim: bool = False) -> Tensor:
    if reduce == "min":
        return ~_reduce("max", (x == 0).float(), dims, keepdim).bool()
    return _reduce("max", x.bool().float(), dims, keepdim).bool()


def compute_variance(x: Any, dims: Any, correction: float, keepdim: bool) -> Tensor:
    wide = widen(x)
    squares = (wide - wide.mean(dims, True)).square()
    count = _count_elements(x, dims, keepdim) - correction
    return squares.sum(dims, keepdim) / (count.clamp(min=0) if isinstance(count, Tensor) else max(count, 0))


@register_operation("var")
def _trace_variance(_: Result, x: ProxyTensor, *args: Any, correction: Any = None, keepdim: Any = False) -> Tensor:
    """The overloads take `(unbiased)`, `(dims, unbiased, keepdim)`, or `(dims)` and keywords."""
    dims, unbiased, keepdim = (
        (None, *args, False) if args and type(args[0]) is bool else (*args, *(None, True, keepdim)[len(args) :])
    )
    return compute_variance(x, dims, int(bool(unbiased)) if correction is None else correction, keepdim)


def _compute_root(x: Tensor, order: float) -> Tensor:
    """As in torch's norms and deviations, the gradient at zero is zero."""
    root = (masked := mask_operand(x, x == 0)).pow(1 / order)
    return root if masked is x else torch.where(x == 0, 0.0 if order > 0 else math.inf, root)


@register_operation("std")
def _trace_deviation(result: Result, x: ProxyTensor, *args: Any, **kwargs: Any) -> Tensor:
    return _compute_root(_trace_variance(result, x, *args, **kwargs), 2)


@register_operation("var_mean")
def _trace_variance_and_mean(result: Result, x: ProxyTensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    dims = None if not args or type(args[0]) is bool else args[0]
    return _trace_variance(result, x, *args, **kwargs), x.mean(dims, len(result.shape) == x.dim())


@register_operation("linalg_vector_norm", "norm")
def _trace_norm(
    _: Result, x: ProxyTensor, order: Any = 2, dims: Any = None, keepdim: bool = False, **__: Any
) -> Tensor:
    order, magnitudes = 2 if order is None else order, widen(x).abs()
    if math.isinf(order):
        return (torch.amax if order > 0 else torch.amin)(magnitudes, normalize_dims(dims, x.dim()), keepdim)
    if order in (0, 1):
        return _reduce("sum", magnitudes if order else magnitudes.sign(), dims, keepdim)
    return _compute_root(_reduce("sum", magnitudes.pow(order), dims, keepdim), order)


@register_operation("logsumexp")
def _trace_logsumexp(_: Result, x: ProxyTensor, dims: list[int], keepdim: bool = False) -> Tensor:
    wide = widen(x)
    maximum = wide.detach().amax(dims, True).nan_to_num(0.0, 0.0, 0.0)
    result = (wide - maximum).exp().sum(dims, True).log() + maximum
    return result if keepdim else result.squeeze(normalize_dims(dims, x.dim()))


@register_operation("cumsum")
def _trace_cumsum(result: Result, x: ProxyTensor, dim: int, **_: Any) -> Tensor:
    size = x.shape[dim]
    if size > _MAX_CUMULATIVE_CHANNELS or layout.get_row_axes(x.read().patterns[dim]):
        raise_unsupported(f"`cumsum`, except along at most {_MAX_CUMULATIVE_CHANNELS} channels")
    is_included = torch.ones(size, size, dtype=torch.bool, device=x.device).tril()
    return torch.where(is_included, x.to(result.dtype).movedim(dim, -1).unsqueeze(-2), 0).sum(-1).movedim(-1, dim)


for _reduction in ("max", "min"):
    register_operation(_reduction)(partial(_trace_max_or_min, _reduction))
    register_operation(f"a{_reduction}")(partial(_trace_extreme, _reduction))
    register_operation(f"arg{_reduction}")(partial(_trace_extreme, f"arg{_reduction}"))
register_operation("any")(partial(_trace_any_or_all, "max"))
register_operation("all")(partial(_trace_any_or_all, "min"))
