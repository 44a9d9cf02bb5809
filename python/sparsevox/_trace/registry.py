"""The tables of handlers. An ATen handler also serves the operation's in-place form, and all its overloads."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch

from .graph import Graph

Handler = TypeVar("Handler", bound=Callable[..., Any])
Table = dict[str, Callable[..., Any]]

OPERATIONS: Table = {}
VIEWS: Table = {}
DECOMPOSITIONS: Table = {}
OPERATORS: Table = {}


class Result(NamedTuple):
    """The shape and the dtype of an operation's first result, and the graph that the handler adds to."""

    graph: Graph
    shape: tuple[int, ...]
    dtype: torch.dtype


def _register(table: Table, names: tuple[str, ...], handler: Handler) -> Handler:
    table.update(dict.fromkeys(names, handler))
    return handler


def register_operation(*names: str) -> Callable[[Handler], Handler]:
    """For an ATen operation with new results. The handler takes the `Result` that torch infers, and then the arguments.

    It returns a `Value` or a tensor for each result, which is then cast to the inferred dtype.
    """
    return partial(_register, OPERATIONS, names)


def register_view(*names: str) -> Callable[[Handler], Handler]:
    """For an ATen view. The handler takes the inferred shape, the operand's content and the other arguments.

    It returns the view's content, and runs whenever the view is read or written.
    """
    return partial(_register, VIEWS, names)


def register_decomposition(*names: str) -> Callable[[Handler], Handler]:
    """For an ATen operation whose handler takes the graph and the arguments, and returns the final tensors.

    A name may include an overload, as in `where.default`.
    """
    return partial(_register, DECOMPOSITIONS, names)


def register_operator(*names: str) -> Callable[[Handler], Handler]:
    """For an operator in `torch.ops.sparsevox`. The handler takes its arguments, and returns its results."""
    return partial(_register, OPERATORS, names)
