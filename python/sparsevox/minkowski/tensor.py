"""The base of `SparseTensor` and `TensorField`."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch

from .._lattice.tracing import SparseContainer
from .._torch.traced import TracedTensor
from .common import SparseTensorOperationMode as SparseTensorOperationMode
from .common import SparseTensorQuantizationMode as SparseTensorQuantizationMode
from .manager import CoordinateManager, CoordinateMap, CoordinateMapKey, get_default_manager

BinaryFunction = Callable[[torch.Tensor, Any], torch.Tensor]


class Tensor(SparseContainer):
    """`[N, C]` features at `[N, 1 + D]` coordinates, whose first column is the batch index."""

    _F: torch.Tensor
    _manager: CoordinateManager
    _map: CoordinateMap
    # These are created on first use.
    _C: torch.Tensor | None = None
    _batch_rows: list[torch.Tensor] | None = None
    quantization_mode = SparseTensorQuantizationMode.RANDOM_SUBSAMPLE

    def _initialize(
        self, features: Any, coordinates: torch.Tensor | None, key: Any, manager: Any, device: Any
    ) -> torch.Tensor | None:
        """Validates a constructor's arguments, sets the features and the manager, and returns the coordinates."""
        if not isinstance(features, torch.Tensor):
            raise TypeError(f"features: expected a tensor, got {type(features).__name__}")
        if features.dim() != 2:
            raise ValueError(f"features: expected shape [rows, channels], got {list(features.shape)}")
        if (coordinates is None) == (key is None) or (key is not None and manager is None):
            raise ValueError("expected either coordinates, or a coordinate map key and its coordinate_manager")
        self._F = features if device is None else features.to(device)
        if coordinates is None:
            self._manager = manager
            return None
        if not isinstance(coordinates, torch.Tensor):
            raise TypeError(f"coordinates: expected a tensor, got {type(coordinates).__name__}")
        # A trace cannot compare a derived row count, and its engine does that.
        is_traced = isinstance(coordinates, TracedTensor)
        if coordinates.dim() != 2 or coordinates.shape[1] < 2 or not (is_traced or len(coordinates) == len(features)):
            expected = f"shape [{features.shape[0]}, 1 + D], as features has that many rows"
            raise ValueError(f"coordinates: expected {expected}, got {list(coordinates.shape)}")
        coordinates = coordinates if device is None else coordinates.to(device)
        if coordinates.device != self._F.device:
            raise ValueError(
                f"coordinates: expected the device of features, {self._F.device}, got {coordinates.device}"
            )
        self._manager = manager or get_default_manager(coordinates)
        return coordinates

    def _replace_features(self, features: torch.Tensor) -> Any:
        raise NotImplementedError

    def _has_same_rows(self, other: Any) -> bool:
        """Whether `other` has this key, or equal coordinates in another manager, as the results of `compile` do."""
        if not isinstance(other, Tensor):
            return False
        if self._map is other._map:
            return True
        return self._manager is not other._manager and torch.equal(self.C, other.C)

    def _require_same_rows(self, other: Any) -> None:
        if not self._has_same_rows(other):
            actual = other.coordinate_key if isinstance(other, Tensor) else type(other).__name__
            raise ValueError(f"expected tensors with the same coordinate map, {self.coordinate_key}, got {actual}")

    @property
    def features(self) -> torch.Tensor:
        return self._F

    @property
    def coordinates(self) -> torch.Tensor:
        if self._C is None:
            self._C = self._map.copy_coordinates()
        return self._C

    @property
    def dimension(self) -> int:
        return self._manager.D

    F, C, D, _D = features, coordinates, dimension, dimension

    @property
    def coordinate_manager(self) -> CoordinateManager:
        return self._manager

    @property
    def coordinate_key(self) -> CoordinateMapKey:
        return self._map.key

    @property
    def tensor_stride(self) -> list[int]:
        return list(self._map.stride)

    @property
    def decomposition_permutations(self) -> list[torch.Tensor]:
        """The row indices of each sample, in ascending order."""
        if self._batch_rows is None:
            self._batch_rows = self._manager._split_rows(self._map)
        return self._batch_rows

    _batchwise_row_indices = decomposition_permutations

    def coordinates_at(self, batch_index: int) -> torch.Tensor:
        return self.C[self.decomposition_permutations[batch_index]][:, 1:]

    def features_at(self, batch_index: int) -> torch.Tensor:
        return self._F[self.decomposition_permutations[batch_index]]

    def coordinates_and_features_at(self, batch_index: int) -> tuple[torch.Tensor, torch.Tensor]:
        return self.coordinates_at(batch_index), self.features_at(batch_index)

    @property
    def decomposed_coordinates(self) -> list[torch.Tensor]:
        return list(map(self.coordinates_at, range(len(self.decomposition_permutations))))

    @property
    def decomposed_features(self) -> list[torch.Tensor]:
        return list(map(self.features_at, range(len(self.decomposition_permutations))))

    @property
    def decomposed_coordinates_and_features(self) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        return self.decomposed_coordinates, self.decomposed_features

    @property
    def shape(self) -> torch.Size:
        return self._F.shape

    @property
    def device(self) -> torch.device:
        return self._F.device

    @property
    def dtype(self) -> torch.dtype:
        return self._F.dtype

    @property
    def requires_grad(self) -> bool:
        return self._F.requires_grad

    def requires_grad_(self, requires_grad: bool = True) -> None:
        self._F.requires_grad_(requires_grad)

    def size(self) -> torch.Size:
        return self._F.shape

    def get_device(self) -> int:
        return self._F.get_device()

    def __len__(self) -> int:
        return len(self._F)

    def _convert_in_place(self, convert: Callable[[torch.Tensor], torch.Tensor]) -> Any:
        self._F = convert(self._F)
        return self

    def float(self) -> Any:
        """Converts this tensor's features, as `double` and `detach` do, and returns it."""
        return self._convert_in_place(torch.Tensor.float)

    def double(self) -> Any:
        return self._convert_in_place(torch.Tensor.double)

    def detach(self) -> Any:
        return self._convert_in_place(torch.Tensor.detach)

    def _combine(self, other: Any, function: BinaryFunction, identity: int) -> Any:
        """Applies `function` to the features. It returns its first operand if the second is `identity`."""
        if isinstance(other, Tensor):
            self._require_same_rows(other)
            other = other._F
        return self._replace_features(function(self._F, other))

    def _update(self, other: Any, function: BinaryFunction) -> Any:
        if isinstance(other, Tensor):
            self._require_same_rows(other)
            other = other._F
        self._F = function(self._F, other)
        return self

    def __add__(self, other: Any) -> Any:
        return self._combine(other, operator.add, 0)

    def __sub__(self, other: Any) -> Any:
        return self._combine(other, operator.sub, 0)

    def __mul__(self, other: Any) -> Any:
        return self._combine(other, operator.mul, 1)

    def __truediv__(self, other: Any) -> Any:
        return self._combine(other, operator.truediv, 1)

    def __iadd__(self, other: Any) -> Any:
        return self._update(other, operator.iadd)

    def __isub__(self, other: Any) -> Any:
        return self._update(other, operator.isub)

    def __imul__(self, other: Any) -> Any:
        return self._update(other, operator.imul)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(coordinates={self.C}, features={self._F}, key={self.coordinate_key})"
