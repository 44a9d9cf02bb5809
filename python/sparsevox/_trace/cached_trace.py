"""What a compiled call needs of a trace: its guards, the engine's inputs, and the builders of the results."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .. import _native
from ..engine import Engine, call_with_memory_retry
from .guards import MISSING, get_argument, get_call_context
from .model_state import ModelView
from .network import get_input_name
from .proxy import Path
from .symbols import get_expression
from .tracer import Trace
from .validation import find_branching_rows, request_row_counts
from .value_guard import ValueGuard

_run_engine = torch.ops.sparsevox._run_engine.default
# The results of `CachedTrace.run` for a call that needs another trace, and for one that the model must run eagerly.
GUARD_FAILED = object()
EMPTY_BRANCH = object()


def _to_matrix(tensor: Tensor) -> Tensor:
    return tensor.flatten(1) if tensor.dim() > 1 else tensor.unsqueeze(1)


class CachedTrace:
    """It is immutable once `set_engine` has been called, so threads may share it."""

    def __init__(self, trace: Trace, model: ModelView) -> None:
        context, graph, results = trace.context, trace.graph, trace.results
        branches = find_branching_rows(trace)
        self._requires_input_rows = graph.input_rows in branches
        self._nonempty_tensors = request_row_counts(trace, branches)
        plan = trace.plan
        self.context, self._guards = get_call_context(trace.call.arguments, trace.call.keywords), trace.guards
        self._model, self._value_guard = model, ValueGuard(trace.scope, model)
        # The arguments that must have equal row counts. The engine compares those of a sparse tensor.
        groups = ([path for path in paths if path[2] != "indices"] for paths in context.arguments_by_rows.values())
        self._row_groups = [paths for paths in groups if len(paths) > 1]
        self._names = {path: name for name, path in trace.paths.items()}

        assert graph.input_rows is not None
        self._shape_start = len(results.sizes)
        self._sizes = [*results.sizes, *map(get_expression, graph.input_rows.shape)]
        # The values of the prelude follow the arguments, as a dict by slot.
        paths = {**trace.paths, **{name: (-1, slot, None) for name, slot in context.derived_inputs.items()}}
        self._indices_path: Path = (
            paths[get_input_name(graph.indices_input)] if graph.indices_input else (-1, context.indices_slot, None)
        )
        self._mask_paths = [paths[get_input_name(node)] for node in plan.masks]
        self._inputs = [(paths[get_input_name(node)], plan.get_kind(node) == "dense") for node in plan.inputs]
        used_paths = [self._indices_path, *self._mask_paths, *(path for path, _ in self._inputs)]
        slots: list[Any] = [path[1] for path in used_paths if path[0] == -1]
        self._prelude = context.prelude.create_program(slots, self._sizes)
        self._features_path = trace.paths[get_input_name(plan.features)]
        self._is_matrix = len(plan.features.settings["item_shape"]) == 1
        self._batch_size, self.device = graph.batch_size, graph.device
        self._outputs = list(map(plan.outputs.index, results.requested_outputs))
        self._write_builders, self._result_builder = trace.write_builders, trace.result_builder

    def set_engine(self, engine: Any, key: tuple[Any, list[int] | None]) -> None:
        """`key` identifies the network, and has its spatial shape unless it accepts any."""
        self.engine: Engine = engine
        self.engine_key, self._fixed_shape = key, key[1]

    def is_valid_for(self, model: ModelView) -> bool:
        """Whether the model, its globals and its closures have the values of the trace."""
        return model.key == self._model.key and self._value_guard.is_satisfied(model)

    def check_guards(self, arguments: tuple[Any, ...]) -> bool:
        for path, function, expected in self._guards:  # noqa: SIM110 (a generator is slower)
            if function(get_argument(arguments, path)) != expected:
                return False
        return True

    def describe_row_mismatch(self, arguments: tuple[Any, ...]) -> str | None:
        """Names an argument whose row count differs from that of another, to which it was equal in the trace."""
        for first, *others in self._row_groups:
            expected = get_argument(arguments, first).shape[0]
            for path in others:
                if (actual := get_argument(arguments, path).shape[0]) != expected:
                    return f"{self._names[path]}: expected {expected} rows, as in {self._names[first]}, got {actual}"
        return None

    def _has_empty_tensor(self, tensors: list[Tensor]) -> bool:
        return bool(self._nonempty_tensors) and not all(len(tensors[index]) for index in self._nonempty_tensors)

    def _run_network(
        self, inputs: list[Tensor], indices: Tensor | None, shape: list[int], sources: list[Tensor]
    ) -> list[Tensor] | None:
        """Returns the engine's tensors, or None if the model would have taken a branch for an empty one."""
        arguments = inputs[0], indices, self._batch_size, self.engine._handle, self._outputs, inputs[1:], shape
        tensors = call_with_memory_retry(_native.run_engine, *arguments)
        if tensors is None:
            with torch.no_grad():
                tensors = call_with_memory_retry(_run_engine, *arguments)
        return None if self._has_empty_tensor(tensors) else tensors

    def run(self, arguments: tuple[Any, ...], sources: list[Tensor]) -> Any:
        """The call must have passed `check_guards`. `sources` are the tensors of a model that is not copied."""
        if self._row_groups and self.describe_row_mismatch(arguments):
            return GUARD_FAILED
        features = get_argument(arguments, self._features_path)
        if self._requires_input_rows and not features.shape[0]:
            return EMPTY_BRANCH
        sizes, values = (self._sizes, None) if self._prelude is None else self._prelude.run(arguments)
        if sizes is None:
            return GUARD_FAILED
        shape = sizes[self._shape_start :]
        if self._fixed_shape is not None:
            if shape != self._fixed_shape:
                return GUARD_FAILED
            shape = []
        operands = (*arguments, values)
        indices = get_argument(operands, self._indices_path)
        indices = indices if indices.dtype is torch.int32 else indices.int()
        features = features if self._is_matrix else _to_matrix(features)
        if self._mask_paths:
            features = torch.column_stack(
                [features, *(_to_matrix(get_argument(operands, path)) for path in self._mask_paths)]
            )
        inputs = [features]
        for path, is_map in self._inputs:
            tensor = get_argument(operands, path)
            inputs.append(tensor.permute(0, 2, 3, 1) if is_map else _to_matrix(tensor))
        tensors = self._run_network(inputs, indices, shape, sources)
        if tensors is None:
            return EMPTY_BRANCH
        result = self._result_builder(tensors, arguments, sizes)
        if self._write_builders:
            writes = [
                (position, key, build(tensors, arguments, sizes)) for position, key, build in self._write_builders
            ]
            for position, key, value in writes:
                if value is MISSING:
                    arguments[position].pop(key, None)
                else:
                    arguments[position][key] = value
        return None if result is MISSING else result
