"""Local and global pooling, and broadcasts of a global result. Only sites that exist are reduced."""

from __future__ import annotations

from math import prod
from typing import Any

import torch

from .._lattice.planning import Window
from .._lattice.rows import gather_rows, pool_samples, widen_features
from .._native import MAX_TAPS
from .._torch.dispatch import pool
from .._torch.torch_compile import no_partial_graph
from ._layer import KernelMapLayer
from .common import MinkowskiModuleBase, PoolingMode
from .kernel_generator import KernelGenerator
from .manager import get_block_window
from .sparse_tensor import SparseTensor, create_sparse_tensor
from .tensor import Tensor

_REDUCTIONS = {"SUM": "sum", "AVG": "mean", "MAX": "max"}


def _get_reduction(mode: PoolingMode) -> str:
    return _REDUCTIONS[mode.name.split("_")[1]]


def _select_axis(window: Window, axis: int) -> Window:
    """Returns the window that has only the offsets on `axis`."""
    kernel = tuple(size if other == axis else 1 for other, size in enumerate(window.kernel))
    padding = tuple(size if other == axis else 0 for other, size in enumerate(window.padding))
    return Window(kernel, padding, window.dilation)


class MinkowskiPoolingBase(KernelMapLayer):
    """A kernel of the size of the stride reduces the sites that are rounded down to each output."""

    pooling_mode = PoolingMode.LOCAL_SUM_POOLING
    is_transpose = False

    def __init__(
        self,
        kernel_size: Any = -1,
        stride: Any = 1,
        dilation: Any = 1,
        kernel_generator: KernelGenerator | None = None,
        dimension: Any = None,
    ) -> None:
        generator = kernel_generator or KernelGenerator(kernel_size, stride, dilation, dimension=dimension)
        super().__init__(generator, self.is_transpose)

    def _configure_kernel(self) -> None:
        if self._window.kernel == self._stride:
            self._window = get_block_window(self._stride)
        elif self._is_cross:
            raise NotImplementedError("region_type: pooling needs HYPER_CUBE")

    @no_partial_graph
    def forward(self, input: SparseTensor, coordinates: Any = None) -> SparseTensor:
        self._prepare_call(input)
        reduction = _get_reduction(self.pooling_mode).replace("max", "first_max")
        has_default_target = coordinates is None and not (self.is_transpose or self._expands_coordinates)
        if has_default_target and prod(self._window.kernel) > MAX_TAPS:
            return self._pool_each_axis(input, reduction)
        kernel_map, target = self._get_kernel_map(input, coordinates, 0)
        return create_sparse_tensor(pool(input._F, kernel_map, reduction), input._manager, target)

    def _pool_each_axis(self, input: SparseTensor, reduction: str) -> SparseTensor:
        """Reduces one axis at a time. The last is first, so that the first of tied inputs is in coordinate order."""
        manager, level, features = input._manager, input._map.level, widen_features(input._F)
        target = manager._find_map(manager.stride(input.coordinate_map_key, self._stride))
        if reduction == "mean":
            features = torch.cat([features, torch.ones_like(features[:, :1])], 1)
        for axis in reversed(range(self.dimension)):
            window = _select_axis(self._window, axis)
            stride = (*level.stride[:axis], *target.stride[axis:])
            output = level.expand(stride, window, 0) if axis else target.level
            features = pool(features, level.get_map(output, window, False, 0), reduction.replace("mean", "sum"))
            level = output
        if reduction == "mean":
            features = features[:, :-1] / features[:, -1:].clamp(min=1)
        return create_sparse_tensor(features.to(input.dtype), manager, target)


class MinkowskiSumPooling(MinkowskiPoolingBase):
    """The sum of each window."""


class MinkowskiAvgPooling(MinkowskiPoolingBase):
    """The mean of each window's sites."""

    pooling_mode = PoolingMode.LOCAL_AVG_POOLING


class MinkowskiMaxPooling(MinkowskiPoolingBase):
    """The maximum of each window. Of the inputs that equal it, one receives the gradient."""

    pooling_mode = PoolingMode.LOCAL_MAX_POOLING


class MinkowskiPoolingTranspose(MinkowskiPoolingBase):
    """The sum of the inputs whose window has the output."""

    is_transpose = True

    def __init__(
        self,
        kernel_size: Any,
        stride: Any,
        dilation: Any = 1,
        kernel_generator: KernelGenerator | None = None,
        expand_coordinates: bool = False,
        dimension: Any = None,
    ) -> None:
        generator = kernel_generator or KernelGenerator(
            kernel_size, stride, dilation, expand_coordinates=expand_coordinates, dimension=dimension
        )
        super().__init__(kernel_generator=generator)


class MinkowskiGlobalPooling(MinkowskiModuleBase):
    """Returns a row for each sample, at the origin and with a tensor stride of 0."""

    pooling_mode = PoolingMode.GLOBAL_AVG_POOLING_PYTORCH_INDEX

    def __init__(self, mode: PoolingMode | None = None) -> None:
        super().__init__()
        self.pooling_mode = self.pooling_mode if mode is None else PoolingMode(mode)

    @no_partial_graph
    def forward(self, input: Tensor) -> SparseTensor:
        origin, batch_indices = input._manager._get_origin_map(input._map)
        pooled = pool_samples(input._F, input._map.level, _get_reduction(self.pooling_mode))
        if batch_indices is not None:
            pooled = gather_rows(pooled, batch_indices.masked_fill(batch_indices >= len(pooled), -1))
        return create_sparse_tensor(pooled, input._manager, origin)


class MinkowskiGlobalAvgPooling(MinkowskiGlobalPooling):
    """The mean of each sample's rows."""


class MinkowskiGlobalSumPooling(MinkowskiGlobalPooling):
    """The sum of each sample's rows."""

    pooling_mode = PoolingMode.GLOBAL_SUM_POOLING_PYTORCH_INDEX


class MinkowskiGlobalMaxPooling(MinkowskiGlobalPooling):
    """The maximum of each sample's rows."""

    pooling_mode = PoolingMode.GLOBAL_MAX_POOLING_PYTORCH_INDEX


class MinkowskiBroadcast(MinkowskiModuleBase):
    """Returns, for each row of `input`, the row of its sample in the result of global pooling."""

    def _combine(self, features: torch.Tensor, broadcast: torch.Tensor) -> torch.Tensor:
        return broadcast

    @no_partial_graph
    def forward(self, input: Tensor, input_glob: SparseTensor) -> Any:
        if any(input_glob.tensor_stride):
            raise ValueError(f"input_glob: expected a result of global pooling, got {input_glob.coordinate_key}")
        index, (_, batch_indices) = (
            input._map.level.get_batch_indices(),
            input_glob._manager._get_origin_map(input._map),
        )
        if batch_indices is not None:
            index = torch.searchsorted(batch_indices.contiguous(), index.contiguous())
        return input._replace_features(self._combine(input._F, gather_rows(input_glob._F, index)))


class MinkowskiBroadcastAddition(MinkowskiBroadcast):
    def _combine(self, features: torch.Tensor, broadcast: torch.Tensor) -> torch.Tensor:
        return features + broadcast


class MinkowskiBroadcastMultiplication(MinkowskiBroadcast):
    def _combine(self, features: torch.Tensor, broadcast: torch.Tensor) -> torch.Tensor:
        return features * broadcast


class MinkowskiBroadcastConcatenation(MinkowskiBroadcast):
    def _combine(self, features: torch.Tensor, broadcast: torch.Tensor) -> torch.Tensor:
        return torch.cat([features, broadcast], 1)
