"""Operations on several sparse tensors."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from .._lattice.level import Level
from .._lattice.rows import gather_rows, scatter_rows
from .._torch.torch_compile import no_partial_graph
from ._coordinates import CoordinateSet
from .tensor import SparseTensor


def cat(inputs: Sequence[SparseTensor]) -> SparseTensor:
    """Concatenates the channels row by row. As in TorchSparse, the result has no `spatial_range`."""
    output = inputs[0]._replace_features(torch.cat([tensor.feats for tensor in inputs], 1))
    output.spatial_range = None
    return output


def _merge_duplicates(tensor: SparseTensor) -> tuple[Level, torch.Tensor]:
    """Returns the distinct sites, and the sum of the features at each."""
    level = tensor._get_coordinate_set().level
    if (merged := level.remove_duplicates()) is None:
        return level, tensor.feats
    return merged[0], scatter_rows(tensor.feats, merged[2], merged[1].shape[0], "sum")


@no_partial_graph
def generative_add(a: SparseTensor, b: SparseTensor) -> SparseTensor:
    """Returns the sum over the union of the coordinates, in coordinate order."""
    if a.stride != b.stride:
        raise ValueError(f"b: expected the stride of a, {a.stride}, got {b.stride}")
    (a_level, a_feats), (b_level, b_feats) = _merge_duplicates(a), _merge_duplicates(b)
    union, (a_rows, b_rows) = Level.from_union([a_level, b_level])
    # A trace has no row counts to compare.
    larger = a if union.is_traced() or len(a.feats) >= len(b.feats) else b
    feats = gather_rows(a_feats, a_rows) + gather_rows(b_feats, b_rows)
    return larger._replace_rows(feats, CoordinateSet(union), larger.spatial_range)
