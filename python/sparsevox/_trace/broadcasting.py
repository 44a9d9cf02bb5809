"""Brings values to common rows: constants and per-sample values are broadcast, and dense axes become channels."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from . import layout
from .errors import UnsupportedError, raise_unsupported
from .graph import Node, Rows
from .layout import Patterns
from .value import Value, get_anchor

_ELEMENTWISE_METHODS = ("cast", "unary", "activation", "binary", "add", "multiply", "select", "detach")


def _fold_node(node: Node, axis: int) -> Node:
    """The same computation on a grid whose spatial `axis`, of size `D`, joins the channels as `c * D + d`."""
    graph, level = node.graph, node.level
    if level is None and node.channel_count == 1:
        return node
    if level is not None:
        shape = list(level.sizes[1:])
        fields: Any = {"channel_count": node.channel_count * shape.pop(axis), "level": graph.get_dense_rows(shape)}
        if node.method == "to_dense" and not node.settings and shape:
            return graph.add_node("to_dense", node.inputs, folded_axis=axis, **fields)
        if node.method == "norm":
            depth = level.sizes[1 + axis]
            channels = np.repeat(np.arange(node.channel_count), depth)
            settings: Any = {
                name: each if name == "epsilon" else each.take(channels) for name, each in node.settings.items()
            }
            return graph.add_node("norm", [_fold_node(node.inputs[0], axis)], **fields, **settings)
        if node.method in _ELEMENTWISE_METHODS:
            operands = [_fold_node(operand, axis) for operand in node.inputs]
            if all(each.level is None or each.channel_count == fields["channel_count"] for each in operands):
                return graph.add_node(node.method, operands, dtype=node.dtype, **fields, **node.settings)
    raise_unsupported("a spatial axis as channels, other than one axis of the result of `dense()`")


def fold_axis(value: Value, row_axis: int) -> Value:
    """The same tensor, with the dense `row_axis` among the channels."""
    assert value.rows is not None
    graph, sizes = value.graph, list(value.rows.sizes)
    depth = sizes.pop(row_axis)
    factors = [factor for pattern in value.patterns for factor in pattern]
    channels = value.channels.reshape([max(factor, 1) for factor in factors])
    positions = np.arange(depth).reshape([depth if factor == ~row_axis else 1 for factor in factors])
    owners, folded = graph.find_owners(channels), channels + 0 * positions
    for node in (graph.nodes[index] for index in np.unique(owners)):
        if node.level is not None:
            first_channel = _fold_node(node, row_axis - 1).first_channel
            moved = first_channel + (channels - node.first_channel) * depth + positions
            folded = np.where(owners == node.index, moved, folded)

    def convert(factor: int) -> int:
        return depth if factor == ~row_axis else factor + 1 if factor < ~row_axis else factor

    patterns = tuple(layout.create_pattern(map(convert, pattern), sizes) for pattern in value.patterns)
    rows = graph.get_dense_rows(sizes[1:], sizes[0])
    return replace(value, rows=rows, patterns=patterns, channels=folded.reshape(layout.get_channel_shape(patterns)))


def require_channel_axes(value: Value, dims: Sequence[int]) -> Value:
    """The same tensor, in which `dims` have no row factors."""
    for dim in dims:
        while row_axes := layout.get_row_axes(value.patterns[dim]):
            if not row_axes[0]:
                raise_unsupported("an operation along the axis of the rows or of the batch")
            value = fold_axis(value, row_axes[0])
    return value


def _create_grid_constant(value: Value, patterns: Patterns) -> Value:
    """A constant that differs between the cells of a map, such as anchors or a position embedding."""
    sizes, factors = value.row_sizes, [factor for pattern in patterns for factor in pattern]
    if len(sizes) == 3 and not value.has_row_axes:
        split = np.broadcast_to(value.channels, layout.get_shape(patterns, sizes))
        split = split.reshape([layout.get_factor_size(factor, sizes) for factor in factors])
        row_dims = [factors.index(~axis) for axis in range(3) if ~axis in factors]
        split = np.moveaxis(split, row_dims, range(len(row_dims)))
        samples = split if ~0 in factors else split[None]
        is_uniform = not samples.strides[0] or (samples == samples[0]).all()
        values = replace(value, channels=samples[0].reshape(*sizes[1:], -1)).read_constants() if is_uniform else None
        if values is not None:
            node = value.graph.add_node(
                "add_constant", level=value.rows, channel_count=values.shape[-1], dtype=value.dtype, values=values
            )
            return Value.from_node(node, patterns)
    raise_unsupported(f"a constant of shape {list(value.shape)}, which differs between rows or cells")


def _conform_patterns(value: Value, patterns: Patterns) -> Value:
    channels, sizes = value.channels, layout.get_shape(patterns, value.row_sizes)
    for dim, (own, target) in enumerate(zip(value.patterns, patterns, strict=True)):
        if own in ((), target):
            continue
        if own != (sizes[dim],):
            raise_unsupported("operands whose rows lie along different axes")
        # An axis of channels matches row factors if it is constant along them.
        factor_sizes = [layout.get_factor_size(factor, value.row_sizes) for factor in target]
        split = np.moveaxis(channels, dim, 0)
        split = split.reshape(*factor_sizes, *split.shape[1:])
        first = split[tuple(slice(1 if factor < 0 else None) for factor in target)]
        if (split != first).any():
            return _create_grid_constant(value, patterns)
        channels = np.moveaxis(first.reshape(-1, *split.shape[len(target) :]), 0, dim)
    return replace(value, patterns=patterns, channels=np.broadcast_to(channels, layout.get_channel_shape(patterns)))


def conform(value: Value, rows: Rows | None, patterns: Patterns) -> Value:
    """Broadcasts `value` to a tensor that has `rows` and `patterns`."""
    value, own = value.with_rank(len(patterns)), value.rows
    if own is not None and own is not rows:
        if rows is None:
            raise_unsupported("writing features into a part of a constant")
        if own.is_per_sample and (rows.is_dense or not value.has_row_axes):
            distinct, positions = np.unique(value.channels, return_inverse=True)
            inputs = [value.with_channels(distinct, [()]).to_node(), get_anchor(value.graph, rows)]
            node = value.graph.add_node("broadcast_samples", inputs, level=rows)
            value = replace(value, channels=node.first_channel + positions.reshape(value.channels.shape))
        else:
            for axis in range(1, len(own.sizes)):
                if rows.is_dense and own.sizes[:axis] + own.sizes[axis + 1 :] == rows.sizes:
                    with suppress(UnsupportedError):
                        return _conform_patterns(fold_axis(value, axis), patterns)
            raise_unsupported("combining the rows of different sites or grids")
    return _conform_patterns(replace(value, rows=rows), patterns)


def _find_leader(values: Sequence[Value]) -> Value:
    """The value whose rows the others can be brought to: sparse rows, or else the dense grid with the fewest axes."""

    def get_priority(value: Value) -> tuple[int, int]:
        rows = value.rows
        if rows is None or rows.is_per_sample:
            return 2 + (rows is None), -sum(factor < 0 for pattern in value.patterns for factor in pattern)
        return rows.is_dense, len(rows.sizes)

    return min(values, key=get_priority)


def unify_rows(values: Sequence[Value], get_patterns: Callable[[Value, Value], Patterns]) -> list[Value]:
    """Brings `values` to common rows. `get_patterns` takes the value that has those rows, and the one to convert."""

    def conform_to(leader: Value) -> list[Value]:
        return [conform(value, leader.rows, get_patterns(leader, value)) for value in values]

    leader = _find_leader(values)
    try:
        return conform_to(leader)
    except UnsupportedError:
        # A constant may differ along a spatial axis that can become channels.
        for axis in range(1, len(leader.row_sizes)):
            with suppress(UnsupportedError):
                return conform_to(fold_axis(leader, axis))
        raise


def broadcast_values(values: Sequence[Value], shape: Sequence[int]) -> list[Value]:
    """The operands of an elementwise operation whose result has `shape`, with equal rows and patterns."""

    def get_patterns(leader: Value, _: Value) -> Patterns:
        pairs = zip(leader.with_rank(len(shape)).patterns, shape, strict=True)
        return tuple(own or layout.create_pattern([size]) for own, size in pairs)

    return unify_rows(values, get_patterns)


def fold_merged_axis(value: Value) -> Value:
    """Folds the spatial axis that a view has merged with channels, if there is one and it can be folded."""
    for pattern in value.patterns:
        if len(pattern) > len(row_axes := layout.get_row_axes(pattern)) == 1 and row_axes[0]:
            with suppress(UnsupportedError):
                return fold_axis(value, row_axes[0])
    return value
