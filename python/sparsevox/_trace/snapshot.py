"""A private copy of a model, so that later traces see the weights and attributes that `compile` saw."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import nn

from .._torch.compat import COMPILED_CALL_ATTRIBUTE, has_no_hooks


class ModelWrapper(nn.Module):
    """A result of `compile`, which a trace cannot run."""

    def _get_model(self) -> nn.Module:
        """The model whose members it shares, which a trace runs instead."""
        raise NotImplementedError("the model contains a module that was compiled in eval mode: use that module's model")


def unwrap_module(module: nn.Module) -> nn.Module:
    if not isinstance(module, ModelWrapper):
        return module
    if not has_no_hooks(module):
        raise NotImplementedError("a compiled module inside the model has a hook, which a trace would skip")
    return module._get_model()


def copy_model(model: nn.Module, replacements: dict[int, Any] | None = None) -> nn.Module:
    """A deep copy, with `replacements` for the objects of those ids. Attributes that cannot be copied are shared."""
    modules = list(map(unwrap_module, model.modules()))
    memo: dict[int, Any] = {id(module): object.__new__(type(module)) for module in modules}
    memo |= {id(module): memo[id(unwrap_module(module))] for module in model.modules()} | (replacements or {})
    with torch.inference_mode(False):
        for module in modules:
            attributes = vars(memo[id(module)])
            for name, value in vars(module).items():
                memo_size = len(memo)
                try:
                    attributes[name] = copy.deepcopy(value, memo)
                except (MemoryError, torch.OutOfMemoryError):
                    raise
                except Exception:
                    attributes[name] = value
                    while len(memo) > memo_size:
                        memo.popitem()
            # `Module.compile` stores a closure over the original module.
            attributes.pop(COMPILED_CALL_ATTRIBUTE, None)
            if hasattr(module, "get_max_num_voxels"):  # a trace has no row count to record
                attributes["record_voxel_count"] = False
    copied: nn.Module = memo[id(model)]
    return copied


class ModelSnapshot:
    """Immutable: the model only ever runs as a further copy."""

    tracks_gradients = False

    def __init__(self, model: nn.Module) -> None:
        self._model = copy_model(model)

    def get_model(self) -> nn.Module:
        """The model that `instantiate` copies. It must not run."""
        return self._model

    def instantiate(self) -> nn.Module:
        return copy_model(self._model)

    def __deepcopy__(self, memo: dict[int, Any]) -> ModelSnapshot:
        return self
