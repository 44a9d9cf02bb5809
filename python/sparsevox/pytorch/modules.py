"""The base of all sparse layers, their container, and wrappers of dense layers."""

from __future__ import annotations

import time
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.compiler import is_compiling

from .._torch.fusion import register_fusable_subclasses
from .._torch.torch_compile import no_partial_graph
from .core import SparseConvTensor


class SparseModule(nn.Module):
    """A module to which `SparseSequential` passes the sparse tensor instead of its features."""

    def __init__(self, name: str | None = None) -> None:
        super().__init__()
        self.name = name
        self._sparse_unique_name = ""

    # A framework that converts checkpoints itself replaces this method on this class, so only one conversion runs.
    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        self._convert_state_dict(state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def _convert_state_dict(self, state_dict: dict[str, Any], prefix: str) -> None:
        """Converts this module's entries of `state_dict` to the current weight layout."""

    def _try_fuse(self, input: Any, next_modules: Sequence[nn.Module]) -> tuple[SparseConvTensor, int] | None:
        """Runs this module fused with a prefix of `next_modules`. Returns the output and the prefix length, or None."""
        return None


class SparseSequential(SparseModule):
    """Runs modules in order: sparse ones on the sparse tensor, and all others on its features.

    A convolution is fused with the batch norm and the ReLU after it, unless one of them has a hook or, in eval mode,
    requires a gradient.
    """

    def __init__(self, *args: Any, **kwargs: nn.Module) -> None:
        super().__init__()
        named_modules = args[0].items() if len(args) == 1 and isinstance(args[0], OrderedDict) else enumerate(args)
        for name, module in (*named_modules, *kwargs.items()):
            self.add(module, str(name))

    def add(self, module: nn.Module, name: str | None = None) -> None:
        name = str(len(self._modules)) if name is None else name
        if name in self._modules:
            raise KeyError(f"name: expected an unused module name, got {name!r}")
        self.add_module(name, module)

    def __getitem__(self, idx: int) -> Any:
        return list(self)[idx]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._modules.values())

    def __len__(self) -> int:
        return len(self._modules)

    @no_partial_graph
    def forward(self, input: Any) -> Any:
        modules: list[Any] = list(self._modules.values())
        index = 0
        while index < len(modules):
            module = modules[index]
            index += 1
            if isinstance(module, SparseModule):
                fused = module._try_fuse(input, modules[index : index + 2])
                if fused is None:
                    input = module(input)
                else:
                    input = fused[0]
                    index += fused[1]
            elif not isinstance(input, SparseConvTensor) or isinstance(module, _FeaturesMixin):
                input = module(input)
            # Parameters need gradients on empty input too: otherwise distributed training deadlocks.
            elif is_compiling() or input._features.shape[0] or next(module.parameters(), None) is not None:
                input = input.replace_feature(module(input._features))
        return input


class _FeaturesMixin(nn.Module):
    """A mixin that applies the next class in the method resolution order to the features of a sparse tensor."""

    def forward(self, input: Any) -> Any:
        if isinstance(input, SparseConvTensor):
            return input.replace_feature(super().forward(input.features))
        return super().forward(input)


class SparseBatchNorm(_FeaturesMixin, nn.BatchNorm1d):
    """`nn.BatchNorm1d` on the features."""


class SparseSyncBatchNorm(_FeaturesMixin, nn.SyncBatchNorm):
    """`nn.SyncBatchNorm` on the features."""


class SparseReLU(_FeaturesMixin, nn.ReLU):
    """`nn.ReLU` on the features."""


class SparseIdentity(_FeaturesMixin, nn.Identity):
    """`nn.Identity` on the features."""


register_fusable_subclasses(SparseBatchNorm, SparseSyncBatchNorm, SparseReLU)


class ToDense(SparseModule):
    """Returns `[B, C, *shape]`."""

    def forward(self, x: SparseConvTensor) -> Any:
        return x.dense()


class RemoveGrid(SparseModule):
    """Sets the tensor's `grid` to None."""

    def forward(self, x: SparseConvTensor) -> SparseConvTensor:
        x.grid = None
        return x


class PrintTensorMeta(nn.Module):
    """Prints the minimum, maximum and mean of the features, and returns its input."""

    def forward(self, x: Any) -> Any:
        features = x.features if isinstance(x, SparseConvTensor) else x
        print(features.min(), features.max(), features.mean())
        return x


class PrintCurrentTime(nn.Module):
    """Waits for the GPU, prints `msg` and the seconds since construction or the last `reset`, and returns `x`."""

    def __init__(self) -> None:
        super().__init__()
        self.first_time = time.time()

    def forward(self, x: Any, msg: str = "", reset: bool = False) -> Any:
        if reset:
            self.first_time = time.time()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        print(msg, time.time() - self.first_time)
        return x


def is_spconv_module(module: nn.Module) -> bool:
    """Returns whether `module` takes the sparse tensor instead of its features."""
    return isinstance(module, (SparseModule, SparseBatchNorm, SparseReLU))


def is_sparse_conv(module: nn.Module) -> bool:
    from .conv import SparseConvolution

    return isinstance(module, SparseConvolution)


def assign_name_for_sparse_modules(module: nn.Module) -> None:
    """Stores in each sparse submodule its qualified name in `module`."""
    for name, child in module.named_modules():
        if isinstance(child, SparseModule):
            child._sparse_unique_name = name
