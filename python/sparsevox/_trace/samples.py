"""Batch sizes that follow the largest batch index: of a level that a model rebuilds, or from `int(indices.max())`.

A trace assumes the input's batch size, so a call in which such rows lack a sample must run eagerly.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn, cast

import torch
from torch import Tensor
from torch.nn import functional

from .._lattice.level import Level
from .._lattice.tracing import EagerCallRequired, guard_value
from .context import Context
from .graph import Rows, add_coordinates
from .proxy import ProxyTensor, create_proxy, read
from .queries import QUERIES, is_in_prelude
from .sites import strip_integer_casts
from .symbols import SymbolicRowCount
from .value import Value


def _get_sites(level: Level) -> ProxyTensor:
    return cast(ProxyTensor, level.sites.parts[2])


def is_rebuilt(level: Level) -> bool:
    """Whether a level that was built from coordinates is traced, and is not the input of its trace."""
    if not level.is_traced():
        return False
    graph = _get_sites(level).graph
    return level.lattice is not graph.front_end_state["lattice"][0] and _get_sites(level).level is not graph.input_rows


def record_if_rebuilt(level: Level) -> None:
    if is_rebuilt(level):
        _get_sites(level).graph.front_end_state.setdefault("rebuilt_rows", set()).add(_get_sites(level).level)


def is_derived_from_rebuilt(level: Level) -> bool:
    """Whether `level` has the batch size of one that `record_if_rebuilt` has recorded."""
    if not level.is_traced():
        return False
    pending, visited = [_get_sites(level).level], set[Rows]()
    while pending:
        visited.add(rows := pending.pop())
        pending += set(rows.parents) - visited
    return not visited.isdisjoint(_get_sites(level).graph.front_end_state.get("rebuilt_rows", ()))


def _lacks_a_sample(context: Context, batch_indices: Tensor) -> bool:
    """Tests the int32 `batch_indices` in the engine."""
    graph, ones = context.graph, torch.ones_like(batch_indices, dtype=torch.float32)
    assert graph.input_rows is not None and graph.batch_size is not None
    counts = ones.new_zeros(graph.batch_size).index_add(0, batch_indices, ones)
    # These rows are the input's if every sample has a row, and otherwise there are none.
    column = create_proxy(Value.from_node(add_coordinates(graph, graph.input_rows)))[:, 0]
    rows = read(graph, column[(column >= 0) & (counts.amin() > 0)]).rows
    assert rows is not None
    return context.test_is_empty(rows)


def _raise_incomplete(device: torch.device) -> NoReturn:
    raise EagerCallRequired("coordinates: expected an example with rows in every sample", device)


def require_rows_in_each_sample(batch_indices: Tensor, batch_size: int) -> None:
    """Restricts the trace to calls in which `batch_indices` has each value below `batch_size`."""
    if is_in_prelude(cast(ProxyTensor, batch_indices)):
        has_gap = not guard_value(torch.bincount(batch_indices).all().int().item())
        is_incomplete = has_gap or int(functional.pad(batch_indices, (0, 1)).max()) + 1 != batch_size
    else:
        is_incomplete = _lacks_a_sample(cast(SymbolicRowCount, batch_indices.shape[0]).context, batch_indices)
    if is_incomplete:
        _raise_incomplete(batch_indices.device)


def _read_integer(read_from_prelude: Callable[..., Any], context: Context, x: ProxyTensor) -> Any:
    """Also reads the largest batch index of any sites, plus a constant."""
    graph, is_integer = context.graph, not x.dim() and x.dtype in (torch.int32, torch.int64)
    if is_in_prelude(x) or not is_integer or not isinstance(content := x.get_content(), Value):
        return read_from_prelude(context, x)
    node, offset = strip_integer_casts(content.to_operand()), 0
    if node.settings.get("op") == "add" and not node.dtype.is_floating_point and node.inputs[1].level is None:
        node, offset = strip_integer_casts(node.inputs[0]), int(node.inputs[1].settings["values"][0])
    if node not in graph.batch_maxima or graph.batch_size is None:
        return read_from_prelude(context, x)
    with torch.inference_mode():
        if _lacks_a_sample(
            context, create_proxy(Value.from_node(add_coordinates(graph, graph.batch_maxima[node])))[:, 0]
        ):
            _raise_incomplete(graph.device)
    return graph.batch_size - 1 + offset


QUERIES.update({name: partial(_read_integer, QUERIES[name]) for name in ("item", "tolist", "__int__", "__index__")})
