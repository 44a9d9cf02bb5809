"""`SparseTensor`: features at distinct integer coordinates."""

from __future__ import annotations

from operator import lt
from typing import Any, NamedTuple

import torch

from .._lattice.level import Level, divide_positions, get_vector, transform_positions
from .._lattice.planning import Integers
from .._lattice.rows import compute_corner_weights, gather_rows, list_corners, scatter_rows, sum_weighted_rows
from .._torch.sites import Sites
from .._torch.torch_compile import no_partial_graph
from .._torch.traced import TracedTensor
from .common import SparseTensorQuantizationMode
from .manager import CoordinateManager, CoordinateMap, CoordinateMapKey, get_default_manager
from .tensor import BinaryFunction, Tensor

_Mode = SparseTensorQuantizationMode
REDUCTIONS = {_Mode.UNWEIGHTED_AVERAGE: "mean", _Mode.UNWEIGHTED_SUM: "sum", _Mode.MAX_POOL: "max"}


def merge_features(features: torch.Tensor, indices: tuple[torch.Tensor, torch.Tensor], mode: _Mode) -> torch.Tensor:
    """Reduces the rows at each site. `indices` has the first row at each site, and each row's site."""
    first_rows, inverse = indices
    if mode in REDUCTIONS:
        return scatter_rows(features, inverse, first_rows.shape[0], REDUCTIONS[mode])
    if mode is _Mode.NO_QUANTIZATION and not isinstance(inverse, TracedTensor) and len(first_rows) < len(inverse):
        actual = f"{len(inverse) - len(first_rows)} duplicates"
        raise ValueError(f"coordinates: expected distinct rows for NO_QUANTIZATION, got {actual}")
    return gather_rows(features, first_rows)


def find_corners(level: Level, points: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the row at each corner of each point's cell, or -1, and its multilinear weight."""
    dims = len(level.stride)
    if points.dim() != 2 or points.shape[1] != 1 + dims or not points.is_floating_point():
        raise ValueError(
            f"coordinates: expected floats of shape [rows, {1 + dims}], got {points.dtype} {list(points.shape)}"
        )
    positions = points.detach() / get_vector((1, *level.stride), points)
    rows = level.find_neighbors(positions.floor().int(), list_corners(dims))
    return rows, compute_corner_weights(positions[:, 1:])


def create_sparse_tensor(features: torch.Tensor, manager: CoordinateManager, rows: CoordinateMap) -> SparseTensor:
    """Like the constructor, without validation."""
    tensor = object.__new__(SparseTensor)
    tensor._F, tensor._manager, tensor._map = features, manager, rows
    return tensor


class _Factory(NamedTuple):
    """Builds a tensor from coordinates that are known to be distinct, and indexes them on first use."""

    stride: Integers
    # The smaller tensor strides in the manager of the original tensor.
    finer_strides: frozenset[Integers]

    def __call__(self, features: torch.Tensor, coordinates: torch.Tensor) -> SparseTensor:
        manager = get_default_manager(coordinates)
        manager._absent_strides |= self.finer_strides
        return create_sparse_tensor(features, manager, manager._add_map(self.stride, "", coordinates))


class SparseTensor(Tensor):
    """Features at new `coordinates`, or at those of a key. `quantization_mode` merges the rows at one site.

    `allocator_type` and `minkowski_algorithm` have no effect.
    """

    # The first of the constructor's rows at each site, and each row's site. None if they were distinct.
    _merged_rows: tuple[torch.Tensor, torch.Tensor] | None = None

    @no_partial_graph
    def __init__(
        self,
        features: torch.Tensor,
        coordinates: torch.Tensor | None = None,
        tensor_stride: Any = 1,
        coordinate_map_key: CoordinateMapKey | None = None,
        coordinate_manager: CoordinateManager | None = None,
        quantization_mode: _Mode = _Mode.RANDOM_SUBSAMPLE,
        allocator_type: Any = None,
        minkowski_algorithm: Any = None,
        requires_grad: bool | None = None,
        device: Any = None,
    ) -> None:
        coordinates = self._initialize(features, coordinates, coordinate_map_key, coordinate_manager, device)
        self.quantization_mode = _Mode(quantization_mode)
        if self.quantization_mode is _Mode.SPLAT_LINEAR_INTERPOLATION:
            raise ValueError("quantization_mode: SPLAT_LINEAR_INTERPOLATION needs TensorField.splat")
        if coordinates is None:
            self._map = self._manager._find_map(coordinate_map_key)
        else:
            self._map, self._merged_rows = self._manager._insert_coordinates(coordinates, tensor_stride)
            if self._merged_rows is not None:
                self._F = merge_features(self._F, self._merged_rows, self.quantization_mode)
        if requires_grad is not None:
            self._F.requires_grad_(requires_grad)

    def _replace_features(self, features: torch.Tensor) -> SparseTensor:
        tensor = object.__new__(SparseTensor)
        tensor._F, tensor._manager, tensor._map = features, self._manager, self._map
        return tensor

    def _get_factory(self) -> Any:
        stride, manager = self._map.stride, self._manager
        strides = [
            *manager._absent_strides,
            *(each for each, string_id in manager._maps if all(each) and not string_id),
        ]
        return _Factory(stride, frozenset(each for each in strides if any(map(lt, each, stride))))

    def _get_result_coordinates(self) -> torch.Tensor:
        return self._map.level.get_coordinates() if any(self._map.stride) else self.C

    @property
    def coordinate_map_key(self) -> CoordinateMapKey:
        return self._map.key

    @property
    def unique_index(self) -> torch.Tensor:
        """For each row, the first of the constructor's rows at its site."""
        return torch.arange(len(self), device=self.device) if self._merged_rows is None else self._merged_rows[0].long()

    @property
    def inverse_mapping(self) -> torch.Tensor:
        """For each of the constructor's rows, the row at its site."""
        return self.unique_index if self._merged_rows is None else self._merged_rows[1].long()

    def _combine(self, other: Any, function: BinaryFunction, identity: int) -> Any:
        if not isinstance(other, SparseTensor):
            return super()._combine(other, function, identity)
        if self._has_same_rows(other):
            return self._replace_features(function(self._F, other._F))
        union, (rows, other_rows) = unite_tensors((self, other))
        operand = gather_rows(other._F, other_rows)
        operand = operand.masked_fill(other_rows[:, None] < 0, identity) if identity else operand
        return create_sparse_tensor(function(gather_rows(self._F, rows), operand), self._manager, union)

    def features_at_coordinates(self, query_coordinates: torch.Tensor) -> torch.Tensor:
        """Interpolates multilinearly at `[M, 1 + D]` floats. A corner without a site counts as zero."""
        return sum_weighted_rows(self._F, *find_corners(self._map.level, query_coordinates))

    def interpolate(self, X: Any) -> Any:
        """Returns the `TensorField` of `features_at_coordinates` at the points of the field `X`."""
        return X._replace_features(self.features_at_coordinates(X.C))

    def slice(self, X: Tensor) -> Any:
        """Returns a `TensorField` with, for each point of `X`, the row whose cell contains it."""
        from .tensor_field import TensorField

        if isinstance(X, TensorField):
            return X._replace_features(gather_rows(self._F, X._find_rows(self._map)))
        self._require_same_rows(X)
        assert isinstance(X, SparseTensor)
        features, coordinates = self._F, self.C
        if X._merged_rows is not None:
            features, coordinates = (gather_rows(each, X._merged_rows[1]) for each in (features, coordinates))
        return TensorField(features, coordinates, coordinate_manager=self._manager)

    def cat_slice(self, X: Tensor) -> Any:
        """Returns the channels of `slice(X)`, followed by those of the field `X`."""
        sliced = self.slice(X)
        return sliced._replace_features(torch.cat([sliced.F, X.F], 1))

    def dense(
        self, shape: Any = None, min_coordinate: Any = None, contract_stride: bool = True
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Returns `[B, C, *sizes]`, `min_coordinate` and the tensor stride.

        The dense tensor starts at `min_coordinate`. By default it starts at zero, and the smallest coordinates are
        returned.
        """
        indices, stride = self.C, tuple(max(step, 1) for step in self._map.stride)
        is_traced = isinstance(indices, TracedTensor)
        if shape is None and not indices.shape[0]:
            raise ValueError("shape: expected the dense shape of an empty tensor, got None")
        if min_coordinate is not None:
            start = (
                [0] * self.D
                if isinstance(min_coordinate, int) and not min_coordinate
                else min_coordinate.flatten().tolist()
            )
            if len(start) != self.D or any(cell % step for cell, step in zip(start, stride, strict=False)):
                raise ValueError(f"min_coordinate: expected {self.D} multiples of {list(stride)}, got {start}")
            indices = transform_positions(indices, (), [-cell for cell in start])
            min_coordinate = torch.tensor([start], dtype=torch.int32, device=self.device)
        elif is_traced or indices.shape[0]:
            min_coordinate = indices[:, 1:].double().amin(0, keepdim=True).int()
            if not is_traced and (min_coordinate < 0).any():
                raise ValueError(f"min_coordinate: expected one for the negative coordinates {min_coordinate.tolist()}")
        else:
            min_coordinate = indices.new_zeros(self.D)
        indices = divide_positions(indices, stride) if contract_stride else indices
        batch_size, *sizes = (indices.amax(0) + 1).tolist() if shape is None else (shape[0], *shape[2:])
        sites = Sites.from_indices(indices, batch_size, sizes)
        dense = torch.ops.sparsevox.to_dense(self._F, sites.parts, batch_size, sizes, True)
        return dense, min_coordinate, torch.tensor(self._map.stride, dtype=torch.int32, device="cpu")


def unite_tensors(tensors: tuple[SparseTensor, ...]) -> tuple[CoordinateMap, list[torch.Tensor]]:
    """Adds the union of the coordinates to the first manager. Also returns each tensor's row at each site, or -1."""
    strides = [tensor.tensor_stride for tensor in tensors]
    if any(stride != strides[0] for stride in strides):
        raise ValueError(f"expected tensors with equal tensor strides, got {strides}")
    level, rows = Level.from_union([tensor._map.level for tensor in tensors])
    return tensors[0]._manager._add_map(level.stride, "union", level), rows
