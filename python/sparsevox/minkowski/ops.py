"""Operations on several tensors, conversions, pruning and interpolation."""

from __future__ import annotations

import builtins
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from .._lattice.rows import gather_rows, sum_weighted_rows
from .._torch.compat import get_submodule
from .._torch.torch_compile import no_partial_graph
from .common import MinkowskiModuleBase
from .manager import CoordinateManager, CoordinateMapKey
from .sparse_tensor import SparseTensor as SparseTensor
from .sparse_tensor import create_sparse_tensor, find_corners, unite_tensors
from .tensor import Tensor
from .tensor_field import TensorField as TensorField


def _combine_features(tensors: Any, combine: Callable[[list[torch.Tensor]], torch.Tensor]) -> Any:
    """`tensors` have the same coordinates. They may be one sequence."""
    tensors = tensors[0] if len(tensors) == 1 and isinstance(tensors[0], (list, tuple)) else tensors
    if not tensors or not isinstance(tensors[0], Tensor):
        raise TypeError(f"expected sparse tensors or tensor fields, got {[type(each).__name__ for each in tensors]}")
    for tensor in tensors[1:]:
        tensors[0]._require_same_rows(tensor)
    return tensors[0]._replace_features(combine([tensor._F for tensor in tensors]))


def _add_all(matrices: list[torch.Tensor]) -> torch.Tensor:
    return builtins.sum(matrices[1:], matrices[0])


def cat(*sparse_tensors: Any) -> Any:
    """Concatenates the channels."""
    return _combine_features(sparse_tensors, lambda matrices: torch.cat(matrices, 1))


def sum(*sparse_tensors: Any) -> Any:
    return _combine_features(sparse_tensors, _add_all)


def mean(*sparse_tensors: Any) -> Any:
    return _combine_features(sparse_tensors, lambda matrices: _add_all(matrices) / len(matrices))


def var(*sparse_tensors: Any) -> Any:
    """The variance without Bessel's correction."""
    return _combine_features(sparse_tensors, lambda matrices: torch.stack(matrices, 1).var(1, correction=0))


class _Stack(nn.Sequential):
    """Applies each module to the input, and combines the results."""

    combine: Callable[..., Any]

    def forward(self, x: Any) -> Any:
        return type(self).combine([module(x) for module in self])


class MinkowskiStackCat(_Stack):
    combine = cat


class MinkowskiStackSum(_Stack):
    combine = sum


class MinkowskiStackMean(_Stack):
    combine = mean


class MinkowskiStackVar(_Stack):
    combine = var


class MinkowskiLinear(nn.Module):
    """Applies `linear`, an `nn.Linear`, to the features."""

    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        super().__init__()
        self.linear = nn.Linear(in_features, out_features, bias)

    def forward(self, input: Tensor) -> Any:
        return input._replace_features(get_submodule(self, "linear")(input._F))


class MinkowskiPruning(MinkowskiModuleBase):
    """Keeps the rows where `mask` is true, in order."""

    @no_partial_graph
    def forward(self, input: SparseTensor, mask: torch.Tensor) -> SparseTensor:
        if mask.dtype not in (torch.bool, torch.uint8) or mask.dim() != 1 or mask.shape[0] != input.shape[0]:
            raise ValueError(f"mask: expected bool of shape [{input.shape[0]}], got {mask.dtype} {list(mask.shape)}")
        mask, source = mask.to(input.device, torch.bool), input._map
        target = input._manager._add_map(source.stride, "pruned", source.level.prune(mask))
        return create_sparse_tensor(input._F[mask], input._manager, target)


class MinkowskiUnion(nn.Module):
    """The sum over the union of the coordinates, in coordinate order."""

    @no_partial_graph
    def forward(self, *inputs: SparseTensor) -> SparseTensor:
        if len(inputs) < 2:
            raise ValueError(f"inputs: expected at least 2 tensors, got {len(inputs)}")
        union, rows = unite_tensors(inputs)
        features = _add_all([gather_rows(tensor._F, index) for tensor, index in zip(inputs, rows, strict=True)])
        return create_sparse_tensor(features, inputs[0]._manager, union)


class MinkowskiInterpolation(MinkowskiModuleBase):
    """`SparseTensor.features_at_coordinates`, optionally with each pair's input and output row, and its weight."""

    def __init__(self, return_kernel_map: bool = False, return_weights: bool = False) -> None:
        super().__init__()
        self.return_kernel_map, self.return_weights = return_kernel_map, return_weights

    @no_partial_graph
    def forward(self, input: SparseTensor, tfield: torch.Tensor) -> Any:
        rows, weights = find_corners(input._map.level, tfield)
        results: list[Any] = [sum_weighted_rows(input._F, rows, weights)]
        if self.return_kernel_map:
            results.append((rows[rows >= 0], (rows >= 0).nonzero()[:, 0].int()))
        if self.return_weights:
            results.append(weights[rows >= 0])
        return tuple(results) if len(results) > 1 else results[0]


class MinkowskiInterpolationFunction:
    """`apply` returns the features at the points, and each pair's input row, output row and weight."""

    @staticmethod
    def apply(
        input_features: torch.Tensor,
        tfield: torch.Tensor,
        in_coordinate_map_key: CoordinateMapKey,
        coordinate_manager: CoordinateManager,
    ) -> tuple[torch.Tensor, ...]:
        source = SparseTensor(
            input_features, coordinate_map_key=in_coordinate_map_key, coordinate_manager=coordinate_manager
        )
        features, pairs, weights = MinkowskiInterpolation(True, True)(source, tfield)
        return features, *pairs, weights


def dense_coordinates(shape: Any) -> torch.Tensor:
    """Returns the coordinates of every cell of a `[B, C, *sizes]` tensor."""
    if len(shape) < 3:
        raise ValueError(f"shape: expected [batch, channels, *sizes], got {list(shape)}")
    return torch.cartesian_prod(*(torch.arange(size, dtype=torch.int32) for size in (shape[0], *shape[2:])))


def to_sparse(x: torch.Tensor, format: str | None = None, coordinates: Any = None, device: Any = None) -> SparseTensor:
    """Converts the cells that have a nonzero channel. `format` is like `BCXX`, and `coordinates` has no effect."""
    format = format or "BC" + "X" * (x.dim() - 2)
    if len(format) != x.dim() or x.dim() < 3 or format.rfind("B") != 0 or format.count("C") != 1:
        raise ValueError(f"format: expected B, then one C and an X for each other of {x.dim()} axes, got {format!r}")
    x = x.movedim(format.index("C"), -1)
    indices = torch.ops.sparsevox.occupied(x.detach())
    return SparseTensor(x[tuple(indices.T)], indices, device=device)


def to_sparse_all(dense_tensor: torch.Tensor, coordinates: torch.Tensor | None = None) -> SparseTensor:
    """Converts every cell of `[B, C, *sizes]`. `coordinates` is the result of `dense_coordinates`."""
    coordinates = dense_coordinates(dense_tensor.shape) if coordinates is None else coordinates
    return SparseTensor(dense_tensor.movedim(1, -1).flatten(0, -2), coordinates, device=dense_tensor.device)


class MinkowskiToSparseTensor(MinkowskiModuleBase):
    """Converts a field or a dense tensor. Zeros are removed only if there are `coordinates`, as in MinkowskiEngine."""

    def __init__(self, remove_zeros: bool = True, coordinates: torch.Tensor | None = None) -> None:
        super().__init__()
        self.remove_zeros, self.coordinates = remove_zeros, coordinates

    def forward(self, input: TensorField | torch.Tensor) -> SparseTensor:
        if isinstance(input, TensorField):
            return input.sparse()
        if self.remove_zeros and self.coordinates is not None:
            return to_sparse(input)
        return to_sparse_all(input, self.coordinates)


class MinkowskiToDenseTensor(MinkowskiModuleBase):
    def __init__(self, shape: Any = None) -> None:
        super().__init__()
        self.shape = shape

    def forward(self, input: SparseTensor) -> torch.Tensor:
        return input.dense(self.shape)[0]


class MinkowskiToFeature(MinkowskiModuleBase):
    def forward(self, x: Tensor) -> torch.Tensor:
        return x._F
