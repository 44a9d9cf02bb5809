"""Sparse pooling. Only active input sites are reduced."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._torch.dispatch import pool
from .._torch.torch_compile import no_partial_graph
from ..dropin.core import ConvAlgo
from ._layer import KernelMapLayer
from .core import SparseConvTensor
from .modules import SparseModule


class _Pool(KernelMapLayer):
    reduce: str

    def __init__(
        self,
        ndim: int,
        kernel_size: Any = 3,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        indice_key: str | None = None,
        subm: bool = False,
        algo: ConvAlgo | None = None,
        record_voxel_count: bool = False,
        name: str | None = None,
    ) -> None:
        stride = kernel_size if stride is None else stride
        super().__init__(ndim, kernel_size, stride, padding, dilation, subm, indice_key, algo, record_voxel_count, name)

    @no_partial_graph
    def forward(self, input: SparseConvTensor) -> SparseConvTensor:
        kernel_map, sites, entries = self._get_kernel_map(input)
        return input._with_sites(sites, pool(input.features, kernel_map, self.reduce), entries)


class SparseMaxPool(_Pool):
    """The maximum of each window, which may be negative. Every input that equals it receives the full gradient."""

    reduce = "max"


class SparseAvgPool(_Pool):
    """The mean of each window's active inputs."""

    reduce = "mean"


class _FixedDimensionPool(_Pool):
    def __init__(
        self,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        dilation: Any = 1,
        indice_key: str | None = None,
        algo: ConvAlgo | None = None,
        record_voxel_count: bool = False,
        name: str | None = None,
    ) -> None:
        window = (kernel_size, stride, padding, dilation)
        super().__init__(self.ndim, *window, indice_key, False, algo, record_voxel_count, name)


class SparseMaxPool1d(_FixedDimensionPool, SparseMaxPool):
    ndim = 1


class SparseMaxPool2d(_FixedDimensionPool, SparseMaxPool):
    ndim = 2


class SparseMaxPool3d(_FixedDimensionPool, SparseMaxPool):
    ndim = 3


class SparseMaxPool4d(_FixedDimensionPool, SparseMaxPool):
    ndim = 4


class SparseAvgPool1d(_FixedDimensionPool, SparseAvgPool):
    ndim = 1


class SparseAvgPool2d(_FixedDimensionPool, SparseAvgPool):
    ndim = 2


class SparseAvgPool3d(_FixedDimensionPool, SparseAvgPool):
    ndim = 3


ALL_POOL_LAYERS = {SparseMaxPool, SparseAvgPool, *_FixedDimensionPool.__subclasses__()}


class SparseGlobalMaxOrAvgPool(SparseModule):
    """Returns `[B, C]`: the mean or the maximum of each sample's rows, or zeros for a sample without rows."""

    def __init__(self, is_mean: bool, name: str | None = None) -> None:
        super().__init__(name)
        self.is_mean = is_mean

    @no_partial_graph
    def forward(self, input: SparseConvTensor) -> Tensor:
        sites, reduce = input._get_sites(), "mean" if self.is_mean else "max"
        pooled: Tensor = torch.ops.sparsevox.scatter(input.features, input.indices[:, 0], sites.batch_size, reduce)
        return pooled


class SparseGlobalMaxPool(SparseGlobalMaxOrAvgPool):
    """Returns `[B, C]`: the maximum of each sample's rows, or zeros for a sample without rows."""

    is_mean = False

    def __init__(self, name: str | None = None) -> None:
        super().__init__(self.is_mean, name)


class SparseGlobalAvgPool(SparseGlobalMaxOrAvgPool):
    """Returns `[B, C]`: the mean of each sample's rows, or zeros for a sample without rows."""

    is_mean = True

    def __init__(self, name: str | None = None) -> None:
        super().__init__(self.is_mean, name)
