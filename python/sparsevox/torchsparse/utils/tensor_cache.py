"""The coordinates and kernel maps that related sparse tensors share."""

from __future__ import annotations

from collections import UserDict
from enum import Enum
from typing import Any

from .._coordinates import CoordinateSet, is_legacy


class TensorCacheMode(Enum):
    SEPARATE_TENSOR_CACHE = 0
    GLOBAL_TENSOR_CACHE = 1


class CoordinateMaps(UserDict[Any, Any]):
    """The first coordinates of each tensor stride. From 2.1 on, a value is a pair of those and their spatial range."""

    def __getitem__(self, stride: Any) -> Any:
        value = self.data[stride]
        if type(value) is not tuple or not isinstance(value[0], CoordinateSet):
            return value
        return value[0].get_tensor() if is_legacy() else (value[0].get_tensor(), value[1])


class TensorCache:
    """The entries of `kmaps` are opaque, and `hashmaps` stays empty."""

    def __init__(self) -> None:
        self.cmaps: Any = CoordinateMaps()
        self.kmaps: dict[Any, Any] = {}
        self.hashmaps: dict[Any, Any] = {}

    def _register(self, coordinates: CoordinateSet, spatial_range: Any) -> None:
        """Lets a tensor that a user builds from the `coords` of `coordinates` find their level."""
        stride = coordinates.level.stride
        self.kmaps[stride] = coordinates
        if stride not in self.cmaps:
            if not isinstance(self.cmaps, CoordinateMaps):
                self.cmaps = CoordinateMaps(self.cmaps)
            self.cmaps[stride] = coordinates, spatial_range


_mode = TensorCacheMode.SEPARATE_TENSOR_CACHE
_global_cache: TensorCache | None = None


def set_tensor_cache_mode(mode: TensorCacheMode) -> None:
    """Selects whether new tensors share the global cache, which the program must then clear after each step."""
    global _mode
    _mode = TensorCacheMode(mode)


def get_tensor_cache_mode() -> TensorCacheMode:
    return _mode


def get_global_tensor_cache() -> TensorCache | None:
    return _global_cache


def set_global_tensor_cache(tensor_cache: TensorCache | None) -> None:
    global _global_cache
    _global_cache = tensor_cache


def clear_global_tensor_cache() -> None:
    set_global_tensor_cache(None)
