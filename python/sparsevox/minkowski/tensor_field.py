"""`TensorField`: features at continuous coordinates."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from .._lattice.level import Level, divide_positions, get_vector
from .._lattice.planning import Integers
from .._lattice.rows import list_corners, scatter_rows
from .._lattice.tracing import create_row_indices
from .._torch.torch_compile import no_partial_graph
from .common import SparseTensorQuantizationMode
from .manager import CoordinateManager, CoordinateMap, CoordinateMapKey, convert_coordinates
from .sparse_tensor import REDUCTIONS, SparseTensor, create_sparse_tensor, find_corners, merge_features
from .tensor import Tensor

_Mode = SparseTensorQuantizationMode


class _Factory(NamedTuple):
    stride: Integers
    quantization_mode: _Mode

    def __call__(self, features: torch.Tensor, coordinates: torch.Tensor) -> TensorField:
        return TensorField(features, coordinates, self.stride, quantization_mode=self.quantization_mode)


class TensorField(Tensor):
    """Features at points, of which several may be in one voxel. `quantization_mode` is the default of `sparse`.

    `allocator_type` and `minkowski_algorithm` have no effect.
    """

    def __init__(
        self,
        features: torch.Tensor,
        coordinates: torch.Tensor | None = None,
        tensor_stride: Any = 1,
        coordinate_field_map_key: CoordinateMapKey | None = None,
        coordinate_manager: CoordinateManager | None = None,
        quantization_mode: _Mode = _Mode.UNWEIGHTED_AVERAGE,
        allocator_type: Any = None,
        minkowski_algorithm: Any = None,
        requires_grad: bool | None = None,
        device: Any = None,
    ) -> None:
        key = coordinate_field_map_key
        self._C = self._initialize(features, coordinates, key, coordinate_manager, device)
        self.quantization_mode = _Mode(quantization_mode)
        if self._C is not None:
            key = self._manager.insert_field(self._C, tensor_stride)
        self._map = self._manager._find_map(key, is_field=True)
        if requires_grad is not None:
            self._F.requires_grad_(requires_grad)

    def _replace_features(self, features: torch.Tensor) -> TensorField:
        field = object.__new__(TensorField)
        field._F, field._manager, field._map = features, self._manager, self._map
        field.quantization_mode = self.quantization_mode
        return field

    def _get_factory(self) -> Any:
        return _Factory(self._map.stride, self.quantization_mode)

    @property
    def coordinate_field_map_key(self) -> CoordinateMapKey:
        return self._map.key

    def _get_points(self) -> torch.Tensor:
        assert self._map.coordinates is not None
        return self._map.coordinates

    def _get_cells(self, stride: Integers) -> torch.Tensor:
        return divide_positions(convert_coordinates(self._get_points(), 1 + self.D), stride)

    def _find_rows(self, target: CoordinateMap) -> torch.Tensor:
        """Returns the row of `target` whose cell contains each point, or -1."""
        rows = target.field_rows.get(self._map)
        return target.level.find_rows(self._get_cells(target.level.stride)) if rows is None else rows

    def inverse_mapping(self, sparse_tensor_map_key: CoordinateMapKey) -> torch.Tensor:
        """Returns the row of the sparse tensor whose cell contains each point."""
        return self._find_rows(self._manager._find_map(sparse_tensor_map_key)).long()

    @no_partial_graph
    def sparse(
        self,
        tensor_stride: Any = 1,
        coordinate_map_key: CoordinateMapKey | None = None,
        quantization_mode: _Mode | None = None,
    ) -> SparseTensor:
        """Merges the points in each voxel of `tensor_stride`, or at each site of `coordinate_map_key`."""
        mode, manager = _Mode(quantization_mode or self.quantization_mode), self._manager
        if mode is _Mode.SPLAT_LINEAR_INTERPOLATION:
            raise ValueError("quantization_mode: SPLAT_LINEAR_INTERPOLATION needs TensorField.splat")
        if coordinate_map_key is not None:
            if mode not in REDUCTIONS:
                raise ValueError(f"quantization_mode: expected one of {list(REDUCTIONS)} for a key, got {mode}")
            target = manager._find_map(coordinate_map_key)
            features = scatter_rows(self._F, self._find_rows(target), target.get_row_count(), REDUCTIONS[mode])
            return create_sparse_tensor(features, manager, target)
        stride = manager._expand_stride(tensor_stride)
        target, indices = manager._insert_level(Level.from_cells(self._get_cells(stride), stride))
        target.field_rows[self._map] = indices[1] if indices else create_row_indices(target.level.sites)
        return create_sparse_tensor(merge_features(self._F, indices, mode) if indices else self._F, manager, target)

    def splat(self) -> SparseTensor:
        """Distributes each point's features over the corners of its voxel, with multilinear weights."""
        points, cells = self._get_points(), self._get_cells((1,) * self.D)
        corners = cells[:, None] + get_vector(tuple((0, *offset) for offset in list_corners(self.D)), cells)
        target, _ = self._manager._insert_coordinates(corners.flatten(0, 1), 1)
        rows, weights = find_corners(target.level, points if points.is_floating_point() else points.float())
        terms = (self._F[:, None] * weights[:, :, None]).to(self.dtype).flatten(0, 1)
        features = scatter_rows(terms, rows.flatten(), target.get_row_count(), "sum")
        return create_sparse_tensor(features, self._manager, target)
