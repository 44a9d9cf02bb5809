"""Enumerations, argument conversions and base classes."""

from __future__ import annotations

from abc import ABC, abstractmethod
from enum import Enum, IntEnum
from typing import Any

import torch
from torch import Tensor, nn

from .._lattice.planning import Integers


class RegionType(IntEnum):
    HYPER_CUBE = 0
    HYPER_CROSS = 1
    CUSTOM = 2


class SparseTensorOperationMode(Enum):
    SEPARATE_COORDINATE_MANAGER = 0
    SHARE_COORDINATE_MANAGER = 1


class SparseTensorQuantizationMode(Enum):
    RANDOM_SUBSAMPLE = 0
    UNWEIGHTED_AVERAGE = 1
    UNWEIGHTED_SUM = 2
    NO_QUANTIZATION = 3
    MAX_POOL = 4
    SPLAT_LINEAR_INTERPOLATION = 5


class PoolingMode(IntEnum):
    LOCAL_SUM_POOLING = 0
    LOCAL_AVG_POOLING = 1
    LOCAL_MAX_POOLING = 2
    GLOBAL_SUM_POOLING_DEFAULT = 3
    GLOBAL_AVG_POOLING_DEFAULT = 4
    GLOBAL_MAX_POOLING_DEFAULT = 5
    GLOBAL_SUM_POOLING_KERNEL = 6
    GLOBAL_AVG_POOLING_KERNEL = 7
    GLOBAL_MAX_POOLING_KERNEL = 8
    GLOBAL_SUM_POOLING_PYTORCH_INDEX = 9
    GLOBAL_AVG_POOLING_PYTORCH_INDEX = 10
    GLOBAL_MAX_POOLING_PYTORCH_INDEX = 11


class MinkowskiAlgorithm(IntEnum):
    """It has no effect."""

    DEFAULT = 0
    MEMORY_EFFICIENT = 1
    SPEED_OPTIMIZED = 2


class ConvolutionMode(IntEnum):
    """It has no effect."""

    DEFAULT = 0
    DIRECT_GEMM = 1
    COPY_GEMM = 2


class CoordinateMapType(IntEnum):
    """It has no effect: a map is on the device of its coordinates."""

    CPU = 0
    CUDA = 1


class GPUMemoryAllocatorType(IntEnum):
    """It has no effect: all memory comes from torch's allocator."""

    PYTORCH = 0
    CUDA = 1


def expand_integers(name: str, value: Any, dimension: int) -> Integers:
    """Returns an integer for each axis, from one integer or a sequence."""
    if type(value) is int:
        return (value,) * dimension
    values = value.tolist() if hasattr(value, "tolist") else value
    values = list(values) if hasattr(values, "__iter__") else [values] * dimension
    if len(values) != dimension or any(int(each) != each for each in values):
        raise ValueError(f"{name}: expected an integer or {dimension} integers, got {value}")
    return tuple(map(int, values))


def convert_to_int_list(arg: Any, dimension: int) -> list[int]:
    return list(expand_integers("arg", arg, dimension))


def convert_to_int_tensor(arg: Any, dimension: int) -> Tensor:
    return torch.tensor(convert_to_int_list(arg, dimension), dtype=torch.int32)


class MinkowskiModuleBase(nn.Module):
    """The base of the layers."""


class MinkowskiNetwork(nn.Module, ABC):
    """A model with `D` spatial axes."""

    def __init__(self, D: int) -> None:
        super().__init__()
        self.D = D

    @abstractmethod
    def forward(self, x: Any) -> Any: ...
