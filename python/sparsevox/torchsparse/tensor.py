"""`SparseTensor` and `PointTensor`."""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from torch import Tensor

from .._lattice.planning import Integers
from .._lattice.tracing import SparseContainer, get_trace_state
from ._coordinates import CoordinateSet, compute_coords, create_level, is_legacy
from .utils import tensor_cache
from .utils.tensor_cache import TensorCache, TensorCacheMode
from .utils.utils import make_ntuple, to_dense

_allows_negative_coordinates = False


def get_allow_negative_coordinates() -> bool:
    return _allows_negative_coordinates


def set_allow_negative_coordinates(allow_negative_coordinates: bool) -> None:
    """Selects the lower bound of a strided layer's output in 2.1. Negative coordinates are valid in either case."""
    global _allows_negative_coordinates
    _allows_negative_coordinates = allow_negative_coordinates


def _get_default_cache(coords: Any) -> TensorCache:
    cache = TensorCache()
    if tensor_cache.get_tensor_cache_mode() is TensorCacheMode.SEPARATE_TENSOR_CACHE:
        return cache
    if (state := get_trace_state(coords)) is not None:
        shared: TensorCache = state.setdefault("cache", cache)
        return shared
    tensor_cache.set_global_tensor_cache(cache := tensor_cache.get_global_tensor_cache() or cache)
    return cache


class _Movable(SparseContainer):
    """Its conversions modify it, and return it."""

    def _convert_in_place(self, convert: Callable[[Tensor], Tensor]) -> Any:
        self.F, self.C = convert(self.F), convert(self.C)
        return self

    def cpu(self) -> Any:
        return self._convert_in_place(Tensor.cpu)

    def cuda(self) -> Any:
        return self._convert_in_place(Tensor.cuda)

    def to(self, device: Any, non_blocking: bool = True) -> Any:
        # The host could read an asynchronous download before it completes.
        return self._convert_in_place(lambda tensor: tensor.to(device, non_blocking=non_blocking and tensor.is_cpu))

    def half(self) -> Any:
        self.F = self.F.half()
        return self

    def detach(self) -> Any:
        self.F = self.F.detach()
        return self


class _Factory(NamedTuple):
    stride: Integers
    spatial_range: Integers | None

    def __call__(self, feats: Tensor, coords: Tensor) -> SparseTensor:
        return SparseTensor(feats, coords, *self)


def _define_legacy_cache(name: str) -> Any:
    """Returns the property of 1.4 for the attribute `name` of a tensor's cache."""

    def get_entries(self: SparseTensor) -> Any:
        if not is_legacy():
            advice = 'call install_as_torchsparse(version="1.4") for code that was written for it'
            raise AttributeError(f"SparseTensor has {name!r} only in TorchSparse 1.4: {advice}")
        return getattr(self._caches, name)

    def set_entries(self: SparseTensor, entries: Any) -> None:
        get_entries(self)
        self._caches = copy.copy(self._caches)
        setattr(self._caches, name, entries)

    return property(get_entries, set_entries)


class SparseTensor(_Movable):
    """`[N, C]` features at int32 `[N, 4]` coordinates. The first layer that reads the coordinates validates them.

    In 2.1 the batch index is first, and positions are in units of `stride`. In 1.4 it is last, and they are multiples
    of `stride`. `spatial_range` is the batch size followed by the grid's shape.
    """

    def __init__(self, feats: Any, coords: Any, stride: Any = 1, spatial_range: Any = None) -> None:
        self.feats = feats
        # None means the tensor of `_coordinate_set`, which is created lazily.
        self._coords = coords
        self._coordinate_set: CoordinateSet | None = None
        self.stride = make_ntuple(stride, 3)
        self.spatial_range = None if spatial_range is None else make_ntuple(spatial_range, len(spatial_range))
        self._caches = _get_default_cache(coords)

    @property
    def coords(self) -> Any:
        if self._coords is None and self._coordinate_set is not None:
            return self._coordinate_set.get_tensor()
        return self._coords

    @coords.setter
    def coords(self, coords: Any) -> None:
        if self._coordinate_set is not None and coords is not self._coordinate_set.tensor:
            self._coordinate_set = None
        self._coords = coords

    @property
    def F(self) -> Any:
        return self.feats

    @F.setter
    def F(self, feats: Any) -> None:
        self.feats = feats

    @property
    def s(self) -> Integers:
        return self.stride

    @s.setter
    def s(self, stride: Any) -> None:
        self.stride = make_ntuple(stride, 3)

    C = coords
    cmaps, kmaps = _define_legacy_cache("cmaps"), _define_legacy_cache("kmaps")

    def _replace_features(self, feats: Tensor) -> SparseTensor:
        tensor = object.__new__(SparseTensor)
        tensor.feats, tensor._coords, tensor._coordinate_set = feats, self._coords, self._coordinate_set
        tensor.stride, tensor.spatial_range, tensor._caches = self.stride, self.spatial_range, self._caches
        return tensor

    def _replace_rows(self, feats: Tensor, coordinates: CoordinateSet, spatial_range: Integers | None) -> SparseTensor:
        tensor = object.__new__(SparseTensor)
        tensor.feats, tensor._coords, tensor._coordinate_set = feats, None, coordinates
        tensor.stride, tensor.spatial_range, tensor._caches = coordinates.level.stride, spatial_range, self._caches
        return tensor

    def _get_coordinate_set(self, map_key: Hashable = None) -> CoordinateSet:
        """Returns the indexed coordinates: this tensor's, those in its cache that have its `coords`, or new ones.

        `map_key` identifies the kernel map that the caller reads, if any.
        """
        found = self._coordinate_set
        if found is None or not found.is_current_for(self.stride, map_key):
            coords, stride = self.coords, make_ntuple(self.stride, 3)
            found = self._caches.kmaps.get(stride)
            if found is None or found.tensor is not coords or not found.is_current_for(stride, map_key):
                found = CoordinateSet(create_level(coords, stride), coords)
                self._caches._register(found, self.spatial_range)
            self._coordinate_set = found
        if map_key is not None:
            found.map_keys.add(map_key)
        return found

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_coords": self.coords, "_coordinate_set": None}

    def _get_factory(self) -> Any:
        return _Factory(self.stride, self.spatial_range)

    def _get_result_coordinates(self) -> Any:
        found = self._coordinate_set
        return compute_coords(found.level) if found is not None and found.is_current(self.stride) else self.coords

    def dense(self) -> Tensor:
        """Returns `[*spatial_range, channels]`."""
        if self.spatial_range is None:
            raise ValueError("spatial_range: expected the batch size and the grid's shape for `dense`, got None")
        return to_dense(self.feats, self.coords, self.spatial_range)

    def __add__(self, other: SparseTensor) -> SparseTensor:
        """Adds row by row, without comparing coordinates. `generative_add` compares them."""
        return self._replace_features(self.feats + other.feats)


class PointTensor(_Movable):
    """Features at points, and the caches of their voxels and interpolation weights, by tensor stride."""

    def __init__(self, feats: Any, coords: Any, idx_query: Any = None, weights: Any = None) -> None:
        self.F, self.C = feats, coords
        self.idx_query = {} if idx_query is None else idx_query
        self.weights = {} if weights is None else weights
        self.additional_features: dict[str, Any] = {"idx_query": {}, "counts": {}}

    def _get_factory(self) -> Any:
        return PointTensor

    def __add__(self, other: PointTensor) -> PointTensor:
        total = PointTensor(self.F + other.F, self.C, self.idx_query, self.weights)
        total.additional_features = self.additional_features
        return total
