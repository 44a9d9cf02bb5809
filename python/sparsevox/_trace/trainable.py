"""The module that `compile` returns for a model in training mode."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import nn

from .._torch.compat import MEMBER_ATTRIBUTES
from .model_state import LiveSnapshot, ModelState
from .snapshot import unwrap_module
from .traced_module import MAX_CACHED_TRACES, TracedModule
from .tracer import Call, call_model
from .training_trace import TrainingTrace, create_trainer
from .validation import trace_call


class Trainable(TracedModule):
    """Takes and returns what its model does, with gradients. It has the model's parameters, buffers and submodules."""

    _model: nn.Module
    _cache: tuple[TrainingTrace, ...]

    def __init__(
        self,
        model: nn.Module,
        example: tuple[Any, ...],
        example_keywords: dict[str, Any] | None = None,
        outputs: Collection[str] | None = None,
    ) -> None:
        model, mode = unwrap_module(model), model.training
        vars(self)["_model"] = model
        super().__init__(outputs)
        # The model is no child, so that all names are the model's own.
        vars(self).update({name: vars(model)[name] for name in MEMBER_ATTRIBUTES})
        self.training = mode
        self._state: ModelState | None = None
        keywords = example_keywords or {}
        with torch.inference_mode(False), torch.enable_grad():
            self._read_model()
            self._add_trace((*example, *keywords.values()), tuple(keywords))

    @property
    def training(self) -> bool:
        return self._model.training

    @training.setter
    def training(self, mode: bool) -> None:
        self._model.training = mode

    def train(self, mode: bool = True) -> Trainable:
        self._model.train(mode)
        return self

    def apply(self, fn: Callable[[nn.Module], None]) -> Trainable:
        self._model.apply(fn)
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self._model.state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self._model.load_state_dict(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._model._load_from_state_dict(*args, **kwargs)

    def memory(self) -> int:
        """The bytes of planned buffers that it holds on its device, which torch does not count."""
        return sum(trainer.memory() for trainer in {entry.engine for entry in self._cache})

    def _get_model(self) -> nn.Module:
        return self._model

    def _read_model(self) -> ModelState:
        state = self._state
        if state is None or not state.is_unchanged():
            state = self._state = ModelState(self._model)
        if state.synchronized_norms:
            state.reject_synchronized_norms()
        return state

    def _add_trace(self, arguments: tuple[Any, ...], keywords: tuple[str, ...]) -> TrainingTrace:
        state = self._state
        assert state is not None
        snapshot = LiveSnapshot(self._model, state.tensors, torch.is_grad_enabled())
        trace = trace_call(Call(snapshot, snapshot.instantiate(), arguments, keywords, self._selection))
        entry, plan = TrainingTrace(trace, state), trace.plan
        match = self._find_engine(plan, [(other.engine_key, other.engine) for other in self._cache])
        if match is None:
            # Once a second shape has occurred, one trainer serves all others.
            is_new_shape = any(other.engine_key[0] == plan.get_key() for other in self._cache)
            any_shape = plan.accepts_any_shape or (is_new_shape and not plan.has_fixed_grid)
            match = (plan.get_key(), None if any_shape else plan.shape), create_trainer(trace, any_shape)
            for other in self._cache:
                other.engine.release_memory()
        entry.set_engine(match[1], match[0])
        self._cache = (entry, *self._cache[: MAX_CACHED_TRACES - 1])
        return entry

    def _run_eagerly(self, arguments: tuple[Any, ...], keywords: tuple[str, ...], device: torch.device) -> Any:
        return call_model(self._model, arguments, keywords)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_state": None}
