"""Batch and instance normalization."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from .._lattice.batch_norm import try_batch_norm
from .._lattice.rows import normalize_samples
from .._torch.compat import get_submodule
from .._torch.torch_compile import no_partial_graph
from .common import MinkowskiModuleBase
from .tensor import Tensor


class MinkowskiBatchNorm(nn.Module):
    """Applies `bn`, an `nn.BatchNorm1d`, to the features."""

    bn: Any

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
    ) -> None:
        super().__init__()
        self.bn = nn.BatchNorm1d(num_features, eps, momentum, affine, track_running_stats)

    def forward(self, input: Tensor) -> Any:
        norm = get_submodule(self, "bn")
        features = try_batch_norm(norm, input._F) if type(norm) is nn.BatchNorm1d else None
        return input._replace_features(norm(input._F) if features is None else features)


class MinkowskiSyncBatchNorm(MinkowskiBatchNorm):
    """Applies `bn`, an `nn.SyncBatchNorm`, to the features."""

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: Any = None,
    ) -> None:
        nn.Module.__init__(self)
        self.bn = nn.SyncBatchNorm(num_features, eps, momentum, affine, track_running_stats, process_group)

    @classmethod
    def convert_sync_batchnorm(cls, module: nn.Module, process_group: Any = None) -> nn.Module:
        """Replaces each `MinkowskiBatchNorm` in `module` with a synchronized one that has its parameters."""
        if isinstance(module, MinkowskiBatchNorm):
            converted = MinkowskiSyncBatchNorm(module.bn.num_features).train(module.training)
            converted.bn = nn.SyncBatchNorm.convert_sync_batchnorm(module.bn, process_group)
            return converted
        for name, child in module.named_children():
            module.add_module(name, cls.convert_sync_batchnorm(child, process_group))
        return module


class MinkowskiInstanceNorm(MinkowskiModuleBase):
    """Normalizes each channel over the rows of each sample. `weight` and `bias` are `[1, num_features]`."""

    eps = 1e-8

    def __init__(self, num_features: int, dimension: int = -1) -> None:
        """`dimension`, which code for release 0.4 passes, has no effect."""
        super().__init__()
        self.num_features = num_features
        self.weight = nn.Parameter(torch.ones(1, num_features))
        self.bias = nn.Parameter(torch.zeros(1, num_features))

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)
        nn.init.zeros_(self.bias)

    @no_partial_graph
    def forward(self, input: Tensor) -> Any:
        if input.shape[1] != self.num_features:
            raise ValueError(f"input: expected {self.num_features} channels, got {input.shape[1]}")
        normalized = normalize_samples(input._F, input._map.level, self.num_features, self.eps)
        return input._replace_features((normalized * self.weight + self.bias).to(input.dtype))

    def extra_repr(self) -> str:
        return f"nchannels={self.num_features}"


class MinkowskiStableInstanceNorm(MinkowskiInstanceNorm):
    """`MinkowskiInstanceNorm` with a larger epsilon."""

    eps = 1e-6
