"""The base of the modules that `compile` returns: it finds the trace for a call, or adds one."""

from __future__ import annotations

import warnings
from collections.abc import Collection
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from .._lattice.tracing import EagerCallRequired
from .._tensor.sparse_tensor import SparseConvTensor
from .._torch.compat import get_dual_level
from .._torch.tangents import reject_tangents
from .._torch.torch_compile import reject_torchscript
from .cached_trace import EMPTY_BRANCH, GUARD_FAILED, CachedTrace
from .guards import get_call_context
from .model_state import ModelView
from .network import NetworkPlan
from .snapshot import ModelWrapper

MAX_CACHED_TRACES = 8
# The number of consecutive calls that each find the model changed and trace it, after which a warning is issued.
_MAX_CONSECUTIVE_TRACES = 4


def _reject_argument_tangents(arguments: tuple[Any, ...]) -> None:
    for index, argument in enumerate(arguments):
        for value in argument.values() if isinstance(argument, dict) else (argument,):
            tensor = value.features if isinstance(value, SparseConvTensor) else value
            reject_tangents("a compiled module", (tensor,), index)


class TracedModule(ModelWrapper):
    """`arguments` are those of a call, of which the last are passed by the names `keywords`."""

    _consecutive_trace_count = 0

    def __init__(self, outputs: Collection[str] | None) -> None:
        super().__init__()
        if isinstance(outputs, str) or (outputs is not None and not outputs):
            raise ValueError(f"outputs: expected a list of at least one name, got {outputs!r}")
        self._selection = None if outputs is None else tuple(outputs)
        # Replaced atomically, so that threads need no lock.
        self._cache: tuple[CachedTrace, ...] = ()

    def _read_model(self) -> ModelView:
        """The model as it is now."""
        raise NotImplementedError

    @staticmethod
    def _find_engine(plan: NetworkPlan, candidates: list[tuple[Any, Any]]) -> tuple[Any, Any] | None:
        """The first pair of a key and an engine that can run `plan`."""
        keys = [(plan.get_key(), None), (plan.get_key(), plan.shape)][: 1 if plan.accepts_any_shape else 2]
        return next((candidate for candidate in candidates if candidate[0] in keys), None)

    def _add_trace(self, arguments: tuple[Any, ...], keywords: tuple[str, ...]) -> CachedTrace:
        raise NotImplementedError

    def _run_eagerly(self, arguments: tuple[Any, ...], keywords: tuple[str, ...], device: torch.device) -> Any:
        raise NotImplementedError

    def _count_model_change(self, model: ModelView) -> None:
        if not any(entry.is_valid_for(model) for entry in self._cache):
            self._consecutive_trace_count += 1
            if self._consecutive_trace_count == _MAX_CONSECUTIVE_TRACES:
                cause = "an attribute or a global variable changes between all calls"
                advice = "pass a value that changes as a tensor argument, or in training store it in a buffer"
                warnings.warn(f"{cause}, so that each call traces the model again: {advice}", stacklevel=2)

    def forward(self, /, *arguments: Any, **keywords: Any) -> Any:
        if is_dynamo_compiling():
            return torch.compiler.disable(self.forward)(*arguments, **keywords)
        reject_torchscript()
        names: tuple[str, ...] = ()
        if keywords:
            arguments, names = (*arguments, *keywords.values()), tuple(keywords)
        model = self._read_model()
        sources = model.tensors
        if get_dual_level() >= 0:
            _reject_argument_tangents((*arguments, *sources))
        context, mismatch = get_call_context(arguments, names), None
        for entry in self._cache:
            if entry.context == context and entry.is_valid_for(model) and entry.check_guards(arguments):
                if (result := entry.run(arguments, sources)) is not GUARD_FAILED:
                    if self._consecutive_trace_count:
                        self._consecutive_trace_count = 0
                    break
                mismatch = entry.describe_row_mismatch(arguments)
        else:
            self._count_model_change(model)
            try:
                entry = self._add_trace(arguments, names)
            except EagerCallRequired as error:
                return self._run_eagerly(arguments, names, error.device)
            except RuntimeError as error:
                if mismatch is None:
                    raise
                raise ValueError(mismatch) from error
            result = entry.run(arguments, sources)
        if result is EMPTY_BRANCH or result is GUARD_FAILED:
            return self._run_eagerly(arguments, names, entry.device)
        return result

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_cache": ()}  # type: ignore[no-untyped-call]
