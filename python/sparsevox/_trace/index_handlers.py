"""Indexing by tensors: selections of channels, masks of rows, gathers, scatters and `unique`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from . import layout
from .broadcasting import fold_merged_axis
from .elementwise_handlers import widen
from .errors import raise_unsupported
from .graph import PLACEHOLDER_SIZES, Graph, Node, Rows, add_cast
from .proxy import ProxyTensor, create_proxy, read
from .registry import Result, register_decomposition, register_operation
from .sites import (
    add_merge,
    add_own_row_index,
    add_resample,
    add_row_index,
    assign_sites,
    find_batch_column,
    find_row_index,
    find_sites,
    get_union_sites,
    move_to_sites,
    require_same_order,
    strip_integer_casts,
)
from .ties import COUNTS_EXCLUDED_TARGET, average_ties, select_ties
from .value import Value, get_anchor
from .view_handlers import take_channels

_INVALID_ROW = 1 << 40
_SCATTER_REDUCTIONS = {"sum": "sum", "mean": "mean", "amax": "max", "amin": "min"}


def _require_rows_first(value: Value) -> None:
    """Requires that the first axis is the rows of a node, and that all others are channels."""
    rows = value.rows
    is_valid = (
        rows is not None and len(rows.sizes) == 1 and value.patterns[:1] == layout.create_patterns([~0], rows.sizes)
    )
    if not is_valid:
        raise_unsupported("indexing by a tensor that depends on the input, except along the rows or the samples")


def select_rows(value: Value, mask: Value) -> Value:
    """The rows for which `mask` is true."""
    _require_rows_first(value)
    rows = value.rows
    if rows is None or rows.is_dense or mask.rows is not rows or mask.patterns != ((~0,),):
        raise_unsupported("a mask that does not have one element for each row of a sparse tensor")
    if rows.kind == "stacked" or (rows.kind == "argument" and value.graph.input_rows not in (None, rows)):
        raise_unsupported("a mask on rows that have no sites")
    return Value.from_node(_add_prune(value.to_node(), rows, mask.to_node()), value.patterns)


def _add_prune(node: Node, sites: Rows, mask: Node) -> Node:
    level = node.graph.get_rows("pruned", [sites], mask)
    return node.graph.add_node("prune", [move_to_sites(node, sites), mask], level=level)


@register_decomposition("nonzero")
def _trace_nonzero(graph: Graph, x: ProxyTensor) -> Tensor:
    mask = x.read().cast(torch.bool)
    level = select_rows(mask, mask).rows
    return create_proxy(Value.from_node(graph.add_node("mask_index", [mask.to_node()], level=level, dtype=torch.int64)))


@register_decomposition("where.default", "nonzero_numpy")
def _trace_nonzero_tuple(graph: Graph, x: ProxyTensor) -> list[Tensor]:
    return [_trace_nonzero(graph, x)[:, 0]]


def _gather_node(value: Value, index: Value) -> Node:
    """`index` has one channel."""
    graph, node = value.graph, value.to_node()
    assert value.rows is not None
    if (row_index := find_row_index(index)) and row_index[1] is value.rows:
        return add_resample(node, row_index[1], row_index[0])
    source = strip_integer_casts(index.to_operand())
    if source.method == "mask_index" and source.level and source.level.parents[0] is value.rows:
        return _add_prune(node, value.rows, source.inputs[0])
    if value.rows.is_per_sample and (sites := find_batch_column(index)):
        return graph.add_node("broadcast_samples", [node, sites], level=sites)
    index_node = index.to_node()
    require_same_order(index_node, value.rows)
    return graph.add_node("gather_rows", [node, index_node], level=index_node.level)


def gather_rows(value: Value, index: Value) -> Value:
    """`value[index]`, with a gather for each channel of `index`. The first axis of `value` is all its rows."""
    columns = [index.with_channels([channel], [(~0,)]) for channel in index.channels.reshape(-1)]
    nodes = [_gather_node(value, column) for column in columns]
    channels = np.reshape(
        [Value.from_node(node).channels for node in nodes], index.channels.shape + value.channels.shape[1:]
    )
    return Value(value.graph, index.rows, index.patterns + value.patterns[1:], channels, value.dtype)


def _find_single_index(indices: Sequence[Tensor | None]) -> tuple[int, Tensor]:
    present = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    if len(present) != 1:
        raise_unsupported("an assignment by several index tensors")
    return present[0]


def _to_positions(index: Tensor) -> Any:
    if index.dtype in (torch.bool, torch.uint8) and index.dim() != 1:
        raise_unsupported("indexing by a constant mask of several axes")
    array = index.numpy(force=True)
    return np.flatnonzero(array) if index.dtype in (torch.bool, torch.uint8) else array


def _flatten_indices(indices: Sequence[Tensor], sizes: Sequence[int], position: Any = 0) -> Value:
    """The row-major position of `indices`. `position` is that on the preceding axes. An invalid index gives no row."""
    is_valid: Any = True
    for index, size in zip(indices, sizes, strict=True):
        position, is_valid = position * size + index.long() % size, (index >= -size) & (index < size) & is_valid
    result: Any = torch.where(is_valid, position, _INVALID_ROW)
    return cast(ProxyTensor, result).read()


def _gather_cells(x: ProxyTensor, indices: Sequence[Tensor]) -> Value:
    """Indexes the leading axes of `x`, which are the row axes of a dense node."""
    value, count = fold_merged_axis(x.read()), len(indices)
    row_patterns = layout.create_patterns([~axis for axis in range(len(value.row_sizes))], value.row_sizes)
    if value.patterns[:count] != row_patterns or any(index.dtype == torch.bool for index in indices):
        raise_unsupported("indexing by several tensors, except by the batch and every spatial axis of a dense tensor")
    rows = value.with_channels(value.channels.reshape(1, *value.channels.shape[count:]), value.patterns[count - 1 :])
    if isinstance(indices[0], ProxyTensor) and find_batch_column(indices[0].read()):  # valid for every batch size
        return gather_rows(rows, _flatten_indices(indices[1:], value.row_sizes[1:], indices[0].long()))
    return gather_rows(rows, _flatten_indices(indices, value.row_sizes))


def _gather_constants(graph: Graph, table: Tensor, index: Tensor) -> Value:
    """A table becomes a constant on a grid of one axis, and its first sample is read."""
    rows, values = graph.get_dense_rows([len(table)]), table.reshape(len(table), -1)
    node = graph.add_node("add_constant", level=rows, channel_count=values.shape[1], dtype=table.dtype, values=values)
    value = Value.from_node(node, ((~0, ~1), *layout.create_patterns(table.shape[1:])))
    return gather_rows(value, _flatten_indices([index], [len(table)]))


def _is_stack_of_samples(value: Value) -> bool:
    """Whether the first axis is as long as the batch but holds channels, as after a loop over the samples."""
    return not value.has_row_axes and value.shape[0] == value.graph.batch_size != 1


@register_decomposition("index")
def _trace_index(graph: Graph, x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    dims, tensors = (
        [dim for dim, index in enumerate(indices) if index is not None],
        [each for each in indices if each is not None],
    )
    index, source = tensors[0], x.movedim(dims, tuple(range(len(dims))))
    if len(dims) > 1:
        if not isinstance(source, ProxyTensor) or not any(isinstance(each, ProxyTensor) for each in tensors):
            raise_unsupported(
                "indexing by several tensors, except by the batch and every spatial axis of a dense tensor"
            )
        result = _gather_cells(source, tensors)
    elif not isinstance(index, ProxyTensor):
        return create_proxy(take_channels(read(graph, x), dims[0], _to_positions(index)))
    elif index.dtype == torch.bool:
        result = select_rows(read(graph, source), index.read())
    elif isinstance(source, ProxyTensor) and _is_stack_of_samples(source.read()) and find_batch_column(index.read()):
        selected, batch_index = source[0], index.reshape(*index.shape, *[1] * (x.dim() - 1))
        for sample in range(1, len(source)):
            selected = torch.where(batch_index == sample, source[sample], selected)
        result = read(graph, selected)
    elif isinstance(source, ProxyTensor):
        _require_rows_first(source.read())
        result = gather_rows(source.read(), index.read())
    else:
        result = _gather_constants(graph, source, index)
    # As in NumPy, the indices' axes replace adjacent indexed axes, and otherwise come first.
    rank, start = len(result.patterns) - x.dim() + len(dims), dims[0] if dims[-1] - dims[0] < len(dims) else 0
    return create_proxy(result).movedim(tuple(range(rank)), tuple(range(start, start + rank)))


@register_operation("embedding")
def _trace_embedding(result: Result, weight: Tensor, index: Tensor, padding: int = -1, *options: Any) -> Tensor:
    rows, has_gradient = _trace_index(result.graph, weight, [index]), result.graph.tracks_gradients
    if has_gradient and any(options):
        raise_unsupported("`embedding` with `scale_grad_by_freq` or `sparse`")
    return torch.where((index == padding).unsqueeze(-1), rows.detach(), rows) if has_gradient and padding >= 0 else rows


@register_operation("index_select")
def _trace_index_select(result: Result, x: Tensor, dim: int, index: Tensor) -> Tensor:
    return _trace_index(result.graph, x, [*[None] * (dim % x.dim()), index.reshape(-1)])


def _get_row_index(index: Tensor, dim: int, like: Tensor) -> Tensor:
    """The vector of an index that `gather` or `scatter` takes, expanded to the shape of `like` after the first axis."""
    is_valid = dim % index.dim() == 0 and index.shape[1:] == like.shape[1:]
    if not is_valid or not isinstance(index, ProxyTensor) or len(np.unique(index.read().channels)) != 1:
        raise_unsupported("an index that differs between the channels of a row")
    return index.reshape(len(index), -1)[:, 0]


@register_operation("gather")
def _trace_gather(result: Result, x: Tensor, dim: int, index: Tensor, **_: Any) -> Tensor:
    if x.shape[dim] in PLACEHOLDER_SIZES or not isinstance(index, ProxyTensor) or index.read().patterns[dim] == (~0,):
        return _trace_index(result.graph, x, [_get_row_index(index, dim, x)])
    # Along channels, an index selects the only nonzero term of a sum.
    positions, source = torch.arange(x.shape[dim], device=x.device), strip_integer_casts(index.read().to_operand())
    is_in_range = source.settings.get("reduce") in ("argmax", "argmin") and source.settings["size"] <= len(positions)
    is_selected = (index if is_in_range else positions[index]).movedim(dim, -1).unsqueeze(-1) == positions
    return torch.where(is_selected, x.movedim(dim, -1).unsqueeze(-2), 0).sum(-1).movedim(-1, dim)


@register_operation("one_hot")
def _trace_one_hot(_: Result, x: Tensor, class_count: int = -1) -> Tensor:
    return x.unsqueeze(-1) == torch.arange(class_count, device=x.device)


def scatter_rows(source: Value, index: Value, row_count: int, reduce: str) -> Value:
    """Reduces the rows of `source` into zeros, whose `row_count` is a placeholder or the batch size."""
    graph = source.graph
    _require_rows_first(source)
    if index.rows is not source.rows or len(index.patterns) != 1:
        raise_unsupported("a scatter whose index does not have the rows of its source")
    if row_count not in PLACEHOLDER_SIZES and row_count != graph.batch_size:
        raise_unsupported(f"a scatter into {row_count} rows, which are neither the samples nor those of another tensor")
    rows = graph.rows_by_size[row_count] if row_count in PLACEHOLDER_SIZES else graph.get_dense_rows([])
    node = source.to_node()
    if (row_index := find_row_index(index)) and row_index[1] is rows:
        node = add_merge(node, *row_index, reduce)
    elif rows.is_per_sample and (sites := find_batch_column(index)):
        node = graph.add_node("pool_samples", [move_to_sites(node, sites)], level=rows, reduce=reduce)
    else:
        require_same_order(index.to_node(), rows)
        node = graph.add_node(
            "scatter_rows", [node, index.to_node(), get_anchor(graph, rows)], level=rows, reduce=reduce
        )
    return Value.from_node(node, (layout.create_pattern([~0], rows.sizes), *source.patterns[1:]))


def _scatter(graph: Graph, target: Tensor, index: Tensor, source: Tensor, reduce: str, includes_target: bool) -> Tensor:
    if reduce not in _SCATTER_REDUCTIONS or not isinstance(index, ProxyTensor):
        raise_unsupported(f"a scatter with the reduction {reduce!r}, or by a constant index")
    reduce, target_value = _SCATTER_REDUCTIONS[reduce], read(graph, target)
    if target_value.rows is not None and not target_value.rows.is_dense:
        graph.rows_by_size[target_value.rows.sizes[0]] = target_value.rows

    def reduce_rows(tensor: Tensor, reduce: str) -> Tensor:
        # Rows are reduced as floats. float64 represents counts and indices exactly.
        value = read(graph, tensor if tensor.is_floating_point() else tensor.double())
        return create_proxy(scatter_rows(value, index.read(), target.shape[0], reduce))

    if reduce in ("max", "min") and any(
        create_proxy(read(graph, each)).get_requires_grad() for each in (target, source)
    ):
        target, source = create_proxy(target_value), create_proxy(read(graph, source))
        extreme = _scatter(graph, target.detach(), index, source.detach(), f"a{reduce}", includes_target)
        extreme = extreme.to(target.dtype)
        total, count = (reduce_rows(each, "sum") for each in select_ties(source, extreme[index]))
        target_total, target_count = select_ties(target, extreme)
        if includes_target:
            return average_ties(extreme, total + target_total, count + target_count)
        is_reduced = (count > 0) | extreme.isnan()
        count = count + target_count if COUNTS_EXCLUDED_TARGET else count
        return torch.where(is_reduced, average_ties(extreme, total, torch.where(count > 0, count, ~is_reduced)), target)
    reduced = -reduce_rows(-source, "max") if reduce == "min" else reduce_rows(source, reduce)
    constants = target_value.find_constants()
    if constants is not None and not constants.any() and (reduce == "sum" or not includes_target):
        return reduced if target.is_floating_point() or reduce != "mean" else reduced.floor()
    if reduce == "sum" and includes_target:
        return target + reduced
    counts = reduce_rows(torch.ones_like(index, dtype=torch.float64), "sum").view(-1, *[1] * (target.dim() - 1))
    if includes_target and reduce == "mean":
        reduced = (widen(reduced) * counts + target) / (counts + 1)
    elif includes_target:
        reduced = (torch.maximum if reduce == "max" else torch.minimum)(reduced, target)
    return torch.where(counts > 0, reduced if target.is_floating_point() else reduced.floor(), target)


def _require_first_axis(dim: int, x: Tensor) -> None:
    if dim % x.dim():
        raise_unsupported("a scatter along any axis but the first")


@register_operation("index_add")
def _trace_index_add(result: Result, x: Tensor, dim: int, index: Tensor, source: Tensor, alpha: float = 1) -> Tensor:
    _require_first_axis(dim, x)
    return _scatter(result.graph, x, index, source if alpha == 1 else source * alpha, "sum", True)


@register_operation("index_reduce")
def _trace_index_reduce(
    result: Result, x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, include_self: bool = True
) -> Tensor:
    _require_first_axis(dim, x)
    return _scatter(result.graph, x, index, source, reduce, include_self)


@register_operation("scatter_add", "scatter_reduce")
def _trace_scatter_reduce(
    result: Result, x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str = "sum", include_self: bool = True
) -> Tensor:
    if x.shape[1:] != source.shape[1:]:
        raise_unsupported("a scatter into a part of the channels")
    return _scatter(result.graph, x, _get_row_index(index, dim, source), source, reduce, include_self)


@register_decomposition("bincount")
def _trace_bincount(graph: Graph, x: ProxyTensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    if weights is not None or minlength != graph.batch_size or not find_batch_column(x.read()):
        raise_unsupported("`bincount`, except of the batch indices with the batch size as `minlength`")
    ones = torch.ones_like(x, dtype=torch.float64)
    return create_proxy(scatter_rows(read(graph, ones), x.read(), minlength, "sum").cast(torch.int64))


def _find_row_mask(x: Tensor, index: Tensor) -> Value | None:
    """The mask of the rows of `x` that `index` selects, if it is such a mask or the result of its `nonzero`."""
    if not isinstance(x, ProxyTensor) or not isinstance(index, ProxyTensor) or index.dim() != 1:
        return None
    mask = index.read()
    if (source := strip_integer_casts(mask.to_operand())).method == "mask_index":
        mask = Value.from_node(source.inputs[0], ((~0,),))
    is_sparse = mask.rows is not None and not mask.rows.is_dense
    return mask if mask.dtype == torch.bool and is_sparse and mask.rows is x.read().rows else None


def _assign_rows(x: Tensor, mask: Value, source: Tensor) -> Tensor:
    assert mask.rows is not None
    positions = create_proxy(select_rows(Value.from_node(add_own_row_index(mask.graph, mask.rows), ((~0,),)), mask))
    scattered = torch.zeros_like(x).index_add(0, positions, source.expand(positions.shape[0], *x.shape[1:]))
    return torch.where(create_proxy(mask)[(..., *[None] * (x.dim() - 1))], scattered, x)


@register_operation("index_put")
def _trace_index_put(
    result: Result, x: Tensor, indices: Sequence[Any], source: Tensor, accumulate: bool = False
) -> Any:
    dim, index = _find_single_index(indices)
    if not isinstance(index, ProxyTensor) and not accumulate and isinstance(x, ProxyTensor):
        copy, positions = create_proxy(x.read()), _to_positions(index)
        if positions.ndim != 1:
            raise_unsupported("an assignment by an index of several axes")
        expanded = source.expand(*x.shape[:dim], len(positions), *x.shape[dim + 1 :])
        for offset, position in enumerate(positions.tolist()):
            copy.select(dim, position).copy_(expanded.select(dim, offset))
        return copy
    if index.dtype != torch.bool and accumulate and dim == 0 and source.dim() == x.dim():
        return _scatter(result.graph, x, index, source, "sum", True)
    is_uniform = not isinstance(source, ProxyTensor) and source.dim() <= x.dim() - dim - index.dim()
    if index.dtype != torch.bool or accumulate or not is_uniform:
        if dim == 0 and not accumulate and (mask := _find_row_mask(x, index)):
            return _assign_rows(x, mask, source)
        raise_unsupported("an assignment by a tensor that depends on the input, except by a mask")
    return torch.where(index[(..., *[None] * (x.dim() - dim - index.dim()))], source, x)


@register_operation("index_fill")
def _trace_index_fill(result: Result, x: Tensor, dim: int, index: Tensor, fill_value: Any) -> Any:
    source = fill_value if isinstance(fill_value, Tensor) else torch.tensor(fill_value, dtype=x.dtype)
    return _trace_index_put(result, x, [*[None] * (dim % x.dim()), index], source)


@register_decomposition("unique_dim")
def _trace_unique(
    graph: Graph,
    x: ProxyTensor,
    dim: int,
    sorted: bool = True,
    return_inverse: bool = False,
    return_counts: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    value = x.read()
    is_valid = x.dim() == 2 and dim % 2 == 0 and value.dtype in (torch.int32, torch.int64) and x.shape[1] > 1
    if not is_valid or graph.input_rows is None or value.patterns[0] != (~0,) or len(value.row_sizes) != 1:
        raise_unsupported("`unique`, except of rows of indices after the first sparse layer")
    coordinates = value.to_node()
    sites = find_sites(coordinates) or assign_sites(graph, coordinates, None)
    union = get_union_sites(graph, [sites])
    indices = graph.add_node("coordinates", [union], level=union, channel_count=x.shape[1], dtype=torch.int32)
    inverse = create_proxy(Value.from_node(add_row_index(graph, sites, union, torch.int64), ((~0,),)))
    ones = read(graph, torch.ones_like(inverse, dtype=torch.float64))
    counts = scatter_rows(ones, inverse.read(), union.sizes[0], "sum").cast(torch.int64)
    return create_proxy(Value.from_node(add_cast(indices, value.dtype))), inverse, create_proxy(counts)
