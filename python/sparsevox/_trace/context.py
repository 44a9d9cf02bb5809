"""The state that the parts of one trace share."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from .graph import Graph, Rows
from .prelude import Prelude
from .proxy import Buffer, Path, ProxyTensor


class Context:
    """A test of a row count finds the sets of `empty_keys` empty. See `Prelude` for `is_symbolic` and `offsets`."""

    def __init__(
        self,
        arguments: tuple[Any, ...],
        graph: Graph,
        empty_keys: frozenset[str],
        is_symbolic: bool,
        offsets: Mapping[int, int],
    ) -> None:
        self.graph, self.prelude = graph, Prelude(arguments, is_symbolic, offsets)
        self.empty_keys = empty_keys
        self.tested_keys: set[str] = set()
        # A call in which one of these sets is empty runs eagerly, although the model does not test it.
        self.required_rows: dict[Rows, None] = {}
        # The rows of the arguments, by their count in the traced call, and the arguments that have each.
        self.rows_by_count: dict[int, Rows] = {}
        self.arguments_by_rows: dict[Rows, dict[Path, ProxyTensor]] = {}
        # The prelude's slot of the input's indices, unless they are an argument.
        self.indices_slot: int | None = None
        # By name, the prelude's slots of the inputs that are not arguments.
        self.derived_inputs: dict[str, int] = {}
        # The torch function on proxies that is running, and the buffers that it has written.
        self.function_name: str | None = None
        self.written_buffers: list[Buffer] = []
        # By the address of their storage, the constants that the model has created, and the proxies that replace
        # those into which it has written.
        self.created_tensors: dict[int, Tensor] = {}
        self.replacements: dict[int, ProxyTensor] = {}
        # The addresses of the arguments of torch's functions.
        self.operand_ids: set[int] = set()
        # The element count of the largest constant that the model has computed.
        self.max_constant_size = 0

    def test_is_empty(self, rows: Rows) -> bool:
        self.tested_keys.add(rows.key)
        return rows.is_empty_if(self.empty_keys)
