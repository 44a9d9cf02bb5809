"""Relates tensors of indices, and the rows of features, to the sites of the graph."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from .errors import raise_unsupported
from .graph import Graph, Node, Rows, add_coordinates
from .symbols import get_expression
from .value import Value


def strip_integer_casts(node: Node) -> Node:
    while node.method == "cast" and not node.dtype.is_floating_point and node.dtype.itemsize > 1:
        node = node.inputs[0]
    return node


def find_sites(node: Node) -> Rows | None:
    """The sites whose coordinates the integer `node` holds, if there are any."""
    node = strip_integer_casts(node)
    if node.method == "prune":
        assert node.level is not None
        return node.level if find_sites(node.inputs[0]) is node.level.parents[0] else None
    return node.level if node.method == "coordinates" or node is node.graph.indices_input else None


def find_batch_column(index: Value) -> Rows | None:
    """The sites for whose rows every element of `index` is the batch index, if there are any."""
    if index.dtype.is_floating_point or not index.has_row_axes:
        return None
    node = strip_integer_casts(index.to_operand())
    is_first = node.method == "slice" and (node.settings["start"], node.settings["end"]) == (0, 1)
    if not is_first:
        return None
    source = strip_integer_casts(node.inputs[0])
    assigned = (rows for rows in node.graph.rows_by_key.values() if rows.coordinates is source and rows.shape)
    return find_sites(source) or next(assigned, None)


def is_same_shape(shape: Sequence[Any], other: Sequence[Any]) -> bool:
    """Sizes that are equal only in this call restrict the trace to their values."""
    is_identical = list(map(get_expression, shape)) == list(map(get_expression, other))
    return is_identical or list(map(int, shape)) == list(map(int, other))


def assign_sites(graph: Graph, coordinates: Node, shape: list[int] | None) -> Rows:
    """The rows of `coordinates` as sites. Without a `shape`, the sites get that of the first tensor that uses them."""
    assert coordinates.level is not None
    own_shape = [] if shape is None else shape
    sites = graph.get_rows(
        "assigned", [coordinates.level.root], (coordinates, shape), own_shape=own_shape, coordinates=coordinates
    )
    if sites.anchor is None:
        move_to_sites(coordinates, sites)
    return sites


def move_to_sites(node: Node, sites: Rows) -> Node:
    """The same values, as a node that has `sites`."""
    if node.level is sites:
        return node
    if node.level is None or node.level.root is not sites.root:
        raise_unsupported("combining the rows of different sites")
    return node.graph.add_node("assign_coordinates", [node, add_coordinates(node.graph, sites)], level=sites)


def get_features_node(value: Value, sites: Rows) -> Node:
    """The node of `[rows, channels]` features at `sites`."""
    if len(value.patterns) != 2 or value.patterns[0] != (~0,) or value.rows is not sites.root:
        raise_unsupported(
            "combining the rows of different sites" if value.rows else "features that do not come from the input"
        )
    return move_to_sites(value.to_node(), sites)


def get_union_sites(graph: Graph, levels: Sequence[Rows]) -> Rows:
    """The distinct sites of `levels`, in coordinate order."""
    parents = sorted(set(levels), key=repr)
    union = graph.get_rows("union", parents)
    if union.anchor is None:
        source = graph.add_node("first_channel", [parents[0]], level=parents[0], channel_count=1, dtype=torch.float32)
        graph.add_node("merge", [source, *parents[1:]], level=union, reduce="max")
    return union


def add_row_index(graph: Graph, sites: Rows, target: Rows, dtype: torch.dtype) -> Node:
    """For each row of `sites`, the first row of `target` at its site, or -1."""
    return graph.add_node("row_index", [sites, target], level=sites, channel_count=1, dtype=dtype)


def add_own_row_index(graph: Graph, sites: Rows) -> Node:
    """The int32 index of each row of `sites`."""
    return graph.add_node("row_indices", [sites], level=sites, channel_count=1, dtype=torch.int32)


def find_row_index(index: Value) -> tuple[Rows, Rows] | None:
    """The `sites` and the `target` of the `add_row_index` that every element of `index` holds, if there is one."""
    node = strip_integer_casts(index.to_operand())
    return (node.inputs[0], node.inputs[1]) if node.method == "row_index" else None


def _find_indexed_rows(index: Node) -> set[tuple[Rows, bool]]:
    """The sets of rows whose row indices the integers of `index` are computed from, and whether by arithmetic."""
    pending, visited, found = [(index, False)], set(), set()
    while pending:
        node, has_arithmetic = entry = pending.pop()
        if entry in visited or node.dtype == torch.bool:
            continue
        visited.add(entry)
        if node.method in ("row_index", "row_indices"):
            found.add((node.inputs[-1].root, has_arithmetic))
        elif not node.dtype.is_floating_point:
            operands = list(node.iterate_operands())
            operands = operands[:1] if node.method in ("gather_rows", "assign_coordinates") else operands
            # A clamp replaces the -1 of a missing row.
            has_arithmetic |= node.method in ("unary", "binary") and node.settings["op"] not in ("minimum", "maximum")
            pending += [(operand, has_arithmetic) for operand in operands]
    return found


def require_same_order(index: Node, rows: Rows) -> None:
    """Raises if `index` selects other elements of `rows` in the graph than in the eager model."""
    if all(each.has_model_order for each in index.graph.rows_by_key.values()):
        return
    indexed = _find_indexed_rows(index)
    has_model_order = rows.has_model_order and all(each.has_model_order for each, _ in indexed)
    if indexed != {(rows.root, False)} and not has_model_order:
        raise_unsupported("an index that depends on the order of hashes: use the `sphashquery` of the indexed rows")


def add_merge(node: Node, sites: Rows, union: Rows, reduce: str) -> Node:
    """Reduces the rows of `node`, which are those of `sites`, at each site of `union`."""
    if union.kind != "union" or sites not in union.parents:
        raise_unsupported("a scatter onto anything but a union with the features' own sites")
    others = [level for level in union.parents if level is not sites]
    return node.graph.add_node("merge", [move_to_sites(node, sites), *others], level=union, reduce=reduce)


def add_resample(node: Node, sites: Rows, target: Rows) -> Node:
    """For each row of `target`, the row at its site of `node`, whose rows are those of `sites`."""
    return node.graph.add_node("resample", [move_to_sites(node, sites), target], level=target)
