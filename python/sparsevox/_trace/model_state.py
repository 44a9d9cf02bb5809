"""The model of a trainable module at one time: its tensors, and all else that its traces depend on."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, distributed, nn

from .. import _native
from .._tensor.sparse_tensor import SparseConvTensor
from .._torch.compat import MEMBER_ATTRIBUTES, get_global_hook_dicts, get_hook_dicts, get_member_dicts
from .._torch.traced import TracedTensor
from .digest import compute_digest
from .guards import SCALAR_TYPES
from .snapshot import ModelSnapshot, ModelWrapper, copy_model, unwrap_module

# The hooks of `weight_norm` and of pruning only derive a weight, which a trace repeats.
_TRACEABLE_HOOK_PACKAGE = "torch.nn.utils."


def _iterate_attributes(module: nn.Module) -> Iterator[tuple[str, Any]]:
    for members in (vars(module), *get_member_dicts(module)):
        yield from members.items()


def _is_immutable(value: Any) -> bool:
    return all(map(_is_immutable, value)) if type(value) is tuple else isinstance(value, SCALAR_TYPES)


def _reject_skipped_effects(name: str, module: nn.Module) -> None:
    """Raises if calling `module` has an effect that a compiled call would not have."""
    subject = f"the module {name!r}" if name else "the model"
    hooks = [hook for hooks in get_hook_dicts(module) for hook in hooks.values()]
    if any(not type(hook).__module__.startswith(_TRACEABLE_HOOK_PACKAGE) for hook in hooks):
        raise NotImplementedError(f"{subject} has a forward or backward hook, which a compiled call would skip")
    if getattr(module, "record_voxel_count", False):
        raise NotImplementedError(f"{subject} has `record_voxel_count`, which a compiled call would not update")


class ModelView:
    """A model whose attributes do not change. Views of equal `key` share their traces."""

    key = ""

    def __init__(self, model: nn.Module) -> None:
        self.modules = list(map(unwrap_module, model.modules()))
        # The distinct parameters, buffers and other tensor attributes that each call reads.
        self.tensors: list[Tensor] = []


class ModelState(ModelView):
    """It is valid while `is_unchanged()`. A `ValueGuard` covers the contents of the attributes that are objects."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        modules = dict(model.named_modules())
        if any(get_global_hook_dicts()):
            raise NotImplementedError("a global module hook is registered, which a compiled call would skip")
        self._indices: dict[int, int] = {}
        dicts: list[dict[Any, Any]] = list(get_global_hook_dicts())
        description = []
        for name, module in modules.items():
            dicts += get_hook_dicts(module) if isinstance(module, ModelWrapper) else []
            module = unwrap_module(module)
            _reject_skipped_effects(name, module)
            dicts += [vars(module), *get_member_dicts(module), *get_hook_dicts(module)]
            members = ((key, value) for key, value in _iterate_attributes(module) if key not in MEMBER_ATTRIBUTES)
            attributes = [(key, self._describe_attribute(value)) for key, value in members]
            description.append((name, type(module), attributes, list(map(list, get_hook_dicts(module)))))
        self.key = compute_digest(description)
        self._guard = _native.ModelGuard([(each, None) for each in dicts], [], self.tensors)
        self.synchronized_norms = {
            name: module for name, module in modules.items() if isinstance(module, nn.SyncBatchNorm) and module.training
        }

    def _describe_attribute(self, value: Any) -> Any:
        if isinstance(value, Tensor) and value.is_leaf:
            if id(value) not in self._indices:
                self._indices[id(value)] = len(self.tensors)
                self.tensors.append(value)
            return self._indices[id(value)], value.dtype, value.device, value.shape, value.requires_grad
        # The guard of this state keeps `value` alive, and a trace keeps the state whose key it has.
        return value if isinstance(value, SCALAR_TYPES) else id(value) if isinstance(value, Tensor) else type(value)

    def is_unchanged(self) -> bool:
        return self._guard.is_unchanged()

    def reject_synchronized_norms(self) -> None:
        """Raises if a `SyncBatchNorm` would reduce its statistics over several ranks."""
        if distributed.is_available() and distributed.is_initialized():
            for name, norm in self.synchronized_norms.items():
                if (rank_count := distributed.get_world_size(norm.process_group)) > 1:
                    raise NotImplementedError(
                        f"the SyncBatchNorm {name!r} spans {rank_count} ranks, and a compiled module computes "
                        "statistics on one: use BatchNorm1d or BatchNorm2d, or train without `compile`"
                    )


def _find_proxies(value: Any, depth: int = 2) -> list[Any]:
    if isinstance(value, SparseConvTensor):
        value = value.features
    if depth and isinstance(value, (dict, list, tuple)):
        items = dict.values(value) if isinstance(value, dict) else value
        return [proxy for item in items for proxy in _find_proxies(item, depth - 1)]
    return [value] if isinstance(value, TracedTensor) else []


class LiveSnapshot(ModelSnapshot):
    """Its copies have aliases of the model's tensors, which require no gradient. It serves the traces of one call."""

    def __init__(self, model: nn.Module, tensors: list[Tensor], tracks_gradients: bool) -> None:
        self._model, self.tensors, self.tracks_gradients = model, tensors, tracks_gradients
        with torch.inference_mode(False):
            self.aliases = [
                nn.Parameter(each.detach(), False) if isinstance(each, nn.Parameter) else each.detach()
                for each in tensors
            ]
        self.requires_grad = [tracks_gradients and tensor.requires_grad for tensor in tensors]

    def instantiate(self) -> nn.Module:
        return copy_model(self._model, dict(zip(map(id, self.tensors), self.aliases, strict=True)))


def describe_call_effects(model: nn.Module) -> dict[str, tuple[Any, Any]]:
    """By name, a description of each attribute that a call may not change, and the object that it keeps alive."""
    effects: dict[str, tuple[Any, Any]] = {}
    for prefix, module in model.named_modules():
        for key, value in _iterate_attributes(module):
            name = f"{prefix}.{key}".lstrip(".")
            if _is_immutable(value):
                effects[name] = repr(value), None
            elif key not in vars(module):
                effects[name] = id(value), value
            elif proxies := _find_proxies(value):
                effects[name] = list(map(id, proxies)), proxies
    return effects
