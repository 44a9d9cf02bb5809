"""Joins samples into a batch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from .._coordinates import is_legacy
from ..tensor import SparseTensor

__all__ = ["sparse_collate", "sparse_collate_fn"]


def sparse_collate(inputs: Sequence[SparseTensor]) -> SparseTensor:
    """Concatenates tensors whose coordinates, which may be NumPy arrays, have no batch index, and adds that."""
    strides = [sample.stride for sample in inputs]
    if len(set(strides)) != 1:
        raise ValueError(f"inputs: expected at least one tensor, and equal strides, got the strides {strides}")
    padding = (0, 1) if is_legacy() else (1, 0)
    coords = [
        functional.pad(torch.as_tensor(sample.coords), padding, value=index) for index, sample in enumerate(inputs)
    ]
    return SparseTensor(torch.cat([torch.as_tensor(sample.feats) for sample in inputs]), torch.cat(coords), strides[0])


def _collate_values(values: list[Any]) -> Any:
    if isinstance(values[0], SparseTensor):
        return sparse_collate(values)
    if isinstance(values[0], (np.ndarray, torch.Tensor)):
        return torch.stack([torch.as_tensor(value) for value in values])
    return sparse_collate_fn(values)


def sparse_collate_fn(inputs: list[Any]) -> Any:
    """Collates dicts by key, for a `DataLoader`. Arrays and tensors are stacked, and other values become lists."""
    if not isinstance(inputs[0], dict):
        return inputs
    return {key: _collate_values([sample[key] for sample in inputs]) for key in inputs[0]}
