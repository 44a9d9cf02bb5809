"""The sparse tensor."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

from .._tensor.indice_data import ImplicitGemmIndiceData, NativeIndiceData
from .._tensor.sparse_tensor import SparseConvTensor, convert_to_int_list
from ..dropin.core import ConvAlgo

__all__ = ["ConvAlgo", "ImplicitGemmIndiceData", "IndiceData", "SparseConvTensor", "expand_nd", "scatter_nd"]

IndiceData = NativeIndiceData
SparseConvTensor.__module__ = __name__  # pickles refer to the public path


def expand_nd(ndim: int, val: Any, name: str = "val") -> list[int]:
    """Returns a list of `ndim` integers, given one integer or a sequence of `ndim`."""
    val = val.tolist() if hasattr(val, "tolist") else val
    values = convert_to_int_list(name, val if isinstance(val, Iterable) else [val] * ndim)
    if len(values) != ndim:
        raise ValueError(f"{name}: expected one value or {ndim}, got {values}")
    return values


def scatter_nd(indices: Tensor, updates: Tensor, shape: Sequence[int]) -> Tensor:
    """Returns zeros of `shape`, with `updates` written at the coordinates in the last axis of `indices`."""
    positions = indices.reshape(-1, indices.shape[-1]).long().unbind(1)
    rows = updates.reshape(len(positions[0]), *shape[len(positions) :])
    return updates.new_zeros(tuple(shape)).index_put_(positions, rows)
